"""Automatic derivatives against differences, for functions that are not plainly smooth."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import PyTree, namespace
from fisherjax.compiling import jit_if_traced
from fisherjax.engine.job import Chunk
from fisherjax.engine.passes import Pass
from fisherjax.engine.program import Op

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
    """Gives the number of rows whose derivatives along a line no step size confirms."""

    def start(self, line: Line) -> jax.Array:
        return jnp.zeros((), int)

    def step(self, line: Line, state: jax.Array, chunk: Chunk) -> jax.Array:
        return state + jnp.sum(self.flags(line, chunk).any(axis=1) & chunk.mask)

    def flags(self, line: Line, chunk: Chunk) -> jax.Array:
        """(rows, observations in a row), by the trapezoid rule over a short step."""
        (data, weights), n = chunk.rows, len(chunk.mask)
        eps, direction = float(jnp.finfo(self.dtype).eps), line.direction
        # An adaptive solver's derivative is only as good as its tolerance.
        rtol = min(
            eps ** (1 / 4) * (30 if any(map(iterates, self.likelihood.suspects)) else 1), 0.05
        )
        usual = 2.0 ** round(np.log2(eps) / 3)
        steps = jnp.array((0, *_STEPS), self.dtype) * usual

        def jet(t: jax.Array, row: list[Any]) -> jax.Array:
            f = self.likelihood.near(line.theta, row, line.consts)
            along = self.modes.jet(lambda t: f(line.theta + t * direction), t, self.order)
            return along.reshape(self.order + 1, -1)

        jets = jax.vmap(jet, (None, 0), out_axes=1, axis_size=n)
        width = self.likelihood.value.size if self.modes.forward else 1
        counts = True if weights is None else (weights != 0).reshape(n, width, -1).any(axis=2)

        # Step 0 is the origin, so that the function is compiled only once.
        def attempt(state: PyTree) -> PyTree:
            i, origin, doubtful = state
            here = jets(steps[i], data)
            origin = jnp.where(i == 0, here, origin)
            # What is not finite is not this check's to report.
            judged = jnp.isfinite(origin).all(axis=0) & counts
            size = jnp.where(judged, jnp.abs(origin[1:]), 0)
            typical = size.mean(axis=(1, 2), keepdims=True)
            error = (here - origin)[:-1] / steps[i] - (here + origin)[1:] / 2
            size += typical + jnp.where(jnp.abs(steps[i]) < 200 * usual, jnp.abs(here[1:]), 0)
            # The line is in standard errors, so a slope has a size of 1 even where it vanishes.
            floor = jnp.stack(
                [jnp.full_like(origin[1], rtol / 10), eps**0.5 * (1 + jnp.abs(origin[1]))]
            )
            agrees = jnp.isfinite(error) & (jnp.abs(error) <= rtol * size + floor[: self.order])
            # A step that is lost in rounding confirms nothing, unless the function is flat.
            flat = (jnp.abs(origin[1]) <= floor[0]) & (jnp.abs(steps[i]) >= usual)
            agrees &= flat | (here != origin)[:2].any(axis=0)
            return i + 1, origin, doubtful & judged & ~agrees

        shape = (self.order + 1, n, width)
        state = 0, jnp.zeros(shape, self.dtype), jnp.ones((self.order, n, width), bool)
        state = jax.lax.while_loop(lambda s: s[2].any() & (s[0] < len(steps)), attempt, state)
        return state[2].any(axis=0)
