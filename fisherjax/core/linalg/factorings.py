"""Factorings of the small matrices of a fit: NumPy's on the host, and JAX's in a trace."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, is_traced
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient

_TIED = 8  # roundings, within which two eigenvalues are equal
_MOST_UNROLLED = 12  # rows, up to which elimination is written out


def eigh(A: Array) -> Any:
    """Returns eigenvalues and vectors. The derivative does not turn tied ones into each other."""
    return _traced_eigh(A) if is_traced(A) else np.linalg.eigh(A)


@jax.custom_jvp
def _traced_eigh(A: Array) -> tuple[jax.Array, jax.Array]:
    return tuple(jnp.linalg.eigh(A))


@_traced_eigh.defjvp
@lenient
@with_full_products
def _eigh_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = _traced_eigh(*primals)
    change = vectors.mT @ (tangents[0] + tangents[0].mT) @ vectors / 2
    gaps = values[..., None, :] - values[..., :, None]
    tied = abs(gaps) <= _TIED * jnp.finfo(gaps.dtype).eps * abs(values[..., None, :])
    turn = jnp.where(tied, 0, change / jnp.where(tied, 1, gaps))
    return (values, vectors), (change.diagonal(axis1=-2, axis2=-1), vectors @ turn)


def inv(A: Array) -> Any:
    return _traced_inv(A) if is_traced(A) else np.linalg.inv(A)


@jax.custom_jvp
def _traced_inv(A: Array) -> jax.Array:
    return jnp.linalg.inv(A)


_traced_inv.defjvps(with_full_products(lambda dA, inverse, _: -inverse @ dA @ inverse))


def qr(A: Array) -> Any:
    return _traced_qr(A) if is_traced(A) else np.linalg.qr(A)


@jax.custom_jvp
def _traced_qr(A: Array) -> tuple[jax.Array, jax.Array]:
    return jnp.linalg.qr(A)


# JAX's own rule runs after the caller's context has ended.
_traced_qr.defjvp(with_full_products(partial(jax.jvp, jnp.linalg.qr)))


def solve_positive(A: Array, b: Array) -> tuple[Any, Any]:
    """Returns A⁻¹b, and the least pivot, which is above 0 only if A is positive definite."""
    if not is_traced((A, b)):
        try:
            return np.linalg.solve(A, b), np.linalg.cholesky(A).diagonal().min() ** 2
        except np.linalg.LinAlgError:
            return b, np.zeros((), b.dtype)
    rows = jnp.column_stack([A, b])
    if len(b) > _MOST_UNROLLED:
        L = jnp.linalg.cholesky(rows[:, :-1])
        return jax.scipy.linalg.cho_solve((L, True), rows[:, -1:])[:, 0], L.diagonal().min() ** 2
    # Written out, elimination is several times faster than LAPACK on a batch.
    pivots = []
    for i in range(len(b)):
        pivots.append(rows[i, i])
        own = rows[i] / rows[i, i]
        rows = jnp.where(np.arange(len(b))[:, None] == i, own, rows - rows[:, i, None] * own)
    return rows[:, -1], jnp.stack(pivots).min()
