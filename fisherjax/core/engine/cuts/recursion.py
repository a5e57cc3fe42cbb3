"""The Hessian through a long `lax.scan`, with its steps in segments that advance side by side.

XLA spends most of a small step on starting its kernels, and reverse mode stores every step. So only
the values are computed in order. From the state c at which each segment starts, all segments are
then differentiated at once, as in multiple shooting. Their first derivatives give S = dc/dθ and the
adjoint λ of each end. With c + S δ for the starts, the second derivative in δ of the segments'
results plus λ · end is exact.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.assemble import pair_numbers
from fisherjax.core.engine.cuts.cut import Values
from fisherjax.core.engine.cuts.steps import Recursion
from fisherjax.core.engine.cuts.taps import total_work
from fisherjax.core.runtime.arrays import PyTree, replaced
from fisherjax.core.tracing.modes import over_basis
from fisherjax.core.tracing.program import split_like, total_size

_FEW = 5  # parameters, up to which a triangle in forward mode is faster than reverse mode
_IN_FLIGHT = 1 << 27  # numbers that reverse mode may store


class _Segments(NamedTuple):
    """The steps in order, as (steps of a segment, segments). The first one begins with padding."""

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
        return padded.reshape(self.count, -1, *series.shape[1:]).swapaxes(0, 1)

    def joined(self, divided: jax.Array) -> jax.Array:
        series = divided.swapaxes(0, 1).reshape(-1, *divided.shape[2:])[self.padding :]
        return series[::-1] if self.recursion.reverse else series

    @property
    def is_real(self) -> jax.Array:
        steps = jnp.arange(self.recursion.length + self.padding)
        return self.padding <= steps.reshape(self.count, -1).T

    def advance(
        self, constants: Values, state: Values, is_real: jax.Array, inputs: Values
    ) -> PyTree:
        """Returns the state after one step, and that step's outputs."""
        results, parts = self.recursion.step(*constants, *state, *inputs), self.recursion.parts
        new = [jnp.where(is_real, *pair) for pair in zip(results[:parts], state, strict=True)]
        return new, results[parts:]

    def starts(self, operands: Values) -> list[jax.Array]:
        """Returns the state at the start of each segment, by running through them in order."""
        constants, state, inputs = self._roles(operands)

        def segment(state: Values, steps: PyTree) -> PyTree:
            def step(state: Values, each: PyTree) -> PyTree:
                return self.advance(constants, state, *each)[0], None

            return jax.lax.scan(step, state, steps)[0], state

        steps = jax.tree.map(lambda v: v.swapaxes(0, 1), (self.is_real, inputs))
        return jax.lax.scan(segment, state, steps)[1]

    def run(self, operands: Values, starts: Values, weights: dict[int, jax.Array]) -> PyTree:
        """Returns each segment's moving end, the weighted sum of its outputs, and those outputs."""
        constants, _, inputs = self._roles(operands)

        def step(carry: PyTree, each: PyTree) -> PyTree:
            (state, total), (is_real, inputs, weights) = carry, each
            state, outputs = self.advance(constants, state, is_real, inputs)
            total += sum(jnp.sum(jnp.where(is_real, w, 0) * outputs[i]) for i, w in weights.items())
            return (state, total), {i: outputs[i] for i in weights}

        zeros = jnp.zeros(self.count, self.recursion.moving_state[0].dtype)
        steps = self.is_real, inputs, jax.tree.map(self.divided, weights)
        (ends, total), outputs = jax.lax.scan(jax.vmap(step), (list(starts), zeros), steps)
        return jax.vmap(self.flat)(ends), total, outputs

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


