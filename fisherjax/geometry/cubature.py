"""Integrals over a box of parameters, of a positive function that may be infinite at the ends.

Each axis is mapped to a line as an interval of y is, so a power law at an end becomes a geometric
series. The trapezoid rule then converges exponentially, and the series is summed, or diverges.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from fisherjax.errors import RegularityError, SizeError

_NODES = 2_000_000
_NARROW = 1e-3  # a box of this width, over the size of its ends, has nodes that round onto them
_FAR = 8  # the u beyond which a function is taken to follow its power law
_LAST_U, _LAST_U_BESIDE = 200, 24  # towards an end at 0 or infinity, and towards one at 1
_DECAY = 1e-4  # a series that falls by less than this share in each unit of u diverges
_NO_TAIL, _NO_GAP = 1e-14, 1e-12  # shares of the sum that need no series, and may lie past a NaN
_FLAT_END = 1e-3  # an end where the logarithm falls by less in a unit of u may be what diverges
_FINEST = 2e-4  # about the least volume of a cell, in u
_ORDER = 1.7  # halving the step squares the error of a smooth function, and this is safely below 2


class Axis(NamedTuple):
    name: str
    lo: float
    hi: float
    step: float = 1
    reach: tuple[float, float] = (16, 16)  # of u, each way. Both are multiples of 4 steps.

    @property
    def line(self) -> np.ndarray:
        return np.arange(-self.reach[0], self.reach[1] + self.step / 2, self.step)

    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of the parameter, and the logarithm of their derivative in u."""
        u, lo, hi = self.line, self.lo, self.hi
        if np.isinf(lo) and np.isinf(hi):
            return np.sinh(u), np.log(np.cosh(u))
        if np.isinf(hi - lo):
            end, sign = (lo, 1) if np.isinf(hi) else (hi, -1)
            theta = end + sign * np.exp(sign * u) * max(abs(end), 1)
            return theta, np.log(abs(theta - end))
        distance = (hi - lo) / (1 + np.exp(abs(u)))
        theta = np.where(u > 0, hi - distance, lo + distance)
        if hi - lo < _NARROW * max(abs(lo), abs(hi)):
            return theta, np.log(distance / (1 + np.exp(-abs(u))))
        return theta, np.log((theta - lo) * (hi - theta) / (hi - lo))

    def longer(self, side: int) -> "Axis | None":
        """Returns the axis with more reach on one side, or None if nodes would lose digits."""
        end = (self.lo, self.hi)[side]
        size = self.hi - self.lo if np.isfinite(self.hi - self.lo) else max(abs(end), 1)
        most = _LAST_U if end == 0 or np.isinf(end) else _LAST_U_BESIDE - np.log(abs(end) / size)
        if (further := min(2 * self.reach[side], most // 4 * 4)) <= self.reach[side]:
            return None
        return self._replace(reach=(self.reach[0], further) if side else (further, self.reach[1]))


class Grid(NamedTuple):
    axes: list[Axis]
    logs: np.ndarray  # of the functions, on the first axis, times the Jacobian

    def total(
        self, logs: np.ndarray, axis: int = 0, every: int = 1, short: int | None = None
    ) -> float:
        """Returns the logarithm of the integral of exp(logs).

        On `axis` it takes only `every` so many nodes, and stops `short` on one side.
        """
        top = np.nanmax(logs, initial=-1e300, where=logs < np.inf)
        values = np.exp(logs - top)
        for i, own in enumerate(self.axes):
            cut = round(4 / own.step)
            used = slice(cut * (short == 0), len(values) - cut * (short == 1), every)
            values, u = (values[used], own.line[used]) if i == axis else (values, own.line)
            values = _trapezoid(values, u)
        return float(np.log(values) + top)


def _trapezoid(values: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Returns the sum over the first axis, and over the series that go on from both its ends.

    Far out, or where nothing is left, a model may lose its digits. The series then starts earlier.
    """
    n, step, known = len(u), u[1] - u[0], ~np.isnan(values)
    near = (abs(u) < _FAR).reshape(-1, *[1] * (values.ndim - 1))
    index = np.indices(values.shape)[0]
    peak = np.where(known & near, values, -1).argmax(axis=0)
    first = np.where(~known & (index < peak), index, -1).max(axis=0) + 1
    last = np.where(~known & (index > peak), index, n).min(axis=0) - 1
    is_summed, apart = (index >= first) & (index <= last), max(1, round(1 / step))
    found = total = np.where(is_summed, values, 0).sum(axis=0)
    beyond = np.where(known & ~is_summed, values, 0)

    def at(i: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, np.clip(i, 0, n - 1)[None], 0)[0]

    for end, inward, far in (first, apart, u[first] < -_FAR), (last, -apart, u[last] > _FAR):
        outer, inner = at(end), at(end + inward)
        ratio = (outer / inner) ** (1 / apart)
        tail = np.where(ratio**apart < 1 - _DECAY, outer * ratio / (1 - ratio), np.inf)
        found = found + np.where(outer > _NO_TAIL * total, np.where(far, tail, np.nan), 0)
    missed = (beyond * near).sum(axis=0) > _NO_GAP * total
    return np.where(missed, np.nan, step * found)


def converged_grid(
    logs: Callable[[np.ndarray], np.ndarray],
    axes: list[Axis],
    tolerance: float,
    refuse: Callable[[np.ndarray], None],
) -> Grid:
    """Returns a grid that integrates the first of `logs(thetas)`. `refuse` explains a NaN."""
    axes = [axis._replace(step={1: 1 / 64, 2: 0.5}.get(len(axes), 1)) for axis in axes]
    while True:
        nodes, jacobians = zip(*(axis.nodes() for axis in axes), strict=True)
        if np.prod([float(len(each)) for each in nodes]) > _NODES:
            raise SizeError(
                f"The integral would take more than {_NODES:,} nodes. It can span about four "
                "parameters on which the information depends. Hold some fixed, or narrow the box."
            )
        thetas = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1)
        found = logs(thetas.reshape(-1, len(axes))).reshape(-1, *thetas.shape[:-1])
        grid = Grid(axes, found + reduce(np.add.outer, jacobians))
        if np.isnan(grid.total(grid.logs[0])):
            bad = np.argwhere(np.isnan(found[0]))
            from_centre = abs(bad / found.shape[1:] - 0.5).sum(axis=1)
            refuse(thetas[*bad[from_centre.argmin()]])
        refined = [_refined(grid, i, tolerance) for i in range(len(axes))]
        if refined == axes and grid.total(grid.logs[0]) == np.inf:
            raise RegularityError("The integral diverges in the box. Move its ends inward.")
        if refined == axes:
            return grid
        axes = refined


def _refined(grid: Grid, i: int, tolerance: float) -> Axis:
    """Returns axis `i` with a finer step or a longer reach, or as it is if neither is needed."""
    axis, logs = grid.axes[i], grid.logs[0]
    if (whole := grid.total(logs)) == np.inf:
        profile = np.nanmax(np.moveaxis(logs, i, 0).reshape(logs.shape[i], -1), 1, initial=-np.inf)
        profile, apart = profile[profile > -np.inf], round(1 / axis.step)
        ends = (0, apart), (-1, -1 - apart)
        unsettled = [profile[outer] > profile[inner] - _FLAT_END for outer, inner in ends]
    else:
        half, quarter = (abs(grid.total(logs, i, every) - whole) for every in (2, 4))
        if not (half < tolerance or (half**_ORDER < tolerance and half < quarter**_ORDER)):
            if axis.step > _FINEST ** (1 / len(grid.axes)) * 1.5:
                return axis._replace(step=axis.step / 2)
            values = np.moveaxis(np.nan_to_num(np.exp(logs - whole)), i, 0)
            roughness = abs(np.diff(values, 2, axis=0)).reshape(len(values) - 2, -1).sum(axis=1)
            roughest = axis.nodes()[0][roughness.argmax() + 1]
            raise RegularityError(
                f"The integral does not settle near {axis.name} = {roughest:.4g}. It may diverge "
                "there, or have a jump or a narrow peak. Split the box at that value, or narrow it."
            )
        changes = (abs(grid.total(logs, i, short=side) - whole) for side in (0, 1))
        unsettled = [not change < 10 * tolerance for change in changes]
    for side in np.flatnonzero(unsettled):
        if (longer := axis.longer(int(side))) and not np.isnan(logs.take(-side, axis=i)).all():
            return longer
        raise RegularityError(
            f"The integral diverges, or all but does, as {axis.name} goes to "
            f"{(axis.lo, axis.hi)[side]:g}. Move that end of the box inward."
        )
    return axis
