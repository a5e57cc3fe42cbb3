"""Rows that lie exactly on a boundary between the pieces of a function.

Anywhere else, JAX differentiates the piece that applies, and is right unless that piece is a narrow
special case.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.tracing.primitives import INCOMPLETE
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.special_cases import Band, is_in_band

_ON_BOUNDARY: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys(("abs", "sign"), lambda v: v == 0),
    **dict.fromkeys(("max", "min", "lt", "le", "gt", "ge", "eq", "ne"), jnp.equal),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), lambda v: v == jnp.floor(v)),
    **dict.fromkeys(INCOMPLETE, lambda *at: reduce(or_, (v == 0 for v in at), at[-1] == 1)),
}


def ties(program: Program, suspects: Sequence[Op], bands: Sequence[Band]) -> Program:
    """A program with the same inputs, which gives True if the derivatives need to be checked.

    That is always, if a suspect is anything but a simple switch.
    """
    verdict = Var((), np.dtype(bool))
    if all(op.name in _ON_BOUNDARY for op in suspects):
        operands = [*(op.inputs for op in suspects), *(band[:2] for band in bands)]
        inputs = tuple(var for each in operands for var in each)
        test = Op("ties", partial(_any_tie, suspects, bands), inputs, (verdict,))
    else:
        test = Op("ties", lambda: [jnp.asarray(True)], (), (verdict,))
    return Program(program.inputs, (*program.ops, test), (verdict,))


def _any_tie(switches: Sequence[Op], bands: Sequence[Band], *values: Any) -> list[jax.Array]:
    operands = iter(values)
    found = [_ON_BOUNDARY[op.name](*(next(operands) for _ in op.inputs)) for op in switches]
    found += [is_in_band(band, next(operands), next(operands)) for band in bands]
    return [reduce(or_, map(jnp.any, found), jnp.asarray(False))]
