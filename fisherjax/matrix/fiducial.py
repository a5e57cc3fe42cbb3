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
    dropped: tuple[str, ...] = field(default=(), metadata=_STATIC)
    marginalised: frozenset[str] = field(
        default=frozenset(), metadata=_STATIC
    )  # the rest are fixed
    labels: frozenset[tuple[str, str]] = field(default=frozenset(), metadata=_STATIC)

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.names + self.dropped

    @property
    def latex(self) -> dict[str, str]:
        labels = dict(self.labels)
        return {name: labels[name] for name in self.names if name in labels}

    def shaped(self, vector: Array) -> PyTree:
        """`vector`, which is in the order of `names`, in the shape of the parameters."""
        if self.layout is None or self.dropped:
            entries = (
                jnp.unstack(vector, axis=-1)
                if is_traced(vector)
                else jax.device_put(list(np.moveaxis(np.asarray(vector), -1, 0)))
            )
            return dict(zip(self.names, entries, strict=True))
        return self.layout.unravel(on_host(vector)[..., positions(self.order, self.names)])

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
        if not isinstance(labels, Mapping) or not all(isinstance(v, str) for v in labels.values()):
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
        if not isinstance(mapping, Mapping) or not all(
            isinstance(v, str) for v in mapping.values()
        ):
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
        """With other `values`: some by name, or all in the shape of `params`."""
        if isinstance(values, Mapping) and not batch:
            vector, named = by_name("at", values, self.all_names, on_host(self.values))
            known = set(compress(self.all_names, named))
            if not is_traced(vector) and np.isinf(np.asarray(vector)).any():
                raise ParameterError("at needs finite values.")
        else:
            names = self.order if self.layout and not self.dropped else self.names
            new = fiducial(values, names, self.values.dtype, batch)
            known = set(names) - new.missing
            given, old = _spread(new.values, names, self.all_names), on_host(self.values)
            vector = namespace((given, old)).where(
                np.array([n in known for n in self.all_names]), given, old
            )
        return replace(self, values=vector, missing=self.missing - known)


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
    xp = namespace(leaves)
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
    xp = namespace(values)
    padded = xp.concatenate([values, xp.zeros((*values.shape[:-1], 1), values.dtype)], axis=-1)
    return padded[..., sources(own, names)]


def merge(a: Fiducial, b: Fiducial) -> tuple[Fiducial, Array]:
    """The union of both, and whether they agree. A direct call raises if they do not."""
    names = dict.fromkeys(a.names + b.names)
    every, xp, p = (
        tuple(names | dict.fromkeys(a.dropped + b.dropped)),
        namespace((a, b)),
        len(names),
    )
    left, right = (_spread(on_host(f.values), f.all_names, every) for f in (a, b))

    def knows(f: Fiducial) -> np.ndarray:
        """What one term has dropped may be another quantity than the other term's of that name."""
        known = (set(f.names) | (set(f.dropped) - names.keys())) - f.missing
        return np.array([name in known for name in every])

    known_a, known_b = knows(a), knows(b)
    rounding = 16 * max(np.finfo(f.values.dtype).eps for f in (a, b))
    differs = known_a & known_b & (abs(left - right) > rounding * (abs(left) + abs(right)))
    if xp is np and differs[..., :p].any():
        left, right = np.broadcast_arrays(left, right)
        pairs = [
            f"{every[i[-1]]} ({left[tuple(i)]} and {right[tuple(i)]})"
            for i in np.argwhere(differs[..., :p])
        ]
        raise ParameterError(
            f"These matrices were evaluated at different values of {listing(pairs)}, so their sum "
            "is the information at no point. Evaluate both at the same parameters, or if the "
            "difference does not matter, move one with .at(values)."
        )
    conflicts = differs.reshape(-1, len(every)).all(axis=0) if xp is np else False
    missing = frozenset(compress(every, ~(known_a | known_b) | conflicts))
    whole = next(
        (f for f in (a, b) if f.layout and len(f.all_names) == len(every) and not missing), None
    )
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
