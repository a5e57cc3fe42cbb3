"""The parts of a jaxpr, and whose code they come from."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from jax.extend.core import Jaxpr, JaxprEqn

from fisherjax.core.runtime.internals import (
    BODIES,
    CALLS,
    RULED_BODY,
    SOURCE,
    defined_as,
    is_mathematics,
    is_rule,
    jvp_rule,
)

_COUNTS: WeakKeyDictionary[Jaxpr, int] = WeakKeyDictionary()
_FOREIGN: WeakKeyDictionary[Jaxpr, bool] = WeakKeyDictionary()


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns the equations and the constants of an open or a closed jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """Returns for each input whether an equation reads it."""
    used = {id(var) for eqn in jaxpr.eqns for var in eqn.invars}
    return [id(var) in used for var in jaxpr.invars]


def nested(value: object) -> Iterator[Jaxpr]:
    """Yields the jaxprs in the parameters of an equation."""
    if isinstance(opened(value)[0], Jaxpr):
        yield opened(value)[0]
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested(item)
    elif isinstance(params := getattr(value, "params", None), dict):  # a primitive as an object
        yield from nested(params)


def jax_function(eqn: JaxprEqn) -> str | None:
    """Returns the name of the function that `eqn` calls, if it is plain mathematics of JAX's."""
    body = eqn.params.get(RULED_BODY) or eqn.params.get("jaxpr")
    if body is None or eqn.primitive.name not in ("jit", "custom_jvp_call"):
        return None
    (name, file), rule = defined_as(opened(body)[0]), jvp_rule(eqn.params)
    # A wrapper reports the source of what it wraps.
    has_own_rule = rule and SOURCE not in defined_as(rule)[1].parents
    return name.lstrip("_") if is_mathematics(file) and not has_own_rule else None


def loop_bodies(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yields the bodies of its control flow, apart from what is inside a `jit`."""
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive.name != "jit"):
        for body in nested(eqn.params):
            if eqn.primitive.name in (*BODIES, *CALLS):
                yield body
            yield from loop_bodies(body)


def has_foreign_rules(jaxpr: Jaxpr) -> bool:
    """Whether some derivative comes from Python code that the jaxpr does not show."""
    if jaxpr not in _FOREIGN:  # a jitted function brings the same jaxpr to every trace
        _FOREIGN[jaxpr] = any(map(is_foreign, jaxpr.eqns))
    return _FOREIGN[jaxpr]


def is_foreign(eqn: JaxprEqn) -> bool:
    if any(map(is_rule, eqn.params.values())):
        return jax_function(eqn) is None
    return any(map(has_foreign_rules, nested(eqn.params)))


def largest_value(jaxpr: Jaxpr) -> int:
    """Returns the most numbers in a value that is computed."""
    sizes = [getattr(var.aval, "size", 0) for eqn in jaxpr.eqns for var in eqn.outvars]
    inner = (largest_value(body) for eqn in jaxpr.eqns for body in nested(eqn.params))
    return max([1, *sizes, *inner])


def count_equations(jaxpr: Jaxpr) -> int:
    """Returns how many there are, with those inside its calls and loops."""
    if jaxpr not in _COUNTS:
        inner = (body for eqn in jaxpr.eqns if eqn.params for body in nested(eqn.params))
        _COUNTS[jaxpr] = len(jaxpr.eqns) + sum(map(count_equations, inner))
    return _COUNTS[jaxpr]
