"""Moving the points of a design by gradient, with optax's L-BFGS, inside a box and a constraint."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from fisherjax.core.runtime.compiling import jit
from fisherjax.design.constraints.constraint import Constraint
from fisherjax.design.constraints.feasible import Face, Region
from fisherjax.design.study import TINY_RIDGE, Study

Slope = Callable[[], np.ndarray | None]

FULL_POLISH = 1e-15  # the gain in ψ at which to stop, for a design that is the result
_CORNERS = 1e-2, 1e-4, 1e-6, 1e-8  # the widths of a criterion's corners, in turn
_CORNER_GAIN = 1e-5  # times a corner's width: a smaller gain is not worth having at that width
_AT_END = 1e-9  # a point within this share of the width of an end is on it
_LIGHTEST = 0.01  # of the mean weight. A lighter point is scaled as if it had this much.
_ROUNDING_GAIN, _LEAST_SHARE = 1e-16, 1e-12  # a line search ends at this relative gain or step


def polish(
    study: Study,
    points: np.ndarray,
    w: np.ndarray,
    *,
    free_weights: bool = False,
    constraint: Constraint | None = None,
    tolerance: float = FULL_POLISH,
    corner: float = _CORNERS[0],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the points and weights at a local optimum, or as they are if x has no derivative.

    Corners start with the width `corner`, and are then narrowed.
    """
    box, objective, shape = study.box, study.objective, points.shape

    def design(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = v[points.size :]
        return v[: points.size].reshape(shape), own / own.sum() if free_weights else w

    def evaluate(v: np.ndarray, soft: float) -> tuple[float, Slope]:
        x, weights = design(v)
        A = study.roots(x)
        M = study.information(A, weights, max(soft / 1e3, TINY_RIDGE))

        def slope() -> np.ndarray | None:
            tangent = objective.tangent(M, soft)[0]
            if (slopes := study.slopes(x, tangent)) is None:
                return None
            d = tangent.at(A)
            in_weights = (d - weights @ d) / v[points.size :].sum() if free_weights else []
            found = np.append(weights[:, None] * slopes, in_weights)
            return -np.where(np.isfinite(found), found, 0)

        return -objective.value(M, soft), slope

    # Near an end, a model often changes on a finer scale.
    below, above = points - box.lo, box.hi - points
    room: np.ndarray = np.minimum(below, above) / box.width
    relative = np.maximum(len(w) * w / w.sum(), _LIGHTEST)
    scale = box.width * np.sqrt(np.where(room > _AT_END, room, 0.1) / relative[:, None])
    free = w if free_weights else w[:0]  # these weights follow the points in one vector
    lo = np.append(np.tile(box.lo, len(w)), np.zeros(len(free)))
    hi = np.append(np.tile(box.hi, len(w)), np.full(len(free), np.inf))
    scale = np.append(scale, np.sqrt(np.maximum(free, _LIGHTEST / len(w)) / len(w)))
    v, region = np.append(points, free), Region(lo, hi, scale, constraint)
    for soft in [s for s in _CORNERS if s <= corner] if study.delicate else [0]:
        v = _descend(partial(evaluate, soft=soft), v, region, max(tolerance, soft * _CORNER_GAIN))
        if soft < 1e3 * tolerance:
            break
    return design(v)


def _descend(
    evaluate: Callable[..., tuple[float, Slope]], v: np.ndarray, region: Region, tolerance: float
) -> np.ndarray:
    """Returns a local minimum, by steps along the face that the gradient presses against."""
    size = 8 ** max(2, -(-(len(v) - 1).bit_length() // 3))  # few sizes, so few compilations
    (value, slope), state, idle = evaluate(v), None, 0
    face: Face | None = None
    # A trial under a constraint solves for its projection, at a cost that grows with the size.
    trials = 2000 if region.constraint is None else int(np.clip(1e6 / len(v) ** 2, 15, 400))
    for _ in range(400):
        if trials <= 0 or not np.isfinite(value) or (gradient := slope()) is None:
            break
        gradient *= region.scale
        old, face = face, region.face(v, gradient)
        if not (gradient := face.along(gradient)).any():
            break
        fresh = state is None or old is None or not np.array_equal(old.held, face.held)
        padded = np.zeros((2, size))
        padded[:, : len(v)] = gradient, v / region.scale
        step, state = _lbfgs()(*padded, _start(size) if fresh else state)
        step = -face.along(np.asarray(step)[: len(v)])
        fall, share, gain = -gradient @ step, min(1, 0.5 / abs(step).max()), None
        while share * fall > _ROUNDING_GAIN * (1 + abs(value)) and share > _LEAST_SHARE:
            trial, change = region.nearest(v + share * step * region.scale, face), np.inf
            trials -= 1
            if trial is not None:
                found = evaluate(trial)
                if (change := found[0] - value) < 0:
                    v, (value, slope), gain = trial, found, -change
                    break
            share *= np.clip(share * fall / (2 * (change + share * fall)), 0.05, 0.5)
        idle = idle + 1 if gain is None or gain < tolerance else 0
        if idle > 2 or (gain is None and fresh):
            break
        state = None if gain is None else state
    return v


@cache
def _transformation() -> Any:
    import optax  # which takes longer to import than all of this package

    return optax.scale_by_lbfgs(memory_size=20)


@cache
def _start(size: int) -> Any:
    shapes = jax.eval_shape(_transformation().init, np.zeros(size))
    return jax.device_put(jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), shapes))


@cache
def _lbfgs() -> Any:
    return jit()(lambda gradient, at, state: _transformation().update(gradient, state, at))
