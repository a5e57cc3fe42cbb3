"""Reverse derivatives through loops that JAX can differentiate only forward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from fisherjax.core.inputs.parameters import split
from fisherjax.core.runtime.arrays import Array, PyTree, replaced
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.modes import over_basis
from fisherjax.core.tracing.program import Program

_COLUMNS = 16  # of a Jacobian that are computed at once


def in_any_mode(f: Callable[..., tuple[PyTree, PyTree]]) -> Callable[..., tuple[PyTree, PyTree]]:
    """Returns `f`, whose loops have only forward derivatives, with those of any mode and order.

    `f(*inputs)` gives arrays for many independent problems, on their last axis, and further results
    without derivatives. Each input has an entry for each problem on its first axis, or one for all.
    The Jacobian is in the few inputs of one problem, so reverse mode stores nothing from the loops.
    """
    wrapped = jax.custom_jvp(lambda *inputs: f(*inputs))

    def jvp(inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
        moving = [i for i, tangent in enumerate(tangents) if moves(tangent)]
        if not moving:
            results = wrapped(*inputs)
            return results, zero_from_primal(results, symbolic_zeros=True)
        (values, slopes), others = in_any_mode(partial(_with_jacobian, f, moving))(*inputs)
        rows = [row for i in moving for row in tangents[i].reshape(len(tangents[i]), -1).T]
        steps = jnp.stack(jnp.broadcast_arrays(*rows))

        def change(slope: jax.Array) -> jax.Array:
            return (slope * jnp.expand_dims(steps, range(1, slope.ndim - 1))).sum(axis=0)

        zeros = zero_from_primal(others, symbolic_zeros=True)
        return (values, others), (jax.tree.map(change, slopes), zeros)

    wrapped.defjvp(lenient(jvp), symbolic_zeros=True)
    return wrapped


def with_derivatives_of[Result](
    plain: Callable[[Any], Result], fast: Callable[[Any], Result]
) -> Callable[[Any], Result]:
    """Returns `fast`, which gives way to the equal function `plain` if it is differentiated."""

    def run(tree: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(tree)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> PyTree:
            moving = [i for i, tangent in enumerate(tangents) if moves(tangent)]

            def moved(*values: jax.Array) -> Result:
                return plain(jax.tree.unflatten(structure, replaced(primals, moving, values)))

            return jax.jvp(moved, [primals[i] for i in moving], [tangents[i] for i in moving])

        wrapped = jax.custom_jvp(lambda *leaves: fast(jax.tree.unflatten(structure, leaves)))
        wrapped.defjvp(lenient(jvp), symbolic_zeros=True)
        return wrapped(*leaves)

    return run


def if_moved(require: Callable[[], object], value: jax.Array) -> jax.Array:
    """Returns `value`. A derivative in it calls `require()`, which may raise a clear error."""
    same = jax.custom_jvp(lambda v: v)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        if moves(tangents[0]):
            require()
        return primals[0], tangents[0]

    same.defjvp(jvp, symbolic_zeros=True)
    return same(value)


def moves(tangent: jax.Array | SymbolicZero) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _with_jacobian(f: Callable[..., PyTree], moving: list[int], *inputs: jax.Array) -> PyTree:
    """Returns the results of `f`, with their derivatives in each entry of the `moving` inputs."""
    at = [inputs[i] for i in moving]

    def moved(values: list[jax.Array]) -> PyTree:
        return f(*replaced(inputs, moving, values))

    def column(unit: jax.Array) -> PyTree:
        steps = split(unit, [value.shape[1:] for value in at])
        steps = [jnp.broadcast_to(s, v.shape) for s, v in zip(steps, at, strict=True)]
        return jax.jvp(moved, (at,), (steps,), has_aux=True)

    values, slopes, others = over_basis(column, sum(v[0].size for v in at), at[0].dtype, _COLUMNS)
    values, others = jax.tree.map(lambda v: v[0], (values, others))
    return (values, slopes), others


def reversible(program: Program) -> Callable[..., list[jax.Array]]:
    """Returns `program` as one problem of `in_any_mode`, reading only the inputs it needs."""
    used = [i for i, v in enumerate(program.inputs) if v in {*program.consumers, *program.outputs}]
    part = Program(tuple(program.inputs[i] for i in used), program.ops, program.outputs)
    if any(var.dtype.kind == "c" for var in part.inputs if var.inexact):
        return program

    def one(*inputs: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = list(zip(part.outputs, part(*(v[0] for v in inputs)), strict=True))
        return [r[..., None] for var, r in results if var.inexact], [
            r for var, r in results if not var.inexact
        ]

    def run(*inputs: Array) -> list[jax.Array]:
        real, others = map(iter, in_any_mode(one)(*(jnp.asarray(inputs[i])[None] for i in used)))
        return [next(real)[..., 0] if var.inexact else next(others) for var in part.outputs]

    return run


@jax.custom_jvp
def without_derivative(refused: jax.Array, value: jax.Array) -> jax.Array:
    """Returns zeros whose derivative in `value` is NaN where `refused`. Both have a batch axis."""
    # It reads both, or under `vmap` JAX would give it fewer axes than its derivative.
    return (refused & jnp.isnan(value).any() & False).astype(value.real.dtype)


@without_derivative.defjvp
@lenient
def _without_derivative_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    (refused, value), change = primals, tangents[1]
    factor = jnp.where(refused, jnp.nan, 0).astype(value.real.dtype)
    return without_derivative(*primals), factor * change.real.reshape(len(change), -1).sum(axis=1)
