"""A Newton step that stays within a trust region and within the bounds."""

from typing import NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import eigh, solve_positive
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Expansion
from fisherjax.core.optimise.tolerances import DEFINITE_POWER, SAFETY, epsilon
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import briefly_when, either, loop, when

_BENDING = 1e3  # on a ridge, what is left of the gradient bends the matrix up to this many times
_NO_EFFECT = 1e-25  # a change in the value, over the sizes of its terms, that is none in float32
_FLOOR, _NEAR_FLOOR = 30, 30  # the least eigenvalue in roundings; a redundant one in such floors


class QuadraticModel(NamedTuple):
    """A convex quadratic model in the free parameters, which are measured in 1 / `scale`."""

    matrix: Array
    gradient: Array
    newton: Array  # the step to its minimum
    least: Array  # about the least eigenvalue of the true matrix
    downhill: Array  # its eigenvector, if that eigenvalue may be negative


class Proposal(NamedTuple):
    theta: Array
    gain: Array  # that the model predicts
    length: Array  # in the metric of the trust region
    is_newton: Array  # whether it is the whole Newton step
    decrement: Array  # gᵀH⁻¹g: the squared distance to the minimum, in standard errors
    least: Array
    at_saddle: Array


class _ActiveSet(NamedTuple):
    has_changed: Array | np.bool_  # whether the last step met a bound, and must be found again
    is_first: Array
    free: Array
    step: Array
    is_damped: Array  # whether Newton's step would leave the trust region
    model: QuadraticModel
    whole: QuadraticModel  # the first model, in all parameters that the gradient leaves free


def natural_units(here: Expansion) -> Array:
    """Returns about 1 / each parameter's standard error, if the others were known."""
    xp = namespace(here)
    # Where the function is straight, the gradient bounds the variance of the score from below.
    slope = abs(here.gradient) / xp.sqrt(xp.where(here.magnitude > 0, here.magnitude, 1))
    return xp.maximum(xp.sqrt(abs(xp.diagonal(here.matrix))), slope / 100)


def resolution(theta: Array, here: Expansion) -> Array:
    """Returns the rounding error of the gradient, in `natural_units`."""
    xp = namespace(theta)
    size = xp.linalg.norm(xp.sqrt(abs(xp.diagonal(here.matrix))) * theta)
    return epsilon(theta) * (size + xp.sqrt(here.magnitude))


def propose(theta: Array, here: Expansion, box: Box, metric: Array, radius: Array) -> Proposal:
    """Returns the best step that is at most `radius` long, with each entry times its `metric`."""
    xp, eps = namespace(theta), epsilon(theta)
    scale, noise = natural_units(here), resolution(theta, here)
    scale = xp.where(scale > 0, scale, 1)
    matrix, gradient = here.matrix / scale / scale[:, None], here.gradient / scale
    metric = xp.where(metric > 0, metric / scale, 1)

    def solve(old: _ActiveSet) -> _ActiveSet:
        model = _quadratic_model(matrix, gradient, old.free, noise)
        is_damped = ~(xp.linalg.norm(metric * model.newton) <= radius)
        own = xp.where(old.free, metric, 1)  # that of a held parameter may be rounding error
        step = when(is_damped, lambda: _damped_step(model, own, radius), model.newton) * old.free
        stopped = old.free & box.blocks(theta, step)
        free, whole = old.free & ~stopped, either(old.is_first, model, old.whole)
        return _ActiveSet(stopped.any(), old.is_first & False, free, step, is_damped, model, whole)

    # A step may push against a bound that the gradient does not. Then that parameter sits it out.
    free, yes = ~box.blocks(theta, -gradient), xp.asarray(True)
    free &= _has_effect(theta, here, free)
    blank = QuadraticModel(matrix, gradient, gradient, noise, gradient)
    first = _ActiveSet(yes, yes, free, gradient, yes, blank, blank)
    *_, still_free, step, is_damped, model, whole = loop(lambda now: now.has_changed, solve, first)
    decrement = xp.maximum(-whole.gradient @ whole.newton, 0)
    at_saddle = whole.least < -(eps**DEFINITE_POWER + _BENDING * xp.linalg.norm(whole.gradient))

    def off_the_saddle() -> Array:
        inward = whole.downhill @ (1 * (theta <= box.lo) - 1 * (theta >= box.hi))
        leaves = xp.where(xp.where(inward == 0, -whole.downhill @ gradient, inward) < 0, -1, 1)
        to_edge = radius / xp.linalg.norm(metric * whole.downhill)
        reach = xp.minimum(to_edge, xp.sqrt(here.magnitude) / 10 + 1)
        return (leaves * reach * whole.downhill).astype(theta.dtype)

    step = briefly_when(at_saddle, off_the_saddle, step)
    model = either(at_saddle, model._replace(matrix=matrix), model)

    def gain(to: Array) -> Array:
        moved = (to - theta) * scale
        return -moved @ (model.gradient + model.matrix @ moved / 2)

    target = theta + step / scale
    clipped = xp.clip(target, *box)

    def short_of_bounds() -> Array:
        shares = xp.where(clipped == target, 1, (clipped - theta) / (target - theta))
        shortened = xp.where(shares == shares.min(), clipped, theta + shares.min() * step / scale)
        return either(gain(clipped) >= gain(shortened), clipped, shortened)

    is_cut = (clipped != target).any()
    trial = briefly_when(is_cut, short_of_bounds, clipped)
    is_newton = ~is_damped & ~at_saddle & ~is_cut & (still_free == free).all()
    length = xp.linalg.norm(metric * scale * (trial - theta))
    return Proposal(trial, gain(trial), length, is_newton, decrement, whole.least, at_saddle)


