"""The probabilities of responses that a row did not have.

A likelihood computes only that of the observed one. If a category is empty, nothing keeps its
probability above 0, and the others gain: the cut points of an ordinal model cross.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.devices import fetched
from fisherjax.core.tracing.likelihood import Likelihood

_ROWS, _MOST_CATEGORIES = 32, 256
_ROUNDED, _EXCESS = 1e-5, 1e-3  # in a sum of probabilities
_SHIFTS = frozenset({"slice", "scan", "while", "cumsum", "rev"})


def has_excess_probability(problem: Problem, start: Array) -> bool:
    """Whether the probabilities of the categories add up to 1 at `start`, and to more here."""
    likelihood = problem.likelihood
    if not _has_a_term_for_each_response(likelihood):
        return False
    y = fetched(problem.rows.data[0])
    if y.dtype.kind not in "iuf" or not (y == y.round()).all() or np.ptp(y) >= _MOST_CATEGORIES:
        return False
    categories = np.arange(y.min(), y.max() + 1, dtype=y.dtype)
    covariates = problem.sample(_ROWS).data[1:]
    before, after = (
        np.asarray(_total(likelihood, theta, categories, covariates, problem.consts))
        for theta in (start, problem.theta)
    )
    return bool((abs(before - 1) < _ROUNDED).all() and np.median(after) > 1 + _EXCESS)


def _has_a_term_for_each_response(likelihood: Likelihood) -> bool:
    """Whether y has one number for each term, and none of them is a lag in another's term."""
    responses, program = likelihood.responses, likelihood.program
    if [var.shape for var in responses] != [likelihood.value.shape]:
        return False
    if not likelihood.value.shape:  # a model of one row sees no other response
        return True
    read = program.downstream(responses, lambda op, var: var not in likelihood.active)
    return not any(op.names & _SHIFTS and not read.isdisjoint(op.inputs) for op in program.ops)


@jit(0, brief=True)
def _total(
    likelihood: Likelihood,
    theta: Array,
    categories: Array,
    covariates: Sequence[Array],
    consts: Sequence[Array],
) -> jax.Array:
    """Returns for each row the sum of those probabilities that are not negative."""

    def in_rows(y: jax.Array) -> jax.Array:
        def one(row: Sequence[Array]) -> jax.Array:
            responses = jnp.broadcast_to(y, likelihood.value.shape)
            return likelihood.program(theta, responses, *row, *consts)[0]

        return jnp.ravel(jax.vmap(one)(covariates) if covariates else one([]))

    return jnp.nansum(jnp.exp(jax.lax.map(in_rows, categories)), axis=0)
