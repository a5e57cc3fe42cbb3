"""The sum of any function over the rows, by the same fold and with the same checks on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Pass, counted
from fisherjax.core.inputs.data import valid_weights
from fisherjax.core.runtime.arrays import PyTree, is_traced, nan_unless
from fisherjax.core.verify.refusals import not_finite
from fisherjax.information.given import Given


def row_sum(fn: Callable[..., jax.Array], given: Given, owners: Sequence[Any]) -> jax.Array:
    """Returns Σ w fn(params, *x). A direct call refuses a NaN."""
    problem = given.trace(lambda params, _, *x: fn(params, *x), owners)
    total = problem.fold(_Sum(problem.likelihood, 1, is_traced(given.weights)))
    if not is_traced(total) and np.isnan(total):
        raise not_finite(problem, 1, np.zeros(problem.theta.size, bool))
    return total


@dataclass(frozen=True)
class _Sum(Pass):
    traced_weights: bool

    def start(self, arguments: Arguments) -> PyTree:
        return jnp.zeros((), self.dtype)

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        theta, consts, _ = arguments
        data, weights = counted(self, arguments, chunk, self.traced_weights)
        run = self.likelihood.reversible(self.likelihood.program)
        values = jax.vmap(lambda row: run(theta, *row, *consts)[0], axis_size=len(weights))(data)
        values = jnp.where((weights == 0) & jnp.isinf(values), 0, values)
        return state + nan_unless(valid_weights(weights).all(), weights @ values)
