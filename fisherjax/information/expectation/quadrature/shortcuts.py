"""Passes that serve most models in less time, with the integrator behind them for the rest.

A shortcut that cannot vouch for its result sets a flag. Only the integrator refuses a model, and a
direct call compiles it only then.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import jax
import numpy as np

from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.blocks import Block
from fisherjax.core.inputs.streams import traced_stream
from fisherjax.core.integrate.moments import has_first_terms
from fisherjax.core.runtime.arrays import Array, inside_jit, is_traced
from fisherjax.core.runtime.attempts import is_left_for_later
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import when
from fisherjax.information.expectation.affine.job import AffinePass, family_of
from fisherjax.information.expectation.job import SeamPass
from fisherjax.information.expectation.quadrature.integral import Integral

_FEW_ROWS = 20_000  # up to which a wasted pass costs far less than compiling the march

type Summed = tuple[Array, Flags]


def by_formula(sums: Integral) -> AffinePass | None:
    """Returns the pass for a score that is affine in y, if the head has one."""
    if not (family := family_of(sums.integrand)):
        return None
    return AffinePass(
        sums.likelihood, 1, sums.traced_weights, False, sums.seam, sums.integrand, family
    )


def by_first_terms(sums: Integral, body: Problem) -> Integral | None:
    """Returns the pass for small counts, if it is cheap to try. It saves only compilation."""
    integrand, rows = sums.integrand, body.rows
    is_cheap = rows.n <= _FEW_ROWS and not any(op.work for op in body.likelihood.program.ops)
    if rows.is_stream or not (
        is_cheap and has_first_terms(integrand.support, integrand.normalized)
    ):
        return None
    return replace(sums, integrand=replace(integrand, marches=False))


def with_fallback(shortcut: SeamPass, sums: Integral, body: Problem) -> Summed:
    """Returns the result of `shortcut`, or that of `sums` if it set a flag."""
    if body.rows.is_stream:
        return _by_blocks(shortcut, sums, body)
    matrix, flags = shortcut.total(body)
    if is_traced(flags):
        if is_left_for_later(flags.refused):
            return matrix, flags
        return _when_refused(sums, body.rows, body.arguments(), matrix, flags)
    flags = jax.device_get(flags)
    return sums.total(body) if flags.refused else (matrix, flags)


@jit(0)
def _when_refused(
    sums: Integral, rows: Rows, arguments: Arguments, matrix: Array, flags: Flags
) -> Summed:
    return when(flags.refused, lambda: rows.fold(sums, arguments), (matrix, flags))


def _by_blocks(shortcut: SeamPass, sums: Integral, body: Problem) -> Summed:
    """Returns the same for a stream, which is read once: each block falls back by itself."""
    if is_traced((body.theta, body.consts)) or inside_jit():
        raise traced_stream()
    added = partial(jax.tree.map, np.add)

    def consume(blocks: Iterator[Block]) -> Summed:
        total: Summed = np.zeros((body.theta.size,) * 2, sums.dtype), Flags()
        for rows in map(body.rows.of_block, blocks):
            if rows.weights.any() and not total[1].refused:
                total = added(total, jax.device_get(with_fallback(shortcut, sums, body.on(rows))))
        return total

    matrix, flags = reduce(added, body.rows.blocks(consume))
    return jax.device_put(matrix), flags
