"""What counts as an array: NumPy, JAX, lists of numbers, and data frame columns."""

from collections import OrderedDict
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.errors import DataError, name_rows


@dataclass(frozen=True)
class Unusable:
    """A column that holds no usable numbers. `reason` continues a sentence about it."""

    reason: str
    length: int
    rows: tuple[int, ...] = ()


def leaf_name(path: tuple[object, ...], root: str) -> str:
    """Returns `layer.w` or `layers[0]`, starting with `root` if the path starts with no name."""
    name = ""
    for entry in path:
        key = next(getattr(entry, a) for a in ("key", "name", "idx") if hasattr(entry, a))
        name += f".{key}" if isinstance(key, str) else f"[{key}]"
    return name[1:] if name.startswith(".") else root + name


def as_arrays(tree: PyTree, *, numbers_only: bool = False) -> PyTree:
    """Returns `tree` with every kind of array as NumPy or JAX, and data frames as dicts of columns.

    Numbers keep their type, and are copied only if they must be. Arrays and lists of anything else
    become `Unusable`, or with `numbers_only` are left alone, as all other leaves are.
    """
    entries = Number | np.generic if numbers_only else Number | np.generic | str | date | None

    def convert(leaf: object) -> object:
        array = _convert(leaf)
        return leaf if numbers_only and isinstance(array, Unusable) else array

    return jax.tree.map(convert, tree, is_leaf=lambda node: _list_shape(node, entries) is not None)


def _list_shape(node: object, entries: Any) -> tuple[int, ...] | None:
    """Returns the shape of a rectangular nest of lists of scalars, or None for anything else."""
    if type(node) is not list:
        return None
    if all(issubclass(kind, entries) for kind in set(map(type, node))):
        return (len(node),)
    shapes = {() if _is_scalar(item) else _list_shape(item, entries) for item in node}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(node), *shape)


def _is_scalar(item: object) -> bool:
    return isinstance(item, Number) or getattr(item, "shape", None) == ()


def _convert(leaf: object) -> object:
    if isinstance(leaf, jax.Array | Number | np.generic | str):
        return leaf
    if isinstance(leaf, list | range):
        return jnp.asarray(leaf) if _holds_tracers(leaf) else _numbers(np.asarray(leaf))
    if isinstance(leaf, np.ndarray):
        return _numbers(leaf)
    if (pa := nw.dependencies.get_pyarrow()) and isinstance(leaf, pa.Array | pa.RecordBatch):
        leaf = pa.chunked_array([leaf]) if isinstance(leaf, pa.Array) else pa.table(leaf)
    try:
        native = nw.from_native(leaf, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"A data frame repeats a column name. Rename one. {error}") from error
    if isinstance(native, nw.LazyFrame):
        raise DataError("A lazy data frame has no rows yet. Collect it first.")
    if isinstance(native, nw.DataFrame):
        # Unlike a dict, an OrderedDict keeps its order as a pytree.
        return OrderedDict((name, _column(native.get_column(name))) for name in native.columns)
    if isinstance(native, nw.Series):
        return _column(native)
    return _numbers(np.asarray(leaf)) if hasattr(leaf, "__array__") else leaf


def _holds_tracers(items: list[object] | range) -> bool:
    return not set(map(type, items)) <= {float, int, bool} and is_traced(items)


def _column(series: nw.Series[Any]) -> np.ndarray | Unusable:
    kind = series.dtype
    if kind in (nw.Categorical, nw.Enum):
        return Unusable(
            "is categorical: pass its codes (.cat.codes in pandas), or indicator columns",
            len(series),
        )
    if kind == nw.Unknown:  # big-endian, complex or sparse, among others
        return _numbers(np.asarray(series.to_native()))
    if kind in (nw.Int128, nw.UInt128):
        return _column(series.cast(nw.Float64))
    if not (kind.is_numeric() or kind in (nw.Boolean, nw.Object, nw.List, nw.Array)):
        return Unusable(f"holds {kind} values: encode them as numbers", len(series))
    if (kind.is_integer() or kind == nw.Boolean) and series.null_count():
        # As floats with NaN these would no longer work as indices or masks.
        rows = np.flatnonzero(series.is_null().to_numpy())
        reason = f"has a missing value in {name_rows(rows)}: drop or fill such rows"
        return Unusable(reason, len(series), tuple(rows))
    return _numbers(series.to_numpy())


def _numbers(array: np.ndarray) -> PyTree:
    """Returns `array` in a type that JAX accepts, with NaN for what is missing."""
    if array.dtype.names:
        return OrderedDict((name, _numbers(array[name])) for name in array.dtype.names)
    if array.dtype == object:
        kinds = set(map(type, array.flat))
        if kinds <= {np.ndarray, list} and len(set(map(len, array.flat))) == 1:
            return _numbers(np.array(array.tolist(), dtype=object))  # a column of vectors
        if (pd := nw.dependencies.get_pandas()) and type(pd.NA) in kinds:
            return _numbers(np.where(pd.isna(array), None, array))  # type: ignore[call-overload]
        if all(issubclass(t, Number | np.bool_ | Decimal | None) for t in kinds):
            array = np.array(array.tolist())
            array = array.astype(float) if array.dtype == object else array
    is_numeric = jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    if not is_numeric or array.dtype.kind == "m":  # NumPy counts a duration as an integer
        length = len(array) if array.ndim else 1
        return Unusable(f"holds {array.dtype} values: encode them as numbers", length)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.nan, np.asarray(array))
    is_huge = array.dtype == np.uint64 and array.max(initial=0) >= 2**63
    is_too_wide = is_huge or array.dtype == np.longdouble
    return np.asarray(array, dtype=float if is_too_wide else array.dtype.newbyteorder("="))
