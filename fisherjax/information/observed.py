"""Scores, and the information in data that were observed."""

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.engine.fold import padded_count
from fisherjax.core.engine.information import Information
from fisherjax.core.engine.passes import Pass
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.scores import Scores
from fisherjax.core.inputs.data import first_rows
from fisherjax.core.inputs.streams import Stream
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.attempts import with_shortcuts
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.checks import checked_matrix, verify
from fisherjax.core.verify.limits import at_or_around
from fisherjax.errors import DataError
from fisherjax.information.given import bind
from fisherjax.matrix.fisher import Fisher, evaluated_at
from fisherjax.models.model import ModelLike


@lenient
@with_shortcuts
def scores(
    model: ModelLike,
    params: PyTree,
    y: PyTree,
    x: PyTree = None,
    *,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The gradient of each observation's log-likelihood in the parameters.

    The arguments and errors are those of `observed`.

    Returns:
        An (n, p) array, whose columns are in the order of `Fisher.names`.
    """
    if isinstance(y, Stream):
        raise DataError("The scores of a stream would not fit in memory. Call it on each batch.")
    problem = bind(model, params, y, x, None, dtype)
    problem.require_observations("scores")
    require_room(
        problem.observations,
        problem.theta.size,
        problem.theta.dtype,
        copies=2,
        remedy="Pass fewer rows at a time, or use fj.empirical for their outer products.",
    )
    return at_or_around(lambda theta: _scores(problem.at(theta)), problem.theta)


def _scores(problem: Problem) -> jax.Array:
    copied = sum(leaf[0].size for leaf in problem.rows.data if isinstance(leaf, np.ndarray))
    length = padded_count(Pass(problem.likelihood, 1).work, problem.rows, problem.rows.n)
    padded, flags = problem.fold(Scores(problem.likelihood, 1, length, copied))
    result = (
        padded if length == problem.rows.n else jax.device_put(first_rows(padded, problem.rows.n))
    )
    return verify(problem, 1, flags, scores=result).enforce(result)


@lenient
@with_shortcuts
def observed(
    model: ModelLike,
    params: PyTree,
    y: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    dtype: DTypeLike | None = None,
) -> Fisher:
    """The observed information: minus the Hessian of the log-likelihood, summed over rows.

    Args:
        model: `loglik(params, y, x)` for one observation, an `fj.Model` or an `fj.joint`.
        params: A pytree of real arrays and numbers. Other leaves are passed on unchanged.
        y: The responses: arrays or data frames with observations on the leading axis. Or an
            `fj.stream`, whose batches hold `x` and `weights` too.
        x: The covariates, likewise. Without them the call is `loglik(params, y)`.
        weights: How many times each row counts. A row of weight 0 may hold anything.
        dtype: `jnp.float32` opts in to single precision.

    Raises:
        FisherError: If the result cannot be right. Under `jit`, `vmap` or `grad`, a fault that
            depends on values gives NaN instead.
    """
    problem = bind(model, params, y, x, weights, dtype)
    return _fisher(problem, order=2)


@lenient
@with_shortcuts
def empirical(
    model: ModelLike,
    params: PyTree,
    y: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    dtype: DTypeLike | None = None,
) -> Fisher:
    """The empirical information: the outer product of each score with itself, summed over rows.

    It needs only first derivatives, so it is right at kinks. It estimates the expected information
    only near the estimate of a well-specified model. The arguments are those of `observed`.
    """
    problem = bind(model, params, y, x, weights, dtype)
    return _fisher(problem, order=1)


def _fisher(problem: Problem, order: int) -> Fisher:
    matrix = at_or_around(lambda at: information(problem.at(at), order), problem.theta)
    return evaluated_at(matrix, problem.theta, problem.layout, weights=problem.rows.weights)


def information(problem: Problem, order: int) -> jax.Array:
    """Returns the verified Σ w s sᵀ if `order` is 1, and -Σ w H if it is 2."""
    if order == 1:
        problem.require_observations("outer products of scores")
    problem.require_room()
    job = Information(problem.likelihood, order, is_traced(problem.rows.weights), problem.unrolls)
    return checked_matrix(problem, order, *problem.fold(job))
