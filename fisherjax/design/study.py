"""A model, a space and a criterion, bound together: what every search works on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fisherjax.core.linalg.inverse import diagonal, square_root
from fisherjax.core.runtime.arrays import is_traced
from fisherjax.design.criteria import Criterion
from fisherjax.design.draws import Draws
from fisherjax.design.objectives.custom import as_custom
from fisherjax.design.objectives.kiefer import as_kiefer
from fisherjax.design.objectives.objective import LogEfficiency, Tangent
from fisherjax.design.source import Source
from fisherjax.design.spaces import BoxSpace, Candidates
from fisherjax.design.whitening import Whitening, whiten
from fisherjax.errors import DesignError
from fisherjax.matrix.fisher import Fisher, assembled, evaluated_at

TINY_RIDGE = 1e-14  # of the size of rounding error, so that a Cholesky factor exists


@dataclass(frozen=True, eq=False)
class Study:
    """Information is whitened and divided by the number of runs, so that weights sum to 1."""

    source: Source
    objective: LogEfficiency
    whitening: Whitening
    T: np.ndarray  # from the model's roots to whitened ones
    base: np.ndarray  # what every design has: existing information, and 1 where no point has any
    points: np.ndarray  # all candidates, or a sample of the box
    A: np.ndarray  # their roots
    existing: Fisher
    runs: int

    @cached_property
    def delicate(self) -> bool:
        """Whether the optimum may be singular or at a corner, where tiny weights carry the dual."""
        return not self.objective.smooth or self.objective.rank < self.A.shape[-1]

    @cached_property
    def leverage(self) -> np.ndarray:
        return np.einsum("knrp,knrp->n", self.A, self.A) / len(self.A)

    @property
    def box(self) -> BoxSpace:
        assert isinstance(self.source.space, BoxSpace)
        return self.source.space

    def roots(self, points: np.ndarray) -> np.ndarray:
        if isinstance(self.source.space, Candidates):
            return self.A[:, points[:, 0]]
        return self.whitened(self.source.roots(points))

    def whitened(self, A: np.ndarray) -> np.ndarray:
        return _times(A, self.T)

    def slopes(self, points: np.ndarray, tangent: Tangent) -> np.ndarray | None:
        """Returns the gradient of the sensitivity at each point, or None if the model has none."""
        return self.source.slopes(points, self.T @ tangent.U, tangent.shares)

    def information(
        self, A: np.ndarray, weights: np.ndarray | float, ridge: float = 0
    ) -> np.ndarray:
        rows = (A * np.sqrt(np.reshape(weights, (-1, 1, 1)))).reshape(len(A), -1, A.shape[-1])
        return rows.mT @ rows + self.base + ridge * self._largest

    @cached_property
    def _largest(self) -> np.ndarray:
        return max(self.leverage.max(), 1) * np.eye(self.A.shape[-1])

    def for_draw(self, k: int) -> "Study":
        own = {name: getattr(self, name)[k : k + 1] for name in ("T", "base", "A")}
        objective = self.objective.for_draw(k)
        return replace(self, source=self.source.for_draw(k), objective=objective, **own)

    def times(self, n: int) -> "Study":
        """Returns the study with `n` times the runs and `existing`. Whitened matrices stay."""
        objective, existing = self.objective.times(n), n * self.existing
        return replace(self, objective=objective, existing=existing, runs=n * self.runs)

    def fisher(self, points: np.ndarray, weights: np.ndarray) -> Fisher:
        """Returns the information of this design, plus that in hand."""
        draws = self.source.draws
        rows = self.source.roots(points) * np.sqrt(weights)[:, None, None]
        rows = rows.reshape(len(rows), -1, rows.shape[-1])
        return _evaluated(rows.mT @ rows, draws) + self.existing


def bind(
    source: Source, points: np.ndarray, criterion: Criterion, existing: Fisher | None, runs: int
) -> Study:
    """Returns the study of a space's `points`. It refuses a model that they cannot identify."""
    draws, (K, p) = source.draws, source.draws.thetas.shape
    prior = _in_hand(existing, draws)
    size = len(prior.names)  # those of the model come first
    matrix = np.broadcast_to(prior.matrix, (K, size, size))
    known = square_root(matrix, prior._rounding)
    source, A = source.checked(points)
    if size > p:
        A = np.pad(A, [(0, 0)] * 3 + [(0, size - p)])
    whitening = whiten(A, known / np.sqrt(runs))
    T, root = whitening.T, np.sqrt(runs)
    whitening = whitening._replace(
        T=T / root, R=whitening.R * root, log_volume=whitening.log_volume + np.log(runs)
    )
    known = known @ whitening.T
    base = known.mT @ known + diagonal(whitening.null.mT @ whitening.null)[:, None] * np.eye(size)
    arguments = criterion, prior, whitening, draws.weights
    objective = as_kiefer(*arguments) or as_custom(*arguments)
    return Study(source, objective, whitening, T[:, :p], base, points, _times(A, T), prior, runs)


def _times(A: np.ndarray, T: np.ndarray) -> np.ndarray:
    return (A.reshape(len(A), -1, A.shape[-1]) @ T).reshape(*A.shape[:-1], -1)


def _evaluated(matrix: np.ndarray, draws: Draws) -> Fisher:
    index = 0 if draws.single else slice(None)
    return evaluated_at(matrix[index], draws.thetas[index], draws.layout)


def _in_hand(existing: Fisher | None, draws: Draws) -> Fisher:
    """Returns `existing`, over the names of the model and then its own."""
    K, p = draws.thetas.shape
    nothing = _evaluated(np.zeros((K, p, p)), draws)
    if existing is None:
        return nothing
    if not isinstance(existing, Fisher) or is_traced(existing):
        raise DesignError(
            "existing must be a Fisher, such as result.fisher or fj.expected(model, params, x_old)."
        )
    if (batch := existing.matrix.shape[:-2]) not in ((), nothing.matrix.shape[:-2]):
        raise DesignError(
            f"existing is a batch of shape {batch}. Pass one matrix, or one for each "
            f"of the {K} draws of positive weight."
        )
    if not draws.single and not batch:  # one matrix cannot have been evaluated at every draw
        shared = frozenset(existing.names) & frozenset(nothing.names)
        at = replace(existing._at, missing=existing._at.missing | shared)
        existing = assembled(existing.matrix, at, existing._rounding)
    existing._record.inverse()  # which refuses an indefinite matrix
    if not np.isfinite(np.asarray(existing.matrix)).all():
        raise DesignError("existing is not finite. Compute it in a direct call, to see why.")
    return nothing + existing
