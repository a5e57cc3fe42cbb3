"""The checks on derivatives that an integral and a simulation share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from fisherjax.arrays import is_traced
from fisherjax.engine.cancellation import without
from fisherjax.engine.head import Head
from fisherjax.engine.passes import Flags, Rows
from fisherjax.information.checks import disagrees, find_cancelled, per_observation
from fisherjax.information.problem import Problem
from fisherjax.information.refusals import not_finite


class Confirmed(NamedTuple):
    matrix: jax.Array  # with zeros for the parameters that cancel out
    information: jax.Array  # of an average observation, on the diagonal
    wrong: Any


def require_finite(body: Problem, matrix: jax.Array, flags: Flags) -> None:
    if not is_traced((matrix, flags)) and flags.failed:
        raise not_finite(body, 1, ~np.isfinite(np.diagonal(matrix)))


def confirm(
    whole: Problem,
    body: Problem,
    head: Head,
    matrix: jax.Array,
    flags: Flags,
    with_responses: Callable[[], Rows],
) -> Confirmed:
    """`with_responses()` gives a few rows of `whole`, with values of y that are not improbable."""
    direct, rows = not is_traced((matrix, flags)), cache(with_responses)
    information = per_observation(body, matrix)
    absent = find_cancelled(whole, 1, information, rows)
    if absent is not None:
        matrix, information = without(matrix, information, absent)
    wrong = flags.refused | disagrees(body, 1, lambda: information, flags, direct)
    if head.has_own_rules:
        few = replace(whole, rows=rows(), n=len(rows().weights), joint=True)
        wrong |= disagrees(few, 1, lambda: information, Flags(doubtful=np.True_), direct)
    return Confirmed(matrix, information, wrong)
