"""Whether two fits saw the same responses in the same rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.data import first_rows
from fisherjax.core.inputs.hashing import differ, fingerprint, pairing
from fisherjax.core.runtime.arrays import Array, Scalar, frozen, is_traced, namespace, on_host
from fisherjax.core.tracing.primitives import ELEMENTWISE

_NARROW = 8  # columns of an array of responses that count as responses of their own


def fingerprint_of(problem: Problem) -> Array:
    """Returns the two sums of `hashing.fingerprint` for each response that the model reads."""
    count, weights = len(problem.likelihood.responses), frozen(problem.rows.weights)

    def sums(leaves: Sequence[Array], weights: Array | None, first: int) -> Array:
        found = [fingerprint(column, weights, first) for column in _columns(leaves[:count])]
        return namespace(found).stack(found or [np.zeros(2)])

    if not problem.joint:
        return _over_rows(problem, sums, count)
    # The weights of a joint model belong to its contributions, which need not match its rows.
    leaves = [_on_host(leaf)[0] for leaf in problem.rows.data[:count]]
    found = sums([leaf.reshape(leaf.shape or 1) for leaf in leaves], None, 0)
    if weights is None:
        return found
    return found + fingerprint(np.zeros(weights.size), weights[0] - 1)


def _on_host(leaf: Array) -> Array:
    is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return on_host(frozen(jax.random.key_data(leaf) if is_key else leaf))


def _over_rows(problem: Problem, sums: Callable[..., Any], count: int) -> Any:
    """Returns `sums(leaves, weights, first)` over all rows, for the first `count` leaves."""

    def of_block(block: Block) -> Any:
        arrays = list(map(_on_host, block.leaves[:count])), frozen(block.weights)
        return sums(*first_rows(arrays, block.n), block.first)

    return sum(problem.rows.blocks(lambda blocks: sum(map(of_block, blocks))))


def _columns(leaves: Sequence[Array]) -> list[Array]:
    def split(leaf: Array) -> list[Array]:
        is_table = leaf.ndim == 2 and leaf.shape[1] <= _NARROW
        return list(leaf.T) if is_table else [leaf]

    return [column for leaf in leaves if leaf.size for column in split(leaf)]


def are_among(some: Array, others: Array, count: Scalar) -> tuple[Array, Array]:
    """Whether each of `some` fingerprints is among the `others`: in any order, and in order."""
    xp = namespace((some, others, count))
    count = xp.asarray(count)[..., None, None, None]
    matches = ~differ(some[..., :, None, :], others[..., None, :, :], count)
    found = matches.any(axis=-2).all(axis=-2)
    return found[..., 0], found.all(axis=-1)


def summed_rows(problem: Problem) -> int | None:
    """Returns how many terms the total of a joint model adds up, if it is plainly one for a row.

    A conditional likelihood reads its first rows only as lags, so their responses do not count.
    """
    likelihood = problem.likelihood
    if not problem.joint or likelihood.value.shape or not likelihood.responses:
        return None
    lengths, totals = set(), {likelihood.value}
    for op in reversed(likelihood.program.ops):
        if totals.isdisjoint(op.outputs):
            continue
        operands = [var for var in op.inputs if var in likelihood.from_y]
        if op.name in ("reduce_sum", "dot_general"):
            lengths |= {var.size for var in operands if var in likelihood.active}
        elif op.name in ELEMENTWISE:
            totals.update(operands)
        else:
            return None
    rows = max(likelihood.responses[0].shape[:1], default=1)
    return min(lengths) if len(lengths) == 1 and rows / 2 < min(lengths) <= rows else None


def are_paired_alike(full: Problem, restricted: Problem) -> bool:
    """Whether each covariate of `restricted` is in `full` too, beside the same responses.

    That tells rows that were sorted from other responses that happen to have the same counts.
    """
    if full.joint or restricted.joint or is_traced((full.rows, restricted.rows)):
        return False
    some, others = (_pairings(problem) for problem in (restricted, full))
    return bool((~differ(some[:, None], others, full.total_weight)).any(axis=1).all())


def _pairings(problem: Problem) -> np.ndarray:
    count = len(problem.likelihood.responses)

    def sums(leaves: Sequence[Array], weights: Array | None, _: int) -> np.ndarray:
        responses: Any = _columns(leaves[:count])
        covariates = (column for leaf in leaves[count:] for column in leaf.reshape(len(leaf), -1).T)
        pairs = [responses, *([*responses, column] for column in covariates)]
        return np.array([pairing(pair, weights) for pair in pairs if pair])

    return _over_rows(problem, sums, len(problem.rows.labels))
