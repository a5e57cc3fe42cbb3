"""Which operations the data can bring to a point where their derivative is not finite."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fisherjax.core.runtime.internals import LOGSUMEXP
from fisherjax.core.tracing.primitives import ELEMENTWISE, INCOMPLETE, LOOKUPS, MOVES, POLES, SUMS
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.ranges import range_of

_DEPTH = 3  # of operations in which `1 + exp(z)` shows that it is not 0
# An infinite operand does not decide the result of these.
CHOICES = {"max", "min", "clamp", "logaddexp", "select_n"}
_BOUNDED = {"logistic", "tanh", "erf", "erfc", "ndtr", "atan", "atan2", "softmax", *INCOMPLETE}
_DECAYING = {"exp", "exp2", "logistic", "erfc", "ndtr"}  # which reach 0 only at infinity
# These give a finite result for some infinite operand.
_ABSORBING = _BOUNDED | CHOICES - {"select_n"} | {
    *("exp", "exp2", "expm1", "log_ndtr", LOGSUMEXP, "reduce_max", "reduce_min"),
    *("rsqrt", "pow", "xlogy", "xlog1py"),
}  # fmt: skip
# And these have derivatives that stay finite there.
_FINITE_SLOPES = SUMS | MOVES | CHOICES | {
    *("abs", "sign", "logistic", "tanh", "erf", "erfc", "ndtr", "sqrt", "rsqrt", "log", "log1p"),
    "confine",
}  # fmt: skip
# The values of the critical operand at which the slope is not finite. At a pole, nor is the result.
_POLES = {
    **{name: (pole,) for name, pole in POLES.items()},
    **dict.fromkeys(("log2", "rsqrt", "pow", "div", "integer_pow"), (0,)),
    **dict.fromkeys(("atanh", "erf_inv"), (-1, 1)),
    "logit": (0, 1),
}
_ENDS = {
    **dict.fromkeys(("sqrt", "cbrt", "pow", "igamma", "igammac"), (0,)),
    **dict.fromkeys(("asin", "acos", "acosh"), (-1, 1)),
    "regularized_incomplete_beta": (0, 1),
}
CRITICAL_VALUES = _POLES | _ENDS
_UNDERSTOOD = ELEMENTWISE | MOVES | LOOKUPS | SUMS | {
    *("dot_general", "reduce_max", "reduce_min", LOGSUMEXP),
}  # fmt: skip


@dataclass(frozen=True)
class Singularities:
    """The values that may have entries of each kind, for some data."""

    active: set[Var]
    constant: set[Var]  # entries that do not move with the parameters
    zero: set[Var]  # such entries that are 0
    infinite: set[Var]  # and that are infinite
    after_poles: set[Var]  # entries that are infinite because of the parameters
    absorbed: set[Var]  # infinite entries from which a finite result follows

    @staticmethod
    def of(program: Program, parameters: Iterable[Var], infinite: Iterable[Var]) -> "Singularities":
        active = program.active(parameters)
        poles = (op for op in program.ops if _has_pole(op) and critical_operand(op) in active)
        after_poles = program.downstream(op.outputs[0] for op in poles)
        found = Singularities(active, set(), set(), set(infinite), after_poles, set())
        for var in program.consumers.keys() - program.producer.keys() - active:
            found.constant.add(var)
            known = var.constant if isinstance(var.constant, np.ndarray) else None
            if known is None or not known.all():
                found.zero.add(var)
            if known is not None and var.inexact and np.isinf(known).any():
                found.infinite.add(var)
        for op in program.ops:
            found._follow(program, op)
        for op in reversed(program.ops):
            passes = op.name in _ABSORBING or op.contains or found.absorbed & set(op.outputs)
            found.absorbed.update(op.inputs if passes else _divisors(op))
        return found

    def _follow(self, program: Program, op: Op) -> None:
        """Adds the results of `op` to the sets that they belong in."""
        operands = [var for var in op.inputs if var.dtype != bool]
        may_be_empty = op.name == LOGSUMEXP and len(operands) < len(op.inputs)  # `where=`
        meets_infinity = may_be_empty or not self.infinite.isdisjoint(operands)
        if (meets_infinity and op.name not in _BOUNDED) or self._may_reach_pole(op):
            self.infinite.update(var for var in op.outputs if var.inexact)
        if self.active.isdisjoint(op.outputs) or self._may_be_constant(program, op, meets_infinity):
            self.constant.update(op.outputs)
            ends = range_of(program, op.outputs[0], _DEPTH)
            if ends.lo <= 0 <= ends.hi and (meets_infinity or op.name not in _DECAYING):
                self.zero.update(op.outputs)

    def _may_be_constant(self, program: Program, op: Op, meets_infinity: bool) -> bool:
        numbers = [var for var in op.inputs if var.inexact]
        if is_relu(op) or (self.active.issuperset(numbers) and may_cancel(program, op)):
            return True
        if op.name not in _UNDERSTOOD:
            return False
        if op.name in MOVES or op.name in ("select_n", "max", "min"):
            return not self.constant.isdisjoint(numbers)
        by_zero = op.name in ("mul", "div", "dot_general", "pow", "xlogy", "xlog1py", *INCOMPLETE)
        return (
            self.constant.issuperset(numbers)
            or (meets_infinity and op.name not in CHOICES)
            or (by_zero and not self.zero.isdisjoint(numbers))
        )

    def _may_be_critical(self, op: Op) -> bool:
        fixed = self.zero if CRITICAL_VALUES[op.name] == (0,) else self.constant
        return critical_operand(op) in fixed

    def _may_reach_pole(self, op: Op) -> bool:
        return _has_pole(op) and self._may_be_critical(op)

    def is_singular_at_finite(self, op: Op) -> bool:
        """Returns whether finite operands that the data fix may leave `op` without a derivative."""
        if op.name in _ENDS and not _is_polynomial(op):
            return self._may_be_critical(op)
        return self._may_reach_pole(op) and op.outputs[0] in self.absorbed

    def is_singular(self, op: Op) -> bool:
        """Returns whether `op` may have no finite derivative where the whole function has one."""
        if op.outputs[0] not in self.active or op.name not in _UNDERSTOOD - LOOKUPS:
            return False
        if self.is_singular_at_finite(op):
            return True
        operands = list(op.outputs if op.name == LOGSUMEXP else op.inputs)
        if op.name in ("mul", "dot_general", "div"):  # each is the slope in the other
            pairs = zip(op.inputs, op.inputs[::-1], strict=True)
            operands = [var for var, other in pairs if other in self.active]
            operands = [var for var in operands if var not in _divisors(op)]
        if op.name in _FINITE_SLOPES | {"reduce_max", "reduce_min"} or self.infinite.isdisjoint(
            operands
        ):
            return False
        # In a loop, it may be the next step that absorbs an empty `logsumexp`.
        return op.outputs[0] in self.absorbed or op.name in _BOUNDED | {"pow", LOGSUMEXP}


def is_relu(op: Op) -> bool:
    return op.contains == {"max"} and len(op.inputs) == len(op.outputs) == 1


def may_cancel(program: Program, op: Op) -> bool:
    """Returns whether `op` may subtract a value from itself, as `u[:, None] - u` does."""
    if op.name != "sub":
        return False
    a, b = (program.producer.get(program.origin(var, *MOVES, *LOOKUPS)) for var in op.inputs)
    return a is not None and b is not None and a.name == b.name


def _divisors(op: Op) -> tuple[Var, ...]:
    if op.name == "div":
        return op.inputs[1:]
    return op.inputs if op.name == "integer_pow" and op.params["y"] < 0 else ()


def critical_operand(op: Op) -> Var:
    """Returns the operand to which `CRITICAL_VALUES` refers."""
    return op.inputs[0 if op.name == "pow" else -1]


def _has_pole(op: Op) -> bool:
    if op.name == "pow" and isinstance(exponent := op.inputs[1].constant, np.ndarray):
        return bool((exponent < 0).any())
    return op.name in _POLES and (op.name != "integer_pow" or op.params["y"] < 0)


def _is_polynomial(op: Op) -> bool:
    exponent = op.inputs[1].constant if op.name == "pow" else None
    return isinstance(exponent, np.ndarray) and bool((exponent == abs(exponent).round()).all())
