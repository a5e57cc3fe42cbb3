"""When a search ends, and whether it has found a minimum.

No test depends on the units of a parameter. A decrement is compared with the size of one
observation's term, so a sum of squares in small units is not taken for a flat function.
"""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expansion, observation_size
from fisherjax.core.optimise.outcome import Status
from fisherjax.core.optimise.step import Proposal, natural_units, resolution
from fisherjax.core.runtime.arrays import Array, namespace


class Trend(NamedTuple):
    """What the steps so far have shown."""

    units: Any  # the natural ones, at this point
    first: Any  # the natural units at the start
    widest: Any  # the greatest so far
    stride: Any  # the length of the last step, in those
    contraction: Any  # the factor by which it cut the decrement, if it was Newton's
    drift: Any  # how many Newton steps in a row were hardly shorter than the one before
    adrift: Any  # whether that went on while almost nothing was gained
    idle: Any  # how many steps in a row left the decrement as it was, against their promise


def followed(
    trend: Trend, step: Array, here: Expansion, taken: Proposal, next_: Proposal, effort: Effort
) -> Trend:
    """Returns `trend` after the `step` that was `taken` to `here`."""
    xp, eps, units = namespace(step), float(np.finfo(step.dtype).eps), natural_units(here)
    contraction = xp.where(taken.is_newton, next_.decrement / taken.decrement, np.inf)
    widest = xp.maximum(trend.widest, units)
    stride = xp.linalg.norm(widest * step)
    # Under separation, each step is as long as the last, and gains a fixed share of what is left.
    drift = xp.where((stride > 0.85 * trend.stride) & (contraction < 0.9), trend.drift + 1, 0)
    faint = (next_.decrement < 1e-3 * observation_size(here, effort)) | (
        here.magnitude < 1e-3 * effort.weight
    )
    recovers = (contraction < 1e-3) & (next_.least > eps**0.75)
    adrift = ((drift >= 4) & faint) | (trend.adrift & ~recovers)
    # The decrement should fall by twice the gain. A gradient that is rounded coarsely stays put.
    is_level = abs(taken.decrement - next_.decrement) < 0.2 * taken.gain
    is_idle = xp.where(taken.is_newton, (contraction > 0.9) & (contraction < np.inf), is_level)
    idle = xp.where(is_idle, trend.idle + 1, 0)
    first = xp.where(trend.first > 0, trend.first, units)
    return Trend(units, first, widest, stride, contraction, drift, adrift, idle)


def vanished(trend: Trend, box: Box) -> Array:
    """Which free parameters had an effect, and now have none at all."""
    return (trend.units == 0) & (trend.widest > 0) & (box.lo < box.hi)


def verdict(
    theta: Array,
    here: Expansion,
    box: Box,
    next_: Proposal,
    trend: Trend,
    stuck: Any,
    effort: Effort,
) -> Any:
    """The `Status` at `theta`. It is `stuck` if not even the shortest step gains anything."""
    xp, eps = namespace(theta), float(np.finfo(theta.dtype).eps)
    decrement, unit, noise = (
        next_.decrement,
        observation_size(here, effort),
        resolution(theta, here) ** 2,
    )

    # Newton's method squares the error, so the contraction is also the share by which the matrix
    # would change in one more step. A rank is only as sure as the remaining gradient is small.
    is_regular = next_.least > 100 * xp.sqrt(decrement / unit / effort.count) + eps**0.75
    sharp = is_regular & (trend.contraction <= eps**0.5) & (decrement <= eps**0.45 * unit)
    exact = decrement <= xp.maximum(xp.minimum(noise, unit / 100), effort.enough * unit)
    is_close = decrement <= xp.maximum(eps**0.375 * unit, xp.minimum(100 * noise, unit / 100))
    settled = (sharp | exact | (is_close & (stuck | (trend.idle >= 2)))) & ~next_.at_saddle

    # Stop before rounding makes the end of a slope look like a minimum.
    nothing_left = (decrement > here.magnitude / 10) & (here.magnitude < eps**0.6 * effort.weight)
    # If nothing else holds it, the search may as well go on to a bound.
    nothing_left &= ~(xp.isfinite(box.ahead(next_.theta - theta)) & (next_.theta != theta)).any()
    levelled = (
        decrement < eps**0.55 * unit + eps**0.625 * here.magnitude + 5 * here.rounding
    ) | nothing_left
    on_plateau = vanished(trend, box).any() & box.is_clear(theta) & effort.smooth
    soars = (trend.units > trend.first * eps**-0.4).any()
    verdicts = {
        Status.DIVERGING: (levelled & (trend.drift >= 4))
        | ((trend.adrift | on_plateau) & (settled | stuck)),
        Status.CONVERGED: settled,
        Status.UNBOUNDED: (here.value < -(eps**-2)) | (soars & (stuck | (noise > 1e3 * unit))),
        Status.SADDLE: stuck & next_.at_saddle,
        Status.STALLED: stuck,
    }
    status = xp.asarray(Status.GOING)
    for found, applies in reversed(verdicts.items()):
        status = xp.where(applies, found, status)
    return status
