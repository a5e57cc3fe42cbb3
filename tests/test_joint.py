"""Models that see the whole data set."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from oracle import close

import fisherjax as fj

Y = np.random.default_rng(0).normal(size=50)
THETA = np.array([0.2, 0.1, 0.7])


def autoregression(p, y):
    return stats.norm.logpdf(y[1:], p[0] + p[1] * y[:-1], p[2])


def garch(p, y):
    def step(variance, v):
        return p[0] + p[1] * v**2 + p[2] * variance, stats.norm.logpdf(v, 0, jnp.sqrt(variance))

    return jax.lax.scan(step, 1.0, y)[1]


def cox(p, y):
    eta = jnp.stack([y, y**2, jnp.sin(y)], axis=1) @ p
    return eta - jnp.log(jax.lax.cumsum(jnp.exp(eta), reverse=True))


@pytest.mark.thorough
@pytest.mark.parametrize("fn", [autoregression, garch, cox])
def test_contributions_count_as_observations(fn, rng):
    S = jax.jit(jax.jacfwd(fn))(THETA, Y)
    w = rng.integers(0, 3, len(S)) * 1.0
    model = fj.joint(fn)
    close(fj.scores(model, THETA, pd.Series(Y)), S)
    close(fj.empirical(model, THETA, Y, weights=w).matrix, S.T * w @ S)
    H = jax.jit(jax.hessian(lambda p: w @ fn(p, Y)))(THETA)
    close(fj.observed(model, THETA, Y, weights=w).matrix, -H)
    slope = jax.grad(lambda w: jnp.trace(fj.empirical(model, THETA, Y, weights=w).matrix))(w)
    close(slope, (S**2).sum(axis=1))


def gaussian_process(p, y, x):
    kernel = p[0] * jnp.exp(-((x["t"][:, None] - x["t"]) ** 2) / p[1]) + p[2] * jnp.eye(len(y))
    return stats.multivariate_normal.logpdf(y, jnp.full(len(y), x["mean"]), kernel)


def test_a_total_has_observed_information_only():
    model, x = fj.joint(gaussian_process), {"t": np.linspace(0, 5, 50), "mean": 0.3}
    H = jax.jit(jax.hessian(gaussian_process))(THETA, Y, x)
    close(fj.observed(model, THETA, Y, x).matrix, -H)
    for refused in (fj.scores, fj.empirical, lambda *a: fj.observed(*a, weights=np.ones(50))):
        with pytest.raises(fj.ModelError, match="only a total"):
            refused(model, THETA, Y, x)


def test_a_contribution_that_is_not_finite():
    model, y = fj.joint(lambda p, y: jnp.sqrt(p * y)), np.array([1.0, 4, -1])
    with pytest.raises(fj.ModelError, match=r"contribution 2\b"):
        fj.observed(model, 1.0, y)

    def information(w):
        return fj.observed(model, 1.0, y, weights=w).matrix

    for f in (information, jax.jit(information)):
        close(f(np.array([1.0, 1, 0])), [[3 / 4]])


@pytest.mark.quick("<lambda>-y4-ModelError-for this data set")
@pytest.mark.parametrize(
    ("fn", "y", "error", "message"),
    [
        (autoregression, [1, 2, np.nan, 3], fj.DataError, r"y has a missing .* row 2\b"),
        (lambda p, y: p[y] ** 2, [1, 2, 3], fj.DataError, r"out of range in row 2\b"),
        (lambda p, y: jnp.outer(p, y), [1.0], fj.ModelError, r"shape \(3, 1\)"),
        (autoregression, [], fj.DataError, "no rows"),
        (lambda p, y: jnp.log(p[0] * y).sum(), [1, -1], fj.ModelError, "for this data set"),
    ],
)
def test_refusals(fn, y, error, message):
    with pytest.raises(error, match=message):
        fj.observed(fj.joint(fn), THETA, y)
