"""Where an experiment can be run. A point is a vector: its coordinates, or its candidate's row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import jax
import narwhals as nw
import numpy as np

from fisherjax.core.inputs.data import Data, read
from fisherjax.core.inputs.frames import Unusable, as_arrays
from fisherjax.core.inputs.parameters import Layout, ravel, split
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.errors import DesignError, listing


@dataclass(frozen=True, eq=False)
class BoxSpace:
    """The points between two ends, from `box`."""

    lo: np.ndarray
    hi: np.ndarray
    layout: Layout

    @cached_property
    def free(self) -> np.ndarray:
        """The coordinates that have room to move."""
        return np.flatnonzero(self.hi > self.lo)

    @cached_property
    def width(self) -> np.ndarray:
        return np.where(self.hi > self.lo, self.hi - self.lo, 1)

    @cached_property
    def data(self) -> Data:
        return read(None, self.x(self.lo[None]))

    def leaves(self, points: np.ndarray) -> list[np.ndarray]:
        return split(points, [shape for shape in self.layout.shapes if shape is not None])

    def x(self, points: np.ndarray) -> PyTree:
        return self.layout.holding(self.leaves(points))

    def describe(self, point: np.ndarray) -> str:
        pairs = zip(self.layout.names, point, strict=True)
        return listing([f"{name} = {value:.8g}" for name, value in pairs], 12)

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Returns random points, with a share of their coordinates at and near the `anchors`."""
        size = (*shape, len(self.lo))
        anchor = np.choose(rng.integers(3, size=size), self.anchors)
        uniform, kind = self.lo + (self.hi - self.lo) * rng.random(size), rng.random(size)
        near = anchor + (uniform - anchor) * 10 ** (-4 * rng.random(size))
        return self.clip(np.select([kind < 0.15, kind < 0.45], [anchor, near], uniform))

    @cached_property
    def anchors(self) -> np.ndarray:
        """The ends, and 0 or else the centre. Models often change fastest near them."""
        inside = (self.lo < 0) & (self.hi > 0)
        return np.stack([self.lo, np.where(inside, 0, (self.lo + self.hi) / 2), self.hi])

    def clip(self, points: np.ndarray) -> np.ndarray:
        return np.clip(points, self.lo, self.hi)

    def snapped(self, points: np.ndarray, share: float) -> np.ndarray:
        """Returns `points`, with each coordinate within `share` of the width of an anchor on it."""
        for anchor in self.anchors:
            points = np.where(abs(points - anchor) < share * self.width, anchor, points)
        return points

    def grid(self, most: int) -> np.ndarray:
        """Returns about `most` points that cover the box, the same ones every time."""
        d, rng = max(len(self.free), 1), np.random.default_rng(0)
        count = min(int(most ** (1 / d) + 1e-9), 2001 if d == 1 else 101)
        count -= count > 2 and count % 2 == 0  # so that the centre is a level
        if count > 1:
            steps: np.ndarray = np.array(list(product(np.linspace(0, 1, count), repeat=d)))
        else:
            steps = rng.integers(2, size=(most // 2, d))
        unit = np.zeros((len(steps), len(self.lo)))
        unit[:, self.free] = steps[:, : len(self.free)]
        parts = [(1 - unit) * self.lo + unit * self.hi]
        if d == 1:
            for anchor in self.anchors:
                offsets = np.logspace(-9 if 0 in anchor[self.free] else -5, -1, count // 16 + 8)
                parts.append(anchor + np.outer([0, *offsets, *-offsets], self.hi - self.lo))
        else:
            parts.append(self.draw(rng, most // 4))
            levels = rng.integers(3, size=(most // 4 * (count < 3), len(self.lo)))
            parts.append(np.choose(levels, self.anchors))
        return np.unique(self.clip(np.concatenate(parts)), axis=0)


@dataclass(frozen=True, eq=False)
class Candidates:
    given: PyTree
    data: Data

    def leaves(self, points: np.ndarray) -> list[np.ndarray]:
        return [leaf.take(points[..., 0], axis=0) for leaf in self.columns]

    @cached_property
    def columns(self) -> list[np.ndarray]:
        return list(map(np.asarray, self.data.arrays))

    def x(self, points: np.ndarray) -> PyTree:
        """Returns these rows. A data frame stays one, with the columns that no model reads."""

        def rows(leaf: Any) -> Any:
            frame = nw.from_native(leaf, pass_through=True)
            if isinstance(frame, nw.DataFrame):
                return frame[points[:, 0]].to_native()
            array = as_arrays(leaf)
            return np.asarray(array if hasattr(array, "shape") else leaf)[points[:, 0]]

        def is_list_of_rows(node: Any) -> bool:
            return type(node) is list and isinstance(as_arrays(node), np.ndarray | Unusable)

        return jax.tree.map(rows, self.given, is_leaf=is_list_of_rows)

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.integers(len(self.columns[0]), size=(*shape, 1))


type Space = BoxSpace | Candidates


def box(lo: PyTree, hi: PyTree) -> BoxSpace:
    """Every point from `lo` to `hi`, ends included.

    Args:
        lo: Shaped like one row of `x`: a number, an array, or a pytree of them.
        hi: Likewise. Where it equals `lo`, that coordinate is held, as an intercept's 1 is.
    """
    try:
        ends = jax.tree.map(
            lambda a, b: np.array(np.broadcast_arrays(a, b), float), as_arrays(lo), as_arrays(hi)
        )
    except (TypeError, ValueError) as error:
        raise DesignError(
            "The ends of a box must be plain real numbers, both shaped like one row of x. For "
            "levels or labels, pass candidates in place of a box."
        ) from error
    if not sum(end.size for end in jax.tree.leaves(ends)):
        raise DesignError("The box has no coordinates. Pass ends such as box(0, 1).")
    lo, layout = ravel(jax.tree.map(lambda end: end[0], ends), np.dtype(float), "x")
    hi, _ = ravel(jax.tree.map(lambda end: end[1], ends), np.dtype(float), "x")
    if len(bad := np.flatnonzero(~((lo <= hi) & np.isfinite(lo) & np.isfinite(hi)))):
        faults = [f"{layout.names[i]} runs from {lo[i]:g} to {hi[i]:g}" for i in bad]
        raise DesignError(f"A box needs finite ends with lo <= hi, but {listing(faults)}.")
    return BoxSpace(np.asarray(lo), np.asarray(hi), layout)


def coordinates(space: Space, points: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Returns the names of the numbers in a row of x, and their values at these points."""
    leaves, labels = space.leaves(points), [space.data.labels[i] for i in space.data.numeric]
    layout = Layout(None, tuple(labels), tuple(leaf.shape[1:] for leaf in leaves), ())
    values = np.hstack([leaf.reshape(len(points), -1).real.astype(float) for leaf in leaves])
    return [name.removeprefix("x.") for name in layout.names], values


def equal_blocks(count: int, size: int) -> np.ndarray:
    """Returns `range(count)` in rows of `size`. The last repeats its end, so one shape compiles."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def as_space(space: BoxSpace | PyTree) -> Space:
    if isinstance(space, BoxSpace):
        return space
    if is_traced(space):
        raise DesignError("The search for a design runs outside jit, vmap and grad.")
    data = read(None, space)
    if not data.numeric or any(not leaf.shape for leaf in data.leaves):
        raise DesignError(
            "The space is fj.design.box(lo, hi), or candidates shaped like x, with numbers on a "
            "leading axis. A pair such as (0, 1) is neither."
        )
    data.count_rows()
    return Candidates(space, data)
