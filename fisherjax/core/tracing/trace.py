"""The one trace: a user's function, as it behaves now, as a program that is compiled once."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import jax
import numpy as np
from jax.extend.core import Jaxpr

from fisherjax.core.inputs.data import may_hold_inf
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.tracing.jaxprs.equations import (
    count_equations,
    has_foreign_rules,
    loop_bodies,
    opened,
    used_inputs,
)
from fisherjax.core.tracing.jaxprs.fingerprints import fingerprint, float_literals, structure
from fisherjax.core.tracing.jaxprs.flatten import flatten
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Program
from fisherjax.core.tracing.rewrites.constant_terms import NoRoom
from fisherjax.core.tracing.rewrites.repairs import Roles, repair
from fisherjax.core.tracing.rewrites.single_precision import has_steps

_LONG = 500  # equations, from which holding constant terms adds seconds to a compilation
_UNCACHED = jax.make_user_context()  # under a new value, JAX finds none of its earlier traces
_SEEN_BODIES: WeakSet[Jaxpr] = WeakSet()


class Origin(NamedTuple):
    """What an input was before it became a placeholder of the working type."""

    narrow: np.dtype | None = None  # its type, if that was a narrower float
    infinite: bool = False  # whether it may hold an inf


def origin_of(array: Any, dtype: np.dtype, is_response: bool, working: np.dtype) -> Origin:
    """Returns the `Origin` of values that came as `dtype`. `array` may be a placeholder.

    Then only a response is taken to hold an inf, since that would slow every sum of bumps in x.
    """
    if not jax.numpy.issubdtype(dtype, np.floating):
        return Origin()
    is_narrow = dtype.itemsize < working.itemsize
    return Origin(dtype if is_narrow else None, may_hold_inf(array, unread=is_response))


def trace(
    fn: Callable[..., PyTree],
    theta: jax.ShapeDtypeStruct,
    data: Sequence[jax.ShapeDtypeStruct],
    responses: int,
    owners: Sequence[Callable[..., object]],
    origins: Sequence[Callable[[], Origin]] | None,
    room_if_long: Callable[[], float] = lambda: math.inf,
) -> tuple[Likelihood, list[Array]]:
    """Returns `fn(theta, *data)`, traced afresh, and the values that it closes over.

    An unchanged function gives the same `Likelihood` object, on which compiled code is keyed.
    The first `responses` of `data` belong to y. `owners` are the user's functions inside `fn`.
    Results after the first are `extras`. Only a function that is differentiated needs repairs, and
    for those the `origins` of its data. `room_if_long` limits the operations that hold constant
    terms, which can be ten times as many as the function's own.
    """
    dtype = np.dtype(theta.dtype)

    def traced() -> tuple[Any, dict[Hashable, np.ndarray], "_Family"]:
        with full_products(dtype):
            closed = jax.make_jaxpr(lambda *args: fn(*args))(theta, *data)  # JAX caches on identity
        jaxpr, consts = opened(closed)
        literals = float_literals(jaxpr)
        key: tuple[Hashable, ...] = structure(jaxpr, literals), responses
        if has_foreign_rules(jaxpr):
            # A derivative rule is traced later, and bakes in whatever it closes over.
            key += (*map(_Identity, owners), fingerprint(consts), *literals)
        return closed, literals, _family(key)

    closed, literals, family = traced()
    if _may_be_stale(opened(closed)[0], is_new=not family.members):
        with _UNCACHED(object()):
            closed, literals, family = traced()
    jaxpr, consts = opened(closed)
    changing = family.changing(literals)
    consts, known = [*consts, *changing.values()], None
    if origins is not None:
        pairs = zip(origins, used_inputs(jaxpr)[1:], strict=True)
        known = (
            *(origin() if is_used else Origin() for origin, is_used in pairs),
            *(origin_of(value, value.dtype, False, dtype) for value in consts),
        )
    room = math.inf if count_equations(jaxpr) < _LONG else room_if_long()
    if (known, room) not in (members := family.members):
        program = flatten(closed, dtype, hoist=changing)
        needed = known and _needed(program, known)
        if (needed, room) not in members:
            members[needed, room] = _analyse(program, len(data), responses, needed, room)
        members[known, room] = members[needed, room]
    return members[known, room], consts


def _needed(program: Program, origins: Sequence[Origin]) -> tuple[Origin, ...]:
    """Returns `origins` without the types that cannot matter, so that others share the code."""
    pairs = zip(program.inputs[1:], origins, strict=True)
    matters = has_steps(program, (var for var, origin in pairs if origin.narrow is not None))
    return tuple(origin if matters else origin._replace(narrow=None) for origin in origins)


def _may_be_stale(jaxpr: Jaxpr, is_new: bool) -> bool:
    """Whether JAX may have reused its trace of a loop's body, and missed a global that changed."""
    bodies = list(loop_bodies(jaxpr))
    is_stale = any(is_new or body in _SEEN_BODIES for body in bodies)
    _SEEN_BODIES.update(bodies)
    return is_stale


@dataclass
class _Family:
    """The traces that differ only in their Python floats, and in the origins of their inputs."""

    numbers: list[Hashable] | None = None  # the key of each float, or None once it has changed
    members: dict[Hashable, Likelihood] = field(default_factory=dict)

    def changing(self, literals: dict[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
        """Returns the `literals` that have had another value. They become arguments."""
        pairs = zip(self.numbers or literals, literals, strict=True)
        numbers = [new if new == old else None for old, new in pairs]
        if numbers != self.numbers:
            self.numbers, self.members = numbers, {}
        return {key: value for key, value in literals.items() if key not in numbers}


@lru_cache
def _family(key: Hashable) -> _Family:
    """Returns a place for results, without keeping the jaxpr and its constants alive."""
    return _Family()


class _Identity:
    """A key for a function that need not be hashable. A bound method is new at each access."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.parts = getattr(fn, "__func__", fn), getattr(fn, "__self__", None)

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.parts)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and all(
            a is b for a, b in zip(self.parts, other.parts, strict=True)
        )


def _analyse(
    program: Program, leaves: int, responses: int, origins: Sequence[Origin] | None, room: float
) -> Likelihood:
    theta, *rest = program.inputs
    used = {*program.consumers, *program.outputs}
    read = tuple(i for i in range(leaves) if rest[i] in used)
    data, consts, extras = tuple(rest[i] for i in read), tuple(rest[leaves:]), program.outputs[1:]
    program = program.part((theta, *data, *consts), program.outputs)
    is_held = True
    if origins is not None:
        pairs = list(zip(rest, origins, strict=True))
        infinite = [var for var, origin in pairs if origin.infinite]
        narrow = {var: origin.narrow for var, origin in pairs if origin.narrow is not None}
        roles = Roles([theta], data, infinite, narrow, room)
        try:
            program = repair(program, roles, theta.dtype)
        except NoRoom:
            program, is_held = repair(program, roles._replace(room=None), theta.dtype), False
    ys = tuple(rest[i] for i in read if i < responses)
    return Likelihood(
        replace(program, outputs=program.outputs[:1]),
        theta,
        data,
        consts,
        read,
        ys,
        extras,
        is_held,
    )
