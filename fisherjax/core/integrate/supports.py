"""The set over which an expectation runs."""

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.frames import as_arrays
from fisherjax.core.runtime.arrays import Array, is_traced
from fisherjax.errors import ModelError, listing

Ends = tuple[Array, Array]
_LISTED = 64  # integers that are summed as a plain list


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Support:
    """Disjoint pieces. `loglik` is a log-density on intervals, and a log-probability elsewhere."""

    intervals: tuple[Ends, ...] = ()
    ranges: tuple[Ends, ...] = ()  # of integers, with both ends
    atoms: tuple[Array, ...] = ()  # each lists values on its last axis
    entrywise: bool = field(default=False, metadata={"static": True})

    @property
    def is_real(self) -> bool:
        """Whether this is known to be the whole real line."""
        if len(self.intervals) != 1 or self.ranges or self.atoms or is_traced(self):
            return False
        return all(np.isinf(np.asarray(end)).all() for end in self.intervals[0])

    def __repr__(self) -> str:
        pieces = [
            *(f"interval({lo}, {hi})" for lo, hi in self.intervals),
            *(f"integers({lo}, {hi})" for lo, hi in self.ranges),
            *(f"finite({values})" for values in self.atoms),
        ]
        text = pieces[0] if len(pieces) == 1 else f"union({', '.join(pieces)})"
        return f"independent({text})" if self.entrywise else text


def interval(lo: Any, hi: Any) -> Support:
    """The real numbers between `lo` and `hi`. Either may be infinite."""
    return Support(intervals=(_ends(lo, hi),))


def integers(lo: Any, hi: Any) -> Support:
    """The whole numbers from `lo` to `hi`, with both ends. Either may be infinite."""
    lo, hi = _ends(lo, hi)
    if any(not is_traced(end) and (end != np.floor(end)).any() for end in (lo, hi)):
        raise ModelError(f"integers needs whole ends, but got {lo} and {hi}. Round them.")
    if not is_traced((lo, hi)) and lo.ndim == hi.ndim == 0 and hi - lo < _LISTED:
        return Support(atoms=(np.arange(float(lo), float(hi) + 1),))
    return Support(ranges=((lo, hi),))


def finite(values: Any) -> Support:
    """These numbers, each with a probability of its own."""
    array = _numbers(list(values) if isinstance(values, tuple | set) else values)
    if not array.ndim or not array.size:
        raise ModelError("finite needs a list of one or more values, as in finite([0, 1, 5]).")
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ModelError(f"finite needs finite values, but got {listing(np.ravel(array))}.")
    return _disjoint(Support(atoms=((jnp if is_traced(array) else np).moveaxis(array, 0, -1),)))


def union(*supports: Support) -> Support:
    """All of these. `union(interval(0, c), finite([c]))` is a time that is censored at `c`."""
    if not supports or any(require_support(s).entrywise for s in supports):
        raise ModelError("union needs one or more scalar supports: independent(union(a, b)).")
    intervals = tuple(ends for s in supports for ends in s.intervals)
    ranges = tuple(ends for s in supports for ends in s.ranges)
    atoms = tuple(values for s in supports for values in s.atoms)
    return _disjoint(Support(intervals, ranges, atoms))


def independent(support: Support) -> Support:
    """An array `y` of independent entries, each in `support`. `loglik` gives one term for each."""
    return replace(require_support(support), entrywise=True)


def require_support(support: object) -> Support:
    if not isinstance(support, Support):
        raise ModelError(
            f"Expected a support such as fj.support.real or fj.support.interval(0, 1), but got "
            f"{support!r}. For bounds that differ by row, pass a function x -> support."
        )
    return support


def _numbers(value: Any) -> Array:
    if is_traced(value):
        return jnp.asarray(value, float)
    array = np.asarray(as_arrays(value))
    if array.dtype.kind not in "biuf":
        raise ModelError(f"A support is made of real numbers, but got {value!r}.")
    return array.astype(float)


def _ends(lo: Any, hi: Any) -> Ends:
    lo, hi = _numbers(lo), _numbers(hi)
    if not is_traced((lo, hi)) and not ((lo <= hi) & (lo < np.inf) & (hi > -np.inf)).all():
        raise ModelError(f"A support cannot run from {lo} to {hi}. Give its lower end first.")
    return lo, hi


def _disjoint(support: Support) -> Support:
    """Returns `support`, unless it visibly overlaps. Any other overlap shows as a mass above 1."""

    def known(pieces: tuple[Any, ...], ndim: int) -> list[Any]:
        return [p for p in pieces if not is_traced(p) and max(map(np.ndim, p)) == ndim]

    intervals, ranges = known(support.intervals, 0), known(support.ranges, 0)
    atoms = np.concatenate([[], *known(support.atoms, 0)])
    whole = atoms[atoms == np.floor(atoms)]
    if (
        any(a < d and c < b for (a, b), (c, d) in combinations(intervals, 2))
        or any(a <= d and c <= b for (a, b), (c, d) in combinations(ranges, 2))
        or any(((lo <= whole) & (whole <= hi)).any() for lo, hi in ranges)
        or len(np.unique(atoms)) < len(atoms)
    ):
        raise ModelError(f"The support {support} holds some values twice. List each value once.")
    return support
