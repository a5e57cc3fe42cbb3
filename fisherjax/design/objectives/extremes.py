"""Maxima and minima with rounded corners, so that Newton's method can find where they meet."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fisherjax.core.tracing.program import Op, Program, Var

_SIGNS = {"max": 1, "reduce_max": 1, "min": -1, "reduce_min": -1}


def softened(program: Program, active: set[Var]) -> Program:
    """Returns the program with a last input for the relative width of its corners, or 0.

    A maximum is never raised, so a convex loss is bounded from below.
    """
    soft = Var((), program.outputs[0].dtype)
    moving = program.part([*program.inputs, *(set(program.producer) - active)], program.outputs)
    corners = {op for op in moving.ops if op.name in _SIGNS}
    ops = tuple(
        replace(op, run=partial(_soft, op), inputs=(soft, *op.inputs)) if op in corners else op
        for op in program.ops
    )
    return Program((*program.inputs, soft), ops, program.outputs)


def _soft(op: Op, soft: jax.Array, *values: jax.Array) -> list[jax.Array]:
    (hard,), sign, axes = op.run(*values), _SIGNS[op.name], tuple(op.params.get("axes", (0,)))
    v = values[0] if len(values) == 1 else jnp.stack(jnp.broadcast_arrays(*values))
    finite = jnp.isfinite(v)
    width = soft * jnp.abs(jnp.where(finite, v, 0)).mean(axes, keepdims=True)
    rounds = (width > 0) & finite.all(axes, keepdims=True)
    width, v = jnp.where(rounds, width, 1), jnp.where(rounds, v, 0)
    top = jax.lax.stop_gradient((sign * v).max(axes, keepdims=True))
    rounded = top + width * jnp.log(jnp.exp((sign * v - top) / width).mean(axes, keepdims=True))
    return [jnp.where(rounds.squeeze(axes), sign * rounded.squeeze(axes), hard)]
