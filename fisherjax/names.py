"""Parameters as users name them: `sigma`, `beta[2]`, or `beta` for all of its entries."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fisherjax.arrays import Array, namespace
from fisherjax.errors import ParameterError, listing
from fisherjax.parameters import ravel


def entries(wanted: str, names: Sequence[str]) -> list[int]:
    """Where `wanted` stands in `names`. `beta` means all of its entries."""
    if not isinstance(wanted, str):
        raise ParameterError(f"Name parameters by strings such as {names[0]!r}, not {wanted!r}.")
    if wanted in names:
        return [names.index(wanted)]
    inside = [i for i, name in enumerate(names) if name.startswith((f"{wanted}[", f"{wanted}."))]
    return inside or positions([wanted], list(dict.fromkeys([*map(stem, names), *names])))


def stem(name: str) -> str:
    """`layer.w`, for `layer.w[0,1]`."""
    return name.rpartition("[")[0] if name.endswith("]") else name


def by_name(
    role: str, values: Any, names: Sequence[str], default: Array
) -> tuple[Array, np.ndarray]:
    """`default`, with the entries that the mapping `values` names replaced, and which those are."""
    if not hasattr(values, "items"):
        raise ParameterError(
            f"{role} must be a dict such as {{{names[0]!r}: 0.0}}, but got {values!r}."
        )
    xp, named = namespace((dict(values.items()), default)), np.zeros(len(names), bool)
    for name, value in values.items():
        index = entries(name, names)
        flat = ravel({name: value}, default.dtype)[0] if value is not None else None
        if flat is None or flat.size not in (1, len(index)) or (xp is np and np.isnan(flat).any()):
            raise ParameterError(
                f"{role} needs one number for {name}, or one for each of its {len(index)} entries, "
                f"but got {value!r}."
            )
        chosen, source = np.zeros(len(names), bool), np.zeros(len(names), int)
        chosen[index], source[index] = True, np.arange(len(index)) % flat.size
        default, named = xp.where(chosen, flat[source], default), named | chosen
    return default, named


def positions(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of `wanted` stands in `names`."""
    position = {name: i for i, name in enumerate(names)}
    for name in wanted:
        if name not in position:
            near = difflib.get_close_matches(name, names)
            hint = f"Did you mean {listing(near)}?" if near else f"The names are {listing(names)}."
            raise ParameterError(f"There is no parameter named {name}. {hint}")
    return [position[name] for name in wanted]
