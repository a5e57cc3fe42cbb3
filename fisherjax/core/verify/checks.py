"""The one sequence of checks on derivatives. Each takes the verdict so far, and amends it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import jax
import numpy as np

from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.data import scattered
from fisherjax.core.runtime.arrays import Array, Flag, frozen, is_traced, namespace
from fisherjax.core.runtime.attempts import is_left_for_later
from fisherjax.core.runtime.compiling import jit, jit_if_traced
from fisherjax.core.runtime.control import when
from fisherjax.core.runtime.devices import take_rows
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.verify.cancellation import find_cancelled, without
from fisherjax.core.verify.differences import Differences
from fisherjax.core.verify.kinks import missed_jumps
from fisherjax.core.verify.one_hot import with_checked_labels
from fisherjax.core.verify.refusals import has_kinks, not_confirmed, not_finite
from fisherjax.core.verify.verdict import Evidence, Examples, Verdict

_SCALE_ROWS = 1000  # whose scores set the step of a finite difference


def verify(
    problem: Problem,
    order: int,
    flags: Flags,
    matrix: Array | None = None,
    *,
    scores: Array | None = None,
    examples: Examples | None = None,
    checked: Flag | bool = True,
    most_rows: int | None = None,
    on_kink: Flag | bool = False,
) -> Verdict:
    """Returns the verdict of `CHECKS` on a pass with `order` derivatives that ended with `flags`.

    Args:
        matrix: The information that the pass gave, if any. Or else `scores`, if it gave those.
        examples: In place of rows of `problem`, if that has no responses.
        checked: The parameters whose derivatives are compared with differences.
        most_rows: A limit on the rows in that comparison.
        on_kink: Whether a search ended here because the score jumps.
    """
    direct, problem = not is_traced((matrix, scores, flags)), problem.constant()
    examples = examples and examples._replace(rows=cache(examples.rows))
    evidence = Evidence(
        problem, order, flags, scores, examples, checked, most_rows, on_kink, direct
    )
    none = np.zeros(problem.theta.size, bool)
    zeros = none.astype(problem.theta.dtype)
    information = zeros if matrix is None else per_observation(problem, matrix)
    verdict = Verdict(matrix, information, none, ~flags.refused, none)
    for check in CHECKS:
        if (verdict := check(evidence, verdict)).error:
            break
    return verdict if direct else verdict._replace(error=None)


def checked_matrix(problem: Problem, order: int, matrix: Array, flags: Flags) -> jax.Array:
    """Returns the information that a pass gave, once it is verified."""
    verdict = verify(problem, order, flags, matrix)
    return verdict.enforce(verdict.matrix)


def per_observation(problem: Problem, matrix: Array) -> Array:
    """Returns the diagonal of the information in an average observation."""
    count = problem.total_weight
    xp = namespace((matrix, count))
    return frozen((xp.diagonal(matrix) / xp.where(count > 0, count, 1)).astype(matrix.dtype))


def _finiteness(evidence: Evidence, verdict: Verdict) -> Verdict:
    if not (evidence.is_direct and evidence.flags.failed):
        return verdict
    result = verdict.information[None] if evidence.scores is None else evidence.scores
    at_fault = ~np.isfinite(np.asarray(result)).all(axis=0)
    return verdict.refusing(not_finite(evidence.problem, evidence.order, at_fault))


def _labels(evidence: Evidence, verdict: Verdict) -> Verdict:
    are_valid = with_checked_labels(evidence.problem).has_valid_labels
    return verdict._replace(sound=verdict.sound & are_valid)


def _cancellation(evidence: Evidence, verdict: Verdict) -> Verdict:
    if verdict.matrix is None:
        return verdict
    problem, rows = evidence.examples[:2] if evidence.examples else (evidence.problem, None)
    if (absent := find_cancelled(problem, evidence.order, verdict.information, rows)) is None:
        return verdict
    matrix, information = without(verdict.matrix, verdict.information, absent)
    return verdict._replace(matrix=matrix, information=information, cancelled=absent)


def _differences(evidence: Evidence, verdict: Verdict) -> Verdict:
    for part, is_doubtful in _doubtful_parts(evidence):
        own = verdict.information if evidence.scores is None else _mean_squares(evidence.scores)
        own = namespace((evidence.checked, own)).where(evidence.checked, own, np.inf)
        job = Differences(part.likelihood, evidence.order)
        line = Line(part.theta, part.consts, natural_scale(part.theta, own))
        if not evidence.is_direct:
            is_rare = is_traced(is_doubtful) and not part.likelihood.is_always_doubtful
            if is_rare and is_left_for_later(is_doubtful):
                continue
            is_wrong = _any_unconfirmed(job, is_doubtful, line, part.rows)
            verdict = verdict._replace(sound=verdict.sound & ~is_wrong)
        elif (counts := np.asarray(part.rows.fold(job, line))).any():
            return verdict.refusing(not_confirmed(part, job, line, is_special=bool(counts[1])))
    return verdict


def _kinks(evidence: Evidence, verdict: Verdict) -> Verdict:
    if evidence.order == 1:
        return verdict
    jumps = missed_jumps(evidence.problem, verdict.information, evidence.on_kink)
    error = has_kinks(evidence.problem, jumps) if evidence.is_direct and jumps.any() else None
    return verdict._replace(jumps=jumps, error=error)


CHECKS = _finiteness, _labels, _cancellation, _differences, _kinks


def _doubtful_parts(evidence: Evidence) -> Iterator[tuple[Problem, Flag]]:
    """Yields the problems to compare with differences, each with whether that is needed."""
    problem, is_doubtful = evidence.problem, evidence.flags.doubtful
    if problem.likelihood.doubts_only_divisors:  # one that is next to 0 on a bound has a limit
        is_doubtful = is_doubtful & namespace(evidence.checked).all(evidence.checked)
    may_be_wrong = problem.likelihood.suspects or problem.likelihood.bands
    if may_be_wrong and (not evidence.is_direct or is_doubtful):
        most = evidence.most_rows
        yield problem if most is None else problem.on(problem.sample(most)), is_doubtful
    if not evidence.examples:
        return
    whole, rows, has_own_rules = evidence.examples
    is_doubtful = np.bool_(
        any([has_own_rules and whole.likelihood.suspects, whole.likelihood.bands])
    )
    if whole.likelihood.doubts_only_divisors:
        is_doubtful = _divides_by_zero(whole.likelihood, whole.theta, whole.consts)
    if is_traced(is_doubtful) or is_doubtful:
        yield replace(whole.on(rows()), joint=True), is_doubtful


@jit(0, brief=True)
def _divides_by_zero(likelihood: Likelihood, theta: Array, consts: Sequence[Array]) -> jax.Array:
    """Returns whether a divisor, which all rows share, is next to 0."""
    test = likelihood.doubtful
    return test.part((likelihood.theta, *likelihood.consts), test.outputs)(theta, *consts)[0]


@jit_if_traced(0)
def _any_unconfirmed(job: Differences, is_doubtful: Flag, line: Line, rows: Rows) -> Flag:
    return when(is_doubtful, lambda: rows.fold(job, line).any(), np.False_)


def _mean_squares(scores: Array) -> Array:
    rows = take_rows(frozen(scores), scattered(min(len(scores), _SCALE_ROWS), len(scores)))
    return (rows**2).mean(axis=0)
