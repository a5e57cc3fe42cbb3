"""Adaptive integration of one segment: find its peak, then lay panels outward on both sides.

Like the solver of a differential equation, it keeps only a position, a step and the sums so far.
So thousands of densities advance together, each at its own pace, in constant memory.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.segments import DIRECTIONS, Segment
from fisherjax.core.integrate.sums import (
    Nodes,
    Sums,
    diagonal,
    gram,
    negligible,
    over_nodes,
    relative,
    tolerance,
)
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.fusion import computed_once

_GRID = 16  # points in each round of the search for a peak
_PATIENCE = 64  # steps after which a score that will not settle may be rounding error
_STEPS = 8192  # after which the tolerance gives way, so that a march ends with a large error


class MarchSettings(NamedTuple):
    level: jax.Array  # subtracted from the log-density
    live: jax.Array  # which densities to integrate
    fineness: jax.Array  # 0 to stop at a negligible tail; else go on to the ends, in small steps


class Peak(NamedTuple):
    u: jax.Array
    width: jax.Array  # about four standard deviations of u
    top: jax.Array
    y: jax.Array


def find_peak(density: Density, segment: Segment, live: jax.Array) -> Peak:
    """Zoom in on the highest point of a grid, until its neighbours are almost as high."""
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
        settled = (drop.max(axis=0) < 4) | segment.is_resolved(jnp.abs(y[1] - y[0]), y[2])
        width = 2 * (u[1] - u[0]) / jnp.sqrt(jnp.clip(jnp.nan_to_num(drop.sum(axis=0)), 0.01, 8))
        # With no finite height, a march sets out from the middle and may yet find some.
        lost = ~jnp.isfinite(height[2])
        peak = Peak(
            jnp.where(lost, jnp.clip(0, *segment.limits), u[2]),
            jnp.where(lost, 1, width),
            height[2] + jnp.log(jnp.minimum(u[1] - u[0], 1)),
            y[2],
        )
        found = [jnp.where(going, new, old) for new, old in zip(peak, found, strict=True)]
        return i + 1, going & ~settled & ~lost, t[:2], *found

    zero = jnp.zeros(density.count, density.dtype)
    nothing = Peak(zero, zero + 1, zero - jnp.inf, zero)
    state = jnp.asarray(0), live, jnp.arcsinh(segment.limits), *nothing
    return Peak(*jax.lax.while_loop(lambda s: s[1].any() & (s[0] < 22), zoom, state)[3:])


class _March(NamedTuple):
    steps: jax.Array
    going: jax.Array
    gone: jax.Array
    step: jax.Array
    stumbled: jax.Array  # whether the last panel was rejected
    sums: Sums


def march(density: Density, segment: Segment, effort: MarchSettings, sums: Sums) -> Sums:
    """`sums`, plus the integral over `segment`."""
    peak = find_peak(density, segment, effort.live)
    origin, length, first = stop_gradient(segment).set_out(peak.u, jnp.stack([peak.width] * 2))
    floor, searching = negligible(density)[:, None], effort.fineness > 0
    # Between the centres of two components there may be a peak at each end.
    to_the_ends = searching | (segment.bounded & (density.head.centre_count > 1))

    def advance(walk: _March) -> _March:
        position, left = origin + DIRECTIONS * walk.gone, length - walk.gone
        once = partial(computed_once, counter=walk.steps)
        least = segment.least_step(position)
        cautious = searching & (walk.steps < 32 * effort.fineness)
        most = jnp.where(cautious, segment.searching_step(walk.gone, effort.fineness), jnp.inf)
        step = segment.fit(jnp.maximum(jnp.minimum(walk.step, most), least), left)
        nodes, rule = segment.panel(density, effort.level, position, step)
        nodes = once(nodes)
        part = step * gram(rule[0] * nodes.w, nodes.f)
        ended = step >= left
        tail, doubt = segment.tail(nodes, step, walk.gone + step, ended)

        error, doubt = stop_gradient((step * _unresolved(nodes, rule), doubt))
        part, error, tail, doubt, hides = once((part, error, tail, doubt, _hides_a_peak(nodes)))
        squares = stop_gradient(diagonal(walk.sums.moments)[:, None] + diagonal(part))
        squares += jnp.where(walk.steps > _PATIENCE, floor, 0)
        allowed = tolerance(density.dtype) * 2.0 ** (jnp.maximum(walk.steps - _STEPS, 0) / 4)
        size = relative(error, squares)
        good = (size <= allowed) & ~(hides & (walk.steps < _STEPS))
        taken = walk.going & (good | (step <= 1.5 * least))
        # Close to an end, going on would add more rounding error than it removes.
        enough = allowed * jnp.where(segment.is_noisy(left - step), 4, 1 / 16)
        faded = (relative(doubt, squares) <= enough) & ~to_the_ends
        last = taken & (ended | faded | ~jnp.isfinite(squares[0]))

        taken, last, size = once((taken, last, size))
        added = jnp.where(taken, error, 0) + jnp.where(last, doubt, 0)
        grew = relative(added, squares + floor) > 10 * tolerance(density.dtype)
        y = stop_gradient(nodes.y[-1])
        # A jump is passed in a step so short that its error, though small, is large for the step.
        sharpness = jnp.where(taken, jnp.nan_to_num(first / step), 0)
        jump = (
            error[0, 0] / squares[0] * sharpness > 1e-3 * (tolerance(density.dtype) / 2e-9) ** 0.5
        )
        may_move = density.head.hides_moving_jumps | over_nodes(nodes.undefined, 0, jnp.logical_or)
        old = walk.sums.noting(nodes.y, nodes.undefined & taken)
        sums = old._replace(
            moments=old.moments + (jnp.where(taken, part, 0) + jnp.where(last, tail, 0)).sum(-2),
            error=old.error + added.sum(axis=-2),
            worst=jnp.where(grew[0], y[0], jnp.where(grew[1], y[1], old.worst)),
            rough=old.rough | (size * sharpness > 1e3 * tolerance(density.dtype)).any(axis=0),
            jumps=old.jumps | (jump & may_move).any(axis=0),
        )
        factor = (jnp.where(taken, 4, 1 / 2) / jnp.where(walk.stumbled, 2, 1)).astype(step.dtype)
        gone = walk.gone + jnp.where(taken, step, 0)
        return _March(walk.steps + 1, walk.going & ~last, gone, step * factor, ~taken, sums)

    going = effort.live & (length > 0) & ~jnp.isnan(effort.level)
    start = jnp.asarray(0), going, jnp.zeros_like(first), first, jnp.zeros_like(going)
    walk = _March(*start, sums.topped(peak.top))
    walk = jax.lax.while_loop(lambda w: w.going.any() & (w.steps < _STEPS + 512), advance, walk)
    return walk.sums._replace(error=jnp.where(walk.going.any(axis=0), jnp.inf, walk.sums.error))


def _unresolved(nodes: Nodes, rule: jax.Array) -> jax.Array:
    """The error of each watched entry, for a panel of unit length."""
    terms = jnp.stack([nodes.w * nodes.f, nodes.w * nodes.f**2])
    return sum(jnp.abs(over_nodes(null * terms, 2)) for null in rule[1:])  # type: ignore[return-value]


def _hides_a_peak(nodes: Nodes) -> jax.Array:
    """Whether a node stands so far above its neighbours that a mode may lie between them.

    The density can underflow at every node, while its logarithm still shows where the mode is.
    """
    log = stop_gradient(nodes.log)
    before, after = jnp.concatenate([log[:1], log[:-1]]), jnp.concatenate([log[1:], log[-1:]])
    drop = log - jnp.minimum(before, after)
    stands = (log >= before) & (log >= after) & (drop > 8) & (drop < jnp.inf)
    return over_nodes(stands & (log + drop > -100), 0, jnp.logical_or)
