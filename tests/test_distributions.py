"""Real NumPyro and Distrax distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.special
from jax.scipy import stats
from oracle import (
    agrees,
    alike,
    by_quadrature,
    by_summation,
    close,
    distrax,
    logit_data,
    logit_information,
)

import fisherjax as fj

pytestmark = pytest.mark.distrax


def dirichlet(*a):
    return np.diag(scipy.special.polygamma(1, a)) - scipy.special.polygamma(1, sum(a))


def negative_binomial(t, y):
    return stats.nbinom.logpmf(y, t[1], t[1] / (t[0] + t[1]))


def truncated(t, y):
    return stats.norm.logpdf(y, *t) - jnp.log(stats.norm.cdf(3, *t) - stats.norm.cdf(0, *t))


SCALES = np.array([1.0, 2.0, 3.0])
EXACT = {
    "Normal": (lambda t: dist.Normal(*t), lambda: np.diag([1, 2]) / 9),
    "Beta": (lambda t: dist.Beta(*t), lambda: dirichlet(2, 3)),
    "LogNormal": (lambda t: dist.LogNormal(*t), lambda: np.diag([1, 2]) / 9),
    "TruncatedNormal": (
        lambda t: dist.TruncatedNormal(*t, low=0, high=3),
        lambda: by_quadrature(truncated, [2, 3], 0, 3),
    ),
    "NegativeBinomial2": (
        lambda t: dist.NegativeBinomial2(*t),
        lambda: by_summation(negative_binomial, [2, 3], np.arange(200.0)),
    ),
    "Categorical": (
        lambda t: dist.Categorical(jnp.append(t / 10, 1 - t.sum() / 10)),
        lambda: (np.diag([5, 10 / 3]) + 2) / 100,
    ),
    "a mixture of Poissons": (
        lambda t: dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Poisson(t)),
        lambda: by_summation(
            lambda t, y: jnp.log(stats.poisson.pmf(y, t).mean()), [2, 3], np.arange(50.0)
        ),
    ),
    "a batch of Poissons": (
        lambda t: dist.Poisson(t[0] + t[1] * SCALES).to_event(1),
        lambda: sum(np.outer([1, s], [1, s]) / (2 + 3 * s) for s in SCALES),
    ),
    "a batch of Betas": (
        lambda t: dist.Beta(t[0] * SCALES, t[1]),
        lambda: sum(np.outer([s, 1], [s, 1]) * dirichlet(2 * s, 3) for s in SCALES),
    ),
    "distrax Laplace": (lambda t: distrax.Laplace(*t), lambda: np.eye(2) / 9),
    "distrax Beta": (lambda t: distrax.Beta(*t), lambda: dirichlet(2, 3)),
    "distrax Categorical": (
        lambda t: distrax.Categorical(probs=jnp.append(t / 10, 1 - t.sum() / 10)),
        lambda: (np.diag([5, 10 / 3]) + 2) / 100,
    ),
    "distrax batch of Bernoullis": (
        lambda t: distrax.Independent(distrax.Bernoulli(logits=t[0] - t[1] * SCALES), 1),
        lambda: logit_information(np.array([2, 3]), np.column_stack([SCALES**0, -SCALES])),
    ),
}


@pytest.mark.quick("Categorical")
@pytest.mark.parametrize("name", EXACT)
def test_the_support_is_read_from_the_distribution(name):
    make, information = EXACT[name]
    F = fj.expected(fj.from_distribution(make), np.array([2.0, 3.0]))
    assert F.mc_error is None
    alike(F, information())


@pytest.mark.thorough
def test_a_binomial_regression(rng):
    beta, _, X = logit_data()
    trials = rng.integers(1, 200, len(X))
    model = fj.from_distribution(lambda b, x: dist.Binomial(x["n"], logits=x["X"] @ b))
    want, x = logit_information(beta, X, trials), {"X": X, "n": trials}
    alike(fj.expected(model, beta, x), want)
    alike(fj.observed(model, beta, trials // 2, x), want)


def test_it_is_an_ordinary_model(rng):
    model = fj.from_distribution(lambda t, x: distrax.Normal(t[0] * x, t[1]))
    y, x = rng.normal(size=(2, 9))
    agrees(model, jnp.ones(2), y, x, twin=lambda t, y, x: stats.norm.logpdf(y, t[0] * x, t[1]))


@pytest.mark.quick("Dirichlet")
@pytest.mark.parametrize("make", [dist.Dirichlet, lambda a: distrax.Dirichlet(a)])
def test_a_vector_is_simulated(make):
    model, a = fj.from_distribution(make), np.array([0.5, 2, 3])
    with pytest.raises(fj.ModelError, match="key="):
        fj.expected(model, a)
    F = fj.expected(model, a, key=jax.random.key(0), draws=20_000)
    assert (np.abs(F.matrix - dirichlet(*a)) < 4 * F.mc_error).all()


@pytest.mark.thorough
@pytest.mark.parametrize("make", [lambda t: dist.Uniform(0, t), lambda t: distrax.Uniform(0.0, t)])
def test_a_support_that_moves_is_refused(make):
    with pytest.raises(fj.RegularityError, match="moves with theta"):
        fj.expected(fj.from_distribution(make), 2.0)


def test_mistakes():
    with pytest.raises(fj.ModelError, match="function that returns a distribution"):
        fj.from_distribution(dist.Normal(0, 1))
    with pytest.raises(fj.ModelError, match="Return a NumPyro or Distrax"):
        fj.expected(fj.from_distribution(lambda t: t), 1.0)


@pytest.mark.thorough
def test_hurdles():
    F = fj.expected(fj.from_distribution(lambda p: dist.HurdleLogNormal(*p)), [0.4, 1.0, 2.0])
    close(F.matrix, np.diag([1 / 0.24, 0.6 / 4, 0.6 / 2]), 1e-7)
    F = fj.expected(fj.from_distribution(lambda p: dist.HurdlePoisson(*p)), [0.4, 2.0])
    mean = 2 / -np.expm1(-2)
    close(F.matrix, np.diag([1 / 0.24, 0.6 * mean * (3 - mean) / 4]), 1e-7)
