"""Batches of any length, repacked into blocks of one size, so that nothing compiles again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.inputs.data import Data
from fisherjax.core.inputs.ids import kind_of, read_ways
from fisherjax.core.runtime.arrays import Array, aligned
from fisherjax.errors import DataError, listing

type Column = tuple[str, np.dtype, tuple[int, ...]]  # a leaf's label, type and row shape


class Batch(NamedTuple):
    data: Data
    weights: Any
    ids: Any
    n: int
    first: int  # its place in the stream
    number: int = 0

    def kept(self) -> np.ndarray:
        return np.ones(self.n, bool) if self.weights is None else self.weights > 0


class Block(NamedTuple):
    """Rows after the first `n` repeat a real one."""

    leaves: Sequence[Array]
    weights: Any
    n: int
    first: int = 0
    ids: Sequence[np.ndarray] = ()  # for each way of clustering, the `n` labels


def located(error: DataError, number: int, first: int) -> DataError:
    return DataError(
        f"In batch {number:,}, which starts at row {first:,}: {error}", error.rows + first
    )


def packed(
    batches: Iterator[Batch],
    columns: Sequence[Column],
    weighted: bool,
    size: int,
    slots: int,
    clusters: bool,
) -> Iterator[Block]:
    """Yields blocks of `size` rows. A batch is copied at once, as its reader may overwrite it."""
    ring: list[list[np.ndarray]] = []
    kinds: list[str] = []
    turn, filled, first, pieces = 0, 0, 0, list[list[np.ndarray]]()

    def block() -> Block:
        buffers = ring[turn % slots]
        for buffer in buffers:
            buffer[filled:] = buffer[0]
        ids = [_joined(way) for way in zip(*pieces, strict=False)]
        return Block(buffers[: len(columns)], buffers[-1] if weighted else None, filled, first, ids)

    for batch in (batch for batch in batches if batch.n):
        try:
            arrays = [_column(batch.data, *column[:2]) for column in columns]
            ways = read_ways(batch.ids, batch.kept()) if clusters else []
            if ways and (kept := batch.kept()).any():
                now = [kind_of(way[kept.argmax() :]) for way in ways]
                if (kinds := kinds or now) != now:
                    raise DataError(
                        f"Its cluster ids are {listing(now)}, but the first were {listing(kinds)}. "
                        "Give them one type in every batch."
                    )
        except DataError as error:
            raise located(error, batch.number, batch.first) from error
        done = 0
        while done < batch.n:
            if not filled:
                first, pieces = batch.first + done, []
            if len(ring) == turn < slots:
                shapes = [(dtype, shape) for _, dtype, shape in columns] + [(float, ())] * weighted
                ring.append([aligned((size, *shape), dtype) for dtype, shape in shapes])
            count = min(size - filled, batch.n - done)
            for buffer, array in zip(ring[turn % slots], [*arrays, batch.weights], strict=False):
                buffer[filled : filled + count] = array[done : done + count]
            pieces.append([way[done : done + count].copy() for way in ways])
            filled, done = filled + count, done + count
            if filled == size:
                yield block()
                turn, filled = turn + 1, 0
    if filled:
        yield block()


def _joined(ids: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one array of ids. Those in rows of weight 0 may be of any type."""
    return np.concatenate(
        ids if len({v.dtype.kind for v in ids}) == 1 else [v.astype(object) for v in ids]
    )


def _column(data: Data, label: str, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(data.leaves[data.labels.index(label)])  # which an unusable one refuses
    if not np.can_cast(array.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        with np.errstate(invalid="ignore"):
            changed = (array.real.astype(dtype) != array).reshape(len(array), -1).any(axis=1)
        if changed.any():
            raise DataError(
                f"{label} holds {array.dtype} values that its type in the first batch, {dtype}, "
                "cannot. Convert it to one type in every batch, such as with .astype(float).",
                np.flatnonzero(changed),
            )
    return array


class Reservoir:
    """An even sample of the rows of positive weight: the `size` with the least random keys."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._rng, self._level, self._seen = size, np.random.default_rng(seed), 1.0, 0
        self._held = 0
        self._parts: list[list[Array]] = []  # keys, leaves and weights

    def add(self, block: Block) -> None:
        weights = (
            np.broadcast_to(1.0, block.n) if block.weights is None else block.weights[: block.n]
        )
        self._seen += block.n if block.weights is None else int(np.count_nonzero(weights))
        if not (count := self._rng.binomial(block.n, self._level)):
            return
        index = self._rng.choice(block.n, count, replace=False)
        index = index[weights[index] > 0]
        keys = self._level * self._rng.random(len(index))
        self._parts.append([keys, *(leaf[index] for leaf in block.leaves), weights[index]])
        self._held += len(index)
        if self._held > 2 * self._size:
            self._thin()

    def _thin(self) -> None:
        joined = [np.concatenate(each) for each in zip(*self._parts, strict=True)]
        least = np.argsort(joined[0])[: self._size]
        self._parts = [[array[least] for array in joined]]
        self._level, self._held = joined[0][least[-1]], len(least)

    @staticmethod
    def merged(reservoirs: Sequence["Reservoir"]) -> tuple[Block, float]:
        """Returns the sample from all `reservoirs`, and the share of the rows that it holds."""
        whole = Reservoir(reservoirs[0]._size, 0)
        whole._parts = [part for each in reservoirs for part in each._parts]
        whole._thin()
        _, *leaves, weights = whole._parts[0]
        return Block(leaves, weights, len(weights)), len(weights) / sum(r._seen for r in reservoirs)
