"""The one loop over data: start, step through cache-sized chunks, merge, finish."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

from fisherjax.core.engine import job as run
from fisherjax.core.engine.job import Job
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import rounded_count
from fisherjax.core.inputs.streams import Feed, traced_stream
from fisherjax.core.runtime.arrays import Array, PyTree, aligned, is_traced
from fisherjax.core.runtime.control import equal_groups
from fisherjax.core.runtime.devices import (
    MOST_LANES,
    cores,
    fetched,
    in_thread,
    lane_devices,
    on_cpu,
    shards_of,
)
from fisherjax.core.runtime.internals import is_outermost

_BLOCK_BYTES = 4 << 20  # of data for each dispatch from the host
_BRIEF = 1 << 18  # numbers, which take about a millisecond in code that is not optimised
_STATE_BYTES = 96 << 20  # of running sums, over all lanes
_MOST_CHUNKS, _MOST_STREAMED = 64, 256  # in one block
_ALIGNMENT = 64  # rows. A block that starts at such a multiple can be read in place


class Plan(NamedTuple):
    """How many threads feed blocks from the host, and the rows in a block. With none, XLA loops."""

    lanes: int = 0
    block: int = 0


def fold(job: Job, arguments: PyTree, rows: PyTree, n: int, plan: Plan | None = None) -> PyTree:
    """Returns the result of `job` over the `n` rows of each array in `rows`.

    Under the `plan` of a larger data set, it reuses that compiled code. The arrays must then hold a
    block or more, of which only the first `n` rows count.
    """
    if shards := shards_of(jax.tree.leaves(rows)):
        found = run.sharded(job, n, shards, arguments, rows)
        return found if is_traced(found) else jax.device_put(jax.tree.map(fetched, found))
    plan = plan or make_plan(job, arguments, rows, n)
    # Inside `jit`, even a result of concrete arguments is traced.
    if plan.lanes and not is_traced((rows, shared := run.prepare(job, arguments))):
        return _in_lanes(job, shared, jax.tree.map(np.asarray, rows), n, plan)
    if not is_outermost():
        return run.whole(job, n, arguments, rows)
    length = padded_count(job.work, rows, n)
    size = equal_groups(length, job.chunk_rows(alone=True))[1]
    loop = run.briefly_padded if length * job.work <= _BRIEF else run.padded
    return loop(job, length, size, n, arguments, jax.tree.map(partial(_filled, length), rows))


def padded_count(work: float, rows: PyTree, n: int) -> int:
    """Returns how many rows a fold reads, of which `n` count. Only the host pads them."""
    return rounded_count(n, work) if is_outermost() and _is_on_host(rows) else n


def _is_on_host(rows: PyTree) -> bool:
    leaves = jax.tree.leaves(rows)
    has_keys = not all(isinstance(leaf.dtype, np.dtype) for leaf in leaves)  # NumPy holds none
    return on_cpu() and not (is_traced(leaves) or has_keys or shards_of(leaves))


def _filled(length: int, leaf: Array) -> Array:
    """Returns `length` rows, of which those that `leaf` lacks repeat its last."""
    if len(leaf) == length:
        return leaf
    leaf, filled = np.asarray(leaf), aligned((length, *leaf.shape[1:]), leaf.dtype)
    filled[: len(leaf)], filled[len(leaf) :] = leaf, leaf[-1]
    return filled


def make_plan(job: Job, arguments: PyTree, rows: PyTree, n: int) -> Plan:
    if not (lanes := _count_lanes(job, arguments, rows, n)):
        return Plan()
    size = job.chunk_rows(alone=False)
    chunks = max(
        1, min(_BLOCK_BYTES * n // (_bytes(rows) * size), n // (lanes * size), _MOST_CHUNKS)
    )
    return Plan(lanes, size << (chunks.bit_length() - 1))


def _count_lanes(job: Job, arguments: PyTree, rows: PyTree, n: int) -> int:
    is_direct = _is_on_host(rows) and not is_traced(arguments)
    if not (is_direct and jax.tree.leaves(rows) and n >= MOST_LANES * job.chunk_rows(alone=False)):
        return 0
    # Each lane has a state to fill and merge, which must be small beside the data.
    room = min(_STATE_BYTES, max(_bytes(rows), _BLOCK_BYTES))
    lanes = min(cores(), MOST_LANES, room // _state_bytes(job, arguments))
    return lanes if lanes > 1 else int(_bytes(rows) > 8 * _BLOCK_BYTES)


def _state_bytes(job: Job, arguments: PyTree) -> int:
    return _bytes(jax.eval_shape(lambda given: run.start(job, run.prepare(job, given)), arguments))


def _in_lanes(job: Job, shared: PyTree, rows: PyTree, n: int, plan: Plan) -> PyTree:
    """Returns the fold on a CPU, with one thread and one run of rows for each core.

    XLA runs a loop of cache-sized steps on one core. Blocks of a fixed size also bound the copy
    that JAX makes of NumPy data, and serve any number of rows without compiling again.
    """
    lanes, length = plan
    states = [run.start(job, shared) for _ in range(lanes)]
    unit = _ALIGNMENT if n > _ALIGNMENT**2 else 1
    edges = [n * lane // lanes // unit * unit for lane in range(lanes)]
    stop = threading.Event()

    def lane(state: PyTree, start: int, end: int) -> PyTree:
        running = None
        for first in range(start, end, length):
            if stop.is_set():
                break
            offset = max(0, min(first, n - length))
            block = jax.tree.map(lambda leaf, at=offset: leaf[at : at + length], rows)
            span = np.array([first - offset, min(end - offset, length), offset])
            state, latest = run.advance(job, shared, state, block, span)
            jax.block_until_ready(running)  # two blocks in flight keep the core busy
            running = latest
        return jax.block_until_ready(state)

    try:
        runs = zip(states, pairwise([*edges, n]), strict=True)
        started = [in_thread(lane, state, *ends) for state, ends in runs]
        states = [each.result() for each in started]
    finally:
        stop.set()  # on an interrupt, or an error in one lane
    return run.finish(job, shared, states)


def block_rows(job: Job, row_bytes: int) -> int:
    """Returns the rows in a block of a stream: whole chunks, and few transfers to a GPU."""
    size = job.chunk_rows(alone=False)
    return size * max(
        1, min(_BLOCK_BYTES * (1 if on_cpu() else 16) // (row_bytes * size), _MOST_STREAMED)
    )


def fold_stream(
    job: Job,
    arguments: PyTree,
    feed: Feed,
    labels: Sequence[str],
    arrange: Callable[[Block], PyTree],
) -> PyTree:
    """Returns the result of `job` over the leaves `labels` of a stream.

    The caller's thread reads, since a database cursor may belong to it, while others compute.
    """
    if is_traced(shared := run.prepare(job, arguments)):
        raise traced_stream()
    devices = lane_devices(max(1, min(MOST_LANES, _STATE_BYTES // _state_bytes(job, arguments))))
    copies = [jax.device_put(shared, device) for device in devices]

    def advance(lane: int, before: Future[PyTree] | None, block: Block) -> PyTree:
        state = before.result() if before else jax.device_put(run.start(job, shared), devices[lane])
        span = np.array([0, block.n, block.first])
        return jax.block_until_ready(run.advance(job, copies[lane], state, arrange(block), span))[0]

    def consume(blocks: Iterator[Block]) -> list[PyTree]:
        recent: list[Future[PyTree]] = []  # a lane takes every so many blocks, so sums repeat
        try:
            for i, block in enumerate(blocks):
                before = recent[-len(devices)] if i >= len(devices) else None
                recent = [
                    *recent[-len(devices) :],
                    in_thread(advance, i % len(devices), before, block),
                ]
                if before:
                    before.result()  # which frees its memory for the next block
            return jax.device_get([each.result() for each in recent[-len(devices) :]])
        finally:
            wait(recent)

    size = block_rows(job, feed.row_bytes(labels))
    states = sum(feed.run(labels, size, consume, slots=len(devices) + 1), [])  # noqa: RUF017
    return run.finish(job, shared, [reduce(partial(jax.tree.map, np.add), states)])


def _bytes(tree: PyTree) -> int:
    return max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)))
