"""JAX's strict settings, which users keep on to check their own code, and which ours would trip.

It broadcasts, mixes integers with floats, and marks a failed step or item with NaN.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import isfunction
from typing import Any

import jax

_OPERATORS = {f"__{name}__" for name in ("new", "call", "add", "radd", "mul", "rmul", "matmul")}
_USUAL = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
)


def lenient[**Arguments, Result](f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `f` under the usual settings. It is for whatever users or JAX call from outside."""

    @wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            for setting, usual in _USUAL:
                if setting.value != usual:
                    stack.enter_context(setting(usual))
            return f(*args, **kwargs)

    return run


def lenient_methods[Class: type](cls: Class) -> Class:
    """Returns `cls`, in which each public method, operator and property is `lenient`."""
    member: Any
    for name, member in list(vars(cls).items()):
        if name.startswith("tree_") or (name.startswith("_") and name not in _OPERATORS):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(lenient(member.fget)))
        elif isinstance(member, classmethod | staticmethod):
            setattr(cls, name, type(member)(lenient(member.__func__)))
        elif isfunction(member):
            setattr(cls, name, lenient(member))
    return cls
