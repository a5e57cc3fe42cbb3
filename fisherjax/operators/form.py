"""A model's information as Jᵀ F J: a Jacobian that is only ever applied, and a small F per row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Program, Var
from fisherjax.information.expectation.closed_form import GaussianPass
from fisherjax.information.expectation.job import Point
from fisherjax.information.expectation.quadrature.integral import Integral
from fisherjax.information.expectation.quadrature.integrand import Integrand
from fisherjax.information.expectation.quadrature.regularity import accepted_error


class Middle(NamedTuple):
    """What follows the `Form.outputs`, in a chunk of rows."""

    columns: Callable[[list[jax.Array]], jax.Array]  # from their tangents to (rows, values)
    F: Any  # (rows, blocks, size, size), or None for the identity
    refused: Any

    def weighted(self, weights: jax.Array) -> jax.Array:
        w = weights.reshape(len(weights), -1, 1, 1)
        return w if self.F is None else w * self.F


@dataclass(frozen=True)
class Form:
    """Without a `job`, the output is the log-likelihood, whose Jacobian is the score."""

    body: Likelihood
    job: GaussianPass | Integral | None

    @cached_property
    def pieces(self) -> dict[Var, int]:
        """The arrays that theta is cut into, and where each starts. They need never be joined."""
        theta, program = self.body.theta, self.body.program
        uses = [op for op in program.ops if theta in op.inputs]
        if not uses or any(op.name != "slice" or op.params["strides"] for op in uses):
            return {theta: 0}
        starts = {op.outputs[0]: op.params["start_indices"][0] for op in uses}
        order = sorted(starts, key=starts.__getitem__)
        apart = all(starts[a] + a.size <= starts[b] for a, b in pairwise(order))
        return {var: starts[var] for var in order} if apart else {theta: 0}

    def cut(self, theta: jax.Array) -> list[jax.Array]:
        return [theta[start : start + var.size] for var, start in self.pieces.items()]

    def joined(self, pieces: list[jax.Array]) -> jax.Array:
        parts, end = list[jax.Array](), 0
        for (var, start), piece in zip(self.pieces.items(), pieces, strict=True):
            parts, end = [*parts, jnp.zeros(start - end, piece.dtype), piece], start + var.size
        return jnp.concatenate([*parts, jnp.zeros(self.body.theta.size - end, pieces[0].dtype)])

    @property
    def varying(self) -> tuple[Var, ...]:
        return self.job.seam.varying if self.job else (self.body.value,)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return (*self.varying, *(self.job.seam.fixed if self.job else ()))

    @cached_property
    def program(self) -> Program:
        """From the pieces, a row and the constants, to the outputs."""
        body = self.body
        part = body.program.part((*self.pieces, *body.data, *body.consts), self.outputs)
        return guard(part, list(self.pieces), body.data)

    def head(self, values: list[jax.Array], point: Point, probe: list[jax.Array]) -> Middle:
        """`values` are the outputs for each row. Regularity is judged along `probe`."""
        job, n = self.job, point.n
        if job is None:
            return Middle(lambda tangents: tangents[0].reshape(n, -1), None, jnp.zeros(n, bool))
        if isinstance(job, Integral) and has_many_classes(job.integrand):
            return _over_classes(job.integrand, values, probe)
        values = [
            v if var in self.body.per_row else v[:1]
            for var, v in zip(self.outputs, values, strict=True)
        ]

        def linear(tangents: list[jax.Array]) -> list[Linear]:
            moving = [Linear(v, t[..., None]) for v, t in zip(values, tangents, strict=False)]
            return [*moving, *map(Linear, values[len(moving) :])]

        def columns(tangents: list[jax.Array]) -> jax.Array:
            return job.columns(linear(tangents), n, 1)[..., 0]

        found = job.sandwich(linear(probe), point, 1)
        return Middle(columns, found.F, found.refused)


def has_many_classes(integrand: Integrand) -> bool:
    """Whether y is an index into so many values that their F is too large to form."""
    head, support = integrand.head, integrand.support
    is_index = head.response_count == 1 and head.program.inputs[-1].dtype.kind == "i"
    return (
        is_index
        and head.size > 64
        and len(support.ranges) == 1
        and not (support.atoms or support.entrywise)
    )


def _over_classes(integrand: Integrand, values: list[jax.Array], probe: list[jax.Array]) -> Middle:
    """The information is the sum over y of the squares of sqrt(p) times the score."""
    ((lo, hi),) = integrand.densities(values)[1].ranges
    y = lo + jnp.arange(integrand.head.size + 1)[:, None]

    def logs(moving: list[jax.Array]) -> jax.Array:
        return integrand.densities([*moving, *values[len(moving) :]])[0].log(jnp.minimum(y, hi)).T

    log, scores = jax.linearize(logs, values[: len(probe)])
    p = jnp.where((y <= hi).T, jnp.exp(log), 0)
    mass = p.sum(axis=1, keepdims=True)
    root = jnp.sqrt(p / mass)

    def columns(tangents: list[jax.Array]) -> jax.Array:
        return root * jnp.where(root > 0, scores(tangents), 0)

    along, slack = columns(probe), 10 * accepted_error(log.dtype)
    size = jnp.linalg.norm(along, axis=1) + jnp.finfo(log.dtype).eps ** 0.25
    ok = (abs((root * along).sum(axis=1)) <= slack * size) & (mass[:, 0] > 0)
    return Middle(
        columns, None, ~(ok & ((abs(mass[:, 0] - 1) < slack) | (not integrand.normalized)))
    )


@lru_cache(maxsize=128)
def form_of(body: Likelihood, job: GaussianPass | Integral | None) -> Form:
    return Form(body, job)
