"""The mass of a density over its support, and the first two moments of its score."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from fisherjax.core.integrate.breaks import flux, next_break
from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.lobatto import NODES
from fisherjax.core.integrate.march import TAIL_SHARE, MarchSettings, find_peak, march, while_live
from fisherjax.core.integrate.segments import Run, Stretch, clearance
from fisherjax.core.integrate.sums import Sums, diagonal, gram, relative, tolerance, weigh
from fisherjax.core.integrate.supports import Ends, Support
from fisherjax.core.runtime.arrays import PyTree

_SHARED_TERMS = 512  # of a sum over integers, tried at nodes that all densities share
_FINENESS = np.array([0, 1, 16])  # of each attempt
_BESIDE = 0.19  # of a peak's width, which is about four standard deviations
_BREAKS = 1024  # in one interval


class Moments(NamedTuple):
    """The integrals of each density, on the last axis. `Sums` explains `flux` and what follows."""

    second: jax.Array  # E[s sᵀ]
    mean: jax.Array  # E[s]
    mass: jax.Array  # of the density over exp(level)
    level: jax.Array
    error: jax.Array  # estimated, on `second` scaled to a unit diagonal
    resolution: jax.Array  # of the scores
    flux: jax.Array
    worst: jax.Array
    undefined: jax.Array
    rough: jax.Array
    jumps: jax.Array


def integrate(density: Density, support: Support, live: jax.Array, marches: bool = True) -> Moments:
    """Returns the moments of the `live` densities. `support` is batched like their inputs.

    Unless it `marches`, a sum that needs more than its first terms has an infinite error.
    """
    level = jnp.zeros(density.count, density.dtype)
    if not density.normalized:
        level = _add_atoms(density, support, level, Sums.empty(density)).top
        level = jnp.where(jnp.isfinite(level), level, 0)
    sums = _add_atoms(density, support, level, Sums.empty(density))
    if support.intervals or support.ranges:
        level, sums = _attempts(density, support, live, sums, marches)

    mass = sums.moments[0, 0]
    error = relative(sums.error, diagonal(sums.moments) + density.noise_floor * mass)
    # Traced ends were not checked when the support was made.
    for lo, hi in support.intervals:
        mass = jnp.where(lo <= hi, mass, jnp.nan)
    for lo, hi in support.ranges:
        mass = jnp.where((lo <= hi) & (lo == jnp.floor(lo)) & (hi == jnp.floor(hi)), mass, jnp.nan)
    second, mean = sums.moments[1:, 1:] / mass, sums.moments[0, 1:] / mass
    defects = sums.flux / mass**2, sums.worst, sums.undefined, sums.rough, sums.jumps
    return Moments(second, mean, mass, level, error, density.resolution, *defects)


def mass_tolerance(error: jax.Array) -> jax.Array:
    """Returns how far from 1 a mass may be, given the estimated error of its integral."""
    return 4 * (tolerance(error.dtype) + error)


def has_first_terms(support: Support, normalized: bool) -> bool:
    """Whether a sum is first tried from the lowest count up, until its mass is 1."""
    return normalized and len(support.ranges) == 1 and not support.intervals


def typical(density: Density, support: Support) -> jax.Array:
    """Returns for each density some y that is not improbable."""
    if not (support.intervals or support.ranges):
        y = jnp.broadcast_to(support.atoms[0].T, (support.atoms[0].shape[1], density.count))
        return jnp.take_along_axis(y, density.log(y).argmax(axis=0)[None], axis=0)[0]
    lo, hi = _stacked(density, support.intervals or support.ranges)[0]
    lo = jnp.where(jnp.isinf(lo) & jnp.isinf(hi), 0, lo)
    segment = Stretch(lo, hi) if support.intervals else Run(lo, hi)
    peak = find_peak(density, segment, jnp.ones(density.count, bool))
    beside = segment.at(peak.u + _BESIDE * peak.width)[0]  # at the mode, scores tend to vanish
    return jnp.where(density.log(beside[None])[0] > -jnp.inf, beside, peak.y)


def _attempts(
    density: Density, support: Support, live: jax.Array, atoms: Sums, marches: bool
) -> tuple[jax.Array, Sums]:
    """Returns the level and the sums. While mass is missing, it looks harder for a mode.

    Without a known mass, the first attempt only finds the level, and the second looks everywhere.
    """
    normalized = density.normalized

    def is_short(sums: Sums) -> jax.Array:
        error = sums.error[0, 0]
        short = sums.moments[0, 0] < 1 - mass_tolerance(error)
        return short & (error < tolerance(density.dtype) ** 0.5)

    def attempt(state: tuple[jax.Array, jax.Array, jax.Array, Sums]) -> PyTree:
        i, live, level, old = state
        effort = MarchSettings(level, live, jnp.asarray(_FINENESS, density.dtype)[i])
        sums = atoms if normalized else _add_atoms(density, support, level, Sums.empty(density))
        if support.ranges:
            sums = _add_ranges(density, _stacked(density, support.ranges), effort, sums)
        if support.intervals:
            sums = _add_intervals(density, _stacked(density, support.intervals), effort, sums)
        sums = jax.tree.map(partial(jnp.where, live), sums, old)
        if normalized:
            return i + 1, live & is_short(sums), level, sums
        top = jnp.where(jnp.isfinite(sums.top), sums.top, 0)
        return i + 1, live & (i == 0), jnp.where(i == 0, stop_gradient(top), level), sums

    level = jnp.full(density.count, 0 if normalized else jnp.nan, density.dtype)
    sums = atoms
    if has_first_terms(support, normalized):
        run = Run(*map(jnp.asarray, support.ranges[0]))
        sums, finished = _add_first_terms(density, run, live, atoms)
        live &= ~finished | is_short(sums)
    if not marches:
        return level, sums._replace(error=jnp.where(live, jnp.inf, sums.error))
    return while_live(attempt, (jnp.asarray(0), live, level, sums), len(_FINENESS))[2:]


def _stacked(density: Density, pieces: tuple[Ends, ...]) -> jax.Array:
    """Returns the ends as one array of shape (pieces, 2, densities)."""
    return jnp.array([[jnp.broadcast_to(end, density.count) for end in ends] for ends in pieces])


def _add_atoms(density: Density, support: Support, level: jax.Array, sums: Sums) -> Sums:
    for values in support.atoms:
        log, f = density.scored(y := jnp.asarray(values).T)
        nodes = weigh(y, log - level, f)
        # An atom is no mere node: one that is not a number is a fault, whatever the mass.
        spoiled = jnp.where(nodes.undefined.any(axis=0), jnp.nan, 0).astype(density.dtype)
        sums = sums.with_top(log.max(axis=0)).with_undefined(nodes.y, nodes.undefined)
        sums = sums._replace(moments=sums.moments + gram(nodes.w, nodes.f) + spoiled)
    return sums


def _add_first_terms(
    density: Density, run: Run, live: jax.Array, sums: Sums
) -> tuple[Sums, jax.Array]:
    """Returns `sums` plus the lowest terms of `run`, and for which densities those were enough.

    With nodes that all densities share, a term such as log y! is computed once, not for each row.
    """
    run, offsets = stop_gradient(run), np.arange(NODES, dtype=density.dtype)[:, None]

    def add(state: tuple[jax.Array, jax.Array, jax.Array]) -> PyTree:
        terms, _, moments = state
        nodes = run.nodes(density, 0, run.lo + terms + offsets)
        moments, terms = moments + gram(nodes.w, nodes.f), terms + NODES
        rest = relative(*stop_gradient((run.remainder(nodes, terms), diagonal(moments))))
        tol = tolerance(density.dtype)
        faded = (rest <= tol * TAIL_SHARE) & (moments[0, 0] >= 1 - 4 * tol)
        return terms, faded | (run.lo + terms > run.hi), moments

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        terms, finished, _ = state
        return (live & ~finished & jnp.isfinite(run.lo)).any() & (terms < _SHARED_TERMS)

    state = jnp.zeros((), density.dtype), jnp.zeros_like(live), sums.moments
    _, finished, moments = jax.lax.while_loop(unfinished, add, state)
    return sums._replace(moments=moments), finished


def _add_ranges(density: Density, ranges: jax.Array, effort: MarchSettings, sums: Sums) -> Sums:
    lo, hi = jnp.unstack(stop_gradient(ranges), axis=1)
    endless = jnp.isinf(lo) & jnp.isinf(hi)
    lower = jnp.stack([lo, jnp.where(endless, -1, hi)], axis=1)
    upper = jnp.stack([jnp.where(endless, 0, jnp.nan), hi], axis=1)
    runs = jnp.concatenate([lower, upper])

    def add(i: jax.Array, sums: Sums) -> Sums:
        live = effort.live & (runs[i, 0] <= runs[i, 1])
        return march(density, Run(*runs[i]), effort._replace(live=live), sums)

    return jax.lax.fori_loop(0, jnp.where(endless.any(), len(runs), len(lower)), add, sums)


def _add_intervals(
    density: Density, intervals: jax.Array, effort: MarchSettings, sums: Sums
) -> Sums:
    """Returns `sums` plus the integral over each interval, taken from one break to the next."""

    def add_interval(sums: Sums, ends: jax.Array) -> tuple[Sums, None]:
        def add_stretch(state: tuple[jax.Array, jax.Array, jax.Array, Sums]) -> PyTree:
            i, live, lo, sums = state
            hi = next_break(density, lo, ends[1], live)
            hi = jnp.where(jnp.isinf(lo) & jnp.isinf(hi), 0, hi)
            wide = hi - lo > 2 * (clearance(lo) + clearance(hi))
            sums = march(density, Stretch(lo, hi), effort._replace(live=live & wide), sums)
            if density.head.has_moving_switches:
                # The lower end of the interval is nobody's upper end.
                at = jax.vmap(partial(flux, density, effort.level))(jnp.stack([lo, hi]))
                swept = jnp.where(live, jnp.where(i == 0, at[0], 0) + at[1], 0)
                sums = sums._replace(flux=sums.flux + swept)
            return i + 1, live & (hi < ends[1]), hi, sums

        state = jnp.asarray(0), effort.live, ends[0], sums
        _, live, _, sums = while_live(add_stretch, state, _BREAKS)
        return sums._replace(error=jnp.where(live, jnp.inf, sums.error)), None

    if len(intervals) == 1:
        return add_interval(sums, intervals[0])[0]
    return jax.lax.scan(add_interval, sums, intervals)[0]
