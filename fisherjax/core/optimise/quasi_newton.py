"""BFGS with a weak Wolfe search, for a minimum at a kink or a function without a Hessian.

At a kink the inverse Hessian shrinks to zero across it, and the steps run along it (Lewis and
Overton). No gradient vanishes there, so the evidence is that two runs end at the same value.
"""

from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import eigh, inv
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Expansion, observation_size
from fisherjax.core.optimise.outcome import Outcome, Status, unevaluated
from fisherjax.core.optimise.step import natural_units, resolution
from fisherjax.core.optimise.tolerances import (
    DEFINITE_POWER,
    SUFFICIENT_DECREASE,
    SUM_POWER,
    epsilon,
    is_unbounded,
)
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import either, loop, when

_RUNS = 8  # at most, of which two must agree
_NUDGE = 0.1  # standard errors, from the best point to the start of the next run
_WOLFE = 0.9  # the share of its slope that a step may leave, or else it was too short
_LEVEL_POWER = 0.5  # a decrement, or a gap between two runs, that is none: in observations
_BELOW_NOISE = 100  # a gain so many times smaller than the noise of the value is none either
_NEAR = 1e-5  # the decrement at which an approach ends, in observations
_APPROACH_STEPS = 8  # for each parameter, after which Newton's method would have been cheaper
_RIDGE_POWER = 0.85  # added to a unit diagonal, so that singular scores have an inverse


class _Descent(NamedTuple):
    found: Outcome
    inverse: Array
    direction: Array
    bracket: Array  # a length that was too short, the next to try, and one that was too long
    turned: Array  # whether the last step that was too long ended on a rising slope


