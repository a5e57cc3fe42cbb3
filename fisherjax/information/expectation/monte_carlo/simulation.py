"""Expected information by Monte Carlo, for a model that has only a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.seam import split_at_y
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.data import read
from fisherjax.core.inputs.keys import as_key, key_bits, split_key
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, is_traced, nan_unless
from fisherjax.core.verify.checks import verify
from fisherjax.core.verify.verdict import EXAMPLE_ROWS, Examples
from fisherjax.errors import ModelError, RegularityError, listing
from fisherjax.information.expectation.base import Expectation, Means, OfLogs, Total
from fisherjax.information.expectation.job import require_jacobian_room, unstopped
from fisherjax.information.expectation.monte_carlo.draws import SimulatedSums, Simulation, draw_once
from fisherjax.information.expectation.monte_carlo.fixed_draws import unless_followed
from fisherjax.information.expectation.monte_carlo.tails import heavy_tails
from fisherjax.information.rowsum import row_sum
from fisherjax.models.calling import contributions

_DRAWS, _LEAST_PER_ROW, _DATA_SETS = 100_000, 16, 2000  # the defaults of `expected`
_SIGNIFICANT = 6  # standard errors by which a mean score may miss zero


@dataclass(frozen=True)
class MonteCarlo(Expectation):
    key: jax.Array | None
    draws: int | None

    method = "Simulated, which cannot show the mass."
    is_exact = False

    @cached_property
    def _sampler(self) -> Problem:
        """Its `outputs` are y."""

        def draw(params: PyTree, keys: list[jax.Array], *x: PyTree) -> PyTree:
            return self.model.draw(as_key(keys[0].astype(np.uint32)), params, *x)

        owners = (*self.model.sources, *filter(callable, [self.model.sample]))
        key = jax.ShapeDtypeStruct((2,), np.uint32)
        sampler = self.given.trace_outputs(draw, owners, unseen=[key], repairs=False)
        if not sampler.likelihood.extras:
            raise ModelError("The sampler returned nothing. Return one draw of y.")
        return sampler

    @cached_property
    def whole(self) -> Problem:
        model, given, sampler = self.model, self.given, self._sampler

        def loglik(params: PyTree, ys: list[jax.Array], *x: PyTree) -> jax.Array:
            arguments = params, sampler.structure.unflatten(ys), *x
            if given.joint:
                return contributions(model.terms(*arguments), None).sum().astype(given.theta.dtype)
            return model.value(*arguments).astype(given.theta.dtype)

        types = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in sampler.likelihood.extras]
        return unstopped(given.trace(loglik, model.sources, types, drawn=True))

    @cached_property
    def per_row(self) -> Simulation:
        whole, sampler, _ = self.whole, self._sampler, self.extra  # which checks the key
        n = whole.rows.beside(sampler.rows).count  # a stream keeps a sample of what both read
        draws = _count_draws(self.draws, n, whole.joint)
        seam, head = split_at_y(whole.likelihood, False, False)
        whole.require_room(copies=8)
        require_jacobian_room(seam, whole.theta.size)
        return Simulation(seam.body, 1, seam, head, whole.likelihood, sampler.likelihood, draws)

    @property
    def rows(self) -> Rows:
        return self.body.rows.at_hand().beside(self._sampler.constant().rows)

    @cached_property
    def extra(self) -> tuple[Sequence[Array], jax.Array]:
        """The sampler's constants, and the key's bits."""
        return frozen(self._sampler.consts), key_bits(_require_key(self.key))

    @property
    def is_costly(self) -> bool:
        return True

    def total(self, look_nearby: bool = False) -> Total:
        spoiler = unless_followed(self.per_row, self.whole, self._sampler, self.extra[1])
        return self._simulate(self.whole, self.body, self.rows, spoiler)

    def verified(self, theta: Array, rows: Rows, matrix: Array, flags: Flags) -> Array:
        """Returns a new simulation, since the checks need sums that `each_row` does not give."""
        own = replace(self.body.rows, data=self.per_row.divided(rows.data)[0], n=rows.n)
        whole, body = (problem.at(theta).on(own) for problem in (self.whole, self.body))
        return self._simulate(whole, body, rows, 0).matrix

    def mean_of(self, fn: OfLogs) -> Means:
        """Returns the mean over fixed draws, whose weights carry their density's derivative."""
        model, given, count = self.model, self.given, self.draws
        if model.sample is None:
            model.draw(jax.random.key(0), None)  # which says what is missing
        assert count is not None

        def in_row(params: PyTree, row: PyTree) -> jax.Array:
            x, key = row["rows"], as_key(row["keys"].reshape(2).astype(np.uint32))
            ys = jax.vmap(lambda key: model.draw(key, params, *x))(jax.random.split(key, count))
            ys = jax.lax.stop_gradient(ys)

            def log_at(params: PyTree) -> jax.Array:
                return jax.vmap(lambda y: model.terms(params, y, *x).sum())(ys)

            (values,) = fn(log := log_at(params), log_at)
            return jnp.mean(jnp.exp(log - jax.lax.stop_gradient(log)) * values)

        # Rows that shared their draws would add up their errors.
        keys = jax.random.key_data(split_key(_require_key(self.key), given.n))
        data = read(None, {"keys": keys, "rows": given.data.arguments(given.data.arrays)[1:]})
        return [row_sum(in_row, replace(given, data=data), (*model.sources, model.sample))]

    def _simulate(self, whole: Problem, body: Problem, rows: Rows, spoiler: Any) -> Total:
        job, names = self.per_row, np.array(body.layout.names)
        arguments = body.arguments(), self.extra
        sums = rows.fold(job, arguments)
        direct, flags = not is_traced(sums), sums.flags
        if direct and not flags.failed and (flags.irregular or sums.moving):
            raise _not_regular(sums)
        both = body.on(rows).constant()

        def with_responses() -> Rows:
            few, (consts, key) = both.sample(EXAMPLE_ROWS), self.extra
            data, own = job.divided(few.data)
            ys = draw_once(job, both.theta, consts, key, own, few.n)
            return Rows([*ys, *data], few.weights, few.n)

        examples = Examples(whole.constant(), with_responses, job.head.has_own_rules)
        verdict = verify(body, 1, flags, sums.matrix, examples=examples)
        matrix = verdict.enforce(verdict.matrix)
        is_biased = jnp.abs(sums.mean) > _SIGNIFICANT * jnp.sqrt(sums.spread)
        is_biased &= verdict.information > 0
        if direct and is_biased.any():
            raise _biased(names[np.asarray(is_biased)])
        heavy = heavy_tails(job, both, frozen(arguments), frozen(sums._replace(matrix=matrix)))
        if direct and heavy.any():
            raise _heavy(names[np.asarray(heavy)])
        ok = verdict.ok & ~(sums.moving | is_biased.any() | heavy.any())
        error = jnp.sqrt(jax.lax.stop_gradient(nan_unless(ok, sums.variance)))
        return Total(nan_unless(ok, matrix + spoiler), error, sums.mean)


