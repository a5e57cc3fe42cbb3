"""Batches of matrices that are small enough for jaxlib before 0.12 not to split among threads.

A split batch waits for its parts while it holds a thread. So two at once hang a two-core machine.
"""

import sys
from functools import lru_cache

import jax

from fisherjax.devices import on_cpu
from fisherjax.engine.jaxprs import factoring_cost
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.primitives import FACTORINGS

_UNSPLIT = 50_000  # operations; jaxlib splits from 200,000, by a count that is up to 4 times ours


def most_matrices(cost: int) -> int:
    may_hang = cost and on_cpu() and jax.__version_info__ < (0, 12)
    return max(1, _UNSPLIT // cost) if may_hang else sys.maxsize


@lru_cache(maxsize=128)
def most_rows(likelihood: Likelihood) -> int:
    """For one chunk, if each row has matrices of its own."""
    costs = (
        factoring_cost(op.eqn)
        for op in likelihood.program.ops
        if op.name != "custom_linear_solve"  # whose matrix was factored before it
        and not likelihood.per_row.isdisjoint(op.inputs[: 1 if op.name in FACTORINGS else None])
    )
    return most_matrices(max(costs, default=0) * likelihood.theta.size)
