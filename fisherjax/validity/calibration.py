"""How an estimator really behaves, by simulation, against what the Fisher matrix promises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.batching import batch
from fisherjax.core.inputs.keys import split_key
from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.runtime.arrays import Array, PyTree, inside_jit, is_traced
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import (
    DataError,
    FitError,
    ModelError,
    ParameterError,
    RegularityError,
    listing,
)
from fisherjax.inference.estimates import quantile
from fisherjax.inference.fit import fit
from fisherjax.inference.result import Fit
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expected import fisher_of
from fisherjax.information.given import Given, gather
from fisherjax.matrix.table import table
from fisherjax.models.calling import attempt
from fisherjax.models.model import ModelLike, as_model


class Figures(NamedTuple):
    bias: PyTree
    stderr: PyTree
    coverage: PyTree
    efficiency: PyTree


@dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """What `fj.calibrate` found, over the draws that gave an estimate. Figures are like `params`.

    Attributes:
        bias: The mean estimate, less the truth.
        stderr: The standard deviation of the estimates.
        coverage: The share of Wald intervals that hold the truth. They use a fit's own errors, and
            for a plain estimator the `bound`. An estimate on a bound has none, and so misses.
        efficiency: `bound` over `stderr`, squared. A biased estimator may pass 1.
        mc_error: The Monte Carlo standard errors of those four, under the same names.
        bound: The Cramér–Rao bound on the standard error. NaN if the model is not regular.
        failed: How many draws gave no estimate.
        estimates: Each draw's, on a leading axis, with NaN for those.
    """

    bias: PyTree
    stderr: PyTree
    coverage: PyTree
    efficiency: PyTree
    mc_error: Figures
    bound: PyTree
    failed: int
    estimates: PyTree
    _report: str = field(default="")

    def __repr__(self) -> str:
        return self._report


@lenient
def calibrate(
    model: ModelLike,
    params: PyTree,
    x: PyTree = None,
    *,
    key: jax.Array,
    draws: int = 1000,
    estimator: Callable[..., Any] | None = None,
    n: int | None = None,
    level: float = 0.95,
    progress: bool | None = None,
) -> Calibration:
    """Simulate data sets at `params`, estimate from each, and compare with the Cramér–Rao bound.

    Args:
        model: An `fj.gaussian`, or a model with a sampler, or with a support, which is inverted.
        params: The truth.
        x: The covariates or the design.
        key: A JAX random key.
        draws: How many data sets.
        estimator: A JAX function `estimator(y, x)`, or `estimator(y)` without `x`, that returns a
            pytree like `params` or a result of `fj.fit`. By default it is the fit from the truth.
        n: Without `x`, the rows in a data set.
        level: Of the intervals.
        progress: Whether to show a progress bar. By default it appears after 3 seconds.
    """
    model, z = as_model(model), quantile(level)
    given = gather(model, params, None, x, None, None)
    rows = _count_rows(given, x, n, draws)
    keys = split_key(key, draws)
    expectation = expectation_of(model, given, jax.random.fold_in(key, 1))
    simulate, F, irregular = expectation.draw(rows), None, ""
    try:
        F = fisher_of(expectation) * (rows / given.n)
    except RegularityError as error:
        irregular = f"There is no Cramér–Rao bound. {error}"
    names = given.layout.names
    is_free = np.ones(len(names), bool)  # which the trace of a fit corrects

    def one(key: jax.Array) -> tuple[Array, Array | None]:
        y = simulate(key)
        found = fit(model, given.params, y, x) if estimator is None else _own(estimator, given, y)
        if not isinstance(found, Fit):
            return _as_theta(found, given), None
        is_free[:] = np.isin(names, found.names) | (len(names) == 1)
        return _as_theta(found.params, given), _as_theta(found.stderr(), given)

    estimates, errors = jax.device_get(batch(one, keys, progress=progress))
    kept = np.isfinite(estimates).all(axis=1)
    if kept.sum() < 2:
        raise FitError(
            f"Only {kept.sum()} of the {draws:,} draws gave an estimate. Use more rows, or an "
            "estimator with bounds or a prior. Without x, pass n."
        )
    bound = np.full(len(names), np.nan)
    if F is not None:  # a fit knows its fixed parameters, and so must its bound
        bound[is_free] = F.fix([*compress(names, ~is_free)])._inverse().stderr()
    misses = np.where(is_free, estimates[kept] - given.theta, np.nan)
    reach = np.where(is_free, z * (bound[None] if errors is None else errors[kept]), np.nan)
    with np.errstate(all="ignore"):
        values, noise = _figures(misses, reach, bound)

    failed, shaped = int((~kept).sum()), given.layout.unravel
    report = (
        f"{draws:,} data sets, of which {failed:,} gave no estimate. Intervals are at "
        f"{100 * level:g}%.\n{_table(names, values, noise, bound)}\n{irregular}"
    )
    return Calibration(
        **Figures(*map(shaped, values))._asdict(),
        mc_error=Figures(*map(shaped, noise)),
        bound=shaped(bound),
        failed=failed,
        estimates=shaped(estimates),
        _report=report.rstrip(),
    )


def _own(estimator: Callable[..., PyTree], given: Given, y: PyTree) -> PyTree:
    x = given.data.arguments(list(map(jnp.asarray, given.data.arrays)))[1:]
    return attempt("estimator", "estimator(y, x)" if x else "estimator(y)", estimator, y, *x)


def _as_theta(estimate: PyTree, given: Given) -> Array:
    theta, layout = ravel(estimate, given.theta.dtype)
    if layout.names != given.layout.names and not len(theta) == len(given.theta) == 1:
        raise ModelError(
            f"The estimator returned {listing(layout.names)}, but params holds "
            f"{listing(given.layout.names)}. Return a pytree like params."
        )
    return theta


def _count_rows(given: Given, x: PyTree, n: int | None, draws: int) -> int:
    if given.is_stream or is_traced((given.theta, given.data.leaves)) or inside_jit():
        raise DataError("calibrate takes no stream, and runs outside jit, vmap and grad.")
    if n is not None and (x is not None or given.joint):
        raise ParameterError("n is for a model without x, and not a joint one. Leave it out.")
    for name, value, least in ("draws", draws, 2), ("n", 1 if n is None else n, 1):
        if not isinstance(value, Integral) or int(value) < least:
            raise ParameterError(
                f"{name} must be a whole number of {least} or more, not {value!r}."
            )
    return n or given.n


def _figures(errors: np.ndarray, reach: np.ndarray, bound: np.ndarray) -> tuple[Figures, Figures]:
    """Returns the figures, and Monte Carlo errors that allow for heavy tails."""
    count, variance = len(errors), errors.var(axis=0, ddof=1)
    share = ((errors - errors.mean(axis=0)) ** 2).std(axis=0) / variance / count**0.5
    covered = np.where(np.isnan(reach).all(axis=0), np.nan, (abs(errors) <= reach).mean(axis=0))
    shrunk = (covered * count + 1) / (count + 2)  # so that no misses do not mean no error
    efficiency, stderr = bound**2 / variance, variance**0.5
    coverage_error = np.sqrt(shrunk * (1 - shrunk) / count)
    noise = Figures(stderr / count**0.5, stderr * share / 2, coverage_error, efficiency * share)
    return Figures(errors.mean(axis=0), stderr, covered, efficiency), noise


def _table(names: Sequence[str], values: Figures, noise: Figures, bound: np.ndarray) -> str:
    columns: dict[str, Any] = {}
    for name, value, own in zip(Figures._fields, values, noise, strict=True):
        columns |= {name: _rounded(value, own), "±" + " " * len(columns): _rounded(own, own)}
    return table(names, columns | {"bound": bound})


def _rounded(values: np.ndarray, errors: np.ndarray) -> list[float]:
    """Returns `values` rounded to the second digit of their errors."""
    pairs = zip(values.tolist(), errors.tolist(), strict=True)
    return [round(v, 1 - int(np.floor(np.log10(e)))) if 0 < e < np.inf else v for v, e in pairs]
