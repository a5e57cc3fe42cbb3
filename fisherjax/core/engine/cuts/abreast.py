"""A function of small arrays for many cases at once, with the cases on the last axis.

`vmap` moves that axis first, and leaves XLA innermost loops of two or three entries.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.internals import LOGSUMEXP
from fisherjax.core.tracing.jaxprs.flatten import body_of_call
from fisherjax.core.tracing.program import Op, Program

_SHORT = 12  # terms, up to which a sum is written out
_REDUCTIONS = {"reduce_sum": jnp.add, "reduce_max": jnp.maximum}


def abreast(program: Program, shared: Sequence[Any], own: Sequence[Any]) -> list[jax.Array]:
    """Returns `program(*shared, *own)`, where the results and `own` have that further axis."""
    env = dict(zip(program.inputs, (*shared, *own), strict=True))
    varying, count = program.downstream(program.inputs[len(shared) :]), own[0].shape[-1]
    for op in program.ops:
        operands = [env.get(var, var.constant) for var in op.inputs]
        if varying.isdisjoint(op.inputs):
            results = op.run(*operands)
        elif op.name == LOGSUMEXP and len(operands) == 1:
            body = body_of_call(op, op.outputs[0].dtype)
            assert body is not None
            results = abreast(body, (), operands)
        else:
            axes = [-1 if var in varying else None for var in op.inputs]
            results = jax.vmap(_written_out(op), axes, -1)(*operands)
        env.update(zip(op.outputs, results, strict=True))
    return [
        env[var]
        if var in varying
        else jnp.broadcast_to(
            jnp.asarray(env.get(var, var.constant))[..., None], (*var.shape, count)
        )
        for var in program.outputs
    ]


def _written_out(op: Op) -> Callable[..., Sequence[jax.Array]]:
    """Returns `op.run`, with a short sum as terms that XLA fuses and vectorises."""
    if op.name in _REDUCTIONS and len(axes := op.params["axes"]) == 1:
        if 0 < op.inputs[0].shape[axes[0]] <= _SHORT:
            return lambda v: [reduce(_REDUCTIONS[op.name], jnp.unstack(v, axis=axes[0]))]
    elif op.name == "dot_general" and all(v.dtype == op.outputs[0].dtype for v in op.inputs):
        (left, right), (batch, _) = op.params["dimension_numbers"]
        if len(left) == 1 and not batch and 0 < op.inputs[0].shape[left[0]] <= _SHORT:
            return partial(_product, left[0], right[0])
    return op.run


def _product(left: int, right: int, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    pairs = zip(jnp.unstack(a, axis=left), jnp.unstack(b, axis=right), strict=True)
    return [reduce(jnp.add, (u.reshape(u.shape + (1,) * v.ndim) * v for u, v in pairs))]
