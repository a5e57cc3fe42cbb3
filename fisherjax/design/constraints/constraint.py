"""The user's condition on a whole design, `constraint(points) >= 0`, compiled for many designs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.tracing.booleans import seen_types
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.trace import trace
from fisherjax.design.constraints.margins import margins
from fisherjax.design.spaces import BoxSpace, Space, equal_blocks
from fisherjax.errors import DesignError
from fisherjax.models.calling import attempt, numbers

type _Goal = tuple[Array, Array]  # for each entry, a least value and the unit that it is in

_BLOCK = 256  # designs in one call


@dataclass(frozen=True, eq=False)
class Constraint:
    traced: Likelihood
    consts: list[Array]
    space: Space
    runs: int
    ordered: bool = True  # whether it depends on the order of the runs

    def _leaves(self, points: np.ndarray) -> list[np.ndarray]:
        leaves = self.space.leaves(points.reshape(self.runs, -1) if points.ndim == 1 else points)
        return [leaves[i] for i in self.traced.read]

    def values(self, points: np.ndarray) -> np.ndarray:
        """Returns the `margins` by which the constraint holds for this design."""
        return np.asarray(_values(self.traced, self.consts, self._leaves(points)))

    def holds(self, points: np.ndarray) -> bool:
        return bool((self.values(points) >= 0).all())

    def linear(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values for a design in a box, and their Jacobian in its coordinates."""
        assert isinstance(self.space, BoxSpace)
        blocks, values = _jacobian(self.traced, self.consts, self._leaves(flat))
        J = np.zeros((len(values), flat.size))
        for place, block in zip(self._leaves(np.arange(flat.size)), blocks, strict=True):
            J[:, place.ravel()] = np.reshape(block, (len(J), place.size))
        return np.asarray(values), np.where(np.isfinite(J), J, 0)

    def arranged(self, points: np.ndarray) -> np.ndarray:
        """Returns the points sorted, unless the constraint is better met as they are."""
        leaves = self._leaves(points)
        keys = leaves[0].reshape(len(points), -1)[:, 0] if leaves else np.zeros(len(points))
        ordered = points[np.argsort(keys, kind="stable")]

        def merit(design: np.ndarray) -> float:
            values = self.values(design)
            return np.nansum(np.minimum(values, 0)) - np.isnan(values).sum()

        return ordered if merit(ordered) >= merit(points) else points

    def shortfalls(
        self, points: np.ndarray, runs: np.ndarray, proposals: np.ndarray, goal: _Goal | None = None
    ) -> np.ndarray:
        """Returns how far the constraint fails if one of `runs` moves to one of its `proposals`.

        With a `goal`, that is the sum of the squares by which the entries are below it. Order does
        not change a design, so it may also meet the constraint when sorted.
        """
        shape = (len(runs), proposals.shape[1])
        moved, found, design = np.repeat(runs, shape[1]), [], self._leaves(points)
        proposals = np.broadcast_to(proposals, (*shape, points.shape[1])).reshape(len(moved), -1)
        for i in equal_blocks(len(moved), _BLOCK):
            moves = moved[i], self._leaves(proposals[i])
            found.append(_failures(self.traced, self.ordered, self.consts, design, moves, goal))
        return np.concatenate(found)[: len(moved)].reshape(shape)


def as_constraint(fn: Callable[..., Any], space: Space, runs: int) -> Constraint:
    def called(*leaves: jax.Array) -> list[jax.Array]:
        found = attempt("constraint", "constraint(points)", fn, space.data.arguments(leaves)[1])
        return [numbers("constraint", v) for v in jax.tree.leaves(found) or [found]]

    def entries(nothing: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        return [nothing, *called(*leaves)]

    if not callable(fn):
        raise DesignError(
            "constraint must be a function of the points that is 0 or more if they are allowed."
        )
    working, leaves = np.dtype(float), space.data.arrays
    types = [jax.ShapeDtypeStruct((runs, *v.shape[1:]), v.dtype) for v in leaves]
    types = seen_types(called, types, working)
    nothing = jax.ShapeDtypeStruct((), working)
    found = Constraint(*trace(entries, nothing, types, 0, [fn], origins=None), space, runs)
    rng = np.random.default_rng(0)
    designs = space.draw(rng, 8, runs)
    a, b = (np.sort([*map(found.values, each)]) for each in (designs, np.roll(designs, 1, 1)))
    return replace(found, ordered=not np.allclose(a, b, equal_nan=True))


@jit(0)
def _values(traced: Likelihood, consts: list[Array], leaves: Sequence[Array]) -> jax.Array:
    return margins(traced.program, traced.extras)(jnp.zeros(()), *leaves, *consts)


@jit(0)
def _jacobian(traced: Likelihood, consts: list[Array], leaves: Sequence[Array]) -> Any:
    values = _values(traced, consts, leaves)
    return jax.jacfwd(partial(_values, traced, consts))(leaves) if leaves else [], values


@jit(0, 1)
def _failures(
    traced: Likelihood, ordered: bool, consts: Any, design: Any, moves: Any, goal: _Goal | None
) -> jax.Array:
    def failure(leaves: list[jax.Array]) -> jax.Array:
        values = jnp.nan_to_num(_values(traced, consts, leaves), nan=-1e100)
        if goal is None:
            return jnp.maximum(-values, 0).sum()
        return (jnp.maximum(goal[0] - values / goal[1], 0) ** 2).sum()

    def one(run: jax.Array, proposal: list[jax.Array]) -> jax.Array:
        leaves = [leaf.at[run].set(new) for leaf, new in zip(design, proposal, strict=True)]
        if not ordered:
            return failure(leaves)
        order = jnp.argsort(leaves[0].reshape(len(leaves[0]), -1)[:, 0])
        return jnp.minimum(failure(leaves), failure([leaf[order] for leaf in leaves]))

    return jax.vmap(one)(*moves)
