"""What a search maximises: ψ, the logarithm of a design's efficiency, up to a constant.

It is concave, so its tangent plane anywhere is a ceiling for every design. That is the certificate.
Matrices are whitened, and have the axes (..., draws, p, p). Roots are (draws, points, rank, p).
`soft` rounds the corners of a minimum, and can only raise ψ.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

_CACHED = 1 << 15  # numbers
NARROWEST = 1e-8  # a narrower corner would lose more digits from the tangent than it gains


class Tangent(NamedTuple):
    """ψ at M, and its gradient N = Σ share u uᵀ over the columns u of U, for each draw."""

    value: Any
    U: np.ndarray
    shares: np.ndarray

    def at(self, A: np.ndarray) -> np.ndarray:
        """Returns the sensitivity tr(N I) of each point."""
        return self.by_draw(A).sum(axis=0)

    def by_draw(self, A: np.ndarray) -> np.ndarray:
        K, n, r, p = A.shape
        found, size = np.empty((K, n * r, 1)), max(64, _CACHED // (K * p))
        for first in range(0, n * r, size):
            along = A.reshape(K, n * r, p)[:, first : first + size] @ self.U
            found[:, first : first + size] = np.square(along, out=along) @ self.shares[..., None]
        return found.reshape(K, n, r).sum(axis=-1) if r > 1 else found[..., 0]

    def of(self, M: np.ndarray) -> float:
        """Returns tr(N M)."""
        return float(((M @ self.U) * self.U * self.shares[:, None]).sum())


# Minus the Hessian in the weights of some points, given their roots and a weight for each draw.
Hessian = Callable[[np.ndarray, np.ndarray], np.ndarray]
_Curvature = Callable[[np.ndarray], np.ndarray]  # the same over all the draws, given the roots


def power_mean(
    logs: np.ndarray, weights: np.ndarray | float, power: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the logarithm of the power mean of exp(logs) on the last axis, and its gradient."""
    if logs.shape[-1] == 1:
        return logs[..., 0], np.ones(1)
    if power == 0:
        return (logs * weights).sum(axis=-1), np.broadcast_to(weights, logs.shape)
    top = (np.max if power > 0 else np.min)(logs, axis=-1, keepdims=True)
    terms = weights * np.where(logs == top, 1, np.exp(power * (logs - top)))
    total = terms.sum(axis=-1, keepdims=True)
    return (top + np.log(total) / power)[..., 0], terms / total


@dataclass(frozen=True, eq=False)
class LogEfficiency(ABC):
    """ψ is a power mean over the draws of their own ψ."""

    weights: np.ndarray
    degree: float  # the loss is linear in exp(degree ψ), or in ψ
    optima: np.ndarray | None  # for the worst case, each draw's best ψ
    multiple: int = field(default=1, kw_only=True)  # of M, at which the loss is reported

    @property
    def smooth(self) -> bool:
        return self.optima is None

    @property
    def precision(self) -> float:
        """The width of the narrowest corner that a search should use."""
        return 0 if self.smooth else NARROWEST

    @property
    def scales(self) -> bool:
        """Whether twice the information adds log 2 to ψ."""
        return True

    @property
    def rank(self) -> int:
        """The least rank of a matrix whose loss is finite, as far as that is known."""
        return 0

    @abstractmethod
    def for_draw(self, k: int) -> Self: ...

    def times(self, n: int) -> Self:
        """Returns the objective with the loss of `n` times M, and the same ψ if that `scales`."""
        return replace(self, multiple=n * self.multiple)

    def is_certifiable(
        self, base: np.ndarray, A: np.ndarray, tangent: Tangent, level: float, soft: float
    ) -> bool:
        """Whether ψ rises with the information, and lies below this tangent."""
        return True

    @abstractmethod
    def each(self, M: np.ndarray, soft: float) -> np.ndarray:
        """Returns ψ of each draw, for positive definite matrices."""

    @abstractmethod
    def each_tangent(self, M: np.ndarray, soft: float) -> tuple[Tangent, Hessian]: ...

    @abstractmethod
    def each_exactly(self, M: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns ψ and the loss of each draw, at any rank."""

    def each_swap(self, M: np.ndarray, out: np.ndarray, into: np.ndarray, soft: float) -> Any:
        """Returns ψ for (runs, points, draws). `into` is (draws, runs or 1, points, rank, p)."""
        without = M[:, None] - out.mT @ out
        return self.each(np.moveaxis(without[:, :, None] + into.mT @ into, 0, 2), soft)

    def swap_cost(self, rank: int, p: int) -> int:
        """Returns about the nanoseconds of one entry of `each_swap`."""
        return 1000 + 30 * p * p

    def _power(self, soft: float) -> float:
        if self.optima is None:
            return self.degree
        return -1 / soft if soft else -np.inf

    def combined(self, each: np.ndarray, soft: float) -> tuple[np.ndarray, np.ndarray]:
        each = np.fmax(each, -np.inf)  # in place of NaN
        relative = each if self.optima is None else each - self.optima
        return power_mean(relative, self.weights, self._power(soft))

    def value(self, M: np.ndarray, soft: float) -> float:
        try:
            return float(self.combined(self.each(M, soft), soft)[0])
        except np.linalg.LinAlgError:
            return -np.inf

    def exactly(self, M: np.ndarray) -> float:
        return float(self.combined(self.each_exactly(M)[0], 0)[0])

    def loss(self, M: np.ndarray) -> float:
        if self.optima is not None:
            return -float(np.exp(self.exactly(M)))
        return float(self.weights @ self.each_exactly(M)[1])

    def tangent(self, M: np.ndarray, soft: float) -> tuple[Tangent, _Curvature]:
        """Returns the tangent of ψ at M, and its curvature there."""
        each, own_curvature = self.each_tangent(M, soft)
        value, shares = self.combined(each.value, soft)

        def curvature(A: np.ndarray) -> np.ndarray:
            if len(shares) == 1 or not (power := self._power(soft)):
                return own_curvature(A, shares)
            slopes = each.by_draw(A)
            slopes -= shares @ slopes
            return own_curvature(A, shares) - power * (shares * slopes.T) @ slopes

        return Tangent(float(value), each.U, each.shares * shares[:, None]), curvature
