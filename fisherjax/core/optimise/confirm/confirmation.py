"""Descents, until the values alone confirm the point where one ends.

Along each direction without curvature, `walk` looks for a lower value. If it finds only higher
ones, the way may be curved, so one parameter is held there while the others descend again.
"""

from functools import partial
from typing import NamedTuple

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.confirm import directions
from fisherjax.core.optimise.confirm.kinks import around_kinks
from fisherjax.core.optimise.confirm.shapes import Trials, examine, shapes_after
from fisherjax.core.optimise.descent import descend
from fisherjax.core.optimise.objective import Effort, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome, Shape, Status, is_cut_short, unevaluated
from fisherjax.core.optimise.tolerances import MARGIN, negligible
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import either, loop, when

_MOVES = 12  # to a lower value, beyond one for each parameter, before the search gives up
_HELD_DESCENTS = 8  # at one point, along combinations. A network can have hundreds of curved ridges
_CREEPING = 0.01  # a gain so small, for a long way, that the valley is levelling off


class _Evidence(NamedTuple):
    best: Outcome
    trials: Trials  # the descents to come
    left: directions.Directions  # those that are still to be tried
    landing: Array  # a point as low as `best`: on a bound, or off the middle of a redundancy
    landed: Array  # the parameters that stay on their bounds in the next descent
    moves: Array
    held_descents: Array
    is_shifted: Array  # whether it has left the middle of its redundancies
    has_crept: Array  # whether it came here along a curved valley


def confirmed(
    objective: Objective, start: Array, box: Box, effort: Effort, held: Array | bool = False
) -> Outcome:
    """Returns the end of a descent from `start` that no value nearby improves, with its shapes.

    Any `held` parameter waits until the others have descended once.
    """
    if objective.value is None:
        return descend(objective, start, box, effort)
    xp, most = namespace(start), _MOVES + len(start)

    # One loop serves free and held descents, so that a trace holds the descent only once.
    def advance(old: _Evidence) -> _Evidence:
        trials, which = old.trials, old.trials.wanted.argmax()
        begin = trials.starts[which].astype(start.dtype)
        found = descend(objective, begin, box.holding(trials.held | old.landed, begin), effort)
        rest = trials._replace(wanted=trials.wanted & (xp.arange(2) > which))
        old = old._replace(trials=rest, landed=old.landed & False)
        is_held = trials.held.any()
        new = when(is_held, lambda: _after_held(old, found, box, effort), old)
        new = when(~is_held, lambda: _after_free(objective, old, found, start, box, effort), new)
        new = loop(
            lambda now: ~now.trials.wanted.any() & now.left.are_left,
            lambda now: _along_next(objective, now, box, effort),
            new,
        )
        lands = ~new.trials.wanted.any() & (new.landing != new.best.theta).any()
        landed = _moved_to(new, new.landing)._replace(landed=box.touches(new.landing))
        return either(lands, landed._replace(is_shifted=xp.asarray(True)), new)

    none, no, nothing = xp.asarray(0), xp.asarray(False), xp.zeros(len(start), bool)
    first = _Evidence(
        best=unevaluated(start),
        trials=_one_descent(start)._replace(held=held | nothing),
        left=directions.no_directions(start),
        landing=start,
        landed=nothing,
        moves=none,
        held_descents=none,
        is_shifted=no,
        has_crept=no,
    )
    end = loop(lambda now: now.trials.wanted.any() & (now.moves < most), advance, first)
    best, goes_on = end.best, end.trials.wanted.any() & xp.isfinite(end.best.at.value)
    is_blind = (best.at.gradient == 0) & (xp.diagonal(best.at.matrix) == 0) & (best.heading != 0)
    best = best._replace(shapes=xp.where(goes_on & is_blind, Shape.STEPS, best.shapes))
    # A parameter on a bound may rightly leave others all but without effect.
    has_peak = (best.shapes == Shape.PEAK).any() & box.is_clear(best.theta)
    cases = {
        Status.NO_DERIVATIVE: (best.shapes == Shape.STEPS).any(),
        Status.HIDDEN_SLOPE: goes_on,
        Status.DIVERGING: best.converged & best.limits.any(),
        Status.NO_CURVATURE: best.converged & has_peak & objective.is_smooth,
    }
    return best._replace(status=xp.select([*cases.values()], [*cases], best.status))


