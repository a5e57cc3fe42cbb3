"""Rows that lie exactly on a boundary between the pieces of a function.

Anywhere else, JAX differentiates the piece that applies, and is right unless that piece is a narrow
special case.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from operator import or_

import jax
import jax.numpy as jnp

from fisherjax.core.tracing.jaxprs.flatten import branches_of
from fisherjax.core.tracing.primitives import INCOMPLETE, MARKS, PIECEWISE, SMOOTH
from fisherjax.core.tracing.program import Op, Program
from fisherjax.core.tracing.special_cases import Band, is_in_band

_ON_BOUNDARY: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys(("abs", "sign"), lambda v: v == 0),
    **dict.fromkeys(("max", "min", "lt", "le", "gt", "ge", "eq", "ne"), jnp.equal),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), lambda v: v == jnp.floor(v)),
    **dict.fromkeys(INCOMPLETE, lambda *at: reduce(or_, (v == 0 for v in at), at[-1] == 1)),
}
_EXTREMES: dict[str, Callable[..., jax.Array]] = {
    "argmax": jnp.max,
    "reduce_max": jnp.max,
    "argmin": jnp.min,
    "reduce_min": jnp.min,
}


def ties(program: Program, suspects: Sequence[Op], bands: Sequence[Band]) -> Program:
    """Returns a program with the same inputs, which is True if the derivatives need a check.

    That is always, unless each suspect `has_boundary`.
    """
    if not all(map(has_boundary, suspects)):
        return program.then("ties", lambda: jnp.asarray(True), (), bool)
    operands = chain(*(op.inputs for op in suspects), *(band[:2] for band in bands))
    return program.then("ties", partial(_any_tie, suspects, bands), operands, bool)


def has_boundary(op: Op) -> bool:
    """Whether `op` is a simple switch, whose operands show if they lie between its pieces."""
    if op.name == "cond" and op.contains <= SMOOTH | PIECEWISE - MARKS - {"stop_gradient"}:
        return all(all(map(has_boundary, _switches(body))) for body in branches_of(op))
    return op.name in _ON_BOUNDARY or op.name in _EXTREMES


def _switches(body: Program) -> list[Op]:
    moving = body.active(body.inputs)
    return [
        op
        for op in body.ops
        if not moving.isdisjoint(op.inputs)
        and (not op.names <= SMOOTH or not op.outputs[0].inexact)
        and op.name != "is_finite"
        and not (op.name == "ne" and op.inputs[0] is op.inputs[1])  # isnan
    ]


def _any_tie(switches: Sequence[Op], bands: Sequence[Band], *values: jax.Array) -> jax.Array:
    operands = iter(values)
    found = [_is_on_boundary(op, *(next(operands) for _ in op.inputs)) for op in switches]
    found += [is_in_band(band, next(operands), next(operands)) for band in bands]
    return reduce(or_, map(jnp.any, found), jnp.asarray(False))


def _is_on_boundary(op: Op, *operands: jax.Array) -> jax.Array:
    if op.name == "cond":
        tests = [ties(body, _switches(body), ()) for body in branches_of(op)]
        return jax.lax.switch(operands[0], tests, *map(jnp.asarray, operands[1:]))[0]
    if op.name in _EXTREMES:
        (values,), axes = operands, tuple(op.params["axes"])
        return jnp.sum(values == _EXTREMES[op.name](values, axes, keepdims=True), axes) > 1
    return _ON_BOUNDARY[op.name](*operands)
