"""The delta method: a function of the parameters, linearised at the estimate."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.names import positions
from fisherjax.core.inputs.parameters import Layout, Subset, ravel
from fisherjax.core.linalg.inverse import Inverse
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, is_traced, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.errors import DerivativeError, ModelError, ParameterError, listing
from fisherjax.matrix.fiducial import Fiducial
from fisherjax.models.calling import attempt

type _Function = Callable[[PyTree], PyTree]

_COPIES = 4  # of a Jacobian, while it is formed and multiplied by a covariance
_LEAN_POWER = 0.45  # a quantity that leans into the null space by eps to this power is undetermined


class FirstOrder(NamedTuple):
    values: Array
    jacobian: Array  # in the free parameters
    layout: Layout


@with_full_products
def jacobian(
    fn: _Function, layout: Layout, free: np.ndarray, values: Array, root: str = "value"
) -> FirstOrder:
    """Returns `fn` to first order. `values` holds all parameters, after any batch axes."""
    layouts: list[Layout] = []
    items = math.prod(values.shape[:-1])

    def at(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        def flat(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
            params = Subset(layout, free, values).unravel(theta)
            result: PyTree = attempt("function", "fn(params)", fn, params)
            try:
                vector, own = ravel(result, values.dtype, root)
            except ParameterError as error:
                message = f"The function must return real numbers, not {result!r}."
                raise ModelError(message) from error
            layouts.append(own.untraced())
            return (jnp.asarray(vector),) * 2

        theta = values[np.flatnonzero(free)]
        rows = items * flat(theta)[0].size
        require_room(rows, theta.size, theta.dtype, _COPIES, "Return fewer values at a time.")
        return jax.jacfwd(flat, has_aux=True)(theta)

    for _ in range(values.ndim - 1):
        at = jax.vmap(at)
    J, result = at(jnp.asarray(values))
    xp = namespace(result)
    return FirstOrder(xp.asarray(result), xp.asarray(J), layouts[-1])


def linearise(
    fn: _Function, layout: Layout, free: np.ndarray, values: Array, root: str = "value"
) -> FirstOrder:
    """Returns `jacobian`, which for one direct result must be finite."""
    found = jacobian(fn, layout, free, values, root)
    if is_traced(found.values):
        return found
    slopes, values = np.asarray(found.jacobian), np.asarray(found.values)
    broken = ~np.isfinite(slopes).all(axis=-1) | ~np.isfinite(values)
    if values.ndim == 1 and broken.any():
        raise DerivativeError(
            f"{listing([found.layout.names[i] for i in np.flatnonzero(broken)])} or its derivative "
            "is not finite at these parameters. The function must be smooth there, and read only "
            "parameters that have a value."
        )
    return found


def jacobian_at(fn: _Function, at: Fiducial) -> FirstOrder:
    """Returns `linearise` in the order of `at.names`. `fn` must not read what was marginalised."""
    order, layout = at.order, at.layout
    if layout is None:
        order = at.all_names
        _, layout = ravel(OrderedDict.fromkeys(order, 0.0), at.values.dtype)
    if at.missing.issuperset(at.names):
        raise ParameterError(
            "This matrix has no values to transform. Give it some with .at(values)."
        )
    moving = set(at.names) | at.marginalised
    free = np.array([name in moving for name in order])
    values = nan_unless(np.array([name not in at.missing for name in order]), at.of(order))
    values, J, own = linearise(partial(_on_known, fn, at.missing), layout, free, values, "theta")
    columns, gone = list(compress(order, free)), sorted(at.marginalised)
    used = (J[..., positions(gone, columns)] != 0).any(axis=-2)
    if not is_traced(used) and used.any():
        names = listing(list(compress(gone, used.reshape(-1, len(gone)).any(axis=0))))
        raise ParameterError(
            f"The function depends on {names}, which was marginalised. Transform first."
        )
    J = nan_unless(~used.any(axis=-1)[..., None, None], J[..., positions(at.names, columns)])
    return FirstOrder(values, J, own)


class _Known(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise ParameterError(
            f"The function reads {name}, which has no value. Give it one with .at."
        )


def _on_known(fn: _Function, missing: frozenset[str], params: PyTree) -> PyTree:
    """Returns `fn(params)` without the missing values, since a comparison would hide a NaN."""
    return fn(_Known({k: v for k, v in params.items() if k not in missing}) if missing else params)


@jit_if_traced()
@with_full_products
def undetermined(jacobian: Array, inverse: Inverse) -> Array:
    """Returns which rows of `jacobian` lean into the null space."""
    xp, J = namespace((jacobian, inverse)), frozen(jacobian * inverse.scale[..., None, :])
    lean = xp.linalg.norm(J @ inverse.projector, axis=-1)
    return lean > np.finfo(J.dtype).eps ** _LEAN_POWER * xp.linalg.norm(J, axis=-1)
