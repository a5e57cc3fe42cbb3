"""What the figures share: colours, labels and ellipses."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.legend import Legend
from matplotlib.mathtext import MathTextParser
from matplotlib.patches import Ellipse

# Okabe and Ito's, which readers with any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LEVELS = (0.68, 0.95)


def axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(4.2, 3.4), layout="constrained")[1]


def deviance(level: float) -> float:
    """Returns the deviance at the edge of a confidence region in two parameters."""
    return -2 * math.log1p(-level)


def caption(name: str, labels: Mapping[str, str]) -> str:
    """Returns the LaTeX label if Matplotlib can set it, and otherwise the name, as plain text."""
    if name in labels:
        formula = f"${labels[name].strip('$')}$"
        with suppress(ValueError):
            MathTextParser("path").parse(formula)
            return formula
    return plain(name)


def plain(text: str) -> str:
    return str(text).replace("$", r"\$")


def legend(
    parent: Axes | FigureBase, handles: Sequence[Artist], names: Sequence[str], **options: Any
) -> Legend:
    # The texts are set afterwards, since a legend may skip one that starts with an underscore.
    made = parent.legend(handles, ["text"] * len(handles), frameon=False, **options)
    for text, name in zip(made.get_texts(), names, strict=True):
        text.set_text(plain(name))
    return made


def ellipse(centre: Any, covariance: np.ndarray, level: float, **style: Any) -> Ellipse:
    (a, b), (_, c) = deviance(level) * covariance
    major = (a + c) / 2 + math.hypot((a - c) / 2, b)
    minor = max(a * c - b * b, 0) / major  # a difference would vanish if the units are far apart
    angle = math.degrees(math.atan2(2 * b, abs(a - c)) / 2)
    long, short = 2 * math.sqrt(major), 2 * math.sqrt(minor)
    width, height, angle = (long, short, angle) if a >= c else (short, long, -angle)
    return Ellipse((centre[0], centre[1]), width, height, angle=angle, **style)
