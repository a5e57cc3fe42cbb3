"""The one trace: a user's function, as it behaves now, as a program that is compiled once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from fisherjax.engine.branches import guard
from fisherjax.engine.finiteness import faultiness
from fisherjax.engine.jaxprs import fingerprint, flatten, has_foreign_rules, opened, structure
from fisherjax.engine.modes import Modes, choose_modes
from fisherjax.engine.primitives import PIECEWISE, SMOOTH
from fisherjax.engine.program import Op, Program, Var
from fisherjax.engine.repairs import repair
from fisherjax.precision import full_products


@dataclass(frozen=True, eq=False)
class Likelihood:
    """`program(theta, *data, *consts)` gives one row's value, or a joint model's contributions."""

    program: Program
    theta: Var
    data: tuple[Var, ...]  # the leaves that the function reads
    consts: tuple[Var, ...]  # the arrays and tracers that it closes over
    read: tuple[int, ...]  # where `data` stand among all the leaves
    responses: tuple[Var, ...]  # those of `data` that belong to y

    @property
    def value(self) -> Var:
        return self.program.outputs[0]

    @cached_property
    def active(self) -> set[Var]:
        return self.program.active([self.theta])

    @cached_property
    def per_row(self) -> set[Var]:
        return self.program.downstream(self.data)

    @cached_property
    def stopped(self) -> tuple[Var, ...]:
        """What the function holds constant with `stop_gradient`."""
        return tuple(op.outputs[0] for op in self.program.ops if op.name == "stop_gradient")

    @cached_property
    def held_fixed(self) -> Program:
        """The program, with `stopped` as further inputs: the function that JAX differentiates."""
        part = self.program.part((*self.program.inputs, *self.stopped), [self.value])
        return guard(part, [self.theta], self.data)

    def near(self, theta: Any, row: Sequence[Any], consts: Sequence[Any]) -> Callable[..., Any]:
        """One row's value as a function of parameters near `theta`."""
        stopped = self.program.part(self.program.inputs, self.stopped)(theta, *row, *consts)
        return lambda moved: self.held_fixed(moved, *row, *consts, *stopped)[0]

    @cached_property
    def suspects(self) -> list[Op]:
        """The operations through which a derivative can be finite and wrong."""
        ops = self.program.part(self.held_fixed.inputs, [self.value]).ops
        return [
            op
            for op in ops
            if not self.active.isdisjoint(op.inputs)
            and not {op.name, *op.contains} <= SMOOTH
            and not self._is_harmless(op)
        ]

    def _is_harmless(self, op: Op) -> bool:
        """Whether `op` is `isnan`, a test of the support, or the `abs` that `logsumexp` takes."""
        if op.name == "abs":
            total = self.program.made_by(op.inputs[0], "reduce_sum")
            return bool(total and self.program.made_by(total.inputs[0], "exp"))
        return (op.name == "ne" and op.inputs[0] is op.inputs[1]) or self._selects_failure(op)

    def _selects_failure(self, op: Op) -> bool:
        """Whether `op` is a comparison that only decides if the value is -inf or NaN."""
        if op.name not in ("lt", "le", "gt", "ge", "eq", "and", "or", "not"):
            return False
        return all(
            self._selects_failure(use)
            or (
                use.name == "select_n"
                and use.outputs == (self.value,)
                and any(
                    v.constant is not None and not np.isfinite(v.constant).any() for v in use.inputs
                )
            )
            for use in self.program.consumers.get(op.outputs[0], ())
        )

    @cached_property
    def faulty(self) -> Program:
        return faultiness(self.program, self.data)

    def modes(self, order: int) -> Modes:
        """How to take `order` derivatives."""
        return self._first if order == 1 else self._second

    @cached_property
    def _first(self) -> Modes:
        return self._choose(1)

    @cached_property
    def _second(self) -> Modes:
        return self._choose(2)

    def _choose(self, order: int) -> Modes:
        if all({op.name, *op.contains} <= SMOOTH | PIECEWISE for op in self.suspects):
            return Modes()
        arguments = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in self.program.inputs]
        return choose_modes(lambda *args: self.program(*args)[0], arguments, order)


def trace(
    fn: Callable[..., Any],
    theta: jax.ShapeDtypeStruct,
    data: Sequence[jax.ShapeDtypeStruct],
    responses: int,
    owner: Callable[..., Any],
) -> tuple[Likelihood, list[Any]]:
    """Trace `fn(theta, *data)` afresh, and return it with the values that it closes over.

    An unchanged function gives the same `Likelihood` object, on which compiled code is keyed.
    The first `responses` of `data` belong to y. `owner` is the user's function inside `fn`.
    """
    dtype = np.dtype(theta.dtype)
    with full_products(dtype):
        closed = jax.make_jaxpr(lambda *args: fn(*args))(theta, *data)  # JAX caches on identity
    jaxpr, consts = opened(closed)
    key = structure(jaxpr), responses
    if has_foreign_rules(jaxpr):
        # A derivative rule is traced later, and bakes in whatever it closes over.
        key += (_Identity(owner), fingerprint(consts))  # type: ignore[assignment]
    slot = _slot(key)
    if not slot:
        slot.append(_analyse(flatten(closed, dtype, hoist=True), len(data), responses))
    return slot[0], list(consts)


@lru_cache(maxsize=128)
def _slot(key: Any) -> list[Likelihood]:
    """A place to keep a result, without keeping the jaxpr and its constants as an argument."""
    return []


class _Identity:
    """A key for a function that need not be hashable. A bound method is new at each access."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.parts = getattr(fn, "__func__", fn), getattr(fn, "__self__", None)

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.parts)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and all(
            a is b for a, b in zip(self.parts, other.parts, strict=True)
        )


def _analyse(program: Program, leaves: int, responses: int) -> Likelihood:
    theta, *rest = program.inputs
    used = {*program.consumers, *program.outputs}
    read = tuple(i for i in range(leaves) if rest[i] in used)
    data, consts = tuple(rest[i] for i in read), tuple(rest[leaves:])
    program = program.part((theta, *data, *consts), program.outputs)
    program = repair(program, [theta], data, theta.dtype)
    return Likelihood(
        program, theta, data, consts, read, tuple(rest[i] for i in read if i < responses)
    )
