"""A model, its parameters and its data, checked and bound together for the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.arrays import Array, PyTree, is_traced
from fisherjax.data import Data, read, read_weights
from fisherjax.engine.fold import Job, fold
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.passes import Arguments, Rows
from fisherjax.engine.trace import trace
from fisherjax.errors import DataError, FisherError, ModelError, ParameterError, listing
from fisherjax.models.model import Joint, ModelLike, as_model
from fisherjax.parameters import Layout, ravel
from fisherjax.precision import widened, working_dtype


@dataclass(frozen=True)
class Problem:
    """A joint model is a single row, which holds the whole data set."""

    likelihood: Likelihood
    layout: Layout
    theta: Array
    consts: list[Any]
    rows: Rows
    n: int
    labels: tuple[str, ...]  # of `rows.data`
    joint: bool

    @property
    def observations(self) -> int:
        return self.n * self.likelihood.value.size

    def fold(self, job: Job, arguments: PyTree) -> PyTree:
        return fold(job, arguments, self.rows, self.n)

    def arguments(self) -> Arguments:
        data, weights = self.rows
        if weights is None or self.joint:
            return Arguments(self.theta, self.consts)
        if is_traced(weights):
            data = [jnp.asarray(leaf) for leaf in data]
        heaviest = weights.argmax()
        return Arguments(self.theta, self.consts, [leaf[heaviest] for leaf in data])

    def require_observations(self, purpose: str) -> None:
        if self.joint and not self.likelihood.value.shape:
            raise _only_a_total(purpose)


def bind(
    model: ModelLike, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Problem:
    working = working_dtype(dtype)
    model = as_model(model)
    joint = isinstance(model, Joint)
    theta, layout = ravel(params, working)
    if isinstance(theta, np.ndarray) and not np.isfinite(theta).all():
        names = [layout.names[i] for i in np.flatnonzero(~np.isfinite(theta))]
        raise ParameterError(f"The value of {listing(names)} is not finite. Pass finite values.")
    data = read(y, x, weights)
    n = _count_joint(data) if joint else data.count_rows()
    if weights is not None and not joint:
        weights = read_weights(weights, n)

    def loglik(theta: jax.Array, *values: jax.Array) -> jax.Array:
        value = _call(model.loglik, layout.unravel(theta), data.arguments(values)).astype(working)
        return _contributions(value, weights) if joint else _one_value(value)

    numeric = data.numeric
    leaves = [data.leaves[i] for i in numeric]
    likelihood, consts = trace(
        loglik,
        jax.ShapeDtypeStruct(theta.shape, working),
        [
            jax.ShapeDtypeStruct(leaf.shape[0 if joint else 1 :], widened(leaf.dtype, working))
            for leaf in leaves
        ],
        responses=sum(i < data.responses for i in numeric),
        owner=model.loglik,
    )
    leaves = [leaves[i][None] if joint else leaves[i] for i in likelihood.read]
    if weights is not None and joint:
        weights = read_weights(weights, likelihood.value.size)[None]
    labels = tuple(data.labels[numeric[i]] for i in likelihood.read)
    return Problem(likelihood, layout, theta, consts, Rows(leaves, weights), n, labels, joint)


def _count_joint(data: Data) -> int:
    """One row. Its arrays may have any shapes, so long as they are not all empty."""
    if not any(np.prod(leaf.shape) for leaf in data.leaves):
        raise DataError("The data have no rows. Pass at least one observation.")
    return 1


def _call(fn: Callable[..., Any], params: PyTree, arguments: tuple[PyTree, ...]) -> jax.Array:
    """The user's function, with an explanation in front of whatever goes wrong in it."""
    try:
        value = fn(params, *arguments)
    except FisherError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise ModelError(f"{_advice(error, len(arguments))} It raised {said}") from error
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float):
        raise ModelError(
            f"The log-likelihood returned a {type(value).__name__}. Return a real number."
        )
    if jnp.iscomplexobj(value):
        raise ModelError("The log-likelihood returned a complex number. Return a real one.")
    return jnp.asarray(value)


def _advice(error: Exception, arguments: int) -> str:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "The log-likelihood passes a traced value to NumPy or SciPy. Use jax.numpy and "
            "jax.scipy, and wrap a NumPy table in jnp.asarray before indexing it."
        )
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            "The log-likelihood needs the value of a traced array. Use jnp.where in place of `if` "
            "and of boolean masks, and jax.numpy in place of `math`, float() and int()."
        )
    if "Indexer must have integer" in str(error):
        return (
            "The log-likelihood indexes with floats. Pass group ids as integers, and look for "
            "missing ids, which turn a pandas column into floats."
        )
    signature = "loglik(params, y, x)" if arguments == 2 else "loglik(params, y), as there is no x"
    return (
        f"The log-likelihood failed. It is called as {signature}, on one row at a time unless it "
        "is an fj.joint. A data frame arrives as a dict of columns: `x @ beta` needs .to_numpy()."
    )


def _one_value(value: jax.Array) -> jax.Array:
    if value.size != 1:
        raise ModelError(
            f"The log-likelihood returned shape {value.shape} for one row, not a single number. "
            "Sum its terms, or wrap a function of the whole data set in fj.joint."
        )
    return value.reshape(())


def _contributions(value: jax.Array, weights: Any) -> jax.Array:
    if value.ndim > 1 or value.size == 0:
        raise ModelError(
            f"The joint log-likelihood returned shape {value.shape}. Return a vector with one "
            "contribution for each observation, or their total."
        )
    if weights is None:
        return value
    if not value.shape:
        raise _only_a_total("weights")
    weights = read_weights(weights, len(value))
    # A contribution of zero weight may be NaN. Traced weights still need the finite ones.
    drop = (weights == 0) & ~jnp.isfinite(value) if is_traced(weights) else weights == 0
    return jnp.where(drop, 0, value)


def _only_a_total(purpose: str) -> ModelError:
    return ModelError(
        f"This joint model returns only a total, but {purpose} need one term for each observation. "
        "Return the vector of contributions in place of its sum."
    )
