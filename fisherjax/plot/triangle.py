"""The triangle plot: every pair of parameters, with the others marginalised."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fisherjax.core.inputs.names import selected
from fisherjax.core.linalg.inverse import invert
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import MatrixError, ParameterError
from fisherjax.inference.result import Fit
from fisherjax.matrix.fisher import Fisher
from fisherjax.plot.style import COLOURS, LEVELS, caption, ellipse, legend

_MOST = 30  # parameters
_REACH = 3.2  # standard errors


class _Forecast(NamedTuple):
    F: Fisher  # of those of the shown parameters that it has
    stderr: dict[str, float]
    values: dict[str, float]
    colour: str


@lenient
def corner(
    forecasts: Fisher | Fit | Sequence[Fisher | Fit] | Mapping[str, Fisher | Fit],
    names: str | Sequence[str] | None = None,
    *,
    labels: Sequence[str] | None = None,
    levels: Sequence[float] = LEVELS,
    fig: Figure | None = None,
) -> Figure:
    """Confidence ellipses for each pair of parameters, and the density of each alone.

    A direction that a forecast cannot determine shows as a band.

    Args:
        forecasts: One or more, or a dict whose keys make the legend.
        names: The parameters to show, up to 30. By default, all that the forecasts share.
        labels: For the legend.
        levels: The probability in each ellipse.
        fig: An empty figure to draw on.
    """
    if isinstance(forecasts, Mapping):
        labels, forecasts = labels or list(forecasts), list(forecasts.values())
    levels = np.ravel(levels).tolist()
    given = [forecasts] if isinstance(forecasts, Fisher | Fit) else list(forecasts)
    fishers = [F.fisher if isinstance(F, Fit) else F for F in given]
    if not fishers or not all(isinstance(F, Fisher) and F.matrix.ndim == 2 for F in fishers):
        raise MatrixError(
            "corner takes Fisher matrices or fits, and no batch: fj.plot.corner([F, G])."
        )
    if (labels is not None and len(labels) != len(fishers)) or not all(0 < v < 1 for v in levels):
        raise ParameterError(
            "corner needs one label for each forecast, and levels between 0 and 1."
        )
    shown = _shown(fishers, names)
    parts = [_forecast(F, shown, COLOURS[i % len(COLOURS)]) for i, F in enumerate(fishers)]
    latex = {name: label for F in reversed(fishers) for name, label in F.labels.items()}
    centres = {name: value for part in reversed(parts) for name, value in part.values.items()}
    limits = {name: _limits(name, parts, centres.get(name, 0)) for name in shown}
    captions = {name: ("" if name in centres else "Δ ") + caption(name, latex) for name in shown}

    p = len(shown)
    side = 1.0 + p * (1.7 if p < 4 else 1.25 if p < 7 else 1.0) + 0.8 * (p == 1)
    fig = fig or plt.figure(figsize=(side, side))
    grid = fig.add_gridspec(p, p, wspace=0, hspace=0)
    for row, y in enumerate(shown):
        for column, x in enumerate(shown[: row + 1]):
            ax = fig.add_subplot(grid[row, column], xlim=limits[x])
            if row == column:
                _densities(ax, x, parts, centres)
            else:
                ax.set_ylim(limits[y])
                _ellipses(ax, (x, y), parts, centres, levels)
            below = captions[x] if row == p - 1 else None
            _decorate(ax, below, captions[y] if column == 0 < row else None, p)
    fig.align_labels()
    if labels is not None:
        handles = [Patch(facecolor=to_rgba(f.colour, 0.55), edgecolor=f.colour) for f in parts]
        legend(fig, handles, labels, loc="upper right", fontsize=9 + 0.6 * min(p, 10))
    fig.tight_layout(pad=0.5, h_pad=0, w_pad=0)
    return fig


def _shown(fishers: list[Fisher], names: str | Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(name for F in fishers for name in F.names))
    if names is None:
        shared = set.intersection(*(set(F.names) for F in fishers))
        shown = [name for name in known if name in shared]
    else:
        shown = [known[i] for i in selected(names, known)]
    if not 0 < len(shown) <= _MOST or any(set(shown).isdisjoint(F.names) for F in fishers):
        raise ParameterError(
            f"corner shows 1 to {_MOST} parameters, with some of each forecast's, but would show "
            f"{len(shown):,}. Choose them with names=."
        )
    return shown


def _forecast(F: Fisher, shown: list[str], colour: str) -> _Forecast:
    F = F.marginal([name for name in shown if name in F.names])
    inverse, values = F._inverse(), np.asarray(F._at.values).tolist()
    known = {name: v for name, v in zip(F.names, values, strict=False) if name not in F._at.missing}
    return _Forecast(F, dict(zip(F.names, inverse.stderr().tolist(), strict=True)), known, colour)


def _limits(name: str, parts: list[_Forecast], centre: float) -> tuple[float, float]:
    ends = [
        part.values.get(name, centre) + side * _REACH * part.stderr[name]
        for part in parts
        for side in (-1, 1)
        if part.stderr.get(name, np.inf) < np.inf
    ]
    if not ends:  # then show a few widths of the narrowest band
        fishers = [part.F for part in parts if name in part.stderr]
        most = max(float(F.matrix[(i := F.names.index(name)), i]) for F in fishers)
        reach = 3 * _REACH * most**-0.5 if most > 0 else max(abs(centre), 1)
        ends = [centre - reach, centre + reach]
    return min(ends), max(ends)


def _densities(ax: Axes, name: str, parts: list[_Forecast], centres: dict[str, float]) -> None:
    for part in (part for part in parts if name in part.stderr):
        centre, error = part.values.get(name, centres.get(name, 0)), part.stderr[name]
        near = centre + np.linspace(-5, 5, 201) * (error if error < np.inf else 0)
        x = np.sort(np.append(near, ax.get_xlim()))
        ax.plot(x, np.exp(-(((x - centre) / error) ** 2) / 2), color=part.colour, linewidth=1.3)
    ax.set(ylim=(0, 1.1), yticks=[])


def _ellipses(
    ax: Axes,
    pair: tuple[str, str],
    parts: list[_Forecast],
    centres: dict[str, float],
    levels: Sequence[float],
) -> None:
    spans, drawn = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1), []
    for part in (part for part in parts if part.stderr.keys() >= set(pair)):
        # A prior far wider than the panel turns an endless band into an ellipse.
        wide = {n: 100 * s for n, s in zip(pair, spans, strict=True) if part.stderr[n] == np.inf}
        covariance = np.asarray(invert(part.F.marginal(pair).with_prior(wide).matrix).generalised)
        drawn.append((np.linalg.det(covariance), covariance, part))
    for _, covariance, part in sorted(drawn, key=lambda item: -item[0]):  # the smallest on top
        centre = [part.values.get(name, centres.get(name, 0)) for name in pair]
        for level in sorted(levels, reverse=True):
            fill = to_rgba(part.colour, 0.22 if level == max(levels) else 0.45)
            style: dict[str, Any] = {"facecolor": fill, "edgecolor": part.colour, "linewidth": 0.7}
            ax.add_artist(ellipse(centre, covariance, level, **style))


def _decorate(ax: Axes, below: str | None, beside: str | None, p: int) -> None:
    ax.tick_params(direction="in", top=True, right=True, length=2.5)
    ax.tick_params(labelsize=8 + 0.15 * min(p, 10))
    ax.tick_params(labelbottom=below is not None, labelleft=beside is not None)
    for axis, text in ((ax.xaxis, below), (ax.yaxis, beside)):
        lo, hi = axis.get_view_interval()
        if len(axis.get_ticklocs()):
            # Clear of the corners, where the labels of two panels would meet.
            inner = lo + 0.1 * (hi - lo), hi - 0.1 * (hi - lo)
            ticks = MaxNLocator(3, steps=[1, 2, 4, 5, 10], min_n_ticks=2).tick_values(*inner)
            ticks = [t for t in ticks if inner[0] <= t <= inner[1]]
            axis.set_ticks(ticks)
            axis.set_major_formatter(_in_full(ticks))
        if text is not None:
            axis.set_label_text(text, fontsize=11 + 0.3 * min(p, 10))
    texts = ax.xaxis.get_major_formatter().format_ticks(list(ax.get_xticks()))
    ax.tick_params(axis="x", labelrotation=45 if p > 3 or max(map(len, texts)) > 6 else 0)


def _in_full(ticks: list[float]) -> FuncFormatter:
    """Returns a format with a power of ten on each tick, as an offset would hit a neighbour."""
    largest = max(map(abs, ticks))
    power = int(np.floor(np.log10(largest))) if not 1e-3 <= largest < 1e5 else 0
    decimals = max(0, power - int(np.floor(np.log10(ticks[1] - ticks[0]) + 1e-6)))

    def text(value: float, _: object) -> str:
        digits = f"{value / 10.0**power:z.{decimals}f}"
        return (f"{digits}e{power}" if power and float(digits) else digits).replace("-", "−")

    return FuncFormatter(text)
