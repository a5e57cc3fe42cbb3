"""Stand-ins for a few of JAX's functions, whose values or derivatives are inexact, NaN or slow."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special

from fisherjax.core.runtime.internals import I0
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.rewrites import incomplete
from fisherjax.core.tracing.rewrites.series import polynomial, stirling

type Rule = Callable[..., jax.Array]

_SMALL_TAIL = 1e-3  # a probability q below which a series gives log(1 - q)
_STIRLING_FROM = 12  # the argument above which Stirling's series serves `betaln`


def _with_rule(f: Rule, change: Rule) -> Rule:
    """Returns `f`, whose derivative is `change(*primals, *tangents)`."""
    ruled = jax.custom_jvp(lambda *primals: f(*primals))
    ruled.defjvp(lenient(lambda primals, tangents: (ruled(*primals), change(*primals, *tangents))))
    return ruled


def _gap(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether `a` leads, and exp(-|a - b|)."""
    gap = jnp.where(jnp.isinf(a) & (a == b), 0, a - b)
    return gap >= 0, jnp.exp(jnp.where(gap >= 0, -gap, gap))


def _logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns log(eᵃ + eᵇ) by a series, since XLA on a CPU calls log1p for one number at a time."""
    s = (lesser := _gap(a, b)[1]) / (2 + lesser)
    return jnp.maximum(a, b) + s * polynomial(s * s, *(2 / k for k in range(1, 33, 2)))


def _logaddexp_change(a: jax.Array, b: jax.Array, da: jax.Array, db: jax.Array) -> jax.Array:
    """Returns the tangent from one exponential, with a curvature that is exact in both tails."""
    leads, lesser = _gap(a, b)
    return (jnp.where(leads, da, db) + lesser * jnp.where(leads, db, da)) / (1 + lesser)


def _normal_tail(z: jax.Array) -> tuple[jax.Array, ...]:
    """Returns whether Φ(z) nears underflow, φ/Φ if so, and else z, the lesser tail and Φ."""
    edge = -20 if z.dtype == jnp.float64 else -10  # and above 40, 1 - Φ is 0 in either
    far, near = jnp.where(z < edge, z, edge), jnp.where(z < edge, edge, jnp.where(z > 40, 40, z))
    series = polynomial((1 / far) ** 2, 1, -2, 10, -74, 706, -8162, 110410)
    lesser = special.erfc(jnp.where(near < 0, -near, near) / math.sqrt(2)) / 2
    ratio, cdf = -far - series * (1 / far), jnp.where(near < 0, lesser, 1 - lesser)
    return z < edge, ratio, near, lesser, cdf


def _log_ndtr(z: jax.Array) -> jax.Array:
    """Returns log Φ(z) from one logarithm, where JAX computes three branches."""
    is_far, ratio, _, lesser, cdf = _normal_tail(z)
    log = jnp.log(jnp.where(is_far, ratio * math.sqrt(2 * math.pi), cdf))
    series = -lesser * polynomial(lesser, 1, 1 / 2, 1 / 3, 1 / 4, 1 / 5)
    log = jnp.where((z > 0) & (lesser < _SMALL_TAIL), series, log)
    return jnp.where(is_far, -(z**2) / 2 - log, log)


def _log_ndtr_change(z: jax.Array, dz: jax.Array) -> jax.Array:
    is_far, ratio, near, _, cdf = _normal_tail(z)
    return jnp.where(is_far, ratio, jnp.exp(-(near**2) / 2) / (math.sqrt(2 * math.pi) * cdf)) * dz


def _betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns log B(a, b) by Stirling's series, in far fewer operations than JAX's."""
    a, b = jnp.minimum(a, b), jnp.maximum(a, b)
    far = a * (1 - jnp.log(b)) - (a + b - 0.5) * jnp.log1p(a / b) + stirling(b) - stirling(a + b)
    near = special.gammaln(b) - special.gammaln(a + b)
    return special.gammaln(a) + jnp.where(jnp.minimum(b, a + b) > _STIRLING_FROM, far, near)


def _betaln_change(a: jax.Array, b: jax.Array, da: jax.Array, db: jax.Array) -> jax.Array:
    """Returns the tangent. JAX differentiates 600 operations, which take seconds to compile."""
    both = special.digamma(a + b)
    return (special.digamma(a) - both) * da + (special.digamma(b) - both) * db


def _bell(height: float, rate: float) -> Rule:
    """Returns the slope `height * exp(-rate * z**2)`, with no NaN at an infinite cut point."""
    return lambda z, dz: height * jnp.exp(-rate * jnp.where(jnp.isinf(z), 99, z) ** 2) * dz


def _side(z: jax.Array) -> jax.Array:
    """Returns the sign of `z`, taken at 0 from just above, like the slope of `abs`."""
    return jnp.where(z < 0, -1, 1).astype(z.dtype)


def _i1_over(z: jax.Array, scaled: bool) -> jax.Array:
    """Returns I₁(z) / z, times exp(-|z|) if `scaled`. Near 0 a series keeps derivatives exact."""
    is_near = jnp.abs(z) < 1
    near, far = jnp.where(is_near, z, 0), jnp.where(is_near, 1, z)
    terms = (1 / (2 * math.factorial(k) * math.factorial(k + 1)) for k in range(11))
    series = polynomial(near * near / 4, *terms)
    if scaled:
        return jnp.where(is_near, series * jnp.exp(-_side(z) * near), _i1e(far) / far)
    return jnp.where(is_near, series, _i1(far) / far)


_i0: Rule = _with_rule(special.i0, lambda z, dz: _i1(z) * dz)
_i1: Rule = _with_rule(special.i1, lambda z, dz: (_i0(z) - _i1_over(z, False)) * dz)
_i0e: Rule = _with_rule(special.i0e, lambda z, dz: (_i1e(z) - _side(z) * _i0e(z)) * dz)
_i1e: Rule = _with_rule(
    special.i1e, lambda z, dz: (_i0e(z) - _side(z) * _i1e(z) - _i1_over(z, True)) * dz
)

RULES: dict[str, Rule] = {
    "logaddexp": _with_rule(_logaddexp, _logaddexp_change),
    "log_ndtr": _with_rule(_log_ndtr, _log_ndtr_change),
    "betaln": _with_rule(_betaln, _betaln_change),
    "erf": _with_rule(special.erf, _bell(2 / math.sqrt(math.pi), 1)),
    "erfc": _with_rule(special.erfc, _bell(-2 / math.sqrt(math.pi), 1)),
    "ndtr": _with_rule(special.ndtr, _bell(1 / math.sqrt(2 * math.pi), 1 / 2)),
    I0: _i0,
    "i1": _i1,
    "bessel_i0e": _i0e,
    "bessel_i1e": _i1e,
    "igamma": incomplete.gammainc,
    "igammac": incomplete.gammaincc,
    "regularized_incomplete_beta": incomplete.betainc,
    # These are JAX's own. Called anew, they serve other shapes than the one that was traced.
    "xlogy": special.xlogy,
    "xlog1py": special.xlog1py,
    "logit": special.logit,
    "sinc": jnp.sinc,
}
