"""Shortest paths: the polynomial curve of least energy, of a degree that grows as needed."""

from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fisherjax.core.linalg.inverse import diagonal
from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.minimise import minimise
from fisherjax.core.optimise.objective import Effort, Expansion, Objective
from fisherjax.core.optimise.outcome import Status, failure_at
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import FitError, ParameterError
from fisherjax.geometry.metric import Field, metric, two_points
from fisherjax.geometry.volumes import log_volume
from fisherjax.models.model import ModelLike

_PATH_POWER = 1.4  # of the tolerance: the energy is flat at its minimum, so the path needs more
_WIDE = 3  # a parameter whose ends differ by this factor is charted by its logarithm
_RIDGE, _TINY = 1e-9, 1e-150  # relative and absolute, so that a singular metric can be factored
_STALE = 0.2  # the relative change in the metric at which its second derivatives are taken again
_STEP = 1e-6  # of a difference, as a share of the distance over which the metric changes


@lenient
def distance(model: ModelLike, a: PyTree, b: PyTree, x: PyTree = None, **options: Any) -> float:
    """The Fisher–Rao distance: the length of the `geodesic`, in standard errors.

    The other arguments are those of `fj.expected`.
    """
    first, last, layout = two_points(a, b)
    g = metric(model, layout, x, options)
    if len(first) == 1 and first != last:  # there is one path, which may end on an edge
        return float(np.exp(log_volume(g, np.minimum(first, last), np.maximum(first, last))))
    return _shortest(g, first, last, 10 * g.tolerance).energy ** 0.5


@lenient
def geodesic(
    model: ModelLike, a: PyTree, b: PyTree, x: PyTree = None, *, points: int = 101, **options: Any
) -> PyTree:
    """The shortest path from `a` to `b`, with a leading axis of `points` at even steps.

    It is the one that is reached by shortening the straight line, which must lie in the model's
    domain. Where there are several geodesics, it need not be the shortest of all.
    """
    if not isinstance(points, Integral) or int(points) < 2:
        raise ParameterError(f"points must be a whole number of 2 or more, but got {points!r}.")
    first, last, layout = two_points(a, b)
    g = metric(model, layout, x, options)
    path = _shortest(g, first, last, g.tolerance**_PATH_POWER)
    thetas = path.at(np.linspace(0, 1, points))[0]
    thetas[[0, -1]] = first, last
    return layout.unravel(thetas)


