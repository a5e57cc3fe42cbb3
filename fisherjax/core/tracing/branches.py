"""The branches of `where`: which values matter only on one side, and their safe derivatives."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.tracing.primitives import ELEMENTWISE
from fisherjax.core.tracing.program import Op, Program, Var


class Condition(NamedTuple):
    """A value matters only where `predicate` equals `side`."""

    predicate: Var
    side: bool


Conditions = tuple[Condition, ...]


def conditions(
    program: Program,
    ops: Sequence[Op],
    aligned: Callable[[Op, Var, Var], bool],
    source: Callable[[Var], Var] = lambda predicate: predicate,
    by_products: bool = False,
) -> dict[Op | Var, Conditions]:
    """Returns for each of `ops` and their inputs what must hold for it to reach the outputs.

    A condition passes from an operation to its input if `aligned(op, input, predicate)`.
    `source` may replace a predicate by one that says the same. With `by_products`, `mask * value`
    counts as a branch too, which it is if the value is finite.
    """
    found: dict[Op | Var, Conditions] = dict.fromkeys((*program.inputs, *program.outputs), ())
    for op in reversed(ops):
        used = [found[var] for var in op.outputs if var in found]
        if not used:
            continue
        found[op] = reduce(_shared, used)
        for i, var in enumerate(op.inputs):
            needs = found[op]
            if op.name == "select_n" and i > 0 and op.inputs[0].dtype == bool:
                needs = (*needs, Condition(source(op.inputs[0]), i == 2))
            if by_products and op.name == "mul":
                mask = program.made_by(op.inputs[1 - i], "convert_element_type")
                if mask and mask.inputs[0].dtype == bool:
                    needs = (*needs, Condition(source(mask.inputs[0]), True))
            needs = tuple(c for c in needs if aligned(op, var, c.predicate))
            found[var] = _shared(found.get(var, needs), needs)
    return found


def _shared(a: Conditions, b: Conditions) -> Conditions:
    return tuple(condition for condition in a if condition in b)


def holds(needs: Conditions, predicates: Iterable[jax.Array]) -> jax.Array:
    sides = (p if c.side else ~p for c, p in zip(needs, predicates, strict=True))
    return reduce(jnp.logical_and, sides, jnp.asarray(True))


def guard(program: Program, sources: Iterable[Var], per_row: Iterable[Var] = ()) -> Program:
    """Returns the same function, with no derivative from a branch that is not selected.

    In reverse mode such a branch multiplies a zero cotangent by its own derivative, and gives NaN
    if that is not finite. This stops the gradient at the entrance of the branch.
    """
    active, varies = program.active(sources), program.downstream(per_row)

    def aligned(op: Op, var: Var, predicate: Var) -> bool:
        if predicate in varies and var not in varies:  # keep shared work out of the rows
            return False
        stays = program.made_by(var, *ELEMENTWISE)  # or else the entrance is here
        within = stays and op.name in ELEMENTWISE and var.shape == predicate.shape
        return not predicate.shape or bool(within)

    needs = conditions(program, [o for o in program.ops if active & set(o.outputs)], aligned)
    # A predicate may be computed after its branch, or from it, so copies are computed first.
    early: dict[Var, Var] = {}
    ops = []
    for op in program.ops:
        new = [
            tuple(c for c in needs.get(op, ()) if c not in needs[var]) if var in active else ()
            for var in op.inputs
        ]
        if op.name not in ELEMENTWISE:
            new = [tuple(c for c in cs if not c.predicate.shape) for cs in new]
        predicates = [c.predicate for cs in new for c in cs]
        if predicates:
            copies = (early.setdefault(var, Var(var.shape, var.dtype)) for var in predicates)
            run = partial(_run_guarded, op, new)
            op = dataclasses.replace(op, run=run, inputs=(*op.inputs, *copies))
        ops.append(op)
    if not early:
        return program
    decide = program.part(program.inputs, early)

    def run_early(*values: jax.Array) -> list[jax.Array]:
        return decide(*jax.lax.stop_gradient(values))

    first = Op("predicates", run_early, program.inputs, tuple(early.values()))
    return Program(program.inputs, (first, *ops), program.outputs)


def _run_guarded(op: Op, needs: Sequence[Conditions], *values: jax.Array) -> Sequence[jax.Array]:
    operands, predicates = list(values[: len(needs)]), iter(values[len(needs) :])
    for i, need in enumerate(needs):
        if need:
            live = holds(need, [next(predicates) for _ in need])
            operands[i] = jnp.where(live, operands[i], jax.lax.stop_gradient(operands[i]))
    if any(c.predicate.shape for need in needs for c in need):
        operands = [jnp.broadcast_to(value, op.outputs[0].shape) for value in operands]
    return op.run(*operands)
