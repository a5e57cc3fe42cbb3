"""A chunk's information in its predictors and direct values: the derivatives after the taps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature, columns, panels, products
from fisherjax.core.engine.cuts.cut import Cut, Shared, Values
from fisherjax.core.engine.cuts.recursion import Shooting
from fisherjax.core.engine.cuts.sizes import ChunkShape
from fisherjax.core.engine.cuts.steps import Recursion
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.tracing.modes import Modes, over_basis
from fisherjax.core.tracing.program import split_like, total_size


class Local(NamedTuple):
    """A chunk, with its predictors computed."""

    shared: Shared
    data: Values
    etas: list[jax.Array]
    weights: jax.Array


class Factor(NamedTuple):
    """The derivatives of r values in each row."""

    etas: jax.Array  # (rows, r, m)
    direct: jax.Array  # (rows, r, d)


def outer_products(cut: Cut, modes: Modes, local: Local, bordered: bool) -> Curvature:
    """Returns w s sᵀ for each row's score s. If `bordered`, -w s is a last direct column."""
    shared, data, etas, weights = local
    at, n = cut.direct_values(shared), len(weights)

    def gradient(eta: list[jax.Array], row: Values) -> PyTree:
        return modes.gradient(lambda v: cut.after(v[0], v[1], shared, row))((eta, at))

    if cut.likelihood.value.shape:  # a joint model: one row of many contributions
        row = [leaf[0] for leaf in data]

        def terms(flat: jax.Array) -> jax.Array:
            return cut.after([], split_like(flat, cut.direct), shared, row)

        direct = modes.jacobian(terms, _join(cut, at), cut.likelihood.value.shape)
        slopes = direct[:, :0]
    else:
        in_etas, in_direct = jax.vmap(gradient, axis_size=n)(etas, data)
        slopes, direct = _join(cut, in_etas, n), _join(cut, in_direct, n)
    if bordered:
        direct = jnp.pad(direct, ((0, 0), (0, 1)), constant_values=-1)
    scores = Factor(slopes[:, None], direct[:, None])
    return from_factors(scores, scores, weights.ravel())


def from_factors(left: Factor, right: Factor, weights: jax.Array) -> Curvature:
    """Returns w leftᵀ right for each row, which must be symmetric."""
    etas, direct = (weights[:, None, None] * side for side in left)
    flat = (math.prod(direct.shape[:2]), direct.shape[2])
    own = panels(right.direct.reshape(flat), direct.reshape(flat))
    return Curvature(products(etas.mT, right.etas), products(etas.mT, right.direct), own)


def minus_hessians(
    cut: Cut, modes: Modes, local: Local, shape: ChunkShape, bordered: bool
) -> Curvature:
    """Returns -w H for each row's Hessian H. If `bordered`, -w s is a last direct column.

    Rows do not interact, so one derivative along a predictor serves all of them at once.
    """
    shared, data, etas, weights = local
    n, m, d = len(weights), total_size(cut.etas), total_size(cut.direct)
    at = (etas, cut.direct_values(shared))

    def loss(at: PyTree, row: Values, w: jax.Array) -> jax.Array:
        return -jnp.sum(w * cut.after(at[0], at[1], shared, row))

    def over_rows(f: Callable[..., PyTree], at: PyTree) -> PyTree:
        return jax.vmap(f, ((0, None), 0, 0))(at, data, weights)

    def gradient(at: PyTree) -> PyTree:
        """Returns the gradient row by row in the predictors, and summed in the direct values."""
        if modes.reverse:
            return jax.grad(lambda at: over_rows(loss, at).sum())(at)
        own, common = over_rows(jax.jacfwd(loss), at)
        return own, [g.sum(0) for g in common]

    slope, product = modes.hessian_product(gradient, at)

    def column(unit: jax.Array) -> tuple[jax.Array, jax.Array]:
        along = [jnp.broadcast_to(e, (n, *e.shape)) for e in split_like(unit[:m], cut.etas)]
        own, common = product((along, split_like(unit[m:], cut.direct)))
        return _join(cut, own, n), _join(cut, common)

    if shape.unrolled:
        H = over_rows(lambda at, *row: _hessian(lambda v: loss(v, *row), at), at)
        own = jnp.stack([_join(cut, row[:m], n) for row in H])
        common = jnp.array([[entry.sum() for entry in row[m:]] for row in H])
    else:
        own, common = over_basis(column, m + d, weights.dtype, shape.columns)
    within, across, direct = own[:m].transpose(1, 2, 0), own[m:].transpose(1, 2, 0), common[m:]
    if bordered:
        across = jnp.concatenate([across, _join(cut, slope[0], n)[:, :, None]], axis=2)
        direct = _with_border(direct, _join(cut, slope[1]))
    return Curvature(within, across, [direct])


def through_recursion(cut: Cut, recursion: Recursion, local: Local, bordered: bool) -> Curvature:
    """Returns `minus_hessians` for a function with a long scan."""
    shared, data, _, weights = local

    def of_row(row: Values, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        def inputs(direct: jax.Array) -> Values:
            return [*split_like(direct, cut.direct), *shared.rest, *row]

        return Shooting(recursion, inputs, _join(cut, cut.direct_values(shared)), -w).expansion()

    # One row at a time, since its segments already fill the vector registers.
    slopes, hessians = jax.lax.map(lambda each: of_row(*each), (data, weights))
    slope, direct = slopes.sum(axis=0), hessians.sum(axis=0)
    if bordered:
        direct = _with_border(direct, slope)
    within, across = (
        jnp.zeros((len(weights), 0, size), weights.dtype) for size in (0, len(direct))
    )
    return Curvature(within, across, [direct])


def _with_border(matrix: jax.Array, column: jax.Array) -> jax.Array:
    return jnp.pad(jnp.column_stack([matrix, column]), ((0, 1), (0, 0)))


def _hessian(f: Callable[..., PyTree], at: PyTree) -> list[list[jax.Array]]:
    """Returns the Hessian in a few scalars, from one triangle that is taken a variable at a time.

    JAX then skips each term that does not involve the variable. A unit vector would not.
    """
    scalars, tree = jax.tree.leaves(at), jax.tree.structure(at)

    def row(i: int) -> list[jax.Array]:
        def slopes(v: jax.Array) -> list[jax.Array]:
            later = [v, *scalars[i + 1 :]]
            return jax.grad(lambda rest: f(jax.tree.unflatten(tree, [*scalars[:i], *rest])))(later)

        return jax.jvp(slopes, (scalars[i],), (jnp.ones_like(scalars[i]),))[1]

    rows = [row(i) for i in range(len(scalars))]
    size = range(len(rows))
    return [[rows[min(i, j)][abs(i - j)].reshape(()) for j in size] for i in size]


def _join(cut: Cut, arrays: Sequence[jax.Array], *leading: int) -> jax.Array:
    """Returns the arrays side by side, each flattened after the `leading` axes."""
    if not arrays:
        return jnp.zeros((*leading, 0), cut.likelihood.theta.dtype)
    return columns([array.reshape(*leading, -1) for array in arrays])
