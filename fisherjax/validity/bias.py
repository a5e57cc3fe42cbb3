"""How far an effect that the model leaves out moves the estimate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax import support
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace, nan_unless
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.refusals import not_finite
from fisherjax.errors import ModelError, RegularityError
from fisherjax.inference.fitting.objective import expansion
from fisherjax.information.expectation.quadrature.means import Tilt, mean_scores
from fisherjax.information.expected import exactly
from fisherjax.information.given import Given, gather
from fisherjax.matrix.fisher import Fisher, evaluated_at, require_prior
from fisherjax.models.gaussian import Gaussian, as_real, cross_entropy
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
    if given.joint or (matrix := exactly(model, given)) is None:
        raise ModelError(_NEEDS)
    if isinstance(model, Gaussian) and isinstance(truth, Gaussian):
        score = _between_gaussians(model, truth, given)
    else:
        score = _by_integration(model, truth, given, x, weights)
    F, p = evaluated_at(matrix, given.theta, given.layout), len(score)
    inverse = (F if prior is None else F + require_prior(prior))._inverse()
    shift = inverse.generalised[..., :p, :p] @ score
    return given.layout.unravel(
        namespace(shift).where(inverse.undetermined[..., :p], np.nan, shift)
    )


def _between_gaussians(model: Gaussian, truth: Gaussian, given: Given) -> Array:
    def mean_loglik(params: PyTree, _: None, *x: PyTree) -> jax.Array:
        own = model.parts(params, *x)
        true = truth.parts(given.params, *x)
        if as_real(own[0]).shape != as_real(true[0]).shape:
            raise ModelError(
                f"The means differ in type or in shape: {own[0].shape}, {true[0].shape}."
            )
        return -cross_entropy(true, own)

    problem = given.trace(mean_loglik, (*model.sources, *truth.sources))
    found = expansion(problem, 1, is_traced(given.weights))(given.theta)
    if not is_traced(found) and found.failed:
        raise not_finite(problem, 1, ~np.isfinite(found.gradient))
    return nan_unless(~found.failed, -found.gradient)


def _by_integration(model: Model, truth: Model, given: Given, x: PyTree, weights: Any) -> Array:
    """The density of `truth`, tilted so that its scores are 1 and those of `model`."""

    def where(*x: PyTree) -> support.Support:
        for each in (truth, model):
            if (
                found := support.real
                if isinstance(each, Gaussian)
                else each.support_at(given.params, *x)
            ):
                return found
        raise ModelError(_NEEDS)

    def tilted(moved: PyTree, y: jax.Array, *x: PyTree) -> jax.Array:
        own, log = (
            model.terms(given.layout.unravel(moved[1]), y, *x),
            truth.terms(given.params, y, *x),
        )
        if own.shape != log.shape:
            raise ModelError(_NEEDS)
        return jnp.where(
            log == -jnp.inf, log, log + (own - model.terms(given.params, y, *x)) + moved[0]
        )

    tilt = Tilt(tilted, where, None, truth.normalized, (*model.sources, *truth.sources))
    try:
        return mean_scores(tilt, given.theta, x, weights)
    except RegularityError as error:
        message = (
            "The score has no mean under truth, or truth gives outcomes that the model rules "
            f"out. {error}"
        )
        raise RegularityError(message, error.rows) from error
