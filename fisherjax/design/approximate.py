"""Approximate designs: weigh a working set, scan the space, add what the design overlooks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fisherjax.design.objective import Tangent
from fisherjax.design.peaks import climb, hills
from fisherjax.design.polish import polish
from fisherjax.design.spaces import Box
from fisherjax.design.study import Study
from fisherjax.design.support import merged, minimal
from fisherjax.design.weights import SOFTEST, Weighed, weigh

Report = Callable[[str], None]
TIGHT = 1e-10


class Certificate(NamedTuple):
    """No design on `points` has a ψ above that of `tangent` by more than its `excess`."""

    tangent: Tangent
    level: float
    points: np.ndarray
    sensitivity: np.ndarray

    @property
    def excess(self) -> float:
        return float(self.sensitivity.max() - self.level) / max(abs(self.level), 1e-300)


class Approximate(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    certificate: Certificate


def approximate(study: Study, report: Report, tolerance: float = TIGHT) -> Approximate:
    """Only at the default `tolerance` is the support made minimal."""
    space, tidy = study.source.space, tolerance == TIGHT
    on_box = isinstance(space, Box) and len(space.free) > 0
    tolerance = max(tolerance, 0 if study.objective.smooth else SOFTEST)
    index = _spanning(study)
    loose = max(tolerance, 1e-5 * on_box)
    index, found, d = _on_pool(study, study.A, index, np.ones(len(index)), 1, loose, report)
    design = Approximate(
        study.points[index], found.weights, Certificate(*found[1:3], study.points, d)
    )
    if on_box:
        design = _on_box(study, design, max(tolerance, study.whitening.noise), report)
    if not tidy:
        return design
    return Approximate(
        *minimal(study, design.points, design.weights, tolerance), design.certificate
    )


def _spanning(study: Study) -> np.ndarray:
    """Points with high leverage, and enough others that their information has full rank."""
    p, leverage = study.A.shape[-1], study.leverage
    index = _highest(leverage, -np.inf, p)
    for _ in range(p * len(study.A)):
        values, V = np.linalg.eigh(study.information(study.A[:, index], 1))
        if not (thin := values < 1e-2).any():
            break
        needed = _highest(Tangent(0, V, thin / (abs(values) + 1e-8)).at(study.A), 0, 1)
        index = np.union1d(index, needed)
    return index


def _highest(d: np.ndarray, level: float, p: int) -> np.ndarray:
    """The points highest above `level`, and lower ones too, since the highest may be one peak."""
    above = np.flatnonzero(d > level)
    if len(above) <= (count := 8 * max(p, 3)):
        return above
    top = above[np.argpartition(-d[above], count)[:count]]
    top = top[np.argsort(-d[top])[: count * 3 // 4]]
    return np.union1d(top, above[np.linspace(0, len(above) - 1, count // 3).astype(int)])


def _on_pool(
    study: Study,
    A: np.ndarray,
    index: np.ndarray,
    w: np.ndarray,
    gap: float,
    tolerance: float,
    report: Report,
) -> tuple[np.ndarray, Weighed, np.ndarray]:
    """The working set, its weights, and the sensitivity of all the points with roots `A`."""
    for remaining in range(100, -1, -1):
        inner = max(tolerance, min(gap / 20, gap**2))
        found = weigh(study, A[:, index], w, gap, inner)
        d, unit = found.tangent.at(A), max(abs(found.level), 1e-300)
        gap = (d.max() - found.level) / unit
        report(f"efficiency above {1 / (1 + max(gap, 0) + found.soft):.7f}")
        level = max(
            found.level + unit * tolerance, d[index].max() if inner == tolerance else -np.inf
        )
        new = np.setdiff1d(_highest(d, level, A.shape[-1]), index)
        if not remaining or (inner == tolerance and not len(new)):
            break
        w, slack = found.weights, (d[index].max() - d[index]) / unit
        if study.delicate:
            keep = np.argsort(-w)[: max(300, 2 * (w > slack).sum())]
        else:
            keep = np.flatnonzero(w * len(w) > np.minimum(slack, 0.1))
        gap = max(gap, found.soft) if len(new) else min(inner, tolerance**0.5)
        index, w = np.append(index[keep], new), np.append(w[keep], 0 * new)
    return index, found, d


def _on_box(study: Study, design: Approximate, tolerance: float, report: Report) -> Approximate:
    """Move the support by gradient, and climb the sensitivity from all over the box."""
    points, w, certificate = design
    pool, A, stalls = study.points, study.A, 0
    for turn in range(40 if tolerance < 1e-5 else 3):
        starts = np.concatenate(
            [points[w > 1e-3 * w.max()], hills(study, certificate.sensitivity[: len(study.points)])]
        )
        peaks, heights = climb(study, certificate.tangent, starts)
        checked = np.concatenate([pool, peaks]), np.append(certificate.sensitivity, heights)
        certificate = Certificate(*certificate[:2], *checked)
        stalls = stalls + 1 if turn and certificate.excess >= design.certificate.excess else 0
        if not stalls:
            design = Approximate(points, w, certificate)
        if (
            stalls > 5
            or (turn and certificate.excess < 10 * tolerance)
            or turn == (39 if tolerance < 1e-5 else 2)
        ):
            break
        new = np.unique(peaks[heights > certificate.level], axis=0)
        if study.delicate:  # whose dual needs points on both sides of each peak
            new, w = np.concatenate([points, new]), np.append(w, np.zeros(len(new)))
            index = len(pool) + np.arange(len(new))
        else:
            heavy = w > 1e-6 * w.max()
            points, w = polish(
                study, *merged(study, points[heavy], w[heavy], 1e-2), free_weights=True
            )
            points, w = merged(study, points[w > 0], w[w > 0], 1e-7)
            index, new = len(pool) + np.arange(len(points)), np.concatenate([points, new])
        pool, A = np.concatenate([pool, new]), np.concatenate([A, study.roots(new)], axis=1)
        gap = certificate.excess if study.delicate else 1e-6
        index, found, d = _on_pool(study, A, index, w, gap, tolerance, report)
        points, w, certificate = pool[index], found.weights, Certificate(*found[1:3], pool, d)
    return design
