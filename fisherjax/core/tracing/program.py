"""A traced function as a flat list of operations that can be cut apart and run."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.parameters import split
from fisherjax.core.runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class Var:
    shape: tuple[int, ...]
    dtype: np.dtype
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclass(frozen=True, eq=False)
class Op:
    """One primitive. Control flow and custom derivatives are boxes, known only by `contains`."""

    name: str
    run: Callable[..., Sequence[Any]]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    contains: frozenset[str] = frozenset()
    work: int = 0  # how many values a box holds inside, over all its iterations
    eqn: Any = None

    @property
    def names(self) -> frozenset[str]:
        return self.contains | {self.name}


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Var, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Var, ...]

    def __call__(self, *values: Array) -> list[jax.Array]:
        # If an input is listed twice, its first value counts.
        given = reversed(list(zip(self.inputs, values, strict=True)))
        env = {var: cast(value, var.dtype) for var, value in given}
        for op in self.ops:
            results = op.run(*(env.get(var, var.constant) for var in op.inputs))
            for var, result in zip(op.outputs, results, strict=True):
                env.setdefault(var, result)
        return [jnp.asarray(env.get(var, var.constant)) for var in self.outputs]

    def part(self, inputs: Iterable[Var], outputs: Iterable[Var]) -> "Program":
        """Returns the operations that compute `outputs` when `inputs` are given."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        given = set(inputs)
        needed = set(outputs) - given
        ops = []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                ops.append(op)
                needed.update(var for var in op.inputs if var not in given)
        return Program(inputs, tuple(reversed(ops)), outputs)

    def then(
        self, name: str, run: Callable[..., jax.Array], inputs: Iterable[Var], dtype: Any
    ) -> "Program":
        """Returns the program with the same inputs, whose output is the scalar `run(*inputs)`."""
        last = Op(name, lambda *values: [run(*values)], tuple(inputs), (Var((), np.dtype(dtype)),))
        return Program(self.inputs, (*self.ops, last), last.outputs)

    @cached_property
    def producer(self) -> dict[Var, Op]:
        return {var: op for op in self.ops for var in op.outputs}

    @cached_property
    def consumers(self) -> dict[Var, set[Op]]:
        found: dict[Var, set[Op]] = {}
        for op in self.ops:
            for var in op.inputs:
                found.setdefault(var, set()).add(op)
        return found

    def made_by(self, var: Var, *names: str) -> Op | None:
        """Returns the operation that computes `var`, if it has one of these names.

        It looks past a `hold`, which keeps the value of its first operand.
        """
        op = self.producer.get(var)
        if op is None or op.name in names:
            return op
        return self.made_by(op.inputs[0], *names) if op.name == "hold" else None

    def origin(self, var: Var, *moves: str) -> Var:
        """Returns the value from which a chain of such `moves` made `var`."""
        while move := self.made_by(var, *moves):
            var = move.inputs[0]
        return var

    def downstream(
        self, sources: Iterable[Var], passes: Callable[[Op, Var], bool] = lambda op, var: True
    ) -> set[Var]:
        """Returns `sources` and what depends on them, through outputs that `passes` allows."""
        found = set(sources)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(var for var in op.outputs if passes(op, var))
        return found

    def active(self, sources: Iterable[Var]) -> set[Var]:
        """Returns the values that have a derivative in `sources`."""
        return self.downstream(
            (var for var in sources if var.inexact),
            lambda op, var: var.inexact and op.name not in ("stop_gradient", "overflow"),
        )


def cast(value: Any, dtype: np.dtype) -> Any:
    return value if value.dtype == dtype else value.astype(dtype)


def total_size(variables: Iterable[Var]) -> int:
    return sum(var.size for var in variables)


def split_like(flat: jax.Array, variables: Sequence[Var]) -> list[jax.Array]:
    return split(flat, [var.shape for var in variables])


def iterates(op: Op) -> bool:
    return "while" in op.names
