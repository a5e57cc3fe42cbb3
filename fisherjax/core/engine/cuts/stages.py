"""Places at which XLA must store a value, and not compute it again in each loop that reads it.

On a CPU it would repeat a model's coefficients, and even its sines, for every entry of a Jacobian.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.runtime.fusion import computed_once
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.program import Op, Program, Var

_WIDE = 256  # entries, from which a value is computed in a long loop
_MANY = 100  # operations on narrow values, from which they are worth a stage of their own


def in_stages(program: Program, sources: Sequence[Var], per_row: set[Var]) -> Program:
    """Returns the same function, for derivatives in `sources`."""
    if not on_cpu():
        return program
    active = program.active(sources)

    def is_wide(var: Var) -> bool:
        return var.size >= _WIDE or var in per_row

    def stored(op: Op) -> Op:
        result = op.outputs[0]
        if result not in active or not is_wide(result):
            return op
        if len(op.inputs) == 1 and _is_trigonometric(op):
            return replace(op, run=partial(_with_stored_slope, op))
        # A loop that interleaves real and imaginary parts is not vectorised.
        if op.name == "stack" and program.made_by(op.inputs[0], "real"):
            return replace(op, run=lambda *parts: op.run(*computed_once(parts)))
        return op

    return _narrow_first(replace(program, ops=tuple(map(stored, program.ops))), active, is_wide)


def _is_trigonometric(op: Op) -> bool:
    return op.name in ("sin", "cos") or (op.name == "exp" and op.outputs[0].dtype.kind == "c")


def _with_stored_slope(op: Op, value: jax.Array) -> list[jax.Array]:
    def plain(v: jax.Array) -> jax.Array:
        return op.run(v)[0]

    def jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        at = computed_once(primals[0])
        result, slope = computed_once(jax.jvp(plain, (at,), (jnp.ones_like(at),)))
        return result, slope * tangents[0]

    wrapped = jax.custom_jvp(plain)
    wrapped.defjvp(lenient(jvp))
    return [wrapped(value)]


def _narrow_first(program: Program, active: set[Var], is_wide: Callable[[Var], bool]) -> Program:
    """Returns the function with a first stage of the coefficients that need no wide value."""
    late = program.downstream(filter(is_wide, active))
    first = [op for op in program.ops if late.isdisjoint((*op.inputs, *op.outputs))]
    made = {var for op in first for var in op.outputs if var in active}
    if len(made) < _MANY:
        return program
    second = [op for op in program.ops if not late.isdisjoint((*op.inputs, *op.outputs))]
    copies = {var: replace(var) for op in second for var in op.inputs if var in made}
    if not copies:
        return program
    store = Op("copy", lambda *values: computed_once(values), (*copies,), (*copies.values(),))
    second = [replace(op, inputs=tuple(copies.get(var, var) for var in op.inputs)) for op in second]
    return replace(program, ops=(*first, store, *second))
