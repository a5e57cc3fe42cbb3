"""A minimum at infinity: the other parameters, once those that diverge are held far out."""

from typing import NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.confirm.confirmation import confirmed
from fisherjax.core.optimise.minimise import Watch, on_host
from fisherjax.core.optimise.objective import Effort, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome, Shape
from fisherjax.core.optimise.tolerances import NULL_POWER

_ROUNDS = 8  # holding some parameters may show that others diverge
_LEFT = 1e-3  # the most that the others can gain, if the search had really levelled off
_ERRORS = 10, 1e6  # the least and the most standard error of a diverging parameter, over its size


class Limit(NamedTuple):
    """One parameter of each diverging direction is a pivot, and is held."""

    found: Outcome  # the minimum of the others
    ways: np.ndarray  # for each parameter, 1 or -1 if it is a pivot that is level that way; else 0
    directions: np.ndarray  # (p, p): a pivot's row is its direction, one standard error long


def limit_of(
    objective: Objective, found: Outcome, box: Box, effort: Effort, watch: Watch | None = None
) -> Limit | None:
    """Returns the limit at which `found` levels off, or None if the others have no minimum."""
    objective, ways = on_host(objective, watch), np.zeros(len(found.theta), int)
    held = ways != 0
    with np.errstate(all="ignore"):
        for _ in range(_ROUNDS):
            # Whatever else has lost its curvature, but is no redundancy, has lost it to the limit.
            is_lost = ~np.isin(found.shapes, [Shape.CURVED, Shape.FLAT, Shape.IDLE])
            runs_on = found.limits.any() or (found.shapes == Shape.RIDGE).any() or held.any()
            if not found.levels_off or not is_lost.any() or not runs_on:
                return None
            held, ways = held | is_lost, ways + found.limits
            rest = confirmed(objective, found.theta, box.holding(held, found.theta), effort)
            if rest.at.value < found.at.value - _LEFT * observation_size(found.at, effort):
                # That was no limit: what is held may now have somewhere to go.
                held, ways = held & False, 0 * ways
                rest = confirmed(objective, rest.theta, box, effort)
            if (found := rest).converged:
                return Limit(found, ways, _directions(found, held, box, effort))
    return None


def _directions(found: Outcome, held: np.ndarray, box: Box, effort: Effort) -> np.ndarray:
    """Returns a row for each pivot: how the parameters move with it, to stay at their minimum."""
    H, pivots = found.at.matrix / observation_size(found.at, effort), np.flatnonzero(held)
    free = ~held & ~box.touches(found.theta) & (H.diagonal() > 0)
    scale, null = H.diagonal()[free] ** -0.5, np.finfo(H.dtype).eps ** NULL_POWER
    inverse = np.linalg.pinv(scale * H[np.ix_(free, free)] * scale[:, None], null, hermitian=True)
    tangents = np.eye(len(H), dtype=H.dtype)[pivots]
    tangents[:, free] = -(H[np.ix_(pivots, free)] * scale) @ inverse * scale
    size = np.where(found.theta == 0, 1, abs(found.theta))[pivots]
    errors = abs((tangents @ H * tangents).sum(axis=1)) ** -0.5
    rows = np.zeros_like(H)
    rows[pivots] = np.clip(errors, *np.outer(_ERRORS, size))[:, None] * tangents
    return rows
