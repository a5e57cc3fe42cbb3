"""After a failure: a slower pass that says what went wrong in each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, RowGradients
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.tracing.program import Op


class Found(NamedTuple):
    """Flags, with rows on the first axis."""

    missing: list[jax.Array]  # for each leaf of the data
    indices: list[tuple[jax.Array, jax.Array]]  # for each check of an index, with the index
    value: jax.Array
    derivative: jax.Array


@dataclass(frozen=True)
class Faults(RowGradients):
    @property
    def checks(self) -> list[Op]:
        return [op for op in self.likelihood.program.ops if op.name == "outside"]

    def in_rows(self, arguments: Arguments, chunk: Chunk) -> Found:
        return jax.vmap(partial(self._row, arguments), axis_size=len(chunk.mask))(*chunk.rows)

    def _row(self, arguments: Arguments, row: Sequence[Array], weight: Any) -> Found:
        theta, consts, filler = arguments
        program, modes = self.likelihood.program, self.modes
        counts = True if filler is None else weight != 0
        f = self.likelihood.near(theta, row, consts)
        if self.likelihood.value.shape and modes.forward:
            jet = modes.jet(lambda t: f(theta + t), jnp.zeros((), self.dtype), self.order)
            derivative = ~jnp.isfinite(jet).all(axis=0)
        else:  # in the mode that failed, which may be NaN where another is not
            gradient = modes.gradient(lambda moved: f(moved).sum())
            if self.order == 1:
                slope = gradient(theta)
            else:
                slope, product = modes.hessian_product(gradient, theta)
                slope += product(jnp.ones_like(theta))
            derivative = ~jnp.isfinite(slope).all()
        indices = [
            program.part(program.inputs, (op.outputs[0], op.inputs[0]))(theta, *row, *consts)
            for op in self.checks
        ]
        # A joint model's rows are on the first axis of its data.
        missing = [jnp.isnan(v).any(axis=tuple(range(1, v.ndim))) for v in row]
        return Found(
            [flags & counts for flags in missing],
            [(flags & counts, index) for flags, index in indices],
            ~jnp.isfinite(f(theta)) & counts,
            derivative & counts,
        )
