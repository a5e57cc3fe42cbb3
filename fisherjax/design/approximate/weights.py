"""The best weights on a few points, by a primal-dual interior-point method."""

from typing import NamedTuple

import numpy as np

from fisherjax.design.objectives.objective import Tangent
from fisherjax.design.study import Study
from fisherjax.errors import DesignError

RIDGE = 1e-15  # so that a singular optimum still has a Cholesky factor
NEAR = 1e-7  # a gap from the optimum within which a stall is put down to rounding, and soon ends
_STEPS = 250
_WIDEST = 0.3  # gap, which sets the first barrier
_DUAL_RANGE = 1e-6, 1e6  # how far a dual variable may stray from the central path, as a factor
_CENTRED = 0.01  # a Newton step that gains under this share of the gap is on the path
_ROUNDING_GAIN = 1e-13  # a relative gain that a line search cannot tell from rounding
_ARMIJO = 1e-3  # the share of its predicted gain that a step must reach
_NEWTON_RIDGE = 1e-14  # on a unit diagonal, since repeated points make the system singular
_TO_BOUNDARY = 0.995  # the share of the way to 0 that a step may go


class Weighed(NamedTuple):
    weights: np.ndarray
    tangent: Tangent
    level: float  # the mean sensitivity over the design at which the tangent was taken
    soft: float


def weigh(study: Study, A: np.ndarray, w: np.ndarray, gap: float, tolerance: float) -> Weighed:
    """Returns the best weights within `tolerance`, from `w`, which are about `gap` from them.

    The barrier, and the width of any corner, follow the gap down.
    """
    objective, m = study.objective, len(w)
    last = max(tolerance / 3, 0 if objective.smooth else objective.precision)
    # Weights may have far to go, and a sharp corner allows only short steps.
    gap = float(np.clip(gap if objective.smooth else gap**0.4, last, _WIDEST))
    w, z, best, idle = (1 - gap) * w / w.sum() + gap / m, None, None, 0
    for turn in range(_STEPS):
        soft = 0 if objective.smooth else gap
        tangent, curvature = objective.tangent(M := study.information(A, w, RIDGE), soft)
        d = tangent.at(A)
        level, unit = w @ d, max(w @ abs(d), 1e-300)
        if not np.isfinite(excess := (d.max() - level) / unit):
            break
        error = excess + soft
        idle = 0 if best is None or error < 0.7 * best[0] else idle + 1
        if best is None or error <= best[0]:
            best = error, Weighed(w, tangent, level, soft)
        if (excess <= tolerance and soft <= last) or idle > (6 if error < NEAR else 25):
            break
        if not soft:
            wanted = max(last, excess * np.clip(abs(excess) ** 0.5, 0.02, 0.1))
            idle *= wanted > gap / 2
            gap = min(wanted, gap if turn else _WIDEST)
        barrier = gap * unit / m
        z = barrier / w if z is None else np.clip(z, *(r * barrier / w for r in _DUAL_RANGE))
        slope = d - level + barrier / w
        step, value = _newton(H := curvature(A), z / w, slope), tangent.value
        if soft > last and (slope @ step < _CENTRED * gap * unit or idle > 15):
            # Follow the path with this corner's curvature: a narrower one has little at `w`.
            soft = gap = max(last, gap / 10)
            cut, idle = 1 - gap * unit / m / barrier, 0
            drift = objective.tangent(M, 0.999 * gap / (1 - cut))[0].at(A) - d
            barrier, value = barrier * (1 - cut), objective.value(M, soft)
            slope = d - level + cut * 1000 * drift + barrier / w
            step = _newton(H, z / w, slope)

        size, gain = _feasible_share(w, step), slope @ step
        merit = value + barrier * np.log(w).sum()
        while size * gain > _ROUNDING_GAIN * (1 + abs(value)):
            trial = w + size * step
            reached = objective.value(study.information(A, trial, RIDGE), soft)
            if reached + barrier * np.log(trial).sum() >= merit + _ARMIJO * size * gain:
                break
            size /= 3
        dual_step = barrier / w - z - z / w * step
        w, z = w + size * step, z + _feasible_share(z, dual_step) * dual_step
        w /= w.sum()
    if best is None:
        raise DesignError("The criterion or its derivative is not finite at a design on the way.")
    return best[1]


def _newton(H: np.ndarray, barrier: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Returns the Newton step that keeps the sum of the weights."""
    m, diagonal = len(slope), abs(H.diagonal()) + barrier
    scale, system = diagonal**-0.5, np.zeros((len(slope) + 1,) * 2)
    system[:m, :m] = H * scale * scale[:, None]
    system[range(m), range(m)] = 1 + _NEWTON_RIDGE
    system[m, :m] = system[:m, m] = scale / np.linalg.norm(scale)
    return scale * np.linalg.solve(system, np.append(scale * slope, 0))[:m]


def _feasible_share(v: np.ndarray, step: np.ndarray) -> float:
    """Returns the share of `step` that keeps `v` positive."""
    return _TO_BOUNDARY / max(_TO_BOUNDARY, (-step / v).max())
