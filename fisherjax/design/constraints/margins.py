"""A condition as numbers that say by how much it holds, so that a search can steer towards it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.arrays import Array
from fisherjax.core.tracing.program import Program, Var

_Sides = tuple[Var, Var | None]  # the first must be at least the second, or 0
_SAME = ("reshape", "squeeze", "copy")


def margins(program: Program, conditions: Sequence[Var]) -> Callable[..., jax.Array]:
    """Returns a function whose entries are all 0 or more just if the `conditions` hold.

    A condition is a boolean, or a number that must be 0 or more. This looks through `all`,
    comparisons, minima and maxima. The last entry is the verdict, for a strict inequality.
    """
    sides = [pair for var in conditions for pair in _sides(program, var)]
    wanted = [*conditions, *(var for pair in sides for var in pair if var)]
    part = program.part(program.inputs, wanted)

    def run(*inputs: Array) -> jax.Array:
        known = dict(zip(wanted, part(*inputs), strict=True))

        def number(var: Var | None) -> jax.Array:
            return jnp.zeros(()) if var is None else known[var].astype(float)

        def gap(upper: Var, lower: Var | None) -> jax.Array:
            if upper.dtype == bool and not lower:
                return 2 * number(upper) - 1
            return number(upper) - number(lower)

        verdict = jnp.stack([(gap(var, None) >= 0).all() for var in conditions]).all()
        last = jnp.where(verdict, 1, -1e-200)  # too small to steer the search
        return jnp.concatenate([*(gap(*pair).ravel() for pair in sides), last[None]])

    return run


def _sides(program: Program, var: Var) -> list[_Sides]:
    if op := program.made_by(var, *_SAME, "reduce_and", "reduce_min", "concatenate", "and", "min"):
        return [pair for each in op.inputs for pair in _sides(program, each)]
    if not (op := program.made_by(var, "sub", "ge", "gt", "le", "lt", "eq")):
        return [(var, None)]
    a, b = op.inputs[:: -1 if op.name in ("le", "lt") else 1]
    if op.name == "eq":
        return [(a, b), (b, a)]
    if (least := program.made_by(a, "reduce_min")) and not b.shape:
        return [(least.inputs[0], b)]
    if (most := program.made_by(b, "reduce_max")) and not a.shape:
        return [(a, most.inputs[0])]
    return [(a, b)]
