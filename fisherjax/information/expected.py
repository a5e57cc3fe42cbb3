"""The information that data will hold, on average, before they are seen."""

from typing import Any

import jax
from jax.typing import DTypeLike

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.attempts import with_shortcuts
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.limits import at_or_around
from fisherjax.errors import ModelError
from fisherjax.information.expectation.base import Expectation
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.given import gather
from fisherjax.matrix.fisher import Fisher, evaluated_at
from fisherjax.models.model import ModelLike, as_model


@lenient
@with_shortcuts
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
    options = {"weights": weights, "key": key, "draws": draws, "dtype": dtype}
    return fisher_of(expectation_for(model, params, x, **options))


def expectation_for(
    model: ModelLike,
    params: PyTree,
    x: PyTree,
    *,
    weights: Any = None,
    key: jax.Array | None = None,
    draws: int | None = None,
    dtype: DTypeLike | None = None,
) -> Expectation:
    """Returns the expectation that the arguments of `expected` describe."""
    model = as_model(model)
    given = gather(model, params, None, x, weights, dtype)
    if given.joint and weights is not None:
        raise ModelError(
            "The expected information of a joint model is that of its whole data set, and takes "
            "no weights. For n such data sets, use n * F."
        )
    return expectation_of(model, given, key, draws)


def fisher_of(expectation: Expectation) -> Fisher:
    """Returns its information. An exact one has a limit in a narrow special case."""
    given = expectation.given
    if expectation.is_exact:
        total = at_or_around(lambda theta: expectation.at(theta).total(), given.theta)
    else:
        total = expectation.total()
    return evaluated_at(total.matrix, given.theta, given.layout, total.mc_error, given.weights)
