"""A task as an objective, and its minimum from each start."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.engine.cuts.cut import cut_of
from fisherjax.core.engine.cuts.steps import recursion_of
from fisherjax.core.engine.domain import has_open_edges
from fisherjax.core.engine.expansion import gradient_is_cheap
from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.streams import traced_stream
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.limits import Limit, limit_of
from fisherjax.core.optimise.minimise import Watch, minimise
from fisherjax.core.optimise.objective import Effort, Expansion, Objective
from fisherjax.core.optimise.outcome import Outcome, Status
from fisherjax.core.runtime.arrays import Array, Flag, frozen, is_traced, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit, jit_if_traced
from fisherjax.core.runtime.control import each, when
from fisherjax.core.runtime.progress import progress_line
from fisherjax.core.tracing.program import iterates
from fisherjax.core.tracing.switches import may_bend, switches
from fisherjax.core.verify.cancellation import can_cancel, find_cancelled
from fisherjax.errors import DataError, ParameterError, listing
from fisherjax.inference.fitting.objective import (
    Sum,
    Term,
    barrier_term,
    expansion,
    knot_finder,
    landmarks,
    slopes_alone,
    value_alone,
)
from fisherjax.inference.fitting.squares import least_squares
from fisherjax.inference.fitting.task import Task

_RESTARTS = 6
_SOLVER_NOISE = 1e-3  # an adaptive solver's value is rougher than its derivatives
_CLOSE_ON_A_SAMPLE, _CLOSE_BY_SQUARES = 10.0, 1e-4  # decrements at which a rough stage ends
# As powers of epsilon: one row's information that is surely no rounding error, and the relative
# change in the value that a parameter without effect may cause.
_INFORMED, _LEVEL = 0.5, 0.5
_TIE = 1e-6  # between the values of two starts, within which a finite minimum is preferred
_ORDINARY = 0.7  # the middle of the values that a parameter which may cancel out is tried at


class Search(NamedTuple):
    objective: Objective
    box: Box  # it also holds the parameters that cancel out
    effort: Effort
    cancelled: Array  # which those are
    is_direct: bool  # whether no transformation is involved
    found: Outcome
    limit: Limit | None = None  # at which `found` levels off
    successes: int = 0  # among the starts


def search(task: Task, starts: Array, progress: bool | None) -> Search:
    """Returns the best end of the searches from `starts`, with what they ran on."""
    inputs = [(problem.consts, problem.rows) for problem in task.problems], task.bounds
    # Inside `jit`, even a copy of concrete values is traced.
    staged = jax.device_put(starts)
    direct = not is_traced((inputs, staged))
    if task.given.is_stream and not direct:
        raise traced_stream()
    task.problem.require_room(copies=12)
    xp, exact = namespace((frozen(inputs), staged)), task.expansion(task.order)
    rough = _rough(task, exact.terms[0])
    objective = _objective(task, exact, rough, on_host=xp is np)
    effort = _effort(task, rough)
    starts = _within_bounds(task, starts if xp is np else staged, direct)
    held = _cancelled(task, exact.terms[0], rough, objective, effort, starts[0])
    box = frozen(task.box).holding(held, starts[0])
    setting = objective, box, effort, held, direct
    if xp is not np:
        return Search(*setting, _best_traced(objective, starts, box, effort))
    with progress_line("fit", progress) as show:

        def watch(at: Expansion) -> None:
            show(f"log-likelihood {-at.value:.10g}")

        return Search(*setting, *_best_on_host(objective, starts, box, effort, watch))


def _rough(task: Task, exact: Term) -> Term | None:
    """Returns the residuals of a Gaussian, or a sample of many rows, or both."""
    if squares := least_squares(task.model, task.given):
        return squares.subsample(task.given.theta.size) or squares
    return None if task.no_hessian else exact.subsample(task.given.theta.size)


def _objective(task: Task, exact: Sum, rough: Term | None, on_host: bool) -> Objective:
    """Returns what `minimise` needs. A trace compiles all of it, so it gets the likely parts."""
    data, *prior = problems = list(map(Problem.constant, task.problems))
    is_piecewise = any(switches(problem.likelihood) for problem in problems)
    needs_barrier = not task.no_hessian and (on_host or has_open_edges(data.likelihood))
    barriers = [term for problem in problems if needs_barrier and (term := barrier_term(problem))]
    by_slopes = (
        on_host
        and not task.no_hessian
        and gradient_is_cheap(data.likelihood)
        and all(each.likelihood.modes(1).reverse for each in problems)
        and ((rough and rough.factor > 1) or recursion_of(cut_of(data.likelihood), data.joint))
    )
    return Objective(
        second=None if task.no_hessian else exact,
        first=task.expansion(1) if task.no_hessian or is_piecewise else None,
        value=Sum(list(map(value_alone, problems))),
        rough=Sum([rough, *(expansion(each, 2) for each in prior)]) if rough else None,
        slopes=Sum(list(map(slopes_alone, problems))) if by_slopes else None,
        barrier=Sum(barriers) if barriers else None,
        landmarks=partial(landmarks, data) if on_host else None,
        knots=knot_finder(data),
        may_bend=may_bend(data.likelihood),
    )


def _effort(task: Task, rough: Term | None) -> Effort:
    problem, dtype = task.problem, task.given.theta.dtype
    weights, count = frozen(problem.rows.weights), max(problem.observations, 1)
    if weights is not None and not is_traced(weights) and not weights.any():
        raise DataError("All weights are 0, so there is nothing to fit. Give some row a weight.")
    weight = 1 if weights is None else frozen(problem.total_weight) / count
    if problem.joint and not problem.likelihood.value.shape:
        count = task.count
    has_solver = any(iterates(op) for each in task.problems for op in each.likelihood.suspects)
    number = partial(namespace(weight).asarray, dtype=dtype)
    return Effort(
        steps=task.max_steps,
        count=number(count),
        weight=number(weight),
        enough=number(0),
        noise=number(_SOLVER_NOISE * weight * has_solver),
        smooth=not any(switches(each.likelihood) for each in task.problems),
        closeness=number(_CLOSE_ON_A_SAMPLE if rough and rough.factor > 1 else _CLOSE_BY_SQUARES),
        restarts=_RESTARTS,
    )


def _best_on_host(
    objective: Objective, starts: Array, box: Box, effort: Effort, watch: Watch
) -> tuple[Outcome, Limit | None, int]:
    """Returns the best end, or else that of the first start; its limit; and how many converged."""
    ends = [minimise(objective, start, box, effort, watch) for start in np.asarray(starts)]
    count = sum(end.converged for end in ends)
    for end in sorted(ends, key=lambda end: end.at.value - _TIE * effort.weight * end.converged):
        if end.converged or end.status == Status.NO_DERIVATIVE:
            return end, None, count
        if end.levels_off and (limit := limit_of(objective, end, box, effort, watch)):
            return end, limit, count + 1
    return ends[0], None, count


@jit()
def _best_traced(objective: Objective, starts: Array, box: Box, effort: Effort) -> Outcome:
    """Returns the least minimum, or else the end of the first start."""
    ends = each(lambda start: minimise(objective, start, box, effort), starts)
    is_answer = ends.converged | (ends.status == Status.NO_DERIVATIVE)
    best = jax.numpy.where(is_answer, ends.at.value, np.inf).argmin() if len(starts) > 1 else 0
    return jax.tree.map(lambda v: v[best], ends)


def _within_bounds(task: Task, starts: Array, direct: bool) -> Array:
    lo, hi = (frozen(task.free(end)) for end in task.bounds)
    outside = ~((starts >= lo) & (starts <= hi))
    if direct and outside.any():
        names = listing([task.subset.names[i] for i in np.flatnonzero(outside.any(axis=0))])
        raise ParameterError(f"The start of {names} lies outside its bounds. Move it inside.")
    return nan_unless(~outside, namespace((starts, lo, hi)).clip(starts, *frozen(task.box)))


def _cancelled(
    task: Task, data: Term, rough: Term | None, objective: Objective, effort: Effort, start: Array
) -> Array:
    """Returns which parameters cancel out. They stay put: rounding would send them anywhere."""
    xp = namespace((objective, start))
    problem, information = task.at(start).constant(), xp.zeros_like(start)
    if not task.subset.names:
        return np.ones(1, bool)
    if xp is np and can_cancel(problem.likelihood):
        is_subsample = rough and rough.job == data.job  # and not the residuals of a Gaussian
        few = (rough if is_subsample else data.subsample(len(start))) or data
        information = np.diagonal(few(start).matrix) / (effort.count * effort.weight)
        if (
            abs(information) * np.maximum(start**2, 1) > np.finfo(start.dtype).eps ** _INFORMED
        ).all():
            return np.zeros(len(start), bool)
    absent = find_cancelled(problem, task.order, information)
    if absent is None:
        return np.zeros(len(start), bool)
    if task.prior is not None:
        absent &= expansion(task.prior.constant(), 2)(start).matrix.diagonal() == 0
    return xp.asarray(absent) & _is_level(
        objective.value, start, xp.asarray(absent), frozen(task.box)
    )


@jit_if_traced()
def _is_level(evaluate: Any, start: Array, absent: Array, box: Box) -> Flag:
    """Whether the `absent` parameters have no effect at ordinary values either.

    Far out on a logit, a score is rounding error too.
    """
    xp = namespace((start, absent))

    def compare() -> Any:
        moved = box.clip(xp.where(absent, xp.tanh(start) / 2 + _ORDINARY, start))
        values, rounding, _ = each(evaluate, xp.stack([start, moved]))
        slack = np.finfo(start.dtype).eps ** _LEVEL * abs(values[0]) + rounding.sum()
        return ~(abs(values[1] - values[0]) > slack)

    return when(absent.any(), compare, np.True_)
