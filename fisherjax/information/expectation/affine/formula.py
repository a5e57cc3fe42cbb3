"""The information of a family whose score is a + b y, and its confirmation by real sums.

The score has mean zero, so E y = -a / b. The second derivative is affine too, so its mean is its
value there. Both lines are drawn through points of the support, since a count cannot be its mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.moments import mass_tolerance
from fisherjax.core.integrate.segments import Run, Segment, clearance, farthest
from fisherjax.core.integrate.sums import tolerance
from fisherjax.core.integrate.sweep import sweep
from fisherjax.information.expectation.affine.family import Family
from fisherjax.information.expectation.quadrature.regularity import accepted_error

_ROUNDINGS = 4  # of each term of a log-density. At a Poisson mean of 1e12, they make 5%
_MOST_ROUNDING = 0.1  # beyond which a sum confirms nothing


class Formula(NamedTuple):
    information: jax.Array  # in u, or 0 where the formula does not apply
    mean: jax.Array
    deviation: jax.Array  # the standard deviation of y
    applies: jax.Array


@dataclass(frozen=True)
class Members:
    """Many densities of a family, on a segment that has a lower end."""

    family: Family
    density: Density
    segment: Segment

    @cached_property
    def formula(self) -> Formula:
        """What holds of each, if it is a regular density."""
        ends = self._ends
        rough = jax.lax.stop_gradient(_between(ends, [self._score(y) for y in ends]))
        # Points on the scale of the mean keep higher derivatives from overflowing.
        half = (rough - ends[0]) / 2
        near = [rough - half, jnp.minimum(rough + half, ends[1])]
        if isinstance(self.segment, Run):
            near = [jnp.floor(near[0]), jnp.ceil(near[1])]
        scores, curvatures = zip(*map(self._derivatives, near), strict=True)
        mean, information = _between(near, scores), -_between(curvatures, scores)

        tol, eps = tolerance(self.density.dtype), self.density.eps
        cancelled = eps * _between([abs(v) for v in curvatures], scores)
        applies = (half > 0) & (rough < ends[1]) & (abs(mean - rough) <= tol * half)
        applies &= (cancelled < tol * information) & self._is_one_piece
        slope = (scores[1] - scores[0]) / (near[1] - near[0])
        deviation = jnp.sqrt(information) / abs(slope)
        return Formula(jnp.where(applies, information, 0), mean, deviation, applies)

    @property
    def beyond_ends(self) -> list[jax.Array]:
        """The log-density just past each end, where a support that is cut short leaves mass."""
        lo, hi = self.segment
        steps = [1, 1] if isinstance(self.segment, Run) else [clearance(lo), clearance(hi)]
        logs = [self.density.log(y[None])[0] for y in (lo - steps[0], hi + steps[1])]
        pairs = zip(self.segment, logs, strict=True)
        return [jnp.where(jnp.isinf(end) | jnp.isnan(log), -jnp.inf, log) for end, log in pairs]

    def are_confirmed(self) -> jax.Array:
        """Returns for each whether sums give it mass 1, a centred score, and this information."""
        density, (information, mean, deviation, applies) = self.density, self.formula
        (mass, score), (_, square) = sweep(density, self.segment, mean, deviation, applies)
        rounding = self._rounding
        has_mass = abs(mass - 1) <= mass_tolerance(jnp.zeros_like(mass)) + rounding
        gap = jnp.maximum(abs(score) / jnp.sqrt(information), abs(square / information - 1))
        return applies & has_mass & (gap <= accepted_error(density.dtype) + rounding)

    @property
    def _rounding(self) -> jax.Array:
        """The error of the log-density near the mean, or 0 if that could hide a missing tail."""
        density, (_, mean, deviation, _) = self.density, self.formula

        def size(inputs: list[jax.Array], y: list[jax.Array]) -> jax.Array:
            terms = jnp.stack([abs(v).sum() for v in self.family.terms(*inputs, *y)])
            return jnp.where(jnp.isfinite(terms), terms, 0).sum()

        error = _ROUNDINGS * density.eps * density.over(size, mean[None])[0]
        tail = jnp.exp(jnp.maximum(*self.beyond_ends)) * jnp.maximum(deviation, 1)
        return jnp.where(tail < tolerance(density.dtype), jnp.minimum(error, _MOST_ROUNDING), 0)

    @cached_property
    def _ends(self) -> list[jax.Array]:
        """The least and the greatest y, as near as the density can be evaluated."""
        lo, hi = jax.lax.stop_gradient(self.segment)
        if not isinstance(self.segment, Run):
            lo, hi = lo + clearance(lo), hi - clearance(hi)
        return [lo, jnp.minimum(hi, farthest(self.density.dtype))]

    @property
    def _is_one_piece(self) -> jax.Array:
        """Whether the ends are valid, and no condition on y switches between them."""
        density, (lo, hi) = self.density, self._ends
        found = jnp.isfinite(lo)
        if isinstance(self.segment, Run):
            found &= (lo == jnp.floor(lo)) & (hi == jnp.floor(hi))
        if count := density.head.switch_count:
            first, last = (jnp.sign(density.gaps(y[None])[:count, 0]) for y in (lo, hi))
            found &= (first * last >= 0).all(axis=0)
        for divisor in density.over(lambda inputs, y: self.family.divisors(*inputs, *y), lo[None]):
            found &= divisor.reshape(-1) == 1
        return found

    def _score(self, y: jax.Array, u: jax.Array | None = None) -> jax.Array:
        density = self.density
        if u is not None:
            density = replace(density, inputs=[u, *density.inputs[1:]])
        return density.over(lambda *given: density.head.scored(*given)[1][0][0], y[None])[0]

    def _derivatives(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first and the second derivative of the log-density in u."""
        u = self.density.inputs[0]
        return jax.jvp(lambda u: self._score(y, u), (u,), (jnp.ones_like(u),))


def _between(values: Sequence[jax.Array], scores: Sequence[jax.Array]) -> jax.Array:
    """Returns a line that has these two `values`, at the place where the score is 0."""
    scale = 1 / (scores[1] - scores[0])
    return values[0] * (scores[1] * scale) - values[1] * (scores[0] * scale)
