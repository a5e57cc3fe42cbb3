"""One design against another."""

from typing import Any

import numpy as np

from fisherjax.core.inputs.data import read_weights
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.design.result import Design
from fisherjax.design.source import as_source
from fisherjax.design.spaces import Candidates, Space, as_space
from fisherjax.errors import DesignError, listing

_LOG_SHARES = 20  # the log of an efficiency is sought this far to either side of 0


@lenient
def efficiency(
    design: Design | PyTree,
    reference: Design | PyTree,
    *,
    weights: Any = None,
    like: Design | None = None,
    reference_weights: Any = None,
) -> float:
    """The share of its observations with which `reference` would do as well as `design`.

    Both are taken per observation, with the same `existing`.
    At 0.5, `design` needs twice the runs.

    Args:
        design: A `Design`, or any points shaped like `x`.
        reference: Likewise.
        weights: Those of the points in `design`. By default they are equal.
        reference_weights: Those of the points in `reference`.
        like: The design whose model, parameters, criterion and `existing` judge both. By default it
            is `reference`, or else `design`.
    """
    judge = next((d for d in (like, reference, design) if isinstance(d, Design)), None)
    if judge is None:
        raise DesignError(
            "Two sets of points need a model and a criterion to be judged by. Pass like=d, where d "
            "is a result of fj.design.optimize."
        )
    study, objective = judge._study, judge._study.objective
    with np.errstate(all="ignore"):
        M = _information(judge, design, weights)
        other = _information(judge, reference, reference_weights)
        value, target = objective.exactly(M), objective.exactly(other)
        if target == -np.inf:
            raise DesignError("The reference does not determine what the criterion is about.")
        if (objective.scales and not np.any(study.existing.matrix)) or value == -np.inf:
            return float(np.exp(value - target))
        from scipy.optimize import brentq  # which is slow to import

        def gap(log_share: float) -> float:
            M = study.base + np.exp(log_share) * (other - study.base)
            return max(objective.exactly(M) - value, -1e300)  # brentq needs finite values

        if gap(-_LOG_SHARES) >= 0 and gap(0) > 0:
            return 0.0
        if not gap(-_LOG_SHARES) < 0 < gap(_LOG_SHARES):
            raise DesignError(
                "Under this criterion, no multiple of the reference equals the design."
            )
        return float(np.exp(brentq(gap, -_LOG_SHARES, _LOG_SHARES)))


def _row_shapes(space: Space) -> set[tuple[str, tuple[int, ...]]]:
    return set(zip(space.data.labels, (v.shape[1:] for v in space.data.leaves), strict=True))


def _information(judge: Design, design: Design | PyTree, weights: Any) -> np.ndarray:
    study, own = judge._study, judge._study.source
    if isinstance(design, Design):
        design, weights = design.points, design.weights if weights is None else weights
    space = as_space(design)
    if not isinstance(space, Candidates):
        raise DesignError("A box is not a design. Pass points shaped like x.")
    found, wanted = _row_shapes(space), _row_shapes(own.space)
    if odd := [f"{label} {shape}" for label, shape in found - wanted if label in dict(wanted)]:
        raise DesignError(
            f"A row of these points has {listing(odd)}, unlike one of the space. Pass points "
            "shaped like x."
        )
    n = len(space.columns[0])
    weights = np.ones(n) if weights is None else np.asarray(read_weights(weights, n), float)
    if not weights.sum() > 0:
        raise DesignError("The weights are all 0, so there is no design to judge.")
    source = as_source(own.model, own.draws, space, own.simulation["key"], own.simulation["draws"])
    A = source.checked(np.flatnonzero(weights)[:, None])[1]
    return study.information(study.whitened(A), weights[weights > 0] / weights.sum())
