"""Fits under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from oracle import by_differences, close, logit, logit_estimate, logit_sample, normal

import fisherjax as fj


@pytest.mark.thorough
def test_a_bad_data_set_spoils_only_itself():
    y, X = map(np.array, zip(*(logit_sample(100, seed) for seed in range(1000)), strict=True))
    y[3], X[5, 0, 1] = X[3, :, 1] > 0, np.nan
    results = jax.vmap(lambda y, X: fj.fit(logit, np.zeros(3), y, X))(y, X)
    assert np.flatnonzero(~results.converged).tolist() == [3, 5]
    for found in (results.params, results.stderr(), results.aic, results.confint()):
        assert np.flatnonzero(np.isnan(found).reshape(1000, -1).any(axis=1)).tolist() == [3, 5]
    close(results.params[4], logit_estimate(y[4], X[4]))
    one, direct = jax.tree.map(lambda v: v[9], results), fj.fit(logit, np.zeros(3), y[9], X[9])
    close(one.to_pandas(), direct.to_pandas(), 1e-7)
    close(results.derived(jnp.sum).stderr()[9], direct.derived(jnp.sum).stderr(), 1e-7)
    close(
        fj.wald_test(results, {"theta": 0}).pvalue[9],
        fj.wald_test(direct, {"theta": 0}).pvalue,
        1e-6,
    )
    with pytest.raises(fj.InferenceError, match="only numbers"):
        one.with_cov("sandwich")


@pytest.mark.thorough
def test_everything_under_jit(rng):
    (y, X), ids = logit_sample(120), rng.integers(0, 20, (2, 120))

    def analysis(y, ids):
        full = fj.fit(fj.Model(logit, fj.support.binary), np.zeros(3), y, X)
        null = fj.fit(logit, np.zeros(3), y, X, fixed={"theta[2]": 0})
        errors = [full.with_cov(cov).stderr() for cov in ("expected", fj.cluster(*ids), fj.hac(3))]
        tests = fj.lr_test(full, null), fj.score_test(null), fj.information_test(full)
        return jnp.concatenate([*errors, jnp.stack([test.pvalue for test in tests])])

    close(jax.jit(analysis)(y, ids), analysis(y, ids), 1e-7)


@pytest.mark.thorough
def test_constants_inside_jit_and_a_batch_of_starts():
    y, X = logit_sample(50)
    close(jax.jit(lambda: fj.fit(logit, np.zeros(3), y, X).params)(), logit_estimate(y, X))
    results = jax.vmap(lambda start: fj.fit(logit, start, y, X))(np.eye(3))
    close(results.params, [logit_estimate(y, X)] * 3)


@pytest.mark.thorough
def test_bounds_and_kinks_under_vmap(rng):
    y = rng.laplace(size=(8, 21))
    results = jax.vmap(
        lambda y: fj.fit(lambda m, y: -jnp.abs(y - m), 1.0, y, bounds={"theta": (0, 9)})
    )(y)
    close(results.params, np.maximum(np.median(y, axis=1), 0), 1e-9)
    assert results.at_bound == [["theta"] * int(m < 0) for m in np.median(y, axis=1)]
    assert np.isnan(results.stderr()).all()


@pytest.mark.thorough
def test_derivatives_in_data_weights_and_hyperparameters(rng):
    X, y = rng.normal(size=(6, 4)), rng.normal(size=6)

    def f(v):
        result = fj.fit(
            normal,
            {"beta": np.zeros(4), "sigma": 1.0},
            y * v[0],
            X,
            weights=v[4:],
            fixed={"beta[0]": v[1]},
            bounds={"beta[1]": (None, v[2])},
            starts=[],
            prior=lambda p: -v[3] * jnp.sum(p["beta"] ** 4) + p["beta"][1] * 50,
            cov="sandwich",
        )
        return result.params["beta"].sum() + result.loglik + result.stderr()["sigma"]

    at = np.array([1.2, 0.3, 0.4, 0.5, 1, 2, 1, 3, 1, 1])
    want = by_differences(f, at)
    close(jax.grad(f)(at), want, 1e-6)
    close(jax.jit(jax.jacfwd(f))(at), want, 1e-6)


def test_a_second_derivative():
    def estimate(shift):
        return fj.fit(lambda t, y: stats.poisson.logpmf(y, jnp.exp(t) + shift), 0.0, [2, 6]).params

    close(jax.hessian(estimate)(1.0), -1 / 9)


def test_a_failure_or_a_kink_has_nan_derivatives():
    y = jnp.array([1.0, 2.0, 4.0])
    assert np.isnan(jax.grad(lambda y: fj.fit(lambda t, y: t * y, 0.0, y).params)(y)).all()
    median, slope = jax.value_and_grad(lambda y: fj.fit(lambda m, y: -abs(y - m), 0.0, y).params)(y)
    close(median, 2)
    assert np.isnan(slope).all()


def square(m, y):
    return -((y - m) ** 2) / 2


@pytest.mark.thorough
def test_derivatives_of_a_test_and_of_clusters_in_a_weight_of_zero():
    y, ids = np.array([1.0, 2, 4, 9, 3, 7]), np.array([0, 0, 1, 1, 2, 2])

    def f(w):
        result = fj.fit(square, 0.0, y, weights=w)
        return result.with_cov(fj.cluster(ids)).stderr() + fj.information_test(result).statistic

    w = np.array([0.0, 1, 1, 1, 1, 1])
    close(jax.grad(f)(w), by_differences(f, w + 3e-6, 1e-6), 1e-4)


@pytest.mark.thorough
def test_traced_inputs_that_a_direct_call_would_refuse():
    y, ones = np.arange(4.0), np.ones(4)

    def error(ids, weights, sampling):
        return fj.fit(
            square, 0.0, y, weights=weights, sampling_weights=sampling, cov=fj.cluster(ids)
        ).stderr()

    ids = np.array([0, 0, 1, 1.0])
    batch = [
        (ids, ones, ones),
        (np.array([0, 0, 1, np.nan]), ones, ones),
        (ids, 0 * ones, ones),
        (ids, -ones, -ones),
    ]
    np.testing.assert_allclose(
        jax.vmap(error)(*np.stack(batch, axis=1)), [1, np.nan, np.nan, np.nan]
    )
    close(jax.vmap(lambda start: fj.fit(square, start, y).params)(y), [1.5] * 4)
