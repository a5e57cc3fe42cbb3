"""Estimates against closed forms and SciPy, with bounds, fixed values, weights and priors."""

import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import special, stats
from oracle import (
    cases,
    close,
    least_squares,
    logit,
    logit_estimate,
    logit_information,
    logit_sample,
    normal,
)

import fisherjax as fj
from fisherjax.core.engine import fold
from fisherjax.inference.fitting.objective import Term


@pytest.mark.quick("60")
@pytest.mark.parametrize("n", [60, 150_000])
def test_a_logit(n):
    y, X = logit_sample(n)
    result, beta = fj.fit(logit, np.zeros(3), y, X), logit_estimate(y, X)
    close(result.params, beta, 1e-11)
    close(result.covariance(), np.linalg.inv(logit_information(beta, X)), 1e-7)
    loglik = np.sum(y * (X @ beta) - np.logaddexp(0, X @ beta))
    close(
        [result.loglik, result.aic, result.bic],
        [loglik, 6 - 2 * loglik, 3 * np.log(n) - 2 * loglik],
    )
    assert result.converged is True
    assert result.at_bound == []


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(5))
def test_the_units_and_origins_of_covariates_do_not_matter(seed):
    (y, X), rng = logit_sample(200), np.random.default_rng(seed)
    change = np.diag(10 ** rng.uniform(-9, 9, 3))
    change[0, 1] = 2000 * change[1, 1]
    plain, odd = (fj.fit(logit, np.zeros(3), y, Z) for Z in (X, X @ change))
    close(change @ odd.params, plain.params, 1e-8)
    close(change[2, 2] * odd.stderr()[2], plain.stderr()[2], 1e-7)


@pytest.mark.quick("1000000000.0")
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_units_of_the_response_do_not_matter(size, rng):
    X = np.column_stack([np.ones(50), rng.normal(size=50)])
    y = size * (X @ [3, 1] + rng.normal(size=50))
    beta, sigma = least_squares(y, X)
    result = fj.fit(normal, {"beta": [0, 0], "sigma": 1}, y, X, bounds={"sigma": (0, None)})
    close([*result.params["beta"], result.params["sigma"]], [*beta, sigma], 1e-9)
    close(result.stderr()["sigma"], sigma / 10, 1e-7)
    close(fj.fit(lambda b, y, x: -((y - x @ b) ** 2), np.zeros(2), y, X).params, beta, 1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("start", [-30.0, 0.0, 60.0])
def test_a_poisson_from_far_away(start, rng):
    y = rng.poisson(1e4, 30)
    result = fj.fit(lambda t, y: stats.poisson.logpmf(y, jnp.exp(t)), start, y)
    close([result.params, result.stderr()], [np.log(y.mean()), y.sum() ** -0.5], 1e-10)


def test_a_domain_needs_no_bounds(rng):
    y = rng.gamma(0.05, 300, 200)
    result = fj.fit(lambda t, y: stats.gamma.logpdf(y, t[0], scale=t[1]), [5.0, 0.1], y)
    np.testing.assert_allclose(result.params, scipy.stats.gamma.fit(y, floc=0)[::2], rtol=1e-7)


def test_a_probability_that_is_rounded_to_one():
    y, X = logit_sample(100)
    y[0], X[0] = 1, [1, 900, 0]

    def obvious(beta, y, x):
        return stats.bernoulli.logpmf(y, jax.nn.sigmoid(x @ beta))

    close(fj.fit(obvious, np.zeros(3), y, X).params, logit_estimate(y[1:], X[1:]))


@pytest.mark.quick("1")
@pytest.mark.parametrize("seed", range(5))
def test_bounds_give_nonnegative_least_squares(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 12)) + 3 * rng.normal(size=(40, 1))
    y = X @ (0.5 + rng.normal(size=12)) + rng.normal(size=40)
    want = scipy.optimize.nnls(X, y)[0]
    result = fj.fit(fj.gaussian(jnp.dot, 1), np.ones(12), y, X, bounds={"theta": (0, None)})
    close(result.params, want, 1e-9)
    assert result.at_bound == [f"theta[{i}]" for i in np.flatnonzero(want == 0)]
    free = X[:, want > 0]
    close(result.stderr()[want > 0], np.diag(np.linalg.inv(free.T @ free)) ** 0.5)
    assert np.isnan(result.stderr()[want == 0]).all()


