"""The trust-region search for a minimum."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Expansion
from fisherjax.core.optimise.outcome import Outcome, Status, unevaluated
from fisherjax.core.optimise.step import Proposal, natural_units, propose, resolution
from fisherjax.core.optimise.stopping import Trend, followed, vanished, verdict
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import briefly_when, either, loop


class _Search(NamedTuple):
    found: Outcome
    proposal: Proposal
    metric: Any
    radius: Any
    trend: Trend


def newton(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    xp, found = namespace(start), unevaluated(start)
    zeros, zero, none, no = found.heading, found.heading[0], found.steps, xp.asarray(False)
    proposal = Proposal(start, zero + 1, zero, no, zero + np.inf, zero, no)

    def advance(search: _Search) -> _Search:
        return _advance(search, expand(search.proposal.theta), box, effort)

    def going(search: _Search) -> Any:
        return (search.found.status == Status.GOING) & (search.found.steps <= effort.steps)

    trend = Trend(zeros, zeros, zeros, zero + np.inf, zero + np.inf, none, no, none)
    return loop(going, advance, _Search(found, proposal, zeros, zero, trend)).found


def _tamed(new: Expansion, on_bound: Array, metric: Array) -> Expansion:
    """With no more curvature on a bound than the steps so far, or the gradient, make credible."""
    xp = namespace(new)
    most = xp.maximum(metric, abs(new.gradient) / xp.sqrt(new.magnitude)) ** 2
    wild = on_bound & (abs(xp.diagonal(new.matrix)) > 1e6 * most) & (most > 0)
    return new._replace(matrix=xp.where(wild | wild[:, None], xp.diag(most), new.matrix))


def _advance(search: _Search, new: Expansion, box: Box, effort: Effort) -> _Search:
    (theta, here, _, steps, heading, wall, *rest), tried = search.found, search.proposal
    xp, step = namespace(theta), tried.theta - theta

    # Where rounding hides the gain in the values, the gradients still show it.
    gain, by_gradients = here.value - new.value, -(here.gradient + new.gradient) @ step / 2
    rounding = resolution(theta, here) * xp.sqrt(here.magnitude)
    noise = 100 * rounding + here.rounding + effort.noise
    gain = xp.where(abs(gain - by_gradients) <= noise, by_gradients, gain)
    gain -= new.error_after(here)
    failed = new.fails_after(here)
    ratio = xp.where(failed | ~(tried.gain > 0), -np.inf, gain / tried.gain)
    # On a bound, a function may be all rounding error: in its value, or only in its curvature.
    lands = box.touches(tried.theta)
    ratio = xp.where((lands & (step != 0)).any() & (ratio > 10), 0, ratio)
    tamed = partial(_tamed, new, lands & (box.lo < box.hi), search.metric)
    new, taken = briefly_when(lands.any(), tamed, new), ratio > 1e-4
    theta, here = either(taken, (tried.theta, new), (theta, here))
    wall = xp.where(taken, wall, xp.where(failed, tried.theta, np.nan))

    # The metric forgets slowly, so that no parameter runs off to where it has no effect.
    units = natural_units(here)
    metric = xp.where(taken, xp.maximum(units, 0.95 * search.metric), search.metric)
    radius = xp.where(ratio > 0.75, xp.maximum(search.radius, 2 * tried.length), search.radius)
    radius = xp.where(ratio < 0.25, tried.length / 2, radius)
    radius = xp.where(ratio < -100, tried.length / 4, radius)
    size, room = xp.linalg.norm(units * theta), xp.sqrt(2 * here.magnitude)
    radius = xp.where(
        steps == 0, xp.where(size > 0, xp.maximum(size, room / 100), room + 1), radius
    )
    proposal = propose(theta, here, box, metric, radius)

    stuck = ~taken & ((tried.gain <= rounding) | (proposal.theta == theta).all())
    trend = either(taken, followed(search.trend, step, here, tried, proposal, effort), search.trend)
    status = verdict(theta, here, box, proposal, trend, stuck, effort)
    is_bad_start = (steps == 0) & ~taken
    status = xp.where(is_bad_start, Status.BAD_START, status)
    here = here._replace(
        value=xp.where(is_bad_start & xp.isfinite(new.value), new.value, here.value)
    )
    heading = xp.where(taken & ((trend.drift > 0) | ~trend.adrift), trend.widest * step, heading)
    gone = vanished(trend, box)
    heading = xp.where(gone.any() & ~trend.adrift, gone * xp.sign(theta), heading)

    # The last step is too short to change the matrix, and needs no pass over the data.
    last = (status == Status.CONVERGED) & proposal.is_newton
    theta = xp.where(last, proposal.theta, theta)
    here = here._replace(value=xp.where(last, here.value - proposal.gain, here.value))
    return _Search(
        Outcome(theta, here, status, steps + 1, heading, wall, *rest),
        proposal,
        metric,
        radius,
        trend,
    )
