"""The fewest points that make the same design: drop, merge, and eliminate."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from fisherjax.design.approximate.weights import weigh
from fisherjax.design.constraints.polish import polish
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study
from fisherjax.design.whitening import null_projector

Support = tuple[np.ndarray, np.ndarray]


def minimal(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    """Each change stands only if it costs no efficiency."""
    whole, slack = study.roots(points), 30 * max(tolerance, study.whitening.noise)
    target = study.objective.exactly(study.information(whole, w)) - slack
    judge = _Judge(study, whole, target, slack, tolerance)
    points, w = _pruned(judge, points, w)
    if isinstance(box := study.source.space, BoxSpace):
        points, w = _moved(judge, box, points, w) or (points, w)
    return _independent(judge, points, w) or (points, w)


class _Judge(NamedTuple):
    study: Study
    whole: np.ndarray  # the roots of the points before any change
    target: float
    slack: float
    tolerance: float

    def settled(self, points: np.ndarray, w: np.ndarray) -> Support | None:
        """These points with their best weights, if they are as good as before."""
        study = self.study
        A, w = study.roots(points), w / w.sum()
        M = study.information(A, w)
        if not study.objective.exactly(M) > self.target - 1e-2 * study.delicate:
            return None
        completed = replace(study, base=study.base + null_projector(M))
        options = weigh(completed, A, w, 1e-7, self.tolerance).weights, w
        return next(((points, each) for each in options if self._stands(A, each)), None)

    def _stands(self, A: np.ndarray, w: np.ndarray) -> bool:
        objective, M = self.study.objective, self.study.information(A, w)
        if not objective.exactly(M) >= self.target:
            return False
        if self.study.delicate:
            return True
        # A weight too small to matter for ψ may matter for the sensitivity.
        tangent = objective.tangent(M, 0)[0]
        return bool(tangent.at(self.whole).max() < (w @ tangent.at(A)) * (1 + 3e-7 + self.slack))


def _pruned(judge: _Judge, points: np.ndarray, w: np.ndarray) -> Support:
    """Without the lightest points, and on a box with neighbours merged."""
    study = judge.study
    gaps = [1e-2, 1e-7] if study.delicate else [1e-7]
    for floor in (1e-3, 1e-5, 1e-7, 1e-9):
        heavy = w > floor * w.max()
        for gap in gaps if isinstance(study.source.space, BoxSpace) else ():
            joined = merged(study, points[heavy], w[heavy], gap)
            if not np.array_equal(joined[0], points[heavy]) and (found := judge.settled(*joined)):
                return found
        if heavy.all():
            break
        if found := judge.settled(points[heavy], w[heavy]):
            return found
    return points, w


def _moved(judge: _Judge, box: BoxSpace, points: np.ndarray, w: np.ndarray) -> Support | None:
    """To the anchors that they are near, or else by gradient."""
    study = judge.study
    if study.delicate:
        points, w = merged(study, points[w > 1e-5], w[w > 1e-5], 1e-2)
    snapped = box.snapped(points, 1e-3)
    if (snapped[:, None] == box.anchors).any(axis=1).all() and (found := judge.settled(snapped, w)):
        return found
    points, w = polish(study, points, w, free_weights=True, corner=1e-6)
    points, w = points[w > 1e-9], w[w > 1e-9]
    snapped = box.snapped(points, 1e-4 if study.delicate else 1e-7)
    return judge.settled(snapped, w) or judge.settled(points, w)


def _independent(judge: _Judge, points: np.ndarray, w: np.ndarray) -> Support | None:
    """Weights can move freely where the criterion is flat, and surely where the matrix stays."""
    study = judge.study
    M = study.information(A := study.roots(points), w)
    M += null_projector(M)
    rows = _flat(A @ np.linalg.inv(np.linalg.cholesky(M)).mT[:, None])
    flatness = [study.objective.tangent(M, 1e-3)[1](A)] if study.delicate else []
    for gram in [*flatness, rows @ rows.T]:
        if (fewer := _eliminated(gram, w)).all():
            break
        if found := judge.settled(points[fewer > 0], fewer[fewer > 0]):
            return _pruned(judge, *found)
    return None


def _flat(A: np.ndarray) -> np.ndarray:
    """The information of each point, as a row."""
    return (A.mT @ A).transpose(1, 0, 2, 3).reshape(A.shape[1], -1)


def _eliminated(gram: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Carathéodory's: move the weights in the null space of `gram` until some of them vanish."""
    gram = gram + (np.median(gram.diagonal()) + 1e-12)  # their sum stays too
    scale = gram.diagonal() ** -0.5
    values, V = np.linalg.eigh(gram * scale * scale[:, None])
    null, w = V[:, values < 1e-13 * values[-1]].T, w / scale
    while len(null):
        step = np.where(abs(null[0]) > 1e-9, null[0], 0)
        i = np.argmax(abs(step) / np.maximum(w, 1e-200))
        w = np.maximum(w - w[i] / step[i] * step, 0)
        # A reflection leaves point i in the first vector alone, and the rest orthonormal.
        mirror = null[:, i].copy()
        mirror[0] += np.copysign(np.linalg.norm(mirror), mirror[0])
        null = (null - np.outer(mirror, 2 * mirror @ null / (mirror @ mirror)))[1:]
        w[i] = null[:, i] = 0
    return np.where(w * scale > 1e-14, w * scale, 0)


def merged(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    """Neighbours become their centroid, if that has their mean information within `tolerance`."""
    box = study.source.space
    assert isinstance(box, BoxSpace)

    def information(points: np.ndarray) -> np.ndarray:
        return _flat(study.roots(points))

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
        alike &= is_near(each[b], each, 0.7)
        for i in sorted(np.flatnonzero(alike), key=lambda i: distances[i, b[i]]):
            if not (taken[i] or taken[j := b[i]]):
                points[i], each[i], w[i], w[j] = centroids[i], found[i], w[i] + w[j], 0
                taken[[i, j]] = True
        if not taken.any():
            break
        points, w, each = points[w > 0], w[w > 0], each[w > 0]
    snapped = box.snapped(points, 1e-7)
    return np.where(is_near(information(snapped), each, 1e-6)[:, None], snapped, points), w
