"""A model, its parameters and its data, checked and bound together for the engine."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.arrays import Array, PyTree, is_traced
from fisherjax.blocks import Block
from fisherjax.data import Data, read, read_weights
from fisherjax.devices import take_rows
from fisherjax.engine.fold import fold, fold_stream
from fisherjax.engine.job import Job
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.passes import Arguments, Rows
from fisherjax.engine.sizes import require_room
from fisherjax.engine.trace import trace
from fisherjax.errors import DataError, ModelError, ParameterError, listing
from fisherjax.information.booleans import Types, with_booleans
from fisherjax.models.calling import contributions, only_a_total
from fisherjax.models.model import Joint, Model, ModelLike, as_model
from fisherjax.parameters import Layout, Subset, ravel
from fisherjax.precision import require_fitting, working_dtype
from fisherjax.streams import Feed, Stream, Tally


@dataclass(frozen=True)
class Problem:
    """A joint model is a single row, which holds the whole data set.

    With a `feed`, `rows` and `n` describe only a sample of the stream.
    """

    likelihood: Likelihood
    layout: Layout | Subset
    theta: Array
    consts: list[Any]
    rows: Rows
    n: int
    labels: tuple[str, ...]  # of `rows.data`
    joint: bool
    feed: Feed | None = None
    first: int = 0  # the place of its rows, if they are a block of a stream

    @property
    def observations(self) -> int:
        if self.feed:
            return sum(self.tally.counts)
        return self.n * self.likelihood.value.size

    @property
    def total_weight(self) -> Any:
        if self.feed:
            return np.float64(self.tally.weight)
        return self.observations if self.rows.weights is None else self.rows.weights.sum()

    @property
    def tally(self) -> Tally:
        """Of a stream. Unless a pass has been made, this makes one."""
        assert self.feed is not None
        if self.feed.tally is None:
            size = self.feed.row_bytes(self.labels)
            sample = int(np.clip((32 << 20) // size, 256, 50_000))
            self.feed.run(self.labels, self.block_rows, _exhaust, sample=sample)
        assert self.feed.tally is not None
        return self.feed.tally

    @property
    def block_rows(self) -> int:
        """For a pass over a stream that is not a fold. A block and its scores take a few MB."""
        assert self.feed is not None
        return max(64, (4 << 20) // max(self.feed.row_bytes(self.labels), 8 * self.theta.size))

    def sampled(self) -> "Problem":
        """With rows from all over a stream, if a pass has been made."""
        tally = self.feed and self.feed.tally
        if not tally or not set(self.labels) <= set(tally.labels):
            return self
        data = [tally.sample.leaves[tally.labels.index(label)] for label in self.labels]
        weights = None if self.rows.weights is None else tally.sample.weights
        return replace(self, rows=Rows(data, weights), n=tally.sample.n)

    def at_block(self, block: Block) -> "Problem":
        """A copy of `block_rows` rows, in which the padding has weight 0."""
        weights = np.zeros(self.block_rows)
        weights[: block.n] = 1 if block.weights is None else block.weights[: block.n]
        rows = Rows([leaf.copy() for leaf in block.leaves], weights)
        return replace(self, rows=rows, n=len(weights), feed=None, first=block.first)

    def narrowed(self, fails: Callable[["Problem"], Any]) -> "Problem":
        """Itself, or the first block of a stream that `fails`."""
        if self.feed is None:
            return self
        size = self.block_rows

        def first_failure(blocks: Iterator[Block]) -> tuple[Rows, int] | None:
            parts = (self.at_block(block) for block in blocks)
            found = next((p for p in parts if p.rows.weights.any() and fails(p)), None)
            _exhaust(blocks)
            return (found.rows, found.first) if found else None

        for rows, first in filter(None, self.feed.run(self.labels, size, first_failure)):
            return replace(self, rows=rows, n=size, feed=None, first=first)
        return replace(self, feed=None)

    @property
    def unrolls(self) -> bool:
        """Whether the work may be enough to repay a longer compilation."""
        return self.n > 20_000 or bool(self.feed) or is_traced((self.theta, self.rows))

    def fold(self, job: Job, arguments: PyTree, other: "Problem | None" = None) -> PyTree:
        """With an `other` problem on the same rows, the job's rows are `(Rows, its data)`."""
        if self.feed is None:
            return fold(
                job, arguments, (self.rows, other.rows.data) if other else self.rows, self.n
            )
        count, weighted = len(self.labels), self.rows.weights is not None

        def arrange(block: Block) -> PyTree:
            rows = Rows(block.leaves[:count], block.weights if weighted else None)
            return (rows, block.leaves[count:]) if other else rows

        labels = self.labels + (other.labels if other else ())
        return fold_stream(job, arguments, self.feed, labels, arrange)

    def arguments(self) -> Arguments:
        data, weights = self.rows
        if weights is None or self.joint:
            return Arguments(self.theta, self.consts)
        heaviest = weights.argmax(keepdims=True)
        return Arguments(self.theta, self.consts, [take_rows(leaf, heaviest)[0] for leaf in data])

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
    feed: Feed | None = None  # if there is one, the rest describes one of its rows

    @property
    def params(self) -> PyTree:
        """To close over. Inside a trace, they are not those in which derivatives are taken."""
        return self.layout.unravel(jnp.asarray(self.theta))

    def trace(
        self,
        fn: Callable[..., Any],
        owners: Sequence[Callable[..., Any]],
        unseen: Sequence[jax.ShapeDtypeStruct] = (),
        repairs: bool = True,
    ) -> Problem:
        """Trace `fn(params, y, *x)`. With `unseen`, y is a list of such values, and has no rows."""
        data, working, skip = self.data, self.theta.dtype, len(unseen)
        leaves = data.arrays

        def flat(theta: jax.Array, *values: jax.Array) -> Any:
            y, *x = data.arguments(values[skip:])
            return fn(self.layout.unravel(theta), list(values[:skip]) if skip else y, *x)

        def traced(types: Types) -> tuple[Likelihood, list[Any]]:
            responses = skip + sum(i < data.responses for i in data.numeric)
            vector = jax.ShapeDtypeStruct(self.theta.shape, working)
            return trace(flat, vector, types, responses, owners, repairs)

        types = [jax.ShapeDtypeStruct(v.shape[0 if self.joint else 1 :], v.dtype) for v in leaves]
        likelihood, consts, _ = with_booleans(traced, [*unseen, *types], working)
        used = [i - skip for i in likelihood.read if i >= skip]
        rows = Rows([leaves[i][None] if self.joint else leaves[i] for i in used], self.weights)
        labels = tuple(data.labels[data.numeric[i]] for i in used)
        for label, leaf in zip(labels, rows.data, strict=True):
            require_fitting(label, leaf)
        fields = self.layout, self.theta, consts, rows, self.n, labels, self.joint, self.feed
        return Problem(likelihood, *fields).sampled()


def gather(
    model: Model, params: PyTree, y: PyTree, x: PyTree, weights: Any, dtype: DTypeLike | None
) -> Given:
    """Without any data there is one row. A joint model's weights are left to its trace.

    A stream in place of `x` is read without its responses.
    """
    joint = isinstance(model, Joint)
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


def _exhaust(blocks: Iterator[Block]) -> None:
    for _ in blocks:
        pass
