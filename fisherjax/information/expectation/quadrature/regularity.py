"""Whether the moments are those of a regular model."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.moments import Moments, mass_tolerance
from fisherjax.core.integrate.sums import diagonal, tolerance


class Cause(IntEnum):
    """Why a density is refused. The highest that applies is reported."""

    NONE = 0
    BIASED = 1  # the score does not have mean zero
    MOVING = 2  # a jump or an end moves with the parameters
    UNSETTLED = 3  # the integral does not converge
    MASS = 4  # it is not 1, or not a positive number
    CERTAIN = 5  # a probability is exactly 0, and moves with the parameters


class Projected(NamedTuple):
    """In the columns of a Jacobian. Densities are on the last axis."""

    mean: jax.Array
    square: jax.Array
    biased: jax.Array
    moving: jax.Array


def accepted_error(dtype: jnp.dtype) -> float:
    """The largest estimated error of a result that is returned: 1e-7 in float64."""
    return min(40 * tolerance(dtype), 2e-3)


def density_faults(moments: Moments, normalized: bool, awakens: jax.Array) -> jax.Array:
    """The causes that do not depend on which way the parameters move."""
    mass, error = moments.mass, moments.error
    settled = error <= accepted_error(error.dtype)
    wrong = ~((mass > 0) & (mass < jnp.inf))
    if normalized:
        wrong |= jnp.where(settled, jnp.abs(mass - 1) > mass_tolerance(error), mass > 1.5)
    return jnp.select(
        [awakens, wrong, ~settled, moments.jumps],
        [Cause.CERTAIN, Cause.MASS, Cause.UNSETTLED, Cause.MOVING],
        Cause.NONE,
    )


def project(moments: Moments, jacobian: jax.Array | None = None) -> Projected:
    """The scores along the columns of `jacobian`, which is (densities, scores, columns).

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
    eps, allowed = float(jnp.finfo(dtype).eps), 10 * accepted_error(dtype)
    mean, square = linear(moments.mean, jacobian), quadratic(moments.second)
    spread = jnp.sqrt(diagonal(moments.second))
    floor = size(moments.resolution + (10 * moments.error + 1e3 * eps) * spread)
    swept, parts = quadratic(moments.flux), size(jnp.sqrt(diagonal(moments.flux)))
    return Projected(
        mean,
        square,
        jnp.abs(mean) > allowed * jnp.sqrt(square) + floor,
        ~(swept <= 100 * allowed**2 * square + 1e3 * eps * parts**2),
    )


def score_faults(projected: Projected, centred: bool) -> jax.Array:
    found = [projected.moving.any(axis=0), projected.biased.any(axis=0) & centred]
    return jnp.select(found, [Cause.MOVING, Cause.BIASED], Cause.NONE)
