"""`logsumexp(a, b=b)` with a derivative in a weight that is 0.

JAX replaces the exponent of such a term by -inf, which keeps the value and loses the slope in b.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fisherjax.core.runtime.internals import LOGSUMEXP, RULED_BODY
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.jaxprs.flatten import flatten
from fisherjax.core.tracing.primitives import SPREADS
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.reversal import moves


def with_zero_weights(program: Program, dtype: np.dtype) -> Program:
    """Returns `program` with each term b exp(a - shift) of a `logsumexp` as one operation."""

    def restored(op: Op) -> Op:
        if op.name == "mul" and (operands := _masked_term(program, op)):
            return Op("weighted_exp", _term, operands, op.outputs)
        if op.name == LOGSUMEXP and len(op.inputs) > 1:
            body = flatten(op.params[RULED_BODY], dtype)
            weighted = with_zero_weights(body, dtype)
            return op if weighted.ops == body.ops else replace(op, run=weighted)
        return op

    return replace(program, ops=tuple(map(restored, program.ops)))


def _masked_term(program: Program, product: Op) -> tuple[Var, Var, Var] | None:
    """Returns a, shift and b, if `product` is exp(where(b != 0, a, -inf) - shift) * b."""

    def source(var: Var) -> Var:
        return program.origin(var, *SPREADS, "transpose")

    def equals(var: Var, number: float) -> bool:
        return source(var).constant is not None and bool(np.all(source(var).constant == number))

    power, b = product.inputs
    exp = program.made_by(power, "exp")
    shifted = exp and program.made_by(exp.inputs[0], "sub")
    masked = shifted and program.made_by(shifted.inputs[0], "select_n")
    test = masked and program.made_by(source(masked.inputs[0]), "ne")
    if not (shifted and masked and test) or b.dtype.kind != "f":
        return None
    tests_weight = source(test.inputs[0]) is source(b) and equals(test.inputs[1], 0)
    if tests_weight and equals(masked.inputs[1], -np.inf):
        return masked.inputs[2], shifted.inputs[1], b
    return None


def _term(a: Array, shift: Array, b: Array) -> list[Array]:
    """Returns b exp(a - shift), or 0 if a weight of 0 hides an exponent that is not finite."""
    return [_scaled_exp(jnp.where((b != 0) | jnp.isfinite(a), a - shift, -jnp.inf), b)]


@jax.custom_jvp
def _scaled_exp(z: Array, b: Array) -> Array:
    """Returns b exp(z), which is 0 at b = 0 even if exp(z) overflows."""
    return jnp.where(jnp.isinf(power := jnp.exp(z)) & (b == 0), 0, power) * b


@lenient
def _scaled_exp_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    value = _scaled_exp(*primals)
    rates = zip((value, jnp.exp(primals[0])), tangents, strict=True)
    return value, sum((rate * step for rate, step in rates if moves(step)), jnp.zeros_like(value))


_scaled_exp.defjvp(_scaled_exp_jvp, symbolic_zeros=True)
