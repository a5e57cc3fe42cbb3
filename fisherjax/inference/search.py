"""From a start to an estimate: a rough stage, Newton's method, and a finish at kinks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.arrays import Array, is_traced, namespace
from fisherjax.devices import on_cpu
from fisherjax.engine.control import either, in_groups, loop, when
from fisherjax.engine.expansion import Expansion
from fisherjax.engine.passes import Flags
from fisherjax.errors import is_from_callback
from fisherjax.inference.newton import Outcome, newton, unevaluated
from fisherjax.inference.objective import Objective
from fisherjax.inference.probe import probed
from fisherjax.inference.quasi_newton import quasi_newton
from fisherjax.inference.step import Box
from fisherjax.inference.stopping import Effort, Status

_CACHED = 1 << 19  # numbers
_PROBES = 4
Watch = Callable[[Expansion], None]


class Search(NamedTuple):
    rough: Objective | None  # a cheaper or safer stand-in, which brings the start closer
    second: Objective | None  # with Hessians, if there are any
    first: Objective | None  # without them, if they are missing or may miss a kink
    box: Box
    effort: Effort
    closeness: Any  # the decrement at which the rough stage ends

    @property
    def exact(self) -> Objective:
        return self.second or self.first  # type: ignore[return-value]


def best_of(search: Search, starts: Array, watch: Watch | None = None) -> tuple[Outcome, Any]:
    """The least minimum, or else the outcome of the first start; and how many starts converged."""
    if is_traced((search, starts)):
        return _compiled(search, starts)
    with np.errstate(all="ignore"):
        found = [_from(search, start, watch) for start in np.asarray(starts)]
    best = min(found, key=lambda outcome: outcome.at.value if outcome.converged else np.inf)
    return best, sum(outcome.converged for outcome in found)


@jax.jit
def _compiled(search: Search, starts: jax.Array) -> tuple[Outcome, Any]:
    if not on_cpu():
        return _best(search, starts)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(search.exact)) + 20 * starts.shape[1] ** 2
    return in_groups(_best, max(1, _CACHED // numbers))(search, starts)


def _best(search: Search, starts: jax.Array) -> tuple[Outcome, Any]:
    with jax.default_matmul_precision("highest"):
        found = jax.lax.map(lambda start: _from(search, start, None), starts)
    best = (
        jax.numpy.where(found.converged, found.at.value, np.inf).argmin() if len(starts) > 1 else 0
    )
    return jax.tree.map(lambda v: v[best], found), found.converged.sum()


def _from(search: Search, start: Array, watch: Watch | None) -> Outcome:
    xp, box, effort = namespace(start), search.box, search.effort

    def watched(objective: Objective) -> Callable[[Array], Expansion]:
        def expand(theta: Array) -> Expansion:
            try:
                found = objective(theta)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not is_from_callback(error):
                    raise
                return unevaluated(theta).at._replace(flags=Flags(failed=np.True_))
            if watch:
                watch(found)
            return found

        return expand

    def descend(state: tuple[Any, Outcome]) -> tuple[Any, Outcome]:
        expand = watched(search.exact)
        return state[0] + 1, probed(
            expand, newton(expand, state[1].theta, box, effort), start, box, effort
        )

    def finish(theta: Array) -> Outcome:
        if search.second is None:
            return quasi_newton(watched(search.exact), theta, box, effort)
        state = xp.asarray(0), unevaluated(theta)._replace(status=xp.asarray(Status.FLAT))
        found = loop(lambda s: (s[1].status == Status.FLAT) & (s[0] < _PROBES), descend, state)[1]
        if (first := search.first) is None:
            return found
        stopped = (found.status == Status.STALLED) | (found.status == Status.GOING)
        end = when(stopped, lambda: quasi_newton(watched(first), found.theta, box, effort), found)
        # Where the gradient vanishes after all, Newton's method supplies the Hessian.
        again = stopped & (end.status == Status.CONVERGED)
        at = when(again, lambda: search.exact(end.theta), end.at)
        return either(end.converged, end._replace(at=at), found)

    if search.rough is None:
        return finish(start)
    rough = newton(watched(search.rough), start, box, effort._replace(enough=search.closeness))

    def attempt(state: tuple[Any, Any, Outcome]) -> tuple[Any, Any, Outcome]:
        _, warm, _ = state
        found = finish(xp.where(warm, rough.theta, start))
        return warm & ~found.converged, warm & False, found

    # If the rough stage leads nowhere, the start itself gets its chance.
    state = xp.asarray(True), rough.converged | (rough.status == Status.STALLED), unevaluated(start)
    return loop(lambda s: s[0], attempt, state)[2]
