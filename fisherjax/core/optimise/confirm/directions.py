"""The directions along which the Hessian cannot confirm a minimum.

A direction without curvature may be a redundancy. It may also be a slope that rounding has hidden,
a saddle, a flat branch of the function, or the far end of a divergence. And a parameter whose error
dwarfs it may be close to zero, or so far out that it has no effect.
"""

from typing import Any, NamedTuple

from fisherjax.core.linalg.factorings import eigh, solve_positive
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome, Status
from fisherjax.core.optimise.tolerances import SAFETY, epsilon
from fisherjax.core.runtime.arrays import Array, namespace, unequal_shares
from fisherjax.core.runtime.control import when

# Pairs are for a search that converged, and for one that did not.
_RESTLESS = 1e-2, 1e-3  # Newton's next step, as a share of the parameter
_FAINT = 1e-2, 1  # its size in standard errors, below which such a parameter may be far out
_SHRUNK = 1e-4  # a share of its start, below which 0 may be the limit of its range
_CENTRED = 1e-5  # its size in standard errors, below which any parameter is tried
_NEAR_LIMIT = 0.3  # standard errors from a limit, where rounding error can pass for a narrow peak
_DROWNED = 1e4  # a parameter's effect over its own size, as a multiple of the rounding error
_LONG = 20  # steps. A search needs more to drift so far that rounding error stops it
_SLACK = 1e-4  # the pull of the gradient on a parameter that rests on its bound by chance
# Eigenvalues on a unit diagonal. One is tried always, if it is near the least, or if it is unsure.
_FLAT_POWER, _NEAR_LEAST_POWER, _UNSURE_POWER = 0.4, 0.25, 0.2


class Direction(NamedTuple):
    vector: Array  # of the parameter's own size if it moves alone; else one standard error long
    members: Array  # the parameters that it settles: one, or a group that is tried together first
    is_combined: Any  # whether it is a combination that the Hessian found


class Directions(NamedTuple):
    """The directions that are still to be tried."""

    groups: Array  # (2, p): parameters without any derivative, and those that are still moving
    single: Array  # parameters that are tried alone
    projector: Array  # onto the combinations, in `units`
    units: Array
    unsure: Array  # the curvature in those units below which it may be none at all

    @property
    def are_left(self) -> Array:
        return self.single.any() | (self.projector.trace() > 0.5)

    def without(self, settled: Array) -> "Directions":
        return self._replace(single=self.single & ~settled)


def no_directions(theta: Array) -> Directions:
    xp, p = namespace(theta), len(theta)
    groups, projector = xp.zeros((2, p), bool), xp.zeros((p, p), theta.dtype)
    return Directions(groups, xp.zeros(p, bool), projector, xp.ones_like(theta), projector[0, 0])


def doubtful_directions(
    objective: Objective, found: Outcome, start: Array, box: Box, effort: Effort
) -> Directions:
    """Returns the directions in which `found` may not be a minimum, or may not be the only one."""
    xp, at, unit = namespace(found), found.at, observation_size(found.at, effort)
    groups, single, is_known = _alone(found, start, box, unit)
    eps, identity = epsilon(start), xp.eye(len(start), dtype=start.dtype)
    units = xp.where(is_known, xp.sqrt(abs(xp.diagonal(at.matrix)) / unit), 1)
    both = is_known & is_known[:, None]
    matrix = xp.where(both, at.matrix / unit / units / units[:, None], identity)

    # A rank is only as sure as the remaining gradient is small.
    slope = xp.linalg.norm(is_known * at.gradient / units) / unit * (found.status != Status.KINK)
    error = slope / xp.sqrt(effort.count) + at.rounding / unit
    unsure = xp.minimum(SAFETY * error, eps**_UNSURE_POWER)
    least = xp.maximum(eps**_FLAT_POWER, unsure)

    def projector() -> Array:
        values, vectors = eigh(matrix)
        is_flat = values < xp.maximum(least, xp.minimum(2 * values[0], eps**_NEAR_LEAST_POWER))
        return (vectors * is_flat) @ vectors.T * both

    is_singular = ~(solve_positive(matrix, units)[1] > least) | ~found.converged
    applies = is_singular & (objective.second is not None) & xp.isfinite(matrix).all()
    return Directions(groups, single, when(applies, projector, 0 * identity), units, unsure)


