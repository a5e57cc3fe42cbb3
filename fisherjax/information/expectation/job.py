"""What the exact expectations share: the seam's values and Jacobians, chunk by chunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.curvature import Factor, Local
from fisherjax.core.engine.cuts.cut import Shared
from fisherjax.core.engine.cuts.jacobians import Linear, linearize
from fisherjax.core.engine.cuts.seam import Seam
from fisherjax.core.engine.cuts.sizes import ChunkShape, chunk_shape, row_work
from fisherjax.core.engine.cuts.stops import without_stops
from fisherjax.core.engine.information import Information
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import Array, frozen, is_traced
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.tracing.program import Program, Var, total_size
from fisherjax.core.tracing.reversal import if_moved


def unstopped(problem: Problem) -> Problem:
    """Returns the problem in which a derivative of the result passes through `stop_gradient`."""
    return replace(problem, likelihood=without_stops(problem.likelihood), anchor=problem.theta)


def body_problem(problem: Problem, seam: Seam) -> Problem:
    """Returns the problem of the seam's body. Differentiating a solver there needs order 2."""
    body = seam.body
    solved = [var for op in body.suspects if "custom_vjp_call" in op.names for var in op.inputs]
    feeding = body.program.part(body.program.inputs, solved)

    def watched(var: Var, value: Any) -> Any:
        reaches = var in feeding.consumers or var in feeding.outputs
        return if_moved(partial(body.modes, 2), value) if reaches and is_traced(value) else value

    consts = list(map(watched, body.consts, problem.consts))
    return replace(
        problem,
        likelihood=body,
        theta=watched(body.theta, problem.theta),
        closed_over=consts[: len(problem.closed_over)],
        anchor=None if problem.anchor is None else consts[-1],
        rows=replace(problem.rows, data=list(map(watched, body.data, problem.rows.data))),
    )


def require_jacobian_room(seam: Seam, columns: int) -> None:
    remedy = "Divide a long mean into rows of x, or use fj.operator."
    require_room(seam.size, columns, seam.body.theta.dtype, 3, remedy)


class Point(NamedTuple):
    """Parameters and `n` rows, in the order of `in_theta`'s arguments."""

    theta: jax.Array
    consts: Sequence[Array]
    data: Sequence[Array]
    n: int


def tested(program: Program, known: Sequence[Var], values: list[Any], point: Point) -> jax.Array:
    """Returns `program` in each row, reusing the `values` of what is `known`."""
    theta, consts, data, values = frozen((*point[:3], values))
    part = program.part((*known, *program.inputs), program.outputs)
    each = jax.vmap(lambda own, row: part(*own, theta, *row, *consts)[0], axis_size=point.n)
    return each(values, data)


class RowInformation(NamedTuple):
    """The information of each row is Jᵀ F J. F is block diagonal, or None for the identity."""

    J: jax.Array  # (rows, values, p)
    F: jax.Array | None  # (rows, blocks, size, size)
    refused: jax.Array
    doubtful: jax.Array | bool = False


class Middle(NamedTuple):
    """The F of Jᵀ F J in a chunk of rows, for a J that is only ever applied."""

    columns: Callable[[list[jax.Array]], jax.Array]  # from tangents on the seam to (rows, values)
    F: jax.Array | None  # (rows, blocks, size, size), or None for the identity
    refused: jax.Array

    def weighted(self, weights: jax.Array) -> jax.Array:
        w = weights.reshape(len(weights), -1, 1, 1)
        return w if self.F is None else w * self.F


