"""What a fit minimises: minus the log-likelihood and minus the log-prior, as passes over data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.domain import barrier
from fisherjax.core.engine.expansion import Expand, Slopes
from fisherjax.core.engine.fold import Plan, make_plan
from fisherjax.core.engine.job import Job
from fisherjax.core.engine.knots import knots, row_switches
from fisherjax.core.engine.passes import Arguments, Columns
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.engine.values import Values
from fisherjax.core.inputs.data import scattered
from fisherjax.core.optimise.objective import Expansion, Knots, Value
from fisherjax.core.runtime.arrays import Array, PyTree, host_or_traced, is_traced
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.switches import may_bend

_STATIC = {"static": True}
_LANDMARKS = 48
_KNOT_ROWS = 128
_THINNING, _ROWS_PER_PARAMETER, _FEWEST_ROWS = 24, 60, 2000  # the size of a subsample


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A pass over rows as a function of theta, times a `factor`."""

    arguments: Arguments  # without theta
    rows: Rows
    job: Job = field(metadata=_STATIC)
    plan: Plan | None = field(metadata=_STATIC)
    factor: float = field(default=1, metadata=_STATIC)

    def __call__(self, theta: Array) -> Any:
        """Returns an `Expansion`, or a `Value` if that is the job."""
        arguments = self.arguments._replace(theta=theta.astype(self.job.dtype))
        found = self.rows.fold(self.job, arguments, self.plan)
        found = found if is_traced(found) else jax.tree.map(np.asarray, found)
        if isinstance(self.job, Values):
            return Value(*found)
        if isinstance(self.job, Slopes):
            (value, magnitude, past_poles), failed = found[:3], ~np.isfinite(found).all()
            return Expansion(value, found[3:], np.zeros(()), magnitude, 0.0, past_poles, failed)
        sums = (self.factor * total for total in found[:-1])
        return Expansion(*sums)._replace(failed=found.flags.failed, doubtful=found.flags.doubtful)

    def subsample(self, p: int) -> "Term | None":
        """Returns a stand-in on evenly spread rows that runs the same code, if rows are many."""
        size = max(self.rows.n // _THINNING, _ROWS_PER_PARAMETER * p, _FEWEST_ROWS)
        few = self.rows.thinned(size, self.plan)
        return replace(self, rows=few, factor=self.rows.factor_of(few)) if few else None


def term(problem: Problem, job: Job, is_rare: bool = False) -> Term:
    """Returns the pass of `job` as a function of theta. One that `is_rare` is planned late."""
    arguments, rows = problem.arguments(), problem.rows
    plan = None if is_rare else make_plan(job, arguments, rows.columns, rows.n)
    return Term(arguments._replace(theta=None), rows, job, plan)


def expansion(problem: Problem, order: int, traced_weights: bool = False) -> Term:
    return term(problem, Expand(problem.likelihood, order, traced_weights, problem.unrolls))


def slopes_alone(problem: Problem) -> Term:
    return term(problem, Slopes(problem.likelihood, 1))


def value_alone(problem: Problem) -> Term:
    return term(problem, Values(problem.likelihood, 1), is_rare=True)


def barrier_term(problem: Problem) -> Term | None:
    """Returns minus the logarithms of the distances to the domain's edges, if it has any."""
    if (logarithms := barrier(problem.likelihood)) is None:
        return None
    problem = problem.with_weights(None) if problem.joint else problem
    job = Expand(logarithms, 2, False, False)
    return term(replace(problem, likelihood=logarithms), job, is_rare=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum:
    terms: list[Term]  # of the data, and of any prior

    def __call__(self, theta: Array) -> Any:
        def add(a: PyTree, b: PyTree) -> PyTree:
            return jax.tree.map(lambda u, v: u + v, a, b)

        return reduce(add, (each(theta) for each in self.terms))


def landmarks(problem: Problem) -> np.ndarray:
    """Returns some numbers from each array of the data, and from those that are closed over."""
    arrays = [*problem.sample(_LANDMARKS).data, *problem.consts]
    arrays = [
        v for v in arrays if jnp.issubdtype(v.dtype, np.number) and np.isrealobj(v) and v.size
    ]
    count = max(_LANDMARKS // max(len(arrays), 1), 4)
    found = [np.asarray(v).reshape(-1)[scattered(count, v.size)] for v in arrays[:_LANDMARKS]]
    numbers = np.unique(np.concatenate([np.zeros(0), *found]))
    return numbers[np.isfinite(numbers)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KnotFinder:
    consts: Sequence[Array]
    rows: Columns
    likelihood: Likelihood = field(metadata=_STATIC)

    def __call__(self, theta: Array) -> Knots:
        found = knots(
            self.likelihood, theta.astype(self.likelihood.theta.dtype), self.consts, self.rows
        )
        return Knots(*(host_or_traced(found)))


def knot_finder(problem: Problem) -> KnotFinder | None:
    likelihood = problem.likelihood
    if not may_bend(likelihood) or not row_switches(likelihood) or not likelihood.modes(1).forward:
        return None
    return KnotFinder(problem.consts, problem.sample(_KNOT_ROWS).columns, likelihood)
