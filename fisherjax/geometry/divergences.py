"""How far apart two members of a model are, as distributions. Both are sums over the rows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, PyTree, frozen
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DataError, ModelError
from fisherjax.geometry.metric import two_points
from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.base import Expectation, Means
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expectation.monte_carlo.simulation import MonteCarlo
from fisherjax.information.given import gather
from fisherjax.information.rowsum import row_sum
from fisherjax.models.gaussian import as_real, cross_entropy
from fisherjax.models.model import ModelLike, as_model

_NEVER = -1e3  # stands for a log-ratio of -inf, with a finite derivative
_REACH, _NODES = 9, 361  # of the trapezoid rule for a standard normal
_SERIES = 1e-4  # a squared distance whose root has no usable derivative, and three terms are exact


@lenient
def kl(
    model: ModelLike,
    a: PyTree,
    b: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    key: jax.Array | None = None,
    draws: int = 10_000,
) -> jax.Array:
    """The Kullback–Leibler divergence E_a[log p_a - log p_b], in nats.

    It is exact for an `fj.gaussian` or a support, and `inf` if `b` rules out what `a` allows.
    Otherwise it is the mean over `draws` responses for each row, which needs `key`. It works under
    `jit`, `vmap` and `grad`.
    """
    p, q, _ = two_points(a, b, traced=True)
    expectation = _expectation(model, a, x, weights, key, draws)
    if additive := expectation.additive:

        def in_row(params: PyTree, *x: PyTree) -> jax.Array:
            own, other = additive(params, *x), additive(additive.given.params_at(q), *x)
            return cross_entropy(own, other) - cross_entropy(own, own)

        return row_sum(in_row, additive.given, additive.model.sources)
    if not expectation.is_exact:
        return _mean(expectation, q, lambda ratio: [_control(p, q, ratio) - ratio])[0]

    def parts(ratio: jax.Array) -> list[jax.Array]:
        never = ratio == -jnp.inf
        return [_control(p, q, ratio) - jnp.where(never, 0, ratio), 1.0 * never]

    finite, ruled_out = _mean(expectation, q, parts)
    zero = frozen(_mean(expectation.at(frozen(q)), frozen(q), parts)[1])  # which checks b's mass
    return jnp.where(ruled_out > 0, jnp.inf, finite) + zero


@lenient
def jensen_shannon(
    model: ModelLike,
    a: PyTree,
    b: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    key: jax.Array | None = None,
    draws: int = 10_000,
) -> jax.Array:
    """The mean of the two KL divergences from an equal mixture: at most log 2 for each row.

    It is exact for a scalar `y`, and for an `fj.gaussian` whose noise is the same at both points.
    Other responses are simulated, as in `kl`. Unlike that, it is not the divergence of all the rows
    together.
    """
    p, q, _ = two_points(a, b, traced=True)
    expectation = _expectation(model, a, x, weights, key, draws)
    if (additive := expectation.additive) and not additive.moves:
        return _shifted(additive, q)
    if not expectation.is_scalar:  # unlike KL, it is no sum over the entries of y
        if key is None:
            raise ModelError(
                "The Jensen–Shannon divergence of a vector y has to be simulated. Pass "
                "key=jax.random.key(0), and give the model a sampler."
            )
        expectation = MonteCarlo(expectation.model, expectation.given, key, draws)

    def half(ratio: jax.Array) -> list[jax.Array]:
        mixed = jax.nn.softplus(jnp.where(ratio == -jnp.inf, _NEVER, ratio))
        return [(math.log(2) - mixed) / 2 + _control(p, q, ratio) / 4]

    return _mean(expectation, q, half)[0] + _mean(expectation.at(q), p, half)[0]


def _expectation(
    model: ModelLike, params: PyTree, x: PyTree, weights: Any, key: jax.Array | None, draws: int
) -> Expectation:
    model = as_model(model)
    given = gather(model, params, None, x, weights, None)
    if given.is_stream or (given.joint and weights is not None):
        raise DataError("A divergence takes no stream, and for a joint model no weights.")
    return expectation_of(model, given, key, draws)


def _mean(
    expectation: Expectation, other: Array, f: Callable[[jax.Array], list[jax.Array]]
) -> Means:
    """Returns Σ w E[f(log q - log p)], for the density q at the parameters `other`."""

    def of_logs(log: jax.Array, log_at: Callable[[PyTree], jax.Array]) -> list[jax.Array]:
        log_q = log_at(expectation.given.params_at(other))
        # A node of an integral may be impossible. A draw that is shows a fault.
        is_used = (log > -jnp.inf) | (not expectation.is_exact)
        return f(jnp.where(is_used, log_q - jnp.where(is_used, log, 0), 0))

    return expectation.mean_of(of_logs)


def _control(p: Array, q: Array, ratio: jax.Array) -> jax.Array:
    """Returns a term of mean 0. At p = q it cancels second derivatives, which would miss a kink."""
    return jnp.expm1(jnp.where(jnp.asarray((p == q).all()), ratio, 0))


def _shifted(additive: AdditiveNoise, q: Array) -> jax.Array:
    """Returns the Jensen–Shannon divergence of normals that differ only along one line."""
    z = np.linspace(-_REACH, _REACH, _NODES)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()

    def in_row(params: PyTree, *x: PyTree) -> jax.Array:
        (mean, noise), (other, _) = additive(params, *x), additive(additive.given.params_at(q), *x)
        s = jnp.sum(noise.whiten(as_real(mean - other)) ** 2)
        far = jnp.where(s < _SERIES, 1, s)
        mixed = jax.nn.softplus(-far / 2 - jnp.sqrt(far) * z) @ weights
        return jnp.where(s < _SERIES, s / 8 - s**2 / 64 + s**3 / 384, math.log(2) - mixed)

    return row_sum(in_row, additive.given, additive.model.sources)
