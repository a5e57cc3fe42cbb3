"""Likelihoods as a user would write them, with simulated data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats


class Case(NamedTuple):
    name: str
    make: Callable  # rng -> loglik, params, y, x
    required: float | None = None  # the speed-up of `observed`


def regression(rng, n, k):
    X, beta = rng.normal(size=(n, k)), rng.normal(size=k) / np.sqrt(k)
    return X, beta, X @ beta


def logit(rng, n, k):
    def loglik(beta, y, x):
        eta = x @ beta
        return y * eta - jnp.logaddexp(0, eta)

    X, beta, eta = regression(rng, n, k)
    return loglik, beta, (eta + rng.logistic(size=n) > 0).astype(float), X


def multinomial(rng, n, k, classes):
    def loglik(B, y, x):
        return jax.nn.log_softmax(x @ B)[y]

    X, B = rng.normal(size=(n, k)), rng.normal(size=(k, classes)) / np.sqrt(k)
    return loglik, B, np.argmax(X @ B + rng.gumbel(size=(n, classes)), axis=1), X


def group_effects(rng, n, k, groups, centred=True):
    def loglik(p, y, x):
        alpha = p["alpha"] if centred else p["alpha"] - p["alpha"].mean()
        return stats.poisson.logpmf(y, jnp.exp(x["x"] @ p["beta"] + alpha[x["group"]]))

    X, beta, eta = regression(rng, n, k)
    alpha, group = rng.normal(size=groups) / 3, rng.integers(0, groups, n)
    y = rng.poisson(np.exp(eta + alpha[group]))
    return loglik, {"alpha": alpha, "beta": beta}, y, {"x": X, "group": group}


def curve(rng, n):
    def mean(b, t):
        peaks = b[2] * jnp.exp(-(((t - b[3]) / b[4]) ** 2))
        peaks += b[5] * jnp.exp(-(((t - b[6]) / b[7]) ** 2))
        return b[0] * jnp.exp(-b[1] * t) + peaks + b[8]

    def loglik(b, y, t):
        return stats.norm.logpdf(y, mean(b, t), b[9])

    b, t = np.array([2, 0.5, 1, 1, 0.3, 0.7, 2, 0.4, 0.1, 0.2]), rng.uniform(0, 3, n)
    return loglik, b, np.asarray(mean(b, t)) + b[9] * rng.normal(size=n), t


def bumps(rng, n):
    def loglik(p, y, t):
        height, centre, width = p.reshape(3, 4)
        return -((y - jnp.sum(height * jnp.exp(-(((t - centre) / width) ** 2)))) ** 2) / 2

    return loglik, np.r_[np.ones(4), 0:4, np.full(4, 0.5)], rng.normal(size=n), rng.uniform(0, 3, n)


def tobit(rng, n, k):
    def loglik(p, y, x):
        mu, sigma = x @ p["beta"], jnp.exp(p["log_sigma"])
        return jnp.where(y > 0, stats.norm.logpdf(y, mu, sigma), stats.norm.logcdf(-mu / sigma))

    X, beta, eta = regression(rng, n, k)
    return loglik, {"beta": beta, "log_sigma": 0.0}, np.maximum(eta + rng.normal(size=n), 0), X


def student(rng, n, k):
    def loglik(p, y, x):
        return stats.t.logpdf(y, p["nu"], p["c"] + x @ p["beta"], p["sigma"])

    X, beta, eta = regression(rng, n, k)
    return loglik, {"beta": beta, "c": 0.0, "nu": 5.0, "sigma": 1.0}, eta + rng.standard_t(5, n), X


def location_scale(rng, n, k):
    def loglik(p, y, x):
        return stats.norm.logpdf(y, x @ p["beta"], jnp.exp(x @ p["gamma"]))

    X, beta, eta = regression(rng, n, k)
    return loglik, {"beta": beta, "gamma": beta / 9}, eta + np.exp(eta / 9) * rng.normal(size=n), X


def huber(rng, n, k):
    """Piecewise in the parameters, so every row's derivatives are also checked."""

    def loglik(beta, y, x):
        r = jnp.abs(y - x @ beta)
        return -jnp.where(r < 1, r**2 / 2, r - 0.5)

    X, beta, eta = regression(rng, n, k)
    return loglik, beta, eta + rng.standard_t(5, n), X


def by_columns(rng, n, k):
    def loglik(beta, y, x):
        eta = sum(beta[name] * x[name] for name in beta)
        return y * eta - jnp.exp(eta)

    X, beta, eta = regression(rng, n, k)
    names = [f"x{i}" for i in range(k)]
    columns = dict(zip(names, X.T.copy(), strict=True))
    return loglik, dict(zip(names, beta, strict=True)), rng.poisson(np.exp(eta)), columns


def network(rng, n, k, hidden):
    def loglik(p, y, x):
        return -((y - jnp.tanh(x @ p["W"] + p["b"]) @ p["v"]) ** 2) / 2

    params = {"W": rng.normal(size=(k, hidden)) / k, "b": np.zeros(hidden), "v": np.ones(hidden)}
    return loglik, params, rng.normal(size=n), rng.normal(size=(n, k))


CASES = [
    Case("logit 1M x 10", partial(logit, n=1_000_000, k=10), 2.5),
    Case("logit 500k x 50", partial(logit, n=500_000, k=50), 2.5),
    Case("logit 100k x 200", partial(logit, n=100_000, k=200), 2.5),
    Case("multinomial 50k x 30, 8 classes", partial(multinomial, n=50_000, k=30, classes=8), 20),
    Case(
        "Poisson 100k x 10, 1,000 groups", partial(group_effects, n=100_000, k=10, groups=1000), 100
    ),
    Case("curve 500k, 10 parameters", partial(curve, n=500_000), 3),
    Case("multinomial 40k x 25, 9 classes", partial(multinomial, n=40_000, k=25, classes=9), 20),
    Case("bumps 300k, 12 parameters", partial(bumps, n=300_000), 3),
    Case("logit 30k x 600", partial(logit, n=30_000, k=600)),
    Case("logit 3M x 3", partial(logit, n=3_000_000, k=3)),
    Case("multinomial 80k x 60, 3 classes", partial(multinomial, n=80_000, k=60, classes=3)),
    Case("multinomial 20k x 12, 20 classes", partial(multinomial, n=20_000, k=12, classes=20)),
    Case(
        "Poisson 100k x 10, 1,000 sum-to-zero groups",
        partial(group_effects, n=100_000, k=10, groups=1000, centred=False),
    ),
    Case("Poisson 400k, 15 named columns", partial(by_columns, n=400_000, k=15)),
    Case("tobit 300k x 20", partial(tobit, n=300_000, k=20)),
    Case("Student t 300k x 30", partial(student, n=300_000, k=30)),
    Case("location-scale 200k x 25", partial(location_scale, n=200_000, k=25)),
    Case("Huber 500k x 25", partial(huber, n=500_000, k=25)),
    Case("network 20k x 20, 12 hidden", partial(network, n=20_000, k=20, hidden=12)),
]

SMALL = {
    "logit x 10": partial(logit, k=10),
    "tobit x 10": partial(tobit, k=10),
    "Huber x 10": partial(huber, k=10),
    "Poisson, 15 named columns": partial(by_columns, k=15),
    "curve": curve,
}