@pytest.mark.thorough
def test_an_estimate_on_a_bound_where_the_derivative_does_not_exist(rng):
    def loglik(p, y):
        return stats.norm.logpdf(y, p["mean"], jnp.hypot(1, jnp.sqrt(p["extra"])))

    y = rng.normal(size=50) / 2
    result = fj.fit(loglik, {"extra": 1.0, "mean": 0.0}, y, bounds={"extra": (0, None)})
    assert (result.params["extra"], result.at_bound) == (0, ["extra"])
    close(result.confint(names="mean"), [y.mean() + scipy.stats.norm.ppf([0.025, 0.975]) / 50**0.5])
    assert "On a bound: extra" in result.summary()
    for refused in (
        result.confint,
        lambda: result.fisher,
        lambda: fj.wald_test(result, {"extra": 1}),
    ):
        with pytest.raises(fj.InferenceError, match="extra is on a bound"):
            refused()


def test_fixed_parameters(rng):
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    result = fj.fit(
        normal, {"beta": np.zeros(3), "sigma": 1}, y, X, fixed={"beta[1]": 2, "sigma": 3}
    )
    beta, _ = least_squares(y - 2 * X[:, 1], X[:, ::2])
    close(result.params["beta"], [beta[0], 2, beta[1]])
    errors = 3 * np.diag(np.linalg.inv(X[:, ::2].T @ X[:, ::2])) ** 0.5
    close(result.stderr()["beta"], [errors[0], 0, errors[1]])
    close(result.aic, 4 - 2 * result.loglik)
    assert result.names == result.fisher.names == ["beta[0]", "beta[2]"]
    assert "Fixed: beta[1] = 2, sigma = 3." in result.summary()


@pytest.mark.thorough
def test_a_fixed_parameter_needs_no_derivative(rng):
    def loglik(p, y):
        return jnp.log(special.betainc(p["a"], 2.0, jax.nn.sigmoid(p["b"] * y)))

    y = rng.normal(size=40) + 0.3
    result = fj.fit(loglik, {"a": 1, "b": 0}, y, fixed={"a": 1.5})
    want = scipy.optimize.minimize_scalar(lambda b: -loglik({"a": 1.5, "b": b}, y).sum(), tol=1e-12)
    close(result.params["b"], want.x, 1e-6)


@pytest.mark.thorough
def test_frequency_weights_repeat_rows(rng):
    (y, X), counts = logit_sample(60), rng.integers(0, 4, 60)
    repeated = fj.fit(
        logit, np.zeros(3), y.repeat(counts), X.repeat(counts, axis=0), cov="sandwich"
    )
    X[counts == 0] = np.nan
    weighted = fj.fit(logit, np.zeros(3), y, X, weights=counts, cov="sandwich")
    close(weighted.to_pandas(), repeated.to_pandas(), 1e-8)
    close(weighted.bic, repeated.bic)


@pytest.mark.thorough
def test_a_prior_gives_ridge_regression(rng):
    X, y = rng.normal(size=(5, 8)), rng.normal(size=5)
    result = fj.fit(
        fj.gaussian(jnp.dot, 1), np.zeros(8), y, X, prior=lambda b: stats.norm.logpdf(b, 0, 2).sum()
    )
    precision = X.T @ X + np.eye(8) / 4
    close(result.params, np.linalg.solve(precision, X.T @ y))
    close(result.fisher.matrix, precision)
    close(result.with_cov("expected").fisher.matrix, precision)
    close(result.loglik, stats.norm.logpdf(y, X @ result.params).sum())


@pytest.mark.thorough
def test_several_starts_find_the_highest_mode():
    y = np.array([-20, -19.5, 0, 29.5, 30, 30.5])

    def loglik(m, y):
        return stats.cauchy.logpdf(y, m)

    assert fj.fit(loglik, -18.0, y).params < -19
    result = fj.fit(loglik, -18.0, y, starts=[1.0, 28.0])
    assert result.params == pytest.approx(30, abs=0.1)
    assert "best of 3 starts" in result.summary()
    close(jax.jit(lambda y: fj.fit(loglik, -18.0, y, starts=[28.0]).params)(y), result.params)


