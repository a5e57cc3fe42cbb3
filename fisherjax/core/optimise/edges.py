"""A minimum with one parameter held, when the others must make way inside the domain."""

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.descent import BARRIERS, with_barrier
from fisherjax.core.optimise.newton import newton
from fisherjax.core.optimise.objective import Effort, Objective
from fisherjax.core.optimise.outcome import Outcome
from fisherjax.core.runtime.arrays import Array

_SHORTEST = 1e-3  # share of the whole way. A step that must be shorter has met an edge of its own


def along_edges(
    objective: Objective, inside: np.ndarray, i: int, value: float, box: Box, effort: Effort
) -> Outcome | None:
    """Returns the minimum with parameter `i` at `value`, or None if no way leads there.

    A barrier keeps the others clear of the edges while it moves there from the point `inside`. The
    barrier then fades, so the minimum may lie on an edge.
    """
    if objective.barrier is None:
        return None
    held = np.arange(len(inside)) == i

    def descended(start: Array, weight: float) -> Outcome:
        expand = with_barrier(objective, np.asarray(weight, inside.dtype))
        return newton(expand, start, box.holding(held, start), effort)

    found, share, done = descended(inside, BARRIERS[0]), 1.0, 0.0
    while found.converged and done < 1:
        target = min(1, done + share)
        step = value + (1 - target) * (inside[i] - value) - found.theta[i]
        start = box.clip(found.theta + step * _tangent(found, held, box))
        if (trial := descended(start, BARRIERS[0])).converged:
            found, share, done = trial, 2 * share, target
        elif (share := share / 2) < _SHORTEST:
            return None
    for weight in BARRIERS[1:]:
        found = descended(found.theta, weight) if found.converged else found
    return found._replace(at=objective.exact(found.theta)) if found.converged else None


def _tangent(found: Outcome, held: np.ndarray, box: Box) -> np.ndarray:
    """Returns how the minimum moves for each unit of the `held` parameter."""
    H, free = found.at.matrix, ~held & ~box.touches(found.theta)
    tangent = held.astype(H.dtype)
    tangent[free] = -np.linalg.lstsq(H[np.ix_(free, free)], H[free] @ tangent)[0]
    return tangent
