"""The profile deviance on a grid of some parameters, for the plots."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import solve_positive
from fisherjax.core.linalg.inverse import invert
from fisherjax.core.optimise.minimise import Watch, on_host
from fisherjax.core.optimise.objective import Expand
from fisherjax.core.runtime.progress import progress_line
from fisherjax.inference.fitting.solution import Solution
from fisherjax.inference.profile import held_fit, held_tolerance, is_usable

_NEWTON_STEPS = 4  # after which a point is left to the full search
_NEAR = 1.0  # the greatest decrement of such a step: it is then at most one standard error long

type _Cell = tuple[int, ...]
type _Point = tuple[float, np.ndarray]  # a deviance, and all parameters there


class Profiles(NamedTuple):
    """The deviances and the parameters on a grid. Both are NaN where there is no fit."""

    deviance: np.ndarray  # (...)
    fits: np.ndarray  # (..., p)


def profiled(solution: Solution, index: np.ndarray, points: np.ndarray, most: float) -> Profiles:
    """Returns the fits on a grid of `points` for the parameters at `index`.

    It works outward from the estimate, each from its neighbours, and stops at a deviance of `most`.
    """
    theta, shape = np.asarray(solution.theta), points.shape[:-1]
    flat, cells = points.reshape(-1, len(index)), np.array(list(np.ndindex(shape)))
    spread = np.linalg.cholesky(np.atleast_2d(np.cov(flat.T)))
    whitened = np.linalg.solve(spread, (flat - theta[index]).T)
    distance = np.linalg.norm(cells - cells[np.linalg.norm(whitened, axis=0).argmin()], axis=1)
    first, *others = map(tuple, cells[np.argsort(distance)].tolist())
    deviance, fits = grid = Profiles(np.full(shape, np.nan), np.full((*shape, len(theta)), np.nan))
    with progress_line("profile", None) as show:
        fit = _fitter(solution, index, lambda _: show(""))
        deviance[first], fits[first] = fit(points[first], theta, theta)
        for cell in others:
            if (beside := _lowest_beside(deviance, cell)) and deviance[beside] < most:
                guess = _extrapolated(fits, beside, cell)
                deviance[cell], fits[cell] = fit(points[cell], guess, fits[beside])
    return grid


def along_contours(
    solution: Solution,
    index: np.ndarray,
    points: np.ndarray,
    rough: Profiles,
    cuts: Sequence[float],
) -> np.ndarray:
    """Returns the deviance of `rough`, made exact in each cell that a contour at `cuts` crosses.

    A contour moves as its points are fitted, and is followed until it stays.
    """
    deviance, fits = rough.deviance.copy(), rough.fits.copy()
    is_exact = np.zeros(deviance.shape, bool)
    with progress_line("profile", None) as show:
        fit = _fitter(solution, index, lambda _: show(""))
        while (due := _on_a_border(np.digitize(deviance, cuts)) & ~is_exact).any():
            for cell in map(tuple, np.argwhere(due).tolist()):
                if beside := _lowest_beside(deviance, cell):
                    guess = fits[cell if np.isfinite(deviance[cell]) else beside]
                    deviance[cell], fits[cell] = fit(points[cell], guess, fits[beside])
            is_exact |= due
    return deviance


def _on_a_border(bands: np.ndarray) -> np.ndarray:
    """Returns which cells have a neighbour in another band."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(bands, 1, "edge"), (3, 3))
    return np.ptp(around, axis=(-2, -1)) > 0


def _lowest_beside(deviance: np.ndarray, cell: _Cell) -> _Cell | None:
    """Returns the cell with the least deviance among `cell` and its neighbours, if any has one."""
    window = tuple(slice(max(i - 1, 0), i + 2) for i in cell)
    if np.isnan(near := deviance[window]).all():
        return None
    offsets = np.unravel_index(np.nanargmin(near), near.shape)
    return tuple(part.start + int(i) for part, i in zip(window, offsets, strict=True))


def _extrapolated(fits: np.ndarray, beside: _Cell, cell: _Cell) -> np.ndarray:
    """Returns a guess for `cell` on the line through the fit `beside` it and the one behind."""
    behind = tuple(2 * b - c for b, c in zip(beside, cell, strict=True))
    is_inside = all(0 <= i < size for i, size in zip(behind, fits.shape, strict=False))
    if is_inside and np.isfinite(fits[behind]).all():
        return 2 * fits[beside] - fits[behind]
    return fits[beside]


def _fitter(
    solution: Solution, index: np.ndarray, watch: Watch
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], _Point]:
    """Returns a function that fits at a point: from a close guess, or else from a safe start."""
    # Between its kinks, a grid is dense enough to follow the best of the fits.
    solution = replace(solution, objective=replace(solution.objective, may_bend=False))
    (lo, hi), p = solution.box, len(solution.theta)
    free = np.setdiff1d(np.arange(p), index)
    is_plain = solution.objective.is_smooth and solution.divergence is None
    is_plain = not len(free) or (is_plain and bool(invert(solution.curvature).rank == p))
    newton = partial(_by_newton, solution, on_host(solution.objective, watch).exact, free)

    def fit(point: np.ndarray, guess: np.ndarray, start: np.ndarray) -> _Point:
        if ((point >= lo[index]) & (point <= hi[index])).all():
            guess = guess.astype(solution.theta.dtype)
            guess[index] = point
            if is_plain and (quick := newton(guess)):
                return quick
            if is_usable(found := held_fit(solution, index, point, start, watch)):
                return 2 * (found.at.value - solution.value), np.asarray(found.theta)
        return np.nan, np.full(p, np.nan)

    return fit


def _by_newton(
    solution: Solution, expand: Expand, free: np.ndarray, theta: np.ndarray
) -> _Point | None:
    """Returns the fit of the `free` parameters if a few short, plain steps reach it, or None.

    On few rows, the safeguards of the full search cost ten times as much as a pass over them.
    """
    (lo, hi), last, enough = solution.box, np.inf, held_tolerance(theta)
    decrement = 0.0  # if nothing is free
    for _ in range(_NEWTON_STEPS):
        if ((theta < lo) | (theta > hi)).any():
            return None
        at = expand(theta)
        if at.failed or at.doubtful or at.past_poles or not at.value < last:
            return None
        if len(free):
            step, pivot = solve_positive(at.matrix[np.ix_(free, free)], at.gradient[free])
            decrement, last, theta = at.gradient[free] @ step, at.value, theta.copy()
            if not (pivot > 0 and decrement < _NEAR):
                return None
            theta[free] -= step
        if decrement < enough:
            return 2 * (at.value - solution.value) - decrement, theta
    return None
