"""From each row's derivatives in its predictors to a matrix: XᵀWX blocks and segment sums."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import Cut, DesignMatrix
from fisherjax.core.runtime.arrays import PyTree

_WRITTEN_OUT = 8  # terms in each entry of a product, up to which it is written as a sum
_BAND, _MOST_BANDS = 80, 4  # a triangle gets a further band for so many columns, up to so many


class Curvature(NamedTuple):
    """A chunk's weighted information in its m predictor entries and d direct values."""

    within: jax.Array  # (rows, m, m)
    across: jax.Array  # (rows, m, d)
    direct: list[jax.Array]  # the panels of a (d, d) matrix, summed over the rows
    sums: PyTree = None  # whatever else is summed


class Blocks(NamedTuple):
    """Running sums. The dense columns are each predictor's coefficients, then the direct values."""

    diagonal: list[list[jax.Array]]  # one triangle of each predictor's own block
    upper: list[jax.Array]  # each predictor against the dense columns after it
    direct: list[jax.Array]
    border: jax.Array | None  # look-ups against the dense columns
    table: jax.Array | None  # look-ups against look-ups
    sums: PyTree


class _Design(NamedTuple):
    """One predictor's dense design. Entry (a, j) of η is `X[a] @ coefficients[:, j]`."""

    X: jax.Array  # (rows, a, k)
    j: int
    entries: slice

    def right(self, W: jax.Array) -> jax.Array:
        """Returns W X for each row: from (rows, r, m) to (rows, r, k * j)."""
        W = W[:, :, self.entries]
        if self.j == 1:
            return products(W, self.X)
        return (self.X[:, :, :, None] * W[:, :, None, :]).reshape(*W.shape[:2], -1)

    def left(self, R: jax.Array) -> jax.Array:
        """Returns Rᵀ X, summed over the rows: from (rows, a * j, c) to (j, c, k)."""
        (n, a, k), c = self.X.shape, R.shape[2]
        product = _transposed(R.reshape(n * a, self.j * c)) @ self.X.reshape(n * a, k)
        return product.reshape(self.j, c, k)


def _designs(cut: Cut, design: DesignMatrix) -> list[_Design]:
    spans = pairwise(np.cumsum([0, *(eta.size for eta in cut.etas)]))
    return [
        _Design(columns(pieces), p.eta.size if p.product else 1, slice(start, end))
        for p, pieces, (start, end) in zip(cut.predictors, design.dense, spans, strict=True)
        if pieces
    ]


def columns(pieces: Sequence[jax.Array]) -> jax.Array:
    """Returns `pieces` joined on the last axis. Narrow ones are far faster to write as rows."""
    if len(pieces) == 1 or max(piece.shape[-1] for piece in pieces) > 2:
        return jnp.concatenate(pieces, axis=-1)
    return jnp.moveaxis(jnp.concatenate([jnp.moveaxis(p, -1, 0) for p in pieces]), 0, -1)


def products(A: jax.Array, B: jax.Array) -> jax.Array:
    """Returns `A @ B` for each row. A written-out sum fuses, and a batched product does not."""
    if A.shape[2] > _WRITTEN_OUT:
        return A @ B
    first, *others = (A[:, :, i, None] * B[:, None, i] for i in range(A.shape[2]))
    return sum(others, first)


def _transposed(A: jax.Array) -> jax.Array:
    """Returns a copy of `A.T`. Folded into a product, it takes XLA on a CPU up to twice as long."""
    return jax.lax.optimization_barrier(A.T)


def panels(X: jax.Array, Z: jax.Array) -> list[jax.Array]:
    """Returns the upper triangle of a symmetric `Z.T @ X`, as a few bands of rows."""
    k = X.shape[1]
    count = min(1 + k // _BAND, _MOST_BANDS)
    edges = [k * i // count // 8 * 8 for i in range(count)]  # whole vector registers
    return [_transposed(Z[:, a:b]) @ X[:, a:] for a, b in pairwise([*edges, k])]


def _from_panels(bands: Sequence[jax.Array]) -> jax.Array:
    k = bands[0].shape[1]
    upper = jnp.concatenate([jnp.pad(band, ((0, 0), (k - band.shape[1], 0))) for band in bands])
    return jnp.where(jnp.tri(k, dtype=bool), upper.T, upper)


def _pairs_of_covariates(k: int, j: int) -> bool:
    """Returns whether it is cheaper to form each x_a x_b than each W_ab x."""
    return k < 2 * j * (j + 1)


def _own_block(design: _Design, within: jax.Array) -> list[jax.Array]:
    n, a, k = design.X.shape
    X, W = design.X.reshape(n * a, k), within[:, design.entries]
    if design.j == 1:
        return panels(X, design.right(W).reshape(n * a, k))
    # The block is the sum of W ⊗ x xᵀ, and both factors are symmetric.
    W = W[:, :, design.entries][:, *np.triu_indices(design.j)]
    if _pairs_of_covariates(k, design.j):
        first, second = np.triu_indices(k)
        XT = _transposed(X)
        return [_transposed((XT[first] * XT[second]).T) @ W]
    return [_transposed((_transposed(W)[:, None] * _transposed(X)).reshape(-1, n).T) @ X]


def _unpack(sums: list[jax.Array], k: int, j: int) -> jax.Array:
    """Returns the whole block from the triangles that `_own_block` packed."""
    if j == 1:
        return _from_panels(sums)
    if _pairs_of_covariates(k, j):
        blocks = sums[0].T[:, pair_numbers(k)]
    else:
        blocks = sums[0].reshape(-1, k, k)
        blocks = (blocks + blocks.mT) / 2
    return blocks[pair_numbers(j)].transpose(2, 0, 3, 1).reshape(k * j, k * j)


def pair_numbers(k: int) -> np.ndarray:
    """Returns for each (a, b) the place of that unordered pair in `triu_indices`."""
    numbers = np.zeros((k, k), int)
    first, second = np.triu_indices(k)
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return numbers


def accumulate(
    cut: Cut, design: DesignMatrix, curvature: Curvature, size: int, total: Blocks | None
) -> Blocks:
    """Returns `total` plus one chunk, for a matrix with `size` rows."""
    designs, (W, across, direct, sums) = _designs(cut, design), curvature

    def against(entries: slice, others: Sequence[_Design]) -> jax.Array:
        return jnp.concatenate([*(d.right(W[:, entries]) for d in others), across[:, entries]], 2)

    diagonal = [_own_block(d, W) for d in designs]
    upper = [d.left(against(d.entries, designs[i + 1 :])) for i, d in enumerate(designs)]
    if total is not None:
        diagonal, upper, direct = jax.tree.map(jnp.add, (diagonal, upper, direct), total[:3])
        sums = jax.tree.map(jnp.add, sums, total.sums)
    if design.sparse is None or design.slots is None:
        return Blocks(diagonal, upper, direct, None, None, sums)

    V, slots = design.sparse, design.slots
    sides = products(V.mT, against(slice(None), designs))
    pairs = products(V.mT, products(W, V))
    border, table = (None, None) if total is None else (total.border, total.table)
    if border is None or table is None:
        border, table = jnp.zeros((size, sides.shape[2]), W.dtype), jnp.zeros((size, size), W.dtype)
    border = border.at[slots].add(sides, mode="drop")
    table = table.at[slots[:, :, None], slots[:, None]].add((pairs + pairs.mT) / 2, mode="drop")
    return Blocks(diagonal, upper, direct, border, table, sums)


def assemble(total: Blocks, slots: jax.Array, size: int) -> jax.Array:
    """Returns the symmetric matrix, with the dense columns at `slots`."""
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
