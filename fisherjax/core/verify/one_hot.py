"""Labels that start at 1, for the last of which `one_hot` gives zeros.

So it does for a reference class, but then some other label is 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Pass
from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, on_host
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import SPREADS
from fisherjax.core.tracing.program import Var
from fisherjax.errors import DataError


def with_checked_labels(problem: Problem) -> Problem:
    """Returns `problem` with `has_valid_labels` set. If they are not, a direct call raises."""
    if problem.has_valid_labels is not None:
        return problem
    if not (encodings := _encodings(problem.likelihood)):
        return replace(problem, has_valid_labels=np.True_)
    fixed = problem.constant()
    seen = fixed.rows.fold(_Labels(fixed.likelihood, 1), Arguments(fixed.theta, fixed.consts))
    has_zero, has_count = on_host(seen)
    is_shifted = has_count & ~has_zero
    if not is_traced(seen) and is_shifted.any():
        count = encodings[is_shifted.argmax()][1]
        raise DataError(
            f"one_hot with {count} classes gets the label {count}, for which it gives zeros, and "
            "no label is 0. If the labels start at 1, subtract 1. For a reference class, give it "
            "the label -1."
        )
    return replace(problem, has_valid_labels=~is_shifted.any())


@lru_cache
def _encodings(likelihood: Likelihood) -> tuple[tuple[Var, int], ...]:
    """Returns the labels of each comparison with 0, 1, 2 ..., and the number of those classes."""
    program = likelihood.program
    given = program.downstream([*likelihood.data, *likelihood.consts]) - likelihood.active

    def classes(var: Var) -> int:
        iota = program.made_by(program.origin(var, *SPREADS), "iota")
        return iota.outputs[0].shape[iota.params["dimension"]] if iota else 0

    tests = (op.inputs for op in program.ops if op.name == "eq")
    pairs = (pair for operands in tests for pair in (operands, operands[::-1]))
    return tuple(
        (label, classes(var)) for label, var in pairs if label in given and classes(var) > 1
    )


@dataclass(frozen=True)
class _Labels(Pass):
    """Gives for each encoding whether some label is 0, and whether one is the number of classes."""

    def start(self, arguments: Arguments) -> PyTree:
        return jnp.zeros((2, len(_encodings(self.likelihood))), bool)

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        program, (data, weights) = self.likelihood.program, chunk.rows
        variables, counts = zip(*_encodings(self.likelihood), strict=True)

        def seen(row: Sequence[Array]) -> jax.Array:
            labels = program.part(program.inputs, variables)(
                arguments.theta, *row, *arguments.consts
            )
            pairs = zip(labels, counts, strict=True)
            return jnp.array([[(v == 0).any(), (v == count).any()] for v, count in pairs]).T

        counts_row = chunk.mask
        if weights is not None:
            counts_row &= weights.reshape(len(weights), -1).any(axis=1)
        found = jax.vmap(seen, axis_size=len(counts_row))(data)
        return state | (found & counts_row[:, None, None]).any(axis=0)
