"""Improving an exact design one run at a time: by tabu search, or greedily."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fisherjax.design.constraints.constraint import Constraint
from fisherjax.design.spaces import BoxSpace
from fisherjax.design.study import TINY_RIDGE, Study

_RIDGE = 1e-9  # so that singular designs can be compared
_SINGULAR_PENALTY = 1e3  # of ψ, which puts a singular design below every other
_SOFT = 1e-2  # the width of a criterion's corners while exchanges are compared
_UNBEATABLE = 1e-7  # the relative excess of sensitivity up to which a design counts as optimal
_TURN = 1e-3  # seconds, for which one turn evaluates exchanges
_ROUNDING_GAIN = 1e-11  # of ψ, which does not pay for a greedy exchange
LEAST_GAIN, _LEAST_LINE_GAIN = 1e-9, 1e-5  # of ψ that is progress: on a pool, and before a polish
CLEAR_GAIN = 1e-7  # of ψ over the best design, for which a banned or a random move is taken
Found = tuple[float, np.ndarray]  # `Exchanger.score` of a design, and its points


class Pool(NamedTuple):
    """Moves to any of these points, whose roots are known."""

    points: np.ndarray
    A: np.ndarray

    @property
    def size(self) -> int:
        return len(self.points)

    def propose(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.points[None]


@dataclass(frozen=True)
class Lines:
    """Moves along one coordinate: to an anchor of the box, and if `fine`, to anywhere."""

    box: BoxSpace
    fine: bool

    @property
    def size(self) -> int:
        return len(self.box.free) * (16 if self.fine else 3)

    def propose(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        box, (n, d) = self.box, points.shape
        levels = np.broadcast_to(box.anchors, (n, 3, d))
        if self.fine:
            steps = rng.choice([-1, 1], (n, 4, d)) * 10 ** rng.uniform(-3, -0.7, (n, 4, d))
            near = box.clip(points[:, None] + steps * box.width)
            others = rng.permutation(points.ravel() if n == 1 else points)  # replicates are common
            others = box.clip(np.resize(others, (n, 1, d)))
            levels = np.hstack([levels, near, others, box.draw(rng, n, 8)])
        changed = np.eye(d, dtype=bool)[box.free]
        return np.where(changed, levels[:, :, None], points[:, None, None]).reshape(n, -1, d)


# Each proposes `size` places for some runs to go to, with the axes (runs or 1, size, coordinates).
type Moves = Pool | Lines


@dataclass
class Exchanger:
    """The state that the starts of one search share."""

    study: Study
    constraint: Constraint | None
    rng: np.random.Generator
    work: float = 0  # done so far, in about seconds. Real time would make a result unrepeatable.

    def score(self, A: np.ndarray) -> float:
        """Returns ψ, or something far lower that still leads towards an estimable design."""
        study = self.study
        if study.delicate:
            value = study.objective.exactly(study.information(A, 1 / study.runs))
            if value > -np.inf:
                return value
        M = study.information(A, 1 / study.runs, _RIDGE if study.delicate else TINY_RIDGE)
        return study.objective.value(M, 0) - _SINGULAR_PENALTY * study.delicate

    def is_unbeatable(self, points: np.ndarray) -> bool:
        """Whether these runs are as good as any weights on the study's points."""
        study, A = self.study, self.study.roots(points)
        if study.delicate:
            return False
        tangent = study.objective.tangent(study.information(A, 1 / study.runs, _RIDGE), 0)[0]
        return bool(tangent.at(study.A).max() < tangent.at(A).mean() * (1 + _UNBEATABLE))

    def cost(self, moves: Moves) -> float:
        """Returns about how many seconds it takes to evaluate all the moves of one run."""
        K, _, r, p = self.study.A.shape
        each = K * self.study.objective.swap_cost(r, p)
        if not isinstance(moves, Pool):
            each += K * (50_000 if self.study.source.rowwise.costly else 100 + 10 * r * r * p)
        if self.constraint is not None:
            each += 200 + self.constraint.runs * (100 if self.constraint.ordered else 3)
        return 1e-9 * each * moves.size

    def runs_per_turn(self, moves: Moves, n: int) -> int:
        return int(np.clip(_TURN / self.cost(moves), 1, n))

    def swaps(
        self, A: np.ndarray, runs: np.ndarray, into: np.ndarray
    ) -> tuple[np.ndarray, Callable[[], float]]:
        """Returns ψ after each of `runs` moves to each point of `into`, and lazily ψ before."""
        study, objective = self.study, self.study.objective
        M, root = study.information(A, 1 / study.runs, _RIDGE), study.runs**-0.5
        soft = 0 if objective.smooth else _SOFT
        each = objective.each_swap(M, root * A[:, runs], root * into, soft)
        return objective.combined(each, soft)[0], partial(objective.value, M, soft)

    def exchange(self, points: np.ndarray, moves: Moves, patience: int = 0) -> Found:
        """Returns the best design met. With `patience`, it goes downhill for that many steps."""
        study, rng, n, cost = self.study, self.rng, len(points), self.cost(moves)
        points, A = points.copy(), study.roots(points).copy()
        on_pool = isinstance(moves, Pool)
        size = self.runs_per_turn(moves, n) if patience or on_pool else 1
        cycle = -(-n // size)
        most_idle = patience or 2 * cycle - (size == n and on_pool)
        banned = deque[int](maxlen=int(rng.integers(5, 20)))
        best, idle, turn, order = (self.score(A), points.copy()), 0, 0, rng.permutation(n)
        known = _keys(moves.points[None]) if isinstance(moves, Pool) else None
        limit = self.work + max(1, 20 * n * cost)
        while idle < most_idle and self.work < limit:
            runs = order[(turn * size + np.arange(size)) % n]
            idle, turn, self.work = idle + 1, turn + 1, self.work + 2e-4 + size * cost
            proposals = moves.propose(points[runs], rng)
            keys = _keys(proposals) if known is None else known
            own = _keys(points[runs])
            allowed = keys != own[:, None]
            if self.constraint is not None:
                allowed &= self.constraint.shortfalls(points, runs, proposals) == 0
            if isinstance(moves, Pool):
                into = moves.A[:, None]
            else:  # the model need not be valid where the constraint fails
                proposals = np.where(allowed[..., None], proposals, points[runs, None])
                into = study.roots(proposals.reshape(-1, points.shape[1]))
                into = into.reshape(len(A), *allowed.shape, *A.shape[2:])
            values, now = self.swaps(A, runs, into)
            values = np.where(allowed, values, -np.inf)
            if patience and values.max() <= best[0] + CLEAR_GAIN:
                is_banned = (keys[..., None] == np.array(banned, np.uint64)).any(axis=-1)
                values += np.where(is_banned, -np.inf, 0)
            i, j = np.unravel_index(values.argmax(), values.shape)
            if values[i, j] <= (-np.inf if patience else now() + _ROUNDING_GAIN):
                continue
            banned.append(own[i])
            row = i % len(proposals)
            points[runs[i]], A[:, runs[i]] = proposals[row, j], into[:, row, j]
            if self.constraint is not None and not self.constraint.holds(points):
                points = self.constraint.arranged(points)
                A = study.roots(points).copy()
            if study.delicate or values[i, j] > best[0]:
                value = self.score(A)
                idle *= value <= best[0] + (LEAST_GAIN if on_pool else _LEAST_LINE_GAIN)
                best = max(best, (value, points.copy()), key=lambda found: found[0])
        return best


def _keys(points: np.ndarray) -> np.ndarray:
    """Returns a hash of each point."""
    bits = (points + 0.0).view(np.uint64)
    odd = np.cumprod(np.full(points.shape[-1], 0x9E3779B97F4A7C15, np.uint64))
    return (bits ^ (bits >> np.uint64(32))) @ odd
