"""Exact designs: exchanges from many starts, and on a box, a polish by gradient."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fisherjax.design.approximate import Approximate, Report
from fisherjax.design.exchange import Lines, Pool, Search
from fisherjax.design.polish import polish
from fisherjax.design.rounding import apportion
from fisherjax.design.spaces import Box
from fisherjax.design.study import Study
from fisherjax.errors import DesignError

Found = tuple[float, np.ndarray]
MANY = 200  # runs, beyond which most of them follow the approximate design


def require_enough(study: Study) -> None:
    """Refuse a number of runs whose information cannot have the rank that the criterion needs."""
    whole = np.linalg.matrix_rank(study.base, 1e-12).min()
    unknown = study.whitening.null.any(axis=1).sum(axis=1).min()
    needed = study.objective.rank - (whole - unknown)
    if study.runs >= needed:
        return
    each = max(1, int(np.linalg.matrix_rank(study.A, rtol=1e-9).max()))
    if study.runs * each < needed:
        raise too_few(
            study, f"need at least {-(-needed // each)}, as each gives rank {each} at most"
        )


def too_few(study: Study, reason: str) -> DesignError:
    return DesignError(
        f"runs={study.runs} is too few to determine what the criterion is about: the "
        f"{study.A.shape[-1]} parameters {reason}. Add runs, pass a prior as existing, or use Ds "
        "or c for fewer quantities."
    )


def exact(
    search: Search, guide: Approximate | None, starts: list[np.ndarray], report: Report
) -> np.ndarray:
    """`guide` is the approximate optimum, if there is one. `starts` meet the constraint."""
    study, space, n = search.study, search.study.source.space, search.study.runs
    fixed, ceiling = study.points[:0], np.inf
    if guide is not None and search.constraint is None:
        counts, certificate = (
            apportion(guide.weights * (guide.weights > 1e-3 / n), n),
            guide.certificate,
        )
        ceiling = certificate.tangent.value + certificate.excess * certificate.level
        kept = np.maximum(counts - 2, 0) * (n > MANY)
        fixed, starts = guide.points.repeat(kept, 0), [guide.points.repeat(counts - kept, 0)]
        if kept.any():
            base = study.information(study.roots(guide.points), kept / n)
            search = replace(search, study=replace(study, base=base))
        n -= len(fixed)

    def start(i: int, pool: np.ndarray | None = None) -> np.ndarray:
        if i < len(starts) or search.constraint is not None:
            return starts[i % len(starts)]
        return space.draw(search.rng, n) if pool is None else search.rng.choice(pool, n)

    def repeat(attempt: Callable[[int], Found], least: int, work: float) -> list[Found]:
        """Until the best has been reached several times, or no design can be better."""
        found: list[Found] = []
        limit = search.work + work
        while len(found) < 100:
            found = sorted([*found, attempt(len(found))], key=lambda each: -each[0])
            report(f"best of {len(found)} starts")
            hits = sum(value >= found[0][0] - 1e-6 for value, _ in found)
            if found[0][0] > ceiling - 1e-7 or (hits > least // 4 and len(found) >= least):
                break
            if search.work > limit and len(found) > 2:
                break
        return found

    found, patience = [], min(20 + 4 * n, 300)
    if guide is not None:
        pool = _pool(search, guide)
        found = repeat(
            lambda i: search.exchange(start(i, pool.points), pool, patience * (1 + i // 16)), 16, 4
        )
    if not isinstance(space, Box) or not len(space.free):
        return np.concatenate([fixed, _against_all(search, found[0]) if found else starts[0]])

    def refined(points: np.ndarray, tolerance: float = 1e-8) -> Found:
        best = search.exchange(points, Lines(space, True))
        weights = np.full(n, 1 / study.runs)
        points = polish(
            search.study, best[1], weights, constraint=search.constraint, tolerance=tolerance
        )[0]
        search.work += 0.03 + 100 * n * search.cost(Lines(space, False)) / len(space.free) / 3
        return max(best, (search.score(study.roots(points)), points), key=lambda each: each[0])

    distinct = list({round(value, 6): points for value, points in found}.values())
    found = [refined(points) for points in distinct[:3]]
    if not found or max(value for value, _ in found) < ceiling - 1e-7:
        if 3 ** len(space.free) > len(study.points) and n > 1:  # the grid misses most corners
            coarse = Lines(space, False)
            corners = repeat(
                lambda i: search.exchange(start(i, space.anchors[::2]), coarse, 4 * patience), 8, 3
            )
            found.append(refined(corners[0][1]))
        found += repeat(lambda i: refined(start(i)), 8, 1 if found else 6)
    best = max(found, key=lambda each: each[0])
    return np.concatenate([fixed, refined(best[1], 1e-15)[1]])


def _pool(search: Search, guide: Approximate) -> Pool:
    """The points that the approximate optimum favours, and a spread of the others."""
    study, (_, level, _, d) = search.study, guide.certificate
    d = d[: len(study.points)]
    cheap = search.cost(Pool(study.points[:1], study.A)) < 1e-6
    count = np.clip((d > 0.999 * level).sum(), 700, 2048) if cheap else 96
    spread = np.linspace(0, len(d) - 1, 128 if cheap else 64).astype(int)
    chosen = study.points[np.union1d(np.argsort(-d, kind="stable")[:count], spread)]
    support = guide.points[np.argsort(-guide.weights)[:count]]
    points = np.unique(np.concatenate([chosen, support]), axis=0)
    return Pool(points, study.roots(points))


def _against_all(search: Search, best: Found) -> np.ndarray:
    """Until no single exchange with any candidate helps."""
    study, value = search.study, -np.inf
    size = int(np.clip(0.01 / search.cost(Pool(study.points[:1], study.A)), 64, 16384))
    limit = search.work + 20
    while best[0] > value + 1e-9 and search.work < limit:
        value = best[0]
        for first in range(0, len(study.points), size):
            own = slice(first, first + size)
            best = search.exchange(best[1], Pool(study.points[own], study.A[:, own]))
    return best[1]
