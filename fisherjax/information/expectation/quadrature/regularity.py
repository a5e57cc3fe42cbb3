"""Whether the moments are those of a regular model."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.moments import Moments, mass_tolerance
from fisherjax.core.integrate.sums import diagonal, tolerance

_ACCEPTED, _MOST_ERROR = 40, 2e-3  # times the integrator's own tolerance, and a limit for float32
_EXCESS = 1.5  # a mass that is surely too large, even if the integral has not settled
_MARGIN = 10  # times the errors of an integral, by which a mean score may miss zero
_ROUNDINGS = 1e3  # in a sum over the nodes


class Cause(IntEnum):
    """Why a density is refused. The highest that applies is reported."""

    NONE = 0
    BIASED = 1  # the score does not have mean zero
    MOVING = 2  # a jump or an end moves with the parameters
    UNSETTLED = 3  # the integral does not converge
    MASS = 4  # it is not 1, or not a positive number
    ZERO_PROBABILITY = 5  # a probability is exactly 0, and moves with the parameters


class Projected(NamedTuple):
    """In the columns of a Jacobian. Densities are on the last axis."""

    mean: jax.Array
    square: jax.Array
    biased: jax.Array
    moving: jax.Array


def accepted_error(dtype: jnp.dtype) -> float:
    """Returns the largest estimated error of a result that is returned: 1e-7 in float64."""
    return min(_ACCEPTED * tolerance(dtype), _MOST_ERROR)


def density_faults(moments: Moments, normalized: bool, has_zero: jax.Array) -> jax.Array:
    """Returns the causes that do not depend on which way the parameters move."""
    mass, error = moments.mass, moments.error
    settled = error <= accepted_error(error.dtype)
    wrong = ~((mass > 0) & (mass < jnp.inf))
    if normalized:
        wrong |= jnp.where(settled, jnp.abs(mass - 1) > mass_tolerance(error), mass > _EXCESS)
    return jnp.select(
        [has_zero, wrong, ~settled, moments.jumps],
        [Cause.ZERO_PROBABILITY, Cause.MASS, Cause.UNSETTLED, Cause.MOVING],
        Cause.NONE,
    )


def project(moments: Moments, jacobian: jax.Array | None = None) -> Projected:
    """Returns the scores along the columns of `jacobian`, which is (densities, scores, columns).

    Scores that pass as they are pass along any columns. The converse fails if the values on the
    seam are tied to each other, as probabilities are.
    """

    def linear(v: jax.Array, J: jax.Array | None) -> jax.Array:
        return v if J is None else (J.transpose(1, 2, 0) * v[:, None]).sum(axis=0)

    def quadratic(M: jax.Array) -> jax.Array:
        if jacobian is None:
            return diagonal(M)
        return jnp.abs(((M.transpose(2, 0, 1) @ jacobian) * jacobian).sum(axis=1).T)

    def size(v: jax.Array) -> jax.Array:
        return linear(v, None if jacobian is None else jnp.abs(jacobian))

    dtype = moments.mean.dtype
    eps, allowed = float(jnp.finfo(dtype).eps), _MARGIN * accepted_error(dtype)
    mean, square = linear(moments.mean, jacobian), quadratic(moments.second)
    spread = jnp.sqrt(diagonal(moments.second))
    floor = size(moments.resolution + (_MARGIN * moments.error + _ROUNDINGS * eps) * spread)
    swept, parts = quadratic(moments.flux), size(jnp.sqrt(diagonal(moments.flux)))
    return Projected(
        mean,
        square,
        jnp.abs(mean) > allowed * jnp.sqrt(square) + floor,
        ~(swept <= _MARGIN**2 * allowed**2 * square + _ROUNDINGS * eps * parts**2),
    )


def score_faults(projected: Projected, centred: bool) -> jax.Array:
    found = [projected.moving.any(axis=0), projected.biased.any(axis=0) & centred]
    return jnp.select(found, [Cause.MOVING, Cause.BIASED], Cause.NONE)
