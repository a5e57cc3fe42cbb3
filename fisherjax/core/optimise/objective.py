"""What `minimise` is given: a function in the forms that it has, and how hard to try."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.runtime.arrays import Array, Flag, Integer, Scalar, namespace

_LOSING = 1.2  # the growth of the rounding error in one step, above which the step loses digits


class Expansion(NamedTuple):
    """A function to second order at one point."""

    value: Any
    gradient: Any  # (p,)
    matrix: Array  # (p, p)
    magnitude: Scalar  # the sum of the sizes of the terms of `value`
    rounding: Any = 0.0  # of the value, where terms far larger than those cancel
    past_poles: Any = 0.0  # how many terms lie beyond a pole. No step adds to them
    failed: Flag = np.False_  # whether something is not finite
    doubtful: Flag = np.False_  # whether the derivatives may be finite and wrong

    def fails_after(self, before: "Expansion") -> Array:
        return self.failed | (self.past_poles > before.past_poles)

    def error_after(self, before: "Expansion") -> Array:
        """Returns the rounding error if a step loses digits, which its gain must then exceed."""
        eps = float(np.finfo(self.gradient.dtype).eps)
        is_losing = self.rounding > _LOSING * before.rounding + 100 * eps * before.magnitude
        return namespace(self).where(is_losing & (before.value < np.inf), self.rounding, 0)


class Value(NamedTuple):
    """A function at one point, without derivatives."""

    value: Any
    rounding: Array  # about its error
    past_poles: Array


class Knots(NamedTuple):
    """Where the kink of each parameter, such as a breakpoint, lies among the rows. NaN if none."""

    share: Array  # (p,): of the rows that lie below the kink
    quartiles: Array  # (3, p): the values at which that share is 1/2, 1/4 and 3/4


Expand = Callable[[Array], Expansion]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """Under a transformation, each callable must be a pytree. Only one of the first two is needed.

    Attributes:
        second: With the Hessian.
        first: With the outer products of the scores, if the Hessian is missing or may miss a kink.
        value: Without it, the derivatives are trusted, and no other start is tried.
        rough: A cheaper or safer stand-in, which brings the start closer.
        slopes: Without a matrix, if that is much cheaper. It brings the start closer still.
        barrier: Minus the logarithms of the distances to the edges of the domain.
        landmarks: Gives numbers near which a parameter that has no effect may find one.
        knots: Gives, for a point, `Knots`.
        may_bend: Whether there may be kinks beside which the Hessian is the one to report.
    """

    second: Expand | None
    first: Expand | None = None
    value: Callable[[Array], Value] | None = None
    rough: Expand | None = None
    slopes: Expand | None = None
    barrier: Expand | None = None
    landmarks: Callable[[], np.ndarray] | None = None
    knots: Callable[[Array], Knots] | None = None
    may_bend: bool = field(default=False, metadata={"static": True})

    @property
    def exact(self) -> Expand:
        exact = self.second or self.first
        assert exact is not None
        return exact

    @property
    def is_smooth(self) -> bool:
        """Whether the function has a Hessian, and no kinks."""
        return self.first is None


class Effort(NamedTuple):
    steps: Integer
    count: Any  # of observations
    weight: Scalar  # of an average one
    enough: Scalar = 0.0  # a decrement at which to stop early
    noise: Scalar = 0.0  # of the value, beyond rounding
    smooth: Flag | bool = True  # False if the function may be flat between two kinks
    closeness: Scalar = 0.0  # the decrement at which the rough stage ends
    restarts: Integer = 0  # the most starts that it may add, if its own lead to no plain minimum


def observation_size(here: Expansion, effort: Effort) -> Array:
    """Returns the unit in which changes of the value are judged: 1 for most log-likelihoods."""
    return namespace(here).minimum(effort.weight, here.magnitude / effort.count)
