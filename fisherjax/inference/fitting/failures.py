"""Why a fit found no maximum, in the user's terms."""

import numpy as np

from fisherjax.core.linalg.inverse import invert
from fisherjax.core.optimise.outcome import Outcome, Shape, Status
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.verify.refusals import not_finite
from fisherjax.errors import DataError, DerivativeError, FisherError, FitError, listing
from fisherjax.inference.fitting.task import Task
from fisherjax.matrix.defects import least_direction

_LIMIT = (
    "If a parameter is near a limit at which the formula loses its digits, as the dispersion of a "
    "negative binomial does at 0, pass that limit in bounds, or a value a little short of it."
)
_NEARBY = 1e-6  # a relative step that leaves any pole of a density far behind
_REWRITE = (
    "If a probability there is rounded to 0 or 1, write its logarithm directly: "
    "jax.nn.log_sigmoid(eta), norm.logcdf(z), jnp.log(-jnp.expm1(-rate)), or xlogy(y, p) for "
    "y * log(p)."
)
_MOVING = 1e-3  # a parameter's share of the last long step, from which it is named
_STATIONARY = 1e-3  # a gradient in standard errors that is as good as 0


@np.errstate(all="ignore")
def failure(task: Task, found: Outcome, start: Array) -> FisherError:
    names, rows = task.subset.names, np.zeros(0, int)
    moving = abs(found.heading) > _MOVING * abs(found.heading).max()
    headed = listing(
        [f"{names[i]} {'up' if found.heading[i] > 0 else 'down'}" for i in np.flatnonzero(moving)],
        12,
    )
    if found.status == Status.BAD_START:
        cause = _not_finite_at(task, start)
        if isinstance(cause, DataError):
            return cause
        message, rows = f"The fit cannot start here: choose another start. {cause}", cause.rows
    elif found.status == Status.DIVERGING:
        message = (
            "There is no finite estimate: the likelihood levels off as parameters diverge "
            f"({headed}), and nothing is left determined at that limit. Usual causes are complete "
            "separation, where covariates predict every outcome, and data without events. Drop, "
            "fix or bound those parameters, or pass a prior. For a curve, try another start, and "
            f"centre covariates before taking their powers. {_LIMIT}"
        )
    elif found.status == Status.UNBOUNDED and _is_cusp(task, found):
        message = (
            "The fit stopped on a cusp, where the curvature is infinite, as that of norm(b) is at "
            "0. There are no standard errors. Pass the parameters on the cusp in fixed: this "
            "error's .params has their values."
        )
    elif found.status == Status.UNBOUNDED:
        message = (
            f"The likelihood is unbounded: it rises without limit as parameters move ({headed}). "
            "In a mixture, a component has collapsed onto one value: bound its scale away from 0, "
            "pass a prior, or try other starts. Otherwise, check that the fit is not exact, and "
            "that the function is a log-likelihood and not its negative."
        )
    elif found.status == Status.HIDDEN_SLOPE:
        message = (
            f"The likelihood still rises along a direction ({headed}) whose curvature is lost in "
            "rounding. Centre covariates, such as calendar years, before taking their powers."
        )
    elif found.status == Status.NO_DERIVATIVE:
        message = (
            f"The likelihood changes with {_named(task, found.shapes == Shape.STEPS)}, but has no "
            "derivative that shows it, as with a change point, a threshold or a rounded parameter. "
            "Such an estimate has no standard error. Pass it in fixed and compare .loglik over a "
            "grid of values, or smooth the step, as with jax.nn.sigmoid((x - point) / width)."
        )
    elif found.status == Status.NO_CURVATURE:
        message = (
            "The likelihood has no curvature along a direction of "
            f"{_named(task, found.shapes == Shape.PEAK)}, and yet is not flat there, so there are "
            "no standard errors. Centre covariates, such as calendar years, before taking their "
            f"powers. If the estimate is a special case of the model, pass it in fixed. {_LIMIT}"
        )
    elif found.status == Status.GOING:
        message = (
            f"The fit ran out of steps: it had not converged after max_steps={task.max_steps}, and "
            f"was still moving ({headed}). Go on from this error's .params, raise max_steps, or "
            "choose a closer start."
        )
    elif np.isfinite(found.wall).all():
        cause = _not_finite_at(task, found.wall)
        message, rows = (
            "The fit stopped at an edge, with the likelihood still rising. Just beyond it: "
            f"{cause} {_REWRITE} If the edge is that of a parameter's range, pass it in bounds.",
            cause.rows,
        )
    elif found.status == Status.SADDLE:
        message = (
            "The fit stopped at a saddle, or where the curvature is rounding error. Choose "
            f"another start. {_LIMIT}"
        )
    else:
        message = (
            "The fit stalled: no step raises the likelihood, although its gradient is not zero. "
            "Usual causes are a value that is noisy or jumps (tighten a solver's tolerance, or "
            "centre the data), a derivative rule that is wrong or stops a gradient, and a start "
            f"from which parameters run off ({headed or 'none has moved'}). If a penalty such as "
            f"-1e10 keeps a parameter in its range, pass that range in bounds. {_LIMIT}"
        )
    if found.status != Status.BAD_START:
        message += _saddle_note(task, start if found.status != Status.SADDLE else found.theta)
    loglik = -float(found.at.value) if found.status != Status.BAD_START else np.nan
    return FitError(message, rows, task.subset.unravel(found.theta), loglik)


