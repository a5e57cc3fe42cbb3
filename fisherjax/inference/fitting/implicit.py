"""Derivatives of an estimate in the data and the hyperparameters, without its iterations."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from fisherjax.core.linalg.inverse import invert
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.outcome import Outcome, Status
from fisherjax.core.runtime.arrays import Array, Flag, PyTree, is_traced, replaced
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.reversal import moves
from fisherjax.inference.fitting.objective import Sum
from fisherjax.inference.fitting.task import Task


def differentiable(task: Task, found: Outcome) -> tuple[Array, Array, Array]:
    """Returns the estimate, and the value and the matrix there, with derivatives of any order."""
    objective, smooth = task.expansion(task.order, differentiable=True), found.status != Status.KINK

    def stationary(theta: jax.Array, at: PyTree) -> Callable[..., jax.Array]:
        """Returns one Newton step, which has the same first derivative as the estimate."""
        if task.no_hessian:
            raise task.no_hessian
        objective, box, smooth = at
        free, around = ~box.touches(theta), box
        inverse = invert(jnp.where(free & free[:, None], objective(theta).matrix, 0)).generalised

        def step(objective: Sum, box: Box, _: Flag) -> jax.Array:
            held = around.landed(theta, box)
            # At a kink, the gradient may not depend on the data at all.
            anything = sum(
                v.real.sum()
                for v in jax.tree.leaves(objective)
                if is_traced(v) and jnp.issubdtype(v.dtype, jnp.inexact)
            )
            spoiled = jnp.where(smooth, 0, jnp.nan) * anything
            gradient = jnp.where(free, objective(held).gradient, 0)
            with full_products(theta.dtype):
                return held - inverse @ gradient + spoiled.astype(theta.dtype)

        return step

    def expanded(objective: Sum, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        at = objective(theta)
        return at.value, at.matrix

    theta = _like(stationary, found.theta, (objective, task.box, smooth))
    return theta, *_like(
        lambda *_: expanded, (found.at.value, found.at.matrix), (objective, theta + found.offset)
    )


def _like(rule: Callable[..., Callable[..., PyTree]], value: PyTree, arguments: PyTree) -> PyTree:
    """Returns `value`, with the derivatives of `rule(value, arguments)` at `arguments`."""
    leaves, tree = jax.tree.flatten(arguments)
    traced = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]

    def rebuilt(changed: dict[int, jax.Array]) -> PyTree:
        return jax.tree.unflatten(tree, replaced(leaves, changed, changed.values()))

    @jax.custom_jvp
    def known(value: PyTree, *_: jax.Array) -> PyTree:
        return value

    def jvp(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
        result, at = known(*primals), dict(zip(traced, primals[1:], strict=True))
        steps = {i: t for i, t in zip(traced, tangents[1:], strict=True) if moves(t)}
        f = rule(result, rebuilt(at))
        moving = {i: at[i] for i in steps}
        return result, jax.jvp(lambda moved: f(*rebuilt(at | moved)), (moving,), (steps,))[1]

    known.defjvp(lenient(jvp), symbolic_zeros=True)
    return known(value, *(leaves[i] for i in traced))
