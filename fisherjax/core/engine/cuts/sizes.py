"""How much is computed at once, and what is too large to compute at all."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fisherjax.core.engine.cuts.cut import Cut
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.tracing.modes import Modes
from fisherjax.core.tracing.program import total_size

_MEMORY = 1 << 20  # numbers in flight for one chunk


class ChunkShape(NamedTuple):
    rows: int
    columns: int  # of a Hessian
    unrolled: bool  # whether the Hessian is written out entry by entry


def _unrolls(cut: Cut, modes: Modes) -> bool:
    """Whether the Hessian is in a few scalars, of a function short enough to write out for each."""
    varying = (*cut.etas, *cut.direct)
    return (
        modes == Modes()
        and all(var.size == 1 for var in varying)
        and len(cut.direct) > 3
        and len(varying) * (len(varying) + cut.width) <= 1000
    )


def chunk_shape(
    cut: Cut, modes: Modes, order: int, alone: bool, unroll: bool = False, extra: int = 0
) -> ChunkShape:
    """Enough rows to spread the cost of starting an operation, and few enough to stay in cache.

    `extra` counts the numbers that a job needs for each row, beyond the derivatives of its value.
    """
    m, d = total_size(cut.etas), total_size(cut.direct)
    width = cut.width * (1 if modes.reverse else m + d)
    unrolled = unroll and _unrolls(cut, modes)
    together = order == 2 and not unrolled
    # One long recursion, such as a filter, takes hardly longer for many columns than for one.
    room = _MEMORY * (8 if width < _MEMORY // 8 else 256)
    columns = int(np.clip(room // width, 1, min(m + d, 32))) if together else 1
    design = sum(total_size(p.coefficients) for p in cut.predictors)
    looked_up = total_size(op.outputs[0] for op in cut.lookups)
    assembly = m * (design + looked_up + m + d) + looked_up * (design + looked_up + d) + d
    per_row = width * columns + assembly + total_size(cut.likelihood.data) + extra
    if not on_cpu():
        return ChunkShape(max(1, 32 * _MEMORY // per_row), columns, unrolled)
    cached = _MEMORY // (2 if alone else 16) // per_row
    least = 512 if alone else 128 if design <= 400 else 256
    rows = max(1, min(max(cached, least), 2048, 4 * _MEMORY // per_row))
    # Just short of a power of two, at which the columns of a transpose fight for cache lines.
    rows = 1 << (rows.bit_length() - 1)
    return ChunkShape(rows - 8 if rows > 64 else rows, columns, unrolled)


@lru_cache(maxsize=128)
def row_work(cut: Cut, order: int) -> float:
    """The numbers in a row's derivatives. A solver's steps are not known, so they count as many."""
    likelihood = cut.likelihood
    if any("while" in op.names for op in likelihood.program.ops):
        return math.inf
    whole = sum(op.work + total_size(op.outputs) for op in likelihood.program.ops)
    return (whole + total_size(likelihood.data)) * total_size((*cut.etas, *cut.direct)) ** (
        order - 1
    )
