"""The best experiment on a space."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fisherjax.core.inputs.keys import key_bits
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.progress import progress_line
from fisherjax.core.runtime.settings import lenient
from fisherjax.design.approximate.search import Certificate, Report, approximate
from fisherjax.design.constraints.constraint import as_constraint
from fisherjax.design.constraints.starts import feasible_designs, reachable
from fisherjax.design.criteria import Criterion, D
from fisherjax.design.draws import as_draws
from fisherjax.design.exact.exchange import Exchanger
from fisherjax.design.exact.rounding import require_runs
from fisherjax.design.exact.search import exact, require_enough, too_few
from fisherjax.design.result import Design, conclude
from fisherjax.design.source import Source, as_source
from fisherjax.design.spaces import BoxSpace, as_space
from fisherjax.design.study import Study, bind
from fisherjax.errors import DesignError
from fisherjax.matrix.fisher import Fisher
from fisherjax.models.model import ModelLike, as_model

# The points, their weights or None for an exact design, and any proof of how good they are.
type _Solution = tuple[np.ndarray, np.ndarray | None, Certificate | None]


@lenient
def optimize(
    model: ModelLike,
    params: PyTree,
    space: BoxSpace | PyTree,
    criterion: Criterion = D,
    *,
    runs: int | None = None,
    existing: Fisher | None = None,
    constraint: Callable[[PyTree], Any] | None = None,
    key: jax.Array | None = None,
    draws: int | None = None,
    progress: bool | None = None,
) -> Design:
    """The design that minimises `criterion` of the expected information, with a bound on how well.

    Args:
        model: Any model that `fj.expected` takes. For a joint one, a point is a whole data set's x.
        params: The parameters to design for, or `average(draws)` or `worst_case(draws)`.
        space: `box(lo, hi)`, or candidates shaped like `x`.
        criterion: One of the losses in `fj.design`, or any JAX function of a `Fisher`.
        runs: The number of observations, for an exact design. Without it, the weights sum to 1.
        existing: Information in hand, which is added to the design's. Without `runs` the design is
            one observation, so to plan n more, pass `(1 / n) * F`.
        constraint: With `runs`, a JAX function of all the points, which must be 0 or more in every
            entry. The model is run only on points of a box whose design meets it.
        key: It seeds the search for an exact design, and a model that has to be simulated.
        draws: For such a model, how many responses to simulate at each point: 10,000 by default.
        progress: Whether to show a progress line. By default, a long search does.

    Raises:
        DesignError: If no design on the space identifies the model, if the runs are too few, or if
            the constraint cannot be met.
        FisherError: As for `expected`, at a point of the space, which is named.
    """
    if not callable(criterion):
        raise DesignError(
            f"criterion must be a function of a Fisher, such as fj.design.D, not {criterion!r}."
        )
    if constraint is not None and runs is None:
        raise DesignError(
            "A constraint is on the points of an exact design, so it needs runs. To restrict an "
            "approximate design, pass the allowed points as candidates."
        )
    size, space = 1 if runs is None else require_runs(runs), as_space(space)
    source = as_source(as_model(model), as_draws(params), space, key, draws)
    rng = np.random.default_rng(0 if key is None else np.asarray(key_bits(key)))
    condition = None if constraint is None else as_constraint(constraint, space, size)
    with progress_line("Searching", progress) as report, np.errstate(all="ignore"):
        starts = [] if condition is None else feasible_designs(condition, rng)
        sample = _sample(source)
        if condition and isinstance(space, BoxSpace):
            sample = reachable(condition, sample, starts, rng)
        study = bind(source, sample, criterion, existing, size)
        if runs is not None:
            require_enough(study)

        def solve(study: Study, report: Report) -> _Solution:
            if runs is None:
                return approximate(study, report)
            points, certificate = exact(Exchanger(study, condition, rng), starts, report)
            return points, None, certificate

        if source.draws.worst:
            study = _against_own_optima(study, solve, report)
        points, weights, certificate = solve(study, report)
        if source.rowwise.simulated:
            study, certificate = _redrawn(study, certificate)
        if condition is None:
            order = np.lexsort(points.T[::-1])
            points, weights = points[order], None if weights is None else weights[order]
        else:
            points = condition.arranged(points)
        return conclude(study, points, weights, certificate)


def _sample(source: Source) -> np.ndarray:
    """Returns all candidates, or a grid of the box that is coarser where points cost more."""
    space, rowwise = source.space, source.rowwise
    if not isinstance(space, BoxSpace):
        return np.arange(len(space.columns[0]))[:, None]
    count, p = source.draws.thetas.shape
    most = 300 if rowwise.simulated else 3000 if rowwise.costly else 16_000 // rowwise.rank
    return space.grid(max(int(most / max(1, count / 16) ** 0.75), 20 * p, 100))


def _redrawn(study: Study, certificate: Certificate | None) -> tuple[Study, Certificate | None]:
    """Returns both on new draws of a simulation, since a search profits from its noise."""
    source = study.source.redrawn()
    study = replace(study, source=source, A=study.whitened(source.roots(study.points)))
    if certificate is None:
        return study, None
    d = certificate.tangent.at(study.roots(certificate.points))
    return study, certificate._replace(sensitivity=d)


def _against_own_optima(study: Study, solve: Callable[..., _Solution], report: Report) -> Study:
    if not study.objective.scales:
        raise DesignError(
            "The worst case compares efficiencies, so its criterion must change as a power or a "
            "logarithm of the amount of data, as a variance or a log-determinant does. Use average."
        )
    count, optima = len(study.A), []
    for k in range(count):
        own = study.for_draw(k)
        points, weights, _ = solve(own, lambda _, k=k: report(f"draw {k + 1} of {count}"))
        M = own.information(own.roots(points), 1 / study.runs if weights is None else weights)
        optima.append(own.objective.exactly(M))
    if not np.isfinite(optima).all():
        raise too_few(study, "were not determined by any design that was found")
    objective = replace(study.objective, weights=np.full(count, 1 / count), optima=np.array(optima))
    return replace(study, objective=objective)
