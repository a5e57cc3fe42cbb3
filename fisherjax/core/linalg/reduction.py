"""The information on a few quantities when the rest are unknown: Schur complements, at any rank."""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import inv, qr
from fisherjax.core.linalg.inverse import (
    ROUNDINGS,
    Doubt,
    Inverse,
    diagonal,
    invert,
    rank_scale,
    scaled_by,
)
from fisherjax.core.linalg.onset import nan_along
from fisherjax.core.linalg.resolution import floor_along, resolved
from fisherjax.core.runtime.arrays import Array, frozen, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.precision import with_full_products

# Steps against the residual, after a product with the inverse of an ill-conditioned matrix.
_REFINEMENTS = 2
_PULL_MARGIN = 10  # over the largest pull that a direction with unresolved information can have


class Reduced(NamedTuple):
    matrix: Any  # NaN if the nuisance block is indefinite
    doubt: Doubt
    steps: Array  # W: how the parameters best follow each quantity. The matrix is Wᵀ F W.
    independent: Any = np.True_


@jit_if_traced(2, 3)
@with_full_products
def marginalised(F: Array, doubt: Doubt, index: tuple[int, ...], rounding: float) -> Reduced:
    """Returns the information on the parameters at `index`, when the rest are unknown."""
    xp, p, kept = namespace((F, doubt)), F.shape[-1], np.array(index)
    rest = np.setdiff1d(np.arange(p), kept)
    C, scale, doubt = _scaled(F, doubt, rounding)
    rows = C[..., rest, :]
    block, cross = rows[..., rest], rows[..., kept]
    nuisance = invert(block, rounding, Doubt(*(v[..., rest] for v in doubt)))
    follow = -_solved(block, nuisance, cross)
    own = xp.broadcast_to(np.eye(len(kept), dtype=F.dtype), (*F.shape[:-2], len(kept), len(kept)))
    order = np.argsort(np.append(kept, rest))
    W = xp.concatenate([own, follow], axis=-2)[..., order, :] / scale[..., None, kept]
    W = nan_unless(_is_stationary(rows @ W, C, W, rounding), W)
    N = np.eye(p, dtype=F.dtype)[:, rest]
    return Reduced(*_along(C, doubt, W, nuisance, N, rounding), scale[..., None] * W)


@jit_if_traced(3)
@with_full_products
def transformed(F: Array, doubt: Doubt, J: Array, rounding: float) -> Reduced:
    """Returns the information on the quantities with Jacobian `J`, which are p at most."""
    xp, p = namespace((F, doubt, J)), F.shape[-1]
    C, scale, doubt = _scaled(F, doubt, rounding)
    J = J * scale[..., None, :]
    sizes = xp.linalg.norm(frozen(J), axis=-1, keepdims=True)
    Q, T = qr((J / xp.where(sizes > 0, sizes, 1)).mT)
    independent = (xp.abs(diagonal(T)) > ROUNDINGS * rounding).all(axis=-1)
    T = xp.where(independent[..., None, None], T, np.eye(T.shape[-1], dtype=T.dtype))
    # R moves each quantity by 1, and K projects on the steps that move none.
    R, K = Q @ inv(T).mT / sizes.mT, np.eye(p, dtype=F.dtype) - Q @ Q.mT
    block = K @ C @ K + Q @ Q.mT
    nuisance = invert(block, rounding, doubt._replace(floor=floor_along(K, doubt.floor)))
    W = R - K @ _solved(block, nuisance, K @ (C @ R))
    W = nan_unless(independent[..., None, None] & _is_stationary(K @ (C @ W), C, W, rounding), W)
    matrix, doubt = _along(C, doubt, W, nuisance, frozen(K), rounding)
    return Reduced(matrix, doubt, scale[..., None] * W, independent)


def _scaled(F: Array, doubt: Doubt, rounding: float) -> tuple[Array, Array, Doubt]:
    """Returns `F` in the units in which its rank is judged, their scale, and its doubt in them."""
    scale = rank_scale(frozen(F), rounding, doubt)
    return scaled_by(scale, F), scale, doubt._replace(floor=doubt.floor * scale * scale)


def _solved(A: Array, inverse: Inverse, B: Array) -> Array:
    """Returns A⁻B, with a residual that is only rounding error."""
    G = inverse.generalised
    X = G @ B
    for _ in range(_REFINEMENTS):
        X = X + G @ (B - A @ X)
    return X


def _is_stationary(pull: Array, C: Array, W: Array, rounding: float) -> Array:
    """Whether no nuisance step pulls on `W`. If one without information does, C is indefinite."""
    lengths = namespace(W).linalg.norm(frozen(W), axis=-2, keepdims=True)
    size = abs(frozen(C)).sum(axis=-1, keepdims=True).max(axis=-2, keepdims=True)
    is_small = abs(pull) <= _PULL_MARGIN * (ROUNDINGS * rounding * size) ** 0.5 * lengths
    return is_small.all(axis=(-2, -1), keepdims=True)


def _along(
    C: Array, doubt: Doubt, W: Array, nuisance: Inverse, N: Array, rounding: float
) -> tuple[Array, Doubt]:
    """Returns Wᵀ C W and its doubt. The columns of `N` are the steps of the `nuisance` block."""
    xp = namespace((C, doubt, W))
    flat = N @ frozen(nuisance.scale[..., None] * nuisance.projector)
    flat = flat / xp.maximum(xp.linalg.norm(flat, axis=-2, keepdims=True), 1)
    S, doubt = resolved(C, doubt, W, flat, rounding)
    return nan_along(nuisance.rise, S), doubt