def _alone(found: Outcome, start: Array, box: Box, unit: Array) -> tuple[Array, Array, Array]:
    """Returns the groups, the parameters to try alone, and those whose own curvature is real."""
    xp, theta, at = namespace(found), found.theta, found.at
    curvature, pull, size = abs(xp.diagonal(at.matrix)), abs(at.gradient), xp.maximum(abs(theta), 1)
    units, inside = xp.sqrt(curvature / unit), ~box.touches(theta)
    room = xp.minimum(theta - box.lo, box.hi - theta)
    room = xp.where(abs(theta) < _SHRUNK * xp.abs(start), xp.minimum(room, abs(theta)), room)

    # Close to zero, Newton's next step is far shorter than the parameter. Far out it is not, unless
    # the gradient has been rounded away. A search that did not converge is trusted less.
    pace, faint = (xp.where(found.converged, *pair) for pair in (_RESTLESS, _FAINT))
    is_restless = (pull > pace * curvature * abs(theta)) | (pull == 0)
    is_faint = units * abs(theta) < xp.where(is_restless, faint, _CENTRED)
    is_faint |= (units == 0) | (units * room < _NEAR_LIMIT)
    is_faint |= (found.steps > _LONG) & (units * size < _NEAR_LIMIT) & (size > 1)
    is_faint |= curvature * theta**2 < _DROWNED * at.rounding
    # At a kink the gradient is not small, and a parameter may well be exactly 0.
    is_faint = xp.where(found.status == Status.KINK, units * size < _FAINT[0], is_faint)
    is_slack = (pull**2 < _SLACK**2 * unit * curvature) | (pull * size < _SLACK * unit)
    single = xp.where(inside, is_faint, is_slack) & (box.lo < box.hi)

    is_idle = (curvature == 0) & (pull == 0)
    groups = xp.stack([is_idle, ~is_idle & is_restless]) & single & inside
    span = xp.where(inside, xp.minimum(size, room), size)
    is_lost = (units * size < 1) | (curvature * span**2 < _DROWNED * at.rounding)
    return groups, single, xp.where(single, ~is_lost, inside) & (units > 0)


def next_direction(left: Directions, found: Outcome) -> tuple[Direction, Directions]:
    """Returns the next direction to try, and the others."""
    theta, gradient, xp = found.theta, found.at.gradient, namespace(found)
    index, counts = xp.arange(len(theta)), (left.groups & left.single).sum(axis=1)
    is_group, which = (counts > 1).any(), (counts > 1).argmax()
    members = xp.where(is_group, left.groups[which] & left.single, index == left.single.argmax())
    downhill = xp.where(xp.where(gradient == 0, theta, -gradient) < 0, -1, 1)
    spread = xp.where(is_group, unequal_shares(len(theta)), 1)
    alone = members * xp.maximum(abs(theta), 1) * spread * xp.where(is_group, downhill, 1)

    # A step of Cholesky's method with pivoting: unrelated redundancies come apart.
    is_combined, weights = ~left.single.any(), xp.diagonal(left.projector)
    pivot = weights.argmax()
    column = left.projector[pivot] / xp.sqrt(xp.where(is_combined, weights[pivot], 1))
    direction = Direction(
        xp.where(is_combined, column / left.units, alone).astype(theta.dtype),
        xp.where(is_combined, index == pivot, members),
        is_combined,
    )
    return direction, left._replace(
        groups=left.groups & ~(is_group & (xp.arange(2) == which))[:, None],
        single=left.single & ~(members & ~is_group),
        projector=left.projector - is_combined * xp.outer(column, column),
    )
