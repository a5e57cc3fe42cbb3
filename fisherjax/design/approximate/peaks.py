"""The local maxima of a sensitivity function over a box, found without its derivatives."""

import numpy as np

from fisherjax.design.objectives.objective import Tangent
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study

_FINEST_STEP = 1e-9  # as a share of the box's width
_HOPELESS = 1e-3  # a climb that cannot come within this share of the highest peak is given up
# A climb has arrived if it gains under the first share of the height, and either its step is under
# the second of the width, or its neighbours are lower by under the third of the height.
_LEAST_GAIN, _SMALL_STEP, _SMALL_DROP = 1e-12, 1e-6, 1e-7


def _distances(box: BoxSpace, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = (a - box.lo) / box.width, (b - box.lo) / box.width
    if a.shape[1] == 1:
        return abs(a - b.T)
    return np.sqrt(np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))


def hills(study: Study, tangent: Tangent, points: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Returns starts for `climb`, the best of each region. `d` is the sensitivity at `points`."""
    box, n = study.box, len(study.points)
    if len(box.free) == 1:  # the grid comes first, and is sorted
        beside = np.pad(d[:n], 1, constant_values=-np.inf)
        tops = np.flatnonzero((d[:n] > beside[:-2]) & (d[:n] >= beside[2:]))
        order: np.ndarray = np.argsort(-d[tops])
        highest = tops[order[:256]]
        return points[highest]
    rng, cheap = np.random.default_rng(len(points)), not study.source.rowwise.costly
    count = (1024 if len(box.free) > 3 else 128) // (1 if cheap else 8) // min(len(study.A), 4)
    # No grid covers many coordinates, so breed from the best, a coordinate or two at a time.
    for _ in range(3 * (len(box.free) > 3)):
        best: np.ndarray = points[_best_by_region(study, points, d)[:count]]
        parents: np.ndarray = rng.choice(best, n // 2)
        changes = rng.random(parents.shape) < 2 / len(box.free)
        is_mirrored = rng.random(parents.shape) < 0.6
        mirrored = box.lo + box.hi - parents
        levels: np.ndarray = np.where(is_mirrored, mirrored, box.draw(rng, n // 2))
        children = box.clip(np.where(changes, levels, parents))
        points, d = np.vstack([points, children]), np.append(d, tangent.at(study.roots(children)))
    return points[_best_by_region(study, points, d)[:count]]


def _best_by_region(study: Study, points: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Returns indices, best first. Regions follow the grid's density, and each face has its own."""
    box, sample = study.box, study.points[:: 1 + len(study.points) // 512]
    order, region = np.argsort(-d)[:8192], np.zeros(min(len(d), 8192), np.uint64)
    shares = np.linspace(0, 1, 1 + max(2, round(256 ** (1 / len(box.free)))))[1:-1]
    for i in box.free:
        v, edges = points[order, i], np.quantile(sample[:, i], shares)
        level = np.searchsorted(edges, v) + (v > box.lo[i]) + (v >= box.hi[i])
        region = region * np.uint64(37) + level.astype(np.uint64)
    return order[np.sort(np.unique(region, return_index=True)[1])]


def around(box: BoxSpace, points: np.ndarray, share: float) -> np.ndarray:
    """Returns the neighbours of each point along each coordinate, at this share of its width."""
    steps = np.diag(share * box.width)[box.free]
    return box.clip(points[:, None] + np.vstack([steps, -steps])).reshape(-1, len(box.lo))


def climb(study: Study, tangent: Tangent, starts: np.ndarray) -> np.ndarray:
    """Returns a peak above each start, found by a parabola along each coordinate."""
    box = study.box

    def height(points: np.ndarray) -> np.ndarray:
        return tangent.at(study.roots(points.reshape(-1, len(box.lo)))).reshape(points.shape[:-1])

    points, free = np.unique(starts, axis=0), box.free
    heights, axes = height(points), np.eye(len(box.lo))[free]
    others = _distances(box, points, study.points[:: 1 + len(study.points) // 4096])
    nearest = np.partition(others, min(2, others.shape[1] - 1), axis=1)[:, :3].max(axis=1)
    steps = np.clip(nearest, _FINEST_STEP, 0.5)[:, None] * box.width[free]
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
        small = (steps[live] < _SMALL_STEP * box.width[free]).all(axis=1)
        arrived = (gain < _LEAST_GAIN * unit) & (small | (drop < _SMALL_DROP * unit))
        hopeless = heights[live] + 30 * np.maximum(gain, drop) < heights.max() - _HOPELESS * unit
        if not len(live := live[~(hopeless | arrived)]):
            break
    return points
