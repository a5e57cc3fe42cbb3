"""The name of an equation as an operation, and the names of those inside it."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.scipy.special import betaln

from fisherjax.core.runtime.internals import BODIES, CALLS
from fisherjax.core.tracing.jaxprs.equations import jax_function, nested, opened
from fisherjax.core.tracing.jaxprs.fingerprints import fingerprint
from fisherjax.core.tracing.primitives import (
    COMPARISONS,
    ELEMENTWISE,
    SMOOTH_FUNCTIONS,
    SMOOTH_RULES,
)

_JITTED: dict[Any, Any] = {"betaln": (betaln, 2), "sinc": (jnp.sinc, 1)}  # and their operands


def name_of(eqn: JaxprEqn) -> str:
    """Returns the primitive's name, or the function's if its derivatives are known to be right."""
    function = jax_function(eqn)
    has_rule = eqn.primitive.name == "custom_jvp_call" or _is_original(eqn, function)
    if function is None or not has_rule or function not in SMOOTH_RULES | SMOOTH_FUNCTIONS:
        return eqn.primitive.name
    return eqn.primitive.name if function in ELEMENTWISE and _is_transformed(eqn) else function


def _is_original(eqn: Any, function: str | None) -> bool:
    """Whether `eqn` is JAX's own `jit` of that function, and not the user's of its gradient."""
    if function not in _JITTED or len(eqn.invars) != _JITTED[function][1]:
        return False
    types = tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
    is_private = eqn.params["name"].startswith("_")  # which no user has wrapped
    return is_private or fingerprint(eqn.params["jaxpr"]) == _original(function, types)


@lru_cache(maxsize=32)
def _original(function: str, types: Any) -> Any:
    arguments = (jax.ShapeDtypeStruct(*each) for each in types)
    call = opened(jax.make_jaxpr(_JITTED[function][0])(*arguments))[0].eqns[-1]
    return fingerprint(call.params.get("jaxpr"))


def _is_transformed(eqn: Any) -> bool:
    """Whether the user's own `vmap` or `grad` has left an elementwise function only its name."""
    return (
        len(eqn.outvars) > 1
        or len(eqn.invars) > 2
        or any(var.aval.ndim not in (0, eqn.outvars[0].aval.ndim) for var in eqn.invars)
        or _transposes(eqn)
    )


def _transposes(eqn: JaxprEqn) -> bool:
    inner = (e for jaxpr in nested(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name == "transpose" or any(map(_transposes, inner))


def contents(eqn: JaxprEqn) -> tuple[frozenset[str], int]:
    """Returns the names that matter inside a box, and how many numbers it computes."""
    names: set[str] = set()
    work = 0
    if name_of(eqn) not in SMOOTH_RULES:
        for inner in (e for jaxpr in nested(eqn.params) for e in jaxpr.eqns):
            inner_names, inner_work = contents(inner)
            names |= inner_names | _own_names(inner)
            work += inner_work + sum(getattr(var.aval, "size", 0) for var in inner.outvars)
    if jax_function(eqn) in SMOOTH_FUNCTIONS:
        names = set()
    elif eqn.primitive.name == "custom_linear_solve":  # its derivative is that of an exact solution
        is_exact = "triangular_solve" in names and names.isdisjoint(BODIES)
        names = set() if is_exact else names | {"iterative_solve"}
    return frozenset(names - CALLS.keys()), work * eqn.params.get("length", 1)


def _own_names(eqn: Any) -> set[str]:
    """Returns the names of `eqn`. Comparing integers bends nothing, but a truncation may."""
    name = name_of(eqn)
    if name in COMPARISONS and eqn.invars[0].aval.dtype.kind in "iub":
        return set()
    if name == "convert_element_type" and eqn.invars[0].aval.dtype.kind == "f":
        return {"floor" if eqn.outvars[0].aval.dtype.kind in "iub" else name}
    return {name}
