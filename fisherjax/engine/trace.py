"""The one trace: a user's function, as it behaves now, as a program that is compiled once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from fisherjax.engine.jaxprs import fingerprint, flatten, has_foreign_rules, opened, structure
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.program import Program
from fisherjax.engine.repairs import repair
from fisherjax.precision import full_products


def trace(
    fn: Callable[..., Any],
    theta: jax.ShapeDtypeStruct,
    data: Sequence[jax.ShapeDtypeStruct],
    responses: int,
    owners: Sequence[Callable[..., Any]],
    repairs: bool,
) -> tuple[Likelihood, list[Any]]:
    """Trace `fn(theta, *data)` afresh, and return it with the values that it closes over.

    An unchanged function gives the same `Likelihood` object, on which compiled code is keyed.
    The first `responses` of `data` belong to y. `owners` are the user's functions inside `fn`.
    Results after the first are `extras`. Only a function that is differentiated needs `repairs`.
    """
    dtype = np.dtype(theta.dtype)
    with full_products(dtype):
        closed = jax.make_jaxpr(lambda *args: fn(*args))(theta, *data)  # JAX caches on identity
    jaxpr, consts = opened(closed)
    key: tuple[Any, ...] = structure(jaxpr), responses, repairs
    if has_foreign_rules(jaxpr):
        # A derivative rule is traced later, and bakes in whatever it closes over.
        key += (*map(_Identity, owners), fingerprint(consts))
    slot = _slot(key)
    if not slot:
        slot.append(_analyse(flatten(closed, dtype, hoist=True), len(data), responses, repairs))
    return slot[0], list(consts)


@lru_cache(maxsize=128)
def _slot(key: Any) -> list[Likelihood]:
    """A place to keep a result, without keeping the jaxpr and its constants as an argument."""
    return []


class _Identity:
    """A key for a function that need not be hashable. A bound method is new at each access."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.parts = getattr(fn, "__func__", fn), getattr(fn, "__self__", None)

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.parts)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and all(
            a is b for a, b in zip(self.parts, other.parts, strict=True)
        )


def _analyse(program: Program, leaves: int, responses: int, repairs: bool) -> Likelihood:
    theta, *rest = program.inputs
    used = {*program.consumers, *program.outputs}
    read = tuple(i for i in range(leaves) if rest[i] in used)
    data, consts, extras = tuple(rest[i] for i in read), tuple(rest[leaves:]), program.outputs[1:]
    program = program.part((theta, *data, *consts), program.outputs)
    if repairs:
        program = repair(program, [theta], data, theta.dtype)
    ys = tuple(rest[i] for i in read if i < responses)
    return Likelihood(
        replace(program, outputs=program.outputs[:1]), theta, data, consts, read, ys, extras
    )
