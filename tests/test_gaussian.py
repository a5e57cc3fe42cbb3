"""`fj.gaussian` against the textbook formula, and as an ordinary model."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from oracle import agrees, alike, close

import fisherjax as fj

THETA, TIMES = jnp.array([1.5, 0.4, 0.8]), np.linspace(0.1, 3, 7)
COV = np.array([[2, 0.6, 0.1], [0.6, 1, -0.2], [0.1, -0.2, 0.5]])


def curve(t, x):
    return t[0] * jnp.exp(-t[1] * x)


def bands(t, x):
    return curve(t, x * jnp.arange(1, 4)) + t[2]


def wave(t, x):
    return t[0] * jnp.exp(1j * (t[1] * x * jnp.arange(1, 4) + t[2]))


def moving_cov(t, x):
    return COV * t[2] + jnp.outer(bands(t, x), bands(t, x))


def textbook(mean, cov, theta=THETA, times=TIMES):
    """Kay's formulas, for real or for circular complex noise."""

    def row(x):
        J = jax.jacfwd(lambda t: jnp.atleast_1d(mean(t, x)))(theta)
        P, dC = jnp.linalg.inv(cov(theta, x)), jax.jacfwd(cov)(theta, x)
        F = J.conj().T @ P @ J + jnp.einsum("ab,bci,cd,daj->ij", P, dC, P, dC) / 2
        return 2 * F.real if jnp.iscomplexobj(J) else F

    return jax.vmap(row)(times).sum(axis=0)


HERMITIAN = COV + 0.2j * (np.tri(3, k=-1) - np.tri(3, k=-1).T)
NOISES = {
    "scalar, sigma a parameter": (
        curve,
        {"sigma": lambda t, x: t[2]},
        lambda t, x: t[2] ** 2 * jnp.eye(1),
    ),
    "scalar, proportional": (
        curve,
        {"sigma": lambda t, x: t[2] * curve(t, x)},
        lambda t, x: (t[2] * curve(t, x)) ** 2 * jnp.eye(1),
    ),
    "vector, one sigma": (bands, {"sigma": 2}, lambda t, x: 4 * jnp.eye(3)),
    "vector, sigmas": (bands, {"sigma": [1, 2, 3]}, lambda t, x: jnp.diag(jnp.array([1.0, 4, 9]))),
    "vector, sigma a parameter": (
        bands,
        {"sigma": lambda t, x: t[2]},
        lambda t, x: t[2] ** 2 * jnp.eye(3),
    ),
    "vector, sigma by row": (bands, {"sigma": lambda t, x: x}, lambda t, x: x**2 * jnp.eye(3)),
    "constant cov": (bands, {"cov": COV}, lambda t, x: jnp.asarray(COV)),
    "shared cov": (bands, {"cov": lambda t, x: COV * t[2]}, lambda t, x: COV * t[2]),
    "moving cov": (bands, {"cov": moving_cov}, moving_cov),
    "stopped cov": (
        bands,
        {"cov": lambda t, x: moving_cov(jax.lax.stop_gradient(t), x)},
        lambda t, x: moving_cov(THETA, x),
    ),
    "complex, sigma": (wave, {"sigma": lambda t, x: t[2]}, lambda t, x: t[2] ** 2 * jnp.eye(3)),
    "complex, cov": (wave, {"cov": lambda t, x: HERMITIAN * t[0]}, lambda t, x: HERMITIAN * t[0]),
}


@pytest.mark.quick("vector, sigma a parameter")
@pytest.mark.parametrize("name", NOISES)
def test_the_closed_form(name):
    mean, noise, cov = NOISES[name]
    alike(fj.expected(fj.gaussian(mean, **noise), THETA, TIMES), textbook(mean, cov), 1e-12)


def test_a_bivariate_normal_in_its_means_and_covariance():
    model = fj.gaussian(lambda t: t[:2], cov=lambda t: t[jnp.array([[2, 3], [3, 4]])])
    theta = jnp.array([1, -1, 2, 0.6, 1])
    want = textbook(lambda t, _: t[:2], lambda t, _: model.parts.noise(t), theta, np.zeros(1))
    alike(fj.expected(model, theta), want, 1e-12)


def test_many_rows_with_weights_and_noise_in_a_data_frame(rng):
    frame = pd.DataFrame({"t": rng.uniform(0, 3, 40_000), "error": rng.uniform(1, 2, 40_000)})
    frame.loc[5, "error"], weights = np.inf, rng.uniform(0, 2, len(frame))
    model = fj.gaussian(lambda t, x: curve(t, x["t"]), lambda t, x: x["error"])
    J = np.asarray(jax.jacfwd(curve)(THETA[:2], frame["t"].to_numpy()))
    F = fj.expected(model, THETA[:2], frame, weights=weights)
    alike(F, (J.T * weights / frame["error"].to_numpy() ** 2) @ J, 1e-12)


