"""The pass that gives minus the log-likelihood alone, and how much of it is rounding error."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.domain import beyond_poles
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Pass, counted
from fisherjax.core.runtime.arrays import PyTree, golden_shares
from fisherjax.core.tracing.jaxprs.flatten import rewrite_bodies
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import LOOKUPS, MOVES, PIECEWISE
from fisherjax.core.tracing.program import Op, Program, Var

_EXACT = MOVES | LOOKUPS | PIECEWISE | {"neg", "select_n", "confine"}
_ROUNDINGS = 16  # the most by which the result of an operation is shrunk
_LOG_SHAPE = 10  # about log Γ(z) / z, for a shape that is large enough to matter


@dataclass(frozen=True)
class Values(Pass):
    """Gives a vector: the value, its rounding error, and the number of rows beyond a pole."""

    @property
    def work(self) -> float:
        return 2 * super().work

    def start(self, arguments: Arguments) -> PyTree:
        return jnp.zeros(3, self.dtype)

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        (theta, consts, _), (data, weights) = arguments, counted(self, arguments, chunk, False)
        n = len(weights)

        def over_rows(program: Program) -> jax.Array:
            return jax.vmap(lambda row: program(theta, *row, *consts)[0], axis_size=n)(data)

        terms = over_rows(self.likelihood.program)
        gaps = weights * abs(over_rows(_with_other_rounding(self.likelihood)) - terms)
        if errors := gamma_rounding(self.likelihood):
            shared = over_rows(errors).reshape(-1, *[1] * (weights.ndim - 1))
            gaps += weights * shared / terms[0].size
        poles = beyond_poles(self.likelihood)
        past_poles = jnp.sum(over_rows(poles) & weights.reshape(n, -1).any(1)) if poles else 0
        sums = -jnp.sum(weights * terms), jnp.where(jnp.isfinite(gaps), gaps, 0).sum(), past_poles
        return state + jnp.array(sums, self.dtype)


@lru_cache
def _with_other_rounding(likelihood: Likelihood) -> Program:
    """Returns the function with a few more units of error in the last place of each result.

    Where large terms cancel, as in `gammaln(r + y) - gammaln(r)`, its value differs accordingly.
    """
    dtype, seen = likelihood.theta.dtype, Counter[str]()

    def shaken(program: Program, active: set[Var]) -> Program:
        ops = []
        for op in program.ops:
            if op.name not in _EXACT and not active.isdisjoint(op.outputs):
                op = rewrite_bodies(
                    op, dtype, lambda body, *_: shaken(body, body.active(body.inputs))
                )
                # Terms that cancel are often alike, and must not be shrunk alike.
                seen[op.name] += 1
                share = golden_shares(seen[op.name] + len(seen) / 3)
                factor = 1 - (1 + _ROUNDINGS * share) * float(np.finfo(dtype).eps)
                op = replace(op, run=partial(_shrunk, op, factor))
            ops.append(op)
        return replace(program, ops=tuple(ops))

    return shaken(likelihood.program, likelihood.active)


def _shrunk(op: Op, factor: float, *operands: jax.Array) -> list[jax.Array]:
    results = zip(op.run(*operands), op.outputs, strict=True)
    return [factor * value if var.inexact else value for value, var in results]


@lru_cache
def gamma_rounding(likelihood: Likelihood) -> Program | None:
    """Returns a program with the same inputs, which gives about the error of its gamma functions.

    It is cheap enough for every step. They cancel as a shape grows, as a Student t becomes normal,
    and their rounding error can then be larger than any real gain.
    """
    program, dtype = likelihood.program, likelihood.theta.dtype
    gammas = [op for op in program.ops if op.name in ("lgamma", "betaln")]
    gammas = [op for op in gammas if op.outputs[0] in likelihood.active]

    def error(op: Op, *shapes: jax.Array) -> jax.Array:
        least = reduce(jnp.minimum, map(abs, shapes))
        uses = 1 if op.outputs[0] in likelihood.per_row else likelihood.value.size
        return jnp.where(jnp.isfinite(least), least, 0).sum() * uses

    def run(*values: jax.Array) -> jax.Array:
        operands = iter(values)
        total = sum(error(op, *(next(operands) for _ in op.inputs)) for op in gammas)
        return jnp.asarray(_LOG_SHAPE * jnp.finfo(dtype).eps * total, dtype)

    shapes = (var for op in gammas for var in op.inputs)
    return program.then("summary", run, shapes, dtype) if gammas else None
