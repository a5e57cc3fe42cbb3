"""The moments of densities whose mean and spread are known, on panels that are laid beforehand.

It neither searches nor estimates its error, so it compiles fast, and noise does not hold it up. It
can confirm moments that are expected. Where it does not, only a march can say why.
"""

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.march import TAIL_SHARE, while_live
from fisherjax.core.integrate.segments import DIRECTIONS, Run, Segment
from fisherjax.core.integrate.sums import tolerance
from fisherjax.core.runtime.arrays import PyTree

_FIRST_PANEL = 8  # standard deviations
_MOST_PANELS = 128  # enough to halve the way from any count to an end, and to double it


def sweep(
    density: Density, segment: Segment, mean: jax.Array, deviation: jax.Array, live: jax.Array
) -> jax.Array:
    """Returns Σ w f fᵀ for each `live` density, from panels that double away from its `mean`."""
    u = segment.position_of(mean)
    width = _FIRST_PANEL * deviation / jnp.exp(segment.at(u)[1])
    origin, length, first = segment.set_out(u, jnp.stack([width, width]))
    level, negligible = jnp.zeros_like(mean), TAIL_SHARE * tolerance(density.dtype)

    def advance(state: PyTree) -> PyTree:
        panels, going, gone, moments = state
        step, left = jnp.maximum(first, gone), length - gone
        if isinstance(segment, Run):  # there may be a power law at the end
            step = jnp.minimum(step, left / 2)
        step = segment.fit(step, left)
        nodes, rule = segment.panel(density, level, origin + DIRECTIONS * gone, step)
        w = jnp.where(going, step * rule[0] * nodes.w, 0)
        moments += (w * nodes.f[:, None] * nodes.f).sum(axis=(2, 3))
        # The score is measured against its own variance, which may be far below 1.
        squares = nodes.f[:, -1] ** 2 / jnp.diagonal(moments).T[:, None]
        faded = nodes.w[-1] * (gone + step) * squares.sum(axis=0) < negligible
        return panels + 1, going & (step < left) & ~faded & (nodes.w[-1] > 0), gone + step, moments

    size = density.head.size + 1
    moments = jnp.zeros((size, size, density.count), density.dtype)
    state = jnp.asarray(0), live & (length > 0), jnp.zeros_like(first), moments
    return while_live(advance, state, _MOST_PANELS)[3]
