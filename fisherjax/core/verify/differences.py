"""Automatic derivatives against differences, for functions that are not plainly smooth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.line import Line
from fisherjax.core.engine.passes import Pass
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.tracing.program import iterates
from fisherjax.core.tracing.ties import ties

# In standard errors of one observation. Each pair of neighbours is one attempt.
_REACHES = 2.0 ** np.array([-2, -3, -4, -7, -10, -13])
_AGREEMENT = 0.1  # the change between two reaches, as a share of the gap to the point itself
_CONTINUOUS = 1e-6  # the relative gap in the value that a limit may leave

# Multiples of the usual step. Both signs, since at a kink only one side can agree.
_STEPS = (1, -1, 1e-2, -1e-2, 1e2, -1e2, 1e-4, -1e-4, 1e4, -1e4, 1e-6, 1e5, 1e7)
_SHORT = 200  # times the usual step, within which the far end's derivatives also give the scale
_AGREES = 1 / 4  # the relative gap that is allowed, as a power of epsilon
_SOLVER_SLACK = 30  # an adaptive solver's derivative is only as good as its tolerance
_LOOSEST = 0.05  # the limit of that allowance, which single precision reaches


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

    def in_rows(self, line: Line, chunk: Chunk) -> jax.Array:
        return self._findings(line, chunk)[0]

    def _findings(self, line: Line, chunk: Chunk) -> tuple[jax.Array, jax.Array]:
        """Returns both as (rows, observations in a row), by the trapezoid rule on a short step."""
        (data, weights), n = chunk.rows, len(chunk.mask)
        eps, direction = float(jnp.finfo(self.dtype).eps), line.direction
        has_solver = any(map(iterates, self.likelihood.suspects))
        rtol = min(eps**_AGREES * (_SOLVER_SLACK if has_solver else 1), _LOOSEST)
        has_bands = bool(self.likelihood.bands) or self.likelihood.hides_bands
        usual = 2.0 ** round(np.log2(eps) / 3)
        reaches = np.outer(_REACHES if has_bands else [], [1, -1])
        steps = jnp.array([0, *reaches.flat, *(usual * np.array(_STEPS))], self.dtype)
        first_short = 1 + reaches.size
        is_near = self._may_be_special(line, chunk)
        after_origin = jnp.where(is_near.any(), 1, first_short)

        def jet(t: jax.Array, row: Sequence[Array]) -> jax.Array:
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
            size += jnp.where(jnp.abs(steps[i]) < _SHORT * usual, jnp.abs(here[1:]), 0)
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
        if not has_bands:
            return doubtful.any(axis=0), jnp.zeros((n, width), bool)
        judged, size, floor = sizes(kept[0])
        sides = kept[1:].reshape(*reaches.shape, *shape)
        spiked, is_special = _spikes(kept[0], sides, rtol * size + floor)
        judged &= is_near[:, None]
        return doubtful.any(axis=0) | (spiked & judged), is_special & judged

    def _may_be_special(self, line: Line, chunk: Chunk) -> jax.Array:
        """Returns the rows in which to look on both sides. Many kinks can mimic a special case."""
        likelihood, n = self.likelihood, len(chunk.mask)
        is_inside = partial(ties(likelihood.program, (), likelihood.bands), line.theta)
        each = jax.vmap(lambda row: is_inside(*row, *line.consts)[0], axis_size=n)
        return each(chunk.rows.data) | likelihood.hides_bands


def _spikes(origin: jax.Array, sides: jax.Array, least: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns where a derivative differs from its limit, and where only a derivative does.

    Args:
        origin: The value and its derivatives along a line, on the first axis.
        sides: The same at each of `_REACHES`, ahead and behind: (reaches, 2, *origin.shape).
        least: For each derivative, the gap that is more than rounding or a solver's error.
    """
    mean, half_rise = sides.mean(axis=1), abs(sides[:, 0] - sides[:, 1]) / 2
    gap = abs(mean[1:] - origin)
    is_settled = abs(mean[1:] - mean[:-1]) < _AGREEMENT * gap
    # Across a kink, the rise would not shrink with the reach.
    floor = _CONTINUOUS * (1 + abs(origin))
    shrinks = np.sqrt(_REACHES[1:] / _REACHES[:-1]).astype(origin.dtype).reshape(-1, 1, 1, 1)
    is_smooth = half_rise[1:] <= shrinks * half_rise[:-1] + _AGREEMENT * gap + floor
    found = (is_settled & jnp.cumprod(is_smooth, axis=1).astype(bool))[:, 1:] & (gap[:, 1:] > least)
    found = found.any(axis=1)
    is_continuous = gap[:, 0] <= shrinks[:, 0] * abs(mean[:-1, 0] - origin[0]) + floor[0]
    return found.any(axis=0), (found & is_continuous).any(axis=0)
