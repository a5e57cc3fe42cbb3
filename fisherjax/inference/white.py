"""White's information-matrix test of the model as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.job import Chunk
from fisherjax.core.engine.passes import Arguments, Pass, counted
from fisherjax.core.linalg.factorings import eigh
from fisherjax.core.linalg.inverse import invert
from fisherjax.core.runtime.arrays import (
    Array,
    PyTree,
    frozen,
    host_or_traced,
    is_traced,
    namespace,
)
from fisherjax.core.runtime.devices import require_room
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.verify.joint.contributions import require_whole_parts
from fisherjax.inference.hypotheses import ChiSquared, chi_squared, require, require_plain
from fisherjax.inference.result import Fit

_NULL = 1e-3  # over p: an eigenvalue of the scaled inverse that belongs to a redundancy
_RANK = 0.75  # a relative eigenvalue of the indicators, as a power of epsilon, that is rounding
_NUMBERS, _MOST_ROWS = 1 << 21, 1016  # in a chunk


@lenient
@with_full_products
def information_test(result: Fit) -> ChiSquared:
    """Whether the outer products of the scores match minus the Hessians, as in a right model.

    This is the form of Chesher and Lancaster: n R² of 1 on the scores and the entries of s sᵀ + H.
    Its degrees of freedom are the rank that those entries add. It rejects too often in small
    samples.
    """
    name = "The information test"
    ok, solution = require_plain(result, name), result._solved(name)
    require(
        not result._about.sampled and not result._about.dependent,
        f"{name} takes the rows as independent draws from the model, which sampling weights, "
        "fj.cluster and fj.hac do not.",
    )
    require(
        result._numbers.directions is None,
        f"{name} needs finite estimates. Drop the parameters that diverge, and the rows they fit.",
    )
    if solution.refusal:
        raise solution.refusal
    problem, p = solution.task.at(solution.beside), len(result.names)
    problem.require_observations("information tests")
    ok &= require_whole_parts(problem)
    k = p * (p + 3) // 2
    require(
        0 < k < problem.observations,
        f"{name} needs free parameters, and for {p:,} of them more than {k:,} rows. Fix some.",
    )
    require_room(k, k, problem.theta.dtype, 6, "Fix some parameters.")

    # In parameters whose scores are uncorrelated, a redundant column is plainly rounding error.
    observed = frozen(solution.observed) / result._numbers.count
    xp, inverse = namespace(observed), invert(observed)
    sizes, axes = eigh(frozen(inverse.pseudo))
    root = inverse.scale[:, None] * axes * xp.sqrt(xp.where(sizes > _NULL / p, sizes, 0))
    sums = problem.rows.fold(
        Indicators(problem.likelihood, 2, is_traced(problem.rows.weights)),
        (problem.arguments(), root),
    )
    gram, total = host_or_traced(sums)
    values, vectors = eigh(frozen(gram))
    kept = values > np.finfo(gram.dtype).eps ** _RANK * values[-1]
    # The regression's coefficients are at an optimum, so they need no derivative.
    slopes = vectors @ (frozen(total) @ vectors / namespace(gram).where(kept, values, np.inf))
    statistic = slopes @ (2 * total - gram @ slopes)
    df = kept.sum() - inverse.rank
    ok &= require(
        df > 0, "In this model the equality holds for any data, so there is nothing to test."
    )
    return chi_squared("Information-matrix test", statistic, df, ok & solution.ok)


@dataclass(frozen=True)
class Indicators(Pass):
    """Gives Σ w z zᵀ and Σ w z for z = (s, vech(s sᵀ + H)), along the columns of a matrix."""

    traced_weights: bool

    def chunk_rows(self, alone: bool) -> int:
        p = self.likelihood.theta.size
        return int(np.clip(_NUMBERS // (p * (p + self.cut.width)), 1, _MOST_ROWS))

    def start(self, arguments: PyTree) -> PyTree:
        k = (p := self.likelihood.theta.size) * (p + 3) // 2
        return jnp.zeros((k, k), self.dtype), jnp.zeros(k, self.dtype)

    def step(self, arguments: tuple[Arguments, jax.Array], state: PyTree, chunk: Chunk) -> PyTree:
        (theta, consts, _), root = arguments
        data, weights = counted(self, arguments[0], chunk, self.traced_weights)
        modes, vector = self.modes, bool(self.likelihood.value.shape)
        first = jax.jacrev if modes.reverse and not (vector and modes.forward) else jax.jacfwd
        second = jax.jacrev if modes.reverse_again else jax.jacfwd

        def indicators(row: Sequence[Array]) -> jax.Array:
            f = self.likelihood.near(theta, row, consts)
            score = first(lambda u: f(theta + root @ u))
            H, s = second(lambda u: (score(u),) * 2, has_aux=True)(jnp.zeros_like(theta))
            i, j = np.triu_indices(theta.size)
            return jnp.concatenate([s, H[..., i, j] + s[..., i] * s[..., j]], axis=-1)

        Z, w = jax.vmap(indicators, axis_size=len(weights))(data), weights.ravel()
        Z = Z.reshape(len(w), -1)
        return state[0] + (w * Z.T) @ Z, state[1] + w @ Z
