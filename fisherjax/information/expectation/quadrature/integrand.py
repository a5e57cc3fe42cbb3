"""A model with a support, traced and cut, and the moments of its score in a chunk of rows."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from fisherjax.core.engine.cuts.entrywise import Entangled
from fisherjax.core.engine.cuts.head import Head
from fisherjax.core.engine.cuts.jacobians import Linear
from fisherjax.core.engine.cuts.seam import Seam, split_at_y
from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.parameters import laid_out
from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.lobatto import NODES
from fisherjax.core.integrate.moments import Moments, integrate, typical
from fisherjax.core.integrate.supports import Support
from fisherjax.core.runtime.arrays import Flag, PyTree
from fisherjax.core.runtime.control import map_groups
from fisherjax.core.runtime.precision import widened
from fisherjax.core.tracing.booleans import inverted
from fisherjax.core.tracing.reversal import in_any_mode, without_derivative
from fisherjax.errors import ModelError
from fisherjax.information.expectation.job import unstopped
from fisherjax.information.given import Given
from fisherjax.models.calling import one_value
from fisherjax.models.model import Model

_MOST_AXES = 3  # of a y that must show them
_NUMBERS = 1 << 22  # in flight while the entries of one chunk are integrated


@dataclass(frozen=True)
class Integrand:
    """One density for each entry of y in each row. `values` are the seam's, with leading rows."""

    seam: Seam
    head: Head
    structure: PyTreeDef  # of the support, whose leaves are the last of the seam's values
    entries: tuple[int, ...]
    normalized: bool
    centred: bool = True  # whether a score must have mean zero
    marches: bool = True  # or else a sum that needs more than its first terms does not settle

    @property
    def support(self) -> Support:
        """With variables for its leaves."""
        leaves = self.seam.fixed[len(self.seam.fixed) - self.structure.num_leaves :]
        return self.structure.unflatten(leaves)

    @property
    def iterates(self) -> bool:
        return bool(self.support.intervals or self.support.ranges)

    @property
    def is_shared(self) -> bool:
        """Whether every row has the same densities, once their locations are set aside."""
        own = {*self.seam.varying, *self.seam.fixed} - {var for var, _ in self.seam.locations}
        return own.isdisjoint(self.seam.body.per_row)

    @property
    def numbers(self) -> int:
        """In flight for one density."""
        nodes = 2 * NODES * self.iterates + sum(v.shape[-1] for v in self.support.atoms)
        return nodes * (self.head.width + self.head.size) + 4 * self.head.size**2

    def moments(self, values: list[Any], live: Flag) -> Moments:
        """Returns the moments. Only `second` has derivatives, and it is 0 where not finite."""
        inputs, count = self.batched(values)

        def run(live: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, Moments]:
            size = max(1, _NUMBERS // self.numbers)
            found = _in_batches(partial(self._integrate, live), list(inputs), count, size)
            finite = jnp.isfinite(found.second).all(axis=(0, 1))
            return jnp.where(finite, found.second, 0), found

        second, found = in_any_mode(run)(jnp.reshape(live, 1), *inputs)
        # Nodes cannot follow a kink whose place is not known.
        for i in self.head.bending if self.iterates else ():
            second += without_derivative(found.rough, inputs[i])
        # Nor can they be placed in an interval that is about to open.
        for lo, hi in self._densities(inputs, count)[1].intervals:
            second += without_derivative(jnp.broadcast_to(lo == hi, count), hi - lo)
        return found._replace(second=second)

    def for_rows(self, moments: Moments, n: int) -> Moments:
        """Returns moments that all rows share, repeated for each of `n`."""
        repeats = n * math.prod(self.entries) // len(moments.mass)
        return jax.tree.map(lambda v: jnp.tile(v, repeats), moments)

    def jacobian(self, linear: list[Linear], n: int, columns: int) -> jax.Array:
        """Returns J, shaped (densities in `n` rows, entries of the score, columns)."""
        count, blocks = n * math.prod(self.entries), []
        for (_, J), var in zip(linear, self.head.varying, strict=False):
            assert J is not None
            J = self._spread(J, n, len(var.shape) + 1) if self.support.entrywise else J
            J = J.reshape(len(J), -1, columns)
            blocks.append(jnp.broadcast_to(J, (count, *J.shape[1:])))
        none = jnp.zeros((count, 0, columns), self.head.dtype)
        return jnp.concatenate(blocks or [none], axis=1)

    def typical(self, values: list[jax.Array], n: int) -> jax.Array:
        """Returns a y for each of `n` rows that is not improbable."""
        y = typical(*self.densities(values)).reshape(-1, *self.entries)
        return jnp.broadcast_to(y, (n, *self.entries)) + self.origin(values, n)

    def origin(self, values: list[jax.Array], n: int) -> jax.Array:
        """Returns what y is measured from, for each of `n` rows."""
        known = dict(zip((*self.seam.varying, *self.seam.fixed), values, strict=True))
        total = jnp.zeros(n * math.prod(self.entries), self.head.dtype)
        for var, sign in self.seam.locations:
            total += sign * self._spread(known[var], n, 0)
        return total.reshape(n, *self.entries)

    def densities(self, values: list[jax.Array]) -> tuple[Density, Support]:
        return self._densities(*self.batched(values))

    def _integrate(self, live: jax.Array, inputs: list[jax.Array], count: int) -> Moments:
        live = jnp.broadcast_to(live, count)
        return integrate(*self._densities(inputs, count), live, self.marches)

    def _densities(self, inputs: list[jax.Array], count: int) -> tuple[Density, Support]:
        own = len(self.head.inputs)
        return Density(inputs[:own], self.head, count, self.normalized), self.structure.unflatten(
            inputs[own:]
        )

    def batched(self, values: list[jax.Array]) -> tuple[list[jax.Array], int]:
        """Returns the values with a leading axis of densities or of 1, and the densities' count."""
        variables, located = (*self.seam.varying, *self.seam.fixed), dict(self.seam.locations)
        values = [
            jnp.zeros((1,), var.dtype) if var in located else value
            for var, value in zip(variables, values, strict=True)
        ]
        n = max(map(len, values))
        if self.support.entrywise:
            ends = [0] * 2 * len(self.support.intervals + self.support.ranges)
            kept = [
                *(len(v.shape) for v in self.head.inputs),
                *ends,
                *[1] * len(self.support.atoms),
            ]
            values = [
                self._spread(value, n, k, True) for value, k in zip(values, kept, strict=True)
            ]
        return values, n * math.prod(self.entries)

    def _spread(self, value: jax.Array, n: int, kept: int, lazily: bool = False) -> jax.Array:
        """Returns `value` for each entry of `n` rows, on one axis. Its last `kept` axes stay.

        With `lazily`, a value that serves all entries is not repeated.
        """
        missing = len(self.entries) + 1 + kept - value.ndim
        value = jnp.expand_dims(value, range(1, 1 + missing))
        last = value.shape[value.ndim - kept :]
        if not lazily or value.size > math.prod(last):
            value = jnp.broadcast_to(value, (n, *self.entries, *last))
        return value.reshape(-1, *last)


def _in_batches(f: Callable[..., PyTree], inputs: list[jax.Array], count: int, most: int) -> PyTree:
    """Returns `f(inputs, count)`, for `most` densities at a time."""
    if count <= most:
        return f(inputs, count)

    def batch(index: jax.Array) -> PyTree:
        return f([value[index] if len(value) > 1 else value for value in inputs], len(index))

    return map_groups(batch, count, most, axis=-1)


class _Retrace(Exception):
    """The trace found out what y is, and must start again."""

    def __init__(self, support: Support | None, shape: tuple[int, ...] = ()) -> None:
        self.support, self.shape = support, shape


def bind_support(model: Model, given: Given) -> tuple[Problem, Integrand] | None:
    """Returns the problem of the whole function, and its integrand. None if there is no support."""
    working = given.theta.dtype
    seen: list[tuple[Support, bool]] = []  # without its values, and whether it is the real line

    def loglik(params: PyTree, ys: list[jax.Array], *x: PyTree) -> tuple[jax.Array, ...]:
        support, (y,) = model.support_at(params, *x), ys
        if support is None:
            raise _Retrace(None)
        seen.append((jax.tree.map(lambda _: 0, support), support.is_real))
        terms = model.terms(params, y, *x).astype(working)
        if support.entrywise and terms.shape != y.shape and y.size == 1 and terms.ndim >= y.ndim:
            raise _Retrace(support, terms.shape)
        _require_shapes(support, terms.shape, y.shape)
        ends = (jnp.asarray(leaf, working) for leaf in jax.tree.leaves(support))
        return terms if support.entrywise else one_value(terms), *ends

    def traced(dtype: np.dtype, shape: tuple[int, ...] = ()) -> Problem | None:
        try:
            return given.trace(loglik, model.sources, [jax.ShapeDtypeStruct(shape, dtype)])
        except _Retrace as found:
            return None if found.support is None else traced(dtype, found.shape)

    def in_other_forms(support: Support) -> Problem | None:
        """Returns the whole function's problem and its integrand, or None without a support."""
        dtypes = [working] if support.intervals else [widened(np.dtype(int), working), working]
        for shape, dtype in product(_shapes_of_y(given) if support.entrywise else [()], dtypes):
            with suppress(ModelError):
                problem = traced(dtype, shape)
                is_mask = dtype.kind == "i" and problem and inverted(problem.likelihood, {0})
                return traced(np.dtype(bool), shape) if is_mask else problem
        return None

    try:
        problem = traced(working)
    except ModelError:
        if not seen or (problem := in_other_forms(seen[-1][0])) is None:
            raise
    if problem is None:
        return None
    problem, (support, is_real) = unstopped(problem), seen[-1]
    whole, structure, entrywise = problem.likelihood, jax.tree.structure(support), support.entrywise
    try:
        seam, head = split_at_y(whole, is_real, entrywise)
    except Entangled:
        if model.support is None:  # it was read from a distribution, which can also be sampled
            return None
        raise
    return problem, Integrand(seam, head, structure, whole.value.shape, model.normalized)


def _shapes_of_y(given: Given) -> list[tuple[int, ...]]:
    """Returns those to try: axes of 1, which broadcast, and the leading axes of what is given."""
    rows = [leaf.shape[1:] for leaf in given.data.arrays]
    rows += [jnp.shape(leaf) for leaf in laid_out(given.params)[0]]
    leading = (shape[:rank] for shape in rows for rank in range(1, len(shape) + 1))
    return list(dict.fromkeys([*((1,) * rank for rank in range(_MOST_AXES + 1)), *leading]))


def _require_shapes(support: Support, terms: tuple[int, ...], y: tuple[int, ...]) -> None:
    if math.prod(terms) != 1 and not support.entrywise:
        raise ModelError(
            f"The log-likelihood returned shape {terms} for one scalar y. If y is an array of "
            "independent entries, wrap the support in fj.support.independent. If it is a "
            "correlated vector, use fj.gaussian or give a sampler."
        )
    if support.entrywise and (terms != y or not y):
        raise ModelError(
            "With support.independent, the log-likelihood must return one term for each entry of "
            f"y, but it returned shape {terms}. Do not sum the terms. The shape of y is read from "
            "them, so the mean must have that shape."
        )
    ends = jax.tree.leaves((support.intervals, support.ranges))
    for shape in [*map(jnp.shape, ends), *(values.shape[:-1] for values in support.atoms)]:
        if len(shape) > len(y) or any(
            a not in (1, b) for a, b in zip(shape[::-1], y[::-1], strict=False)
        ):
            raise ModelError(
                f"The support has bounds of shape {shape}, but y has shape {y}. For bounds that "
                "differ by row, put them in x and pass a function x -> support."
            )
