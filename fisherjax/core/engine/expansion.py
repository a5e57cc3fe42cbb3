"""The pass behind each step of a fit: minus the log-likelihood, its gradient and its curvature."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature
from fisherjax.core.engine.cuts.curvature import Local
from fisherjax.core.engine.domain import beyond_poles
from fisherjax.core.engine.information import Information, Prepared
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.values import gamma_rounding
from fisherjax.core.runtime.arrays import PyTree


class Totals(NamedTuple):
    value: jax.Array
    gradient: jax.Array  # (p,)
    matrix: jax.Array  # (p, p)
    magnitude: jax.Array  # the sum of the sizes of the terms of `value`
    rounding: jax.Array  # of `value`, where terms far larger than those cancel
    past_poles: jax.Array  # how many rows lie beyond a pole
    flags: Flags


@dataclass(frozen=True)
class Expand(Information):
    """Gives `Totals`. If `order` is 1, their matrix is the outer product of the scores."""

    @property
    def _bordered(self) -> bool:
        return True

    def start(self, prepared: Prepared) -> PyTree:
        total, flags = super().start(prepared)
        return total._replace(sums=jnp.zeros(4, self.dtype)), flags

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        (shared, data, etas, weights), cut = local, self.cut
        curvature, flags = super().curvature(prepared, local, flags)
        value = partial(cut.after, direct=cut.direct_values(shared), shared=shared)
        terms = weights * jax.vmap(lambda e, row: value(e, row=row), axis_size=len(weights))(
            etas, data
        )
        past_poles = jnp.zeros((), self.dtype)
        if poles := beyond_poles(self.likelihood):
            past_poles += jnp.sum(
                self.test(poles, local, {}) & weights.reshape(len(weights), -1).any(1)
            )
        rounding = jnp.zeros((), self.dtype)
        if errors := gamma_rounding(self.likelihood):
            rounding += self.test(errors, local, {}) @ weights.reshape(len(weights), -1).mean(1)
        sums = jnp.stack([-terms.sum(), jnp.abs(terms).sum(), rounding, past_poles])
        return curvature._replace(sums=sums), flags

    def finish(self, prepared: Prepared, state: PyTree) -> Totals:
        (total, flags), (value, *sizes) = state, state[0].sums
        matrix, gradient = self.assembled(prepared.shared, total)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient) & jnp.isfinite(matrix)
        return Totals(value, gradient, matrix, *sizes, flags.including(~finite))  # type: ignore[call-arg]
