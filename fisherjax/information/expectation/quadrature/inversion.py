"""Drawing y from a support: a fine table of each density's distribution function, inverted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.march import find_peak
from fisherjax.core.integrate.segments import Run, Stretch
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.devices import require_room
from fisherjax.errors import RegularityError
from fisherjax.information.expectation.job import in_theta
from fisherjax.information.expectation.quadrature.integrand import Integrand

_TOLERANCE = 1e-4  # of the mass of a table
_CELLS = 2048, 16_384, 131_072  # in turn
_EMPTY, _OUTSIDE = 1e-14, 1e-13  # masses of a cell that is dropped, and that a finer table skips
_LONGEST = 1e15  # from the peak, beyond which floats hold too few integers


class CdfTable(NamedTuple):
    """Cells of y, within which a density is flat. Arrays are (densities, cells)."""

    cumulative: Any
    left: Any
    width: Any
    whole: Any  # whether a cell holds integers
    origin: Any  # (rows, *entries): what y is measured from

    def draw(self, key: jax.Array) -> jax.Array:
        u = jax.random.uniform(key, (self.origin.size,), self.left.dtype).reshape(
            -1, len(self.left)
        )

        def inverse(u: jax.Array, cumulative: jax.Array, *cells: jax.Array) -> jax.Array:
            method = "compare_all" if len(cumulative) < 16 else "scan_unrolled"
            i = jnp.searchsorted(cumulative[:-1], u, side="right", method=method)
            before, (left, width, whole) = (
                jnp.where(i > 0, cumulative[i - 1], 0),
                (v[i] for v in cells),
            )
            along = width * (u - before) / (cumulative[i] - before)
            return left + jnp.where(whole, jnp.floor(along), along)

        return (
            jax.vmap(inverse, (1, 0, 0, 0, 0), 1)(u, *self[:4]).reshape(self.origin.shape)
            + self.origin
        )


def tabulated(problem: Problem, integrand: Integrand) -> CdfTable:
    """Returns a table that is fine enough to hold each density's whole mass."""
    arguments = problem.theta, problem.consts, problem.rows.data
    count = np.prod(integrand.entries) * (1 if integrand.is_shared else problem.rows.n)
    for cells in _CELLS:
        require_room(
            int(count), cells * integrand.iterates, np.dtype(float), 12, "Give the model a sampler."
        )
        masses, *parts, origin = map(
            np.asarray, _cells(integrand, problem.rows.n, cells, *arguments)
        )
        if (abs(masses.sum(axis=1) - 1) < _TOLERANCE).all():
            # Empty cells go last, and those that no density needs are dropped.
            order = np.argsort(masses < _EMPTY, axis=1, kind="stable")[
                :, : (masses >= _EMPTY).sum(axis=1).max()
            ]
            masses, *parts = (np.take_along_axis(v, order, axis=1) for v in (masses, *parts))
            cumulative = masses.cumsum(axis=1)
            return CdfTable(cumulative / cumulative[:, -1:], *parts, origin)  # type: ignore[call-arg]
        if not integrand.iterates:
            break
    raise RegularityError(
        "The density does not have mass 1 on a table of its support, so it cannot be drawn from by "
        "inversion. See what fj.check says of it, or give the model a sampler."
    )


@jit(0, 1, 2)
def _cells(
    integrand: Integrand,
    n: int,
    cells: int,
    theta: Array,
    consts: Sequence[Array],
    data: Sequence[Array],
) -> tuple[jax.Array, ...]:
    values = [value for value, _ in in_theta(integrand.seam, theta, consts, data, n)]
    (density, support), level, pieces = integrand.densities(values), jnp.zeros(()), list[Any]()
    kind: Any
    halves: list[tuple[jax.Array, jax.Array, jax.Array | bool]]
    if not integrand.normalized:
        moments = integrand.moments(values, jnp.asarray(True))
        level = moments.level + jnp.log(moments.mass)
    for atoms in support.atoms:
        y = jnp.asarray(atoms).T
        pieces.append((jnp.exp(density.log(y) - level), y, 0.0, False))
    for kind, ends in [
        *((Stretch, e) for e in support.intervals),
        *((Run, e) for e in support.ranges),
    ]:
        lo, hi = (jnp.broadcast_to(end, density.count) for end in ends)
        endless = jnp.isinf(lo) & jnp.isinf(hi)
        halves = [
            (lo, jnp.where(endless, -1.0 * (kind is Run), hi), True),
            (jnp.where(endless, 0, lo), hi, endless),
        ]
        for first, last, live in halves:
            mass, *rest = _segment(density, kind(first, last), level, cells)
            pieces.append((jnp.where(live, mass, 0), *rest, kind is Run))
    pieces = [
        [jnp.broadcast_to(v, (len(piece[0]), density.count)) for v in piece] for piece in pieces
    ]
    return *(jnp.concatenate(parts).T for parts in zip(*pieces, strict=True)), integrand.origin(
        values, n
    )


def _segment(
    density: Density, segment: Stretch | Run, level: jax.Array, cells: int
) -> tuple[jax.Array, ...]:
    """Returns the mass, the left edge and the width of cells that grow away from the peak."""
    peak = find_peak(density, segment, jnp.ones(density.count, bool))
    if isinstance(segment, Run):
        unit = jnp.maximum(peak.width / 4 * jnp.exp(segment.at(peak.u)[1]), 4)
        limits = jnp.clip(jnp.stack([segment.lo, segment.hi + 1]) - peak.y, -_LONGEST, _LONGEST)
    else:
        unit, limits = jnp.minimum(peak.width, 4) / 4, segment.limits - peak.u

    def table(ends: jax.Array, count: int) -> tuple[jax.Array, ...]:
        s = jnp.linspace(ends[0], ends[1], count + 1)
        offsets = unit * jnp.sinh(s)
        if isinstance(segment, Run):
            edges = peak.y + jnp.clip(jnp.round(offsets), *limits)
            middle, size = jnp.floor((edges[:-1] + edges[1:] - 1) / 2), jnp.diff(edges, axis=0)
            mass = (
                size
                * (
                    jnp.exp(density.log(middle) - level)
                    + jnp.exp(density.log(edges[:-1] + edges[1:] - 1 - middle) - level)
                )
                / 2
            )
        else:
            edges, middle = segment.at(peak.u + offsets)[0], (s[:-1] + s[1:]) / 2
            y, slope = jax.jvp(
                lambda s: segment.at(peak.u + unit * jnp.sinh(s))[0],
                (middle,),
                (jnp.diff(s, axis=0),),
            )
            mass = jnp.exp(density.log(y) - level) * abs(slope)
        return s, jnp.where(mass > 0, mass, 0), edges[:-1], jnp.diff(edges, axis=0)

    # A first table finds where the mass is, and the second spends its cells there.
    s, mass, *_ = table(jnp.arcsinh(limits / unit), cells // 4)
    first, last = (
        (mass > _OUTSIDE).argmax(axis=0),
        len(mass) - (mass > _OUTSIDE)[::-1].argmax(axis=0),
    )
    ends = jnp.take_along_axis(s, jnp.clip(jnp.stack([first - 1, last + 1]), 0, len(mass)), axis=0)
    return table(ends, cells)[1:]