class _Path(NamedTuple):
    """In a chart in which a parameter that spans decades is about its logarithm."""

    ends: np.ndarray  # (2, p), in the chart
    unit: np.ndarray  # theta = unit sinh u, or u where this is 0
    bends: np.ndarray  # (degree - 1, p)
    energy: float = np.inf

    def chart(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions and the velocities at times `t`."""
        (start, end), (shapes, slopes) = self.ends, _basis(t, len(self.bends))
        chord = end - start
        return start + t[:, None] * chord + shapes @ self.bends, chord + slopes @ self.bends

    def from_chart(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns theta, and its first two derivatives in u."""
        curved = self.unit > 0
        theta = np.where(curved, self.unit * np.sinh(u * curved), u)
        return theta, np.where(curved, self.unit * np.cosh(u * curved), 1), theta * curved

    def at(self, t: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.from_chart(self.chart(t)[0])


@cache
def _gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _basis(t: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns curves that vanish at both ends, and their slopes: Legendre's polynomials."""
    P, k = legendre.legvander(2 * t - 1, count + 1), np.arange(1, count + 1)
    return (P[:, 2:] - P[:, :-2]) / (4 * k + 2), P[:, 1:-1]


def _shortest(g: Field, a: np.ndarray, b: np.ndarray, tolerance: float) -> _Path:
    if not np.isfinite(np.stack([a, b])).all():
        raise ParameterError("The ends of a path must be finite.")
    least, most = np.sort(abs(np.array([a, b])), axis=0)
    unit = np.where((a * b > 0) & (most > _WIDE * least), least / 2, 0)
    ends = np.where(unit > 0, np.arcsinh([a, b] / np.where(unit > 0, unit, 1)), [a, b])
    path, energy = _Path(ends, unit, np.zeros((0, len(a)))), _Energy(g)
    with np.errstate(all="ignore"):
        for nodes in 16, 32, 64, 128, 256, 512:
            before, path = path.energy, _shortened(energy, path, nodes, tolerance)
            if abs(before - path.energy) <= tolerance * path.energy < np.inf:
                return path
    raise FitError(
        "The path between these points did not settle. It may run into an edge of the parameters' "
        "domain, or a point where the information is singular or infinite. Choose closer points, "
        "or parameters without bounds, such as logarithms."
    )


def _shortened(energy: "_Energy", path: _Path, nodes: int, tolerance: float) -> _Path:
    bends = np.pad(path.bends, ((0, nodes // 2 - len(path.bends)), (0, 0)))
    start = energy(path._replace(bends=bends), nodes)
    if start.failed and not len(path.bends):
        thetas = path.at(_gauss_legendre(nodes)[0])[0]
        bad = np.isfinite(energy.g(thetas)).all(axis=(1, 2)).argmin()
        energy.g.refuse(thetas[bad], "On the line between the points")
    if start.value == 0 or start.failed:
        return path._replace(energy=0.0 if start.value == 0 else np.inf)

    def expand(flat: Any) -> Expansion:
        moved = path._replace(bends=flat.reshape(bends.shape))
        return start if (moved.bends == bends).all() else energy(moved, nodes)

    free, size = np.full(bends.size, np.inf), np.asarray(start.value)
    steps = 300 if nodes < 100 else 30
    effort = Effort(steps, np.asarray(1.0), size, np.asarray(tolerance), tolerance**1.5 * size)
    found = minimise(Objective(expand), bends.ravel(), Box(-free, free), effort)
    reached = float(found.at.value) if found.status == Status.CONVERGED else np.inf
    return path._replace(bends=found.theta.reshape(bends.shape), energy=reached)


class _Energy:
    """∫ vᵀ G v dt, with its derivatives in a path's `bends`.

    The second derivatives of G only speed the search, so they are differences, kept while G stays.
    """

    def __init__(self, g: Field) -> None:
        self.g = g
        self._kept: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __call__(self, path: _Path, nodes: int) -> Expansion:
        t, w = _gauss_legendre(nodes)
        (u, v), (shapes, slopes) = path.chart(t), _basis(t, len(path.bends))
        G, dG = self._metric(path, u)
        if not np.isfinite(dG).all() or not np.isfinite(G).all():
            return failure_at(path.bends.ravel())
        Gv, dGv = np.einsum("qij,qj->qi", G, v), np.einsum("qijk,qj->qik", dG, v)
        value = w @ (Gv * v).sum(axis=1)
        gradient = 2 * (w * slopes.T) @ Gv + (w * shapes.T) @ np.einsum("qik,qi->qk", dGv, v)

        def block(left: np.ndarray, middle: np.ndarray, right: np.ndarray) -> np.ndarray:
            pairs = (w[:, None] * left)[:, :, None] * right[:, None]
            summed = np.tensordot(pairs, middle, (0, 0))
            return summed.transpose(0, 2, 1, 3).reshape(gradient.size, -1)

        bending = np.einsum("qijkl,qi,qj->qkl", self._second(path, t, u, G, dG), v, v)
        half = block(slopes, G, slopes) + 2 * block(slopes, dGv, shapes)
        half += block(shapes, bending / 2, shapes)
        return Expansion(value, gradient.ravel(), half + half.T, value)

    def _metric(self, path: _Path, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the metric in the chart, and its derivatives on a last axis."""
        theta, first, second = path.from_chart(u)
        F, dF = self.g.with_slopes(theta)
        G = F * first[:, :, None] * first[:, None]
        rates = (second / first)[:, :, None] * np.eye(u.shape[1])
        dG = dF * first[:, :, None, None] * first[:, None, :, None] * first[:, None, None]
        return G, dG + G[..., None] * (rates[:, :, None] + rates[:, None])

    def _second(self, path: _Path, t: np.ndarray, u: np.ndarray, G: Any, dG: Any) -> np.ndarray:
        p = u.shape[1]
        W = np.linalg.inv(np.linalg.cholesky(G + np.eye(p) * (_RIDGE * abs(G) + _TINY)))
        if self._kept:
            old, kept = (_resampled(self._kept[0], each, t) for each in self._kept[1:])
            if abs(W @ (old - G) @ W.mT).max() < _STALE:
                return kept
        rates = abs(W[:, None] @ np.moveaxis(dG, -1, 1) @ W[:, None].mT).max(axis=(2, 3))
        sizes = np.sqrt(np.abs(diagonal(G))) + _TINY
        length = np.linalg.norm(sizes * np.ptp(u, axis=0), axis=1, keepdims=True)
        steps = _STEP / np.maximum(rates, sizes / length)
        moved = self._metric(path, (u[:, None] + steps[..., None] * np.eye(p)).reshape(-1, p))[1]
        changes = moved.reshape(len(t), p, p, p, p) - dG[:, None]
        second = np.moveaxis(changes, 1, -1) / steps[:, None, None, None]
        self._kept = t, G, np.where(np.isfinite(second), second, 0)
        return self._kept[2]


def _resampled(old: np.ndarray, values: np.ndarray, new: np.ndarray) -> np.ndarray:
    shares = np.array([np.interp(new, old, unit) for unit in np.eye(len(old))])
    return np.tensordot(shares, values, (0, 0))
