"""The trust-region search for a minimum."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Expansion
from fisherjax.core.optimise.outcome import Outcome, Status, unevaluated
from fisherjax.core.optimise.step import Proposal, natural_units, propose, resolution
from fisherjax.core.optimise.stopping import Trend, status_at, updated_trend, vanished
from fisherjax.core.optimise.tolerances import SAFETY, SUFFICIENT_DECREASE
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import briefly_when, either, loop

# Ratios of the actual gain to the predicted one. The radius doubles, halves or is quartered.
_GOOD, _POOR, _VERY_POOR = 0.75, 0.25, -100
_TOO_GOOD = 10  # a ratio that is put down to rounding error, if the step lands on a bound
_CREDIBLE = 1e6  # the most curvature on a bound, as a multiple of what the search has seen
_MEMORY = 0.95  # of the metric. It forgets slowly, or a parameter runs off to where it is idle


class _TrustRegion(NamedTuple):
    found: Outcome
    proposal: Proposal  # the step to try next
    metric: Array  # the scale of each parameter in the length of a step
    radius: Array
    trend: Trend


def newton(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the end of the search. Its first step has length 0, and evaluates the start."""
    xp, found = namespace(start), unevaluated(start)
    zeros, zero, none, no = found.heading, found.heading[0], found.steps, xp.asarray(False)
    proposal = Proposal(start, zero + 1, zero, no, zero + np.inf, zero, no)

    def advance(search: _TrustRegion) -> _TrustRegion:
        return _advance(search, expand(search.proposal.theta), box, effort)

    def going(search: _TrustRegion) -> Array:
        return (search.found.status == Status.GOING) & (search.found.steps <= effort.steps)

    trend = Trend(zeros, zeros, zeros, zero + np.inf, zero + np.inf, none, no, none)
    return loop(going, advance, _TrustRegion(found, proposal, zeros, zero, trend)).found


def _capped(new: Expansion, on_bound: Array, metric: Array) -> Expansion:
    """Returns `new` with no more curvature on a bound than the steps or the gradient suggest."""
    xp = namespace(new)
    most = xp.maximum(metric, abs(new.gradient) / xp.sqrt(new.magnitude)) ** 2
    exceeds = on_bound & (abs(xp.diagonal(new.matrix)) > _CREDIBLE * most) & (most > 0)
    return new._replace(matrix=xp.where(exceeds | exceeds[:, None], xp.diag(most), new.matrix))


def _advance(search: _TrustRegion, new: Expansion, box: Box, effort: Effort) -> _TrustRegion:
    """Returns the search after it takes or refuses its proposal, where the function is `new`."""
    (theta, here, _, steps, heading, wall, *rest), tried = search.found, search.proposal
    xp, step = namespace(theta), tried.theta - theta

    # Where rounding hides the gain in the values, the gradients still show it.
    gain, by_gradients = here.value - new.value, -(here.gradient + new.gradient) @ step / 2
    rounding = resolution(theta, here) * xp.sqrt(here.magnitude)
    noise = SAFETY * rounding + here.rounding + effort.noise
    gain = xp.where(abs(gain - by_gradients) <= noise, by_gradients, gain)
    gain -= new.error_after(here)
    failed = new.fails_after(here)
    ratio = xp.where(failed | ~(tried.gain > 0), -np.inf, gain / tried.gain)
    # On a bound, a function may be all rounding error: in its value, or only in its curvature.
    lands = box.touches(tried.theta)
    ratio = xp.where((lands & (step != 0)).any() & (ratio > _TOO_GOOD), 0, ratio)
    capped = partial(_capped, new, lands & (box.lo < box.hi), search.metric)
    new, taken = briefly_when(lands.any(), capped, new), ratio > SUFFICIENT_DECREASE
    theta, here = either(taken, (tried.theta, new), (theta, here))
    wall = xp.where(taken, wall, xp.where(failed, tried.theta, np.nan))

    units = natural_units(here)
    metric = xp.where(taken, xp.maximum(units, _MEMORY * search.metric), search.metric)
    radius = xp.where(ratio > _GOOD, xp.maximum(search.radius, 2 * tried.length), search.radius)
    radius = xp.where(ratio < _POOR, tried.length / 2, radius)
    radius = xp.where(ratio < _VERY_POOR, tried.length / 4, radius)
    size, room = xp.linalg.norm(units * theta), xp.sqrt(2 * here.magnitude)
    first_radius = xp.where(size > 0, xp.maximum(size, room / 100), room + 1)
    radius = xp.where(steps == 0, first_radius, radius)
    proposal = propose(theta, here, box, metric, radius)

    stuck = ~taken & ((tried.gain <= rounding) | (proposal.theta == theta).all())
    trend = updated_trend(search.trend, step, here, tried, proposal, effort)
    trend = either(taken, trend, search.trend)
    status = status_at(theta, here, box, proposal, trend, stuck, effort)
    is_bad_start = (steps == 0) & ~taken
    status = xp.where(is_bad_start, Status.BAD_START, status)
    value = xp.where(is_bad_start & xp.isfinite(new.value), new.value, here.value)
    heading = xp.where(taken & ((trend.drift > 0) | ~trend.diverging), trend.widest * step, heading)
    gone = vanished(trend, box)
    heading = xp.where(gone.any() & ~trend.diverging, gone * xp.sign(theta), heading)

    # The last step is too short to change the matrix, and needs no pass over the data.
    last = (status == Status.CONVERGED) & proposal.is_newton
    theta = xp.where(last, proposal.theta, theta)
    here = here._replace(value=xp.where(last, value - proposal.gain, value))
    found = Outcome(theta, here, status, steps + 1, heading, wall, *rest)
    return _TrustRegion(found, proposal, metric, radius, trend)
