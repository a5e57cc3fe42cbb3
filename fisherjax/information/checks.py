"""Whether a result stands. A failure raises in a direct call, and is NaN in a traced one."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, is_traced, nan_unless
from fisherjax.engine.cancellation import can_cancel, cancelled, looks_cancelled, without
from fisherjax.engine.differences import Differences, Line, natural_scale
from fisherjax.engine.kinks import kinked, may_have_kinks
from fisherjax.engine.passes import Pass, Rows
from fisherjax.information.problem import Problem
from fisherjax.information.refusals import has_kinks, not_confirmed, not_finite


def checked_scores(problem: Problem, scores: jax.Array, finite: jax.Array) -> jax.Array:
    direct = not is_traced((scores, finite))
    if direct and not finite:
        raise not_finite(problem, 1, ~np.isfinite(np.asarray(scores)).all(axis=0))
    ok: Any = finite
    if problem.likelihood.suspects:
        problem = _constant(problem)
        ok = _confirmed(problem, 1, _mean_squares(scores), direct) & (direct or finite)
    return scores if direct else nan_unless(ok, scores)


def checked_matrix(problem: Problem, order: int, matrix: jax.Array, finite: jax.Array) -> jax.Array:
    direct = not is_traced((matrix, finite))
    problem = _constant(problem)
    likelihood, theta, weights = problem.likelihood, problem.theta, problem.rows.weights
    information = _mean_diagonal(matrix, problem.observations if weights is None else weights.sum())
    if direct and not finite:
        raise not_finite(problem, order, ~np.isfinite(np.asarray(information)))
    if can_cancel(likelihood) and (
        not direct or looks_cancelled(np.asarray(theta), np.asarray(information))
    ):
        sample = _sample(problem, 16)
        absent = cancelled(likelihood, order, theta, problem.consts, information, sample)
        matrix, information = without(matrix, absent), jnp.where(absent, 0, information)
    ok = _confirmed(problem, order, information, direct) if likelihood.suspects else True
    return matrix if direct else nan_unless(finite & ok, matrix)


def _confirmed(problem: Problem, order: int, information: jax.Array, direct: bool) -> Any:
    """Whether differences bear out the derivatives, given one observation's `information`."""
    likelihood, theta, consts = problem.likelihood, problem.theta, problem.consts
    line = Line(theta, consts, natural_scale(theta, information))
    wrong = problem.fold(Differences(likelihood, order), line)
    if direct and wrong:
        raise not_confirmed(problem, order, line)
    jumps: Array = np.zeros((), bool)
    if order == 2 and may_have_kinks(likelihood):
        jumps = kinked(likelihood, theta, consts, information, _sample(problem, 256))
    if direct and np.asarray(jumps).any():
        raise has_kinks(problem, np.asarray(jumps))
    return direct or (wrong == 0) & ~jumps.any()


@jax.jit
def _mean_diagonal(matrix: jax.Array, count: Any) -> jax.Array:
    mean = jnp.diagonal(matrix) / jnp.where(count > 0, count, 1)
    return jax.lax.stop_gradient(mean.astype(matrix.dtype))


@jax.jit
def _mean_squares(scores: jax.Array) -> jax.Array:
    """From about a thousand rows: it only sets the step of a finite difference."""
    return jax.lax.stop_gradient(jnp.mean(scores[:: max(1, len(scores) // 1000)] ** 2, axis=0))


def _constant(problem: Problem) -> Problem:
    """The checks hold loops that cannot be differentiated, and need not be."""
    theta, consts, rows = jax.tree.map(
        lambda v: jax.lax.stop_gradient(v) if is_traced(v) else v,
        (problem.theta, problem.consts, problem.rows),
    )
    return replace(problem, theta=theta, consts=consts, rows=rows)


def _sample(problem: Problem, most: int) -> Rows:
    """Rows from all over the data, with explicit weights."""
    data, weights = problem.rows
    size = min(problem.n, most, Pass(problem.likelihood, 1).chunk_rows(alone=True))
    if weights is None:
        weights = np.ones((size, *problem.likelihood.value.shape))
        index = np.arange(size) * problem.n // size
    elif problem.joint:
        index = np.zeros(1, int)
    else:
        # Rows of weight 0 may hold anything, so choose among the others.
        xp = jnp if is_traced(weights) else np
        rank = xp.cumsum(weights > 0)
        index = xp.searchsorted(rank, xp.arange(size) * rank[-1] // size + 1) % problem.n
        weights = weights[index]
    data = [jnp.asarray(v)[index] if is_traced((v, index)) else _take(v, index) for v in data]
    return Rows(data, weights.astype(problem.theta.dtype))


def _take(leaf: Any, index: np.ndarray) -> Any:
    on_host = jax.default_backend() == "cpu" and isinstance(leaf.dtype, np.dtype)
    return (np.asarray(leaf) if on_host else leaf)[index]
