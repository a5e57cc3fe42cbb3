"""Times a long loop of fits, each to a data set of another length, and watches its memory."""

import jax
import numpy as np
import psutil

import fisherjax as fj
from benchmarks.measure import seconds
from benchmarks.report import header, ms, row

FITS, SHORTEST, REPEATED = 5000, 100, 10


def logit(beta, y, x):
    return y * (x @ beta) - jax.nn.softplus(x @ beta)


def run(only, pause):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(SHORTEST + FITS, 3)), rng.integers(0, 2, SHORTEST + FITS)

    def time_of(n):
        return seconds(lambda: fj.fit(logit, np.zeros(3), y[:n], X[:n]).stderr(), pause)

    header("A loop of fits", "fits so far", "new length", "repeated", "MB")
    lengths = rng.permutation(FITS) + SHORTEST
    for part, some in enumerate(np.split(lengths, 5), 1):
        new = np.mean([time_of(int(n)) for n in some])
        again = np.mean([time_of(int(n)) for n in some[::REPEATED]])
        memory = psutil.Process().memory_info().rss / 1e6
        row(f"{part * len(some):,}", ms(new), ms(again), f"{memory:,.0f}")
