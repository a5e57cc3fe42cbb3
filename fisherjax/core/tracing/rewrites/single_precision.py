"""Comparisons of narrow floats with Python numbers, decided as NumPy and JAX decide them.

A float32 0.7 equals the number 0.7 there. Once it is widened, it is less.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.tracing.primitives import COMPARISONS
from fisherjax.core.tracing.program import Op, Program, Var

type Widths = Mapping[Var, np.dtype]  # the types of floats before they were widened

_STEPS = COMPARISONS | {"floor", "ceil", "round", "sign", "rem"}


def _is_step(op: Op) -> bool:
    truncates = op.name == "convert_element_type" and not op.outputs[0].inexact
    return truncates or not _STEPS.isdisjoint(op.names)


def has_steps(program: Program, columns: Iterable[Var]) -> bool:
    """Whether the type that these columns had can matter at all."""
    reached = program.downstream(columns)
    return any(_is_step(op) and not reached.isdisjoint(op.inputs) for op in program.ops)


def _narrow_values(program: Program, columns: Widths, wide: set[Var]) -> Widths:
    """Returns the type of each float that follows from narrow `columns`, and is not `wide`."""
    found = dict(columns)
    for op in program.ops:
        if kinds := [found[var] for var in op.inputs if var in found]:
            floats = (var for var in op.outputs if var.dtype.kind == "f" and var not in wide)
            found |= dict.fromkeys(floats, jnp.result_type(*kinds))
    return found


def decide_narrowly(program: Program, columns: Widths, others: set[Var]) -> tuple[Program, Widths]:
    """Returns the function in which each step of narrow `columns` is taken in their own type.

    With it come the types of all narrow values.
    `others` are the floats that are wide in their own right: parameters, columns and arrays.
    """
    if not columns:
        return program, {}
    wide = program.downstream(others, lambda _, var: var.inexact)
    narrow = _narrow_values(program, columns, wide)
    ops: list[Op] = []
    copies: dict[tuple[Var, np.dtype], Var] = {}

    def rounded(var: Var, dtype: np.dtype) -> Var:
        """Returns `var` as it is if each operation that leads to it is rounded to `dtype`."""
        if var.dtype.kind != "f" or var in columns:
            return var
        if (var, dtype) not in copies:
            exact, op = var, program.producer.get(var)
            if op and len(op.outputs) == 1 and not op.work:
                inputs, exact = (
                    tuple(rounded(v, dtype) for v in op.inputs),
                    Var(var.shape, var.dtype),
                )
                ops.append(replace(op, inputs=inputs, outputs=(exact,)))
            copies[var, dtype] = Var(var.shape, var.dtype)
            ops.append(Op("copy", partial(_round, dtype), (exact,), (copies[var, dtype],)))
        return copies[var, dtype]

    for op in program.ops:
        kinds = [narrow[var] for var in op.inputs if var in narrow]
        if _is_step(op) and not op.contains and kinds and wide.isdisjoint(op.inputs):
            op = replace(op, inputs=tuple(rounded(v, jnp.result_type(*kinds)) for v in op.inputs))
        ops.append(op)
    return replace(program, ops=tuple(ops)), narrow


def _round(dtype: np.dtype, value: jax.Array) -> list[jax.Array]:
    """Returns `value` rounded to `dtype`. XLA may drop a conversion there and back."""
    info = jnp.finfo(dtype)
    return [jax.lax.reduce_precision(value, info.nexp, info.nmant)]
