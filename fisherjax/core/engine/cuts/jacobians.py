"""The derivatives of the values on a seam."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import columns
from fisherjax.core.engine.cuts.stages import in_stages
from fisherjax.core.inputs.parameters import Shape, split
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.modes import over_basis
from fisherjax.core.tracing.program import Var, total_size

_IN_FLIGHT = 1 << 25  # numbers in the derivatives of intermediate values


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
    """Returns the values of `varying` with their Jacobians in `wrt`, and then those of `fixed`.

    Values behind a solver are taken together, so that it runs once. Each other value is taken
    alone, so that no solver is run backward for its sake.
    """
    inputs, modes, at = (*wrt, *rest), body.modes(1), list(wrt.values())
    found: dict[Var, Linear] = {}

    def add(group: list[Var], constants: Sequence[Var] = ()) -> None:
        part = body.program.part(inputs, [*group, *constants])
        guarded = guard(part, inputs, [var for var in inputs if var in body.per_row])
        run = body.reversible(in_stages(guarded, list(wrt), body.per_row))

        def compute(at: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            values = run(*at, *rest.values())
            return values[: len(group)], values

        reverse = modes.reverse and (total_size(group) <= total_size(wrt) or not modes.forward)
        numbers = sum(total_size(op.outputs) + reverse * op.work for op in part.ops)
        shapes = [var.shape for var in (group if reverse else wrt)]
        most = max(1, _IN_FLIGHT // max(numbers, 1))
        derivative = partial(_jacobian, compute, reverse, shapes, most)
        blocks: Any
        blocks, values = derivative(at) if group and at else ([[]] * len(group), compute(at)[1])
        found.update(zip(constants, map(Linear, values[len(group) :]), strict=True))
        for var, value, block in zip(group, values, blocks, strict=False):
            pieces = [piece.reshape(*var.shape, -1) for piece in block]
            found[var] = Linear(value, columns(pieces or [jnp.zeros((*var.shape, 0), var.dtype)]))

    costly = [v for v in varying if any(op.work for op in body.program.part(inputs, [v]).ops)]
    add(costly, fixed)
    for var in varying:
        if var not in costly:
            add([var])
    return [found[var] for var in (*varying, *fixed)]


def _jacobian(
    f: Callable[..., Any], reverse: bool, shapes: list[Shape], most: int, at: list[jax.Array]
) -> tuple[Any, Any]:
    """Returns `jax.jacfwd(f, has_aux=True)(at)`, taking at `most` so many directions at a time.

    `shapes` are those of the results in `reverse`, and otherwise those of `at`.
    """
    size, dtype = sum(map(math.prod, shapes)), at[0].dtype
    if size <= most:
        return (jax.jacrev if reverse else jax.jacfwd)(f, has_aux=True)(at)
    if reverse:
        _, pull, values = jax.vjp(f, at, has_aux=True)
        stacked = over_basis(lambda unit: pull(split(unit, shapes))[0], size, dtype, most)
        parts = (split(v.reshape(size, -1).T, shapes) for v in stacked)
        return [[jnp.moveaxis(v, 0, -1) for v in each] for each in zip(*parts, strict=True)], values

    def along(unit: jax.Array) -> list[jax.Array]:
        return jax.jvp(f, (at,), (split(unit, shapes),), has_aux=True)[1]

    return [[jnp.moveaxis(v, 0, -1)] for v in over_basis(along, size, dtype, most)], f(at)[1]
