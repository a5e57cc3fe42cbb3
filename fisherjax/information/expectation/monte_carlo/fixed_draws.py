"""Whether fixed draws can give a derivative in the design.

They see only how the log-likelihood changes. That is enough unless the design moves an end or an
atom of the distribution, as a time of censoring does, or the likelihood drops a term in it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.data import scattered
from fisherjax.core.inputs.keys import as_key
from fisherjax.core.runtime.arrays import Array, frozen, is_traced, replaced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.reversal import moves
from fisherjax.information.expectation.monte_carlo.draws import Simulation

_ROWS, _GROUPS, _DRAWS = 16, 32, 32
_SIGNIFICANT = 9  # standard errors, which are themselves estimated from the groups
_ZERO = 1e-9  # a mean score that is rounding error, where all draws agree


class _Places(NamedTuple):
    """Positions in one list of the columns of the rows, and then the constants."""

    whole: tuple[int, ...]
    sampler: tuple[int, ...]
    columns: int  # how many there are


def unless_followed(job: Simulation, whole: Problem, sampler: Problem, key: jax.Array) -> Any:
    """Returns 0, with NaN derivatives in the design if fixed draws would give wrong ones."""
    both = whole, sampler
    rows = {label: v for p in both for label, v in zip(p.rows.labels, p.rows.data, strict=True)}
    named: dict[Any, Array] = rows | {id(v): v for p in both for v in p.consts}
    inputs = list(named.values())
    if not (traced := [i for i, value in enumerate(inputs) if is_traced(value)]):
        return 0
    own, other = (tuple(map(list(named).index, [*p.rows.labels, *map(id, p.consts)])) for p in both)
    places = _Places(own, other, len(rows))

    @jax.custom_jvp
    def zero(*_: Array) -> jax.Array:
        return jnp.zeros((), job.dtype)

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        theta, key, *values = frozen(primals)
        steps = {i: t for i, t in zip(traced, tangents[2:], strict=True) if moves(t)}
        if not steps:
            return zero(*primals), jnp.zeros((), job.dtype)
        known = replaced(inputs, traced, values)
        ok = _are_followed(job, places, tuple(steps), whole.rows.n, theta, key, known)
        change = jnp.where(ok, 0, jnp.nan) * sum(t.sum() for t in steps.values())
        return zero(*primals), change.astype(job.dtype)

    zero.defjvp(lenient(jvp), symbolic_zeros=True)
    return zero(frozen(whole.theta), key, *(inputs[i] for i in traced))


@jit(0, 1, 2, 3)
def _are_followed(
    job: Simulation,
    places: _Places,
    moving: tuple[int, ...],
    n: int,
    theta: Array,
    key: jax.Array,
    inputs: list[jax.Array],
) -> jax.Array:
    """Whether, in a few of the `n` rows, the draws change only as the log-likelihood says."""
    guarded, count = guard(job.whole.program, job.whole.program.inputs), min(n, _ROWS)

    def is_followed(i: jax.Array) -> jax.Array:
        row = [v[i] for v in inputs[: places.columns]] + inputs[places.columns :]
        keys = jax.random.split(jax.random.fold_in(as_key(key), i), (_GROUPS, _DRAWS))

        def draw(at: list[jax.Array]) -> list[jax.Array]:
            rest = [replaced(row, moving, at)[j] for j in places.sampler]
            return jax.vmap(jax.vmap(lambda key: job.draw(theta, key, rest)))(keys)

        def loglik(at: list[jax.Array], ys: list[jax.Array]) -> jax.Array:
            rest = [replaced(row, moving, at)[j] for j in places.whole]
            return jax.vmap(lambda y: guarded(theta, *y, *rest)[0], axis_size=_DRAWS)(ys).mean()

        at = [row[j].astype(job.dtype) for j in moving]
        gradient = job.whole.modes(1).gradient(loglik)
        scores = jax.vmap(gradient, (None, 0), axis_size=_GROUPS)(at, draw(at))
        biased = [abs(s.mean(0)) > _SIGNIFICANT * s.std(0) / _GROUPS**0.5 + _ZERO for s in scores]
        unread = [(s == 0).all(axis=0).astype(job.dtype) for s in scores]
        shifted = [dy != 0 for dy in jax.jvp(draw, (at,), (unread,))[1] if dy.dtype.kind == "f"]
        return ~jnp.stack([flags.any() for flags in (*biased, *shifted)]).any()

    return jax.lax.map(is_followed, scattered(count, n)).all()