@pytest.mark.thorough
def test_a_laplace_fit_gives_the_median(rng):
    model = fj.Model(lambda t, y: stats.laplace.logpdf(y, t[0], t[1]), fj.support.real)
    for y in (rng.laplace(3, 2, 101), rng.laplace(3, 2, 100), rng.integers(0, 9, 101) * 1.0):
        result = fj.fit(model, [0.0, 1.0], y, bounds={"theta[1]": (0, None)})
        middle = np.sort(y)[[(len(y) - 1) // 2, len(y) // 2]]
        assert middle[0] - 1e-9 <= result.params[0] <= middle[1] + 1e-9
        scale = np.abs(y - np.median(y)).mean()
        close(result.params[1], scale, 1e-6)
        close(result.with_cov("expected").stderr(), [scale / len(y) ** 0.5] * 2, 1e-6)
        with pytest.raises(fj.DerivativeError, match="cov='empirical'"):
            result.stderr()
        assert "No standard errors" in result.summary()


@pytest.mark.thorough
def test_quantile_regression_against_a_linear_program(rng):
    X = np.column_stack([np.ones(300), rng.normal(size=(300, 4)) * [1, 1e3, 1e-3, 1]])
    y = X[:, 1] + rng.standard_t(3, 300)

    def loglik(beta, y, x):
        r = y - x @ beta
        return -r * (0.8 - (r < 0))

    dual = scipy.optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(5), bounds=(-0.2, 0.8))
    np.testing.assert_allclose(
        fj.fit(loglik, np.zeros(5), y, X).params, -dual.eqlin.marginals, rtol=1e-6
    )


@pytest.mark.thorough
def test_a_huber_loss_has_a_sandwich(rng):
    y = 100 + rng.standard_t(2, 200)

    def loglik(m, y):
        r = jnp.abs(y - m)
        return -jnp.where(r < 1, r**2 / 2, r - 0.5)

    result = fj.fit(loglik, 0.0, y, cov="sandwich")
    r = y - scipy.optimize.brentq(lambda m: np.clip(y - m, -1, 1).sum(), 0, 200)
    close(
        [result.params, result.stderr()],
        [y[0] - r[0], np.linalg.norm(r.clip(-1, 1)) / (abs(r) < 1).sum()],
    )


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6))
def test_a_cox_model_with_a_needless_intercept(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=80)
    x = x[np.argsort(-rng.exponential(np.exp(-x)))]

    def partial(p, x):
        eta = p["b"] * x + p.get("c", 0)
        return eta - jnp.log(jnp.cumsum(jnp.exp(eta)))

    want = fj.fit(fj.joint(partial), {"b": 0.0}, x)
    with pytest.warns(fj.SingularWarning, match=r"\(c\)"):
        result = fj.fit(fj.joint(partial), {"b": 0.0, "c": 0.3}, x)
    close(result.to_pandas().loc["b"], want.to_pandas().loc["b"], 1e-7)
    assert result.params["c"] == 0.3


def test_a_joint_total(rng):
    y = rng.normal(size=60).cumsum()
    model = fj.joint(lambda phi, y: stats.norm.logpdf(y[1:], phi * y[:-1]).sum())
    result = fj.fit(model, 0.0, y)
    close(
        [result.params, result.stderr()],
        [y[1:] @ y[:-1] / (y[:-1] @ y[:-1]), 1 / np.linalg.norm(y[:-1])],
    )
    with pytest.raises(fj.ModelError, match="only a total"):
        result.with_cov("sandwich")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "adjoint", cases([diffrax.ForwardMode(), diffrax.RecursiveCheckpointAdjoint()], quick=1)
)
def test_an_ode_with_a_loose_tolerance(adjoint, rng):
    times = np.linspace(0.2, 4, 12)
    y = (2 * np.exp(-0.7 * times) + 0.05 * rng.normal(size=12))[None]

    def solved(t):
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(lambda _, c, t: -t[1] * c), diffrax.Tsit5(), 0, 4, 0.1, t[0], t),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-7),
            adjoint=adjoint,
        ).ys

    want, result = (
        fj.fit(fj.gaussian(mean, 0.05), [1.0, 0.2], y, cov="expected")
        for mean in (lambda t: t[0] * jnp.exp(-t[1] * times), solved)
    )
    close([result.params, result.stderr()], [want.params, want.stderr()], 1e-4)


