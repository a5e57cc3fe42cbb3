"""Whether the score has mean zero a little way from the parameters too.

A binomial without its coefficient has a mean score of zero at ½, and only there.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fisherjax.core.engine.line import Line, natural_scale
from fisherjax.core.engine.passes import Arguments, Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array, Flag, on_host
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.control import loop
from fisherjax.information.expectation.quadrature.diagnosis import not_regular
from fisherjax.information.expectation.quadrature.integral import Integral

_STEP = 0.1  # standard errors of one observation
_SHORTENINGS = 12  # of a step that leaves the domain, each to a quarter


def is_biased_nearby(problem: Problem, job: Integral, information: Array, is_direct: bool) -> Flag:
    """Returns whether it has not. A direct call raises instead."""
    theta = problem.theta
    step = Line(theta, problem.consts, natural_scale(theta, information)).direction
    step *= _STEP * math.sqrt(theta.size)
    taken, flags = _nearby(job, problem.rows, problem.arguments(), on_host(step))
    if is_direct and flags.refused:
        raise not_regular(replace(problem, theta=theta + taken), job.integrand, nearby=True)
    return flags.refused


@jit_if_traced(0)
def _nearby(job: Integral, rows: Rows, arguments: Arguments, step: Array) -> tuple[Array, Flags]:
    """Returns a step that is short enough to stay in the domain, and the flags at its end."""

    def attempt(state: tuple[Any, Array, Flags]) -> tuple[Any, Array, Flags]:
        tries, step = state[0] + 1, state[1] / -4
        return tries, step, rows.fold(job, arguments._replace(theta=arguments.theta + step))[1]

    def left_the_domain(state: tuple[Any, Array, Flags]) -> Flag:
        return (state[2].failed | state[2].irregular) & (state[0] < _SHORTENINGS)

    return loop(left_the_domain, attempt, (0, -4 * step, Flags(failed=np.True_)))[1:]
