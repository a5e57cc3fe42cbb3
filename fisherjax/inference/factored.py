"""The covariance of n quantities, in factors that take memory linear in n."""

import math
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import diagonal, with_unknowns
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.precision import with_full_products


class Factored(NamedTuple):
    """A M Aᵀ, except for the quantities that are flagged. Batch axes lead."""

    outer: Array | None  # A: (n, p), or None for the identity
    inner: Array  # M: (p, p)
    unknown: Array  # (n,): the variance is inf, and the covariances are NaN
    unusable: Array  # (n,): all are NaN

    @classmethod
    def from_matrix(cls, covariance: np.ndarray) -> "Factored":
        """Returns a covariance that is already formed, with its `inf` and NaN."""
        variances = np.asarray(diagonal(covariance))
        inner = np.where(np.isfinite(covariance), covariance, 0)
        return cls(None, inner, np.isinf(variances), np.isnan(variances))

    @with_full_products
    def finite_variances(self) -> Array:
        """Returns the diagonal of A M Aᵀ, whatever the flags."""
        A, M = self.outer, self.inner
        return diagonal(M) if A is None else (A @ M * A).sum(axis=-1)

    def stderr(self) -> Array:
        """Returns the errors. One that is 0, `inf` or NaN spoils no other's derivative."""
        xp = namespace(self)
        variances = xp.where(self.unusable, np.nan, self.finite_variances())
        variances = xp.where(self.unknown, np.inf, variances)
        plain = (variances > 0) & (variances < np.inf)
        return xp.where(plain, xp.sqrt(xp.where(plain, variances, 1)), variances)

    @with_full_products
    def matrix(self) -> Array:
        """Returns the (n, n) covariance, or raises `SizeError` if it cannot fit."""
        A, V, shape = self.outer, self.inner, self.unknown.shape
        if A is not None:
            remedy = "Use .stderr() or .confint(), which need no matrix, or take fewer quantities."
            require_room(math.prod(shape), shape[-1], V.dtype, copies=4, remedy=remedy)
            V = A @ V @ A.mT
        unusable = self.unusable[..., None]
        V = namespace(self).where(unusable | unusable.mT, np.nan, (V + V.mT) / 2)
        return with_unknowns(V, self.unknown)
