"""A second look, from points around it, at an end point where the Hessian says too little.

A direction without curvature may be a redundancy. It may also be a slope that rounding has hidden,
an inflection, or the far end of a divergence. And a parameter whose error dwarfs it may be close to
zero, or so far out that it has no effect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fisherjax.arrays import Array, namespace
from fisherjax.engine.control import loop, when
from fisherjax.engine.expansion import Expansion
from fisherjax.engine.linalg import eigh, solve_positive
from fisherjax.inference.newton import Outcome
from fisherjax.inference.step import Box, resolution
from fisherjax.inference.stopping import Effort, Status, observation_size

_NEAR = 0.05  # standard errors, along one parameter
_FAR = 0.2 * 8.0 ** np.arange(9)  # along a flat direction


def probed(
    expand: Callable[[Array], Expansion], found: Outcome, start: Array, box: Box, effort: Effort
) -> Outcome:
    """`found`, with its status corrected. If that is `FLAT`, theta is a better point."""
    theta, at = found.theta, found.at
    xp, eps = namespace(found), float(np.finfo(theta.dtype).eps)
    unit, inside = observation_size(at, effort), ~box.touches(theta)
    units = xp.sqrt(abs(xp.diagonal(at.matrix)) / unit)
    free = inside & (units > 0)
    units = xp.where(free, units, 1)
    matrix = xp.where(
        free & free[:, None],
        at.matrix / unit / units / units[:, None],
        xp.eye(len(theta), dtype=theta.dtype),
    )
    # Close to zero, Newton's next step is far shorter than the parameter. Far out it is not, unless
    # the gradient has been rounded away.
    restless = (abs(at.gradient) > 1e-2 * abs(xp.diagonal(at.matrix) * theta)) | (at.gradient == 0)
    sizes = units * abs(theta) * xp.where(restless, 1, 1000)
    # At a limit, such as a dispersion of 0, rounding error can pass for a narrow peak.
    limit = xp.minimum(theta - box.lo, box.hi - theta)
    limit = xp.where(abs(theta) < 1e-4 * xp.abs(start), xp.minimum(limit, abs(theta)), limit)
    sizes = xp.where(free, xp.minimum(sizes, units * limit / 30), np.inf).astype(theta.dtype)
    # A parameter on a bound may rightly leave others without effect.
    applies = (found.status == Status.CONVERGED) & (effort.enough == 0) & box.is_clear(theta)
    is_flat, is_faint = ~(solve_positive(matrix, units)[1] > eps**0.4), sizes.min() < 1e-2

    def look() -> Outcome:
        values, vectors = eigh(matrix)
        downhill = xp.where((at.gradient / units) @ vectors > 0, -1, 1) * (
            values < xp.maximum(eps**0.4, 2 * values[0])
        )
        flat = (
            free * (vectors @ downhill / xp.sqrt(abs(downhill).sum())).astype(theta.dtype) / units
        )
        faint = (xp.arange(len(theta)) == sizes.argmin()) / units
        steps = xp.concatenate([_NEAR * faint[None], _FAR.astype(theta.dtype)[:, None] * flat])
        points = theta + xp.stack([steps, -steps], axis=1).reshape(-1, len(theta))

        def measure(state: tuple[Any, Any]) -> tuple[Any, Any]:
            i, rises = state
            new = expand(xp.clip(points[i], *box))
            rise, by_slope = new.value - at.value, new.gradient @ (points[i] - theta) / 2
            rise = xp.where(i < 2, xp.minimum(rise, by_slope), rise)  # in a bowl, they agree
            rise = xp.where(new.fails_after(at), np.inf, rise / unit)
            return i + 1, xp.where(xp.arange(len(points)) == i, rise, rises)

        state = xp.where(is_faint, 0, 2), xp.full(len(points), np.nan, theta.dtype)
        rises = loop(lambda s: s[0] < xp.where(is_flat, len(points), 2), measure, state)[1]
        cut = (points != xp.clip(points, *box)).any(axis=1) & (rises < np.inf)
        near, far = (
            xp.where(cut, np.nan, rises)[:2],
            xp.where(cut, np.nan, rises)[2:].reshape(-1, 2),
        )

        # What rounding in a far point, and in the function, can gain.
        lengths = xp.linalg.norm(points * units, axis=1)
        noise = (
            1e3 * (eps * lengths + resolution(theta, at) / unit**0.5) * xp.sqrt(at.magnitude / unit)
        )
        noise = noise + eps**0.5 + effort.noise / unit
        gains = xp.where(rises < -noise, rises, 0)[2:]
        level = abs(far) < 10 * noise[2::2, None]
        one_sided = level & (far[:, ::-1] > 1 + 1e3 * noise[2::2, None]) & (far[:, ::-1] < np.inf)
        # Huge terms that cancel along a curved ridge: the ridge has no top.
        along = (flat * units) @ (theta * units)
        is_straight = level[3].all()
        runs_off = (
            is_flat & (abs(along) > 300 * xp.sqrt(at.magnitude / unit)) & (values[0] < eps**0.75)
        )
        runs_off &= ((far > 1).all(axis=1) & (abs(along) > _FAR)).any()
        no_bowl = ((near < _NEAR**2 / 4) | (near > 500 * _NEAR**2)).any()

        heading = flat * xp.where(one_sided.any(), 1 - 2 * one_sided[:, 1].any(), xp.sign(along))
        heading = xp.where(no_bowl, faint * xp.where(near[1] < near[0], -1, 1), heading) * units
        status = xp.where(no_bowl | one_sided.any() | runs_off, Status.DIVERGING, found.status)
        status = xp.where(gains.any() & ~no_bowl, Status.FLAT, status)
        # Off the middle of a straight ridge, where a function that varies along it may be level.
        moved = xp.where(is_straight, xp.clip(theta + flat / 100, *box), theta)
        moved = xp.where(status == Status.FLAT, xp.clip(points[2 + gains.argmin()], *box), moved)
        return found._replace(theta=moved, status=status, heading=heading.astype(theta.dtype))

    return when(applies & (is_flat | is_faint) & (unit > 0), look, found)
