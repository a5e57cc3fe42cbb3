"""Parameters that are not known yet: draws from a prior, and how a design is judged over them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fisherjax.core.inputs.data import read_weights
from fisherjax.core.inputs.frames import as_arrays
from fisherjax.core.inputs.parameters import Layout, ravel
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.precision import working_dtype
from fisherjax.errors import DesignError, ParameterError, listing


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of the parameters, from `average` or `worst_case`."""

    thetas: np.ndarray  # (draws, p)
    layout: Layout
    weights: np.ndarray  # which sum to 1
    worst: bool = False
    single: bool = False  # whether these are plain parameters, so that results have no batch axis

    def params(self, k: int) -> PyTree:
        return self.layout.unravel(self.thetas[k])


def average(draws: PyTree, weights: Any = None) -> Draws:
    """In place of `params`: minimise the mean loss over these draws.

    Args:
        draws: A pytree like `params`, with draws on a new leading axis of every array.
        weights: One for each draw, such as those of a quadrature rule. They need not sum to 1.
    """
    thetas, layout = _stacked(draws)
    weights = np.ones(len(thetas)) if weights is None else read_weights(weights, len(thetas))
    if is_traced(weights) or not weights.sum() > 0:
        raise DesignError("The weights of the draws must be plain numbers, and not all 0.")
    weights = np.asarray(weights, float)
    return Draws(thetas[weights > 0], layout, weights[weights > 0] / weights.sum())


def worst_case(draws: PyTree) -> Draws:
    """In place of `params`: maximise the least efficiency, against each draw's own optimum.

    Args:
        draws: A pytree like `params`, with draws on a new leading axis of every array.
    """
    thetas, layout = _stacked(draws)
    return Draws(thetas, layout, np.full(len(thetas), 1 / len(thetas)), worst=True)


def as_draws(params: PyTree) -> Draws:
    if isinstance(params, Draws):
        return params
    theta, layout = ravel(_untraced(params), working_dtype(None))
    return Draws(np.asarray(theta)[None], layout, np.ones(1), single=True)


def _untraced(params: PyTree) -> PyTree:
    if is_traced(params):
        raise DesignError(
            "The search for a design runs outside jit, vmap and grad. Inside them, use a loss such "
            "as fj.design.D(fj.expected(model, params, x))."
        )
    return params


def _stacked(draws: PyTree) -> tuple[np.ndarray, Layout]:
    flat, whole = ravel(_untraced(as_arrays(draws, numbers_only=True)), working_dtype(None))
    pairs = zip(whole.labels, whole.shapes, strict=True)
    shapes = {label: shape for label, shape in pairs if shape is not None}
    if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
        raise ParameterError(
            "Every array needs the same number of draws on its leading axis, but the shapes are "
            f"{listing([f'{label} {shape}' for label, shape in shapes.items()])}. Stack the draws, "
            "and repeat a value that is the same in all of them."
        )
    count = next(iter(shapes.values()))[0]
    leaves = np.split(np.asarray(flat), np.cumsum(whole.sizes)[:-1])
    thetas = np.hstack([leaf.reshape(count, -1) for leaf in leaves])
    if len(bad := np.flatnonzero(~np.isfinite(thetas).all(axis=1))):
        raise ParameterError(f"Draw {listing(bad)} is not finite. Leave it out.", bad)
    one = tuple(None if shape is None else shape[1:] for shape in whole.shapes)
    return thetas, Layout(whole.treedef, whole.labels, one, whole.static)
