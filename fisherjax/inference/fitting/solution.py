"""Running a fit, and checking what it found."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fisherjax.core.engine.passes import Flags
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Objective
from fisherjax.core.optimise.outcome import Outcome, Shape, Status
from fisherjax.core.optimise.step import resolution
from fisherjax.core.runtime.arrays import Array, Flag, frozen, inside_jit, is_traced, nan_unless
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.control import when
from fisherjax.core.verify.checks import verify
from fisherjax.core.verify.excess_probability import has_excess_probability
from fisherjax.core.verify.joint.contributions import require_weighable
from fisherjax.core.verify.maximum import verify_maximum
from fisherjax.core.verify.sharpness import bends_residuals, rounded_kinks
from fisherjax.errors import DerivativeError, InferenceError
from fisherjax.inference.fitting.divergence import Divergence, divergence_of
from fisherjax.inference.fitting.failures import failure, left_the_distribution, no_observed_errors
from fisherjax.inference.fitting.implicit import differentiable
from fisherjax.inference.fitting.objective import Sum, expansion
from fisherjax.inference.fitting.search import Search, search
from fisherjax.inference.fitting.task import Task

_UNCHANGED = 0.6  # the relative change in the value, as a power of epsilon, that is only rounding
_ROUNDINGS = 100  # of the gradient, by which the last step's value was only predicted


@dataclass(frozen=True)
class Solution:
    task: Task
    objective: Objective
    box: Box  # of the search: it also holds the parameters that cancel out
    effort: Effort
    theta: Array  # just inside any bound that it is on
    offset: Array  # at a kink, the step to the side on which the covariances are taken
    value: Any  # minus the log-likelihood and the log-prior
    curvature: Array  # from which the rank is read
    observed: Array  # with the prior; NaN if it is refused
    ok: Flag
    refusal: DerivativeError | None  # of the observed information, in a direct call
    divergence: Divergence | None
    notes: tuple[str, ...]

    @property
    def beside(self) -> Array:
        """The point at which to take derivatives."""
        return self.theta + self.offset

    def require_unchanged(self, model_too: bool) -> None:
        """Raises if the arrays, which a fit does not copy, or the model have changed since."""
        if is_traced((self.value, self.ok)) or inside_jit() or not self.ok:
            return
        task = replace(self.task) if model_too else self.task
        at = task.expansion(self.task.order)(self.theta)  # a pass for the value would compile anew
        if is_traced(at):
            return
        noise = np.finfo(at.value.dtype).eps ** _UNCHANGED * at.magnitude + self.effort.noise
        noise += _ROUNDINGS * resolution(self.theta, at) * at.magnitude**0.5
        if not abs(at.value - self.value) <= noise:
            raise InferenceError(
                "The data, or a value that the model reads from outside, have changed since this "
                "fit. Fit again. In a loop, bind such a value with functools.partial."
            )


def solve(task: Task, starts: Array, progress: bool | None) -> Solution:
    """Returns the checked maximum. If there is none, a direct call raises."""
    run = search(task, starts, progress)
    found, direct, divergence = run.found, run.is_direct, None
    is_weighable = require_weighable(task.at(found.theta))
    if direct and run.limit and (divergence := divergence_of(run.limit, run.box)):
        found = run.limit.found
        if has_excess_probability(task.at(found.theta), starts[0]):
            raise left_the_distribution(task, found)
    if direct and not found.converged:
        if found.status in (Status.GOING, Status.HIDDEN_SLOPE):  # a wrong rule leads in circles
            flags = Flags(doubtful=found.at.doubtful)
            verify(task.at(found.theta), 1, flags, found.at.matrix).enforce(found.theta)
        raise failure(task, found, starts[0])

    theta, value, matrix = found.theta, found.at.value, found.at.matrix
    if not direct:
        theta, value, matrix = differentiable(task, found)
    lost = divergence.is_lost if divergence else np.zeros(len(theta), bool)
    inside = ~frozen(task.box).touches(found.theta) & ~lost
    held = run.cancelled if task.subset.names else None
    verdict = verify_maximum(task.problem, task.prior, task.order, found, matrix, inside, held)
    ok = found.converged & verdict.sound & is_weighable & (run.effort.weight > 0)
    if direct and not ok:
        raise failure(task, found._replace(status=Status.STALLED), starts[0])

    curvature, jumps = verdict.matrix, verdict.jumps | _rounded_kinks(task, run, found, lost)
    # Off a kink, such a peak has a flat top, as a group's effect may under Huber's loss.
    peaks = (found.shapes == Shape.PEAK) & (found.status == Status.KINK)
    refused = jumps.any() | peaks.any() | (task.no_hessian is not None)
    observed = nan_unless(~refused, curvature)
    if run.objective.first:  # the scores show the rank too, unless the rows are too few
        first = run.objective.first if task.problem.observations > len(theta) else None
        curvature = _scores_if(refused, first, found.theta, curvature)
    note = f"The best of {len(starts)} starts, of which {run.successes} converged."
    return Solution(
        task=task,
        objective=run.objective,
        box=run.box,
        effort=run.effort,
        theta=theta,
        offset=found.offset,
        value=value,
        curvature=curvature,
        observed=observed,
        ok=ok,
        refusal=no_observed_errors(task, jumps, peaks) if direct and refused else None,
        divergence=divergence,
        notes=(note,) if direct and len(starts) > 1 else (),
    )


def _rounded_kinks(task: Task, run: Search, found: Outcome, lost: Array) -> Flag:
    if task.no_hessian or not bends_residuals(task.problem.likelihood):
        return np.False_
    scores = Sum([expansion(task.problem.constant(), 1)])
    free = ~run.box.touches(found.theta) & ~lost
    return rounded_kinks(run.objective, scores, found, free, run.box, run.effort)


@jit_if_traced()
def _scores_if(refused: Flag, first: Any, theta: Array, curvature: Array) -> Array:
    identity = np.eye(len(theta), dtype=theta.dtype)
    return when(refused, lambda: first(theta).matrix if first else identity, curvature)
