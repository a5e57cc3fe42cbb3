"""Kinks whose jumps in the score hold information that the Hessian does not."""

from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.arrays import PyTree
from fisherjax.compiling import jit
from fisherjax.engine.differences import Line, iterates, natural_scale
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.passes import Rows
from fisherjax.precision import full_products

_MATERIAL = 0.05  # the share of the change in the score that kinks may account for


def may_have_kinks(likelihood: Likelihood) -> bool:
    """Whether the score can jump at a place that depends on y.

    At other kinks, such as those of a ReLU, the jump has mean zero and the Hessian misses nothing
    on average. At these it misses a point mass: all of a Laplace location's information.
    """
    return any(
        op.outputs[0] in likelihood.from_y and not iterates(op) for op in likelihood.suspects
    )


@jit(0)
def kinked(
    likelihood: Likelihood, theta: Any, consts: list[Any], curvature: Any, sample: Rows
) -> jax.Array:
    """For each parameter, whether its score changes by jumps that the Hessian does not see.

    Compares the change in the score across a stretch of a line with the integral of the Hessian.
    For a continuous score the gap closes as the grid is refined. For jumps it stays.
    `curvature` is the diagonal of the Hessian for one observation.
    """
    modes, count = likelihood.modes(2), jnp.sum(sample.weights)

    def term(moved: jax.Array, row: list[Any], w: jax.Array) -> jax.Array:
        return jnp.sum(w * likelihood.near(theta, row, consts)(moved))

    def total(moved: jax.Array) -> jax.Array:
        return jax.vmap(term, (None, 0, 0))(moved, *sample).sum()

    # Where the kinks hold all the information, only the scores know the scale.
    scores = jax.vmap(modes.gradient(term), (None, 0, 0))(theta, *sample)
    spread = jnp.sum(scores**2, axis=0) / jnp.sum(sample.weights**2)
    line = Line(theta, consts, natural_scale(theta, jnp.abs(curvature) + spread, 1e9))
    direction = line.direction

    def gap(reach: jax.Array, panels: jax.Array) -> jax.Array:
        def node(i: jax.Array, sums: PyTree) -> PyTree:
            at = theta + reach * (2 * i / panels - 1).astype(theta.dtype) * direction
            score, product = modes.hessian_product(modes.gradient(total), at)
            end = (i == panels).astype(theta.dtype) - (i == 0)
            weight = reach * (2 - jnp.abs(end)) / panels
            return sums[0] + end * score, sums[1] + weight * product(direction)

        change, integral = jax.lax.fori_loop(0, panels + 1, node, (jnp.zeros_like(theta),) * 2)
        size = jnp.max(line.scale * (jnp.abs(change) + jnp.abs(integral)))
        rounding = jnp.sqrt(jnp.finfo(theta.dtype).eps) * count
        return line.scale * (change - integral) / (size + rounding)

    def refine(state: PyTree) -> PyTree:
        reach, panels, previous, _ = state
        now = gap(reach, panels)
        left_domain = ~jnp.isfinite(now).all()
        now = jnp.where(left_domain, 0, now)
        more = jnp.where(
            left_domain, reach > 1e-4, (jnp.abs(now) > _MATERIAL).any() & (panels < 512)
        )
        stays = jnp.abs(now - previous) < jnp.abs(now) / 4
        return (
            jnp.where(left_domain, reach / 4, reach),
            jnp.where(left_domain, 8, 4 * panels),
            jnp.where(more | stays, now, 0),
            more,
        )

    with full_products(theta.dtype):
        state = jnp.asarray(0.5, theta.dtype), jnp.asarray(8), jnp.zeros_like(theta), True
        return jnp.abs(jax.lax.while_loop(lambda s: s[3], refine, state)[2]) > _MATERIAL
