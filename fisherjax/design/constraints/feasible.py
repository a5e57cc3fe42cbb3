"""The designs that lie in a box and meet a constraint, as seen from one of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fisherjax.design.constraints.constraint import Constraint

_MARGIN = 1e-13  # so that the user's own arithmetic agrees that the constraint holds
_TOUCHING = 1e-9  # a plane this close may be held
_RANK = 1e-10  # the least singular value of the held normals that is not rounding
_ON_FACE = 1e-11  # how far inside a held plane a design may stay
_ROUNDING = 1e-14  # a violation below this is not corrected if the constraint holds
_CONSISTENT = 1e-12  # a residual within this of 0 says that the inequalities contradict each other


class Face(NamedTuple):
    """The bounds and the entries of the constraint that are held at equality."""

    bounds: np.ndarray
    entries: np.ndarray
    normals: np.ndarray  # of those entries, as orthonormal rows

    @property
    def held(self) -> np.ndarray:
        return np.append(self.bounds, self.entries)

    def along(self, step: np.ndarray) -> np.ndarray:
        """Returns the part of `step` that stays on this face."""
        step = step * ~self.bounds
        return step - self.normals.T @ (self.normals @ step)


@dataclass(frozen=True)
class Region:
    """For a design as one vector. Distances and gradients are in units of `scale`."""

    lo: np.ndarray
    hi: np.ndarray
    scale: np.ndarray
    constraint: Constraint | None

    def _linear(self, v: np.ndarray, margin: float = _MARGIN) -> tuple[np.ndarray, np.ndarray]:
        """Returns inward unit normals, and the distance to each plane. Bounds come last."""
        assert self.constraint is not None
        values, J = self.constraint.linear(v)
        values = values - margin * (abs(J) @ abs(v))
        lengths, axes = np.linalg.norm(J := J * self.scale, axis=1), np.eye(len(v))
        distances = np.where(lengths > 0, values / lengths, np.inf)
        normals = np.vstack([J / np.where(lengths > 0, lengths, 1)[:, None], axes, -axes])
        below, above = (v - self.lo) / self.scale, (self.hi - v) / self.scale
        return normals, np.hstack([distances, below, above])

    def face(self, v: np.ndarray, gradient: np.ndarray) -> Face:
        """Returns the face on which a step against `gradient` would press."""
        if self.constraint is None:
            bounds = np.where(gradient > 0, v <= self.lo, v >= self.hi)
            return Face(bounds, np.zeros(0, bool), np.zeros((0, len(v))))
        normals, distances = self._linear(v)
        held = distances < _TOUCHING
        held[held] = _nnls(normals[held].T, gradient) > 0
        entries, below, above = np.split(held, [-2 * len(v), -len(v)])
        bounds = below | above
        _, sizes, basis = np.linalg.svd(normals[: len(entries)][entries] * ~bounds, False)
        return Face(bounds, entries, basis[sizes > _RANK])

    def nearest(self, v: np.ndarray, face: Face | None = None) -> np.ndarray | None:
        """Returns a feasible design near `v`, on `face` if the constraint curves away, or None."""
        if self.constraint is None:
            return np.clip(v, self.lo, self.hi)
        v, margin = np.clip(v, self.lo, self.hi), _MARGIN
        for turn in range(20):
            normals, distances = self._linear(v, margin)
            if face is not None and turn < 4:
                own = np.flatnonzero(face.entries & np.isfinite(distances[: len(face.entries)]))
                normals = np.vstack([normals, -normals[own]])
                distances = np.append(distances, _ON_FACE - distances[own])
            worst = -distances.min()
            if np.isnan(worst) or (worst <= _ROUNDING and self.constraint.holds(v)):
                break
            # Lawson and Hanson's shortest step that meets linear inequalities.
            near = distances < 1e3 * worst
            system = np.vstack([normals[near].T, -distances[near] / worst])
            target = np.eye(len(system))[-1]
            residual = system @ _nnls(system, target) - target
            if not (worst > 0 and residual[-1] < -_CONSISTENT):
                if not margin:
                    break
                face, margin = None, margin * (face is not None)
                continue
            v = np.clip(v - worst * residual[:-1] / residual[-1] * self.scale, self.lo, self.hi)
        # With no room to spare, round numbers may still meet it.
        options = v, np.clip(np.round(v, 11), self.lo, self.hi)
        return next(filter(self.constraint.holds, options), None)


def _nnls(A: np.ndarray, b: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls  # which is slow to import

    return nnls(A, b, maxiter=30 * A.shape[1])[0] if A.size else np.zeros(A.shape[1])
