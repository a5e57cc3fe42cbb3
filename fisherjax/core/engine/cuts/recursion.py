"""The Hessian through a long `lax.scan`, with its steps in segments that advance side by side.

XLA spends most of a small step on starting its kernels, and reverse mode stores every step. So only
the values are computed in order. From the state c at which each segment starts, all segments are
then differentiated at once, as in multiple shooting. Their first derivatives give S = dc/dθ and the
adjoint λ of each end. With c + S δ for the starts, the second derivative in δ of the segments'
results plus λ · end is exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.abreast import abreast
from fisherjax.core.engine.cuts.assemble import pair_numbers
from fisherjax.core.engine.cuts.cut import Values
from fisherjax.core.engine.cuts.steps import Recursion
from fisherjax.core.engine.cuts.taps import total_work
from fisherjax.core.runtime.arrays import Array, PyTree, replaced
from fisherjax.core.tracing.modes import over_basis
from fisherjax.core.tracing.program import split_like, total_size

_FEW = 5  # parameters, up to which a triangle in forward mode is faster than reverse mode
_IN_FLIGHT = 1 << 27  # numbers that reverse mode may store


@dataclass(frozen=True)
class _Segments:
    """The steps in order, as (steps of a segment, ..., segments). The first begins with padding."""

    recursion: Recursion

    @property
    def count(self) -> int:
        return math.isqrt(self.recursion.length)

    @property
    def padding(self) -> int:
        return -self.recursion.length % self.count

    def divided(self, series: jax.Array) -> jax.Array:
        """Returns the entries of `series` by segment. Padding repeats the first step."""
        series = series[::-1] if self.recursion.reverse else series
        widths = [(self.padding, 0)] + [(0, 0)] * (series.ndim - 1)
        padded = jnp.pad(series, widths, "edge")
        steps = len(padded) // self.count
        return jnp.moveaxis(padded.reshape(self.count, steps, *series.shape[1:]), 0, -1)

    def joined(self, divided: jax.Array) -> jax.Array:
        series = jnp.concatenate(jnp.moveaxis(divided, -1, 0))[self.padding :]
        return series[::-1] if self.recursion.reverse else series

    @property
    def is_real(self) -> jax.Array:
        steps = jnp.arange(self.recursion.length + self.padding)
        return self.padding <= steps.reshape(self.count, -1).T

    def starts(self, operands: Values) -> list[jax.Array]:
        """Returns the state at the start of each segment, by running through them in order."""
        constants, state, inputs = self._roles(operands)

        def step(state: Values, each: PyTree) -> PyTree:
            return _if_real(each[0], self.recursion.step(*constants, *state, *each[1]), state), None

        def segment(state: Values, steps: PyTree) -> PyTree:
            return jax.lax.scan(step, state, steps)[0], state

        steps = jax.tree.map(lambda v: jnp.moveaxis(v, -1, 0), (self.is_real, inputs))
        return jax.lax.scan(segment, state, steps)[1]

    def run(self, operands: Values, starts: Values, weights: dict[int, jax.Array]) -> PyTree:
        """Returns each segment's moving end, the weighted sum of its outputs, and those outputs."""
        constants, _, inputs = self._roles(operands)

        def step(carry: PyTree, each: PyTree) -> PyTree:
            (state, total), (is_real, inputs, weights) = carry, each
            results = abreast(self.recursion.step, constants, [*state, *inputs])
            outputs = {i: results[len(state) + i] for i in weights}
            for i, w in weights.items():
                total += (jnp.where(is_real, w, 0) * outputs[i]).reshape(-1, self.count).sum(axis=0)
            return (_if_real(is_real, results, state), total), outputs

        zeros = jnp.zeros(self.count, self.recursion.moving_state[0].dtype)
        steps = self.is_real, inputs, jax.tree.map(self.divided, weights)
        first = [jnp.moveaxis(v, 0, -1) for v in starts]
        (ends, total), outputs = jax.lax.scan(step, (first, zeros), steps)
        return jax.vmap(self.flat, -1)(ends), total, outputs

    def flat(self, state: Values) -> jax.Array:
        return jnp.concatenate([state[i].ravel() for i in self.recursion.moving])

    def moved(self, state: Values, change: jax.Array) -> list[jax.Array]:
        moving, changes = self.recursion.moving, split_like(change, self.recursion.moving_state)
        return replaced(state, moving, [state[i] + c for i, c in zip(moving, changes, strict=True)])

    def _roles(self, operands: Values) -> PyTree:
        state = self.recursion.state
        inputs = [self.divided(jnp.asarray(series)) for series in operands[state.stop :]]
        # A constant that the step took in may have an axis of 1 for the steps.
        pairs = zip(operands[: state.start], self.recursion.step.inputs, strict=False)
        return [v.reshape(var.shape) for v, var in pairs], list(operands[state]), inputs


def _if_real(is_real: jax.Array, results: Values, state: Values) -> list[jax.Array]:
    """Returns the state that begins the `results` of a step. Padding leaves it as it was."""
    return [jnp.where(is_real, new, old) for new, old in zip(results, state, strict=False)]