def quasi_newton(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the best end of a few runs. The matrix of `expand` is the scores' outer products."""
    xp, eps = namespace(start), epsilon(start)

    def again(state: tuple[Array, Array, Outcome]) -> tuple[Array, Array, Outcome]:
        runs, _, best = state
        units = natural_units(best.at)
        angles = xp.asarray((runs + 1) * np.arange(1, len(start) + 1) ** 1.5, start.dtype)
        # Small residuals make the scores small, and the standard errors that they imply too large.
        reach = _NUDGE * observation_size(best.at, effort) / effort.weight / units
        reach = xp.fmin(reach, _step_limit(best.theta, effort, units) / 100)
        nudged = best.theta + (runs > 0) * xp.cos(angles) * reach
        new = _run(expand, xp.clip(nudged, *box), box, effort)
        rounding = 8 * resolution(new.theta, new.at) * xp.sqrt(new.at.magnitude)
        margin = eps**_LEVEL_POWER * effort.weight + eps**SUM_POWER * new.at.magnitude
        margin = margin + rounding + effort.noise
        agree = new.converged & best.converged & (abs(new.at.value - best.at.value) <= margin)
        better = new.at.value < best.at.value + xp.where(best.converged | ~new.converged, 0, margin)
        best = either(better | (runs == 0), new, best)._replace(steps=best.steps + new.steps)
        return runs + 1, agree | (best.status == Status.BAD_START), best

    runs, agreed, best = xp.asarray(0), xp.asarray(False), unevaluated(start)
    runs, agreed, best = loop(lambda s: ~s[1] & (s[0] < _RUNS), again, (runs, agreed, best))
    return best._replace(status=xp.where(best.converged & ~agreed, Status.STALLED, best.status))


def approach(slopes: Expand, guide: Expansion, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns a point from which Newton's method needs two steps, if the outcome is `converged`.

    It runs on the host, and takes its first step by the matrix of `guide`. If that is singular, as
    when a sample lacks a rare kind of row, the step could land where a slope has died away.
    """
    free, units = np.asarray(box.lo < box.hi), natural_units(guide)
    scaled = np.nan_to_num(guide.matrix / units / units[:, None])[np.ix_(free, free)]
    if not free.any() or abs(np.linalg.eigvalsh(scaled)).min() < epsilon(start) ** DEFINITE_POWER:
        return unevaluated(start)
    matrix, steps = positive_matrix(guide), min(effort.steps, _APPROACH_STEPS)
    effort = effort._replace(enough=_NEAR, steps=steps)
    return _run(lambda theta: slopes(theta)._replace(matrix=matrix), start, box, effort)


def positive_matrix(at: Expansion) -> Array:
    """Returns its matrix with negative curvature turned positive."""
    xp, units = namespace(at), natural_units(at)
    units = xp.where(units > 0, units, 1)
    values, vectors = eigh(xp.nan_to_num(at.matrix / units / units[:, None]))
    return units[:, None] * (vectors * abs(values)) @ vectors.T * units


def _step_limit(theta: Array, effort: Effort, units: Array) -> Array:
    """Returns a limit on a first step: inf, unless the scores are too few or small for a scale."""
    xp, has_scale = namespace(theta), (effort.count > 2 * len(theta)) & (units > 0)
    return xp.where(has_scale, np.inf, xp.maximum(abs(theta), 1))


def _first_inverse(at: Expansion, free: Array) -> Array:
    xp, units = namespace(at), natural_units(at)
    scale = free / xp.where(units > 0, units, 1)
    ridge = np.finfo(units.dtype).eps ** _RIDGE_POWER * xp.eye(len(units), dtype=units.dtype)
    return scale * inv(scale * at.matrix * scale[:, None] + ridge) * scale[:, None]


def _run(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the end of one run. Each pass of its loop tries one length along the direction."""
    xp, eps = namespace(start), epsilon(start)
    whole = xp.asarray([0, 1, np.inf], start.dtype)

    def advance(run: _Descent) -> _Descent:
        theta, here, _, steps, heading, wall, *rest = run.found
        short, length, long = run.bracket
        target = theta + length * run.direction
        new = expand(trial := xp.clip(target, *box))
        step, begins = trial - theta, steps == 0
        slope, new_slope = here.gradient @ step, new.gradient @ step
        failed = new.fails_after(here)
        required = here.value + SUFFICIENT_DECREASE * xp.minimum(slope, 0)
        falls = ~failed & (new.value + new.error_after(here) < required)
        taken = falls & ((new_slope >= _WOLFE * slope) | (trial != target).any())
        turned = xp.where(falls, run.turned, ~failed & (new_slope > 0))
        wall = xp.where(falls, wall, xp.where(failed, trial, np.nan))

        free = ~box.blocks(trial, -new.gradient)
        change = (new.gradient - here.gradient) * free
        bend, pull = step @ change, run.inverse @ change
        half = xp.outer(step, (1 + change @ pull / bend) * step / 2 - pull) / bend
        inverse = xp.where(taken & (bend > 0), run.inverse + half + half.T, run.inverse)
        inverse = when(begins & falls, lambda: _first_inverse(new, box.lo < box.hi), inverse)
        direction = xp.where(taken, -(inverse @ (free * new.gradient)) * free, run.direction)
        theta, here = either(taken, (trial, new), (theta, here))

        short, long = xp.where(falls, length, short), xp.where(falls, long, length)
        length = xp.where(long < np.inf, (short + long) / 2, 2 * short)
        limit = _step_limit(theta, effort, natural_units(here))
        shrinkage = xp.minimum(1, 1 / abs(direction / limit).max())
        inverse, direction = (xp.where(begins, shrinkage * v, v) for v in (inverse, direction))
        bracket = xp.where(taken, whole, xp.stack([short, length, long]))
        promised = abs(here.gradient @ direction)
        at_stake = promised * xp.where(taken, 1, long - short)
        ends = at_stake <= resolution(theta, here) * xp.sqrt(here.magnitude)
        at_kink = turned | (promised < effort.noise / _BELOW_NOISE)
        status = xp.where(ends, xp.where(at_kink, Status.KINK, Status.STALLED), Status.GOING)
        is_near = taken & (promised < effort.enough * observation_size(here, effort))
        status = xp.where(is_near, Status.CONVERGED, status)
        status = xp.where(begins & ~falls, Status.BAD_START, status)
        status = xp.where(is_unbounded(theta, here), Status.UNBOUNDED, status)
        heading = xp.where(taken, natural_units(here) * step, heading)
        found = Outcome(theta, here, status, steps + 1, heading, wall, *rest)
        return _Descent(found, inverse, direction, bracket, turned)

    def going(run: _Descent) -> Array:
        return (run.found.status == Status.GOING) & (run.found.steps < effort.steps * len(start))

    found = unevaluated(start)
    first = _Descent(found, found.at.matrix, found.heading, whole, xp.asarray(False))
    found = loop(going, advance, first).found
    gradient = found.at.gradient
    decrement = gradient @ _first_inverse(found.at, ~box.blocks(found.theta, -gradient)) @ gradient
    is_level = decrement <= eps**_LEVEL_POWER * effort.weight + effort.noise / _BELOW_NOISE
    is_level &= found.at.value < np.inf
    return found._replace(status=xp.where(is_level, Status.CONVERGED, found.status))