def left_the_distribution(task: Task, found: Outcome) -> FitError:
    return FitError(
        "The fit left the distribution: the probabilities of the responses add up to more than 1. "
        "That happens if a category is empty, and the cut points around it cross. Drop that "
        "category and renumber the others, or build the cut points as a cumulative sum of "
        "positive gaps.",
        params=task.subset.unravel(found.theta),
        loglik=-float(found.at.value),
    )


def no_observed_errors(task: Task, jumps: Array, peaks: Array) -> DerivativeError:
    """Returns why the estimate stands, and its observed information does not."""
    remedy = (
        "Pass cov='empirical', or cov='expected' with a support: they need only first derivatives."
    )
    if task.no_hessian:
        return DerivativeError(f"{remedy} {task.no_hessian}")
    cause = (
        "The score jumps at kinks, as that of a Laplace or quantile loss does even if it is "
        "slightly smoothed"
        if jumps.any()
        else f"The likelihood falls on both sides of {_named(task, peaks)} only at kinks"
    )
    return DerivativeError(
        f"{cause}, and the Hessian misses the information in those jumps. {remedy} Both hold only "
        "if the model is right. Otherwise, or if the kink is in a prior or a penalty, use a "
        "bootstrap."
    )


def _is_cusp(task: Task, found: Outcome) -> bool:
    """Whether the value is about the same nearby, although the curvature has soared."""
    nearby = found.theta + _NEARBY * np.maximum(abs(found.theta), 1)
    at = task.expansion(task.order)(nearby)
    one_row = min(1, at.magnitude / task.count)
    return bool(abs(at.value - found.at.value) < _NEARBY**0.5 * one_row)


def _named(task: Task, flags: Array) -> str:
    return listing([task.subset.names[i] for i in np.flatnonzero(flags)])


def _not_finite_at(task: Task, theta: Array) -> FisherError:
    data = task.expansion(task.order).terms[0](theta)
    if not data.failed and data.past_poles:
        return FitError(
            "A shape or a scale is not positive, or a probability is not between 0 and 1."
        )
    if not data.failed:
        return FitError("The prior or its derivatives are not finite there.")
    at_fault = ~np.isfinite(data.gradient + np.diagonal(data.matrix))
    return not_finite(task.at(theta), task.order, at_fault)


def _saddle_note(task: Task, theta: Array) -> str:
    if task.no_hessian:
        return ""
    at = task.expansion(2)(theta)
    inverse = invert(at.matrix)
    if not inverse.indefinite or abs(at.gradient * inverse.scale).max() > _STATIONARY:
        return ""
    return (
        " The search met a saddle or a minimum, where the gradient is zero and the likelihood "
        f"curves upward along about ({least_direction(task.subset.names, inverse)})."
    )
