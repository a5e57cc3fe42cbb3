"""Parameters as users name them: `sigma`, `beta[2]`, or `beta` for all of its entries."""

import difflib
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any

import numpy as np

from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.runtime.arrays import Array, is_traced, namespace
from fisherjax.errors import ParameterError, listing


def entries(wanted: str, names: Sequence[str]) -> list[int]:
    """Returns where `wanted` stands in `names`. `beta` means all of its entries."""
    if not isinstance(wanted, str):
        raise ParameterError(f"Name parameters by strings such as {names[0]!r}, not {wanted!r}.")
    if wanted in names:
        return [names.index(wanted)]
    inside = [i for i, name in enumerate(names) if name.startswith((f"{wanted}[", f"{wanted}."))]
    return inside or positions([wanted], list(dict.fromkeys([*map(stem, names), *names]))).tolist()


def selected(wanted: str | Iterable[str], names: Sequence[str]) -> np.ndarray:
    """Returns where one or more names stand, each once."""
    if isinstance(wanted, Mapping) or not isinstance(wanted, Iterable):
        raise ParameterError(f"Pass a list of names such as [{names[0]!r}], not {wanted!r}.")
    exact = {name: [i] for i, name in enumerate(names)}
    listed = [wanted] if isinstance(wanted, str) else wanted
    found = (exact.get(name) or entries(name, names) for name in listed)
    index = list(dict.fromkeys(i for each in found for i in each))
    return np.array(sorted(index) if isinstance(wanted, Set) else index, int)


def stem(name: str) -> str:
    """Returns `layer.w` for `layer.w[0,1]`."""
    return name.rpartition("[")[0] if name.endswith("]") else name


def by_name(
    role: str, values: Any, names: Sequence[str], default: Array
) -> tuple[Array, np.ndarray]:
    """Returns `default` with the entries that `values` names replaced, and which those are."""
    if not hasattr(values, "items"):
        raise ParameterError(
            f"{role} must be a dict such as {{{names[0]!r}: 0.0}}, but got {values!r}."
        )
    place, pieces = {name: i for i, name in enumerate(names)}, []
    source, used = np.full(len(names), -1), 0
    flat: Any
    own: tuple[str, ...]
    for name, value in values.items():
        index = [place[name]] if name in place else entries(name, names)
        if isinstance(value, Real):
            flat, own = np.array([value], default.dtype), (name,)
        elif value is not None and not isinstance(value, str):
            flat, layout = ravel({name: value}, default.dtype)
            own = layout.names
        else:
            flat, own = np.zeros(0), ()
        if set(own) == {names[i] for i in index}:
            index = [place[each] for each in own]
        if flat.size not in (1, len(index)) or (not is_traced(flat) and np.isnan(flat).any()):
            raise ParameterError(
                f"{role} needs one number for {name}, or one for each of its {len(index)} entries, "
                f"but got {value!r}."
            )
        source[index], used = used + np.arange(len(index)) % flat.size, used + flat.size
        pieces.append(flat)
    if not pieces:
        return default, source >= 0
    given = namespace(pieces).concatenate(pieces)[source]
    return namespace((given, default)).where(source >= 0, given, default), source >= 0


def positions(wanted: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Returns where each of `wanted` stands in `names`."""
    position = {name: i for i, name in enumerate(names)}
    for name in wanted:
        if name not in position:
            near = difflib.get_close_matches(name, names)
            hint = f"Did you mean {listing(near)}?" if near else f"The names are {listing(names)}."
            raise ParameterError(f"There is no parameter named {name}. {hint}")
    return np.array([position[name] for name in wanted], int)
