"""Adaptive integration of one segment: find its peak, then lay panels outward on both sides.

Like the solver of a differential equation, it keeps only a position, a step and the sums so far.
So thousands of densities advance together, each at its own pace, in constant memory.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.segments import DIRECTIONS, Segment
from fisherjax.core.integrate.sums import Sums, diagonal, gram, over_nodes, relative, tolerance
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.fusion import computed_once

_GRID, _ROUNDS = 16, 22  # points in each round of the search for a peak, and the most rounds
_NEAR_TOP = 4  # the drop in the log-density to both neighbours, below which a peak is found
_CAUTIOUS = 32  # steps that are kept short in a search for a missed mode, for each unit of fineness
_PATIENCE = 64  # steps after which a score that will not settle may be rounding error
_STEPS, _GRACE = 8192, 512  # after the first, the tolerance gives way: a march ends, with its error
_ROUGH, _JUMP = 1e3, 1e-3  # errors, scaled up to the first step, of a corner and of a jump
TAIL_SHARE = 1 / 16  # of the tolerance, which the error of a tail that is left out may take up


class MarchSettings(NamedTuple):
    level: jax.Array  # subtracted from the log-density
    live: jax.Array  # which densities to integrate
    fineness: jax.Array  # 0 to stop at a negligible tail; else go on to the ends, in small steps


class Peak(NamedTuple):
    u: jax.Array
    width: jax.Array  # about four standard deviations of u
    top: jax.Array
    y: jax.Array


def while_live(advance: Callable[[PyTree], PyTree], state: PyTree, most: int) -> PyTree:
    """Returns the last `state`, which begins with a count of steps and a mask of what goes on."""
    return jax.lax.while_loop(lambda now: now[1].any() & (now[0] < most), advance, state)


def find_peak(density: Density, segment: Segment, live: jax.Array) -> Peak:
    """Returns the highest point of a grid that zooms in until its neighbours are almost as high."""
    density, segment = stop_gradient((density, segment))
    grid = np.linspace(0, 1, _GRID, dtype=density.dtype)[:, None]

    def zoom(state: PyTree) -> PyTree:
        i, going, bracket, *found = state
        # The grid is even in asinh u, since most densities live within a few decades of 1.
        t = bracket[0] + (bracket[1] - bracket[0]) * grid
        u = (jnp.exp(t) - jnp.exp(-t)) / 2
        y, jacobian = segment.at(u)
        height = density.log(y) + jacobian
        height = jnp.where(jnp.isnan(height), -jnp.inf, height)
        around = jnp.clip(height.argmax(axis=0) + np.array([[-1], [1], [0]]), 0, _GRID - 1)
        t, u, y, height = (jnp.take_along_axis(v, around, axis=0) for v in (t, u, y, height))
        drop = height[2] - height[:2]
        settled = (drop.max(axis=0) < _NEAR_TOP) | segment.is_resolved(jnp.abs(y[1] - y[0]), y[2])
        width = 2 * (u[1] - u[0]) / jnp.sqrt(jnp.clip(jnp.nan_to_num(drop.sum(axis=0)), 0.01, 8))
        # With no finite height, a march sets out from the middle and may yet find some.
        lost = ~jnp.isfinite(height[2])
        centre = jnp.where(lost, jnp.clip(0, *segment.limits), u[2])
        top = height[2] + jnp.log(jnp.minimum(u[1] - u[0], 1))
        peak = Peak(centre, jnp.where(lost, 1, width), top, y[2])
        found = [jnp.where(going, new, old) for new, old in zip(peak, found, strict=True)]
        return i + 1, going & ~settled & ~lost, t[:2], *found

    zero = jnp.zeros(density.count, density.dtype)
    nothing = Peak(zero, zero + 1, zero - jnp.inf, zero)
    state = jnp.asarray(0), live, jnp.arcsinh(segment.limits), *nothing
    return Peak(*while_live(zoom, state, _ROUNDS)[3:])


class _March(NamedTuple):
    steps: jax.Array
    going: jax.Array
    gone: jax.Array  # the distance from the peak
    step: jax.Array  # the length of the next panel
    rejected: jax.Array  # whether the last panel was too long
    sums: Sums


def march(density: Density, segment: Segment, effort: MarchSettings, sums: Sums) -> Sums:
    """Returns `sums` plus the integral over `segment`."""
    tol = tolerance(density.dtype)
    peak = find_peak(density, segment, effort.live)
    origin, length, first = stop_gradient(segment).set_out(peak.u, jnp.stack([peak.width] * 2))
    floor, searching = density.noise_floor[:, None], effort.fineness > 0
    # Between the centres of two components there may be a peak at each end.
    to_the_ends = searching | (segment.bounded & (density.head.centre_count > 1))

    def advance(walk: _March) -> _March:
        position, left = origin + DIRECTIONS * walk.gone, length - walk.gone
        once = partial(computed_once, counter=walk.steps)
        least = segment.least_step(position)
        cautious = searching & (walk.steps < _CAUTIOUS * effort.fineness)
        most = jnp.where(cautious, segment.searching_step(walk.gone, effort.fineness), jnp.inf)
        step = segment.fit(jnp.maximum(jnp.minimum(walk.step, most), least), left)
        nodes, rule = segment.panel(density, effort.level, position, step)
        nodes = once(nodes)
        part = step * gram(rule[0] * nodes.w, nodes.f)
        ended = step >= left
        tail, tail_error = segment.tail(nodes, step, walk.gone + step, ended)

        error, tail_error = stop_gradient((step * nodes.error(rule[1:]), tail_error))
        hides = nodes.may_hide_a_peak()
        part, error, tail, tail_error, hides = once((part, error, tail, tail_error, hides))
        squares = stop_gradient(diagonal(walk.sums.moments)[:, None] + diagonal(part))
        squares += jnp.where(walk.steps > _PATIENCE, floor, 0)
        allowed = tol * 2.0 ** (jnp.maximum(walk.steps - _STEPS, 0) / 4)
        size = relative(error, squares)
        good = (size <= allowed) & ~(hides & (walk.steps < _STEPS))
        taken = walk.going & (good | (step <= 1.5 * least))
        # Close to an end, going on would add more rounding error than it removes.
        enough = allowed * jnp.where(segment.is_noisy(left - step), 4, TAIL_SHARE)
        faded = (relative(tail_error, squares) <= enough) & ~to_the_ends
        last = taken & (ended | faded | ~jnp.isfinite(squares[0]))

        taken, last, size = once((taken, last, size))
        added = jnp.where(taken, error, 0) + jnp.where(last, tail_error, 0)
        grew = relative(added, squares + floor) > 10 * tol
        y = stop_gradient(nodes.y[-1])
        # A jump is passed in a step so short that its error, though small, is large for the step.
        sharpness = jnp.where(taken, jnp.nan_to_num(first / step), 0)
        jump = error[0, 0] / squares[0] * sharpness > _JUMP * (tol / 2e-9) ** 0.5
        may_move = density.head.hides_moving_jumps | over_nodes(nodes.undefined, 0, jnp.logical_or)
        old = walk.sums.with_undefined(nodes.y, nodes.undefined & taken)
        sums = old._replace(
            moments=old.moments + (jnp.where(taken, part, 0) + jnp.where(last, tail, 0)).sum(-2),
            error=old.error + added.sum(axis=-2),
            worst=jnp.where(grew[0], y[0], jnp.where(grew[1], y[1], old.worst)),
            rough=old.rough | (size * sharpness > _ROUGH * tol).any(axis=0),
            jumps=old.jumps | (jump & may_move).any(axis=0),
        )
        factor = (jnp.where(taken, 4, 1 / 2) / jnp.where(walk.rejected, 2, 1)).astype(step.dtype)
        gone = walk.gone + jnp.where(taken, step, 0)
        return _March(walk.steps + 1, walk.going & ~last, gone, step * factor, ~taken, sums)

    going = effort.live & (length > 0) & ~jnp.isnan(effort.level)
    start = jnp.asarray(0), going, jnp.zeros_like(first), first, jnp.zeros_like(going)
    walk = while_live(advance, _March(*start, sums.with_top(peak.top)), _STEPS + _GRACE)
    return walk.sums._replace(error=jnp.where(walk.going.any(axis=0), jnp.inf, walk.sums.error))
