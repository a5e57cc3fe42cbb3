"""The expected information of a Gaussian: Jᵀ C⁻¹ J + ½ tr(C⁻¹ dC C⁻¹ dC)."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature, panels
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.cuts.seam import Seam, body_of, generic_sum
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.verify.verdict import checked_matrix
from fisherjax.information.expectation.job import (
    Point,
    RowInformation,
    SeamPass,
    body_problem,
    unstopped,
)
from fisherjax.information.given import Given
from fisherjax.models.gaussian import Gaussian, as_real
from fisherjax.models.noise import Correlated, Noise, Uncorrelated


def closed_form(model: Gaussian, given: Given) -> jax.Array:
    problem, job = bind_gaussian(model, given)
    problem.require_room()
    job.require_room()
    return checked_matrix(problem, 1, *problem.fold(job, problem.arguments()))


def trace_parts(model: Gaussian, given: Given) -> Problem:
    """Its `extras` are the mean, any covariance, and last what whitens the noise."""

    def parts(params: PyTree, _: None, *x: PyTree) -> tuple[jax.Array, ...]:
        mean, noise = model.parts(params, *x)
        return jnp.zeros(()), noise.unmasked(as_real(mean)), *jax.tree.leaves(noise)[::-1]

    return given.trace(parts, model.sources)


def bind_gaussian(model: Gaussian, given: Given) -> tuple[Problem, "GaussianPass"]:
    kind = Correlated if model.parts.correlated else Uncorrelated
    problem = unstopped(trace_parts(model, given))
    seam = _seam(problem.likelihood, kind)
    job = GaussianPass(seam.body, 1, is_traced(given.weights), False, seam, kind)
    return body_problem(problem, seam), job


@lru_cache(maxsize=128)
def _seam(whole: Likelihood, kind: type[Noise]) -> Seam:
    def summary(mean: jax.Array, *values: jax.Array) -> jax.Array:
        noise = kind(values[-1])
        return generic_sum(noise.whiten(mean)) + noise.log_normaliser(mean.size)

    varying = whole.extras[: 1 + (whole.extras[1] in whole.active)]
    return Seam(body_of(whole, whole.extras, summary), varying, whole.extras[len(varying) :])


@dataclass(frozen=True)
class GaussianPass(SeamPass):
    """The seam holds the mean and the noise. Both terms are sums of squares of their Jacobians."""

    kind: type[Noise]

    @property
    def extra(self) -> int:
        mean = self.seam.varying[0]
        return 0 if mean in self.likelihood.per_row else 2 * mean.size * self.cut.size

    def prepare(self, arguments: Arguments) -> Prepared:
        prepared = super().prepare(arguments)
        common: list[Any] = self.common(prepared.shared)
        trace = None
        if common[1] is not None and len(self.seam.varying) > 1:
            root = self.factor(self._trace_root(common)[0]).direct
            trace, common[1] = panels(root, root), Linear(common[1].value)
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

    def sandwich(self, linear: list[Linear], point: Point, width: int) -> RowInformation:
        return RowInformation(self.columns(linear, point.n, width), None, jnp.zeros(point.n, bool))

    def columns(self, linear: list[Linear], n: int, width: int) -> jax.Array:
        def whiten(values: jax.Array, jacobian: jax.Array) -> jax.Array:
            whitened = jax.vmap(self.kind(values).whiten, -1, -1)(jacobian)
            return whitened.reshape(-1, jacobian.shape[-1])

        roots = [_over_rows(whiten, n, linear[-1].value, linear[0].jacobian)]
        if linear[1].jacobian is not None:
            trace = self._trace_root(linear)
            roots.append(jnp.broadcast_to(trace, (n, *trace.shape[1:])))
        return jnp.concatenate(roots, axis=1)

    def _trace_root(self, linear: list[Linear]) -> jax.Array:
        def root(values: jax.Array, jacobian: jax.Array) -> jax.Array:
            each = partial(self.kind(values).trace_root, size=self.seam.varying[0].size)
            return jax.vmap(each, -1, -1)(jacobian).reshape(-1, jacobian.shape[-1])

        jacobian = jnp.asarray(linear[1].jacobian)
        return _over_rows(root, len(jacobian), linear[-1].value, jacobian)


def _over_rows(f: Any, n: int, *arguments: Any) -> jax.Array:
    """An argument with one row serves all `n`, so a shared factor is solved with all at once."""
    axes = [0 if len(value) > 1 else None for value in arguments]
    return jax.vmap(f, axes, axis_size=n)(*(v if len(v) > 1 else v[0] for v in arguments))
