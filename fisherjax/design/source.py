"""The information at the points of a space, for each draw of the parameters: right, or refused."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from fisherjax.core.inputs.data import scattered
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.internals import is_from_callback
from fisherjax.design.draws import Draws
from fisherjax.design.spaces import BoxSpace, Space
from fisherjax.errors import DesignError, FisherError, ModelError
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expected import expected
from fisherjax.information.given import gather
from fisherjax.information.rowwise import Rowwise
from fisherjax.matrix.fisher import Fisher
from fisherjax.models.model import Model

_CHECKED = 32  # rows in a check, always as many so that it compiles once
_DRAWS = 10_000  # for each point of a simulated model


@dataclass(frozen=True, eq=False)
class Source:
    model: Model
    draws: Draws
    space: Space
    rowwise: Rowwise
    simulation: dict[str, Any]
    absent: np.ndarray  # the parameters that cancel out

    def roots(self, points: np.ndarray) -> np.ndarray:
        """Returns the roots of the information, shaped (draws, points, rank, p)."""
        return self._roots(points)[0]

    def _roots(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            A, refused, doubtful = self.rowwise.roots(self.draws.thetas, self.space.leaves(points))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not is_from_callback(error):
                raise
            raise ModelError(
                "A solver in the model gave up at some point of the space. If one point holds "
                "several output times, sort them in the model, or with runs, pass a constraint "
                "that keeps them in order. Otherwise narrow the space, or allow more steps."
            ) from error
        if refused.any():
            k = int(np.argmax(refused.any(axis=1)))
            self._explain(k, points[refused[k]])
        return A * ~self.absent if self.absent.any() else A, doubtful

    def slopes(self, points: np.ndarray, U: np.ndarray, shares: np.ndarray) -> np.ndarray | None:
        leaves = self.space.leaves(points)
        found = self.rowwise.slopes(self.draws.thetas, leaves, U, shares)
        return (
            None
            if found is None
            else np.hstack([slope.reshape(len(points), -1) for slope in found])
        )

    def checked(self, points: np.ndarray) -> tuple["Source", np.ndarray]:
        """Returns the source and its roots, after the checks of `expected` on some points."""
        K, p = self.draws.thetas.shape
        remedy = "Pass fewer candidates or fewer draws."
        require_room(K * len(points) * self.rowwise.rank, p, np.dtype(float), 4, remedy)
        A, doubtful = self._roots(points)
        k = int(np.argmax(doubtful.any(axis=1)))
        suspects = np.flatnonzero(doubtful[k])
        chosen = scattered(min(len(suspects), _CHECKED // 2), len(suspects))
        index = np.append(suspects[chosen], scattered(_CHECKED - len(chosen), len(points)))
        absent = self._cancelled(k, points[index])
        for i in np.flatnonzero(absent):  # it must cancel where it seems most informative, too
            index[0] = np.argmax(abs(A[k, ..., i]).max(axis=-1))
            absent[i] = self._cancelled(k, points[index])[i]
        return (replace(self, absent=absent), A * ~absent) if absent.any() else (self, A)

    def confirm(self, points: np.ndarray) -> None:
        """Raises if the derivatives at a design's points are doubtful, and fail those checks."""
        doubtful = self._roots(points)[1]
        if doubtful.any():
            k = int(np.argmax(doubtful.any(axis=1)))
            suspects: np.ndarray = points[doubtful[k]]
            self._cancelled(k, np.resize(suspects, (_CHECKED, points.shape[1])))

    def _cancelled(self, k: int, points: np.ndarray) -> np.ndarray:
        try:
            return self.rowwise.cancelled(self.draws.thetas[k], self.space.leaves(points))
        except FisherError as error:
            if not len(error.rows):
                raise
            self._explain(k, points[error.rows])

    def _explain(self, k: int, points: np.ndarray) -> NoReturn:
        """Raises what `expected` raises at these points."""
        space, joint = self.space, self.model.is_joint
        where = [] if self.draws.single else [f"draw {k}"]
        x, weights = space.x(points[:1]), None
        if isinstance(space, BoxSpace):
            where.append(f"the point {space.describe(points[0])} of the box")
        elif joint:
            where.append(f"candidate {points[0, 0]}")
        else:  # so that the message counts rows as the user does
            x, weights = space.given, np.isin(np.arange(len(space.columns[0])), points) * 1.0
        x = jax.tree.map(lambda leaf: leaf[0], x) if joint else x
        place = f"At {' and '.join(where)}: " if where else ""
        try:
            expected(self.model, self.draws.params(k), x, weights=weights, **self.simulation)
        except FisherError as error:
            raise type(error)(f"{place}{error}", error.rows) from error
        raise ModelError(
            f"{place}The information overflows, or has no derivative. Narrow the space to where "
            "the model is finite and smooth. In a narrow special case, such as where(abs(k) < "
            "1e-8, limit, general) at k = 0, write the limit as a series in k."
        )

    def with_errors(self, points: np.ndarray, weights: np.ndarray) -> Fisher | None:
        """Returns a simulated design's information with its `mc_error`, if one call can give it."""
        if not self.draws.single or self.model.is_joint:
            return None
        x = self.space.x(points)
        return expected(self.model, self.draws.params(0), x, weights=weights, **self.simulation)

    def redrawn(self) -> "Source":
        """Returns a simulated model with other random numbers."""
        key, count = jax.random.fold_in(self.simulation["key"], 1), self.simulation["draws"]
        return replace(
            as_source(self.model, self.draws, self.space, key, count), absent=self.absent
        )

    def for_draw(self, k: int) -> "Source":
        draws = Draws(self.draws.thetas[k : k + 1], self.draws.layout, np.ones(1))
        return replace(self, draws=draws)


def as_source(
    model: Model, draws: Draws, space: Space, key: jax.Array | None, samples: int | None
) -> Source:
    given, data = gather(model, draws.params(0), None, None, None, None), space.data
    if given.joint:
        data = data.holding([leaf[0] for leaf in data.arrays])
    simulation: dict[str, Any] = {"key": key, "draws": _DRAWS if samples is None else samples}
    expectation = expectation_of(model, replace(given, data=data), **simulation)
    rowwise = Rowwise(expectation, many=len(draws.thetas) > 1)
    if rowwise.is_traced:
        raise DesignError("The search for a design runs outside jit, vmap and grad.")
    return Source(model, draws, space, rowwise, simulation, np.zeros(len(given.theta), bool))
