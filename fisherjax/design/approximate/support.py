"""The fewest points that make the same design: drop, merge, and eliminate."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from fisherjax.design.approximate.weights import NEAR, weigh
from fisherjax.design.constraints.polish import polish
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study
from fisherjax.design.whitening import null_projector

Support = tuple[np.ndarray, np.ndarray]
# A point stands for two if its information is their mean within this share: loosely, or exactly.
LOOSE_MERGE, EXACT_MERGE = 1e-2, 1e-7
_MOST_UNLIKE = 0.7  # the relative difference in information beyond which two points never merge
_FLOORS = 1e-3, 1e-5, 1e-7, 1e-9  # shares of the largest weight, below which points are dropped
_LIGHT, _NO_WEIGHT = 1e-5, 1e-9  # weights that are dropped before a polish, and after it
_BOLD_SNAP, _DELICATE_SNAP, _SNAP = 1e-3, 1e-4, 1e-7  # shares of the width, to an anchor
_SNAP_COST = 1e-6  # the share of its information by which a point may change on its anchor
_RECOVERABLE = 1e-2  # the loss of ψ that new weights may win back at a delicate optimum
_EXCESS = 3e-7  # by which the sensitivity may pass its mean, as a share
_POLISH_CORNER, _FLAT_CORNER = 1e-6, 1e-3  # widths of a corner: to polish, and to see what is flat
# In Carathéodory's elimination, what counts as 0: of an eigenvalue, a step and a weight.
_ZERO_VALUE, _ZERO_STEP, _ZERO_WEIGHT = 1e-13, 1e-9, 1e-14


def minimal(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    """Returns the design on fewer points. Each change stands only if it costs no efficiency."""
    whole, slack = study.roots(points), 30 * max(tolerance, study.whitening.noise)
    target = study.objective.exactly(study.information(whole, w)) - slack
    baseline = _Baseline(study, whole, target, slack, tolerance)
    points, w = _pruned(baseline, points, w)
    if isinstance(study.source.space, BoxSpace):
        points, w = _moved(baseline, points, w) or (points, w)
    return _independent(baseline, points, w) or (points, w)


class _Baseline(NamedTuple):
    study: Study
    whole: np.ndarray  # the roots of the points before any change
    target: float
    slack: float
    tolerance: float

    def reweighed(self, points: np.ndarray, w: np.ndarray) -> Support | None:
        """Returns these points with their best weights, or None if they are worse than before."""
        study = self.study
        A, w = study.roots(points), w / w.sum()
        M = study.information(A, w)
        if not study.objective.exactly(M) > self.target - _RECOVERABLE * study.delicate:
            return None
        completed = replace(study, base=study.base + null_projector(M))
        options = weigh(completed, A, w, NEAR, self.tolerance).weights, w
        return next(((points, each) for each in options if self._is_as_good(A, each)), None)

    def _is_as_good(self, A: np.ndarray, w: np.ndarray) -> bool:
        objective, M = self.study.objective, self.study.information(A, w)
        if not objective.exactly(M) >= self.target:
            return False
        if self.study.delicate:
            return True
        # A weight too small to matter for ψ may matter for the sensitivity.
        tangent = objective.tangent(M, 0)[0]
        return bool(tangent.at(self.whole).max() < (w @ tangent.at(A)) * (1 + _EXCESS + self.slack))


def _pruned(baseline: _Baseline, points: np.ndarray, w: np.ndarray) -> Support:
    """Returns the design without its lightest points, and on a box with neighbours merged."""
    study = baseline.study
    gaps = [LOOSE_MERGE, EXACT_MERGE] if study.delicate else [EXACT_MERGE]
    for floor in _FLOORS:
        heavy = w > floor * w.max()
        for gap in gaps if isinstance(study.source.space, BoxSpace) else ():
            joined = merged(study, points[heavy], w[heavy], gap)
            is_new = not np.array_equal(joined[0], points[heavy])
            if is_new and (found := baseline.reweighed(*joined)):
                return found
        if heavy.all():
            break
        if found := baseline.reweighed(points[heavy], w[heavy]):
            return found
    return points, w


def _moved(baseline: _Baseline, points: np.ndarray, w: np.ndarray) -> Support | None:
    """Returns the design with its points moved to the anchors nearby, or else by gradient."""
    study, box = baseline.study, baseline.study.box
    if study.delicate:
        points, w = merged(study, points[w > _LIGHT], w[w > _LIGHT], LOOSE_MERGE)
    snapped = box.snapped(points, _BOLD_SNAP)
    on_anchors = (snapped[:, None] == box.anchors).any(axis=1).all()
    if on_anchors and (found := baseline.reweighed(snapped, w)):
        return found
    points, w = polish(study, points, w, free_weights=True, corner=_POLISH_CORNER)
    points, w = points[w > _NO_WEIGHT], w[w > _NO_WEIGHT]
    snapped = box.snapped(points, _DELICATE_SNAP if study.delicate else _SNAP)
    return baseline.reweighed(snapped, w) or baseline.reweighed(points, w)


def _independent(baseline: _Baseline, points: np.ndarray, w: np.ndarray) -> Support | None:
    """Returns fewer points, by moving weight where the criterion is flat or the matrix stays."""
    study = baseline.study
    M = study.information(A := study.roots(points), w)
    M += null_projector(M)
    rows = _information_rows(A @ np.linalg.inv(np.linalg.cholesky(M)).mT[:, None])
    flatness = [study.objective.tangent(M, _FLAT_CORNER)[1](A)] if study.delicate else []
    for gram in [*flatness, rows @ rows.T]:
        if (fewer := _eliminated(gram, w)).all():
            break
        if found := baseline.reweighed(points[fewer > 0], fewer[fewer > 0]):
            return _pruned(baseline, *found)
    return None


def _information_rows(A: np.ndarray) -> np.ndarray:
    """Returns the information of each point, as a row."""
    return (A.mT @ A).transpose(1, 0, 2, 3).reshape(A.shape[1], -1)


def _eliminated(gram: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Returns `w`, moved in the null space of `gram` until some vanish, as Carathéodory does."""
    gram = gram + (np.median(gram.diagonal()) + 1e-12)  # their sum stays too
    scale = gram.diagonal() ** -0.5
    values, V = np.linalg.eigh(gram * scale * scale[:, None])
    null, w = V[:, values < _ZERO_VALUE * values[-1]].T, w / scale
    while len(null):
        step = np.where(abs(null[0]) > _ZERO_STEP, null[0], 0)
        i = np.argmax(abs(step) / np.maximum(w, 1e-200))
        w = np.maximum(w - w[i] / step[i] * step, 0)
        # A reflection leaves point i in the first vector alone, and the rest orthonormal.
        mirror = null[:, i].copy()
        mirror[0] += np.copysign(np.linalg.norm(mirror), mirror[0])
        null = (null - np.outer(mirror, 2 * mirror @ null / (mirror @ mirror)))[1:]
        w[i] = null[:, i] = 0
    return np.where(w * scale > _ZERO_WEIGHT, w * scale, 0)