def _require_key(key: jax.Array | None) -> jax.Array:
    if key is None:
        raise ModelError(
            "This model has a sampler and no support, so its expected information is simulated. "
            "Pass key=jax.random.key(0). For an exact result with a scalar y, give it a support."
        )
    return key


def _count_draws(draws: int | None, n: int, joint: bool) -> int:
    if draws is None:
        return _DATA_SETS if joint else max(_LEAST_PER_ROW, -(-_DRAWS // n))
    if not isinstance(draws, Integral) or draws < 2:
        raise ModelError(f"draws must be a whole number of 2 or more, but got {draws!r}.")
    return int(draws)


def _not_regular(totals: SimulatedSums) -> RegularityError:
    if totals.flags.irregular:
        return RegularityError(
            "The log-likelihood or its score is not finite at some draws. Check that the sampler "
            "and the log-likelihood describe one model, and that no draw is rounded to an end of "
            "the support, as a Dirichlet with tiny shapes is."
        )
    return RegularityError(
        "The support moves with the parameters, as in a uniform whose end is a parameter. The "
        "information may be infinite, and draws cannot tell. Hold that parameter fixed, or for "
        "a scalar y, give the model a support."
    )


def _heavy(names: np.ndarray) -> RegularityError:
    return RegularityError(
        f"The squared score of {listing(names)} has so heavy a tail that its mean may be infinite, "
        "as for a mixture weight of 0 on a wider component. Draws cannot tell. Move that parameter "
        "off its limit or hold it fixed, or for a scalar y, give the model a support."
    )


def _biased(names: np.ndarray) -> RegularityError:
    return RegularityError(
        f"The score of {listing(names)} does not have mean zero over the draws. Check that the "
        "sampler and the log-likelihood describe one model, with every term that depends on the "
        "parameters. If a rare outcome matters, pass more draws."
    )
