"""The delta method: a function of the parameters, linearised at the estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, PyTree, frozen, is_traced, namespace
from fisherjax.errors import DerivativeError, ModelError, ParameterError, listing
from fisherjax.matrix.inverse import Inverse
from fisherjax.models.calling import attempt
from fisherjax.parameters import Layout, Subset, ravel


class Linearised(NamedTuple):
    values: Array
    jacobian: Array  # in the free parameters
    layout: Layout


def linearise(
    fn: Callable[..., Any], layout: Layout, free: np.ndarray, values: Array
) -> Linearised:
    """`values` holds all parameters, after any batch axes."""
    layouts: list[Layout] = []

    def at(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        def flat(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
            params = Subset(layout, free, values).unravel(theta)
            result: PyTree = attempt("function", "fn(params)", fn, params)
            try:
                vector, own = ravel(result, values.dtype, "value")
            except ParameterError as error:
                raise ModelError(
                    f"The function must return real numbers, not {result!r}."
                ) from error
            layouts.append(own.untraced())
            return (jnp.asarray(vector),) * 2

        return jax.jacfwd(flat, has_aux=True)(values[np.flatnonzero(free)])

    for _ in range(values.ndim - 1):
        at = jax.vmap(at)
    jacobian, result = jax.jit(at)(values)
    if is_traced(result):
        return Linearised(result, jacobian, layouts[-1])
    found = Linearised(np.asarray(result), np.asarray(jacobian), layouts[-1])
    broken = ~np.isfinite(found.jacobian).all(axis=-1) | ~np.isfinite(found.values)
    if values.ndim == 1 and broken.any():
        raise DerivativeError(
            f"{listing([found.layout.names[i] for i in np.flatnonzero(broken)])} or its derivative "
            "is not finite at the estimate. The delta method needs a smooth function."
        )
    return found


def undetermined(jacobian: Array, inverse: Inverse) -> Array:
    """Which rows of `jacobian` lean into the null space."""
    xp, J = namespace((jacobian, inverse)), frozen(jacobian * inverse.scale[..., None, :])
    lean = xp.linalg.norm(J @ inverse.projector, axis=-1)
    return lean > np.finfo(J.dtype).eps ** 0.45 * xp.linalg.norm(J, axis=-1)
