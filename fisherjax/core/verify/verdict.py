"""What the checks are given, and what they find."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.runtime.arrays import Array, Flag, is_traced, nan_unless
from fisherjax.errors import FisherError

EXAMPLE_ROWS = 16


class Examples(NamedTuple):
    """A few rows with responses that are not improbable, for a result that is an expectation."""

    problem: Problem  # of the whole log-likelihood
    rows: Callable[[], Rows]
    has_own_rules: bool  # whether the part that depends on y needs differences too


class Evidence(NamedTuple):
    """A pass that took `order` derivatives, and ended with `flags`. See `verify`."""

    problem: Problem
    order: int
    flags: Flags
    scores: Array | None
    examples: Examples | None
    checked: Flag | bool
    most_rows: int | None
    on_kink: Flag | bool
    is_direct: bool  # whether no transformation is involved


class Verdict(NamedTuple):
    """What `verify` found. Vectors have an entry for each parameter."""

    matrix: Any  # with zeros for the parameters that cancel out
    information: Array  # its diagonal, for an average observation
    cancelled: Array
    sound: Flag  # whether the derivatives are finite, and are those of the function
    jumps: Array  # which scores have jumps that a Hessian misses
    error: FisherError | None = None  # in a direct call, that of the first check that failed

    @property
    def ok(self) -> Flag:
        return self.sound & ~self.jumps.any()

    def refusing(self, error: FisherError) -> "Verdict":
        return self._replace(sound=np.False_, error=error)

    def enforce(self, result: Array) -> Any:
        """Returns `result` if every check passed. Otherwise it raises, or if traced gives NaN."""
        if self.error:
            raise self.error
        return nan_unless(self.ok, result) if is_traced((self.ok, result)) else result
