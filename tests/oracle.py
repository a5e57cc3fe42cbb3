"""The obvious, slow answers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import fisherjax as fj
from fisherjax.engine.cut import cut_of
from fisherjax.information.problem import bind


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
