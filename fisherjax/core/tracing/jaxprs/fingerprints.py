"""Keys for compiled code. A printed jaxpr would not do: it rounds and elides constants."""

import math
from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from fisherjax.core.runtime.internals import RULE_THUNK, Tracer, rule_key
from fisherjax.core.tracing.jaxprs.equations import opened

_STRUCTURES: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


def fingerprint(value: Any) -> Hashable:
    """Returns a hashable value that two parameters of equations share only if they act alike."""
    if isinstance(opened(value)[0], Jaxpr):
        jaxpr, consts = opened(value)
        if jaxpr not in _STRUCTURES:  # a jitted function brings the same jaxpr to every trace
            _STRUCTURES[jaxpr] = structure(jaxpr)
        return _STRUCTURES[jaxpr], fingerprint(consts)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        # A derivative rule is a new thunk in every trace: see `has_foreign_rules`.
        return tuple((k, fingerprint(v)) for k, v in value.items() if k != RULE_THUNK)
    if (key := rule_key(value)) is not None:
        return key
    if isinstance(value, Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | complex) or (hasattr(value, "__array__") and not callable(value)):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()  # bytes tell 0.0 from -0.0, and match NaN
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def literal_key(literal: Any) -> tuple[np.dtype, Hashable]:
    return literal.aval.dtype, fingerprint(literal.val)


def float_literals(jaxpr: Any) -> dict[Any, Any]:
    """Returns the numbers outside its loops that could as well be arguments, by their keys.

    The analysis of a program tells 0 and inf from other numbers, so they could not.
    """
    atoms: Any = (atom for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, Literal))
    return {
        literal_key(atom): np.asarray(atom.val, atom.aval.dtype)
        for atom in atoms
        if atom.aval.dtype.kind == "f" and not atom.aval.shape and 0 < abs(atom.val) < math.inf
    }


def structure(jaxpr: Any, blanks: Iterable[Any] = ()) -> Hashable:
    """Returns the fingerprint of a jaxpr, with its literals and nested constants but not its own.

    The literals whose keys are among the `blanks` count only by their place there.
    """
    number = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    types = tuple((var.aval.shape, var.aval.dtype) for var in number)
    places = {key: (key[0], i) for i, key in enumerate(blanks)}

    def refer(atom: Any) -> Hashable:
        return places.get(key := literal_key(atom), key) if type(atom) is Literal else number[atom]

    eqns = []
    for eqn in jaxpr.eqns:
        eqns.append((eqn.primitive, fingerprint(eqn.params), *map(refer, eqn.invars)))
        number.update((var, (len(eqns), i)) for i, var in enumerate(eqn.outvars))  # type: ignore[misc]
    return types, tuple(eqns), tuple(map(refer, jaxpr.outvars))
