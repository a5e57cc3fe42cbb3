"""The pieces of a support, as lines along which panels of nodes are laid.

Arrays hold the two directions of travel on their last axis but one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.lobatto import LEVELS, NODES, continuous_rule, integer_rules
from fisherjax.core.integrate.sums import Nodes, watched, weigh

DIRECTIONS = np.array([[-1], [1]], np.float32)
# In roundings: the distance of a node from an end, the width of a peak, and the shortest panel.
_CLEARANCE, _NARROWEST, _SHORTEST = 32, 8, 64
_NOISY_POWER = 0.45  # of epsilon: so near its limit, u leaves y about half its digits


def farthest(dtype: np.dtype) -> float:
    """Returns the largest distance at which a density is evaluated (1e102), or 1 / the least."""
    return float(jnp.finfo(dtype).tiny) ** (-1 / 3)


def clearance(end: jax.Array) -> jax.Array:
    """Returns how far nodes stay from `end`, so that this distance is known to a few digits."""
    nearest = _CLEARANCE * jnp.finfo(end.dtype).eps * jnp.abs(jax.lax.stop_gradient(end))
    return jnp.where(jnp.isinf(end), 0, jnp.maximum(nearest, 1 / farthest(end.dtype)))


class Stretch(NamedTuple):
    """An interval with at least one finite end, mapped to the whole line of u.

    u is the logit of the position, or the logarithm of the distance from the one end. So every
    scale has its place, and a power law at an end becomes an exponential tail. Nodes are fixed in
    u, and so move with the ends.
    """

    lo: jax.Array
    hi: jax.Array

    @property
    def bounded(self) -> jax.Array:
        return jnp.isfinite(self.hi - self.lo)

    @property
    def limits(self) -> jax.Array:
        """The least and the greatest u."""
        lo, hi = jax.lax.stop_gradient(self)
        near = jnp.stack([clearance(lo), clearance(hi)])
        one_end = jnp.stack([near.max(axis=0), jnp.full_like(lo, farthest(lo.dtype))])
        return jnp.where(self.bounded, DIRECTIONS * jnp.log((hi - lo) / near), jnp.log(one_end))

    def _place(self, u: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the nearer end, the signed distance from it, and dy/du."""
        e = jnp.exp(jnp.where(self.bounded, -jnp.abs(u), u))
        share = jnp.where(self.bounded, 1 / (1 + e), 1)
        distance = jnp.where(self.bounded, self.hi - self.lo, 1) * e * share
        from_hi = jnp.where(self.bounded, u > 0, jnp.isinf(self.lo))
        end = jnp.where(from_hi, self.hi, self.lo)
        return end, jnp.where(from_hi, -distance, distance), distance * share

    def at(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns y, and roughly log dy/du."""
        end, offset, _ = self._place(u)
        return end + offset, jnp.where(self.bounded, jnp.log(self.hi - self.lo) - jnp.abs(u), u)

    def position_of(self, y: jax.Array) -> jax.Array:
        """Returns u, if the lower end is finite."""
        return jnp.log((y - self.lo) / jnp.where(self.bounded, self.hi - y, 1))

    def is_resolved(self, span: jax.Array, y: jax.Array) -> jax.Array:
        return span <= _NARROWEST * jnp.finfo(y.dtype).eps * jnp.abs(y)

    def set_out(self, u: jax.Array, width: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the origin, the length and the first step of each way from a peak at `u`."""
        return jnp.stack([u, u]), (self.limits - u) * DIRECTIONS, jnp.minimum(width, 4)

    def least_step(self, position: jax.Array) -> jax.Array:
        return _SHORTEST * jnp.finfo(position.dtype).eps * jnp.maximum(jnp.abs(position), 1)

    def is_noisy(self, left: jax.Array) -> jax.Array:
        """Returns whether so little of u is `left` that y may have lost half its digits."""
        return left < -_NOISY_POWER * np.log(jnp.finfo(left.dtype).eps)

    def fit(self, step: jax.Array, left: jax.Array) -> jax.Array:
        """Returns the step to take. The tail is extrapolated from the last, so it is no sliver."""
        return jnp.where(left < 1.5 * step, left, step)

    def searching_step(self, gone: jax.Array, fineness: jax.Array) -> jax.Array:
        return jnp.broadcast_to(2 / fineness, gone.shape)

    def panel(
        self, density: Density, level: jax.Array, position: jax.Array, step: jax.Array
    ) -> tuple[Nodes, jax.Array]:
        """Returns the nodes, and their weights and null rules."""
        rule = continuous_rule().astype(density.dtype)[:, :, None, None]
        end, offset, jacobian = self._place(position + DIRECTIONS * step * rule[0])
        y = end + offset
        log, f = density.scored(y)
        # Near an end other than 0, y is rounded by a fair share of its distance from that end.
        # There the log-density and the scores are linear in the logarithm of the distance.
        actual = jax.lax.optimization_barrier(y) - end
        z = jax.lax.stop_gradient((actual - offset) / (actual + offset))
        shift = 2 * z * (1 + z**2 / 3)  # log(actual / offset), for less than a logarithm costs
        span = jax.lax.stop_gradient(jnp.log(actual[-1] / actual[0]))
        power, slopes = (log[-1] - log[0]) / span, (f[:, -1:] - f[:, :1]) / span
        usable = (jnp.abs(power) < 2) & jnp.isfinite(slopes).all(axis=(0, 1))
        log = log - shift * jnp.where(usable, power, 0) - level
        f = f - shift * jnp.where(usable, slopes, 0)
        return weigh(y, log, f, jacobian), jnp.asarray(rule[1:])

    def tail(
        self, nodes: Nodes, step: jax.Array, gone: jax.Array, ended: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the moments beyond a panel, for a tail that is a power law, and their error.

        A beta density of shapes ½ has 1e-6 of its information above the last float before 1.
        """

        def beyond(back: int) -> jax.Array:
            chord = step * float(1 - continuous_rule()[0, -1 - back])
            w, f = nodes.w[-1], nodes.f[:, -1]
            # Not the logarithm of a ratio, whose derivative overflows in 1 / w².
            decay = (jnp.log(nodes.w[-1 - back]) - jnp.log(w)) / chord
            drift = (f - nodes.f[:, -1 - back]) / (chord * decay)
            mean = f + drift
            moments = w / decay * (mean[:, None] * mean + drift[:, None] * drift)
            return jnp.where(w > 0, jnp.where(decay > 0, moments, jnp.inf), 0)

        near, far = beyond(4), beyond(8)
        return near, jnp.abs(watched(near - far))


class Run(NamedTuple):
    """The integers from `lo` to `hi`, of which at least one is finite."""

    lo: jax.Array
    hi: jax.Array

    @property
    def bounded(self) -> jax.Array:
        return self._line.bounded

    @property
    def _line(self) -> Stretch:
        return Stretch(self.lo, self.hi + 1)

    @property
    def _longest(self) -> float:
        return 0.5 / float(jnp.finfo(self.lo.dtype).eps)

    @property
    def limits(self) -> jax.Array:
        far = jnp.where(self.bounded, jnp.log(self.hi - self.lo + 2), math.log(self._longest))
        return jnp.stack([jnp.where(self.bounded, -far, -1), far])

    def at(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, jacobian = self._line.at(u)
        return jnp.clip(jnp.floor(y), self.lo, self.hi), jnp.maximum(jacobian, 0)

    def position_of(self, y: jax.Array) -> jax.Array:
        return self._line.position_of(y + 0.5)

    def is_resolved(self, span: jax.Array, y: jax.Array) -> jax.Array:
        return span <= NODES / 2

    def set_out(self, u: jax.Array, width: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        y, jacobian = self.at(u)
        length = jnp.minimum(jnp.stack([y - self.lo, self.hi - y + 1]), self._longest)
        return jnp.stack([y - 1, y]), length, jnp.minimum(width, 1) * jnp.exp(jacobian)

    def least_step(self, position: jax.Array) -> jax.Array:
        return jnp.full_like(position, NODES)

    def is_noisy(self, left: jax.Array) -> jax.Array:
        return jnp.zeros(left.shape, bool)

    def fit(self, step: jax.Array, left: jax.Array) -> jax.Array:
        return jnp.ldexp(jnp.full_like(step, NODES), self._level(jnp.minimum(step, left)))

    def _level(self, step: jax.Array) -> jax.Array:
        return jnp.clip(jnp.frexp(step / NODES)[1] - 1, 0, LEVELS - 1)

    def searching_step(self, gone: jax.Array, fineness: jax.Array) -> jax.Array:
        return gone / fineness**2

    def panel(
        self, density: Density, level: jax.Array, position: jax.Array, step: jax.Array
    ) -> tuple[Nodes, jax.Array]:
        rule = jnp.asarray(integer_rules(), density.dtype)[:, :, self._level(step)]
        return self.nodes(density, level, position + DIRECTIONS * rule[0]), rule[1:]

    def nodes(self, density: Density, level: jax.Array | float, y: jax.Array) -> Nodes:
        log, f = density.scored(y)
        return weigh(y, jnp.where((y >= self.lo) & (y <= self.hi), log - level, -jnp.inf), f)

    def tail(
        self, nodes: Nodes, step: jax.Array, gone: jax.Array, ended: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns no moments, and an error that allows for a tail as slow as a power law."""
        error = self.remainder(nodes, gone)
        at_end = ended & jnp.isfinite(jnp.stack([self.lo, self.hi]))
        return jnp.zeros((len(nodes.f), *error.shape[1:]), error.dtype), jnp.where(at_end, 0, error)

    def remainder(self, nodes: Nodes, gone: jax.Array | float) -> jax.Array:
        w, f = nodes.w[-4:], nodes.f[:, -4:]
        return 8 * gone * jnp.stack([w * jnp.abs(f), w * f**2]).max(axis=2)


Segment = Stretch | Run
