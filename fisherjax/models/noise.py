"""Gaussian noise on a real array, by its precisions or by the Cholesky factor of its covariance."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Uncorrelated:
    precision: jax.Array  # 1 / sigma, which broadcasts to the mean; 0 masks an entry

    @property
    def _kept(self) -> jax.Array:
        # Not `precision != 0`, which would make every noise model piecewise.
        return jnp.isfinite(1 / self.precision) | ~jnp.isfinite(self.precision)

    def unmasked(self, v: jax.Array) -> jax.Array:
        return jnp.where(self._kept, v, 0)

    def whiten(self, v: jax.Array) -> jax.Array:
        return self.unmasked(v) * self.precision

    def colour(self, z: jax.Array) -> jax.Array:
        return z / jnp.where(self._kept, self.precision, jnp.inf)

    def log_normaliser(self, size: int) -> jax.Array:
        terms = jnp.log(jnp.where(self._kept, self.precision / math.sqrt(2 * math.pi), 1))
        return terms.sum() * (size // terms.size)

    def trace_root(self, change: jax.Array, size: int) -> jax.Array:
        """Returns an array whose squares sum to ½ tr (C⁻¹ dC)², for a `change` in the precision."""
        share = change / jnp.where(self._kept, self.precision, jnp.inf)
        return math.sqrt(2 * size / share.size) * share


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Correlated:
    factor: jax.Array  # lower triangular
    cov: jax.Array | None = None  # if it is a function: its derivative costs less than the factor's

    def unmasked(self, v: jax.Array) -> jax.Array:
        return v

    def whiten(self, v: jax.Array) -> jax.Array:
        return solve_triangular(self.factor, v.ravel(), lower=True)

    def colour(self, z: jax.Array) -> jax.Array:
        return (self.factor @ z.ravel()).reshape(z.shape)

    def log_normaliser(self, size: int) -> jax.Array:
        return -jnp.log(jnp.diagonal(self.factor) * math.sqrt(2 * math.pi)).sum()

    def trace_root(self, change: jax.Array, size: int) -> jax.Array:
        """Returns such an array for a `change` in the covariance."""
        half = solve_triangular(self.factor, change, lower=True)
        return solve_triangular(self.factor, half.T, lower=True) / math.sqrt(2)


type Noise = Uncorrelated | Correlated
