"""Estimates at infinity and on bounds, and what follows from the other parameters there."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import special, stats
from oracle import cases, close, logit, logit_estimate, logit_information, logit_sample

import fisherjax as fj

CUT = scipy.stats.chi2.ppf(0.95, 1)
LINKS = {
    "logit": logit,
    "obvious": lambda b, y, x: stats.bernoulli.logpmf(y, jax.nn.sigmoid(x @ b)),
    "clipped": lambda b, y, x: stats.bernoulli.logpmf(
        y, jax.nn.sigmoid(x @ b).clip(1e-15, 1 - 1e-15)
    ),
}


def diverging(*arguments, **options):
    with pytest.warns(fj.DivergenceWarning, match="No finite estimate"):
        return fj.fit(*arguments, **options)


def separated(n=200, rows=15):
    """The first rows, which the last column marks, are all events. And the fit without them."""
    y, X = logit_sample(n)
    y[:rows], X[:, 2] = 1, np.arange(n) < rows
    beta = logit_estimate(y[rows:], X[rows:, :2])
    return y, X, beta, np.linalg.inv(logit_information(beta, X[rows:, :2]))


@pytest.mark.quick("logit")
@pytest.mark.parametrize("link", LINKS)
def test_separation_leaves_the_other_parameters_as_without_those_rows(link):
    y, X, beta, V = separated()
    for start in np.zeros(3), np.array([1, 1, 50.0]):
        result = diverging(LINKS[link], start, y, X)
        assert result.diverged == ["theta[2]"] and result.converged and result.params[2] > 12
        close(result.params[:2], beta, 1e-7)
        np.testing.assert_allclose(result.stderr(), [*np.diag(V) ** 0.5, np.inf], rtol=1e-7)
    with pytest.raises(fj.FitError, match=r"no finite estimate.*nothing is left") as error:
        fj.fit(LINKS[link], np.zeros(3), X[:, 1] > 0.1, X)
    assert error.value.params[1] > 20


@pytest.mark.quick("200")
@pytest.mark.parametrize("n", [200, 100_000])
def test_finite_contrasts_of_diverging_parameters_keep_their_errors(n):
    y, X, beta, V = separated(n, rows=1)
    X[:, 2] = 1 - X[:, 2]  # so that the separated row is the reference
    result = diverging(logit, np.zeros(3), y, X)
    assert result.diverged == ["theta[0]", "theta[2]"]
    derived = result.derived(lambda b: jnp.stack([b[0] + b[2], b[1], b[0], jax.nn.sigmoid(b[0])]))
    close(derived.params[:2], beta, 1e-7)
    np.testing.assert_allclose(derived.stderr(), [*np.diag(V) ** 0.5, np.inf, np.inf], rtol=1e-6)
    close(fj.wald_test(result, lambda b: b[0] + b[2]).statistic, beta[0] ** 2 / V[0, 0], 1e-6)
    with pytest.raises(fj.InferenceError, match="cannot determine"):
        fj.wald_test(result, {"theta[2]": 0})
    with pytest.warns(fj.SingularWarning):
        np.testing.assert_allclose(result.fisher.stderr()[:2], [np.inf, V[1, 1] ** 0.5], rtol=1e-6)


@pytest.mark.thorough
def test_everything_after_a_fit_that_diverges():
    (y, X, _, _), ids = separated(), np.arange(200) % 20
    model = fj.Model(logit, fj.support.binary)
    result, rest = (
        diverging(model, np.zeros(3), y, X),
        fj.fit(model, np.zeros(2), y[15:], X[15:, :2]),
    )
    for ours, theirs in [
        *((cov, cov) for cov in ("expected", "empirical", "sandwich")),
        (fj.cluster(ids), fj.cluster(ids[15:])),
    ]:
        want = [*rest.with_cov(theirs).stderr(), np.inf]
        np.testing.assert_allclose(result.with_cov(ours).stderr(), want, rtol=1e-6)
    close(result.aic, rest.aic + 2, 1e-8)

    ends = result.confint(method="profile")
    close(ends[:2], rest.confint(method="profile"), 1e-6)
    held = fj.fit(model, np.zeros(3), y, X, fixed={"theta[2]": ends[2, 0]})
    assert ends[2, 1] == np.inf and result.confint()[2].tolist() == [-np.inf, np.inf]
    test = fj.lr_test(result, held)
    close([test.statistic, test.df], [CUT, 1], 1e-5)

    null = diverging(model, np.zeros(3), y, X, fixed={"theta[1]": 0.7})
    same = fj.fit(model, np.zeros(2), y[15:], X[15:, :2], fixed={"theta[1]": 0.7})
    close(fj.score_test(null).pvalue, fj.score_test(same).pvalue, 1e-6)
    with pytest.raises(fj.InferenceError, match="finite estimates"):
        fj.information_test(result)

    assert result.to_pandas().loc["theta[2]"].drop("stderr").isna().all()
    assert "No finite estimate for theta[2]" in str(result)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert not jax.jit(lambda y: fj.fit(logit, np.zeros(3), y, X).converged)(y)


@pytest.mark.thorough
def test_groups_without_events_and_their_bounds(rng):
    x = {"t": np.tile(np.arange(4), 30), "g": np.arange(120) // 4}
    y = rng.poisson(5 * np.exp(-0.1 * x["t"])) * (x["g"] % 7 != 3)

    def fit(y, **options):
        return fj.fit(
            lambda p, y, x: stats.poisson.logpmf(y, jnp.exp(p["t"] * x["t"] + p["a"][x["g"]])),
            *({"t": 0.0, "a": np.zeros(30)}, y, x),
            **options,
        )

    # Given each group's total, its counts are multinomial in t.
    def moment(slope, power):
        return scipy.special.softmax(slope * np.arange(4)) @ np.arange(4) ** power

    slope = scipy.optimize.brentq(lambda b: y.sum() * moment(b, 1) - y @ x["t"], -1, 1)
    want = [slope, (y.sum() * (moment(slope, 2) - moment(slope, 1) ** 2)) ** -0.5]
    empty = [f"a[{i}]" for i in (3, 10, 17, 24)]
    with pytest.warns(fj.DivergenceWarning):
        results = [fit(y)]
    assert (results[0].diverged, results[0].at_bound) == (empty, [])
    results += [fit(y, bounds={"a": (-far, far)}) for far in (20, 60, 1e4)]
    results.append(jax.jit(lambda y: fit(y, bounds={"a": (-50, None)}))(y))
    assert all((each.diverged, each.at_bound) == ([], empty) for each in results[1:])
    close([[each.params["t"], each.stderr()["t"]] for each in results], [want] * 5, 1e-7)


def test_complete_separation_within_bounds():
    _, X = logit_sample(50)
    assert fj.fit(logit, np.zeros(3), X[:, 1] > 0, X, bounds={"theta": (-99, 99)}).at_bound == [
        "theta[1]"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("form", [jnp.exp, lambda v: v])
def test_a_student_t_that_becomes_normal(form, rng):
    y = rng.uniform(size=300)
    result = diverging(
        lambda p, y: stats.t.logpdf(y, form(p["nu"]), p["m"], p["s"]), {"m": 0, "nu": 2, "s": 1}, y
    )
    assert result.diverged == ["nu"]
    want = [[y.mean(), y.std() / 300**0.5], [y.std(), y.std() / 600**0.5]]
    close(result.to_pandas().loc[["m", "s"], ["estimate", "stderr"]], want, 1e-5)
    close(
        result.confint(method="profile", names="m")[0] - y.mean(),
        np.array([-1, 1]) * y.std() * np.expm1(CUT / 300) ** 0.5,
        1e-4,
    )


def negative_binomial(mean, dispersion, y):
    r = 1 / dispersion
    ways = special.gammaln(y + r) - special.gammaln(r) - special.gammaln(y + 1)
    return ways + y * jnp.log(mean / (mean + r)) + r * jnp.log(r / (mean + r))


@pytest.mark.thorough
@pytest.mark.parametrize("seeds", cases([range(12), range(12, 100)], quick=1))
def test_counts_without_overdispersion(seeds):
    def on_log_scale(p, y):
        return stats.nbinom.logpmf(y, jnp.exp(-p[1]), 1 / (1 + jnp.exp(p[0] + p[1])))

    def plain(p, y):
        return negative_binomial(jnp.exp(p[0]), p[1], y)

    for y in (np.random.default_rng(seed).poisson(3, 300) for seed in seeds):
        if y.var() > y.mean() - 0.01:
            continue
        results = [diverging(on_log_scale, np.zeros(2), y)]
        for model, least in (on_log_scale, -40), (plain, 0), (plain, 1e-8):
            results.append(fj.fit(model, np.ones(2), y, bounds={"theta[1]": (least, None)}))
            assert results[-1].at_bound == ["theta[1]"] and results[-1].params[1] == least
        assert results[0].diverged == ["theta[1]"]
        want = [np.log(y.mean()), y.sum() ** -0.5, scipy.stats.poisson.logpmf(y, y.mean()).sum()]
        found = [[each.params[0], each.stderr()[0], each.loglik] for each in results]
        np.testing.assert_allclose(found, [want] * 4, rtol=1e-4)


def test_a_transition_that_never_happens(rng):
    G, states = np.array([[0.0, 0.5, 0.5], [0.3, 0.4, 0.3], [0.6, 0.0, 0.4]]), [0]
    for _ in range(400):
        states.append(rng.choice(3, p=G[states[-1]]))
    counts = np.zeros((3, 3))
    np.add.at(counts, (states[:-1], states[1:]), 1)

    def transitions(g):
        return jax.nn.softmax(jnp.c_[jnp.zeros(3), g], axis=1)

    model = fj.joint(lambda g, s: jnp.log(transitions(g)[s[:-1], s[1:]]))
    result = diverging(model, np.zeros((3, 2)), np.array(states))
    assert result.diverged == ["theta[0,0]", "theta[0,1]", "theta[2,0]"]
    shares = counts / (totals := counts.sum(axis=1, keepdims=True))
    want = np.where(counts > 0, np.sqrt(shares * (1 - shares) / totals), np.inf)
    np.testing.assert_allclose(result.derived(transitions).stderr(), want, rtol=1e-6)


def test_the_highest_of_several_starts_may_be_a_limit():
    def loglik(p, y):
        return stats.norm.logpdf(y, p[0]) + jnp.exp(-(p[1] ** 2)) + 2 * jax.nn.sigmoid(p[1] - 5)

    y = np.arange(3.0)
    assert fj.fit(loglik, [0, 0], y).diverged == []
    assert diverging(loglik, [0, 0], y, starts=[[0, 6]]).diverged == ["theta[1]"]


def batches(seed=1):
    """Six batches of five that vary less than chance would have them."""
    y = np.random.default_rng(seed).normal(5, 3, (6, 5))
    y += 0.5 * (y.mean(axis=1, keepdims=True) - y.mean())
    model = fj.gaussian(
        lambda p: p["mu"] * jnp.ones(5), cov=lambda p: p["sd"] ** 2 + p["s"] ** 2 * jnp.eye(5)
    )
    bounds = {"sd": (0, None), "s": (0, None)}
    return y, lambda y: fj.fit(model, {"mu": 5.0, "sd": 1.0, "s": 3.0}, y, bounds=bounds)


@pytest.mark.thorough
def test_a_function_without_slope_on_a_bound_has_no_error():
    y, fit = batches()

    def share(p):
        return p["sd"] ** 2 / (p["sd"] ** 2 + p["s"] ** 2)

    result = fit(y)
    assert result.at_bound == ["sd"]
    for refused in (
        lambda: result.derived(share),
        lambda: fj.wald_test(result, lambda p: share(p) - 0.5),
    ):
        with pytest.raises(fj.InferenceError, match="sd is on a bound"):
            refused()
    close(result.derived(lambda p: p["s"] ** 2).stderr(), y.var() * (2 / 30) ** 0.5, 1e-7)
    errors = jax.jit(lambda r: r.derived(lambda p: jnp.stack([share(p), p["mu"]])).stderr())(result)
    np.testing.assert_allclose(errors, [np.nan, y.std() / 30**0.5], rtol=1e-7)


def test_a_profile_takes_another_parameter_off_its_bound():
    y, fit = batches()
    within = y.var(axis=1).sum() * 5 / 24

    def profile(mu):
        between = 5 * np.mean((y.mean(axis=1) - mu) ** 2)
        if between < within:
            return 30 * np.log(np.mean((y - mu) ** 2))
        return 24 * np.log(within) + 6 * np.log(between)

    reach = scipy.optimize.brentq(lambda d: profile(y.mean() + d) - profile(y.mean()) - CUT, 0, 9)
    assert 5 * (y.mean(axis=1).var() + reach**2) > within
    close(
        fit(y).confint(method="profile", names="mu")[0], y.mean() + np.array([-reach, reach]), 1e-7
    )


@pytest.mark.thorough
@pytest.mark.parametrize("seeds", cases([range(8), range(8, 60)], quick=1))
def test_rounding_error_far_out_does_not_beat_a_limit(seeds):
    def loglik(p, y, x):
        r = jnp.exp(-p[2])
        return stats.nbinom.logpmf(y, r, r / (r + jnp.exp(x @ p[:2])))

    for rng in map(np.random.default_rng, seeds):
        X = np.column_stack([np.ones(300), rng.normal(size=300)])
        y = rng.poisson(np.exp(X @ [0.8, 0.2])).astype(float)
        beta = scipy.optimize.root(lambda b, X=X, y=y: X.T @ (y - np.exp(X @ b)), [1, 0]).x
        mean = np.exp(X @ beta)
        if ((y - mean) ** 2 - y).sum() < -1:  # the score of the dispersion, at 0
            result = diverging(loglik, np.zeros(3), y, X)
            assert result.diverged == ["theta[2]"]
            close(result.stderr()[:2], np.diag(np.linalg.inv(X.T * mean @ X)) ** 0.5, 1e-4)


def test_a_variance_whose_deviation_is_zero_without_a_bound():
    rng = np.random.default_rng(3)
    y = rng.normal(size=(15, 4)) + 0.3 * rng.normal(size=(15, 1))

    def loglik(p, y):
        cov = p["sigma"] ** 2 * jnp.eye(4) + p["tau"] ** 2
        return stats.multivariate_normal.logpdf(y, p["mu"] + 0 * y, cov)

    result = fj.fit(loglik, {"mu": 0.0, "sigma": 1.0, "tau": 0.5}, y - y.mean())
    with pytest.raises(fj.InferenceError, match="tau is 0"):
        result.derived(lambda p: p["tau"] ** 2)
    assert np.isnan(jax.jit(lambda fit: fit.derived(lambda p: p["tau"] ** 2).stderr())(result))
    close(result.derived(lambda p: jnp.exp(p["mu"])).stderr(), y.std() / 60**0.5, 1e-6)


def test_a_profile_goes_on_where_a_probability_is_rounded_to_one():
    rng = np.random.default_rng(7)
    z = rng.normal(size=100)
    y = 1 * (rng.normal(size=100) < 2.5 * z)

    def loglik(b, y, z):
        p = stats.norm.cdf(b[0] + b[1] * z)
        return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)

    def loss(a, b):
        return -scipy.stats.norm.logcdf((2 * y - 1) * (a + b * z)).sum()

    result = fj.fit(loglik, np.zeros(2), y, z)
    for end in result.confint(method="profile", names="theta[1]")[0]:
        least = scipy.optimize.minimize_scalar(loss, args=(end,)).fun
        close(2 * (least + result.loglik), CUT, 1e-4)


@pytest.mark.thorough
def test_a_profile_follows_an_edge_of_the_domain():
    rng = np.random.default_rng(1)
    x = np.linspace(0, 1, 30)
    y = rng.poisson(0.7 + 4 * x) * (x > 0)
    result = fj.fit(
        lambda b, y, x: stats.poisson.logpmf(y, b[0] + b[1] * x), np.ones(2), y, x, progress=False
    )

    def loss(a, b):
        return -scipy.stats.poisson.logpmf(y, a + b * x).sum()

    upper = result.confint(0.9999, "profile", names="theta[1]")[0, 1]
    best = scipy.optimize.minimize(loss, [1.0], (upper,), bounds=[(0, None)], method="SLSQP")
    assert best.x[0] < 1e-8  # the mean at x = 0
    close(2 * (best.fun + result.loglik), scipy.stats.chi2.ppf(0.9999, 1), 1e-4)


@pytest.mark.thorough
def test_cut_points_around_an_empty_category(rng):
    x = rng.normal(size=300)
    rank = np.digitize(x + rng.logistic(size=300), [-1, 1])
    y = rank + (rank == 2)  # so 2 never occurs

    def ordinal(cuts, floor=-np.inf):
        def loglik(p, y, x):
            edges = jnp.hstack([-50, cuts(p[1:]), 50])
            below, above = (jax.nn.sigmoid(edges[i] - p[0] * x) for i in (y, y + 1))
            return jnp.log((above - below).clip(floor))

        return loglik

    def by_gaps(c):
        return jnp.cumsum(jnp.append(c[0], jnp.exp(c[1:])))

    for model in ordinal(jnp.asarray), ordinal(jnp.asarray, 1e-12), fj.joint(ordinal(jnp.asarray)):
        with pytest.raises(fj.FitError, match="add up to more than 1"):
            fj.fit(model, np.array([0.0, -1, 0, 1]), y, x)
    limit = diverging(ordinal(by_gaps), np.zeros(4), y, x)
    dropped = fj.fit(ordinal(lambda c: c), np.array([0.0, -1, 1]), rank, x)
    close([limit.params[0], limit.stderr()[0]], [dropped.params[0], dropped.stderr()[0]], 1e-4)
