"""A slower pass that says, by row and by parameter, how regular a model with a support is."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.sizes import chunk_shape
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Pass, write_rows
from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.data import first_rows, rounded_count
from fisherjax.errors import RegularityError, listing, name_rows
from fisherjax.information.expectation.job import in_theta
from fisherjax.information.expectation.quadrature.integrand import Integrand
from fisherjax.information.expectation.quadrature.regularity import (
    Cause,
    accepted_error,
    density_faults,
    project,
    score_faults,
)
from fisherjax.information.expectation.quadrature.zero_probability import has_moving_zero

_ALMOST_ONE = 1e-5  # a mass this close suggests a lost tail or a rounded constant


class RowFindings(NamedTuple):
    """Of the worst entry in each row."""

    seen: Any
    cause: Any
    mass: Any
    worst: Any
    undefined: Any


class Findings(NamedTuple):
    rows: RowFindings
    stopped: Any  # whether later rows were skipped: an integral that fails takes long
    mean: Any  # for each parameter, summed over the rows
    variance: Any
    at_fault: Any


@dataclass(frozen=True)
class Diagnosis(Pass):
    integrand: Integrand
    n: int

    @property
    def work(self) -> float:
        return super().work + math.prod(self.integrand.entries) * self.integrand.numbers

    def chunk_rows(self, alone: bool) -> int:
        integrand, p = self.integrand, self.likelihood.theta.size
        extra = math.prod(integrand.entries) * (integrand.numbers + 4 * integrand.head.size * p)
        return chunk_shape(self.cut, self.modes, 1, alone, extra=extra + p * self.cut.width).rows

    def start(self, arguments: Arguments) -> Findings:
        zeros, p = partial(jnp.zeros, dtype=self.dtype), arguments.theta.size
        rows = RowFindings(jnp.zeros(self.n, bool), jnp.zeros(self.n, int), *zeros((3, self.n)))
        return Findings(rows, jnp.asarray(False), zeros(p), zeros(p), jnp.zeros(p, bool))

    def step(self, arguments: Arguments, state: Findings, chunk: Chunk) -> Findings:
        (theta, consts, _), (data, weights), n = arguments, chunk.rows, len(chunk.mask)
        integrand = self.integrand
        linear = in_theta(integrand.seam, theta, consts, data, n)
        values = [value for value, _ in linear]
        moments = integrand.for_rows(integrand.moments(values, ~state.stopped), n)
        scores = project(moments, integrand.jacobian(linear, n, theta.size))
        faults = density_faults(
            moments,
            integrand.normalized,
            has_moving_zero(integrand, values, theta, consts, data, n),
        )
        weights = jnp.where(chunk.mask & ~state.stopped, 1 if weights is None else weights, 0)
        each = jnp.repeat(weights, math.prod(integrand.entries)).astype(self.dtype)
        causes = jnp.where(
            each > 0, jnp.maximum(faults, score_faults(scores, integrand.centred)), Cause.NONE
        )

        def total(v: jax.Array) -> jax.Array:
            return jnp.where(each > 0, each * v, 0).sum(axis=1)

        origin, entry = integrand.origin(values, n).ravel(), causes.reshape(n, -1).argmax(axis=1)
        mass = moments.mass * jnp.exp(moments.level)
        found = each > 0, causes, mass, moments.worst + origin, moments.undefined + origin
        rows = RowFindings(*(v.reshape(n, -1)[jnp.arange(n), entry] for v in found))
        return Findings(
            jax.tree.map(partial(write_rows, chunk=chunk), state.rows, rows),
            state.stopped | (integrand.iterates & (causes >= Cause.UNSETTLED).any()),
            state.mean + total(scores.mean),
            state.variance + total(scores.square - scores.mean**2),
            state.at_fault | (total((scores.biased | scores.moving) & (faults == Cause.NONE)) > 0),
        )


def diagnose(problem: Problem, integrand: Integrand) -> Findings:
    job = Diagnosis(problem.likelihood, 1, integrand, rounded_count(problem.rows.n))
    found = jax.device_get(problem.fold(job))
    return found._replace(rows=first_rows(found.rows, problem.rows.n))


def not_regular(problem: Problem, integrand: Integrand, nearby: bool = False) -> RegularityError:
    problem = problem.narrowed(lambda part: diagnose(part, integrand).rows.cause.any())
    found = diagnose(problem, integrand)
    cause = Cause(found.rows.cause.max()) or Cause.BIASED
    rows = np.flatnonzero(found.rows.cause == cause)
    first = RowFindings(*(v[rows[0] if len(rows) else 0] for v in found.rows))
    rows += problem.rows.first
    counted = (
        problem.rows.n if problem.rows.weights is None else np.count_nonzero(problem.rows.weights)
    )
    place = f" in {name_rows(rows)}" * (problem.rows.n > 1 and len(rows) > 0)
    place += " (later rows were not tried)" * bool(found.rows.seen.sum() < counted)
    place += " at parameters 0.1 standard errors away" * nearby
    names = listing([problem.layout.names[i] for i in np.flatnonzero(found.at_fault)])
    undefined = (
        f" The log-likelihood or its score is not a number at y = {first.undefined:.6g}: check the "
        "support and the parameters there, and write y * log(p) as xlogy(y, p)."
    ) * bool(np.isfinite(first.undefined))
    if cause == Cause.ZERO_PROBABILITY:
        message = (
            f"An outcome has a probability of exactly 0{place}, but not at parameters nearby, so "
            "its score is not defined and its information may be infinite. Move off the point "
            "where a mean or a probability is 0 or 1, or if that is rounding, work with its log "
            "or logit."
        )
    elif cause == Cause.MASS:
        message = _wrong_mass(float(first.mass), place, undefined, integrand.normalized)
    elif cause == Cause.UNSETTLED:
        near = f", near y = {first.worst:.6g}" * bool(np.isfinite(first.worst))
        message = (
            f"The integral of the squared score does not converge to "
            f"{accepted_error(problem.theta.dtype):.0e}{place}{near}. The information is infinite "
            "if the density falls steeply to zero at a point that moves with the parameters, as a "
            "triangular density does, or if its tail is too heavy: hold that parameter fixed. "
            "Otherwise the log-likelihood is too rough or too noisy there: centre y, and write it "
            f"without cancellation.{undefined}"
        )
    elif cause == Cause.MOVING:
        message = (
            f"The density{place} has an end or a jump that moves with {names or 'the parameters'}, "
            "as in a uniform whose end is a parameter. Such a model is not regular: its "
            "information is infinite, and the Cramér–Rao bound does not hold. Hold that "
            f"parameter fixed, or smooth the edge.{undefined}"
        )
    else:
        message = (
            f"The score of {names or 'the parameters'} does not have mean zero{place}, so this is "
            "not a regular density. Usual causes are a dropped term that depends on the parameters "
            "or on y, such as log(sigma) or log y! (put it back), a support that is too narrow "
            f"(widen it), and an end of the support that is a parameter (hold it fixed).{undefined}"
        )
    return RegularityError(message, rows)


def _wrong_mass(mass: float, place: str, undefined: str, normalized: bool) -> str:
    if np.isnan(mass):
        invalid = " Give each support its lower end first, and integers whole ends."
        return f"The density has no mass over its support{place}.{undefined or invalid}"
    found = f"The density has mass {mass:.9g} over its support{place}" + ", not 1." * normalized
    if abs(mass - 1) < _ALMOST_ONE:
        advice = (
            "Widen a support that cuts off a tail. If there is none, the cause is a rounded "
            "constant, or rounding error between very large terms."
        )
    elif mass > 1:
        advice = (
            "Put back any dropped term that depends on y, such as log y!, and check that the "
            "support is not too wide and holds no value twice. In place of a mask, use weights, "
            "and in place of a flag for censoring, an atom."
        )
    else:
        advice = (
            "Check that the support covers every value of y, with a point of censoring as an atom, "
            "and that no term is dropped. A narrow mode far from the others may also have been "
            "missed: split the support near it with fj.support.union."
        )
    constant = " If only a constant is dropped, pass normalized=False to fj.Model."
    return (
        f"{found.rstrip('.')}. {advice}{constant * (normalized and 0 < mass < np.inf)}{undefined}"
    )
