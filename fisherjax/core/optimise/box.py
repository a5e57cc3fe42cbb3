"""Bounds on the parameters."""

from typing import Any, NamedTuple

from fisherjax.core.runtime.arrays import Array, namespace


class Box(NamedTuple):
    """The lower and upper bounds. Equal ones hold a parameter where it is."""

    lo: Array  # (p,), -inf where there is no bound
    hi: Array

    def touches(self, theta: Array) -> Array:
        return (theta <= self.lo) | (theta >= self.hi)

    def landed(self, theta: Array, ends: "Box") -> Array:
        """Returns `theta` with each parameter that touches a bound moved to that one of `ends`."""
        xp = namespace((self, theta, ends))
        return xp.where(theta <= self.lo, ends.lo, xp.where(theta >= self.hi, ends.hi, theta))

    def is_clear(self, theta: Array) -> Any:
        """Returns whether no parameter is on a bound, other than those that are held."""
        return (~self.touches(theta) | (self.lo >= self.hi)).all()

    def blocks(self, theta: Array, direction: Array) -> Array:
        ends = ((theta <= self.lo) & (direction < 0)) | ((theta >= self.hi) & (direction > 0))
        return ends | (self.lo >= self.hi)

    def holding(self, held: Array, theta: Array) -> "Box":
        """Returns the box in which the `held` parameters stay as they are in `theta`."""
        xp = namespace((self, held, theta))
        return Box(xp.where(held, theta, self.lo), xp.where(held, theta, self.hi))

    def clip(self, theta: Array) -> Array:
        return namespace((self, theta)).clip(theta, self.lo, self.hi).astype(self.lo.dtype)

    def ahead(self, direction: Array) -> Array:
        """Returns the end that each parameter meets along `direction`."""
        return namespace((self, direction)).where(direction > 0, self.hi, self.lo)
