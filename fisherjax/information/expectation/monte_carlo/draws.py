"""The pass that draws responses for each row, and averages the products of their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from fisherjax.core.engine.cuts.head import Head
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.cuts.seam import Seam
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Arguments, Flags, Pass
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.data import valid_weights
from fisherjax.core.inputs.keys import as_key
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import equal_groups
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import split_like, total_size
from fisherjax.core.tracing.reversal import without_derivative
from fisherjax.information.expectation.job import Point, RowInformation, in_theta, tested

_NUMBERS = 1 << 20  # in flight
_MOST_ROWS = 2040  # in a chunk


class SimulatedSums(NamedTuple):
    """Sums over the rows."""

    matrix: jax.Array
    variance: jax.Array  # of each entry of the matrix
    mean: jax.Array  # of the score
    spread: jax.Array  # the variance of that mean, if it is truly zero
    flags: Flags
    moving: jax.Array  # whether some draws become impossible when the parameters move


@jit(0, 5, brief=True)
def draw_once(
    job: "Simulation",
    theta: Array,
    consts: Sequence[Array],
    key: jax.Array,
    data: Sequence[Array],
    n: int,
) -> list[jax.Array]:
    keys = jax.random.split(as_key(key), n)
    return jax.vmap(lambda key, row: job.draw(theta, key, [*row, *consts]))(keys, data)


@dataclass(frozen=True)
class Simulation(Pass):
    """Gives `SimulatedSums`. A draw depends on the key, its row and its number, not on chunks."""

    seam: Seam
    head: Head
    whole: Likelihood
    sampler: Likelihood
    draws: int

    @property
    def _blocks(self) -> tuple[int, int]:
        """How many blocks of draws there are for a row, and how many draws in each."""
        return equal_groups(self.draws, self.block)

    @property
    def block(self) -> int:
        """How many draws are scored at once."""
        return max(1, _NUMBERS // self._numbers)

    @property
    def _numbers(self) -> int:
        return (
            self.head.width
            + self.head.size
            + total_size(self.sampler.extras)
            + self.whole.theta.size
        )

    @property
    def work(self) -> float:
        return super().work + self.draws * self._numbers

    def chunk_rows(self, alone: bool) -> int:
        p = self.whole.theta.size
        per_row = self._blocks[1] * self._numbers + p * (4 * p + self.head.size + self.cut.width)
        return int(np.clip(_NUMBERS // per_row, 1, _MOST_ROWS))

    def start(self, arguments: PyTree) -> SimulatedSums:
        p, zeros = self.whole.theta.size, partial(jnp.zeros, dtype=self.dtype)
        return SimulatedSums(
            zeros((p, p)), zeros((p, p)), zeros(p), zeros(p), Flags(), jnp.asarray(False)
        )

    def divided(self, leaves: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """Returns the leaves of the rows that the log-likelihood reads, and the sampler's."""
        count = len(self.likelihood.data)
        return leaves[:count], leaves[count:]

    def each_row(self, point: Point, extra: PyTree) -> RowInformation:
        """Returns the information of a single row, from the same random numbers for any row.

        So the differences between rows are not noise.
        """
        sums = Rows(point.data, None, 1).fold(self, (Arguments(point.theta, point.consts), extra))
        J, F = jnp.eye(point.theta.size)[None], sums.matrix[None, None]
        refused = sums.flags.refused | sums.moving
        return RowInformation(J, F, refused[None], sums.flags.doubtful[None])

    def draw(self, theta: Array, key: jax.Array, rest: list[Array]) -> list[jax.Array]:
        """Returns the leaves of y that are read. `rest` holds a row and the constants."""
        sampler, whole = self.sampler, self.whole
        wanted = [sampler.extras[i] for i in whole.read[: len(whole.responses)]]
        keys = [jax.random.key_data(key)] * len(sampler.responses)
        ys = sampler.program.part(sampler.program.inputs, wanted)(
            stop_gradient(theta), *keys, *rest
        )
        return [y.astype(var.dtype) for y, var in zip(ys, whole.responses, strict=True)]

    def step(
        self, arguments: tuple[Arguments, PyTree], state: SimulatedSums, chunk: Chunk
    ) -> SimulatedSums:
        (theta, consts, filler), (own_consts, key) = arguments
        (leaves, given), n, body = chunk.rows, len(chunk.mask), self.likelihood
        data, own_data = self.divided(leaves)
        flags = state.flags if given is None else state.flags.including(~valid_weights(given))
        weights = jnp.where(chunk.mask, 1 if given is None else given, 0).astype(self.dtype)

        point = Point(theta, consts, data, n)
        faulty, doubtful = (tested(p, (), [], point) for p in (body.faulty, body.doubtful))
        flags = flags.including(faulty & (weights > 0), doubtful & (weights > 0))
        if filler is not None:
            data = jax.vmap(lambda f, row: jax.tree.map(partial(jnp.where, f), filler, row))(
                faulty, data
            )
        linear = in_theta(self.seam, theta, consts, data, n)
        axes = [0 if len(value) > 1 else None for value, _ in linear]
        linear = [v if len(v.value) > 1 else jax.tree.map(lambda a: a[0], v) for v in linear]

        def row(linear: list[Linear], own_row: Sequence[Array], index: jax.Array) -> PyTree:
            draw = partial(self.draw, theta, rest=[*own_row, *own_consts])
            return self._row(theta, linear, draw, jax.random.fold_in(as_key(key), index))

        rows = jax.vmap(row, (axes, 0, 0))(linear, own_data, chunk.start + jnp.arange(n))
        second, fourth, mean, spoiled, moving = rows
        w = jnp.where(faulty | spoiled, 0, weights)
        variance = stop_gradient(jnp.maximum(fourth - second**2, 0) / (self.draws - 1))
        return SimulatedSums(
            state.matrix + jnp.tensordot(w, second, 1),
            state.variance + jnp.tensordot(w**2, variance, 1),
            state.mean + w @ mean,
            state.spread + w**2 @ jnp.diagonal(second, axis1=1, axis2=2) / self.draws,
            flags._replace(irregular=flags.irregular | (spoiled & ~faulty & (weights > 0)).any()),
            state.moving | (moving & (w > 0)).any(),
        )

    def finish(self, arguments: PyTree, state: SimulatedSums) -> SimulatedSums:
        return state._replace(matrix=(state.matrix + state.matrix.T) / 2)

    def _row(self, theta: jax.Array, linear: list[Linear], draw: Any, key: jax.Array) -> PyTree:
        """Returns the means of s sᵀ, its squares and s; and if any draw is spoiled or moves."""
        head, (count, size), p = self.head, self._blocks, theta.size
        inputs = [value for value, _ in linear]
        blocks = [J.reshape(-1, p) for _, J in linear[: len(head.varying)] if J is not None]

        @jax.checkpoint
        def block(sums: PyTree, numbers: jax.Array) -> tuple[PyTree, None]:
            ys = jax.vmap(lambda i: draw(jax.random.fold_in(key, i)))(numbers)
            log, scores = jax.vmap(partial(head.scored, inputs), axis_size=size)(ys)
            S = sum(
                (s @ J for s, J in zip(scores, blocks, strict=True)),
                jnp.zeros((size, p), self.dtype),
            )
            finite = jnp.isfinite(log) & jnp.isfinite(S).all(axis=1)
            S = jnp.where((finite & (numbers < self.draws))[:, None], S, 0)
            # The draws stay fixed, and this ratio gives the derivative of their distribution.
            ratio = jnp.exp(jnp.where(finite, log - stop_gradient(log), 0))
            moving = self._loses_draws(*stop_gradient((theta, inputs, blocks, S)), ys)
            new = (ratio * S.T) @ S, (S**2).T @ S**2, S.sum(axis=0), ~finite.all(), moving
            return jax.tree.map(jnp.add, sums, new), None

        square, no = jnp.zeros((p, p), self.dtype), jnp.asarray(False)
        start = square, square, square[0], no, no
        *sums, spoiled, moving = jax.lax.scan(
            block, start, jnp.arange(count * size).reshape(count, size)
        )[0]
        second, fourth, mean = (total / self.draws for total in sums)
        for i in head.bending:  # fixed draws do not see a kink move
            second += without_derivative(np.ones(1, bool), inputs[i][None])[0]
        return second, fourth, mean, spoiled, moving

    def _loses_draws(
        self, theta: Array, inputs: PyTree, blocks: PyTree, S: jax.Array, ys: PyTree
    ) -> jax.Array:
        """Whether some draws, but not all, are impossible 0.1 standard errors away."""
        head = self.head
        if not head.has_moving_switches:
            return jnp.asarray(False)
        direction = Line(theta, [], natural_scale(theta, jnp.mean(S**2, axis=0))).direction
        steps = split_like(jnp.concatenate(blocks) @ direction / 10, head.varying)

        def loses(sign: jax.Array) -> jax.Array:
            moved = [value + sign * step for value, step in zip(inputs, steps, strict=False)]
            lost = jax.vmap(partial(head.log, [*moved, *inputs[len(moved) :]]))(ys) == -jnp.inf
            return lost.any() & ~lost.all()

        return jax.vmap(loses)(jnp.array([-1, 1], self.dtype)).any()
