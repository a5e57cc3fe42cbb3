"""What all passes of a likelihood over data have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import Cut, cut_of
from fisherjax.core.engine.cuts.sizes import chunk_shape, row_work
from fisherjax.core.engine.job import Chunk
from fisherjax.core.runtime.arrays import Array, Flag, PyTree
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.modes import Modes

_GRADIENTS = 1 << 20  # numbers, over all rows of a chunk


class Columns(NamedTuple):
    """The arrays of some rows, as a pass reads them."""

    data: Sequence[Array]
    weights: Any  # None, or shaped like the values


class Flags(NamedTuple):
    """Whether any row so far was of each kind."""

    failed: Flag = np.False_  # not finite, or from data that cannot be used
    doubtful: Flag = np.False_  # its derivatives may be finite and wrong
    irregular: Flag = np.False_  # it has no expectation, or is not a density
    biased: Flag = np.False_  # its score does not have mean zero

    def including(self, failed: Array, doubtful: Flag = np.False_) -> "Flags":
        return self._replace(
            failed=self.failed | failed.any(), doubtful=self.doubtful | doubtful.any()
        )

    @property
    def refused(self) -> Flag:
        return self.failed | self.irregular | self.biased


class Arguments(NamedTuple):
    theta: Any  # None in a `Term`, which is given it later
    consts: Sequence[Array]
    filler: Sequence[Array] | None = None  # a row of positive weight, to stand in for those of none


@dataclass(frozen=True)
class Pass:
    """A job for the fold that needs `order` derivatives of `likelihood`."""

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

    @property
    def work(self) -> float:
        return row_work(self.cut, self.order)

    def chunk_rows(self, alone: bool) -> int:
        return chunk_shape(self.cut, self.modes, self.order, alone).rows

    def prepare(self, arguments: PyTree) -> PyTree:
        return arguments

    def finish(self, shared: PyTree, state: PyTree) -> PyTree:
        return state


class RowGradients(Pass):
    """A pass that holds a whole gradient for each row of a chunk."""

    def chunk_rows(self, alone: bool) -> int:
        return max(1, min(super().chunk_rows(alone), _GRADIENTS // self.likelihood.theta.size))


@dataclass(frozen=True)
class EachRow(Pass):
    """Gives `job.in_rows` for all `n` rows."""

    job: Any  # a `Pass`, whose `in_rows(arguments, chunk)` has an entry for each row
    n: int

    def chunk_rows(self, alone: bool) -> int:
        return self.job.chunk_rows(alone)

    def start(self, arguments: PyTree) -> PyTree:
        data: Sequence[Array] = [
            jnp.zeros((1, *var.shape), var.dtype) for var in self.likelihood.data
        ]
        weights = jnp.ones((1, *self.likelihood.value.shape))
        chunk = Chunk(Columns(data, weights), jnp.ones(1, bool), 0)
        shapes = jax.eval_shape(self.job.in_rows, arguments, chunk)
        return jax.tree.map(lambda s: jnp.zeros((self.n, *s.shape[1:]), s.dtype), shapes)

    def step(self, arguments: PyTree, state: PyTree, chunk: Chunk) -> PyTree:
        found = self.job.in_rows(arguments, chunk)
        return jax.tree.map(partial(write_rows, chunk=chunk), state, found)


def counted(job: Pass, arguments: Arguments, chunk: Chunk, traced_weights: bool) -> Columns:
    """Returns a chunk with explicit weights.

    Rows of zero weight may hold anything, so the filler takes their place. If the weights are
    traced, a derivative in them needs those rows, and only the ones that would be NaN are replaced.
    """
    (data, given), keep, shape = chunk.rows, chunk.mask, job.likelihood.value.shape
    if (filler := arguments.filler) is not None:
        drop = _unusable(job, arguments, data, given == 0) if traced_weights else given == 0
        data = jax.vmap(lambda d, row: jax.tree.map(partial(jnp.where, d), filler, row))(drop, data)
        keep &= ~drop
    weights = jnp.where(keep.reshape(-1, *[1] * len(shape)), 1 if given is None else given, 0)
    return Columns(data, jnp.broadcast_to(weights, (len(keep), *shape)).astype(job.dtype))


def _unusable(job: Pass, arguments: Arguments, data: Sequence[Array], zero: jax.Array) -> jax.Array:
    theta, consts, data = jax.lax.stop_gradient((arguments.theta, arguments.consts, data))

    def finite(row: Sequence[Array]) -> jax.Array:
        f = job.likelihood.near(theta, row, consts)
        jet = job.modes.jet(lambda t: f(theta + t), jnp.zeros((), job.dtype), job.order)
        return jnp.isfinite(jet).all() & ~job.likelihood.faulty(theta, *row, *consts)[0]

    screen = jax.vmap(finite, axis_size=len(zero))
    return jax.lax.cond(zero.any(), lambda: zero & ~screen(data), lambda: zero)


def write_rows(buffer: jax.Array, values: jax.Array, chunk: Chunk) -> jax.Array:
    """Returns `buffer` with `values` at the chunk's own rows."""
    if len(values) == len(buffer):
        return values
    old = jax.lax.dynamic_slice_in_dim(buffer, chunk.start, len(values))
    new = jnp.where(chunk.mask.reshape(-1, *[1] * (values.ndim - 1)), values, old)
    return jax.lax.dynamic_update_slice_in_dim(buffer, new, chunk.start, 0)
