"""Rewrites that keep a function's values and correct JAX's derivatives of it."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.engine.branches import guard
from fisherjax.engine.indices import check_indices, from_data
from fisherjax.engine.jaxprs import rewrite_bodies
from fisherjax.engine.program import Op, Program, Var
from fisherjax.engine.rules import RULES


def repair(
    program: Program, parameters: Iterable[Var], data: Sequence[Var], dtype: np.dtype
) -> Program:
    """Break ties consistently, replace poor rules, and check indices, inside control flow too."""
    active, tainted = program.active(parameters), from_data(program, data)
    age = {var: i for i, var in enumerate([*program.inputs, *program.producer])}

    def repair_body(body: Program, operands: Sequence[Var]) -> Program:
        rows = [var for var, given in zip(body.inputs, operands, strict=True) if given in tainted]
        # Any carry may come to depend on the parameters.
        return guard(repair(body, body.inputs, rows, dtype), body.inputs)

    def repaired(op: Op) -> Op:
        if op.name in ("max", "min") and op.outputs[0] in active:
            operands = sorted(op.inputs, key=lambda var: (var not in active, age.get(var, 0)))
            run = partial(_extreme, op.name == "max")
            return dataclasses.replace(op, run=run, inputs=tuple(operands))
        if op.name in RULES and op.outputs[0].dtype.kind == "f":
            return dataclasses.replace(op, run=lambda *operands: [RULES[op.name](*operands)])
        return rewrite_bodies(op, dtype, repair_body)

    ops = tuple(map(repaired, program.ops))
    return check_indices(dataclasses.replace(program, ops=ops), data)


def _extreme(larger: bool, a: Any, b: Any) -> list[jax.Array]:
    """`max` or `min`, differentiated at a tie as if `a` were just above `b`, as `abs` is at 0.

    JAX averages the two sides instead, which is wrong for smooth functions that are written in
    pieces: `betaln(a, b)` at a = b, or `max(z, 0) + log1p(exp(-abs(z)))` at 0.
    """
    return [jnp.where((a >= b if larger else a < b) | jnp.isnan(a), a, b)]
