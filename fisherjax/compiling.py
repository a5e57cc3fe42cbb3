"""Forms of `jit` that shorten a first call."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from fisherjax.arrays import is_traced
from fisherjax.devices import on_cpu

Function = TypeVar("Function", bound=Callable[..., Any])

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()

# JAX 0.10 still has XLA's older emitters, which compile in half the time.
_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
QUICK = _EMITTERS | {"xla_backend_optimization_level": 0}


def jit(*static: int, brief: bool = False, **options: Any) -> Callable[[Function], Function]:
    """`jax.jit`, with these arguments static. Code whose run is `brief` is not optimised."""

    def decorate(f: Any) -> Any:
        compiled = partial(jax.jit, f, static_argnums=static, **options)
        plain, tuned = compiled(), compiled(compiler_options=QUICK if brief else _EMITTERS)

        @wraps(f)
        def run(*args: Any) -> Any:
            outermost = get_opaque_trace_state() == _UNTRANSFORMED  # no other takes options
            return (tuned if outermost and on_cpu() else plain)(*args)

        return run

    return decorate


def jit_if_traced(*static: int) -> Callable[[Function], Function]:
    """For code that runs in NumPy, and under a bare `vmap` or `grad` would compile line by line."""

    def decorate(f: Any) -> Any:
        compiled = jax.jit(f, static_argnums=static)
        return wraps(f)(lambda *args: (compiled if is_traced(args) else f)(*args))

    return decorate
