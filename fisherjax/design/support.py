"""The fewest points that make the same design: drop, merge, and eliminate."""

from dataclasses import replace
from functools import reduce

import numpy as np

from fisherjax.design.polish import polish
from fisherjax.design.spaces import Box
from fisherjax.design.study import Study
from fisherjax.design.weights import weigh
from fisherjax.design.whitening import null_projector

Support = tuple[np.ndarray, np.ndarray]


def minimal(study: Study, points: np.ndarray, w: np.ndarray, tolerance: float) -> Support:
    """Each change stands only if it costs no efficiency."""
    objective, space = study.objective, study.source.space
    whole, slack = study.roots(points), 30 * max(tolerance, study.whitening.noise)
    target = objective.exactly(study.information(whole, w)) - slack

    def stands(A: np.ndarray, w: np.ndarray) -> bool:
        if not objective.exactly(M := study.information(A, w)) >= target:
            return False
        if study.delicate:
            return True
        # A weight too small to matter for ψ may matter for the sensitivity.
        tangent = objective.tangent(M, 0)[0]
        return bool(tangent.at(whole).max() < (w @ tangent.at(A)) * (1 + 3e-7 + slack))

    def settled(points: np.ndarray, w: np.ndarray) -> Support | None:
        A, w = study.roots(points), w / w.sum()
        M = study.information(A, w)
        if not objective.exactly(M) > target - 1e-2 * study.delicate:
            return None
        completed = replace(study, base=study.base + null_projector(M))
        options = weigh(completed, A, w, 1e-7, tolerance).weights, w
        return next(((points, each) for each in options if stands(A, each)), None)

    def pruned(points: np.ndarray, w: np.ndarray) -> Support:
        for floor in (1e-3, 1e-5, 1e-7, 1e-9):
            heavy = w > floor * w.max()
            for gap in [1e-2, 1e-7][not study.delicate :] * isinstance(space, Box):
                joined = merged(study, points[heavy], w[heavy], gap)
                if not np.array_equal(joined[0], points[heavy]) and (found := settled(*joined)):
                    return found
            if heavy.all():
                break
            if found := settled(points[heavy], w[heavy]):
                return found
        return points, w

    points, w = pruned(points, w)
    if isinstance(space, Box):
        near = merged(study, points[w > 1e-5], w[w > 1e-5], 1e-2) if study.delicate else (points, w)
        snapped = space.snapped(near[0], 1e-3)
        on_anchors = (snapped[:, None] == space.anchors).any(axis=1).all()
        if not (found := on_anchors and settled(snapped, near[1])):
            moved, weights = polish(study, *near, free_weights=True, corner=1e-6)
            moved, weights = moved[weights > 1e-9], weights[weights > 1e-9]
            snapped = space.snapped(moved, 1e-4 if study.delicate else 1e-7)
            found = settled(snapped, weights) or settled(moved, weights)
        points, w = found or (points, w)
    A = study.roots(points)
    M = study.information(A, w)
    M += null_projector(M)
    rows = _flat(A @ np.linalg.inv(np.linalg.cholesky(M)).mT[:, None])
    # Weights can move freely where the criterion is flat, and surely where the matrix stays.
    for gram in [lambda: objective.tangent(M, 1e-3)[1](A)] * study.delicate + [
        lambda: rows @ rows.T
    ]:
        if (fewer := _eliminated(gram(), w)).all():
            break
        if found := settled(points[fewer > 0], fewer[fewer > 0]):
            return pruned(*found)
    return points, w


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
    assert isinstance(box, Box)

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
