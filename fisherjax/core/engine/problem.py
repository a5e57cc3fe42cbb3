"""A traced function, its parameters and its rows, bound together for the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fisherjax.core.engine.job import Job
from fisherjax.core.engine.passes import Arguments, EachRow, Pass
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.data import first_rows, rounded_count
from fisherjax.core.inputs.parameters import Layout, Subset
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, host_or_traced, is_traced
from fisherjax.core.runtime.devices import require_room, take_rows
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.errors import only_a_total

_UNROLLED = 20_000  # rows, from which a faster pass repays its longer compilation


@dataclass(frozen=True)
class Problem:
    """What every pass and check works on.

    Attributes:
        closed_over: The arrays and tracers that the function reads from outside.
        joint: Whether there is a single row, which holds the whole data set.
        anchor: The parameters from which stopped values are computed, after `without_stops`.
        structure: Of the function's `outputs`, if it returns a pytree and not a log-likelihood.
        has_valid_labels: The finding of the check on `one_hot`, if it has been made.
    """

    likelihood: Likelihood
    layout: Layout | Subset
    theta: Array
    closed_over: Sequence[Array]
    rows: Rows
    joint: bool
    anchor: Array | None = None
    structure: Any = None
    has_valid_labels: Any = None

    @property
    def consts(self) -> Sequence[Array]:
        """The values of `likelihood.consts`."""
        return self.closed_over if self.anchor is None else [*self.closed_over, self.anchor]

    @property
    def outputs(self) -> PyTree:
        """What the function returns, with a variable of the program for each array."""
        return self.structure.unflatten(self.likelihood.extras)

    @property
    def observations(self) -> int:
        return self.rows.count * self.likelihood.value.size

    @property
    def total_weight(self) -> Array | float:
        weight = self.rows.total_weight
        return self.observations if weight is None else weight

    @property
    def unrolls(self) -> bool:
        """Whether the work may be enough to repay a longer compilation."""
        return self.rows.n > _UNROLLED or self.rows.is_stream or is_traced((self.theta, self.rows))

    def at(self, theta: Array) -> "Problem":
        """Returns the problem at other parameters."""
        return replace(self, theta=theta, anchor=None if self.anchor is None else theta)

    def on(self, rows: Rows) -> "Problem":
        """Returns the problem on other rows."""
        return replace(self, rows=rows)

    def with_weights(self, weights: Array | None) -> "Problem":
        return self.on(replace(self.rows, weights=weights))

    def constant(self) -> "Problem":
        """Returns it without derivatives. The checks hold loops that have none, and need none."""
        moving = self.theta, self.closed_over, self.anchor, self.rows.at_hand()
        theta, closed_over, anchor, rows = frozen(moving)
        return replace(self, theta=theta, closed_over=closed_over, anchor=anchor, rows=rows)

    def narrowed(self, fails: Callable[["Problem"], Any]) -> "Problem":
        """Returns the problem on arrays that hold a row which `fails`."""
        return self.on(self.rows.narrowed(lambda rows: fails(self.on(rows))))

    def sample(self, most: int) -> Rows:
        """Returns up to `most` rows, in a round number so that other data sets share the code."""
        job = Pass(self.likelihood, 1)
        most = min(most, job.chunk_rows(alone=True))
        count = min(self.rows.n, most)
        size = min(rounded_count(count, job.work), most)
        return self.rows.sample(count, size, self.likelihood.value.shape, self.theta.dtype)

    def fold(self, job: Job) -> PyTree:
        """Returns the result of a job that takes the usual `arguments`."""
        return self.rows.fold(job, self.arguments())

    def each_row(self, job: Pass, arguments: PyTree) -> PyTree:
        """Returns `job.in_rows` for all rows."""
        each = EachRow(job.likelihood, job.order, job, rounded_count(self.rows.n))
        return first_rows(host_or_traced(self.rows.fold(each, arguments)), self.rows.n)

    def arguments(self) -> Arguments:
        data, weights = self.rows.columns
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
