"""Why a result was refused: which rows and parameters are the cause."""

from typing import Any

import numpy as np

from fisherjax.core.engine.line import Line
from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.names import stem
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.verify.differences import Differences
from fisherjax.core.verify.faults import Faults
from fisherjax.errors import DataError, DerivativeError, FisherError, ModelError, listing, name_rows

_BY_ENTRY, _MOST_TRIED = 16, 32  # parameters that are tried one by one, and else arrays


class SpecialCase(DerivativeError):
    """The function may be smooth a little way along `direction`, on both sides."""

    def __init__(self, message: str, rows: Any = (), direction: Any = None) -> None:
        super().__init__(message, rows)
        self.direction = direction


def _where(problem: Problem, flags: np.ndarray) -> tuple[str, np.ndarray]:
    """Returns a phrase for the observations flagged in a (rows, observations in a row) array."""
    if problem.joint and flags.size < max(2, problem.observations):
        return "for this data set", np.zeros(0, int)
    rows = np.flatnonzero(flags) + problem.rows.first
    if not len(rows):
        return "once summed over the rows", rows
    return f"in {name_rows(rows, 'contribution' if problem.joint else 'row')}", rows


def _named(problem: Problem, flags: Array) -> str:
    return listing([problem.layout.names[i] for i in np.flatnonzero(flags)])


def not_finite(problem: Problem, order: int, parameters: np.ndarray) -> FisherError:
    """Returns the error for a failed pass. `parameters` flags those whose result is not finite."""
    job = Faults(problem.likelihood, order)

    def any_in(part: Problem) -> bool:
        missing, indices, *others = part.each_row(job, part.arguments())
        return any(flags.any() for flags in [*missing, *(pair[0] for pair in indices), *others])

    problem = problem.narrowed(any_in)
    found = problem.each_row(job, problem.arguments())

    def rows_of(flags: np.ndarray) -> np.ndarray:
        flags = flags[0] if problem.joint else flags
        return np.flatnonzero(flags.reshape(*flags.shape[:1], -1).any(axis=-1)) + problem.rows.first

    for label, flags in zip(problem.rows.labels, found.missing, strict=True):
        if flags.any():
            rows = rows_of(flags)
            return DataError(
                f"{label} has a missing value (NaN) in {name_rows(rows)}. "
                f"Drop or fill such rows{'' if problem.joint else ', or give them weight 0'}. If "
                "the model skips gaps itself, as a filter does, fill them with 0 and pass a mask "
                "in x.",
                rows,
            )
    for check, (flags, index) in zip(job.checks, found.indices, strict=True):
        if flags.any():
            rows, last = rows_of(flags), check.params["last"]
            sources = problem.likelihood.program.part((), check.inputs[:1])
            used = {*sources.consumers, *sources.outputs}
            labels = zip(problem.rows.labels, problem.likelihood.data, strict=True)
            origin = listing([label for label, var in labels if var in used])
            fault = (
                f"{np.squeeze(index[flags][0])}, but valid ones run from 0 to {np.squeeze(last)}. "
                "JAX would silently wrap or clamp it."
            )
            if not origin:
                return ModelError(f"The log-likelihood uses the index {fault} Indices start at 0.")
            return DataError(
                f"An index from {origin} is out of range in {name_rows(rows)}: the first is "
                f"{fault} If the ids start at 1, subtract 1; np.unique(ids, return_inverse=True) "
                "recodes any ids.",
                rows,
            )
    if found.value.any():
        place, rows = _where(problem, found.value)
        in_loop = any("outside" in op.contains for op in problem.likelihood.program.ops)
        return ModelError(
            f"The log-likelihood is not finite {place}. Check that the data lie in the model's "
            "support (a count is a whole number) and the parameters in their domain (a positive "
            "sigma, a Poisson mean of 0 or more, a probability of at most 1, a positive definite "
            "cov). Against underflow, work in logs: norm.logcdf(z), not log(norm.cdf(z))."
            + " An index from the data that is out of range inside a loop or branch also gives "
            "this error: ids start at 0." * in_loop,
            rows,
        )
    place, rows = _where(problem, found.derivative)
    names = _named(problem, parameters) or "the parameters"
    message = (
        f"The {'first' if order == 1 else 'first or second'} derivative in {names} is not finite "
        f"{place}. Usual causes are a mean or probability that is all but 0 or 1 (use its log or "
        "logit), a root or fractional power at 0, repeated eigenvalues (use cholesky or "
        "slogdet), an infinite bound, and overflow. To leave out a term, write "
        "jnp.where(condition, term, 0)."
    )
    if not (problem.likelihood.bands or problem.likelihood.hides_bands):
        return DerivativeError(message, rows)
    # What the branches around a special case share may be singular at it.
    theta = np.asarray(problem.theta)
    line = Line(theta, [], parameters * np.maximum(abs(theta), 1))
    return SpecialCase(message, rows, np.asarray(line.direction))


def not_confirmed(problem: Problem, job: Differences, line: Line, is_special: bool) -> FisherError:
    """Returns the error for derivatives that differences along `line` contradict."""
    problem = problem.narrowed(lambda part: _fails(part, job, line))
    place, rows = _where(problem, problem.each_row(job, line))
    suspected, moving = _suspected(problem, job, line)
    if problem.likelihood.doubts_only_divisors:  # the information that gave the scale is noise
        is_special, line = True, line._replace(scale=np.maximum(np.abs(problem.theta), 1))
    if is_special:
        return SpecialCase(
            f"The derivative in {suspected} differs from that on both sides {place}. The point is "
            "in a narrow special case, as in jnp.where(abs(k) < 1e-8, limit, general), where the "
            "function as written does not depend on k. Write the limit as a series in k, to second "
            "order, or move a little way off. The same holds for a formula that divides by "
            "k + 1e-8.",
            rows,
            np.asarray(line._replace(scale=line.scale * moving).direction),
        )
    names = sorted({op.name for op in problem.likelihood.suspects})
    return DerivativeError(
        f"JAX's derivative in {suspected} disagrees with finite differences "
        f"of the log-likelihood {place}. It passes through {listing(names)}. Usual causes are a "
        "custom_jvp or custom_vjp rule that is wrong or stops a gradient (correct it), a point "
        "exactly where abs or where changes branch (move off it, or rewrite the function "
        "smoothly), a formula such as (x**k - 1) / k at a k that is all but 0 (switch to a series "
        "there), and a solver that stops early (tighten its tolerance).",
        rows,
    )


def _fails(problem: Problem, job: Differences, line: Line) -> bool:
    return bool(np.asarray(problem.rows.fold(job, line)).any())


def _suspected(problem: Problem, job: Differences, line: Line) -> tuple[str, np.ndarray]:
    """Returns the leaves of the parameters that fail when they alone move, and their entries."""
    names, scale = problem.layout.names, np.asarray(line.scale)
    owner = np.array(names if len(names) <= _BY_ENTRY else list(map(stem, names)))
    labels = list(dict.fromkeys(owner.tolist()))
    failing = [
        label
        for label in labels[:_MOST_TRIED]
        if _fails(problem, job, line._replace(scale=scale * (owner == label)))
    ]
    return listing(failing or labels), np.isin(owner, failing or labels)


def has_kinks(problem: Problem, jumps: Array) -> FisherError:
    return DerivativeError(
        f"The score of {_named(problem, jumps)} jumps where the log-likelihood has a kink, as a "
        "Laplace or quantile loss has at a zero residual. The Hessian misses the information in "
        "those jumps. Use fj.empirical, which needs only first derivatives, or a smooth loss."
    )
