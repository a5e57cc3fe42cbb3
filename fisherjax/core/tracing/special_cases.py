"""Special cases that cover a narrow interval, as in `where(abs(k) < 1e-8, limit, general)`.

Inside one, the function as written may not depend on `k`. Its derivatives then differ from those on
both sides, which agree with each other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.tracing.primitives import MOVES, SPREADS, SUMS
from fisherjax.core.tracing.program import Op, Program, Var, total_size
from fisherjax.core.tracing.ranges import range_of

WIDEST = 1e-2  # a tolerance
_CANCELS = 1e-3  # nearer than this to the special case, the general formula has lost digits
_ROUNDED = 1e-10  # the same in one row, where a residual may be small by chance
_ADJACENT = 1e-4  # the relative distance from a number such as 1 + 1e-8
_GRID = 64  # entries, beyond which a value that outnumbers the parameters is a grid
SIZES = "abs", "square", "integer_pow"
_LINEAR = MOVES | SUMS | {"mul", "hold", "max", "select_n"}  # piece by piece
_POWERS = {"div", "pow", "integer_pow", "square", "sqrt", "cbrt"}  # of the first operand
_FUNCTIONS = {"exp", "exp2", "expm1", "log1p", "pow", "sin", "sinh", "tan", "tanh", "atan"}


class Band(NamedTuple):
    """A comparison of a `size` that moves with the parameters, and what may be a `tolerance`."""

    size: Var
    tolerance: Var
    is_shared: bool  # by all rows
    is_exact: bool = False  # a test for equality, which rounding may have missed


def bands(program: Program, switches: Sequence[Op], active: set[Var], rows: set[Var]) -> list[Band]:
    """Returns the `switches` that may mark out a special case."""
    found, most = [], max(_GRID, total_size(active.intersection(program.inputs)))
    for op in (op for op in switches if op.name in ("eq", "ne", "sign")):
        operands = [*op.inputs, _zero_like(op.inputs[0])]
        size, other, *_ = sorted(operands, key=lambda var: var not in active)
        if size in active and size is not other and size.dtype.kind == "f":
            found.append(Band(size, other, op.outputs[0] not in rows, is_exact=True))
    for op in (op for op in switches if op.name in ("lt", "le", "gt", "ge", "max", "min")):
        for size, tolerance in (op.inputs, op.inputs[::-1]):
            is_size, is_shared = bool(program.made_by(size, *SIZES)), size not in rows
            is_threshold = op.name not in ("max", "min") and is_shared and tolerance not in rows
            # Like rows, the points of a long grid come near a threshold by chance.
            is_threshold &= program.origin(size, *SPREADS).size <= most
            moves = size in active and size.dtype.kind == "f"
            if moves and (is_size or is_threshold) and _may_be_narrow(tolerance, is_size):
                found.append(Band(size, tolerance, is_shared))
    return found


def quotients(program: Program, active: set[Var], rows: set[Var]) -> list[Band]:
    """Returns the divisors whose 0 may be a special case with no switch, as in `(x**k - 1) / k`.

    Next to it, as with `k + 1e-8` for `k`, the derivatives are rounding error.
    """
    divisors = dict.fromkeys(op.inputs[1] for op in program.ops if op.name == "div")
    return [
        Band(var, _zero_like(var), is_shared=True, is_exact=True)
        for var in divisors
        if var in active and var not in rows and var.dtype.kind == "f"
        if range_of(program, var).lo < 0 and _scales_an_argument(program, var, active)
    ]


def _scales_an_argument(program: Program, divisor: Var, active: set[Var]) -> bool:
    """Whether `divisor` is also a factor inside a function, as it is of `z` in `log(1 + k * z)`."""

    def terms(var: Var) -> list[Var]:
        op = program.made_by(var, "add", "sub", "neg", *SPREADS)
        return [var, *(v for v in op.inputs if v in active)] if op else [var]

    def is_linear(op: Op, _: Var) -> bool:
        return op.name in _LINEAR or (op.name == "div" and op.inputs[1] not in scales)

    def uses(values: set[Var]) -> set[Op]:
        """Returns the operations that read them, unless only to feed a test."""
        ops = (op for var in values for op in program.consumers.get(var, ()))
        return {op for op in ops if is_differentiated(op.outputs[0])}

    def is_differentiated(var: Var) -> bool:
        return any(op.outputs[0] in active for op in program.consumers.get(var, ()))

    sources = set(terms(divisor))
    # A power of k · z, or its ratio to another multiple of k, loses no digits however small k is.
    scales = sources if program.made_by(divisor, "sub") else _proportional(program, sources)
    multiples = program.downstream(sources, is_linear)
    functions = [op for op in uses(multiples) if op.name in _FUNCTIONS]
    # The logarithm of the divisor itself, as of a scale in a density, cancels nothing.
    sums = (var for var in multiples - scales if program.made_by(var, "add", "sub"))
    logarithms = [op for op in uses(program.downstream(sums, is_linear)) if op.name == "log"]
    return any(op.outputs[0] not in scales for op in (*functions, *logarithms))


def _proportional(program: Program, sources: set[Var]) -> set[Var]:
    """Returns `sources`, and the values that are a fixed power of their common scale."""
    found = set(sources)
    for op in program.ops:
        scaled = [var in found for var in op.inputs]
        is_power = op.name in _POWERS and scaled[0] and not any(scaled[1:])
        is_sum = op.name in MOVES | SUMS and all(scaled)
        if (
            is_power
            or is_sum
            or (op.name == "mul" and any(scaled))
            or (op.name == "hold" and scaled[0])
        ):
            found.update(op.outputs)
    return found


def _zero_like(var: Var) -> Var:
    return Var((), var.dtype, np.zeros((), var.dtype))


def _may_be_narrow(tolerance: Var, is_size: bool) -> bool:
    if not isinstance(known := tolerance.constant, np.ndarray):
        return True
    is_small = (abs(known) <= WIDEST) & ((known != 0) | (not is_size))
    return bool(is_small.any() or (not is_size and (known != known.round()).all()))


def is_in_band(band: Band, size: jax.Array, tolerance: jax.Array) -> jax.Array:
    if band.is_exact:
        reach = _CANCELS if band.is_shared else _ROUNDED
        return abs(size - tolerance) <= reach * jnp.where(tolerance == 0, 1, abs(tolerance))
    width = jnp.maximum(abs(tolerance), _CANCELS * band.is_shared)
    inside = (abs(tolerance) <= WIDEST) & (abs(size) <= width)
    return inside | (band.is_shared & (abs(size - tolerance) <= _ADJACENT * abs(tolerance)))
