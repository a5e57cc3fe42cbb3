"""Exact designs: exchanges from many starts, and on a box, a polish by gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fisherjax.design.approximate.search import (
    TIGHT,
    Approximate,
    Certificate,
    Report,
    approximate,
    own_certificate,
)
from fisherjax.design.constraints.polish import FULL_POLISH, polish
from fisherjax.design.exact.exchange import LEAST_GAIN, Exchanger, Found, Lines, Pool
from fisherjax.design.exact.relaxation import kicked, relaxed
from fisherjax.design.exact.rounding import apportion
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study
from fisherjax.errors import DesignError

_MANY = 200  # runs, beyond which most of them follow the approximate design
_GUIDE_GAP = 1e-3  # from optimal, for an approximate design that only starts the search
_BASE_RANK, _POINT_RANK = 1e-12, 1e-9  # singular values that count as 0: absolute, and relative
_LEAST_RUN = 1e-3  # a weight below this share of one run is left out of the first start
_SAME_VALUE = 1e-6  # starts whose ψ differ by less have found one optimum
_SAME_VALUE_ON_GRID = 1e-3  # on a fine grid, designs that will polish to one optimum differ more
_SAME_POINT = 1e-7  # as a share of the box's width
_ROUGH_POLISH = 1e-8  # the gain in ψ at which to stop, for a design that may not be the best
_REPEAT_RADII = 1e-3, 1e-5, 1e-7  # shares of the width within which runs may be made equal
_REPEAT_COST, _DELICATE_REPEAT_COST = 1e-11, 1e-8  # the most of ψ that this may lose
_FAVOURED = 0.997  # a point is favoured if its sensitivity is this share of the optimum's
_CHEAP = 1e-6  # seconds for one exchange, below which the pool is large


def require_enough(study: Study) -> None:
    """Refuse a number of runs whose information cannot have the rank that the criterion needs."""
    whole = np.linalg.matrix_rank(study.base, _BASE_RANK).min()
    unknown = study.whitening.null.any(axis=1).sum(axis=1).min()
    needed = study.objective.rank - (whole - unknown)
    if study.runs >= needed:
        return
    each = max(1, int(np.linalg.matrix_rank(study.A, rtol=_POINT_RANK).max()))
    if study.runs * each < needed:
        least = -(-needed // each)
        raise too_few(study, f"need at least {least}, as each gives rank {each} at most")


def too_few(study: Study, reason: str) -> DesignError:
    return DesignError(
        f"runs={study.runs} is too few to determine what the criterion is about: the "
        f"{study.A.shape[-1]} parameters {reason}. Add runs, pass a prior as existing, or use Ds "
        "or c for fewer quantities."
    )


def exact(
    search: Exchanger, starts: list[np.ndarray], report: Report
) -> tuple[np.ndarray, Certificate | None]:
    """Returns the best runs found, and any proof of how good they are."""
    study = search.study
    confined = search.constraint is not None and isinstance(study.source.space, BoxSpace)
    tight = study.runs > _MANY and search.constraint is None
    guide = approximate(study, report, TIGHT if tight else _GUIDE_GAP, climbs=not confined)
    points = _best_runs(search, guide, starts, report)
    if confined:  # the rest of the box is unseen
        return points, None
    if search.is_unbeatable(points):
        return points, own_certificate(study, points)
    return points, guide.certificate


def _best_runs(
    search: Exchanger, guide: Approximate, starts: list[np.ndarray], report: Report
) -> np.ndarray:
    """Returns the points. `guide` is the approximate optimum, and `starts` meet any constraint."""
    study, fixed = search.study, guide.points[:0]
    space, n = study.source.space, study.runs
    if search.constraint is None:
        is_heavy = guide.weights > _LEAST_RUN * min(1 / n, guide.weights.max())
        counts = apportion(guide.weights * is_heavy, n)
        kept = np.maximum(counts - 2, 0) * (n > _MANY)
        fixed, starts = guide.points.repeat(kept, 0), [guide.points.repeat(counts - kept, 0)]
        base = study.information(study.roots(guide.points), kept / n)
        search = replace(search, study=replace(study, base=base))
    restarts, pool = _Restarts(search, starts, report), _pool(search, guide)

    def exchanged(start: np.ndarray) -> Found:
        if search.constraint is None or n == 1:
            return search.exchange(start, pool, restarts.patience)
        if not search.constraint.ordered:
            start = relaxed(search, start, pool)
        return kicked(search, search.exchange(start, pool, min(restarts.patience, 30)), pool, 50)

    is_fine = isinstance(space, BoxSpace) and len(space.free) < 4
    alike = _SAME_VALUE_ON_GRID if is_fine else _SAME_VALUE
    # In a large design, a poor optimum can attract more starts than the best one does.
    least = 48 if len(starts[0]) * study.A.shape[-1] > 400 else 16
    work = 6 if search.constraint is None else 4
    found = restarts.run(exchanged, least, work, pool.points, alike)
    if not isinstance(space, BoxSpace) or not len(space.free):
        return np.concatenate([fixed, _against_all(search, found[0])])
    points = _on_box(restarts, space, found)
    for point in np.unique(fixed, axis=0):
        points[(abs(points - point) < _SAME_POINT * space.width).all(axis=1)] = point
    return np.concatenate([fixed, points])


@dataclass(frozen=True)
class _Restarts:
    search: Exchanger
    starts: list[np.ndarray]
    report: Report

    @property
    def patience(self) -> int:
        return min(16 + 2 * len(self.starts[0]), 300)

    def run(
        self,
        attempt: Callable[[np.ndarray], Found],
        least: int,
        work: float,
        pool: np.ndarray | None = None,
        alike: float = _SAME_VALUE,
    ) -> list[Found]:
        """Returns designs, best first, once the best was reached several times or after `work`."""
        search, n, found = self.search, len(self.starts[0]), list[Found]()
        limit, space = search.work + work, search.study.source.space
        for i in range(100):
            start = self.starts[i % len(self.starts)]
            if i and search.constraint is None:
                start = space.draw(search.rng, n) if pool is None else search.rng.choice(pool, n)
            found = sorted([*found, attempt(start)], key=lambda each: -each[0])
            self.report(f"best of {len(found)} starts")
            hits = sum(value >= found[0][0] - alike for value, _ in found)
            is_confirmed = hits > min(least // 4, 4) and len(found) >= least
            is_spent = search.work > limit and i > 1
            if is_confirmed or is_spent or search.is_unbeatable(found[0][1]):
                break
        return found


def _on_box(restarts: _Restarts, box: BoxSpace, found: list[Found]) -> np.ndarray:
    search, study, n = restarts.search, restarts.search.study, len(restarts.starts[0])
    fine, coarse = Lines(box, fine=True), Lines(box, fine=False)

    def refined(start: np.ndarray, tolerance: float = _ROUGH_POLISH) -> Found:
        best, w = search.exchange(start, fine), np.full(n, 1 / study.runs)
        points, _ = polish(study, best[1], w, constraint=search.constraint, tolerance=tolerance)
        search.work += 0.05 + 100 * n * search.cost(coarse) / coarse.size
        search.work += 0 if search.constraint is None else 0.1 + min(1e-4 * points.size**2, 2)
        return max(best, (search.score(study.roots(points)), points), key=lambda each: each[0])

    distinct = list({round(value, 6): points for value, points in found}.values())
    found, free = [refined(points) for points in distinct[:3]], search.constraint is None
    if not search.is_unbeatable(found[0][1]):
        if n > 1 and 3 ** len(box.free) > max(len(study.points), 500):  # the grid misses corners
            tabu = partial(search.exchange, moves=coarse, patience=6 * restarts.patience)
            found.append(refined(restarts.run(tabu, 8, 3, study.points)[0][1]))
        found += restarts.run(refined, 8, 0.5 if free else 4)
    value, points = refined(max(found, key=lambda each: each[0])[1], FULL_POLISH)
    least = value - (_DELICATE_REPEAT_COST if study.delicate else _REPEAT_COST)
    for radius in _REPEAT_RADII:  # so that repeats are exact, where that costs nothing
        tidy = np.column_stack(list(map(_clustered, points.T, radius * box.width)))
        tidy = box.snapped(tidy, radius)
        allowed = search.constraint is None or search.constraint.holds(tidy)
        if allowed and search.score(study.roots(tidy)) > least:
            return tidy
    return points


def _clustered(values: np.ndarray, radius: float) -> np.ndarray:
    """Returns `values`, with the mean in place of each chain of them closer than `radius`."""
    ordered = np.sort(values)
    group = np.searchsorted(ordered[1:][np.diff(ordered) > radius], values, side="right")
    least = ordered[np.searchsorted(np.sort(group), group)]  # so that equal values keep every bit
    return least + (np.bincount(group, values - least) / np.bincount(group))[group]


def _pool(search: Exchanger, guide: Approximate) -> Pool:
    """Returns the points that the approximate optimum favours, and a spread of the others."""
    study, (_, level, _, _, d) = search.study, guide.certificate
    d = d[: len(study.points)]
    cheap = search.cost(Pool(study.points[:1], study.A)) < _CHEAP
    free = search.constraint is None  # otherwise the favourites may be out of reach
    count = np.clip((d > _FAVOURED * level).sum(), 700, 2048) if cheap and free else 96
    spread = np.linspace(0, len(d) - 1, (128 if free else 320) if cheap else 64).astype(int)
    chosen = study.points[np.union1d(np.argsort(-d, kind="stable")[:count], spread)]
    support = guide.points[np.argsort(-guide.weights)[:count]]
    points = np.unique(np.concatenate([chosen, support]), axis=0)
    return Pool(points, study.roots(points))


def _against_all(search: Exchanger, best: Found) -> np.ndarray:
    """Returns the points of `best`, once no single exchange with any candidate helps."""
    study, value = search.study, -np.inf
    size = int(np.clip(0.01 / search.cost(Pool(study.points[:1], study.A)), 64, 16384))
    limit = search.work + 20
    while best[0] > value + LEAST_GAIN and search.work < limit:
        value = best[0]
        for first in range(0, len(study.points), size):
            own = slice(first, first + size)
            best = search.exchange(best[1], Pool(study.points[own], study.A[:, own]))
    return best[1]
