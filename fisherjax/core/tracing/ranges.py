"""Where a value must lie, as far as the operations that compute it show."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.tracing.primitives import LOOKUPS, MOVES
from fisherjax.core.tracing.program import Program, Var

_DEPTH = 8  # of operations that are followed
_ROUNDINGS = 8  # by which a sum of probabilities may pass 1


class Range(NamedTuple):
    lo: float = -math.inf
    hi: float = math.inf

    def is_within(self, other: "Range") -> bool:
        return other.lo <= self.lo and self.hi <= other.hi


_KNOWN = {
    **dict.fromkeys(("logistic", "ndtr", "softmax"), Range(0, 1)),
    **dict.fromkeys(("square", "abs", "sqrt", "rsqrt"), Range(0, math.inf)),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), Range(-1, 1)),
    "erfc": Range(0, 2),
}
_RISING: dict[str, np.ufunc] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "add": np.add,
    "logaddexp": np.logaddexp,
    "max": np.maximum,
    "min": np.minimum,
}


def range_of(program: Program, var: Var, depth: int = _DEPTH) -> Range:
    """Returns ends that every entry of `var` lies between, for any inputs."""
    if isinstance(var.constant, np.ndarray) and var.size and var.dtype.kind != "c":
        return Range(float(var.constant.min()), float(var.constant.max()))
    if not depth or not (op := program.producer.get(var)):
        return Range()
    if op.name in _KNOWN or (op.name == "integer_pow" and op.params["y"] % 2 == 0):
        return _KNOWN.get(op.name, _KNOWN["square"])
    operands = {"select_n": op.inputs[1:], **dict.fromkeys((*LOOKUPS, "hold"), op.inputs[:1])}
    parts = [range_of(program, v, depth - 1) for v in operands.get(op.name, op.inputs)]
    if op.name in MOVES or op.name in operands or op.name == "confine":
        return Range(min(part.lo for part in parts), max(part.hi for part in parts))
    if op.name in ("neg", "sub"):
        parts[-1] = Range(-parts[-1].hi, -parts[-1].lo)
    if op.name == "neg":
        return parts[0]
    with np.errstate(all="ignore"):
        if rising := _RISING.get("add" if op.name == "sub" else op.name):
            return Range(*rising(*map(np.array, parts)))
        if op.name == "mul":
            corners = np.nan_to_num(np.outer(parts[0], parts[1]), posinf=math.inf, neginf=-math.inf)
            return Range(corners.min(), corners.max())
    is_positive = op.name in ("div", "reduce_sum", "cumsum") and min(p.lo for p in parts) >= 0
    return Range(0, math.inf) if is_positive else Range()


def nan_outside(domain: Range, tested: jax.Array, value: jax.Array | None = None) -> jax.Array:
    """Returns `value`, by default `tested`, with NaN where `tested` is outside `domain`."""
    value, slack = tested if value is None else value, _ROUNDINGS * jnp.finfo(tested.dtype).eps
    outside = (tested < domain.lo - slack) | (tested > domain.hi + slack)
    return value + jnp.where(outside, jnp.nan, 0).astype(value.dtype)
