"""The expected information of each row alone, at many parameters: what a design search compares.

One compiled loop serves any number of rows and of parameter vectors, in tiles of a fixed shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.rows import Rows
from fisherjax.core.linalg.inverse import square_root
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.tracing.modes import REFUSALS_OF_JAX
from fisherjax.errors import DerivativeError, is_own_assertion
from fisherjax.information.expectation.base import Expectation
from fisherjax.information.expectation.job import Point, RowInformation, SeamPass
from fisherjax.information.expectation.monte_carlo.draws import Simulation

_NUMBERS = 1 << 16  # in the result of one call
_TILES = 256  # at most, in one call
_ROWS, _FEW_ROWS = 64, 16  # in a tile


class Roots(NamedTuple):
    """The information of a row is AᵀA. All have the leading axes (parameter vectors, rows)."""

    A: np.ndarray  # (..., rank, p)
    refused: np.ndarray
    doubtful: np.ndarray


@dataclass(frozen=True)
class _Tile:
    """The terms of `rows` rows at one theta."""

    job: SeamPass | Simulation
    rows: int

    def __call__(self, theta: jax.Array, fixed: PyTree, data: Sequence[Array]) -> RowInformation:
        closed_over, extra = fixed  # and theta is its own `Problem.anchor`
        return self.job.each_row(Point(theta, [*closed_over, theta], data, self.rows), extra)

    def slope(
        self, theta: jax.Array, fixed: PyTree, data: Sequence[Array], U: Any, shares: Any
    ) -> list[jax.Array]:
        """Returns the gradient in `data` of Σ share uᵀ I u, over the columns u of U."""

        def sensitivity(data: Sequence[Array]) -> jax.Array:
            J, F, *_ = self(theta, fixed, data)
            left = right = J @ U
            if F is not None:
                left = left.reshape(*F.shape[:3], -1)
                right = F @ left
            return jnp.sum(left * right * shares)

        return jax.grad(sensitivity)(data)


@jit(0, 1)
def _run(tile: _Tile, slope: bool, count: Any, fixed: PyTree, tiles: PyTree) -> PyTree:
    """Returns the results of the first `count` of `tiles`, and zeros for the rest."""
    each = jax.jit(tile.slope if slope else tile.__call__)  # so that it is traced once

    def one(i: Any) -> PyTree:
        theta, *rest = jax.tree.map(lambda v: v[i], tiles)
        return each(theta, fixed, *rest)

    def step(i: jax.Array, found: PyTree) -> PyTree:
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), found, one(i))

    shapes = jax.eval_shape(one, count)
    start = jax.tree.map(lambda v: jnp.zeros((len(tiles[0]), *v.shape), v.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, start)


@lru_cache
def _without_slope(tile: _Tile) -> list[bool]:
    """Returns a place to remember that JAX has no derivative in the rows."""
    return []


class Rowwise:
    """A model, traced for rows like its given ones. For a joint model, a row is a data set.

    Its methods take `leaves`: the numeric ones of `given.data`, with any number of rows.
    """

    def __init__(self, expectation: Expectation, many: bool) -> None:
        """With `many`, there are many parameter vectors, and often few rows for each."""
        given, body, job = expectation.given, expectation.body, expectation.per_row
        self._expectation, self._labels = expectation, expectation.rows.labels
        self.simulated, self.costly = not expectation.is_exact, expectation.is_costly
        self.is_traced = is_traced(body.consts)
        numeric = [given.data.labels[i] for i in given.data.numeric]
        self._read = [numeric.index(label) for label in self._labels]
        self._fixed = jax.device_put((body.closed_over, expectation.extra))
        most = 1 if self.simulated else job.chunk_rows(alone=True)
        self._tile = _Tile(job, min(_FEW_ROWS if many or self.costly else _ROWS, most))
        p, size = given.theta.size, job.seam.size
        self.rank = int(np.clip(size, 1, p))  # or less
        self._capacity = int(np.clip(_NUMBERS // (self._tile.rows * p * max(size, 1)), 1, _TILES))

    def roots(self, thetas: np.ndarray, leaves: list[np.ndarray]) -> Roots:
        J, F, refused, doubtful = self._map(False, thetas, leaves)
        batch, p = J.shape[:2], J.shape[-1]
        if F is not None and J.size:
            finite = np.isfinite(F).all(axis=(2, 3, 4), keepdims=True)
            root = square_root(np.where(finite, F, 0), float(np.finfo(F.dtype).eps))
            J = (np.where(finite, root, np.nan) @ J.reshape(*F.shape[:4], p)).reshape(J.shape)
        refused |= ~np.isfinite(np.einsum("knrp,knrp->kn", J, J))
        if J.shape[2] > p:
            J = np.linalg.qr(J, mode="r")
        return Roots(J if J.size else np.zeros((*batch, 1, p)), refused, doubtful)

    def slopes(
        self, thetas: np.ndarray, leaves: list[np.ndarray], U: np.ndarray, shares: np.ndarray
    ) -> list[np.ndarray] | None:
        """Returns the gradient in `leaves` of `_Tile.slope` over all thetas, if it has one."""
        if self.simulated or _without_slope(self._tile):
            return None
        try:
            found = self._map(True, thetas, leaves, U, shares)
        except (*REFUSALS_OF_JAX, DerivativeError) as error:
            if self._expectation.whole.likelihood.has_all_derivatives or is_own_assertion(error):
                raise
            _without_slope(self._tile).append(True)
            return None
        by_leaf = dict(zip(self._read, found, strict=True))
        return [by_leaf[i].sum(0) if i in by_leaf else 0 * leaf for i, leaf in enumerate(leaves)]

    def cancelled(self, theta: np.ndarray, leaves: list[np.ndarray]) -> np.ndarray:
        """Returns which parameters cancel out in these rows, after the checks of `expected`."""
        leaves = [leaf[:1] for leaf in leaves] if self._expectation.given.joint else leaves
        A, _, doubtful = (v[0] for v in self.roots(theta[None], leaves))
        matrix, flags = np.einsum("nra,nrb->ab", A, A), Flags(doubtful=doubtful.any())
        rows = Rows([leaves[i] for i in self._read], None, len(A), self._labels)
        checked = self._expectation.verified(theta, rows, matrix, flags)
        return (np.diagonal(checked) == 0) & (np.diagonal(matrix) > 0)

    def _map(self, slope: bool, thetas: np.ndarray, leaves: list[Any], *more: np.ndarray) -> Any:
        """Returns the tiles' results, with leading axes (thetas, rows). `more` go with `thetas`."""
        n, rows, capacity = len(leaves[0]), self._tile.rows, self._capacity
        blocks = -(-n // rows)
        count, results = len(thetas) * blocks, []

        def padded(used: np.ndarray) -> np.ndarray:
            whole = np.empty((capacity, *used.shape[1:]), used.dtype)
            whole[: len(used)] = used
            return whole

        for first in range(0, count, capacity):
            draw, block = np.divmod(np.arange(first, min(first + capacity, count)), blocks)
            index = np.minimum(rows * block[:, None] + np.arange(rows), n - 1)
            data = [padded(leaves[i].take(index, axis=0)) for i in self._read]
            tiles = padded(thetas[draw]), data, *(padded(v[draw]) for v in more)
            results.append(_run(self._tile, slope, np.int64(len(draw)), self._fixed, tiles))

        def joined(*parts: jax.Array) -> np.ndarray:
            used = [np.asarray(part)[: count - i * capacity] for i, part in enumerate(parts)]
            shape = (len(thetas), blocks * rows, *used[0].shape[2:])
            return np.concatenate(used).reshape(shape)[:, :n]

        return jax.tree.map(joined, *results)
