"""Sums that tell data sets apart, and that add up over batches and over repeated rows.

Numbers are rounded to single precision first, so that their type and last digits do not count.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, Scalar, is_traced, namespace

_BLOCK = 1 << 15  # numbers that are hashed at once, in the cache
_ROUNDINGS, _SCATTER = 64, 1e-6  # a sum's error: in epsilons for each row, and for the root of n
_ODD = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # multipliers that spread the bits


def _mixed(bits: Array) -> Array:
    bits = (bits ^ (bits >> 16)) * _ODD[0]
    return (bits ^ (bits >> 15)) * _ODD[1]


def _hashed(values: Array) -> Array:
    """Returns 32 bits for each number."""
    if values.dtype.kind == "c":
        return _mixed(_hashed(values.real)) + _hashed(values.imag)
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    # Adding 0 would make -0 into 0, but XLA drops it.
    rounded = jnp.where(rounded == 0, 0, rounded) if is_traced(values) else rounded + 0
    return _mixed(rounded.view(np.uint32) + _ODD[1])


def _total(bits: Array, weights: Array | None) -> Any:
    """Returns the weighted sum over rows of numbers between -1 and 1."""
    signed = bits.view(np.int32).reshape(len(bits), -1)
    if weights is None:
        return signed.sum(dtype=float if is_traced(bits) else np.int64) / 2**31
    return (weights * signed.sum(axis=1, dtype=float)).sum() / 2**31


def _in_blocks(f: Callable[..., Any], leaves: Sequence[Array], weights: Array | None) -> Any:
    """Returns the sum of `f(first, leaves, weights)` over runs of rows."""
    n = len(leaves[0])
    if is_traced((leaves, weights)):
        return f(0, list(map(jnp.asarray, leaves)), weights)
    size = max(1, _BLOCK * n // max(1, *(leaf.size for leaf in leaves)))
    runs = (slice(first, first + size) for first in range(0, n, size))
    return sum(
        f(run.start, [leaf[run] for leaf in leaves], None if weights is None else weights[run])
        for run in runs
    )


def fingerprint(leaf: Array, weights: Array | None, first: int = 0) -> Array:
    """Returns two sums over the entries of `leaf`. Only the second depends on their order.

    `first` is the place of its first row in the data.
    """

    def sums(start: int, leaves: list[Array], weights: Array | None) -> Array:
        bits = _hashed(leaves[0])
        before = np.uint32((first + start) * (bits.size // len(bits)) % 2**32)
        places = namespace(bits).arange(bits.size, dtype=np.uint32).reshape(bits.shape) + before
        totals = _total(bits, weights), _total(_mixed(bits + places * _ODD[0]), weights)
        return namespace(totals).stack(totals)

    return _in_blocks(sums, [leaf], weights)


def pairing(leaves: Sequence[Array], weights: Array | None) -> float:
    """Returns a sum that ignores the order of the rows, but not which values share a row."""

    def total(_: int, parts: list[Array], weights: Array | None) -> Any:
        row: Array = np.zeros(len(parts[0]), np.uint32)
        for part in parts:
            bits = _hashed(part).reshape(len(part), -1)
            if bits.shape[1] > 1:
                bits = _mixed(bits + np.arange(bits.shape[1], dtype=np.uint32) * _ODD[0])
            row = _mixed(row + bits.sum(axis=1, dtype=np.uint32))
        return _total(row, weights)

    return _in_blocks(total, leaves, weights)


def differ(a: Scalar, b: Scalar, count: Scalar) -> Any:
    """Returns whether two such sums, over rows of total weight `count`, differ beyond rounding."""
    eps = max(np.finfo(np.result_type(getattr(v, "dtype", float))).eps for v in (a, b))
    return abs(a - b) > _ROUNDINGS * eps * count + _SCATTER * count**0.5
