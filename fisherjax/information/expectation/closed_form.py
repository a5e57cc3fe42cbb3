"""The expected information of a Gaussian: Jᵀ C⁻¹ J + ½ tr(C⁻¹ dC C⁻¹ dC)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from fisherjax.core.engine.cuts.assemble import Curvature, panels
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.cuts.seam import Seam, body_of, generic_sum
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.verify.checks import checked_matrix
from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.base import Expectation, Means, OfLogs, Total
from fisherjax.information.expectation.job import Point, RowInformation, SeamPass, unstopped
from fisherjax.information.expectation.quadrature.quadrature import integrated_mean
from fisherjax.models.noise import Noise

_MEAN, _NOISE, _WHITENING = 0, 1, -1  # places on the seam. The last two may be one value


@dataclass(frozen=True)
class ClosedForm(Expectation):
    noise: AdditiveNoise

    method = "A Gaussian has mass 1 and a score of mean zero; its derivatives were checked."

    @cached_property
    def whole(self) -> Problem:
        return unstopped(self.noise.problem)

    @cached_property
    def per_row(self) -> "GaussianPass":
        seam = _seam(self.whole.likelihood, kind := self.noise.kind)
        traced_weights = is_traced(self.given.weights)
        return GaussianPass(seam.body, 1, traced_weights, False, seam, kind)

    @property
    def is_scalar(self) -> bool:
        return self.noise.problem.outputs.mean.size == 1

    @property
    def additive(self) -> AdditiveNoise:
        return self.noise

    def at(self, theta: Array) -> Self:
        given = replace(self.given, theta=theta)
        return replace(self, given=given, noise=replace(self.noise, given=given))

    def total(self, look_nearby: bool = False) -> Total:
        self.body.require_room()
        self.per_row.require_room()
        return Total(checked_matrix(self.body, 1, *self.per_row.total(self.body)))

    def verified(self, theta: Array, rows: Rows, matrix: Array, flags: Flags) -> Array:
        return checked_matrix(self.body.at(theta).on(rows), 1, matrix, flags)

    def mean_of(self, fn: OfLogs) -> Means:
        def from_standard(z: jax.Array, *x: PyTree) -> tuple[jax.Array, jax.Array]:
            """Returns y for z in standard deviations, in which even a masked row has a density."""
            mean, noise = self.noise(self.given.params, *x)
            return mean + noise.colour(jnp.broadcast_to(z, mean.shape)), norm.logpdf(z)

        return integrated_mean(self.model, self.given, fn, from_standard)


@lru_cache
def _seam(whole: Likelihood, kind: Callable[[jax.Array], Noise]) -> Seam:
    def summary(mean: jax.Array, *values: jax.Array) -> jax.Array:
        noise = kind(values[-1])
        return generic_sum(noise.whiten(mean)) + noise.log_normaliser(mean.size)

    varying = whole.extras[: 1 + (whole.extras[1] in whole.active)]
    return Seam(body_of(whole, whole.extras, summary), varying, whole.extras[len(varying) :])


@dataclass(frozen=True)
class GaussianPass(SeamPass):
    """The seam holds the mean and the noise. Both terms are sums of squares of their Jacobians."""

    kind: Callable[[jax.Array], Noise]

    @property
    def extra(self) -> int:
        mean = self.seam.varying[0]
        return 0 if mean in self.likelihood.per_row else 2 * mean.size * self.cut.size

    def prepare(self, arguments: Arguments) -> Prepared:
        prepared = super().prepare(arguments)
        common: list[Any] = self.common(prepared.shared)
        trace = None
        if common[_NOISE] is not None and len(self.seam.varying) > 1:
            root = self.factor(self._trace_root(common)[0]).direct
            trace, common[_NOISE] = panels(root, root), Linear(common[_NOISE].value)
        return prepared._replace(common=(common, trace))

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        common, trace = prepared.common
        (linear, flags), n = self.linear(common, local, flags), len(local.weights)
        root = self.factor(self.columns(linear, n, self.cut.size))
        curvature = from_factors(root, root, local.weights)
        if trace is None:
            return curvature, flags
        count = local.weights.sum()
        direct = [own + count * each for own, each in zip(curvature.direct, trace, strict=True)]
        return curvature._replace(direct=direct), flags

    def row_information(self, linear: list[Linear], point: Point, width: int) -> RowInformation:
        return RowInformation(self.columns(linear, point.n, width), None, jnp.zeros(point.n, bool))

    def columns(self, linear: list[Linear], n: int, width: int) -> jax.Array:
        def whiten(values: jax.Array, jacobian: jax.Array) -> jax.Array:
            whitened = jax.vmap(self.kind(values).whiten, -1, -1)(jacobian)
            return whitened.reshape(-1, jacobian.shape[-1])

        roots = [_over_rows(whiten, n, linear[_WHITENING].value, linear[_MEAN].jacobian)]
        if linear[_NOISE].jacobian is not None:
            trace = self._trace_root(linear)
            roots.append(jnp.broadcast_to(trace, (n, *trace.shape[1:])))
        return jnp.concatenate(roots, axis=1)

    def _trace_root(self, linear: list[Linear]) -> jax.Array:
        def root(values: jax.Array, jacobian: jax.Array) -> jax.Array:
            return self.kind(values).trace_root(jacobian, self.seam.varying[0].size)

        jacobian = jnp.asarray(linear[_NOISE].jacobian)
        return _over_rows(root, len(jacobian), linear[_WHITENING].value, jacobian)


def _over_rows(f: Callable[..., jax.Array], n: int, *arguments: Any) -> jax.Array:
    """Returns `f` of each row. An argument with one row serves all `n`, and is factored once."""
    axes = [0 if len(value) > 1 else None for value in arguments]
    return jax.vmap(f, axes, axis_size=n)(*(v if len(v) > 1 else v[0] for v in arguments))
