"""Maximum likelihood, and the maximum of a posterior."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.linalg.inverse import invert
from fisherjax.core.optimise.box import Box
from fisherjax.core.runtime.arrays import PyTree, is_traced, namespace, nan_unless
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DivergenceWarning, warn
from fisherjax.inference.covariance.base import Covariance
from fisherjax.inference.covariance.independent import Cov, as_covariance
from fisherjax.inference.fitting.divergence import divergence_note
from fisherjax.inference.fitting.objective import expansion
from fisherjax.inference.fitting.solution import Solution, solve
from fisherjax.inference.fitting.task import read_task
from fisherjax.inference.numbers import Numbers
from fisherjax.inference.result import About, Fit, with_covariance
from fisherjax.matrix.defects import warn_if_singular
from fisherjax.models.model import ModelLike, as_model


@lenient
def fit(
    model: ModelLike,
    start: PyTree,
    y: PyTree,
    x: PyTree = None,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    prior: Callable[..., Any] | None = None,
    cov: Cov = "observed",
    starts: Iterable[PyTree] | None = None,
    max_steps: int = 1000,
    progress: bool | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """The parameters that maximise the likelihood, with their covariance.

    It works under `jit` and `vmap`, and can be differentiated in the data, the weights, the fixed
    values, the bounds, and whatever the model or the prior closes over.

    Args:
        model: `loglik(params, y, x)` for one observation, or any model that `fj.observed` takes.
        start: A pytree of parameters at which the log-likelihood is finite.
        y: The responses, or an `fj.stream`.
        x: The covariates.
        weights: How many times each row counts.
        sampling_weights: One over each row's chance of being sampled. They imply the sandwich.
        bounds: By name, a lower and an upper end, either of which may be None.
        fixed: By name, values to hold.
        prior: `prior(params)` is a log-density, and gives the maximum of the posterior.
        cov: `"observed"`, `"expected"`, `"empirical"`, `"sandwich"`, `fj.cluster(*ids)` or
            `fj.hac(lags)`.
        starts: Further starts. The highest maximum wins, and a start that finds none is passed
            over.
        max_steps: For each start.
        progress: Whether to show a progress line. By default it appears after 3 seconds, in a
            terminal or a notebook.
        dtype: `jnp.float32` opts in to single precision.

    Raises:
        FitError: If no maximum was found. Its `.params` is the last iterate. Under a
            transformation, the result is NaN instead, and `.converged` is False. So it is if an
            estimate runs to infinity, where a direct call warns and names it in `.diverged`.
    """
    inputs = {"y": y, "x": x, "weights": weights, "sampling_weights": sampling_weights}
    task = read_task(as_model(model), start, inputs, bounds, fixed, prior, max_steps, dtype)
    cov = as_covariance(cov).suited_to(task)
    result = _result(solve(task, task.starts(starts), progress), cov)
    if not is_traced(result):
        if result.diverged:
            warn(divergence_note(result.names, result._numbers.diverged), DivergenceWarning)
        warn_if_singular(
            result.names, invert(result._numbers.without_held(result._numbers.curvature, 1))
        )
    return result


def _result(solution: Solution, cov: Covariance) -> Fit:
    task, theta, ok, divergence = solution.task, solution.theta, solution.ok, solution.divergence
    subset, box, p = task.subset, task.box, len(task.subset.names)
    xp, loglik = namespace((theta, ok)), -solution.value
    if task.prior is not None:
        loglik += expansion(task.prior, 2)(theta).value
    directions = None
    if divergence:
        theta = np.where(divergence.bounded, box.ahead(divergence.ways), theta)
        directions = divergence.directions if divergence.names.any() else None
    values = subset.filled(box.landed(theta, Box(*map(task.free, task.bounds))))
    values, loglik, curvature = (
        nan_unless(ok, v) for v in (values, loglik, solution.curvature[:p, :p])
    )
    count, on_bound = xp.asarray(task.count, theta.dtype), (ok & box.touches(theta))[:p]
    numbers = Numbers(
        *(values, loglik, count, ok, on_bound, curvature, None, None),
        *(tuple(task.bounds), task.fingerprint, directions),
    )
    free = tuple(subset.free.tolist())
    about = About(subset.whole.untraced(), free, task.prior is not None, task.sampling is not None)
    return with_covariance(numbers, about, solution, cov)
