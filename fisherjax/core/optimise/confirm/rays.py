"""The values along a ray from a point, at every scale: no derivative is trusted."""

from typing import NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.confirm.directions import Direction
from fisherjax.core.optimise.objective import Effort, Objective, Value, observation_size
from fisherjax.core.optimise.outcome import Outcome
from fisherjax.core.optimise.step import resolution
from fisherjax.core.optimise.tolerances import MARGIN, NULL_POWER, epsilon, negligible
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import either, loop

_RATIO = 4  # between one distance and the next
_SHORTEST, _LONGEST = 1e-6, 1e7  # distances, as multiples of a parameter's size
_COMBINED_SHORTEST = 1e-2  # standard errors
_RISE = 0.01  # in the value, which ends a ray. A smaller one matters to no inference
_STEEP, _CLIFF = 1.0, 1e3  # a rise that is not gradual, and one at which the halving always goes on
_ROUNDINGS = 1e3  # a change must exceed its estimated rounding error so many times, to be trusted
_FAR_TRIAL = 1e3  # the distance beyond which a lone parameter's curvature is not measured
_HALVINGS = 40  # of the step in which it rose
_COMBINED_HALVINGS = 14  # nearer to a singular point, the error of the direction itself shows
_SHORT_OF_BOUND = 0.999  # a combination may meet several bounds at once, at such a point


class Ray(NamedTuple):
    gain: Array  # the greatest fall of the value, or 0
    lowest: Array  # the point with that gain
    is_curved: Array  # whether the value rises as the Hessian says
    rises: Array  # whether it rises at last
    is_gradual: Array  # whether a small rise was seen, and not only a jump
    risen: Array  # the nearest point found where it has
    distance: Array  # to that point, or to one where it cannot be computed; inf if there is neither
    is_open: Array  # whether it stays level as far as a bound, or as it can be computed
    is_bounded: Array  # whether a bound is near its end
    landing: Array  # the point with what reached a bound, while the value was level, on that bound


class _Walk(NamedTuple):
    """The state of a walk. Distances are multiples of the direction."""

    points: Array  # how many were tried
    next: Array  # the distance to try
    level: Array  # the greatest at which the value had not risen
    ended: Array  # the least at which it had, or could not be computed; inf so far
    rise: Array  # there; NaN if it could not be computed
    halvings: Array
    gain: Array
    lowest: Array  # where that gain is, or where it was found to be curved
    is_curved: Array
    is_gradual: Array
    origin: Value


