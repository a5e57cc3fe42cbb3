"""A design that was found, and the proof of how good it is."""

from dataclasses import dataclass

import numpy as np

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.design.approximate.search import Certificate
from fisherjax.design.exact.rounding import apportion, require_runs
from fisherjax.design.exact.search import too_few
from fisherjax.design.spaces import BoxSpace, coordinates
from fisherjax.design.study import Study
from fisherjax.errors import DesignError
from fisherjax.matrix.fisher import Fisher
from fisherjax.matrix.table import table

_RIDGE, _SOFT = 1e-9, 1e-3  # which give a sensitivity to a design that is singular or at a corner
_DISPROOF = 1e-4  # a design that passes the ceiling by this share shows that it is none


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The result of `optimize`.

    Attributes:
        points: Where to observe, shaped like `x`. Candidates from a data frame stay a data frame.
        weights: They sum to 1, or with `runs` they are all 1.
        value: The loss of `fisher`, or its mean over draws. For `worst_case`, minus the least
            efficiency.
        efficiency_bound: No design on the points `checked` does as well with less than this share
            of the observations. It is None where there is no such proof: under a constraint on a
            box, and for a criterion that is not convex or does not improve with more data.
        fisher: The information of the design and of `existing`, with a leading axis of any draws.
        sensitivity: At each of `checked`, what an observation is worth there, over its mean worth
            in the design. An approximate design is optimal if none is above 1.
    """

    points: PyTree
    weights: np.ndarray
    value: float
    efficiency_bound: float | None
    fisher: Fisher
    sensitivity: np.ndarray
    _study: Study
    _points: np.ndarray
    _checked: np.ndarray
    _certificate: Certificate | None
    _exact: bool

    @property
    def checked(self) -> PyTree:
        """All the candidates, or the points of a box on which the bound was checked."""
        return self._study.source.space.x(self._checked)

    def round(self, runs: int) -> "Design":
        """This approximate design as `runs` points of weight 1, by `apportion`.

        `existing` keeps its proportion to the design, so it is multiplied by `runs`.
        """
        if self._exact:
            raise DesignError("This design already has whole runs. Call optimize with other runs.")
        study, A = self._study, self._study.roots(self._points)
        # The rule gives every point a run, which one of almost no weight may not deserve.
        w, floors = self.weights, (0, min(0.5 / require_runs(runs), self.weights.max() / 2))
        with np.errstate(all="ignore"):
            options = [apportion(w * (w > floor), runs) for floor in floors]
            values = [study.objective.exactly(study.information(A, n / runs)) for n in options]
            points = self._points.repeat(options[values.index(max(values))], 0)
            return conclude(study.times(runs), points, None, self._certificate)

    def __repr__(self) -> str:
        space, runs = self._study.source.space, len(self.weights)
        points, counts = self._points, self.weights
        title = f"Approximate design on {runs:,} point{'s' * (runs > 1)}"
        if self._exact:
            points, counts = np.unique(points, axis=0, return_counts=True)
            title = f"Exact design of {runs:,} run{'s' * (runs > 1)}"
        names, values = coordinates(space, points)
        columns = dict(zip(names[:12], values.T, strict=False))
        on_box = isinstance(space, BoxSpace)
        rows = list(map(str, range(len(points)) if on_box else points[:, 0]))
        columns["(runs)" if self._exact else "(weight)"] = counts
        body = table(rows, columns, first="point" if on_box else "candidate")
        return f"{title}, with loss {self.value:.8g}\n{body}\n{self._verdict()}"

    def _verdict(self) -> str:
        if self.efficiency_bound is None:
            return "There is no bound on its efficiency."
        source, count = self._study.source, len(self._checked)
        where = f"all {count:,} candidates"
        if isinstance(source.space, BoxSpace):
            where = f"{count:,} points of the box: a grid, and the peaks climbed from it"
        simulated = ", for the simulated information" * source.rowwise.simulated
        bound = np.floor(self.efficiency_bound * 1e6) / 1e6
        return f"Efficiency at least {bound:.6f}{simulated}, checked on {where}."


def conclude(
    study: Study, points: np.ndarray, weights: np.ndarray | None, certificate: Certificate | None
) -> Design:
    """Returns the `Design` of these points, which without `weights` is exact."""
    objective, exact = study.objective, weights is None
    weights = np.ones(len(points)) if weights is None else weights
    distinct, index = np.unique(points, axis=0, return_inverse=True)
    totals = np.bincount(index.ravel(), weights)
    study.source.confirm(distinct)
    A = study.roots(distinct)
    M = study.information(A, totals / study.runs)
    if (value := objective.exactly(M)) == -np.inf:
        raise too_few(study, "were not determined by any design that was found")
    checked, bound = study.points, None
    if certificate is not None:
        tangent, level, _, checked, d = certificate
        top = max(d.max(), tangent.at(A).max())
        bound = _bound(study, certificate, top, value)
    if exact or certificate is None:
        tangent = objective.tangent(study.information(A, totals / study.runs, _RIDGE), _SOFT)[0]
        level = totals @ tangent.at(A) / study.runs
        d = tangent.at(study.A if checked is study.points else study.roots(checked))
    x, fisher = study.source.space.x(points), study.fisher(distinct, totals)
    if study.source.rowwise.simulated and (drawn := study.source.with_errors(distinct, totals)):
        T, fisher = study.T / study.runs**0.5, drawn + study.existing
        M = T.mT @ np.asarray(drawn.matrix) @ T + study.base
    loss, sensitivity = objective.loss(M), d / level
    return Design(
        x, weights, loss, bound, fisher, sensitivity, study, points, checked, certificate, exact
    )


def _bound(study: Study, certificate: Certificate, top: float, value: float) -> float | None:
    """Returns the equivalence theorem's bound: ψ is below its tangent, highest at one point."""
    tangent, objective, noise = certificate.tangent, study.objective, study.whitening.noise
    if not objective.is_certifiable(study.base, study.A, *certificate[:3]):
        return None
    shared = tangent.of(study.base)  # what is in hand is the same for every design
    level, shortfall = certificate.level + shared, tangent.value - value
    reached = level * np.exp(-shortfall) if objective.scales else level - shortfall
    if reached > (top + shared) * (1 + _DISPROOF) and not study.source.rowwise.simulated:
        return None  # the design disproves the ceiling
    return float(np.clip(min((reached - shared) / top, 1) - noise, 0, 1))
