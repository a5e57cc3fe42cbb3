"""Our own JSON, which holds all of a `Fisher`, bit for bit."""

import json
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fisherjax.core.inputs.parameters import ravel, require_distinct
from fisherjax.core.linalg.inverse import Doubt
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.precision import working_dtype
from fisherjax.errors import FisherError, PrecisionError
from fisherjax.matrix.entries import symmetric
from fisherjax.matrix.fiducial import Fiducial
from fisherjax.matrix.files.text import read_text, refusal
from fisherjax.matrix.record import Record

_FORMAT, _VERSION = "fisherjax.Fisher", 1
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}


class _OwnClassError(Exception):
    """The parameters are in a class of the user's, which only a pickle could restore."""


def texts(F: Record, path: Path) -> dict[Path, str]:
    at, columns = F.at, np.moveaxis(np.asarray(F.at.values), -1, 0)
    try:
        tree = at.layout and _tree_to_json(at.layout.unravel(np.zeros(len(at.order))))
    except _OwnClassError:
        tree = None
    fields = {
        "format": _FORMAT,
        "version": _VERSION,
        "names": at.names,
        "fixed": [name for name in at.dropped if name not in at.marginalised],
        "marginalised": [name for name in at.dropped if name in at.marginalised],
        "values": {
            name: None if name in at.missing else _listed(column)
            for name, column in zip(at.all_names, columns, strict=True)
        },
        "labels": F.at.latex,
        "tree": tree,
        "tree_order": at.order if tree else [],
        "dtype": F.matrix.dtype.name,
        "rounding": F.rounding,
        "matrix": _listed(F.matrix),
        "mc_error": None if F.mc_error is None else _listed(F.mc_error),
    }
    if np.any(F.doubt.floor):
        fields["floor"] = _listed(F.doubt.floor)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    return {path: "{\n" + ",\n".join(lines) + "\n}\n"}


def _listed(array: Any) -> Any:
    """Returns nested lists, with None for the NaN that marks a failure, which JSON lacks."""
    numbers = np.asarray(array, float).astype(object)
    numbers[~np.isfinite(array)] = None
    return numbers.tolist()


def _tree_to_json(node: PyTree) -> dict[str, Any]:
    kind = type(node).__name__
    if type(node) in _SEQUENCES.values():
        return {kind: list(map(_tree_to_json, node))}
    if type(node) in _MAPPINGS.values() and all(isinstance(key, str | int) for key in node):
        return {kind: [[key, _tree_to_json(value)] for key, value in node.items()]}
    if node is None or isinstance(node, str | bool):
        return {"static": node}
    if getattr(node, "dtype", None) in (np.dtype("float32"), np.dtype("float64")):
        return {"array": node.shape}
    raise _OwnClassError(kind)


def _tree_from_json(description: dict[str, Any]) -> PyTree:
    ((kind, content),) = description.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(_tree_from_json, content))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((key, _tree_from_json(value)) for key, value in content)
    return content if kind == "static" else np.broadcast_to(0.0, [*map(int, description["array"])])


def read(path: Path) -> Record:
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        message = f"The JSON is truncated or damaged: {error.msg}."
        raise refusal(path, error.lineno, message) from None
    except RecursionError:
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        message = "This JSON is not from Fisher.save. Pass its numbers to fj.Fisher."
        raise refusal(path, None, message)
    if fields.get("version") != _VERSION:
        message = (
            f"The file has format version {fields.get('version')!r}, not {_VERSION}. Upgrade "
            "fisherjax to read it."
        )
        raise refusal(path, None, message)
    try:
        return _restored(fields)
    except PrecisionError:
        raise
    except (FisherError, KeyError, TypeError, ValueError, AttributeError, MemoryError) as error:
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise refusal(path, None, f"The file is damaged. {cause}") from error


def _restored(fields: dict[str, Any]) -> Record:
    dtype, names = working_dtype(np.dtype(fields["dtype"])), tuple(fields["names"])
    matrix = np.array(fields["matrix"], dtype)
    symmetric(matrix, names, dtype)
    values, gone = fields["values"], (*fields["fixed"], *fields["marginalised"])
    require_distinct([*names, *gone])
    at = Fiducial(np.zeros(0), names, dropped=tuple(sorted(gone, key=list(values).index)))
    columns = [np.broadcast_to(np.array(values[n], dtype), matrix.shape[:-2]) for n in at.all_names]
    if any(isinstance(v, float) and not np.isfinite(v) for v in values.values()):
        raise ValueError("A value is not finite. Write null for an unknown one.")
    missing = frozenset(name for name in at.all_names if values[name] is None)
    at = replace(
        at,
        values=np.where([n in missing for n in at.all_names], 0, np.stack(columns, axis=-1)),
        missing=missing,
        marginalised=frozenset(fields["marginalised"]),
    ).labelled(fields["labels"])
    if fields["tree"] and not missing:  # a tree has no place for a missing value
        order = tuple(fields["tree_order"])
        _, layout = ravel(_tree_from_json(fields["tree"]), dtype)
        if sorted(order) != sorted(at.all_names) or sum(layout.sizes) != len(order):
            raise ValueError("Its tree does not match its names.")
        at = replace(at, layout=layout, order=order)
    error = fields["mc_error"] and np.array(fields["mc_error"], dtype).reshape(matrix.shape)
    floor = np.broadcast_to(np.array(fields.get("floor", 0), dtype), matrix.shape[:-1])
    doubt = Doubt.none(matrix)._replace(floor=floor)
    return Record(matrix, at, float(fields["rounding"]), error, doubt)
