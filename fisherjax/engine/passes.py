"""The passes over data that give scores, and observed or empirical information."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import PyTree
from fisherjax.data import valid_weights
from fisherjax.engine.assemble import (
    Blocks,
    Curvature,
    accumulate,
    assemble,
    columns,
    panels,
    row_scores,
)
from fisherjax.engine.cut import Cut, Design, Shared, cut_of
from fisherjax.engine.fold import Chunk
from fisherjax.engine.modes import Modes, over_basis
from fisherjax.engine.program import split, total_size
from fisherjax.engine.sizes import chunk_shape
from fisherjax.engine.trace import Likelihood


class Rows(NamedTuple):
    data: list[Any]
    weights: Any  # None, or shaped like the values


class Arguments(NamedTuple):
    theta: Any
    consts: list[Any]
    filler: list[Any] | None = None  # a row of positive weight, to stand in for those of none


@dataclass(frozen=True)
class Pass:
    """What every pass over a likelihood has in common. It needs `order` derivatives."""

    likelihood: Likelihood
    order: int

    @property
    def dtype(self) -> np.dtype:
        return self.likelihood.theta.dtype

    @property
    def cut(self) -> Cut:
        return cut_of(self.likelihood)

    @property
    def modes(self) -> Modes:
        return self.likelihood.modes(self.order)

    def chunk_rows(self, alone: bool) -> int:
        return chunk_shape(self.cut, self.modes, self.order, alone).rows

    def prepare(self, arguments: PyTree) -> PyTree:
        return arguments

    def finish(self, shared: PyTree, state: PyTree) -> PyTree:
        return state

    def _local(self, shared: Shared, data: list[Any], n: int) -> tuple[list[jax.Array], Design]:
        return jax.vmap(partial(self.cut.linear, shared), axis_size=n)(data)

    def _gradients(
        self, shared: Shared, data: list[Any], etas: list[jax.Array], n: int
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each observation's value, and its gradients in the predictors and the direct values."""
        cut, direct = self.cut, self.cut.direct_values(shared)
        if self.likelihood.value.shape:  # a joint model: one row of many contributions
            values, jacobian = self.modes.jacobian(
                lambda u: cut.after([], split(u, cut.direct), shared, [d[0] for d in data]),
                jnp.concatenate([value.ravel() for value in direct]),
            )
            return values, jacobian[:, :0], jacobian

        def gradient(eta: list[jax.Array], row: list[Any]) -> Any:
            return self.modes.gradient(lambda v: (cut.after(*v, shared, row),) * 2)((eta, direct))

        (in_etas, in_direct), values = jax.vmap(gradient, axis_size=n)(etas, data)
        return values, self._join(in_etas, n), self._join(in_direct, n)

    def _join(self, arrays: Sequence[jax.Array], *leading: int) -> jax.Array:
        """The arrays side by side, each flattened after the `leading` axes."""
        if not arrays:
            return jnp.zeros((*leading, 0), self.dtype)
        return columns([array.reshape(*leading, -1) for array in arrays])


def _faulty(values: jax.Array, data: Sequence[jax.Array]) -> jax.Array:
    """Whether a value is not finite, or is computed from a NaN that the function swallowed."""
    faults = [~jnp.isfinite(values).all(), *(jnp.isnan(leaf).any() for leaf in data)]
    return jnp.stack(faults).any()


def write_rows(buffer: jax.Array, values: jax.Array, chunk: Chunk) -> jax.Array:
    """`buffer` with `values` at the chunk's own rows."""
    old = jax.lax.dynamic_slice_in_dim(buffer, chunk.start, len(values))
    new = jnp.where(chunk.mask.reshape(-1, *[1] * (values.ndim - 1)), values, old)
    return jax.lax.dynamic_update_slice_in_dim(buffer, new, chunk.start, 0)


