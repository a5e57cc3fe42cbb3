"""Random designs that meet a constraint, found without running the model."""

import numpy as np

from fisherjax.design.constraints.constraint import Constraint
from fisherjax.design.constraints.feasible import Region
from fisherjax.design.exact.exchange import Lines
from fisherjax.design.spaces import BoxSpace
from fisherjax.errors import DesignError


def feasible_designs(constraint: Constraint, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns some designs that meet the constraint, and refuses it if none is found."""
    count = int(np.clip(1000 // constraint.runs, 4, 24))
    found = [_random_start(constraint, rng) for _ in range(count)]
    if designs := [points for points in found if constraint.holds(points)]:
        return designs
    values = max((np.nan_to_num(constraint.values(v), nan=-np.inf) for v in found), key=np.min)
    entry = f"entry {values.argmin()} of the constraint" if len(values) > 2 else "the constraint"
    raise DesignError(
        f"The constraint is infeasible: no design of {constraint.runs:,} runs was found that meets "
        f"it. At best, {entry} is {values.min():.6g}, and it must be 0 or more. Loosen it, widen "
        "the space or use fewer runs. On a box, give an equality a tolerance."
    )


def reachable(
    constraint: Constraint, grid: np.ndarray, starts: list[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Returns the points of a box that are seen in some design that meets the constraint."""
    box, found = constraint.space, list(starts)
    assert isinstance(box, BoxSpace)
    for turn in range(24):
        start, run = starts[turn % len(starts)], rng.integers(constraint.runs, size=1)
        proposals = np.vstack([grid, Lines(box, fine=True).propose(start[run], rng)[0]])
        allowed = constraint.shortfalls(start, run, proposals[None])[0] == 0
        found, grid = [*found, proposals[allowed]], grid[~allowed[: len(grid)]]
    return np.unique(np.concatenate(found), axis=0)


def _random_start(constraint: Constraint, rng: np.random.Generator) -> np.ndarray:
    space, n = constraint.space, constraint.runs
    points = constraint.arranged(space.draw(rng, n))
    d, shortfall = len(space.free) if isinstance(space, BoxSpace) else 1, np.inf
    for _ in range(30 if d else 0):
        if isinstance(space, BoxSpace) and not constraint.holds(points):
            lo, hi, width = (np.tile(v, n) for v in (space.lo, space.hi, space.width))
            found = Region(lo, hi, width, constraint).nearest(points.ravel())
            points = points if found is None else found.reshape(n, -1)
        # Ties are broken at random, so a design that is already feasible leaves the boundary.
        before, order = shortfall, rng.permutation(np.tile(np.arange(n), min(d, 1 + 16 // n)))
        for i, run in enumerate(order[:, None]):
            if i > 32 and shortfall == 0:
                break
            if isinstance(space, BoxSpace):
                proposals = Lines(space, fine=True).propose(points[run], rng)[0]
            else:
                proposals = space.draw(rng, 255)
            proposals = rng.permutation(np.vstack([proposals, points[run]]))
            found = constraint.shortfalls(points, run, proposals[None])[0]
            points[run], shortfall = proposals[found.argmin()], found.min()
        points = constraint.arranged(points)
        if shortfall == 0 or (shortfall >= before and rng.random() < 0.3):
            break
    return points
