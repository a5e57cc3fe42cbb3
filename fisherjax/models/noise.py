"""Gaussian noise on a real array, by its precisions or by the Cholesky factor of its covariance."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

_BAND, _MOST_BANDS = 160, 12  # a factor gets a band for so many rows, up to so many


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

    def trace_root(self, changes: jax.Array, size: int) -> jax.Array:
        """Returns R, where RᵀR is ½ tr(C⁻¹ dC C⁻¹ dC), for the precision's Jacobian `changes`."""
        shares = changes / jnp.where(self._kept, self.precision, jnp.inf)[..., None]
        return math.sqrt(2 * size / self.precision.size) * shares.reshape(-1, changes.shape[-1])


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

    def trace_root(self, changes: jax.Array, size: int) -> jax.Array:
        """Returns such an R for the covariance's Jacobian. A column holds W dC Wᵀ, for W = L⁻¹."""
        n, changes = len(self.factor), jnp.moveaxis(changes, -1, 0)
        if n < 2 * _BAND or len(changes) == 1:  # the inverse would not repay its cost
            return jax.vmap(self._by_solves, out_axes=1)(changes)
        W = solve_triangular(self.factor, jnp.eye(n, dtype=self.factor.dtype), lower=True)
        count = min(n // _BAND, _MOST_BANDS)
        bands = [W[a:b, :b] for a, b in pairwise(n * i // count for i in range(count + 1))]
        # One change at a time, since XLA's batched products are slower.
        return jax.lax.map(partial(_triangle, bands, [band.T for band in bands]), changes).T

    def _by_solves(self, change: jax.Array) -> jax.Array:
        half = solve_triangular(self.factor, _symmetric(change), lower=True)
        return solve_triangular(self.factor, half.T, lower=True).ravel() / math.sqrt(2)


def _triangle(bands: list[jax.Array], transposes: list[jax.Array], change: jax.Array) -> jax.Array:
    """Returns the lower blocks of W dC Wᵀ, from the `bands` of W without their zeros.

    Those below the diagonal stand for their mirror images too. It takes a third of the work.
    """
    change, blocks = _symmetric(change), []
    halves = [band @ change[: band.shape[1], : band.shape[1]] for band in bands]
    for i, right in enumerate(transposes):
        below = (half[:, : len(right)] for half in halves[i + 1 :])
        blocks.append(jnp.concatenate([halves[i] / math.sqrt(2), *below]) @ right)
    return jnp.concatenate([block.ravel() for block in blocks])


def _symmetric(change: jax.Array) -> jax.Array:
    """Returns the part of `change` that Cholesky's factor sees."""
    return (change + change.T) / 2


type Noise = Uncorrelated | Correlated
