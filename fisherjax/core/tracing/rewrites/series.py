"""Power series that the stand-ins for JAX's special functions share."""

from functools import reduce

import jax.numpy as jnp
from jax import Array

_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156


def polynomial(z: Array, *coefficients: float) -> Array:
    """Returns the polynomial with these coefficients, the constant first, by Horner's rule."""
    return reduce(lambda total, c: c + total * z, reversed(coefficients), jnp.zeros_like(z))


def stirling(z: Array) -> Array:
    """Returns the remainder of Stirling's formula for log Γ(z), where z is 10 or more."""
    return polynomial((1 / z) ** 2, *_STIRLING) / z
