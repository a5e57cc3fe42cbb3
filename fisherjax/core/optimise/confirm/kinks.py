"""A minimum among kinks: whether a lower one is near, and which side's Hessian to report."""

from typing import Any

import numpy as np

from fisherjax.core.linalg.factorings import eigh
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Objective, Value, observation_size
from fisherjax.core.optimise.outcome import Outcome, Shape, Status
from fisherjax.core.optimise.tolerances import DEFINITE_POWER, MARGIN, NULL_POWER, negligible
from fisherjax.core.runtime.arrays import Array, namespace, unequal_shares
from fisherjax.core.runtime.control import each, either, loop, when

# Distances are in standard errors, and changes of the value in units of one observation.
_REACH = 2.5  # of the search for kinks
_ROUGH = 1e-3  # the error of Simpson's rule over that reach, above which there may be some
_HILL = 100  # a rise beyond which a point lies behind a guard or a penalty
_JUMP = 0.01  # in the value, that counts as one
_HALVINGS = 24  # to tell a jump from a kink
_DISTANCES = 0.01, 0.03, 0.07, 0.12, 0.2, 0.3, 0.4, 0.55, 0.7, 0.9, 1.1, 1.4, 1.7, 2, 2.5, 3
_OFFSET_POWER = 0.4  # the step from a kink to the point beside it whose Hessian is reported
_OTHER_SIDE = 1e-4  # a change in the logarithms of the variances, over that step, that shows a kink
_MOST = 32  # parameters that are tried one by one


def around_kinks(
    objective: Objective, found: Outcome, box: Box, effort: Effort
) -> tuple[Outcome, Array]:
    """Returns `found` with the Hessian to report, and a lower point nearby or else its own."""
    xp, theta = namespace(found), found.theta
    root = _root_of_covariance(found, box, effort)
    generic = xp.cos(xp.arange(1, len(theta) + 1) ** 1.5).astype(theta.dtype)
    line = root @ generic / xp.linalg.norm(generic)
    unit = observation_size(found.at, effort)
    error, reach = _simpson_error(objective.rough or objective.exact, theta, line, box, unit)

    def examine() -> tuple[Outcome, Array]:
        beside = _widest_side(objective.exact, found, box, effort) if objective.second else found
        jumps = _jumping(objective, found, reach * line, box, unit)
        lower = _lowest_nearby(objective, found, root, box, effort)
        return beside._replace(shapes=xp.where(jumps, Shape.STEPS, found.shapes)), lower

    may_be_near = ~(error < _ROUGH * unit) | (found.status != Status.CONVERGED)
    return when(may_be_near, examine, (found, theta))


def _scaled(matrix: Array, scale: Array) -> Array:
    """Returns `matrix` for steps of `scale`, with a unit row where that is 0."""
    xp, free, matrix = namespace(matrix), scale > 0, matrix * scale * scale[:, None]
    return xp.where(free & free[:, None] & xp.isfinite(matrix), matrix, xp.diag(~free))


def _errors_alone(found: Outcome, box: Box, effort: Effort) -> Array:
    """Returns each parameter's standard error if the others were known, or 0 if it has none."""
    xp = namespace(found)
    curvature = abs(xp.diagonal(found.at.matrix)) / observation_size(found.at, effort)
    is_free = ~box.touches(found.theta) & (curvature > 0)
    return is_free / xp.sqrt(xp.where(is_free, curvature, 1))


def _root_of_covariance(found: Outcome, box: Box, effort: Effort) -> Array:
    """Returns R for which R Rᵀ is the covariance, in the directions that have one."""
    xp, errors = namespace(found), _errors_alone(found, box, effort)
    values, vectors = eigh(_scaled(found.at.matrix, errors) / observation_size(found.at, effort))
    is_known = abs(values) > np.finfo(errors.dtype).eps ** DEFINITE_POWER
    return errors[:, None] * vectors * is_known / xp.sqrt(xp.where(is_known, abs(values), 1))


def _simpson_error(
    expand: Expand, theta: Array, line: Array, box: Box, unit: Array
) -> tuple[Array, Array]:
    """Returns by how much the gradients miss the value along `line`, and over what reach."""
    xp = namespace(theta)
    room = xp.minimum(theta - box.lo, box.hi - theta) / xp.where(line == 0, np.nan, abs(line))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, last_reach = state
        step = (reach := last_reach / 4) * line

        def along(point: Array) -> tuple[Array, Array]:
            at = expand(box.clip(point))
            return xp.where(at.failed, np.nan, at.value), at.gradient @ step

        values, slopes = each(along, xp.stack([theta - step, theta, theta + step]))
        error = abs(values[2] - values[0] - (slopes[0] + 4 * slopes[1] + slopes[2]) / 3)
        return xp.where((xp.abs(values - values[1]) < _HILL * unit).all(), error, np.nan), reach

    reach = xp.where(room < _REACH, room, _REACH).min().astype(theta.dtype)
    state = xp.asarray(np.nan, theta.dtype), 4 * reach
    return loop(lambda s: xp.isnan(s[0]) & (s[1] > _DISTANCES[0]), attempt, state)


