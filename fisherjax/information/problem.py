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
from fisherjax.errors import DataError, ModelError, ParameterError, listing
from fisherjax.information.calling import call, contributions, one_value, only_a_total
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
            raise only_a_total(purpose)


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
        value = call(model.loglik, layout.unravel(theta), data.arguments(values)).astype(working)
        return contributions(value, weights) if joint else one_value(value)

    numeric = data.numeric
    leaves = [data.leaves[i] for i in numeric]

    def traced(masks: set[int]) -> tuple[Likelihood, list[Any]]:
        types = [
            jax.ShapeDtypeStruct(
                leaf.shape[0 if joint else 1 :],
                bool if i in masks else widened(leaf.dtype, working),
            )
            for i, leaf in enumerate(leaves)
        ]
        responses = sum(i < data.responses for i in numeric)
        vector = jax.ShapeDtypeStruct(theta.shape, working)
        return trace(loglik, vector, types, responses, owner=model.loglik)

    likelihood, consts = _with_booleans(
        traced, {i for i, v in enumerate(leaves) if v.dtype == bool}
    )
    leaves = [leaves[i][None] if joint else leaves[i] for i in likelihood.read]
    if weights is not None and joint:
        weights = read_weights(weights, likelihood.value.size)[None]
    labels = tuple(data.labels[numeric[i]] for i in likelihood.read)
    return Problem(likelihood, layout, theta, consts, Rows(leaves, weights), n, labels, joint)


def _with_booleans(
    traced: Callable[[set[int]], tuple[Likelihood, list[Any]]], booleans: set[int]
) -> tuple[Likelihood, list[Any]]:
    """Trace booleans as 0 and 1, so that `a + b` counts, unless they are needed as masks."""
    try:
        likelihood, consts = traced(set())
    except ModelError:
        if not booleans:
            raise
        return traced(booleans)
    masks = booleans & likelihood.inverted  # `~1` is -2
    return traced(masks) if masks else (likelihood, consts)


def _count_joint(data: Data) -> int:
    """One row. Its arrays may have any shapes, so long as they are not all empty."""
    if not any(np.prod(leaf.shape) for leaf in data.leaves):
        raise DataError("The data have no rows. Pass at least one observation.")
    return 1
