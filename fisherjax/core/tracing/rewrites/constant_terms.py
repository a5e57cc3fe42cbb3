"""Terms that a 0 or an inf in the data makes constant, as `(dose / ec50) ** hill` is at dose 0.

The chain rule gives 0 · inf there. So each entry that the data alone fix is *pinned*, and is held
constant on both sides of any operation that is singular at it. A 0 that the parameters happen to
give is not pinned: its derivative is left as it is, and refused if it is not finite.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import and_, or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import unequal_shares
from fisherjax.core.runtime.internals import LOGSUMEXP
from fisherjax.core.tracing.primitives import INCOMPLETE, LOOKUPS, MOVES
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.reversal import without_derivative
from fisherjax.core.tracing.rewrites import singularities
from fisherjax.core.tracing.rewrites.singularities import Singularities, is_relu, may_cancel

type Mask = Var | bool  # which entries of a value, or all or none of them

_NUDGE = 1e-3  # of the parameters, relative to their size
_ROUNDINGS = 16  # of its terms, that are left in a sum which cancels
_LINEAR = MOVES | {"reduce_sum", "cumsum", "reduce_max", "reduce_min"}
_SCALINGS = "mul", "div", "convert_element_type"
_RECIPROCAL_ROOTS = {"sqrt": 2, "cbrt": 3}


class NoRoom(Exception):
    """The function with its constant terms held would take too long to compile."""


def hold_constant_terms(
    program: Program, found: Singularities, data: Iterable[Var], room: float
) -> Program:
    """Returns the same function, with derivatives of 0 where the data make a term constant.

    Raises:
        NoRoom: If that adds more operations than there is `room` for.
    """
    if not (singular := set(filter(found.is_singular, program.ops))):
        return program
    writer = _Writer(program, found, set(data))
    special = {"dot_general": writer.hold_product, LOGSUMEXP: writer.hold_log_sum}
    for op in program.ops:
        if op in singular:
            special.get(op.name, writer.hold_around)(op)
        else:
            writer.ops.append(op)
        if len(writer.ops) > len(program.ops) + room:
            raise NoRoom
    return replace(program, ops=tuple(writer.ops))


def _held(value: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, jax.lax.stop_gradient(value), value)


def _without_inf(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(value), 0, value)


class _Writer:
    """Writes the new operations. A mask is computed only when one of them needs it."""

    def __init__(self, program: Program, found: Singularities, data: set[Var]) -> None:
        self.program, self.found, self.data = program, found, data
        self.ops: list[Op] = []
        self._pinned: dict[Var, Mask] = {}

    def hold_around(self, op: Op) -> None:
        """Writes `op` with its operands held, for reverse mode, and its result, for forward."""
        (result,) = op.outputs
        at_finite = self.found.is_singular_at_finite(op)
        mask = self._any([*map(self.infinite, op.inputs), at_finite and self._critical(op)])
        if isinstance(mask, bool):
            self.ops.append(op)
            return
        inputs = [self._hold(var, mask) if var in self.found.active else var for var in op.inputs]
        (raw,) = self._rerun(op, *inputs)
        if at_finite and (factors := self._data_factors(op)):
            raw = self._entrywise("hold", _guard_roots, raw, mask, self._power(op), *factors)
        self._hold_as(result, raw, mask)

    def hold_log_sum(self, op: Op) -> None:
        """Writes a `logsumexp` that is held where all terms are -inf, and its weights NaN."""
        terms, *others = op.inputs
        if isinstance(mask := self.infinite(terms), Var):
            terms = self._hold(terms, mask)
        (result,), (raw,) = op.outputs, self._rerun(op, terms, *others)
        is_empty = self._entrywise("pinned", jnp.isneginf, raw)
        is_pinned = self.pinned(result) if result in self.found.after_poles else True
        self._hold_as(result, raw, self._all([is_empty, is_pinned]))

    def hold_product(self, op: Op) -> None:
        """Writes `x @ beta` for an inf in `x`, whose other entries then do not matter."""
        place = int(op.inputs[0] in self.found.active)
        if op.inputs[place] in self.found.active:
            self.ops.append(op)
            return
        inputs, fixed = list(op.inputs), op.inputs[place]
        inputs[place] = self._entrywise("arithmetic", _without_inf, fixed)
        (finite,), whole = self._rerun(op, *inputs), _like(op.outputs[0])

        def run(*operands: jax.Array) -> list[jax.Array]:
            (value,) = op.run(*jax.lax.stop_gradient(operands))
            return [jnp.where(jnp.isfinite(value), 0, value)]

        self.ops.append(Op("overflow", run, op.inputs, (whole,)))
        self.ops.append(Op("add", lambda a, b: [a + b], (finite, whole), op.outputs))

    def pinned(self, var: Var) -> Mask:
        """Returns which entries of `var` stay as they are when the parameters move."""
        if var not in self.found.active or var not in self.found.constant:
            return var not in self.found.active
        if var not in self._pinned:
            self._pinned[var] = self._through(self.program.producer[var], var)
        return self._pinned[var]

    def infinite(self, var: Var) -> Mask:
        """Returns which entries are pinned at inf. Only a pole gives one that is not pinned."""
        if var not in self.found.infinite:
            return False
        is_pinned = self.pinned(var) if var in self.found.after_poles else True
        return self._all([self._entrywise("pinned", jnp.isinf, var), is_pinned])

    def _critical(self, op: Op) -> Mask:
        """Returns the pinned entries where `op` is singular. The design may move the others."""
        var, points = singularities.critical_operand(op), singularities.CRITICAL_VALUES[op.name]
        at_point = self._entrywise("pinned", lambda v: reduce(or_, (v == p for p in points)), var)
        return self._all([at_point, self.pinned(var)])

    def _zero(self, var: Var) -> Mask:
        if var not in self.found.zero:
            return False
        return self._all([self._entrywise("pinned", lambda v: v == 0, var), self.pinned(var)])

    def _through(self, op: Op, result: Var) -> Mask:
        """Returns the pinned entries of a `result` of `op`."""
        if op.name in ("select_n", *LOOKUPS, *_LINEAR):
            return self._rearranged(op, result)
        if op.name == "dot_general":
            return self._product(op)
        if op.name == LOGSUMEXP:
            logs = self._entrywise("arithmetic", jnp.log, self._moving(op.inputs[0]))
            (raw,) = self._rerun(op, logs, *op.inputs[1:])
            return self._entrywise("pinned", jnp.isneginf, raw)
        causes = [self._all(map(self.pinned, op.inputs))]
        if is_relu(op):
            return self._any([*causes, self._entrywise("pinned", lambda v: v < 0, *op.inputs)])
        if op.name in ("max", "min"):
            wins = jnp.greater if op.name == "max" else jnp.less
            for a, b in op.inputs, op.inputs[::-1]:
                causes.append(self._all([self.pinned(a), self._entrywise("pinned", wins, a, b)]))
                # |u|² + |v|² - 2 u·v on a diagonal is rounding error, which a floor of 0 cuts off.
                if a not in self.found.active and self.program.made_by(b, "add", "sub"):
                    causes.append(self._all([self._zero(a), self._always_zero(b)]))
        if may_cancel(self.program, op):
            causes.append(self._always_zero(result))
        if op.name not in singularities.CHOICES:
            causes += map(self.infinite, op.inputs)
        if op.name in ("mul", "div"):
            causes += map(self._zero, op.inputs)
        if op.name in ("pow", "xlogy", "xlog1py"):
            causes.append(self._zero(op.inputs[0]))
        if op.name in (*INCOMPLETE, "xlogy"):
            causes.append(self._zero(op.inputs[-1]))
        return self._any(causes)

    def _always_zero(self, var: Var) -> Var:
        """Returns which entries of a sum are 0 here, and but for rounding at other parameters."""
        term = self.program.producer[var].inputs[0]
        part = self.program.part(self.program.inputs, [var])
        part = part.part([each for each in part.inputs if each in part.consumers], [var])

        def nudged(source: Var, value: jax.Array) -> jax.Array:
            steps = _NUDGE * unequal_shares(source.size).reshape(source.shape).astype(source.dtype)
            return value + steps * (abs(value) + _NUDGE)

        def run(here: jax.Array, size: jax.Array, *values: jax.Array) -> list[jax.Array]:
            pairs = zip(part.inputs, jax.lax.stop_gradient(values), strict=True)
            (there,) = part(*(nudged(v, at) if v in self.found.active else at for v, at in pairs))
            rounding = _ROUNDINGS * jnp.finfo(var.dtype).eps * abs(size)
            return [(here == 0) & (abs(there) <= rounding)]

        mask = Var(var.shape, np.dtype(bool))
        self.ops.append(Op("predicates", run, (var, term, *part.inputs), (mask,)))
        return mask

    def _rearranged(self, op: Op, result: Var) -> Mask:
        """Returns where `op` gives 0 from a 1 for each entry that moves and a 0 for each other."""
        outputs = self._rerun(op, *(self._moving(var) if var.inexact else var for var in op.inputs))
        return self._entrywise("pinned", lambda v: v == 0, outputs[op.outputs.index(result)])

    def _product(self, op: Op) -> Mask:
        """Returns the sums of products in which each term has a factor of 0, or nothing moves."""
        (terms,) = self._rerun(op, *(self._indicator(var, self._zero(var)) for var in op.inputs))
        return self._any([self._entrywise("pinned", lambda v: v == 0, terms), self._whole(op)])

    def _whole(self, op: Op) -> Mask:
        """Returns whether every entry of every operand is pinned."""
        masks = [self.pinned(var) for var in op.inputs]
        for i, mask in enumerate(masks):
            if isinstance(mask, Var):
                masks[i] = every = Var((), np.dtype(bool))
                self.ops.append(Op("reduce_and", lambda v: [v.all()], (mask,), (every,)))
        return self._all(masks)

    def _moving(self, var: Var) -> Var:
        return self._indicator(var, self.pinned(var))

    def _indicator(self, like: Var, mask: Mask) -> Var:
        """Returns a value of that type, which is 0 under `mask` and 1 elsewhere."""
        flags, one = _as_var(mask), Var((), like.dtype, np.ones((), like.dtype))
        few = self._entrywise("arithmetic", lambda one, flags: jnp.where(flags, 0, one), one, flags)
        rank, indicator = len(like.shape), _like(like)
        axes = tuple(range(rank - len(few.shape), rank))
        params: dict[str, Any] = {"shape": like.shape, "broadcast_dimensions": axes}

        def spread(value: jax.Array) -> list[jax.Array]:
            return [jax.lax.broadcast_in_dim(value, **params)]

        self.ops.append(Op("broadcast_in_dim", spread, (few,), (indicator,), params))
        return indicator

    def _rerun(self, op: Op, *inputs: Var) -> tuple[Var, ...]:
        """Writes `op` on other `inputs`, and returns its new outputs."""
        self.ops.append(replace(op, inputs=inputs, outputs=tuple(map(_like, op.outputs))))
        return self.ops[-1].outputs

    def _hold(self, var: Var, mask: Var) -> Var:
        return self._entrywise("hold", _held, var, mask)

    def _hold_as(self, result: Var, raw: Var, mask: Mask) -> None:
        self.ops.append(Op("hold", lambda *v: [_held(*v)], (raw, _as_var(mask)), (result,)))

    def _entrywise(self, name: str, f: Callable[..., jax.Array], *inputs: Var) -> Var:
        shape = np.broadcast_shapes(*(var.shape for var in inputs))
        result = Var(shape, np.dtype(bool) if name == "pinned" else inputs[0].dtype)
        self.ops.append(Op(name, lambda *values: [f(*values)], inputs, (result,)))
        return result

    def _all(self, masks: Iterable[Mask]) -> Mask:
        return self._joined(and_, False, list(masks))

    def _any(self, masks: Iterable[Mask]) -> Mask:
        return self._joined(or_, True, list(masks))

    def _joined(self, join: Callable[..., Any], decisive: bool, masks: list[Mask]) -> Mask:
        known = [mask for mask in masks if isinstance(mask, Var)]
        if any(mask is decisive for mask in masks) or not known:
            return reduce(join, (mask for mask in masks if isinstance(mask, bool)), not decisive)
        return reduce(partial(self._entrywise, "pinned", join), known)

    def _power(self, op: Op) -> Var:
        if op.name == "pow":
            return op.inputs[1]
        dtype = op.outputs[0].dtype
        return Var((), dtype, np.asarray(1 / _RECIPROCAL_ROOTS[op.name], dtype))

    def _data_factors(self, op: Op) -> list[Var]:
        """Returns the columns by which the base of a root or a power is multiplied."""

        def factors(var: Var) -> list[Var]:
            if step := self.program.made_by(var, *_SCALINGS):
                return [found for each in step.inputs for found in factors(each)]
            source = self.program.origin(var, *MOVES)
            return [var] if source in self.data and source.inexact else []

        return factors(op.inputs[0]) if op.name in ("pow", *_RECIPROCAL_ROOTS) else []


def _as_var(mask: Mask) -> Var:
    return mask if isinstance(mask, Var) else Var((), np.dtype(bool), np.asarray(mask))


def _like(var: Var) -> Var:
    return Var(var.shape, var.dtype)


def _guard_roots(
    value: jax.Array, mask: jax.Array, power: jax.Array, *factors: jax.Array
) -> jax.Array:
    """Returns `value`, without a derivative in a factor of 0 if the `power` is 1 or less.

    A gradient in the design would move that factor, and the result would not stay constant.
    """
    for factor in factors:
        refused, factor = jnp.broadcast_arrays(mask & (power <= 1) & (factor == 0), factor)
        value *= 1 + without_derivative(refused.ravel(), factor.ravel()).reshape(factor.shape)
    return value
