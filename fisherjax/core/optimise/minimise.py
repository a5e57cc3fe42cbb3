"""The search for a minimum: a rough stage, descents that values confirm, and other starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.optimise import restarts
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.confirm.confirmation import confirmed
from fisherjax.core.optimise.newton import newton
from fisherjax.core.optimise.objective import Effort, Expansion, Objective, Value
from fisherjax.core.optimise.outcome import Outcome, Shape, Status, failure_at, unevaluated
from fisherjax.core.optimise.quasi_newton import approach
from fisherjax.core.optimise.tolerances import negligible
from fisherjax.core.runtime.arrays import Array, is_traced, namespace
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import either, in_groups, loop, when
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.runtime.internals import is_from_callback
from fisherjax.core.runtime.precision import with_full_products

_CACHED = 1 << 19  # numbers in a group of a batch
_AGREEING = 2  # further starts that end at the same value, after which no more are tried
_SAME_VALUE = 100  # the greatest gap between two such ends, in negligible changes
_STEPS = 3  # of all starts together, as a multiple of those for one
Watch = Callable[[Expansion], None]


def minimise(
    objective: Objective, start: Array, box: Box, effort: Effort, watch: Watch | None = None
) -> Outcome:
    """Returns the end of the search from `start`. `watch` sees each step on the host."""
    if is_traced((objective, start, box, effort)):
        return _compiled(objective, start, box, effort)
    with np.errstate(all="ignore"):
        return _search(on_host(objective, watch), np.asarray(start), box, effort)


def on_host(objective: Objective, watch: Watch | None) -> Objective:
    """Returns `objective` with a solver that gives up taken for a value that is not finite."""

    def tolerant(f: Any, failure: Callable[[Array], Any]) -> Any:
        def evaluate(theta: Array) -> Any:
            try:
                found = f(theta)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not is_from_callback(error):
                    raise
                return failure(theta)
            if watch and isinstance(found, Expansion):
                watch(found)
            return found

        return f and evaluate

    return replace(
        objective,
        second=tolerant(objective.second, failure_at),
        first=tolerant(objective.first, failure_at),
        rough=tolerant(objective.rough, failure_at),
        slopes=tolerant(objective.slopes, failure_at),
        value=tolerant(objective.value, lambda theta: Value(*np.full(3, np.nan, theta.dtype))),
    )


@jit()
def _compiled(objective: Objective, start: Array, box: Box, effort: Effort) -> Outcome:
    search = with_full_products(_search)
    if not on_cpu():
        return search(objective, start, box, effort)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(objective.exact)) + 20 * len(start) ** 2
    return in_groups(search, max(1, _CACHED // numbers))(objective, jnp.asarray(start), box, effort)


class _Attempts(NamedTuple):
    number: Array  # of further starts. -2 is the end of the rough stage, and -1 the start itself
    best: Outcome
    agreeing: Array  # how many of them ended at its value
    steps: Array


def _warm_start(objective: Objective, start: Array, box: Box, effort: Effort) -> tuple[Array, Any]:
    """Returns the end of the cheap stages, and whether it is worth a descent."""
    warm, is_warm, guide = start, False, None
    if objective.rough is not None:
        rough = newton(objective.rough, start, box, effort._replace(enough=effort.closeness))
        warm, is_warm = rough.theta, rough.converged | (rough.status == Status.STALLED)
        guide = rough.at
    if objective.slopes is None or (guide and not is_warm):
        return warm, is_warm
    near = approach(objective.slopes, guide or objective.exact(start), warm, box, effort)
    return (near.theta, True) if near.converged else (warm, is_warm)


def _search(objective: Objective, start: Array, box: Box, effort: Effort) -> Outcome:
    xp, (warm, is_warm) = namespace(start), _warm_start(objective, start, box, effort)

    def attempt(old: _Attempts) -> _Attempts:
        number, best, agreeing, steps = old
        begin = xp.where(number == -2, warm, start), xp.zeros(len(start), bool)
        if objective.value is not None:
            other = partial(restarts.other_start, objective, number, start, best, box, effort)
            begin = when(number >= 0, other, begin)
        point, held = begin
        found = _with_rounding(objective, confirmed(objective, point, box, effort, held))
        agrees = abs(found.at.value - best.at.value) < _SAME_VALUE * negligible(found.at, effort)
        is_unanswered = (number < 0) & ~best.converged & ~best.levels_off
        is_taken = is_unanswered | restarts.is_better(found, best, effort)
        agreeing = xp.where(agrees, agreeing + 1, xp.where(is_taken, 0, agreeing))
        return _Attempts(number + 1, either(is_taken, found, best), agreeing, steps + found.steps)

    def going(now: _Attempts) -> Array:
        number, best, agreeing, steps = now
        # If the rough stage leads nowhere, the start itself gets its chance.
        is_due = (number < 0) & ~best.converged
        is_unsettled = (agreeing < _AGREEING) | restarts.has_lost_a_part(best, box)
        # A failure may be reported for lack of steps, but not an answer that one path alone gave.
        is_lone_answer = (best.converged | best.levels_off) & (number < _AGREEING)
        has_steps = (steps < _STEPS * effort.steps) | is_lone_answer
        may_go_on = (number < effort.restarts) & is_unsettled & has_steps
        return is_due | (may_go_on & restarts.is_doubtful(objective, best, start, box, effort))

    first = _Attempts(xp.where(is_warm, -2, -1), unevaluated(start), xp.asarray(0), xp.asarray(0))
    return loop(going, attempt, first).best


def _with_rounding(objective: Objective, found: Outcome) -> Outcome:
    """Returns `found`, with the measured rounding error of its value unless it is a plain minimum.

    Far out a formula loses its digits, and the error must not win against another start.
    """
    if is_traced(found) or objective.value is None or found.status == Status.BAD_START:
        return found
    if found.converged and (found.shapes == Shape.CURVED).all():
        return found
    rounding = np.fmax(found.at.rounding, objective.value(found.theta).rounding)
    return found._replace(at=found.at._replace(rounding=rounding))
