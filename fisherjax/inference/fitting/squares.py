"""A Gaussian model as least squares, with its noise held as it is at the start.

Far from the estimate, the Gauss–Newton matrix is a much safer guide than the Hessian. And an
unknown noise level cannot then grow to explain a poor start.
"""

from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.cuts.seam import Seam, body_of, generic_sum
from fisherjax.core.engine.expansion import Expand
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.runtime.arrays import PyTree, frozen
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.inference.fitting.objective import Term, term
from fisherjax.information.expectation.job import SeamPass, body_problem
from fisherjax.information.given import Given
from fisherjax.models.model import Model


def least_squares(model: Model, given: Given) -> Term | None:
    """Returns half the sum of the model's squared residuals, if it has any."""
    if (residuals := model.residuals) is None:
        return None

    def at_first_noise(params: PyTree, *row: PyTree) -> jax.Array:
        return residuals(params, given.params_at(frozen(given.theta)), *row)

    problem = given.trace_outputs(at_first_noise, model.sources).constant()
    seam = _seam(problem.likelihood)
    return term(body_problem(problem, seam), Squares(seam.body, 1, False, False, seam))


@lru_cache
def _seam(whole: Likelihood) -> Seam:
    return Seam(body_of(whole, whole.extras, generic_sum, with_y=True), whole.extras, ())


@dataclass(frozen=True)
class Squares(SeamPass, Expand):
    """Gives the `Expansion` of ½ Σ w r², with JᵀJ for its matrix. The seam holds r."""

    def prepare(self, arguments: Arguments) -> Prepared:
        return super().prepare(arguments)._replace(common=[None])

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        ((r, J),), flags = self.linear(prepared.common, local, flags)
        root = self.factor(jnp.concatenate([jnp.asarray(J), r[..., None]], axis=-1))
        half = local.weights @ jnp.sum(r**2, axis=1) / 2
        return from_factors(root, root, local.weights)._replace(
            sums=jnp.stack([half, half, 0 * half, 0 * half])
        ), flags
