"""Which functions depend on a parameter that is on a bound or far out, where slopes vanish."""

from collections.abc import Callable

import numpy as np

from fisherjax.core.inputs.parameters import Layout
from fisherjax.core.linalg.inverse import diagonal
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, namespace
from fisherjax.matrix.delta import jacobian

_INWARD = 0.137  # of the way into the range: a share without relation to any function
_CENTRED = 1e-5  # standard errors from 0
_LEVEL = 1e-3  # a slope, as a share of that a little way off


def slopes_inside(
    fn: Callable[..., PyTree],
    layout: Layout,
    free: np.ndarray,
    values: Array,
    extreme: Array,
    bounds: tuple[Array, ...],
) -> Array:
    """Returns the Jacobian of `fn`, once the `extreme` parameters are ordinary.

    Only their own columns count. The square of a deviation has no slope at 0, but has one there.
    """
    xp, (values, (lo, hi)) = namespace((values, extreme, bounds)), frozen((values, bounds))
    moves = extreme[..., np.cumsum(free) - 1] & free
    with np.errstate(invalid="ignore"):
        width = xp.minimum(hi - lo, xp.maximum(abs(values), 1))
    inside = xp.where(values <= lo, lo + _INWARD * width, hi - _INWARD * width)
    # Far out on a logit, a step inward would still be rounded away.
    inside = xp.where((lo < _INWARD) & (hi > 2 * _INWARD), _INWARD, inside)
    moved = xp.where(moves, xp.where(xp.isfinite(inside), inside, values), values)
    slopes = jacobian(fn, layout, free, moved.astype(values.dtype)).jacobian
    return namespace((slopes, extreme)).where(extreme[..., None, :], slopes, 0)


def is_centred(theta: Array, information: Array) -> Array:
    """Returns which estimates are 0 but for rounding, as a deviation is if its sign is free."""
    return theta**2 * diagonal(information) < _CENTRED**2


def has_lost_slope(J: Array, inside: Array) -> Array:
    """Returns the parameters in which a function is level at the estimate, and not `inside`."""
    xp = namespace((J, inside))
    return (xp.abs(J) < _LEVEL * xp.abs(inside)).any(axis=-2)
