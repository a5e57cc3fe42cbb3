"""Times Fisher–Rao distances against geomstats, and calibration against bare fits."""

from functools import partial

import jax
import numpy as np
from jax.scipy import stats

import fisherjax as fj
from benchmarks.measure import interleaved
from benchmarks.report import header, ms, row

FAMILIES = {
    "gamma": fj.Model(
        lambda t, y: stats.gamma.logpdf(y, t[0], scale=t[1] / t[0]), fj.support.positive
    ),
    "beta": fj.Model(lambda t, y: stats.beta.logpdf(y, t[0], t[1]), fj.support.interval(0, 1)),
}


def with_geomstats(name, tolerance=None):
    np.trapz = np.trapezoid  # which geomstats 2.8 imports, and NumPy has dropped
    from geomstats.information_geometry import beta, gamma
    from geomstats.numerics.bvp import ScipySolveBVP
    from geomstats.numerics.geodesic import LogODESolver

    space = gamma.GammaDistributions() if name == "gamma" else beta.BetaDistributions()
    if tolerance:
        solver = ScipySolveBVP(tol=tolerance, max_nodes=100_000)
        space.metric.log_solver = LogODESolver(space, n_nodes=20, integrator=solver)
    return space.metric.dist


def distances(pause):
    """geomstats as it comes, and with 20 nodes and the loosest tolerance for each accuracy."""
    header(
        "Fisher–Rao distance", "family", "ours", "as it comes", "to 1e-7", "to 1e-11", "our error"
    )
    for name, model in FAMILIES.items():
        for a, b in np.array([[[1, 2], [4, 3]], [[0.7, 5], [12, 1]]], float):
            exact, options = (
                with_geomstats(name, 1e-10)(a, b),
                [with_geomstats(name, 10.0**-k) for k in range(2, 11)],
            )
            errors = np.array([abs(f(a, b) / exact - 1) for f in options])
            theirs = [
                with_geomstats(name),
                *(options[np.argmax(errors < goal)] for goal in (1e-7, 1e-11)),
            ]
            calls = [partial(f, a, b) for f in (partial(fj.geometry.distance, model), *theirs)]
            error = abs(calls[0]() / exact - 1)
            times = interleaved(dict(enumerate(calls)), 7, pause).values()
            row(f"{name}, {a} to {b}", *map(ms, times), f"{error:.0e}")


def calibration(pause):
    header("10,000 fits of 200 rows x 3", "model", "calibrate", "vmapped fit", "share")
    rng, key = np.random.default_rng(0), jax.random.key(0)
    X, beta = rng.normal(size=(200, 3)), np.array([0.3, -0.5, 0.2])
    cases = {
        "logit": (
            lambda b, y, x: y * (x @ b) - jax.nn.softplus(x @ b),
            fj.support.binary,
            rng.logistic(X @ beta, size=(10_000, 200)) > 0,
        ),
        "Student t": (
            lambda b, y, x: stats.t.logpdf(y, 4, x @ b),
            fj.support.real,
            X @ beta + rng.standard_t(4, (10_000, 200)),
        ),
    }
    for name, (loglik, support, Y) in cases.items():
        model = fj.Model(loglik, support)
        bare = jax.jit(jax.vmap(lambda y, model=model: fj.fit(model, beta, y, X)))
        calls = {
            "ours": partial(fj.calibrate, model, beta, X, key=key, draws=10_000, progress=False),
            "bare": partial(bare, jax.device_put(1.0 * Y)),
        }
        interleaved(calls, 1)
        ours, theirs = interleaved(calls, 5, pause).values()
        row(name, ms(ours), ms(theirs), f"{ours / theirs:.2f}")


def run(only, pause):
    for part in distances, calibration:
        if only in part.__name__:
            part(pause)
