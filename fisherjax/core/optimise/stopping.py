"""When a search ends, and whether it has found a minimum.

No test depends on the units of a parameter. A decrement is compared with the size of one
observation's term, so a sum of squares in small units is not taken for a flat function.
"""

from typing import NamedTuple

import numpy as np

from fisherjax.core.optimise import tolerances as tol
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expansion, observation_size
from fisherjax.core.optimise.outcome import Status
from fisherjax.core.optimise.step import Proposal, natural_units, resolution
from fisherjax.core.runtime.arrays import Array, namespace

_SAME_LENGTH, _DRIFT_STEPS = 0.85, 4  # so many steps, each this share of the last, are a drift
_SLOW, _FAST = 0.9, 1e-3  # contractions that show no progress, and that show a minimum after all
_FAINT = 1e-3  # of an observation: a decrement or a whole sum that leaves almost nothing to gain
_IDLE_SHARE, _IDLE_STEPS = 0.2, 2  # so many falls in the decrement, below this share of the gain
_CLOSE_POWER = 0.375  # a looser decrement, for a search that can go no further
_SWAMPED = 1e3  # noise in the decrement, in observations, at which a spike is followed no further
_LEVEL_POWER, _LEVEL_SUM_POWER = 0.55, 0.625  # where a drift ends: in observations, and of the sum
_EMPTY_POWER = 0.6  # a sum that has all but vanished, as under complete separation
_SPIKE_POWER = -0.4  # the growth of a natural unit on a spike, as when a variance goes to 0


class Trend(NamedTuple):
    """What the steps so far have shown."""

    units: Array  # the natural ones, at this point
    first: Array  # the natural units at the start
    widest: Array  # the greatest so far
    stride: Array  # the length of the last step, in those
    contraction: Array  # the factor by which it cut the decrement, if it was Newton's
    drift: Array  # how many Newton steps in a row were hardly shorter than the one before
    diverging: Array  # whether that went on while almost nothing was gained
    idle: Array  # how many steps in a row left the decrement as it was, against their promise


def updated_trend(
    trend: Trend, step: Array, here: Expansion, taken: Proposal, next_: Proposal, effort: Effort
) -> Trend:
    """Returns `trend` after the `step` that was `taken` to `here`."""
    xp, units = namespace(step), natural_units(here)
    contraction = xp.where(taken.is_newton, next_.decrement / taken.decrement, np.inf)
    widest = xp.maximum(trend.widest, units)
    stride = xp.linalg.norm(widest * step)
    # Under separation, each step is as long as the last, and gains a fixed share of what is left.
    drifts = (stride > _SAME_LENGTH * trend.stride) & (contraction < _SLOW)
    drift = xp.where(drifts, trend.drift + 1, 0)
    is_faint = next_.decrement < _FAINT * observation_size(here, effort)
    is_faint |= here.magnitude < _FAINT * effort.weight
    recovers = (contraction < _FAST) & (next_.least > tol.epsilon(step) ** tol.NULL_POWER)
    diverging = ((drift >= _DRIFT_STEPS) & is_faint) | (trend.diverging & ~recovers)
    # The decrement should fall by twice the gain. A gradient that is rounded coarsely stays put.
    is_level = xp.abs(taken.decrement - next_.decrement) < _IDLE_SHARE * taken.gain
    is_idle = xp.where(taken.is_newton, (contraction > _SLOW) & (contraction < np.inf), is_level)
    idle = xp.where(is_idle, trend.idle + 1, 0)
    first = xp.where(trend.first > 0, trend.first, units)
    return Trend(units, first, widest, stride, contraction, drift, diverging, idle)


def vanished(trend: Trend, box: Box) -> Array:
    """Returns which free parameters had an effect, and now have none at all."""
    return (trend.units == 0) & (trend.widest > 0) & (box.lo < box.hi)


def status_at(
    theta: Array, at: Expansion, box: Box, new: Proposal, trend: Trend, stuck: Array, effort: Effort
) -> Array:
    """Returns the `Status` at `theta`, given the `new` proposal. If `stuck`, no step can gain."""
    xp, eps, decrement = namespace(theta), tol.epsilon(theta), new.decrement
    unit, noise = observation_size(at, effort), resolution(theta, at) ** 2

    # Newton's method squares the error, so the contraction is also the share by which the matrix
    # would change in one more step. A rank is only as sure as the remaining gradient is small.
    unsure = tol.SAFETY * xp.sqrt(decrement / unit / effort.count) + eps**tol.NULL_POWER
    is_quadratic = (new.least > unsure) & (trend.contraction <= eps**0.5)
    sharp = is_quadratic & (decrement <= eps**tol.DECREMENT_POWER * unit)
    most = unit / 100  # a tenth of a standard error. No noise excuses a longer way to the minimum
    exact = decrement <= xp.maximum(xp.minimum(noise, most), effort.enough * unit)
    close = decrement <= xp.maximum(eps**_CLOSE_POWER * unit, xp.minimum(tol.SAFETY * noise, most))
    settled = (sharp | exact | (close & (stuck | (trend.idle >= _IDLE_STEPS)))) & ~new.at_saddle

    # Stop before rounding makes the end of a slope look like a minimum.
    is_empty = (decrement > at.magnitude / 10) & (at.magnitude < eps**_EMPTY_POWER * effort.weight)
    # If nothing else holds it, the search may as well go on to a bound.
    is_empty &= ~(xp.isfinite(box.ahead(new.theta - theta)) & (new.theta != theta)).any()
    floor = eps**_LEVEL_POWER * unit + eps**_LEVEL_SUM_POWER * at.magnitude + 5 * at.rounding
    drift_ends = ((decrement < floor) | is_empty) & (trend.drift >= _DRIFT_STEPS)
    on_plateau = vanished(trend, box).any() & box.is_clear(theta) & effort.smooth
    on_spike = (trend.units > trend.first * eps**_SPIKE_POWER).any()
    on_spike &= stuck | (noise > _SWAMPED * unit)
    cases = {
        Status.DIVERGING: drift_ends | ((trend.diverging | on_plateau) & (settled | stuck)),
        Status.CONVERGED: settled,
        Status.UNBOUNDED: tol.is_unbounded(theta, at) | on_spike,
        Status.SADDLE: stuck & new.at_saddle,
        Status.STALLED: stuck,
    }
    status = xp.asarray(Status.GOING)
    for case, applies in reversed(cases.items()):
        status = xp.where(applies, case, status)
    return status
