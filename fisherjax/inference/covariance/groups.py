"""Cluster ids of any type as integer codes, and the sums of the scores in each group."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.fold import fold
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.scores import GroupScores
from fisherjax.core.inputs.data import first_rows, rounded_count
from fisherjax.core.inputs.ids import read_labels
from fisherjax.core.runtime.arrays import Array, is_traced, on_host
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.precision import with_full_products

type Groups = tuple[Array, int]  # each row's code, and a number above all codes


def read_groups(ids: Any, kept: Array) -> Groups:
    """Returns the groups that `ids` name. Rows that are not `kept` may have any id."""
    return coded(read_labels(ids, kept))


def coded(labels: Array) -> Groups:
    if is_traced(labels) or labels.dtype.kind not in "OUST":
        return _coded(labels)
    known: dict[Hashable, int] = {}  # faster than sorting text, and it may be of mixed types
    codes = np.array([known.setdefault(label, len(known)) for label in labels.tolist()])
    return codes, len(known)


def _coded(labels: Array) -> Groups:
    if is_traced(labels):
        return jnp.unique(labels, size=len(labels), return_inverse=True)[1], len(labels)
    values, codes = np.unique(labels, return_inverse=True)
    return codes, len(values)


def crossed(ways: Sequence[Groups]) -> Groups:
    """Returns the groups of rows that agree in all of these ways."""
    return reduce(lambda a, b: _coded(a[0] * b[1] + b[0]), ways)


def occupied(groups: Groups, kept: Array) -> Any:
    """Returns how many groups hold a row that is `kept`."""
    codes, size = groups
    if is_traced((codes, kept)):
        return jnp.zeros(size, bool).at[codes].max(kept).sum()
    return (np.bincount(codes[kept]) > 0).sum()


def group_scores(problem: Problem, groups: list[Groups]) -> tuple[list[Any], Array]:
    """Returns for each grouping its (groups, p) sums of scores, and the (p,) sum of all squares."""
    sizes, p = tuple(size for _, size in groups), problem.theta.size
    require_room(sum(sizes), p, problem.theta.dtype, 3, "Use fewer groups or parameters.")
    ids = [codes[None] if problem.joint else codes for codes, _ in groups]
    rounded = tuple(rounded_count(size, p) for size in sizes)
    job = GroupScores(problem.likelihood, 1, rounded, is_traced(problem.rows.weights))
    found = fold(job, problem.arguments(), (problem.rows.columns, ids), problem.rows.n)
    sums, squares = jax.tree.map(on_host, found)
    return list(map(first_rows, sums, sizes)), squares


@with_full_products
def cross_product(S: Array) -> Array:
    return S.T @ S
