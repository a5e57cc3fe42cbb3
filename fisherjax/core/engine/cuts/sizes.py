"""How much is computed at once, and what is too large to compute at all."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fisherjax.core.engine.cuts.cut import Cut
from fisherjax.core.engine.cuts.taps import total_work
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.tracing.modes import Modes
from fisherjax.core.tracing.program import iterates, total_size

_MEMORY = 1 << 20  # numbers in flight for one chunk
_MOST_ROWS, _MOST_COLUMNS = 2048, 32  # of a chunk on a CPU, and of a Hessian in one derivative
_LEAST_ALONE, _LEAST_NARROW, _LEAST_WIDE = 512, 128, 256  # rows, even if they overflow the cache
_NARROW = 400  # coefficients, up to which a design is narrow
_UNROLLED = 1000  # numbers for each row, up to which a Hessian is written out entry by entry


class ChunkShape(NamedTuple):
    rows: int
    columns: int  # of a Hessian
    unrolled: bool  # whether the Hessian is written out entry by entry


def _unrolls(cut: Cut, modes: Modes) -> bool:
    """Returns whether the Hessian is in a few scalars, and the function short enough to repeat."""
    varying = (*cut.etas, *cut.direct)
    return (
        modes == Modes()
        and all(var.size == 1 for var in varying)
        and len(cut.direct) > 3
        and len(varying) * (len(varying) + cut.width) <= _UNROLLED
    )


def chunk_shape(
    cut: Cut, modes: Modes, order: int, alone: bool, unroll: bool = False, extra: int = 0
) -> ChunkShape:
    """Returns enough rows to spread the cost of starting an operation, yet stay in the cache.

    `extra` counts the numbers that a job needs for each row, beyond the derivatives of its value.
    """
    m, d = total_size(cut.etas), total_size(cut.direct)
    width = cut.width * (1 if modes.reverse else m + d)
    unrolled = unroll and _unrolls(cut, modes)
    together = order == 2 and not unrolled
    # One long recursion, such as a filter, takes hardly longer for many columns than for one.
    room = _MEMORY * (8 if width < _MEMORY // 8 else 256)
    columns = int(np.clip(room // width, 1, min(m + d, _MOST_COLUMNS))) if together else 1
    design = sum(total_size(p.coefficients) for p in cut.predictors)
    looked_up = total_size(op.outputs[0] for op in cut.lookups)
    assembly = m * (design + looked_up + m + d) + looked_up * (design + looked_up + d) + d
    per_row = width * columns + assembly + total_size(cut.likelihood.data) + extra
    if not on_cpu():
        return ChunkShape(max(1, 32 * _MEMORY // per_row), columns, unrolled)
    cached = _MEMORY // (2 if alone else 16) // per_row
    least = _LEAST_ALONE if alone else _LEAST_NARROW if design <= _NARROW else _LEAST_WIDE
    rows = max(1, min(max(cached, least), _MOST_ROWS, 4 * _MEMORY // per_row))
    # Just short of a power of two, at which the columns of a transpose fight for cache lines.
    rows = 1 << (rows.bit_length() - 1)
    return ChunkShape(rows - 8 if rows > 64 else rows, columns, unrolled)


@lru_cache(maxsize=128)
def row_work(cut: Cut, order: int) -> float:
    """Returns how many numbers a row's derivatives hold. A solver's unknown steps count as inf."""
    ops = cut.likelihood.program.ops
    if any(map(iterates, ops)):
        return math.inf
    numbers = total_work(ops) + total_size(cut.likelihood.data)
    return numbers * total_size((*cut.etas, *cut.direct)) ** (order - 1)
