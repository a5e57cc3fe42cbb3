"""The arrays of a fit, and the covariance that follows from them."""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import Inverse, diagonal, invert
from fisherjax.core.runtime.arrays import Array, Flag, namespace
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.inference.factored import Factored
from fisherjax.inference.fitting.divergence import moves_along
from fisherjax.matrix.delta import undetermined

_ROUNDINGS = 10  # of the terms of a sandwich, within which its variance is not above 0


class Numbers(NamedTuple):
    """Vectors and matrices are in the free parameters, but for `values`. Batch axes lead."""

    values: Array
    loglik: Any
    count: Any
    converged: Flag
    on_bound: Array
    curvature: Array  # from which the rank is read, whatever the covariance
    bread: Any
    meat: Any
    bounds: tuple[Array, ...]  # of all parameters
    fingerprint: Any  # of the responses. In a pickle of version 0.2.0, it is the sum of |y|
    directions: Array | None = None  # those of a `Divergence`, if there is one
    onset: Any = None  # moves with the weights that are 0, as in `matrix/onset.py`

    @property
    def diverged(self) -> Array:
        if self.directions is None:
            return self.on_bound & False
        return (self.directions != 0).any(axis=-2)

    @property
    def held(self) -> Array:
        """The parameters that the covariance takes as known: those on a bound, and the pivots."""
        if self.directions is None:
            return self.on_bound
        return self.on_bound | (diagonal(self.directions) != 0)

    @property
    def rank(self) -> Array:
        return invert(self.without_held(self.curvature, 1)).rank

    def without_held(self, matrix: Array, own: int) -> Array:
        """Returns `matrix` with `own` times the identity for the parameters that are held."""
        held = self.held
        identity = own * np.eye(held.shape[-1], dtype=matrix.dtype)
        return namespace(self).where(held[..., :, None] | held[..., None, :], identity, matrix)

    def local(self, is_clustered: bool) -> Array:
        """Returns which parameters have scores that sum to 0 in every cluster."""
        if not is_clustered:
            return self.on_bound & False
        return (diagonal(self.meat) == 0) & (diagonal(self.bread) != 0) & ~self.held

    @with_full_products
    def covariance(
        self, inverse: Inverse, local: Array, J: Array | None, depends: Any
    ) -> tuple[Factored, Array]:
        """Returns the covariance, and which of its variances came out as 0 or less.

        It is that of the parameters, or of the functions of them that have the Jacobian `J`.
        `depends` says which parameters each of those reads, and `inverse` is that of the bread.
        """
        V, unknown = self.without_held(inverse.generalised, 0), inverse.undetermined | self.diverged
        on_bound = self.on_bound
        if J is not None:
            V, unknown = J @ V, undetermined(J, inverse)
            on_bound, local = ((depends & v[..., None, :]).any(axis=-1) for v in (on_bound, local))
        if J is not None and self.directions is not None:
            unknown |= moves_along(J, self.directions, (V * J).sum(axis=-1))
            # Far out, a derivative is rounded to 0.
            unknown |= (J == 0).all(axis=-1) & (depends & self.diverged[..., None, :]).any(axis=-1)
        unusable = on_bound | local
        if self.meat is None:
            inner = self.without_held(inverse.generalised, 0)
            return Factored(J, inner, unknown, unusable), unknown & False
        xp, meat = namespace((V, self.meat)), self.without_held(self.meat, 0)
        found, size = Factored(V, meat, unknown, unusable), xp.abs(V)
        rounding = _ROUNDINGS * np.finfo(V.dtype).eps * (size @ xp.abs(meat) * size).sum(axis=-1)
        moves = (V != 0).any(axis=-1)
        negative = (found.finite_variances() <= rounding) & moves & ~unknown & ~on_bound
        return found._replace(unusable=unusable | negative), negative
