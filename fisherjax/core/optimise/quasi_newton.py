"""BFGS with a weak Wolfe search, for a minimum at a kink or a function without a Hessian.

At a kink the inverse Hessian shrinks to zero across it, and the steps run along it (Lewis and
Overton). No gradient vanishes there, so the evidence is that two runs end at the same value.
"""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import inv
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Expansion, observation_size
from fisherjax.core.optimise.outcome import Outcome, Status, unevaluated
from fisherjax.core.optimise.step import natural_units, resolution
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import either, loop, when

_RUNS = 8


class _Run(NamedTuple):
    found: Outcome
    inverse: Any
    direction: Any
    bracket: Any  # a length that was too short, the next to try, and one that was too long
    turned: Any  # whether the last step that was too long ended on a rising slope


def quasi_newton(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    """`expand` gives the outer products of the scores as its matrix."""
    xp, eps = namespace(start), float(np.finfo(start.dtype).eps)

    def again(state: tuple[Any, Any, Outcome]) -> tuple[Any, Any, Outcome]:
        runs, _, best = state
        units = natural_units(best.at)
        angles = xp.asarray((runs + 1) * np.arange(1, len(start) + 1) ** 1.5, start.dtype)
        # Small residuals make the scores small, and the standard errors that they imply too large.
        reach = 0.1 * observation_size(best.at, effort) / effort.weight / units
        nudge = (
            (runs > 0) * xp.cos(angles) * xp.fmin(reach, _reach(best.theta, effort, units) / 100)
        )
        new = _run(expand, xp.clip(best.theta + nudge, *box), box, effort)
        rounding = 8 * resolution(new.theta, new.at) * xp.sqrt(new.at.magnitude)
        margin = eps**0.5 * effort.weight + eps**0.75 * new.at.magnitude + rounding + effort.noise
        agree = new.converged & best.converged & (abs(new.at.value - best.at.value) <= margin)
        better = new.at.value < best.at.value + xp.where(best.converged | ~new.converged, 0, margin)
        best = either(better | (runs == 0), new, best)._replace(steps=best.steps + new.steps)
        return runs + 1, agree | (best.status == Status.BAD_START), best

    state = xp.asarray(0), xp.asarray(False), unevaluated(start)
    _, agreed, best = loop(lambda s: ~s[1] & (s[0] < _RUNS), again, state)
    return best._replace(status=xp.where(best.converged & ~agreed, Status.STALLED, best.status))


def _reach(theta: Array, effort: Effort, units: Array) -> Array:
    """A limit on a first step, where the scores are too few or too small to show the scale."""
    xp = namespace(theta)
    return xp.where(
        (effort.count > 2 * len(theta)) & (units > 0), np.inf, xp.maximum(abs(theta), 1)
    )


def _first_inverse(at: Expansion, free: Array) -> Array:
    xp, units = namespace(at), natural_units(at)
    scale = free / xp.where(units > 0, units, 1)
    ridge = np.finfo(units.dtype).eps ** 0.85 * xp.eye(len(units), dtype=units.dtype)
    return scale * inv(scale * at.matrix * scale[:, None] + ridge) * scale[:, None]


def _run(expand: Expand, start: Array, box: Box, effort: Effort) -> Outcome:
    xp, eps = namespace(start), float(np.finfo(start.dtype).eps)
    whole = xp.asarray([0, 1, np.inf], start.dtype)

    def advance(run: _Run) -> _Run:
        theta, here, _, steps, heading, wall, *rest = run.found
        short, length, long = run.bracket
        target = theta + length * run.direction
        new = expand(trial := xp.clip(target, *box))
        step, begins = trial - theta, steps == 0
        slope, new_slope = here.gradient @ step, new.gradient @ step
        failed = new.fails_after(here)
        falls = ~failed & (
            new.value + new.error_after(here) < here.value + 1e-4 * xp.minimum(slope, 0)
        )
        taken = falls & ((new_slope >= 0.9 * slope) | (trial != target).any())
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
        modest = xp.minimum(
            1, 1 / abs(direction / _reach(theta, effort, natural_units(here))).max()
        )
        inverse, direction = (xp.where(begins, modest * v, v) for v in (inverse, direction))
        bracket = xp.where(taken, whole, xp.stack([short, length, long]))
        at_stake = abs(here.gradient @ direction) * xp.where(taken, 1, long - short)
        ends = at_stake <= resolution(theta, here) * xp.sqrt(here.magnitude)
        drowned = abs(here.gradient @ direction) < effort.noise / 100
        status = xp.where(
            ends, xp.where(turned | drowned, Status.KINK, Status.STALLED), Status.GOING
        )
        status = xp.where(begins & ~falls, Status.BAD_START, status)
        status = xp.where(here.value < -(eps**-2), Status.UNBOUNDED, status)
        heading = xp.where(taken, natural_units(here) * step, heading)
        found = Outcome(theta, here, status, steps + 1, heading, wall, *rest)
        return _Run(found, inverse, direction, bracket, turned)

    def going(run: _Run) -> Any:
        return (run.found.status == Status.GOING) & (run.found.steps < effort.steps * len(start))

    found = unevaluated(start)
    found = loop(
        going, advance, _Run(found, found.at.matrix, found.heading, whole, xp.asarray(False))
    ).found
    gradient = found.at.gradient
    decrement = gradient @ _first_inverse(found.at, ~box.blocks(found.theta, -gradient)) @ gradient
    level = (decrement <= eps**0.5 * effort.weight + effort.noise / 100) & (found.at.value < np.inf)
    return found._replace(status=xp.where(level, Status.CONVERGED, found.status))
