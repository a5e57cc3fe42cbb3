"""Wald, likelihood-ratio and score tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

import jax
import numpy as np
from jax.scipy.special import gammaincc

from fisherjax.core.inputs.names import by_name
from fisherjax.core.linalg.inverse import diagonal, invert
from fisherjax.core.optimise.box import Box
from fisherjax.core.runtime.arrays import Array, Flag, is_traced, namespace, nan_unless
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient, lenient_methods
from fisherjax.core.verify.limits import at_or_around
from fisherjax.errors import InferenceError
from fisherjax.inference.covariance.base import Sandwich
from fisherjax.inference.fitting.objective import expansion
from fisherjax.inference.fitting.responses import are_among, are_paired_alike, summed_rows
from fisherjax.inference.result import Fit
from fisherjax.information.observed import information

_CONSISTENT = 1e-6  # the share of a gap that may lie outside the span of its restrictions
_SAME_COUNT = 1e-6  # the relative difference between two totals of the same weights
_SAME_SUM = 1e-5  # and between the sums of |y| in two pickles of version 0.2.0


@lenient_methods
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ChiSquared:
    """A test whose statistic has a chi-squared distribution under the null, in large samples.

    Attributes:
        statistic: Its value.
        df: The degrees of freedom.
        pvalue: The chance of a larger value under the null.
        name: Of the test, with the covariance that it used.
    """

    statistic: Any
    df: Any
    pvalue: Any
    name: str = field(metadata={"static": True})

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.statistic):
            return f"{self.name}, traced or in a batch"
        return f"{self.name}: chi-squared {self.statistic:.6g}, df {self.df}, p {self.pvalue:.3g}"


_upper_tail = jit(brief=True)(gammaincc)


def chi_squared(name: str, statistic: Array, df: Any, ok: Flag | bool = True) -> ChiSquared:
    statistic = nan_unless(ok, namespace(statistic).maximum(statistic, 0))
    pvalue = _upper_tail(df / 2, statistic / 2)
    df = int(df) if not is_traced(df) and not np.ndim(df) else df.astype(int)
    return ChiSquared(jax.device_put(statistic), df, pvalue, name)


def require(ok: Any, message: str) -> Any:
    """Returns `ok`, which must hold if it is one known value. Otherwise the caller gives NaN."""
    if not is_traced(ok) and not np.ndim(ok) and not ok:
        raise InferenceError(message)
    return ok


def require_fit(result: Fit) -> Fit:
    require(
        isinstance(result, Fit), f"A test takes a result of fj.fit, not a {type(result).__name__}."
    )
    require(
        result._numbers.converged,
        "This fit failed under jit or vmap. Repeat it directly to see why.",
    )
    return result


def _quadratic(name: str, gap: Array, V: Array, df: Any, ok: Flag) -> ChiSquared:
    """Returns the test of gapᵀ V⁻¹ gap, where V must have rank `df`."""
    inverse = invert(V)
    ok = ok & require(
        ~inverse.indefinite & (inverse.rank >= df),
        "The covariance of these restrictions is singular or indefinite. With clusters, test fewer "
        "restrictions than there are groups.",
    )
    statistic = (gap[..., None, :] @ inverse.generalised @ gap[..., :, None])[..., 0, 0]
    return chi_squared(name, statistic, df, ok)


@lenient
@with_full_products
def wald_test(result: Fit, null: Mapping[str, Any] | Callable[..., Any]) -> ChiSquared:
    """Whether the estimate is too far from the null, by the fit's own covariance.

    Args:
        result: From `fj.fit`.
        null: Values by name, or a function of the parameters that is zero under the null. A
            restriction that follows from the others adds no degree of freedom.
    """
    numbers, about = require_fit(result)._numbers, result._about
    if callable(null):
        gap, J, _, depends = result._linearised(null)
    else:
        values, named = by_name(
            "null", null, result.names, np.zeros(len(result.names), numbers.values.dtype)
        )
        require(named.any(), "null names no parameter. Pass values such as {'beta': 0}.")
        J = np.eye(len(named), dtype=values.dtype)[named]
        gap, depends = (result._theta - values) @ J.T, J != 0
        lo, hi = (end[..., np.flatnonzero(result._free)] for end in numbers.bounds)
        gap = nan_unless(_is_interior(values, named, (lo, hi))[..., None], gap)
    ok = result._require_interior("A Wald test", depends.any(axis=-2))
    inverse = result._inverse(warn=False)
    V, xp = result._covariance(J, depends, inverse).matrix(), namespace((gap, numbers))
    ok &= require(
        ~xp.isinf(diagonal(V)).any(axis=-1),
        "The data cannot determine what this null restricts. Remove a redundant parameter. If the "
        "estimate diverges, use fj.lr_test or a profile interval.",
    )
    own = invert(J @ inverse.generalised @ J.mT)
    stray = xp.linalg.norm((own.projector @ (own.scale * gap)[..., None])[..., 0], axis=-1)
    ok &= require(
        (own.rank > 0) & (stray <= _CONSISTENT * (1 + xp.linalg.norm(own.scale * gap, axis=-1))),
        "These restrictions contradict each other, or do not depend on the free parameters.",
    )
    return _quadratic(f"Wald test ({about.label})", gap, V, own.rank, ok)


def require_plain(result: Fit, purpose: str) -> Any:
    """Whether no estimate is on a bound. There must be no prior."""
    require(
        not require_fit(result)._about.has_prior,
        f"{purpose} needs maximum-likelihood fits, and this one has a prior. Use fj.wald_test.",
    )
    return result._require_interior(purpose)


def _is_interior(values: Array, tested: np.ndarray, *bounds: tuple[Array, ...]) -> Any:
    edge = tested & reduce(or_, (Box(*ends).touches(values) for ends in bounds))
    return require(
        ~edge.any(axis=-1),
        "The null puts a parameter on its bound, where the statistic is not chi-squared. For one "
        "such parameter, compare twice the difference in .loglik with chi-squared on 1 degree of "
        "freedom, and halve the p-value.",
    )


def _have_same_responses(full: Fit, restricted: Fit) -> Flag:
    a, b, count = full._numbers.fingerprint, restricted._numbers.fingerprint, full._numbers.count
    different = (
        "The two fits have different responses, or weigh different rows. Fit both to the same y, "
        "on the same scale and with the same weights. Pass covariates in x, not in y."
    )
    if sums := sum(np.ndim(each) == np.ndim(count) for each in (a, b)):
        # A pickle of version 0.2.0 can be compared only with another.
        return require(~(abs(a - b) > _SAME_SUM * a), different) if sums == 2 else np.True_
    in_any_order, in_order = are_among(b, a, count)
    ok = require(in_any_order, different)
    if is_traced(in_order) or np.ndim(in_order) or in_order:
        return ok & in_order
    problems = [each._solution.task.problem for each in (full, restricted) if each._solution]
    return require(
        np.bool_(len(problems) == 2 and are_paired_alike(*problems)),
        "The two fits have different responses, or have their rows in different orders. Fit both "
        "to the same rows, in the same order.",
    )


@lenient
def lr_test(full: Fit, restricted: Fit) -> ChiSquared:
    """Twice the log-likelihood that is lost under the null.

    Args:
        full: From `fj.fit`.
        restricted: A fit to the same data with some parameters `fixed`, or of a smaller model that
            is a special case of the full one.
    """
    name, ok = "The likelihood-ratio test", np.True_
    for result in (full, restricted):
        ok = ok & require_plain(result, name)
        result._require_likelihood(name)
    a, b, df = full._numbers, restricted._numbers, full._numbers.rank - restricted._numbers.rank
    summed = {
        summed_rows(fit._solution.task.problem) for fit in (full, restricted) if fit._solution
    }
    ok &= require(
        (abs(a.count - b.count) <= _SAME_COUNT * a.count) & (len(summed - {None}) <= 1),
        "The two fits have different numbers of observations. Fit both to the same rows.",
    )
    ok &= _have_same_responses(full, restricted)
    ok &= require(df > 0, "The full fit must have more parameters. The order is full, restricted.")
    if full._about.layout.names == restricted._about.layout.names:
        moved = ~full._free & (restricted._free | (a.values != b.values))
        ok &= require(
            ~moved.any(axis=-1),
            "The fits are not nested. Fix in the restricted one all that the full one fixes.",
        )
        ok &= _is_interior(b.values, full._free & ~restricted._free, a.bounds, b.bounds)
    statistic = 2 * (a.loglik - b.loglik)
    ok &= require(
        statistic >= -(np.finfo(statistic.dtype).eps ** 0.5) * (1 + abs(a.loglik)),
        "The restricted fit has the higher likelihood, so the fits are not nested, or the full one "
        "is a local maximum. Start it from the restricted estimate.",
    )
    return chi_squared("Likelihood-ratio test", statistic, df, ok)


@lenient
@with_full_products
def score_test(restricted: Fit) -> ChiSquared:
    """Whether the fixed parameters would move if they were free. It needs no full fit.

    The information is of the kind that the fit's `cov` chose, so with a sandwich the test is
    robust.
    """
    ok = require_plain(restricted, "The score test")
    solution, tested = restricted._solved("The score test", model_too=True), ~restricted._free
    require(
        tested.any(), "The score test needs a fit with parameters in fixed: those are the null."
    )
    ok &= _is_interior(restricted._numbers.values, tested, restricted._numbers.bounds) & solution.ok
    task = solution.task.released(solution.beside)
    theta = task.given.theta

    def derivatives(at: Array) -> tuple[Sandwich, Array, Array]:
        parts = restricted._cov.sandwich(task, at)
        bread = information(task.at(at), 2) if parts.bread is None else parts.bread
        return replace(parts, bread=None), bread, -expansion(task.problem, 1)(at).gradient

    parts, bread, score = at_or_around(derivatives, theta)
    meat, label = parts.meat, parts.label
    if restricted._numbers.directions is not None:  # the pivots stay at their limit
        moves = np.ones(len(theta), bool)
        moves[restricted._free] = ~np.asarray(restricted._numbers.held)
        both = moves & moves[:, None]
        bread, score = np.where(both, bread, np.eye(len(theta), dtype=theta.dtype)), score * moves
    inverse = invert(bread)
    ok &= require(
        ~inverse.indefinite,
        "The observed information is not positive at the restricted estimate. Test "
        "restricted.with_cov('expected') or restricted.with_cov('empirical').",
    )
    df = inverse.rank - restricted._numbers.rank
    ok &= require(df > 0, "The data hold no information on the fixed parameters at the null.")
    # The Wald test, of the estimate that one Newton step would reach.
    V = inverse.generalised
    if meat is None:
        return chi_squared(f"Score test ({label})", score @ V @ score, df, ok)
    ok &= require(
        ~inverse.undetermined[tested].any(),
        "The data cannot determine all of the fixed parameters. Remove a redundant one.",
    )
    rows = V[np.flatnonzero(tested)]
    return _quadratic(f"Score test ({label})", rows @ score, rows @ meat @ rows.T, df, ok)
