"""Ways along a constraint, such as a budget, that blocks every single exchange.

They pass through designs that break it, but only on points at which the model is known.
"""

import numpy as np

from fisherjax.design.exact.exchange import CLEAR_GAIN, Exchanger, Found, Pool

_LEAST_GAIN = 1e-4  # of the Lagrangian, times the number of runs, for which a move is taken


def relaxed(search: Exchanger, points: np.ndarray, pool: Pool) -> np.ndarray:
    """Returns a design by an augmented Lagrangian, which prices each entry, or else `points`."""
    constraint, rng, n = search.constraint, search.rng, len(points)
    assert constraint is not None
    trials = (np.vstack([points[1:], new]) for new in rng.choice(pool.points, 16))
    unit = np.std(list(map(constraint.values, trials)), axis=0)
    unit, prices = np.where(unit > 0, unit, np.inf), np.zeros(len(unit))
    moved, A = points.copy(), search.study.roots(points).copy()
    size = search.runs_per_turn(pool, n)
    for stiffness in np.geomspace(0.1 / n, 1e3, 24) / n:
        idle = 0
        while idle * size < 2 * n:
            runs = rng.choice(n, size, replace=False)
            targets = np.broadcast_to(pool.points, (size, *pool.points.shape))
            proposals = np.hstack([moved[runs, None], targets])
            values, now = search.swaps(A, runs, pool.A[:, None])
            penalty = constraint.shortfalls(moved, runs, proposals, (prices / stiffness, unit))
            gains = values - now() - stiffness / 2 * (penalty[:, 1:] - penalty[:, :1])
            i, j = np.unravel_index(np.argmax(np.fmax(gains, -np.inf)), gains.shape)
            idle, search.work = idle + 1, search.work + 3e-4 + size * search.cost(pool)
            if gains[i, j] > _LEAST_GAIN / n:
                moved[runs[i]], A[:, runs[i]], idle = pool.points[j], pool.A[:, j], 0
        prices = np.maximum(prices - stiffness * constraint.values(moved) / unit, 0)
        if stiffness * n > 1 and constraint.holds(moved):
            return moved
    return points


def kicked(search: Exchanger, best: Found, pool: Pool, tries: int) -> Found:
    """Returns the best design found by moving one run at random and mending with another."""
    constraint, rng, n = search.constraint, search.rng, len(best[1])
    assert constraint is not None
    size, idle, limit = search.runs_per_turn(pool, n), 0, search.work + 1
    while idle < tries and search.work < limit:
        points, runs = best[1].copy(), rng.choice(n, size, replace=False)
        points[rng.integers(n)] = rng.choice(pool.points)
        idle, search.work = idle + 1, search.work + 5e-4 + size * search.cost(pool)
        if not (allowed := constraint.shortfalls(points, runs, pool.points[None]) == 0).any():
            continue
        values, _ = search.swaps(search.study.roots(points), runs, pool.A[:, None])
        values = np.where(allowed, values, -np.inf)
        i, j = np.unravel_index(values.argmax(), values.shape)
        points[runs[i]] = pool.points[j]
        if (value := search.score(search.study.roots(points))) > best[0] + CLEAR_GAIN:
            best, idle = (value, constraint.arranged(points)), 0
    return best
