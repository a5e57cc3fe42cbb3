"""A traced log-likelihood, and what can be told about its derivatives without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from fisherjax.core.runtime.arrays import Array
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.finiteness import faultiness
from fisherjax.core.tracing.modes import Modes, choose_modes
from fisherjax.core.tracing.primitives import LINEAR_SOLVES, PIECEWISE, SMOOTH, SPREADS, SUMS
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.reversal import reversible
from fisherjax.core.tracing.special_cases import Band, bands, quotients
from fisherjax.core.tracing.ties import has_boundary, ties

_STEPS = "floor", "ceil", "round"
_KEEP_FAILURE = SUMS | {"reshape", "squeeze", "poison"}


@dataclass(frozen=True, eq=False)
class Likelihood:
    """`program(theta, *data, *consts)` gives one row's value, or a joint model's contributions."""

    program: Program
    theta: Var
    data: tuple[Var, ...]  # the leaves that the function reads
    consts: tuple[Var, ...]  # the arrays and tracers that it closes over
    read: tuple[int, ...]  # where `data` stand among all the leaves
    responses: tuple[Var, ...]  # those of `data` that belong to y
    extras: tuple[Var, ...] = ()  # further results of the trace, such as the ends of a support
    is_held: bool = True  # False if a term that the data make constant may have NaN derivatives

    @property
    def value(self) -> Var:
        return self.program.outputs[0]

    @cached_property
    def active(self) -> set[Var]:
        return self.program.active([self.theta])

    @cached_property
    def per_row(self) -> set[Var]:
        return self.program.downstream(self.data) | {self.value}

    @cached_property
    def from_y(self) -> set[Var]:
        return self.program.downstream(self.responses)

    @cached_property
    def stopped(self) -> tuple[Var, ...]:
        """What the function holds constant with `stop_gradient`.

        Not the matrix of a linear solve, which is stopped only on the way to being factored, nor
        its factors.
        """
        ops = self.program.ops
        solved = {var for op in ops if op.name in LINEAR_SOLVES for var in op.inputs}
        stops = [op for op in ops if op.name == "stop_gradient"]
        matrices = [op.outputs[0] for op in stops if op.inputs[0] in solved]
        active = self.active
        factors = self.program.downstream(matrices, lambda op, _: active.isdisjoint(op.inputs))
        return tuple(op.outputs[0] for op in stops if op.outputs[0] not in factors)

    @cached_property
    def held_fixed(self) -> Program:
        """The program, with `stopped` as further inputs: the function that JAX differentiates."""
        part = self.program.part((*self.program.inputs, *self.stopped), [self.value])
        return guard(part, [self.theta], self.data)

    def near(
        self, theta: Array, row: Sequence[Array], consts: Sequence[Array]
    ) -> Callable[..., jax.Array]:
        """Returns one row's value as a function of parameters near `theta`."""
        stopped = self.program.part(self.program.inputs, self.stopped)(theta, *row, *consts)
        return lambda moved: self.held_fixed(moved, *row, *consts, *stopped)[0]

    @cached_property
    def suspects(self) -> list[Op]:
        """The operations through which a derivative can be finite and wrong."""
        ops = self.program.part(self.held_fixed.inputs, [self.value]).ops
        return [
            replace(op, name="sign") if _reads_sign_bit(self.program, op) else op
            for op in ops
            if not self.active.isdisjoint(op.inputs)
            and op.name != "stop_gradient"  # before a factoring: see `stopped`
            and (not op.names <= SMOOTH or self._is_hidden_switch(op))
            and not (never_switches(self.program, op) or selects_failure(self.program, op))
        ]

    def _is_hidden_switch(self, op: Op) -> bool:
        """Whether `op` truncates to an integer, or is a root of one square, as `sqrt(r**2)` is."""
        if op.name == "convert_element_type":
            return not op.outputs[0].inexact
        return is_root_of_square(self.program, op, self._residuals)

    @cached_property
    def _residuals(self) -> set[Var]:
        return self.active & self.from_y

    @cached_property
    def faulty(self) -> Program:
        return faultiness(self.program, self.data)

    @cached_property
    def doubtful(self) -> Program:
        return ties(self.program, self._sliding, self.bands)

    @cached_property
    def _sliding(self) -> list[Op]:
        """The suspects, without the switches whose operands move only in steps.

        Such a one, as in `f < floor(cutoff)`, can change sides only when the step does.
        """
        smooth = self.program.downstream(
            [self.theta], lambda op, var: var in self.active and op.name not in _STEPS
        )
        return [op for op in self.suspects if not smooth.isdisjoint(op.inputs)]

    @cached_property
    def is_always_doubtful(self) -> bool:
        """Whether `doubtful` is True for any input."""
        return not all(map(has_boundary, self._sliding))

    @cached_property
    def bands(self) -> list[Band]:
        """The comparisons and the divisors that may mark out a narrow special case."""
        switches = [self.program.producer[op.outputs[0]] for op in self._sliding]
        roles = self.active, self.per_row
        return [*bands(self.program, switches, *roles), *quotients(self.program, *roles)]

    @property
    def doubts_only_divisors(self) -> bool:
        """Whether nothing can make a derivative wrong but a divisor that is next to 0."""
        return bool(self.bands) and not self.suspects

    @property
    def has_all_derivatives(self) -> bool:
        """Whether JAX is sure to differentiate it in any input, mode and order."""
        return all(op.names <= SMOOTH | PIECEWISE for op in self.program.ops)

    @property
    def hides_bands(self) -> bool:
        """Whether there may be such a special case inside a loop, a solver or a custom rule."""
        return any("band" in op.contains for op in self.suspects)

    def modes(self, order: int) -> Modes:
        """Returns how to take `order` derivatives."""
        return self._first if order == 1 else self._second

    def reversible(self, part: Program) -> Callable[..., list[jax.Array]]:
        """Returns `part` in a form that `jax.grad` of a result can pass through."""
        loops = any("while" in op.names for op in part.ops)
        return reversible(part) if loops and not self.modes(1).reverse else part

    @cached_property
    def _first(self) -> Modes:
        return self._choose(1)

    @cached_property
    def _second(self) -> Modes:
        return self._choose(2)

    def _choose(self, order: int) -> Modes:
        if all(op.names <= SMOOTH | PIECEWISE for op in self.suspects):
            return Modes()
        arguments = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in self.program.inputs]
        return choose_modes(lambda *args: self.program(*args)[0], arguments, order)


