"""Automatic derivatives against differences, for functions that are not plainly smooth."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import PyTree, namespace
from fisherjax.compiling import jit_if_traced
from fisherjax.engine.job import Chunk
from fisherjax.engine.passes import Pass
from fisherjax.engine.program import Op
from fisherjax.engine.special_cases import REACHES, spikes
from fisherjax.engine.ties import ties

# Multiples of the usual step. Both signs, since at a kink only one side can agree.
_STEPS = (1, -1, 1e-2, -1e-2, 1e2, -1e2, 1e-4, -1e-4, 1e4, -1e4, 1e-6, 1e5, 1e7)


class Line(NamedTuple):
    """The parameters `theta + t * direction`."""

    theta: Any
    consts: list[Any]
    scale: Any  # of each parameter: about the standard error from one observation

    @property
    def direction(self) -> jax.Array:
        """Fixed, but with no relation between its entries that a model could share."""
        rng, p = np.random.default_rng(0), self.theta.size
        generic = rng.choice([-1, 1], p) * rng.uniform(0.5, 1, p) / np.sqrt(p)
        return self.scale * generic.astype(self.theta.dtype)


@jit_if_traced()
def natural_scale(theta: Any, information: Any, most: float = 1e4) -> Any:
    """Each parameter's scale, from its `information` in one observation.

    It is at `most` that many times the parameter's size, in case the information is rounding error.
    """
    xp = namespace((theta, information))
    size, information = xp.maximum(xp.abs(theta), 1), xp.abs(information)
    known = information > 0
    scale = xp.minimum(xp.where(known, information, 1) ** -0.5, most * size)
    return xp.where(known, scale, size).astype(theta.dtype)


def iterates(op: Op) -> bool:
    return "while" in op.names


@dataclass(frozen=True)
class Differences(Pass):
    """Gives how many rows have derivatives along a line that differences do not confirm.

    And how many of those lie in a narrow special case, around which the function is smooth.
    """

    def start(self, line: Line) -> jax.Array:
        return jnp.zeros(2, int)

    def step(self, line: Line, state: jax.Array, chunk: Chunk) -> jax.Array:
        wrong, special = self._findings(line, chunk)
        return state + jnp.sum(jnp.stack([wrong, special]).any(axis=2) & chunk.mask, axis=1)

    def flags(self, line: Line, chunk: Chunk) -> jax.Array:
        return self._findings(line, chunk)[0]

    def _findings(self, line: Line, chunk: Chunk) -> tuple[jax.Array, jax.Array]:
        """Returns both as (rows, observations in a row), by the trapezoid rule on a short step."""
        (data, weights), n = chunk.rows, len(chunk.mask)
        eps, direction = float(jnp.finfo(self.dtype).eps), line.direction
        # An adaptive solver's derivative is only as good as its tolerance.
        rtol = min(
            eps ** (1 / 4) * (30 if any(map(iterates, self.likelihood.suspects)) else 1), 0.05
        )
        usual, reaches = 2.0 ** round(np.log2(eps) / 3), np.outer(REACHES, [1, -1])
        steps = jnp.array([0, *reaches.flat, *(usual * np.array(_STEPS))], self.dtype)
        first_short = 1 + reaches.size
        is_near = self._may_be_special(line, chunk)
        after_origin = jnp.where(is_near.any(), 1, first_short)

        def jet(t: jax.Array, row: list[Any]) -> jax.Array:
            f = self.likelihood.near(line.theta, row, line.consts)
            along = self.modes.jet(lambda t: f(line.theta + t * direction), t, self.order)
            return along.reshape(self.order + 1, -1)

        jets = jax.vmap(jet, (None, 0), out_axes=1, axis_size=n)
        width = self.likelihood.value.size if self.modes.forward else 1
        counts = True if weights is None else (weights != 0).reshape(n, width, -1).any(axis=2)

        def sizes(origin: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            """Returns which terms are judged, the sizes of their derivatives, and floors."""
            judged = jnp.isfinite(origin).all(axis=0) & counts  # others are not for this check
            size = jnp.where(judged, jnp.abs(origin[1:]), 0)
            # The line is in standard errors, so a slope has a size of 1 even where it vanishes.
            floor = jnp.stack(
                [jnp.full_like(origin[1], rtol / 10), eps**0.5 * (1 + jnp.abs(origin[1]))]
            )
            return judged, size + size.mean(axis=(1, 2), keepdims=True), floor[: self.order]

        # Step 0 is the origin, so that the function is compiled only once.
        def attempt(state: PyTree) -> PyTree:
            i, kept, doubtful = state
            here = jets(steps[i], data)
            kept = kept.at[i].set(here, mode="drop")
            judged, size, floor = sizes(origin := kept[0])
            error = (here - origin)[:-1] / steps[i] - (here + origin)[1:] / 2
            size += jnp.where(jnp.abs(steps[i]) < 200 * usual, jnp.abs(here[1:]), 0)
            agrees = jnp.isfinite(error) & (jnp.abs(error) <= rtol * size + floor)
            # A step that is lost in rounding confirms nothing, unless the function is flat.
            flat = (jnp.abs(origin[1]) <= floor[0]) & (jnp.abs(steps[i]) >= usual)
            agrees &= (flat | (here != origin)[:2].any(axis=0)) & (i >= first_short)
            return jnp.where(i == 0, after_origin, i + 1), kept, doubtful & judged & ~agrees

        shape = (self.order + 1, n, width)
        kept = jnp.full((first_short, *shape), jnp.nan, self.dtype)
        state = jnp.asarray(0), kept, jnp.ones((self.order, n, width), bool)
        _, kept, doubtful = jax.lax.while_loop(
            lambda s: s[2].any() & (s[0] < len(steps)), attempt, state
        )
        judged, size, floor = sizes(kept[0])
        sides = kept[1:].reshape(*reaches.shape, *shape)
        spiked, is_special = spikes(kept[0], sides, rtol * size + floor)
        judged &= is_near[:, None]
        return doubtful.any(axis=0) | (spiked & judged), is_special & judged

    def _may_be_special(self, line: Line, chunk: Chunk) -> jax.Array:
        """Returns the rows in which to look on both sides. Many kinks can mimic a special case."""
        likelihood, n = self.likelihood, len(chunk.mask)
        is_inside = partial(ties(likelihood.program, (), likelihood.bands), line.theta)
        each = jax.vmap(lambda row: is_inside(*row, *line.consts)[0], axis_size=n)
        return each(chunk.rows.data) | likelihood.hides_bands
