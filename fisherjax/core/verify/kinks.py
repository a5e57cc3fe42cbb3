"""Kinks whose jumps in the score hold information that the Hessian does not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.line import UNCAPPED, Line, natural_scale
from fisherjax.core.engine.passes import Columns
from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import Array, Flag, PyTree, host_or_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import when
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Op
from fisherjax.core.tracing.switches import bends, switches, without_bends
from fisherjax.core.verify.kink_sample import kink_sample

_MATERIAL = 0.05  # the share of the change in the score that kinks may account for
_VISIBLE = 1e-3  # the share that is more than the error of the finest grid, as for a Huber loss
_ONE_SIDED = 0.9  # the net share of the jumps above which they have one sign
_SIGNIFICANT = 4  # standard errors by which their sum may miss zero
_IMPROBABLE = 10  # a change in one term that shows an edge of the support, behind a guard
_COARSEST, _FINEST = 8, 512  # panels
_WIDE = 0.5  # standard errors of one observation
_WIDE_FOR_A_TOTAL = 4.0  # which is a single observation, but may hold many kinks
_ROWS = 256
_NARROW = 1e-5  # a reach that crosses only the kinks at the point itself
_SHORTEST = 1e-4  # reach, to which one that leaves the domain may shrink


class Jumps(NamedTuple):
    """Of the score, along a stretch of a line."""

    material: Array  # for each parameter, whether they are a real share of the change in its score
    centred: Any  # whether they have both signs, and a sum that could be chance

    @property
    def missed(self) -> Array:
        """Which scores have jumps that the Hessian misses on average."""
        return self.material & ~self.centred


def _may_have_kinks(likelihood: Likelihood) -> bool:
    """Whether the score can jump at a place that depends on y.

    There the Hessian may miss a point mass: all of a Laplace location's information.
    """
    responses = likelihood.from_y or likelihood.per_row  # a function that ignores y has them in x
    return any(op.outputs[0] in responses for op in (*switches(likelihood), *_loops(likelihood)))


def _has_only_bends(likelihood: Likelihood) -> bool:
    return len(bends(likelihood)) == len(switches(likelihood)) and not _loops(likelihood)


def _loops(likelihood: Likelihood) -> list[Op]:
    """Returns the `while` loops that read y. A solver of the mean alone has only noise to show."""
    loops = (op for op in likelihood.suspects if op.name == "while")
    return [op for op in loops if op.outputs[0] in likelihood.from_y]


def _wide_reach(likelihood: Likelihood, sample: Columns) -> float:
    is_total = sample.weights.size == 1 and any(var.size > 1 for var in likelihood.responses)
    return _WIDE_FOR_A_TOTAL if is_total else _WIDE


@jit(0)
def _score_jumps(
    likelihood: Likelihood,
    theta: Array,
    consts: Sequence[Array],
    curvature: Array,
    sample: Columns,
    reach: float,
    is_thorough: Flag,
) -> Jumps:
    """Returns what is seen within `reach` standard errors of one observation, bends apart.

    Compares the change in the score along a line with the integral of the Hessian. For a continuous
    score the gap closes as the grid is refined. For jumps it stays. `curvature` is the diagonal of
    the Hessian for one observation. Unless it `is_thorough`, it stops if the gap is small.
    """
    modes, count, dtype = likelihood.modes(2), jnp.sum(sample.weights), theta.dtype
    straightened = without_bends(likelihood)

    def terms(moved: Array, row: Sequence[Array]) -> jax.Array:
        return straightened.near(theta, row, consts)(moved)

    def term(moved: jax.Array, row: Sequence[Array], w: jax.Array) -> jax.Array:
        return jnp.sum(w * terms(moved, row))

    def total(moved: jax.Array) -> jax.Array:
        return jax.vmap(term, (None, 0, 0))(moved, *sample).sum()

    def all_terms(moved: Array) -> jax.Array:
        return jax.vmap(terms, (None, 0), axis_size=len(sample.weights))(moved, sample.data)

    # Where the kinks hold all the information, only the scores know the scale.
    scores = jax.vmap(modes.gradient(term), (None, 0, 0))(theta, *sample)
    spread = jnp.sum(scores**2, axis=0) / jnp.sum(sample.weights**2)
    line = Line(theta, consts, natural_scale(theta, jnp.abs(curvature) + spread, UNCAPPED))
    direction, central = line.direction, all_terms(theta)

    def gaps(reach: jax.Array, panels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each score's relative gap, or NaN beyond an edge; and if they are centred."""
        width = (2 * reach / panels).astype(dtype)

        def node(i: jax.Array, state: PyTree) -> PyTree:
            before, (change, integral, moments) = state
            at = theta + (i.astype(dtype) * width - reach) * direction
            score, product = modes.hessian_product(modes.gradient(total), at)
            is_inside = (abs(all_terms(at) - central) < _IMPROBABLE + reach**2).all()
            now = jnp.stack([jnp.where(is_inside, score, jnp.nan), product(direction)])
            before = jnp.where(i == 0, now, before)
            rise, area = now[0] - before[0], (i > 0) * width * (now[1] + before[1]) / 2
            jump = direction @ (rise - area)
            moments += jnp.stack([jump, abs(jump), jump**2])
            return now, (change + rise, integral + area, moments)

        zeros = jnp.zeros_like(theta)
        state = jnp.stack([zeros, zeros]), (zeros, zeros, jnp.zeros(3, dtype))
        change, integral, (net, gross, squares) = jax.lax.fori_loop(0, panels + 1, node, state)[1]
        size = jnp.max(line.scale * (jnp.abs(change) + jnp.abs(integral)))
        size += jnp.sqrt(jnp.finfo(dtype).eps) * count
        is_chance = abs(net) < jnp.minimum(_ONE_SIDED * gross, _SIGNIFICANT * jnp.sqrt(squares))
        return line.scale * (change - integral) / size, is_chance & (gross > _VISIBLE * size)

    def refine(state: PyTree) -> PyTree:
        reach, panels, previous, _, _ = state
        now, centred = gaps(reach, panels)
        left_domain = ~jnp.isfinite(now).all()
        now = jnp.where(left_domain, 0, now)
        is_open = (jnp.abs(now) > _MATERIAL).any() | is_thorough
        more = jnp.where(left_domain, reach > _SHORTEST, is_open & (panels < _FINEST))
        stays = jnp.abs(now - previous) < jnp.abs(now) / 4
        return (
            jnp.where(left_domain, reach / 4, reach),
            jnp.where(left_domain, _COARSEST, 4 * panels),
            jnp.where(more | stays, now, 0),
            centred,
            more,
        )

    with full_products(dtype):
        state = jnp.asarray(reach, dtype), jnp.asarray(_COARSEST), 0 * theta, False, True
        _, _, shares, centred, _ = jax.lax.while_loop(lambda s: s[4], refine, state)
    return Jumps(jnp.abs(shares) > _MATERIAL, centred)


def missed_jumps(problem: Problem, information: Array, on_kink: Flag | bool) -> Array:
    """Returns which scores have jumps that the Hessian misses on average.

    A point that is `on_kink` needs more than an absence of evidence: that kink must be a bend, or
    be one of many whose jumps have mean zero.
    """
    likelihood, none = problem.likelihood, np.zeros(problem.theta.size, bool)
    if _has_only_bends(likelihood):
        return none

    def jumps(reach: float | None) -> Jumps:
        rows = kink_sample(problem, information, _ROWS).columns
        reach = reach or _wide_reach(likelihood, rows)
        arguments = problem.theta, problem.consts, information, rows, reach, np.False_ | on_kink
        return host_or_traced(_score_jumps(likelihood, *arguments))

    nothing = Jumps(none, np.False_)
    wide = when(_may_have_kinks(likelihood) or on_kink, lambda: jumps(None), nothing)
    # Without bends, the kink may be in a row that the sample lacks.
    is_unexplained = on_kink & np.True_
    if bends(likelihood) or not likelihood.data:
        is_unexplained = when(on_kink, lambda: jumps(_NARROW), nothing).material.any()
    return wide.missed | (is_unexplained & ~wide.centred)
