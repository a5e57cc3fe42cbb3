"""Calling the user's function, and what it may return."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, PyTree, is_traced
from fisherjax.errors import DataError, FisherError, ModelError, only_a_total

_INTEGERS = "An integer in params becomes a float parameter: close over one that is a setting."


def attempt(role: str, usage: str, fn: Callable[..., Any], *arguments: PyTree) -> Any:
    """Returns `fn(*arguments)`, with advice attached to whatever goes wrong in it."""
    try:
        return fn(*arguments)
    except FisherError:
        raise
    except Exception as error:
        said = str(error).partition("\n")[0].rstrip(".:")
        raise ModelError(
            f"The {role} raised {type(error).__name__}: {said}. {_advice(error, usage)}"
        ) from error


def signature(name: str, leading: str, x: tuple[PyTree, ...]) -> str:
    return f"{name}({leading}, x)" if x else f"{name}({leading}), as there is no x"


def numbers(role: str, value: object) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float | complex):
        raise ModelError(
            f"The {role} returned a {type(value).__name__}. Return a number or a jax.numpy array."
        )
    return jnp.asarray(value)


def call(fn: Callable[..., Any], params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
    """Returns the value of a log-likelihood."""
    usage = signature("loglik", "params, y", x)
    value = numbers("log-likelihood", attempt("log-likelihood", usage, fn, params, y, *x))
    if jnp.iscomplexobj(value):
        raise ModelError("The log-likelihood returned a complex number. Return a real one.")
    return value


def _advice(error: Exception, usage: str) -> str:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "Use jax.numpy and jax.scipy in place of NumPy and SciPy, and wrap a NumPy table in "
            "jnp.asarray before indexing it."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return "In place of the boolean mask in v[mask], write jnp.where(mask, v, 0)."
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            "Use jnp.where in place of `if` and of boolean masks, and jax.numpy in place of "
            "`math`, float() and int(). " + _INTEGERS * ("__index__" in str(error))
        )
    if "integer" in str(error) and "float" in str(error):
        return (
            "Pass group ids as integers, and look for missing ids, which turn a column into "
            f"floats. {_INTEGERS}"
        )
    if "string indexing" in str(error):
        return (
            "An array was indexed by name. With a support, y is one number: move the other columns "
            "of y to x, and write censoring as an atom. A y of several parts needs a sampler."
        )
    if "carry" in str(error) and "float32" in str(error) and "float64" in str(error):
        return (
            "A loop's state changes between float32 and float64. A NumPy number such as "
            "np.sqrt(2) widens it: write float(...) around it, or cast the state with astype."
        )
    if "OrderedDict" in str(error):
        return "A data frame arrives as a dict of columns: `x @ beta` needs frame.to_numpy()."
    return (
        f"It is called as {usage}"
        + ", on one row at a time unless it is an fj.joint" * ("x" in usage)
        + ". "
        + _INTEGERS * ("integer" in str(error))
    ).rstrip()


def one_value(value: jax.Array) -> jax.Array:
    if value.size != 1:
        raise ModelError(
            f"The log-likelihood returned shape {value.shape} for one row, not a single number. "
            "Sum its terms, or wrap a function of the whole data set in fj.joint."
        )
    return value.reshape(())


def contributions(value: jax.Array, weights: Array | None) -> jax.Array:
    """Returns the terms of a joint model, with 0 for those that have no weight."""
    if value.ndim > 1 or value.size == 0:
        raise ModelError(
            f"The joint log-likelihood returned shape {value.shape}. Return a vector with one "
            "contribution for each observation, or their total."
        )
    if weights is None:
        return value
    if not value.shape:
        raise only_a_total("weights")
    if len(weights) != len(value):
        raise DataError(
            f"weights must hold one real number for each of the {len(value):,} rows, but got shape "
            f"{weights.shape}."
        )
    # A contribution of zero weight may be NaN. Traced weights still need the finite ones.
    drop = (weights == 0) & ~jnp.isfinite(value) if is_traced(weights) else weights == 0
    return jnp.where(drop, 0, value)
