"""Estimates at infinity: which parameters run there, and which quantities move with them."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import diagonal, invert
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.limits import Limit
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.errors import listing

# How far a quantity may move along the diverging directions, in its own errors. Such a direction is
# one error long, so what has a limit moves far less than this, and anything else far more.
_SETTLED = 0.3


class Divergence(NamedTuple):
    """In the free parameters. One parameter of each direction is its pivot, and is held."""

    directions: np.ndarray  # (p, p): a pivot's row is its direction; the others are 0
    names: np.ndarray  # which parameters move along them
    ways: np.ndarray  # 1 or -1 for a pivot whose likelihood stays as high that way; else 0
    bounded: np.ndarray  # which would run that way to a bound, but for rounding, and have no row

    @property
    def is_lost(self) -> np.ndarray:
        return self.names | self.bounded


def divergence_of(limit: Limit, box: Box) -> Divergence | None:
    """Returns what diverges, or None if nothing at all is left determined."""
    found, ways, directions = limit
    pivots = directions.diagonal() != 0
    free = ~pivots & ~box.touches(found.theta)
    inverse = invert(np.where(free & free[:, None], found.at.matrix, 0))
    errors = np.sqrt(np.maximum(inverse.generalised.diagonal(), 0))
    moves = (abs(directions) > _SETTLED * errors) & ~inverse.undetermined | np.diag(pivots)
    bounded = (ways != 0) & np.isfinite(np.asarray(box.ahead(ways))) & (moves.sum(axis=1) == 1)
    if not inverse.rank > 0 and (pivots & ~bounded).any():
        return None
    moves &= ~bounded[:, None]
    return Divergence(directions * moves, moves.any(axis=0), ways, bounded)


def moves_along(J: Array, directions: Array, variances: Array) -> Array:
    """Returns which rows of `J` move along the `directions`, given their finite `variances`."""
    return ((J @ directions.mT) ** 2).sum(axis=-1) > _SETTLED**2 * variances


def without_directions(matrix: Array, directions: Array) -> Array:
    """Returns the information that is 0 along the `directions`, and `matrix` at fixed pivots."""
    xp, lengths = namespace((matrix, directions)), diagonal(directions)
    identity = np.eye(matrix.shape[-1], dtype=matrix.dtype)
    contrasts = identity - directions / xp.where(lengths == 0, 1, lengths)[..., None]
    return contrasts @ matrix @ contrasts.mT


def divergence_note(names: Sequence[str], diverged: Array) -> str:
    return (
        f"No finite estimate for {listing([*compress(names, diverged)], 12)}. The likelihood "
        "levels off towards a limit, as under separation or in a category without events. The "
        "other estimates and errors are those at that limit."
    )
