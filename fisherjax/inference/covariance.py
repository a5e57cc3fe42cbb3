"""The covariances of an estimate. Each is A⁻¹, or A⁻¹ B A⁻¹ for a bread A and a meat B."""

from dataclasses import dataclass, replace
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import Array, is_traced, namespace, nan_unless
from fisherjax.data import require_one_index
from fisherjax.engine.fold import fold
from fisherjax.engine.scores import GroupScores
from fisherjax.engine.sizes import require_room
from fisherjax.errors import InferenceError
from fisherjax.inference.groups import crossed, occupied, read_groups
from fisherjax.inference.objective import expansion
from fisherjax.inference.task import Task
from fisherjax.information.expected import exactly
from fisherjax.information.observed import information
from fisherjax.information.problem import Problem


@dataclass(frozen=True, eq=False)
class Cluster:
    ids: tuple[Any, ...]


@dataclass(frozen=True)
class Hac:
    lags: int


Cov: TypeAlias = str | Cluster | Hac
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
        *ids: One label for each observation: numbers, strings or dates.
    """
    if not ids:
        raise InferenceError(
            "cluster needs the group of each row, as in fj.cluster(frame['firm'])."
        )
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
    if isinstance(cov, Hac) and task.inputs["weights"] is not None:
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
        return _clustered(problem, cov.ids)
    if isinstance(cov, Hac):
        return Sandwich(None, _newey_west(problem, cov.lags), f"HAC (Bartlett, {cov.lags} lags)")
    if cov == "observed":
        return Sandwich(None, None, _LABELS[cov])
    if cov == "sandwich":
        if task.sampling is not None:
            weights = problem.rows.weights * task.sampling.reshape(problem.rows.weights.shape)
            problem = replace(problem, rows=problem.rows._replace(weights=weights))
        weighted = ", with sampling weights" * (task.sampling is not None)
        return Sandwich(None, information(problem, 1), _LABELS[cov] + weighted)
    bread = information(problem, 1) if cov == "empirical" else _expected(task, theta)
    if task.prior is not None:
        bread = bread + expansion(task.prior, 2)(theta).matrix
    return Sandwich(bread, None, _LABELS[cov])


def _expected(task: Task, theta: Array) -> Array:
    x = task.inputs["x"]
    given = replace(task.given, theta=theta, data=task.given.data.without_responses())
    matrix = None
    if not given.joint:
        matrix = exactly(task.model, replace(given, n=1, weights=None) if x is None else given)
    if matrix is None:
        raise InferenceError(
            "cov='expected' needs a model whose expected information is exact: "
            "fj.Model(loglik, support), fj.gaussian, or a scalar distribution."
        )
    return matrix * task.count if x is None else matrix


def _group_scores(problem: Problem, groups: list[tuple[Array, int]]) -> tuple[list[Any], Any]:
    sizes, p = tuple(size for _, size in groups), problem.theta.size
    require_room(sum(sizes), p, problem.theta.dtype, 3, "Use fewer groups or parameters.")
    ids = [codes[None] if problem.joint else codes for codes, _ in groups]
    job = GroupScores(problem.likelihood, 1, sizes, is_traced(problem.rows.weights))
    sums = fold(job, problem.arguments(), (problem.rows, ids), problem.n)
    return sums if is_traced(sums) else jax.tree.map(np.asarray, sums)


def _clustered(problem: Problem, ids: tuple[Any, ...]) -> Sandwich:
    """By inclusion and exclusion over the ways of clustering (Cameron, Gelbach and Miller)."""
    n, weights = problem.observations, problem.rows.weights
    kept = np.ones(n, bool) if weights is None else weights.ravel() > 0
    ways = [read_groups(each, kept) for each in ids]
    subsets = [s for k in range(len(ways)) for s in combinations(ways, k + 1)]
    groups = [crossed(subset) for subset in subsets]
    sums, squares = _group_scores(problem, groups)
    meat: Any = 0
    counts: list[Any] = []
    for subset, group, S in zip(subsets, groups, sums, strict=True):
        G = occupied(group, kept)
        if not is_traced(G) and G < 2:
            raise InferenceError("All rows are in one cluster. Clustering needs two or more.")
        factor = nan_unless(G > 1, (G / (G - 1)).astype(S.dtype))
        meat, counts = meat - (-1) ** len(subset) * factor * (S.T @ S), [*counts, G]
    found = (
        ""
        if is_traced(counts)
        else " and ".join(f"{G:,}" for G in counts[: len(ids)]) + " groups, "
    )
    # The scores of a parameter that belongs to one cluster sum to rounding error.
    real = abs(meat.diagonal()) > np.finfo(squares.dtype).eps * squares
    known = [~(jnp.isnan(jnp.asarray(each)) & kept).any() for each in ids if is_traced(each)]
    meat = nan_unless(namespace(known).array(known).all(), meat * (real & real[:, None]))
    return Sandwich(None, meat, f"clustered ({found}factor G/(G-1))")


def _newey_west(problem: Problem, lags: int) -> Array:
    """Two rows that are j apart share lags + 1 - j windows, which is Bartlett's weight."""
    n = problem.observations
    if lags >= n:
        raise InferenceError(f"fj.hac needs fewer lags than the {n:,} rows, but got {lags:,}.")
    (S,), _ = _group_scores(problem, [(np.arange(n), n)])
    xp, width = namespace(S), lags + 1
    total = xp.cumsum(xp.pad(S, ((width, width - 1), (0, 0))), axis=0)
    windows = total[width:] - total[:-width]
    return windows.T @ windows / width
