"""The information that data will hold, on average, before they are seen."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.limits import at_or_around
from fisherjax.errors import ModelError
from fisherjax.information.expectation.closed_form import closed_form
from fisherjax.information.expectation.monte_carlo.simulation import simulate
from fisherjax.information.expectation.quadrature.integral import integral
from fisherjax.information.expectation.quadrature.integrand import bind_support
from fisherjax.information.given import Given, gather
from fisherjax.matrix.fisher import Fisher, evaluated_at
from fisherjax.models.gaussian import Gaussian
from fisherjax.models.model import Model, ModelLike, as_model


@lenient
def expected(
    model: ModelLike,
    params: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    key: jax.Array | None = None,
    draws: int | None = None,
    dtype: DTypeLike | None = None,
) -> Fisher:
    """The expected information: the variance of the score under the model, summed over rows.

    It is exact for an `fj.gaussian` or a model with a support. With only a sampler it is simulated,
    and the result has an `mc_error`.

    Args:
        model: An `fj.Model` with a support or a sampler, or a model from `fj.gaussian`,
            `fj.from_distribution` or `fj.joint`.
        params: A pytree of real arrays and numbers, taken as the truth.
        x: The covariates or the design. Without them, there is one observation. It may be an
            `fj.stream`.
        weights: How many times each row counts.
        key: A JAX random key, needed only to simulate.
        draws: How many responses to simulate for each row. By default there are 100,000 in all and
            at least 16 for each row, or 2,000 data sets for a joint model.
        dtype: `jnp.float32` opts in to single precision.

    Raises:
        RegularityError: If the model is not a density, or its information is not finite.
        FisherError: As for `observed`. Under a transformation, a fault in the values gives NaN.
    """
    model = as_model(model)
    given = gather(model, params, None, x, weights, dtype)
    if given.joint and weights is not None:
        raise ModelError(
            "The expected information of a joint model is that of its whole data set, and takes "
            "no weights. For n such data sets, use n * F."
        )
    matrix = at_or_around(lambda theta: exactly(model, replace(given, theta=theta)), given.theta)
    error = None
    if matrix is None:
        totals = simulate(model, given, key, draws)
        matrix, error = totals.matrix, jnp.sqrt(jax.lax.stop_gradient(totals.variance))
    return evaluated_at(matrix, given.theta, given.layout, error, given.weights)


def exactly(model: Model, given: Given) -> jax.Array | None:
    """The expected information, or None if it would have to be simulated."""
    if isinstance(model, Gaussian):
        return closed_form(model, given)
    bound = bind_support(model, given)
    return bound and integral(*bound, look_nearby=not model.normalized)
