"""A model, its parameters and its data, checked and bound together for the engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from fisherjax.engine.sizes import require_room
from fisherjax.engine.trace import trace
from fisherjax.errors import DataError, ModelError, ParameterError, listing
from fisherjax.models.calling import contributions, only_a_total
from fisherjax.models.model import Joint, Model, ModelLike, as_model
from fisherjax.parameters import Layout, Subset, ravel
from fisherjax.precision import widened, working_dtype


@dataclass(frozen=True)
class Problem:
    """A joint model is a single row, which holds the whole data set."""

    likelihood: Likelihood
    layout: Layout | Subset
    theta: Array
    consts: list[Any]
    rows: Rows
    n: int
    labels: tuple[str, ...]  # of `rows.data`
    joint: bool

    @property
    def observations(self) -> int:
        return self.n * self.likelihood.value.size

    @property
    def unrolls(self) -> bool:
        """Whether the work may be enough to repay a longer compilation."""
        return self.n > 20_000 or is_traced((self.theta, self.rows))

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

    def require_room(self, copies: int = 4) -> None:
        p = self.theta.size
        remedy = "Move the parameters that you can hold fixed out of params, and close over them."
        require_room(p, p, self.theta.dtype, copies, remedy)

    def require_observations(self, purpose: str) -> None:
        if self.joint and not self.likelihood.value.shape:
            raise only_a_total(purpose)


@dataclass(frozen=True)
class Given:
    """The arguments of a call, checked."""

    theta: Array
    layout: Layout | Subset
    data: Data
    n: int
    weights: Any
    joint: bool

    def trace(
        self,
        fn: Callable[..., Any],
        owners: Sequence[Callable[..., Any]],
        unseen: Sequence[jax.ShapeDtypeStruct] = (),
        repairs: bool = True,
    ) -> Problem:
        """Trace `fn(params, y, *x)`. With `unseen`, y is a list of such values, and has no rows."""
        data, working, skip = self.data, self.theta.dtype, len(unseen)
        leaves = [data.leaves[i] for i in data.numeric]

        def flat(theta: jax.Array, *values: jax.Array) -> Any:
            y, *x = data.arguments(values[skip:])
            return fn(self.layout.unravel(theta), list(values[:skip]) if skip else y, *x)

        def traced(masks: set[int]) -> tuple[Likelihood, list[Any]]:
            types = [
                jax.ShapeDtypeStruct(
                    leaf.shape[0 if self.joint else 1 :],
                    bool if i in masks else widened(leaf.dtype, working),
                )
                for i, leaf in enumerate(leaves, skip)
            ]
            responses = skip + sum(i < data.responses for i in data.numeric)
            vector = jax.ShapeDtypeStruct(self.theta.shape, working)
            return trace(flat, vector, [*unseen, *types], responses, owners, repairs)

        booleans = {i for i, leaf in enumerate(leaves, skip) if leaf.dtype == bool}
        likelihood, consts = _with_booleans(traced, booleans)
        used = [i - skip for i in likelihood.read if i >= skip]
        rows = Rows([leaves[i][None] if self.joint else leaves[i] for i in used], self.weights)
        labels = tuple(data.labels[data.numeric[i]] for i in used)
        return Problem(
            likelihood, self.layout, self.theta, consts, rows, self.n, labels, self.joint
        )


def gather(
    model: Model, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Given:
    """Without any data there is one row. A joint model's weights are left to its trace."""
    joint = isinstance(model, Joint)
    theta, layout = ravel(params, working_dtype(dtype))
    if isinstance(theta, np.ndarray) and not np.isfinite(theta).all():
        names = [layout.names[i] for i in np.flatnonzero(~np.isfinite(theta))]
        raise ParameterError(f"The value of {listing(names)} is not finite. Pass finite values.")
    data = read(y, x, weights)
    n = 1 if joint or (y is None and x is None) else data.count_rows()
    weights = None if weights is None or joint else read_weights(weights, n)
    return Given(theta, layout, data, n, weights, joint)


def bind(
    model: ModelLike, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Problem:
    """The problem of data that were observed."""
    model = as_model(model)
    return bind_given(model, gather(model, params, y, x, weights, dtype), weights)


def bind_given(model: Model, given: Given, weights: Any) -> Problem:
    if not any(math.prod(leaf.shape) for leaf in given.data.leaves):
        raise DataError("The data have no rows. Pass at least one observation.")

    def loglik(*arguments: PyTree) -> jax.Array:
        value = (model.terms if given.joint else model.value)(*arguments).astype(given.theta.dtype)
        return contributions(value, weights) if given.joint else value

    problem = given.trace(loglik, model.sources)
    if weights is None or not given.joint:
        return problem
    weights = read_weights(weights, problem.likelihood.value.size)[None]
    return replace(problem, rows=Rows(problem.rows.data, weights))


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
