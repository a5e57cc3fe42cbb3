"""Where a search ended, and what is known about that point."""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.optimise.objective import Expansion
from fisherjax.core.runtime.arrays import Array, Flag, namespace

_MANY_STEPS = 500  # a search that takes more is thought to have no end


class Status:
    """Why a search ended. NumPy compares plain integers far faster than those of an enum."""

    GOING = 0  # at the end, it means that the steps ran out
    CONVERGED = 1
    BAD_START = 2
    DIVERGING = 3  # the function levels off as parameters run to infinity
    UNBOUNDED = 4
    SADDLE = 5
    STALLED = 6
    KINK = 7  # a minimum at which the gradient jumps
    HIDDEN_SLOPE = 8  # lower values keep turning up where the derivatives show none
    NO_DERIVATIVE = 9  # a parameter changes the value in jumps, or behind a stopped gradient
    NO_CURVATURE = 10  # a smooth function that is not flat, though its Hessian is singular


class Shape:
    """What the values show along a direction. Each direction belongs to one parameter."""

    CURVED = 0  # as the Hessian says
    FLAT = 1  # level along a line
    RIDGE = 2  # level along a curve
    LIMIT_UP = 3  # level from here on as the parameter grows, and higher the other way
    LIMIT_DOWN = 4
    PEAK = 5  # higher on both sides, though the Hessian does not show it
    STEPS = 6  # it changes, and has no derivative
    IDLE = 7  # level in this parameter alone


class Outcome(NamedTuple):
    theta: Any
    at: Expansion
    status: Any  # a `Status`
    steps: Array
    heading: Any  # the last long step, in natural units: it shows which parameters are at fault
    wall: Any  # the last point that was refused, if the function was not finite there; else NaN
    shapes: Array  # a `Shape` for each parameter
    offset: Array  # at a kink, the short step to the side whose Hessian is in `at`

    @property
    def converged(self) -> Any:
        return (self.status == Status.CONVERGED) | (self.status == Status.KINK)

    @property
    def limits(self) -> Array:
        """The way, 1 or -1, in which each parameter's direction is level from here on; else 0."""
        return 1 * (self.shapes == Shape.LIMIT_UP) - 1 * (self.shapes == Shape.LIMIT_DOWN)

    @property
    def levels_off(self) -> Flag:
        """Whether the value seems to be the least one, though it is reached only in a limit."""
        return (self.status == Status.DIVERGING) | self.limits.any()

    @property
    def is_at_wall(self) -> Flag:
        is_stuck = (self.status == Status.STALLED) | (self.status == Status.SADDLE)
        return is_stuck & namespace(self.wall).isfinite(self.wall).all()


def unevaluated(theta: Array) -> Outcome:
    """Returns an outcome at `theta` that any other one beats."""
    xp = namespace(theta)
    zeros, inf = xp.zeros_like(theta), xp.asarray(np.inf, theta.dtype)
    at = Expansion(inf, zeros, xp.eye(len(theta), dtype=theta.dtype), zeros[0], zeros[0], inf)
    going, shapes = xp.asarray(Status.GOING), xp.zeros(len(theta), int)
    return Outcome(theta, at, going, xp.asarray(0), zeros, zeros + np.nan, shapes, zeros)


def failure_at(theta: Array) -> Expansion:
    """Returns the expansion of a function that is not finite at `theta`."""
    return unevaluated(theta).at._replace(failed=np.True_)


def is_cut_short(found: Outcome) -> Array:
    """Returns whether the steps ran out only because the caller allowed few."""
    return (found.status == Status.GOING) & (found.steps < _MANY_STEPS)
