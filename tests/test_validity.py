"""The linearity test and calibration, against known verdicts and efficiencies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from oracle import LINEAR, close

import fisherjax as fj
from fisherjax import support

KEY = jax.random.key(0)
WAVE = fj.gaussian(lambda p, t: p["A"] * jnp.sin(2 * jnp.pi * p["f"] * t), sigma=1.0)
TIMES, LOCATION = np.arange(100) / 100, fj.gaussian(lambda mu: mu, sigma=1.0)
COIN = fj.Model(lambda p, y: stats.bernoulli.logpmf(y, p), support.binary)


@pytest.mark.parametrize(("snr", "q90", "most"), [(1, 0.2432, 0.2589), (2, 0.06059, 0.06695)])
def test_the_linearity_of_a_wave(snr, q90, most):
    params = {"A": snr / 50**0.5, "f": 5.0}
    found = fj.linearity(WAVE, params, TIMES, key=KEY)
    assert found.ok == (snr > 1) and ("does not hold" in str(found)) == (snr == 1)
    close([found.quantile, found.mismatches.max()], [q90, most], 0.02)
    step = np.array([*found.worst.values()])
    close(step @ fj.expected(WAVE, params, TIMES).matrix @ step, 1)


def test_the_linearity_of_other_models():
    found = fj.linearity(COIN, 0.3, key=KEY, weights=[100])
    moved = 0.3 - 0.0021**0.5
    want = 100 * scipy.stats.entropy([0.3, 0.7], [moved, 1 - moved]) - 0.5
    close([found.quantile, found.worst["theta"]], [want, moved - 0.3], 1e-8)
    assert "not defined" in str(fj.linearity(COIN, 0.3, key=KEY))
    assert not fj.linearity(fj.gaussian(lambda t: t[0], lambda t: t[1]), [0, 1], key=KEY)
    assert fj.linearity(LINEAR, np.ones(2), np.eye(2), key=KEY).quantile < 1e-20
    with pytest.raises(fj.MatrixError, match="no 1-sigma surface"):
        fj.linearity(LINEAR, np.ones(2), np.ones((3, 2)), key=KEY)


def within(got, want, error):
    assert (abs(np.asarray(got) - np.asarray(want)) < 4 * np.asarray(error)).all()


def test_the_normal_median_is_two_over_pi_efficient():
    found = fj.calibrate(LOCATION, 1.0, key=KEY, n=301, draws=4000, estimator=jnp.median)
    coverage = 2 * scipy.stats.norm.cdf(1.96 * (2 / np.pi) ** 0.5) - 1
    within(
        [found.bias, found.stderr, found.coverage, found.efficiency],
        [0, (np.pi / 602) ** 0.5, coverage, 2 / np.pi],
        found.mc_error,
    )
    close(found.mc_error.efficiency, 2 / np.pi * (2 / 4000) ** 0.5, 0.1)


@pytest.mark.thorough
def test_moments_are_less_efficient_than_the_mle_for_a_gamma():
    def moments(y):
        return {"shape": y.mean() ** 2 / y.var(), "scale": y.var() / y.mean()}

    def loglik(p, y):
        return stats.gamma.logpdf(y, p["shape"], scale=p["scale"])

    model, truth = fj.Model(loglik, support.positive), {"shape": 0.7, "scale": 2.0}
    mle, other = (fj.calibrate(model, truth, key=KEY, n=1000, estimator=e) for e in (None, moments))
    assert mle.failed == 0 and other.efficiency["shape"] < 0.45
    within([mle.efficiency["shape"], mle.coverage["shape"]], [1, 0.95], [0.05, 0.007])


@pytest.mark.thorough
def test_failed_fits_are_counted():
    logit = fj.Model(lambda b, y: y * b - jax.nn.softplus(b), support.binary)
    found = fj.calibrate(logit, 0.0, key=KEY, n=4, draws=2000)
    assert found.failed == np.isnan(found.estimates).sum() and f"{found.failed} gave" in str(found)
    within(found.failed, 2000 / 8, (2000 * 7 / 64) ** 0.5)


@pytest.mark.thorough
def test_a_fit_that_holds_a_parameter_is_judged_by_its_own_bound():
    def held(y, x):
        return fj.fit(LINEAR, np.ones(2), y, x, fixed={"theta[1]": 1})

    found = fj.calibrate(LINEAR, np.ones(2), np.vander(np.arange(10.0), 2), key=KEY, estimator=held)
    close(found.bound[0], 285**-0.5)
    within(found.efficiency[0], 1, found.mc_error.efficiency[0])
    assert np.isnan([found.coverage[1], found.efficiency[1]]).all()


def censored(rate, y, x):
    return jnp.where(y < x, jnp.log(rate), 0) - rate * y


@pytest.mark.quick("model1-x1-<lambda>")
@pytest.mark.parametrize(
    ("model", "x", "cdf"),
    [
        (
            fj.Model(lambda t, y, x: stats.poisson.logpmf(y, t * x), support.counts),
            [0.3, 20, 1e5],
            lambda y, x: scipy.stats.poisson.cdf(y, x),
        ),
        (
            fj.Model(lambda t, y, x: stats.cauchy.logpdf(y, x, t), support.real),
            [-3, 1e6],
            lambda y, x: scipy.stats.cauchy.cdf(y, x),
        ),
        (
            fj.Model(
                censored, lambda x: support.union(support.interval(0, x), support.finite([x]))
            ),
            [0.5, 2],
            lambda y, x: np.where(y < x, -np.expm1(-y), 1),
        ),
    ],
)
def test_draws_by_inversion_follow_each_rows_distribution(model, x, cdf):
    x, seen = np.array(x, float), []

    def record(y, _):
        jax.debug.callback(seen.append, y)
        return y[0]

    fj.calibrate(model, 1.0, x, key=KEY, draws=8000, estimator=record)
    draws = np.array(seen)
    for y in np.quantile(draws, [0.02, 0.2, 0.5, 0.8, 0.98], axis=0, method="lower"):
        np.testing.assert_allclose((draws <= y).mean(axis=0), cdf(y, x), atol=0.02)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LOCATION, {"draws": 1}, "2 or more"),
        (LOCATION, {"estimator": lambda y: y, "n": 3}, "pytree like params"),
        (LOCATION, {"estimator": np.median}, "jax.numpy"),
        (fj.Model(lambda t, y: y * t, support.binary), {}, "mass 1"),
    ],
)
def test_bad_requests_are_refused(model, options, message):
    with pytest.raises(fj.FisherError, match=message):
        fj.calibrate(model, 0.5, key=KEY, **options)
