"""A limit on XLA's fusion, which on a CPU computes a cheap value again for each of its uses."""

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.devices import on_cpu


def computed_once[Tree](values: Tree, counter: jax.Array | int | None = None) -> Tree:
    """Returns the same values, behind a branch on a `counter` that is never negative.

    XLA does not fuse across a branch. On a GPU, one would make the host wait for each chunk.
    """
    if not on_cpu():
        return values
    if counter is None:
        counter = jax.lax.optimization_barrier(jnp.zeros((), int))
    return jax.lax.cond(
        counter >= 0, lambda v: v, lambda v: jax.tree.map(jnp.zeros_like, v), values
    )