def expanded(
    recursion: Recursion, inputs: Callable[[jax.Array], Values], at: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient and the Hessian in δ of the weighted value at `inputs(at + δ)`."""
    segments, parts, p = _Segments(recursion), recursion.parts, at.size
    k, zero = total_size(recursion.moving_state), jnp.zeros_like(at)

    def operands(step: jax.Array) -> list[jax.Array]:
        return recursion.operands(*inputs(at + step))

    def first_state(step: jax.Array) -> jax.Array:
        return segments.flat(operands(step)[recursion.state])

    results, starts = recursion.results(*inputs(at)), segments.starts(operands(zero))
    stacked = [i for i, var in enumerate(recursion.results.outputs[parts:]) if var.inexact]

    def value(step: jax.Array, end: jax.Array, outputs: dict[int, jax.Array]) -> jax.Array:
        """Returns it with these changes in the results of the scan."""
        series = [v + outputs[i] if i in outputs else v for i, v in enumerate(results[parts:])]
        state = segments.moved(results[:parts], end)
        return jnp.sum(weights * recursion.after(*state, *series, *inputs(at + step))[0])

    unchanged = jnp.zeros(k, at.dtype), {i: jnp.zeros_like(results[parts + i]) for i in stacked}
    last_adjoint, slopes = jax.grad(lambda changes: value(zero, *changes))(unchanged)

    def run(step: jax.Array, changes: jax.Array) -> PyTree:
        return segments.run(operands(step), jax.vmap(segments.moved)(starts, changes), slopes)

    def first_order(unit: jax.Array) -> PyTree:
        changes = jnp.broadcast_to(unit[p:], (segments.count, k))
        return jax.jvp(run, (zero, jnp.zeros_like(changes)), (unit[:p], changes))[1]

    ends, totals, outputs = jax.vmap(first_order)(jnp.eye(p + k, dtype=at.dtype))
    jacobians = ends.transpose(1, 2, 0)  # (segments, k, p + k)
    last, S = jax.lax.scan(
        lambda S, J: (J[:, :p] + J[:, p:] @ S, S), jax.jacfwd(first_state)(zero), jacobians
    )
    first_adjoint, adjoints = jax.lax.scan(
        lambda adjoint, each: (adjoint @ each[0][:, p:] + each[1], adjoint),
        last_adjoint,
        (jacobians, totals[p:].T),
        reverse=True,
    )

    def inside(step: jax.Array) -> jax.Array:
        """Has the curvature that the scan and its operands add."""
        ends, totals, _ = run(step, S @ step)
        return totals.sum() + jnp.vdot(adjoints, ends) + first_adjoint @ first_state(step)

    def in_theta(J: jax.Array) -> jax.Array:
        whole = J[:p] + jnp.einsum("ksb...,bkp->psb...", J[p:], S)
        return jax.vmap(segments.joined)(whole)

    def outside(step: jax.Array) -> jax.Array:
        """Has the rest of the curvature. If the value is a sum of outputs, it needs no `series`."""
        return value(step, last @ step, {i: jnp.tensordot(step, J, 1) for i, J in series.items()})

    series = jax.tree.map(in_theta, outputs)
    most = max(1, _IN_FLIGHT // (recursion.length * (total_work(recursion.step.ops) + 1)))
    # A scan in a branch that is not selected may be NaN.
    is_used = jnp.array([v.any() for v in jax.tree.leaves((last_adjoint, slopes))]).any()
    slope = totals[:p].sum(axis=1) + jnp.einsum("kb,bkp->p", totals[p:], S) + last_adjoint @ last
    slope, curvature = (jnp.where(is_used, v, 0) for v in (slope, _hessian(inside, zero, most)))
    return slope + jax.grad(value)(zero, *unchanged), curvature + _hessian(outside, zero, most)


def _hessian(f: Callable[[jax.Array], jax.Array], at: jax.Array, most: int) -> jax.Array:
    """Returns the Hessian of `f`, from at `most` so many columns at a time."""
    if at.size > _FEW:
        return over_basis(lambda v: jax.jvp(jax.grad(f), (at,), (v,))[1], at.size, at.dtype, most)

    def along(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.jvp(lambda v: jax.jvp(f, (v,), (a,))[1], (at,), (b,))[1]

    units, upper = np.eye(at.size, dtype=at.dtype), np.triu_indices(at.size)
    entries = jax.vmap(along)(units[upper[0]], units[upper[1]])
    return entries[pair_numbers(at.size)]
