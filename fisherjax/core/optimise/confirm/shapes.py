"""What the values along one direction mean: a redundancy, a limit, a peak or a slope."""

from typing import NamedTuple

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.confirm.directions import Direction, Directions
from fisherjax.core.optimise.confirm.rays import Ray, walk
from fisherjax.core.optimise.objective import Effort, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome, Shape, Status
from fisherjax.core.optimise.tolerances import MARGIN, NULL_POWER
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import each

_OFF_CENTRE = 0.01  # standard errors along a redundancy
_FAIR = 0.02  # of the way to the rise, for which the other side must stay level
_NO_SLOPE = 1e-7  # the share of a change in the value that the gradient explains
_HUGE = 300  # terms that cancel along a ridge, as a multiple of the size of the value
_LONG_STEP = 0.4  # along a valley: a share of the pivot's size, or of its standard error if less


class Trials(NamedTuple):
    """Up to two descents."""

    starts: Array  # (2, p)
    wanted: Array  # (2,)
    held: Array  # the parameter that stays as it is in them, if any
    may_step: Array  # whether a change without a gradient would mean that there is no derivative
    is_long: Array  # whether they are so far along a valley that a level value means a limit


class Seen(NamedTuple):
    """What the values show along one direction."""

    lowest: Array  # a lower point, or else the point itself
    shapes: Array  # for each parameter; `CURVED` if the direction says nothing of it
    settled: Array  # the parameters that need no direction of their own
    trials: Trials  # that can tell more
    landing: Array  # the point, with what levels off towards a bound moved there
    shift: Array  # off the middle of a straight ridge, where what varies along it may be level


def examine(
    objective: Objective,
    best: Outcome,
    direction: Direction,
    others: Directions,
    box: Box,
    effort: Effort,
    has_time: Array,
) -> Seen:
    """Returns what the rays both ways along `direction` show."""
    xp, theta, (vector, members, is_combined) = namespace(best), best.theta, direction
    ways = xp.stack([vector, -vector])
    rays = each(lambda v: walk(objective, best, direction._replace(vector=v), box, effort), ways)
    # Next to a wall, any function is level. It must be so for a fair share of the way to its rise.
    rise = xp.where(rays.rises, rays.distance, 0)[::-1]
    rays = rays._replace(is_open=rays.is_open & (rays.is_bounded | (rays.distance > _FAIR * rise)))
    is_group, on_bound = members.sum() > 1, (members & box.touches(theta)).any()
    curvature = vector @ best.at.matrix @ vector / observation_size(best.at, effort)
    is_null = ~is_combined | (abs(curvature) < np.finfo(vector.dtype).eps ** NULL_POWER)
    is_unsure = ~is_null & (curvature < others.unsure) & (best.status != Status.KINK)
    shapes = _shapes(rays, direction, is_null | (curvature < 0), best, others.units, effort)

    is_limit = (shapes == Shape.LIMIT_UP) | (shapes == Shape.LIMIT_DOWN)
    is_moving = (members * xp.diagonal(best.at.matrix)).any()
    is_settled = ~is_group | rays.is_open.all() | (is_moving & rays.is_open[0] & is_limit.any())
    settled = members & is_settled

    # A kink shows as a slope at once, and a smooth limit has nothing beside it that a start lacks.
    wanted = rays.rises & ~rays.is_curved & is_null & ~is_group
    wanted &= ~((best.status == Status.KINK) & ~is_combined & rays.is_gradual)
    wanted &= ~rays.is_open.any() | ((rays.is_gradual | ~is_combined) & (not objective.is_smooth))
    is_long = is_unsure & ~rays.is_open.any()
    wanted = (wanted | is_long) & (objective.second is not None)
    has_time = has_time | (~is_combined & ~on_bound)
    shapes = xp.where(wanted.any() & ~has_time & (shapes == Shape.PEAK), Shape.RIDGE, shapes)
    own_size = (members * abs(theta)).sum() / (members * xp.abs(vector)).sum()
    stride = xp.maximum(_LONG_STEP * xp.minimum(own_size, abs(curvature) ** -0.5), 1)
    starts = xp.where(is_long, box.clip(theta + stride * ways), rays.risen)
    may_step = ~is_combined | (~rays.is_gradual.any() & ~is_long & (not objective.is_smooth))

    lands = is_settled & is_limit.any() & ~on_bound
    return Seen(
        lowest=rays.lowest[rays.gain.argmax()],
        shapes=xp.where(settled & ~on_bound, shapes, Shape.CURVED),
        settled=settled,
        trials=Trials(starts, wanted & has_time, members, may_step & ~on_bound, is_long),
        landing=xp.where(lands, rays.landing[rays.is_open.argmax()], theta),
        shift=(is_combined & ~rays.rises.any()) * _OFF_CENTRE * ways[rays.is_open.argmax()],
    )


def _shapes(
    rays: Ray, direction: Direction, is_null: Array, best: Outcome, units: Array, effort: Effort
) -> Array:
    """Returns for each parameter the `Shape` that it has if it is a member of `direction`."""
    xp, (vector, _, is_combined) = namespace(best), direction
    # Through the origin, a direction that is given by b / |b| flips at once. That is no limit.
    is_limit = rays.is_open & (rays.rises & (rays.is_gradual | rays.is_curved | ~is_combined))[::-1]
    # Huge terms that cancel along a curved ridge: the ridge has no top.
    along = (vector * units) @ (best.theta * units)
    is_huge = abs(along) > _HUGE * xp.sqrt(best.at.magnitude / observation_size(best.at, effort))
    runs_off = is_combined & is_null & is_huge & (rays.rises & (rays.distance < abs(along))).all()
    way = xp.where(is_limit.any(), xp.where(is_limit[0], 1, -1), xp.sign(along)) * vector
    is_flat = rays.is_open.any() | ~rays.rises.any()
    cases = {
        Shape.LIMIT_UP: (is_limit.any() | runs_off) & (way > 0),
        Shape.LIMIT_DOWN: is_limit.any() | runs_off,
        Shape.CURVED: rays.is_curved.any() | ~is_null,
        Shape.IDLE: is_flat & ~is_combined,
        Shape.RIDGE: is_flat & is_huge,
        Shape.FLAT: is_flat,
    }
    everywhere = xp.ones(len(vector), bool)
    return xp.select([case & everywhere for case in cases.values()], [*cases], Shape.PEAK)


def shapes_after(
    trials: Trials, best: Outcome, found: Outcome, slack: Array, has_crept: Array
) -> Array:
    """Returns the shapes of `best`, given that one of `trials` ended at `found`."""
    xp, held, moved = namespace(best), trials.held, found.theta - best.theta
    change, is_peak = found.at.value - best.at.value, best.shapes == Shape.PEAK
    is_level = abs(change) <= slack + MARGIN * found.at.rounding
    explained = abs(held * found.at.gradient * moved).sum()
    has_no_slope = trials.may_step & found.converged & (explained < _NO_SLOPE * change)
    is_limit = is_level & (trials.is_long | (has_crept & is_peak)) & (moved * best.theta > 0)
    cases = {
        Shape.STEPS: has_no_slope & ~is_level,
        Shape.LIMIT_UP: is_limit & (moved > 0),
        Shape.LIMIT_DOWN: is_limit,
        Shape.RIDGE: is_level & is_peak & ~has_crept,
    }
    return xp.select([held & case for case in cases.values()], [*cases], best.shapes)
