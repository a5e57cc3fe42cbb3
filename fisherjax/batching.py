"""`vmap` for more items than memory holds, on every local device."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.data import Unreadable
from fisherjax.core.inputs.frames import Unusable, as_arrays
from fisherjax.core.runtime.arrays import Array, PyTree, aligned, is_traced
from fisherjax.core.runtime.attempts import attempts
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.devices import cores, in_thread, lane_devices, on_cpu, require_room
from fisherjax.core.runtime.internals import evaluate, is_from_callback, is_outermost
from fisherjax.core.runtime.precision import require_fitting
from fisherjax.core.runtime.progress import progress_line
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.jaxprs.equations import has_foreign_rules, largest_value, opened
from fisherjax.core.tracing.jaxprs.fingerprints import structure
from fisherjax.errors import DataError, ModelError, listing

_CACHED = 1 << 17  # numbers in the largest value of a group of items
_ACCELERATOR = 512  # times as many, off the CPU
_STEPS = 16  # groups in one dispatch


@lenient
def batch(
    fn: Callable[..., PyTree], *args: PyTree, in_axes: Any = 0, progress: bool | None = None
) -> PyTree:
    """What `jax.vmap(fn, in_axes)(*args)` gives, in bounded memory and on all local devices.

    An item that fails is NaN, and does not end the run, even if a solver raises an error for it.
    `fj.failed` finds such items.

    Args:
        fn: For one item, such as a forecast or a fit.
        *args: Pytrees of arrays, or data frames.
        in_axes: As for `jax.vmap`: the axis of items in each argument, or None for a shared one.
        progress: Whether to show a progress bar. By default it appears after 3 seconds, in a
            terminal or a notebook.
    """
    items, rebuilt = _mapped(args, in_axes)
    n, ways = len(items[0]), attempts(lambda *item: fn(*rebuilt(item)))
    if is_outermost() and n and (first := _trace(ways[0], items)).runs_in_blocks:
        return _in_blocks(first, ways[1:], items, progress)
    whole = _trace(lambda *item: (fn(*rebuilt(item)), False), items)
    return whole.tree.unflatten(whole.compiled(whole.group(n), whole.consts, items))[0]


class _Traced(NamedTuple):
    """The function of one item. Its last result says if the item needs a further attempt."""

    compiled: Callable[..., list[jax.Array]]
    consts: Sequence[Array]
    shapes: list[jax.ShapeDtypeStruct]
    tree: Any
    largest: int  # of its values, in numbers

    def group(self, most: int) -> int:
        """Returns how many items to compute at once."""
        return max(1, min(_CACHED * (1 if on_cpu() else _ACCELERATOR) // self.largest, most))

    @property
    def runs_in_blocks(self) -> bool:
        """Whether the host can feed it. NumPy holds no keys, and a mesh places its own work."""
        placed = [v for v in self.consts if isinstance(v, jax.Array)]
        on_mesh = any(not jax.typeof(v).sharding.mesh.empty for v in placed)
        return not on_mesh and all(isinstance(shape.dtype, np.dtype) for shape in self.shapes)


def _trace(fn: Callable[..., PyTree], items: Sequence[Array]) -> _Traced:
    types = [jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for v in items]
    closed, results = jax.make_jaxpr(fn, return_shape=True)(*types)
    (jaxpr, consts), (shapes, tree) = opened(closed), jax.tree.flatten(results)
    # A derivative rule bakes in what it closes over, and is used if these are differentiated.
    is_own = is_traced((items, consts)) and has_foreign_rules(jaxpr)
    if not (slot := [] if is_own else _slot(structure(jaxpr))):
        slot += _compile(jaxpr), largest_value(jaxpr)
    return _Traced(slot[0], consts, shapes, tree, slot[1])


def _in_blocks(
    first: _Traced,
    others: list[Callable[..., PyTree]],
    items: Sequence[Array],
    progress: bool | None,
) -> PyTree:
    """Returns the results of the `first` attempt, or of `others` for the items that need them."""
    n, numbers = len(items[0]), sum(shape.size for shape in first.shapes)
    require_room(n, numbers, np.dtype(float), 1, "Return less for each item, such as the errors.")
    found = [aligned((n, *shape.shape), shape.dtype) for shape in first.shapes]
    items = [np.asarray(v) if isinstance(v.dtype, np.dtype) else v for v in items]

    def fill(traced: _Traced, index: np.ndarray, title: str) -> None:
        devices = lane_devices(cores())
        group = traced.group(-(-len(index) // len(devices)))
        steps = int(np.clip(len(index) // (group * 4 * len(devices)), 1, _STEPS))
        with progress_line(title, progress, len(index)) as show:
            _Dispatch(traced, group, group * steps, items, found).on(devices, index, show)

    fill(first, np.arange(n), "batch")
    for way in others:
        if len(again := np.flatnonzero(found[-1])):
            fill(_trace(way, items), again, "batch, with further checks")
    return first.tree.unflatten(jax.device_put(found))[0]


def failed(results: PyTree) -> np.ndarray:
    """Which items hold a NaN or a failed fit, in a result of `batch` or `vmap`."""
    parts = jax.tree.leaves(results, is_leaf=lambda node: hasattr(node, "converged"))
    flags = [~np.asarray(p.converged) if hasattr(p, "converged") else np.isnan(p) for p in parts]
    if not flags or any(each.ndim == 0 for each in flags):
        raise DataError("failed takes the result of fj.batch, with items on its leading axis.")
    return np.flatnonzero(np.any([f.any(axis=tuple(range(1, f.ndim))) for f in flags], axis=0))


def _mapped(args: PyTree, in_axes: Any) -> tuple[list[Array], Callable[..., PyTree]]:
    """Returns the arrays with items on their first axis, and a function from one item to `args`."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    outer: Any
    try:
        axes, outer = jax.tree.flatten(in_axes, is_leaf=lambda axis: axis is None)
        parts = list(zip(axes, outer.flatten_up_to(args), strict=True))
    except ValueError as error:
        raise DataError(
            f"in_axes must be one axis, or one for each of the {len(args)} arguments."
        ) from error
    trees: dict[int, Any] = {
        i: jax.tree.flatten(as_arrays(part))
        for i, (axis, part) in enumerate(parts)
        if axis is not None
    }
    items = []
    for i, (leaves, _) in trees.items():
        for leaf in filter(_is_numeric, leaves):
            if not -np.ndim(leaf) <= axes[i] < np.ndim(leaf):
                raise DataError(
                    f"An argument has no axis {axes[i]}. To share it among the items, give it None "
                    "in in_axes."
                )
            require_fitting("An argument", leaf)
            items.append((np if isinstance(leaf, np.ndarray) else jnp).moveaxis(leaf, axes[i], 0))
    if len(sizes := sorted({len(leaf) for leaf in items})) != 1:
        raise DataError(
            f"The arguments must have one number of items, but have {listing(sizes) or 'none'}. "
            "Put the items on the axes that in_axes names."
        )

    def rebuilt(item: Sequence[Array]) -> PyTree:
        values = iter(item)

        def own_leaf(leaf: Any) -> Any:
            """Text and functions are passed on, as a column that is not read may hold anything."""
            if isinstance(leaf, Unusable):
                return Unreadable("a column", leaf)
            return next(values) if _is_numeric(leaf) else leaf

        own = {i: tree.unflatten(map(own_leaf, leaves)) for i, (leaves, tree) in trees.items()}
        return outer.unflatten(own.get(i, part) for i, (_, part) in enumerate(parts))

    return items, rebuilt


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | Number)


