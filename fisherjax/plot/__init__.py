"""Figures for forecasts and fits. Each function takes and returns Matplotlib axes or a figure."""

from fisherjax.errors import missing_extra

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise missing_extra("fj.plot", "matplotlib", "plot") from error

from fisherjax.plot.likelihood import profile, scores, surface
from fisherjax.plot.sensitivity import design
from fisherjax.plot.triangle import corner

__all__ = ["corner", "design", "profile", "scores", "surface"]
