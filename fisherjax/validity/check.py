"""A report on whether a model is regular."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from fisherjax.core.engine.line import natural_scale
from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DataError, DerivativeError, ModelError, RegularityError
from fisherjax.information.expectation.closed_form import closed_form
from fisherjax.information.expectation.job import body_problem
from fisherjax.information.expectation.monte_carlo.simulation import simulate
from fisherjax.information.expectation.quadrature.diagnosis import diagnose
from fisherjax.information.expectation.quadrature.integral import integral
from fisherjax.information.expectation.quadrature.integrand import Integrand, bind_support
from fisherjax.information.given import gather
from fisherjax.matrix.table import table
from fisherjax.models.gaussian import Gaussian
from fisherjax.models.model import ModelLike, as_model

_DIFFERENCED = 20  # parameters whose curvature is measured, at two passes each


@dataclass(frozen=True, repr=False)
class Check:
    """What `fj.check` found. Its arrays are in the order of `names`, and are sums over the rows.

    Attributes:
        names: The parameters.
        reason: Why the model is not regular, and the remedy. Empty if it is regular.
        method: How the expectations were taken.
        mass: Of the row whose mass is farthest from 1. Like the rest, None if it was not measured.
        mean_score: Zero in a regular model.
        variance: Of the score: the diagonal of the expected information.
        curvature: Minus the expected second derivative, with the share of any kinks. It equals
            `variance` in a regular model. It is NaN after the first 20 parameters.
    """

    names: list[str]
    reason: str
    method: str
    mass: float | None = None
    mean_score: np.ndarray | None = None
    variance: np.ndarray | None = None
    curvature: np.ndarray | None = None

    @property
    def ok(self) -> bool:
        """Whether the model is regular."""
        return not self.reason

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["The model is regular." if self.ok else f"The model is not regular. {self.reason}"]
        lines.append(self.method + ("" if self.mass is None else f" The mass is {self.mass:.7g}."))
        columns = {
            "mean score": self.mean_score,
            "variance": self.variance,
            "curvature": self.curvature,
        }
        measured = {name: v for name, v in columns.items() if v is not None}
        if self.variance is not None and self.mean_score is not None:
            faint = np.abs(self.mean_score) < 1e-7 * np.sqrt(np.abs(self.variance))
            measured["mean score"] = np.where(faint, 0, self.mean_score)
        return "\n".join([*lines, table(self.names, measured)] if measured else lines)


@lenient
def check(
    model: ModelLike,
    params: PyTree,
    x: PyTree = None,
    *,
    key: jax.Array | None = None,
    draws: int | None = None,
) -> Check:
    """Whether the model is a density whose Fisher information is finite, and if not, why.

    The arguments are those of `expected`. What that refuses as irregular is reported here, not
    raised. The score must also have mean zero 0.1 standard errors away from `params`.
    """
    model = as_model(model)
    given = gather(model, params, None, x, None, None)
    if given.feed:
        raise DataError("check reports on each row, so it takes no stream. Pass one batch's x.")
    if is_traced((given.theta, given.data.leaves)):
        raise ModelError("check returns a report, so call it outside jit, vmap and grad.")
    report = Check(list(given.layout.names), "", "")
    try:
        if isinstance(model, Gaussian):
            method = "A Gaussian has mass 1 and a score of mean zero; its derivatives were checked."
            report = replace(report, method=method)
            return replace(report, variance=np.diagonal(closed_form(model, given)))
        if bound := bind_support(model, given):
            whole, integrand = bound
            report = _measured(report, body_problem(whole, integrand.seam), integrand)
            integral(whole, integrand, look_nearby=True)
            return report
        report = replace(report, method="Simulated, which cannot show the mass.")
        totals = simulate(model, given, key, draws)
        return replace(
            report, mean_score=np.asarray(totals.mean), variance=np.diagonal(totals.matrix)
        )
    except (RegularityError, DerivativeError) as error:
        return replace(report, reason=str(error))


def _measured(report: Check, problem: Problem, integrand: Integrand) -> Check:
    found = diagnose(problem, integrand)
    masses = found.rows.mass[found.rows.seen]
    mass = float(masses[np.argmax(np.abs(masses - 1))])
    report = replace(report, method="Integrated over the support.", mass=mass)
    if found.stopped or not np.isfinite(found.variance).all():
        return report
    # The derivative of the mean score is its variance less the curvature.
    theta, curvature = np.asarray(problem.theta), np.full(problem.theta.size, np.nan)
    scale = np.asarray(natural_scale(theta, found.variance / problem.n, 1e9))
    for i, unit in enumerate(np.eye(min(theta.size, _DIFFERENCED), theta.size)):
        step = 1e-4 * scale[i]
        up, down = (
            diagnose(replace(problem, theta=theta + t * unit), integrand) for t in (step, -step)
        )
        curvature[i] = found.variance[i] - (up.mean[i] - down.mean[i]) / (2 * step)
    return replace(report, mean_score=found.mean, variance=found.variance, curvature=curvature)
