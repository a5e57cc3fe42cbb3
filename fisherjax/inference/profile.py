"""Profile likelihood intervals: where the fit with one parameter held falls by χ²/2."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.inverse import Inverse, invert
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.edges import along_edges
from fisherjax.core.optimise.minimise import Watch, minimise, on_host
from fisherjax.core.optimise.outcome import Outcome, Status
from fisherjax.core.optimise.tolerances import SUM_POWER, epsilon
from fisherjax.core.runtime.arrays import inside_jit, is_traced
from fisherjax.core.runtime.progress import progress_line
from fisherjax.errors import FitError, InferenceError
from fisherjax.inference.estimates import quantile
from fisherjax.inference.fitting.solution import Solution

_TOLERANCE_POWER = 0.35  # of epsilon: for the end of an interval, and for each fit on the way
_BRACKET_POWER = 1.7  # of that tolerance: the bracket at which bisection ends, as at a jump
_HIGHER = 1e-4  # a log-likelihood so far above the estimate's shows that to be a local maximum
_DEAD_END = 1e-3  # a fit that fails so near one that did not, as a share of the way, is an error
_FAR, _LEVEL = 8, 1e-3  # after so many steps, a root that closes so little of its gap levels off


def profile_intervals(
    solution: Solution, index: np.ndarray, level: float, progress: bool | None
) -> np.ndarray:
    if is_traced((solution.theta, solution.ok)) or inside_jit():
        raise InferenceError("Profile intervals cannot be found under jit, vmap or grad.")
    z, theta = quantile(level), np.asarray(solution.theta)
    inside = ~_within_limits(solution).touches(theta)
    inverse = invert(np.where(inside & inside[:, None], solution.curvature, 0))
    ends = []
    with progress_line("profile", progress) as show, np.errstate(all="ignore"):
        for i in index:
            step = _first_step(solution, inverse, i, z)
            watch = partial(lambda name, _: show(name), solution.task.subset.names[i])
            ends.append([_end(_Profile(solution, i, side * step, watch), z) for side in (-1, 1)])
    return np.array(ends, theta.dtype).reshape(-1, 2)


def _first_step(solution: Solution, inverse: Inverse, i: int, z: float) -> np.ndarray:
    """Returns the step after which, to first order, the interval of parameter `i` ends."""
    V, size = np.asarray(inverse.generalised), max(abs(solution.theta[i]), 1)
    if (divergence := solution.divergence) and divergence.names[i]:
        step, size = divergence.directions[abs(divergence.directions[:, i]).argmax()], size / 4
    elif inverse.undetermined[i]:
        step = inverse.projector[i] * inverse.scale
    elif inverse.indefinite:
        step = np.eye(len(V))[i]
    else:
        return z * V[i] / V[i, i] ** 0.5
    return (step / step[i] * size).astype(V.dtype)


def _within_limits(solution: Solution) -> Box:
    """Returns the box in which what diverges may come back, but not run on into rounding error."""
    if solution.divergence is None:
        return solution.box
    box, theta, ways = solution.box, solution.theta, solution.divergence.ways
    return Box(np.where(ways < 0, theta, box.lo), np.where(ways > 0, theta, box.hi))


def held_tolerance(theta: np.ndarray) -> float:
    """Returns the decrement at which a fit along a profile ends."""
    return float(np.finfo(theta.dtype).eps ** _TOLERANCE_POWER)


def held_fit(
    solution: Solution, index: np.ndarray, to: np.ndarray | float, start: np.ndarray, watch: Watch
) -> Outcome:
    """Returns the fit from `start`, with the parameters at `index` moved `to` a place and held."""
    start, divergence = np.array(start, solution.theta.dtype), solution.divergence
    start[index] = to
    is_lost = divergence and divergence.is_lost[index].any()
    box = solution.box if is_lost else _within_limits(solution)
    start = np.clip(start, *box)
    box = box.holding(np.isin(np.arange(len(start)), index), start)
    effort = solution.effort._replace(enough=held_tolerance(start), restarts=0)
    return minimise(replace(solution.objective, rough=None, slopes=None), start, box, effort, watch)


class _ProfilePoint(NamedTuple):
    t: float  # steps from the estimate
    theta: np.ndarray
    root: float  # of the deviance


class _Profile(NamedTuple):
    solution: Solution
    i: int
    step: np.ndarray
    watch: Watch

    @property
    def name(self) -> str:
        return self.solution.task.subset.names[self.i]

    def position(self, t: float) -> float:
        return float(self.solution.theta[self.i] + t * self.step[self.i])

    def best_fit(self, t: float, starts: list[np.ndarray]) -> Outcome:
        """Returns the first usable fit from `starts` or along the edges, or else a failure."""
        solution, failures = self.solution, []
        for start in starts:
            found = held_fit(solution, np.array([self.i]), self.position(t), start, self.watch)
            if is_usable(found):
                return found
            failures.append(found)
        objective, inside = on_host(solution.objective, self.watch), np.asarray(solution.theta)
        box, effort = _within_limits(solution), solution.effort
        on_edge = along_edges(objective, inside, self.i, self.position(t), box, effort)
        return on_edge or next((f for f in failures if f.status != Status.BAD_START), failures[0])

    def root(self, found: Outcome) -> float:
        rise, eps = float(found.at.value - self.solution.value), np.finfo(self.step.dtype).eps
        if rise < -_HIGHER - eps**SUM_POWER * found.at.magnitude:
            raise FitError(
                f"Along the profile of {self.name}, the likelihood rises above that of the "
                "estimate, which is only a local maximum. Fit again from this error's .params.",
                params=self.solution.task.subset.unravel(found.theta),
                loglik=-float(found.at.value),
            )
        return math.sqrt(2 * max(rise, 0))


def _end(profile: _Profile, z: float) -> float:
    """Returns where the root of the deviance is `z`, by Newton's method within a bracket."""
    (solution, i, slope, _), task = profile, profile.solution.task
    side, tolerance = int(slope[i] > 0), epsilon(slope) ** _TOLERANCE_POWER
    bound = float(task.free(task.bounds[side])[i])
    if divergence := solution.divergence:
        onward = divergence.ways * (divergence.directions[:, i] + (np.arange(len(slope)) == i))
        if (onward * slope[i] > 0).any():
            return bound
    limit = float((task.box[side][i] - solution.theta[i]) / slope[i])
    inner = last = _ProfilePoint(0, np.asarray(solution.theta), 0)
    t, outer, gained = min(1, limit), math.inf, 0.0
    while t > 0 and outer - inner.t > tolerance**_BRACKET_POWER * t:
        starts = [last.theta + (t - last.t) * slope, inner.theta, np.asarray(solution.theta)]
        found = profile.best_fit(t, starts)
        if not is_usable(found):
            if found.status != Status.BAD_START and t - inner.t < _DEAD_END * t:
                raise FitError(
                    f"The profile of {profile.name} ends at {profile.position(t):.6g}, where the "
                    "other parameters have no maximum. Bound or fix them, or use Wald intervals.",
                    params=task.subset.unravel(found.theta),
                )
            outer, t = t, (inner.t + t) / 2
            continue
        point = _ProfilePoint(t, found.theta, profile.root(found))
        if point.root < z:
            gain, gap = point.root - inner.root, z - point.root
            is_slowing = gain < min(_LEVEL * gap, 0.75 * gained + 1e-5)
            levels_off = is_slowing and t >= max(_FAR, 2 * inner.t)
            if t >= limit or (levels_off and outer == math.inf):
                return bound
            inner, gained = point, gain
        else:
            outer = t
        slope, last = (point.theta - last.theta) / (t - last.t), point
        # The others are at their optimum only to rounding, so follow them too.
        along = slope * (np.arange(len(slope)) == i) if found.status == Status.KINK else slope
        rate = found.at.gradient @ along / point.root
        change = (z - point.root) / rate if rate > 0 else math.inf
        if abs(change) < tolerance * t and abs(z - point.root) < tolerance:
            return profile.position(t + change)
        fallback = 2 * t if outer == math.inf else (inner.t + outer) / 2
        t = min(t + change if inner.t < t + change < min(outer, 2 * t) else fallback, limit)
    return profile.position(t) if t > 0 else bound


def is_usable(found: Outcome) -> bool:
    """Returns whether `found` has the highest likelihood, as it has even if the others diverge."""
    return bool(found.converged or found.levels_off or found.status == Status.NO_CURVATURE)
