"""Times `fj.expected` against `fj.observed` and against hand-written JAX, in one process."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

import fisherjax as fj
from benchmarks import cases
from benchmarks.measure import interleaved, peak_megabytes, seconds
from benchmarks.report import header, ms, require_close, row


def against_observed(support, make, rng):
    """With a canonical link, both give the same matrix."""
    loglik, params, y, x = jax.tree.map(lambda v: v if callable(v) else jnp.asarray(v), make(rng))
    return (
        fj.Model(loglik, support),
        params,
        x,
        lambda: fj.observed(loglik, params, y, x).matrix,
        1e-8,
    )


def against_draws(sample, support, make, rng):
    loglik, params, _, x = make(rng)
    x = jnp.asarray(x)
    theta, unravel = jax.flatten_util.ravel_pytree(params)

    @jax.jit
    def simulate(theta, x):
        def draw(total, key):
            y, score = (
                sample(key, unravel(theta), x),
                jax.grad(lambda t, *r: loglik(unravel(t), *r)),
            )
            S = jax.vmap(score, (None, 0, 0))(theta, y, x)
            return total + S.T @ S / 100, None

        keys = jax.random.split(jax.random.key(0), 100)
        return jax.lax.scan(draw, jnp.zeros((theta.size,) * 2), keys)[0]

    return fj.Model(loglik, support), params, x, partial(simulate, theta, x), 1e-2


def against_jacfwd(mean, theta, x, model=None, tolerance=1e-10):
    @jax.jit
    def by_hand(theta, x):
        J = jax.jacfwd(jax.vmap(mean, (None, 0)))(theta, x).reshape(-1, theta.size)
        return J.T @ J

    theta, x = jnp.asarray(theta), jnp.asarray(x)
    return model or fj.gaussian(mean, 1), theta, x, partial(by_hand, theta, x), tolerance


def poisson(rng, n, k, level=0):
    X, beta, eta = cases.regression(rng, n, k)

    def loglik(beta, y, x):
        return stats.poisson.logpmf(y, jnp.exp(x @ beta + level))

    return loglik, beta, rng.poisson(np.exp(eta + level)), X


def poisson_by_hand(rng, n, k, level):
    _, *arguments = poisson(rng, n, k, level)

    def loglik(beta, y, x):
        eta = x @ beta + level
        return y * eta - jnp.exp(eta) - special.gammaln(y + 1)

    return loglik, *arguments


def dense_covariance(rng, n=2000):
    t, theta = jnp.asarray(rng.uniform(0, 10, n)), jnp.linspace(0.5, 1.5, 10)

    def cov(p):
        d = abs(t[:, None] - t)
        smooth = p[0] * jnp.exp(-((d / p[1]) ** 2)) + p[2] / (1 + (d / p[3]) ** 2)
        trend = p[6] + p[7] * jnp.outer(t, t)
        return smooth + p[4] * jnp.exp(-d / p[5]) + trend + jnp.diag(p[8] + p[9] * t)

    @jax.jit
    def by_hand(p):
        """The loop is faster than one batched product."""
        inverse, changes = jnp.linalg.inv(cov(p)), jnp.moveaxis(jax.jacfwd(cov)(p), -1, 0)
        A = jax.lax.map(lambda change: inverse @ change, changes)
        return A.reshape(len(p), -1) @ A.mT.reshape(len(p), -1).T / 2

    return fj.gaussian(lambda p: jnp.zeros(n), cov=cov), theta, None, partial(by_hand, theta), 1e-8


def gamma_shape(rng, n, k):
    X, beta, _ = cases.regression(rng, n, k)
    return lambda b, y, x: stats.gamma.logpdf(y, jnp.exp(x @ b / 2)), beta, None, X


def draw_student(key, p, X):
    return p["c"] + X @ p["beta"] + p["sigma"] * jax.random.t(key, p["nu"], (len(X),))


def draw_gamma(key, beta, X):
    return jax.random.gamma(key, jnp.exp(X @ beta / 2))


def peaks(b, t):
    bumps = b[2] * jnp.exp(-(((t - b[3]) / b[4]) ** 2)) + b[5] * jnp.exp(
        -(((t - b[6]) / b[7]) ** 2)
    )
    return b[0] * jnp.exp(-b[1] * t) + bumps + b[8] + b[9] * t


def compartments(rates, time):
    """What is left in a chain of five compartments, each with a leak."""

    def flow(_, amounts, rates):
        onward = rates[:5] * amounts
        return jnp.append(0, onward[:-1]) - onward - rates[5:] * amounts

    return diffrax.diffeqsolve(
        *(diffrax.ODETerm(flow), diffrax.Tsit5(), 0, time, 0.01, jnp.eye(5)[0], rates),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        adjoint=diffrax.ForwardMode(),
    ).ys.sum()


def curve(rng):
    b = [2, 0.5, 1, 1, 0.3, 0.7, 2, 0.4, 0.1, 0.2]
    return against_jacfwd(peaks, np.array(b), rng.uniform(0, 3, 1_000_000))


def ode(integrated, rng):
    model = fj.Model(lambda t, y, x: stats.norm.logpdf(y, compartments(t, x)), fj.support.real)
    arguments = compartments, rng.uniform(0.3, 2, 10), rng.uniform(0.1, 5, 2000)
    return against_jacfwd(*arguments, model if integrated else None, 1e-8)


CASES = {
    ("logit 200k x 30", "observed"): partial(
        against_observed, fj.support.binary, partial(cases.logit, n=200_000, k=30)
    ),
    ("Poisson 200k x 30", "observed"): partial(
        against_observed, fj.support.counts, partial(poisson, n=200_000, k=30)
    ),
    ("Poisson 50k x 10, means near 3,000", "observed"): partial(
        against_observed, fj.support.counts, partial(poisson, n=50_000, k=10, level=8)
    ),
    ("Poisson 50k x 10, means near 1e11", "observed"): partial(
        against_observed, fj.support.counts, partial(poisson, n=50_000, k=10, level=25)
    ),
    ("Poisson by hand 1M x 3, means near 1e8", "observed"): partial(
        against_observed, fj.support.counts, partial(poisson_by_hand, n=1_000_000, k=3, level=18)
    ),
    ("multinomial 50k x 30, 8 classes", "observed"): partial(
        against_observed,
        fj.support.integers(0, 7),
        partial(cases.multinomial, n=50_000, k=30, classes=8),
    ),
    ("Student t 100k x 20", "100 draws"): partial(
        against_draws, draw_student, fj.support.real, partial(cases.student, n=100_000, k=20)
    ),
    ("gamma shape 20k x 10", "100 draws"): partial(
        against_draws, draw_gamma, fj.support.positive, partial(gamma_shape, n=20_000, k=10)
    ),
    ("`gaussian` curve 1M, 10 parameters", "jacfwd"): curve,
    ("`gaussian` covariance 2,000 x 2,000, 10 parameters", "inverse"): dense_covariance,
    ("`gaussian` ODE 2,000, 10 parameters", "jacfwd"): partial(ode, False),
    ("the same ODE with a support", "jacfwd"): partial(ode, True),
}


def compare(make, pause):
    model, params, x, baseline, tolerance = make(np.random.default_rng(0))
    jitted = jax.jit(lambda params, x: fj.expected(model, params, x).matrix)
    calls = {
        "direct": lambda: fj.expected(model, params, x).matrix,
        "jit": partial(jitted, params, x),
        "baseline": baseline,
    }
    cold = {name: seconds(f) for name, f in calls.items()}
    for name in ("direct", "jit"):
        require_close(calls[name](), baseline(), tolerance)
    peaks = [peak_megabytes(calls[name]) for name in ("direct", "baseline")]
    warm = interleaved(calls, 3 if cold["baseline"] > 3 else 7, pause)
    return (
        *(ms(warm[name]) for name in ("direct", "baseline")),
        *(f"{warm['baseline'] / warm[name]:.2f}x" for name in ("direct", "jit")),
        f"{cold['direct'] - warm['direct']:.1f}",
        f"{peaks[0]:,.0f} / {peaks[1]:,.0f}",
    )


def run(only, pause):
    header(
        "expected",
        *("model", "baseline", "expected", "baseline", "speed-up", "under jit", "compile s"),
        "peak MB, ours / theirs",
    )
    for (name, baseline), make in CASES.items():
        if only in name:
            row(name, baseline, *compare(make, pause))