def _one_descent(point: Array) -> Trials:
    """Returns one descent of all parameters from `point`."""
    xp = namespace(point)
    nothing = xp.zeros(len(point), bool)
    return Trials(xp.stack([point, point]), xp.arange(2) == 0, nothing, nothing[0], nothing[0])


def _moved_to(old: _Evidence, point: Array) -> _Evidence:
    return old._replace(trials=_one_descent(point), landing=old.best.theta, moves=old.moves + 1)


def _after_free(
    objective: Objective, old: _Evidence, found: Outcome, start: Array, box: Box, effort: Effort
) -> _Evidence:
    """Returns the state in which `found` is to be confirmed, or `old` if `found` is worse."""
    xp, before, at = namespace(found), old.best, found.at
    slack = MARGIN * negligible(before.at, effort)
    is_kept = (before.steps == 0) | (at.value <= before.at.value + slack)
    applies = is_kept & (found.status != Status.BAD_START) & (observation_size(at, effort) > 0)
    applies &= (found.status != Status.UNBOUNDED) & ~is_cut_short(found)

    # A lower value that has no derivative lies on an edge.
    at_edge = before._replace(status=xp.asarray(Status.STALLED), wall=found.theta)
    found = either((before.steps > 0) & (found.status == Status.BAD_START), at_edge, found)
    lower = found.theta
    if objective.may_bend:
        may_be_kink = applies & (found.converged | (found.status == Status.STALLED))
        look_around = partial(around_kinks, objective, found, box, effort)
        found, lower = when(may_be_kink, look_around, (found, lower))
    doubtful = partial(directions.doubtful_directions, objective, found, start, box, effort)
    left = when(applies, doubtful, directions.no_directions(start))
    new = old._replace(best=found, left=left, landing=found.theta, held_descents=xp.asarray(0))
    is_lower = applies & (lower != found.theta).any()
    return either(is_kept, either(is_lower, _moved_to(new, lower), new), old)


def _after_held(old: _Evidence, found: Outcome, box: Box, effort: Effort) -> _Evidence:
    """Returns `old` with what a descent showed while one parameter was held away from the best."""
    best = old.best
    gain, slack = best.at.value - found.at.value, MARGIN * negligible(best.at, effort)
    shapes = shapes_after(old.trials, best, found, slack, old.has_crept)
    new = old._replace(best=best._replace(shapes=shapes), held_descents=old.held_descents + 1)
    # A redundant parameter that rests on a bound would pass for a known one.
    leaves_bound = (box.touches(best.theta) & ~box.touches(found.theta)).any()
    leaves_bound &= (abs(gain) <= slack) & ~old.is_shifted
    is_lower = (gain > slack + MARGIN * found.at.rounding) & (found.status != Status.UNBOUNDED)
    is_lower |= best.steps == 0
    moved = _moved_to(new, found.theta)._replace(
        is_shifted=old.is_shifted | leaves_bound,
        has_crept=is_lower & (gain < _CREEPING * observation_size(best.at, effort)),
    )
    return either(is_lower | leaves_bound, moved, new)


def _along_next(objective: Objective, old: _Evidence, box: Box, effort: Effort) -> _Evidence:
    """Returns `old` with the shape along one more direction, and any descents that it calls for."""
    best, xp = old.best, namespace(old.best)
    direction, left = directions.next_direction(old.left, best)
    has_time = old.held_descents < _HELD_DESCENTS
    seen = examine(objective, best, direction, left, box, effort, has_time)
    shifted = box.clip(old.landing + seen.shift * ~old.is_shifted)
    new = old._replace(
        best=best._replace(shapes=xp.where(seen.shapes == Shape.CURVED, best.shapes, seen.shapes)),
        trials=seen.trials,
        left=left.without(seen.settled),
        landing=xp.where(seen.landing != best.theta, seen.landing, shifted),
    )
    onward = new.best._replace(heading=(seen.lowest - best.theta) * left.units)
    moved = _moved_to(new._replace(best=onward), seen.lowest)
    return either((seen.lowest != best.theta).any(), moved, new)
