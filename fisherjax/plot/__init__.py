"""Figures for forecasts and fits. Each function takes and returns Matplotlib axes or a figure."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("fj.plot needs Matplotlib: pip install matplotlib") from error

from fisherjax.plot.likelihood import profile, scores, surface
from fisherjax.plot.sensitivity import design
from fisherjax.plot.triangle import corner

__all__ = ["corner", "design", "profile", "scores", "surface"]
