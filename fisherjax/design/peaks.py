"""The local maxima of a sensitivity function over a box, found without its derivatives."""

import numpy as np

from fisherjax.design.objective import Tangent
from fisherjax.design.spaces import Box
from fisherjax.design.study import Study

_CELLS = 256


def _distances(box: Box, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = (a - box.lo) / box.width, (b - box.lo) / box.width
    if a.shape[1] == 1:
        return abs(a - b.T)
    return np.sqrt(np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))


def hills(study: Study, sensitivity: np.ndarray) -> np.ndarray:
    """The highest of the study's points in each of its most promising regions."""
    box, points = study.source.space, study.points
    assert isinstance(box, Box)
    if len(box.free) == 1:  # the points are sorted
        beside = np.pad(sensitivity, 1, constant_values=-np.inf)
        tops = np.flatnonzero((sensitivity > beside[:-2]) & (sensitivity >= beside[2:]))
        return points[tops[np.argsort(-sensitivity[tops])[:_CELLS]]]
    order = np.argsort(-sensitivity)[: 16 * _CELLS]
    centres = points[np.random.default_rng(0).permutation(order)[:_CELLS]]
    firsts = np.unique(_distances(box, points[order], centres).argmin(axis=1), return_index=True)[1]
    return points[order[np.sort(firsts)[: _CELLS // (8 if study.source.rowwise.costly else 2)]]]


def climb(study: Study, tangent: Tangent, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A peak above each start, and its height, by a parabola along each coordinate."""
    box = study.source.space
    assert isinstance(box, Box)

    def height(points: np.ndarray) -> np.ndarray:
        return tangent.at(study.roots(points.reshape(-1, len(box.lo)))).reshape(points.shape[:-1])

    points, free = np.unique(starts, axis=0), box.free
    heights, axes = height(points), np.eye(len(box.lo))[free]
    others = _distances(box, points, study.points[:: 1 + len(study.points) // 4096])
    nearest = np.partition(others, min(2, others.shape[1] - 1), axis=1)[:, :3].max(axis=1)
    steps = np.clip(nearest, 1e-9, 0.5)[:, None] * box.width[free]
    unit, live = abs(heights).max(), np.arange(len(points))
    for _ in range(40):
        x, f, h = points[live], heights[live], steps[live]
        trials = box.clip(x[:, None, None] + np.stack([-h, h], axis=1)[..., None] * axes)
        below, above = np.moveaxis(((trials - x[:, None, None]) * axes).sum(axis=-1), 1, 0)
        found = height(trials)
        rises = found - f[:, None, None]
        left, right = rises[:, 0] / below, rises[:, 1] / above  # NaN at an end
        bend = (right - left) / (above - below)
        uphill = np.where(rises[:, 0] > rises[:, 1], below, above) * (rises.max(axis=1) > 0)
        move = np.where(np.isfinite(bend) & (bend < 0), (above - right / bend) / 2, 2 * uphill)
        move = np.clip(move, -4 * h, 4 * h)
        joint = box.clip(x[:, None] + np.array([1, 0.4])[:, None] * (move @ axes)[:, None])
        trials = np.hstack([x[:, None], joint, trials.reshape(len(x), -1, x.shape[1])])
        found = np.hstack([f[:, None], height(joint), found.reshape(len(x), -1)])
        best = found.argmax(axis=1)
        points[live], heights[live] = trials[range(len(x)), best], found.max(axis=1)
        steps[live] = np.clip(abs(move) * np.where(best > 0, 1, 0.25)[:, None], h / 16, 4 * h)
        # At a smooth peak, what is left to gain is far below the drop to either side.
        gain, drop = heights[live] - f, abs(rises).max(axis=(1, 2))
        small = (steps[live] < 1e-6 * box.width[free]).all(axis=1)
        hopeless = heights[live] + 30 * np.maximum(gain, drop) < heights.max() - 1e-3 * unit
        if not len(
            live := live[~(hopeless | ((gain < 1e-12 * unit) & (small | (drop < 1e-7 * unit))))]
        ):
            break
    return points, heights
