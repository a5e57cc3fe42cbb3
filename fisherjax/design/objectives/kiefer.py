"""D, A, E, Ds, c and I are one family, Kiefer's: a power mean of the eigenvalues of Kᵀ M⁻¹ K."""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np

from fisherjax.design import criteria
from fisherjax.design.objectives.objective import Hessian, LogEfficiency, Tangent, power_mean
from fisherjax.design.whitening import Whitening, null_projector
from fisherjax.errors import DesignError
from fisherjax.matrix.fisher import Fisher

_LOW_RANK = 4  # of a point, up to which an update beats a new factoring
_LEAN = 2e-8  # into the null space, by which a quantity is still determined
_POWERS = (criteria.D, 0.0), (criteria.A, 1.0), (criteria.E, np.inf)


@dataclass(frozen=True, eq=False)
class Kiefer(LogEfficiency):
    K: np.ndarray  # (draws, p, quantities)
    power: float  # 0 for a determinant, 1 for a trace, inf for the largest
    shift: np.ndarray  # of each draw's ψ, for a K whose columns were made orthonormal

    @property
    def smooth(self) -> bool:
        return super().smooth and self.power < np.inf

    @property
    def rank(self) -> int:
        lengths = np.linalg.norm(self.K, axis=-2, keepdims=True)
        return int(np.linalg.matrix_rank(self.K / np.where(lengths > 0, lengths, 1)).max())

    @property
    def _is_D(self) -> bool:
        return self.power == 0 and self.K.shape[-1] == self.K.shape[-2]

    def _softened_power(self, soft: float) -> float:
        return min(self.power, 1 / soft) if soft else self.power

    def for_draw(self, k: int) -> Self:
        return replace(self, weights=np.ones(1), K=self.K[k : k + 1], shift=self.shift[k : k + 1])

    def each(self, M: np.ndarray, soft: float) -> np.ndarray:
        L, q = np.linalg.cholesky(M), self.K.shape[-1]
        if self._is_D:
            return self.shift + 2 * np.log(L.diagonal(axis1=-2, axis2=-1)).mean(axis=-1)
        Z = np.linalg.solve(L, self.K)
        if self.power == 1:
            return -np.log(np.square(Z).sum(axis=(-2, -1)) / q)
        logs = 2 * np.log(np.linalg.svd(Z, compute_uv=False))
        return self.shift - power_mean(logs, 1 / q, self._softened_power(soft))[0]

    def each_exactly(self, M: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        P, q = null_projector(M), self.K.shape[-1]
        lean = np.linalg.norm(P @ self.K, axis=-2) > _LEAN * np.linalg.norm(self.K, axis=-2)
        value = np.where(lean.any(axis=-1), -np.inf, self.each(M + P, 0))
        total = value + np.log(self.multiple)
        if self.power == 0:
            return value, -q * total
        return value, q * np.exp(-total) if self.power == 1 else -np.exp(total)

    def _spectrum(self, M: np.ndarray, soft: float) -> tuple[np.ndarray, ...]:
        """Returns ψ, axes in which M is 1 and variances diagonal, their logs, and their shares."""
        L, (p, q) = np.linalg.cholesky(M), self.K.shape[-2:]
        inverse = np.linalg.inv(L)
        if self._is_D:
            value = self.shift + 2 * np.log(L.diagonal(axis1=-2, axis2=-1)).mean(axis=-1)
            return value, inverse.mT, np.zeros(M.shape[:2]), np.full(M.shape[:2], 1 / p)
        U, deviations, _ = np.linalg.svd(inverse @ self.K)
        logs = 2 * np.log(np.maximum(deviations, 1e-150))
        value, shares = power_mean(logs, 1 / q, self._softened_power(soft))
        rest = np.zeros((len(M), p - q))  # axes that no quantity involves, whose variance is 0
        logs, shares = np.hstack([logs, rest - 1e3]), np.hstack([shares + 0 * logs, rest])
        return self.shift - value, inverse.mT @ U, logs, shares

    def each_tangent(self, M: np.ndarray, soft: float) -> tuple[Tangent, Hessian]:
        value, U, logs, shares = self._spectrum(M, soft)
        (p, q), t = self.K.shape[-2:], self._softened_power(soft)

        def curvature(A: np.ndarray, weights: np.ndarray) -> np.ndarray:
            K, m, r, _ = A.shape
            B = (A.reshape(K, m * r, p) @ U).reshape(A.shape)
            if K * r == 1 and self.power <= 1:  # the sum below, without forming its terms
                B = B[0, :, 0]
                P = B @ B.T
                if self._is_D:
                    return P * P / p
                Q = (B * shares) @ B.T
                return 2 * P * Q - (np.outer(*[Q.diagonal()] * 2) if t else q * Q * Q)
            a, b = np.triu_indices(q, 1, p)
            differences: np.ndarray = logs[:, a] - logs[:, b]
            gap: np.ndarray = np.maximum(differences, 1e-100)
            turning = 2 * shares[:, a] * np.expm1(-(t + 1) * gap) / np.expm1(-gap)
            information = B[..., :q].mT @ B
            own = information.diagonal(axis1=-2, axis2=-1)
            centred = own - (own @ shares[:, :q, None])
            terms = np.concatenate([information[..., a, b], own, centred], axis=-1)
            sizes = weights[:, None] * np.hstack([turning, shares[:, :q], t * shares[:, :q]])
            factor = (terms * np.sqrt(sizes)[:, None]).transpose(1, 0, 2).reshape(m, -1)
            return factor @ factor.T

        return Tangent(value, U[..., :q], shares[:, :q]), curvature

    def swap_cost(self, rank: int, p: int) -> int:
        if self._is_D and 1 < rank <= _LOW_RANK:
            return 5 * rank * rank * p
        return 10 if rank == 1 and self.power <= 1 else super().swap_cost(rank, p)

    def each_swap(self, M: np.ndarray, out: np.ndarray, into: np.ndarray, soft: float) -> Any:
        if self._is_D and 1 < out.shape[-2] <= _LOW_RANK:
            return self.shift + _log_determinants(M[:, None] - out.mT @ out, into) / M.shape[-1]
        if out.shape[-2] > 1 or self.power > 1:
            return super().each_swap(M, out, into, soft)
        (value, U, _, shares), q = self._spectrum(M, soft), self.K.shape[-1]
        a, b = out[..., 0, :] @ U, into[..., 0, :] @ U[:, None]

        def products(metric: np.ndarray) -> tuple[np.ndarray, ...]:
            left = a * metric[:, None]
            across = left @ b[:, 0].mT if b.shape[1] == 1 else (b @ left[..., None])[..., 0]
            return (left * a).sum(-1)[..., None], across, (b * b @ metric[:, None, :, None])[..., 0]

        def determinant(aa: np.ndarray, ab: np.ndarray, bb: np.ndarray) -> np.ndarray:
            """Returns the new determinant over the old, by two updates of rank 1."""
            ratio = ab * ab
            ratio += (1 - aa) * (1 + bb)
            return np.maximum(ratio, 1e-300, out=ratio)

        ratio = determinant(*(found := products(np.ones_like(shares))))
        if self.power == 1:
            (aa, ab, bb), (aQa, aQb, bQb) = found, products(shares)
            gain = -np.log1p(((1 + bb) * aQa - 2 * ab * aQb - (1 - aa) * bQb) / ratio)
        else:
            gain = np.log(ratio if self._is_D else ratio / determinant(*products(shares == 0))) / q
        return np.moveaxis(value[:, None, None] + gain, 0, -1)


def _log_determinants(M: np.ndarray, A: np.ndarray) -> np.ndarray:
    """Returns log det (M + AᵀA) = log det M + log det (I + A M⁻¹ Aᵀ), with `each_swap`'s axes."""
    L, rank = np.linalg.cholesky(M), A.shape[-2]
    W = np.linalg.inv(L)
    Z = [W @ A[..., i, :].mT for i in range(rank)]
    G = [[np.einsum("...pn,...pn->...n", Z[i], Z[j]) for j in range(i + 1)] for i in range(rank)]
    product = 1.0
    for k in range(rank):  # by elimination, for all the points at once
        product = product * (pivot := 1 + np.maximum(G[k][k], 0))
        for i, j in combinations_with_replacement(range(rank - 1, k, -1), 2):
            G[i][j] -= G[i][k] * G[j][k] / pivot
    own = 2 * np.log(L.diagonal(axis1=-2, axis2=-1)).sum(axis=-1)
    return np.moveaxis(own[..., None] + np.log(product), 0, -1)


def as_kiefer(
    criterion: criteria.Criterion, F: Fisher, whitening: Whitening, weights: np.ndarray
) -> Kiefer | None:
    """Returns None for any other criterion. `F` has the names, and the values of each draw."""
    if isinstance(criterion, criteria.Marginal | criteria.Variance):
        power, J = float(isinstance(criterion, criteria.Variance)), criterion.jacobian(F)
    elif found := [t for f, t in _POWERS if f is criterion]:
        power, J = found[0], np.eye(len(F.names))
    else:
        return None
    J = np.broadcast_to(J, (len(weights), *J.shape[-2:]))
    if not (np.isfinite(J).all() and J.any(axis=(1, 2)).all()):
        raise DesignError(
            "The criterion's function has a derivative that is zero or not finite at these "
            "parameters, so no design is better than another. It must vary smoothly with them."
        )
    whitening.require_determined(J, F.names)
    K, shift = whitening.T.mT @ J.mT, np.zeros(len(weights))
    if power == 0 and K.shape[-1] == K.shape[-2]:
        K, shift = np.broadcast_to(np.eye(K.shape[-1]), K.shape), whitening.log_volume
    elif power == 0:
        K, R = np.linalg.qr(K)
        shift = -2 * np.log(abs(R.diagonal(axis1=-2, axis2=-1))).mean(axis=-1)
    elif K.shape[-1] > K.shape[-2]:
        K = np.linalg.qr(K.mT).R.mT
    return Kiefer(weights, {0: 0, 1: -1, np.inf: 1}[power], None, K, power, shift)
