"""Derivative rules for a few of JAX's functions, in place of ones that are inexact, NaN or slow."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

Pair = tuple[jax.Array, jax.Array]


@jax.custom_jvp
def _logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.logaddexp(a, b)


@_logaddexp.defjvp
def _logaddexp_jvp(primals: Any, tangents: Any) -> Pair:
    """One exponential and no logarithm, with a curvature that is exact in both tails."""
    (a, b), (da, db) = primals, tangents
    gap = jnp.where(jnp.isinf(a) & (a == b), 0, a - b)
    lesser = jnp.exp(jnp.where(gap >= 0, -gap, gap))
    leading, trailing = jnp.where(gap >= 0, da, db), jnp.where(gap >= 0, db, da)
    return _logaddexp(a, b), (leading + lesser * trailing) / (1 + lesser)


@jax.custom_jvp
def _log_ndtr(z: jax.Array) -> jax.Array:
    return special.log_ndtr(z)


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: Any, tangents: Any) -> Pair:
    """φ/Φ. Far in the lower tail both underflow, and its asymptotic series takes over."""
    (z,), (dz,) = primals, tangents
    edge = -20 if z.dtype == jnp.float64 else -10
    far, near = jnp.where(z < edge, z, edge), jnp.where(z < edge, edge, jnp.where(z > 40, 40, z))
    series = jnp.zeros_like(z)
    for coefficient in (110410, -8162, 706, -74, 10, -2, 1):
        series = coefficient + series * (1 / far) ** 2
    ratio = math.sqrt(2 / math.pi) * jnp.exp(-(near**2) / 2) / special.erfc(-near / math.sqrt(2))
    return _log_ndtr(z), jnp.where(z < edge, -far - series * (1 / far), ratio) * dz


@jax.custom_jvp
def _betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    return special.betaln(a, b)


@_betaln.defjvp
def _betaln_jvp(primals: Any, tangents: Any) -> Pair:
    """JAX 0.12 differentiates 600 operations instead, and takes seconds to compile them."""
    (a, b), (da, db) = primals, tangents
    both = special.digamma(a + b)
    return _betaln(a, b), (special.digamma(a) - both) * da + (special.digamma(b) - both) * db


def _with_bell_slope(f: Callable[..., Any], height: float, rate: float) -> Callable[..., Any]:
    """`f`, whose slope is `height * exp(-rate * z**2)`, with no NaN at an infinite cut point."""
    steady = jax.custom_jvp(lambda z: f(z))

    @steady.defjvp
    def jvp(primals: Any, tangents: Any) -> Pair:
        (z,), (dz,) = primals, tangents
        return steady(z), height * jnp.exp(-rate * jnp.where(jnp.isinf(z), 99, z) ** 2) * dz

    return steady


RULES: dict[str, Callable[..., Any]] = {
    "logaddexp": _logaddexp,
    "log_ndtr": _log_ndtr,
    "betaln": _betaln,
    "erf": _with_bell_slope(special.erf, 2 / math.sqrt(math.pi), 1),
    "erfc": _with_bell_slope(special.erfc, -2 / math.sqrt(math.pi), 1),
    "ndtr": _with_bell_slope(special.ndtr, 1 / math.sqrt(2 * math.pi), 1 / 2),
}
