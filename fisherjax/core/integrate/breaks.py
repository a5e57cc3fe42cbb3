"""The places where a density changes its formula: kinks, jumps, and the centres of components."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.segments import DIRECTIONS, clearance, farthest
from fisherjax.core.runtime.settings import lenient

_JUMP_POWER = 0.75  # of epsilon: a relative change across a break that is more than rounding


def next_break(density: Density, lo: jax.Array, hi: jax.Array, live: jax.Array) -> jax.Array:
    """Returns the first y after `lo` where a gap changes sign, or `hi`. A switch has a gradient."""
    if not density.head.has_gaps:
        return hi
    fixed, far = stop_gradient(density), farthest(density.dtype)
    first, last = stop_gradient((lo + 4 * clearance(lo), hi - 4 * clearance(hi)))
    first, last = jnp.maximum(first, -far), jnp.minimum(last, far)
    signs, at_last = jnp.unstack(fixed.gaps(jnp.stack([first, last])) > 0, axis=1)
    found = live & (first < last) & (signs != at_last).any(axis=0)

    def halve(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        a, b = bracket
        middle = (a >> 1) + (b >> 1) + (a & b & 1)
        same = ((fixed.gaps(_from_rank(middle, density.dtype)) > 0) == signs).all(axis=0)
        return jnp.where(same, middle, a), jnp.where(same, b, middle)

    bracket = _rank(first), _rank(last)
    _, rank = jax.lax.while_loop(lambda b: (found & (b[0] + 1 < b[1])).any(), halve, bracket)
    root = _from_rank(rank, density.dtype)
    root = _implicit_root(density, root) if density.head.switch_count else root
    return jnp.where(found, root, hi)


def _rank(y: jax.Array) -> jax.Array:
    """Returns integers in the order of the floats, so that bisection takes a step for each bit."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(y), np.dtype(f"i{y.dtype.itemsize}"))
    return jnp.where(y < 0, -bits, bits)


def _from_rank(rank: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.sign(rank).astype(dtype) * jax.lax.bitcast_convert_type(jnp.abs(rank), dtype)


def _velocity(density: Density, y: jax.Array, change: jax.Array) -> jax.Array:
    """Returns how fast any switch at `y` moves when its gap changes at the rate `change`, or 0."""
    count, sides = density.head.switch_count, y + clearance(y) * DIRECTIONS
    before, after = jnp.unstack(density.gaps(stop_gradient(sides))[:count] > 0, axis=1)
    flips = before != after
    # Later switches may flip only because the first did.
    first = flips & (jnp.cumsum(flips, axis=0) == 1)
    slope = jax.jvp(density.gaps, (y,), (jnp.ones_like(y),))[1]
    return jnp.where(first, -change[..., :count, :] / slope[:count], 0).sum(axis=-2)


@jax.custom_jvp
def _implicit_root(density: Density, root: jax.Array) -> jax.Array:
    """Returns `root`, with the derivatives of the implicit function theorem."""
    return root


@_implicit_root.defjvp
@lenient
def _implicit_root_jvp(
    primals: tuple[Density, jax.Array], tangents: tuple[Density, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    root = _implicit_root(*primals)
    change = jax.jvp(lambda density: density.gaps(root), primals[:1], tangents[:1])[1]
    return root, _velocity(primals[0], root, change)


def flux(density: Density, level: jax.Array, y: jax.Array) -> jax.Array:
    """Returns v vᵀ, for the rate v at which a jump of the density at `y` sweeps up mass.

    The score does not see that mass. If there is any, the information is infinite.
    """
    density, y = stop_gradient((density, y))
    zero = jnp.zeros(density.head.size, density.dtype)
    change = jnp.moveaxis(jax.jacfwd(lambda step: density.moved(step).gaps(y))(zero), -1, 0)
    sides = y + clearance(y) * DIRECTIONS
    before, after = jnp.nan_to_num(jnp.exp(density.log(sides) - level))
    v = (before - after) * _velocity(density, y, change)
    jumps = jnp.abs(before - after) > density.eps**_JUMP_POWER * jnp.maximum(before, after)
    v = jnp.where(jnp.isfinite(y) & jumps, v, 0)
    return v[:, None] * v
