"""Moving the points of a design by gradient, with optax's L-BFGS, inside a box and a constraint."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from fisherjax.core.runtime.compiling import jit
from fisherjax.design.constraints.constraint import Constraint
from fisherjax.design.constraints.feasible import Face, Region
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import Study

Slope = Callable[[], np.ndarray | None]


def polish(
    study: Study,
    points: np.ndarray,
    w: np.ndarray,
    *,
    free_weights: bool = False,
    constraint: Constraint | None = None,
    tolerance: float = 1e-15,
    corner: float = 1e-2,
) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights at a local optimum, or as they are if x has no derivative.

    Corners start with the width `corner`, and are then narrowed.
    """
    box, objective, shape = study.source.space, study.objective, points.shape
    assert isinstance(box, BoxSpace)

    def design(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = v[points.size :]
        return v[: points.size].reshape(shape), own / own.sum() if free_weights else w

    def evaluate(v: np.ndarray, soft: float) -> tuple[float, Slope]:
        x, weights = design(v)
        A = study.roots(x)
        M = study.information(A, weights, max(soft / 1e3, 1e-14))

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
    scale = box.width * np.sqrt(
        np.where(room > 1e-9, room, 0.1) / np.maximum(len(w) * w / w.sum(), 0.01)[:, None]
    )
    own = w[: len(w) * free_weights]
    lo, hi = (
        np.append(np.tile(end, len(w)), 0 * own + limit)
        for end, limit in [(box.lo, 0), (box.hi, np.inf)]
    )
    region = Region(
        lo, hi, np.append(scale, np.sqrt(np.maximum(own, 0.01 / len(w)) / len(w))), constraint
    )
    v = np.append(points, own)
    for soft in [s for s in (1e-2, 1e-4, 1e-6, 1e-8) if s <= corner] if study.delicate else [0]:
        enough = max(tolerance, soft * 1e-5)
        v = _descend(lambda v, soft=soft: evaluate(v, soft), v, region, enough)
        if soft < 1e3 * tolerance:
            break
    return design(v)


def _descend(
    evaluate: Callable[..., Any], v: np.ndarray, region: Region, tolerance: float
) -> np.ndarray:
    """Steps stay on the face of the region that the gradient presses against."""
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
        while share * fall > 1e-16 * (1 + abs(value)) and share > 1e-12:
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
