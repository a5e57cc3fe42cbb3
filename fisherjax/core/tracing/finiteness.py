"""Whether a row's value is finite and its data are free of NaN, for less than the value costs."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp

from fisherjax.core.tracing.primitives import KEEPS_NAN
from fisherjax.core.tracing.program import Program, Var

# Finite exactly where the operation is. Derivatives seldom need these values themselves.
_STAND_INS: dict[str, Callable[..., jax.Array]] = {
    "log": lambda v: jnp.where(v > 0, v * 0, jnp.nan),
    "log1p": lambda v: jnp.where(v > -1, v * 0, jnp.nan),
    "lgamma": lambda v: jnp.where((v > 0) | (v != jnp.floor(v)), v * 0, jnp.nan),
    "logaddexp": lambda a, b: jnp.maximum(a, b) * 0,
    "log_ndtr": lambda z: jnp.minimum(z, 0) ** 2 * 0,
}
# Finite exactly if the operands that they use are, overflow apart.
_TRANSPARENT = ("add", "sub", "neg", "mul", "reduce_sum", "select_n", "reshape", "poison", "mark")


def faultiness(program: Program, data: Sequence[Var]) -> Program:
    """Returns a program with the same inputs, which gives True if the value cannot be used."""
    (value,) = program.outputs
    last = {value}  # values of which only the finiteness matters
    ops = []
    for op in reversed(program.ops):
        if op.outputs[0] in last and op.outputs[0].dtype.kind == "f":
            if op.name in _STAND_INS:
                op = dataclasses.replace(op, run=lambda *v, f=_STAND_INS[op.name]: [f(*v)])
            elif op.name in _TRANSPARENT:
                last.update(var for var in op.inputs if program.consumers[var] == {op})
        ops.append(op)
    cheaper = dataclasses.replace(program, ops=tuple(reversed(ops)))
    return cheaper.then("faulty", _faulty, (value, *_nan_witnesses(program, data)), bool)


def _faulty(value: jax.Array, *witnesses: jax.Array) -> jax.Array:
    return reduce(or_, (jnp.isnan(w).any() for w in witnesses), ~jnp.isfinite(value).all())


def _nan_witnesses(program: Program, data: Sequence[Var]) -> list[Var]:
    """Returns values of which one is NaN if the data hold a NaN that the result hides.

    Scanning a wide `x` would cost a third of a logit's time, and `x @ beta` tells as much.
    """
    witnesses = []
    for leaf in (var for var in data if var.inexact):
        reached = program.downstream([leaf], lambda op, var: op.name in KEEPS_NAN and var.inexact)
        if program.outputs[0] not in reached:
            uses = (op for op in program.ops if leaf in op.inputs)
            products = (op.outputs[0] for op in uses if op.name == "dot_general")
            witnesses.append(next((var for var in products if 0 < var.size < leaf.size), leaf))
    return witnesses
