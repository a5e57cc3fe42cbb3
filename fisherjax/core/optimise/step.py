"""A Newton step that stays within a trust region and within the bounds."""

from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.linalg.factorings import eigh, solve_positive
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.objective import Expansion
from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.control import briefly_when, either, loop, when


class QuadraticModel(NamedTuple):
    """A convex quadratic model in the free parameters, which are measured in 1 / `scale`."""

    matrix: Any
    gradient: Any
    newton: Any  # the step to its minimum
    least: Any  # about the least eigenvalue of the true matrix
    downhill: Any  # its eigenvector, if that eigenvalue may be negative


class Proposal(NamedTuple):
    theta: Any
    gain: Any  # that the model predicts
    length: Any  # in the metric of the trust region
    is_newton: Any  # whether it is the whole Newton step
    decrement: Any  # gᵀH⁻¹g: the squared distance to the minimum, in standard errors
    least: Any
    at_saddle: Any


def natural_units(here: Expansion) -> Array:
    """For each parameter, about 1 / its standard error if the others were known."""
    xp = namespace(here)
    # Where the function is straight, the gradient bounds the variance of the score from below.
    slope = abs(here.gradient) / xp.sqrt(xp.where(here.magnitude > 0, here.magnitude, 1))
    return xp.maximum(xp.sqrt(abs(xp.diagonal(here.matrix))), slope / 100)


def resolution(theta: Array, here: Expansion) -> Any:
    """The rounding error of the gradient, in `natural_units`."""
    xp = namespace(theta)
    size = xp.linalg.norm(xp.sqrt(abs(xp.diagonal(here.matrix))) * theta)
    return np.finfo(theta.dtype).eps * (size + xp.sqrt(here.magnitude))


def propose(theta: Array, here: Expansion, box: Box, metric: Array, radius: Any) -> Proposal:
    """The best step whose length, with each parameter times its `metric`, is at most `radius`."""
    xp, eps = namespace(theta), float(np.finfo(theta.dtype).eps)
    scale, noise = natural_units(here), resolution(theta, here)
    scale = xp.where(scale > 0, scale, 1)
    matrix, gradient = here.matrix / scale / scale[:, None], here.gradient / scale
    metric = xp.where(metric > 0, metric / scale, 1)

    def solve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, first, free, _, _, _, original = state
        bowl = _quadratic_model(matrix, gradient, free, noise)
        outside = ~(xp.linalg.norm(metric * bowl.newton) <= radius)
        own = xp.where(free, metric, 1)  # that of a held parameter may be rounding error
        step = when(outside, lambda: _to_the_edge(bowl, own, radius), bowl.newton) * free
        stopped = free & box.blocks(theta, step)
        return (
            stopped.any(),
            first & False,
            free & ~stopped,
            step,
            outside,
            bowl,
            either(first, bowl, original),
        )

    # A step may push against a bound that the gradient does not. Then that parameter sits it out.
    free, yes = ~box.blocks(theta, -gradient), xp.asarray(True)
    free &= _has_effect(theta, here, free)
    blank = QuadraticModel(matrix, gradient, gradient, noise, gradient)
    state = loop(lambda s: s[0], solve, (yes, yes, free, gradient, yes, blank, blank))
    _, _, still_free, step, outside, bowl, whole = state
    decrement = xp.maximum(-whole.gradient @ whole.newton, 0)

    # On a ridge of equally good fits, what is left of the gradient bends the matrix as well.
    at_saddle = whole.least < -(eps**0.5 + 1e3 * xp.linalg.norm(whole.gradient))

    def off_the_saddle() -> Array:
        inward = whole.downhill @ (1 * (theta <= box.lo) - 1 * (theta >= box.hi))
        leaves = xp.where(xp.where(inward == 0, -whole.downhill @ gradient, inward) < 0, -1, 1)
        reach = xp.minimum(
            radius / xp.linalg.norm(metric * whole.downhill), xp.sqrt(here.magnitude) / 10 + 1
        )
        return (leaves * reach * whole.downhill).astype(theta.dtype)

    step = briefly_when(at_saddle, off_the_saddle, step)
    bowl = either(at_saddle, bowl._replace(matrix=matrix), bowl)

    def gain(to: Array) -> Any:
        moved = (to - theta) * scale
        return -moved @ (bowl.gradient + bowl.matrix @ moved / 2)

    target = theta + step / scale
    clipped = xp.clip(target, *box)

    def short_of_bounds() -> Array:
        shares = xp.where(clipped == target, 1, (clipped - theta) / (target - theta))
        shortened = xp.where(shares == shares.min(), clipped, theta + shares.min() * step / scale)
        return either(gain(clipped) >= gain(shortened), clipped, shortened)

    is_cut = (clipped != target).any()
    trial = briefly_when(is_cut, short_of_bounds, clipped)
    is_newton = ~outside & ~at_saddle & ~is_cut & (still_free == free).all()
    length = xp.linalg.norm(metric * scale * (trial - theta))
    return Proposal(trial, gain(trial), length, is_newton, decrement, whole.least, at_saddle)


def _has_effect(theta: Array, here: Expansion, free: Array) -> Array:
    """Whether each parameter can change the value at all. Scaling would magnify one that cannot."""
    xp, eps = namespace(theta), float(np.finfo(theta.dtype).eps)
    size = xp.maximum(abs(theta), 1)
    change = (abs(here.gradient) + abs(here.matrix) @ (free * size)) * size
    return ~(change < min(eps**2, 1e-25) * here.magnitude)


def _quadratic_model(matrix: Array, gradient: Array, free: Array, noise: Any) -> QuadraticModel:
    """Negative curvature is turned positive, which leads away from a saddle at Newton's pace."""
    xp, eps = namespace(matrix), float(np.finfo(matrix.dtype).eps)
    matrix = xp.where(free & free[:, None], matrix, xp.eye(len(free), dtype=matrix.dtype))
    gradient = xp.where(free, gradient, 0)

    def by_eigenvalues() -> QuadraticModel:
        values, vectors = eigh(matrix)
        parts, floor = gradient @ vectors, 30 * eps * xp.maximum(abs(values).max(), 1)
        # Along a redundant direction, the gradient is rounding error.
        idle = abs(parts) < 100 * (noise + eps * abs(parts).max())
        parts = xp.where(idle & (abs(values) < 30 * floor), 0, parts)
        sizes = xp.maximum(abs(values), floor)
        newton = vectors @ (-parts / sizes)
        return QuadraticModel(
            (vectors * sizes) @ vectors.T, vectors @ parts, newton, values[0], vectors[:, 0]
        )

    newton, least = solve_positive(matrix, -gradient)
    bowl = QuadraticModel(matrix, gradient, newton, least, xp.zeros_like(gradient))
    return when(~(least > eps**0.5), by_eigenvalues, bowl)


def _to_the_edge(bowl: QuadraticModel, metric: Array, radius: Any) -> Array:
    """The damped step of length `radius`, by Newton's method on 1 / length (Moré and Sorensen)."""
    xp, eps = namespace(bowl), float(np.finfo(metric.dtype).eps)
    values, vectors = eigh(bowl.matrix / metric / metric[:, None])
    values, parts = xp.maximum(values, eps * values[-1]), (bowl.gradient / metric) @ vectors
    damping = xp.maximum((abs(parts) / radius - values).max(), 0)
    for _ in range(4):
        squares = (parts / radius / (values + damping)) ** 2
        change = (xp.sqrt(squares.sum()) - 1) * squares.sum() / (squares / (values + damping)).sum()
        damping = damping + xp.where(change > 0, change, 0)
    return vectors @ (-parts / (values + damping)) / metric
