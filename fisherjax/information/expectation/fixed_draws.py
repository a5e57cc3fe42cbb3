"""Whether fixed draws can give a derivative in the design.

They see only how the log-likelihood changes. That is enough unless the design moves an end or an
atom of the distribution, as a time of censoring does, or the likelihood drops a term in it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.arrays import frozen, is_traced
from fisherjax.engine.branches import guard
from fisherjax.engine.reversal import moves
from fisherjax.information.expectation.draws import Simulation, as_key
from fisherjax.information.problem import Problem

_ROWS, _GROUPS, _DRAWS = 16, 32, 32
_SIGNIFICANT = 9  # standard errors, which are themselves estimated from the groups


def unless_followed(job: Simulation, whole: Problem, sampler: Problem, key: jax.Array) -> Any:
    """Zero, with derivatives in the design that are NaN if fixed draws would give wrong ones."""
    rows = {k: v for p in (whole, sampler) for k, v in zip(p.labels, p.rows.data, strict=True)}
    consts = {id(v): v for p in (whole, sampler) for v in p.consts}
    inputs: dict[Any, Any] = rows | consts
    traced = [name for name, value in inputs.items() if is_traced(value)]
    if not traced:
        return 0
    names = [[*p.labels, *map(id, p.consts)] for p in (whole, sampler)]

    program = job.whole.program
    guarded = guard(program, program.inputs)

    def is_followed(
        theta: jax.Array, key: jax.Array, row: dict[Any, Any], moving: list[Any]
    ) -> Any:
        def arguments(at: list[Any], which: int) -> list[Any]:
            changed = row | dict(zip(moving, at, strict=True))
            return [changed[name] for name in names[which]]

        def draw(at: list[Any]) -> list[jax.Array]:
            def one(key: jax.Array) -> list[jax.Array]:
                return job.draw(theta, key, arguments(at, 1))

            return jax.vmap(jax.vmap(one))(jax.random.split(key, (_GROUPS, _DRAWS)))

        def loglik(at: list[Any], ys: list[jax.Array]) -> jax.Array:
            each = jax.vmap(lambda y: guarded(theta, *y, *arguments(at, 0))[0], axis_size=_DRAWS)
            return each(ys).mean()

        at = [row[name].astype(job.dtype) for name in moving]
        gradient = job.whole.modes(1).gradient(loglik)
        scores = jax.vmap(gradient, (None, 0), axis_size=_GROUPS)(at, draw(at))
        biased = [abs(s.mean(0)) > _SIGNIFICANT * s.std(0) / _GROUPS**0.5 + 1e-9 for s in scores]
        unread = [(s == 0).all(axis=0).astype(job.dtype) for s in scores]
        shifted = [dy != 0 for dy in jax.jvp(draw, (at,), (unread,))[1] if dy.dtype.kind == "f"]
        return ~jnp.stack([flags.any() for flags in (*biased, *shifted)]).any()

    @jax.custom_jvp
    def zero(*_: Any) -> jax.Array:
        return jnp.zeros((), job.dtype)

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        theta, key, *values = frozen(primals)
        steps = {name: t for name, t in zip(traced, tangents[2:], strict=True) if moves(t)}
        if not steps:
            return zero(*primals), jnp.zeros((), job.dtype)
        known, count = inputs | dict(zip(traced, values, strict=True)), min(whole.n, _ROWS)

        def check(i: jax.Array) -> jax.Array:
            row = known | {name: jnp.asarray(known[name])[i * whole.n // count] for name in rows}
            return is_followed(theta, jax.random.fold_in(as_key(key), i), row, list(steps))

        factor = jnp.where(jax.lax.map(check, jnp.arange(count)).all(), 0, jnp.nan)
        return zero(*primals), (factor * sum(t.sum() for t in steps.values())).astype(job.dtype)

    zero.defjvp(jvp, symbolic_zeros=True)
    return zero(frozen(whole.theta), key, *(inputs[name] for name in traced))
