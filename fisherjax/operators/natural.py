"""The natural gradient, as a step of an optax chain."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, nan_unless
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import ParameterError
from fisherjax.models.model import ModelLike, as_model
from fisherjax.operators.building import build
from fisherjax.operators.operator import SINGLE_TOLERANCE, solved

if TYPE_CHECKING:
    import optax

_TOLERANCE = 1e-8  # of the residual in float64: a step needs fewer digits than `Operator.solve`


class NaturalState(NamedTuple):
    count: Any
    residual: Array  # of the last solve, relative to the gradient


def natural_gradient(
    model: ModelLike,
    damping: Any = 1e-3,
    *,
    kind: str = "expected",
    tolerance: float | None = None,
    max_steps: int = 250,
) -> "optax.GradientTransformationExtraArgs":
    """Turns the gradient g of a mean loss into (F / n + damping I)⁻¹ g.

    Chain it before a learning rate, and call `update(grads, state, params, x=x)`, with `y=` and
    `weights=` as `fj.operator` needs them.

    Args:
        model: As for `fj.operator`.
        damping: A number of 0 or more, or an optax schedule.
        kind: `"expected"` or `"empirical"`. A Hessian could point uphill.
        tolerance: Of the relative residual: 1e-8 by default, or 1e-5 in float32.
        max_steps: Of conjugate gradients. A solve that is cut short still points downhill, and the
            state's `residual` says how far it got.
    """
    import optax  # which takes longer to import than all of this package

    model = as_model(model)
    if kind not in ("expected", "empirical"):
        raise ParameterError(
            f"kind must be 'expected' or 'empirical', which are positive, not {kind!r}."
        )
    if not (callable(damping) or is_traced(damping) or 0 <= damping < np.inf):
        raise ParameterError(f"damping must be 0 or more, or a schedule, but got {damping!r}.")

    def init(params: PyTree) -> NaturalState:
        return NaturalState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32))

    @lenient
    def update(
        updates: PyTree, state: NaturalState, params: PyTree = None, **given: Any
    ) -> tuple[PyTree, NaturalState]:
        if params is None or "x" not in given:
            raise ParameterError(
                "The natural gradient is called as update(grads, state, params, x=x)."
            )
        # At a kink, as a ReLU has at its first step, either side's derivative will do for a step.
        op, n = build(model, params, given["x"], given.get("y"), kind, given.get("weights"), False)
        leaves, layout = op._read(updates)
        ridge = n * (damping(state.count) if callable(damping) else damping)
        usual = _TOLERANCE if op._at.theta.dtype == np.float64 else SINGLE_TOLERANCE
        goal = usual if tolerance is None else tolerance
        found, residual, _ = solved(op, leaves, ridge, 0.0, goal, max_steps, 1)
        steps = [
            nan_unless(ridge >= 0, n * step).astype(jnp.result_type(leaf))
            for step, leaf in zip(found, leaves, strict=True)
        ]
        return layout.holding(steps), NaturalState(state.count + 1, residual.astype(jnp.float32))

    return optax.GradientTransformationExtraArgs(init, update)
