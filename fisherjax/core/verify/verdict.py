"""Whether derivatives stand. A failure raises in a direct call, and is NaN in a traced one."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.core.engine.fold import fold
from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Columns, Flags
from fisherjax.core.engine.problem import Problem, constant, sample
from fisherjax.core.inputs.data import scattered
from fisherjax.core.runtime.arrays import Array, frozen, is_traced, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.control import when
from fisherjax.core.runtime.devices import take_rows
from fisherjax.core.tracing.switches import bends
from fisherjax.core.verify.cancellation import can_cancel, cancelled, looks_cancelled, without
from fisherjax.core.verify.differences import Differences
from fisherjax.core.verify.kinks import (
    NARROW,
    Jumps,
    has_only_bends,
    may_have_kinks,
    score_jumps,
    wide_reach,
)
from fisherjax.core.verify.one_hot import require_labels_from_zero
from fisherjax.core.verify.refusals import has_kinks, not_confirmed, not_finite
from fisherjax.core.verify.telling_rows import kink_sample
from fisherjax.errors import FisherError


class Verdict(NamedTuple):
    """What `verify` found. Vectors have an entry for each parameter."""

    matrix: Any  # with zeros for the parameters that cancel out
    information: Any  # its diagonal, for an average observation
    cancelled: Any
    sound: Any  # whether the derivatives are finite, and are those of the function
    jumps: Any  # which scores have jumps that a Hessian misses
    error: FisherError | None  # in a direct call, that of the first check that failed

    @property
    def ok(self) -> Any:
        return self.sound & ~self.jumps.any()

    def enforce(self, result: Array) -> Any:
        """Returns `result` if every check passed. Otherwise it raises, or if traced gives NaN."""
        if self.error:
            raise self.error
        return nan_unless(self.ok, result) if is_traced((self.ok, result)) else result


class Examples(NamedTuple):
    """A few rows with responses that are not improbable, for a result that is an expectation."""

    problem: Problem  # of the whole log-likelihood
    rows: Callable[[], Columns]
    has_own_rules: bool  # whether the part that depends on y needs differences too


def verify(
    problem: Problem,
    order: int,
    flags: Flags,
    matrix: Array | None = None,
    *,
    scores: Array | None = None,
    examples: Examples | None = None,
    checked: Any = True,
    most_rows: int | None = None,
    on_kink: Any = False,
) -> Verdict:
    """Returns the verdict on a pass that took `order` derivatives, and ended with `flags`.

    The checks run in this order: finite values, labels, parameters that cancel out, differences,
    and kinks.

    Args:
        matrix: The information that the pass gave, if any. Or else `scores`, if it gave those.
        examples: In place of rows of `problem`, if that has no responses.
        checked: The parameters whose derivatives are compared with differences.
        most_rows: A limit on the rows in that comparison.
        on_kink: Whether a search ended here because the score jumps.
    """
    direct, problem = not is_traced((matrix, scores, flags)), constant(problem)
    none = np.zeros(problem.theta.size, bool)
    information = np.zeros(len(none), problem.theta.dtype)
    if matrix is not None:
        information = per_observation(problem, matrix)
    if direct and flags.failed:
        result = information[None] if scores is None else np.asarray(scores)
        error = not_finite(problem, order, np.asarray(~np.isfinite(result).all(axis=0)))
        return Verdict(matrix, information, none, np.False_, none, error)

    are_labels_right = require_labels_from_zero(problem)
    whole, rows, has_own_rules = examples or Examples(problem, lambda: sample(problem, 16), False)
    rows = cache(rows)
    absent = None if matrix is None else find_cancelled(whole, order, information, rows)
    if absent is not None:
        matrix, information = without(matrix, information, absent)
    sound = ~flags.refused & are_labels_right
    verdict = Verdict(matrix, information, none if absent is None else absent, sound, none, None)

    compared, likelihood, is_doubtful = [], problem.likelihood, flags.doubtful
    if not likelihood.suspects:  # a divisor that is next to 0 on a bound has a limit there
        is_doubtful = is_doubtful & namespace(checked).all(checked)
    if (likelihood.suspects or likelihood.bands) and (not direct or is_doubtful):
        few = problem if most_rows is None else _on(problem, sample(problem, most_rows))
        compared.append((few, is_doubtful))
    if (has_own_rules and whole.likelihood.suspects) or (examples and whole.likelihood.bands):
        compared.append((replace(_on(whole, rows()), joint=True), np.True_))
    for part, doubtful in compared:
        own = information if scores is None else _mean_squares(scores)
        own = namespace((checked, own)).where(checked, own, np.inf)
        job = Differences(part.likelihood, order)
        line = Line(part.theta, part.consts, natural_scale(part.theta, own))
        if not direct:
            wrong = _any_unconfirmed(job, part.n, doubtful, line, part.rows)
            verdict = verdict._replace(sound=verdict.sound & ~wrong)
        elif (counts := np.asarray(part.fold(job, line))).any():
            error = not_confirmed(part, order, line, is_special=bool(counts[1]))
            return verdict._replace(sound=np.False_, error=error)

    if order == 1:
        return verdict
    jumps = missed_jumps(problem, information, on_kink)
    return verdict._replace(
        jumps=jumps, error=has_kinks(problem, jumps) if direct and jumps.any() else None
    )


def missed_jumps(problem: Problem, information: Array, on_kink: Any) -> Any:
    """Returns which scores have jumps that the Hessian misses on average.

    A point that is `on_kink` needs more than an absence of evidence: that kink must be a bend, or
    be one of many whose jumps have mean zero.
    """
    likelihood, none = problem.likelihood, np.zeros(problem.theta.size, bool)
    if has_only_bends(likelihood):
        return none

    def jumps(reach: float | None) -> Jumps:
        rows = kink_sample(problem, information, 256)
        reach = reach or wide_reach(likelihood, rows)
        arguments = problem.theta, problem.consts, information, rows, reach, np.False_ | on_kink
        found = score_jumps(likelihood, *arguments)
        return found if is_traced(found) else jax.device_get(found)

    nothing = Jumps(none, np.False_)
    wide = when(may_have_kinks(likelihood) or on_kink, lambda: jumps(None), nothing)
    # Without bends, the kink may be in a row that the sample lacks.
    is_unexplained = on_kink & np.True_
    if bends(likelihood) or not likelihood.data:
        is_unexplained = when(on_kink, lambda: jumps(NARROW), nothing).material.any()
    return wide.missed | (is_unexplained & ~wide.centred)


def checked_matrix(problem: Problem, order: int, matrix: jax.Array, flags: Flags) -> jax.Array:
    """Returns the information that a pass gave, once it is verified."""
    verdict = verify(problem, order, flags, matrix)
    return verdict.enforce(verdict.matrix)


def per_observation(problem: Problem, matrix: Array) -> Any:
    """Returns the diagonal of the information in an average observation."""
    count = problem.total_weight
    xp = namespace((matrix, count))
    return frozen((xp.diagonal(matrix) / xp.where(count > 0, count, 1)).astype(matrix.dtype))


def find_cancelled(
    problem: Problem, order: int, information: Any, rows: Callable[[], Columns]
) -> jax.Array | None:
    """Returns which parameters cancel out in a few `rows()`, or None if none is seen to."""
    likelihood, theta = problem.likelihood, problem.theta
    if not can_cancel(likelihood) or not (
        is_traced((theta, information))
        or looks_cancelled(np.asarray(theta), np.asarray(information))
    ):
        return None
    absent = cancelled(likelihood, order, theta, problem.consts, information, rows())
    return absent if is_traced(absent) or np.asarray(absent).any() else None


def _on(problem: Problem, rows: Columns) -> Problem:
    return replace(problem, rows=rows, n=len(rows.weights))


@jit_if_traced(0, 1)
def _any_unconfirmed(job: Differences, n: int, doubtful: Any, line: Line, rows: Columns) -> Any:
    return when(doubtful, lambda: fold(job, line, rows, n).any(), np.False_)


def _mean_squares(scores: Array) -> Array:
    """Returns those of up to a thousand rows: they only set the step of a finite difference."""
    rows = take_rows(frozen(scores), scattered(min(len(scores), 1000), len(scores)))
    return (rows**2).mean(axis=0)
