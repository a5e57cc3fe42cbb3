"""The rows of a data set, in arrays or in a stream, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np

from fisherjax.core.engine.fold import Plan, fold, fold_stream
from fisherjax.core.engine.job import Job
from fisherjax.core.engine.passes import Columns
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import scattered
from fisherjax.core.inputs.streams import Feed, Tally
from fisherjax.core.runtime.arrays import Array, Flag, PyTree, Scalar, namespace
from fisherjax.core.runtime.devices import take_rows

type Consumer[Result] = Callable[[Iterator[Block]], Result]

_STATIC = {"static": True}
_BLOCK_BYTES = 4 << 20  # of a block of a stream, or of its scores
_WORTH_THINNING = 6  # the least ratio of all rows to a subsample that saves work
_SAMPLE_BYTES, _SAMPLE_ROWS = 32 << 20, (256, 50_000)  # that a stream's first pass keeps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """`n` rows that are held in arrays.

    Attributes:
        data: The leaves that a function reads, with rows on their first axis.
        weights: None, or one for each term of each row.
        labels: The names of those leaves, for messages.
        first: The place of the first row, if these are a block of a stream.
    """

    data: Sequence[Array]
    weights: Any
    n: int = field(metadata=_STATIC)
    labels: tuple[str, ...] = field(default=(), metadata=_STATIC)
    first: int = field(default=0, metadata=_STATIC)

    is_stream: ClassVar[bool] = False

    @property
    def columns(self) -> Columns:
        return Columns(self.data, self.weights)

    @property
    def count(self) -> int:
        """How many rows there are in all."""
        return self.n

    @property
    def total_weight(self) -> Scalar | None:
        """None if every term counts once."""
        return None if self.weights is None else self.weights.sum()

    def fold(self, job: Job, arguments: PyTree, plan: Plan | None = None) -> PyTree:
        """Returns the result of `job` over all the rows."""
        return fold(job, arguments, self.columns, self.n, plan)

    def blocks[Result](self, consume: Consumer[Result], clusters: bool = False) -> list[Result]:
        """Returns each process's `consume` of its blocks. Arrays are a single block."""
        return [consume(iter([Block(self.data, self.weights, self.n)]))]

    def of_block(self, block: Block) -> "Rows":
        """Returns one of the `blocks` as rows to fold. Any padding has weight 0."""
        return self

    def narrowed(self, fails: Callable[["Rows"], Flag | bool]) -> "Rows":
        """Returns arrays that hold a row which `fails`, to look for it there."""
        return self

    def at_hand(self) -> Self:
        """Returns the same rows, with the best sample of a stream that is known so far."""
        return self

    def beside(self, other: "Rows") -> Self:
        """Returns these rows with the leaves of `other` too."""
        return replace(self, data=[*self.data, *other.data], labels=self.labels + other.labels)

    def take(self, index: Array, weights: Array) -> "Rows":
        """Returns the rows at `index`, with new weights."""
        data = [take_rows(leaf, index) for leaf in self.data]
        return Rows(data, weights, len(index), self.labels, self.first)

    def sample(self, count: int, size: int, terms: tuple[int, ...], dtype: np.dtype) -> "Rows":
        """Returns `count` rows from all over, repeated with weight 0 until there are `size`."""
        places = np.append(np.arange(count), scattered(size - count, count))
        if (weights := self.weights) is None:
            index, weights = scattered(count, self.n)[places], np.ones((size, *terms))
        elif weights.ndim > 1:  # the one row of a joint model
            index = np.zeros(1, int)
        else:  # rows of weight 0 may hold anything, so choose among the others
            xp = namespace(weights)
            rank = xp.cumsum(weights > 0)
            index = xp.searchsorted(rank, scattered(count, rank[-1])[places] + 1) % self.n
            weights = weights[index]
        return self.take(index, (weights.T * (np.arange(size) < count)).T.astype(dtype))

    def thinned(self, size: int, plan: Plan | None) -> "Rows | None":
        """Returns about `size` rows that run the code of `plan`, if that saves enough work."""
        if not plan or not plan.lanes or self.n < _WORTH_THINNING * size:
            return None
        index = np.pad(scattered(size, self.n), (0, max(0, plan.block - size)))
        return replace(jax.device_put(jax.tree.map(lambda v: np.asarray(v)[index], self)), n=size)

    def factor_of(self, thinned: "Rows") -> float:
        """Returns how many of these rows each of `thinned` stands for."""
        return self.n / thinned.n


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class StreamedRows(Rows):
    """The rows of a stream. The arrays hold its first row, or after a pass an even sample."""

    feed: Feed = field(metadata=_STATIC)
    score_size: int = field(metadata=_STATIC)

    is_stream: ClassVar[bool] = True

    @property
    def count(self) -> int:
        return sum(self._tally.counts)

    @property
    def total_weight(self) -> float:
        return np.float64(self._tally.weight)

    @property
    def block_rows(self) -> int:
        return max(64, _BLOCK_BYTES // max(self.feed.row_bytes(self.labels), 8 * self.score_size))

    @property
    def _tally(self) -> Tally:
        if self.feed.tally is None:
            self.blocks(_exhaust)
        assert self.feed.tally is not None
        return self.feed.tally

    def fold(self, job: Job, arguments: PyTree, plan: Plan | None = None) -> PyTree:
        def arrange(block: Block) -> Columns:
            return Columns(block.leaves, None if self.weights is None else block.weights)

        return fold_stream(job, arguments, self.feed, self.labels, arrange)

    def blocks[Result](self, consume: Consumer[Result], clusters: bool = False) -> list[Result]:
        kept = int(np.clip(_SAMPLE_BYTES // self.feed.row_bytes(self.labels), *_SAMPLE_ROWS))
        return self.feed.run(self.labels, self.block_rows, consume, clusters=clusters, sample=kept)

    def of_block(self, block: Block) -> Rows:
        weights = np.zeros(self.block_rows)
        weights[: block.n] = 1 if block.weights is None else block.weights[: block.n]
        data = [leaf.copy() for leaf in block.leaves]  # the block's memory is used again
        return Rows(data, weights, len(weights), self.labels, block.first)

    def narrowed(self, fails: Callable[[Rows], Flag | bool]) -> Rows:
        def first_failure(blocks: Iterator[Block]) -> Rows | None:
            parts = map(self.of_block, blocks)
            found = next((part for part in parts if part.weights.any() and fails(part)), None)
            _exhaust(blocks)
            return found

        return next(filter(None, self.blocks(first_failure)), self._arrays)

    def at_hand(self) -> Self:
        tally = self.feed.tally
        if not tally or not set(self.labels) <= set(tally.labels):
            return self
        data = [tally.sample.leaves[tally.labels.index(label)] for label in self.labels]
        weights = None if self.weights is None else tally.sample.weights
        return replace(self, data=data, weights=weights, n=tally.sample.n)

    def thinned(self, size: int, plan: Plan | None) -> Rows | None:
        return self._arrays if self._tally.share < 1 else None

    def factor_of(self, thinned: Rows) -> float:
        return 1 / self._tally.share

    @property
    def _arrays(self) -> Rows:
        return Rows(self.data, self.weights, self.n, self.labels)


def _exhaust(blocks: Iterator[Block]) -> None:
    for _ in blocks:
        pass
