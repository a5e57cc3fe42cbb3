"""An expectation over the responses of a model, however it is taken."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.tracing.booleans import seen_types
from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.job import SeamPass, body_problem
from fisherjax.information.expectation.monte_carlo.draws import Simulation
from fisherjax.information.given import Given
from fisherjax.models.model import Model

# Of log p(y) at the given parameters, and of a function that gives it at any others.
type OfLogs = Callable[[jax.Array, Callable[[PyTree], jax.Array]], list[jax.Array]]


type Means = list[jax.Array] | jax.Array


class Total(NamedTuple):
    """The expected information, summed over the rows. The rest is known only from a simulation."""

    matrix: jax.Array
    mc_error: jax.Array | None = None
    mean_score: jax.Array | None = None


class Measurements(NamedTuple):
    """For `fj.check`, whose attributes these are."""

    mass: float | None = None
    mean_score: np.ndarray | None = None
    variance: np.ndarray | None = None
    curvature: np.ndarray | None = None


@dataclass(frozen=True)
class Expectation(ABC):
    """Over y, for the rows and at the parameters of `given`. It comes from `expectation_of`."""

    model: Model
    given: Given

    method: ClassVar[str]  # a sentence for `fj.check`
    is_exact: ClassVar[bool] = True

    @property
    @abstractmethod
    def whole(self) -> Problem:
        """The traced model."""

    @cached_property
    def body(self) -> Problem:
        """The part of it that does not depend on y."""
        return body_problem(self.whole, self.per_row.seam)

    @property
    @abstractmethod
    def per_row(self) -> SeamPass | Simulation:
        """The job for each row's J and F. Folded over `rows`, it sums Jᵀ F J."""

    @property
    def rows(self) -> Rows:
        return self.body.rows

    @property
    def extra(self) -> PyTree:
        """What `per_row` reads, besides the parameters, constants and rows."""
        return None

    @property
    def is_costly(self) -> bool:
        """Whether a row takes a loop."""
        return any(op.work for op in self.whole.likelihood.program.ops)

    @property
    def is_scalar(self) -> bool:
        """Whether y is known to be one number."""
        return False

    @property
    def additive(self) -> AdditiveNoise | None:
        """The mean and the noise, if y is their sum. Most divergences then have a closed form."""
        return None

    @abstractmethod
    def total(self, look_nearby: bool = False) -> Total:
        """Returns the verified information. `look_nearby` also tests other parameters."""

    @abstractmethod
    def verified(self, theta: Array, rows: Rows, matrix: Array, flags: Flags) -> Array:
        """Returns the `matrix` that `per_row` gave elsewhere, after the checks of `total`."""

    @abstractmethod
    def mean_of(self, fn: OfLogs) -> Means:
        """Returns Σ w E[v] for each value v of `fn`.

        Quadrature sums over the entries of y, one at a time. A closed form must be `is_scalar`.
        """

    def at(self, theta: Array) -> Self:
        """Returns the expectation at other parameters."""
        return replace(self, given=replace(self.given, theta=theta))

    def stages(self) -> list[Self]:
        """Returns ways to take a traced `total`, each for where those before it give NaN.

        A caller that sees the values need not compile the later ones until then.
        """
        return [self]

    def measure(self) -> Measurements:
        """Returns what can be told of the model even if `total` refuses it."""
        return Measurements()

    def draw(self, n: int) -> Callable[[jax.Array], PyTree]:
        """Returns a function from a key to the responses of `n` rows, or of a joint model."""
        given, data = self.given, self.given.data

        def one(key: jax.Array, *row: jax.Array) -> PyTree:
            return self.model.draw(key, given.params, *data.arguments(row)[1:])

        types = seen_types(partial(one, jax.random.key(0)), given.row_types, given.theta.dtype)
        leaves = [jnp.asarray(v, t.dtype) for v, t in zip(data.arrays, types, strict=True)]
        if given.joint:
            return lambda key: one(key, *leaves)
        return lambda key: jax.vmap(one)(jax.random.split(key, n), *leaves)
