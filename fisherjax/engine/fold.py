"""The one loop over data: start, step through cache-sized chunks, merge, finish."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from fisherjax.arrays import PyTree, is_traced
from fisherjax.precision import full_products

_BLOCK_BYTES = 4 << 20  # of data for each dispatch from the host
_STATE_BYTES = 96 << 20  # of running sums, over all lanes
_MOST_LANES = 8
_POOL = ThreadPoolExecutor(_MOST_LANES, "fisherjax")  # threads start on first use


class Chunk(NamedTuple):
    """Rows `start` onward. All are real, but those outside `mask` belong to another chunk."""

    rows: PyTree
    mask: jax.Array
    start: Any


class Job(Protocol):
    """A pass over data. States merge by addition. Equal jobs share compiled code."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def most_rows(self) -> int:
        """A hard limit on the rows in a chunk."""

    def __hash__(self) -> int: ...

    def chunk_rows(self, alone: bool) -> int:
        """Rows in a chunk. One that runs `alone` on the machine is larger, for XLA to divide."""

    def prepare(self, arguments: PyTree) -> PyTree:
        """The work that all chunks share."""

    def start(self, shared: PyTree) -> PyTree: ...

    def step(self, shared: PyTree, state: PyTree, chunk: Chunk) -> PyTree: ...

    def finish(self, shared: PyTree, state: PyTree) -> PyTree: ...


class Plan(NamedTuple):
    """How many threads feed blocks from the host, and the rows in a block. With none, XLA loops."""

    lanes: int = 0
    block: int = 0


def fold(job: Job, arguments: PyTree, rows: PyTree, n: int, plan: Plan | None = None) -> PyTree:
    """Run `job` over the `n` rows of each array in `rows`.

    Under the `plan` of a larger data set, it reuses that compiled code. The arrays must then hold a
    block or more, of which only the first `n` rows count.
    """
    compiled, plan = _compiled(job), plan or make_plan(job, arguments, rows, n)
    # Inside `jit`, even a result of concrete arguments is traced.
    if plan.lanes and not is_traced((rows, shared := compiled.prepare(arguments))):
        return _in_lanes(job, shared, jax.tree.map(np.asarray, rows), n, plan)
    return compiled.whole(n, arguments, rows)


