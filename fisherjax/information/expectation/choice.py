"""The one place that decides how to take an expectation for a model."""

import jax

from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.base import Expectation
from fisherjax.information.expectation.closed_form import ClosedForm
from fisherjax.information.expectation.monte_carlo.simulation import MonteCarlo
from fisherjax.information.expectation.quadrature.integrand import bind_support
from fisherjax.information.expectation.quadrature.quadrature import Quadrature
from fisherjax.information.given import Given
from fisherjax.models.gaussian import Gaussian
from fisherjax.models.model import Model


def expectation_of(
    model: Model, given: Given, key: jax.Array | None = None, draws: int | None = None
) -> Expectation:
    """Returns the most exact way that `model` allows. Only a simulation reads `key` and `draws`."""
    if isinstance(model, Gaussian):
        return ClosedForm(model, given, AdditiveNoise(model, given))
    if bound := bind_support(model, given):
        return Quadrature(model, given, *bound)
    return MonteCarlo(model, given, key, draws)
