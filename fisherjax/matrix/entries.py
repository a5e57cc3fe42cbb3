"""The entries of a matrix that the user supplies."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, namespace, nan_unless
from fisherjax.errors import MatrixError, listing

_PRINTED = 1e-5  # the relative asymmetry that printing a matrix may leave


def is_uneven(matrix: Any) -> Array:
    """Returns which entries differ from their mirror images by more than printing explains."""
    scale = abs(matrix.diagonal(axis1=-2, axis2=-1)) ** 0.5
    size = namespace(matrix).maximum(scale[..., None] * scale[..., None, :], abs(matrix))
    return abs(matrix - matrix.mT) > _PRINTED * size


def symmetric(matrix: Any, names: tuple[str, ...], dtype: np.dtype) -> tuple[Array, float]:
    """Returns the matrix in `dtype`, and the relative precision that its entries really have."""
    labels = tuple(getattr(matrix, "columns", names))
    if labels != names and set(labels) & set(names):
        raise MatrixError(
            f"The columns are labelled {listing(labels)}, but names are {listing(names)}. "
            "Pass the labels as names, or use .to_numpy() to ignore them."
        )
    xp = namespace(matrix)
    p = len(names)
    try:
        matrix = xp.asarray(matrix)
    except ValueError as error:
        raise MatrixError(f"The matrix is not a rectangular array: {error}") from error
    if matrix.shape[-2:] != (p, p) or not p or matrix.dtype.kind not in "fiu":
        raise MatrixError(
            f"{p} names need a real matrix of shape (..., {p}, {p}), with at least one name, but "
            f"got {matrix.dtype} values in shape {matrix.shape}."
        )
    rounding = float(max(np.finfo(t).eps for t in (dtype, matrix.dtype) if t.kind == "f"))
    matrix = matrix.astype(dtype)
    if xp is np and matrix.ndim == 2 and not np.isfinite(matrix).all():
        at_fault = [names[i] for i in np.flatnonzero(~np.isfinite(matrix).all(axis=0))]
        raise MatrixError(f"The matrix is not finite for {listing(at_fault)}. Pass finite entries.")
    uneven = is_uneven(matrix)
    if xp is np and uneven.any():
        i, j = np.argwhere(uneven)[0][-2:]
        raise MatrixError(
            f"The matrix is not symmetric: its entries for {names[i]} and {names[j]} differ. "
            "If it holds one triangle, fill in the other."
        )
    mean = (matrix + matrix.mT) / 2
    if xp is jnp:
        mean = nan_unless(~uneven.any(axis=(-2, -1), keepdims=True), mean)
    return mean, rounding
