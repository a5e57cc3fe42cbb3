"""Whether a simulated information has a mean at all.

If the tail of a squared score falls like 1 / t or more slowly, its mean is infinite. That of the
draws is then a modest number with a modest error, and only their largest values give it away.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.passes import Arguments
from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.keys import as_key
from fisherjax.core.runtime.arrays import Array, PyTree, host_or_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import when
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.information.expectation.job import in_theta
from fisherjax.information.expectation.monte_carlo.draws import SimulatedSums, Simulation

_ROWS = 8  # in which the tail is measured
_FEW, _SMALL_SHARE = 1000, 1 / 20  # effective draws, and their share of all, that prompt a look
_DRAWS = 1 << 11, 1 << 15  # the least and the most for each row
_TAIL = 1 / 64  # of the draws
# At 1 the mean is infinite. A little below, it settles too slowly for its error to mean anything.
_HEAVY = 0.85


def heavy_tails(job: Simulation, problem: Problem, arguments: PyTree, sums: SimulatedSums) -> Array:
    """Returns the parameters whose information a few draws dominate, if one has a heavy tail."""
    count, sums = job.draws * problem.observations, host_or_traced(sums)
    squares, variances = sums.matrix.diagonal() ** 2, sums.variance.diagonal()
    suspects = squares < min(_FEW, _SMALL_SHARE * count) * variances

    def is_heavy() -> Any:
        rows = problem.sample(_ROWS)
        draws = int(np.clip(1 << (count.bit_length() - 1), *_DRAWS))
        worst = jnp.nanargmax(jnp.asarray(suspects * variances) / squares)
        return _has_heavy_tail(job, rows.n, draws, worst, arguments, job.divided(rows.data))

    return suspects & when(suspects.any(), is_heavy, np.False_)


@jit(0, 1, 2)
@with_full_products
def _has_heavy_tail(
    job: Simulation, n: int, draws: int, parameter: Any, arguments: tuple[Arguments, Any], rows: Any
) -> jax.Array:
    """Whether the squared score of that `parameter` has such a tail in one of `n` rows."""
    ((theta, consts, _), (own_consts, key)), (data, own_data) = arguments, rows
    linear = in_theta(job.seam, theta, consts, data, n)

    def in_row(i: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda v: v[i % len(v)], linear)
        draw = partial(job.draw, theta, rest=[*(leaf[i] for leaf in own_data), *own_consts])

        def squared_score(key: jax.Array) -> jax.Array:
            scores = job.head.scored([value for value, _ in own], draw(key))[1]
            pairs = zip(scores, own, strict=False)
            return sum((s @ J[..., parameter].ravel() for s, (_, J) in pairs), jnp.zeros(())) ** 2

        keys = jax.random.split(jax.random.fold_in(as_key(key), i), draws)
        return _tail_index(jax.lax.map(squared_score, keys, batch_size=min(job.block, draws)))

    return (jax.lax.map(in_row, jnp.arange(n)) > _HEAVY).any()


def _tail_index(values: jax.Array) -> jax.Array:
    """Returns 1 / α for a tail like t^-α, from how the values fall as their rank doubles.

    The steepest fall is left out: a rare outcome gives one such step, and a power law many.
    """
    ranks = 2 ** np.arange(1, int(np.log2(_TAIL * len(values))) + 1)
    logs = jnp.log2(jax.lax.top_k(values, int(ranks[-1]))[0][ranks - 1])
    falls = logs[:-1] - logs[1:]
    weights = ranks[:-1] * (falls < falls.max())
    return jnp.sum(weights * falls) / weights.sum()