def make_plan(job: Job, arguments: PyTree, rows: PyTree, n: int) -> Plan:
    if not (lanes := _count_lanes(job, arguments, rows, n)):
        return Plan()
    size = _chunk_rows(job, alone=False)
    chunks = max(1, min(_BLOCK_BYTES * n // (_bytes(rows) * size), n // (lanes * size), 64))
    return Plan(lanes, size << (chunks.bit_length() - 1))


def _chunk_rows(job: Job, alone: bool) -> int:
    return min(job.chunk_rows(alone), job.most_rows)


def _count_lanes(job: Job, arguments: PyTree, rows: PyTree, n: int) -> int:
    on_host = jax.default_backend() == "cpu" and not is_traced((arguments, rows))
    leaves = jax.tree.leaves(rows)
    on_host &= all(isinstance(leaf.dtype, np.dtype) for leaf in leaves)  # NumPy has no PRNG keys
    if not (on_host and leaves and n >= _MOST_LANES * _chunk_rows(job, alone=False)):
        return 0
    # Each lane has a state to fill and merge, which must be small beside the data.
    compiled = _compiled(job)
    state = compiled.start.eval_shape(compiled.prepare.eval_shape(arguments))
    room = min(_STATE_BYTES, max(_bytes(rows), _BLOCK_BYTES))
    lanes = min(_cores(), _MOST_LANES, room // _bytes(state))
    return lanes if lanes > 1 else int(_bytes(rows) > 8 * _BLOCK_BYTES)


def _whole(job: Job, n: int, arguments: PyTree, rows: PyTree) -> PyTree:
    """The fold as one program, which JAX can transform."""
    shared = job.prepare(arguments)
    count = -(-n // _chunk_rows(job, alone=True))
    size = -(-n // count)

    def step(i: Any, state: PyTree) -> PyTree:
        return job.step(shared, state, _chunk(rows, n, size, i * size, n, 0))

    if count == 1:
        return job.finish(shared, step(0, job.start(shared)))
    # Reverse mode then keeps one chunk's intermediate values, not those of every row.
    remembering = jax.checkpoint(step, prevent_cse=False)
    return job.finish(shared, jax.lax.fori_loop(0, count, remembering, job.start(shared)))


def _chunk(rows: PyTree, length: int, size: int, first: Any, end: Any, offset: Any) -> Chunk:
    """Rows `first` to `end`, at most `size`. A short chunk slides back over real rows: no copy."""
    start = jnp.minimum(first, length - size)
    index = start + jnp.arange(size)
    sliced = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), rows)
    return Chunk(sliced, (index >= first) & (index < end), offset + start)


def _advance(job: Job, shared: PyTree, state: PyTree, block: PyTree, span: jax.Array) -> PyTree:
    """The new state, and a value to wait on: the state itself is given away at the next call."""
    size, length = _chunk_rows(job, alone=False), len(jax.tree.leaves(block)[0])
    first, end, offset = span

    def step(i: jax.Array, state: PyTree) -> PyTree:
        return job.step(shared, state, _chunk(block, length, size, first + i * size, end, offset))

    count = (end - first + size - 1) // size
    return jax.lax.fori_loop(0, count, step, state), count


def _finish(job: Job, shared: PyTree, states: list[PyTree]) -> PyTree:
    return job.finish(shared, reduce(partial(jax.tree.map, jnp.add), states))


def _in_lanes(job: Job, shared: PyTree, rows: PyTree, n: int, plan: Plan) -> PyTree:
    """The fold on a CPU, with one thread and one run of rows for each core.

    XLA runs a loop of cache-sized steps on one core. Blocks of a fixed size also bound the copy
    that JAX makes of NumPy data, and serve any number of rows without compiling again.
    """
    compiled, (lanes, length) = _compiled(job), plan
    states = [compiled.start(shared) for _ in range(lanes)]
    # Edges at multiples of 64 rows keep a block aligned, so that JAX can read it in place.
    edges = [
        n * lane // lanes // 64 * 64 if n > 4096 else n * lane // lanes for lane in range(lanes)
    ]
    x64, stop = jax.config.read("jax_enable_x64"), threading.Event()

    def lane(state: PyTree, run: tuple[int, int]) -> PyTree:
        running = None
        with jax.enable_x64(x64):  # a thread does not inherit its parent's context
            for first in range(*run, length):
                if stop.is_set():
                    break
                offset = max(0, min(first, n - length))
                block = jax.tree.map(lambda leaf, at=offset: leaf[at : at + length], rows)
                span = np.array([first - offset, min(run[1] - offset, length), offset])
                state, latest = compiled.advance(shared, state, block, span)
                jax.block_until_ready(running)  # two blocks in flight keep the core busy
                running = latest
        return jax.block_until_ready(state)

    try:
        states = list(_POOL.map(lane, states, pairwise([*edges, n])))
    finally:
        stop.set()  # on an interrupt, or an error in one lane
    return compiled.finish(shared, states)


def _cores() -> int:
    process = psutil.Process()
    return (
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    )


def _bytes(tree: PyTree) -> int:
    return max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)))


class _Compiled(NamedTuple):
    whole: Any
    prepare: Any
    start: Any
    advance: Any
    finish: Any


@lru_cache(maxsize=128)
def _compiled(job: Job) -> _Compiled:
    def jit(f: Callable[..., Any], **options: Any) -> Any:
        def run(*args: Any) -> Any:
            with full_products(job.dtype):
                return f(*args)

        return jax.jit(run, **options)

    return _Compiled(
        jit(partial(_whole, job), static_argnums=0),
        jit(job.prepare),
        jit(job.start),
        jit(partial(_advance, job), donate_argnums=1),
        jit(partial(_finish, job)),
    )
