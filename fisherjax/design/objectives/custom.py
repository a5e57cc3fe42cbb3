"""Any function of a `Fisher` as an objective, with its derivatives from JAX."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, nan_unless
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Program
from fisherjax.core.tracing.trace import trace
from fisherjax.design.criteria import Criterion
from fisherjax.design.objectives.extremes import softened
from fisherjax.design.objectives.objective import NARROWEST, Hessian, LogEfficiency, Tangent
from fisherjax.design.spaces import equal_blocks
from fisherjax.design.whitening import Whitening, null_projector
from fisherjax.errors import DesignError
from fisherjax.matrix.fisher import Fisher, assembled
from fisherjax.models.calling import attempt, numbers

_BLOCK = 16  # matrices or directions in one call
_STRAY = 0.1  # a negative share of the gradient beyond this, of the largest, is not rounding
_ABOVE_TANGENT = 1e-5  # a ψ that passes its tangent by this much is not concave
_RIDGES = 1e-8, 1e-10  # on the null space of a singular matrix, to take the loss's limit
_ALIKE = 1e-2  # there is a limit if their losses are within this share of the rate of fall
_LITTLE, _MATTERS = 1e-4, 1e-2  # a root added in a null space, and a slope there that counts
_LEAST_FALL = 1e-6  # of the gradient's length, below which more data do not help
_POWER_FIT = 1e-4  # the relative error within which the loss is a power of the amount of data


@dataclass(frozen=True, eq=False)
class Custom(LogEfficiency):
    """ψ is measured from the identity, where the loss is `start` and falls at the rate `fall`."""

    traced: Likelihood
    consts: list[Array]
    R: np.ndarray
    params: np.ndarray
    start: np.ndarray
    fall: np.ndarray  # -d loss(t M) / d log t
    prior: np.ndarray  # the weights of the draws' losses
    is_power: bool  # whether the loss of t M is a power or a logarithm of t

    @property
    def smooth(self) -> bool:
        return super().smooth and _program(self.traced).ops == self.traced.program.ops

    @property
    def precision(self) -> float:
        """The narrowest corner, as the function may invert a matrix whose eigenvalue is that."""
        return NARROWEST

    @property
    def scales(self) -> bool:
        return self.is_power

    def for_draw(self, k: int) -> Self:
        own = {name: getattr(self, name)[k : k + 1] for name in ("R", "params", "start", "fall")}
        return replace(self, weights=np.ones(1), prior=np.ones(1), **own)

    def is_certifiable(
        self, base: np.ndarray, A: np.ndarray, tangent: Tangent, level: float, soft: float
    ) -> bool:
        """Whether ψ lies below this tangent, as far as random designs can tell."""
        # Near a singular matrix, rounding leaves shares of either sign where there should be none.
        stray = max(0, -tangent.shares.min())
        falls = level <= 0 or stray > _STRAY * tangent.shares.max()
        if falls or (self.multiple > 1 and not self.scales):
            return False
        rng, (_, n, _, p) = np.random.default_rng(0), A.shape
        best = np.argsort(-tangent.at(A))[: 4 * p * p]
        for trial in range(64):
            index = np.append(rng.choice(best, 2 * p), rng.integers(n, size=2 * p))
            w = rng.dirichlet(np.full(4 * p, 0.5)) * np.repeat([1, 4.0 ** -(trial % 4)], 2 * p)
            M = base + np.einsum("n,knra,knrb->kab", w / w.sum(), A[:, index], A[:, index])
            ratio = (tangent.of(M) + 2 * stray * np.einsum("kaa", M)) / (level + tangent.of(base))
            rise = np.log(ratio) if self.scales else (ratio - 1) * (level + tangent.of(base))
            if self.exactly(M) > tangent.value + rise + _ABOVE_TANGENT + soft:
                return False
        return True

    def losses(self, M: np.ndarray, soft: float) -> np.ndarray:
        F = (self.R.mT @ M @ self.R).reshape(-1, *M.shape[-2:])
        found = []
        for index in equal_blocks(len(F), _BLOCK):
            params = self.params[index % len(self.params)]
            found.append(_losses(self.traced, F[index], params, self.consts, np.float64(soft)))
        return np.concatenate(found)[: len(F)].reshape(M.shape[:-2])

    def derivatives(self, M: np.ndarray, soft: float, steps: np.ndarray | None = None) -> Any:
        """Returns the losses, their gradients, and their Hessians along `steps`."""
        steps = np.zeros((len(M), _BLOCK, *M.shape[1:])) if steps is None else steps
        arguments = M, steps, self.R, self.params
        found = _derivatives(self.traced, arguments, self.consts, np.float64(soft))
        return tuple(map(np.asarray, found))

    def _from_loss(self, loss: np.ndarray) -> np.ndarray:
        gain = (self.start - loss) / self.fall
        value = np.log1p(self.degree * gain) / self.degree if self.degree else gain
        return np.where(np.isfinite(value), value, -np.inf)

    def each(self, M: np.ndarray, soft: float) -> np.ndarray:
        return self._from_loss(self.losses(M, soft))

    def each_exactly(self, M: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # At a singular matrix the function may return rounding error, so take its limit.
        P = null_projector(M)
        near, loss = self.losses(np.stack([M + ridge * P for ridge in _RIDGES]), 0)
        loss = np.where(abs(near - loss) < _ALIKE * self.fall, loss, np.inf)
        return self._from_loss(loss), loss

    def loss(self, M: np.ndarray) -> float:
        if self.optima is not None:
            return super().loss(M)
        return float(self.prior @ self.each_exactly(self.multiple * M)[1])

    def swap_cost(self, rank: int, p: int) -> int:
        return 10 * super().swap_cost(rank, p)

    def each_tangent(self, M: np.ndarray, soft: float) -> tuple[Tangent, Hessian]:
        loss, gradient, _ = self.derivatives(M, soft)
        fall = self.fall + self.degree * (self.start - loss)
        finite = np.isfinite(gradient := -gradient / fall[:, None, None]).all()
        shares, U = np.linalg.eigh(np.where(finite, gradient, 0))
        tangent = Tangent(self._from_loss(loss), U, nan_unless(finite, shares))

        def curvature(A: np.ndarray, weights: np.ndarray) -> np.ndarray:
            information, m = A.mT @ A, A.shape[1]
            blocks = equal_blocks(m, _BLOCK)
            along = np.hstack([self.derivatives(M, soft, information[:, i])[2] for i in blocks])
            along = np.where(np.isfinite(along), along, 0)[:, :m]
            along *= (weights / fall)[:, None, None, None]
            slopes = tangent.by_draw(A)
            H = np.tensordot(information, along, ([0, 2, 3], [0, 2, 3]))
            values, V = np.linalg.eigh((H + H.T) / 2 + self.degree * (weights * slopes.T) @ slopes)
            return (V * abs(values)) @ V.T  # the loss need not be convex

        return tangent, curvature


def as_custom(criterion: Criterion, F: Fisher, whitening: Whitening, weights: np.ndarray) -> Custom:
    """Returns the objective of `criterion`. `F` has the names, and the values of each draw."""
    p, params = len(F.names), np.asarray(F._at.values).reshape(len(weights), -1)

    def loss(matrix: jax.Array, values: jax.Array) -> jax.Array:
        own = assembled((matrix + matrix.T) / 2, replace(F._at, values=values), F._rounding)
        value = numbers("criterion", attempt("criterion", "criterion(F)", criterion, own))
        if value.size != 1 or jnp.iscomplexobj(value):
            raise DesignError(
                f"The criterion returned {value.dtype} of shape {value.shape}. Return one real "
                "number, which is smaller for a better design."
            )
        return value.reshape(()).astype(float)

    matrix, values = (jax.ShapeDtypeStruct(shape, float) for shape in ((p, p), params.shape[1:]))
    traced, consts = trace(loss, matrix, [values], 0, [criterion], origins=None)
    ones, R = np.ones(len(weights)), whitening.R
    found = Custom(weights, 0, None, traced, consts, R, params, ones, ones, weights, False)
    identity = np.broadcast_to(np.eye(p), R.shape)
    if whitening.null.any():  # does a little information in the missing directions matter?
        little = R + _LITTLE * whitening.null.mT * whitening.scale[:, None]
        slope = abs(replace(found, R=little).derivatives(identity, 0)[1])
        missing = abs(whitening.null).sum(axis=1, keepdims=True) > 0
        if not (slope * missing).max() < _MATTERS * slope.max():
            whitening.require_determined(identity, F.names)
    other = identity * np.geomspace(0.5, 2, p) + 0.3 / p
    probes = [identity, 16 * identity, identity / 16, other]
    derivatives = [found.derivatives(M, 0) for M in probes]
    losses, gradients, _ = map(np.array, zip(*derivatives, strict=True))
    falls = -(gradients * probes).sum(axis=(2, 3))
    steepness = np.linalg.norm(gradients[0], axis=(1, 2))
    if not (np.isfinite(losses[0]) & np.isfinite(steepness) & (steepness > 0)).all():
        whitening.require_determined(identity, F.names)
        raise DesignError(
            "With weight on the whole space, the criterion is not finite or has no slope. It must "
            "vary smoothly with F. If F is too badly conditioned to invert, centre the covariates, "
            "or use a criterion from fj.design, which needs no inverse."
        )
    if not (falls[0] > _LEAST_FALL * steepness).all():  # then there is no efficiency
        return replace(found, start=losses[0], fall=ones * steepness.max())
    degree = round(float(np.log(falls[1] / falls[0]).mean() / np.log(16)), 6)
    implied = falls[0] + degree * (losses[0] - losses)
    is_power = bool((abs(falls - implied) < _POWER_FIT * falls[0] + _POWER_FIT * falls).all())
    shares = weights * falls[0]
    found = replace(found, weights=shares / shares.sum(), start=losses[0], fall=falls[0])
    return replace(found, degree=degree, is_power=True) if is_power else found


@lru_cache(maxsize=128)
def _program(traced: Likelihood) -> Program:
    return softened(traced.program, traced.active)


def _loss(traced: Likelihood, F: Array, params: Array, consts: list[Array], soft: Any) -> jax.Array:
    return _program(traced)(F, *[params][: len(traced.data)], *consts, soft)[0]


@jit(0)
def _losses(traced: Likelihood, F: Any, params: Any, consts: list[Array], soft: Any) -> jax.Array:
    return jax.lax.map(lambda each: _loss(traced, each[0], each[1], consts, soft), (F, params))


@jit(0)
def _derivatives(traced: Likelihood, arguments: Any, consts: list[Array], soft: Any) -> Any:
    def one(M: jax.Array, steps: jax.Array, R: jax.Array, params: jax.Array) -> Any:
        both = jax.value_and_grad(lambda M: _loss(traced, R.T @ M @ R, params, consts, soft))
        (loss, gradient), along = jax.linearize(both, M)
        return loss, gradient, jax.vmap(along)(steps)[1]

    return jax.lax.map(lambda each: one(*each), arguments)