def _widest_side(expand: Expand, found: Outcome, box: Box, effort: Effort) -> Outcome:
    """Returns `found` with the Hessian, just beside it, whose variances have the largest product.

    It steps to one side, then to the opposite one, and if they differ it turns back each parameter
    in turn, since several kinks may meet here.
    """
    xp, theta, errors = namespace(found), found.theta, _errors_alone(found, box, effort)
    eps, index = float(np.finfo(theta.dtype).eps), xp.arange(len(theta))
    # A parameter may have no curvature on this side, and some on the other.
    lengths = xp.where(errors > 0, errors, xp.maximum(abs(theta), 1) * ~box.touches(theta))
    offset = xp.maximum(eps**_OFFSET_POWER * lengths, (lengths > 0) * 8 * eps * abs(theta))
    offset = (offset * unequal_shares(len(theta))).astype(theta.dtype)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        i, offset, best, least, differs = state
        turned = xp.where((i == 1) | (index == i - 2), -offset, offset)
        at = expand(box.clip(theta + turned))
        values, vectors = eigh(_scaled(at.matrix, lengths))
        variances = vectors**2 @ (1 / xp.maximum(values, eps**NULL_POWER * abs(values).max()))
        # An indefinite side has no variances, and comes last.
        is_indefinite = values[0] < -1e3 * eps**_OFFSET_POWER * values[-1]
        size = xp.where(at.failed | is_indefinite, np.inf, -xp.log(variances).sum())
        differs |= (i > 0) & ~(abs(size - least) < _OTHER_SIDE)
        is_wider = (i == 0) | (size < least - _OTHER_SIDE)
        return i + 1, *either(is_wider, (turned, at, size), (offset, best, least)), differs

    def going(state: tuple[Any, ...]) -> Array:
        i, *_, differs = state
        return (i < 2) | (differs & (i < 2 + min(len(theta), _MOST)))

    state = xp.asarray(0), offset, found.at, found.at.value, xp.asarray(False)
    _, offset, at, least, differs = loop(going, advance, state)
    at = at._replace(value=found.at.value, gradient=found.at.gradient)
    return either(differs & (least < np.inf), found._replace(at=at, offset=offset), found)


def _jumping(objective: Objective, found: Outcome, step: Array, box: Box, unit: Array) -> Array:
    """Returns which parameters make the value itself jump within `step` of `found`."""
    xp, theta = namespace(found), found.theta

    def along(share: Array) -> Array:
        """Returns the place on the line, the value there, and the slope, in this order."""
        at = objective.exact(box.clip(theta + share * step))
        return xp.stack([share, at.value, at.gradient @ step])

    def unexplained(a: Array, b: Array) -> Array:
        return abs(b[1] - a[1] - (b[0] - a[0]) * (a[2] + b[2]) / 2)

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, a, b = state
        new = along(xp.where(i < 2, 2 * i - 1, (a[0] + b[0]) / 2).astype(theta.dtype))
        is_left = (i == 1) | ((i > 1) & (unexplained(a, new) > unexplained(new, b)))
        return i + 1, xp.where(is_left, a, new), xp.where(is_left, new, b)

    def going(state: tuple[Array, Array, Array]) -> Array:
        i, a, b = state
        return (i < 2) | ((i < _HALVINGS) & (unexplained(a, b) > _JUMP * unit))

    zeros = xp.zeros(3, theta.dtype)
    _, a, b = loop(going, halve, (xp.asarray(0), zeros, zeros))
    jump = unexplained(a, b)

    def culprits() -> Array:
        moves = 100 * (b[0] - a[0]) * xp.diag(step)
        points = theta + a[0] * step + xp.concatenate([moves, -moves])
        changes = abs(_values(objective, points, box).value - a[1]).reshape(2, -1).max(axis=0)
        return changes > xp.minimum(jump, changes.max()) / 2

    return when((jump > _JUMP * unit) & (jump < _HILL * unit), culprits, xp.zeros(len(theta), bool))


def _values(objective: Objective, points: Array, box: Box) -> Value:
    evaluate = objective.value
    assert evaluate is not None
    return each(lambda point: evaluate(box.clip(point)), points)


def _lowest_nearby(
    objective: Objective, found: Outcome, root: Array, box: Box, effort: Effort
) -> Array:
    """Returns the lowest point on each parameter's profile, to first order, or else `found.theta`.

    Between each two data points, a broken line can have a minimum of its own.
    """
    xp, theta = namespace(found), found.theta
    rows = root[:_MOST]
    lengths = xp.linalg.norm(rows, axis=1, keepdims=True)
    profiles = rows @ root.T / xp.where(lengths > 0, lengths, 1)
    distances = np.array([*_DISTANCES, *(-d for d in _DISTANCES)], theta.dtype)
    points = (theta + distances[:, None, None] * profiles).reshape(-1, len(theta))
    values, rounding, past_poles = _values(objective, points, box)
    values = xp.where(
        xp.isfinite(values) & (past_poles <= found.at.past_poles), values + rounding, np.inf
    )
    best = values.argmin()
    is_lower = values[best] < found.at.value - MARGIN * negligible(found.at, effort)
    return xp.where(is_lower, box.clip(points[best]), theta)
