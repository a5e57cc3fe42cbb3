"""Running a fit, and checking what it found."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fisherjax.arrays import Array, frozen, is_traced, namespace, nan_unless
from fisherjax.compiling import jit_if_traced
from fisherjax.engine.cancellation import can_cancel, without
from fisherjax.engine.control import when
from fisherjax.engine.expansion import Expansion
from fisherjax.engine.kinks import may_have_kinks
from fisherjax.errors import DerivativeError, InferenceError, ParameterError, listing
from fisherjax.inference.failures import failure
from fisherjax.inference.implicit import differentiable
from fisherjax.inference.newton import Outcome
from fisherjax.inference.objective import Objective, expansion
from fisherjax.inference.search import Search, best_of
from fisherjax.inference.step import Box, resolution
from fisherjax.inference.stopping import Status
from fisherjax.inference.task import Task
from fisherjax.information.checks import (
    constant,
    disagrees,
    find_cancelled,
    find_kinks,
    per_observation,
    sample,
)
from fisherjax.progress import progress_line
from fisherjax.streams import traced_stream


@dataclass(frozen=True)
class Solution:
    task: Task
    search: Search
    theta: Array  # a hair inside any bound that it is on
    value: Any  # minus the log-likelihood and the log-prior
    curvature: Array  # from which the rank is read
    observed: Array  # with the prior; NaN if it is refused
    ok: Any
    refusal: DerivativeError | None  # of the observed information, in a direct call
    notes: tuple[str, ...]

    def require_unchanged(self, model_too: bool) -> None:
        """A fit holds its arrays without copying them, and some questions trace its model again."""
        task = replace(self.task) if model_too else self.task
        at = task.objective(self.task.order)(frozen(self.theta))
        if is_traced((at, self.value)) or not self.ok:
            return
        noise = np.finfo(at.value.dtype).eps ** 0.6 * at.magnitude + self.search.effort.noise
        if (
            not abs(at.value - self.value)
            <= noise + 100 * resolution(self.theta, at) * at.magnitude**0.5
        ):
            raise InferenceError(
                "The data, or a value that the model reads from outside, have changed since this "
                "fit. Fit again. In a loop, bind such a value with functools.partial."
            )


def solve(task: Task, starts: Array, progress: bool | None) -> Solution:
    inputs = [(problem.consts, problem.rows) for problem in task.problems], task.bounds
    # Inside `jit`, even a copy of concrete values is traced.
    staged = jax.device_put(starts)
    direct = not is_traced((inputs, staged))
    if task.given.feed and not direct:
        raise traced_stream()
    xp, search = namespace((frozen(inputs), staged)), task.search
    starts = _within_bounds(task, starts if xp is np else staged, direct)
    held = _cancelled(task, starts[0], xp)
    search = search._replace(box=Box(*(xp.where(held, starts[0], end) for end in search.box)))
    with progress_line("fit", progress) as show:
        found, count = best_of(search, starts, lambda at: show(f"log-likelihood {-at.value:.10g}"))
    if direct and not found.converged:
        with np.errstate(all="ignore"):
            raise failure(task, found, starts[0])

    theta, value, matrix = found.theta, found.at.value, found.at.matrix
    if not direct:
        theta, value, matrix = differentiable(task, found)
    curvature, wrong, jumps = _checked(task, found, matrix, held, direct)
    ok = found.converged & ~wrong & (search.effort.weight > 0)
    if direct and not ok:
        raise failure(task, found._replace(status=Status.STALLED), starts[0])
    refusal = _refusal(task, jumps) if direct else None
    refused = jumps.any() | (task.no_hessian is not None)
    observed = nan_unless(~refused, curvature)
    if search.first:  # the scores show the rank too, unless the rows are too few
        first = search.first if task.problem.observations > len(theta) else None
        curvature = _scores_if(refused, first, found.theta, curvature)
    notes = (
        (f"The best of {len(starts)} starts, of which {count} converged.",)
        if direct and len(starts) > 1
        else ()
    )
    return Solution(task, search, theta, value, curvature, observed, ok, refusal, notes)


@jit_if_traced()
def _scores_if(refused: Any, first: Objective | None, theta: Array, curvature: Array) -> Array:
    identity = np.eye(len(theta), dtype=theta.dtype)
    return when(refused, lambda: first(theta).matrix if first else identity, curvature)


def _within_bounds(task: Task, starts: Array, direct: bool) -> Array:
    lo, hi = (frozen(task.free(end)) for end in task.bounds)
    outside = ~((starts >= lo) & (starts <= hi))
    if direct and outside.any():
        names = listing([task.subset.names[i] for i in np.flatnonzero(outside.any(axis=0))])
        raise ParameterError(f"The start of {names} lies outside its bounds. Move it inside.")
    return nan_unless(~outside, namespace((starts, lo, hi)).clip(starts, *frozen(task.box)))


def _cancelled(task: Task, start: Array, xp: Any) -> Array:
    """Parameters that cancel out stay where they are: rounding would send them anywhere."""
    problem, search = constant(task.at(start)), task.search
    information = xp.zeros_like(start)
    if xp is np and can_cancel(problem.likelihood):
        data = search.exact.terms[0]
        rough = search.rough and search.rough.terms[0]
        at = (rough if rough and rough.job == data.job else data.subsample(len(start)) or data)(
            start
        )
        information = np.diagonal(at.matrix) / (search.effort.count * search.effort.weight)
        if (abs(information) * np.maximum(start**2, 1) > np.finfo(start.dtype).eps ** 0.5).all():
            return np.zeros(len(start), bool)
    absent = find_cancelled(problem, 1, information, lambda: sample(problem, 16))
    if absent is None:
        return np.zeros(len(start), bool)
    if task.prior is not None:
        absent &= expansion(constant(task.prior), 2)(start).matrix.diagonal() == 0
    return xp.asarray(absent)


def _checked(
    task: Task, found: Outcome, matrix: Array, held: Array, direct: bool
) -> tuple[Array, Any, Array]:
    """The matrix without cancelled parameters, whether the fit is wrong, and which scores jump."""
    problem, order = constant(task.at(found.theta)), task.order
    at: Expansion = found.at
    xp, at_kink = namespace(found), found.status == Status.KINK
    information = per_observation(problem, at.matrix)
    absent = find_cancelled(problem, 1, information, lambda: sample(problem, 16))
    wrong, box = held.any(), frozen(task.box)
    inside = ~box.touches(found.theta)
    if absent is not None:
        matrix, information = without(matrix, information, absent)
        # One that cancels only here is where the function has lost its digits.
        wrong = (held & ~absent).any() | ((absent & ~held).any() & inside.all())
    flags = at.flags._replace(doubtful=at.flags.doubtful & ~at_kink)
    # A parameter on a bound gets no step: its curvature is not used, and may not exist.
    wrong |= disagrees(
        problem,
        order,
        lambda: namespace((inside, information)).where(inside, information, np.inf),
        flags,
        direct,
    )
    jumps = at_kink & (may_have_kinks(problem.likelihood) or task.prior is not None) | xp.zeros(
        len(held), bool
    )
    if order == 2 and not (direct and jumps.any()):
        jumps = jumps | find_kinks(problem, information)
    return (np.asarray(matrix) if direct else matrix), wrong, jumps


def _refusal(task: Task, jumps: Array) -> DerivativeError | None:
    remedy = (
        "Pass cov='empirical', or cov='expected' with a support: they need only first derivatives."
    )
    if task.no_hessian:
        return DerivativeError(f"{remedy} {task.no_hessian}")
    if not jumps.any():
        return None
    return DerivativeError(
        "The score jumps at kinks, as that of a Laplace or quantile loss does, and the Hessian "
        f"misses the information in those jumps. {remedy} Both hold only if the model is right. "
        "Otherwise, or if the kink is in the prior, use a bootstrap."
    )
