"""Leading eigenpairs from products alone."""

from collections.abc import Callable

import numpy as np

from fisherjax.errors import MatrixError

_MOST_DENSE = 40  # parameters, up to which the matrix is formed
_MISSED = 100  # roundings of the largest eigenvalue, by which one that was missed must pass the kth
_SLACK, _PRECISION = 30, 0.9  # ARPACK is asked for a little less than the products' own precision


def leading(
    times: Callable[[np.ndarray], np.ndarray], p: int, k: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `k` largest eigenvalues, largest first, and their vectors as columns."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh  # which is slow to import

    if p <= max(3 * k, _MOST_DENSE):
        values, vectors = np.linalg.eigh(np.array([times(unit) for unit in np.eye(p)], float))
        return values[: -k - 1 : -1], vectors[:, : -k - 1 : -1]
    rng, eps = np.random.default_rng(0), float(np.finfo(dtype).eps)
    values, vectors = np.zeros(0), np.zeros((p, 0))
    probe, tolerance = rng.normal(size=p), _SLACK * eps**_PRECISION
    # ARPACK's test is relative to each eigenvalue, which one that is 0 could never pass.
    shift = float(np.linalg.norm(times(probe)) / np.linalg.norm(probe)) or 1.0

    def deflated(v: np.ndarray) -> np.ndarray:
        lowered = (values - values.min(initial=0) + shift) * (vectors.T @ v)
        return (times(v) + shift * v - vectors @ lowered) / shift

    def search(count: int) -> tuple[np.ndarray, np.ndarray]:
        linear, start = LinearOperator((p, p), deflated, dtype=np.dtype(float)), rng.normal(size=p)
        try:
            found = eigsh(linear, count, which="LA", v0=start, tol=tolerance, maxiter=300)
        except ArpackError as error:
            raise MatrixError(
                "The Lanczos iteration did not converge. Ask for fewer eigenvalues."
            ) from error
        return (found[0] - 1) * shift, found[1]

    # One run can miss the repeats of an eigenvalue, so look again beside those that were found.
    values, vectors = search(k)
    while (more := search(1))[0][0] > np.sort(values)[-k] + _MISSED * eps * abs(values).max():
        values, vectors = np.append(values, more[0]), np.hstack([vectors, more[1]])
    order = np.argsort(-values)[:k]
    return values[order], vectors[:, order]
