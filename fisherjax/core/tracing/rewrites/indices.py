"""Indices from the data that are negative or too large, which JAX would wrap or clamp."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from fisherjax.core.runtime.internals import BODIES
from fisherjax.core.tracing.branches import Conditions, conditions, holds
from fisherjax.core.tracing.jaxprs.flatten import body_of_call
from fisherjax.core.tracing.primitives import (
    ELEMENTWISE,
    LINEAR_SOLVES,
    LOOKUPS,
    MANY_OPERANDS,
    MOVES,
    PIECEWISE,
    SMOOTH,
)
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.errors import ModelError

# An index, and the largest valid value: a number, or one for each entry of its last axis.
Bound = tuple[Var, int | tuple[int, ...]]
# A scatter has its own check. In a sparse matrix, an index past the end marks padding.
_KNOWN_FAMILIES = "scatter", "bcoo_", "bcsr_", "coo_", "csr_"
_PLAIN = ELEMENTWISE | LOOKUPS | MOVES


def from_data(program: Program, data: Iterable[Var]) -> set[Var]:
    """Returns what is computed from the values of the data. Counting a mask makes no such index."""
    return program.downstream(data, lambda op, var: var.dtype != bool)


def check_indices(
    program: Program, data: Sequence[Var], parameters: Sequence[Var], dtype: np.dtype
) -> Program:
    """Returns the same function, but NaN if it uses an index from `data` that is out of range.

    So too if it reads past the end at an index that depends on neither `data` nor `parameters`,
    or if a long array of such codes has a negative one for a table of parameters.

    An index in a branch that is not selected is not used: `where(g > 0, alpha[g - 1], 0)` is fine.
    Each check is an operation named `outside`, whose first input is the index.
    """
    tainted, varying = from_data(program, data), program.downstream([*data, *parameters])
    active = program.active(parameters)
    # A histogram drops what its search puts past the last bin, on purpose.
    ids = program.downstream(data, lambda op, var: var in tainted and op.name in _PLAIN)
    needs = conditions(program, program.ops, _aligned, partial(_unbroadcast, program), True)
    checks = []
    for op in program.ops:
        checked = ids if op.name.startswith("scatter") else tainted
        bounds = [bound for bound in _bounds(program, op) if bound[0] in checked]
        if op.name in LOOKUPS:  # a constant may be negative on purpose
            own = _bounds if op.inputs[0] in active and _reads_codes(op) else _operands
            bounds += [bound for bound in own(program, op) if bound[0] not in varying]
        if _hides_lookups(op, tainted):
            checks += _checks_inside(op, tainted, dtype, needs[op])
        for index, last in bounds:
            shape = index.shape[:-1] if isinstance(last, tuple) else index.shape
            need = tuple(
                c for c in needs[op] if c.predicate.shape == shape[: len(c.predicate.shape)]
            )
            inputs = (index, *(c.predicate for c in need))
            run, flag = partial(_outside, last, need), Var(shape, np.dtype(bool))
            checks.append(Op("outside", run, inputs, (flag,), {"last": last}))
    if not checks:
        return program
    flags = tuple(check.outputs[0] for check in checks if check.name == "outside")
    poisons = {
        var: Op("poison", _poison, (var, *flags), (Var(var.shape, var.dtype),))
        for var in program.outputs
        if var.inexact
    }
    outputs = tuple(poisons[v].outputs[0] if v in poisons else v for v in program.outputs)
    return Program(program.inputs, (*program.ops, *checks, *poisons.values()), outputs)


def _reads_codes(op: Op) -> bool:
    """Whether a look-up has more indices than its table has places, unlike a lag or `a[-1]`."""
    if op.name != "gather":
        return False
    table, index = op.inputs
    places = (table.shape[axis] for axis in op.params["dimension_numbers"].start_index_map)
    return math.prod(index.shape[:-1]) > max(places, default=math.inf)


def _hides_lookups(op: Op, tainted: set[Var]) -> bool:
    """Whether `op` may index by the data out of sight. A solver's look-ups are left alone."""
    is_solver = op.name in LINEAR_SOLVES or "while" in op.contains
    if op.name in BODIES or is_solver or tainted.isdisjoint(op.inputs):
        return False
    is_known = op.name in MANY_OPERANDS | SMOOTH | PIECEWISE or op.name.startswith(_KNOWN_FAMILIES)
    if op.contains or is_known:
        return not op.contains.isdisjoint(LOOKUPS)
    has_index = any(var in tainted and jnp.issubdtype(var.dtype, jnp.integer) for var in op.inputs)
    return has_index and any(var.inexact and var.shape for var in op.inputs)


def _checks_inside(op: Op, tainted: set[Var], dtype: np.dtype, needs: Conditions) -> list[Op]:
    """Returns the checks of the function that `op` calls, as operations beside it."""
    if (body := body_of_call(op, dtype)) is None:
        raise ModelError(
            f"The data reach {op.name}, an operation that may use them as an index, and whose "
            "range cannot be checked. Write the look-up as a[i], outside that operation, or if "
            "the integers are no index, pass them as floats."
        )
    data = [var for var, given in zip(body.inputs, op.inputs, strict=True) if given in tainted]
    body, ops = check_indices(body, data, body.inputs, dtype), list[Op]()
    need = tuple(c for c in needs if not c.predicate.shape)
    for check in (inner for inner in body.ops if inner.name == "outside"):
        part = body.part(body.inputs, (check.inputs[0], check.outputs[0]))
        index, found, flag = (Var(v.shape, v.dtype) for v in (*part.outputs, check.outputs[0]))
        inputs = (index, found, *(c.predicate for c in need))
        ops += [
            Op("predicates", partial(_frozen, part), op.inputs, (index, found)),
            Op("outside", partial(_if_selected, need), inputs, (flag,), check.params),
        ]
    return ops


