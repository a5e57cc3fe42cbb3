"""A kink that has been rounded off, as in `sqrt(r**2 + 1e-8)`.

The maximum then lies where a few residuals are inside the rounding. Their curvature is huge, and is
gone within a small part of a standard error, so the Hessian says nothing of that error.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Effort, Expand, Objective, observation_size
from fisherjax.core.optimise.outcome import Outcome
from fisherjax.core.runtime.arrays import Array, namespace, unequal_shares
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.control import each, when
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import COMPARISONS

_REACH = 2  # standard errors, over which the Hessian should predict the gradient
_FARTHER = 4  # times that reach
_SUSPECT = 0.3  # the share of that prediction that is missing when all parameters move
_LEFT = 1 / 3  # the share that is left on both sides of one parameter, below which it is refused
_SCALINGS = frozenset({"mul", "div", "neg", "hold", "convert_element_type", "reshape", "squeeze"})
_POWERS = _SCALINGS | {"square", "integer_pow", "add"}
_BENDS = COMPARISONS | {"abs", "max", "min", "clamp", "logaddexp", "cosh", "tanh"}


@lru_cache
def bends_residuals(likelihood: Likelihood) -> bool:
    """Whether the function can turn sharply where a response meets its prediction."""
    program, from_y = likelihood.program, likelihood.from_y
    residuals = [
        op.outputs[0]
        for op in program.ops
        if op.name == "sub"
        and any(var in from_y for var in op.inputs)
        and not likelihood.active.isdisjoint(op.inputs)
        and not _is_term(likelihood, op.inputs)
    ]
    scaled = program.downstream(residuals, lambda op, _: op.name in _SCALINGS | {"sub"})
    raised = program.downstream(scaled, lambda op, _: op.name in _POWERS)
    return any(
        (op.name in _BENDS and not scaled.isdisjoint(op.inputs))
        or (op.name in ("sqrt", "pow") and op.inputs[0] in raised)
        for op in program.ops
    )


def _is_term(likelihood: Likelihood, operands: Any) -> bool:
    """Whether the parameters have met the response already, as in the terms of a density."""
    return any(var in likelihood.from_y and var in likelihood.active for var in operands)


@jit_if_traced()
def rounded_kinks(
    objective: Objective, scores: Expand, found: Outcome, free: Array, box: Box, effort: Effort
) -> Array:
    """Returns the `free` parameters whose gradient grows far less than the Hessian says."""
    xp, theta, at = namespace(found), found.theta, found.at
    free = free & (xp.diagonal(at.matrix) > 0)
    curvature = xp.where(free, xp.diagonal(at.matrix), 1)
    # The larger of the observed and the sandwich error, if the other parameters were known.
    spread = effort.weight * xp.diagonal(scores(theta).matrix) / curvature
    steps = _REACH * free * xp.sqrt(xp.maximum(observation_size(at, effort), spread) / curvature)

    def change(point: Array) -> Any:
        return abs(objective.exact(point).gradient - at.gradient)

    beside = box.clip(theta + unequal_shares(len(theta)).astype(theta.dtype) * steps)
    predicted = abs(at.matrix @ (beside - theta))
    missing = (predicted - change(beside)) / xp.maximum(predicted, curvature * (steps + ~free))
    suspects = free & (missing > _SUSPECT)

    def is_confirmed() -> Any:
        is_worst = xp.arange(len(theta)) == xp.where(suspects, missing, 0).argmax()
        points = theta + is_worst * xp.stack([steps, -steps, _FARTHER * steps, -_FARTHER * steps])
        changes, promised = each(change, box.clip(points)), curvature * steps
        near, far = changes[:2].max(axis=0), changes[2:].max(axis=0)
        # A loss that levels off, as Tukey's does, loses its gradient too. A kink keeps it.
        is_kept = far > near / 2 + np.finfo(theta.dtype).eps ** 0.5 * promised
        is_inside = (points[:2] == box.clip(points[:2])).all()
        return is_inside & (is_worst & (near < _LEFT * promised) & is_kept).any()

    return suspects & when(suspects.any(), is_confirmed, np.False_)
