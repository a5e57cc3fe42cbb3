"""The inverse of an information matrix, whatever its units and its rank."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import nan_unless

# An eigenvalue below this many roundings of the largest is zero. Summing a million rows leaves
# about a hundred.
_ROUNDINGS = 1000


class Inverse(NamedTuple):
    """Everything but `scale` describes the matrix scaled to a unit diagonal."""

    scale: jax.Array
    pseudo: jax.Array  # NaN unless the matrix is finite and has no negative eigenvalue
    undetermined: jax.Array
    projector: jax.Array  # onto the null space
    least: jax.Array  # the eigenvector of the least eigenvalue
    finite: jax.Array
    indefinite: jax.Array


def _invert(matrix: jax.Array, rounding: float) -> Inverse:
    finite = jnp.isfinite(matrix).all()
    diagonal = jnp.abs(jnp.diagonal(matrix))
    scale = 1 / jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = scale[:, None] * matrix * scale

    # Eigenvectors have no derivative at a repeated eigenvalue, so they only decide the rank.
    frozen = jax.lax.stop_gradient(jnp.where(finite, scaled, 0))
    # Beside a zero on the diagonal, any entry at all makes the matrix indefinite, in any units.
    beside_zero = (diagonal == 0)[:, None] | (diagonal == 0)
    values, vectors = jnp.linalg.eigh(jnp.where(beside_zero, jnp.sign(frozen), frozen))
    tolerance = _ROUNDINGS * rounding * jnp.abs(values).max()
    null = jnp.abs(values) <= tolerance
    indefinite = values[0] < -tolerance
    projector = (vectors * null) @ vectors.T
    pseudo = jnp.linalg.inv(scaled + projector) - projector

    # Rounding turns a null vector towards a parameter by about this much.
    drift = tolerance * jnp.linalg.norm(jax.lax.stop_gradient(pseudo), axis=0)
    undetermined = jnp.sqrt(jnp.diagonal(projector)) > jnp.minimum(drift, jnp.sqrt(tolerance))
    pseudo = nan_unless(finite & ~indefinite, (pseudo + pseudo.T) / 2)
    undetermined &= finite & ~indefinite
    return Inverse(scale, pseudo, undetermined, projector, vectors[:, 0], finite, indefinite)


def _covariance(inverse: Inverse) -> jax.Array:
    unknown = inverse.undetermined[:, None] | inverse.undetermined
    filler = jnp.where(jnp.eye(len(unknown), dtype=bool), jnp.inf, jnp.nan)
    return jnp.where(unknown, filler, inverse.scale[:, None] * inverse.pseudo * inverse.scale)


def _deviations(inverse: Inverse) -> jax.Array:
    return jnp.sqrt(jnp.where(inverse.undetermined, 1, jnp.diagonal(inverse.pseudo)))


def _stderr(inverse: Inverse) -> jax.Array:
    return jnp.where(inverse.undetermined, jnp.inf, inverse.scale * _deviations(inverse))


def _correlation(inverse: Inverse) -> jax.Array:
    deviations = _deviations(inverse)
    correlation = inverse.pseudo / (deviations[:, None] * deviations)
    return jnp.where(inverse.undetermined[:, None] | inverse.undetermined, jnp.nan, correlation)


_SUMMARIES = {"covariance": _covariance, "stderr": _stderr, "correlation": _correlation}


@partial(jax.jit, static_argnums=(1, 2))
def invert(matrix: jax.Array, summary: str, rounding: float) -> tuple[jax.Array, Inverse]:
    """The covariance, stderr or correlation of each matrix, and the inverse that it comes from.

    `rounding` is the relative precision of the entries.
    """

    def one(matrix: jax.Array) -> tuple[jax.Array, Inverse]:
        with jax.default_matmul_precision("highest"):
            inverse = _invert(matrix, rounding)
        return _SUMMARIES[summary](inverse), inverse

    for _ in range(matrix.ndim - 2):
        one = jax.vmap(one)
    return one(matrix)


def null_combinations(inverse: Inverse) -> list[np.ndarray]:
    """A basis of one matrix's null space, in the parameters' units, with few terms in each vector.

    Each vector has a 1 for a parameter of its own, so unrelated degeneracies come apart.
    """
    involved = np.asarray(inverse.undetermined)
    remaining = np.asarray(inverse.projector, float) * np.outer(involved, involved)
    projector, pivots = remaining.copy(), []
    for _ in range(round(np.trace(remaining))):  # pivoted Cholesky, preferring earlier names
        weights = np.diagonal(remaining)
        pivots.append(pivot := int(np.argmax(weights > weights.max() / 100)))
        remaining = remaining - np.outer(remaining[pivot], remaining[pivot]) / weights[pivot]
    pivots.sort()
    basis = np.linalg.solve(projector[np.ix_(pivots, pivots)], projector[pivots])
    basis[np.abs(basis) < np.sqrt(np.finfo(inverse.scale.dtype).eps)] = 0
    scale = np.asarray(inverse.scale, float)
    return [row * scale / scale[pivot] for row, pivot in zip(basis, pivots, strict=True)]
