"""Approximate designs: weigh a working set, scan the space, add what the design overlooks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fisherjax.design.approximate.peaks import around, climb, hills
from fisherjax.design.approximate.support import EXACT_MERGE, LOOSE_MERGE, Support, merged, minimal
from fisherjax.design.approximate.weights import NEAR, RIDGE, Weighed, weigh
from fisherjax.design.constraints.polish import polish
from fisherjax.design.objectives.objective import Tangent
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study

Report = Callable[[str], None]
TIGHT = 1e-10  # the gap from the optimum, for a design that is the result
_GRID = 1e-5  # the first solution on a box is only as good as its grid
_THIN = 1e-2  # an eigenvalue of whitened information below which the first points need another
_THIN_RIDGE = 1e-8  # keeps the pull of a direction without information finite
_PROGRESS, _BOX_PROGRESS = 0.9, 0.8  # a gap above this share of the least so far is a stall
_HEAVY, _SUPPORT, _POLISHED = 0.01, 1e-3, 1e-6  # least weights: to surround, climb from, polish
_POLISH_SHARE = 1e-5  # of the tolerance, at which a polish stops


class Certificate(NamedTuple):
    """No design on `points` has a ψ above that of `tangent` by more than its `excess`."""

    tangent: Tangent
    level: float
    soft: float
    points: np.ndarray
    sensitivity: np.ndarray

    @property
    def excess(self) -> float:
        return float(self.sensitivity.max() - self.level) / max(abs(self.level), 1e-300)


class Approximate(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    certificate: Certificate


def approximate(
    study: Study, report: Report, tolerance: float = TIGHT, climbs: bool = True
) -> Approximate:
    """Returns the best weights. Only at the default `tolerance` is the support made minimal.

    Unless it `climbs`, it keeps to the study's points. So it does on the noise of a simulation.
    """
    space, tidy = study.source.space, tolerance == TIGHT
    can_move = isinstance(space, BoxSpace) and len(space.free) > 0
    climbs &= can_move and not study.source.rowwise.simulated
    tolerance, index = max(tolerance, study.objective.precision), _spanning(study)
    loose = max(tolerance, _GRID * climbs)
    index, found, d = _on_pool(study, study.A, index, np.ones(len(index)), 1, loose, report)
    certificate = Certificate(*found[1:], study.points, d)
    design = Approximate(study.points[index], found.weights, certificate)
    if climbs:
        design = _on_box(study, index, design, max(tolerance, study.whitening.noise), report)
    if not tidy:
        return design
    points, weights = minimal(study, design.points, design.weights, tolerance)
    return Approximate(points, weights, design.certificate)


def _spanning(study: Study) -> np.ndarray:
    """Returns the index of points of high leverage, and of enough others for full rank."""
    p, leverage = study.A.shape[-1], study.leverage
    index = _highest(leverage, -np.inf, p)
    for _ in range(p * len(study.A)):
        values, V = np.linalg.eigh(study.information(study.A[:, index], 1))
        if not (thin := values < _THIN).any():
            break
        needed = _highest(Tangent(0, V, thin / (abs(values) + _THIN_RIDGE)).at(study.A), 0, 1)
        index = np.union1d(index, needed)
    return index


def _highest(d: np.ndarray, level: float, p: int) -> np.ndarray:
    """Returns indices of `d` above `level`: the highest, and others in case those are one peak."""
    above = np.flatnonzero(d > level)
    if len(above) <= (count := 4 * max(p, 6)):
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
    """Returns the working set, its weights, and the sensitivity of all the points of `A`."""
    inner, least, stalls = np.inf, np.inf, 0
    while True:
        inner = max(tolerance, min(inner, gap / 20, gap**2))
        found = weigh(study, A[:, index], w, gap, inner)
        d, unit, w = found.tangent.at(A), max(abs(found.level), 1e-300), found.weights
        gap, top = (d.max() - found.level) / unit, d[index].max()
        report(f"efficiency above {1 / (1 + gap + found.soft):.7f}")
        level = max(found.level + unit * tolerance, top if inner == tolerance else -np.inf)
        new = np.setdiff1d(_highest(d, level, A.shape[-1]), index)
        least, stalls = min(least, gap), 0 if gap < _PROGRESS * least else stalls + 1
        if stalls > 12 or (inner == tolerance and not len(new)):
            return index, found, d
        # Points leave only after progress, so that the same ones cannot come and go for ever.
        keep, slack = np.arange(len(w)), (top - d[index]) / unit
        if not stalls and study.delicate:
            keep = np.argsort(-w)[: max(150, 2 * (w > slack).sum())]
        elif not stalls:
            keep = np.flatnonzero(w * len(w) > np.minimum(slack, 0.1))
        gap = max(gap, found.soft) if len(new) else min(inner, tolerance**0.5 / 2)
        index, w = np.append(index[keep], new), np.append(w[keep], 0 * new)


def _with_peaks(study: Study, certificate: Certificate, support: np.ndarray) -> Certificate:
    points, d = certificate.points, certificate.sensitivity
    starts = np.vstack([support, hills(study, certificate.tangent, points, d)])
    return _checked_at(study, certificate, climb(study, certificate.tangent, starts))


def _checked_at(study: Study, certificate: Certificate, points: np.ndarray) -> Certificate:
    d = np.append(certificate.sensitivity, certificate.tangent.at(study.roots(points)))
    return certificate._replace(points=np.vstack([certificate.points, points]), sensitivity=d)


def own_certificate(study: Study, points: np.ndarray) -> Certificate:
    """Returns the certificate that the tangent at an exact design gives."""
    A, space = study.roots(points), study.source.space
    tangent = study.objective.tangent(study.information(A, 1 / len(points), RIDGE), 0)[0]
    found = Certificate(tangent, tangent.at(A).mean(), 0, study.points, tangent.at(study.A))
    can_move = isinstance(space, BoxSpace) and len(space.free) > 0
    return _with_peaks(study, found, points) if can_move else found


def _on_box(
    study: Study, index: np.ndarray, best: Approximate, tolerance: float, report: Report
) -> Approximate:
    """Returns the best design found by adding the peaks of the sensitivity to the grid."""
    (points, w, on_pool), A, box = best, study.A, study.box
    stalls, clean, rough = 0, 0, tolerance > _GRID
    for turn in range(turns := 3 if rough else 40):
        pool = on_pool.points
        certificate = _with_peaks(study, on_pool, points[w > _SUPPORT * w.max()])
        if turn:  # the peaks that this design shows may also be higher for the best one
            peaks = certificate.points[len(pool) :]
            best = best._replace(certificate=_checked_at(study, best.certificate, peaks))
        least = best.certificate.excess if turn else np.inf
        best = Approximate(points, w, certificate) if certificate.excess < least else best
        stalls += certificate.excess > _BOX_PROGRESS * least
        # With many coordinates there are many more peaks than are climbed, so look twice.
        clean = clean + 1 if certificate.excess < 10 * tolerance else 0
        done = clean > (len(box.free) > 3 and not rough) and (turn or rough)
        if done or stalls > (3 if least < NEAR else 10) or turn == turns - 1:
            break
        level = on_pool.sensitivity.max() + tolerance * abs(on_pool.level)
        new = _above(certificate, level, max(4 * A.shape[-1], int((w > _SUPPORT).sum())))
        gap = max(certificate.excess, 0 if turn else _GRID)
        # A delicate dual needs its points on both sides of each peak.
        if certificate.excess > on_pool.excess + 10 * tolerance and not study.delicate:
            points, w = _polished(study, points, w, tolerance * _POLISH_SHARE)
            index, new = len(pool) + np.arange(len(w)), np.vstack([points, new])
        else:
            if study.delicate and turn and w.max() > _HEAVY:
                centres = merged(study, points[w > _HEAVY], w[w > _HEAVY], LOOSE_MERGE)[0]
                new = np.vstack([new, around(box, centres, certificate.excess**0.5)])
            index, w = np.append(index, len(pool) + np.arange(len(new))), np.pad(w, (0, len(new)))
        if len(new):
            pool, A = np.vstack([pool, new]), np.concatenate([A, study.roots(new)], axis=1)
        index, found, d = _on_pool(study, A, index, w, gap, tolerance, report)
        points, w, on_pool = pool[index], found.weights, Certificate(*found[1:], pool, d)
    return best


def _above(certificate: Certificate, level: float, most: int) -> np.ndarray:
    highest = np.argsort(-certificate.sensitivity)[:most]
    is_above: np.ndarray = certificate.sensitivity[highest] > level
    index = highest[is_above]
    points: np.ndarray = certificate.points[index]
    return np.unique(points, axis=0)


def _polished(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    heavy = w > _POLISHED * w.max()
    points, w = merged(study, points[heavy], w[heavy], LOOSE_MERGE)
    points, w = polish(study, points, w, free_weights=True, tolerance=tolerance)
    return merged(study, points[w > 0], w[w > 0], EXACT_MERGE)
