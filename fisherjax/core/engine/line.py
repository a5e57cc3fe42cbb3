"""A generic line through the parameters, along which checks compare values and derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from fisherjax.core.runtime.arrays import Array, namespace
from fisherjax.core.runtime.compiling import jit_if_traced

# The most that a scale may be, in multiples of the parameter's size. The second is for an
# information that is known not to be rounding error.
_CAP, UNCAPPED = 1e4, 1e9


class Line(NamedTuple):
    """The parameters `theta + t * direction`."""

    theta: Array
    consts: Sequence[Array]
    scale: Array  # of each parameter: about the standard error from one observation

    @property
    def direction(self) -> jax.Array:
        """Fixed, but with no relation between its entries that a model could share."""
        rng, p = np.random.default_rng(0), self.theta.size
        generic = rng.choice([-1, 1], p) * rng.uniform(0.5, 1, p) / np.sqrt(p)
        return self.scale * generic.astype(self.theta.dtype)


@jit_if_traced()
def natural_scale(theta: Array, information: Array, most: float = _CAP) -> Array:
    """Returns each parameter's scale, from its `information` in one observation.

    It is at `most` that many times the parameter's size, in case the information is rounding error.
    """
    xp = namespace((theta, information))
    size, information = xp.maximum(xp.abs(theta), 1), xp.abs(information)
    known = information > 0
    scale = xp.minimum(xp.where(known, information, 1) ** -0.5, most * size)
    return xp.where(known, scale, size).astype(theta.dtype)
