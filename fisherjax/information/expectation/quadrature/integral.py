"""Expected information by integrating or summing the head over its support."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.assemble import Curvature, products
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.fold import fold
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Arguments, Columns, Flags
from fisherjax.core.engine.problem import Problem, constant, sample
from fisherjax.core.integrate.moments import Moments
from fisherjax.core.runtime.arrays import is_traced, nan_unless
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import loop, when
from fisherjax.core.tracing.program import total_size
from fisherjax.core.verify.refusals import SpecialCase
from fisherjax.core.verify.verdict import Examples, verify
from fisherjax.information.expectation.job import (
    Point,
    RowInformation,
    SeamPass,
    body_problem,
    in_theta,
)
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


def integral(whole: Problem, integrand: Integrand, look_nearby: bool) -> jax.Array:
    """With `look_nearby`, the score must have mean zero 0.1 standard errors away as well."""
    problem, job = bind_integral(whole, integrand)
    problem.require_room()
    job.require_room()
    matrix, flags = problem.fold(job, problem.arguments())
    return checked_integral(whole, problem, job, matrix, flags, look_nearby)


def bind_integral(whole: Problem, integrand: Integrand) -> tuple[Problem, "Integral"]:
    problem, seam = body_problem(whole, integrand.seam), integrand.seam
    return problem, Integral(seam.body, 1, is_traced(problem.rows.weights), False, seam, integrand)


def checked_integral(
    whole: Problem, problem: Problem, job: "Integral", matrix: Any, flags: Flags, look_nearby: bool
) -> jax.Array:
    direct, integrand = not is_traced((matrix, flags)), job.integrand
    whole, problem = constant(whole), constant(problem)
    is_irregular = direct and flags.refused and not flags.failed
    if is_irregular and not whole.likelihood.bands:  # a special case would be the better cause
        raise not_regular(problem, integrand)

    def with_responses() -> Columns:
        data, weights = sample(problem, 16)
        y = _typical(integrand, problem.theta, problem.consts, data, len(weights))
        weights = weights.reshape(-1, *[1] * len(integrand.entries)) + np.zeros(y.shape, y.dtype)
        return Columns(
            [*(y.astype(var.dtype) for var in whole.likelihood.responses), *data], weights
        )

    examples = Examples(whole, with_responses, integrand.head.has_own_rules)
    verdict = verify(problem, 1, flags, matrix, examples=examples)
    if is_irregular and not isinstance(verdict.error, SpecialCase):
        raise not_regular(problem, integrand)
    matrix = verdict.enforce(verdict.matrix)
    if not look_nearby:
        return matrix
    biased = _is_biased_nearby(problem, job, verdict.information, direct)
    return matrix if direct else nan_unless(~biased, matrix)


@jit(0, 4, brief=True)
def _typical(integrand: Integrand, theta: Any, consts: Any, data: Any, n: int) -> jax.Array:
    values = [value for value, _ in in_theta(integrand.seam, theta, consts, data, n)]
    return integrand.typical(values, n)


def _is_biased_nearby(
    problem: Problem, job: "Integral", information: jax.Array, direct: bool
) -> Any:
    """A binomial without its coefficient has a mean score of zero at ½, and only there."""
    theta = problem.theta
    step = Line(theta, problem.consts, natural_scale(theta, information)).direction
    step *= 0.1 * math.sqrt(theta.size)

    if not direct:
        return _traced_nearby(job, problem.n, problem.arguments(), problem.rows, step).refused
    step, flags = _nearby(partial(problem.fold, job), problem.arguments(), np.asarray(step))
    if flags.refused:
        raise not_regular(replace(problem, theta=theta + step), job.integrand, nearby=True)
    return False


@jit(0, 1)
def _traced_nearby(
    job: "Integral", n: int, arguments: Arguments, rows: Columns, step: Any
) -> Flags:
    return _nearby(partial(fold, job, rows=rows, n=n), arguments, step)[1]


def _nearby(run: Callable[..., Any], arguments: Arguments, step: Any) -> tuple[Any, Flags]:
    """A step that is short enough to stay in the model's domain, and the flags at its end."""

    def attempt(state: tuple[Any, Any, Flags]) -> tuple[Any, Any, Flags]:
        tries, step = state[0] + 1, state[1] / -4
        return tries, step, run(arguments._replace(theta=arguments.theta + step))[1]

    def left_the_domain(state: tuple[Any, Any, Flags]) -> Any:
        return (state[2].failed | state[2].irregular) & (state[0] < 12)

    return loop(left_the_domain, attempt, (0, -4 * step, Flags(failed=np.True_)))[1:]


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

    def sandwich(self, linear: list[Linear], point: Point, width: int) -> RowInformation:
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
        awakens = has_moving_zero(
            integrand, values, shared.theta, shared.consts, data, len(weights)
        )
        faults = density_faults(moments, integrand.normalized, awakens)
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
