"""Expected information where the score is affine in y, against closed forms and SciPy's sums."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from jax.scipy import special, stats
from oracle import close

import fisherjax as fj
from fisherjax.information.expectation.quadrature.integral import Integral
from fisherjax.support import counts, independent, integers, interval, positive

BETA = np.array([0.3, 1.0])


def rows(low, high, n=200):
    """Covariates whose `exp(X @ BETA)` runs over these means, in no order, and known numbers."""
    rng = np.random.default_rng(0)
    first, eta = rng.normal(size=n), rng.permutation(np.linspace(np.log(low), np.log(high), n))
    return {"X": np.c_[first, eta - 0.3 * first], "k": rng.integers(1, 200, n).astype(float)}


def mean(b, x):
    return jnp.exp(x["X"] @ b)


def poisson(b, y, x):
    return stats.poisson.logpmf(y, mean(b, x))


def by_hand(eta, y):
    return y * eta - jnp.exp(eta) - special.gammaln(y + 1)


def gram(x, weights):
    return (x["X"].T * weights) @ x["X"]


POISSON = fj.Model(poisson, counts)


@pytest.fixture
def without_sums(monkeypatch):
    monkeypatch.setattr(Integral, "total", lambda *_: pytest.fail("It summed every row."))


# The log-density, its support, the information in log m, and the greatest m.
FAMILIES = {
    "poisson": (poisson, counts, lambda m, k: m, 1e12),
    "by hand": (lambda b, y, x: by_hand(x["X"] @ b, y), counts, lambda m, k: m, 1e12),
    "numpyro, with an exposure": (
        lambda b, y, x: dist.Poisson(x["k"] * mean(b, x)).log_prob(y),
        counts,
        lambda m, k: k * m,
        5e9,
    ),
    "gamma": (
        lambda b, y, x: stats.gamma.logpdf(y, x["k"] / 4, scale=mean(b, x)),
        positive,
        lambda m, k: k / 4,
        1e12,
    ),
    "binomial": (
        lambda b, y, x: stats.binom.logpmf(y, x["k"], jax.nn.sigmoid(x["X"] @ b)),
        lambda x: integers(0, x["k"]),
        lambda m, k: k * m / (1 + m) ** 2,
        1e3,
    ),
    "negative binomial": (
        lambda b, y, x: dist.NegativeBinomial2(mean(b, x), x["k"] / 10).log_prob(y),
        counts,
        lambda m, k: m / (1 + 10 * m / k),
        1e8,
    ),
}


@pytest.mark.quick("poisson")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_regression_needs_no_sum_at_any_mean(name, without_sums):
    loglik, support, information, most = FAMILIES[name]
    for x in rows(1e-6, 1e-3), rows(0.1, 300), rows(1, most):
        got = fj.expected(fj.Model(loglik, support), BETA, x).matrix
        close(got, gram(x, information(np.exp(x["X"] @ BETA), x["k"])), 1e-10)


@pytest.mark.thorough
def test_a_link_whose_curvature_dwarfs_its_slope_keeps_its_digits(without_sums):
    model = fj.Model(lambda b, y, x: stats.poisson.logpmf(y, 2 + mean(b, x)), counts)
    x = rows(1e-20, 1e-18)
    m = np.exp(x["X"] @ BETA)
    close(1e36 * fj.expected(model, BETA, x).matrix, 1e36 * gram(x, m**2 / (2 + m)), 1e-10)


@pytest.mark.thorough
def test_an_identity_link_for_independent_entries(without_sums):
    means = np.array([1e-3, 7, 1e12])
    model = fj.Model(lambda m, y: stats.poisson.logpmf(y, m), independent(counts))
    close(fj.expected(model, means).matrix * means, np.eye(3), 1e-12)


def plus(extra):
    return fj.Model(lambda b, y, x: poisson(b, y, x) + extra(mean(b, x), y, x["k"]), counts)


def capped(m, y, k):
    return jnp.where(y <= k, 0, -jnp.inf)


def one_cap_too_low():
    """That row has neither the extreme mean nor the extreme cap."""
    x = rows(0.1, 1e4)
    m = np.exp(x["X"] @ BETA)
    return x | {"k": np.where(m == np.sort(m)[120], 130, np.ceil(2 * m + 40))}


NOT_DENSITIES = {
    "no factorial": (plus(lambda m, y, k: special.gammaln(y + 1)), rows(0.1, 0.5)),
    "wrong for large means": (plus(lambda m, y, k: 1e-14 * m**2), rows(1, 1e5)),
    "wrong at a huge mean": (plus(lambda m, y, k: -0.3), rows(1e11, 1e12)),
    "wrong in a band of means": (
        plus(lambda m, y, k: jnp.where(m > 30, jnp.where(m < 33, -0.01, 0), 0)),
        rows(1, 1e3),
    ),
    "wrong in a band of counts": (
        plus(lambda m, y, k: jnp.where(y == 60, -0.1, 0)),
        rows(1, 1e3),
    ),
    "wrong in one row": (
        plus(lambda m, y, k: 1e-5 * k),
        rows(1, 1e3) | {"k": np.eye(200)[77]},
    ),
    "one row's support cut short": (
        fj.Model(poisson, lambda x: integers(0, x["k"])),
        one_cap_too_low(),
    ),
    "one row's density cut short": (plus(capped), one_cap_too_low()),
    "a tail cut off within rounding": (
        fj.Model(poisson, integers(0, 1e12 + 3e6)),
        rows(1e11, 1e12),
    ),
    "no zeros": (fj.Model(poisson, integers(1, np.inf)), rows(10, 1e3)),
    "an exponential cut short": (
        fj.Model(lambda b, y, x: stats.expon.logpdf(y, scale=mean(b, x)), interval(0, 1e4)),
        rows(1, 1e3),
    ),
}


@pytest.mark.quick("one row's support cut short")
@pytest.mark.parametrize("name", NOT_DENSITIES)
def test_the_formula_vouches_for_no_function_that_is_not_a_density(name, monkeypatch):
    """It leaves them to the integrator, whose refusals `test_regularity.py` covers."""

    class Summed(Exception):
        pass

    def summed(*_):
        raise Summed

    monkeypatch.setattr(Integral, "total", summed)
    model, x = NOT_DENSITIES[name]
    with pytest.raises(Summed):
        fj.expected(model, BETA, x)


@pytest.mark.thorough
def test_one_wrong_row_among_many_is_refused_in_any_lane():
    model, x = plus(lambda m, y, k: 1e-5 * k), rows(1, 30, 40_000)
    for row in 5, 39_990:
        x["k"] = 1.0 * (np.arange(40_000) == row)
        with pytest.raises(fj.RegularityError, match=r"mass 1\.00001") as caught:
            fj.expected(model, BETA, x)
        assert list(caught.value.rows) == [row]


@pytest.mark.thorough
def test_extra_zeros_are_not_taken_for_a_poisson():
    def loglik(b, y, x):
        log = poisson(b, y, x) + jnp.log(0.8)
        return jnp.where(y == 0, jnp.log(0.2 + 0.8 * jnp.exp(-mean(b, x))), log)

    x, y = rows(0.5, 20), np.arange(100)[:, None]
    m = np.exp(x["X"] @ BETA)
    p = 0.8 * scipy.stats.poisson.pmf(y, m)
    information = (p**2 * (y - m) ** 2 / np.maximum(p + 0.2 * (y == 0), 1e-300)).sum(axis=0)
    close(fj.expected(fj.Model(loglik, counts), BETA, x).matrix, gram(x, information), 1e-8)


@pytest.mark.thorough
def test_derivatives_hold_with_the_formula_and_with_the_sums_behind_it():
    model = fj.Model(lambda b, y, x: stats.poisson.logpmf(y, x["k"] * mean(b, x)), counts)

    def got(b, X, w, k):
        return fj.expected(model, b, {"X": X, "k": k}, weights=w).matrix[0, 1]

    def want(b, X, w, k):
        return (w * k * jnp.exp(X @ b) * X[:, 0] * X[:, 1]).sum()

    got, want = (jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (got, want))
    huge, small = rows(1, 1e9, 6), rows(0.1, 2, 6)
    small["k"][2] = 0  # a mean of 0 is left to the sums
    for x in huge, small:
        arguments = BETA, x["X"], np.arange(1.0, 7), x["k"]
        for a, b in zip(*map(jax.tree.leaves, (got(*arguments), want(*arguments))), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-8)


@pytest.mark.thorough
def test_under_vmap_only_the_item_that_is_no_density_is_nan():
    x, model = rows(1, 10, 6), fj.Model(poisson, integers(0, 100))
    got = jax.vmap(lambda b: fj.expected(model, b, x).matrix)(np.stack([BETA, 2 * BETA]))
    close(got[0], gram(x, np.exp(x["X"] @ BETA)), 1e-10)
    assert np.isnan(got[1]).all()


@pytest.mark.thorough
def test_weights_streams_and_single_precision(without_sums):
    x, w = rows(1, 1e10), np.arange(200) % 3
    want = gram(x, w * np.exp(x["X"] @ BETA))
    X = np.where(w[:, None] > 0, x["X"], np.nan)
    close(fj.expected(POISSON, BETA, {"X": X}, weights=w).matrix, want, 1e-10)
    batches = [{"x": {"X": X[i : i + 70]}, "weights": w[i : i + 70]} for i in (0, 70, 140)]
    close(fj.expected(POISSON, BETA, fj.stream(lambda: batches)).matrix, want, 1e-10)
    x = rows(0.01, 1e4)
    got = fj.expected(POISSON, BETA, x, dtype=jnp.float32).matrix
    assert got.dtype == np.float32
    close(got, gram(x, np.exp(x["X"] @ BETA)), 1e-5)
