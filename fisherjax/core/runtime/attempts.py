"""A first attempt without what is seldom needed, so that only a second one has to compile that.

A shortcut holds only at the level of JAX's transformations at which the attempt began. Inside a
further `jit`, `vmap` or `grad`, nothing could report that it had failed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.arrays import Flag
from fisherjax.core.runtime.internals import is_outermost, trace_level
from fisherjax.errors import FisherError


class _Attempt(NamedTuple):
    level: object
    notes: list[Any]


_ITEM: ContextVar[_Attempt | None] = ContextVar("item", default=None)
_CALL: ContextVar[_Attempt | None] = ContextVar("call", default=None)


@contextmanager
def _begin(kind: ContextVar[_Attempt | None]) -> Iterator[list[Any]]:
    token = kind.set(attempt := _Attempt(trace_level(), []))
    try:
        yield attempt.notes
    finally:
        kind.reset(token)


def _current(kind: ContextVar[_Attempt | None]) -> _Attempt | None:
    attempt = kind.get()
    return attempt if attempt and attempt.level == trace_level() else None


def first_attempt[Result](item: Callable[[], Result]) -> tuple[Result, jax.Array]:
    """Returns one traced item of a batch, and whether it must be computed again in full."""
    with _begin(_ITEM) as flags:
        return item(), jnp.array(flags, bool).any()


def is_left_for_later(is_needed: Flag) -> bool:
    """Whether the caller may skip some work, since an item that `is_needed` in is done again."""
    if attempt := _current(_ITEM):
        attempt.notes.append(is_needed)
    return attempt is not None


def takes_shortcut() -> bool:
    """Whether the caller may skip a step whose absence can only lead to NaN or to a refusal."""
    if attempt := _current(_CALL):
        attempt.notes.append(True)
    return attempt is not None


def with_shortcuts[**Arguments, Result](
    f: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns `f`, which is tried first with `takes_shortcut`, and without it if that fails."""

    @wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (is_outermost() or _current(_ITEM)):
            return f(*args, **kwargs)
        with _begin(_CALL) as taken:
            try:
                result = f(*args, **kwargs)
            except FisherError:
                if not taken:
                    raise
            else:
                if taken and not is_outermost():
                    for leaf in jax.tree.leaves(result):
                        is_left_for_later(jnp.isnan(leaf).any())
                return result
        return f(*args, **kwargs)

    return run
