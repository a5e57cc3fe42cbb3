"""Cluster ids of any type, as integer codes."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from fisherjax.arrays import Array, is_traced
from fisherjax.errors import DataError, name_rows

Groups: TypeAlias = tuple[Array, int]  # each row's code, and a number above all codes


def read_groups(ids: Any, kept: Array) -> Groups:
    """Rows that are not `kept` may have any id."""
    series = nw.from_native(ids, series_only=True, pass_through=True)
    is_series = isinstance(series, nw.Series)
    labels = (
        jnp.asarray(ids)
        if is_traced(ids)
        else np.asarray(
            series.to_numpy() if is_series else ids, object if isinstance(ids, list) else None
        )
    )
    if np.shape(labels) != kept.shape:
        raise DataError(
            f"cluster needs one id for each of the {len(kept):,} rows, but got shape "
            f"{np.shape(labels)}. To cluster in two ways, pass two arrays: fj.cluster(firm, year)."
        )
    if is_traced(labels):
        return _coded(labels)
    missing = np.array(series.is_null().to_numpy() if is_series else False) | np.zeros(
        len(kept), bool
    )
    if labels.dtype == object:
        missing |= [label is None or type(label).__name__ == "NAType" for label in labels]
    missing[~missing] = labels[~missing] != labels[~missing]
    if not is_traced(kept):
        missing &= kept
    if missing.any():
        rows = np.flatnonzero(missing)
        raise DataError(
            f"The cluster id is missing in {name_rows(rows)}. Drop or fill such rows.", rows
        )
    if labels.dtype.kind not in "OUST":
        return _coded(labels)
    known: dict[Any, int] = {}  # faster than sorting text, and it may be of mixed types
    codes = np.array([known.setdefault(label, len(known)) for label in labels.tolist()])
    return codes, len(known)


def _coded(labels: Array) -> Groups:
    if is_traced(labels):
        return jnp.unique(labels, size=len(labels), return_inverse=True)[1], len(labels)
    values, codes = np.unique(labels, return_inverse=True)
    return codes, len(values)


def crossed(ways: Sequence[Groups]) -> Groups:
    """The groups of rows that agree in all of these ways."""
    return reduce(lambda a, b: _coded(a[0] * b[1] + b[0]), ways)


def occupied(groups: Groups, kept: Array) -> Any:
    """How many groups hold a row that is `kept`."""
    codes, size = groups
    if is_traced((codes, kept)):
        return jnp.zeros(size, bool).at[codes].max(kept).sum()
    return (np.bincount(codes[kept]) > 0).sum()
