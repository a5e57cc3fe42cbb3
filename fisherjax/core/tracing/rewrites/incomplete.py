"""The regularised incomplete gamma and beta functions, with derivatives in their shapes.

The lesser tail is the density at x times an integral outward from x, which a fixed Gauss-Legendre
rule takes in log t or logit t. So tails keep their relative accuracy, and a derivative in a shape
is the same rule applied to a moment of the logarithm.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.reversal import moves
from fisherjax.core.tracing.rewrites.series import stirling

Function = Callable[..., PyTree]

# By the bits of a float: the nodes of the rule, and the fall in the log-integrand at which it ends.
_RULES = {64: (36, 40.0), 32: (20, 22.0)}
_OCTAVES = (-26, 6)  # of the length of that fall: from a shape of 1e18 to one of 0
_BISECTIONS = 8  # find the length within 9%
_SHIFT = 10  # from which `stirling` gives log Γ to the last digit
_PAST_MEAN = 0.2  # where the tails change places. At 0 a tiny shape would leave a long plateau


def gammainc(a: Array, x: Array) -> Array:
    """Returns P(a, x). Its derivatives are 0 at x = 0 and x = inf."""
    return _gamma_tail(False, a, x)


def gammaincc(a: Array, x: Array) -> Array:
    """Returns Q(a, x). Its derivatives are 0 at x = 0 and x = inf."""
    return _gamma_tail(True, a, x)


@jax.jit
def betainc(a: Array, b: Array, x: Array) -> Array:
    """Returns I(x; a, b). Its derivatives are 0 at x = 0 and x = 1."""
    left, right = (a == 0) | (b == jnp.inf), (b == 0) | (a == jnp.inf)  # all mass is at that end
    empty, full = (x == 0) | (right & (x < 1)), (x == 1) | (left & (x > 0))
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(left & right)
    return _with_ends(_BETA, (a, b, x), empty, full, valid)


@partial(jax.jit, static_argnums=0)
def _gamma_tail(upper: bool, a: Array, x: Array) -> Array:
    none, whole = (x == 0) | (a == jnp.inf), (x == jnp.inf) | (a == 0)
    valid = (a >= 0) & (x >= 0) & ~(none & whole)
    empty, full = (whole, none) if upper else (none, whole)
    return _with_ends(_GAMMA[upper], (a, x), empty, full, valid)


def _with_ends(f: Function, at: Sequence[Array], empty: Array, full: Array, valid: Array) -> Array:
    """Returns `f(*at)`, or the constant 0, 1 or NaN. A shape that rows share stays shared."""
    *shapes, x = at
    inside = valid & ~empty & ~full
    safe = [jnp.where((shape > 0) & (shape < jnp.inf), shape, 1) for shape in shapes]
    value = f(*safe, jnp.where(inside, x, 0.5))
    return jnp.where(inside, value, jnp.where(valid, full.astype(value.dtype), jnp.nan))


def _gamma(upper: bool, a: Array, x: Array) -> Array:
    """Returns Q if `upper`, or else P, as its first term plus P(a + 1, x), which falls faster."""
    above = x > a + _PAST_MEAN

    def log_ratio(s: Array, a: Array, x: Array) -> Array:
        u = jnp.where(above, s, -s)
        return jnp.where(above, a, a + 1) * u - x * jnp.expm1(u)

    area = _integral(log_ratio, a, x)
    tail = jnp.exp(_log_kernel(a, x) + jnp.log(x)) * jnp.where(above, a * area, 1 + x * area)
    return jnp.where(above == upper, tail, 1 - tail)


def _gamma_slope(upper: bool, a: Array, x: Array) -> Array:
    return (-a if upper else a) * jnp.exp(_log_kernel(a, x))


def _beta(a: Array, b: Array, x: Array) -> Array:
    """Returns I as its first term plus I(x; a + 1, b), or by the mirror image of that."""
    above = x * (a + b + 2 * _PAST_MEAN) > a + _PAST_MEAN
    is_high = x > 0.5

    # Mirrored a second time if x is high, so that log1p never meets a number near -1.
    def log_ratio(s: Array, a: Array, b: Array, x: Array) -> Array:
        u = jnp.where(above == is_high, -s, s)
        power = jnp.where(is_high, b, a) + (above == is_high).astype(s.dtype)
        return power * u - (a + b + 1) * jnp.log1p(jnp.where(is_high, 1 - x, x) * jnp.expm1(u))

    area = _integral(log_ratio, a, b, x)
    first = jnp.exp(_log_beta_kernel(a, b, x) + jnp.log(x * (1 - x))) * jnp.where(above, a, b)
    tail = first * (1 + (a + b) * jnp.where(above, 1 - x, x) * area)
    return jnp.where(above, 1 - tail, tail)


def _beta_slope(a: Array, b: Array, x: Array) -> Array:
    return a * b * jnp.exp(_log_beta_kernel(a, b, x))


def _log_beta_kernel(a: Array, b: Array, x: Array) -> Array:
    """Returns the logarithm of the beta density over a b."""
    n = a + b
    return _log_kernel(a, n * x) + _log_kernel(b, n * (1 - x)) - _log_kernel(n, n)


@jax.jit
def _log_kernel(a: Array, x: Array) -> Array:
    """Returns the logarithm of the gamma density over a, with no large terms that cancel."""
    c = a + _SHIFT
    steps = jnp.arange(1, _SHIFT, dtype=a.dtype).reshape(-1, *[1] * a.ndim)
    shifted = jnp.log((a[None] + steps) / c[None]).sum(axis=0)
    is_low = x < c / 2
    log = jnp.where(is_low, jnp.log(x / c), jnp.log1p(jnp.where(is_low, 0, (x - c) / c)))
    rest = stirling(c) + math.log(math.tau) / 2 + 1.5 * jnp.log(c)
    return (a - 1) * log - (x - c) + shifted - rest


def _integral(log_ratio: Function, *at: Array) -> Array:
    """Returns ∫ exp(log_ratio(s, *at)) ds over s > 0. The exponent is concave, and falls from 0.

    The loops keep the memory that of one node.
    """
    x, fixed = at[-1], jax.lax.stop_gradient(at)
    count, fall = _RULES[max(32, jnp.finfo(x.dtype).bits)]

    def shorten(length: Array, factor: Array) -> tuple[Array, None]:
        has_fallen = log_ratio(length * factor, *fixed) < -fall
        return jnp.where(has_fallen, length * factor, length), None

    shortest, longest = _OCTAVES
    factors = 2.0 ** ((shortest - longest) / 2 ** np.arange(1, _BISECTIONS + 1))
    length, _ = jax.lax.scan(shorten, jnp.full_like(x, 2**longest), jnp.asarray(factors, x.dtype))

    def add(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * jnp.exp(log_ratio(length * (1 + node[0]) / 2, *at)), None

    nodes = jnp.asarray(np.column_stack(np.polynomial.legendre.leggauss(count)), x.dtype)
    return jax.lax.scan(add, jnp.zeros_like(x), nodes)[0] * length / 2


def _differentiable(f: Function, slope: Function) -> Function:
    """Returns `f(*shapes, x)`, with `slope` as its derivative in x.

    Derivatives in the shapes that move are taken forward, all in one run of the loops. So reverse
    mode stores nothing from them, and a constant shape costs nothing.
    """
    f, slope = jax.jit(f), jax.jit(slope)
    ruled = jax.custom_jvp(lambda *at: f(*at))

    @cache
    def extended(moving: tuple[int, ...]) -> Function:
        return _differentiable(*(partial(_with_partials, g, moving) for g in (f, slope)))

    def jvp(at: Sequence[Array], tangents: Sequence[Any]) -> tuple[PyTree, PyTree]:
        moving = tuple(i for i, tangent in enumerate(tangents[:-1]) if moves(tangent))
        values, partials = extended(moving)(*at) if moving else (ruled(*at), [])
        steps = [tangents[i] for i in moving]
        if moves(tangents[-1]):
            partials, steps = [*partials, slope(*at)], [*steps, tangents[-1]]

        def change(value: Array, *rates: Array) -> Array:
            terms = (rate * step for rate, step in zip(rates, steps, strict=True))
            return sum(terms, jnp.zeros_like(value))

        return values, jax.tree.map(change, values, *partials)

    ruled.defjvp(lenient(jvp), symbolic_zeros=True)
    return ruled


def _with_partials(f: Function, moving: tuple[int, ...], *at: Array) -> tuple[PyTree, list[PyTree]]:
    """Returns `f(*at)` and its derivative in each `moving` argument, entry by entry."""

    def moved(steps: Array) -> PyTree:
        return f(*(v + steps[moving.index(i)] if i in moving else v for i, v in enumerate(at)))

    units = jnp.eye(len(moving), dtype=at[0].dtype)
    along = jax.vmap(lambda unit: jax.jvp(moved, (0 * units[0],), (unit,)), out_axes=(None, 0))
    values, rates = along(units)
    return values, [jax.tree.map(itemgetter(i), rates) for i in range(len(moving))]


_GAMMA = {
    upper: _differentiable(partial(_gamma, upper), partial(_gamma_slope, upper))
    for upper in (False, True)
}
_BETA = _differentiable(_beta, _beta_slope)
