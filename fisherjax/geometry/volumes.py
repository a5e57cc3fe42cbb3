"""Jeffreys' prior, and what follows from its integral."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from fisherjax.core.inputs.names import by_name
from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.linalg.inverse import invert, scaled_by, unit_scale
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.design.criteria import D
from fisherjax.errors import InferenceError, MatrixError, ParameterError, RegularityError, listing
from fisherjax.geometry.cubature import Axis, converged_grid
from fisherjax.geometry.metric import Field, field, metric, two_points
from fisherjax.inference.covariance.independent import expected_at
from fisherjax.inference.hypotheses import require_fit
from fisherjax.inference.result import Fit
from fisherjax.information.expected import expected
from fisherjax.matrix.defects import directions
from fisherjax.matrix.table import singular_note
from fisherjax.models.calling import attempt, numbers
from fisherjax.models.model import ModelLike

_UNDERFLOW = 700  # a log-density this far below the highest counts for nothing
_TILT = 1e-5  # the step of a central difference in the cumulant function
_LEAST_GAIN = -1e3  # in place of the -inf where the information is singular
_INVARIANT = 1e-11  # a relative change in F that is only rounding error


@lenient
def jeffreys(model: ModelLike, params: PyTree, x: PyTree = None, **options: Any) -> jax.Array:
    """log sqrt det F: the log-density of Jeffreys' prior, up to a constant. -inf if F is singular.

    It works under `jit`, `vmap` and `grad`. The arguments are those of `fj.expected`.
    """
    return -D(expected(model, params, x, **options)) / 2


@lenient
def volume(model: ModelLike, lo: PyTree, hi: PyTree, x: PyTree = None, **options: Any) -> float:
    """The integral of sqrt det F over a box of parameters, which normalises Jeffreys' prior.

    `lo` and `hi` are shaped like `params`. They may be infinite, and F may be infinite at them. The
    other arguments are those of `fj.expected`.

    Raises:
        RegularityError: If the integral diverges.
    """
    low, high, layout = two_points(lo, hi)
    return math.exp(log_volume(metric(model, layout, x, options), low, high))


@lenient
def description_length(result: Fit, lo: PyTree, hi: PyTree) -> float:
    """-loglik - (p / 2) log 2π + log `volume`: the Fisher information approximation, in nats.

    The volume is that of the fit's own rows, so it holds the usual (p / 2) log n. The model with
    the shortest description is the best. `lo` and `hi` bound the free parameters, by name or in the
    shape of `params`, and the model needs a support.
    """
    about, names = require_fit(result)._about, result.names
    if about.has_prior or about.sampled:
        raise InferenceError(
            "A description length needs a fit without a prior or sampling weights."
        )
    task = result._solved("A description length", model_too=True).task
    low, high = (_by_name(end, result) for end in (lo, hi))
    if len(outside := np.flatnonzero(~((low <= result._theta) & (result._theta <= high)))):
        raise ParameterError(
            f"The box must hold the estimate of every free parameter, but does not for "
            f"{listing([names[i] for i in outside])}. Widen it, or fit with those bounds."
        )
    if not names:
        return -float(result.loglik)
    size = log_volume(field(partial(expected_at, task), task.subset, task.model.sources), low, high)
    return size - float(result.loglik) - len(names) / 2 * math.log(2 * math.pi)


@lenient
def mutual_information(
    model: ModelLike,
    prior: Callable[[PyTree], Any],
    lo: PyTree,
    hi: PyTree,
    x: PyTree = None,
    **options: Any,
) -> float:
    """Between the parameters and the data, in nats, by Brunel and Nadal's Fisher approximation.

    That is the prior's entropy, less the mean entropy of a normal with covariance F⁻¹. It holds
    if the data are far more precise than the prior. `prior(params)` is a log-density on the box,
    which need not be normalised. The other arguments are those of `volume`.
    """
    low, high, layout = two_points(lo, hi)
    g = metric(model, layout, x, options)

    def density(theta: Array) -> jax.Array:
        value = attempt("prior", "prior(params)", prior, layout.unravel(theta))
        return numbers("prior", value).sum() * 1.0  # a flat prior may return an integer

    log_prior = field(density, layout, [prior])

    def logs(thetas: np.ndarray) -> np.ndarray:
        own, gain = log_prior(thetas), np.zeros(len(thetas))
        live = own > np.nanmax(own, initial=-np.inf, where=own < np.inf) - _UNDERFLOW
        gain[live] = _half_log_det(g, thetas[live]) - own[live]
        own = np.where(np.isnan(own + gain), np.nan, np.where(live, own, -np.inf))
        return np.stack([own, *(own + t * np.maximum(gain, _LEAST_GAIN) for t in (_TILT, -_TILT))])

    def refuse(theta: np.ndarray) -> None:
        (log_prior if np.isnan(log_prior(theta[None])) else g).refuse(theta, "In the box")

    with np.errstate(all="ignore"):
        grid = converged_grid(logs, _axes(g, low, high), g.tolerance / 10, refuse)
        # The mean of the gain is the slope of its cumulant function, whose tails are still powers.
        mass, up, down = map(grid.total, grid.logs)
    if not np.isfinite(mass + up + down):
        raise RegularityError("The prior has no mass in the box, or the information is infinite.")
    return (up - down) / (2 * _TILT) + mass - len(low) / 2 * math.log(2 * math.pi * math.e)


def log_volume(g: Field, lo: np.ndarray, hi: np.ndarray) -> float:
    axes = _axes(g, lo, hi)
    with np.errstate(all="ignore"):
        base, flat = _invariances(g, axes)
        if len(endless := np.flatnonzero(flat & np.isinf(hi - lo))):
            raise RegularityError(
                f"The integral diverges: the information does not depend on "
                f"{axes[endless[0]].name}. Give that parameter finite ends."
            )
        flat[0] &= not flat.all()

        def whole(thetas: np.ndarray) -> np.ndarray:
            return np.where(flat, base, thetas[..., np.cumsum(~flat) - 1])

        grid = converged_grid(
            lambda thetas: _half_log_det(g, whole(thetas)),
            [axis for axis, constant in zip(axes, flat, strict=True) if not constant],
            g.tolerance,
            lambda theta: g.refuse(whole(theta), "In the box"),
        )
        return grid.total(grid.logs[0]) + float(np.log((hi - lo)[flat]).sum())


def _axes(g: Field, lo: np.ndarray, hi: np.ndarray) -> list[Axis]:
    if len(empty := np.flatnonzero(lo >= hi)):
        raise ParameterError(
            f"lo must be below hi, but is not for {listing([g.layout.names[i] for i in empty])}."
        )
    return list(map(Axis, g.layout.names, lo, hi))


def _invariances(g: Field, axes: list[Axis]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a point of the box, and along which axes F stays the same, as along a location."""
    rng, nodes = np.random.default_rng(0), [axis._replace(step=0.5).nodes()[0] for axis in axes]
    draws: list[np.ndarray] = [rng.choice(each[22:-22], len(each)) for each in nodes]
    base = np.column_stack(draws)
    own, other = g(base), np.column_stack(nodes)
    inverse = invert(own[np.isfinite(own).all(axis=(1, 2))])
    if len(inverse.finite) and inverse.undetermined.any(axis=1).all() and inverse.rank.max() > 0:
        raise MatrixError(
            f"The box has no volume. {singular_note(directions(g.layout.names, inverse)[0])}"
        )
    moved = (g(np.asarray(np.where(own_axis, other, base))) for own_axis in np.eye(len(axes)))
    scale = unit_scale(own)
    if len(inverse.finite) < len(own) or inverse.undetermined.any():
        return base[0], np.zeros(len(axes), bool)
    changes: list[float] = [np.abs(scaled_by(scale, F - own)).max() for F in moved]
    return base[0], np.array(changes) < _INVARIANT


def _half_log_det(g: Field, thetas: np.ndarray) -> np.ndarray:
    F = g(thetas) if len(thetas) else np.zeros((0, *[len(g.layout.names)] * 2))
    sign, logarithm = np.linalg.slogdet(scaled_by(scale := unit_scale(F), F))
    return np.where(sign <= 0, -np.inf, logarithm / 2 - np.log(scale).sum(axis=1))


def _by_name(end: PyTree, result: Fit) -> np.ndarray:
    """Returns an end of the box for the free parameters, with NaN for any that it leaves out."""
    whole = result._about.layout.names
    if isinstance(end, Mapping):
        vector = by_name("An end of the box", end, whole, np.full(len(whole), np.nan))[0]
    elif len(vector := ravel(end, np.dtype(float))[0]) not in (1, len(whole)):
        raise ParameterError(f"An end of the box needs a value for each of {listing(whole)}.")
    return np.broadcast_to(vector, len(whole))[result._free]
