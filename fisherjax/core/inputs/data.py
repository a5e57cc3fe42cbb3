"""Responses, covariates and weights as arrays that line up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jax.tree_util import PyTreeDef

from fisherjax.core.inputs.frames import Unusable, as_arrays, leaf_name
from fisherjax.core.runtime.arrays import Array, PyTree, golden_shares, is_traced, on_host, replaced
from fisherjax.core.runtime.devices import fetched, shards_of, take_rows
from fisherjax.errors import DataError, listing, name_rows

_SCANNED, _SCANNED_ROWS = 1 << 16, 2048  # the most of a large matrix that is searched for an inf
_CHEAP = 1 << 16  # numbers, which take less time than starting a program does
_SIZES_PER_OCTAVE, _MOST_PADDING = 4, 4096  # for a rounded count of rows


@dataclass(frozen=True)
class Data:
    """The leaves of `(y,)` or `(y, x)`. Nothing is widened or copied until a chunk is read."""

    treedef: PyTreeDef
    leaves: tuple[Any, ...]  # an array, or an `Unreadable` in its place
    labels: tuple[str, ...]
    responses: int  # how many of the leaves belong to y

    @property
    def numeric(self) -> list[int]:
        return [i for i, leaf in enumerate(self.leaves) if not isinstance(leaf, Unreadable)]

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[i] for i in self.numeric]

    def holding(self, values: Sequence[Array]) -> "Data":
        """Returns these data with `values` for the numeric leaves."""
        return replace(self, leaves=tuple(replaced(self.leaves, self.numeric, values)))

    def arguments(self, values: Sequence[Array]) -> tuple[PyTree, ...]:
        """Returns the user's arguments, with `values` for the numeric leaves."""
        return self.treedef.unflatten(self.holding(values).leaves)

    def without_responses(self) -> "Data":
        parts = [jax.tree.structure(None), *self.treedef.children()[1:]]
        rest = self.leaves[self.responses :], self.labels[self.responses :]
        return Data(jax.tree_util.treedef_tuple(parts), *rest, 0)

    def count_rows(self, empty: bool = False) -> int:
        """Returns the length that all leaves share, which may be 0 only if `empty`."""
        lengths: dict[int, str] = {}
        for label, leaf in zip(self.labels, self.leaves, strict=True):
            if not leaf.shape:
                raise DataError(
                    f"{label} is a single value, but data need a leading axis of observations. "
                    "Pass an array with one entry for each row, or let the function close over it."
                )
            lengths.setdefault(leaf.shape[0], label)
        if len(lengths) > 1:
            found = listing([f"{label} has {n:,}" for n, label in lengths.items()])
            raise DataError(
                f"The data differ in their number of rows: {found}. "
                "Put observations on the leading axis of every array."
            )
        if not (lengths if empty else any(lengths)):
            raise DataError("The data have no rows. Pass at least one observation.")
        return next(iter(lengths))


@jax.tree_util.register_pytree_node_class
class Unreadable:
    """Stands in for a column without numbers, and raises if the model does anything with it.

    A dummy tracer would not do: `tracer == "treated"` is silently False.
    """

    def __init__(self, label: str, column: Unusable) -> None:
        self.shape = (column.length,)
        self._label, self._column = label, column

    def tree_flatten(self) -> tuple[tuple[()], tuple[str, Unusable]]:
        """Returns no leaves, so that it can pass through a `jit` in the user's function."""
        return (), (self._label, self._column)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, Unusable], _: object) -> "Unreadable":
        return cls(*static)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise DataError(
            f"The model reads {self._label}, which {self._column.reason}.", self._column.rows
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and name not in ("__array__", "__jax_array__"):
            raise AttributeError(name)
        self._refuse()


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]
_PROTOCOLS = "eq ne lt le gt ge neg abs invert bool int float index hash str len iter getitem"
for _name in [*_ARITHMETIC, *(f"r{a}" for a in _ARITHMETIC), *_PROTOCOLS.split()]:
    setattr(Unreadable, f"__{_name}__", Unreadable._refuse)


def read(y: PyTree, x: PyTree, weights: object = None) -> Data:
    """Returns `y` and `x` as `Data`. The weights are only checked for their pandas index."""
    given = {"y": y} if x is None else {"y": y, "x": x}
    require_one_index({**given, "weights": weights})
    trees = {root: as_arrays(tree) for root, tree in given.items()}
    labels, leaves = [], []
    for root, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            labels.append(leaf_name((jax.tree_util.DictKey(root), *path), root))
            leaves.append(_leaf(labels[-1], leaf))
    treedef = jax.tree.structure(tuple(trees.values()))
    return Data(treedef, tuple(leaves), tuple(labels), len(jax.tree.leaves(trees["y"])))


