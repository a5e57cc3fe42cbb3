"""Rewrites that keep a function's values and correct JAX's derivatives of it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from fisherjax.engine.branches import guard
from fisherjax.engine.indices import check_indices, from_data
from fisherjax.engine.jaxprs import rewrite_bodies
from fisherjax.engine.program import Op, Program, Var


def repair(
    program: Program, parameters: Iterable[Var], data: Sequence[Var], dtype: np.dtype
) -> Program:
    """Break ties consistently, replace two rules, and check indices, inside control flow too."""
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
        if op.name == "log_ndtr" and len(op.inputs) == 1:
            return dataclasses.replace(op, run=lambda z: [_log_ndtr(z)])
        if op.name == "betaln":
            return dataclasses.replace(op, run=lambda a, b: [_betaln(a, b)])
        return rewrite_bodies(op, dtype, repair_body)

    ops = tuple(map(repaired, program.ops))
    return check_indices(dataclasses.replace(program, ops=ops), data)


def _extreme(larger: bool, a: Any, b: Any) -> list[jax.Array]:
    """`max` or `min`, differentiated at a tie as if `a` were just above `b`, as `abs` is at 0.

    JAX averages the two sides instead, which is wrong for smooth functions that are written in
    pieces: `betaln(a, b)` at a = b, or `max(z, 0) + log1p(exp(-abs(z)))` at 0.
    """
    return [jnp.where((a >= b if larger else a < b) | jnp.isnan(a), a, b)]


@jax.custom_jvp
def _log_ndtr(z: jax.Array) -> jax.Array:
    return special.log_ndtr(z)


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """φ/Φ. Far in the lower tail the logarithms cancel, so use Laplace's continued fraction."""
    (z,), (dz,) = primals, tangents
    value, far = _log_ndtr(z), z < -15
    ratio = u = jnp.where(far, -z, 15)
    for k in range(8, 0, -1):
        ratio = u + k / ratio
    near = jnp.exp(jnp.where(far, 0, -(z * z + math.log(2 * math.pi)) / 2 - value))
    return value, jnp.where(far, ratio, near) * dz


@jax.custom_jvp
def _betaln(a: jax.Array, b: jax.Array) -> jax.Array:
    return special.betaln(a, b)


@_betaln.defjvp
def _betaln_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX 0.12 differentiates 600 operations instead, and takes seconds to compile them."""
    (a, b), (da, db) = primals, tangents
    both = special.digamma(a + b)
    return _betaln(a, b), (special.digamma(a) - both) * da + (special.digamma(b) - both) * db
