"""Models as practitioners write them: masks, risk sets, filters and effects of clusters."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax.scipy import stats
from oracle import LINEAR, cases, close, dense

import fisherjax as fj
from fisherjax.information.given import bind


@pytest.mark.parametrize(
    "masked",
    [
        lambda v, keep: v[keep].sum(),
        lambda v, keep: (-keep * v).sum() + v[keep].sum(),
        lambda v, keep: v.at[keep].set(0).sum(),
        lambda v, keep: v[1:][keep[1:] & keep[:-1]].sum(),
        lambda v, keep: jax.lax.scan(lambda c, _: (c + v[keep].sum(), None), 0.0, length=2)[0],
    ],
)
def test_a_mask_never_passes_for_the_indices_0_and_1(masked, rng):
    def loglik(mu, y, keep):
        return masked(stats.norm.logpdf(y, mu), keep)

    y, keep = rng.normal(size=(5, 4)), rng.random((5, 4)) < 0.6
    for model, data in (loglik, (y, keep)), (fj.joint(loglik), (y[0], keep[0])):
        with pytest.raises(fj.ModelError, match=r"jnp.where\(mask"):
            fj.observed(model, 0.0, *data)


def test_booleans_still_choose_between_two_values():
    flags = np.array([True, False, True])
    for table, index in (np.zeros(2), lambda f: f), (np.zeros(3), lambda f: f.astype(int)):
        model = fj.joint(lambda a, y, f, index=index: -((y - a[index(f)]) ** 2) / 2)
        close(fj.observed(model, table, np.ones(3), flags).matrix.diagonal()[:2], [1, 2])


def test_a_prediction_and_a_constraint_see_booleans_as_the_model_does():
    def mean(a, x):
        return a * (x["p"] + x["q"]) + a * ~x["r"]

    x = {name: np.array([True, False]) for name in "pqr"}
    close(fj.design.I(mean, x)(fj.Fisher([[1.0]], ["theta"], 1.0)), (4 + 1) / 2)
    model = fj.gaussian(mean, 1.0)
    best = fj.design.optimize(model, 1.0, x, runs=2, constraint=lambda x: (~x["r"]).sum() - 1)
    assert best.points["r"].sum() == 1


def cox(whole):
    def terms(b, y, X):
        eta, in_set = X @ b, y["t"] >= y["t"][:, None]
        at_risk = in_set @ jnp.exp(eta)
        return y["d"] * (eta - jnp.log(at_risk)) - whole * jnp.exp(eta) * (
            y["d"] / at_risk @ in_set
        )

    return fj.joint(terms)


@pytest.mark.quick("80")
@pytest.mark.parametrize("sites", [3, 40, 80])
def test_a_cox_model_is_clustered_as_by_lin_and_wei_or_not_at_all(sites, rng):
    site, x = np.arange(240) % sites, rng.normal(size=240)
    for end in 0.3, 3:
        t = rng.exponential(np.exp(-x / 2))
        y = {"t": t.clip(max=end), "d": t < end}
        with pytest.raises(fj.InferenceError, match="risk sets"):
            fj.fit(cox(False), np.zeros(1), y, x[:, None], cov=fj.cluster(site))
        result = fj.fit(cox(True), np.zeros(1), y, x[:, None])
        w, R, d = np.exp(result.params * x), y["t"] >= y["t"][:, None], y["d"]
        centre, step = R @ (w * x) / (R @ w), d / (R @ w)
        residuals = d * (x - centre) - w * (x * (step @ R) - (centre * step) @ R)
        meat = (np.bincount(site, residuals) ** 2).sum() * sites / (sites - 1)
        close(result.with_cov(fj.cluster(site)).covariance(), result.covariance() ** 2 * meat, 1e-7)


def test_lags_that_cross_clusters_are_not_refused(rng):
    @fj.joint
    def model(p, y, x):
        error = y - p[0] * x
        return -((error - p[1] * jnp.append(0, error[:-1])) ** 2) / 2

    for length in 1, 3, 20, 60:
        x, ids = rng.normal(size=240), np.arange(240) // length
        result = fj.fit(model, np.zeros(2), x + rng.normal(size=240).cumsum(), x)
        assert np.isfinite(result.with_cov(fj.cluster(ids)).stderr()).all()


@pytest.mark.thorough
def test_the_effect_of_a_cluster_has_no_clustered_error(rng):
    g, x = np.arange(200) % 10, rng.normal(size=200)
    X, y = np.column_stack([x, np.eye(10)[g]]), x + rng.normal(size=200)
    result = fj.fit(LINEAR, np.zeros(11), y, X, cov=fj.cluster(g))
    within = x - np.bincount(g, x)[g] / 20
    scores = np.bincount(g, within * (y - X @ result.params))
    close(result.stderr()[0], np.sqrt(scores @ scores * 10 / 9) / (within @ within))
    assert np.isnan(result.stderr()[1:]).all() and "No clustered error for theta[1]" in str(result)
    assert np.isnan(result.derived(lambda t: t[:2] - t[2] * np.arange(2)).stderr()).tolist() == [
        0,
        1,
    ]
    with pytest.raises(fj.InferenceError):
        fj.wald_test(result, {"theta[1]": 0})
    assert fj.wald_test(result, {"theta[0]": 0}).pvalue < 1e-6


@pytest.mark.thorough
def test_an_unselected_branch_may_be_nan_after_a_product(rng):
    def terms(b, y, X, divisor=lambda y: y):
        shared = jnp.tri(6) @ jnp.exp(X @ b)
        return jnp.where(y > 0, X @ b - jnp.log(1 + y / divisor(y) * shared), 0)

    y, X = np.arange(6) % 2, rng.normal(size=(6, 2))
    want = jax.hessian(lambda b: -terms(b, y, X, lambda y: 1).sum())(np.ones(2))
    close(fj.observed(fj.joint(terms), np.ones(2), y, X).matrix, want)


@pytest.mark.thorough
def test_a_filter_with_exact_solves_needs_no_checks(rng):
    def loglik(p, y, solve=jnp.linalg.solve):
        def step(P, y):
            S = P + p[0] * jnp.eye(2)
            return P - P @ solve(S, P) + p[1], -y @ solve(S, y) - jnp.linalg.slogdet(S)[1]

        return jax.lax.scan(step, jnp.eye(2), y)[1].sum()

    def iterative(p, y):
        return loglik(p, y, lambda S, b: jax.scipy.sparse.linalg.cg(S, b)[0])

    p, y = np.array([1.0, 0.3]), rng.normal(size=(2, 5, 2))
    assert not bind(loglik, p, y, None, None, None).likelihood.suspects
    assert bind(iterative, p, y, None, None, None).likelihood.suspects
    close(fj.observed(loglik, p, y).matrix, dense(loglik, p, y)[1])


def test_a_table_of_ratios_keeps_the_tests_and_one_row_has_no_bic(rng):
    result = fj.fit(fj.gaussian(lambda t: t * jnp.ones(5), 1.0), 0.0, y := rng.normal(size=(1, 5)))
    table, reach = result.to_pandas(transform=lambda v: jnp.exp(-v)), 1.959963985 / 5**0.5
    close(
        table[["estimate", "lower", "upper"]].iloc[0], np.exp([0, -reach, reach] - y.mean()), 1e-9
    )
    close(table["z"].iloc[0], y.mean() * 5**0.5)
    assert np.isnan(result.bic) and "BIC" not in result.summary(transform=jnp.exp)


def test_a_prior_can_make_a_forecast_linear():
    model, key = fj.gaussian(lambda a, t: jnp.sin(a * t), 3.0), jax.random.key(0)
    t, prior = np.linspace(0, 1, 5), fj.Fisher([[100.0]], ["theta"])
    assert not fj.linearity(model, 1.0, t, key=key, directions=10)
    found = fj.linearity(model, 1.0, t, key=key, directions=10, prior=prior)
    assert found.ok
    close(abs(found.worst["theta"]), (100 + np.sum((t * np.cos(t) / 3) ** 2)) ** -0.5)


@pytest.mark.thorough
def test_bare_transformations_and_batches_compile_once(compilations):
    def huber(p, y, t):
        return -jnp.where(abs(r := y - p * t) < 1, r * r / 2, abs(r) - 0.5)

    def error(t):
        F = fj.observed(huber, 1.0, np.arange(4.0), t) + fj.Fisher([[1.0]], ["other"])
        return F.marginal("theta").stderr()["theta"]

    t = np.linspace(0.1, 2.9, 4)
    for call in (
        lambda: jax.grad(error)(t),
        lambda: jax.vmap(error)(t[None]),
        lambda: fj.batch(error, t[None]),
    ):
        call()
        compilations.clear()
        call()
        assert not compilations


def test_the_gradient_of_a_batch_follows_the_rules_of_this_call():
    def slopes(k):
        f = jax.custom_jvp(lambda v: v)
        f.defjvps(lambda dv, *_: k * dv)
        return jax.grad(lambda v: fj.batch(f, v).sum())(np.ones(2))

    close([slopes(1.0), slopes(3.0)], [[1, 1], [3, 3]])


def test_a_truncation_inside_a_loop_is_still_checked():
    def loglik(mu, y):
        def step(total, y):
            return total - jnp.arange(3.0)[(y - mu).astype(int)] * mu**2, None

        return jax.lax.scan(step, 0.0, y)[0]

    assert bind(loglik, 0.5, np.ones((2, 3)), None, None, None).likelihood.suspects


@pytest.mark.parametrize("stops", cases([False, True], quick=1))
def test_a_solve_by_lineax(stops, rng):
    def model(solve):
        def loglik(p, y, x):
            A = jnp.diag(p + 2) + 0.1
            return -((y - solve(jax.lax.stop_gradient(A) if stops else A, x * p).sum()) ** 2)

        return loglik

    by_lineax = model(lambda A, b: lineax.linear_solve(lineax.MatrixLinearOperator(A), b).value)
    data = np.array([0.3, 0.7]), rng.normal(size=9), rng.normal(size=(9, 2))
    close(fj.observed(by_lineax, *data).matrix, dense(model(jnp.linalg.solve), *data)[1])