def test_the_summary_keeps_names_as_text(rng):
    frame = pd.DataFrame({"y": rng.normal(size=9)})
    result = fj.fit(lambda p, y: stats.norm.logpdf(y, p["<b>$a$"]), {"<b>$a$": 0.0}, frame["y"])
    assert "<b>$a$" in str(result)
    assert "&lt;b&gt;<span>$</span>a" in result._repr_html_()
    assert "<b>" not in result.summary()._repr_html_()
    z = 3 * frame["y"].mean()
    close(result.to_pandas().iloc[0, :4], [z / 3, 1 / 3, z, 2 * scipy.stats.norm.sf(abs(z))])
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_progress_and_repeated_calls(capsys, compilations):
    fj.fit(logit, np.zeros(3), *logit_sample(70), fixed={"theta[0]": 1})
    assert capsys.readouterr().err == ""
    compilations.clear()
    fj.fit(logit, np.ones(3), *logit_sample(70, seed=1), fixed={"theta[0]": 0.5}, progress=True)
    assert "fit: " in capsys.readouterr().err
    assert not compilations


@pytest.mark.thorough
def test_single_precision():
    y, X = logit_sample(500)
    result = fj.fit(logit, np.zeros(3), y, X, dtype=jnp.float32, cov="sandwich")
    assert result.params.dtype == result.stderr().dtype == np.float32
    close(result.to_pandas(), fj.fit(logit, np.zeros(3), y, X, cov="sandwich").to_pandas(), 1e-3)
    jitted = jax.jit(lambda y: fj.fit(logit, np.zeros(3), y, X, dtype=jnp.float32).params)
    close(jitted(y), result.params, 1e-4)


@pytest.mark.quick("2")
@pytest.mark.parametrize("seed", range(6))
def test_a_lasso_with_orthogonal_columns(seed):
    rng = np.random.default_rng(seed)
    X = np.linalg.qr(rng.normal(size=(100, 5)))[0]
    y = X @ [9, -4, 0, 0, 1] + rng.normal(size=100)
    result = fj.fit(fj.gaussian(jnp.dot, 1), np.zeros(5), y, X, prior=lambda b: -2 * abs(b).sum())
    close(result.params, X.T @ y - np.clip(X.T @ y, -2, 2), 1e-6)


@pytest.mark.quick("3")
@pytest.mark.parametrize("seed", range(6))
def test_least_absolute_deviations_in_calendar_years(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(200), rng.uniform(1990, 2020, 200)])
    y = 1e5 + 1e3 * (X[:, 1] - 1990) + 1e4 * rng.normal(size=200)
    dual = scipy.optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(2), bounds=(-1, 1))
    result = fj.fit(lambda b, y, x: -abs(y - x @ b), np.zeros(2), y, X)
    np.testing.assert_allclose(result.params, -dual.eqlin.marginals, rtol=1e-6)


def test_a_complex_mean(rng):
    y = rng.normal(size=6) + 1j * rng.normal(size=6)
    result = fj.fit(fj.gaussian(lambda t: t[0] + 1j * t[1], 1), np.zeros(2), y)
    close([result.params, result.stderr()], [[y.mean().real, y.mean().imag], [12**-0.5] * 2])


@pytest.mark.thorough
def test_a_wide_regression_takes_two_hessians_of_all_its_rows(rng, monkeypatch):
    monkeypatch.setattr(fold, "cores", lambda: 2)
    X, passes, original = rng.normal(size=(40_000, 40)), [], Term.__call__
    y = X.sum(axis=1) / 6 + rng.logistic(size=len(X)) > 0
    monkeypatch.setattr(
        Term, "__call__", lambda term, at: passes.append(term) or original(term, at)
    )
    result = fj.fit(lambda b, y, x: y * (x @ b) - jax.nn.softplus(x @ b), np.zeros(40), y, X)
    p = 1 / (1 + np.exp(-X @ result.params))
    cov, score = np.linalg.inv(X.T * p * (1 - p) @ X), X.T @ (y - p)
    assert score @ cov @ score < 1e-16
    close(result.stderr(), np.diag(cov) ** 0.5, 1e-7)
    assert sum(term.job.order == 2 and term.rows.n == len(X) for term in passes) == 2


@pytest.mark.thorough
def test_separation_in_rows_that_the_sample_of_a_wide_regression_lacks(rng, monkeypatch):
    monkeypatch.setattr(fold, "cores", lambda: 2)
    X = rng.normal(size=(40_000, 40))
    y, rare = rng.logistic(size=len(X)) < X[:, 0] / 3, [20_001, 20_002]
    X[:, 1] = X[:, 0]
    X[rare, 1], y[rare] = X[rare, 1] + 1, True
    with pytest.warns(fj.DivergenceWarning):
        result = fj.fit(lambda b, y, x: y * (x @ b) - jax.nn.softplus(x @ b), np.zeros(40), y, X)
    assert result.diverged == ["theta[0]", "theta[1]"]
