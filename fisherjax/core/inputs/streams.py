"""Data that do not fit in memory: batches of any length, read again for each pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.inputs.blocks import Batch, Block, Reservoir, located, packed
from fisherjax.core.inputs.data import Data, read, read_weights, require_one_index
from fisherjax.core.inputs.hashing import differ, pairing
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.devices import from_every_process
from fisherjax.core.runtime.precision import widened
from fisherjax.errors import DataError, listing

_KEYS = ("y", "x", "weights", "cluster")
_AGAIN = (
    "make_batches must start from the first row each time it is called: open the file or run the "
    "query inside it."
)
_SAME_WEIGHT = 1e-6  # the relative change between passes that the order of a sum may cause


@dataclass(frozen=True, eq=False)
class Stream:
    """From `fj.stream`."""

    make_batches: Callable[[], Iterable[Mapping[str, PyTree]]]
    counted: list[int] = field(default_factory=list, repr=False)  # this process's rows, once known


def stream(make_batches: Callable[[], Iterable[Mapping[str, PyTree]]]) -> Stream:
    """Data to pass in place of `y` to `observed`, `empirical` and `fit`, or of `x` to `expected`.

    With several JAX processes, each reads its own rows, and all get the result for all the rows.

    Args:
        make_batches: It is called for each pass, and yields dicts with `y` and optionally `x`,
            `weights` and `cluster`. They may have any length, and may reuse their memory.
    """
    if not callable(make_batches):
        raise DataError(
            f"fj.stream takes a function that returns the batches, not a "
            f"{type(make_batches).__name__}, since a fit reads them many times. Pass a generator "
            "function without calling it, or lambda: batches for a list."
        )
    return Stream(make_batches)


def traced_stream() -> DataError:
    return DataError("A stream is read in Python, so call this outside jit, vmap and grad.")


class Tally(NamedTuple):
    """What the first pass found, over all processes."""

    counts: list[int]  # of rows, in each process
    weight: float
    labels: tuple[str, ...]  # of the leaves in `sample`
    sample: Block  # rows of positive weight, drawn evenly
    share: float  # of such rows that are in it


class Feed:
    """One call's view of a stream. The batches read to see its columns begin the first pass."""

    data: Data  # one row of positive weight
    weights: np.ndarray | None
    dtypes: dict[str, np.dtype]  # of its arrays by label, before they were widened

    def __init__(self, source: Stream, responses: bool, working: np.dtype) -> None:
        self._source, self._responses = source, responses
        self._layout: tuple[Data, bool] | None = None
        self.tally: Tally | None = None
        self._hashes: dict[tuple[str, ...], float] = {}  # of the first pass over these leaves
        heads = from_every_process(lambda: self._begin(working))
        if any(shapes != heads[0][0] for shapes, _ in heads):
            raise DataError("The processes' batches differ in their columns. Give all the same.")
        if not (found := [rows for _, rows in heads if rows]):
            raise DataError(f"The stream has no rows, or none of positive weight. {_AGAIN}")
        self.data, self.weights, self.dtypes = found[0]

    def _begin(self, working: np.dtype) -> tuple[Any, tuple[Data, Any, Any] | None]:
        """Returns the form of the batches, and the first row of positive weight if there is one."""
        batches, self._skipped, first, row = self._batches(), np.zeros(2), [], None
        for batch in batches:
            if len(kept := np.flatnonzero(batch.kept())):
                leaves = (np.asarray(leaf)[kept[:1]] for leaf in batch.data.arrays)
                wide = [
                    v if v.dtype == bool else v.astype(widened(v.dtype, working)) for v in leaves
                ]
                data, weights = batch.data, None if batch.weights is None else np.ones(1)
                dtypes = {data.labels[i]: data.leaves[i].dtype for i in data.numeric}
                first, row = [batch], (data.holding(wide), weights, dtypes)
                break
            self._skipped += _sums(batch)
        if self._layout is None:
            raise DataError(f"The stream gave no batches. {_AGAIN}")
        self._started: Iterator[Batch] | None = chain(first, batches)
        return _shapes(*self._layout), row

    def _batches(self) -> Iterator[Batch]:
        batches, first = self._source.make_batches(), 0
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            raise DataError("make_batches must return an iterable of dicts, as a generator does.")
        for number, raw in enumerate(batches):
            try:
                batch = self._read(raw, first)
            except DataError as error:
                raise located(error, number, first) from error
            first += batch.n
            yield batch._replace(number=number)

    def _read(self, raw: Any, first: int) -> Batch:
        keys = list(raw) if isinstance(raw, Mapping) else []
        if not keys or set(keys) - set(_KEYS) or (self._responses and raw.get("y") is None):
            found = f"the keys {listing(keys)}" if keys else f"a {type(raw).__name__}"
            raise DataError(
                f"A batch is a dict with y, and optionally x, weights and cluster, but got {found}."
            )
        y, x, weights, ids = map(raw.get, _KEYS)
        require_one_index(dict(raw))
        data = read(y if self._responses or x is None else None, x)
        n = data.count_rows(empty=True)
        data = data if self._responses else data.without_responses()
        weights = None if weights is None else read_weights(weights, n)
        self._layout = self._layout or (data, weights is not None)
        if (now := _shapes(data, weights is not None)) != (then := _shapes(*self._layout)):
            raise DataError(
                f"It holds {listing(now)}, but the first held {listing(then)}. Give all batches "
                "the same form."
            )
        return Batch(data, weights, ids, n, first)

    @property
    def offset(self) -> int:
        """The rows in earlier processes, once they are counted."""
        return sum(self.tally.counts[: jax.process_index()]) if self.tally else 0

    def row_bytes(self, labels: Sequence[str]) -> int:
        return 8 * (1 + sum(self._leaf(label).size for label in labels))

    def _leaf(self, label: str) -> np.ndarray:
        return self.data.leaves[self.data.labels.index(label)]

    def run[Result](
        self,
        labels: Sequence[str],
        size: int,
        consume: Callable[[Iterator[Block]], Result],
        *,
        slots: int = 1,
        clusters: bool = False,
        sample: int = 256,
    ) -> list[Result]:
        """Returns each process's `consume` of the blocks of one pass, which must read them all.

        A block has `size` rows of the leaves `labels`. Its memory is used again `slots` blocks on.
        """
        types = [(label, (leaf := self._leaf(label)).dtype, leaf.shape[1:]) for label in labels]
        started, self._started = self._started, None
        reservoir = None if self.tally else Reservoir(sample, jax.process_index())
        sums = self._skipped.copy() if started else np.zeros(2)
        hashed = np.zeros(())

        def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                sums[:] += _sums(batch)
                yield batch
            known = self._source.counted
            if known and known[0] != sums[0]:
                raise DataError(
                    f"The stream gave {sums[0]:,.0f} rows in this pass, and {known[0]:,} before. "
                    f"{_AGAIN} If the data have changed, make a new fj.stream."
                )
            known[:] = [int(sums[0])]

        def blocks() -> Iterator[Block]:
            batches = counted(started or self._batches())
            for block in packed(batches, types, self.weights is not None, size, slots, clusters):
                hashed[...] += self._hash(labels, block)
                if reservoir:
                    reservoir.add(block)
                yield block._replace(first=block.first + self.offset)

        results, totals, hashes, reservoirs = zip(
            *from_every_process(lambda: (consume(blocks()), sums, hashed, reservoir)), strict=True
        )
        weight, total = np.sum(totals, axis=0)[1], np.sum(hashes)
        if self.tally is None:
            drawn, share = Reservoir.merged(reservoirs)
            self.tally = Tally([int(t[0]) for t in totals], weight, tuple(labels), drawn, share)
        first = self._hashes.setdefault(tuple(labels), total)
        if differ(total, first, weight) or abs(weight - self.tally.weight) > _SAME_WEIGHT * weight:
            raise DataError(f"The stream's rows or weights changed between passes. {_AGAIN}")
        return list(results)

    def _hash(self, labels: Sequence[str], block: Block) -> float:
        """Returns a sum over the responses, paired with one covariate. All would take too long."""
        count = sum(self.data.labels.index(label) < self.data.responses for label in labels)
        responses, covariates = block.leaves[:count], block.leaves[count:]
        last = [leaf.reshape(len(leaf), -1)[:, -1:] for leaf in covariates[-1:]]
        leaves = [leaf[: block.n] for leaf in (*responses, *last)]
        weights = None if block.weights is None else block.weights[: block.n]
        return pairing(leaves, weights) if leaves else 0.0


def _shapes(data: Data, weighted: bool) -> list[str]:
    rows = (getattr(leaf, "shape", ())[1:] for leaf in data.leaves)
    named = [
        f"{label} {shape}" if shape else label
        for label, shape in zip(data.labels, rows, strict=True)
    ]
    return sorted(named) + ["weights"] * weighted


def _sums(batch: Batch) -> np.ndarray:
    """Returns its rows and their weight."""
    return np.array([batch.n, batch.n if batch.weights is None else batch.weights.sum(dtype=float)])