def _frozen(program: Program, *values: jax.Array) -> list[jax.Array]:
    return program(*jax.lax.stop_gradient(values))


def _if_selected(need: Conditions, _: Any, flags: Any, *predicates: Any) -> list[jax.Array]:
    return [flags & holds(need, predicates)]


def _unbroadcast(program: Program, predicate: Var) -> Var:
    """Returns `mask`, for `mask[:, None]` spread over later axes."""
    while op := program.made_by(predicate, "broadcast_in_dim"):
        (smaller,), axes = op.inputs, op.params["broadcast_dimensions"]
        if tuple(axes) != tuple(range(len(axes))):
            break
        predicate = smaller
    return predicate


def _aligned(op: Op, var: Var, predicate: Var) -> bool:
    """Whether `var` has the axes of `predicate` as its first, and `op` leaves those alone."""
    r, params = len(predicate.shape), op.params
    if var.shape[:r] != predicate.shape:
        return False
    if r == 0 or op.name in ELEMENTWISE or op.name in ("reshape", "squeeze", "slice"):
        return True
    if op.name == "broadcast_in_dim":
        return tuple(params["broadcast_dimensions"][:r]) == tuple(range(r))
    if op.name == "dot_general":
        (contracted, _), (batch, _) = params["dimension_numbers"]
        keeps = tuple(batch) == tuple(range(len(batch))) and min(contracted, default=r) >= r
        return keeps and var is op.inputs[0] and var is not op.inputs[1]
    if op.name == "gather":
        return var is op.inputs[1] and min(params["dimension_numbers"].offset_dims, default=r) >= r
    return op.name.startswith("reduce_") and min(params.get("axes") or [0]) >= r


def _outside(last: Any, need: Conditions, index: Any, *predicates: Any) -> list[jax.Array]:
    if isinstance(last, tuple):
        columns = [(index[..., i] < 0) | (index[..., i] > end) for i, end in enumerate(last)]
        outside = jnp.any(jnp.stack(columns), axis=0)
    else:
        outside = (index < 0) | (index > last)
    leading = [p.reshape(p.shape + (1,) * (outside.ndim - p.ndim)) for p in predicates]
    return [outside & holds(need, leading)]


def _poison(value: jax.Array, *flags: jax.Array) -> list[jax.Array]:
    wrong = jnp.stack([jnp.any(flag) for flag in flags]).any()
    return [value + jnp.where(wrong, jnp.nan, 0).astype(value.dtype)]


def _bounds(program: Program, op: Op) -> Iterator[Bound]:
    """Yields the indices of `op`, as the user wrote them and then as JAX passes them on."""
    for index, last in _operands(program, op):
        yield from _unwrapped(program, index)
        yield index, last


def _operands(program: Program, op: Op) -> Iterator[Bound]:
    shape = op.inputs[0].shape if op.inputs else ()
    if op.name in ("dynamic_slice", "dynamic_update_slice"):
        window = op.params.get("slice_sizes") or op.inputs[1].shape
        starts = op.inputs[len(op.inputs) - len(shape) :]
        yield from ((i, n - w) for i, n, w in zip(starts, shape, window, strict=True))
    elif op.name == "gather" and not _is_deliberate(program, op):
        axes = op.params["dimension_numbers"].start_index_map
        if axes:
            yield op.inputs[1], tuple(shape[a] - op.params["slice_sizes"][a] for a in axes)
    elif op.name.startswith("scatter"):
        axes = op.params["dimension_numbers"].scatter_dims_to_operand_dims
        if axes:
            yield op.inputs[1], tuple(shape[a] - 1 for a in axes)
    elif op.name == "cond" and (clamp := program.made_by(op.inputs[0], "clamp")):  # lax.switch
        yield clamp.inputs[1], len(op.params["branches"]) - 1


def _is_deliberate(program: Program, gather: Op) -> bool:
    """Whether the user asked `take` to clip, or gave a `fill_value`."""
    fill = gather.params["fill_value"]
    if gather.params["mode"] == GatherScatterMode.FILL_OR_DROP and fill is not None:
        # The default is NaN, or an extreme of the integer type.
        return bool(abs(fill) < 2**31 - 1 or np.isinf(fill)) and gather.outputs[0].dtype != bool
    # Under vmap, a plain `a[i]` clips as well, but only after wrapping.
    wraps = any(_unwrapped(program, gather.inputs[1]))
    return gather.params["mode"] == GatherScatterMode.CLIP and not wraps


def _unwrapped(program: Program, index: Var) -> Iterator[Bound]:
    """Yields each `i` in the `where(i < 0, i + n, i)` by which jax.numpy made `index`."""
    if move := program.made_by(index, *MOVES):
        for var in move.inputs:
            yield from _unwrapped(program, var)
    elif (wrap := program.made_by(index, "select_n")) and len(wrap.inputs) == 3:
        negative, raw, shifted = wrap.inputs
        test, add = program.made_by(negative, "lt"), program.made_by(shifted, "add")
        is_wrap = test.inputs[0] is raw if test else negative not in program.producer  # by NumPy
        if is_wrap and add and add.inputs[0] is raw:
            n = add.inputs[1].constant
            while narrowed := program.made_by(raw, "convert_element_type"):
                if not jnp.issubdtype(narrowed.inputs[0].dtype, jnp.integer):
                    break
                raw = narrowed.inputs[0]
            yield raw, np.iinfo(np.int32).max if n is None or n.shape else int(n) - 1
