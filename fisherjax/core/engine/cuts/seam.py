"""The second cut: between the body, which does not depend on y, and the head, which does.

Only the head is integrated, so the body, with its solvers and networks, runs once for each row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.entrywise import ENTRYWISE, for_one_entry, with_own_tables
from fisherjax.core.engine.cuts.head import Head
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Op, Program, Var, total_size

_SMALL = 256  # entries of a value that is cheap enough to compute again at each node


@dataclass(frozen=True, eq=False)
class Seam:
    """The values that pass from `body` to whatever takes the expectation.

    The body's own value is only a summary of them, so that it can be cut and checked like any other
    likelihood.
    """

    body: Likelihood
    varying: tuple[Var, ...]  # those in which the score is taken
    fixed: tuple[Var, ...]
    locations: tuple[tuple[Var, int], ...] = ()  # y is measured from their sum, with these signs

    @property
    def size(self) -> int:
        return total_size(self.varying)


def generic_sum(value: jax.Array) -> jax.Array:
    """Returns a sum of the entries, with weights that have no relation that a model could share."""
    weights = 2 + jnp.cos(jnp.arange(value.size, dtype=value.dtype) ** 1.5)
    return jnp.sum(weights.reshape(value.shape) * value)


def _summary(count: int, *values: jax.Array) -> jax.Array:
    """Returns a sum that is finite unless a value is NaN, with derivatives in the first `count`."""
    finite = [jnp.where(jnp.isinf(v), 0, v) for v in values if jnp.issubdtype(v.dtype, jnp.inexact)]
    terms = [generic_sum(v.real + v.imag) * (i < count) for i, v in enumerate(finite)]
    return sum(terms, jnp.zeros(()))


def body_of(
    whole: Likelihood,
    inputs: Sequence[Var],
    summary: Callable[..., jax.Array],
    with_y: bool = False,
) -> Likelihood:
    """Returns what leads to `inputs`. Its value is their `summary`, or NaN for a wrong index."""
    program, value = whole.program, Var((), whole.theta.dtype)
    checks = (op.outputs[0] for op in program.ops if op.name == "outside")
    flags = [flag for flag in checks if with_y or flag not in whole.from_y]

    def run(*values: Any) -> list[jax.Array]:
        values = tuple(map(jnp.asarray, values))
        total = summary(*values[: len(inputs)])
        for flag in values[len(inputs) :]:
            total += jnp.where(flag.any(), jnp.nan, 0)
        return [total.astype(value.dtype)]

    skip = 0 if with_y else len(whole.responses)
    data = whole.data[skip:]
    ops = (*program.ops, Op("summary", run, (*inputs, *flags), (value,)))
    part = replace(program, ops=ops).part((whole.theta, *data, *whole.consts), [value])
    return Likelihood(part, whole.theta, data, whole.consts, whole.read[skip:], ())


@lru_cache
def split_at_y(whole: Likelihood, centred: bool, entrywise: bool) -> tuple[Seam, Head]:
    """Returns the seam and the head. The `extras` of `whole` end the fixed values.

    With `centred`, y ranges over the whole line. With `entrywise`, the head serves one entry of y.
    """
    whole = _without_body_checks(whole)
    if entrywise:
        whole = replace(whole, program=with_own_tables(whole.program, whole.from_y))
    whole, locations = _with_locations(whole) if centred else (whole, ())
    varying = _narrowest(whole, {var for var, _ in locations}, entrywise)
    part = whole.program.part((*varying, *whole.responses), [whole.value])
    reached = part.downstream(part.inputs)
    ops = tuple(op for op in part.ops if op.outputs[0] in reached)
    used = [*(var for op in ops for var in op.inputs), whole.value]
    fixed = tuple(
        dict.fromkeys(v for v in used if v not in reached and (v.constant is None or v.shape))
    )
    program = Program((*varying, *fixed, *whole.responses), ops, part.outputs)
    if entrywise:
        program = for_one_entry(program, len(whole.value.shape), whole.theta.dtype)
    inputs = (*varying, *fixed, *whole.extras)
    body = body_of(whole, inputs, partial(_summary, len(varying)))
    head = Head(program, len(varying), len(whole.responses), whole.modes(1))
    return Seam(body, varying, (*fixed, *whole.extras), locations), head


def _without_body_checks(whole: Likelihood) -> Likelihood:
    """Returns the function with only those checks of indices that come from y."""
    program = whole.program
    if not (poison := program.made_by(whole.value, "poison")):
        return whole
    value, *flags = poison.inputs
    if flags := [flag for flag in flags if flag in whole.from_y]:
        ops = (replace(op, inputs=(value, *flags)) if op is poison else op for op in program.ops)
        return replace(whole, program=replace(program, ops=tuple(ops)))
    return replace(whole, program=replace(program, outputs=(value,)))


def _with_locations(whole: Likelihood) -> tuple[Likelihood, tuple[tuple[Var, int], ...]]:
    """Returns the function with a variable of its own for each `mu` in `y - mu`, and those.

    The expectation is the same at `mu = 0`. There no digits are lost, and rows often coincide.
    """
    program, found, changed = whole.program, [], {}
    residual, orientation = whole.responses[0] if whole.responses else None, 1
    while residual is not None and len(uses := program.consumers.get(residual, set())) == 1:
        (op,) = uses
        others = [var for var in op.inputs if var not in whole.from_y]
        if op.name not in ("add", "sub") or not others or op.outputs[0].shape != residual.shape:
            break
        (location,), own = others, Var(others[0].shape, others[0].dtype)
        inputs = tuple(own if var is location else var for var in op.inputs)
        changed[op] = Op("copy", _finite_or_nan, (location,), (own,)), replace(op, inputs=inputs)
        found.append((own, orientation if op.name == "sub" else -orientation))
        orientation *= -1 if op.name == "sub" and op.inputs[0] is location else 1
        residual = op.outputs[0]
    ops = tuple(new for op in program.ops for new in changed.get(op, (op,)))
    return replace(whole, program=replace(program, ops=ops)), tuple(found)


def _finite_or_nan(value: Any) -> list[jax.Array]:
    return [value + 0 * value]


def _narrowest(whole: Likelihood, kept: set[Var], entrywise: bool) -> tuple[Var, ...]:
    """Returns the fewest values through which theta reaches the head by cheap steps.

    A Poisson head reads λ and log λ. Scores in those two would be large, and cancel.
    """
    program = whole.program.part(whole.program.inputs, [whole.value])
    active, from_y, suspects = whole.active, whole.from_y, set(whole.suspects)
    used = [var for op in program.ops if op.outputs[0] in from_y for var in op.inputs]
    front = dict.fromkeys(v for v in (*used, whole.value) if v in active and v not in from_y)

    def is_cheap(op: Op) -> bool:
        if entrywise:
            spreads = op.name == "broadcast_in_dim" and not op.inputs[0].shape
            return op.name in ENTRYWISE or spreads
        return not op.work and all(var.size <= _SMALL for var in (*op.inputs, *op.outputs))

    def width(variables: Sequence[Var]) -> float:
        if any(var.dtype.kind != "f" for var in variables):  # a score is taken in real values
            return np.inf
        return len(variables) if entrywise else total_size(variables)

    best = tuple(front)
    for op in reversed(program.ops):
        if front.keys().isdisjoint(op.outputs) or not kept.isdisjoint(op.outputs):
            continue
        if any(var.dtype.kind == "c" for var in op.outputs) or (
            is_cheap(op) and op not in suspects
        ):
            front = {var: None for var in front if var not in op.outputs}
            front |= dict.fromkeys(var for var in op.inputs if var in active)
            best = min(tuple(front), best, key=width)
    return best
