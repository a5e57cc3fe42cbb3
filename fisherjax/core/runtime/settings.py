"""The release and the settings of JAX under which our code runs.

Users keep strict settings on to check their own code. Ours would trip them: it broadcasts, mixes
integers with floats, and marks a failed step or item with NaN.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from inspect import isfunction
from typing import Any

import jax

from fisherjax.core.runtime.internals import NEW_TRACE_FORMS, jaxlib_version
from fisherjax.core.runtime.placement import platform, required_device
from fisherjax.errors import FisherError

_FIRST_SOUND = "0.12.2"  # as in pyproject.toml
_OPERATORS = {f"__{name}__" for name in ("new", "call", "add", "radd", "mul", "rmul", "matmul")}
_USUAL: tuple[tuple[Any, Any], ...] = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    *((form, False) for form in NEW_TRACE_FORMS),
)


def _require_sound_compiler() -> None:
    """Refuses a jaxlib that this package excludes, which pip can be made to install."""
    if _is_excluded(version := jaxlib_version()) and platform() == "cpu":
        raise FisherError(
            f"jaxlib {version} is not supported on a CPU: some releases before "
            f"{_FIRST_SOUND} compile wrong numbers there. Run pip install --upgrade jax jaxlib."
        )


@cache
def _is_excluded(version: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    return numbers(version) < numbers(_FIRST_SOUND)


def lenient[**Arguments, Result](f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns `f` under the usual settings, and on the device of any committed argument.

    It is for whatever users or JAX call from outside.
    """

    @wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            if device := required_device((args, kwargs)):
                stack.enter_context(jax.default_device(device))
            _require_sound_compiler()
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
