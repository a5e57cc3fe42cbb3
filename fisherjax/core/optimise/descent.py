"""From a start to a point where the derivatives lead no further."""

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.newton import newton
from fisherjax.core.optimise.objective import Effort, Expand, Expansion, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome, Status, unevaluated
from fisherjax.core.optimise.quasi_newton import positive_matrix, quasi_newton
from fisherjax.core.optimise.tolerances import epsilon
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import either, loop, when

BARRIERS = 1e-1, 1e-3, 1e-5, 1e-7  # the weights of a barrier as it fades
_STAGES = 0, *BARRIERS, 0  # the first run has no barrier, and is the last unless it meets an edge
_ON_BOUND = 1e-6  # standard errors from a bound: a deviation only tends to its maximum at 0


def descend(objective: Objective, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the end of Newton's method, or of BFGS if that stalls at a kink or has no Hessian."""
    if objective.second is None:
        return quasi_newton(objective.exact, start, box, effort)
    found = _within_domain(objective, start, box, effort)
    found = found._replace(theta=_onto_bounds(found, box, effort))
    if (first := objective.first) is None:
        return found
    stopped = (found.status == Status.STALLED) | (found.status == Status.GOING)
    end = when(stopped, lambda: _across_kinks(first, found, box, effort), found)
    at = when(stopped & end.converged, lambda: objective.exact(end.theta), end.at)
    return either(end.converged, end._replace(at=at), found)


def _across_kinks(first: Expand, found: Outcome, box: Box, effort: Effort) -> Outcome:
    """Returns the end of BFGS from `found`.

    The scores of a single row or of a total show no scale, so then the Hessian stands in for them.
    """
    xp, positive = namespace(found), positive_matrix(found.at)

    def expand(theta: Array) -> Expansion:
        at = first(theta)
        squares = xp.diagonal(at.matrix)
        is_single = xp.isclose(at.matrix**2, xp.outer(squares, squares), atol=0).all()
        return at._replace(matrix=at.matrix + is_single * positive)

    return quasi_newton(expand, found.theta, box, effort)


def _within_domain(objective: Objective, start: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the end of Newton's method. If that jams at an edge, a barrier leads along it."""
    if objective.barrier is None:
        return newton(objective.exact, start, box, effort)
    xp = namespace(start)

    def stage(state: tuple[Array, Outcome, Outcome]) -> tuple[Array, Outcome, Outcome]:
        i, plain, last = state
        expand = with_barrier(objective, xp.asarray(_STAGES, start.dtype)[i])
        found = newton(expand, xp.where(i < 2, start, last.theta), box, effort)
        return i + 1, either(i == 0, found, plain), found

    def going(state: tuple[Array, Outcome, Outcome]) -> Array:
        i, plain, _ = state
        return (i == 0) | (plain.is_at_wall & (i < len(_STAGES)))

    _, plain, last = loop(going, stage, (xp.asarray(0), unevaluated(start), unevaluated(start)))
    is_lower = (last.at.value <= plain.at.value) & (last.status != Status.BAD_START)
    return either(last.converged | is_lower, last, plain)


def with_barrier(objective: Objective, weight: Array) -> Expand:
    """Returns the function plus `weight` times its barrier."""

    def added(theta: Array, own: Expansion) -> Expansion:
        assert objective.barrier is not None
        barrier = objective.barrier(theta)
        return own._replace(
            value=own.value + weight * barrier.value,
            gradient=own.gradient + weight * barrier.gradient,
            matrix=own.matrix + weight * barrier.matrix,
            failed=own.failed | barrier.failed,
        )

    def expand(theta: Array) -> Expansion:
        own = objective.exact(theta)
        return when((weight > 0) & ~own.failed, lambda: added(theta, own), own)

    return expand


def _onto_bounds(found: Outcome, box: Box, effort: Effort) -> Array:
    """Returns the point, with each parameter that is all but on a bound moved there."""
    xp, theta, at = namespace(found), found.theta, found.at
    nearer = xp.where(theta - box.lo < box.hi - theta, box.lo, box.hi)
    gap = abs(theta - nearer)
    cost = abs(xp.diagonal(at.matrix)) * gap**2 + abs(at.gradient) * gap
    share = max(_ON_BOUND**2, epsilon(theta))
    is_near = (cost < share * observation_size(at, effort)) & (xp.diagonal(at.matrix) > 0)
    # A parameter without effect has no such error: its distance must be small in itself too.
    is_near &= gap < _ON_BOUND * xp.maximum(abs(nearer), 1)
    return xp.where(found.converged & is_near, nearer, theta)
