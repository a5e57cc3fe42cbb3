"""What to say about a matrix that is singular, indefinite or not finite."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fisherjax.core.linalg.inverse import Inverse, null_combinations
from fisherjax.core.runtime.arrays import is_traced
from fisherjax.errors import MatrixError, SingularWarning, warn
from fisherjax.matrix.table import combination, singular_note


def directions(names: Sequence[str], inverse: Inverse) -> Any:
    """Returns the null space as dicts of steps, or None for NaN. A batch gives a list of those."""
    if inverse.finite.ndim:
        return [directions(names, _item(inverse, i)) for i in range(len(inverse.finite))]
    return [_terms(names, v) for v in null_combinations(inverse)] if inverse.finite else None


def warn_if_singular(names: Sequence[str], inverse: Inverse) -> None:
    if is_traced(inverse) or not inverse.undetermined.any():
        return
    place, item = _first(inverse.undetermined.any(axis=-1), inverse)
    warn(place + singular_note(directions(names, item)), SingularWarning)


def require_covariance(names: Sequence[str], inverse: Inverse) -> None:
    if is_traced(inverse):
        return
    # In a batch, NaN marks an item that has already failed, and must not spoil the others.
    if not inverse.finite.ndim and not inverse.finite:
        raise MatrixError(
            "The matrix is not finite. If it comes from jit or vmap, the call there failed: "
            "repeat it directly to see why."
        )
    if inverse.indefinite.any():
        place, item = _first(inverse.indefinite, inverse)
        raise MatrixError(
            f"{place}The matrix is indefinite, so it has no covariance: the information is "
            f"negative along about ({least_direction(names, item)}). Observed information is "
            "positive only near a maximum of the log-likelihood. Evaluate it at the estimate, and "
            "check that the function is not minus the log-likelihood."
        )


def least_direction(names: Sequence[str], inverse: Inverse) -> str:
    """Returns the main terms of the direction of least information, as text."""
    least = inverse.least
    step = np.where(abs(least) > abs(least).max() / 10, least * inverse.scale, 0)
    return combination(_terms(names, step / step[np.argmax(abs(least))]))


def _terms(names: Sequence[str], vector: np.ndarray) -> dict[str, float]:
    return {names[int(i)]: float(vector[i]) for i in np.flatnonzero(vector)}


def _item(inverse: Inverse, index: int | tuple[int, ...]) -> Inverse:
    return Inverse(*(np.asarray(part)[index] for part in inverse))


def _first(flags: Any, inverse: Inverse) -> tuple[str, Inverse]:
    """Returns a phrase that locates the first flagged matrix of a batch, and its inverse."""
    index = tuple(np.argwhere(flags)[0].tolist())
    place = f"At {list(index)} in the batch ({flags.sum():,} such in all): " if index else ""
    return place, _item(inverse, index)
