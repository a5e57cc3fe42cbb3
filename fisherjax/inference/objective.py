"""What a fit minimises: minus the log-likelihood and minus the log-prior, as passes over data."""

from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from fisherjax.arrays import Array, is_traced
from fisherjax.data import scattered
from fisherjax.engine.expansion import Expand, Expansion
from fisherjax.engine.fold import Plan, fold, make_plan
from fisherjax.engine.job import Job
from fisherjax.engine.passes import Arguments, Rows
from fisherjax.information.problem import Problem

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    arguments: Arguments  # without theta
    rows: Rows
    job: Job = field(metadata=_STATIC)
    n: int = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)
    factor: float = field(default=1, metadata=_STATIC)
    streamed: Any = field(default=None, metadata=_STATIC)  # its `Problem.fold`; `rows` are a sample

    def __call__(self, theta: Array) -> Expansion:
        run = self.streamed or partial(fold, rows=self.rows, n=self.n, plan=self.plan)
        found = run(self.job, self.arguments._replace(theta=theta))
        *sums, flags = found if is_traced(found) else jax.tree.map(np.asarray, found)
        factor = 1 if self.streamed else self.factor
        return Expansion(*(factor * total for total in sums), flags)  # type: ignore[call-arg]

    def subsample(self, p: int) -> "Term | None":
        """A stand-in on evenly spread rows that runs the same compiled code, if rows are many."""
        if self.streamed:
            return replace(self, streamed=None) if self.factor > 1 else None
        size = max(self.n // 24, 60 * p, 2000)
        if not self.plan.lanes or self.n < 6 * size:
            return None
        index = np.pad(scattered(size, self.n), (0, max(0, self.plan.block - size)))
        rows = jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[index], self.rows))
        return replace(self, rows=rows, n=size, factor=self.n / size)


def term(problem: Problem, job: Job) -> Term:
    arguments = problem.arguments()
    plan = make_plan(job, arguments, problem.rows, problem.n)
    found = Term(arguments._replace(theta=None), problem.rows, job, problem.n, plan)
    if problem.feed:
        return replace(found, factor=1 / problem.tally.share, streamed=problem.fold)
    return found


def expansion(problem: Problem, order: int, traced_weights: bool = False) -> Term:
    return term(problem, Expand(problem.likelihood, order, traced_weights, problem.unrolls))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    terms: list[Term]  # of the data, and of any prior

    def __call__(self, theta: Array) -> Expansion:
        def add(a: Any, b: Any) -> Any:
            return jax.tree.map(lambda u, v: u + v, a, b)

        return reduce(add, (each(theta) for each in self.terms))
