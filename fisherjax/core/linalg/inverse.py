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
_PIVOT = 100  # an earlier name is the pivot of a null vector, unless it weighs this many times less


class Doubt(NamedTuple):
    """What the entries of a matrix do not show about its rank. Both have the shape (..., p)."""

    # Rounding has turned the null space of a singular marginal a little, and so has left up to
    # Σ floor v² of information along a direction v that has none.
    floor: Array
    onset: Array  # see `onset.py`

    @classmethod
    def none(cls, matrix: Array) -> "Doubt":
        return cls(*[np.zeros(matrix.shape[:-1], matrix.dtype)] * 2)


class Inverse(NamedTuple):
    """Everything but `scale` describes the matrix scaled by `rank_scale`. Batch axes lead."""

    scale: Array
    pseudo: Array  # NaN unless the matrix is finite and has no negative eigenvalue
    undetermined: Array
    projector: Array  # onto the null space
    least: Any  # the eigenvector of the least eigenvalue
    finite: Array
    indefinite: Array
    rise: Array  # 0, with a derivative of NaN along a change that may raise the rank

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
    """Returns `covariance`, with variance inf and covariances NaN for what is `unknown`."""
    filler = np.where(np.eye(unknown.shape[-1], dtype=bool), np.inf, np.nan)
    xp = namespace((covariance, unknown))
    return xp.where(_in_either(unknown), filler.astype(covariance.dtype), covariance)


def invert(matrix: Array, rounding: float | None = None, doubt: Doubt | None = None) -> Inverse:
    """Returns the inverse. `rounding` is the entries' precision, if not that of their type."""
    rounding = rounding or float(np.finfo(matrix.dtype).eps)
    if is_traced((matrix, doubt)):
        return _traced(matrix, rounding, doubt)
    matrix, doubt = np.asarray(matrix), doubt and Doubt(*map(np.asarray, doubt))
    with np.errstate(all="ignore"):
        return _by_cholesky(matrix, rounding, doubt) or _by_eigh(matrix, rounding, doubt)


def unit_scale(matrix: Array) -> Array:
    """Returns the factors that scale the diagonal to 1, where it is not 0."""
    return _inverse_roots(abs(diagonal(matrix)))


def rank_scale(matrix: Array, rounding: float, doubt: Doubt | None) -> Array:
    """Returns `unit_scale`, lowered until the floor is within the tolerance for the rank."""
    floor = 0 if doubt is None else frozen(doubt.floor)
    return _inverse_roots(namespace(matrix).abs(diagonal(matrix)) + floor / (ROUNDINGS * rounding))


def _inverse_roots(sizes: Any) -> Array:
    xp = namespace(sizes)
    return 1 / xp.sqrt(xp.where(sizes > 0, sizes, 1))


def _by_cholesky(matrix: np.ndarray, rounding: float, doubt: Doubt | None) -> Inverse | None:
    """Returns None unless the rank is plainly full. Eigenvalues cost three times as much."""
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


def _by_eigh(matrix: Array, rounding: float, doubt: Doubt | None) -> Inverse:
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
        drift += xp.minimum(xp.sqrt(frozen(leak * xp.abs(diagonal(pseudo)))), _MOST_DRIFT)
    undetermined = ok & (xp.sqrt(diagonal(projector)) > drift)
    zeros = xp.zeros_like(scaled)
    if xp is not np and doubt is not None:
        onset = xp.broadcast_to(doubt.onset, scale.shape)
        zeros = zeros_unless_rising(scaled, onset, projector, undetermined, ROUNDINGS * rounding)
    pseudo = nan_unless(ok[..., None], (pseudo + pseudo.mT) / 2 + zeros)
    rise = diagonal(zeros).sum(axis=-1)
    least = vectors[..., :1].sum(axis=-1)
    return Inverse(scale, pseudo, undetermined, projector, least, finite, indefinite, rise)


@partial(jax.jit, static_argnums=1)
@with_full_products
def _traced(matrix: jax.Array, rounding: float, doubt: Doubt | None) -> Inverse:
    return _by_eigh(matrix, rounding, doubt)


@jit_if_traced()
def log_determinant(matrix: Array, inverse: Inverse) -> Array:
    """Returns log det of a matrix with full rank, and something finite for a singular one."""
    xp = namespace(matrix)
    log_det = xp.linalg.slogdet(scaled_by(inverse.scale, matrix) + inverse.projector)[1]
    return nan_unless(~inverse.indefinite, log_det - 2 * xp.log(inverse.scale).sum(axis=-1))


def square_root(matrix: np.ndarray, rounding: float) -> np.ndarray:
    """Returns R with RᵀR = `matrix`, and exact zeros for eigenvalues that are rounding error."""
    if matrix.shape[-1] == 1:
        return np.sqrt(np.maximum(matrix, 0))
    values, vectors = np.linalg.eigh(scaled_by(unit_scale(matrix), matrix))
    values[values <= ROUNDINGS * rounding * values[..., -1:]] = 0
    return np.sqrt(values)[..., None] * vectors.mT * np.sqrt(np.abs(diagonal(matrix)))[..., None, :]


def null_combinations(inverse: Inverse) -> list[np.ndarray]:
    """Returns a basis of one matrix's null space, in the parameters' units, with few terms.

    Each vector has a 1 for a parameter of its own, so unrelated degeneracies come apart.
    """
    involved = np.asarray(inverse.undetermined)
    remaining = np.asarray(inverse.projector, float) * np.outer(involved, involved)
    projector, pivots = remaining.copy(), []
    for _ in range(round(np.trace(remaining))):  # pivoted Cholesky, preferring earlier names
        weights = np.diagonal(remaining)
        pivots.append(pivot := int(np.argmax(weights > weights.max() / _PIVOT)))
        remaining = remaining - np.outer(remaining[pivot], remaining[pivot]) / weights[pivot]
    pivots.sort()
    basis = np.linalg.solve(projector[np.ix_(pivots, pivots)], projector[pivots])
    basis[np.abs(basis) < np.sqrt(np.finfo(inverse.scale.dtype).eps)] = 0
    scale = np.asarray(inverse.scale, float)
    return [row * scale / scale[pivot] for row, pivot in zip(basis, pivots, strict=True)]
