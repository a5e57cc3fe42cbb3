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

from fisherjax.core.tracing.primitives import INCOMPLETE
from fisherjax.core.tracing.program import Op, Program
from fisherjax.core.tracing.special_cases import Band, is_in_band

_ON_BOUNDARY: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys(("abs", "sign"), lambda v: v == 0),
    **dict.fromkeys(("max", "min", "lt", "le", "gt", "ge", "eq", "ne"), jnp.equal),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), lambda v: v == jnp.floor(v)),
    **dict.fromkeys(INCOMPLETE, lambda *at: reduce(or_, (v == 0 for v in at), at[-1] == 1)),
}


def ties(program: Program, suspects: Sequence[Op], bands: Sequence[Band]) -> Program:
    """Returns a program with the same inputs, which is True if the derivatives need a check.

    That is always, if a suspect is anything but a simple switch.
    """
    if not all(op.name in _ON_BOUNDARY for op in suspects):
        return program.then("ties", lambda: jnp.asarray(True), (), bool)
    operands = chain(*(op.inputs for op in suspects), *(band[:2] for band in bands))
    return program.then("ties", partial(_any_tie, suspects, bands), operands, bool)


def _any_tie(switches: Sequence[Op], bands: Sequence[Band], *values: jax.Array) -> jax.Array:
    operands = iter(values)
    found = [_ON_BOUNDARY[op.name](*(next(operands) for _ in op.inputs)) for op in switches]
    found += [is_in_band(band, next(operands), next(operands)) for band in bands]
    return reduce(or_, map(jnp.any, found), jnp.asarray(False))
