"""The information along given steps, without what the rounding of a matrix cannot resolve.

Such information would pass for real, and give a finite error. The rounding error is of one size
along all steps of one length, so it is judged in an orthonormal basis of the steps: W = Q T.
"""

from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import eigh, inv, qr
from fisherjax.core.linalg.inverse import ROUNDINGS, Doubt, diagonal
from fisherjax.core.linalg.onset import pooled
from fisherjax.core.runtime.arrays import Array, frozen, is_traced, namespace, nan_unless

# How many roundings an entry of a matrix may be off by. A sum of a million rows passes 10.
_ENTRY_ROUNDINGS = 100
# How far a null vector may run along a flat step, against its length along the others. A pull too
# weak to be removed turns it as an error this many times as large would.
_MOST_FLAT = 30


class _Spectrum(NamedTuple):
    values: Array  # 0 where they are within the tolerance for the rank
    vectors: Array
    error: Array  # of an entry of the matrix

    @property
    def reciprocals(self) -> Array:
        return 1 / namespace(self).where(self.values == 0, np.inf, abs(self.values))

    @property
    def leak(self) -> Array:
        """The information that the error gives a null vector, by turning it towards the others."""
        return self.error**2 * self.reciprocals.sum(axis=-1, keepdims=True)


def resolved(C: Array, doubt: Doubt, W: Array, flat: Array, rounding: float) -> tuple[Array, Doubt]:
    """Returns Wᵀ C W, with exact zeros for what is not resolved, and its doubt.

    The columns of `flat` are nuisance steps without information, which `W` has not taken.
    """
    xp = namespace((C, doubt, W))
    ok = (xp.isfinite(W).all(axis=(-2, -1)) & xp.isfinite(C).all(axis=(-2, -1)))[..., None, None]
    fixed = xp.where(ok, frozen(W), np.eye(*W.shape[-2:], dtype=W.dtype))
    Q, T = qr(fixed)
    if is_traced(W):
        Q = Q + (W - fixed) @ inv(T)
    CQ = C @ Q
    U, pull = xp.where(ok, Q.mT @ CQ, 0), xp.where(ok, frozen(flat.mT @ CQ), 0)
    E, share = _without_pulled(frozen(U), pull, floor_along(flat, doubt.floor), rounding)
    own = diagonal(T.mT @ frozen(U) @ T)
    floor = floor_along(fixed, doubt.floor) + share * namespace((T, U)).abs(own)
    U, pull = E.mT @ U @ E, pull @ E

    spectrum, lengths = _spectrum(frozen(U), rounding), xp.linalg.norm(T, axis=-2)
    values, Y = spectrum.values[..., None], spectrum.vectors.mT @ T
    is_informed = abs(values * Y).max(axis=-2) > spectrum.error * lengths
    Y, S = Y * is_informed[..., None, :], T.mT @ U @ T
    is_singular = ok & (values == 0).any(axis=-2, keepdims=True)
    S = xp.where(is_singular, Y.mT @ (values * Y) + (S - frozen(S)), S)

    past_poles = ((pull @ spectrum.vectors) ** 2).sum(axis=-2) * spectrum.reciprocals
    leak = spectrum.leak + _MOST_FLAT**2 * past_poles.sum(axis=-1, keepdims=True)
    floor = xp.where(is_singular[..., 0], floor + leak * lengths**2, 0)
    lean = xp.linalg.norm(frozen(Q) @ (spectrum.vectors * (values == 0).mT), axis=-1)
    onset = pooled(xp.where(lean > ROUNDINGS * rounding, doubt.onset, 0))
    return nan_unless(ok, (S + S.mT) / 2), Doubt(floor, onset[..., None])


def floor_along(W: Array, floor: Array) -> Array:
    """Returns the `floor` of a matrix along each column of `W`."""
    return frozen((W * W * floor[..., None]).sum(axis=-2))


def _spectrum(U: Array, rounding: float) -> _Spectrum:
    values, vectors = eigh((U + U.mT) / 2)
    unit = rounding * abs(values).max(axis=-1, keepdims=True, initial=1)
    values = namespace(U).where(abs(values) <= ROUNDINGS * unit, 0, values)
    return _Spectrum(values, vectors, _ENTRY_ROUNDINGS * unit)


def _without_pulled(U: Array, pull: Array, floor: Array, rounding: float) -> tuple[Array, Array]:
    """Returns E such that Eᵀ U E is free of the `pull`, and the share of U that may leak past it.

    A nuisance step whose information is lost in rounding may still pull on the quantities, as a
    high power of calendar years does. It may then take all their information in that direction.
    A pull that the `floor` of its step explains is only rounding error.
    """
    xp, identity = namespace((U, pull)), np.eye(U.shape[-1], dtype=U.dtype)
    if xp is np and not pull.any():
        return identity, np.zeros(1, U.dtype)
    spectrum = _spectrum(U, rounding)
    values, V, _ = spectrum
    pull, own = pull @ V, values[..., None, :]
    pull = xp.where((own != 0) & (pull**2 > floor[..., None] * own), pull, 0)
    squares, directions = eigh(-pull.mT @ pull)  # the strongest first
    is_pulled = (-squares > (ROUNDINGS * rounding) ** 2) & (values >= 0).all(-1, keepdims=True)
    roots = xp.sqrt(spectrum.reciprocals)[..., None]
    Z, R = qr(roots * directions)
    Z = Z * is_pulled[..., None, :]
    E = identity - V @ (roots * Z) @ (V @ (values[..., None] * roots * Z)).mT
    strengths = xp.where(is_pulled, -squares * diagonal(R) ** 2, np.inf)
    return E, spectrum.leak / strengths.min(axis=-1, keepdims=True)
