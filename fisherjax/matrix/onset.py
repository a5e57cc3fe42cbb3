"""Changes that may raise a matrix's rank, along which the derivative of its inverse does not hold.

In reverse mode, the cotangent of the matrix cannot tell them from changes that keep the rank. So a
`Fisher` carries an *onset*: a zero for each parameter, whose derivative is not zero along a change
that may bring information of a new kind. An inverse that is singular there sends it NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, frozen, is_traced, unequal_shares


def onset_at_zero(weights: Any) -> jax.Array | None:
    """Returns zeros that move with those of `weights` that are 0, or None if none can move."""
    if not is_traced(weights):
        return None
    return jnp.where(weights == 0, weights - frozen(weights), 0)


def onset_of_entries(matrix: Array) -> jax.Array | None:
    """Returns the onset of a user's own matrix, of which any entry may raise the rank."""
    if not is_traced(matrix):
        return None
    return pooled(jnp.where(jnp.isfinite(matrix), matrix - frozen(matrix), 0))


def pooled(onset: Array) -> Array:
    """Returns a sum over the last axis in which changes do not cancel."""
    return (onset * unequal_shares(onset.shape[-1]).astype(onset.dtype)).sum(axis=-1)


def nan_along_rise(
    matrix: jax.Array, onset: jax.Array, projector: jax.Array, involved: jax.Array, tolerance: float
) -> jax.Array:
    """Returns zeros like `matrix`, whose derivative is NaN along a change that may raise its rank.

    `projector` is onto its null space, and `involved` says which parameters have a part in that.
    """

    def forward(_: Any, changes: Any) -> Any:
        change, starts = changes
        gain, size = (jnp.linalg.norm(M, axis=(-2, -1)) for M in (P @ change @ P, change))
        rises = (involved & (starts != 0)).any(axis=-1) & ~(gain <= tolerance * size)
        return _nan_where(rises[..., None, None], change), jnp.zeros_like(starts)

    def backward(_: Any, cotangents: Any) -> Any:
        is_used = (cotangents[0] != 0).any(axis=(-2, -1))
        return jnp.zeros_like(cotangents[0]), _nan_where(
            involved & is_used[..., None], cotangents[1]
        )

    # A product with NaN would spoil the derivatives that are 0 too. This is JAX's one public way
    # to give a function both a forward and a backward rule that look at what they are given.
    P, zeros = frozen(projector), (matrix - frozen(matrix), onset - frozen(onset))
    zeros = jax.tree.map(lambda v: jnp.where(jnp.isnan(v), 0, v), zeros)
    return jax.lax.custom_linear_solve(lambda v: v, zeros, forward, backward)[0]


def _nan_where(flags: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(flags, np.nan, jnp.zeros_like(like))
