"""The obvious, slow answers."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import quad_vec

import fisherjax as fj
from fisherjax.core.engine.cuts.cut import cut_of
from fisherjax.information.given import bind


def cases(values, quick):
    """For `parametrize`. Those after the first few run only with --thorough."""
    values = [v if isinstance(v, tuple) else (v,) for v in values]
    return [
        pytest.param(*v, marks=[pytest.mark.thorough] * (i >= quick)) for i, v in enumerate(values)
    ]


def dense(loglik, params, y, x=None, weights=None):
    """Scores, observed and empirical information from `jax.jacfwd` and `jax.hessian`."""
    theta, unravel = ravel_pytree(params)

    @jax.jit
    def compute(theta, data, w):
        def values(theta):
            return jax.vmap(lambda row: loglik(unravel(theta), *row))(data)

        S = jax.jacfwd(values)(theta)
        w = jnp.ones(len(S)) if w is None else w
        return S, -jax.hessian(lambda theta: w @ values(theta))(theta), S.T @ (w[:, None] * S)

    return compute(theta, (y,) if x is None else (y, x), weights)


def close(got, want, tolerance=1e-10):
    """Equal to `tolerance`, relative to the largest entry."""
    want = np.asarray(want)
    assert np.isfinite(want).all()
    assert np.shape(got) == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def agrees(loglik, params, y, x=None, weights=None, *, twin=None, tolerance=1e-10):
    """Our three results equal JAX's, for `loglik` or for a `twin` that JAX gets right."""
    S, H, B = dense(twin or loglik, params, y, x, weights)
    close(fj.scores(loglik, params, y, x), S, tolerance)
    close(fj.observed(loglik, params, y, x, weights=weights).matrix, H, tolerance)
    close(fj.empirical(loglik, params, y, x, weights=weights).matrix, B, tolerance)


def cut(loglik, params, y, x=None):
    return cut_of(bind(loglik, params, y, x, None, None).likelihood)


def logit(beta, y, x):
    eta = x @ beta
    return y * eta - jnp.logaddexp(0, eta)


def logit_data(n=40, k=3, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=k) / 2, rng.integers(0, 2, n).astype(float), rng.normal(size=(n, k))


def logit_information(beta, X, weights=1):
    """XᵀWX, as derived by hand."""
    p = 1 / (1 + np.exp(-X @ beta))
    return (X.T * (weights * p * (1 - p))) @ X


def alike(got, want, tolerance=1e-8):
    """Information matrices that are equal to `tolerance`, once scaled to a unit diagonal."""
    got, want = np.asarray(getattr(got, "matrix", got)), np.atleast_2d(want)
    scale = np.outer(np.diag(want) ** 0.5, np.diag(want) ** 0.5)
    assert got.shape == want.shape
    np.testing.assert_allclose(got / scale, want / scale, rtol=0, atol=tolerance)


def by_quadrature(loglik, theta, *edges):
    """E[s sᵀ] from SciPy's adaptive rule, over the intervals between `edges`."""

    @jax.jit
    def term(y):
        value, score = jax.value_and_grad(loglik)(jnp.asarray(theta, float), y)
        return jnp.exp(value) * jnp.outer(score, score)

    return sum(quad_vec(term, a, b, epsabs=1e-14, epsrel=1e-11)[0] for a, b in pairwise(edges))


def by_summation(loglik, theta, values):
    log, S = jax.vmap(jax.value_and_grad(loglik), (None, 0))(jnp.asarray(theta, float), values)
    return (jnp.exp(log) * S.T) @ S


def by_differences(f, at, step=1e-3):
    """The gradient of a scalar function of a vector, to fourth order in `step`."""
    at = np.asarray(at, float)

    def central(unit, h):
        return (f(at + h * unit) - f(at - h * unit)) / (2 * h)

    return np.array([(4 * central(u, step) - central(u, 2 * step)) / 3 for u in np.eye(len(at))])


def logit_sample(n, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    return (X @ [0.3, 1, -0.5] + rng.logistic(size=n) > 0).astype(float), X


def logit_estimate(y, X, weights=1):
    """By iteratively reweighted least squares."""
    beta = np.zeros(X.shape[1])
    for _ in range(15):
        score = X.T @ (weights * (y - 1 / (1 + np.exp(-X @ beta))))
        beta += np.linalg.solve(logit_information(beta, X, weights), score)
    return beta


def normal(params, y, x):
    return jax.scipy.stats.norm.logpdf(y, x @ params["beta"], params["sigma"])


def least_squares(y, X):
    """The coefficients, and the maximum-likelihood noise level."""
    beta = np.linalg.lstsq(X, y)[0]
    return beta, np.mean((y - X @ beta) ** 2) ** 0.5


def _quadratic(theta, x):
    return theta @ jnp.array([1, x[0], x[1], x[0] ** 2, x[1] ** 2, x[0] * x[1]])


LINEAR = fj.gaussian(lambda theta, x: x @ theta, sigma=1.0)
POLYNOMIAL = fj.gaussian(lambda theta, x: jnp.polyval(theta[::-1], x), sigma=1.0)
QUADRATIC = fj.gaussian(_quadratic, sigma=1.0)
LOGISTIC = fj.Model(
    lambda t, y, x: y * t[1] * (x - t[0]) - jax.nn.softplus(t[1] * (x - t[0])), fj.support.binary
)


def warfarin(reduced):
    """A population model to first order. If `reduced`, the covariance hides CL, V and KA."""

    def mean(t, time):
        CL, V, KA = t[:3]
        return 70 * KA / (V * (KA - CL / V)) * (jnp.exp(-CL / V * time) - jnp.exp(-KA * time))

    def cov(t, time):
        fixed = jax.lax.stop_gradient(t[:3]) if reduced else t[:3]
        L = jax.jacfwd(mean)(fixed, time) * fixed
        return (L * t[3:6]) @ L.T + jnp.diag(t[6] * mean(fixed, time) ** 2 + t[7:].sum())

    return fj.gaussian(mean, cov=cov)


class _Distrax:
    """Skips the test that uses it if it is missing: it cannot be installed on Python 3.15."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest inspects every object of a module
            raise AttributeError(name)
        return getattr(pytest.importorskip("distrax"), name)


distrax = _Distrax()
