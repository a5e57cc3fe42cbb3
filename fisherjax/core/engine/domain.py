"""The edges of a density's domain, for a search that must stay inside them.

Beyond some edges the value is NaN, by itself or through `repairs`. Beyond others it is finite
again, and means nothing: `gammaln` is the logarithm of |Γ|, `norm.logpdf` sees only the square of
its scale, and `where(y, log(p), log1p(-p))` hides the outcome that was not observed. A function may
mean to use such a value, so these rows are only counted, and no step adds to them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.tracing.finiteness import faultiness
from fisherjax.core.tracing.jaxprs.flatten import rewrite_bodies
from fisherjax.core.tracing.likelihood import Likelihood, selects_failure
from fisherjax.core.tracing.primitives import ELEMENTWISE, LOOKUPS, MOVES, POLES
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.ranges import Range, nan_outside, range_of


class _Edge(NamedTuple):
    """`var` is meant to stay on one side of `end`."""

    var: Var
    end: Any  # a number, or another value


@lru_cache
def beyond_poles(likelihood: Likelihood) -> Program | None:
    """Returns a program with the same inputs, which gives True if the value rests on such a row."""
    program = likelihood.program
    marked = _marked(program, likelihood.active, likelihood.from_y, likelihood.theta.dtype)
    return None if marked is program else faultiness(marked, ())


def _marked(program: Program, active: set[Var], from_y: set[Var], dtype: np.dtype) -> Program:
    """Returns `program` with NaN beyond these edges, or itself if it has none."""
    from_theta, ops, changed = program.downstream(active), [], False

    def may_cross(edge: _Edge) -> bool:
        return edge.var in active and range_of(program, edge.var).lo < edge.end

    def in_body(body: Program, operands: Sequence[Var], _: dict[Var, Var]) -> Program:
        nonlocal changed
        given = [var for var, outer in zip(body.inputs, operands, strict=True) if outer in from_y]
        marked = _marked(body, body.active(body.inputs), body.downstream(given), dtype)
        changed |= marked is not body
        return marked

    for op in program.ops:
        edges = [_Edge(var, 0) for var in op.inputs if op.name in ("lgamma", "betaln")]
        if op.name == "log":
            edges = [_Edge(var, 0) for var in _squared(program, op.inputs[0]) if var not in from_y]
        if _chooses_by_y(op, from_y - from_theta):
            edges = [edge for var in op.inputs for edge in _logarithms(program, var)]
            edges = [edge for edge in edges if edge.var not in from_y]
        if edges := list(dict.fromkeys(filter(may_cross, edges))):
            own, changed = Var(op.outputs[0].shape, op.outputs[0].dtype), True
            run = partial(_if_inside, [edge.end for edge in edges])
            mark = Op("mark", run, (own, *(edge.var for edge in edges)), op.outputs)
            ops += [replace(op, outputs=(own,)), mark]
        elif op.contains & {"lgamma", "betaln", "log"} and active & set(op.inputs):
            ops.append(rewrite_bodies(op, dtype, in_body))
        else:
            ops.append(op)
    return replace(program, ops=tuple(ops)) if changed else program


def _squared(program: Program, var: Var) -> list[Var]:
    """Returns the values whose squares are factors of `var`."""
    op = program.made_by(var, "mul", "square", "integer_pow")
    if op is None or op.params.get("y", 2) != 2:
        return []
    if len(set(op.inputs)) == 1:
        return [op.inputs[0]]
    return [found for factor in op.inputs for found in _squared(program, factor)]


def _chooses_by_y(op: Op, responses: set[Var]) -> bool:
    """Whether `op` keeps or drops its other operands according to the response alone."""
    if op.name == "select_n":
        return op.inputs[0] in responses
    drops = op.name in LOOKUPS or (op.name == "custom_jvp_call" and "select_n" in op.contains)
    return drops and len(op.outputs) == 1 and not responses.isdisjoint(op.inputs[1:])


def _logarithms(program: Program, var: Var, depth: int = 4) -> list[_Edge]:
    """Returns the edges of the logarithms that lead to `var` through plain arithmetic."""
    op = program.made_by(var, *(ELEMENTWISE | MOVES) - {"select_n"}) if depth else None
    if op is None:
        return []
    if op.name in ("log", "log1p"):
        return [_Edge(op.inputs[0], POLES[op.name])]
    return [edge for each in op.inputs for edge in _logarithms(program, each, depth - 1)]


def _if_inside(ends: list[float], value: jax.Array, *tested: jax.Array) -> list[jax.Array]:
    for end, each in zip(ends, tested, strict=True):
        least = each if each.shape == value.shape else each.min()
        value = nan_outside(Range(end), jnp.where(jnp.isnan(least), -jnp.inf, least), value)
    return [value]


def has_open_edges(likelihood: Likelihood) -> bool:
    """Whether a row's value may still be rising at an edge, as for a count of 0."""
    ops = (op for op in likelihood.program.ops if op.name not in ("log", "log1p"))
    return any(edge.var in likelihood.per_row for op in ops for edge in _edges(likelihood, op))


@lru_cache
def barrier(likelihood: Likelihood) -> Likelihood | None:
    """Returns Σ log(distance to an edge) as a function with the same inputs, if there are edges."""
    program = likelihood.program
    edges = list(dict.fromkeys(edge for op in program.ops for edge in _edges(likelihood, op)))
    if not edges:
        return None
    operands = tuple(dict.fromkeys(v for edge in edges for v in edge if isinstance(v, Var)))

    def run(*values: jax.Array) -> jax.Array:
        known: dict[Any, Any] = dict(zip(operands, values, strict=True))
        gaps = [known[var] - known.get(end, end) for var, end in edges]
        # A gap that is 0 or NaN here is so for any parameters, or is not used.
        return sum(jnp.log(jnp.where(abs(v) > 0, abs(v), 1)).sum() for v in gaps) * jnp.ones(())

    whole = program.then("summary", run, operands, likelihood.theta.dtype)
    return replace(likelihood, program=whole.part(program.inputs, whole.outputs), extras=())


def _edges(likelihood: Likelihood, op: Op) -> list[_Edge]:
    """Returns the edges at which `op` stops being finite, if the parameters can reach them."""
    program, active = likelihood.program, likelihood.active
    if op.name in ("lt", "le", "gt", "ge") and selects_failure(program, op):
        return [_Edge(*op.inputs)] if active & set(op.inputs) else []
    if not op.inputs or (var := op.inputs[-1]) not in active:
        return []
    if op.name == "confine":
        return [_Edge(var, end) for end in op.params["domain"] if abs(end) < jnp.inf]
    is_open = op.name in POLES and (len(op.inputs) == 1 or op.inputs[0] not in active)
    may_cross = is_open and range_of(program, var).lo < POLES[op.name]
    return [_Edge(var, POLES[op.name])] if may_cross else []
