"""Which switches of a function, such as `abs` and comparisons, hide information from a Hessian.

Take a switch whose position does not depend on y, and whose result goes on to meet y: the bend of a
broken line, a knot of `interp`, a ReLU. The score jumps there by a multiple of the score of a mean,
and that has mean zero. So on average the Hessian misses nothing. Here such a switch is a *bend*.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import jax

from fisherjax.core.runtime.arrays import replaced
from fisherjax.core.tracing.likelihood import Likelihood, is_guard
from fisherjax.core.tracing.primitives import INCOMPLETE, MOVES, PIECEWISE, SMOOTH, SUMS
from fisherjax.core.tracing.program import Op, Program, Var, iterates

_PRODUCTS = ("mul", "div", "dot_general")


@lru_cache
def switches(likelihood: Likelihood) -> tuple[Op, ...]:
    """Returns the operations at which the function may have a kink or a jump."""
    producer = likelihood.program.producer
    found = (op for op in likelihood.suspects if not iterates(op) and op.name not in INCOMPLETE)
    return tuple(producer[op.outputs[0]] for op in found)


@lru_cache
def bends(likelihood: Likelihood) -> tuple[Op, ...]:
    """Returns the switches whose jumps in the score are sure to have mean zero."""
    return tuple(
        op
        for op in switches(likelihood)
        if likelihood.from_y.isdisjoint(op.inputs) and _meets_y(likelihood, op)
    )


def may_bend(likelihood: Likelihood) -> bool:
    """Whether some switch may be a bend. One that depends on a lone response is not."""
    has_one_response = sum(var.size for var in likelihood.responses) == 1
    return any(
        op.outputs[0] not in likelihood.from_y or op.contains or not has_one_response
        for op in switches(likelihood)
    )


def _meets_y(likelihood: Likelihood, switch: Op) -> bool:
    """Whether the slope of the value in the result of `switch` depends on y, unlike a penalty."""
    program, from_y = likelihood.program, likelihood.from_y
    reached = program.downstream(switch.outputs)

    def meets(op: Op) -> bool:
        if op.name in SUMS | MOVES | {"poison"} or is_guard(program, op):
            return False
        carriers = [var for var in op.inputs if var in reached]
        is_linear = op.name in _PRODUCTS and carriers == [op.inputs[0]]
        is_linear |= op.name in ("mul", "dot_general") and len(carriers) == 1
        return any(var in from_y for var in op.inputs if not (is_linear and var in carriers))

    return any(meets(op) for op in program.ops if not reached.isdisjoint(op.inputs))


@lru_cache
def without_bends(likelihood: Likelihood) -> Likelihood:
    """Returns the function in which, under `Likelihood.near`, each bend stays on its side."""
    held = {op for op in bends(likelihood) if _is_plain(op)}
    if not held:
        return likelihood
    ops: list[Op] = []
    for op in likelihood.program.ops:
        if op in held:
            moving = [i for i, var in enumerate(op.inputs) if var in likelihood.active]
            stops = [_stop(op.inputs[i]) for i in moving]
            inputs = (*op.inputs, *(stop.outputs[0] for stop in stops))
            ops += [*stops, Op("tangent", partial(_tangent, op, moving), inputs, op.outputs)]
        else:
            ops.append(op)
    program = likelihood.program
    return replace(likelihood, program=Program(program.inputs, tuple(ops), program.outputs))


def _is_plain(op: Op) -> bool:
    """Whether `op` has a forward derivative, or needs none."""
    known = SMOOTH | PIECEWISE | {"custom_jvp_call"}
    return op.names <= known or not any(var.inexact for var in op.outputs)


def _stop(var: Var) -> Op:
    return Op(
        "stop_gradient", lambda v: [jax.lax.stop_gradient(v)], (var,), (Var(var.shape, var.dtype),)
    )


def _tangent(op: Op, moving: list[int], *values: jax.Array) -> list[jax.Array]:
    """Returns the linear continuation of `op` from the stopped copies of its `moving` operands."""
    operands, stopped = values[: len(op.inputs)], values[len(op.inputs) :]

    def run(*moved: jax.Array) -> Sequence[jax.Array]:
        return op.run(*replaced(operands, moving, moved))

    if not any(var.inexact for var in op.outputs):
        return list(run(*stopped))
    steps = tuple(operands[i] - at for i, at in zip(moving, stopped, strict=True))
    results = zip(*jax.jvp(run, stopped, steps), op.outputs, strict=True)
    return [value + change if var.inexact else value for value, change, var in results]
