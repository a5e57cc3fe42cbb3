"""Other starts, for a search whose end is not a plain minimum: one path is no proof."""

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Objective
from fisherjax.core.optimise.outcome import Outcome, Shape, Status, is_cut_short
from fisherjax.core.optimise.tolerances import MARGIN, is_unbounded, negligible
from fisherjax.core.runtime.arrays import Array, is_traced, namespace

_MOST = 16  # starts for which there are random numbers
_TRIES = 6  # to find a start at which the value is finite, each closer to the known point
_LOPSIDED = 0.12  # the share of the rows on one side of a knot, below which it may be stranded
_PENALTY = 1e8  # a value that is more likely a penalty than a log-likelihood
_PLACED = 4  # parameters that are tried at the landmarks
_MOVING = 1e-3  # a parameter's part in the last step, over the greatest, that puts it at fault


def is_doubtful(
    objective: Objective, found: Outcome, start: Array, box: Box, effort: Effort
) -> Array:
    """Returns whether another start may do better than `found`, through no fault of the caller."""
    is_final = (found.status == Status.NO_DERIVATIVE) | is_cut_short(found)
    is_final |= is_unbounded(start, found.at)
    # A start where only a derivative is missing, or that is on a bound, is a reasonable one.
    is_reasonable = (found.at.value < np.inf) | ~box.is_clear(start)
    is_final |= (found.status == Status.BAD_START) & ~is_reasonable
    is_redundant = (found.shapes == Shape.FLAT) & objective.is_smooth
    is_plain = found.converged & ((found.shapes == Shape.CURVED) | is_redundant).all()
    # Rows behind a guard such as `where(ok, value, -1e10)` pull on nothing.
    is_penalised = (found.at.value > _PENALTY * effort.weight) & (not objective.is_smooth)
    return ~is_final & (~is_plain | is_penalised)


def has_lost_a_part(found: Outcome, box: Box) -> Array:
    """Returns whether a limit or a bound leaves parameters idle, as a mixture's weight of 0 does.

    Many starts lead to such a point, so their agreement shows little.
    """
    return (found.shapes == Shape.IDLE).any() & (found.levels_off | ~box.is_clear(found.theta))


def is_better(new: Outcome, old: Outcome, effort: Effort) -> Array:
    """Returns whether `new` replaces `old`. A low failure is not hidden behind a higher minimum."""

    def is_answer(found: Outcome) -> Array:
        return found.converged | found.levels_off | (found.status == Status.NO_DERIVATIVE)

    def doubts(found: Outcome) -> Array:
        is_unconfirmed = found.levels_off & ~found.limits.any()
        shapes = (found.shapes != Shape.CURVED).mean() / 2
        return 3 * ~is_answer(found) + ~found.converged + shapes + is_unconfirmed

    # Between two ends at the same value, the one with fewer doubts wins.
    slack = MARGIN * namespace(new).maximum(negligible(new.at, effort), old.at.rounding)
    slack = slack * namespace(new).where(doubts(new) < doubts(old), 1, -1)
    new_most, old_most = (end.at.value + MARGIN * end.at.rounding for end in (new, old))
    is_lower = new_most <= old_most + slack
    is_unstarted = (old.status == Status.BAD_START) & (new.status != Status.BAD_START)
    return (is_answer(new) & is_lower) | is_unstarted


def other_start(
    objective: Objective, i: Array, start: Array, best: Outcome, box: Box, effort: Effort
) -> tuple[Array, Array]:
    """Returns the `i`th further start, and which parameter is held until the others have followed.

    In turn, it is the best point with the parameters at fault back near `start`, and a point near
    `start` in all of them. A knot that lies beyond nearly all rows goes among them, and is held.
    """
    xp, heading = namespace(start), abs(best.heading)
    is_moving = ~best.converged & (heading > _MOVING * heading.max())
    at_fault = (best.shapes != Shape.CURVED) | is_moving
    at_fault |= has_lost_a_part(best, box) & box.touches(best.theta)
    at_fault |= ~at_fault.any() | (i % 2 == 1) | (best.status == Status.UNBOUNDED)
    near = _near(start, i, box)
    point, held = xp.where(at_fault, near, best.theta), xp.zeros(len(start), bool)
    if objective.knots is not None:
        share, quartiles = objective.knots(best.theta)
        lean = xp.where(xp.isnan(share) | (box.lo >= box.hi), 0, abs(share - 0.5))
        held = (xp.arange(len(start)) == lean.argmax()) & (lean > 0.5 - _LOPSIDED)
        point = xp.where(held, quartiles[i % 3], xp.where(held.any(), near, point))
    point = box.clip(point)
    if is_traced(point) or held.any():
        return point, held
    point = _with_finite_value(objective, point, start)
    if i % 2 == 0:
        is_idle = best.shapes == Shape.IDLE
        suspects = is_idle if is_idle.any() else best.shapes != Shape.CURVED
        for index in np.flatnonzero(suspects)[:_PLACED].tolist():
            point = _at_landmark(objective, point, index, box, MARGIN * negligible(best.at, effort))
    return point, held


def _near(start: Array, i: Array, box: Box) -> Array:
    """Returns the `i`th of a fixed series of points near `start`, and off the bounds."""
    xp, rng = namespace(start), np.random.default_rng(0)
    noise = xp.asarray(rng.normal(size=(_MOST, len(start))), start.dtype)[i % _MOST]
    # A parameter keeps its sign, which may be that of its domain.
    moved = xp.where(abs(start) > np.finfo(start.dtype).eps, start * xp.exp(noise / 2), noise / 2)
    width = xp.minimum(box.hi - box.lo, 2 * xp.maximum(abs(start), 1))
    way = xp.where(start - box.lo < box.hi - start, width, -width)
    inward = way * xp.tanh(0.2 + abs(noise)) / 2
    return xp.where(box.touches(moved) | box.touches(start), start + inward, moved)


def _with_finite_value(objective: Objective, point: Array, known: Array) -> Array:
    assert objective.value is not None
    for _ in range(_TRIES):
        if np.isfinite(objective.value(point).value):
            break
        point = known + (point - known) / 3
    return point


def _at_landmark(objective: Objective, point: Array, index: int, box: Box, slack: Array) -> Array:
    """Returns `point` with one parameter at the best landmark, if the value is lower there.

    The centre of a peak or of a component has no effect until it lies among the data.
    """
    if objective.value is None or objective.landmarks is None:
        return point
    moves = np.arange(len(point)) == index
    points = [point, *(box.clip(np.where(moves, mark, point)) for mark in objective.landmarks())]
    values = np.array([each.value + each.rounding for each in map(objective.value, points)])
    values[0] -= slack
    return points[np.where(np.isfinite(values), values, np.inf).argmin()]
