"""A response that is one of many classes, whose F is applied without being formed."""

import jax
import jax.numpy as jnp

from fisherjax.information.expectation.job import Middle
from fisherjax.information.expectation.quadrature.integrand import Integrand
from fisherjax.information.expectation.quadrature.regularity import accepted_error

_MANY = 64  # values on the seam
_SLACK = 10  # times the error that an integral may have, for the mass and the mean score
_FLOOR = 0.25  # under the size of a score, as a power of epsilon


def has_many_classes(integrand: Integrand) -> bool:
    """Whether y is an index into so many values that their F is too large to form."""
    head, support = integrand.head, integrand.support
    is_index = head.response_count == 1 and head.program.inputs[-1].dtype.kind == "i"
    return (
        is_index
        and head.size > _MANY
        and len(support.ranges) == 1
        and not (support.atoms or support.entrywise)
    )


def over_classes(integrand: Integrand, values: list[jax.Array], probe: list[jax.Array]) -> Middle:
    """Returns the identity, for the columns sqrt(p) times the score at each y."""
    ((lo, hi),) = integrand.densities(values)[1].ranges
    y = lo + jnp.arange(integrand.head.size + 1)[:, None]

    def logs(moving: list[jax.Array]) -> jax.Array:
        return integrand.densities([*moving, *values[len(moving) :]])[0].log(jnp.minimum(y, hi)).T

    log, scores = jax.linearize(logs, values[: len(probe)])
    p = jnp.where((y <= hi).T, jnp.exp(log), 0)
    mass = p.sum(axis=1, keepdims=True)
    root = jnp.sqrt(p / mass)

    def columns(tangents: list[jax.Array]) -> jax.Array:
        return root * jnp.where(root > 0, scores(tangents), 0)

    along, slack = columns(probe), _SLACK * accepted_error(log.dtype)
    size = jnp.linalg.norm(along, axis=1) + jnp.finfo(log.dtype).eps ** _FLOOR
    ok = (abs((root * along).sum(axis=1)) <= slack * size) & (mass[:, 0] > 0)
    return Middle(
        columns, None, ~(ok & ((abs(mass[:, 0] - 1) < slack) | (not integrand.normalized)))
    )
