"""Parameter pytrees as flat vectors with names."""

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, PyTree, as_arrays, is_traced, leaf_name
from fisherjax.errors import ParameterError, listing

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Where each entry of a flat vector sits in a parameter pytree."""

    treedef: Any
    labels: tuple[str, ...]
    shapes: tuple[Shape | None, ...]  # None for a static leaf
    static: tuple[Any, ...]

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes if shape is not None]

    @property
    def names(self) -> tuple[str, ...]:
        """`sigma`, `beta[2]`, `layer.w[0,1]`: one for each entry."""
        return _names(self.labels, self.shapes)

    def unravel(self, flat: Array) -> PyTree:
        """The pytree that holds `flat`, whose leading batch axes go to every leaf."""
        shapes = tuple(shape for shape in self.shapes if shape is not None)
        if is_traced(flat):
            pieces = iter(_traced_split(flat, shapes))
        else:  # on the host, where a new shape compiles nothing
            pieces = iter(jax.device_put(split(np.asarray(flat), shapes)))
        static = (leaf.array if isinstance(leaf, _StaticArray) else leaf for leaf in self.static)
        return self.treedef.unflatten(next(static if s is None else pieces) for s in self.shapes)

    def untraced(self) -> "Layout":
        """Fit to outlive a transformation: a traced mask or key among the leaves becomes None."""
        return replace(self, static=tuple(None if is_traced(v) else v for v in self.static))


class _StaticArray:
    """A mask or a key among the parameters. The static part of a pytree has to be comparable."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _StaticArray)
            and (self.array.shape, self.array.dtype) == (other.array.shape, other.array.dtype)
            and (self.array is other.array or bool((self.array == other.array).all()))
        )


def _static(leaf: Any) -> Any:
    is_array = isinstance(leaf, np.ndarray | jax.Array) and not is_traced(leaf)
    return _StaticArray(leaf) if is_array else leaf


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
    """The last axis of `flat`, cut into these shapes."""
    ends = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [
        flat[..., start:end].reshape(flat.shape[:-1] + shape)
        for shape, (start, end) in zip(shapes, ends, strict=True)
    ]


_traced_split = jax.jit(split, static_argnums=1)  # traced once, not at every call


def ravel(params: PyTree, dtype: np.dtype) -> tuple[Array, Layout]:
    """The real leaves of `params` as one vector, in `ravel_pytree`'s order."""
    paths, treedef = jax.tree.flatten_with_path(as_arrays(params, numbers_only=True))
    labels = tuple(leaf_name(path, "theta") for path, _ in paths)
    leaves = [leaf for _, leaf in paths]
    shapes = tuple(map(_shape, labels, leaves))
    real = [leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is not None]
    static = tuple(
        _static(leaf) for leaf, shape in zip(leaves, shapes, strict=True) if shape is None
    )
    layout = Layout(treedef, labels, shapes, static)
    if not sum(layout.sizes):
        raise ParameterError(
            "params holds no real numbers. Pass an array, or a pytree such as {'mu': 0.0}. "
            "A dataclass needs jax.tree_util.register_dataclass."
        )
    xp = jnp if is_traced(real) else np
    return xp.concatenate([xp.asarray(leaf, dtype).reshape(-1) for leaf in real]), layout


def _shape(label: str, leaf: Any) -> tuple[int, ...] | None:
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


def positions(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of `wanted` stands in `names`."""
    position = {name: i for i, name in enumerate(names)}
    for name in wanted:
        if name not in position:
            near = difflib.get_close_matches(name, names)
            hint = f"Did you mean {listing(near)}?" if near else f"The names are {listing(names)}."
            raise ParameterError(f"There is no parameter named {name}. {hint}")
    return [position[name] for name in wanted]
