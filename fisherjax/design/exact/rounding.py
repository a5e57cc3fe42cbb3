"""From weights to whole numbers of runs."""

from numbers import Integral
from typing import Any

import numpy as np

from fisherjax.core.inputs.data import read_weights
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DesignError

MOST_RUNS = 10_000_000


def require_runs(runs: object) -> int:
    if not isinstance(runs, Integral) or isinstance(runs, bool) or not 1 <= int(runs) <= MOST_RUNS:
        raise DesignError(f"runs must be a whole number from 1 to {MOST_RUNS:,}, but got {runs!r}.")
    return int(runs)


@lenient
def apportion(weights: Any, runs: int) -> np.ndarray:
    """How many of `runs` each point gets, by Pukelsheim and Rieder's efficient rounding.

    It maximises the least ratio of a point's share of the runs to its weight, which bounds the
    efficiency under every criterion. With fewer runs than points, the heaviest get one each.
    """
    runs, w = require_runs(runs), np.asarray(read_weights(weights, None), float)
    if not w.sum() > 0:
        raise DesignError("The weights are all 0, so there is no design to round.")
    counts = np.zeros(len(w), int)
    support = np.argsort(-w, kind="stable")[: min(runs, (w > 0).sum())]
    w = w[support] / w[support].sum()
    own = np.ceil((runs - len(w) / 2) * w).astype(int)
    while own.sum() < runs:
        own[np.argmin(own / w)] += 1
    while own.sum() > runs:
        own[np.argmax((own - 1) / w)] -= 1
    counts[support] = own
    return counts
