"""Whether the likelihood is as quadratic as a forecast takes it to be, one standard error away."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.batching import batch
from fisherjax.core.inputs.keys import key_bits
from fisherjax.core.linalg.inverse import invert, scaled_by
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import MatrixError, ParameterError
from fisherjax.geometry.divergences import kl
from fisherjax.information.expectation.additive import AdditiveNoise
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expected import fisher_of
from fisherjax.information.given import gather
from fisherjax.information.rowsum import row_sum
from fisherjax.matrix.defects import directions as null_directions
from fisherjax.matrix.fisher import Fisher, require_prior
from fisherjax.matrix.table import combination, singular_note
from fisherjax.models.gaussian import as_real
from fisherjax.models.model import ModelLike, as_model

LIMIT, SHARE = 0.1, 0.9  # Vallisneri's: a mismatch, and the directions that must stay under it
_SHORT = 1e-2  # the share of a step over which the mean's slope is measured


@dataclass(frozen=True, repr=False, eq=False)
class Linearity:
    """What `fj.linearity` found.

    Attributes:
        mismatches: For each direction, by how much the quadratic misjudges the log-likelihood. It
            is `inf` where the step leaves the parameters' domain.
        worst: By name, the step to the 1-sigma surface that has the largest.
    """

    mismatches: np.ndarray
    worst: dict[str, float]
    _stderr: np.ndarray

    @property
    def quantile(self) -> float:
        """The mismatch that 90% of the directions stay under."""
        return float(np.quantile(self.mismatches, SHARE, method="inverted_cdf"))

    @property
    def ok(self) -> bool:
        """Whether `quantile` is under 0.1."""
        return self.quantile < LIMIT

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        sizes = abs(np.array([*self.worst.values()])) / self._stderr
        steps = {
            name: v
            for (name, v), size in zip(self.worst.items(), sizes, strict=True)
            if size > sizes.max() / 5
        }
        most = self.mismatches.max()
        there = f"it is {most:.3g}" if most < np.inf else "the model is not defined"
        verdict = "holds" if self.ok else "does not hold, so the Fisher errors may mislead"
        return (
            f"The quadratic approximation {verdict}.\n"
            f"The mismatch is {self.quantile:.3g} or less in {SHARE:.0%} of "
            f"{len(self.mismatches):,} directions, and must be under {LIMIT}.\n"
            f"The worst step is about ({combination(steps)}), where {there}."
        )


@lenient
def linearity(
    model: ModelLike,
    params: PyTree,
    x: PyTree = None,
    *,
    key: jax.Array,
    weights: Any = None,
    prior: Fisher | None = None,
    directions: int = 1000,
    progress: bool | None = None,
) -> Linearity:
    """Vallisneri's consistency test of a Fisher forecast, on its 1-sigma surface.

    For an `fj.gaussian`, the mismatch is half the noise-weighted squared gap between the linearised
    and the true change in the mean. For other models it is the gap between the KL divergence and
    its quadratic form. Noise that depends on `params` gets the larger of the two.

    Args:
        model: As for `fj.expected`, as are `params`, `x` and `weights`.
        params: The fiducial values.
        x: The covariates or the design.
        key: For the directions, which are even once F is whitened, and for any simulation.
        weights: How many times each row counts.
        prior: Other information on these parameters, which narrows the surface and is quadratic.
        directions: How many to try.
        progress: Whether to show a progress bar. By default it appears after 3 seconds.
    """
    if not isinstance(directions, Integral) or int(directions) < 10:
        raise ParameterError(
            f"directions must be a whole number of 10 or more, not {directions!r}."
        )
    model = as_model(model)
    expectation = expectation_of(model, given := gather(model, params, None, x, weights, None), key)
    own, additive = fisher_of(expectation), expectation.additive
    F = own if prior is None else (own + require_prior(prior)).marginal(own.names)
    if is_traced(F):
        raise ParameterError("linearity returns a report, so call it outside jit, vmap and grad.")
    inverse = invert(F.matrix)
    if inverse.undetermined.any():
        raise MatrixError(
            f"There is no 1-sigma surface. {singular_note(null_directions(F.names, inverse))}"
        )
    z = np.random.default_rng(np.asarray(key_bits(key))).normal(size=(directions, len(F.names)))
    z, index = np.unique(z / np.linalg.norm(z, axis=1, keepdims=True), axis=0, return_inverse=True)
    root = np.linalg.cholesky(scaled_by(inverse.scale, np.asarray(F.matrix)))
    steps = inverse.scale * np.linalg.solve(root.T, z.T).T

    def mismatch(step: jax.Array) -> jax.Array:
        found = _mismatch_of_means(additive, step) if additive else jnp.zeros(())
        if not additive or additive.is_informative:
            far = given.layout.unravel(given.theta + step)
            divergence = kl(model, params, far, x, weights=weights, key=key)
            found = jnp.maximum(found, abs(divergence - step @ own.matrix @ step / 2))
        return found

    found = np.nan_to_num(
        np.asarray(batch(mismatch, steps, progress=progress)), nan=np.inf, posinf=np.inf
    )
    worst = dict(zip(F.names, steps[found.argmax()].tolist(), strict=True))
    return Linearity(found[index.ravel()], worst, np.asarray(inverse.stderr()))


def _mismatch_of_means(additive: AdditiveNoise, step: jax.Array) -> jax.Array:
    """Returns half the squared gap between the linearised and the true change in the mean."""
    given = additive.given

    def in_row(params: PyTree, *x: PyTree) -> jax.Array:
        mean, noise = additive(params, *x)
        points = (given.layout.unravel(given.theta + t * step) for t in (1, _SHORT, -_SHORT))
        far, up, down = (additive(point, *x)[0] for point in points)
        # A difference needs no forward derivative, which some solvers lack.
        return jnp.sum(noise.whiten(as_real((up - down) / (2 * _SHORT) - (far - mean))) ** 2) / 2

    return row_sum(in_row, given, additive.model.sources)