def walk(
    objective: Objective, found: Outcome, direction: Direction, box: Box, effort: Effort
) -> Ray:
    """Returns what the values show from `found` onward along `direction`.

    It goes outward in growing steps until the value rises, and then halves the last one. Far points
    are not tried after a rise, where a solver might run for ever.
    """
    (vector, members, is_combined), theta, at = direction, found.theta, found.at
    xp, eps, evaluate = namespace(found), epsilon(theta), objective.value
    assert evaluate is not None
    unit, slack = observation_size(at, effort), negligible(at, effort)

    to_bounds = xp.where(vector == 0, np.nan, (box.ahead(vector) - theta) / vector)
    reach = xp.where(is_combined, _SHORT_OF_BOUND * xp.nanmin(to_bounds), xp.nanmax(to_bounds))
    farthest = xp.minimum(reach, _LONGEST)
    size = xp.where(members, xp.minimum(abs(theta), 1), 1).min()
    shortest = xp.where(size > 0, _SHORTEST * xp.maximum(size, _SHORTEST), _SHORTEST)
    shortest = xp.where(is_combined, _COMBINED_SHORTEST, xp.maximum(shortest, 10 * eps * size))
    shortest = xp.minimum(shortest, reach)
    curvature = vector @ at.matrix @ vector

    def point(distance: Array) -> Array:
        return box.clip(theta + distance * vector)

    def tolerance(distance: Array | int, origin: Value, here: Value) -> Array:
        """Returns the change that rounding can cause, in the function and in a far point."""
        cancelled = is_combined * eps * distance * unit**0.5 + resolution(theta, at)
        measured = slack + origin.rounding + here.rounding
        return measured + _ROUNDINGS * cancelled * xp.sqrt(at.magnitude)

    def advance(old: _Walk) -> _Walk:
        distance, here = old.next, evaluate(point(old.next))
        origin = either(old.points == 0, here, old.origin)
        change, noise = here.value - origin.value, tolerance(distance, origin, here)
        # So much curvature is lost in the rounding of the Hessian.
        allowed = noise + is_combined * eps**NULL_POWER * distance**2 * unit
        most_error = xp.maximum(_RISE * unit, abs(change) / _ROUNDINGS) + 4 * origin.rounding
        is_valid = xp.isfinite(change) & (here.past_poles <= origin.past_poles)
        is_valid &= here.rounding < most_error

        # The second point is where the Hessian predicts a rise that is small, yet measurable.
        predicted = MARGIN * tolerance(0, origin, origin)
        trial = xp.sqrt(2 * predicted / curvature)
        has_trial = (trial < farthest) & (is_combined | (trial < _FAR_TRIAL)) & (members.sum() == 1)
        is_trial = has_trial & (old.points == 1)
        is_measured = is_trial & is_valid & (here.rounding < predicted / 5)
        is_curved = is_measured & (change > predicted / 2) & (change < 2 * predicted)
        counts = (old.points > 0) & ~is_trial

        is_lower = counts & is_valid & (-change > old.gain + noise)
        ends = counts & ~(is_valid & (change + old.gain < _RISE * unit + allowed))
        is_small = is_valid & (change > MARGIN * allowed) & (change < _STEEP * unit + allowed)
        level = xp.where(counts & ~ends, distance, old.level)
        ended = xp.where(ends, distance, old.ended)
        onward = xp.where(counts, xp.minimum(_RATIO * distance, farthest), shortest)
        onward = xp.where((old.points == 0) & has_trial, trial, onward)
        return _Walk(
            points=old.points + 1,
            next=xp.where(ended < np.inf, (level + ended) / 2, onward),
            level=level,
            ended=ended,
            rise=xp.where(ends, xp.where(is_valid, change, np.nan), old.rise),
            halvings=old.halvings + (old.ended < np.inf),
            gain=xp.where(is_lower, -change, old.gain),
            lowest=xp.where(is_lower | is_curved, distance, old.lowest),
            is_curved=old.is_curved | is_curved,
            is_gradual=old.is_gradual | (counts & is_small),
            origin=origin,
        )

    def going(now: _Walk) -> Array:
        most = xp.where(is_combined, _COMBINED_HALVINGS, _HALVINGS)
        is_found = (now.gain > 0) | (now.is_gradual & (now.rise < _CLIFF * unit))
        narrows = ~is_found & (now.halvings < most)
        goes_on = xp.where(now.ended < np.inf, narrows, now.level < farthest)
        # Where the digits run out far away, it does not matter exactly where.
        return goes_on & ~now.is_curved & ~(xp.isnan(now.rise) & is_far(now.level))

    def is_far(distance: Array) -> Array:
        """Returns whether the way to infinity, or to a bound, is well begun."""
        is_outward = (vector * theta * abs(xp.diagonal(at.matrix)) ** is_combined).sum() > 0
        is_long = distance >= xp.where(is_combined, 1, size / 20)
        return (is_outward & is_long) | (distance > reach / 5)

    zero, none, no = xp.zeros((), theta.dtype), xp.asarray(0), xp.asarray(False)
    origin = Value(zero, zero, zero)
    begin = _Walk(none, zero, zero, zero + np.inf, zero, none, zero, zero, no, no, origin)
    end = loop(going, advance, begin)
    rises = end.is_curved | (end.rise > 0)
    is_open = ~rises & (reach > 0) & ((end.level >= farthest) | is_far(end.level))
    lands = xp.where(is_combined, end.level >= reach, to_bounds <= end.level) & is_open
    landing = point(xp.where(is_combined, xp.nanmin(to_bounds), 2 * end.level))
    landing = xp.where(to_bounds <= xp.nanmin(to_bounds), box.ahead(vector), landing)
    return Ray(
        gain=end.gain,
        lowest=point(end.lowest * (end.gain > 0)),
        is_curved=end.is_curved,
        rises=rises,
        is_gradual=end.is_gradual,
        risen=point(xp.where(end.rise > 0, end.ended, 0)),
        distance=xp.where(end.is_curved, end.lowest, end.ended),
        is_open=is_open,
        is_bounded=end.level > reach / 5,
        landing=xp.where(lands, landing, theta),
    )
