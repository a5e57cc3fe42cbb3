"""The pass that takes each row's information from the formula, and confirms it on extreme rows."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.assemble import Curvature, products
from fisherjax.core.engine.cuts.curvature import Local, from_factors
from fisherjax.core.engine.information import Prepared
from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.integrate.density import Density
from fisherjax.core.integrate.segments import Run, Stretch
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.tracing.program import Program, total_size
from fisherjax.core.tracing.reversal import in_any_mode
from fisherjax.information.expectation.affine.extremes import Extremes, Records
from fisherjax.information.expectation.affine.family import Family, affine_family
from fisherjax.information.expectation.affine.formula import Members
from fisherjax.information.expectation.job import SeamPass
from fisherjax.information.expectation.quadrature.integrand import Integrand

_SCRAMBLE = 1009 * math.pi  # the fractional part of such a multiple is as good as random


def family_of(integrand: Integrand) -> Family | None:
    """Returns the family, if the formula may serve: for a density on one range or one interval."""
    support = integrand.support
    is_one_piece = len(support.ranges + support.intervals) == 1 and not support.atoms
    if not (is_one_piece and integrand.normalized and integrand.centred):
        return None
    return affine_family(integrand.head, bool(support.ranges))


@dataclass(frozen=True)
class AffinePass(SeamPass):
    """Its flag `irregular` means only that the formula is not confirmed, and sums must decide."""

    integrand: Integrand
    family: Family

    def total(self, problem: Problem) -> tuple[Array, Flags]:
        n = np.asarray(problem.rows.n, self.dtype)
        return problem.rows.fold(self, (problem.arguments(), n))

    @property
    def extra(self) -> int:
        columns = total_size((*self.cut.etas, *self.cut.direct))
        return math.prod(self.integrand.entries) * (self.integrand.head.size + 1) * columns

    @property
    def _is_costly(self) -> bool:
        return True

    def prepare(self, arguments: PyTree) -> Prepared:
        given, n = arguments
        prepared = super().prepare(given)
        return prepared._replace(common=(self.common(prepared.shared), n))

    def start(self, prepared: Prepared) -> PyTree:
        return *super().start(prepared), Records.empty(self._no_extremes)

    def step(self, prepared: Prepared, state: PyTree, chunk: Chunk) -> PyTree:
        total, flags, records = state
        total, flags = super().step(
            prepared, (total._replace(sums=self._no_extremes), flags), chunk
        )
        records = records.including(total.sums, chunk, prepared.common[1])
        return total._replace(sums=None), flags, records

    def curvature(self, prepared: Prepared, local: Local, flags: Flags) -> tuple[Curvature, Flags]:
        integrand, n = self.integrand, len(local.weights)
        linear, flags = self.linear(prepared.common[0], local, flags)
        inputs, count = integrand.batched([value for value, _ in linear])
        found = in_any_mode(partial(self._information, count))(*inputs)
        (information, slopes), (applies, features, values) = jax.tree.map(
            lambda v: jnp.tile(v, n * math.prod(integrand.entries) // count), found
        )
        counts = jnp.repeat(local.weights > 0, math.prod(integrand.entries))
        flags = flags._replace(irregular=flags.irregular | (counts & ~applies).any())

        columns = total_size((*self.cut.etas, *self.cut.direct))
        J = products(slopes.T[:, None], integrand.jacobian(linear, n, columns))
        FJ = information[:, None, None] * J
        left, right = (self.factor(v.reshape(n, len(J) // n, columns)) for v in (J, FJ))
        curvature = from_factors(left, right, local.weights)
        extremes = Extremes.among(*jax.lax.stop_gradient((features, values)), counts)
        return curvature._replace(sums=extremes), flags

    def finish(self, prepared: Prepared, state: PyTree) -> PyTree:
        (matrix, flags), records = super().finish(prepared, state[:2]), state[2]
        heights, rows = jax.lax.stop_gradient(records.overall())
        *inputs, lo, hi = rows.T
        pairs = zip(inputs, self.family.head.inputs, strict=True)
        inputs = [value.reshape(-1, *var.shape).astype(var.dtype) for value, var in pairs]
        confirmed = self._members(inputs, lo, hi, len(rows)).are_confirmed() | (heights == -jnp.inf)
        is_sound = confirmed.all() & records.are_intact
        return matrix, flags._replace(irregular=flags.irregular | ~is_sound)

    def _information(self, count: int, *given: jax.Array) -> PyTree:
        """Returns the information in u with the link's gradient, and what `Extremes` needs."""
        family, (*own, lo, hi) = self.family, given
        link = Density(own, family.link, count, True)
        u, slopes = link.over(family.link.scored, jnp.zeros((1, 1), self.dtype))
        inputs = [u.reshape(count, *family.head.inputs[0].shape), *(own[i] for i in family.places)]
        members = self._members(inputs, lo, hi, count)
        information, mean, _, applies = members.formula

        def stacked(arrays: list[jax.Array]) -> jax.Array:
            flat = (jnp.broadcast_to(v.reshape(-1), count) for v in arrays)
            return jnp.stack([v.astype(self.dtype) for v in flat])

        features = members.density.over(lambda v, _: self._coefficients(*v), lo[None])
        if self._differs_beyond_u:
            mixed = _SCRAMBLE * stacked(features).sum(axis=0)
            features += [mean, mixed - jnp.floor(mixed), *members.beyond_ends]
        slopes = jnp.concatenate(slopes)[:, 0]
        applies &= jnp.isfinite(slopes).all(axis=0)
        others = applies, stacked(features), stacked([*inputs, lo, hi])
        return (information, jnp.where(applies, slopes, 0)), others

    def _members(
        self, inputs: list[jax.Array], lo: jax.Array, hi: jax.Array, count: int
    ) -> Members:
        kind = Run if self.integrand.support.ranges else Stretch
        return Members(self.family, Density(inputs, self.family.head, count, True), kind(lo, hi))

    @cached_property
    def _varying(self) -> list[bool]:
        """Whether each of the family's inputs, and then each end, may differ between densities."""
        seam = (*self.seam.varying, *self.seam.fixed)
        others = [*(seam[i] for i in self.family.places), *seam[-2:]]
        return [True, *(var in self.likelihood.per_row or var.size > 1 for var in others)]

    @property
    def _differs_beyond_u(self) -> bool:
        return any(self._varying[1:])

    @cached_property
    def _coefficients(self) -> Program:
        return self.family.coefficients(self._varying[:-2])

    @property
    def _no_extremes(self) -> Extremes:
        features = len(self._coefficients.outputs) + 4 * self._differs_beyond_u
        return Extremes.zeros(features, len(self._varying), self.dtype)