def merged(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    """Returns the design with neighbours at their centroid, if that has their mean information."""
    box = study.box

    def information(points: np.ndarray) -> np.ndarray:
        return _information_rows(study.roots(points))

    def is_near(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
        return abs(found - wanted).max(axis=1) <= tolerance * abs(wanted).max(axis=1)

    points, w, each = points.copy(), w.copy(), information(points)
    while len(w) > 1:
        distances = reduce(np.add, (abs(v - v[:, None]) for v in (points / box.width).T))
        a, b = np.arange(len(w)), np.argmin(distances + np.diag(np.full(len(w), np.inf)), axis=1)
        share = (w[b] / (w[a] + w[b]))[:, None]
        centroids = box.clip(points + share * (points[b] - points))
        found, taken = information(centroids), np.zeros(len(w), bool)
        alike = is_near(found, each + share * (each[b] - each), tolerance)
        # A point of little weight passes that test beside anything.
        alike &= is_near(each[b], each, _MOST_UNLIKE)
        for i in sorted(np.flatnonzero(alike), key=lambda i: distances[i, b[i]]):
            if not (taken[i] or taken[j := b[i]]):
                points[i], each[i], w[i], w[j] = centroids[i], found[i], w[i] + w[j], 0
                taken[[i, j]] = True
        if not taken.any():
            break
        points, w, each = points[w > 0], w[w > 0], each[w > 0]
    snapped = box.snapped(points, _SNAP)
    return np.where(is_near(information(snapped), each, _SNAP_COST)[:, None], snapped, points), w
