"""The parameters that place a kink among the rows, such as a breakpoint, and where the rows lie."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp

from fisherjax.core.engine.passes import Columns
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import COMPARISONS
from fisherjax.core.tracing.program import Op
from fisherjax.core.tracing.switches import switches

_MOST_PARAMETERS = 64
_SHARED = 2  # parameters that place one kink. With more, it is a floor under a whole predictor
_SIMPLE = COMPARISONS | {"max", "min", "abs", "sign"}


@lru_cache
def row_switches(likelihood: Likelihood) -> tuple[Op, ...]:
    """Returns the switches that each row meets where its one operand is 0, or its two are equal."""
    if likelihood.theta.size > _MOST_PARAMETERS:
        return ()
    return tuple(
        op
        for op in switches(likelihood)
        if op.outputs[0] in likelihood.per_row
        and (op.name in _SIMPLE or (op.name == "custom_jvp_call" and "max" in op.contains))
        and len(op.inputs) <= 2
        and all(var.dtype.kind == "f" for var in op.inputs)
    )


@jit(0, brief=True)
def knots(
    likelihood: Likelihood, theta: Array, consts: Sequence[Array], sample: Columns
) -> tuple[jax.Array, jax.Array]:
    """Returns for each parameter the share of the rows below its kink, and their quartiles.

    Those are the values of the parameter, to first order, at which a half, a quarter and three
    quarters are. All are NaN for a parameter that places no kink.
    """
    program, ops = likelihood.program, row_switches(likelihood)
    parts = [program.part(program.inputs, op.inputs) for op in ops]

    def margins(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        def of_row(row: Sequence[Array]) -> jax.Array:
            operands = (part(theta, *row, *consts) for part in parts)
            return jnp.concatenate([(a - sum(rest)).ravel() for a, *rest in operands])

        return (jax.vmap(of_row, axis_size=len(sample.weights))(sample.data).ravel(),) * 2

    slopes, gaps = jax.jacfwd(margins, has_aux=True)(theta)
    places = (slopes != 0) & ((slopes != 0).sum(axis=1, keepdims=True) <= _SHARED)
    crossings = jnp.where(places, theta - gaps[:, None] / slopes, jnp.nan)
    quartiles = jnp.nanquantile(crossings, jnp.array([0.5, 0.25, 0.75], theta.dtype), axis=0)
    share = (crossings < theta).sum(axis=0) / jnp.isfinite(crossings).sum(axis=0)
    return jnp.where(quartiles[1] < quartiles[2], share, jnp.nan).astype(theta.dtype), quartiles
