"""How far apart two members of a model are, as distributions. Both are sums over the rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax import support
from fisherjax.core.runtime.arrays import PyTree, frozen
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DataError, ModelError
from fisherjax.geometry.metric import two_points
from fisherjax.information.expectation.closed_form import trace_parts
from fisherjax.information.expectation.monte_carlo.draws import as_key
from fisherjax.information.expectation.monte_carlo.simulation import require_key, split_key
from fisherjax.information.expectation.quadrature.integrand import bind_support
from fisherjax.information.expectation.quadrature.means import Tilt, mean_scores
from fisherjax.information.given import Given, gather
from fisherjax.information.rowsum import row_sum
from fisherjax.models.gaussian import Gaussian, as_real, cross_entropy
from fisherjax.models.model import Model, ModelLike, as_model

OfRatio = Callable[[jax.Array], jax.Array]  # a function of log q(y) - log p(y)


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
    model, (p, q, layout) = as_model(model), two_points(a, b, traced=True)
    given = _gather(model, a, x, weights)
    if isinstance(model, Gaussian):

        def one(params: PyTree, *x: PyTree) -> jax.Array:
            own, other = model.parts(params, *x), model.parts(layout.unravel(jnp.asarray(q)), *x)
            return cross_entropy(own, other) - cross_entropy(own, own)

        return row_sum(one, given, model.sources)
    if not bind_support(model, given):
        return _simulated(model, a, q, lambda r: _nothing(p, q, r) - r, x, weights, key, draws)

    def parts(ratio: jax.Array) -> list[jax.Array]:
        never = ratio == -jnp.inf
        return [_nothing(p, q, ratio) - jnp.where(never, 0, ratio), 1.0 * never]

    finite, ruled_out = _integrated(model, layout, p, q, parts, x, weights)
    zero = frozen(
        _integrated(model, layout, frozen(q), frozen(q), parts, x, weights)[1]
    )  # b's mass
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
    model, (p, q, layout) = as_model(model), two_points(a, b, traced=True)
    given = _gather(model, a, x, weights)

    def half(ratio: jax.Array) -> jax.Array:
        mixed = jax.nn.softplus(jnp.where(ratio == -jnp.inf, -1e3, ratio))
        return (math.log(2) - mixed) / 2 + _nothing(p, q, ratio) / 4

    if isinstance(model, Gaussian):
        size, moves, _ = noise_model(model, given)
        if not moves:
            return _shifted(model, given, q)
        scalar = size == 1
    else:
        scalar = (bound := bind_support(model, given)) is not None and math.prod(
            bound[1].entries
        ) == 1
    if scalar:
        halves = (
            _integrated(model, layout, u, v, lambda r: [half(r)], x, weights)
            for u, v in [(p, q), (q, p)]
        )
        return sum(each[0] for each in halves)  # type: ignore[return-value]
    if key is None:
        raise ModelError(
            "The Jensen–Shannon divergence of a vector y has to be simulated. Pass "
            "key=jax.random.key(0), and give the model a sampler."
        )
    rest = half, x, weights, key, draws
    return _simulated(model, a, q, *rest) + _simulated(model, b, p, *rest)


def _nothing(p: Any, q: Any, ratio: jax.Array) -> jax.Array:
    """A term of mean 0. Where p is q, it cancels second derivatives, which would miss a kink."""
    return jnp.expm1(jnp.where(jnp.asarray((p == q).all()), ratio, 0))


def _gather(model: Model, params: PyTree, x: PyTree, weights: Any) -> Given:
    given = gather(model, params, None, x, weights, None)
    if given.feed or (given.joint and weights is not None):
        raise DataError("A divergence takes no stream, and for a joint model no weights.")
    return given


def _integrated(
    model: Model,
    layout: Any,
    p: Any,
    q: Any,
    f: Callable[..., list[jax.Array]],
    x: PyTree,
    weights: Any,
) -> jax.Array:
    """Σ E_p[f(log q - log p)]."""

    def at(theta: Any) -> PyTree:
        return layout.unravel(jnp.asarray(theta))

    def where(*x: PyTree) -> Any:
        return support.real if isinstance(model, Gaussian) else model.support_at(at(p), *x)

    def tilted(moved: PyTree, y: jax.Array, *x: PyTree) -> jax.Array:
        base = None
        if isinstance(model, Gaussian):  # y is in standard deviations, which serves a masked row
            (mean, noise), base = model.parts(at(p), *x), jax.scipy.stats.norm.logpdf(y)
            y = mean + noise.colour(jnp.broadcast_to(y, mean.shape))
        log, other = model.terms(at(p), y, *x), model.terms(at(q), y, *x)
        possible, base = log > -jnp.inf, log if base is None else base
        values = f(jnp.where(possible, other - jnp.where(possible, log, 0), 0))
        return (
            base
            + moved[0]
            + sum(step * value for step, value in zip(moved[1], values, strict=True))
        )

    count = len(jax.eval_shape(f, 0.0))
    tilt = Tilt(tilted, where, None, model.normalized, model.sources)
    return mean_scores(tilt, tuple(np.zeros(count)), x, weights)


def _simulated(
    model: Model, params: PyTree, q: Any, f: OfRatio, x: PyTree, weights: Any, key: Any, draws: int
) -> jax.Array:
    """Draws stay fixed, and carry the derivative of their distribution in a weight."""
    if model.sample is None:
        model.draw(key, None)  # which says what is missing
    # Rows that shared their draws would add up their errors.
    keys = jax.random.key_data(split_key(require_key(key), _gather(model, params, x, weights).n))
    given = _gather(model, params, {"keys": keys, "rows": () if x is None else (x,)}, weights)

    def one(params: PyTree, row: PyTree) -> jax.Array:
        x, keys = (
            row["rows"],
            jax.random.split(as_key(row["keys"].reshape(2).astype(np.uint32)), draws),
        )
        ys = jax.lax.stop_gradient(jax.vmap(lambda key: model.draw(key, params, *x))(keys))
        log, other = (
            jax.vmap(lambda y, at=at: model.terms(at, y, *x).sum())(ys)
            for at in (params, given.layout.unravel(jnp.asarray(q)))
        )
        return jnp.mean(jnp.exp(log - jax.lax.stop_gradient(log)) * f(other - log))

    return row_sum(one, given, (*model.sources, model.sample))


class NoiseModel(NamedTuple):
    size: int  # of y
    moves: bool  # whether the parameters reach the noise
    informative: bool  # and not only through `stop_gradient`


def noise_model(model: Gaussian, given: Given) -> NoiseModel:
    traced = trace_parts(model, given).likelihood
    mean, noise, *_ = traced.extras
    return NoiseModel(
        mean.size, noise in traced.program.downstream([traced.theta]), noise in traced.active
    )


def _shifted(model: Gaussian, given: Given, q: Any) -> jax.Array:
    """Two normals with one covariance differ along a single line."""

    def one(params: PyTree, *x: PyTree) -> jax.Array:
        (mean, noise), other = (
            model.parts(params, *x),
            model.parts(given.layout.unravel(jnp.asarray(q)), *x),
        )
        s = jnp.sum(noise.whiten(as_real(mean - other[0])) ** 2)
        # The root of s has no derivative at 0, where three terms of the series are exact.
        small, z = s < 1e-4, np.linspace(-9, 9, 361)
        far = jnp.where(small, 1, s)
        mixed = jax.nn.softplus(-far / 2 - jnp.sqrt(far) * z) @ (
            np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
        )
        return jnp.where(small, s / 8 - s**2 / 64 + s**3 / 384, math.log(2) - mixed)

    return row_sum(one, given, model.sources)