@lru_cache(maxsize=32)
def _slot(key: Any) -> list[Any]:
    """Returns a place for the compiled code and the sizes of a function with this structure."""
    return []


def _compile(jaxpr: Any) -> Callable[..., list[jax.Array]]:
    @jit(0)
    def run(group: int, consts: Sequence[Array], items: Sequence[Array]) -> list[jax.Array]:
        def one(item: Sequence[Array]) -> list[jax.Array]:
            return evaluate(jaxpr, consts, *item)

        if group >= len(items[0]):
            return jax.vmap(one)(items)
        return jax.lax.map(one, items, batch_size=group if group > 1 else None)

    return run


class _Dispatch(NamedTuple):
    traced: _Traced
    group: int
    block: int  # items in one dispatch
    items: Sequence[Array]
    found: list[np.ndarray]

    def on(self, devices: list[Any], index: np.ndarray, show: Callable[..., None]) -> None:
        """Fills `found` at `index`. A lane takes a block whenever it is free, as costs differ."""
        lock, stop = threading.Lock(), threading.Event()
        blocks = iter(np.split(index, range(self.block, len(index), self.block)))

        def lane(device: Any, once: bool = False) -> None:
            own = jax.device_put(self.traced.consts, device)
            while not stop.is_set() and (block := next(blocks, None)) is not None:
                self._fill(block, own, device)
                with lock:
                    show("", len(block))
                if once:
                    return

        lane(devices[0], once=True)  # which compiles, so that the others need not
        started = [in_thread(lane, device) for device in devices]
        try:
            wait(started, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
        for each in started:
            each.result()

    def _fill(self, index: np.ndarray, consts: Sequence[Array], device: Any) -> None:
        """Runs these items. On an error, it halves them until the one at fault is alone."""
        padded = np.resize(index, self.block)
        try:
            items = jax.device_put([leaf[padded] for leaf in self.items], device)
            results = self.traced.compiled(self.group, consts, items)
            values: list[Any] = [np.asarray(v)[: len(index)] for v in results]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not is_from_callback(error):
                raise
            if len(index) > 1:
                for half in np.array_split(index, 2):
                    self._fill(half, consts, device)
                return
            if not any(jnp.issubdtype(v.dtype, jnp.inexact) and v.size for v in self.found):
                raise ModelError(
                    f"Item {index[0]} raised an error, and a result of integers or booleans cannot "
                    "show that. Return a float as well, which will be NaN for such an item.",
                    index,
                ) from error
            values = [np.nan if jnp.issubdtype(v.dtype, jnp.inexact) else 0 for v in self.found]
        for whole, value in zip(self.found, values, strict=True):
            whole[index] = value
