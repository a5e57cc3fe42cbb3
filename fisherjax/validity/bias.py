"""How far an effect that the model leaves out moves the estimate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.integrate.supports import Support
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace, nan_unless
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.refusals import not_finite
from fisherjax.errors import ModelError, RegularityError
from fisherjax.inference.fitting.objective import expansion
from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expectation.quadrature.quadrature import mean_slope
from fisherjax.information.given import Given, gather
from fisherjax.matrix.fisher import Fisher, evaluated_at, require_prior
from fisherjax.models.gaussian import as_real, cross_entropy
from fisherjax.models.model import Model, ModelLike, as_model

_NEEDS = (
    "bias needs exact expectations: two fj.gaussian models, or two models with a scalar y or "
    "independent entries, and a support."
)


@lenient
def bias(
    model: ModelLike,
    params: PyTree,
    x: PyTree,
    truth: ModelLike,
    *,
    weights: Any = None,
    prior: Fisher | None = None,
) -> PyTree:
    """The shift of the estimate if data come from `truth`, to first order: F⁻¹ E[score].

    Args:
        model: The one that is fitted.
        params: At which both models are evaluated.
        x: The covariates or the design, or None.
        truth: A model of the same arguments that holds the effect. A plain log-likelihood has the
            support of `model`.
        weights: How many times each row counts.
        prior: Other information, which is not biased.

    Returns:
        A pytree shaped like `params`, with NaN for a parameter that the data cannot determine.
    """
    model, truth = as_model(model), as_model(truth)
    given = gather(model, params, None, x, weights, None)
    if not (expectation := expectation_of(model, given)).is_exact:
        raise ModelError(_NEEDS)
    matrix, own = expectation.total().matrix, expectation.additive
    if own and (true := expectation_of(truth, given).additive):
        score = _in_closed_form(own, true, given)
    else:
        score = _by_integration(model, truth, given)
    F, p = evaluated_at(matrix, given.theta, given.layout), len(score)
    inverse = (F if prior is None else F + require_prior(prior))._inverse()
    shift = inverse.generalised[..., :p, :p] @ score
    return given.layout.unravel(
        namespace(shift).where(inverse.undetermined[..., :p], np.nan, shift)
    )


def _in_closed_form(model: AdditiveNoise, truth: AdditiveNoise, given: Given) -> Array:
    """Returns the mean score, as minus the gradient of the cross entropy."""

    def mean_loglik(params: PyTree, _: None, *x: PyTree) -> jax.Array:
        own, true = model(params, *x), truth(given.params, *x)
        if as_real(own[0]).shape != as_real(true[0]).shape:
            raise ModelError(
                f"The means differ in type or in shape: {own[0].shape}, {true[0].shape}."
            )
        return -cross_entropy(true, own)

    problem = given.trace(mean_loglik, (*model.model.sources, *truth.model.sources))
    found = expansion(problem, 1, is_traced(given.weights))(given.theta)
    if not is_traced(found) and found.failed:
        raise not_finite(problem, 1, ~np.isfinite(found.gradient))
    return nan_unless(~found.failed, -found.gradient)


def _by_integration(model: Model, truth: Model, given: Given) -> Array:
    """Returns the mean score, from the density of `truth` with the derivatives of `model`."""

    def support(*x: PyTree) -> Support:
        if found := truth.support_at(given.params, *x) or model.support_at(given.params, *x):
            return found
        raise ModelError(_NEEDS)

    def tilted(theta: jax.Array, y: jax.Array, *x: PyTree) -> jax.Array:
        own = model.terms(given.layout.unravel(theta), y, *x)
        log = truth.terms(given.params, y, *x)
        if own.shape != log.shape:
            raise ModelError(_NEEDS)
        return jnp.where(log == -jnp.inf, log, log + (own - model.terms(given.params, y, *x)))

    try:
        return mean_slope(tilted, support, given.theta, given, truth, model)
    except RegularityError as error:
        message = (
            "The score has no mean under truth, or truth gives outcomes that the model rules "
            f"out. {error}"
        )
        raise RegularityError(message, error.rows) from error
