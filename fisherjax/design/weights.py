"""The best weights on a few points, by a primal-dual interior-point method."""

from typing import NamedTuple

import numpy as np

from fisherjax.design.objective import Tangent
from fisherjax.design.study import Study

RIDGE = 1e-15
SOFTEST = 1e-8  # a narrower corner would lose more digits from the tangent than it gains
_STEPS = 250


class Weighed(NamedTuple):
    weights: np.ndarray
    tangent: Tangent
    level: float  # the mean sensitivity over the design at which the tangent was taken
    soft: float


def weigh(study: Study, A: np.ndarray, w: np.ndarray, gap: float, tolerance: float) -> Weighed:
    """From the weights `w`, which are about `gap` from optimal, to within `tolerance`."""
    objective, m = study.objective, len(w)
    last = max(tolerance / 3, 0 if objective.smooth else SOFTEST / 10)
    gap = float(np.clip(gap, last, 0.3))
    w, z = (1 - gap) * w / w.sum() + gap / m, None
    best: tuple[float, Weighed] | None = None
    spare = 8  # steps at the last barrier, which rounding may keep from meeting the tolerance
    for _ in range(_STEPS):
        soft = 0 if objective.smooth else max(gap, SOFTEST)
        try:
            tangent, curvature = objective.tangent(study.information(A, w, RIDGE), soft)
        except np.linalg.LinAlgError:
            if best is None:
                raise
            break
        d = tangent.at(A)
        level, unit = w @ d, max(w @ abs(d), 1e-300)
        excess = (d.max() - level) / unit
        if best is None or excess + soft <= best[0]:
            best = excess + soft, Weighed(w, tangent, level, soft)
        if gap == last and (excess <= tolerance or not spare):
            break
        barrier = gap * unit / m
        z = barrier / w if z is None else np.clip(z, 1e-6 * barrier / w, 1e6 * barrier / w)
        slope = d - level + barrier / w
        step = _newton(curvature(A), z / w, slope)
        gain = slope @ step

        size, merit = _inside(w, step), tangent.value + barrier * np.log(w).sum()
        while size * gain > 1e-13 * (1 + abs(tangent.value)):  # less is lost in rounding
            trial = w + size * step
            value = objective.value(study.information(A, trial, RIDGE), soft)
            if value + barrier * np.log(trial).sum() >= merit + 1e-3 * size * gain:
                break
            size /= 3
        dual_step = barrier / w - z - z / w * step
        w, z = w + size * step, z + _inside(z, dual_step) * dual_step
        w /= w.sum()
        if gain < gap * unit * (0.3 if study.delicate else 3) or size * gain < 1e-13:
            spare -= gap == last
            gap = max(last, gap * (0.1 if study.delicate else min(0.1, gap**0.3)))
    assert best is not None
    return best[1]._replace(weights=w)


def _newton(H: np.ndarray, barrier: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The step that keeps the sum of the weights."""
    m, diagonal = len(slope), abs(H.diagonal()) + barrier
    scale, system = diagonal**-0.5, np.zeros((len(slope) + 1,) * 2)
    system[:m, :m] = H * scale * scale[:, None]
    system[range(m), range(m)] = 1 + 1e-14
    system[m, :m] = system[:m, m] = scale / np.linalg.norm(scale)
    return scale * np.linalg.solve(system, np.append(scale * slope, 0))[:m]


def _inside(v: np.ndarray, step: np.ndarray) -> float:
    """The share of `step` that keeps `v` positive."""
    return 0.995 / max(0.995, (-step / v).max())
