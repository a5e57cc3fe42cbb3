"""Outcomes that are impossible at the parameters, and possible right beside them.

At the bottom of a fringe, the probability is 0 and the score is not defined. A sum over the
possible outcomes then misses information, which may be infinite.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.line import Line
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.control import when
from fisherjax.core.tracing.program import Var
from fisherjax.information.expectation.quadrature.integrand import Integrand

_LOGARITHMS = {"log", "log1p", "xlogy", "xlog1py"}
_BESIDE = 1e-3  # a step, relative to each parameter
_ROUNDINGS = 8  # of 1, above which a probability there is more than 0


def may_have_zeros(integrand: Integrand) -> bool:
    """Whether a discrete head takes the logarithm of anything but an exponential or a sigmoid."""
    program = integrand.head.program
    moving = program.active(integrand.head.varying)

    def may_vanish(var: Var) -> bool:
        var = negation.inputs[0] if (negation := program.made_by(var, "neg")) else var
        return var in moving and not program.made_by(var, "exp", "logistic")

    logs = (op for op in program.ops if op.names & _LOGARITHMS)
    discrete = bool(integrand.support.atoms or integrand.support.ranges)
    return discrete and any(op.contains or may_vanish(op.inputs[-1]) for op in logs)


def has_moving_zero(
    integrand: Integrand,
    values: list[jax.Array],
    theta: Array,
    consts: Sequence[Array],
    data: Sequence[Array],
    n: int,
) -> jax.Array:
    """Returns for each density in `n` rows whether it has such an outcome."""
    none = jnp.zeros(n * int(np.prod(integrand.entries)), bool)
    if not may_have_zeros(integrand):
        return none
    seam, body = integrand.seam, integrand.seam.body
    values, theta, consts, data = jax.lax.stop_gradient((values, theta, consts, data))
    program = body.program.part(body.program.inputs, (*seam.varying, *seam.fixed))

    def log(values: list[jax.Array]) -> jax.Array:
        """Returns log p at the atoms and the ends of ranges, where a degenerate count has mass."""
        density, support = integrand.densities(values)
        ys = [jnp.asarray(atoms).T for atoms in support.atoms]
        for lo, hi in support.ranges:
            near = jnp.stack(jnp.broadcast_arrays(lo, lo + 1, hi - 1, hi))
            ys.append(jnp.where(jnp.isfinite(near) & (near >= lo) & (near <= hi), near, jnp.nan))
        found = jnp.concatenate([jnp.where(jnp.isnan(y), jnp.nan, density.log(y)) for y in ys])
        return jnp.tile(found, len(none) // density.count)

    def beside(step: jax.Array) -> jax.Array:
        return log(jax.vmap(lambda row: program(theta + step, *row, *consts), axis_size=n)(data))

    def is_possible_beside() -> jax.Array:
        step = Line(theta, consts, _BESIDE * jnp.where(theta == 0, 1, theta)).direction
        possible = jax.vmap(beside)(jnp.stack([step, -step])) > np.log(
            _ROUNDINGS * np.finfo(theta.dtype).eps
        )
        return (impossible & possible).any(axis=(0, 1))

    impossible = log(values) == -jnp.inf
    return when(impossible.any(), is_possible_beside, none)
