"""The derivatives of the values on a seam."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.engine.assemble import columns
from fisherjax.engine.branches import guard
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.program import Var, total_size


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
    inputs, modes, at = (*wrt, *rest), body.modes(1), list(wrt.values())
    found: dict[Var, Linear] = {}

    def add(group: list[Var], passengers: Sequence[Var] = ()) -> None:
        part = body.program.part(inputs, [*group, *passengers])
        run = body.reversible(guard(part, inputs, [var for var in inputs if var in body.per_row]))

        def compute(at: list[Any]) -> tuple[list[jax.Array], list[jax.Array]]:
            values = run(*at, *rest.values())
            return values[: len(group)], values

        reverse = modes.reverse and (total_size(group) <= total_size(wrt) or not modes.forward)
        derivative = (jax.jacrev if reverse else jax.jacfwd)(compute, has_aux=True)
        blocks: Any
        blocks, values = derivative(at) if group and at else ([[]] * len(group), compute(at)[1])
        found.update(zip(passengers, map(Linear, values[len(group) :]), strict=True))
        for var, value, block in zip(group, values, blocks, strict=False):
            pieces = [piece.reshape(*var.shape, -1) for piece in block]
            found[var] = Linear(value, columns(pieces or [jnp.zeros((*var.shape, 0), var.dtype)]))

    costly = [v for v in varying if any(op.work for op in body.program.part(inputs, [v]).ops)]
    add(costly, fixed)
    for var in varying:
        if var not in costly:
            add([var])
    return [found[var] for var in (*varying, *fixed)]


@jax.custom_jvp
def without_derivative(refused: jax.Array, value: jax.Array) -> jax.Array:
    """Zero, with a derivative in `value` that is NaN where `refused`. Both have a leading batch."""
    return jnp.zeros(len(refused), value.real.dtype)


@without_derivative.defjvp
def _without_derivative_jvp(primals: Any, tangents: Any) -> Any:
    (refused, value), change = primals, tangents[1]
    factor = jnp.where(refused, jnp.nan, 0).astype(value.real.dtype)
    return without_derivative(*primals), factor * change.real.reshape(len(change), -1).sum(axis=1)
