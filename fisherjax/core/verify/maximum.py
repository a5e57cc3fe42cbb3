"""The checks on the point at which a fit ended: `verify`, and what only a maximum shows."""

from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.optimise.outcome import Outcome, Shape, Status
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.verify.cancellation import without
from fisherjax.core.verify.checks import per_observation, verify
from fisherjax.core.verify.kinks import missed_jumps
from fisherjax.core.verify.verdict import Verdict


def verify_maximum(
    problem: Problem,
    prior: Problem | None,
    order: int,
    found: Outcome,
    matrix: Array,
    inside: Array,
    held: Array | None,
) -> Verdict:
    """Returns the verdict on `found`, with zeros in `matrix` for parameters that have no effect.

    A direct call raises if the derivatives are wrong. Jumps in the score only spoil the Hessian.

    Args:
        inside: The parameters that are not on a bound, and do not diverge. The curvature in the
            others is not used, and may not exist.
        held: Those that cancelled out at the start. None if no parameter is free.
    """
    on_kink, is_idle = found.status == Status.KINK, found.shapes == Shape.IDLE
    flags = Flags(doubtful=found.at.doubtful & ~on_kink)
    beside = problem.at(found.theta + found.offset)
    verdict = verify(beside, order, flags, matrix, checked=inside, on_kink=on_kink)
    if verdict.error and not verdict.sound:
        raise verdict.error
    sound, jumps = verdict.sound, verdict.jumps
    if held is not None:
        # One that cancels only here, and is not flat, is where the function has lost its digits.
        is_unexpected = (verdict.cancelled & ~held & ~is_idle).any() & inside.all()
        sound &= ~is_unexpected & ~(held & ~verdict.cancelled).any()
    if prior is not None:
        information = per_observation(prior, found.at.matrix)
        jumps = jumps | missed_jumps(prior.at(found.theta).constant(), information, on_kink)
    matrix = without(verdict.matrix, verdict.information, is_idle)[0]
    return verdict._replace(matrix=matrix, sound=sound, jumps=jumps, error=None)
