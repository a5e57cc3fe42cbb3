"""The passes that give the score of each observation, or of each group of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Flags, Pass, counted, write_rows
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.tracing.program import total_size

_WHOLE, _CHUNK, _GROUP_CHUNK = 1 << 24, 1 << 21, 1 << 18  # numbers in flight


@dataclass(frozen=True)
class Scores(Pass):
    """Gives the score of each observation in `n` rows, padding included, and its `Flags`."""

    n: int
    copied: int  # how many numbers of a row JAX has to copy from NumPy

    def chunk_rows(self, alone: bool) -> int:
        """Returns all rows if there is room, since XLA writes the result fastest in one piece."""
        fits = self.n * (_width(self) + self.copied) <= _WHOLE
        return self.n if fits else _rows_in(_CHUNK, self)

    def start(self, arguments: Arguments) -> PyTree:
        shape = (self.n, *self.likelihood.value.shape, arguments.theta.size)
        return jnp.zeros(shape, self.dtype), Flags()

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        (theta, consts, _), (buffer, flags) = arguments, state

        def score(row: Sequence[Array]) -> tuple[jax.Array, ...]:
            slope = _score(self, arguments, row)
            # A sum is not finite if a term is not, and is far cheaper to test.
            finite = jnp.isfinite(slope @ jnp.ones_like(theta)).all()
            (faulty,) = self.likelihood.faulty(theta, *row, *consts)
            return slope, ~finite | faulty, *self.likelihood.doubtful(theta, *row, *consts)

        scores, *found = jax.vmap(score, axis_size=len(chunk.mask))(chunk.rows.data)
        return write_rows(buffer, scores, chunk), flags.including(*found)

    def finish(self, arguments: Arguments, state: PyTree) -> tuple[jax.Array, Flags]:
        return state[0].reshape(-1, arguments.theta.size), state[1]


@dataclass(frozen=True)
class GroupScores(Pass):
    """Gives Σ w s in each group, and Σ (w s)². Its rows are `(Rows, [ids, ...])`."""

    sizes: tuple[int, ...]  # the number of groups, for each array of ids
    traced_weights: bool

    def chunk_rows(self, alone: bool) -> int:
        return _rows_in(_GROUP_CHUNK, self)

    def start(self, arguments: Arguments) -> PyTree:
        squares = jnp.zeros(p := arguments.theta.size, self.dtype)
        return [jnp.zeros((size, p), self.dtype) for size in self.sizes], squares

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        rows, groups = chunk.rows
        data, weights = counted(self, arguments, chunk._replace(rows=rows), self.traced_weights)
        scores = jax.vmap(partial(_score, self, arguments), axis_size=len(weights))(data)
        scores *= weights[..., None]
        sums = [total.at[ids].add(scores) for total, ids in zip(state[0], groups, strict=True)]
        return sums, state[1] + (scores**2).reshape(-1, arguments.theta.size).sum(axis=0)


def _width(job: Pass) -> int:
    return job.cut.width * (1 if job.modes.reverse else job.likelihood.theta.size)


def _rows_in(numbers: int, job: Pass) -> int:
    inputs = total_size((job.likelihood.theta, *job.likelihood.data))
    return max(1, numbers // (inputs + _width(job)))


def _score(job: Pass, arguments: Arguments, row: Sequence[Array]) -> jax.Array:
    f = job.likelihood.near(arguments.theta, row, arguments.consts)
    return job.modes.jacobian(f, arguments.theta, job.likelihood.value.shape)
