"""The covariance of Newey and West, for rows that depend on their neighbours in time."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.runtime.arrays import Array, namespace, nan_unless
from fisherjax.core.verify.joint.contributions import require_whole_parts
from fisherjax.errors import InferenceError
from fisherjax.inference.covariance.base import Covariance, Sandwich
from fisherjax.inference.covariance.groups import cross_product, group_scores
from fisherjax.inference.fitting.task import Task


@dataclass(frozen=True)
class Hac(Covariance):
    lags: int

    allows_dependence = True

    def suited_to(self, task: Task) -> Covariance:
        frequencies = task.given.weights if task.given.is_stream else task.inputs["weights"]
        if frequencies is not None:
            raise InferenceError(
                "fj.hac needs one row for each time, and frequency weights do not say when the "
                "repeats occur. Repeat the rows in their order, or pass sampling_weights."
            )
        return super().suited_to(task)

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        problem = task.at(theta)
        meat = nan_unless(require_whole_parts(problem), _meat(problem, self.lags))
        return Sandwich(f"HAC (Bartlett, {self.lags} lags)", meat)


def hac(lags: int) -> Hac:
    """The Newey–West covariance: Bartlett's kernel over `lags` rows each way, in row order."""
    if not isinstance(lags, Integral) or lags < 0:
        raise InferenceError(f"lags must be a whole number of 0 or more, but got {lags!r}.")
    return Hac(int(lags))


def _meat(problem: Problem, lags: int) -> Array:
    """Returns the sum of `_windows` over the scores, with `lags` zeros before and after them."""
    if lags >= (n := problem.observations):
        raise InferenceError(f"fj.hac needs fewer lags than the {n:,} rows, but got {lags:,}.")
    zeros = np.zeros((lags, problem.theta.size), problem.theta.dtype)

    def consume(blocks: Iterator[Block]) -> tuple[Any, Array, Array]:
        """Returns the windows within this process's rows, and its first and last `lags` scores."""
        meat: Any = 0
        head = tail = _stacked(zeros[:0])
        for block in blocks:
            S = _stacked(tail, _scores(problem, block))
            head = head if len(head) == lags else S[:lags]
            meat, tail = meat + _windows(lags, S), S[max(0, len(S) - lags) :]
        return meat, head, tail

    meat, before = 0, _stacked(zeros)
    for within, head, tail in problem.rows.blocks(consume):
        meat = meat + within + _windows(lags, _stacked(before, head))
        before = _stacked(before, tail)[len(tail) :]
    return meat + _windows(lags, _stacked(before, zeros))


def _scores(problem: Problem, block: Block) -> Array:
    part = problem.on(problem.rows.of_block(block))
    (scores,), _ = group_scores(part, [(np.arange(part.observations), part.observations)])
    return scores[: block.n * problem.likelihood.value.size]


def _stacked(*scores: Array) -> Array:
    return namespace(scores).concatenate(scores)


def _windows(lags: int, scores: Array) -> Array:
    """Returns Σ W Wᵀ / (lags + 1), over the sums W of each lags + 1 successive rows.

    Two rows that are j apart share lags + 1 - j windows, which is Bartlett's weight.
    """
    xp = namespace(scores)
    total = xp.cumsum(xp.pad(scores, ((1, 0), (0, 0))), axis=0)
    windows = total[lags + 1 :] - total[: max(0, len(total) - lags - 1)]
    return cross_product(windows) / (lags + 1)
