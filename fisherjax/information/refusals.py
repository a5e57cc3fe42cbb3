"""Whether a result stands, and if not, which rows and parameters are the cause."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.arrays import PyTree, is_traced, nan_unless
from fisherjax.engine.differences import Differences, Line, kinked, may_have_kinks, natural_scale
from fisherjax.engine.faults import Faults, Located
from fisherjax.engine.passes import Rows
from fisherjax.errors import DataError, DerivativeError, FisherError, ModelError, listing, name_rows
from fisherjax.information.problem import Problem

_SAMPLE = 256  # rows in which to look for kinks


def right_or_refused(
    problem: Problem,
    order: int,
    result: jax.Array,
    ok: jax.Array,
    diagonal_of: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """`result`, once its derivatives are confirmed. A failure raises, or is NaN if traced.

    `ok` says that all was finite. `diagonal_of(result)` is the information in each parameter.
    """
    likelihood = problem.likelihood
    direct = not is_traced((result, ok))
    if direct and not ok:
        raise _not_finite(problem, order, np.asarray(diagonal_of(result)))
    if likelihood.suspects:
        # The checks hold loops that cannot be differentiated, and need not be.
        theta, consts, rows, diagonal = _constant(
            (problem.theta, problem.consts, problem.rows, diagonal_of(result))
        )
        problem = replace(problem, theta=theta, consts=consts, rows=rows)
        count = problem.observations if rows.weights is None else rows.weights.sum()
        information = _per_observation(diagonal, count)
        line = Line(theta, consts, natural_scale(theta, information))
        wrong = problem.fold(Differences(likelihood, order), line)
        if direct and wrong:
            raise _not_confirmed(problem, order, line)
        ok = ok if direct else ok & (wrong == 0)
        if order == 2 and may_have_kinks(likelihood):
            jumps = kinked(likelihood, theta, consts, information, _sample(problem))
            if direct and np.asarray(jumps).any():
                raise _has_kinks(problem, np.asarray(jumps))
            ok = ok if direct else ok & ~jumps.any()
    return result if direct else nan_unless(ok, result)


@jax.jit
def _per_observation(diagonal: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(count > 0, diagonal / count, 0).astype(diagonal.dtype)


def _constant(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if is_traced(v) else v, tree)


def _sample(problem: Problem) -> Rows:
    """Rows from all over the data, with explicit weights."""
    data, weights = problem.rows
    size = min(problem.n, _SAMPLE, Differences(problem.likelihood, 2).chunk_rows(alone=True))
    if weights is None:
        weights = np.ones((size, *problem.likelihood.value.shape))
        index = np.arange(size) * problem.n // size
    elif problem.joint:
        index = np.zeros(1, int)
    else:
        # Rows of weight 0 may hold anything, so choose among the others.
        xp = jnp if is_traced(weights) else np
        rank = xp.cumsum(weights > 0)
        index = xp.searchsorted(rank, xp.arange(size) * rank[-1] // size + 1) % problem.n
        weights = weights[index]
    data = [jnp.asarray(v)[index] if is_traced((v, index)) else _take(v, index) for v in data]
    return Rows(data, weights.astype(problem.theta.dtype))


def _take(leaf: Any, index: np.ndarray) -> Any:
    return (np.asarray(leaf) if jax.default_backend() == "cpu" else leaf)[index]


def _locate(problem: Problem, job: Faults | Differences, arguments: PyTree) -> PyTree:
    return jax.device_get(
        problem.fold(Located(job.likelihood, job.order, job, problem.n), arguments)
    )


def _where(problem: Problem, flags: np.ndarray) -> tuple[str, np.ndarray]:
    """A phrase for the observations flagged in a (rows, observations in a row) array."""
    if problem.joint and flags.size < max(2, problem.observations):
        return "for this data set", np.zeros(0, int)
    rows = np.flatnonzero(flags)
    if not len(rows):
        return "once summed over the rows", rows
    return f"in {name_rows(rows, 'contribution' if problem.joint else 'row')}", rows


def _named(problem: Problem, flags: np.ndarray) -> str:
    return listing([problem.layout.names[i] for i in np.flatnonzero(flags)])


def _not_finite(problem: Problem, order: int, diagonal: np.ndarray) -> FisherError:
    job = Faults(problem.likelihood, order)
    found = _locate(problem, job, problem.arguments())

    def rows_of(flags: np.ndarray) -> np.ndarray:
        flags = flags[0] if problem.joint else flags
        return np.flatnonzero(flags.reshape(*flags.shape[:1], -1).any(axis=-1))

    for label, flags in zip(problem.labels, found.missing, strict=True):
        if flags.any():
            rows = rows_of(flags)
            return DataError(
                f"{label} has a missing value (NaN) in {name_rows(rows)}. "
                "Drop or fill such rows, or give them weight 0.",
                rows,
            )
    for check, (flags, index) in zip(job.checks, found.indices, strict=True):
        if flags.any():
            rows, last = rows_of(flags), check.params["last"]
            sources = problem.likelihood.program.part((), check.inputs[:1])
            used = {*sources.consumers, *sources.outputs}
            labels = zip(problem.labels, problem.likelihood.data, strict=True)
            return DataError(
                f"An index from {listing([label for label, var in labels if var in used])} is out "
                f"of range in {name_rows(rows)}: the first is {np.squeeze(index[flags][0])}, but "
                f"valid ones run from 0 to {np.squeeze(last)}. JAX would silently wrap or clamp "
                "it. If the ids start at 1, subtract 1; np.unique(ids, return_inverse=True) "
                "recodes any ids.",
                rows,
            )
    if found.value.any():
        place, rows = _where(problem, found.value)
        in_loop = any("outside" in op.contains for op in problem.likelihood.program.ops)
        return ModelError(
            f"The log-likelihood is not finite {place}. Check that the data lie in the model's "
            "support (a count is a whole number) and the parameters in their domain. Against "
            "underflow, work in logs: norm.logcdf(z), not log(norm.cdf(z))."
            + " An index from the data that is out of range inside a loop or branch also gives "
            "this error: ids start at 0." * in_loop,
            rows,
        )
    place, rows = _where(problem, found.derivative)
    names = _named(problem, ~np.isfinite(diagonal)) or "the parameters"
    return DerivativeError(
        f"The {'first' if order == 1 else 'first or second'} derivative in {names} is not finite "
        f"{place}. Usual causes are a mean or probability of "
        "exactly 0 or 1 (use its log or logit), a root or fractional power at 0, repeated "
        "eigenvalues (use cholesky or slogdet), and overflow (rescale). To leave out a term, "
        "write jnp.where(condition, term, 0).",
        rows,
    )


def _not_confirmed(problem: Problem, order: int, line: Line) -> FisherError:
    job = Differences(problem.likelihood, order)
    place, rows = _where(problem, _locate(problem, job, line))
    names = sorted({op.name for op in problem.likelihood.suspects})
    return DerivativeError(
        f"JAX's derivative in {_suspected(problem, job, line)} disagrees with finite differences "
        f"of the log-likelihood {place}. It passes through {listing(names)}. Usual causes are a "
        "custom_jvp or custom_vjp rule that is wrong or stops a gradient (correct it), a point "
        "exactly where abs or where changes branch (move off it, or rewrite the function "
        "smoothly), and a solver that stops early (tighten its tolerance).",
        rows,
    )


def _suspected(problem: Problem, job: Differences, line: Line) -> str:
    """The leaves of the parameters that fail when they alone are moved."""
    layout = problem.layout
    labels = [a for a, shape in zip(layout.labels, layout.shapes, strict=True) if shape is not None]
    owner = np.repeat(np.arange(len(labels)), layout.sizes)
    if len(owner) <= 16:
        labels, owner = list(layout.names), np.arange(len(owner))
    scale = np.asarray(line.scale)
    failing = [
        label
        for i, label in enumerate(labels[:32])
        if problem.fold(job, line._replace(scale=scale * (owner == i)))
    ]
    return listing(failing or labels)


def _has_kinks(problem: Problem, jumps: np.ndarray) -> FisherError:
    return DerivativeError(
        f"The score of {_named(problem, jumps)} jumps where the log-likelihood has a kink, as a "
        "Laplace or quantile loss has at a zero residual. The Hessian misses the information in "
        "those jumps. Use fj.empirical, which needs only first derivatives, or a smooth loss."
    )
