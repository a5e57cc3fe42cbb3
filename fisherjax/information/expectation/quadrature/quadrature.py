"""The expectation of a model with a support, and of any function by the same integrator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np

from fisherjax.core.engine.line import UNCAPPED, natural_scale
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, nan_unless
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.internals import is_outermost
from fisherjax.core.verify.checks import verify
from fisherjax.core.verify.refusals import SpecialCase
from fisherjax.core.verify.verdict import EXAMPLE_ROWS, Examples
from fisherjax.information.expectation.base import Expectation, Means, Measurements, OfLogs, Total
from fisherjax.information.expectation.job import SeamPass, in_theta
from fisherjax.information.expectation.quadrature.diagnosis import diagnose, not_regular
from fisherjax.information.expectation.quadrature.integral import Integral
from fisherjax.information.expectation.quadrature.integrand import Integrand, bind_support
from fisherjax.information.expectation.quadrature.inversion import tabulated
from fisherjax.information.expectation.quadrature.nearby import is_biased_nearby
from fisherjax.information.expectation.quadrature.shortcuts import (
    by_first_terms,
    by_formula,
    with_fallback,
)
from fisherjax.information.given import Given
from fisherjax.models.model import Model

_DIFFERENCED = 20  # parameters whose curvature is measured, at two passes each
_DIFFERENCE = 1e-4  # the step for that, in standard errors of one observation


@dataclass(frozen=True)
class Quadrature(Expectation):
    traced: Problem
    integrand: Integrand
    only: SeamPass | None = None  # the one pass of a stage

    method = "Integrated over the support."

    @property
    def whole(self) -> Problem:
        return self.traced

    @cached_property
    def per_row(self) -> Integral:
        seam, traced_weights = self.integrand.seam, is_traced(self.whole.rows.weights)
        return Integral(seam.body, 1, traced_weights, False, seam, self.integrand)

    @property
    def is_costly(self) -> bool:
        return self.integrand.iterates or super().is_costly

    @property
    def is_scalar(self) -> bool:
        return math.prod(self.integrand.entries) == 1

    def at(self, theta: Array) -> Self:
        return replace(self, given=replace(self.given, theta=theta), traced=self.whole.at(theta))

    def stages(self) -> list[Self]:
        if not (shortcut := self._shortcut):
            return [self]
        return [replace(self, only=job) for job in (shortcut, self.per_row)]

    def total(self, look_nearby: bool = False) -> Total:
        return Total(self._integral(look_nearby or not self.model.normalized))

    def verified(self, theta: Array, rows: Rows, matrix: Array, flags: Flags) -> Array:
        moved = replace(self, traced=self.whole.at(theta).on(rows))
        return moved._checked(matrix, flags, look_nearby=not self.model.normalized)

    def mean_of(self, fn: OfLogs) -> Means:
        return integrated_mean(self.model, self.given, fn)

    def draw(self, n: int) -> Callable[[jax.Array], PyTree]:
        if self.model.sample is not None:
            return super().draw(n)
        cells = tabulated(self.body, self.integrand)
        cells = cells._replace(origin=np.broadcast_to(cells.origin, (n, *self.integrand.entries)))
        dtype = next((var.dtype for var in self.whole.likelihood.responses), self.whole.theta.dtype)
        return lambda key: cells.draw(key).astype(dtype)

    def measure(self) -> Measurements:
        problem, theta = self.body, np.asarray(self.body.theta)
        found = diagnose(problem, self.integrand)
        masses = found.rows.mass[found.rows.seen]
        mass = float(masses[np.argmax(np.abs(masses - 1))])
        if found.stopped or not np.isfinite(found.variance).all():
            return Measurements(mass)

        # The derivative of the mean score is its variance less the curvature.
        curvature = np.full(theta.size, np.nan)
        scale = np.asarray(natural_scale(theta, found.variance / problem.rows.n, UNCAPPED))
        for i, unit in enumerate(np.eye(min(theta.size, _DIFFERENCED), theta.size)):
            step = _DIFFERENCE * scale[i]
            sides = (replace(problem, theta=theta + t * unit) for t in (step, -step))
            up, down = (diagnose(side, self.integrand).mean[i] for side in sides)
            curvature[i] = found.variance[i] - (up - down) / (2 * step)
        return Measurements(mass, found.mean, found.variance, curvature)

    def _integral(self, look_nearby: bool) -> jax.Array:
        self.body.require_room()
        self.per_row.require_room()
        return self._checked(*self._folded(), look_nearby)

    def _folded(self) -> tuple[Array, Flags]:
        body, sums = self.body, self.per_row
        if self.only:
            return self.only.total(body)
        shortcut = self._shortcut if is_outermost() else by_formula(sums)
        return with_fallback(shortcut, sums, body) if shortcut else sums.total(body)

    @property
    def _shortcut(self) -> SeamPass | None:
        return by_formula(self.per_row) or by_first_terms(self.per_row, self.body)

    def _checked(self, matrix: Array, flags: Flags, look_nearby: bool) -> jax.Array:
        direct, integrand = not is_traced((matrix, flags)), self.integrand
        whole, body = self.whole.constant(), self.body.constant()
        is_irregular = direct and flags.refused and not flags.failed
        if is_irregular and not whole.likelihood.bands:  # a special case would be the better cause
            raise not_regular(body, integrand)
        rows = partial(_with_typical_responses, whole, body, integrand)
        examples = Examples(whole, rows, integrand.head.has_own_rules)
        verdict = verify(body, 1, flags, matrix, examples=examples)
        if is_irregular and not isinstance(verdict.error, SpecialCase):
            raise not_regular(body, integrand)
        checked = verdict.enforce(verdict.matrix)
        if not look_nearby:
            return checked
        is_biased = is_biased_nearby(body, self.per_row, verdict.information, direct)
        return checked if direct else nan_unless(~is_biased, checked)


def _with_typical_responses(whole: Problem, body: Problem, integrand: Integrand) -> Rows:
    rows = body.sample(EXAMPLE_ROWS)
    y = _typical(integrand, body.theta, body.consts, rows.data, rows.n)
    weights = rows.weights.reshape(-1, *[1] * len(integrand.entries)) + np.zeros(y.shape, y.dtype)
    ys = [y.astype(var.dtype) for var in whole.likelihood.responses]
    return Rows([*ys, *rows.data], weights, rows.n)


@jit(0, 4, brief=True)
def _typical(
    integrand: Integrand, theta: Array, consts: Sequence[Array], data: Sequence[Array], n: int
) -> jax.Array:
    values = [value for value, _ in in_theta(integrand.seam, theta, consts, data, n)]
    return integrand.typical(values, n)


@dataclass(frozen=True)
class _Tilt(Model):
    """A density whose log is moved by `params[0]`, and by `params[1]` in some way of its own."""

    owners: tuple[Callable[..., Any], ...] = ()

    @property
    def sources(self) -> tuple[Any, ...]:
        return self.owners


def mean_slope(
    log: Callable[..., jax.Array], support: Any, at: PyTree, given: Given, *models: Model
) -> jax.Array:
    """Returns Σ w E[∂ log / ∂t] at t = `at`, where `log(t, y, *x)` is there the first of `models`.

    That is the information between t and a constant term, whose score is 1.
    """

    def tilted(moved: PyTree, y: jax.Array, *x: PyTree) -> jax.Array:
        return log(moved[1], y, *x) + moved[0]

    owners = tuple(source for model in models for source in model.sources)
    tilt = _Tilt(tilted, support, None, models[0].normalized, owners)
    theta, layout = ravel((0.0, at), given.theta.dtype)
    given = replace(given, theta=theta, layout=layout)
    bound = bind_support(tilt, given)
    assert bound is not None
    quadrature = Quadrature(tilt, given, bound[0], replace(bound[1], centred=False))
    return quadrature._integral(look_nearby=False)[0, 1:]


def integrated_mean(
    model: Model, given: Given, fn: OfLogs, substitute: Callable[..., PyTree] | None = None
) -> jax.Array:
    """Returns `Expectation.mean_of`. `substitute(z, *x)` gives y, and the log-density of z."""

    def tilted(steps: PyTree, z: jax.Array, *x: PyTree) -> jax.Array:
        y, base = substitute(z, *x) if substitute else (z, None)
        log = model.terms(given.params, y, *x)
        values = fn(log, lambda params: model.terms(params, y, *x))
        tilt = sum(step * value for step, value in zip(steps, values, strict=True))
        return (log if base is None else base) + tilt

    def support(*x: PyTree) -> Any:
        return model.support_at(given.params, *x)

    count = len(jax.eval_shape(lambda log: fn(log, lambda _: log), 0.0))
    return mean_slope(tilted, support, tuple(np.zeros(count)), given, model)
