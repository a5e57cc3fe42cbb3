"""Every name of JAX's that is not part of its public API. `tests/test_internals.py` pins each.

Other modules use only documented functions, `jax.extend`, and the names of primitives.
"""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxlib
from jax._src import config, core
from jax.extend.core import Jaxpr, get_opaque_trace_state

Tracer = core.Tracer

SOURCE = Path(core.__file__).parent  # of JAX's own functions
QUICK = {"xla_backend_optimization_level": 0}  # compiler options that skip LLVM's optimisation

# The parameter that holds the body, for calls that are inlined and for control flow.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr"}
BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
RULED_BODY = "call_jaxpr"  # of a function that has a custom derivative
RULE_THUNK = "out_trees"  # a parameter of a `custom_vjp` that is new in every trace

# The functions that carry the derivative rules of `logsumexp` and `i0`.
LOGSUMEXP, I0 = "logsumexp_impl", "i0_impl"

# Settings under which calls and loops are traced in forms that hide their bodies.
NEW_TRACE_FORMS = [
    getattr(config, name)
    for name in ("remat3", "scan3", "custom_jvp3", "custom_vjp3")
    if hasattr(config, name)
]

with core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def jaxlib_version() -> str:
    return vars(jaxlib)["__version__"]


def trace_level() -> object:
    """Returns a value that is equal only under the very same transformations."""
    return get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether no `jit`, `vmap` or `grad` encloses the caller."""
    return trace_level() == _UNTRANSFORMED


def evaluate(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    return core.eval_jaxpr(jaxpr, consts, *args)


def is_rule(value: object) -> bool:
    """Whether this parameter of an equation is a derivative rule that is traced later."""
    return hasattr(value, "call_wrapped")


def rule_key(value: Any) -> Hashable:
    """Returns what identifies a derivative or batching rule in any trace, or None for others."""
    if is_rule(value):
        return value.debug_info.func_src_info
    return value.rule if type(value).__name__ == "ClosedRule" else None


def jvp_rule(params: dict[str, Any]) -> Any:
    """Returns the rule among the parameters of a `custom_jvp`, or None."""
    return params.get("jvp_jaxpr_fun")


def defined_as(traced: Any) -> tuple[str, Path]:
    """Returns the name and the file of the function behind a jaxpr or a rule."""
    return traced.debug_info.func_name, Path(traced.debug_info.func_filename or "")


def callers(eqn: Any) -> Iterator[tuple[str, Path]]:
    """Yields the name and the file of each function that led to `eqn`, innermost first."""
    for frame in traceback.frames if (traceback := eqn.source_info.traceback) else ():
        yield frame.function_name, Path(frame.file_name)


def is_mathematics(file: Path) -> bool:
    """Whether it is JAX's, but not a transformation or control flow, which wrap users' code."""
    return SOURCE in file.parent.parents and file.parent.name != "control_flow"


def is_from_callback(error: Exception) -> bool:
    """Whether `error` is a solver's way to say, from compiled code, that it gave up."""
    return "callback error" in str(error).lower()
