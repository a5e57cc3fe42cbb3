"""The expected information of each row alone, at many parameters: what a design search compares.

One compiled loop serves any number of rows and of parameter vectors, in tiles of a fixed shape.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.fold import fold
from fisherjax.core.engine.passes import Arguments, Columns, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.linalg.inverse import square_root
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.verify.verdict import checked_matrix
from fisherjax.errors import DerivativeError
from fisherjax.information.expectation.closed_form import bind_gaussian
from fisherjax.information.expectation.job import Point, RowInformation, SeamPass
from fisherjax.information.expectation.monte_carlo.draws import Simulation
from fisherjax.information.expectation.monte_carlo.simulation import bind_simulation, simulate
from fisherjax.information.expectation.quadrature.integral import (
    Integral,
    bind_integral,
    checked_integral,
)
from fisherjax.information.expectation.quadrature.integrand import bind_support
from fisherjax.information.given import Given
from fisherjax.models.gaussian import Gaussian
from fisherjax.models.model import Model

_NUMBERS = 1 << 16  # in the result of one call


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

    def __call__(self, theta: jax.Array, fixed: PyTree, data: list[Any]) -> RowInformation:
        consts, own = [*fixed[0], theta], len(self.job.likelihood.data)  # see `unstopped`
        if isinstance(self.job, SeamPass):
            return self.job.each_row(Point(theta, consts, data, self.rows))
        # Every row gets the same random numbers, so that their differences are not noise.
        rows = Columns(data[:own], None), data[own:]
        totals = fold(self.job, (Arguments(theta, consts), fixed[1]), rows, 1)
        refused = totals.flags.refused | totals.moving
        J, F = jnp.eye(theta.size)[None], totals.matrix[None, None]
        return RowInformation(J, F, refused[None], totals.flags.doubtful[None])

    def slope(self, theta: Any, fixed: PyTree, data: list[Any], U: Any, shares: Any) -> Any:
        """The gradient in `data` of Σ share uᵀ I u, over the columns u of U."""

        def sensitivity(data: list[Any]) -> jax.Array:
            J, F, *_ = self(theta, fixed, data)
            left = right = J @ U
            if F is not None:
                left = left.reshape(*F.shape[:3], -1)
                right = F @ left
            return jnp.sum(left * right * shares)

        return jax.grad(sensitivity)(data)


@jit(0, 1)
def _run(tile: _Tile, slope: bool, count: Any, fixed: PyTree, tiles: PyTree) -> PyTree:
    """For the first `count` of `tiles`."""
    each = jax.jit(tile.slope if slope else tile.__call__)  # so that it is traced once

    def one(i: Any) -> PyTree:
        theta, *rest = jax.tree.map(lambda v: v[i], tiles)
        return each(theta, fixed, *rest)

    def step(i: jax.Array, found: PyTree) -> PyTree:
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), found, one(i))

    shapes = jax.eval_shape(one, count)
    start = jax.tree.map(lambda v: jnp.zeros((len(tiles[0]), *v.shape), v.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, start)


@lru_cache(maxsize=128)
def _without_slope(tile: _Tile) -> list[bool]:
    """A place to remember that JAX has no derivative in the rows."""
    return []


class Rowwise:
    """A model, traced for rows like those of `given`. For a joint model, a row is a data set.

    Its methods take `leaves`: the numeric ones of `given.data`, with any number of rows.
    """

    def __init__(self, model: Model, given: Given, many: bool, key: Any, draws: int | None) -> None:
        """With `many`, there are many parameter vectors, and often few rows for each."""
        self._model, self._given, self._simulation = model, given, (key, draws)
        self._job: SeamPass | Simulation
        extra, labels = None, []
        if isinstance(model, Gaussian):
            self._whole, self._job = bind_gaussian(model, given)
            self._body = self._whole
        elif bound := bind_support(model, given):
            self._whole, (self._body, self._job) = bound[0], bind_integral(*bound)
        else:
            found = bind_simulation(model, given, key, draws)
            self._whole, self._body, sampler, self._job, bits = found
            extra, labels = (sampler.consts, bits), list(sampler.labels)
        self.simulated = isinstance(self._job, Simulation)
        numeric = [given.data.labels[i] for i in given.data.numeric]
        self._read = [numeric.index(label) for label in (*self._body.labels, *labels)]
        self.is_traced = is_traced(self._body.consts)
        self._fixed = jax.device_put((self._body.consts[:-1], extra))
        loops = isinstance(self._job, Integral) and self._job.integrand.iterates
        self.costly = (
            loops or self.simulated or any(op.work for op in self._whole.likelihood.program.ops)
        )
        most = 1 if self.simulated else self._job.chunk_rows(alone=True)
        rows = min(16 if many or self.costly else 64, most)
        self._tile = _Tile(self._job, rows)
        p, size = given.theta.size, self._job.seam.size
        self.rank = int(np.clip(size, 1, p))  # or less
        self._capacity = int(np.clip(_NUMBERS // (rows * p * max(size, 1)), 1, 256))

    def roots(self, thetas: np.ndarray, leaves: list[Any]) -> Roots:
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
        self, thetas: np.ndarray, leaves: list[Any], U: np.ndarray, shares: np.ndarray
    ) -> list[np.ndarray] | None:
        """The gradient in `leaves` of `_Tile.slope`'s sum over thetas, or None if it has none."""
        if self.simulated or _without_slope(self._tile):
            return None
        try:
            found = self._map(True, thetas, leaves, U, shares)
        except (TypeError, ValueError, NotImplementedError, AssertionError, DerivativeError):
            _without_slope(self._tile).append(True)
            return None
        by_leaf = dict(zip(self._read, found, strict=True))
        return [by_leaf[i].sum(0) if i in by_leaf else 0 * leaf for i, leaf in enumerate(leaves)]

    def cancelled(self, theta: np.ndarray, leaves: list[Any]) -> np.ndarray:
        """Put these rows through the checks of `expected`. Which parameters cancel out in them?"""
        given = self._given
        leaves = [leaf[:1] for leaf in leaves] if given.joint else leaves
        A, _, doubtful = (v[0] for v in self.roots(theta[None], leaves))
        matrix, flags = np.einsum("nra,nrb->ab", A, A), Flags(doubtful=doubtful.any())

        def moved(problem: Problem) -> Problem:
            rows, consts = Columns([leaves[i] for i in self._read], None), problem.consts[:-1]
            return replace(problem, theta=theta, consts=[*consts, theta], rows=rows, n=len(A))

        if isinstance(self._job, Simulation):
            data = given.data.holding([leaf[0] for leaf in leaves] if given.joint else leaves)
            given = replace(given, theta=theta, data=data, n=len(A))
            checked = simulate(self._model, given, *self._simulation).matrix
        elif isinstance(self._job, Integral):
            whole, body, nearby = moved(self._whole), moved(self._body), not self._model.normalized
            checked = checked_integral(whole, body, self._job, matrix, flags, nearby)
        else:
            checked = checked_matrix(moved(self._body), 1, matrix, flags)
        return (np.diagonal(checked) == 0) & (np.diagonal(matrix) > 0)

    def _map(self, slope: bool, thetas: np.ndarray, leaves: list[Any], *more: np.ndarray) -> Any:
        """The results of a tile, with the leading axes (thetas, rows). `more` go with `thetas`."""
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
