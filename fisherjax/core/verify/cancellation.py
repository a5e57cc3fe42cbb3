"""Parameters that cancel out of the likelihood, such as the intercept of a Cox model.

Their information is rounding error, which a matrix scaled to a unit diagonal cannot tell from
little information in small units.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import cut_of
from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Columns
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array, Flag, frozen, host_or_traced, is_traced, namespace
from fisherjax.core.runtime.attempts import is_left_for_later
from fisherjax.core.runtime.compiling import jit, jit_if_traced
from fisherjax.core.runtime.control import when
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import total_size
from fisherjax.core.verify.verdict import EXAMPLE_ROWS

# One observation's information in a parameter's own size, as a power of epsilon, that may be noise.
_FAINT = 0.4
_SIZE_OF_ZERO = 1e-4  # that is assumed for a parameter which is exactly 0
_AWAY = 1e-2  # from theta, in standard errors of one observation
_APART, _POINTS = 0.6, 6  # the spacing of the points there, as a power of epsilon, and their number
_NOISY = 1e-2  # the share of a score's square that varies between them, if it is rounding error
_EXPLAINED = 1e4  # the most information that such noise accounts for, in units of noise / eps


def find_cancelled(
    problem: Problem, order: int, information: Array, rows: Callable[[], Rows] | None = None
) -> Array | None:
    """Returns which parameters cancel out in a few `rows()`, or None if none is seen to."""
    likelihood, theta = problem.likelihood, problem.theta
    if not can_cancel(likelihood):
        return None
    is_faint = _is_faint(order, *host_or_traced((theta, information)))
    if is_left_for_later(is_faint) if is_traced(is_faint) else not is_faint:
        return None
    sample = rows() if rows else problem.sample(EXAMPLE_ROWS)
    absent = _find_noise(
        likelihood, order, is_faint, theta, problem.consts, information, sample.columns
    )
    return absent if is_traced(absent) or np.asarray(absent).any() else None


def can_cancel(likelihood: Likelihood) -> bool:
    """Whether a parameter may cancel out: not if all enter through one product with the data."""
    cut = cut_of(likelihood)
    return cut.chained or bool(cut.direct) or total_size(cut.etas) > 1 or len(cut.lookups) > 1


@jit_if_traced(0)
def _is_faint(order: int, theta: Array, information: Array) -> Flag:
    """Whether one observation says so little about some parameter that it may be nothing."""
    xp = namespace((theta, information))
    size = xp.where(theta == 0, _SIZE_OF_ZERO, xp.minimum(abs(theta), 1))
    # A Hessian keeps the rounding error of its terms, and a product of scores only its square.
    noise = np.finfo(theta.dtype).eps ** (_FAINT if order == 2 else 2 * _FAINT)
    return (abs(information) * size**2 < noise).any()


@jit(0, 1, brief=True)
def _find_noise(likelihood: Likelihood, order: int, is_faint: Flag, *at: Any) -> Array:
    none: Array = np.zeros(likelihood.theta.size, bool)
    return when(is_faint, lambda: _is_noise(likelihood, order, *at), none)


def _is_noise(
    likelihood: Likelihood,
    order: int,
    theta: Array,
    consts: Sequence[Array],
    information: Array,
    sample: Columns,
) -> jax.Array:
    """Returns for each parameter whether its scores and its `information` are rounding error.

    Between points that are almost the same, a real score barely changes, and rounding error changes
    wholly. The points are away from `theta`, where all scores may vanish because the fit is exact.
    """
    eps, modes = float(jnp.finfo(theta.dtype).eps), likelihood.modes(order)
    size = jnp.where(theta == 0, 1, jnp.abs(theta))
    direction = Line(theta, consts, jnp.minimum(natural_scale(theta, information), size)).direction
    steps = _AWAY + eps**_APART * jnp.arange(_POINTS, dtype=theta.dtype)

    def score(t: jax.Array, row: Sequence[Array], w: jax.Array) -> jax.Array:
        at = theta + t * direction
        f = likelihood.near(at, row, consts)
        return modes.gradient(lambda moved: jnp.sum((w > 0) * f(moved)))(at)

    with full_products(theta.dtype):
        scores = jax.lax.map(lambda t: jax.vmap(partial(score, t))(*sample), steps)
    noise, power = jnp.var(scores, axis=0).mean(axis=0), jnp.mean(scores**2, axis=(0, 1))
    # Terms of size g leave noise of about (eps g)² in a squared score, and eps g² in a Hessian.
    # More than that comes from rows outside the sample.
    return (noise > _NOISY * power) & (jnp.abs(information) < _EXPLAINED * noise / eps)


@jit_if_traced()
def without(matrix: Array, information: Array, absent: Array) -> tuple[Array, Array]:
    """Returns both with zeros for the `absent` parameters. The matrix keeps its derivatives."""
    xp = namespace((matrix, information, absent))
    matrix, absent = xp.asarray(matrix), xp.asarray(absent)
    lost = frozen(xp.where(absent[:, None] | absent, matrix, 0))
    return matrix - lost, xp.where(absent, 0, information)
