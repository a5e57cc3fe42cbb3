"""The pass that integrates or sums the head over its support, in each row."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature, products
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.integrate.moments import Moments
from fisherjax.core.runtime.control import when
from fisherjax.core.tracing.program import total_size
from fisherjax.errors import RegularityError
from fisherjax.information.expectation.job import Middle, Point, RowInformation, SeamPass, in_theta
from fisherjax.information.expectation.quadrature.classes import has_many_classes, over_classes
from fisherjax.information.expectation.quadrature.diagnosis import not_regular
from fisherjax.information.expectation.quadrature.integrand import Integrand
from fisherjax.information.expectation.quadrature.regularity import (
    Cause,
    density_faults,
    project,
    score_faults,
)
from fisherjax.information.expectation.quadrature.zero_probability import (
    has_moving_zero,
    may_have_zeros,
)


@dataclass(frozen=True)
class Integral(SeamPass):
    integrand: Integrand

    @property
    def extra(self) -> int:
        integrand, columns = self.integrand, total_size((*self.cut.etas, *self.cut.direct))
        own = 0 if integrand.is_shared else integrand.numbers
        return math.prod(integrand.entries) * (own + 3 * integrand.head.size * columns)

    @property
    def _is_costly(self) -> bool:
        return True

    def prepare(self, arguments: Arguments) -> Prepared:
        prepared = super().prepare(arguments)
        common, moments = self.common(prepared.shared), None
        if self.integrand.is_shared:
            moments = self.integrand.moments([v and v.value for v in common], jnp.asarray(True))
        return prepared._replace(common=(common, moments))

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        (common, moments), integrand, n = prepared.common, self.integrand, len(local.weights)
        linear, flags = self.linear(common, local, flags)
        if moments is None:  # after one refusal, the other rows need not be integrated
            moments = integrand.moments([value for value, _ in linear], ~flags.irregular)
        moments = integrand.for_rows(moments, n)
        J = integrand.jacobian(linear, n, total_size((*self.cut.etas, *self.cut.direct)))
        causes = (
            self._causes(*jax.lax.stop_gradient((moments, J, local, [v for v, _ in linear])))
            .reshape(n, -1)
            .max(1)
        )
        found = jnp.where(local.weights > 0, causes, Cause.NONE).max()
        flags = flags._replace(
            irregular=flags.irregular | (found > Cause.BIASED),
            biased=flags.biased | (found == Cause.BIASED),
        )
        FJ = products(moments.second.transpose(2, 0, 1), J) if J.size else J
        left, right = (
            self.factor(v.reshape(n, v.size // (n * J.shape[2]), J.shape[2])) for v in (J, FJ)
        )
        weights = jnp.where(causes == Cause.NONE, local.weights, 0)
        return from_factors(left, right, weights), flags

    @property
    def middle_size(self) -> int:
        return 0 if has_many_classes(self.integrand) else self.integrand.numbers

    def middle(self, values: list[jax.Array], point: Point, probe: list[jax.Array]) -> Middle:
        if has_many_classes(self.integrand):
            return over_classes(self.integrand, values, probe)
        return super().middle(values, point, probe)

    def require_regular(self, problem: Problem, flags: Flags) -> None:
        if flags.irregular and has_many_classes(self.integrand):
            raise RegularityError(
                "The probabilities of the classes do not sum to 1. Use log_softmax, and a support "
                "that runs over every class."
            )
        if flags.irregular:
            raise not_regular(problem, self.integrand)

    def row_information(self, linear: list[Linear], point: Point, width: int) -> RowInformation:
        integrand, values, n = self.integrand, [v for v, _ in linear], point.n
        moments = integrand.for_rows(integrand.moments(values, jnp.asarray(True)), n)
        J, size = integrand.jacobian(linear, n, width), len(moments.second)
        fixed, along = jax.lax.stop_gradient((moments, J))
        causes = jnp.maximum(
            density_faults(fixed, integrand.normalized, has_moving_zero(integrand, values, *point)),
            score_faults(project(fixed, along), integrand.centred),
        )
        F = moments.second.transpose(2, 0, 1).reshape(n, len(J) // n, size, size)
        return RowInformation(self.columns(linear, n, width), F, causes.reshape(n, -1).any(axis=1))

    def columns(self, linear: list[Linear], n: int, width: int) -> jax.Array:
        J = self.integrand.jacobian(linear, n, width)
        return J.reshape(n, J.size // (n * width), width)

    def _causes(self, moments: Moments, J: jax.Array, local: Local, values: list[Any]) -> jax.Array:
        integrand, (shared, data, _, weights) = self.integrand, local
        has_zero = has_moving_zero(
            integrand, values, shared.theta, shared.consts, data, len(weights)
        )
        faults = density_faults(moments, integrand.normalized, has_zero)
        judged = partial(score_faults, centred=integrand.centred)
        if not self.cut.etas and not self.cut.chained:
            return jnp.maximum(faults, judged(project(moments, J)))
        plain = judged(project(moments))
        if integrand.head.size < 2 and not may_have_zeros(integrand):
            return jnp.maximum(faults, plain)

        def along_theta() -> jax.Array:
            linear = in_theta(self.seam, shared.theta, shared.consts, data, len(weights))
            return judged(
                project(moments, integrand.jacobian(linear, len(weights), shared.theta.size))
            )

        return jnp.maximum(faults, when(plain.any(), along_theta, plain))
