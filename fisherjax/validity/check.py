"""A report on whether a model is regular."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DataError, DerivativeError, ModelError, RegularityError
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.given import gather
from fisherjax.matrix.table import table
from fisherjax.models.model import ModelLike, as_model

_ZERO = 1e-7  # a mean score, in standard deviations, that is printed as 0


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
            faint = np.abs(self.mean_score) < _ZERO * np.sqrt(np.abs(self.variance))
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
    if given.is_stream:
        raise DataError("check reports on each row, so it takes no stream. Pass one batch's x.")
    if is_traced((given.theta, given.data.leaves)):
        raise ModelError("check returns a report, so call it outside jit, vmap and grad.")
    report = Check(list(given.layout.names), "", "")
    try:
        expectation = expectation_of(model, given, key, draws)
        report = replace(report, method=expectation.method)
        report = replace(report, **expectation.measure()._asdict())
        matrix, _, mean_score = jax.device_get(expectation.total(look_nearby=True))
    except (RegularityError, DerivativeError) as error:
        return replace(report, reason=str(error))

    if report.variance is not None:
        return report
    return replace(report, mean_score=mean_score, variance=np.diagonal(matrix))
