"""Random keys of any kind, as two words that a traced function can take as data."""

import jax
import numpy as np

from fisherjax.errors import ModelError


def key_bits(key: jax.Array) -> jax.Array:
    try:
        return jax.random.bits(key, (2,), np.uint32)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"key must be one key such as jax.random.key(0), but got {key!r}."
        ) from error


def as_key(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def split_key(key: jax.Array, count: int) -> jax.Array:
    return jax.random.split(as_key(key_bits(key)), count)
