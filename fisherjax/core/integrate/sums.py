"""Running sums of the features f = (1, *score) over nodes, and their errors."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.integrate.density import Density

_SPIKE, _UNDERFLOW = 8, -100  # a drop in the log-density that may hide a mode, if it can reach this
_FEW_FEATURES = 12  # for which `gram` writes its products out


class Nodes(NamedTuple):
    """Nodes are on the first axis, and on the second of `f`."""

    y: jax.Array
    log: jax.Array  # of the density, over its level
    w: jax.Array  # the density, times the derivative of y in the variable of integration
    f: jax.Array
    undefined: jax.Array

    def error(self, null_rules: jax.Array) -> jax.Array:
        """Returns the error of each `watched` entry, for a panel of unit length."""
        terms = jnp.stack([self.w * self.f, self.w * self.f**2])
        return sum(jnp.abs(over_nodes(null * terms, 2)) for null in null_rules)  # type: ignore[return-value]

    def may_hide_a_peak(self) -> jax.Array:
        """Returns whether a node stands so far above its neighbours that a mode may lie between.

        The density can underflow at every node, while its logarithm still shows where the mode is.
        """
        log = jax.lax.stop_gradient(self.log)
        before, after = jnp.concatenate([log[:1], log[:-1]]), jnp.concatenate([log[1:], log[-1:]])
        drop = log - jnp.minimum(before, after)
        stands = (log >= before) & (log >= after) & (drop > _SPIKE) & (drop < jnp.inf)
        return over_nodes(stands & (log + drop > _UNDERFLOW), 0, jnp.logical_or)


class Sums(NamedTuple):
    """The running sums of each density, on the last axis."""

    moments: jax.Array  # Σ w f fᵀ
    error: jax.Array  # of its `watched` entries
    top: jax.Array  # about the logarithm of the mass
    worst: jax.Array  # the y at which the error last grew by much
    undefined: jax.Array  # a y at which the density or its score is not a number, or NaN
    flux: jax.Array  # Σ v vᵀ, for the rate v at which each moving jump sweeps up mass
    rough: jax.Array  # whether the integrand has a jump or a corner that no switch explains
    jumps: jax.Array  # whether the density has such a jump, and it may move with the parameters

    @classmethod
    def empty(cls, density: Density) -> "Sums":
        k, n = density.head.size + 1, density.count

        def full(value: float, *shape: int) -> jax.Array:
            return jnp.full((*shape, n), value, density.dtype)

        no, nowhere = jnp.zeros(n, bool), full(jnp.nan)
        moments, error, flux = full(0, k, k), full(0, 2, k), full(0, k - 1, k - 1)
        return cls(moments, error, full(-jnp.inf), nowhere, nowhere, flux, no, no)

    def with_top(self, top: jax.Array) -> "Sums":
        return self._replace(top=jnp.fmax(self.top, jax.lax.stop_gradient(top)))

    def with_undefined(self, y: jax.Array, undefined: jax.Array) -> "Sums":
        """Returns these sums with a record of the least `y` that is `undefined`."""
        least = over_nodes(jnp.where(undefined, jax.lax.stop_gradient(y), jnp.inf), 0, jnp.minimum)
        least = least.reshape(-1, least.shape[-1]).min(axis=0)
        first = jnp.isnan(self.undefined) & (least < jnp.inf)
        return self._replace(undefined=jnp.where(first, least, self.undefined))


def weigh(y: jax.Array, log: jax.Array, f: jax.Array, jacobian: jax.Array | float = 1) -> Nodes:
    """Returns the nodes. One that is not a number gets no weight, so any mass there is missed."""
    w = jnp.exp(log) * jacobian
    usable = (w > 0) & jnp.isfinite(sum(jnp.abs(f)))
    return Nodes(y, log, jnp.where(usable, w, 0), jnp.where(usable, f, 0), ~usable & (w != 0))


def over_nodes(v: jax.Array, axis: int, combine: Callable[..., jax.Array] = jnp.add) -> jax.Array:
    """Returns `v` reduced by halves. On a CPU, XLA vectorises that, but no leading-axis sum."""
    while (n := v.shape[axis]) > 1:
        parts = pairwise([0, n // 2, n // 2 * 2, n])
        a, b, odd = (jax.lax.slice_in_dim(v, i, j, axis=axis) for i, j in parts)
        v = jnp.concatenate([combine(a, b), odd], axis) if n % 2 else combine(a, b)
    return v.squeeze(axis)


def gram(w: jax.Array, f: jax.Array) -> jax.Array:
    """Returns Σ w f fᵀ over the nodes."""
    if len(f) > _FEW_FEATURES:
        return jnp.einsum("in...,jn...->ij...", w * f, f)
    return over_nodes((w * f)[:, None] * f, 2)


def diagonal(moments: jax.Array) -> jax.Array:
    return jnp.moveaxis(jnp.diagonal(moments), -1, 0)


def watched(moments: jax.Array) -> jax.Array:
    """Returns the first row and the diagonal. If these are resolved, so are the other products."""
    return jnp.stack([moments[0], diagonal(moments)])


def relative(error: jax.Array, squares: jax.Array) -> jax.Array:
    """Returns the largest error of a `watched` entry, on a matrix scaled to a unit diagonal."""
    scale = jnp.stack([jnp.sqrt(squares[0]) * jnp.sqrt(squares), squares])
    ratio = jnp.where(error == 0, 0, error / scale)
    return jnp.where(jnp.isnan(ratio), jnp.inf, ratio).max(axis=(0, 1))


def tolerance(dtype: np.dtype) -> float:
    """Returns the error allowed in a panel: 2.5e-9 in float64. A smooth one has far less."""
    return float(jnp.finfo(dtype).eps) ** 0.55
