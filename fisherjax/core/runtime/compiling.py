"""Forms of `jit` that shorten a first call, and keep a bounded number of programs."""

import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import jax

from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.runtime.internals import QUICK, is_outermost
from fisherjax.core.runtime.placement import platform
from fisherjax.core.runtime.varying import on_own_device

# Each holds 2 to 4 MB and up to 80 memory maps, of which Linux allows a process 65,530.
KEPT_PROGRAMS = 128
_LOCK = threading.Lock()


def jit[Function: Callable[..., Any]](
    *static: int, brief: bool = False, donate: int | None = None
) -> Callable[[Function], Function]:
    """Returns `jax.jit` with these arguments static. A `brief` run is not optimised."""

    def decorate(f: Callable[..., Any]) -> Any:
        @wraps(f)
        def run(*args: Any) -> Any:
            quick = brief and is_outermost() and on_cpu()  # no inner `jit` takes options
            fixed = tuple((i, args[i]) for i in static)
            rest = [None if i in static else arg for i, arg in enumerate(args)]
            leaves, tree = jax.tree.flatten(rest)
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
            with _LOCK:  # or each thread would compile its own copy
                program = _program(f, fixed, quick, donate, (tree, shapes, platform()))
            return on_own_device(program, *rest)

        return run

    return decorate


@lru_cache(maxsize=KEPT_PROGRAMS)
def _program(
    f: Callable[..., Any], fixed: Any, quick: bool, donate: int | None, signature: Any
) -> Callable[..., PyTree]:
    """Returns a function of its own for each `signature`, since JAX frees code only with that.

    The platform is part of it, because chunks and branches are chosen for one while tracing.
    """

    def run(*args: PyTree) -> PyTree:
        known = dict(fixed)
        return f(*(known.get(i, arg) for i, arg in enumerate(args)))

    run.__name__ = f.__name__
    return jax.jit(run, donate_argnums=donate, compiler_options=QUICK if quick else None)


def jit_if_traced[Function: Callable[..., Any]](*static: int) -> Callable[[Function], Function]:
    """Returns `jit` for code that runs in NumPy, but under `vmap` would compile line by line."""

    def decorate(f: Callable[..., Any]) -> Any:
        compiled = jit(*static)(f)
        return wraps(f)(lambda *args: (compiled if is_traced(args) else f)(*args))

    return decorate
