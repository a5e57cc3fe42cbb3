"""Special cases inside a solver or a custom rule, whose body is never made a `Program`."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fisherjax.core.runtime.internals import SOURCE, callers
from fisherjax.core.tracing.jaxprs.equations import nested
from fisherjax.core.tracing.jaxprs.flatten import is_sealed
from fisherjax.core.tracing.primitives import COMPARISONS
from fisherjax.core.tracing.program import Op
from fisherjax.core.tracing.special_cases import SIZES, WIDEST

_SOLVERS = frozenset({"jax", "diffrax", "equinox", "lineax", "optimistix"})  # as folders


def with_hidden_bands(op: Op) -> Op:
    """Returns a solver or a custom rule, marked if a special case may lie inside it."""
    if is_sealed(op) and any(map(_holds_band, nested(op.params))):
        return replace(op, contains=op.contains | {"band"})
    return op


def _holds_band(jaxpr: Jaxpr) -> bool:
    """Whether it compares a size, or its user compares a float with a tolerance or exactly."""
    sizes = {var for eqn in jaxpr.eqns if eqn.primitive.name in SIZES for var in eqn.outvars}

    def is_band(eqn: Any) -> bool:
        if eqn.primitive.name not in COMPARISONS or eqn.invars[0].aval.dtype.kind != "f":
            return any(map(_holds_band, nested(eqn.params)))
        if eqn.primitive.name in ("eq", "ne"):
            a, b = eqn.invars
            tests_finiteness = a is b or (isinstance(b, Literal) and np.isinf(b.val).any())
            return not (tests_finiteness or _is_from_solver(eqn))
        numbers = [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
        if any(0 < np.abs(number).max() <= WIDEST for number in numbers):
            return not _is_from_solver(eqn)
        return any(not isinstance(atom, Literal) and atom in sizes for atom in eqn.invars)

    return any(map(is_band, jaxpr.eqns))


def _is_from_solver(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a library's own control of its steps, and not a part of the model."""
    author = next((file.parts for _, file in callers(eqn) if SOURCE.name not in file.parts), ())
    return not _SOLVERS.isdisjoint(author[-4:-1])
