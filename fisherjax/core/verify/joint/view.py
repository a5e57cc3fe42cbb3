"""A model for one row that closes over all the rows, seen as the joint model that it is."""

from collections.abc import Sequence

import jax

from fisherjax.core.engine.passes import Pass
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.trace import trace


def joint_view(problem: Problem) -> Problem | None:
    """Returns the problem as a joint one, or None if no row can enter the term of another."""
    if problem.joint:
        return problem
    if problem.rows.is_stream or not _closes_over_rows(problem.likelihood, problem.rows.n):
        return None
    problem = problem.constant()
    likelihood, program = problem.likelihood, problem.likelihood.program
    own = [op for op in program.ops if not likelihood.per_row.isdisjoint(op.outputs)]
    shared = [*dict.fromkeys(v for op in own for v in op.inputs if v not in likelihood.per_row)]
    before = program.part((likelihood.theta, *likelihood.consts), shared)
    after = program.part((*shared, *likelihood.data), [likelihood.value])
    job = Pass(likelihood, 1)
    size = min(problem.rows.n, job.chunk_rows(alone=True))

    def terms(theta: Array, *data: Sequence[Array]) -> jax.Array:
        values = before(theta, *problem.consts)
        return jax.lax.map(lambda row: after(*values, *row)[0], data, batch_size=size)

    data, weights = problem.rows.columns
    theta, *types = (jax.ShapeDtypeStruct(v.shape, v.dtype) for v in (problem.theta, *data))
    joint, consts = trace(terms, theta, types, len(likelihood.responses), [program], origins=None)
    columns, labels = [data[i][None] for i in joint.read], problem.rows.labels
    weights = None if weights is None else weights[None]
    rows = Rows(columns, weights, 1, tuple(labels[i] for i in joint.read))
    return Problem(joint, problem.layout, problem.theta, consts, rows, joint=True)


def _closes_over_rows(likelihood: Likelihood, n: int) -> bool:
    """Whether the parameters meet a closed-over array of `n` rows before they meet the data."""
    arrays = likelihood.program.downstream(var for var in likelihood.consts if n in var.shape)
    shared = (arrays & likelihood.active) - likelihood.per_row
    return bool(likelihood.data) and any(n in var.shape for var in shared)