def test_a_masked_entry_does_not_count():
    sigma = np.array([1, np.inf, 2])
    masked = fj.gaussian(bands, lambda t, x: jnp.where(np.isinf(sigma), np.inf, t[2] * sigma))
    kept = fj.gaussian(lambda t, x: bands(t, x)[::2], lambda t, x: t[2] * sigma[::2])
    want, y = fj.expected(kept, THETA, TIMES).matrix, np.ones((7, 3))
    close(fj.expected(masked, THETA, TIMES).matrix, want)
    close(fj.expected(fj.gaussian(bands, lambda t, x: t[2] * sigma), THETA, TIMES).matrix, want)
    close(
        fj.observed(masked, THETA, y, TIMES).matrix,
        fj.observed(kept, THETA, y[:, ::2], TIMES).matrix,
    )


@pytest.mark.thorough
def test_it_is_an_ordinary_model(rng):
    y = rng.normal(size=(7, 3))

    def twin(t, y, x):
        return stats.multivariate_normal.logpdf(y, bands(t, x), moving_cov(t, x))

    model = fj.gaussian(bands, cov=moving_cov)
    agrees(model, THETA, y, TIMES, twin=twin)
    close(model.loglik(THETA, y[0], 1.0), twin(THETA, y[0], 1.0))

    def circular(t, y, x):
        return -jnp.sum(jnp.abs(y - wave(t, x)) ** 2 / t[2] ** 2 + jnp.log(np.pi * t[2] ** 2))

    model = fj.gaussian(wave, lambda t, x: t[2])
    agrees(model, THETA, y + 1j * y[::-1], TIMES, twin=circular)
    close(model.loglik(THETA, y[0] + 1j, 1.0), circular(THETA, y[0] + 1j, 1.0))


@pytest.mark.quick("complex, sigma")
@pytest.mark.parametrize("name", ["moving cov", "complex, cov", "complex, sigma"])
def test_its_sampler_draws_from_it(name):
    mean, noise, cov = NOISES[name]
    model = fj.gaussian(mean, **noise)
    F = fj.expected(
        fj.Model(model.loglik, sample=model.sample), THETA, TIMES, key=jax.random.key(0)
    )
    assert (np.abs(F.matrix - textbook(mean, cov)) < 4.5 * F.mc_error).all()


MISTAKES = {
    "either sigma": lambda: fj.gaussian(curve),
    "above 0": lambda: fj.gaussian(curve, -1),
    "positive definite": lambda: fj.gaussian(bands, cov=np.ones((3, 3))),
    "symmetric": lambda: fj.gaussian(bands, cov=np.tril(COV)),
    "one square matrix": lambda: fj.gaussian(bands, cov=np.ones(3)),
    "per-row noise in x": lambda: fj.expected(fj.gaussian(curve, np.ones(7)), THETA, TIMES),
    "pass no x": lambda: fj.expected(fj.gaussian(curve, cov=np.eye(7)), THETA, TIMES),
    "a row of y": lambda: fj.observed(fj.gaussian(bands, 1), THETA, TIMES, TIMES),
    "rows 0, 1.*sigma": lambda: fj.expected(fj.gaussian(curve, lambda t, x: x - 1), THETA, TIMES),
    "positive definite cov": lambda: fj.expected(
        fj.gaussian(bands, cov=lambda t, x: COV - t[0]), THETA, TIMES
    ),
}


@pytest.mark.quick("rows 0, 1.*sigma")
@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_mistake_names_its_remedy(remedy):
    with pytest.raises(fj.ModelError, match=remedy):
        MISTAKES[remedy]()


@pytest.mark.thorough
def test_a_covariance_that_is_taken_in_bands_and_its_derivative():
    t = np.linspace(0, 5, 487)

    def mean(p, _=None):
        return p[0] * t

    def cov(p, _=None):
        return p[0] * jnp.exp(-abs(t[:, None] - t) / p[1]) + jnp.diag(p[2] + t)

    def got(p):
        return fj.expected(fj.gaussian(mean, cov=cov), p).matrix

    def want(p):
        J, P = jax.jacfwd(mean)(p), jnp.linalg.inv(cov(p))
        A = P @ jnp.moveaxis(jax.jacfwd(cov)(p), -1, 0)
        return J.T @ P @ J + jnp.einsum("aij,bji->ab", A, A) / 2

    (F, pull), (G, other) = jax.vjp(got, THETA), jax.vjp(jax.jit(want), THETA)
    close(F, G)
    close(pull(COV)[0], other(COV)[0], 1e-9)
