"""A first attempt without what is seldom needed, so that only a later one has to compile that.

A shortcut holds only at the level of JAX's transformations at which the attempt began. Inside a
further `jit`, `vmap` or `grad`, nothing could report that it had failed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.runtime.arrays import Flag
from fisherjax.core.runtime.internals import is_outermost, trace_level
from fisherjax.errors import FisherError


class _Stage(Enum):
    """What an attempt at an item of a batch leaves out."""

    CHECKS_AND_REPAIRS = auto()
    REPAIRS = auto()
    NOTHING = auto()


class _Attempt(NamedTuple):
    level: object
    stage: _Stage
    flags: list[Any]  # any of which calls for the next attempt


_ITEM: ContextVar[_Attempt | None] = ContextVar("item", default=None)
_CALL: ContextVar[_Attempt | None] = ContextVar("call", default=None)


@contextmanager
def _begin(kind: ContextVar[_Attempt | None], stage: _Stage) -> Iterator[list[Any]]:
    token = kind.set(attempt := _Attempt(trace_level(), stage, []))
    try:
        yield attempt.flags
    finally:
        kind.reset(token)


def _current(kind: ContextVar[_Attempt | None]) -> _Attempt | None:
    attempt = kind.get()
    return attempt if attempt and attempt.level == trace_level() else None


def attempts[Result](item: Callable[..., Result]) -> list[Callable[..., tuple[Result, jax.Array]]]:
    """Returns ever more thorough ways to trace an item, which also say if it needs the next."""

    def attempt(stage: _Stage, *values: Any) -> tuple[Result, jax.Array]:
        with _begin(_ITEM, stage) as flags:
            return item(*values), jnp.array(flags, bool).any()

    return [partial(attempt, stage) for stage in _Stage]


def is_last_attempt() -> bool:
    return (item := _current(_ITEM)) is not None and item.stage is _Stage.NOTHING


def is_left_for_later(is_needed: Flag) -> bool:
    """Whether the caller may skip a check, since an item that it `is_needed` in is done again."""
    if (item := _current(_ITEM)) is None or item.stage is not _Stage.CHECKS_AND_REPAIRS:
        return False
    item.flags.append(is_needed)
    return True


def may_take_shortcut() -> bool:
    """Whether the caller may skip a repair whose absence can only lead to NaN or to a refusal."""
    return _current(_CALL) is not None


def note_shortcut() -> None:
    """Says that such a repair was skipped, so that a failure calls for another attempt."""
    if call := _current(_CALL):
        call.flags.append(True)


def with_shortcuts[**Arguments, Result](
    f: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns `f`, which is tried first with shortcuts, and without them if that fails."""

    @wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not ((item := _current(_ITEM)) or is_outermost()) or is_last_attempt():
            return f(*args, **kwargs)
        with _begin(_CALL, _Stage.REPAIRS) as taken:
            try:
                result = f(*args, **kwargs)
            except FisherError:
                if not taken:
                    raise
            else:
                if taken and item:
                    item.flags.extend(jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result))
                return result
        return f(*args, **kwargs)

    return run
