"""The variance of the total score when rows depend on each other: in clusters, or over time."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.fold import fold
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.scores import GroupScores
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import first_rows, rounded_count
from fisherjax.core.runtime.arrays import Array, is_traced, namespace, nan_unless, on_host
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.verify.joint.contributions import require_row_order, require_whole_parts
from fisherjax.errors import DataError, InferenceError, listing
from fisherjax.inference.covariance.groups import Groups, coded, crossed, occupied, read_groups


class _Sums(NamedTuple):
    """For each of `_subsets` of the ways of clustering."""

    scores: list[Any]  # of each group
    counts: list[Any]  # of groups
    squares: Any  # of each row's score


def _subsets(ways: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [subset for k in range(len(ways)) for subset in combinations(ways, k + 1)]


def _group_scores(problem: Problem, groups: list[Groups]) -> tuple[list[Any], Any]:
    sizes, p = tuple(size for _, size in groups), problem.theta.size
    require_room(sum(sizes), p, problem.theta.dtype, 3, "Use fewer groups or parameters.")
    ids = [codes[None] if problem.joint else codes for codes, _ in groups]
    rounded = tuple(rounded_count(size, p) for size in sizes)
    job = GroupScores(problem.likelihood, 1, rounded, is_traced(problem.rows.weights))
    found = fold(job, problem.arguments(), (problem.rows, ids), problem.n)
    sums, squares = jax.tree.map(on_host, found)
    return list(map(first_rows, sums, sizes)), squares


def clustered(problem: Problem, ids: tuple[Any, ...]) -> tuple[Array, str]:
    """And its label. By inclusion and exclusion over the ways (Cameron, Gelbach and Miller)."""
    sums, counts, squares = _streamed_sums(problem) if problem.feed else _sums(problem, ids)
    meat: Any = 0
    ways = len(sums).bit_length()
    for subset, S, G in zip(_subsets(range(ways)), sums, counts, strict=True):
        if not is_traced(G) and G < 2:
            raise InferenceError("All rows are in one cluster. Clustering needs two or more.")
        meat -= (-1) ** len(subset) * nan_unless(G > 1, (G / (G - 1)).astype(S.dtype)) * _squares(S)
    found = "" if is_traced(counts) else " and ".join(f"{G:,}" for G in counts[:ways]) + " groups, "
    # The scores of a parameter that belongs to one cluster sum to rounding error.
    real = abs(meat.diagonal()) > np.finfo(squares.dtype).eps * squares
    return meat * (real & real[:, None]), f"clustered ({found}factor G/(G-1))"


def _sums(problem: Problem, ids: tuple[Any, ...]) -> _Sums:
    n, weights = problem.observations, problem.rows.weights
    kept = np.ones(n, bool) if weights is None else weights.ravel() > 0
    ways = [read_groups(each, kept) for each in ids]
    groups = [crossed(subset) for subset in _subsets(ways)]
    sums, squares = _group_scores(problem, groups)
    known = [~(jnp.isnan(jnp.asarray(each)) & kept).any() for each in ids if is_traced(each)]
    known += [require_whole_parts(problem, codes) for codes, _ in ways]
    known += [require_row_order(problem, codes, "cluster ids") for codes, _ in ways]
    sums[0] = nan_unless(namespace(known).array(known).all(), sums[0])
    return _Sums(sums, [occupied(group, kept) for group in groups], squares)


class _Totals:
    """The sums of scores in groups that are met as a stream goes by."""

    def __init__(self, p: int) -> None:
        self.places: dict[Any, int] = {}
        self.sums = np.zeros((0, p))

    def add(self, keys: Sequence[Any], sums: np.ndarray) -> None:
        index = [self.places.setdefault(key, len(self.places)) for key in keys]
        if len(self.places) > len(self.sums):
            self.sums = np.pad(self.sums, ((0, len(self.places) * 3 // 2 - len(self.sums)), (0, 0)))
        self.sums[index] += sums


def _streamed_sums(problem: Problem) -> _Sums:
    """A group may span blocks and processes. Memory grows with the groups, not the rows."""
    assert problem.feed is not None
    p, size = problem.theta.size, problem.block_rows

    def consume(blocks: Iterator[Block]) -> tuple[list[_Totals], Any]:
        totals, squares = list[_Totals](), np.zeros(p)
        for block in blocks:
            part = problem.at_block(block)
            if not len(kept := np.flatnonzero(part.rows.weights)):
                continue
            ids = [way[kept] for way in block.ids]
            groups = [crossed(subset) for subset in _subsets([coded(way) for way in ids])]
            codes = np.zeros((len(groups), size), int)
            codes[:, kept] = [own for own, _ in groups]
            sums, own_squares = _group_scores(part, [(each, size) for each in codes])
            totals, squares = totals or [_Totals(p) for _ in groups], squares + own_squares
            for total, labels, (own, count), S in zip(
                totals, _subsets(ids), groups, sums, strict=True
            ):
                member = np.zeros(count, int)
                member[own] = np.arange(len(own))
                total.add(
                    list(zip(*(way[member].tolist() for way in labels), strict=True)), S[:count]
                )
        return totals, squares

    found = problem.feed.run(problem.labels, size, consume, clusters=True)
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


def newey_west(problem: Problem, lags: int) -> Array:
    """Two rows that are j apart share lags + 1 - j windows, which is Bartlett's weight."""
    n, p = problem.observations, problem.theta.size
    if lags >= n:
        raise InferenceError(f"fj.hac needs fewer lags than the {n:,} rows, but got {lags:,}.")
    nothing = np.zeros((lags, p), problem.theta.dtype)
    if problem.feed is None:
        return _windows(lags, nothing, _scores(problem), nothing)

    def consume(blocks: Iterator[Block]) -> tuple[Any, np.ndarray, np.ndarray]:
        """The windows within this process's rows, and its first and last `lags` scores."""
        meat, head, tail = 0 * nothing.T @ nothing, nothing[:0], nothing[:0]
        for block in blocks:
            S = np.vstack([tail, _scores(problem.at_block(block))[: block.n]])
            head = head if len(head) == lags else S[:lags]
            meat, tail = meat + _windows(lags, S), S[max(0, len(S) - lags) :]
        return meat, head, tail

    meat, before = 0 * nothing.T @ nothing, nothing
    for within, head, tail in problem.feed.run(problem.labels, problem.block_rows, consume):
        meat, before = (
            meat + within + _windows(lags, before, head),
            np.vstack([before, tail])[len(tail) :],
        )
    return meat + _windows(lags, before, nothing)


def _scores(problem: Problem) -> Array:
    return _group_scores(problem, [(np.arange(problem.observations), problem.observations)])[0][0]


def _windows(lags: int, *scores: Array) -> Array:
    """Σ W Wᵀ / (lags + 1), over the sums W of each lags + 1 successive rows."""
    xp = namespace(scores)
    total = xp.cumsum(xp.pad(xp.concatenate(scores), ((1, 0), (0, 0))), axis=0)
    windows = total[lags + 1 :] - total[: max(0, len(total) - lags - 1)]
    return _squares(windows) / (lags + 1)


@with_full_products
def _squares(S: Array) -> Array:
    return S.T @ S
