"""The rows at which each of some features is least and greatest, gathered during a fold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.job import Chunk
from fisherjax.core.runtime.arrays import Scalar
from fisherjax.core.runtime.devices import MOST_LANES


class Extremes(NamedTuple):
    """For each feature and then for its negative, the greatest value and the row that has it."""

    heights: jax.Array  # (extremes,), and -inf if no row counts
    rows: jax.Array  # (extremes, values)

    @classmethod
    def zeros(cls, features: int, values: int, dtype: jnp.dtype) -> "Extremes":
        return cls(jnp.zeros(2 * features, dtype), jnp.zeros((2 * features, values), dtype))

    @classmethod
    def among(cls, features: jax.Array, values: jax.Array, counts: jax.Array) -> "Extremes":
        """Returns those of the rows that count. The rows are on the last axis of each argument."""
        most = jnp.finfo(features.dtype).max
        heights = jnp.clip(jnp.concatenate([features, -features]), -most, most)
        heights = jnp.where(counts & ~jnp.isnan(heights), heights, -jnp.inf)
        best = heights.argmax(axis=1)
        return cls(jnp.take_along_axis(heights, best[:, None], axis=1)[:, 0], values[:, best].T)


class Records(NamedTuple):
    """The `Extremes` of each lane or device, on a first axis.

    A fold merges states by addition, so each takes its own slot, by the place of its first row.
    """

    owners: jax.Array  # how many have taken each slot
    extremes: Extremes

    @classmethod
    def empty(cls, zeros: Extremes) -> "Records":
        slots = 2 * max(MOST_LANES, jax.device_count())
        blank = jax.tree.map(lambda v: jnp.zeros((slots, *v.shape), v.dtype), zeros)
        return cls(jnp.zeros(slots, jnp.int32), blank)

    def including(self, new: Extremes, chunk: Chunk, n: Scalar) -> "Records":
        """Returns the records after a chunk of the `n` rows."""
        slots, (heights, rows) = len(self.owners), self.extremes
        place = jnp.asarray(chunk.start + chunk.mask.argmax(), heights.dtype) / n
        free = jnp.arange(slots) == jnp.floor(place * slots + 0.5).astype(int)
        is_first = ~self.owners.any()
        own = jnp.where(is_first, free, self.owners > 0)
        taken = own[:, None] & (is_first | (new.heights > heights))
        heights = jnp.where(taken, new.heights, heights)
        rows = jnp.where(taken[:, :, None], new.rows, rows)
        return Records(own.astype(self.owners.dtype), Extremes(heights, rows))

    @property
    def are_intact(self) -> jax.Array:
        return self.owners.max() == 1

    def overall(self) -> Extremes:
        heights = jnp.where(self.owners[:, None] > 0, self.extremes.heights, -jnp.inf)
        rows = self.extremes.rows[heights.argmax(axis=0), jnp.arange(heights.shape[1])]
        return Extremes(heights.max(axis=0), rows)
