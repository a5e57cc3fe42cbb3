"""The floating-point type of the work: float64, unless the user opts in to float32."""

import contextlib
import os
from collections.abc import Callable
from functools import wraps

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.errors import PrecisionError

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)


def working_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Returns the type to work in, given the user's `dtype=`."""
    if dtype is not None and dtype not in (np.dtype("float32"), np.dtype("float64")):
        raise PrecisionError(f"dtype={dtype!r} is not supported. Use jnp.float64 or jnp.float32.")
    wanted = np.dtype(np.float64 if dtype is None else dtype)
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise PrecisionError(
            "JAX has 64 bits switched off, and float32 standard errors can be finite and far "
            "from right. Unset JAX_ENABLE_X64 or call jax.config.update('jax_enable_x64', True); "
            "to accept single precision, pass dtype=jnp.float32."
        )
    return wanted


def full_products(dtype: np.dtype) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which accelerators do not round the operands of float32 products."""
    if dtype == np.float32:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def with_full_products[**Arguments, Result](
    f: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns `f` inside `full_products`, for matrix algebra in either type."""

    @wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with full_products(np.dtype(np.float32)):
            return f(*args, **kwargs)

    return run


def require_fitting(label: str, array: object) -> None:
    """Refuses integers beyond 32 bits if 64 are switched off, since JAX would wrap them."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
        return
    if not jax.config.read("jax_enable_x64") and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise PrecisionError(
            f"{label} holds integers beyond 32 bits, and JAX has 64 bits switched off. Subtract an "
            "origin, convert them to floats, or unset JAX_ENABLE_X64."
        )


def widened(dtype: np.dtype, working: np.dtype) -> np.dtype:
    """Returns the type in which the user's function sees data of type `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_:
        return jax.dtypes.canonicalize_dtype(np.int64)
    return retyped(dtype, working)


def retyped(dtype: np.dtype, working: np.dtype) -> np.dtype:
    """Returns the working type for a float, its twin for a complex, and otherwise `dtype`."""
    if jnp.issubdtype(dtype, jnp.floating):
        return working
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.result_type(working, np.complex64)
    return dtype
