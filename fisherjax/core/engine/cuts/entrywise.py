"""A function of an array, as the function that it applies to each entry."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.internals import RULED_BODY
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.jaxprs.flatten import flatten
from fisherjax.core.tracing.primitives import COMPARISONS, ELEMENTWISE
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.rewrites.repairs import Roles, repair
from fisherjax.errors import ModelError

ENTRYWISE = ELEMENTWISE | COMPARISONS | {
    *("and", "or", "not", "xor", "floor", "ceil", "round", "rem", "is_finite", "stop_gradient"),
    *("outside", "poison", "pick"),
}  # fmt: skip

_ALONG_AXES: dict[str, Any] = {
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "squeeze": jnp.squeeze,
}
_JOINS: dict[str, Any] = {"concatenate": jnp.concatenate, "stack": jnp.stack}


class Entangled(ModelError):
    """The terms are not known to follow each from its own entry."""


def with_own_tables(program: Program, from_y: set[Var]) -> Program:
    """Returns the function in which each look-up at y reads a table that belongs to its entry.

    That holds what the look-up would give for every label, on a last axis.
    """
    ops: list[Op] = []
    for op in program.ops:
        if op.name != "gather" or from_y.isdisjoint(op.inputs):
            ops.append(op)
            continue
        (source, index), (result,) = op.inputs, op.outputs
        if source in from_y:
            is_squeeze = index.size == 1 and index not in from_y and source.size == result.size
            squeeze = Op("reshape", partial(_reshaped, result.shape), (source,), op.outputs)
            ops.append(squeeze if is_squeeze else op)
            continue
        joined = program.made_by(index, "concatenate")
        columns = joined.inputs if joined else (index,)
        label, *more = (var for var in columns if var in from_y)
        if more or label.size != result.size or any(var.shape[-1] != 1 for var in columns):
            raise _entangled("a look-up of several labels")
        place = columns.index(label)
        count = source.shape[op.params["dimension_numbers"].start_index_map[place]]
        table = Var((*result.shape, count), result.dtype)
        labels = Var((*result.shape, 1), label.dtype)
        others = tuple(var for var in columns if var is not label)
        ops += [
            Op("table", partial(_table, op, place, count), (source, *others), (table,)),
            Op("reshape", partial(_reshaped, labels.shape), (label,), (labels,)),
            Op("pick", _pick, (table, labels), op.outputs),
        ]
    return replace(program, ops=tuple(ops))


def _table(
    gather: Op, place: int, count: int, source: jax.Array, *others: jax.Array
) -> list[jax.Array]:
    index = gather.inputs[1]

    def at(label: jax.Array) -> jax.Array:
        column = jnp.full((*index.shape[:-1], 1), label, index.dtype)
        columns = jnp.concatenate([*others[:place], column, *others[place:]], axis=-1)
        return gather.run(source, columns)[0]

    return [jax.vmap(at, out_axes=-1)(jnp.arange(count))]


def _reshaped(shape: tuple[int, ...], value: jax.Array) -> list[jax.Array]:
    return [value.reshape(shape)]


def _pick(table: jax.Array, labels: jax.Array) -> list[jax.Array]:
    return [jnp.take_along_axis(jnp.asarray(table), labels, axis=-1)[..., 0]]


def for_one_entry(program: Program, rank: int, dtype: np.dtype) -> Program:
    """Returns `program` without the first `rank` axes, along which it must act entry by entry.

    Later axes stay, such as one for the components of a mixture.
    """
    own: dict[Var, Var] = {}

    def entry(var: Var) -> Var:
        if not var.shape:
            return var
        if var.constant is not None and var not in program.inputs:
            raise _entangled("a table")
        return own.setdefault(var, Var(var.shape[rank:], var.dtype))

    def on_entry(op: Op) -> Op:
        inputs, outputs = tuple(map(entry, op.inputs)), tuple(map(entry, op.outputs))
        return replace(op, run=_run_on_entry(op, rank, dtype), inputs=inputs, outputs=outputs)

    ops = tuple(map(on_entry, program.ops))
    return Program(tuple(map(entry, program.inputs)), ops, tuple(map(entry, program.outputs)))


def acts_on_entries(op: Op, dtype: np.dtype) -> bool:
    """Whether `for_one_entry` can take the first axis from `op`."""
    try:
        _run_on_entry(op, 1, dtype)
    except Entangled:
        return False
    return True


def _run_on_entry(op: Op, rank: int, dtype: np.dtype) -> Callable[..., Sequence[Any]]:
    def shifted(*axes: int) -> tuple[int, ...]:
        if min(axes, default=rank) < rank:
            raise _entangled(op.name)
        return tuple(axis - rank for axis in axes)

    f: Callable[..., Any]
    name, params = op.name, op.params
    if name in ENTRYWISE:
        return op.run
    if name in _ALONG_AXES:
        f = partial(_ALONG_AXES[name], axis=shifted(*params.get("axes", params.get("dimensions"))))
    elif name in _JOINS:
        (axis,) = shifted(params.get("dimension", params.get("axis")))
        return lambda *values: [_JOINS[name](values, axis)]
    elif name == "reshape" and op.inputs[0].shape[:rank] == op.outputs[0].shape[:rank]:
        f = partial(jnp.reshape, shape=op.outputs[0].shape[rank:])
    elif name == "broadcast_in_dim" and (
        (kept := params["broadcast_dimensions"])[:rank] in ((), tuple(range(rank)))
    ):
        shape, axes = params["shape"][rank:], shifted(*kept[rank:])
        f = partial(jax.lax.broadcast_in_dim, shape=shape, broadcast_dimensions=axes)
    elif RULED_BODY in params:  # a custom rule, which cannot be called for another shape
        whole = repair(flatten(params[RULED_BODY], dtype), Roles(), dtype)
        body = for_one_entry(whole, rank, dtype)
        return guard(body, body.inputs)
    else:
        raise _entangled(name)
    return lambda *values: [f(*values)]


def _entangled(name: str) -> Entangled:
    return Entangled(
        f"With support.independent, each term must follow from its own entry of y by arithmetic, "
        f"but y passes through {name}. Return the terms without summing them, and put the "
        "components of a mixture on a last axis. Or pass each entry as a row, with a plain support."
    )