class Shooting:
    """The value at `inputs(at + δ)`, times `weights`, as a function of δ near 0."""

    def __init__(
        self,
        recursion: Recursion,
        inputs: Callable[[jax.Array], Values],
        at: jax.Array,
        weights: Array,
    ) -> None:
        self.recursion, self.segments, self.weights = recursion, _Segments(recursion), weights
        self.inputs, self.zero = lambda step: inputs(at + step), jnp.zeros_like(at)
        self.results = recursion.results(*inputs(at))
        self.starts = self.segments.starts(self._operands(self.zero))
        series = enumerate(self.results[recursion.parts :])
        self.unchanged = (
            jnp.zeros(total_size(recursion.moving_state), at.dtype),
            {i: jnp.zeros_like(v) for i, v in series if jnp.issubdtype(v.dtype, jnp.floating)},
        )
        self.last_adjoint, self.slopes = jax.grad(self._value, (1, 2))(self.zero, *self.unchanged)

    def gradient(self) -> jax.Array:
        """Returns it in reverse mode, for which the starts need not move."""
        p, k = self.zero.size, self.last_adjoint.size
        A, totals, _ = self._first_order(np.eye(p + k)[p:])
        inside = partial(
            self._inside, self._adjoints(A, totals), jnp.zeros((len(A), k, p), A.dtype)
        )
        return self._direct_slope() + self._if_used(jax.grad(inside)(self.zero))

    def expansion(self) -> tuple[jax.Array, jax.Array]:
        """Returns the gradient and the Hessian."""
        p, k, recursion = self.zero.size, self.last_adjoint.size, self.recursion
        jacobians, totals, outputs = self._first_order(np.eye(p + k))
        last, S = jax.lax.scan(
            lambda S, J: (J[:, :p] + J[:, p:] @ S, S),
            jax.jacfwd(self._first_state)(self.zero),
            jacobians,
        )
        inside = partial(self._inside, self._adjoints(jacobians[..., p:], totals[p:]), S)

        def in_theta(J: jax.Array) -> jax.Array:
            whole = J[:p] + jnp.einsum("k...b,bkp->p...b", J[p:], S)
            return jax.vmap(self.segments.joined)(whole)

        def outside(step: jax.Array) -> jax.Array:
            """Has the rest of the curvature. For a mere sum of outputs, XLA drops `in_theta`."""
            changes = {i: jnp.tensordot(step, in_theta(J), 1) for i, J in outputs.items()}
            return self._value(step, last @ step, changes)

        slope = totals[:p].sum(axis=1) + jnp.einsum("kb,bkp->p", totals[p:], S)
        most = max(1, _IN_FLIGHT // (recursion.length * (total_work(recursion.step.ops) + 1)))
        return (
            self._direct_slope() + self._if_used(slope + self.last_adjoint @ last),
            _hessian(outside, self.zero, most) + self._if_used(_hessian(inside, self.zero, most)),
        )

    def _operands(self, step: jax.Array) -> list[jax.Array]:
        return self.recursion.operands(*self.inputs(step))

    def _first_state(self, step: jax.Array) -> jax.Array:
        return self.segments.flat(self._operands(step)[self.recursion.state])

    def _value(self, step: jax.Array, end: jax.Array, outputs: dict[int, jax.Array]) -> jax.Array:
        """Returns it with these changes in the results of the scan."""
        parts = self.recursion.parts
        state = self.segments.moved(self.results[:parts], end)
        series = [v + outputs[i] if i in outputs else v for i, v in enumerate(self.results[parts:])]
        return jnp.sum(self.weights * self.recursion.after(*state, *series, *self.inputs(step))[0])

    def _direct_slope(self) -> jax.Array:
        return jax.grad(self._value)(self.zero, *self.unchanged)

    def _if_used(self, value: jax.Array) -> jax.Array:
        """Returns 0 for a scan in a branch that is not selected, which may be NaN."""
        slopes = jax.tree.leaves((self.last_adjoint, self.slopes))
        return jnp.where(jnp.array([v.any() for v in slopes]).any(), value, 0)

    def _run(self, step: jax.Array, changes: jax.Array) -> PyTree:
        starts = jax.vmap(self.segments.moved)(self.starts, changes)
        return self.segments.run(self._operands(step), starts, self.slopes)

    def _first_order(self, directions: np.ndarray) -> PyTree:
        """Returns the derivatives of `_run` along (δ, c). The ends have segments first."""
        p, shape = self.zero.size, (self.segments.count, self.last_adjoint.size)

        def along(direction: Array) -> PyTree:
            changes = jnp.broadcast_to(direction[p:], shape)
            at = self.zero, jnp.zeros_like(changes)
            if directions[:, :p].any():
                return jax.jvp(self._run, at, (direction[:p], changes))[1]
            return jax.jvp(partial(self._run, self.zero), at[1:], (changes,))[1]

        ends, totals, outputs = jax.vmap(along)(directions.astype(self.zero.dtype))
        return ends.transpose(1, 2, 0), totals, outputs

    def _adjoints(self, A: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns λ at the first state and at each end, from the derivatives in the starts."""
        return jax.lax.scan(
            lambda adjoint, each: (adjoint @ each[0] + each[1], adjoint),
            self.last_adjoint,
            (A, slopes.T),
            reverse=True,
        )

    def _inside(self, adjoints: PyTree, S: jax.Array, step: jax.Array) -> jax.Array:
        """Returns a function with the curvature that the scan and its operands add."""
        ends, totals, _ = self._run(step, S @ step)
        return totals.sum() + adjoints[0] @ self._first_state(step) + jnp.vdot(adjoints[1], ends)


def _hessian(f: Callable[[jax.Array], jax.Array], at: jax.Array, most: int) -> jax.Array:
    """Returns the Hessian of `f`, from at `most` so many columns at a time."""
    if at.size > _FEW:
        return over_basis(lambda v: jax.jvp(jax.grad(f), (at,), (v,))[1], at.size, at.dtype, most)

    def along(a: Array, b: Array) -> jax.Array:
        return jax.jvp(lambda v: jax.jvp(f, (v,), (a,))[1], (at,), (b,))[1]

    units, upper = np.eye(at.size, dtype=at.dtype), np.triu_indices(at.size)
    entries = jax.vmap(along)(units[upper[0]], units[upper[1]])
    return entries[pair_numbers(at.size)]
