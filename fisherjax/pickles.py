"""What a pickle of a `Fit`, a `Derived` or a `Fisher` holds: a versioned record of plain values.

A record is a dict of builtins and NumPy arrays, with the user's own containers for the parameters.
It names no module of ours, so code can move without breaking what was saved.
"""

import copyreg
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.inputs.parameters import Layout, StaticArray, static_leaf
from fisherjax.core.linalg.inverse import Doubt
from fisherjax.core.optimise.box import Box
from fisherjax.errors import FileError
from fisherjax.inference.estimates import Derived
from fisherjax.inference.factored import Factored
from fisherjax.inference.numbers import Numbers
from fisherjax.inference.result import About, Fit
from fisherjax.matrix.fiducial import Fiducial
from fisherjax.matrix.fisher import Fisher, assembled

type Fields = dict[str, Any]

_VERSION = 1


def _layout_fields(layout: Layout) -> Fields:
    # JAX's own description of a pytree is tied to its release, so an example stands for it.
    example = layout.treedef.unflatten(np.zeros(shape or ()) for shape in layout.shapes)
    static = [leaf.array if isinstance(leaf, StaticArray) else leaf for leaf in layout.static]
    return {"tree": example, "labels": layout.labels, "shapes": layout.shapes, "static": static}


def _layout(fields: Fields) -> Layout:
    static = tuple(map(static_leaf, fields["static"]))
    return Layout(jax.tree.structure(fields["tree"]), fields["labels"], fields["shapes"], static)


def _fit_fields(fit: Fit) -> Fields:
    numbers = jax.device_get(fit._numbers._replace(bounds=tuple(fit._numbers.bounds)))
    return numbers._asdict() | vars(fit._about) | {"layout": _layout_fields(fit._about.layout)}


def _fit(fields: Fields) -> Fit:
    numbers = Numbers(**{name: fields.pop(name) for name in Numbers._fields if name in fields})
    return Fit(numbers, About(_layout(fields.pop("layout")), **fields))


def _derived_fields(derived: Derived) -> Fields:
    numbers = jax.device_get({"values": derived._values, **derived._covariance._asdict()})
    return numbers | {"layout": _layout_fields(derived._layout), "label": derived._label}


def _derived(fields: Fields) -> Derived:
    covariance = Factored(*(fields[name] for name in Factored._fields))
    return Derived(fields["values"], covariance, _layout(fields["layout"]), fields["label"])


def _fisher_fields(F: Fisher) -> Fields:
    matrix, at, rounding, mc_error, doubt = jax.device_get(F._record)
    about = vars(at) | {"layout": at.layout and _layout_fields(at.layout)}
    numbers = {"matrix": matrix, "mc_error": mc_error, "floor": doubt.floor}
    return about | numbers | {"rounding": float(rounding)}


def _fisher(fields: Fields) -> Fisher:
    matrix, rounding, mc_error, floor = map(fields.pop, ("matrix", "rounding", "mc_error", "floor"))
    at = replace(Fiducial(**fields), layout=fields["layout"] and _layout(fields["layout"]))
    return assembled(matrix, at, rounding, mc_error, Doubt.none(matrix)._replace(floor=floor))


class _Format(NamedTuple):
    kind: type
    write: Callable[[Any], Fields]
    read: Callable[[Fields], Any]


_FORMATS = {
    "fisherjax.Fit": _Format(Fit, _fit_fields, _fit),
    "fisherjax.Derived": _Format(Derived, _derived_fields, _derived),
    "fisherjax.Fisher": _Format(Fisher, _fisher_fields, _fisher),
}


def _restore(record: Fields) -> Fit | Derived | Fisher:
    """Returns the result that a pickle's record describes."""
    fields = dict(record)
    name, version = fields.pop("format"), fields.pop("version")
    if name not in _FORMATS or version != _VERSION:
        raise FileError(f"This pickle holds version {version} of {name}. Upgrade fisherjax.")
    return _FORMATS[name].read(fields)


def _reduced(result: Fit | Derived | Fisher) -> tuple[Callable[..., Any], tuple[Fields]]:
    name = f"fisherjax.{type(result).__name__}"
    return _restore, ({"format": name, "version": _VERSION, **_FORMATS[name].write(result)},)


_restore.__module__ = "fisherjax"  # the one name in a pickle, which must stay for good
for _format in _FORMATS.values():
    copyreg.pickle(_format.kind, _reduced)

# Pickles of version 0.2.0 name classes by these modules. Others are still where they were.
_MOVED: dict[str, dict[str, type]] = {
    "fisherjax.parameters": {"Layout": Layout, "_StaticArray": StaticArray},
    "fisherjax.inference.step": {"Box": Box},
    "fisherjax.matrix.inverse": {"Doubt": Doubt},
}
for _name, _classes in _MOVED.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)
