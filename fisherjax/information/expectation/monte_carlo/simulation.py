"""Expected information by Monte Carlo, for a model that has only a sampler."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.seam import split_at_y
from fisherjax.core.engine.passes import Columns
from fisherjax.core.engine.problem import Problem, constant, sample
from fisherjax.core.runtime.arrays import PyTree, frozen, is_traced, nan_unless
from fisherjax.core.runtime.control import when
from fisherjax.core.verify.verdict import Examples, verify
from fisherjax.errors import ModelError, RegularityError, listing
from fisherjax.information.expectation.job import body_problem, require_jacobian_room, unstopped
from fisherjax.information.expectation.monte_carlo import tails
from fisherjax.information.expectation.monte_carlo.draws import (
    SimulatedSums,
    Simulation,
    as_key,
    draw_once,
)
from fisherjax.information.expectation.monte_carlo.fixed_draws import unless_followed
from fisherjax.information.given import Given
from fisherjax.models.calling import contributions
from fisherjax.models.model import Model

_SIGNIFICANT = 6  # standard errors by which a mean score may miss zero


def bind_simulation(
    model: Model, given: Given, key: Any, draws: int | None
) -> tuple[Problem, Problem, Problem, Simulation, jax.Array]:
    """The problems of the log-likelihood, its body and the sampler; the job; and the key's bits."""
    whole, sampler = _bind(model, given)
    both = replace(whole, labels=whole.labels + sampler.labels)  # a stream is counted first
    key, draws = key_bits(require_key(key)), _count_draws(draws, both.observations, given.joint)
    seam, head = split_at_y(whole.likelihood, False, False)
    problem = body_problem(whole, seam)
    problem.require_room(copies=8)
    require_jacobian_room(seam, problem.theta.size)
    job = Simulation(seam.body, 1, seam, head, whole.likelihood, sampler.likelihood, draws)
    return whole, problem, sampler, job, key


def simulate(model: Model, given: Given, key: Any, draws: int | None) -> SimulatedSums:
    whole, problem, sampler, job, key = bind_simulation(model, given, key, draws)
    spoiler, sampler = unless_followed(job, whole, sampler, key), constant(sampler)
    arguments = problem.arguments(), (sampler.consts, key)
    totals = problem.fold(job, arguments, sampler)

    direct, flags = not is_traced(totals), totals.flags
    whole, problem = constant(whole), constant(problem)

    def few_rows(most: int) -> tuple[list[Any], list[Any], Any]:
        """Returns the leaves that the log-likelihood reads, those of the sampler, and weights."""
        count = len(problem.rows.data)
        both = Columns([*problem.rows.data, *sampler.rows.data], problem.rows.weights)
        data, weights = sample(replace(problem, rows=both), most)
        return data[:count], data[count:], weights

    def with_responses() -> Columns:
        data, own, weights = few_rows(16)
        ys = draw_once(job, problem.theta, sampler.consts, key, own, len(weights))
        return Columns([*ys, *data], weights)

    if direct and not flags.failed and (flags.irregular or totals.moving):
        raise _not_regular(totals)
    examples = Examples(whole, with_responses, job.head.has_own_rules)
    verdict = verify(problem, 1, flags, totals.matrix, examples=examples)
    matrix, information = verdict.enforce(verdict.matrix), verdict.information
    biased = (jnp.abs(totals.mean) > _SIGNIFICANT * jnp.sqrt(totals.spread)) & (information > 0)
    if direct and biased.any():
        raise _biased([problem.layout.names[i] for i in np.flatnonzero(biased)])
    count = job.draws * problem.observations
    fixed = frozen(totals._replace(matrix=matrix))
    suspects = tails.rests_on_few(fixed if is_traced(fixed) else jax.device_get(fixed), count)

    def is_heavy() -> Any:
        *rows, weights = few_rows(tails.ROWS)
        roughness = suspects * fixed.variance.diagonal() / fixed.matrix.diagonal() ** 2
        size, worst = tails.tail_draws(count), jnp.nanargmax(roughness)
        return tails.has_heavy_tail(job, len(weights), size, worst, frozen(arguments), rows)

    heavy = when(suspects.any(), is_heavy, np.False_)
    if direct and heavy:
        raise _heavy([problem.layout.names[i] for i in np.flatnonzero(suspects)])
    ok = verdict.ok & ~(totals.moving | biased.any() | heavy)
    return totals._replace(
        matrix=nan_unless(ok, matrix + spoiler), variance=nan_unless(ok, totals.variance)
    )


def _bind(model: Model, given: Given) -> tuple[Problem, Problem]:
    """The problems of the log-likelihood and of the sampler, whose `extras` are the leaves of y."""
    working = given.theta.dtype
    structures: list[Any] = []

    def draw(params: PyTree, keys: list[jax.Array], *x: PyTree) -> tuple[jax.Array, ...]:
        leaves, structure = jax.tree.flatten(
            model.draw(as_key(keys[0].astype(np.uint32)), params, *x)
        )
        structures.append(structure)
        return jnp.zeros(()), *map(jnp.asarray, leaves)

    def loglik(params: PyTree, ys: list[jax.Array], *x: PyTree) -> jax.Array:
        y = structures[-1].unflatten(ys)
        if given.joint:
            return contributions(model.terms(params, y, *x), None).sum().astype(working)
        return model.value(params, y, *x).astype(working)

    owners = (*model.sources, *filter(callable, [model.sample]))
    sampler = given.trace(draw, owners, [jax.ShapeDtypeStruct((2,), np.uint32)], repairs=False)
    if not sampler.likelihood.extras:
        raise ModelError("The sampler returned nothing. Return one draw of y.")

    types = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in sampler.likelihood.extras]
    return unstopped(given.trace(loglik, model.sources, types, drawn=True)), sampler


def require_key(key: Any) -> Any:
    if key is None:
        raise ModelError(
            "This model has a sampler and no support, so its expected information is simulated. "
            "Pass key=jax.random.key(0). For an exact result with a scalar y, give it a support."
        )
    return key


def key_bits(key: Any) -> jax.Array:
    try:
        return jax.random.bits(key, (2,), np.uint32)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"key must be one key such as jax.random.key(0), but got {key!r}."
        ) from error


def split_key(key: Any, count: int) -> jax.Array:
    return jax.random.split(as_key(key_bits(key)), count)


def _count_draws(draws: int | None, n: int, joint: bool) -> int:
    if draws is None:
        return 2000 if joint else max(16, -(-100_000 // n))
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


def _heavy(names: list[str]) -> RegularityError:
    return RegularityError(
        f"The squared score of {listing(names)} has so heavy a tail that its mean may be infinite, "
        "as for a mixture weight of 0 on a wider component. Draws cannot tell. Move that parameter "
        "off its limit or hold it fixed, or for a scalar y, give the model a support."
    )


def _biased(names: list[str]) -> RegularityError:
    return RegularityError(
        f"The score of {listing(names)} does not have mean zero over the draws. Check that the "
        "sampler and the log-likelihood describe one model, with every term that depends on the "
        "parameters. If a rare outcome matters, pass more draws."
    )
