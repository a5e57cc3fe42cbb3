"""A sample that holds the few rows with a kink, if they carry a real share of the information."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import RowGradients
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.data import scattered
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.tracing.likelihood import Likelihood, is_guard
from fisherjax.core.tracing.primitives import LOOKUPS
from fisherjax.core.tracing.switches import switches

_SELECTIONS = LOOKUPS | {"select_n", "mul", "dot_general", "cond"}


def kink_sample(problem: Problem, information: Array, most: int) -> Rows:
    """Returns rows of which half are drawn by their squared scores, with weights that undo that.

    If every row has the same kinks, an even sample serves.
    """
    even, likelihood = problem.sample(most), problem.likelihood
    if (count := even.n) >= problem.rows.n or problem.rows.is_stream or not _kinks_vary(likelihood):
        return even
    line = Line(problem.theta, problem.consts, natural_scale(problem.theta, information))
    squares, given = problem.each_row(_SquaredScores(likelihood, 1), line), problem.rows.weights
    xp = namespace((squares, given))
    weights = xp.ones_like(squares) if given is None else given
    sizes = xp.where((weights > 0) & xp.isfinite(squares), weights * squares, 0)
    chances = sizes / xp.where(sizes.any(), sizes.sum(), 1) + (weights > 0) / (weights > 0).sum()
    places = (scattered(count, count**2) + 0.5) / count**2
    index = xp.searchsorted(xp.cumsum(chances), places * chances.sum())
    shares = weights[index] / chances[index]
    shares *= even.weights.sum() / shares.sum()
    return problem.rows.take(index, shares.astype(squares.dtype))


@lru_cache
def _kinks_vary(likelihood: Likelihood) -> bool:
    """Whether the data may keep a kink in some rows and drop it in others."""
    program, own = likelihood.program, likelihood.per_row
    kinked = program.downstream(var for op in switches(likelihood) for var in op.outputs)
    choices = own - program.downstream([likelihood.theta])
    return any(
        op.name in _SELECTIONS
        and not kinked.isdisjoint((*op.inputs, *op.outputs))
        and not choices.isdisjoint(op.inputs)
        and not is_guard(program, op)
        for op in program.ops
    )


class _SquaredScores(RowGradients):
    def in_rows(self, line: Line, chunk: Chunk) -> jax.Array:
        """Returns the squared length of each row's score, in units of the line's scale."""

        def square(row: Sequence[Array]) -> jax.Array:
            score = self.modes.gradient(self.likelihood.near(line.theta, row, line.consts))
            return jnp.sum((line.scale * score(line.theta)) ** 2)

        return jax.vmap(square)(chunk.rows.data)
