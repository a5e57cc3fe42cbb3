"""Changes that may raise a matrix's rank, along which the derivative of its inverse does not hold.

In reverse mode, the cotangent of the matrix cannot tell them from changes that keep the rank. So a
`Fisher` carries an *onset*: a zero for each parameter, whose derivative is not zero along a change
that may bring information of a new kind. An inverse that is singular there sends it NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, frozen, is_traced, unequal_shares


def onset_at_zero(weights: Any, dtype: np.dtype) -> Array:
    """Returns zeros that move with those of `weights` that are 0."""
    if not is_traced(weights):
        return np.zeros((), dtype)
    return jnp.where(weights == 0, _moving_zeros(weights.astype(dtype)), 0)


def onset_of_entries(matrix: Array) -> Array:
    """Returns the onset of a user's own matrix, of which any entry may raise the rank."""
    if not is_traced(matrix):
        return np.zeros(matrix.shape[:-1], matrix.dtype)
    return pooled(_moving_zeros(matrix))


def pooled(onset: Array) -> Array:
    """Returns a sum over the last axis in which changes do not cancel."""
    return (onset * unequal_shares(onset.shape[-1]).astype(onset.dtype)).sum(axis=-1)


def nan_along(rise: Array, matrix: Array) -> Array:
    """Returns `matrix`, with a derivative of NaN wherever the zero `rise` has one."""
    shares = unequal_shares(matrix.shape[-1]).astype(matrix.dtype)  # so that no contrast escapes
    return matrix + rise[..., None, None] * np.outer(shares, shares)


def zeros_unless_rising(
    matrix: Array, onset: jax.Array, projector: jax.Array, involved: jax.Array, tolerance: float
) -> jax.Array:
    """Returns zeros like `matrix`, whose derivative is NaN along a change that may raise its rank.

    `projector` is onto its null space, and `involved` says which parameters have a part in that.
    """

    def forward(_: Any, changes: Any) -> Any:
        change, starts = changes
        gain, size = (jnp.linalg.norm(M, axis=(-2, -1)) for M in (P @ change @ P, change))
        # A parameter without information has no units in which a gain could be small.
        is_first = (is_empty & (jnp.linalg.diagonal(change) != 0)).any(axis=-1)
        gains = is_first | ~(gain <= tolerance * size)
        rises = gains & (involved & (starts != 0)).any(axis=-1)
        return _nan_where(rises[..., None, None], change), jnp.zeros_like(starts)

    def backward(_: Any, cotangents: Any) -> Any:
        is_used = (cotangents[0] != 0).any(axis=(-2, -1))
        flags = involved & is_used[..., None]
        return jnp.zeros_like(cotangents[0]), _nan_where(flags, cotangents[1])

    P, is_empty = frozen(projector), jnp.linalg.diagonal(matrix) == 0
    # A product with NaN would also spoil the changes that are 0. This solve of nothing is how JAX
    # lets a forward and a backward rule both look at what they are given.
    zeros = _moving_zeros(matrix), _moving_zeros(onset)
    return jax.lax.custom_linear_solve(lambda v: v, zeros, forward, backward)[0]


def _moving_zeros(array: Array) -> jax.Array:
    """Returns zeros with the derivative of `array`."""
    return jnp.where(jnp.isfinite(array), array - frozen(array), 0)


def _nan_where(flags: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(flags, np.nan, jnp.zeros_like(like))