def _leaf(label: str, leaf: object) -> Array | Unreadable:
    if isinstance(leaf, Unusable):
        return Unreadable(label, leaf)
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf
    if isinstance(leaf, Number | np.number | np.bool_):
        return np.asarray(leaf)
    raise DataError(
        f"{label} is a {type(leaf).__name__}, not an array. "
        "Pass arrays, lists of numbers, data frames or their columns."
    )


def require_one_index(given: dict[str, PyTree]) -> None:
    """Refuses differing pandas indexes, since rows are matched by position and not by label."""
    is_pandas = (nw.dependencies.is_pandas_series, nw.dependencies.is_pandas_dataframe)
    leaves = jax.tree.leaves_with_path(given, is_leaf=_is_plain_list)
    indexes = [(path, leaf.index) for path, leaf in leaves if any(f(leaf) for f in is_pandas)]
    for path, index in indexes[1:]:
        first_path, first = indexes[0]
        if len(index) == len(first) and not index.equals(first):
            raise DataError(
                f"{leaf_name(first_path, '')} and {leaf_name(path, '')} have different pandas "
                "indexes, so their rows may not belong together. Align them with .loc or "
                ".reindex, or use .to_numpy() to match rows by position."
            )


def _is_plain_list(node: object) -> bool:
    return isinstance(node, list) and bool(node) and isinstance(node[0], Number | list)


def read_weights(weights: Any, n: int | None, name: str = "weights") -> Array:
    """Returns one weight for each of `n` rows. Traced values are checked as they are used."""
    array = as_arrays(list(weights) if isinstance(weights, tuple) else weights)
    if isinstance(array, Unusable):
        raise DataError(f"{name} {array.reason}.", array.rows)
    shape: tuple[int, ...] = getattr(array, "shape", ())
    if len(shape) != 1 or n not in (None, shape[0]) or jnp.iscomplexobj(array):
        found = f"shape {array.shape}" if hasattr(array, "shape") else f"a {type(array).__name__}"
        rows = "row" if n is None else f"of the {n:,} rows"
        raise DataError(f"{name} must hold one real number for each {rows}, but got {found}.")
    if is_traced(array):
        return shards.spread(array) if (shards := shards_of([array])) else array
    array = fetched(array)
    if not (array.min(initial=0) >= 0 and array.max(initial=0) < np.inf):
        invalid = np.flatnonzero(~valid_weights(array))
        raise DataError(
            f"{name} are negative, infinite or missing in {name_rows(invalid)}. "
            "A weight counts how often a row occurs: use 0 to leave a row out.",
            invalid,
        )
    return array


def scattered(count: int, n: Array | int) -> Array:
    """Returns one of `n` rows from each of `count` equal runs. `n` may be traced.

    Multiples of the golden ratio place it there, and fall in step with no period of the data.
    """
    edges = np.arange(count + 1) * n // max(count, 1)
    return edges[:-1] + (golden_shares(np.arange(count)) * (edges[1:] - edges[:-1])).astype(int)


def rounded_count(n: int, work: float = 0) -> int:
    """Returns `n` rounded up to one of a few sizes, so that other counts share its compiled code.

    That is a power of two if the rows, which give rise to `work` numbers each, cost little.
    """
    power = 1 << (n - 1).bit_length()
    step = min(max(1, power // (2 * _SIZES_PER_OCTAVE)), _MOST_PADDING)
    return power if power * work <= _CHEAP else -(-n // step) * step


def may_hold_inf(array: Any, unread: bool) -> bool:
    """Returns whether floats may be infinite, or `unread` for values that cannot be read.

    Scanning a matrix would cost a third of a regression's time, so only some rows of a large one
    are read. An inf that is missed can only lead to a refusal.
    """
    is_at_hand = isinstance(array, jax.Array) and not is_traced(array)
    if not (isinstance(array, np.ndarray) or (is_at_hand and array.is_fully_addressable)):
        return unread
    if (columns := math.prod(array.shape[1:])) > 1 and array.size > _SCANNED:
        count = int(np.clip(_SCANNED // columns, 1, _SCANNED_ROWS))
        array = take_rows(array, scattered(count, len(array)))
    return bool(np.isinf(np.asarray(array)).any())


def first_rows(tree: PyTree, n: int) -> PyTree:
    """Returns `n` rows of each leaf. A longer one is cut on the host, which compiles nothing."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == n else on_host(leaf)[:n], tree)


def valid_weights(weights: Array) -> Array:
    return (weights >= 0) & (weights < np.inf)
