"""Figures of merit, the power of a Wald test, and sample sizes."""

import math
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from fisherjax.core.linalg.inverse import Inverse, log_determinant
from fisherjax.core.runtime.arrays import Array, is_traced, namespace, nan_unless
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.errors import MatrixError, ParameterError, listing
from fisherjax.matrix.fiducial import Fiducial

_log_gamma = np.vectorize(math.lgamma)
_LEAST_ALPHA = 1e-12  # 1 - alpha keeps four digits of this


def _chi2_cdfs(df: int, x: float) -> np.ndarray:
    """Returns P(χ² ≤ x) on df, df + 2, ... degrees of freedom, while that is above rounding."""
    a = df / 2 + np.arange(int(x / 2 + 12 * math.sqrt(x / 2) + 40))
    return np.cumsum(np.exp(a * math.log(x / 2) - x / 2 - _log_gamma(a + 1))[::-1])[::-1]


def _bisect(rising: Callable[[float], float]) -> float:
    """Returns the positive root of an increasing function, to the last bit."""
    lo, hi = 0.0, 1.0
    while rising(hi) < 0:
        lo, hi = hi, 2 * hi
    while lo < (middle := (lo + hi) / 2) < hi:
        lo, hi = (middle, hi) if rising(middle) < 0 else (lo, middle)
    return hi


@lru_cache(maxsize=128)
def _acceptances(df: int, alpha: float) -> np.ndarray:
    return _chi2_cdfs(df, _bisect(lambda x: _chi2_cdfs(df, x)[0] - (1 - alpha)))


def power(noncentrality: Array, df: int, alpha: float) -> Array:
    """Returns the power of the test. A noncentral χ² is a Poisson mixture of central ones."""
    if not isinstance(alpha, Real) or not _LEAST_ALPHA <= alpha < 1:
        raise ParameterError(f"alpha must be a number from 1e-12 up to 1, but got {alpha!r}.")
    xp, accepted = namespace(noncentrality), _acceptances(df, float(alpha))
    j, half = np.arange(len(accepted)), xp.maximum(noncentrality[..., None] / 2, 1e-30)
    missed = xp.exp(j * xp.log(half) - half - _log_gamma(j + 1)) @ accepted
    return (1 - missed).astype(noncentrality.dtype)


def for_power(noncentrality: Array, df: int, wanted: float, alpha: float) -> Array:
    if not isinstance(wanted, Real) or not power(np.zeros(()), df, alpha) < wanted < 1:
        raise ParameterError(f"power must be a number between alpha and 1, but got {wanted!r}.")
    needed = _bisect(lambda x: float(power(np.asarray(x), df, alpha)) - wanted)
    with np.errstate(divide="ignore"):  # no sample rejects a null that is true
        return needed / noncentrality


def for_errors(errors: Array, goals: Array) -> Array:
    if not is_traced(goals) and not ((goals > 0) & (goals < np.inf)).all():
        raise ParameterError("Each stderr to reach must be finite and above 0.")
    return nan_unless((goals > 0).all(), ((errors / goals) ** 2).max(axis=-1))


@with_full_products
def noncentrality(matrix: Array, inverse: Inverse, at: Fiducial, null: Any) -> Array:
    if unknown := [name for name in at.names if name in at.missing]:
        raise ParameterError(
            f"{listing(unknown)} has no value to test. Give it one with .at(values)."
        )
    ok = ~(inverse.undetermined.any(axis=-1) | inverse.indefinite)
    if not is_traced(ok) and not ok.ndim and not ok:
        raise MatrixError(
            "No sample size determines what this null restricts. Test fewer parameters."
        )
    gap = at.of(at.names) - null
    if not is_traced(null) and np.isinf(null).any():
        raise ParameterError("null needs finite values.")
    return nan_unless(ok, (gap[..., None, :] @ matrix @ gap[..., None])[..., 0, 0])


def figure_of_merit(matrix: Array, inverse: Inverse) -> Array:
    xp = namespace(matrix)
    merit = xp.exp(log_determinant(matrix, inverse) / 2)
    return xp.where(inverse.undetermined.any(axis=-1), inverse.rise, merit)
