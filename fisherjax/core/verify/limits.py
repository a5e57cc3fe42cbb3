"""A result in a special case, such as a flat universe, as the limit from both sides."""

from collections.abc import Callable

import jax
import numpy as np

from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.verify.refusals import SpecialCase
from fisherjax.errors import FisherError

_STEPS = 2.0 ** -np.arange(1, 24)  # in standard errors of one observation
_TERMS = 4  # of Richardson's extrapolation, which leave an error in the eighth power of the step
_SETTLED, _ACCEPTED = 1e-9, 1e-6  # relative changes between two extrapolations
_WORSE = 100  # times the least change so far, at which rounding error has taken over


def at_or_around(compute: Callable[[Array], PyTree], theta: Array) -> PyTree:
    """Returns `compute(theta)`, or its limit if `theta` lies in a narrow special case."""
    try:
        return compute(theta)
    except SpecialCase as case:
        direction = case.direction
        if (limit := _limit(lambda t: compute(theta + t * direction))) is None:
            raise
        return limit


def _limit(along: Callable[[float], PyTree]) -> PyTree:
    """Returns the limit at 0 of a function that is smooth on both sides, or None."""
    row: list[PyTree] = []
    best, least = None, np.inf
    for step in _STEPS.tolist():
        try:
            ahead, behind = jax.device_get((along(step), along(-step)))
        except FisherError:  # beyond the domain, or once there is a result, too near to 0
            if best is not None:
                break
            row = []
            continue
        before, row = row, [jax.tree.map(lambda a, b: (a + b) / 2, ahead, behind)]
        for k, coarse in enumerate(before[: _TERMS - 1], 1):
            row.append(jax.tree.map(lambda a, b, k=k: a + (a - b) / (4**k - 1), row[-1], coarse))
        if len(before) == _TERMS:
            change = max(jax.tree.leaves(jax.tree.map(_change, row[-1], before[-1])))
            best, least = (row[-1], change) if change < least else (best, least)
            if least < _SETTLED or (least < _ACCEPTED and change > _WORSE * least):
                break
    return jax.device_put(best) if least < _ACCEPTED else None


def _change(new: np.ndarray, old: np.ndarray) -> float:
    """Returns the largest difference, beside the diagonal of an information or else its column."""
    scale = abs(new).max(axis=0)
    if new.ndim == 2 and np.array_equal(new, new.T):
        scale = abs(np.outer(new.diagonal(), new.diagonal())) ** 0.5
    return float((abs(new - old) / np.where(scale > 0, scale, 1)).max())
