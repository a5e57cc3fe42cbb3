"""Coordinates in which the mean information over a space is the identity, whatever its units.

They come from the roots of the information, which keep twice the digits of the matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import diagonal, invert, null_combinations
from fisherjax.errors import DesignError, listing
from fisherjax.matrix.table import combination

_RANK = 1e-10  # the least singular value of roots with unit columns, over the largest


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
        lean = np.linalg.norm(J @ self.null, axis=-1) > (1e-8 + self.noise) * np.linalg.norm(
            J, axis=-1
        )
        if not lean.any():
            return
        k = int(np.argmax(lean.any(axis=1)))
        inverse = invert(np.eye(len(names)) - self.null[k] @ self.null[k].T)
        P = self.null[k] @ self.null[k].T
        found = inverse._replace(
            scale=1 / self.scale[k], projector=P, undetermined=diagonal(P) > 1e-14
        )
        steps = [{names[int(i)]: v[i] for i in np.flatnonzero(v)} for v in null_combinations(found)]
        raise DesignError(
            f"The model cannot be identified on this space{f' at draw {k}' * (len(J) > 1)}: no "
            f"point determines the direction {listing([f'({combination(s)})' for s in steps], 4)}. "
            "Widen the space, remove a redundant parameter, centre covariates that are nearly "
            "collinear, pass a prior as existing, or use Ds or c for what can be estimated."
        )


def whiten(A: np.ndarray, existing: np.ndarray) -> Whitening:
    """For roots (draws, points, rank, p), and a root of the information in hand."""
    (_, n, _, p), rows = A.shape, A.reshape(len(A), -1, A.shape[-1])
    mean = rows.mT @ rows / n + existing.mT @ existing
    scale = np.sqrt(np.where(diagonal(mean) > 0, diagonal(mean), 1))
    values, V = np.linalg.eigh(mean / scale[..., None] / scale[:, None])
    if (values[:, 0] > 1e-6 * values[:, -1]).all():
        sizes = np.sqrt(values)
    else:
        R = np.concatenate([np.linalg.qr(rows, mode="r") / np.sqrt(n), existing], axis=1)
        _, sizes, V = np.linalg.svd(R / scale[:, None], full_matrices=False)
        V = V.mT
    largest = sizes.max(axis=1, keepdims=True)
    kept = sizes > _RANK * largest
    sizes = np.where(kept, sizes, 1)
    return Whitening(
        V * (kept / sizes)[:, None] / scale[..., None],
        (kept * sizes)[..., None] * V.mT * scale[:, None],
        scale,
        V * ~kept[:, None],
        2 * np.log(sizes * scale).mean(axis=1),
        float(4 * np.finfo(float).eps * max(p, (largest / sizes).max())),
    )


def null_projector(M: np.ndarray) -> np.ndarray:
    """Onto the directions in which a whitened M is only rounding error."""
    values, V = np.linalg.eigh(M)
    return (V * (values <= 3e-14 * values[..., -1:])[..., None, :]) @ V.mT
