"""Cluster ids as users hold them: numbers, strings or dates, in any kind of column."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from fisherjax.core.runtime.arrays import Array, Flag, is_traced, on_host
from fisherjax.errors import DataError, name_rows

_MISSING = "NAType", "MaskedConstant"  # the types of pandas' and NumPy's missing values


def read_labels(ids: Any, kept: Array) -> Array:
    """Returns one id for each row. A row that is not `kept` may have any, or none."""
    if (pa := nw.dependencies.get_pyarrow()) and isinstance(ids, pa.Array):
        ids = pa.chunked_array([ids])
    series = nw.from_native(ids, series_only=True, pass_through=True)
    is_series = isinstance(series, nw.Series)
    if is_traced(ids):
        labels: Any = jnp.asarray(ids)
    elif isinstance(ids, list):
        labels = np.asarray(ids, object)
    elif is_series:  # a null would round integers to floats
        labels = on_host((series.fill_null(0) if series.dtype.is_integer() else series).to_numpy())
    else:
        labels = on_host(ids)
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
    """Returns the columns of a batch's `cluster`, which is one, or a tuple or dict of them."""
    if ids is None or (isinstance(ids, tuple | Mapping) and not ids):
        raise DataError("It has no cluster. Give each batch one, with an id for every row.")
    if isinstance(ids, Mapping):
        ids = tuple(ids[key] for key in sorted(ids))
    ways = ids if isinstance(ids, tuple) else [ids]
    labels = (np.asarray(read_labels(way, kept)) for way in ways)
    return [way.astype(np.int64) if way.dtype.kind in "iu" else way for way in labels]


def kind_of(labels: np.ndarray) -> str:
    """Returns the type of the ids. Those of two types may name one group, as 7 and "7" do."""
    has_precision = labels.dtype.kind in "fMm"
    return str(labels.dtype) if has_precision else type(labels[:1].tolist()[0]).__name__


def are_known(ids: Any, kept: Array) -> Flag:
    """Whether no `kept` row has a traced id of NaN. `read_labels` refuses any other missing id."""
    return ~(jnp.isnan(jnp.asarray(ids)) & kept).any() if is_traced(ids) else np.True_
