"""The parameter values at which a Fisher matrix was evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.frames import as_arrays
from fisherjax.core.inputs.names import by_name, entries, positions
from fisherjax.core.inputs.parameters import Layout, ravel, require_distinct
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace, on_host
from fisherjax.errors import ParameterError, listing

_STATIC = {"static": True}
_SAME_VALUE = 16  # roundings, within which two matrices were evaluated at one value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fiducial:
    """Values in the order of `all_names`, and the pytree in which to show them.

    Those of dropped parameters stay, for a function of the whole pytree.
    """

    values: Array  # 0 where missing
    names: tuple[str, ...] = field(metadata=_STATIC)
    missing: frozenset[str] = field(default=frozenset(), metadata=_STATIC)
    layout: Layout | None = field(default=None, metadata=_STATIC)  # None for a flat mapping by name
    order: tuple[str, ...] = field(default=(), metadata=_STATIC)  # of the entries of the layout
    dropped: tuple[str, ...] = field(default=(), metadata=_STATIC)  # fixed, or else marginalised
    marginalised: frozenset[str] = field(default=frozenset(), metadata=_STATIC)
    labels: frozenset[tuple[str, str]] = field(default=frozenset(), metadata=_STATIC)

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.names + self.dropped

    @property
    def latex(self) -> dict[str, str]:
        labels = dict(self.labels)
        return {name: labels[name] for name in self.names if name in labels}

    def shaped(self, vector: Array) -> PyTree:
        """Returns `vector`, which is in the order of `names`, in the shape of the parameters."""
        if self.layout is not None and not self.dropped:
            return self.layout.unravel(on_host(vector)[..., positions(self.order, self.names)])
        if is_traced(vector):
            return dict(zip(self.names, jnp.unstack(vector, axis=-1), strict=True))
        columns = jax.device_put(list(np.moveaxis(np.asarray(vector), -1, 0)))
        return dict(zip(self.names, columns, strict=True))

    @property
    def params(self) -> PyTree:
        if self.missing.issuperset(self.names):
            return None
        params = self.shaped(on_host(self.values)[..., : len(self.names)])
        unknown = self.missing.intersection(self.names)
        return params | dict.fromkeys(unknown) if unknown else params

    def of(self, names: Sequence[str]) -> Array:
        return on_host(self.values)[..., positions(names, self.all_names)]

    def labelled(self, labels: Mapping[str, str] | None) -> "Fiducial":
        if not labels:
            return self
        if not _maps_to_text(labels):
            raise ParameterError("labels must be a dict from names to LaTeX, such as {'h': 'H_0'}.")
        positions(list(labels), self.all_names)
        return replace(self, labels=frozenset((dict(self.labels) | dict(labels)).items()))

    def keeping(self, index: np.ndarray, marginalising: bool) -> "Fiducial":
        names = tuple(self.names[i] for i in index)
        gone = tuple(self.names[i] for i in np.setdiff1d(np.arange(len(self.names)), index))
        dropped, marginalised = self.dropped + gone, self.marginalised.union(gone * marginalising)
        values = self.of(names + dropped)
        at = replace(self, values=values, names=names, dropped=dropped, marginalised=marginalised)
        # An array without names of its own would hide that the order has changed.
        hides = self.layout and self.layout.names != self.order != names and not dropped
        return replace(at, layout=None, order=()) if hides else at

    def renamed(self, mapping: Mapping[str, str]) -> "Fiducial":
        if not _maps_to_text(mapping):
            raise ParameterError("rename takes a dict from old names to new ones.")
        new = {name: name for name in self.names}
        for old, name in mapping.items():
            for entry in (self.names[i] for i in entries(old, self.names)):
                new[entry] = name + entry.removeprefix(old)
        require_distinct(names := tuple(new.values()))
        dropped = tuple(name for name in self.dropped if name not in names)
        new |= {name: name for name in dropped}
        return Fiducial(
            self.of(list(new)),
            names,
            frozenset(new[name] for name in self.missing if name in new),
            dropped=dropped,
            marginalised=self.marginalised.intersection(dropped),
            labels=frozenset((new[name], label) for name, label in self.labels if name in new),
        )

    def moved(self, values: PyTree, batch: tuple[int, ...]) -> "Fiducial":
        """Returns this with other `values`: some by name, or all in the shape of `params`."""
        if isinstance(values, Mapping) and not batch:
            vector, named = by_name("at", values, self.all_names, on_host(self.values))
            known = set(compress(self.all_names, named))
            if not is_traced(vector) and np.isinf(np.asarray(vector)).any():
                raise ParameterError("at needs finite values.")
        else:
            names = self.order if self.layout and not self.dropped else self.names
            new = fiducial(values, names, self.values.dtype, batch)
            known = set(names) - new.missing
            given, old = reordered(new.values, sources(names, self.all_names)), on_host(self.values)
            is_given = np.array([name in known for name in self.all_names])
            vector = namespace((given, old)).where(is_given, given, old)
        return replace(self, values=vector, missing=self.missing - known)


def _maps_to_text(mapping: object) -> bool:
    return isinstance(mapping, Mapping) and all(isinstance(v, str) for v in mapping.values())


def fiducial(
    params: PyTree, names: tuple[str, ...], dtype: np.dtype, batch: tuple[int, ...]
) -> Fiducial:
    """Returns `params`, matched to `names`. Its leaves may have the leading axes `batch`."""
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
    xp = namespace(leaves)
    values = xp.concatenate([xp.asarray(leaf, dtype).reshape(*batch, -1) for leaf in leaves], -1)
    return _matched(values, layout, names)


def _matched(values: Array, layout: Layout, names: tuple[str, ...]) -> Fiducial:
    """Returns `values`, matched by name if the layout has its own, and otherwise in order."""
    own, layout = layout.names, layout.untraced()
    if isinstance(values, np.ndarray) and values.ndim == 1 and not np.isfinite(values).all():
        raise ParameterError("params holds a value that is not finite. Leave out an unknown one.")
    is_unnamed = all(label.partition("[")[0] == "theta" for label in layout.labels)
    if is_unnamed and set(own) != set(names):
        if len(own) != len(names):
            raise ParameterError(
                f"params has {len(own)} values for {len(names)} names. Give one for each name, "
                "or a dict by name."
            )
        return Fiducial(values, names, layout=layout, order=names)
    spread, missing = reordered(values, sources(own, names)), frozenset(names) - set(own)
    return Fiducial(spread, names, missing, *(() if missing else (layout, own)))


def sources(own: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Returns the position in `own` of each of `names`, or one past the end if it is not there."""
    index = np.full(len(names), len(own))
    index[positions(own, names)] = np.arange(len(own))
    return index