def _has_effect(theta: Array, here: Expansion, free: Array) -> Array:
    """Returns which parameters can change the value at all. Scaling would magnify the others."""
    size = namespace(theta).maximum(abs(theta), 1)
    change = (abs(here.gradient) + abs(here.matrix) @ (free * size)) * size
    return ~(change < min(epsilon(theta) ** 2, _NO_EFFECT) * here.magnitude)


def _quadratic_model(matrix: Array, gradient: Array, free: Array, noise: Array) -> QuadraticModel:
    """Returns the model with negative curvature turned positive, which leads away from a saddle."""
    xp, eps = namespace(matrix), epsilon(matrix)
    matrix = xp.where(free & free[:, None], matrix, xp.eye(len(free), dtype=matrix.dtype))
    gradient = xp.where(free, gradient, 0)

    def by_eigenvalues() -> QuadraticModel:
        values, vectors = eigh(matrix)
        parts, floor = (
            gradient @ vectors,
            _FLOOR * eps * xp.maximum(abs(values).max(), 1),
        )
        # Along a redundant direction, the gradient is rounding error.
        idle = abs(parts) < SAFETY * (noise + eps * abs(parts).max())
        parts = xp.where(idle & (abs(values) < _NEAR_FLOOR * floor), 0, parts)
        sizes = xp.maximum(abs(values), floor)
        convex, newton = (vectors * sizes) @ vectors.T, vectors @ (-parts / sizes)
        return QuadraticModel(convex, vectors @ parts, newton, values[0], vectors[:, 0])

    newton, least = solve_positive(matrix, -gradient)
    model = QuadraticModel(matrix, gradient, newton, least, xp.zeros_like(gradient))
    return when(~(least > eps**DEFINITE_POWER), by_eigenvalues, model)


def _damped_step(model: QuadraticModel, metric: Array, radius: Array) -> Array:
    """Returns the step of length `radius`, by Newton's method on 1 / length (Moré and Sorensen)."""
    xp, eps = namespace(model), epsilon(metric)
    values, vectors = eigh(model.matrix / metric / metric[:, None])
    values, parts = xp.maximum(values, eps * values[-1]), (model.gradient / metric) @ vectors
    damping = xp.maximum((abs(parts) / radius - values).max(), 0)
    for _ in range(4):
        squares = (parts / radius / (values + damping)) ** 2
        change = (xp.sqrt(squares.sum()) - 1) * squares.sum() / (squares / (values + damping)).sum()
        damping = damping + xp.where(change > 0, change, 0)
    return vectors @ (-parts / (values + damping)) / metric
