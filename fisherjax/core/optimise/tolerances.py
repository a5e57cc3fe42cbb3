"""Tolerances that several parts of the search share. Each of the others stands with its user.

A name that ends in `_POWER` is an exponent of epsilon, so that it suits both precisions.
"""

import numpy as np

from fisherjax.core.optimise.objective import Effort, Expansion, observation_size
from fisherjax.core.runtime.arrays import Array

DECREMENT_POWER = 0.45  # the decrement that a converged search may leave, in observations
SUM_POWER = 0.75  # the rounding error of a long sum, as a share of the sizes of its terms
NULL_POWER = 0.75  # the curvature, on a unit diagonal, that is lost in the rounding of a Hessian
DEFINITE_POWER = 0.5  # the eigenvalue, on a unit diagonal, whose sign and size can be relied on
SUFFICIENT_DECREASE = 1e-4  # the share of its predicted gain that a step must achieve (Armijo)
MARGIN = 10  # by which a difference of values must exceed their error, to count as real
SAFETY = 100  # by which the true error of a gain, a gradient or an eigenvalue may exceed its guess


def epsilon(like: Array) -> float:
    """Returns the machine epsilon of `like`, as a Python float, which never widens float32."""
    return float(np.finfo(like.dtype).eps)


def negligible(here: Expansion, effort: Effort) -> Array:
    """Returns a change in the value that may be left when a search stops, and so shows nothing."""
    eps, unit = epsilon(here.gradient), observation_size(here, effort)
    left = eps**DECREMENT_POWER * unit + eps**SUM_POWER * here.magnitude
    return left + here.rounding + effort.noise


def is_unbounded(theta: Array, here: Expansion) -> Array:
    """Returns whether the value is so low that the function is taken to have no minimum."""
    return here.value < -(epsilon(theta) ** -2)
