"""The derivatives of the values on a seam, and derivatives that pass through an integrator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from fisherjax.arrays import PyTree
from fisherjax.engine.assemble import columns
from fisherjax.engine.branches import guard
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.modes import over_basis
from fisherjax.engine.program import Var, total_size
from fisherjax.parameters import split


class Linear(NamedTuple):
    value: jax.Array
    jacobian: jax.Array | None = None  # shaped like the value, with one more axis


def linearize(
    body: Likelihood,
    wrt: dict[Var, Any],
    rest: dict[Var, Any],
    varying: Sequence[Var],
    fixed: Sequence[Var] = (),
) -> list[Linear]:
    """The values of `varying` with their Jacobians in `wrt`, and then those of `fixed`.

    Values behind a solver are taken together, so that it runs once. Each other value is taken
    alone, so that no solver is run backward for its sake.
    """
    inputs, modes = (*wrt, *rest), body.modes(1)
    program, found = body.program, {}
    costly = [var for var in varying if any(op.work for op in program.part(inputs, [var]).ops)]
    groups = [(costly, list(fixed)), *(([var], []) for var in varying if var not in costly)]
    for group, passengers in groups:
        part = program.part(inputs, [*group, *passengers])
        part = guard(part, inputs, [var for var in inputs if var in body.per_row])

        def compute(at: list[Any], part: Any = part, count: int = len(group)) -> Any:
            values = part(*at, *rest.values())
            return values[:count], values

        if not (group and wrt):
            blocks, values = [[] for _ in group], compute(list(wrt.values()))[1]
        else:
            is_short = total_size(group) <= total_size(wrt)
            reverse = modes.reverse and (is_short or not modes.forward)
            derivative = jax.jacrev if reverse else jax.jacfwd
            blocks, values = derivative(compute, has_aux=True)(list(wrt.values()))
        found |= {
            var: Linear(v)
            for var, v in zip(passengers, values[len(group) :], strict=True)
            if var not in varying
        }
        for var, value, block in zip(group, values, blocks, strict=False):
            pieces = [piece.reshape(*var.shape, -1) for piece in block]
            found[var] = Linear(value, columns(pieces or [jnp.zeros((*var.shape, 0), var.dtype)]))
    return [found[var] for var in (*varying, *fixed)]


def in_any_mode(f: Callable[..., tuple[jax.Array, PyTree]]) -> Callable[..., Any]:
    """`f`, whose loops have only forward derivatives, with derivatives of every mode and order.

    `f(*inputs)` gives an array for many independent problems, on its last axis, and further results
    without derivatives. Each input has an entry for each problem on its first axis, or one for all.
    The Jacobian is in the few inputs of one problem, so reverse mode stores nothing from the loops.
    """
    wrapped = jax.custom_jvp(lambda *inputs: f(*inputs))

    def jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [
            i
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        ]
        if not moving:
            results = wrapped(*inputs)
            return results, zero_from_primal(results, symbolic_zeros=True)
        stack, others = in_any_mode(partial(_with_jacobian, f, moving))(*inputs)
        steps = [row for i in moving for row in tangents[i].reshape(len(tangents[i]), -1).T]
        change = sum(slope * step for slope, step in zip(stack[1:], steps, strict=True))
        return (stack[0], others), (change, zero_from_primal(others, symbolic_zeros=True))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _with_jacobian(f: Callable[..., Any], moving: list[int], *inputs: jax.Array) -> Any:
    """The result of `f`, stacked on its derivative in each entry of the `moving` inputs."""
    at = [inputs[i] for i in moving]

    def moved(values: list[jax.Array]) -> Any:
        changed = dict(zip(moving, values, strict=True))
        return f(*(changed.get(i, value) for i, value in enumerate(inputs)))

    def column(unit: jax.Array) -> Any:
        steps = split(unit, [value.shape[1:] for value in at])
        steps = [jnp.broadcast_to(s, v.shape) for s, v in zip(steps, at, strict=True)]
        return jax.jvp(moved, (at,), (steps,), has_aux=True)

    values, slopes, others = over_basis(column, sum(v[0].size for v in at), at[0].dtype, 16)
    return jnp.concatenate([values[:1], slopes]), jax.tree.map(lambda v: v[0], others)


@jax.custom_jvp
def without_derivative(refused: jax.Array, value: jax.Array) -> jax.Array:
    """Zero, with a derivative in `value` that is NaN where `refused`. Both have a leading batch."""
    return jnp.zeros(len(refused), value.real.dtype)


@without_derivative.defjvp
def _without_derivative_jvp(primals: Any, tangents: Any) -> Any:
    (refused, value), change = primals, tangents[1]
    factor = jnp.where(refused, jnp.nan, 0).astype(value.real.dtype)
    return without_derivative(*primals), factor * change.real.reshape(len(change), -1).sum(axis=1)
