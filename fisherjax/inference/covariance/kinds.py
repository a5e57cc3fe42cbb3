"""The covariances of an estimate. Each is A⁻¹, or A⁻¹ B A⁻¹ for a bread A and a meat B."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from fisherjax.core.inputs.data import require_one_index
from fisherjax.core.runtime.arrays import Array, nan_unless, on_host
from fisherjax.core.verify.joint.contributions import require_whole_parts
from fisherjax.errors import DataError, InferenceError
from fisherjax.inference.covariance.meat import clustered, newey_west
from fisherjax.inference.fitting.objective import expansion
from fisherjax.inference.fitting.task import Task
from fisherjax.information.expected import exactly
from fisherjax.information.observed import information


@dataclass(frozen=True, eq=False)
class Cluster:
    ids: tuple[Any, ...]


@dataclass(frozen=True)
class Hac:
    lags: int


type Cov = str | Cluster | Hac
_LABELS = {
    "observed": "observed information",
    "expected": "expected information",
    "empirical": "empirical information (outer products of scores)",
    "sandwich": "sandwich (HC0)",
}


def cluster(*ids: Any) -> Cluster:
    """The sandwich covariance for rows that may be dependent within a group.

    Several arrays of ids cluster in several ways at once. Each term has the factor G / (G - 1).

    Args:
        *ids: One label for each observation: numbers, strings or dates. For a stream pass none,
            and give each batch a `cluster`.
    """
    if names := [each for each in ids if isinstance(each, str)]:
        raise DataError(f"cluster takes the ids themselves, as in fj.cluster(frame[{names[0]!r}]).")
    return Cluster(ids)


def hac(lags: int) -> Hac:
    """The Newey–West covariance: Bartlett's kernel over `lags` rows each way, in row order."""
    if not isinstance(lags, Integral) or lags < 0:
        raise InferenceError(f"lags must be a whole number of 0 or more, but got {lags!r}.")
    return Hac(int(lags))


class Sandwich(NamedTuple):
    bread: Any  # None stands for the observed information
    meat: Any
    label: str


def chosen(task: Task, cov: Cov) -> Cov:
    """`cov`, if it suits this task. Sampling weights turn the default into the sandwich."""
    if not isinstance(cov, Cluster | Hac) and not (isinstance(cov, str) and cov in _LABELS):
        raise InferenceError(
            "cov must be 'observed', 'expected', 'empirical', 'sandwich', fj.cluster(ids) or "
            f"fj.hac(lags), but got {cov!r}."
        )
    if task.sampling is not None and cov in ("expected", "empirical"):
        raise InferenceError(
            f"With sampling weights, cov={cov!r} would depend on their scale. Use 'sandwich', "
            "fj.cluster or fj.hac. If the weights count repeated rows, pass them as weights."
        )
    if isinstance(cov, Cluster) and bool(cov.ids) == bool(task.given.feed):
        raise InferenceError(
            "cluster needs the group of each row, as in fj.cluster(frame['firm']). For a stream, "
            "put it in each batch as cluster, and pass fj.cluster()."
        )
    weighted = task.given.weights if task.given.feed else task.inputs["weights"]
    if isinstance(cov, Hac) and weighted is not None:
        raise InferenceError(
            "fj.hac needs one row for each time, and frequency weights do not say when the repeats "
            "occur. Repeat the rows in their order, or pass sampling_weights."
        )
    cov = "sandwich" if task.sampling is not None and cov == "observed" else cov
    if cov not in ("observed", "expected"):
        task.problem.require_observations("robust and empirical covariances")
    return cov


def sandwich(task: Task, theta: Array, cov: Cov) -> Sandwich:
    problem = task.at(theta)
    if isinstance(cov, Cluster):
        require_one_index({**task.inputs, "cluster": cov.ids})
        return Sandwich(None, *clustered(problem, cov.ids))
    if isinstance(cov, Hac):
        meat = nan_unless(require_whole_parts(problem), newey_west(problem, cov.lags))
        return Sandwich(None, meat, f"HAC (Bartlett, {cov.lags} lags)")
    if cov == "observed":
        return Sandwich(None, None, _LABELS[cov])
    if cov == "sandwich":
        is_whole = require_whole_parts(problem)
        if task.sampling is not None:
            weights = problem.rows.weights * task.sampling.reshape(problem.rows.weights.shape)
            problem = replace(problem, rows=problem.rows._replace(weights=weights))
        weighted = ", with sampling weights" * (task.sampling is not None)
        return Sandwich(
            None, nan_unless(is_whole, on_host(information(problem, 1))), _LABELS[cov] + weighted
        )
    bread = information(problem, 1) if cov == "empirical" else expected_at(task, theta)
    if task.prior is not None:
        bread = bread + expansion(task.prior, 2)(theta).matrix
    return Sandwich(bread, None, _LABELS[cov])


def expected_at(task: Task, theta: Array) -> Array:
    given = replace(task.given, theta=theta, data=task.given.data.without_responses())
    matrix, alike = None, not given.data.leaves
    if not given.joint:
        matrix = exactly(
            task.model, replace(given, n=1, weights=None, feed=None) if alike else given
        )
    if matrix is None:
        raise InferenceError(
            "This needs a model whose expected information is exact: "
            "fj.Model(loglik, support), fj.gaussian, or a scalar distribution."
        )
    return matrix * task.count if alike else matrix
