"""A traced function, its parameters and its rows, bound together for the engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fisherjax.core.engine.fold import fold, fold_stream
from fisherjax.core.engine.job import Job
from fisherjax.core.engine.passes import Arguments, Columns, Pass
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import rounded_count, scattered
from fisherjax.core.inputs.parameters import Layout, Subset
from fisherjax.core.inputs.streams import Feed, Tally
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, is_traced, namespace
from fisherjax.core.runtime.devices import require_room, take_rows
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.errors import only_a_total


@dataclass(frozen=True)
class Problem:
    """A joint model is a single row, which holds the whole data set.

    With a `feed`, `rows` and `n` describe only a sample of the stream.
    """

    likelihood: Likelihood
    layout: Layout | Subset
    theta: Array
    consts: list[Any]
    rows: Columns
    n: int
    labels: tuple[str, ...]  # of `rows.data`
    joint: bool
    feed: Feed | None = None
    first: int = 0  # the place of its rows, if they are a block of a stream

    @property
    def observations(self) -> int:
        if self.feed:
            return sum(self.tally.counts)
        return self.n * self.likelihood.value.size

    @property
    def total_weight(self) -> Any:
        if self.feed:
            return np.float64(self.tally.weight)
        return self.observations if self.rows.weights is None else self.rows.weights.sum()

    @property
    def tally(self) -> Tally:
        """Of a stream. Unless a pass has been made, this makes one."""
        assert self.feed is not None
        if self.feed.tally is None:
            self.over_blocks(_exhaust)
        assert self.feed.tally is not None
        return self.feed.tally

    def over_blocks(self, consume: Callable[[Iterator[Block]], Any]) -> list[Any]:
        """Returns each process's `consume` of a stream. A first pass keeps a large sample."""
        assert self.feed is not None
        kept = int(np.clip((32 << 20) // self.feed.row_bytes(self.labels), 256, 50_000))
        return self.feed.run(self.labels, self.block_rows, consume, sample=kept)

    @property
    def block_rows(self) -> int:
        """For a pass over a stream that is not a fold. A block and its scores take a few MB."""
        assert self.feed is not None
        return max(64, (4 << 20) // max(self.feed.row_bytes(self.labels), 8 * self.theta.size))

    def sampled(self) -> "Problem":
        """With rows from all over a stream, if a pass has been made."""
        tally = self.feed and self.feed.tally
        if not tally or not set(self.labels) <= set(tally.labels):
            return self
        data = [tally.sample.leaves[tally.labels.index(label)] for label in self.labels]
        weights = None if self.rows.weights is None else tally.sample.weights
        return replace(self, rows=Columns(data, weights), n=tally.sample.n)

    def at_block(self, block: Block) -> "Problem":
        """A copy of `block_rows` rows, in which the padding has weight 0."""
        weights = np.zeros(self.block_rows)
        weights[: block.n] = 1 if block.weights is None else block.weights[: block.n]
        rows = Columns([leaf.copy() for leaf in block.leaves], weights)
        return replace(self, rows=rows, n=len(weights), feed=None, first=block.first)

    def narrowed(self, fails: Callable[["Problem"], Any]) -> "Problem":
        """Itself, or the first block of a stream that `fails`."""
        if self.feed is None:
            return self
        size = self.block_rows

        def first_failure(blocks: Iterator[Block]) -> tuple[Columns, int] | None:
            parts = (self.at_block(block) for block in blocks)
            found = next((p for p in parts if p.rows.weights.any() and fails(p)), None)
            _exhaust(blocks)
            return (found.rows, found.first) if found else None

        for rows, first in filter(None, self.feed.run(self.labels, size, first_failure)):
            return replace(self, rows=rows, n=size, feed=None, first=first)
        return replace(self, feed=None)

    @property
    def unrolls(self) -> bool:
        """Whether the work may be enough to repay a longer compilation."""
        return self.n > 20_000 or bool(self.feed) or is_traced((self.theta, self.rows))

    def fold(self, job: Job, arguments: PyTree, other: "Problem | None" = None) -> PyTree:
        """With an `other` problem on the same rows, the job's rows are `(Rows, its data)`."""
        if self.feed is None:
            return fold(
                job, arguments, (self.rows, other.rows.data) if other else self.rows, self.n
            )
        count, weighted = len(self.labels), self.rows.weights is not None

        def arrange(block: Block) -> PyTree:
            rows = Columns(block.leaves[:count], block.weights if weighted else None)
            return (rows, block.leaves[count:]) if other else rows

        labels = self.labels + (other.labels if other else ())
        return fold_stream(job, arguments, self.feed, labels, arrange)

    def arguments(self) -> Arguments:
        data, weights = self.rows
        if weights is None or self.joint:
            return Arguments(self.theta, self.consts)
        heaviest = weights.argmax(keepdims=True)
        return Arguments(self.theta, self.consts, [take_rows(leaf, heaviest)[0] for leaf in data])

    def require_room(self, copies: int = 4) -> None:
        p = self.theta.size
        remedy = "Move the parameters that you can hold fixed out of params, and close over them."
        require_room(p, p, self.theta.dtype, copies, remedy)

    def require_observations(self, purpose: str) -> None:
        if self.joint and not self.likelihood.value.shape:
            raise only_a_total(purpose)


def constant(problem: Problem) -> Problem:
    """The checks hold loops that cannot be differentiated, and need not be."""
    problem = problem.sampled()
    theta, consts, rows = frozen((problem.theta, problem.consts, problem.rows))
    return replace(problem, theta=theta, consts=consts, rows=rows)


def sample(problem: Problem, most: int) -> Columns:
    """Returns rows from all over the data, with explicit weights.

    Repeats of weight 0 round their number up, so that other data sets share compiled code.
    """
    (data, weights), job = problem.rows, Pass(problem.likelihood, 1)
    most = min(most, job.chunk_rows(alone=True))
    count = min(problem.n, most)
    size = min(rounded_count(count, job.work), most)
    places = np.append(np.arange(count), scattered(size - count, count))
    if weights is None:
        weights = np.ones((size, *problem.likelihood.value.shape))
        index = scattered(count, problem.n)[places]
    elif problem.joint:
        index = np.zeros(1, int)
    else:
        # Rows of weight 0 may hold anything, so choose among the others.
        xp = namespace(weights)
        rank = xp.cumsum(weights > 0)
        index = xp.searchsorted(rank, scattered(count, rank[-1])[places] + 1) % problem.n
        weights = weights[index]
    weights = (weights.T * (np.arange(size) < count)).T
    return Columns([take_rows(leaf, index) for leaf in data], weights.astype(problem.theta.dtype))


def _exhaust(blocks: Iterator[Block]) -> None:
    for _ in blocks:
        pass