def reordered(values: Array, index: np.ndarray) -> Any:
    """Returns `values` at an `index` from `sources`, with 0 for the names that they lack."""
    xp = namespace(values)
    zero = xp.zeros((*values.shape[:-1], 1), values.dtype)
    return xp.concatenate([on_host(values), zero], axis=-1).take(index, axis=-1)


def merge(a: Fiducial, b: Fiducial) -> tuple[Fiducial, Array]:
    """Returns the union of both, and whether they agree. A direct call raises if they do not."""
    names = dict.fromkeys(a.names + b.names)
    every = tuple(names | dict.fromkeys(a.dropped + b.dropped))
    xp, p = namespace((a, b)), len(names)
    left, right = (reordered(f.values, sources(f.all_names, every)) for f in (a, b))

    def knows(f: Fiducial) -> np.ndarray:
        # What one term has dropped may be another quantity than the other term's of that name.
        known = (set(f.names) | (set(f.dropped) - names.keys())) - f.missing
        return np.array([name in known for name in every])

    known_a, known_b = knows(a), knows(b)
    rounding = _SAME_VALUE * max(np.finfo(f.values.dtype).eps for f in (a, b))
    differs = known_a & known_b & (abs(left - right) > rounding * (abs(left) + abs(right)))
    if xp is np and differs[..., :p].any():
        left, right = np.broadcast_arrays(left, right)
        places = map(tuple, np.argwhere(differs[..., :p]))
        pairs = [f"{every[i[-1]]} ({left[i]} and {right[i]})" for i in places]
        raise ParameterError(
            f"These matrices were evaluated at different values of {listing(pairs)}, so their sum "
            "is the information at no point. Evaluate both at the same parameters, or if the "
            "difference does not matter, move one with .at(values)."
        )
    conflicts = differs.reshape(-1, len(every)).all(axis=0) if xp is np else False
    missing = frozenset(compress(every, ~(known_a | known_b) | conflicts))
    complete = (f for f in (a, b) if f.layout and len(f.all_names) == len(every))
    whole = None if missing else next(complete, None)
    merged = Fiducial(
        xp.where(differs & (np.arange(len(every)) >= p), np.nan, xp.where(known_a, left, right)),
        every[:p],
        missing,
        whole.layout if whole else None,
        whole.order if whole else (),
        every[p:],
        (a.marginalised | b.marginalised) - names.keys(),
        frozenset((dict(b.labels) | dict(a.labels)).items()),
    )
    return merged, ~differs[..., :p].any(axis=-1)
