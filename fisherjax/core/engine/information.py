"""The pass that sums observed or empirical information."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Blocks, Curvature, accumulate, assemble, panels
from fisherjax.core.engine.cuts.curvature import (
    Local,
    minus_hessians,
    outer_products,
    through_recursion,
)
from fisherjax.core.engine.cuts.cut import DesignMatrix, Shared
from fisherjax.core.engine.cuts.sizes import ChunkShape, chunk_shape
from fisherjax.core.engine.cuts.steps import recursion_of
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Flags, Pass, counted
from fisherjax.core.inputs.data import valid_weights
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.fusion import computed_once
from fisherjax.core.tracing.program import Program, Var, total_size
from fisherjax.core.tracing.reversal import with_derivatives_of

_CHEAP_WIDTH = 6  # numbers in a row, up to which XLA may as well compute W again


class Prepared(NamedTuple):
    shared: Shared
    filler: Sequence[Array] | None
    common: PyTree = None  # what an expectation computes once for all rows


@dataclass(frozen=True)
class Information(Pass):
    """Gives Σ w s sᵀ if `order` is 1 and -Σ w H if it is 2, and its `Flags`."""

    traced_weights: bool
    unroll: bool  # whether the work is enough to repay a longer compilation

    def _shape(self, alone: bool) -> ChunkShape:
        return chunk_shape(self.cut, self.modes, self.order, alone, unroll=self.unroll)

    def chunk_rows(self, alone: bool) -> int:
        return self._shape(alone).rows

    @property
    def _bordered(self) -> bool:
        """Whether the gradient rides along as a last direct column, for the chain rule."""
        return self.order == 2 and self.cut.chained

    @property
    def _size(self) -> int:
        return self.cut.size + self._bordered

    def prepare(self, arguments: Arguments) -> Prepared:
        return Prepared(self.cut.share(arguments.theta, arguments.consts), arguments.filler)

    def start(self, prepared: Prepared) -> PyTree:
        cut = self.cut
        m, d = total_size(cut.etas), total_size(cut.direct) + self._bordered

        def shapes() -> Blocks:
            data = [jnp.zeros((1, *var.shape), var.dtype) for var in self.likelihood.data]
            within, across = jnp.zeros((1, m, m), self.dtype), jnp.zeros((1, m, d), self.dtype)
            square = jnp.zeros((d, d), self.dtype)
            direct = panels(square, square) if self.order == 1 else [square]
            design = self._local(prepared.shared, data, 1)[1]
            return accumulate(cut, design, Curvature(within, across, direct), self._size, None)

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes)), Flags()

    def step(self, prepared: Prepared, state: PyTree, chunk: Chunk) -> PyTree:
        (shared, filler, _), (total, flags), (data, given) = prepared, state, chunk.rows
        if given is not None:
            flags = flags.including(~valid_weights(given))
        arguments, n = Arguments(shared.theta, shared.consts, filler), len(chunk.mask)
        data, weights = counted(self, arguments, chunk, self.traced_weights)
        etas, design = self._local(shared, data, n)
        curvature, flags = self.curvature(prepared, Local(shared, data, etas, weights), flags)
        if self.cut.etas and self._is_costly:
            curvature = _computed_once(curvature, chunk)
        total = accumulate(self.cut, design, curvature, self._size, total)
        return total, flags

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        flags = self.tested(local, flags, {})
        if self.order == 1:
            return outer_products(self.cut, self.modes, local, self._bordered), flags
        shape, bordered = self._shape(alone=False), self._bordered
        plain = partial(minus_hessians, self.cut, self.modes, shape=shape, bordered=bordered)
        if (recursion := recursion_of(self.cut, len(local.weights) == 1)) is None:
            return plain(local), flags
        # That is exact to second order only, so any further derivative takes the plain way.
        fast = partial(through_recursion, self.cut, recursion, bordered=bordered)
        return with_derivatives_of(plain, fast)(local), flags

    def tested(self, local: Local, flags: Flags, known: dict[Var, jax.Array]) -> Flags:
        """Returns `flags` after these rows."""
        tests = self.likelihood.faulty, self.likelihood.doubtful
        return flags.including(*(self.test(program, local, known) for program in tests))

    def test(self, program: Program, local: Local, known: dict[Var, jax.Array]) -> jax.Array:
        """Returns `program` in each row. The values that are `known` are not computed again."""

        def one(values: list[jax.Array], row: Sequence[Array]) -> jax.Array:
            given = dict(zip((*self.cut.etas, *known), values, strict=True))
            return self.cut.evaluate(program, local.shared, given, row)

        values = [*local.etas, *known.values()]
        return jax.vmap(one, axis_size=len(local.weights))(values, local.data)

    @property
    def _is_costly(self) -> bool:
        return self.cut.width > _CHEAP_WIDTH

    def finish(self, prepared: Prepared, state: PyTree) -> PyTree:
        matrix, _ = self.assembled(prepared.shared, state[0])
        return matrix, state[1].including(~jnp.isfinite(matrix))

    def assembled(self, shared: Shared, total: Blocks) -> tuple[jax.Array, jax.Array]:
        """Returns the matrix in theta, and if it is bordered, the gradient."""
        cut = self.cut
        slots = cut.dense_slots(shared)
        slots = jnp.append(slots, cut.size) if self._bordered else slots
        whole = assemble(total, slots, self._size)
        matrix, gradient = whole[: cut.size, : cut.size], whole[: cut.size, -1]
        if not cut.chained:
            return matrix, gradient
        before = partial(cut.before, consts=shared.consts)
        times_jacobian = self.modes.pullback(before, shared.theta)
        matrix = times_jacobian(times_jacobian(matrix).T)
        if self.order == 2:
            matrix += self.modes.hessian(lambda theta: gradient @ before(theta), shared.theta)
        return (matrix + matrix.T) / 2, times_jacobian(gradient[None])[0]

    def _local(
        self, shared: Shared, data: Sequence[Array], n: int
    ) -> tuple[list[jax.Array], DesignMatrix]:
        return jax.vmap(partial(self.cut.linear, shared), axis_size=n)(data)


def _computed_once(curvature: Curvature, chunk: Chunk) -> Curvature:
    """Returns the same, in a form that XLA does not compute again for each column of X."""
    rows_last = [W.transpose(1, 2, 0) for W in (curvature.within, curvature.across)]
    within, across = (W.transpose(2, 0, 1) for W in computed_once(rows_last, chunk.start))
    return curvature._replace(within=within, across=across)
