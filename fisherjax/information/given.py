"""A model, its parameters and its data, checked and bound together for the engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows, StreamedRows
from fisherjax.core.inputs.data import Data, read, read_weights
from fisherjax.core.inputs.parameters import Layout, Subset, ravel
from fisherjax.core.inputs.streams import Feed, Stream
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.attempts import is_last_attempt, may_take_shortcut, note_shortcut
from fisherjax.core.runtime.internals import is_outermost
from fisherjax.core.runtime.precision import require_fitting, working_dtype
from fisherjax.core.tracing.booleans import Types, with_booleans
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.trace import Origin, origin_of, trace
from fisherjax.core.verify.joint.whole_data import require_one_row
from fisherjax.errors import DataError, ModelError, ParameterError, listing
from fisherjax.models.calling import contributions
from fisherjax.models.model import Model, ModelLike, as_model

# Operations that hold constant terms: with more, XLA takes seconds, and then minutes.
_ROOM_AT_FIRST, _ROOM_IF_TRACED = 400, 2000


@dataclass(frozen=True)
class Given:
    """The arguments of a call, checked. Each function that is traced on them gives a `Problem`."""

    theta: Array
    layout: Layout | Subset
    data: Data
    n: int
    weights: Array | None
    joint: bool
    feed: Feed | None = None  # if there is one, the rest describes one of its rows

    @property
    def is_stream(self) -> bool:
        return self.feed is not None

    @property
    def is_counted(self) -> bool:
        """Whether the number of rows is known without a pass over them."""
        return self.feed is None or self.feed.tally is not None

    @property
    def row_types(self) -> Types:
        """Of the numeric leaves, as the model's function gets them."""
        skipped = 0 if self.joint else 1
        return [jax.ShapeDtypeStruct(v.shape[skipped:], v.dtype) for v in self.data.arrays]

    @property
    def params(self) -> PyTree:
        """To close over. Inside a trace, they are not those in which derivatives are taken."""
        return self.params_at(self.theta)

    def params_at(self, theta: Array) -> PyTree:
        return self.layout.unravel(jnp.asarray(theta))

    def trace(
        self,
        fn: Callable[..., PyTree],
        owners: Sequence[Callable[..., object]],
        unseen: Sequence[jax.ShapeDtypeStruct] = (),
        repairs: bool = True,
        drawn: bool = False,
    ) -> Problem:
        """Returns the problem of `fn(params, y, *x)`. With `unseen`, y is a list of such values.

        They are `drawn` by a sampler, or else lie in a support.
        """
        data, working, skip = self.data, self.theta.dtype, len(unseen)
        leaves = data.arrays

        # A stream shows one row, and a sampler may draw an inf, as the end of an open interval.
        arrays = [jax.ShapeDtypeStruct(v.shape, v.dtype) if self.feed else v for v in leaves]
        kinds = [leaf.dtype for leaf in leaves]
        if self.feed:
            kinds = [self.feed.dtypes[data.labels[i]] for i in data.numeric]
        origins = [
            *(partial(Origin, None, drawn) for _ in unseen),
            *(
                partial(origin_of, array, kind, i < data.responses, working)
                for array, kind, i in zip(arrays, kinds, data.numeric, strict=True)
            ),
        ]

        def flat(theta: jax.Array, *values: jax.Array) -> PyTree:
            y, *x = data.arguments(values[skip:])
            return fn(self.layout.unravel(theta), list(values[:skip]) if skip else y, *x)

        def room() -> float:
            # A stream may be read only once, and an integral passes over a node that is NaN.
            if self.feed or unseen or is_last_attempt():
                return math.inf
            if may_take_shortcut():
                return _ROOM_AT_FIRST
            return math.inf if is_outermost() else _ROOM_IF_TRACED

        def traced(types: Types) -> tuple[Likelihood, list[Array]]:
            responses = skip + sum(i < data.responses for i in data.numeric)
            vector = jax.ShapeDtypeStruct(self.theta.shape, working)
            known = origins if repairs else None
            return trace(flat, vector, types, responses, owners, known, room)

        likelihood, consts, _ = with_booleans(traced, [*unseen, *self.row_types], working)
        if not likelihood.is_held:
            note_shortcut()
        used = [i - skip for i in likelihood.read if i >= skip]
        columns = [leaves[i][None] if self.joint else leaves[i] for i in used]
        labels = tuple(data.labels[data.numeric[i]] for i in used)
        for label, leaf in zip(labels, columns, strict=True):
            require_fitting(label, leaf)
        rows = Rows(columns, self.weights, self.n, labels)
        if self.feed:
            rows = StreamedRows(**vars(rows), feed=self.feed, score_size=self.theta.size).at_hand()
        return Problem(likelihood, self.layout, self.theta, consts, rows, self.joint)

    def trace_outputs(
        self, fn: Callable[..., PyTree], owners: Sequence[Callable[..., object]], **options: Any
    ) -> Problem:
        """Returns the problem of a function whose result is a pytree: its `outputs`."""
        structures = []

        def flat(*arguments: PyTree) -> tuple[jax.Array, ...]:
            leaves, structure = jax.tree.flatten(fn(*arguments))
            structures.append(structure)
            return jnp.zeros(()), *map(jnp.asarray, leaves)

        return replace(self.trace(flat, owners, **options), structure=structures[-1])


def gather(
    model: Model, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Given:
    """Returns the checked arguments. A joint model's weights are left to its trace.

    A stream in place of `x` is read without its responses.
    """
    joint = model.is_joint
    theta, layout = ravel(params, working_dtype(dtype))
    if isinstance(theta, np.ndarray) and not np.isfinite(theta).all():
        names = [layout.names[i] for i in np.flatnonzero(~np.isfinite(theta))]
        raise ParameterError(f"The value of {listing(names)} is not finite. Pass finite values.")
    if isinstance(y, Stream) or (y is None and isinstance(x, Stream)):
        if joint:
            raise ModelError(
                "A joint model sees the whole data set at once, so it takes no stream."
            )
        if weights is not None or (y is not None and x is not None):
            raise DataError("With a stream, x and weights go in its batches, not in the call.")
        feed = Feed(y or x, y is not None, theta.dtype)
        return Given(theta, layout, feed.data, 1, feed.weights, False, feed)
    data = read(y, x, weights)
    n = 1 if joint or (y is None and x is None) else data.count_rows()
    weights = None if weights is None or joint else read_weights(weights, n)
    return Given(theta, layout, data, n, weights, joint)


def bind(
    model: ModelLike, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Problem:
    """Returns the problem of data that were observed."""
    model = as_model(model)
    return bind_given(model, gather(model, params, y, x, weights, dtype), weights)


def bind_given(model: Model, given: Given, weights: Any) -> Problem:
    if not any(math.prod(leaf.shape) for leaf in given.data.leaves):
        raise DataError("The data have no rows. Pass at least one observation.")

    if given.joint and weights is not None:
        weights = read_weights(weights, None)

    def loglik(*arguments: PyTree) -> jax.Array:
        value = (model.terms if given.joint else model.value)(*arguments).astype(given.theta.dtype)
        return contributions(value, weights) if given.joint else value

    problem = given.trace(loglik, model.sources)
    require_one_row(problem)
    return problem.with_weights(weights[None]) if given.joint and weights is not None else problem
