"""A design on its sensitivity function: the picture of the equivalence theorem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fisherjax.core.inputs.names import selected
from fisherjax.core.runtime.settings import lenient
from fisherjax.design.result import Design
from fisherjax.design.spaces import coordinates
from fisherjax.errors import DesignError
from fisherjax.plot.style import COLOURS, axes, plain

_BINS = 60


@lenient
def design(d: Design, names: str | Sequence[str] | None = None, *, ax: Axes | None = None) -> Axes:
    """The sensitivity function, with a marker for each support point whose area is its weight.

    An approximate design is optimal if the function is nowhere above 1.

    Args:
        d: A result of `fj.design.optimize`.
        names: One coordinate of x for a curve, or two for a map. By default, the first two that
            vary. The function is shown at its highest over the others.
        ax: Where to draw.
    """
    if not isinstance(d, Design):
        raise DesignError(
            f"This plot takes a result of fj.design.optimize, not a {type(d).__name__}."
        )
    space = d._study.source.space
    labels, checked = coordinates(space, d._checked)
    varying = np.flatnonzero(np.ptp(checked, axis=0) > 0)
    shown = (varying[:2] if len(varying) else [0]) if names is None else selected(names, labels)
    if len(shown) not in (1, 2):
        raise DesignError(f"This plot shows one or two coordinates, but got {len(shown)}.")
    _, points = coordinates(space, d._points)
    support, index = np.unique(points[:, shown], axis=0, return_inverse=True)
    weights, ax = np.bincount(index.ravel(), d.weights), axes(ax)
    areas = 15 + 120 * weights / weights.max()
    marks: dict[str, Any] = {"s": areas, "color": COLOURS[1], "zorder": 3, "clip_on": False}
    x, height = _highest(checked[:, shown], d.sensitivity, binned=bool(set(varying) - set(shown)))
    if len(shown) == 1:
        ax.plot(x[:, 0], height, color=COLOURS[0])
        ax.axhline(1, color="0.5", linestyle="--", linewidth=1)
        ax.scatter(support[:, 0], np.interp(support[:, 0], x[:, 0], height), **marks)
        ax.set(xlabel=plain(labels[shown[0]]), ylabel="sensitivity")
        return ax
    colours: Any
    if np.linalg.matrix_rank(x - x[0]) == 2 and np.ptp(height) > 0:
        colours = ax.tricontourf(x[:, 0], x[:, 1], height, levels=12, cmap="Blues")
    else:  # no area to fill
        colours = ax.scatter(x[:, 0], x[:, 1], c=height, cmap="Blues")
    ax.figure.colorbar(colours, ax=ax, label="sensitivity")
    ax.scatter(support[:, 0], support[:, 1], edgecolor="white", **marks)
    ax.set(xlabel=plain(labels[shown[0]]), ylabel=plain(labels[shown[1]]))
    return ax


def _highest(x: np.ndarray, height: np.ndarray, binned: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the highest point at each place, or in each bin, in the order of the places."""
    order, places = np.argsort(-height), x
    if binned:
        count = _BINS // 3 ** (x.shape[1] - 1) // 2 * 2
        places = np.round((x - x.min(axis=0)) / np.maximum(np.ptp(x, axis=0), 1e-300) * count)
    first = order[np.unique(places[order], axis=0, return_index=True)[1]]
    return x[first], height[first]
