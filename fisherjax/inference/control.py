"""Loops that run in Python on NumPy values, and in XLA on traced ones.

So an optimiser is written once, and a direct call compiles nothing but the likelihood.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fisherjax.arrays import is_traced

State = TypeVar("State")


def loop(going: Callable[[State], Any], advance: Callable[[State], State], state: State) -> State:
    if is_traced(state):
        return jax.lax.while_loop(going, advance, state)
    while going(state):
        state = advance(state)
    return state


def when(condition: Any, compute: Callable[[], State], otherwise: State) -> State:
    """Unlike a `cond`, this skips the work under `vmap` too, if no item needs it."""
    state = condition, otherwise
    return loop(lambda s: s[0], lambda s: (s[0] & False, compute()), state)[1]


def either(condition: Any, a: State, b: State) -> State:
    if is_traced(condition):
        return jax.tree.map(partial(jnp.where, condition), a, b)
    return a if condition else b
