"""Coordinates in which the mean information over a space is the identity, whatever its units.

They come from the roots of the information, which keep twice the digits of the matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import diagonal, invert
from fisherjax.errors import DesignError, listing
from fisherjax.matrix.defects import directions
from fisherjax.matrix.table import combination

_RANK = 1e-10  # the least singular value of roots with unit columns, over the largest
_PLAIN = 1e-6  # above this ratio of eigenvalues the matrix has digits enough, and QR is not needed
_LEAN = 1e-8  # into the null space, by which a quantity is still determined
_INVOLVED = 1e-14  # a parameter with this squared share of the null space is named in the refusal
_NULL = 3e-14  # an eigenvalue of whitened information below this share of the largest is rounding


class Whitening(NamedTuple):
    """Each array has draws on its leading axis. Roots are whitened by T, and restored by R."""

    T: np.ndarray
    R: np.ndarray
    scale: np.ndarray  # of each parameter's column
    null: np.ndarray  # the directions that no point determines, as columns, after scaling
    log_volume: np.ndarray  # of the information, for each parameter
    noise: float  # the relative rounding error of whitened information

    def require_determined(self, J: np.ndarray, names: Sequence[str]) -> None:
        """Refuse quantities, with the Jacobian `J`, that no design on the space can estimate."""
        J = J / self.scale[:, None]
        lengths = np.linalg.norm(J, axis=-1)
        leans = np.linalg.norm(J @ self.null, axis=-1) > (_LEAN + self.noise) * lengths
        if not leans.any():
            return
        k = int(np.argmax(leans.any(axis=1)))
        P = self.null[k] @ self.null[k].T
        found = invert(np.eye(len(names)) - P)._replace(
            scale=1 / self.scale[k], projector=P, undetermined=diagonal(P) > _INVOLVED
        )
        steps = [f"({combination(terms)})" for terms in directions(names, found)]
        raise DesignError(
            f"The model cannot be identified on this space{f' at draw {k}' * (len(J) > 1)}: no "
            f"point determines the direction {listing(steps, 4)}. "
            "Widen the space, remove a redundant parameter, centre covariates that are nearly "
            "collinear, pass a prior as existing, or use Ds or c for what can be estimated."
        )


def whiten(A: np.ndarray, existing: np.ndarray) -> Whitening:
    """Returns the whitening for roots (draws, points, rank, p) and a root of what is in hand."""
    (_, n, _, p), rows = A.shape, A.reshape(len(A), -1, A.shape[-1])
    mean = rows.mT @ rows / n + existing.mT @ existing
    scale = np.sqrt(np.where(diagonal(mean) > 0, diagonal(mean), 1))
    values, V = np.linalg.eigh(mean / scale[..., None] / scale[:, None])
    if (values[:, 0] > _PLAIN * values[:, -1]).all():
        sizes = np.sqrt(values)
    else:
        R = np.concatenate([np.linalg.qr(rows, mode="r") / np.sqrt(n), existing], axis=1)
        _, sizes, V = np.linalg.svd(R / scale[:, None], full_matrices=False)
        V = V.mT
    largest = sizes.max(axis=1, keepdims=True)
    kept = sizes > _RANK * largest
    sizes = np.where(kept, sizes, 1)
    return Whitening(
        T=V * (kept / sizes)[:, None] / scale[..., None],
        R=(kept * sizes)[..., None] * V.mT * scale[:, None],
        scale=scale,
        null=V * ~kept[:, None],
        log_volume=2 * np.log(sizes * scale).mean(axis=1),
        noise=float(4 * np.finfo(float).eps * max(p, (largest / sizes).max())),
    )


def null_projector(M: np.ndarray) -> np.ndarray:
    """Returns the projector onto the directions in which a whitened M is only rounding error."""
    values, V = np.linalg.eigh(M)
    return (V * (values <= _NULL * values[..., -1:])[..., None, :]) @ V.mT
