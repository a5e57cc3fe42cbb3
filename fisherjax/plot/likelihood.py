"""A likelihood beside the quadratic that its Fisher matrix stands for, and its scores."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fisherjax.core.inputs.names import selected
from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import InferenceError, ParameterError
from fisherjax.inference.estimates import quantile
from fisherjax.inference.grids import Profiles, along_contours, profiled
from fisherjax.inference.result import Fit
from fisherjax.information import observed
from fisherjax.models.model import ModelLike
from fisherjax.plot.style import COLOURS, LEVELS, axes, deviance, ellipse, legend, plain

_MOST = 36  # histograms
_COARSE, _FINE = 21, 71  # points along a side of the grids that find a region, and that draw it
_TOP = 1.7  # of a profile's axis, as a multiple of the deviance at the interval's ends


def _chosen(result: Fit, names: str | Sequence[str], count: int) -> tuple[Any, ...]:
    """Returns the solution, and the index, estimates and covariance of `count` parameters."""
    if not isinstance(result, Fit):
        raise ParameterError(f"This plot takes a result of fj.fit, not a {type(result).__name__}.")
    result._require_likelihood("This plot")
    solution = result._solved("This plot")
    if len(index := selected(names, result.names)) != count:
        raise ParameterError(f"This plot shows {count} of the parameters, but got {len(index)}.")
    covariance = np.asarray(result.covariance())[np.ix_(index, index)]
    if not np.isfinite(covariance).all():
        raise InferenceError(
            "This plot needs finite errors: choose estimates that are determined, and on no bound."
        )
    return solution, index, np.asarray(result._theta)[index], covariance


@lenient
def surface(result: Fit, names: str | Sequence[str], *, ax: Axes | None = None) -> Axes:
    """The 68% and 95% likelihood regions of two parameters, with the ellipses of their covariance.

    Any other parameters are fitted again at each point.
    """
    solution, index, centre, covariance = _chosen(result, names, 2)
    cuts = [deviance(level) for level in LEVELS]

    def spanning(lo: Any, hi: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a grid along the ellipse's axes, in errors and as values."""
        steps = np.stack(np.meshgrid(*np.linspace(lo, hi, count).T), axis=-1)
        return steps, centre + steps @ np.linalg.cholesky(covariance).T

    for reach in (4, 8, 16):
        steps, grid = spanning([-reach] * 2, [reach] * 2, _COARSE)
        coarse = profiled(solution, index, grid, 3 * cuts[-1])
        if abs(covered := steps[coarse.deviance < cuts[-1]]).max() < reach:
            break
    steps, grid = spanning(covered.min(axis=0) - reach / 6, covered.max(axis=0) + reach / 6, _FINE)
    found = along_contours(solution, index, grid, _interpolated(coarse, reach, steps), cuts)
    ax, (x, y), colour = axes(ax), np.moveaxis(grid, -1, 0), COLOURS[0]
    # The root of the deviance is close to a cone, which interpolates well.
    root, edges = np.sqrt(np.maximum(found, 0)), np.sqrt([0, *cuts])
    fills = [to_rgba(colour, 0.55), to_rgba(colour, 0.22)]
    ax.contourf(x, y, root, edges, colors=fills)
    dashed: dict[str, Any] = {"color": COLOURS[1], "linestyle": "--"}
    for level in LEVELS:
        ax.add_artist(ellipse(centre, covariance, level, fill=False, **dashed))
    ax.plot(*centre, "k+")
    half_width: np.ndarray = edges[-1] * np.diag(covariance) ** 0.5
    enclosed: np.ndarray = grid[found < cuts[-1]]
    corners: list[np.ndarray] = [centre - half_width, centre + half_width]
    inside = np.vstack([enclosed, *corners])
    lo, hi = inside.min(axis=0), inside.max(axis=0)
    lo, hi = lo - 0.12 * (hi - lo), hi + [0.12, 0.3] * (hi - lo)
    first, second = (plain(result.names[i]) for i in index)
    ax.set(xlim=(lo[0], hi[0]), ylim=(lo[1], hi[1]), xlabel=first, ylabel=second)
    handles = Patch(facecolor=fills[0]), Line2D([], [], **dashed)
    texts = ["likelihood, 68% and 95%", "Fisher"]
    legend(ax, handles, texts, loc="upper center", ncols=2, fontsize=9)
    return ax


