"""The parameter values at which a Fisher matrix was evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, PyTree, is_traced
from fisherjax.errors import ParameterError, listing
from fisherjax.parameters import Layout, positions, ravel

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fiducial:
    """Values in the order of `names`, and the pytree in which to show them."""

    values: Array  # 0 where missing
    names: tuple[str, ...] = field(metadata=_STATIC)
    missing: frozenset[str] = field(default=frozenset(), metadata=_STATIC)
    layout: Layout | None = field(default=None, metadata=_STATIC)  # None for a flat mapping by name
    order: tuple[str, ...] = field(
        default=(), metadata=_STATIC
    )  # the name of each entry of the layout

    def shaped(self, vector: Array) -> PyTree:
        """`vector`, which is in the order of `names`, in the shape of the parameters."""
        if not is_traced(vector):
            vector = np.asarray(vector)  # on the host, where a new shape compiles nothing
        if self.layout is None:
            entries = jax.device_put([vector[..., i] for i in range(len(self.names))])
            return dict(zip(self.names, entries, strict=True))
        if self.order != self.names:
            vector = vector[..., np.array(positions(self.order, self.names))]
        return self.layout.unravel(vector)

    @property
    def params(self) -> PyTree:
        if len(self.missing) == len(self.names):
            return None
        params = self.shaped(self.values)
        return params | dict.fromkeys(self.missing) if self.missing else params


def fiducial(params: PyTree, names: tuple[str, ...], dtype: np.dtype) -> Fiducial:
    """Match `params` to `names`: by name if it has names, and otherwise in order."""
    if not jax.tree.leaves(params):
        return Fiducial(np.zeros(len(names), dtype), names, frozenset(names))
    if hasattr(params, "keys") and set(params.keys()) <= set(names):
        params = dict(params)  # a pandas Series that is indexed by name
    values, layout = ravel(params, dtype)
    layout = layout.untraced()
    if not isinstance(params, Mapping) and set(layout.names) != set(names):
        if len(values) != len(names):
            raise ParameterError(
                f"params has {len(values)} values for {len(names)} names. Give one for each name, "
                "or a dict by name."
            )
        return Fiducial(values, names, layout=layout, order=names)
    own = layout.names
    spread = _spread(values, own, names)
    missing = frozenset(names) - set(own)
    return (
        Fiducial(spread, names, missing)
        if missing
        else Fiducial(spread, names, missing, layout, own)
    )


def sources(own: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """For each of `names`, its position in `own`, or one past the end if it is not there."""
    index = np.full(len(names), len(own))
    index[positions(own, names)] = np.arange(len(own))
    return index


def _spread(values: Any, own: Sequence[str], names: Sequence[str]) -> Any:
    xp = jnp if is_traced(values) else np
    padded = xp.concatenate([values, xp.zeros((*values.shape[:-1], 1), values.dtype)], axis=-1)
    return padded[..., sources(own, names)]


def merge(a: Fiducial, b: Fiducial) -> tuple[Fiducial, Array]:
    """The union of both, and whether they agree. A direct call raises if they do not."""
    names = tuple(dict.fromkeys(a.names + b.names))
    xp = jnp if is_traced((a, b)) else np
    left, right = (_spread(f.values, f.names, names) for f in (a, b))
    known_a, known_b = (np.isin(names, list(set(f.names) - f.missing)) for f in (a, b))
    rounding = 16 * max(np.finfo(f.values.dtype).eps for f in (a, b))
    differs = known_a & known_b & (abs(left - right) > rounding * (abs(left) + abs(right)))
    if xp is np and differs.any():
        left, right = np.broadcast_arrays(left, right)
        pairs = [
            f"{names[i[-1]]} ({left[tuple(i)]} and {right[tuple(i)]})" for i in np.argwhere(differs)
        ]
        raise ParameterError(
            f"These matrices were evaluated at different values of {listing(pairs)}, so their sum "
            "is the information at no point. Evaluate both at the same parameters."
        )
    missing = frozenset(np.array(names)[~(known_a | known_b)].tolist())
    whole = next((f for f in (a, b) if f.layout and len(f.names) == len(names)), None)
    shape = (whole.layout, whole.order) if whole else ()
    return Fiducial(xp.where(known_a, left, right), names, missing, *shape), ~differs.any(axis=-1)
