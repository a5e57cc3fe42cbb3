"""Forward or reverse: which derivatives a function has, and taking them in the mode that works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.control import map_groups
from fisherjax.errors import DerivativeError, is_own_assertion

Function = Callable[..., Any]
# How JAX, and libraries built on it, say that a derivative is missing.
REFUSALS_OF_JAX = TypeError, ValueError, RuntimeError, AssertionError
_COLUMNS = 32  # of a Jacobian that are computed at once


@dataclass(frozen=True)
class Modes:
    """Whether the first derivative is taken in reverse, and whether the second is."""

    reverse: bool = True
    reverse_again: bool = False
    forward: bool = True  # whether a forward first derivative exists as well

    def gradient(self, f: Function) -> Function:
        """Returns the gradient in the first argument of `f`, which returns a scalar."""
        return (jax.grad if self.reverse else jax.jacfwd)(f)

    def hessian_product(self, gradient: Function, at: PyTree) -> tuple[PyTree, Function]:
        """Returns the value of `gradient`, and its derivative as a linear map."""
        if not self.reverse_again:
            return jax.linearize(gradient, at)
        value, pull = jax.vjp(gradient, at)
        return value, lambda v: pull(v)[0]  # a Hessian is its own transpose

    def hessian(self, f: Function, at: jax.Array) -> jax.Array:
        return over_basis(self.hessian_product(self.gradient(f), at)[1], at.size, at.dtype, at.size)

    def jacobian(self, f: Function, at: jax.Array, outputs: tuple[int, ...]) -> jax.Array:
        """Returns the Jacobian of a function with shape `outputs`: a scalar, or a long vector."""
        if self.reverse and not outputs:
            return jax.grad(f)(at)
        if self.forward:
            return over_basis(lambda v: jax.jvp(f, (at,), (v,))[1], at.size, at.dtype, _COLUMNS).T
        pull = jax.vjp(f, at)[1]
        return over_basis(lambda v: pull(v)[0], outputs[0], at.dtype, _COLUMNS)

    def pullback(self, f: Function, at: jax.Array) -> Function:
        """Returns `A -> A @ J` for the Jacobian of `f`. In reverse mode, J is never formed."""
        if self.reverse:
            pull = jax.vjp(f, at)[1]
            return jax.vmap(lambda row: pull(row)[0])
        jacobian = jax.jacfwd(f)(at)
        return lambda rows: rows @ jacobian

    def jet(self, f: Function, t: jax.Array, order: int) -> jax.Array:
        """Returns the value of `f(t)` and its first `order` derivatives, stacked.

        Without forward mode, these are of the sum of `f`'s entries.
        """
        if self.forward:

            def lower(t: jax.Array) -> tuple[jax.Array, jax.Array]:
                return jax.jvp(f, (t,), (jnp.ones_like(t),))

            if order == 1:
                return jnp.stack(lower(t))
            (value, slope), (_, curvature) = jax.jvp(lower, (t,), (jnp.ones_like(t),))
        else:
            value, gradient = f(t).sum(), self.gradient(lambda t: f(t).sum())
            if order == 1:
                return jnp.stack([value, gradient(t)])
            slope, product = self.hessian_product(gradient, t)
            curvature = product(jnp.ones_like(t))
        return jnp.stack([value, slope, curvature])


def over_basis(linear: Function, size: int, dtype: np.dtype, batch: int) -> PyTree:
    """Returns `linear` at each unit vector, `batch` of them at a time."""
    if batch >= size:
        return jax.vmap(linear)(jnp.eye(size, dtype=dtype))
    return map_groups(lambda i: jax.vmap(linear)(jax.nn.one_hot(i, size, dtype=dtype)), size, batch)


def choose_modes(f: Function, arguments: Sequence[Any], order: int) -> Modes:
    """Returns the cheapest modes in which `f` has `order` derivatives in its first argument.

    Raises:
        DerivativeError: If there are none. JAX's own error is the cause.
    """
    failures: list[Exception] = []

    def works(modes: Modes, order: int) -> bool:
        def derivative(theta: jax.Array, *rest: jax.Array) -> jax.Array:
            gradient = modes.gradient(lambda theta: f(theta, *rest).sum())
            if order == 1:
                return gradient(theta)
            # Some missing rules show only under vmap.
            return jax.vmap(modes.hessian_product(gradient, theta)[1])(theta[None])

        try:
            jax.eval_shape(derivative, *arguments)
        except REFUSALS_OF_JAX as error:
            if is_own_assertion(error):
                raise
            failures.append(error)
            return False
        return True

    forward = works(Modes(reverse=False), 1)
    candidates = [Modes(True, False, forward), Modes(True, True, forward)][:order]
    for modes in candidates + [Modes(reverse=False)] * forward:
        if (order == 1 and not modes.reverse) or works(modes, order):
            return modes
    raise DerivativeError(
        f"JAX has no {'first' if order == 1 else 'second'} derivative of this log-likelihood in "
        "the parameters, in forward or in reverse mode. For diffrax, pass "
        "adjoint=diffrax.ForwardMode() or diffrax.DirectAdjoint() to diffeqsolve. For a function "
        "without a rule (a callback, for example), give it one with jax.custom_jvp, or hold that "
        "parameter constant."
        + (" fj.empirical needs only first derivatives." if order == 2 else "")
        + f" JAX said: {failures[-1]}"
    ) from failures[-1]
