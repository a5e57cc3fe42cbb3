"""Covariances, intervals and tests, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import stats
from oracle import (
    close,
    least_squares,
    logit,
    logit_estimate,
    logit_information,
    logit_sample,
    normal,
)

import fisherjax as fj

Y, X = logit_sample(150)
BETA = logit_estimate(Y, X)
S = (Y - 1 / (1 + np.exp(-X @ BETA)))[:, None] * X
BREAD = np.linalg.inv(logit_information(BETA, X))
CUT = scipy.stats.chi2.ppf(0.95, 1)


def fitted(**options):
    return fj.fit(fj.Model(logit, fj.support.binary), np.zeros(3), Y, X, **options)


def meat(ids, scores=S):
    G = len(np.unique(ids))
    return G / (G - 1) * scores.T @ (ids[:, None] == ids) @ scores


@pytest.mark.thorough
def test_each_covariance(rng):
    firm, year = rng.integers(0, 25, 150), rng.integers(0, 12, 150)
    bartlett = np.maximum(1 - abs(np.arange(150) - np.arange(150)[:, None]) / 5, 0)
    for cov, want, label in [
        ("expected", BREAD, "expected"),
        ("empirical", np.linalg.inv(S.T @ S), "empirical"),
        ("sandwich", BREAD @ S.T @ S @ BREAD, "sandwich"),
        (fj.cluster(firm), BREAD @ meat(firm) @ BREAD, "25 groups"),
        (
            fj.cluster(firm, year),
            BREAD @ (meat(firm) + meat(year) - meat(100 * firm + year)) @ BREAD,
            "25 and 12 groups",
        ),
        (fj.hac(4), BREAD @ S.T @ bartlett @ S @ BREAD, "4 lags"),
    ]:
        result = fitted(cov=cov)
        close(result.covariance(), want, 1e-7)
        close(result.fisher.covariance(), want, 1e-7)
        assert label in result.summary()


def test_cluster_ids_of_any_type(rng):
    codes = rng.integers(0, 20, 150)
    text = [f"firm {i}" for i in codes]
    dates = pd.Series(pd.to_datetime(codes, unit="D"))
    for ids in (text, pd.Series(text, dtype="category"), pl.Series(text), dates, codes - 2.5):
        close(fitted(cov=fj.cluster(ids)).covariance(), BREAD @ meat(codes) @ BREAD, 1e-7)
    with pytest.raises(fj.DataError, match="pandas"):
        fj.fit(logit, np.zeros(3), pd.Series(Y), X, cov=fj.cluster(pd.Series(codes)[::-1]))


def test_many_rows_and_clusters(rng):
    (y, X), ids = logit_sample(60_000), rng.integers(0, 20_000, 60_000)
    result = fj.fit(logit, np.zeros(3), y, X, cov=fj.cluster(ids))
    beta = np.asarray(result.params)
    sums = (
        pd.DataFrame((y - 1 / (1 + np.exp(-X @ beta)))[:, None] * X).groupby(ids).sum().to_numpy()
    )
    V = np.linalg.inv(logit_information(beta, X))
    close(result.covariance(), V @ sums.T @ sums @ V * len(sums) / (len(sums) - 1), 1e-7)


def test_sampling_weights_imply_the_sandwich(rng):
    w, ids = rng.uniform(1, 5, 150), np.arange(150) // 5
    w[:5] = 0
    beta = logit_estimate(Y, X, w)
    scores = (w * (Y - 1 / (1 + np.exp(-X @ beta))))[:, None] * X
    V = np.linalg.inv(logit_information(beta, X, w))
    for scale in (1e-8, 1e8):
        result = fitted(sampling_weights=scale * w)
        close(result.covariance(), V @ scores.T @ scores @ V, 1e-7)
    close(result.with_cov(fj.cluster(ids)).covariance(), V @ meat(ids[5:], scores[5:]) @ V, 1e-7)
    close(
        fitted(sampling_weights=w, weights=np.full(150, 2)).covariance(),
        result.covariance() / 2,
        1e-7,
    )
    assert np.isnan(result.aic)
    with pytest.raises(fj.InferenceError, match="independent draws"):
        result.confint(method="profile")


@pytest.mark.thorough
def test_a_joint_model_clusters_its_contributions():
    joint, ids = fj.joint(lambda b, y, X: y * (X @ b) - jnp.logaddexp(0, X @ b)), np.arange(150) % 9
    result = fj.fit(joint, np.zeros(3), Y, X, cov=fj.cluster(ids))
    close(result.covariance(), BREAD @ meat(ids) @ BREAD, 1e-7)
    close(
        fj.information_test(result.with_cov("observed")).statistic,
        fj.information_test(fitted()).statistic,
        1e-6,
    )


def test_too_few_clusters():
    result = fitted(cov=fj.cluster(np.arange(150) % 3))
    with pytest.raises(fj.MatrixError, match="more groups"):
        result.fisher  # noqa: B018
    with pytest.raises(fj.InferenceError, match="fewer restrictions"):
        fj.wald_test(result, {"theta": 0})


def test_wald_intervals_and_the_delta_method():
    result, errors = fitted(), np.diag(BREAD) ** 0.5
    ends = BETA[:, None] + errors[:, None] * scipy.stats.norm.ppf([0.05, 0.95])
    close(result.confint(0.9), ends, 1e-7)
    close(result.confint(0.9, transform=lambda b: jnp.exp(-b)), np.exp(-ends[:, ::-1]), 1e-7)
    derived = result.derived(lambda b: {"ratio": b[0] / b[1], "twice": jnp.stack([b[2], 2 * b[2]])})
    J = np.array([1 / BETA[1], -BETA[0] / BETA[1] ** 2, 0])
    close(derived.stderr()["ratio"], (J @ BREAD @ J) ** 0.5, 1e-7)
    close(derived.confint(0.9)[1:], [ends[2], 2 * ends[2]], 1e-7)
    assert derived.names == ["ratio", "twice[0]", "twice[1]"]


def test_profile_intervals_of_a_normal_sample(rng):
    y, n = 1e6 + rng.normal(size=4), 4
    result = fj.fit(lambda t, y: stats.norm.logpdf(y, *t), [1e6, 1.0], y)
    reach = y.std() * np.expm1(CUT / n) ** 0.5
    scales = [
        y.std() * scipy.optimize.brentq(lambda r: n * (2 * np.log(r) + r**-2 - 1) - CUT, *ends)
        for ends in ((0.01, 1), (1, 99))
    ]
    ends = result.confint(method="profile")
    close(ends[0] - y.mean(), [-reach, reach], 1e-7)
    close(ends[1], scales, 1e-7)


@pytest.mark.thorough
def test_a_profile_stops_at_a_bound_or_runs_to_infinity(rng):
    none = fj.fit(
        lambda p, y: stats.bernoulli.logpmf(y, p), 0.5, np.zeros(20), bounds={"theta": (0, 1)}
    )
    close(none.confint(method="profile"), [[0, -np.expm1(-CUT / 40)]], 1e-7)

    y = np.random.default_rng(3).standard_t(6, 40)
    result = fj.fit(lambda t, y: stats.t.logpdf(y, jnp.exp(t)), 1.0, y)
    ((lo, hi),) = result.confint(0.9999, "profile")
    drop = result.loglik - scipy.stats.t.logpdf(y, np.exp(lo)).sum()
    assert 2 * drop == pytest.approx(scipy.stats.chi2.ppf(0.9999, 1), rel=1e-7)
    assert hi == np.inf


@pytest.mark.thorough
def test_the_three_tests_in_a_normal_regression(rng):
    y = X @ [1, 0.2, 0] + rng.normal(size=150)
    model, start = fj.Model(normal, fj.support.real), {"beta": np.zeros(3), "sigma": 1.0}
    null = {"beta[1]": 0, "beta[2]": 0}
    full, restricted = (
        fj.fit(model, start, y, X),
        fj.fit(model, start, y, X, fixed=null, cov="expected"),
    )
    ratio = y.var() / least_squares(y, X)[1] ** 2
    for test, want in [
        (fj.wald_test(full, null), ratio - 1),
        (fj.wald_test(full, lambda p: [p["beta"][1:], p["beta"][1:].sum()]), ratio - 1),
        (fj.lr_test(full, restricted), np.log(ratio)),
        (fj.score_test(restricted), 1 - 1 / ratio),
    ]:
        close([test.statistic, test.df, test.pvalue], [150 * want, 2, np.exp(-75 * want)], 1e-7)


@pytest.mark.thorough
def test_a_simple_null_and_a_robust_score_test(rng):
    y = rng.normal(0.2, 3, 50)

    def mean(**options):
        return fj.fit(lambda m, y: stats.norm.logpdf(y, m), 0.0, y, **options)

    null = mean(fixed={"theta": 0})
    close(
        [fj.lr_test(mean(), null).statistic, fj.score_test(null).statistic],
        [50 * y.mean() ** 2] * 2,
    )
    close(fj.score_test(null.with_cov("sandwich")).statistic, y.sum() ** 2 / (y @ y))
    assert (null.names, null.stderr(), null.aic) == ([], 0, -2 * null.loglik)
    assert "0 parameters" in null.summary()


@pytest.mark.thorough
def test_tests_that_would_not_be_valid():
    full, null = fitted(), fitted(fixed={"theta[2]": 0})
    for cause, test in {
        "order is full, restricted": lambda: fj.lr_test(null, full),
        "same rows": lambda: fj.lr_test(fj.fit(logit, np.zeros(3), Y[1:], X[1:]), null),
        "not nested": lambda: fj.lr_test(null, fitted(fixed={"theta[0]": 0, "theta[1]": 0})),
        "on its bound": lambda: fj.lr_test(fitted(bounds={"theta[2]": (None, 0)}), null),
        "different responses": lambda: fj.lr_test(fj.fit(logit, np.zeros(3), Y / 2, X), null),
        "null puts": lambda: fj.wald_test(fitted(bounds={"theta[1]": (0, 9)}), {"theta[1]": 0}),
        "has a prior": lambda: fj.lr_test(fitted(prior=lambda b: -b @ b), null),
        "independent draws": lambda: fj.lr_test(full.with_cov(fj.hac(2)), null),
        "those are the null": lambda: fj.score_test(full),
        "contradict": lambda: fj.wald_test(full, lambda b: [b[0], b[0] - 1]),
    }.items():
        with pytest.raises(fj.InferenceError, match=cause):
            test()


def test_the_information_test_of_a_normal_sample(rng):
    y = 500 + 1e-3 * rng.gamma(5, size=200)
    test = fj.information_test(fj.fit(lambda t, y: stats.norm.logpdf(y, *t), [500.0, 1.0], y))
    z = (y - y.mean()) / y.std()
    Z = np.column_stack([z, z**2 - 1, z**3, z**4 - 3])
    close([test.statistic, test.df], [200 - np.linalg.lstsq(Z, np.ones(200))[1][0], 2], 1e-6)


def test_data_and_closures_that_changed_after_the_fit():
    y, scale = Y.copy(), [1.0]
    result = fj.fit(lambda m, y: stats.norm.logpdf(y, m, scale[0]), 0.0, y, fixed={"theta": 0.4})
    scale[0] = 5.0
    with pytest.raises(fj.InferenceError, match="have changed"):
        fj.score_test(result)
    y *= 10
    with pytest.raises(fj.InferenceError, match="have changed"):
        result.with_cov("sandwich")


@pytest.mark.thorough
def test_a_function_that_is_level_only_in_the_middle_of_a_ridge():
    with pytest.warns(fj.SingularWarning):
        result = fj.fit(lambda t, y: stats.norm.logpdf(y, t.sum()), np.zeros(2), Y)
    assert result.derived(jnp.prod).stderr() == np.inf


def test_a_parameter_for_each_cluster():
    groups = np.arange(150) % 3
    result = fj.fit(
        lambda m, y, g: -((y - m[g]) ** 2), np.zeros(3), Y, groups, cov=fj.cluster(groups)
    )
    with pytest.raises(fj.MatrixError, match="for each cluster"):
        result.stderr()


@pytest.mark.quick("options0")
@pytest.mark.parametrize(
    "options",
    [{"cov": "sandwich"}, {"cov": fj.hac(0)}, {"sampling_weights": np.full(150, 100.0)}],
)
def test_what_ignores_a_robust_covariance_is_refused(options):
    full, null = fitted(**options), fitted(**options, fixed={"theta[2]": 0})
    for call in (
        lambda: full.confint(method="profile"),
        lambda: fj.lr_test(full, null),
        lambda: fj.lr_test(fitted(), null),
        lambda: fj.plot.profile(full, "theta[0]"),
        lambda: fj.plot.surface(full, ["theta[0]", "theta[1]"]),
    ):
        with pytest.raises(fj.InferenceError, match="would ignore this fit's robust covariance"):
            call()


def signed(beta, y, x):
    return -jnp.logaddexp(0, -y * (x @ beta))


def in_batches(y, X, size=40):
    runs = [slice(i, i + size) for i in range(0, len(y), size)]
    return fj.stream(lambda: ({"y": y[run], "x": X[run]} for run in runs))


@pytest.mark.thorough
@pytest.mark.parametrize("form", [lambda *data: data, lambda *data: [in_batches(*data)]])
def test_a_likelihood_ratio_needs_the_same_responses_in_the_same_rows(form, rng):
    y, order = 2 * Y - 1, rng.permutation(150)
    full = fj.fit(signed, np.zeros(3), *form(y, X))

    def statistic(y, X):
        return fj.lr_test(full, fj.fit(signed, np.zeros(2), *form(y, X[:, :2]))).statistic

    want = 2 * (full.loglik - fj.fit(signed, np.zeros(2), y, X[:, :2]).loglik)
    close([statistic(y.astype(int), X), statistic(y[order], X[order])], [want] * 2)
    for other in -y, y[order], np.where(np.arange(150) == 70, -y, y):
        with pytest.raises(fj.InferenceError, match="different responses"):
            statistic(other, X)


@pytest.mark.thorough
def test_a_likelihood_ratio_follows_the_weights(rng):
    y, null = np.repeat(Y[:75], 2), {"theta[2]": 0}
    odd, counts = np.arange(150) % 2, rng.integers(0, 3, 150)
    with pytest.raises(fj.InferenceError, match="different"):
        fj.lr_test(
            fj.fit(logit, np.zeros(3), y, X, weights=odd),
            fj.fit(logit, np.zeros(3), y, X, weights=1 - odd, fixed=null),
        )
    repeated = fj.fit(logit, np.zeros(3), Y.repeat(counts), X.repeat(counts, axis=0))
    restricted = fitted(weights=counts, fixed=null)
    close(*(fj.lr_test(full, restricted).statistic for full in (repeated, fitted(weights=counts))))


@pytest.mark.thorough
def test_a_likelihood_ratio_compares_every_part_of_the_response(rng):
    def fit(event, **options):
        def loglik(b, y, x):
            return y["event"] * (x @ b) - y["time"] * jnp.exp(x @ b)

        return fj.fit(loglik, np.zeros(3), {"event": event, "time": np.exp(X[:, 1])}, X, **options)

    assert fj.lr_test(fit(Y), fit(Y > 0, fixed={"theta[2]": 0})).df == 1
    with pytest.raises(fj.InferenceError, match="different responses"):
        fj.lr_test(fit(Y), fit(1 - Y, fixed={"theta[2]": 0}))


@pytest.mark.thorough
def test_many_predictions_need_no_square_matrix(rng):
    new, fit = rng.normal(size=(400_000, X.shape[1])), fj.fit(logit, 0 * BETA, Y, X)
    for result in fit, fit.with_cov("sandwich"):
        found, V = result.derived(lambda b: new @ b), np.asarray(result.covariance())
        close(found.stderr() ** 2, (new @ V * new).sum(axis=1))
        close(result.derived(lambda b: new[:5] @ b).covariance(), new[:5] @ V @ new[:5].T)
        with pytest.raises(fj.SizeError, match=r"400,000 x 400,000.*\.stderr\(\)"):
            found.covariance()
    assert found.confint().shape == (len(new), 2)


def test_a_jacobian_that_cannot_fit_is_refused():
    F = fj.Fisher(np.eye(2), ["a", "b"], [1.0, 2.0])
    with pytest.raises(fj.SizeError, match="fewer values"):
        jax.eval_shape(lambda F: F.transform(lambda t: t[0] * jnp.ones(10**12)), F)