def is_root_of_square(program: Program, op: Op, residuals: set[Var]) -> bool:
    """Whether `op` is a root of one square among the `residuals`, as `sqrt(r**2 / v)` is."""
    if op.name not in ("sqrt", "pow") or (base := op.inputs[0]) not in residuals:
        return False
    while step := program.made_by(base, "reduce_sum", "reshape", "mul", "div"):
        varying = [var for var in step.inputs if var in residuals]
        if len(varying) != 1 or varying[0].size != base.size:
            break
        base = varying[0]
    square = program.made_by(base, "integer_pow", "square", "mul")
    return square is not None and len(set(square.inputs)) == 1


def _reads_sign_bit(program: Program, op: Op) -> bool:
    """Whether `op` takes the bits of a float only for the highest, as `copysign` does."""
    if op.name != "bitcast_convert_type" or op.inputs[0].dtype.kind != "f":
        return False
    highest = 8 * op.outputs[0].dtype.itemsize - 1
    return all(
        use.name.startswith("shift_right") and np.array_equal(use.inputs[1].constant, highest)
        for use in program.consumers.get(op.outputs[0], ())
    )


def never_switches(program: Program, op: Op) -> bool:
    """Whether `op` is `isnan`, or the `abs` that `logsumexp` takes."""
    if op.name == "abs":
        total = program.made_by(op.inputs[0], "reduce_sum")
        return bool(total and program.made_by(total.inputs[0], "exp"))
    return op.name == "ne" and op.inputs[0] is op.inputs[1]


def selects_failure(program: Program, op: Op) -> bool:
    """Whether `op` is a comparison that only decides if the value is -inf or NaN."""
    if op.name not in ("lt", "le", "gt", "ge", "eq", "and", "or", "not", "reduce_and", "reduce_or"):
        return False
    return all(
        selects_failure(program, use) or (is_guard(program, use) and _is_term(program, use))
        for use in program.consumers.get(op.outputs[0], ())
    )


def is_guard(program: Program, op: Op) -> bool:
    """Whether `op` chooses between a value and a constant that is not finite."""

    def is_failure(var: Var) -> bool:
        constant = program.origin(var, *SPREADS).constant
        return constant is not None and not np.isfinite(constant).any()

    return op.name == "select_n" and any(map(is_failure, op.inputs[1:]))


def _is_term(program: Program, op: Op) -> bool:
    """Whether the value is sure to be infinite or NaN if the result of `op` is."""
    uses = program.consumers.get(op.outputs[0], ())
    return all(
        (use.name in _KEEP_FAILURE or is_guard(program, use)) and _is_term(program, use)
        for use in uses
    )
