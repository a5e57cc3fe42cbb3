"""Finds from a head's program that it is a link, and then a family whose score is affine in y."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.head import Head
from fisherjax.core.tracing.primitives import COMPARISONS, LOGIC, MOVES, SMOOTH, SUMS
from fisherjax.core.tracing.program import Op, Program, Var

_COPIES = MOVES | {"hold"}  # of their first operand, since every value is one number
_ROUNDINGS = ("round", "floor", "ceil")


@dataclass(frozen=True, eq=False)
class Family:
    """A head in two steps: `link` gives one number u, and `head` the log-density of y at u.

    Between its switches, the score in u is a + b y.
    """

    link: Head
    head: Head
    places: tuple[int, ...]  # of the inputs after u, among those of the link

    @cached_property
    def divisors(self) -> Program:
        """Of each remainder of y. It tests that y is whole only if they are 1."""
        program = self.head.program
        found = [op.inputs[1] for op in program.ops if op.name == "rem"]
        return program.part(program.inputs, found)

    @cached_property
    def terms(self) -> Program:
        """What is added up to make the log-density."""
        program = self.head.program

        def parts(var: Var) -> list[Var]:
            if not (op := program.made_by(var, "select_n", *SUMS, *_COPIES)):
                return [var]
            operands = op.inputs[:1] if op.name == "hold" else op.inputs[op.name == "select_n" :]
            return [part for operand in operands for part in parts(operand)]

        return program.part(program.inputs, parts(program.outputs[0]))

    def coefficients(self, varying: list[bool]) -> Program:
        """Returns what tells densities apart, if these inputs vary.

        That is the inputs themselves, the conditions on them, and every value that meets y.
        """
        program, inputs = self.head.program, self.head.inputs
        own = [var for var, varies in zip(inputs, varying, strict=True) if varies]
        from_y = program.downstream(program.inputs[-1:])
        used = [var for op in program.ops if op.outputs[0] in from_y for var in op.inputs]
        conditions = [op.outputs[0] for op in program.ops if op.name in COMPARISONS | LOGIC]
        differing = program.downstream(own) - from_y
        found = dict.fromkeys(var for var in (*own, *used, *conditions) if var in differing)
        return program.part(inputs, found)


@lru_cache
def affine_family(head: Head, discrete: bool) -> Family | None:
    """Returns the link and the family of `head`, or None if its score may not be affine in y."""
    program = head.program
    if head.response_count != 1 or not head.modes.forward:
        return None
    (value,), y = program.outputs, program.inputs[-1]
    if y.dtype.kind != "f" or not (u := _last_bottleneck(head)):
        return None
    fixed = head.inputs[head.varying_count :]
    part = program.part((u, *fixed, y), [value])
    fixed = tuple(var for var in fixed if var in part.consumers)
    ops = (replace(op, run=_fractional_part) if op.name == "rem" else op for op in part.ops)
    part = Program((u, *fixed, y), tuple(ops), part.outputs)
    if not _has_affine_score(part, discrete):
        return None
    link = Head(program.part(head.inputs, [u]), head.varying_count, 0, head.modes)
    return Family(link, Head(part, 1, 1, head.modes), tuple(map(head.inputs.index, fixed)))


def _fractional_part(value: jax.Array, divisor: jax.Array) -> list[jax.Array]:
    """Returns the remainder for a divisor of 1, in a fraction of the time."""
    return [value - jnp.trunc(value)]


def _last_bottleneck(head: Head) -> Var | None:
    """Returns the last number through which alone the varying inputs reach the log-density.

    In an earlier one, the curvature of the link would have to cancel, and could take every digit.
    """
    program = head.program
    candidates = program.active(head.varying) - program.downstream(program.inputs[-1:])
    for var in reversed([*head.varying, *program.producer]):
        if var in candidates and var.size == 1 and var.dtype.kind == "f":
            read = program.part([var], program.outputs).consumers
            if all(other is var or other not in read for other in head.varying):
                return var
    return None


class _Degrees(NamedTuple):
    """As polynomials in y, between switches. It is infinite for what is no polynomial."""

    value: float = 0
    slope: float = -math.inf  # of the derivative in u, which may be 0
    is_product: bool = True  # of a function of y and a function of u


def _has_affine_score(program: Program, discrete: bool) -> bool:
    u, y = program.inputs[0], program.inputs[-1]
    if any(var.size != 1 for var in (*program.inputs, *program.producer)):
        return False
    known, from_y = {u: _Degrees(0, 0), y: _Degrees(1)}, program.downstream([y])
    for op in program.ops:
        operands = [known.get(var, _Degrees()) for var in op.inputs]
        is_whole = discrete and _is_shift_of(y, op.inputs[0], program, from_y)
        if is_whole and op.name in (*_ROUNDINGS, "rem"):
            found = _Degrees(op.name != "rem")
        elif op.name in COMPARISONS | LOGIC:
            # The sign of anything but a line cannot be told from the ends of the support.
            if any(operand.value > 1 for operand in operands):
                return False
            found = _Degrees()
        elif op.work or not op.names <= SMOOTH or op.outputs[0].dtype.kind in "iuc":
            return False  # at a kink, as in `abs(u)`, a second derivative may be wrong
        else:
            found = _degrees(op, operands)
        known |= dict.fromkeys(op.outputs, found)
    return known.get(program.outputs[0], _Degrees()).slope == 1


def _is_shift_of(y: Var, var: Var, program: Program, from_y: set[Var]) -> bool:
    while op := program.made_by(var, "add", "sub", *_COPIES):
        moving = [operand for operand in op.inputs if operand in from_y]
        if len(moving) != 1:
            return False
        (var,) = moving
    return var is y


def _degrees(op: Op, operands: list[_Degrees]) -> _Degrees:
    """Returns those of the result of a smooth operation."""
    if op.name in _COPIES or op.name == "neg":
        return operands[0]
    if op.name in ("xlogy", "xlog1py"):
        return _product(operands[0], _function(operands[1:], op.name == "xlogy"))
    if op.name == "mul":
        return _product(*operands)
    if op.name == "div":
        inverse = _function(operands[1:], False)._replace(is_product=operands[1].is_product)
        return _product(operands[0], inverse)
    if op.name in ("add", "add_any", "sub", "select_n", "reduce_sum"):
        value, slope = max(v.value for v in operands), max(v.slope for v in operands)
        moving = [v for v in operands if v != _Degrees()]
        is_guard = op.name == "select_n" and len(moving) == 1 and moving[0].is_product
        return _Degrees(value, slope, value == 0 or slope < 0 or is_guard)
    return _function(operands, op.name == "log")


def _product(a: _Degrees, b: _Degrees) -> _Degrees:
    slopes = [one.slope + other.value for one, other in ((a, b), (b, a)) if one.slope >= 0]
    return _Degrees(a.value + b.value, max(slopes, default=-math.inf), a.is_product & b.is_product)


def _function(operands: list[_Degrees], is_log: bool) -> _Degrees:
    value = math.inf if any(v.value for v in operands) else 0
    if all(v.slope < 0 for v in operands):
        return _Degrees(value)
    return _Degrees(value, 0 if is_log and operands[0].is_product else value, value == 0)
