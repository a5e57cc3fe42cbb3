"""A function of an array, as the function that it applies to each entry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax.scipy import special

from fisherjax.engine.primitives import COMPARISONS, ELEMENTWISE
from fisherjax.engine.program import Op, Program, Var
from fisherjax.errors import ModelError

ENTRYWISE = ELEMENTWISE | COMPARISONS | {
    *("and", "or", "not", "xor", "floor", "ceil", "round", "rem", "is_finite", "stop_gradient"),
    *("bessel_i0e", "bessel_i1e", "regularized_incomplete_beta"),
}  # fmt: skip

# What was traced for one shape, and has to be called again for another.
_RETRACED: dict[str, Callable[..., Any]] = {
    "xlogy": special.xlogy,
    "xlog1py": special.xlog1py,
    "logit": special.logit,
    "broadcast_in_dim": lambda value: value,
}


def for_one_entry(program: Program) -> Program:
    """`program` on scalars. Its inputs must broadcast to the shape of its result."""
    scalars: dict[Var, Var] = {}

    def scalar(var: Var) -> Var:
        return scalars.setdefault(var, Var((), var.dtype)) if var.shape else var

    def on_scalars(op: Op) -> Op:
        if op.name not in ENTRYWISE and (op.name != "broadcast_in_dim" or op.inputs[0].shape):
            raise ModelError(
                f"With support.independent, each term must follow from its own entry of y by "
                f"arithmetic, but y passes through {op.name}. Return the terms without summing "
                "them. Use jnp.logaddexp for a mixture and jnp.where for a choice, or pass each "
                "entry as a row with a plain support."
            )
        run = op.run if op.name not in _RETRACED else lambda *v: [_RETRACED[op.name](*v)]
        inputs, outputs = tuple(map(scalar, op.inputs)), tuple(map(scalar, op.outputs))
        return replace(op, run=run, inputs=inputs, outputs=outputs)

    ops = tuple(map(on_scalars, program.ops))
    return Program(tuple(map(scalar, program.inputs)), ops, tuple(map(scalar, program.outputs)))