@dataclass(frozen=True)
class Scores(Pass):
    """Gives the score of each observation in `n` rows, and whether all is well."""

    n: int

    def chunk_rows(self, alone: bool) -> int:
        return max(1, min(super().chunk_rows(alone), (1 << 20) // self.cut.size))

    def prepare(self, arguments: Arguments) -> Shared:
        return self.cut.share(arguments.theta, arguments.consts)

    def start(self, shared: Shared) -> PyTree:
        shape = (self.n, *self.likelihood.value.shape, shared.theta.size)
        return jnp.zeros(shape, self.dtype), jnp.asarray(False)

    def step(self, shared: Shared, state: PyTree, chunk: Chunk) -> PyTree:
        (buffer, failed), data, n = state, chunk.rows.data, len(chunk.mask)
        etas, design = self._local(shared, data, n)
        values, slopes, direct = self._gradients(shared, data, etas, n)
        scores = row_scores(self.cut, design, slopes, direct, self.cut.dense_slots(shared))
        if self.cut.chained:
            scores = self.cut.chain(self.modes, shared, scores)
        failed |= _faulty(values, data) | ~jnp.isfinite(scores).all()
        return write_rows(buffer, scores.reshape(n, *buffer.shape[1:]), chunk), failed

    def finish(self, shared: Shared, state: PyTree) -> tuple[jax.Array, jax.Array]:
        return state[0].reshape(-1, shared.theta.size), ~state[1]


@dataclass(frozen=True)
class Information(Pass):
    """Gives Σ w s sᵀ if `order` is 1 and -Σ w H if it is 2, and whether all is well.

    Rows of zero weight may hold anything, so the filler takes their place. If the weights are
    traced, a derivative in them needs those rows, and only the ones that would be NaN are replaced.
    """

    traced_weights: bool

    @property
    def _bordered(self) -> bool:
        """Whether the gradient rides along as a last direct column, for the chain rule."""
        return self.order == 2 and self.cut.chained

    @property
    def _size(self) -> int:
        return self.cut.size + self._bordered

    def prepare(self, arguments: Arguments) -> tuple[Shared, Any]:
        return self.cut.share(arguments.theta, arguments.consts), arguments.filler

    def start(self, prepared: tuple[Shared, Any]) -> PyTree:
        cut = self.cut
        m, d = total_size(cut.etas), total_size(cut.direct) + self._bordered

        def shapes() -> Blocks:
            data = [jnp.zeros((1, *var.shape), var.dtype) for var in self.likelihood.data]
            within, across = jnp.zeros((1, m, m), self.dtype), jnp.zeros((1, m, d), self.dtype)
            square = jnp.zeros((d, d), self.dtype)
            direct = panels(square, square) if self.order == 1 else [square]
            design = self._local(prepared[0], data, 1)[1]
            return accumulate(cut, design, Curvature(within, across, direct), self._size, None)

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes)), jnp.asarray(False)

    def step(self, prepared: tuple[Shared, Any], state: PyTree, chunk: Chunk) -> PyTree:
        (shared, filler), (total, failed), (data, given) = prepared, state, chunk.rows
        n, shape = len(chunk.mask), self.likelihood.value.shape
        keep = chunk.mask
        if given is not None:
            failed |= ~valid_weights(given).all()
        if filler is not None:
            drop = self._unusable(shared, data, given == 0)
            data = jax.vmap(lambda d, row: jax.tree.map(partial(jnp.where, d), filler, row))(
                drop, data
            )
            keep &= ~drop
        weights = jnp.where(keep.reshape(n, *[1] * len(shape)), 1 if given is None else given, 0)
        weights = jnp.broadcast_to(weights, (n, *shape)).astype(self.dtype)

        etas, design = self._local(shared, data, n)
        derive = self._outer_products if self.order == 1 else self._minus_hessians
        values, curvature = derive(shared, data, etas, weights)
        total = accumulate(self.cut, design, curvature, self._size, total)
        return total, failed | _faulty(values, data)

    def finish(self, prepared: tuple[Shared, Any], state: PyTree) -> tuple[jax.Array, jax.Array]:
        (shared, _), (total, failed), cut = prepared, state, self.cut
        slots = cut.dense_slots(shared)
        slots = jnp.append(slots, cut.size) if self._bordered else slots
        matrix = assemble(cut, total, slots, self._size)
        if cut.chained:
            inner, gradient = matrix[: cut.size, : cut.size], matrix[: cut.size, -1]
            matrix = cut.chain(self.modes, shared, cut.chain(self.modes, shared, inner).T)
            if self._bordered:
                matrix += self.modes.hessian(
                    lambda theta: gradient @ cut.before(theta, shared.consts), shared.theta
                )
            matrix = (matrix + matrix.T) / 2
        return matrix, ~failed & jnp.isfinite(matrix).all()

    def _unusable(self, shared: Shared, data: list[Any], zero: jax.Array) -> jax.Array:
        if not self.traced_weights:
            return zero
        theta, consts, data = jax.lax.stop_gradient((shared.theta, shared.consts, data))

        def finite(row: list[Any]) -> jax.Array:
            f = self.likelihood.near(theta, row, consts)
            jet = self.modes.jet(lambda t: f(theta + t), jnp.zeros((), self.dtype), self.order)
            return ~_faulty(jet, row)

        screen = jax.vmap(finite, axis_size=len(zero))
        return jax.lax.cond(zero.any(), lambda: zero & ~screen(data), lambda: zero)

    def _outer_products(
        self, shared: Shared, data: list[Any], etas: list[jax.Array], weights: jax.Array
    ) -> tuple[jax.Array, Curvature]:
        values, slopes, direct = self._gradients(shared, data, etas, len(weights))
        w = weights.reshape(-1, 1)
        left = (w * slopes)[:, :, None]
        own = panels(direct, w * direct)
        return values, Curvature(left * slopes[:, None], left * direct[:, None], own)

    def _minus_hessians(
        self, shared: Shared, data: list[Any], etas: list[jax.Array], weights: jax.Array
    ) -> tuple[jax.Array, Curvature]:
        """Rows do not interact, so one derivative along a predictor serves all of them at once."""
        cut, modes, n = self.cut, self.modes, len(weights)
        m, d = total_size(cut.etas), total_size(cut.direct)

        def loss(at: PyTree, row: list[Any], w: jax.Array) -> tuple[jax.Array, jax.Array]:
            value = cut.after(*at, shared, row)
            return -jnp.sum(w * value), value

        def total(at: PyTree) -> tuple[jax.Array, jax.Array]:
            losses, values = jax.vmap(loss, ((0, None), 0, 0))(at, data, weights)
            return losses.sum(), values

        def forward_gradient(at: PyTree) -> tuple[PyTree, jax.Array]:
            (own, common), values = jax.vmap(modes.gradient(loss), ((0, None), 0, 0))(
                at, data, weights
            )
            return (own, [g.sum(0) for g in common]), values

        gradient = modes.gradient(total) if modes.reverse else forward_gradient
        slope, product, values = modes.hessian_product(gradient, (etas, cut.direct_values(shared)))

        def column(unit: jax.Array) -> tuple[jax.Array, jax.Array]:
            along = [jnp.broadcast_to(e, (n, *e.shape)) for e in split(unit[:m], cut.etas)]
            own, common = product((along, split(unit[m:], cut.direct)))
            return self._join(own, n), self._join(common)

        batch = chunk_shape(cut, modes, 2, alone=False).columns
        own, common = over_basis(column, m + d, self.dtype, batch)
        within, across, direct = own[:m].transpose(1, 2, 0), own[m:].transpose(1, 2, 0), common[m:]
        if self._bordered:
            across = jnp.concatenate([across, self._join(slope[0], n)[:, :, None]], axis=2)
            direct = jnp.pad(jnp.column_stack([direct, self._join(slope[1])]), ((0, 1), (0, 0)))
        return values, Curvature(within, across, [direct])
