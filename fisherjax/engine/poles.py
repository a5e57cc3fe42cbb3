"""Shapes and scales below zero, where JAX's densities are finite again, and mean nothing.

`gammaln` is the logarithm of |Γ|, and `norm.logpdf` sees only the square of its scale. So a long
step of an optimiser can cross the pole at zero without noticing.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.engine.finiteness import faultiness
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.program import Op, Program, Var


@lru_cache(maxsize=128)
def beyond_poles(likelihood: Likelihood) -> Program | None:
    """A program with the same inputs, which gives True if the value rests on such a number."""
    program, ops = likelihood.program, []

    def may_turn(var: Var) -> bool:
        return var in likelihood.active and not program.made_by(var, "exp", "logistic")

    for op in program.ops:
        positive = op.inputs if op.name in ("lgamma", "betaln") else ()
        if op.name == "log":
            positive = tuple(
                v for v in _squared(program, op.inputs[0]) if v not in likelihood.from_y
            )
        if positive := tuple(filter(may_turn, positive)):
            first = Var(op.outputs[0].shape, op.inputs[0].dtype)
            ops.append(Op("positive", _if_positive, (op.inputs[0], *positive), (first,)))
            op = replace(op, inputs=(first, *op.inputs[1:]))
        ops.append(op)
    return faultiness(replace(program, ops=tuple(ops)), ()) if len(ops) > len(program.ops) else None


def _squared(program: Program, var: Var) -> list[Var]:
    """The values whose squares are factors of `var`."""
    op = program.made_by(var, "mul", "square", "integer_pow")
    if op is None or op.params.get("y", 2) != 2:
        return []
    if len(set(op.inputs)) == 1:
        return [op.inputs[0]]
    return [found for factor in op.inputs for found in _squared(program, factor)]


def _if_positive(value: Any, *tested: Any) -> list[jax.Array]:
    return [sum((jnp.where(v > 0, 0, jnp.nan).astype(value.dtype) for v in tested), value)]
