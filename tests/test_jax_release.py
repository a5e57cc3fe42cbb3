"""A program that jaxlib 0.10.2 compiles wrongly on a CPU (JAX issue 39103)."""

import jax
import jax.numpy as jnp
from oracle import close


def test_a_vmapped_sum_of_squares(rng):
    M, rows = rng.normal(size=(3, 3)), rng.normal(size=(40_001, 3))
    optimised = {"xla_backend_optimization_level": 3}
    got = jax.jit(jax.vmap(lambda row: jnp.sum((M @ row) ** 2)), compiler_options=optimised)(rows)
    close(got, ((rows @ M.T) ** 2).sum(axis=1))
