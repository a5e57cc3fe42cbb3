"""Times each plot, and Matplotlib's drawing of it, which we do not control."""

import io
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import fisherjax as fj
from benchmarks import calls, cases
from benchmarks.measure import seconds
from benchmarks.report import header, ms, row


def logit_fit(n, k):
    loglik, beta, y, X = cases.logit(np.random.default_rng(0), n, k)
    return fj.fit(loglik, 0 * beta, y, X)


def ringing_fit(n):
    return fj.fit(calls.RINGING, calls.CURVE, *calls.signal(n))


def ringing_design(n):
    return fj.design.optimize(calls.RINGING, calls.CURVE, *calls.times(n))


def scores(data):
    return fj.plot.scores(calls.GUMBEL, calls.PARAMS, *data)


def corner(arguments):
    return fj.plot.corner(*arguments)


def surface(result):
    return fj.plot.surface(result, result.names[:2])


def profile(result):
    return fj.plot.profile(result, result.names[0])


# A plot, and what makes its argument.
CASES = {
    "surface, logit 30 x 2": (surface, partial(logit_fit, 30, 2)),
    "surface, logit 200 x 5": (surface, partial(logit_fit, 200, 5)),
    "surface, curve 200, 5 parameters": (surface, partial(ringing_fit, 200)),
    "surface, logit 20k x 10": (surface, partial(logit_fit, 20_000, 10)),
    "profile, logit 200 x 5": (profile, partial(logit_fit, 200, 5)),
    "profile, logit 20k x 10": (profile, partial(logit_fit, 20_000, 10)),
    "scores, 100k x 15": (scores, partial(calls.regression, 100_000)),
    "corner, 5 parameters": (corner, partial(calls.matrix, 5)),
    "corner, 15 parameters": (corner, partial(calls.matrix, 15)),
    "design, 10k candidates": (fj.plot.design, partial(ringing_design, 10_000)),
}


def run(only, pause):
    plt.switch_backend("agg")
    header("Plots", "plot", "first", "again", "saving a PNG")
    for name, (plot, make) in CASES.items():
        if only in name:
            draw = partial(plot, make())
            times = [seconds(draw, pause) for _ in range(2)]
            row(name, *map(ms, times), ms(seconds(partial(plt.savefig, io.BytesIO()))))
            plt.close("all")
