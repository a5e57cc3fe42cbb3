"""Many densities of one form, evaluated together. They are on the last axis of every result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.head import Head
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.tracing.program import split_like

_ROUNDINGS = 1e3  # that a score may gather, in units of epsilon
_FLOOR_POWER = 0.4  # of epsilon: the share of the noise floor that this rounding error makes up


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Density:
    """`head` at `inputs`. An input has one entry for each density, or one for all, on axis 0."""

    inputs: list[jax.Array]
    head: Head = field(metadata={"static": True})
    count: int = field(metadata={"static": True})
    normalized: bool = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.head.dtype

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    @property
    def resolution(self) -> jax.Array:
        """The size of each score below which it may be nothing but rounding error."""
        varying = [v.reshape(len(v), -1).T for v in self.inputs[: len(self.head.varying)]]
        sizes = self._stacked([jnp.abs(jax.lax.stop_gradient(v)) for v in varying], ())
        return _ROUNDINGS * self.eps / jnp.where(jnp.isfinite(sizes), jnp.maximum(sizes, 1), 1)

    @property
    def noise_floor(self) -> jax.Array:
        """A floor for the squares of the features, so that rounding error need not be resolved."""
        floor = (self.resolution / self.eps**_FLOOR_POWER) ** 2
        return jnp.concatenate([jnp.zeros((1, self.count), self.dtype), floor])

    def log(self, y: jax.Array) -> jax.Array:
        return self.over(self.head.log, y)

    def scored(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the log-density, and the features (1, *score) on a new first axis."""
        log, scores = self.over(self.head.scored, y)
        found = log, self._stacked([jnp.ones_like(log)[None], *scores], y.shape[:-1])
        # Where the density is all but 0, a derivative of the score overflows, and has no weight.
        faint = log < np.log(jnp.finfo(self.dtype).tiny) / 3
        faint &= (log == -jnp.inf) | self.normalized
        return jax.tree.map(lambda v: jnp.where(faint, jax.lax.stop_gradient(v), v), found)

    def gaps(self, y: jax.Array) -> jax.Array:
        """Returns the values whose signs tell the density's pieces apart, on a new first axis."""
        return self.over(self.head.gaps, y)

    def moved(self, step: jax.Array) -> "Density":
        """Returns these densities, with `step` added to the varying inputs of each."""
        steps = split_like(step, self.head.varying)
        varying = [v + s for v, s in zip(self.inputs, steps, strict=False)]
        return replace(self, inputs=[*varying, *self.inputs[len(varying) :]])

    def _stacked(self, parts: list[jax.Array], nodes: tuple[int, ...]) -> jax.Array:
        shape = (*nodes, self.count)
        whole = [jnp.broadcast_to(part, (len(part), *shape)) for part in parts]
        return jnp.concatenate(whole) if whole else jnp.zeros((0, *shape), self.dtype)

    def over(self, f: Callable[..., PyTree], y: jax.Array) -> PyTree:
        """Returns `f(inputs, y)`. The nodes `y` are (..., densities), or (..., 1) if shared."""

        def at(node: jax.Array) -> PyTree:
            values = [*self.inputs, node]
            axes = [0 if len(v) > 1 else None for v in values]
            mapped = jax.vmap(lambda *v: f(v[:-1], v[-1:]), axes, out_axes=-1, axis_size=self.count)
            return mapped(*(v if len(v) > 1 else v[0] for v in values))

        results = jax.vmap(at, out_axes=-2)(y.reshape(-1, y.shape[-1]))
        return jax.tree.map(lambda r: r.reshape(*r.shape[:-2], *y.shape[:-1], self.count), results)
