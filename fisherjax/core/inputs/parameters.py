"""Parameter pytrees as flat vectors with names."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, compress, pairwise
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from fisherjax.core.inputs.frames import as_arrays, leaf_name
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace
from fisherjax.errors import ParameterError, listing

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Where each entry of a flat vector sits in a parameter pytree."""

    treedef: PyTreeDef
    labels: tuple[str, ...]
    shapes: tuple[Shape | None, ...]  # None for a static leaf
    static: tuple[object, ...]

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes if shape is not None]

    @property
    def names(self) -> tuple[str, ...]:
        """`sigma`, `beta[2]`, `layer.w[0,1]`: one for each entry."""
        return _names(self.labels, self.shapes)

    def unravel(self, flat: Array) -> PyTree:
        """Returns the pytree that holds `flat`, whose leading batch axes go to every leaf."""
        shapes = tuple(shape for shape in self.shapes if shape is not None)
        if is_traced(flat):
            return self.holding(_traced_split(flat, shapes))
        # On the host, where a new shape compiles nothing.
        return self.holding(jax.device_put(split(np.asarray(flat), shapes)))

    def holding(self, leaves: Sequence[Array]) -> PyTree:
        """Returns the pytree with these real leaves."""
        pieces = iter(leaves)
        static = (leaf.array if isinstance(leaf, StaticArray) else leaf for leaf in self.static)
        return self.treedef.unflatten(next(static if s is None else pieces) for s in self.shapes)

    def untraced(self) -> "Layout":
        """Returns a layout that can outlive a transformation: a traced mask or key becomes None."""
        return replace(self, static=tuple(None if is_traced(v) else v for v in self.static))


class StaticArray:
    """A mask or a key among the parameters. The static part of a pytree has to be comparable."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, StaticArray)
            and (self.array.shape, self.array.dtype) == (other.array.shape, other.array.dtype)
            and (self.array is other.array or bool((self.array == other.array).all()))
        )


def static_leaf(leaf: Any) -> Any:
    """Returns a leaf that is no parameter, in a form that can be compared."""
    is_array = isinstance(leaf, np.ndarray | jax.Array) and not is_traced(leaf)
    return StaticArray(leaf) if is_array else leaf


@lru_cache(maxsize=32)
def _names(labels: tuple[str, ...], shapes: tuple[Shape | None, ...]) -> tuple[str, ...]:
    names = tuple(
        f"{label}[{','.join(map(str, index))}]" if index else label
        for label, shape in zip(labels, shapes, strict=True)
        if shape is not None
        for index in np.ndindex(shape)
    )
    require_distinct(names)
    return names


def split(flat: Any, shapes: Sequence[Shape]) -> list[Any]:
    """Returns the last axis of `flat`, cut into these shapes."""
    ends = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [
        flat[..., start:end].reshape(flat.shape[:-1] + shape)
        for shape, (start, end) in zip(shapes, ends, strict=True)
    ]


_traced_split = jax.jit(split, static_argnums=1)  # traced once, not at every call


def ravel(params: PyTree, dtype: np.dtype, root: str = "theta") -> tuple[Array, Layout]:
    """Returns the real leaves of `params` as one vector, in `ravel_pytree`'s order."""
    real, layout = laid_out(params, root)
    xp = namespace(real)
    return xp.concatenate([xp.asarray(leaf, dtype).reshape(-1) for leaf in real]), layout


def laid_out(params: PyTree, root: str = "theta") -> tuple[list[Any], Layout]:
    """Returns the real leaves of `params`, and where they sit."""
    tree = as_arrays(params, numbers_only=True)
    paths, treedef = jax.tree.flatten_with_path(tree)
    labels = tuple(leaf_name(path, root) for path, _ in paths)
    leaves = [leaf for _, leaf in paths]
    shapes = tuple(
        None if is_state else _shape(label, leaf)
        for label, leaf, is_state in zip(labels, leaves, _state_flags(tree), strict=True)
    )
    real = [leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is not None]
    static = tuple(
        static_leaf(leaf) for leaf, shape in zip(leaves, shapes, strict=True) if shape is None
    )
    layout = Layout(treedef, labels, shapes, static)
    if not sum(layout.sizes):
        raise ParameterError(
            "params holds no real numbers. Pass an array, or a pytree such as {'mu': 0.0}. "
            "A dataclass needs jax.tree_util.register_dataclass."
        )
    return real, layout


def _state_flags(tree: PyTree) -> list[bool]:
    """Returns for each leaf whether Flax keeps it beside the weights, as a running mean is."""
    nnx = sys.modules.get("flax.nnx")

    def is_variable(node: object) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    def is_state(path: tuple[object, ...], node: object) -> bool:
        if nnx is not None and is_variable(node):
            return not isinstance(node, nnx.Param)
        return jax.tree_util.DictKey("batch_stats") in path

    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_variable)
    return [is_state(path, node) for path, node in nodes for _ in jax.tree.leaves(node)]


def _shape(label: str, leaf: object) -> tuple[int, ...] | None:
    if not isinstance(leaf, Number | np.generic | np.ndarray | jax.Array):
        return None
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise ParameterError(
            f"The parameter {label} is complex. Split it into its real and imaginary parts."
        )
    return np.shape(leaf) if jnp.issubdtype(dtype, jnp.number) else None  # type: ignore[arg-type]


def require_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ParameterError(f"Several parameters are named {listing(repeated)}. Rename them.")


@dataclass(frozen=True, eq=False)
class Subset:
    """The `free` entries of a layout. The others keep their `values`, and have no derivatives."""

    whole: Layout
    free: np.ndarray
    values: Array

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(compress(self.whole.names, self.free))

    def filled(self, theta: Array) -> Array:
        """Returns the whole vector."""
        xp = namespace((theta, self.values))
        return xp.where(self.free, theta[..., np.cumsum(self.free) - 1], self.values)

    def unravel(self, theta: Array) -> PyTree:
        if self.free.all() or not is_traced(theta):
            return self.whole.unravel(theta if self.free.all() else self.filled(theta))
        shapes = [shape for shape in self.whole.shapes if shape is not None]
        masks, held = split(self.free, shapes), split(jnp.asarray(self.values), shapes)
        moving = split(theta, [(int(mask.sum()),) for mask in masks])

        def leaf(mask: np.ndarray, own: jax.Array, fixed: jax.Array) -> jax.Array:
            if mask.all() or not mask.any():
                return own.reshape(mask.shape) if mask.all() else fixed
            # Slices, in which the engine still sees the entries of theta.
            edges = [0, *np.flatnonzero(np.diff(mask.ravel())) + 1, mask.size]
            before = np.append(0, np.cumsum(mask))
            runs = [
                own[before[a] : before[b]] if mask.flat[a] else fixed.ravel()[a:b]
                for a, b in pairwise(edges)
            ]
            return jnp.concatenate(runs).reshape(mask.shape)

        return self.whole.holding(list(map(leaf, masks, moving, held)))
