"""Whether a result stands. A failure raises in a direct call, and is NaN in a traced one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, frozen, is_traced, namespace, nan_unless
from fisherjax.compiling import jit, jit_if_traced
from fisherjax.devices import take_rows
from fisherjax.engine.cancellation import can_cancel, cancelled, looks_cancelled, without
from fisherjax.engine.control import when
from fisherjax.engine.differences import Differences, Line, natural_scale
from fisherjax.engine.fold import fold
from fisherjax.engine.kinks import kinked, may_have_kinks
from fisherjax.engine.passes import Flags, Pass, Rows
from fisherjax.information.problem import Problem
from fisherjax.information.refusals import has_kinks, not_confirmed, not_finite


def checked_scores(problem: Problem, scores: jax.Array, flags: Flags) -> jax.Array:
    direct = not is_traced((scores, flags))
    if direct and flags.failed:
        raise not_finite(problem, 1, ~np.isfinite(np.asarray(scores)).all(axis=0))
    wrong = disagrees(constant(problem), 1, lambda: _mean_squares(scores), flags, direct)
    return scores if direct else nan_unless(~(flags.failed | wrong), scores)


def checked_matrix(problem: Problem, order: int, matrix: jax.Array, flags: Flags) -> jax.Array:
    direct = not is_traced((matrix, flags))
    problem = constant(problem)
    information = per_observation(problem, matrix)
    if direct and flags.failed:
        raise not_finite(problem, order, ~np.isfinite(np.asarray(information)))
    absent = find_cancelled(problem, order, information, lambda: sample(problem, 16))
    if absent is not None:
        matrix, information = without(matrix, information, absent)
    wrong = disagrees(problem, order, lambda: information, flags, direct)
    jumps = find_kinks(problem, information) if order == 2 else np.zeros(0, bool)
    if direct and jumps.any():
        raise has_kinks(problem, np.asarray(jumps))
    return matrix if direct else nan_unless(~(flags.failed | wrong | jumps.any()), matrix)


def find_kinks(problem: Problem, information: Array) -> Array:
    """Which scores have jumps that the Hessian misses."""
    likelihood = problem.likelihood
    if not may_have_kinks(likelihood):
        return np.zeros(problem.theta.size, bool)
    jumps = kinked(likelihood, problem.theta, problem.consts, information, sample(problem, 256))
    return namespace(jumps).asarray(jumps)


def per_observation(problem: Problem, matrix: Array) -> Any:
    """The diagonal of the information in an average observation."""
    count = problem.total_weight
    xp = namespace((matrix, count))
    return frozen((xp.diagonal(matrix) / xp.where(count > 0, count, 1)).astype(matrix.dtype))


def find_cancelled(
    problem: Problem, order: int, information: jax.Array, rows: Callable[[], Rows]
) -> jax.Array | None:
    """Which parameters cancel out in a few `rows()`, or None if none is seen to."""
    likelihood, theta = problem.likelihood, problem.theta
    if not can_cancel(likelihood) or not (
        is_traced((theta, information))
        or looks_cancelled(np.asarray(theta), np.asarray(information))
    ):
        return None
    absent = cancelled(likelihood, order, theta, problem.consts, information, rows())
    return absent if is_traced(absent) or np.asarray(absent).any() else None


def disagrees(
    problem: Problem, order: int, information: Callable[[], jax.Array], flags: Flags, direct: bool
) -> Any:
    """Whether differences contradict the derivatives. `information()` is one observation's."""
    if not problem.likelihood.suspects or (direct and not flags.doubtful):
        return False
    job = Differences(problem.likelihood, order)
    line = Line(problem.theta, problem.consts, natural_scale(problem.theta, information()))
    if not direct:
        return _any_unconfirmed(job, problem.n, flags.doubtful, line, problem.rows)
    if problem.fold(job, line):
        raise not_confirmed(problem, order, line)
    return False


@jit_if_traced(0, 1)
def _any_unconfirmed(job: Differences, n: int, doubtful: Any, line: Line, rows: Rows) -> Any:
    return when(doubtful, lambda: fold(job, line, rows, n) > 0, np.False_)


@jit(brief=True)
def _mean_squares(scores: jax.Array) -> jax.Array:
    """From about a thousand rows: it only sets the step of a finite difference."""
    return jax.lax.stop_gradient(jnp.mean(scores[:: max(1, len(scores) // 1000)] ** 2, axis=0))


def constant(problem: Problem) -> Problem:
    """The checks hold loops that cannot be differentiated, and need not be."""
    problem = problem.sampled()
    theta, consts, rows = frozen((problem.theta, problem.consts, problem.rows))
    return replace(problem, theta=theta, consts=consts, rows=rows)


def sample(problem: Problem, most: int) -> Rows:
    """Rows from all over the data, with explicit weights."""
    data, weights = problem.rows
    job = Pass(problem.likelihood, 1)
    size = min(problem.n, most, job.chunk_rows(alone=True), job.most_rows)
    if weights is None:
        weights = np.ones((size, *problem.likelihood.value.shape))
        index = np.arange(size) * problem.n // size
    elif problem.joint:
        index = np.zeros(1, int)
    else:
        # Rows of weight 0 may hold anything, so choose among the others.
        xp = namespace(weights)
        rank = xp.cumsum(weights > 0)
        index = xp.searchsorted(rank, xp.arange(size) * rank[-1] // size + 1) % problem.n
        weights = weights[index]
    return Rows([take_rows(leaf, index) for leaf in data], weights.astype(problem.theta.dtype))
