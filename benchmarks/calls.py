"""Times each public call, first and again, directly and under `jit`, on untuned models."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import fisherjax as fj
from benchmarks.measure import peak_megabytes, seconds
from benchmarks.report import header, ms, row

KEY = jax.random.key(0)
PARAMS = {"beta": np.linspace(-0.4, 0.4, 6), "log_scale": -0.7, "site": np.linspace(0, 1, 8)}
CURVE = {"decay": 0.3, "height": 2.0, "noise": 0.2, "phase": 0.5, "pitch": 3.0}


def extreme_value(p, y, x):
    z = (y - x["X"] @ p["beta"] - p["site"][x["site"]]) * jnp.exp(-p["log_scale"])
    return z - jnp.exp(z) - p["log_scale"]


def ringing(p, t):
    return p["height"] * jnp.exp(-p["decay"] * t) * jnp.cos(p["pitch"] * t + p["phase"])


GUMBEL = fj.Model(extreme_value, fj.support.real)
RINGING = fj.gaussian(ringing, sigma=lambda p, t: p["noise"] * (1 + t / 10))
COUNTS = fj.Model(
    lambda p, y, t: stats.poisson.logpmf(y, p[0] * jnp.exp(-p[1] * t) + 1), fj.support.counts
)
START = jax.tree.map(np.zeros_like, PARAMS)


def regression(n):
    rng = np.random.default_rng(0)
    x = {"X": rng.normal(size=(n, 6)), "site": rng.integers(8, size=n)}
    y = x["X"] @ PARAMS["beta"] + PARAMS["site"][x["site"]] - rng.gumbel(0, 0.5, n)
    return jax.device_put((y, x))


def times(n):
    return (jnp.linspace(0, 6, n),)


def signal(n):
    (t,) = times(n)
    return ringing(CURVE, t) + 0.2 * (1 + t / 10) * jax.random.normal(KEY, (n,)), t


def fitted(n):
    y, x = regression(n)
    return fj.fit(GUMBEL, START, y, x), fj.fit(GUMBEL, START, y, x, fixed={"beta[2]": -0.08})


def matrix(p):
    root = np.random.default_rng(0).normal(size=(2 * p, p))
    return (fj.Fisher(root.T @ root, [f"a{i}" for i in range(p)], np.ones(p)),)


def made_operator(n):
    return (fj.operator(GUMBEL, PARAMS, regression(n)[1]),)


def forecast(F):
    return (F + F).with_prior({"a0": 1.0}).fix("a1").marginal(F.names[2::2]).stderr()


def saved(F):
    with tempfile.TemporaryDirectory() as folder:
        F.save(path := Path(folder, "F.json"))
        return fj.load(path)


def natural_step(y, x):
    step = fj.natural_gradient(GUMBEL)
    return step.update(PARAMS, step.init(PARAMS), PARAMS, x=x)


def streamed_fit(y, x):
    def batches():
        for i in range(0, len(y), 30_000):
            yield jax.tree.map(lambda v, i=i: np.asarray(v)[i : i + 30_000], {"y": y, "x": x})

    return fj.fit(GUMBEL, START, fj.stream(batches))


def level(p, y):
    def step(state, y):
        total = state[1] + p[1]
        gain, term = state[1] / total, stats.norm.logpdf(y, state[0], jnp.sqrt(total))
        return (state[0] + gain * (y - state[0]), state[1] * (1 - gain) + p[0]), term

    return jax.lax.scan(step, (0.0, 10.0), y)[1]


def walk(n):
    steps, noise = jax.random.normal(KEY, (2, n))
    return (0.3 * steps.cumsum() + noise,)


def process(t):
    def cov(p):
        return p[0] * jnp.exp(-abs(t[:, None] - t) / p[1]) + p[2] * jnp.eye(len(t))

    return fj.expected(fj.gaussian(lambda p: p[3] * t, cov=cov), np.ones(4))


def moved(t):
    return [5.0, 0.5], [6.0, 0.4], t


def cluster_ids(result):
    return fj.cluster(np.arange(int(result.nobs)) // 10)


ROWS, FEWER, FEW, SIDES = (500, 1_000_000), (500, 100_000), (50, 5000), (10, 1000)
D, G = fj.design, fj.geometry

# A call, what makes its arguments, and their two sizes.
TRACEABLE = {
    "scores": (lambda y, x: fj.scores(GUMBEL, PARAMS, y, x), regression, ROWS),
    "observed": (lambda y, x: fj.observed(GUMBEL, PARAMS, y, x), regression, ROWS),
    "empirical": (lambda y, x: fj.empirical(GUMBEL, PARAMS, y, x), regression, ROWS),
    "expected, real": (lambda _, x: fj.expected(GUMBEL, PARAMS, x), regression, ROWS),
    "expected, counts": (lambda t: fj.expected(COUNTS, [5.0, 0.5], t), times, ROWS),
    "expected, gaussian": (lambda t: fj.expected(RINGING, CURVE, t), times, ROWS),
    "fit": (lambda y, x: fj.fit(GUMBEL, START, y, x), regression, ROWS),
    "fit, gaussian": (lambda y, t: fj.fit(RINGING, CURVE, y, t), signal, ROWS),
    "fit, Kalman filter": (
        lambda y: fj.fit(fj.joint(level), np.ones(2), y, progress=False),
        walk,
        (500, 50_000),
    ),
    "expected, dense cov": (process, times, (100, 1000)),
    "bias": (lambda t: fj.bias(RINGING, CURVE, t, fj.gaussian(ringing, 0.3)), times, ROWS),
    "wald_test": (lambda a, _: fj.wald_test(a, {"beta": 0}), fitted, ROWS),
    "lr_test": (fj.lr_test, fitted, ROWS),
    "Fit.derived": (lambda a, _: a.derived(lambda p: jnp.exp(p["beta"])), fitted, ROWS),
    "Fisher: a forecast": (forecast, matrix, SIDES),
    "Fisher.transform": (lambda F: F.transform(jnp.exp), matrix, SIDES),
    "Fisher.sample_size": (lambda F: F.sample_size(null={"a0": 0}), matrix, SIDES),
    "design.D, A and E": (lambda F: (D.D(F), D.A(F), D.E(F)), matrix, SIDES),
    "gradient of design.D": (jax.grad(lambda t: D.D(fj.expected(RINGING, CURVE, t))), times, ROWS),
    "batch": (
        lambda v: fj.batch(lambda a: fj.expected(RINGING, CURVE, a * times(100)[0]).stderr(), v),
        times,
        FEWER,
    ),
    "operator": (lambda _, x: fj.operator(GUMBEL, PARAMS, x) @ PARAMS, regression, FEWER),
    "Operator.diagonal": (lambda op: op.diagonal(), made_operator, FEWER),
    "Operator.solve": (lambda op: op.solve(PARAMS, 1.0), made_operator, FEWER),
    "natural_gradient": (natural_step, regression, FEWER),
    "geometry.jeffreys": (lambda t: G.jeffreys(RINGING, CURVE, t), times, ROWS),
    "geometry.kl": (lambda t: G.kl(COUNTS, *moved(t)), times, FEWER),
    "geometry.jensen_shannon": (lambda t: G.jensen_shannon(COUNTS, *moved(t)), times, FEWER),
}
DIRECT = {
    "fit, stream": (streamed_fit, regression, ROWS),
    "Fit.summary": (lambda a, _: a.summary(), fitted, ROWS),
    "Fit.with_cov, clusters": (lambda a, _: a.with_cov(cluster_ids(a)), fitted, ROWS),
    "Fit.confint, a profile": (
        lambda a, _: a.confint(0.9, "profile", names="log_scale"),
        fitted,
        ROWS,
    ),
    "score_test": (lambda _, b: fj.score_test(b), fitted, ROWS),
    "information_test": (lambda a, _: fj.information_test(a), fitted, FEWER),
    "Fisher.save and load": (saved, matrix, SIDES),
    "Operator.eigh": (lambda op: op.eigh(3), made_operator, FEWER),
    "check": (lambda t: fj.check(COUNTS, [5.0, 0.5], t), times, FEWER),
    "linearity": (lambda t: fj.linearity(RINGING, CURVE, t, key=KEY), times, FEW),
    "calibrate": (lambda t: fj.calibrate(RINGING, CURVE, t, key=KEY, progress=False), times, FEW),
    "design.optimize": (lambda t: D.optimize(RINGING, CURVE, t), times, ROWS),
    "design.optimize, 12 runs": (
        lambda t: D.optimize(RINGING, CURVE, t, runs=12, progress=False),
        times,
        FEWER,
    ),
    "geometry.distance": (lambda t: G.distance(COUNTS, *moved(t)), times, FEW),
    "geometry.volume": (lambda t: G.volume(COUNTS, [1, 0.1], [5, 1], t), times, (5, 500)),
}


def first_and_again(f, arguments):
    jax.clear_caches()
    return seconds(lambda: f(*arguments)), again(f, arguments)


def again(f, arguments):
    once = seconds(lambda: f(*arguments))
    return min([once, *(seconds(lambda: f(*arguments)) for _ in range(2 * (once < 1)))])


def run(only, pause):
    header(
        "Every call. Under jit the times follow a slash",
        *("call", "sizes", "first, small", "again, small", "again, large", "added MB, large"),
    )
    for name, (f, make, sizes) in (TRACEABLE | DIRECT).items():
        if only not in name:
            continue
        small, large = map(make, sizes)
        cells = []
        for each in [f, jax.jit(f)][: 1 + (name in TRACEABLE)]:
            found = first_and_again(each, small)
            memory = peak_megabytes(lambda each=each, large=large: each(*large))
            cells.append([*map(ms, (*found, again(each, large))), f"{memory:,.0f}"])
        row(name, " and ".join(f"{n:,}" for n in sizes), *map(" / ".join, zip(*cells, strict=True)))
