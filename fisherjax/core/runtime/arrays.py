"""Helpers for code that runs on NumPy values in a direct call, and on traced ones otherwise."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from fisherjax.core.runtime.devices import fetched
from fisherjax.core.runtime.internals import Tracer

type PyTree = Any
type Array = jax.Array | np.ndarray
type Flag = Array | np.bool_  # may be traced. Not `bool`, whose `~` is no negation
type Scalar = Array | float  # one number, which may be traced
type Integer = Array | int  # likewise


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or `grad`."""
    if isinstance(tree, np.ndarray | np.generic):  # the usual case, in a step on the host
        return False
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def inside_jit() -> bool:
    """Whether a `jit` encloses the caller, where even a copy of a concrete value is traced."""
    return is_traced(jax.device_put(0))


def namespace(tree: PyTree) -> Any:
    """Returns `jax.numpy` for traced values, and else NumPy, which compiles nothing."""
    return jnp if is_traced(tree) else np


def on_host(array: Any) -> Any:
    return array if is_traced(array) else fetched(array)


def host_or_traced[Tree](tree: Tree) -> Tree:
    """Returns the arrays as NumPy's, unless any of them is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)


def frozen(tree: PyTree) -> PyTree:
    """Returns `tree` without derivatives. What is not traced stays as it is."""
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if is_traced(v) else v, tree)


def nan_unless(ok: Flag | bool, value: Any) -> Any:
    """Returns `value`, or NaN. Unlike a select, a product makes the derivatives NaN too."""
    return value * namespace((ok, value)).where(ok, 1, np.nan).astype(value.dtype)


def replaced(items: Iterable[Any], places: Iterable[int], values: Iterable[Any]) -> list[Any]:
    """Returns `items` with `values` at these `places`."""
    new = dict(zip(places, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


def golden_shares(steps: Any) -> Any:
    """Returns a share between 0 and 1 for each of `steps`, spread evenly and with no period."""
    return steps * ((5**0.5 - 1) / 2) % 1


def unequal_shares(count: int) -> np.ndarray:
    """Returns factors near 1, so that steps taken together neither cancel nor keep a symmetry."""
    return 1 + np.cos(np.arange(count) ** 1.5) / 3


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an empty array that JAX can read in place."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
