"""A fit never reports a false success."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import special, stats
from oracle import close, least_squares, logit, logit_estimate, logit_sample, normal

import fisherjax as fj


@pytest.mark.thorough
def test_complete_separation_and_its_cure():
    _, X = logit_sample(200)
    with pytest.raises(fj.FitError, match=r"no finite estimate.*theta\[1\] up"):
        fj.fit(
            lambda b, y, x: stats.norm.logcdf((2 * y - 1) * (x @ b)), np.zeros(3), X[:, 1] > 0, X
        )
    assert fj.fit(logit, np.zeros(3), X[:, 1] > 0, X, prior=lambda b: -b @ b / 200).stderr()[1] < 10


@pytest.mark.thorough
def test_collinearity_names_the_combination_and_keeps_the_rest(rng):
    y, X = logit_sample(300)
    want = fj.fit(logit, np.zeros(3), y, X)
    with pytest.warns(fj.SingularWarning, match=r"theta\[2\] - 0.5\*theta\[3\]"):
        result = fj.fit(logit, np.zeros(4), y, np.column_stack([X, 2 * X[:, 2]]))
    for cov in ("observed", "sandwich", fj.cluster(rng.integers(0, 30, 300))):
        table, same = result.with_cov(cov).to_pandas(), want.with_cov(cov).to_pandas()
        close(table[:2], same[:2], 1e-7)
        assert np.isinf(table["stderr"][2:]).all()
    derived = result.derived(lambda b: jnp.stack([b[2] + 2 * b[3], b[2]]))
    np.testing.assert_allclose(derived.stderr(), [want.stderr()[2], np.inf], rtol=1e-7)
    close(result.aic, want.aic)
    ends = result.confint(method="profile")
    close(ends[:2], want.confint(method="profile")[:2], 1e-7)
    assert np.isinf(ends[2:]).all()


@pytest.mark.thorough
@pytest.mark.parametrize("start", [(0.0, 0.0), (1.0, 3.0), (-50.0, 0.1)])
def test_a_product_of_parameters_is_a_curved_ridge(start, rng):
    x = rng.normal(size=40)
    y = 1 + 2 * x + rng.normal(size=40)
    with pytest.warns(fj.SingularWarning):
        result = fj.fit(
            lambda t, y, x: stats.norm.logpdf(y, t[0] * t[1] * x + t[2]), [*start, 0], y, x
        )
    X = np.column_stack([x, x**0])
    close([result.params[0] * result.params[1], result.params[2]], least_squares(y, X)[0])
    errors = [np.inf, np.inf, np.linalg.inv(X.T @ X)[1, 1] ** 0.5]
    np.testing.assert_allclose(result.to_pandas()["stderr"], errors, rtol=1e-7)


def mixture(p, y):
    return special.logsumexp(stats.norm.logpdf(y, p["mu"], jnp.exp(p["log_sigma"]))) - np.log(2)


@pytest.mark.thorough
def test_an_unbounded_mixture(rng):
    y = np.append(rng.normal(size=30), 9)
    start = {"log_sigma": [0, -2], "mu": [0, 8.95]}
    with pytest.raises(fj.FitError, match=r"unbounded.*log_sigma\[1\] down") as error:
        fj.fit(mixture, start, y)
    close(error.value.params["mu"][1], 9, 1e-6)
    result = fj.fit(mixture, start, y, bounds={"log_sigma": (-3, None)})
    assert result.at_bound == ["log_sigma[1]"]


def test_a_symmetric_start_does_not_end_on_its_saddle(rng):
    y = np.append(rng.normal(-3, 1, 100), rng.normal(3, 1, 100))
    result = fj.fit(mixture, {"log_sigma": [0, 0], "mu": [0, 0]}, y)
    close(np.sort(result.params["mu"]), [y[:100].mean(), y[100:].mean()], 1e-2)


def test_a_saddle_with_no_maximum_beyond_it():
    with pytest.raises(fj.FitError, match=r"unbounded.*saddle.*theta\[1\]"):
        fj.fit(lambda t, y: y * (t[1] ** 2 - t[0] ** 2), [0.0, 0.0], np.ones(5))


def test_minus_a_log_likelihood():
    with pytest.raises(fj.FitError, match="not its negative"):
        fj.fit(lambda *row: -logit(*row), np.zeros(3), *logit_sample(50))


def test_an_exact_fit_with_unknown_noise():
    X = np.column_stack([np.ones(9), np.arange(9) / 7])
    with pytest.raises(fj.FitError, match="unbounded"):
        fj.fit(normal, {"beta": [0, 0], "sigma": 1}, X @ [1, 2], X)


@pytest.mark.thorough
def test_a_start_without_a_likelihood():
    with pytest.raises(fj.FitError, match=r"cannot start.*rows 1, 2") as error:
        fj.fit(lambda m, y: stats.expon.logpdf(y, m), 2.5, [3.0, 1.0, 2.0])
    assert (error.value.params, error.value.rows.tolist()) == (2.5, [1, 2])
    with pytest.raises(fj.FitError, match="prior"):
        fj.fit(lambda m, y: stats.norm.logpdf(y, m), -1.0, [3.0], prior=jnp.log)
    with pytest.raises(fj.DataError, match="missing value"):
        fj.fit(lambda m, y: stats.norm.logpdf(y, m), 0.0, [3.0, np.nan])


@pytest.mark.thorough
def test_a_maximum_at_the_edge_of_the_support():
    with pytest.raises(fj.FitError, match=r"edge.*row 1") as error:
        fj.fit(lambda end, y: stats.uniform.logpdf(y, 0, end), 9.0, [1.0, 4.0, 2.0])
    close(error.value.params, 4, 1e-6)


def test_a_run_out_of_steps_can_be_resumed():
    y, X = logit_sample(80)
    with pytest.raises(fj.FitError, match="ran out of steps") as error:
        fj.fit(logit, np.zeros(3), y, X, max_steps=1)
    close(fj.fit(logit, error.value.params, y, X).params, logit_estimate(y, X))


@pytest.mark.thorough
def test_a_wrong_derivative_rule():
    @jax.custom_jvp
    def square(r):
        return r**2

    square.defjvp(lambda r, dr: (square(*r), (2 * r[0] + 1) * dr[0]))
    with pytest.raises(fj.FisherError, match="rule"):
        fj.fit(lambda m, y: -square(y - m), 5.0, np.arange(5.0))


MISTAKES = {
    "Did you mean sigma": {"bounds": {"sigm": (0, None)}},
    "dict of pairs": {"bounds": [(0, 1)]},
    "dict of pairs such": {"bounds": {"beta": [(-1, 1), (0, 5)]}},
    "fixed outside": {"bounds": {"sigma": (0, 2)}, "fixed": {"sigma": 3}},
    "missing in row 2": {"cov": fj.cluster(["a", "a", np.nan, "b", "b"])},
    "leave no room": {"bounds": {"sigma": (2, 2)}},
    "outside its bounds": {"bounds": {"beta": ([-1, 1], None)}},
    "one for each of its 2": {"fixed": {"beta": [1, 2, 3]}},
    "fixed must be a dict": {"fixed": ["sigma"]},
    "shape of start": {"starts": [{"beta": [0, 0]}]},
    "prior must be a function": {"prior": {"sigma": 1}},
    "cov must be": {"cov": "robust"},
    "needs a model whose": {"cov": "expected"},
    "depend on their scale": {"cov": "empirical", "sampling_weights": np.ones(5)},
    "sampling_weights are negative": {"sampling_weights": -np.ones(5)},
    "one id for each": {"cov": fj.cluster([1, 2])},
    "missing in row 1": {"cov": fj.cluster(["a", None, "a", "b", "b"])},
    "one cluster": {"cov": fj.cluster(np.zeros(5))},
    "fewer lags": {"cov": fj.hac(5)},
    "All weights are 0": {"weights": np.zeros(5)},
}


@pytest.mark.quick("missing in row 2")
@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_mistake_names_its_remedy(remedy, rng):
    data = rng.normal(size=5), rng.normal(size=(5, 2))
    with pytest.raises(fj.FisherError, match=remedy):
        fj.fit(normal, {"beta": [0, 0], "sigma": 1}, *data, **MISTAKES[remedy])


def poisson(beta, y, x):
    return stats.poisson.logpmf(y, jnp.exp(x @ beta))


@pytest.mark.quick("2")
@pytest.mark.parametrize("seed", range(3))
def test_a_slope_that_rounding_hides_is_no_redundancy(seed):
    rng = np.random.default_rng(seed)
    year = rng.integers(1990, 2021, 200) * 1.0
    y = rng.poisson(np.exp(3 + ((year - 2005) / 15) ** 3))
    with pytest.raises(fj.FitError, match=r"(?i)centre"):
        fj.fit(poisson, np.zeros(5), y, np.column_stack([year >= 2010, np.vander(year, 4)]))


@pytest.mark.thorough
def test_a_skew_normal_passes_its_inflection():
    def loglik(t, y):
        return stats.norm.logpdf(y, t[1], t[2]) + stats.norm.logcdf(t[0] * (y - t[1]) / t[2])

    for seed in range(8):
        y = scipy.stats.skewnorm.rvs(4, 5, 2, 200, random_state=seed)
        want = fj.fit(loglik, [4.0, 5.0, 2.0], y).params
        for start in ([0, 0, 1], [0, y.mean(), y.std()]):
            close(fj.fit(loglik, start, y).params, want, 1e-7)


@pytest.mark.thorough
def test_a_ridge_without_a_top_is_not_taken_for_collinearity():
    model = fj.gaussian(lambda t, d: t[0] + t[1] * d / (t[2] + d), lambda t, d: t[3])
    dose = np.repeat([1, 3, 10, 30, 100, 300.0], 5)
    for seed in range(8):
        y = 10 + 80 * dose / (20 + dose) + 5 * np.random.default_rng(seed).normal(size=30)
        with contextlib.suppress(fj.FitError):
            assert np.abs(fj.fit(model, np.ones(4), y, dose).stderr()).max() < 1e3


def test_a_weight_can_leave_its_bound(rng):
    def loglik(t, y):
        return jnp.logaddexp(
            jnp.log(t) + stats.norm.logpdf(y, 2), jnp.log1p(-t) + stats.norm.logpdf(y)
        )

    y, bounds = rng.normal(size=100) + 2 * (np.arange(100) < 30), {"theta": (0, 1)}
    want = scipy.optimize.minimize_scalar(lambda t: -loglik(t, y).sum(), bounds=(0, 1)).x
    close([fj.fit(loglik, start, y, bounds=bounds).params for start in (0, 1)], [want] * 2, 1e-4)
