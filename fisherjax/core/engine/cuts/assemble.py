"""From each row's derivatives in its predictors to a matrix: XᵀWX blocks and segment sums."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import Cut, DesignMatrix


class Curvature(NamedTuple):
    """A chunk's weighted information in its m predictor entries and d direct values."""

    within: jax.Array  # (rows, m, m)
    across: jax.Array  # (rows, m, d)
    direct: list[jax.Array]  # the panels of a (d, d) matrix, summed over the rows
    sums: Any = None  # whatever else is summed


class Blocks(NamedTuple):
    """Running sums. The dense columns are each predictor's coefficients, then the direct values."""

    diagonal: list[list[jax.Array]]  # one triangle of each predictor's own block
    upper: list[jax.Array]  # each predictor against the dense columns after it
    direct: list[jax.Array]
    border: jax.Array | None  # look-ups against the dense columns
    table: jax.Array | None  # look-ups against look-ups
    sums: Any


class _Factor(NamedTuple):
    """One predictor's dense design. Entry (a, j) of η is `X[a] @ coefficients[:, j]`."""

    X: jax.Array  # (rows, a, k)
    j: int
    entries: slice

    def right(self, W: jax.Array) -> jax.Array:
        """(rows, r, m) to (rows, r, k * j)."""
        W = W[:, :, self.entries]
        if self.j == 1:
            return products(W, self.X)
        return (self.X[:, :, :, None] * W[:, :, None, :]).reshape(*W.shape[:2], -1)

    def left(self, R: jax.Array) -> jax.Array:
        """(rows, a * j, c) to (j, c, k), summed over the rows."""
        (n, a, k), c = self.X.shape, R.shape[2]
        product = _transposed(R.reshape(n * a, self.j * c)) @ self.X.reshape(n * a, k)
        return product.reshape(self.j, c, k)


def _factors(cut: Cut, design: DesignMatrix) -> list[_Factor]:
    ends = np.cumsum([0, *(eta.size for eta in cut.etas)])
    return [
        _Factor(columns(pieces), p.eta.size if p.product else 1, slice(start, end))
        for p, pieces, (start, end) in zip(
            cut.predictors, design.dense, pairwise(ends), strict=True
        )
        if pieces
    ]


def columns(pieces: Sequence[jax.Array]) -> jax.Array:
    """Concatenate along the last axis. Narrow pieces are far faster to write as whole rows."""
    if len(pieces) == 1 or max(piece.shape[-1] for piece in pieces) > 2:
        return jnp.concatenate(pieces, axis=-1)
    return jnp.moveaxis(jnp.concatenate([jnp.moveaxis(p, -1, 0) for p in pieces]), 0, -1)


def products(A: jax.Array, B: jax.Array) -> jax.Array:
    """`A @ B` for each row. Written out when small: that fuses, and a batched product won't."""
    if A.shape[2] > 8:
        return A @ B
    first, *others = (A[:, :, i, None] * B[:, None, i] for i in range(A.shape[2]))
    return sum(others, first)


def _transposed(A: jax.Array) -> jax.Array:
    """`A.T`, written out. Folded into a product, it costs XLA on a CPU up to twice the time."""
    return jax.lax.optimization_barrier(A.T)


