"""The pass behind each step of a fit: minus the log-likelihood, its gradient and its curvature."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisherjax.core.engine.cuts.assemble import Curvature
from fisherjax.core.engine.cuts.curvature import Local
from fisherjax.core.engine.cuts.cut import Values, cut_of
from fisherjax.core.engine.cuts.recursion import Shooting
from fisherjax.core.engine.cuts.steps import Recursion, recursion_of
from fisherjax.core.engine.domain import beyond_poles
from fisherjax.core.engine.information import Information, Prepared
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Flags, Pass, counted
from fisherjax.core.engine.values import gamma_rounding
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import total_size

_WIDE, _MANY = 32, 8  # dense coefficients, and columns of a Hessian that are differentiated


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


@dataclass(frozen=True)
class Slopes(Pass):
    """Gives one vector: the value, its `magnitude` and `past_poles`, and then the gradient."""

    def start(self, arguments: Arguments) -> PyTree:
        return jnp.zeros(3 + arguments.theta.size, self.dtype)

    def step(self, arguments: Arguments, state: PyTree, chunk: Chunk) -> PyTree:
        (theta, consts, _), (data, weights) = arguments, counted(self, arguments, chunk, False)
        over_rows = partial(jax.vmap, axis_size=len(weights))

        def loss(moved: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = over_rows(lambda row: self.likelihood.near(theta, row, consts)(moved))(data)
            return -jnp.sum(weights * values), weights * values

        if recursion := recursion_of(self.cut, len(weights) == 1):
            slope = partial(self._through, recursion, arguments)
            gradient, terms = jax.lax.map(slope, (data, weights)).sum(axis=0), loss(theta)[1]
        else:
            gradient, terms = jax.grad(loss, has_aux=True)(theta)
        past_poles = jnp.zeros((), self.dtype)
        if poles := beyond_poles(self.likelihood):
            beyond = over_rows(lambda row: poles(theta, *row, *consts)[0])(data)
            past_poles += jnp.sum(beyond & weights.reshape(len(weights), -1).any(1))
        return state + jnp.r_[-terms.sum(), abs(terms).sum(), past_poles, gradient]

    def _through(self, recursion: Recursion, arguments: Arguments, row: PyTree) -> jax.Array:
        (theta, consts, _), (data, weights), cut = arguments, row, self.cut

        def inputs(moved: jax.Array) -> Values:
            direct = cut.direct_values(cut.share(moved, consts))
            return [*direct, *cut.share(theta, consts).rest, *data]

        return Shooting(recursion, inputs, theta, -weights).gradient()


def gradient_is_cheap(likelihood: Likelihood) -> bool:
    """Whether several gradients take less time than one Hessian."""
    cut = cut_of(likelihood)
    coefficients = sum(total_size(p.coefficients) for p in cut.predictors)
    columns = total_size((*cut.etas, *cut.direct))
    return coefficients >= _WIDE or columns >= _MANY