def _interpolated(coarse: Profiles, reach: float, steps: np.ndarray) -> Profiles:
    """Returns its values at `steps`, given that it spans `reach` each way. Beyond, they are NaN."""
    ticks = np.linspace(-reach, reach, _COARSE)

    def bilinear(values: np.ndarray) -> np.ndarray:  # SciPy's takes as long to import as to plot
        for axis, at in enumerate((steps[:, 0, 1], steps[0, :, 0])):
            along = partial(np.interp, at, ticks, left=np.nan, right=np.nan)
            values = np.apply_along_axis(along, axis, values)
        return values

    return Profiles(bilinear(np.sqrt(np.maximum(coarse.deviance, 0))) ** 2, bilinear(coarse.fits))


@lenient
def profile(result: Fit, name: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """The profile deviance of one parameter, beside the parabola of its standard error.

    Where each crosses the horizontal line are the ends of the profile and of the Wald interval.
    """
    solution, index, (centre,), ((variance,),) = _chosen(result, name, 1)
    cut, error = quantile(level) ** 2, math.sqrt(variance)
    steps = np.sqrt(cut) * np.sinh(np.linspace(-2.5, 2.5, 121))
    x = centre + error * steps
    found = profiled(solution, index, x[:, None], 3 * cut).deviance
    shown = x[(found < _TOP * cut) | (steps**2 < _TOP * cut)]
    ax = axes(ax)
    lines = [
        *ax.plot(x, found, color=COLOURS[0]),
        *ax.plot(x, steps**2, "--", color=COLOURS[1]),
        ax.axhline(cut, color="0.4", linestyle=":", linewidth=1),
    ]
    ax.set(xlim=(shown[0], shown[-1]), ylim=(0, _TOP * cut), xlabel=plain(result.names[index[0]]))
    ax.set_ylabel("−2 Δ log-likelihood")
    texts = ["profile", "quadratic", f"{100 * level:g}%"]
    legend(ax, lines, texts, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=9)
    return ax


@lenient
def scores(
    model: ModelLike,
    params: PyTree,
    y: PyTree,
    x: PyTree = None,
    *,
    names: str | Sequence[str] | None = None,
    fig: Figure | None = None,
) -> Figure:
    """A histogram of each parameter's scores, for up to 36. Their variance is its information."""
    S = np.asarray(observed.scores(model, params, y, x))
    known = ravel(params, np.dtype(float))[1].names
    index = range(len(known)) if names is None else selected(names, known).tolist()
    if len(index) > _MOST:
        raise ParameterError(f"scores shows up to {_MOST} parameters. Choose them with names=.")
    columns = len(index) if len(index) < 4 else math.ceil(len(index) ** 0.5)
    rows = -(-len(index) // columns)
    fig = fig or plt.figure(figsize=(0.4 + 2.5 * columns, 0.2 + 2.1 * rows), layout="constrained")
    for place, i in enumerate(index):
        ax = fig.add_subplot(rows, columns, place + 1, xlabel=f"score of {plain(known[i])}")
        ax.hist(S[:, i], int(np.clip(len(S) ** 0.5, 8, 50)), color=COLOURS[0], alpha=0.7)
        ax.axvline(0, color="0.2", linewidth=0.8)
        ax.set_title(f"mean {S[:, i].mean():.2g}, variance {S[:, i].var():.3g}", fontsize=9)
        ax.set_ylabel("observations" if place % columns == 0 else "")
        ax.ticklabel_format(scilimits=(-3, 4))
        ax.locator_params(nbins=4)
    return fig