def panels(X: jax.Array, Z: jax.Array) -> list[jax.Array]:
    """The upper triangle of a symmetric `Z.T @ X`, as a few bands of rows."""
    k = X.shape[1]
    count = min(1 + k // 80, 4)
    edges = [k * i // count // 8 * 8 for i in range(count)]  # whole vector registers
    return [_transposed(Z[:, a:b]) @ X[:, a:] for a, b in pairwise([*edges, k])]


def _from_panels(bands: Sequence[jax.Array]) -> jax.Array:
    k = bands[0].shape[1]
    upper = jnp.concatenate([jnp.pad(band, ((0, 0), (k - band.shape[1], 0))) for band in bands])
    return jnp.where(jnp.tri(k, dtype=bool), upper.T, upper)


def _pairs_of_covariates(k: int, j: int) -> bool:
    """Whether it is cheaper to form each x_a x_b than each W_ab x."""
    return k < 2 * j * (j + 1)


def _own_block(factor: _Factor, within: jax.Array) -> list[jax.Array]:
    n, a, k = factor.X.shape
    X, W = factor.X.reshape(n * a, k), within[:, factor.entries]
    if factor.j == 1:
        return panels(X, factor.right(W).reshape(n * a, k))
    # The block is the sum of W ⊗ x xᵀ, and both factors are symmetric.
    W = W[:, :, factor.entries][:, *np.triu_indices(factor.j)]
    if _pairs_of_covariates(k, factor.j):
        first, second = np.triu_indices(k)
        XT = _transposed(X)
        return [_transposed((XT[first] * XT[second]).T) @ W]
    return [_transposed((_transposed(W)[:, None] * _transposed(X)).reshape(-1, n).T) @ X]


def _unpack(sums: list[jax.Array], k: int, j: int) -> jax.Array:
    """The inverse of `_own_block`'s packing."""
    if j == 1:
        return _from_panels(sums)
    if _pairs_of_covariates(k, j):
        blocks = sums[0].T[:, _pair_numbers(k)]
    else:
        blocks = sums[0].reshape(-1, k, k)
        blocks = (blocks + blocks.mT) / 2
    return blocks[_pair_numbers(j)].transpose(2, 0, 3, 1).reshape(k * j, k * j)


def _pair_numbers(k: int) -> np.ndarray:
    """For each (a, b), the place of that unordered pair in `triu_indices`."""
    numbers = np.zeros((k, k), int)
    first, second = np.triu_indices(k)
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return numbers


def accumulate(
    cut: Cut, design: DesignMatrix, curvature: Curvature, size: int, total: Blocks | None
) -> Blocks:
    """`total` plus one chunk, for a matrix with `size` rows."""
    factors, (W, across, direct, sums) = _factors(cut, design), curvature

    def against(entries: slice, others: Sequence[_Factor]) -> jax.Array:
        return jnp.concatenate([*(f.right(W[:, entries]) for f in others), across[:, entries]], 2)

    diagonal = [_own_block(factor, W) for factor in factors]
    upper = [f.left(against(f.entries, factors[i + 1 :])) for i, f in enumerate(factors)]
    if total is not None:
        diagonal, upper, direct = jax.tree.map(jnp.add, (diagonal, upper, direct), total[:3])
        sums = jax.tree.map(jnp.add, sums, total.sums)
    if design.sparse is None or design.slots is None:
        return Blocks(diagonal, upper, direct, None, None, sums)

    V, slots = design.sparse, design.slots
    sides = products(V.mT, against(slice(None), factors))
    pairs = products(V.mT, products(W, V))
    border, table = (None, None) if total is None else total[3:5]
    if border is None or table is None:
        border, table = jnp.zeros((size, sides.shape[2]), W.dtype), jnp.zeros((size, size), W.dtype)
    border = border.at[slots].add(sides, mode="drop")
    table = table.at[slots[:, :, None], slots[:, None]].add((pairs + pairs.mT) / 2, mode="drop")
    return Blocks(diagonal, upper, direct, border, table, sums)


def assemble(total: Blocks, slots: jax.Array, size: int) -> jax.Array:
    """The symmetric matrix, with the dense columns at `slots`."""
    bands = []
    for own, upper in zip(total.diagonal, total.upper, strict=True):
        j, c, k = upper.shape
        bands.append(jnp.hstack([_unpack(own, k, j), upper.transpose(2, 0, 1).reshape(k * j, c)]))
    dense = _from_panels([*bands, *total.direct])
    matrix = jnp.zeros((size, size), dense.dtype) if total.table is None else total.table
    if total.border is not None:
        matrix = matrix.at[:, slots].add(total.border, mode="drop")
        matrix = matrix.at[slots].add(total.border.T, mode="drop")
    return matrix.at[slots[:, None], slots].add(dense, mode="drop")
