"""Loops that run in Python on NumPy values, and in XLA on traced ones.

So an optimiser is written once, and a direct call compiles nothing but the likelihood.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from fisherjax.core.runtime.arrays import Array, Flag, PyTree, is_traced
from fisherjax.core.runtime.settings import lenient

_FEW_LEAVES = 10


def loop[State](
    going: Callable[[State], Flag | bool], advance: Callable[[State], State], state: State
) -> State:
    if is_traced(state):
        return jax.lax.while_loop(going, lambda old: _typed_like(advance(old), old), state)
    while going(state):
        state = advance(state)
    return state


def when[State](condition: Flag | bool, compute: Callable[[], State], otherwise: State) -> State:
    """Returns `compute()` or `otherwise`. Under `vmap`, it is skipped if no item needs it."""
    if not is_traced(condition):
        return compute() if condition else otherwise
    otherwise = jax.tree.map(jnp.asarray, otherwise)
    found = jax.lax.cond(
        _in_any_item(condition), lambda: _typed_like(compute(), otherwise), lambda: otherwise
    )
    return either(condition, found, otherwise)


def briefly_when[State](condition: Any, compute: Callable[[], State], otherwise: State) -> State:
    """Returns `when`, for work that takes XLA less time than a branch does, and NumPy more."""
    return (
        either(condition, compute(), otherwise)
        if is_traced(condition)
        else when(condition, compute, otherwise)
    )


def each[State](f: Callable[[Any], State], items: Array) -> State:
    """Returns `f` of every entry along the first axis of `items`, stacked. It is traced once."""
    if is_traced(items):
        return jax.lax.map(f, items)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(f, items))


def _typed_like[State](new: State, old: State) -> State:
    """Returns `new` in the types of `old`, so that no count widens single precision."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new, old)


@custom_vmap
def _in_any_item(condition: jax.Array) -> jax.Array:
    return condition.any()


_in_any_item.def_vmap(lambda size, axes, condition: (_in_any_item(condition), False))


def equal_groups(count: int, most: int) -> tuple[int, int]:
    """Returns the number and size of equal groups for `count` items. One size compiles once."""
    groups = -(-count // max(1, most))
    return groups, -(-count // groups)


def map_groups[State](
    f: Callable[[jax.Array], State], count: int, most: int, axis: int = 0
) -> State:
    """Returns `f(indices)`, with items on `axis`, for `most` of `count` items at a time."""
    groups, size = equal_groups(count, most)
    index = jnp.minimum(jnp.arange(groups * size), count - 1).reshape(groups, size)
    found = jax.lax.map(lambda i: jax.tree.map(lambda v: jnp.moveaxis(v, axis, 0), f(i)), index)
    return jax.tree.map(
        lambda v: jnp.moveaxis(v.reshape(groups * size, *v.shape[2:])[:count], 0, axis), found
    )


def in_groups[State](f: Callable[..., State], most: int) -> Callable[..., State]:
    """Returns `f`, whose `vmap` runs `most` items at a time, so a slow one holds up few."""
    grouped = custom_vmap(f)

    @grouped.def_vmap
    @lenient
    def _(size: int, batched: PyTree, *arguments: PyTree) -> PyTree:
        def item(i: jax.Array) -> State:
            return f(*jax.tree.map(lambda b, v: v[i] if b else v, tuple(batched), arguments))

        found = map_groups(jax.vmap(item), size, most)
        return found, jax.tree.map(lambda _: True, found)

    return grouped


def either[State](condition: Flag | bool, a: State, b: State) -> State:
    """Returns `a` if `condition` holds, and else `b`."""
    if not is_traced(condition):
        return a if condition else b
    if len(jax.tree.leaves(a)) <= _FEW_LEAVES:
        return jax.tree.map(partial(jnp.where, condition), a, b)
    # XLA would compile a kernel for each leaf of a `where`, and for a branch it only copies.
    kinds = jax.tree.map(jnp.result_type, a, b)
    a, b = (jax.tree.map(jnp.asarray, side, kinds) for side in (a, b))
    return jax.lax.cond(condition, lambda: a, lambda: b)
