"""Cluster ids as users hold them: numbers, strings or dates, in any kind of column."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from fisherjax.core.runtime.arrays import Array, is_traced, on_host
from fisherjax.errors import DataError, name_rows

_MISSING = "NAType", "MaskedConstant"


def read_labels(ids: Any, kept: Array) -> Array:
    """One for each row. Those that are not `kept` may have any, or none."""
    if nw.dependencies.get_pyarrow() and isinstance(ids, nw.dependencies.get_pyarrow().Array):
        ids = nw.dependencies.get_pyarrow().chunked_array([ids])
    series = nw.from_native(ids, series_only=True, pass_through=True)
    is_series = isinstance(series, nw.Series)
    if is_traced(ids):
        labels: Any = jnp.asarray(ids)
    elif isinstance(ids, list):
        labels = np.asarray(ids, object)
    else:
        whole = is_series and series.dtype.is_integer()  # a null would round them to floats
        labels = on_host(
            (series.fill_null(0) if whole else series).to_numpy() if is_series else ids
        )
    if np.shape(labels) != kept.shape:
        raise DataError(
            f"cluster needs one id for each of the {len(kept):,} rows, but got shape "
            f"{np.shape(labels)}. To cluster in two ways, pass two arrays: fj.cluster(firm, year), "
            "or in a stream's batch, a tuple of them."
        )
    if is_traced(labels):
        return labels
    missing = np.array(series.is_null().to_numpy()) if is_series else np.zeros(len(kept), bool)
    missing |= np.ma.getmask(ids)
    if labels.dtype == object:
        missing |= [label is None or type(label).__name__ in _MISSING for label in labels]
    missing[~missing] = labels[~missing] != labels[~missing]
    if len(rows := np.flatnonzero(missing if is_traced(kept) else missing & kept)):
        raise DataError(
            f"The cluster id is missing in {name_rows(rows)}. Drop or fill such rows.", rows
        )
    return labels


def read_ways(ids: Any, kept: np.ndarray) -> list[np.ndarray]:
    """The `cluster` of a batch: one column, or a tuple or dict of them."""
    if ids is None or (isinstance(ids, tuple | Mapping) and not ids):
        raise DataError("It has no cluster. Give each batch one, with an id for every row.")
    ways = (
        [ids[key] for key in sorted(ids)]
        if isinstance(ids, Mapping)
        else ids
        if isinstance(ids, tuple)
        else [ids]
    )
    labels = (np.asarray(read_labels(way, kept)) for way in ways)
    return [way.astype(np.int64) if way.dtype.kind in "iu" else way for way in labels]


def kind_of(labels: np.ndarray) -> str:
    """Ids of two kinds may differ though they name one group, as 7 and "7" do."""
    return (
        str(labels.dtype) if labels.dtype.kind in "fMm" else type(labels[:1].tolist()[0]).__name__
    )
