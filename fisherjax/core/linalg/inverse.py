"""The inverse of an information matrix, whatever its units and its rank."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.linalg.factorings import eigh, inv
from fisherjax.core.linalg.onset import zeros_unless_rising
from fisherjax.core.runtime.arrays import Array, frozen, is_traced, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.precision import with_full_products

# An eigenvalue below this many roundings of the largest is zero. Summing a million rows leaves
# about a hundred.
ROUNDINGS = 1000
# A lean of a null vector beyond this is real, whatever the floor. A marginal over a quadratic in
# calendar years drifts by 1e-6.
_MOST_DRIFT = 1e-4


class Doubt(NamedTuple):
    """What the entries of a matrix do not show about its rank. Both have the shape (..., p)."""

    # Rounding has turned the null space of a singular marginal a little, and so has left up to
    # Σ floor v² of information along a direction v that has none.
    floor: Any
    onset: Any  # see `onset.py`

    @classmethod
    def none(cls, matrix: Array) -> "Doubt":
        return cls(*[np.zeros(matrix.shape[:-1], matrix.dtype)] * 2)


class Inverse(NamedTuple):
    """Everything but `scale` describes the matrix scaled by `rank_scale`. Batch axes lead."""

    scale: Any
    pseudo: Any  # NaN unless the matrix is finite and has no negative eigenvalue
    undetermined: Any
    projector: Any  # onto the null space
    least: Any  # the eigenvector of the least eigenvalue
    finite: Any
    indefinite: Any
    rise: Any  # 0, with a derivative of NaN along a change that may raise the rank

    @property
    def generalised(self) -> Array:
        """An inverse that is finite, and right for whatever the data determine."""
        return scaled_by(self.scale, self.pseudo)

    @property
    def rank(self) -> Array:
        return self.scale.shape[-1] - diagonal(self.projector).sum(axis=-1).round()

    @jit_if_traced()
    def covariance(self) -> Array:
        return with_unknowns(self.generalised, self.undetermined) + self.rise[..., None, None]

    @jit_if_traced()
    def stderr(self) -> Array:
        unknown = np.inf + self.rise[..., None]
        return namespace(self).where(self.undetermined, unknown, self.scale * self._deviations())

    @jit_if_traced()
    def correlation(self) -> Array:
        correlation = scaled_by(1 / self._deviations(), self.pseudo)
        return namespace(self).where(_in_either(self.undetermined), np.nan, correlation)

    def _deviations(self) -> Array:
        xp = namespace(self)
        return xp.sqrt(xp.where(self.undetermined, 1, diagonal(self.pseudo)))


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(axis1=-2, axis2=-1)


def scaled_by(scale: Array, matrix: Array) -> Array:
    return scale[..., :, None] * matrix * scale[..., None, :]


def _in_either(flags: Array) -> Array:
    return flags[..., :, None] | flags[..., None, :]


def with_unknowns(covariance: Array, unknown: Array) -> Array:
    """With infinite variances, and NaN covariances, for the `unknown` quantities."""
    filler = np.where(np.eye(unknown.shape[-1], dtype=bool), np.inf, np.nan).astype(
        covariance.dtype
    )
    return namespace((covariance, unknown)).where(_in_either(unknown), filler, covariance)


def invert(matrix: Array, rounding: float | None = None, doubt: Doubt | None = None) -> Inverse:
    """`rounding` is the relative precision of the entries, if it is not that of their type."""
    rounding = rounding or float(np.finfo(matrix.dtype).eps)
    if is_traced((matrix, doubt)):
        return _traced(matrix, rounding, doubt)
    matrix, doubt = np.asarray(matrix), doubt and Doubt(*map(np.asarray, doubt))
    with np.errstate(all="ignore"):
        return _if_plainly_positive(matrix, rounding, doubt) or _invert(matrix, rounding, doubt)


def unit_scale(matrix: Any) -> Any:
    """What scales the diagonal to 1, where it is not 0."""
    return _inverse_roots(abs(diagonal(matrix)))


def rank_scale(matrix: Any, rounding: float, doubt: Doubt | None) -> Any:
    """`unit_scale`, lowered until the floor of the matrix is within the tolerance for its rank."""
    floor = 0 if doubt is None else frozen(doubt.floor)
    return _inverse_roots(namespace(matrix).abs(diagonal(matrix)) + floor / (ROUNDINGS * rounding))


def _inverse_roots(sizes: Any) -> Any:
    xp = namespace(sizes)
    return 1 / xp.sqrt(xp.where(sizes > 0, sizes, 1))


def _if_plainly_positive(
    matrix: np.ndarray, rounding: float, doubt: Doubt | None
) -> Inverse | None:
    """Without eigenvalues, which cost three times as much."""
    scaled = scaled_by(scale := rank_scale(matrix, rounding, doubt), matrix)
    try:
        np.linalg.cholesky(scaled)
        pseudo = np.linalg.inv(scaled)
    except np.linalg.LinAlgError:
        return None
    size = np.maximum(np.linalg.norm(scaled, axis=(-2, -1)), 1)
    condition = size * np.linalg.norm(pseudo, axis=(-2, -1))
    if not (fine := condition * ROUNDINGS * rounding < 1).all():
        return None
    none, zeros = np.zeros(scale.shape, bool), np.zeros_like(scaled)
    rise = np.zeros(fine.shape, matrix.dtype)
    return Inverse(scale, (pseudo + pseudo.mT) / 2, none, zeros, 0 * scale, fine, ~fine, rise)


def _invert(matrix: Any, rounding: float, doubt: Doubt | None) -> Inverse:
    xp, sizes = namespace(matrix), namespace(matrix).abs(diagonal(matrix))
    finite = xp.isfinite(matrix).all(axis=(-2, -1))
    scaled = scaled_by(scale := rank_scale(matrix, rounding, doubt), matrix)

    # Eigenvectors have no derivative at a repeated eigenvalue, so they only decide the rank.
    fixed = frozen(xp.where(finite[..., None, None], scaled, 0))
    # Beside a zero on the diagonal, any entry at all makes the matrix indefinite, in any units.
    values, vectors = eigh(xp.where(_in_either(sizes == 0), xp.sign(fixed), fixed))
    tolerance = ROUNDINGS * rounding * abs(values).max(axis=-1, keepdims=True, initial=1)
    indefinite = (values < -tolerance).any(axis=-1)
    ok = (finite & ~indefinite)[..., None]
    projector = (vectors * (abs(values) <= tolerance)[..., None, :]) @ vectors.mT
    identity = xp.eye(matrix.shape[-1], dtype=matrix.dtype)
    pseudo = inv(xp.where(ok[..., None], scaled + projector, identity + 0 * scaled)) - projector

    # Rounding turns a null vector towards a parameter by about this much.
    drift = tolerance * xp.linalg.norm(frozen(pseudo), axis=-2)
    drift = xp.minimum(drift, xp.sqrt(tolerance))
    if doubt is not None:
        leak = (diagonal(projector) * doubt.floor * scale * scale).sum(axis=-1, keepdims=True)
        drift += xp.minimum(xp.sqrt(frozen(leak * abs(diagonal(pseudo)))), _MOST_DRIFT)
    undetermined = ok & (xp.sqrt(diagonal(projector)) > drift)
    zeros = xp.zeros_like(scaled)
    if xp is not np and doubt is not None:
        zeros = zeros_unless_rising(
            scaled,
            xp.broadcast_to(doubt.onset, scale.shape),
            projector,
            undetermined,
            ROUNDINGS * rounding,
        )
    pseudo = nan_unless(ok[..., None], (pseudo + pseudo.mT) / 2 + zeros)
    rise = diagonal(zeros).sum(axis=-1)
    least = vectors[..., :1].sum(axis=-1)
    return Inverse(scale, pseudo, undetermined, projector, least, finite, indefinite, rise)


@partial(jax.jit, static_argnums=1)
@with_full_products
def _traced(matrix: jax.Array, rounding: float, doubt: Doubt | None) -> Inverse:
    return _invert(matrix, rounding, doubt)


@jit_if_traced()
def log_determinant(matrix: Array, inverse: Inverse) -> Array:
    """Of a matrix with full rank. It is finite for a singular one."""
    xp = namespace(matrix)
    log_det = xp.linalg.slogdet(scaled_by(inverse.scale, matrix) + inverse.projector)[1]
    return nan_unless(~inverse.indefinite, log_det - 2 * xp.log(inverse.scale).sum(axis=-1))


def square_root(matrix: np.ndarray, rounding: float) -> np.ndarray:
    """R with RᵀR = `matrix`, and exact zeros for the eigenvalues that are rounding error."""
    if matrix.shape[-1] == 1:
        return np.sqrt(np.maximum(matrix, 0))
    values, vectors = np.linalg.eigh(scaled_by(unit_scale(matrix), matrix))
    values[values <= ROUNDINGS * rounding * values[..., -1:]] = 0
    return np.sqrt(values)[..., None] * vectors.mT * np.sqrt(np.abs(diagonal(matrix)))[..., None, :]


def null_combinations(inverse: Inverse) -> list[np.ndarray]:
    """A basis of one matrix's null space, in the parameters' units, with few terms in each vector.

    Each vector has a 1 for a parameter of its own, so unrelated degeneracies come apart.
    """
    involved = np.asarray(inverse.undetermined)
    remaining = np.asarray(inverse.projector, float) * np.outer(involved, involved)
    projector, pivots = remaining.copy(), []
    for _ in range(round(np.trace(remaining))):  # pivoted Cholesky, preferring earlier names
        weights = np.diagonal(remaining)
        pivots.append(pivot := int(np.argmax(weights > weights.max() / 100)))
        remaining = remaining - np.outer(remaining[pivot], remaining[pivot]) / weights[pivot]
    pivots.sort()
    basis = np.linalg.solve(projector[np.ix_(pivots, pivots)], projector[pivots])
    basis[np.abs(basis) < np.sqrt(np.finfo(inverse.scale.dtype).eps)] = 0
    scale = np.asarray(inverse.scale, float)
    return [row * scale / scale[pivot] for row, pivot in zip(basis, pivots, strict=True)]
