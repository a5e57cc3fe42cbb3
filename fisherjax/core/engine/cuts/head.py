"""The part of a log-likelihood that depends on y, and the places where it changes its formula."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import Values
from fisherjax.core.engine.cuts.taps import total_work
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.likelihood import never_switches
from fisherjax.core.tracing.modes import Modes
from fisherjax.core.tracing.primitives import COMPARISONS, LOGIC, SMOOTH
from fisherjax.core.tracing.program import Op, Program, Var, total_size
from fisherjax.core.tracing.rewrites.singularities import is_relu

Gap = tuple[Var, ...]  # one value, or two to be subtracted


@dataclass(frozen=True, eq=False)
class Head:
    """`program(*varying, *fixed, *y)` is the log-likelihood. A function that ignores y has none."""

    program: Program
    varying_count: int
    response_count: int
    modes: Modes

    @property
    def dtype(self) -> np.dtype:
        return self.program.outputs[0].dtype

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.program.inputs[: len(self.program.inputs) - self.response_count]

    @property
    def varying(self) -> tuple[Var, ...]:
        return self.inputs[: self.varying_count]

    @property
    def size(self) -> int:
        return total_size(self.varying)

    @cached_property
    def width(self) -> int:
        """How many numbers one value of y gives rise to."""
        return 1 + total_work(op for op in self.program.ops if op.outputs[0] in self._from_y)

    def log(self, inputs: Values, y: Values) -> jax.Array:
        return self._guarded(*inputs, *y[: self.response_count])[0].sum()

    def scored(self, inputs: Values, y: Values) -> tuple[jax.Array, list[jax.Array]]:
        """Returns the log-likelihood, and its flattened gradient in each of the varying inputs."""
        varying, fixed = list(inputs[: self.varying_count]), inputs[self.varying_count :]

        def twice(varying: Values) -> tuple[jax.Array, jax.Array]:
            return (value := self.log([*varying, *fixed], y)), value

        def slope(i: int) -> jax.Array:
            def along(v: jax.Array) -> jax.Array:
                return twice([*varying[:i], v, *varying[i + 1 :]])[0]

            return jax.jvp(along, (varying[i],), (jnp.ones_like(varying[i]),))[1][None]

        # Forward mode is as fast for a few scalars, and no unselected branch can make it NaN.
        if not varying or (self.modes.forward and self.size == len(varying) <= 3):
            return self.log(inputs, y), list(map(slope, range(len(varying))))
        derivative = jax.grad if self.modes.reverse else jax.jacfwd
        scores, value = derivative(twice, has_aux=True)(varying)
        return value, [score.ravel() for score in scores]

    def gaps(self, inputs: Values, y: Values) -> jax.Array:
        """Returns values that change sign at each switch, then at the centre of each square."""
        gaps = self._switches + self._centres
        part = self.program.part(self.program.inputs, [var for gap in gaps for var in gap])
        values = iter(part(*inputs, *y))
        found = [next(values) - next(values) if len(gap) > 1 else next(values) for gap in gaps]
        return jnp.concatenate([gap.ravel() for gap in found])

    @property
    def switch_count(self) -> int:
        return _count(self._switches)

    @property
    def centre_count(self) -> int:
        return _count(self._squared)

    @property
    def has_gaps(self) -> bool:
        return bool(self._switches or self._centres)

    @cached_property
    def has_moving_switches(self) -> bool:
        return any(not self._active.isdisjoint(gap) for gap in self._switches)

    @cached_property
    def hides_moving_jumps(self) -> bool:
        """Whether the parameters reach an operation that may jump at a place that no gap shows."""
        moving = self.program.downstream(self.varying)
        return any(not moving.isdisjoint(op.inputs) for op in self._irregular if not _gaps_of(op))

    @cached_property
    def has_own_rules(self) -> bool:
        """Whether the score passes through a derivative that JAX does not derive for itself."""
        boxes = (op for op in self._irregular if op.contains and not _gaps_of(op))
        return any(not self._active.isdisjoint(op.inputs) for op in boxes)

    @cached_property
    def bending(self) -> list[int]:
        """Which inputs help to decide where the function is not smooth in y."""
        operands = [var for op in self._irregular for var in op.inputs]
        operands += [var for gap in self._switches for var in gap]
        part = self.program.part(self.program.inputs, operands)
        used = {*part.consumers, *part.outputs}
        return [i for i, var in enumerate(self.inputs) if var in used and var.inexact]

    @cached_property
    def _guarded(self) -> Program:
        return guard(self.program, self.inputs, self.program.inputs[len(self.inputs) :])

    @cached_property
    def _active(self) -> set[Var]:
        return self.program.active(self.varying)

    @cached_property
    def _from_y(self) -> set[Var]:
        return self.program.downstream(self.program.inputs[len(self.inputs) :])

    @cached_property
    def _ops_on_y(self) -> list[Op]:
        """The operations on a real y, without those that only find the shift of a softmax."""
        program = self.program
        stopped = [op.outputs[0] for op in program.ops if op.name == "stop_gradient"]
        ops = program.part((*program.inputs, *stopped), program.outputs).ops
        return [op for op in ops if any(v in self._from_y and v.inexact for v in op.inputs)]

    @cached_property
    def _irregular(self) -> list[Op]:
        return [
            op
            for op in self._ops_on_y
            if (not op.names <= SMOOTH | LOGIC or op.outputs[0].dtype.kind == "i")
            and not never_switches(self.program, op)
            and not (op.name in COMPARISONS and any(map(_is_infinite, op.inputs)))
        ]

    @cached_property
    def _squared(self) -> list[Gap]:
        ops = (op for op in self._ops_on_y if op.inputs[0].dtype.kind == "f")
        return list(dict.fromkeys(op.inputs[:1] for op in ops if _is_square(op)))

    @cached_property
    def _switches(self) -> list[Gap]:
        gaps = [gap for op in self._irregular for gap in _gaps_of(op)]
        if any(op.name in ("sqrt", "pow") for op in self._ops_on_y):  # as in sqrt(r**2)
            gaps += self._squared
        return list(dict.fromkeys(gaps))

    @cached_property
    def _centres(self) -> list[Gap]:
        """The squares that are no switch. Where one vanishes, as in a mixture, a mode is likely."""
        return [gap for gap in self._squared if gap not in self._switches]


def _count(gaps: list[Gap]) -> int:
    return sum(math.prod(np.broadcast_shapes(*(var.shape for var in gap))) for gap in gaps)


def _gaps_of(op: Op) -> list[Gap]:
    if any(var.dtype.kind != "f" for var in op.inputs):
        return []
    if op.name in ("abs", "sign", "max", "min") or op.name in COMPARISONS or is_relu(op):
        return [op.inputs]
    return [op.inputs[:2], op.inputs[1:]] if op.name == "clamp" else []


def _is_square(op: Op) -> bool:
    if op.name == "integer_pow":
        return op.params["y"] % 2 == 0
    return op.name == "square" or (op.name == "mul" and op.inputs[0] is op.inputs[1])


def _is_infinite(var: Var) -> bool:
    return var.constant is not None and bool(np.isinf(var.constant).all())
