"""Programs of the kinds that jaxlib 0.10.2 and 0.11 compile wrongly on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from oracle import close


def test_a_vmapped_sum_of_squares(rng):
    M, rows = rng.normal(size=(5, 5)), rng.normal(size=(40_001, 5))
    got = jax.jit(jax.vmap(lambda row: jnp.sum((M @ row) ** 2)))(rows)
    close(got, ((rows @ M.T) ** 2).sum(axis=1))


def test_a_product_with_a_vector_that_is_padded_inside_jit(rng):
    X, v = rng.normal(size=(40_001, 64)), rng.normal(size=60)
    got = jax.jit(lambda X, v: X.T @ (X @ jnp.pad(v, (0, 4))))(X, v)
    close(got, X.T @ (X @ np.pad(v, (0, 4))))
