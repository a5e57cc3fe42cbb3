"""Whether the contributions of a joint model can stand for its rows.

A robust covariance, a cluster id and a weight all take a contribution for one row's whole part.
Each function returns whether that holds, or in a direct call raises if it does not.
"""

import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import Array, Flag, frozen, host_or_traced, is_traced, namespace
from fisherjax.core.verify.joint.sensitivity import (
    Sensitivity,
    Site,
    predictors,
    reordered_leaves,
    sensitivities,
)
from fisherjax.core.verify.joint.view import joint_view
from fisherjax.errors import FisherError, InferenceError, ModelError

_ONE_WAY = 0.9  # the net share of the spillovers, above which they have one sign
_EVIDENCE = 8  # spillovers of equal size that make that more than chance
_FAR_REACHING = 20  # terms that one row reaches, where a run of zeros in a series reaches fewer
_BOTH_WAYS = 0.1  # the spillovers to one side of a row, as a share of those to the other
_MATERIAL = 0.02  # the spillovers as a share of the row's own response
_OWN, _IN_ORDER = 0.1, 0.75  # the share of the largest response at a row's own place, and how often
_OFF_ZERO = 1e-2  # for a coefficient of exactly 0, at which a covariate has no effect to see


def require_whole_parts(problem: Problem, labels: Array | None = None) -> Flag:
    """Returns whether no row pushes the terms of other `labels`, or other terms, one way."""
    if not (joint := joint_view(problem)) or not (sites := predictors(joint.likelihood)):
        return np.True_
    labels = np.arange(problem.observations) if labels is None else labels
    return _require(
        ~_is_one_way(_sensitivity(joint, sites, labels)),
        InferenceError(
            "These contributions have no robust covariance: a row also enters the terms of other "
            "rows or clusters, as a subject of a Cox model enters their risk sets. Return for each "
            "row its whole part in the likelihood. For a Cox model, subtract exp(eta) times "
            "Breslow's cumulative hazard from each term, as docs/recipes.md does."
        ),
    )


def require_row_order(problem: Problem, labels: Array, role: str) -> Flag:
    """Returns whether each row's contribution is in that row's place, or has its label."""
    if not problem.joint or not (sites := reordered_leaves(problem.likelihood)):
        return np.True_
    found = _sensitivity(problem, sites, labels)
    responds = found.largest > 0
    in_place = (responds & (found.own >= _OWN * found.largest)).sum(axis=1)
    is_ordered = (in_place > _IN_ORDER * responds.sum(axis=1)).any() | ~responds.any()
    return _require(
        is_ordered,
        InferenceError(
            f"The function returns its contributions in another order than the rows, so the {role} "
            "would go to the wrong ones. Sort the data before the call, and not in the function."
        ),
    )


def require_weighable(problem: Problem) -> Flag:
    """Returns whether a weight can act on a row through its contribution alone."""
    if problem.rows.weights is None or not (joint := joint_view(problem)):
        return np.True_
    weights, ok = frozen(joint.rows.weights[0]), np.True_
    if sites := predictors(joint.likelihood):
        found = _sensitivity(joint, sites, weights)
        xp, earlier, later = namespace(found), found.earlier.sum(axis=1), found.later.sum(axis=1)
        is_material = earlier + later > _MATERIAL * found.largest.sum(axis=1)
        is_mutual = xp.minimum(earlier, later) > _BOTH_WAYS * xp.maximum(earlier, later)
        # Rows of a model for one row may share a mean, as the bins of a smeared template do.
        ok = ~_is_one_way(found) & ~(problem.joint & is_material & is_mutual).any()
    error = ModelError(
        "Weights would multiply the contributions of this model, but a row also enters the "
        "terms of the others, as a subject of a Cox model enters their risk sets, and there it "
        "would not be weighted. Pass the weights in x, and apply them in the function, as "
        "docs/recipes.md does. For sampling weights, also pass cov='sandwich'."
    )
    return _require(ok, error) & require_row_order(problem, weights, "weights")


def _sensitivity(problem: Problem, sites: tuple[Site, ...], labels: Array) -> Sensitivity:
    problem = problem.constant()
    theta = problem.theta + (problem.theta == 0) * problem.theta.dtype.type(_OFF_ZERO)
    inputs = [theta, *(leaf[0] for leaf in problem.rows.data), *problem.consts]
    found = sensitivities(problem.likelihood, sites, inputs, labels)
    return host_or_traced(found)


def _is_one_way(found: Sensitivity) -> Flag:
    """Whether the spillovers at some site all have one sign, and are too many for chance."""
    xp = namespace(found)
    # Each trial counts alike, or the few rows in the smallest risk sets would decide.
    scale = 1 / xp.where(found.gross > 0, found.gross, 1)
    net, gross = (found.net * scale).sum(axis=1), (found.gross * scale).sum(axis=1)
    squares = (found.squares * scale**2).sum(axis=1)
    has_one_sign = (abs(net) > _ONE_WAY * gross) & (gross**2 > _EVIDENCE * squares)
    reach = (found.gross**2 / xp.where(found.squares > 0, found.squares, 1)).mean(axis=1)
    # Only a ratio of hazards is sure to ignore a common shift.
    is_credible = found.is_invariant[:, None] | (reach > _FAR_REACHING)
    return (has_one_sign & is_credible).any()


def _require(ok: Flag, error: FisherError) -> Flag:
    if not is_traced(ok) and not ok:
        raise error
    return ok
