"""The covariance for rows that depend on each other within groups."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import require_one_index
from fisherjax.core.inputs.ids import are_known
from fisherjax.core.runtime.arrays import Array, is_traced, namespace, nan_unless
from fisherjax.core.verify.joint.contributions import require_row_order, require_whole_parts
from fisherjax.errors import DataError, InferenceError, listing
from fisherjax.inference.covariance.base import Covariance, Sandwich
from fisherjax.inference.covariance.groups import (
    coded,
    cross_product,
    crossed,
    group_scores,
    occupied,
    read_groups,
)
from fisherjax.inference.fitting.task import Task


@dataclass(frozen=True, eq=False)
class Cluster(Covariance):
    ids: tuple[Any, ...]  # none for a stream, whose batches hold them

    allows_dependence = True

    def suited_to(self, task: Task) -> Covariance:
        if bool(self.ids) == task.given.is_stream:
            raise InferenceError(
                "cluster needs the group of each row, as in fj.cluster(frame['firm']). For a "
                "stream, put it in each batch as cluster, and pass fj.cluster()."
            )
        require_one_index({**task.inputs, "cluster": self.ids})
        return super().suited_to(task)

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        problem = task.at(theta)
        sums = _sums(problem, self.ids) if self.ids else _streamed_sums(problem)
        counts = sums.counts[: len(sums.counts).bit_length()]
        groups = "" if is_traced(counts) else " and ".join(f"{G:,}" for G in counts) + " groups, "
        return Sandwich(f"clustered ({groups}factor G/(G-1))", _meat(sums))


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


def _meat(sums: "_Sums") -> Array:
    """Returns Σ ± G / (G - 1) SᵀS, over the subsets of the ways (Cameron, Gelbach and Miller)."""
    subsets = _subsets(range(len(sums.scores).bit_length()))
    meat: Any = 0
    for subset, S, G in zip(subsets, sums.scores, sums.counts, strict=True):
        if not is_traced(G) and G < 2:
            raise InferenceError("All rows are in one cluster. Clustering needs two or more.")
        factor = nan_unless(G > 1, (G / (G - 1)).astype(S.dtype))
        meat -= (-1) ** len(subset) * factor * cross_product(S)
    # The scores of a parameter that belongs to one cluster sum to rounding error.
    is_real = abs(meat.diagonal()) > np.finfo(sums.squares.dtype).eps * sums.squares
    return meat * (is_real & is_real[:, None])


class _Sums(NamedTuple):
    """For each of `_subsets` of the ways of clustering."""

    scores: Sequence[Array]  # of each group
    counts: list[Any]  # of groups
    squares: Array  # of each row's score


def _subsets(ways: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [subset for k in range(len(ways)) for subset in combinations(ways, k + 1)]


def _sums(problem: Problem, ids: tuple[Any, ...]) -> _Sums:
    n, weights = problem.observations, problem.rows.weights
    kept = np.ones(n, bool) if weights is None else weights.ravel() > 0
    ways = [read_groups(each, kept) for each in ids]
    groups = [crossed(subset) for subset in _subsets(ways)]
    sums, squares = group_scores(problem, groups)
    known = [are_known(each, kept) for each in ids]
    known += [require_whole_parts(problem, codes) for codes, _ in ways]
    known += [require_row_order(problem, codes, "cluster ids") for codes, _ in ways]
    sums[0] = nan_unless(namespace(known).array(known).all(), sums[0])
    return _Sums(sums, [occupied(group, kept) for group in groups], squares)


class _GroupTotals:
    """The sums of scores in groups that are met as a stream goes by."""

    def __init__(self, p: int) -> None:
        self.places: dict[tuple[Hashable, ...], int] = {}
        self.sums = np.zeros((0, p))

    def add(self, keys: Sequence[tuple[Hashable, ...]], sums: np.ndarray) -> None:
        index = [self.places.setdefault(key, len(self.places)) for key in keys]
        if len(self.places) > len(self.sums):
            self.sums = np.pad(self.sums, ((0, len(self.places) * 3 // 2 - len(self.sums)), (0, 0)))
        self.sums[index] += sums


def _streamed_sums(problem: Problem) -> _Sums:
    """Returns the sums of groups that may span blocks and processes, in memory for each group."""
    p = problem.theta.size

    def consume(blocks: Iterator[Block]) -> tuple[list[_GroupTotals], np.ndarray]:
        totals, squares = list[_GroupTotals](), np.zeros(p)
        for block in blocks:
            part = problem.on(problem.rows.of_block(block))
            if not len(kept := np.flatnonzero(part.rows.weights)):
                continue
            ids = [way[kept] for way in block.ids]
            groups = [crossed(subset) for subset in _subsets([coded(way) for way in ids])]
            codes = np.zeros((len(groups), size := part.rows.n), int)
            codes[:, kept] = [own for own, _ in groups]
            sums, own_squares = group_scores(part, [(each, size) for each in codes])
            totals, squares = totals or [_GroupTotals(p) for _ in groups], squares + own_squares
            for total, labels, (own, count), S in zip(
                totals, _subsets(ids), groups, sums, strict=True
            ):
                member = np.zeros(count, int)
                member[own] = np.arange(len(own))
                total.add(
                    list(zip(*(way[member].tolist() for way in labels), strict=True)), S[:count]
                )
        return totals, squares

    found = problem.rows.blocks(consume, clusters=True)
    totals, *others = (each for each, _ in found if each)
    for other in others:
        for total, more in zip(totals, other, strict=True):
            total.add(list(more.places), more.sums[: len(more.places)])
    for way in totals[: len(totals).bit_length()]:
        if len(kinds := {type(label).__name__ for (label,) in way.places}) > 1:
            raise DataError(
                f"The cluster ids mix {listing(sorted(kinds))}, so one group may count as two. "
                "Give them one type in every batch."
            )
    sums = [total.sums.astype(problem.theta.dtype) for total in totals]
    squares = np.sum([each for _, each in found], axis=0).astype(problem.theta.dtype)
    return _Sums(sums, [np.int64(len(total.places)) for total in totals], squares)
