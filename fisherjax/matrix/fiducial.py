"""The parameter values at which a Fisher matrix was evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, PyTree, as_arrays, is_traced
from fisherjax.errors import ParameterError, listing
from fisherjax.names import positions
from fisherjax.parameters import Layout, ravel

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


def fiducial(
    params: PyTree, names: tuple[str, ...], dtype: np.dtype, batch: tuple[int, ...]
) -> Fiducial:
    """Match `params` to `names`. Its leaves may have the leading axes `batch`."""
    if hasattr(params, "keys") and all(isinstance(key, str) for key in params.keys()):  # noqa: SIM118
        params = params if isinstance(params, Mapping) else dict(params)  # a labelled Series
    leaves, tree = jax.tree.flatten(as_arrays(params, numbers_only=True))
    if not leaves:
        return Fiducial(np.zeros(len(names), dtype), names, frozenset(names))
    try:
        return _matched(*ravel(params, dtype), names)
    except ParameterError:
        if not batch or any(np.shape(leaf)[: len(batch)] != batch for leaf in leaves):
            raise
    layout = ravel(jax.tree.unflatten(tree, [leaf[(0,) * len(batch)] for leaf in leaves]), dtype)[1]
    xp = jnp if is_traced(leaves) else np
    values = xp.concatenate([xp.asarray(leaf, dtype).reshape(*batch, -1) for leaf in leaves], -1)
    return _matched(values, layout, names)


def _matched(values: Array, layout: Layout, names: tuple[str, ...]) -> Fiducial:
    """By name if the layout has names of its own, and otherwise in order."""
    own, layout = layout.names, layout.untraced()
    if isinstance(values, np.ndarray) and values.ndim == 1 and not np.isfinite(values).all():
        raise ParameterError("params holds a value that is not finite. Leave out an unknown one.")
    if all(label.partition("[")[0] == "theta" for label in layout.labels) and set(own) != set(
        names
    ):
        if len(own) != len(names):
            raise ParameterError(
                f"params has {len(own)} values for {len(names)} names. Give one for each name, "
                "or a dict by name."
            )
        return Fiducial(values, names, layout=layout, order=names)
    spread, missing = _spread(values, own, names), frozenset(names) - set(own)
    return Fiducial(spread, names, missing, *(() if missing else (layout, own)))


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