@dataclass(frozen=True)
class SeamPass(Information):
    """Gives Σ w Jᵀ F J, for the information F in the values on the seam and their Jacobian J."""

    seam: Seam

    @property
    def extra(self) -> int:
        """Numbers that the expectation itself holds for each row."""
        return 0

    @property
    def work(self) -> float:
        return row_work(self.cut, 2) + self.extra

    def _shape(self, alone: bool) -> ChunkShape:
        columns = total_size((*self.cut.etas, *self.cut.direct))
        size = total_size(var for var in self.seam.varying if var in self.likelihood.per_row)
        jacobian = self.cut.width * (min(size, columns) - 1) + 2 * size * columns
        return chunk_shape(self.cut, self.modes, 1, alone, extra=max(jacobian, 0) + self.extra)

    def total(self, problem: Problem) -> tuple[Array, Flags]:
        """Returns the sum over the rows of the seam's body, and its flags."""
        return problem.fold(self)

    def require_room(self) -> None:
        require_jacobian_room(self.seam, total_size((*self.cut.etas, *self.cut.direct)))

    def common(self, shared: Shared) -> list[Linear | None]:
        """Returns those of the seam's values that serve every row, with a leading axis of 1."""
        etas = [jnp.zeros(var.shape, var.dtype) for var in self.cut.etas]
        row = [jnp.zeros(var.shape, var.dtype) for var in self.likelihood.data]
        return jax.tree.map(lambda v: v[None], self._linear(shared, etas, row, per_row=False))

    def linear(
        self, common: list[Linear | None], local: Local, flags: Flags
    ) -> tuple[list[Linear], Flags]:
        """Returns the seam's values, with a leading axis of rows or of 1, and the new flags."""
        own = jax.vmap(
            lambda etas, row: self._linear(local.shared, etas, row, per_row=True),
            axis_size=len(local.weights),
        )(local.etas, local.data)
        linear: list[Any] = [a or b for a, b in zip(own, common, strict=True)]
        known = {
            var: jnp.broadcast_to(found.value, (len(local.weights), *var.shape))
            for var, found in zip((*self.seam.varying, *self.seam.fixed), linear, strict=True)
        }
        return linear, self.tested(local, flags, known)

    def each_row(self, point: Point, extra: None) -> RowInformation:
        """Returns the terms of the sum, with dense Jacobians in theta."""
        linear, body = in_theta(self.seam, *point), self.likelihood
        known = (*self.seam.varying, *self.seam.fixed)
        values = [jnp.broadcast_to(v, (point.n, *v.shape[1:])) for v, _ in linear]
        faulty, doubtful = (tested(p, known, values, point) for p in (body.faulty, body.doubtful))
        found = self.row_information(linear, point, point.theta.size)
        return found._replace(refused=found.refused | faulty, doubtful=doubtful)

    @property
    def middle_size(self) -> int:
        """The numbers that `middle` computes for one row, beyond those of the body."""
        return 0

    def middle(self, values: list[jax.Array], point: Point, probe: list[jax.Array]) -> Middle:
        """Returns F at the seam's `values` for each row. Regularity is judged along `probe`."""
        pairs = zip((*self.seam.varying, *self.seam.fixed), values, strict=True)
        values = [v if var in self.likelihood.per_row else v[:1] for var, v in pairs]

        def linear(tangents: list[jax.Array]) -> list[Linear]:
            moving = [Linear(v, t[..., None]) for v, t in zip(values, tangents, strict=False)]
            return [*moving, *map(Linear, values[len(moving) :])]

        def columns(tangents: list[jax.Array]) -> jax.Array:
            return self.columns(linear(tangents), point.n, 1)[..., 0]

        found = self.row_information(linear(probe), point, 1)
        return Middle(columns, found.F, found.refused)

    def require_regular(self, problem: Problem, flags: Flags) -> None:
        """Raises the cause, if `middle` refused some rows. A closed form refuses none."""

    def row_information(self, linear: list[Linear], point: Point, width: int) -> RowInformation:
        """Returns J and F for each row, from Jacobians with `width` columns."""
        raise NotImplementedError

    def columns(self, linear: list[Linear], n: int, width: int) -> jax.Array:
        """Returns the J of `row_information`, which is linear in the Jacobians."""
        raise NotImplementedError

    def factor(self, jacobian: jax.Array) -> Factor:
        m = total_size(self.cut.etas)
        return Factor(jacobian[..., :m], jacobian[..., m:])

    def _linear(
        self, shared: Shared, etas: list[jax.Array], row: Sequence[Array], per_row: bool
    ) -> list[Linear | None]:
        cut, seam = self.cut, self.seam

        def is_wanted(var: Var) -> bool:
            return (var in self.likelihood.per_row) == per_row

        wrt = dict(zip((*cut.etas, *cut.direct), (*etas, *cut.direct_values(shared)), strict=True))
        rest = dict(zip(cut.rest, (*shared.rest, *row), strict=True))
        rest = {var: value for var, value in rest.items() if var not in wrt}
        wanted = [[*filter(is_wanted, variables)] for variables in (seam.varying, seam.fixed)]
        found = iter(linearize(self.likelihood, wrt, rest, *wanted))
        return [next(found) if is_wanted(var) else None for var in (*seam.varying, *seam.fixed)]


def in_theta(
    seam: Seam, theta: Array, consts: Sequence[Array], data: Sequence[Array], n: int
) -> list[Linear]:
    """Returns the seam's values and Jacobians in theta for `n` rows. Shared ones have one row."""
    body = seam.body

    def linear(row: Sequence[Array]) -> list[Linear]:
        rest = dict(zip((*body.data, *body.consts), (*row, *consts), strict=True))
        return linearize(body, {body.theta: theta}, rest, seam.varying, seam.fixed)

    found = zip((*seam.varying, *seam.fixed), jax.vmap(linear, axis_size=n)(data), strict=True)
    return [v if var in body.per_row else jax.tree.map(lambda a: a[:1], v) for var, v in found]
