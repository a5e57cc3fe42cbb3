"""A pass over data, and the compiled pieces from which each driver runs it."""

from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from fisherjax.core.runtime.arrays import Array, Integer, PyTree, is_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import equal_groups
from fisherjax.core.runtime.devices import Shards, on_cpu
from fisherjax.core.runtime.precision import full_products


class Chunk(NamedTuple):
    """Rows `start` onward. All are real, but those outside `mask` count elsewhere."""

    rows: PyTree
    mask: jax.Array
    start: jax.Array | int


class Job(Protocol):
    """A pass over data. States merge by addition. Equal jobs share compiled code."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def work(self) -> float:
        """About how many numbers one row gives rise to."""

    def __hash__(self) -> int: ...

    def chunk_rows(self, alone: bool) -> int:
        """Returns a chunk's rows: more if it runs `alone` on the machine, for XLA to divide."""

    def prepare(self, arguments: PyTree) -> PyTree:
        """Returns the work that all chunks share."""

    def start(self, shared: PyTree) -> PyTree: ...

    def step(self, shared: PyTree, state: PyTree, chunk: Chunk) -> PyTree: ...

    def finish(self, shared: PyTree, state: PyTree) -> PyTree: ...


def _piece[Function: Callable[..., Any]](
    *static: int, **options: Any
) -> Callable[[Function], Function]:
    """Returns a decorator that compiles a function whose first argument is a job."""

    def decorate(f: Callable[..., Any]) -> Any:
        @wraps(f)
        def run(job: Job, *args: Any) -> Any:
            with full_products(job.dtype):
                return f(job, *args)

        return jit(0, *static, **options)(run)

    return decorate


@_piece(1)
def whole(job: Job, n: int, arguments: PyTree, rows: PyTree) -> PyTree:
    """Returns the fold as one program, which JAX can transform."""
    return _padded(job, n, equal_groups(n, job.chunk_rows(alone=True))[1], n, arguments, rows)


def _padded(job: Job, length: int, size: int, n: Any, arguments: PyTree, rows: PyTree) -> PyTree:
    """Returns the fold over the first `n` of `length` rows. A traced `n` serves any count."""
    shared = job.prepare(arguments)
    return job.finish(shared, _loop(job, shared, rows, length, size, n, 0))


padded, briefly_padded = _piece(1, 2)(_padded), _piece(1, 2, brief=True)(_padded)


@_piece(1, 2)
def sharded(job: Job, n: int, shards: Shards, arguments: PyTree, rows: PyTree) -> PyTree:
    """Returns the fold in which each device takes its own rows, and only the sums travel."""
    length, axes = n // shards.size, shards.axes
    size = equal_groups(length, job.chunk_rows(alone=not on_cpu()))[1]

    def own(arguments: PyTree, rows: PyTree) -> PyTree:
        shared, offset = job.prepare(arguments), jax.lax.axis_index(axes).astype(int) * length
        state = _loop(job, shared, rows, length, size, length, offset)
        total = jax.tree.map(lambda v: jax.lax.psum(v, axes).astype(v.dtype), state)
        return job.finish(shared, total)

    specs = PartitionSpec(), PartitionSpec(axes)
    run = jax.shard_map(own, mesh=shards.mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return run(shards.spread(arguments), shards.spread(rows, axes))


def _loop(
    job: Job, shared: PyTree, rows: PyTree, length: int, size: int, n: Integer, offset: Integer
) -> PyTree:
    """Returns the state after the first `n` of `length` rows, in chunks of `size`."""

    def step(i: Integer, state: PyTree) -> PyTree:
        return job.step(shared, state, _chunk(rows, length, size, i * size, n, offset))

    if size == length:
        return step(0, job.start(shared))
    # Reverse mode then keeps one chunk's intermediate values, not those of every row.
    body = step if is_traced(n) else jax.checkpoint(step, prevent_cse=False)
    return jax.lax.fori_loop(0, -(-n // size), body, job.start(shared))


def _chunk(rows: PyTree, length: int, size: int, first: Any, end: Any, offset: Any) -> Chunk:
    """Returns rows `first` to `end`, at most `size`. A short chunk slides back over real rows."""
    top = jnp.minimum(first, length - size)
    index = top + jnp.arange(size)
    sliced = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, top, size), rows)
    return Chunk(sliced, (index >= first) & (index < end), offset + top)


@_piece()
def prepare(job: Job, arguments: PyTree) -> PyTree:
    return job.prepare(arguments)


@_piece()
def start(job: Job, shared: PyTree) -> PyTree:
    return job.start(shared)


@_piece(donate=2)
def advance(job: Job, shared: PyTree, state: PyTree, block: PyTree, span: Array) -> PyTree:
    """Returns the new state, and a value to wait on, since the next call consumes the state."""
    size, (first, end, offset) = job.chunk_rows(alone=False), span
    length = next(map(len, jax.tree.leaves(block)), 1 << 30)

    def step(i: jax.Array, state: PyTree) -> PyTree:
        return job.step(shared, state, _chunk(block, length, size, first + i * size, end, offset))

    count = (end - first + size - 1) // size
    return jax.lax.fori_loop(0, count, step, state), count


@_piece()
def finish(job: Job, shared: PyTree, states: list[PyTree]) -> PyTree:
    return job.finish(shared, reduce(partial(jax.tree.map, jnp.add), states))
