"""How the contributions of a joint model respond to a change in one row.

A term of a time series is a conditional density, so an earlier row moves it either way, with mean
zero. A subject of a Cox model lowers the term of everyone whose risk set holds it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.data import scattered
from fisherjax.core.runtime.arrays import Array, unequal_shares
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import COMPARISONS, ELEMENTWISE, LOGIC, LOOKUPS, MOVES
from fisherjax.core.tracing.program import Op, Program, Var

TRIALS = 24  # rows that are changed in turn
_MOST_SITES = 4
_STEP = 0.05  # of a change, as a share of the spread of the values
_ROUNDINGS = 16  # of a contribution, below which it has not responded
_LOCAL = ELEMENTWISE | MOVES | COMPARISONS | LOGIC | {"poison", "outside", "is_finite"}
_REORDERINGS = frozenset({"sort", "gather", "scatter", "rev"})
_INVARIANT = 1e-3  # the response to all rows, as a share of that to one, which counts as none


class Site(NamedTuple):
    """A value that has an entry for each row along `axis`."""

    var: Var
    axis: int


class Sensitivity(NamedTuple):
    """Sums of responses, for each site and trial. Those under other labels are *spillovers*."""

    net: Array  # (sites, trials, 2): spillovers beside the row's own term, and the largest one
    gross: Array  # likewise, of their sizes
    squares: Array  # likewise
    earlier: Array  # (sites, trials): the sizes of the spillovers before the row
    later: Array
    largest: Array  # response
    own: Array  # the largest response with the row's label
    is_invariant: Array  # (sites,): whether changing all rows alike changes nothing


def _is_long(likelihood: Likelihood, length: int) -> bool:
    return 2 * length >= max(likelihood.value.size, 4)


def _sites(likelihood: Likelihood, var: Var) -> Iterator[Site]:
    is_number = var.dtype.kind in "fi"
    return (Site(var, i) for i, n in enumerate(var.shape) if is_number and _is_long(likelihood, n))


def _from_rows(likelihood: Likelihood) -> set[Var]:
    """Returns the values that depend on the data, or on closed-over arrays of their length."""
    program = likelihood.program
    given = [*likelihood.consts, *(v for v in program.consumers if v.constant is not None)]
    arrays = [var for var in given if any(_is_long(likelihood, n) for n in var.shape)]
    return program.downstream([*likelihood.data, *arrays])


@lru_cache
def predictors(likelihood: Likelihood) -> tuple[Site, ...]:
    """Returns where the parameters first meet the rows, if far rows meet after that."""
    program, rows = likelihood.program, _from_rows(likelihood)
    moving, sites, mixes = likelihood.active & rows, list[Site](), False
    for op in program.ops:
        if moving.isdisjoint(op.outputs):
            continue
        if moving.isdisjoint(op.inputs):  # in a loop they meet out of sight, so take its operands
            is_loop = "scan" in op.names or "while" in op.names
            met = [var for var in op.inputs if var in rows] if is_loop else op.outputs
            sites += [site for var in met for site in _sites(likelihood, var)]
            mixes |= is_loop
        else:
            mixes |= not _is_local(likelihood, op, moving)
    sites.sort(key=lambda site: not site.var.inexact)
    return tuple(dict.fromkeys(sites))[:_MOST_SITES] if mixes else ()


def _is_local(likelihood: Likelihood, op: Op, moving: set[Var]) -> bool:
    """Whether each row of the result of `op` comes from the same row, or from a fixed neighbour."""
    if op.name in _LOCAL:
        return True
    if op.name in LOOKUPS or "scan" in op.names or "while" in op.names or op.name.startswith("cum"):
        return False
    axes = [sum(_is_long(likelihood, n) for n in var.shape) for var in (*op.inputs, *op.outputs)]
    return op.name in ("reduce_sum", "reduce_max", "dot_general") and max(axes) == axes[-1] == 1


@lru_cache
def reordered_leaves(likelihood: Likelihood) -> tuple[Site, ...]:
    """Returns the data with a row for each contribution, if the function may reorder them."""
    rows, size = _from_rows(likelihood), likelihood.value.size
    reorders = any(
        op.name in _REORDERINGS and op.inputs[0] in rows and size in op.inputs[0].shape
        for op in likelihood.program.ops
    )
    leaves = [var for var in likelihood.data if var.shape[:1] == (size,) and var.dtype.kind in "fi"]
    leaves.sort(key=lambda var: not var.inexact)
    return tuple(Site(var, 0) for var in leaves[:_MOST_SITES]) if reorders else ()


@jit(0, 1, brief=True)
def sensitivities(
    likelihood: Likelihood, sites: tuple[Site, ...], inputs: list[Array], labels: Array
) -> Sensitivity:
    """Returns the central differences of the contributions in single rows of each site, as sums."""
    program, size = _with_changes(likelihood, sites), likelihood.value.size
    lengths, index = np.array([var.shape[axis] for var, axis in sites]), jnp.arange(size)
    # The last trial changes every row.
    rows = np.array([[*scattered(TRIALS + 1, length)[1:], -1] for length in lengths.tolist()])
    which = np.broadcast_to(np.arange(len(sites))[:, None], rows.shape)

    def trial(at: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        site, row = at
        up, down = jax.lax.map(
            lambda sign: program(*inputs, site, row, sign)[0], jnp.array([1, -1])
        )
        noise = _ROUNDINGS * jnp.finfo(up.dtype).eps * (abs(up) + 1)
        change = jnp.where(jnp.isfinite(up - down).all() & (abs(up - down) > noise), up - down, 0)
        sizes, offset = abs(change), abs(jnp.asarray(lengths)[site] - size)
        owners = jnp.stack([jnp.where(offset == 0, row, sizes.argmax()), sizes.argmax()])
        is_other = labels != labels[owners][:, None]
        # A row that reaches one term only, as in a matched set, has its whole part in that term.
        spillovers = change * is_other * ((change != 0).sum() > 1)
        return (
            spillovers.sum(axis=1),
            abs(spillovers).sum(axis=1),
            (spillovers**2).sum(axis=1),
            abs(spillovers[0]) @ (index < row - offset),
            abs(spillovers[0]) @ (index > row + offset),
            sizes.max(),
            (sizes * ~is_other[0]).max(),
        )

    sums = jax.lax.map(trial, (which.ravel(), rows.ravel()))
    sums = Sensitivity(*(v.reshape(*rows.shape, *v.shape[1:]) for v in sums), None)  # type: ignore[call-arg]
    is_invariant = sums.largest[:, -1] <= _INVARIANT * sums.largest[:, :-1].max(axis=1)
    return jax.tree.map(lambda v: v[:, :-1], sums)._replace(is_invariant=is_invariant)


def _with_changes(likelihood: Likelihood, sites: tuple[Site, ...]) -> Program:
    """Returns the function with three more inputs: the site and the row to change, and the sign."""
    program = likelihood.program
    choice = tuple(Var((), np.dtype(np.int32)) for _ in range(3))
    changed: dict[Var, Var] = {}
    ops: list[Op] = []

    def change(made: tuple[Var, ...]) -> None:
        for i, (var, axis) in enumerate(sites):
            if var in made:
                before, changed[var] = changed.get(var, var), Var(var.shape, var.dtype)
                ops.append(
                    Op("add", partial(_changed, i, axis), (before, *choice), (changed[var],))
                )

    change(tuple(var for var, _ in sites if var not in program.producer))
    for op in program.ops:
        ops.append(replace(op, inputs=tuple(changed.get(var, var) for var in op.inputs)))
        change(op.outputs)
    outputs = tuple(changed.get(var, var) for var in program.outputs)
    return Program((*program.inputs, *choice), tuple(ops), outputs)


def _changed(i: int, axis: int, value: Any, site: Any, row: Any, sign: Any) -> list[jax.Array]:
    rows = jnp.moveaxis(value, axis, -1)
    step: jax.Array | int = 1
    if value.dtype.kind == "f":
        spread = jnp.nanstd(jnp.where(jnp.isinf(rows), jnp.nan, rows), axis=-1, keepdims=True)
        shares = unequal_shares(spread.size).reshape(spread.shape)
        step = _STEP * jnp.where(spread > 0, spread, 1) * shares
    is_chosen = (site == i) & ((jnp.arange(rows.shape[-1]) == row) | (row < 0))
    return [jnp.moveaxis(rows + is_chosen * sign * step, -1, axis).astype(value.dtype)]
