"""A model's information as Jᵀ F J: a Jacobian that is only ever applied, and a small F per row."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import jax
import jax.numpy as jnp

from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Program, Var
from fisherjax.information.expectation.job import Middle, Point, SeamPass


@dataclass(frozen=True)
class Form:
    """Without a `job`, the output is the log-likelihood, whose Jacobian is the score."""

    body: Likelihood
    job: SeamPass | None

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
        """Returns F at the outputs `values` of each row. Regularity is judged along `probe`."""
        if self.job:
            return self.job.middle(values, point, probe)
        return Middle(
            lambda tangents: tangents[0].reshape(point.n, -1), None, jnp.zeros(point.n, bool)
        )


@lru_cache
def form_of(body: Likelihood, job: SeamPass | None) -> Form:
    return Form(body, job)
