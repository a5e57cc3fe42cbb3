"""A parameter that cancels out is undetermined, though rounding gives it some information."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp
from oracle import close

import fisherjax as fj

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(300, 3, 3)), RNG.integers(0, 3, 300)


def choice(p, y, x):
    utility = x @ p["b"] + p["c"]
    return utility[y] - logsumexp(utility)


def amplitude(p, y, x):
    return -((y - (p["c"] * x[0]) @ p["b"] / p["c"]) ** 2)


def cox(p, y, x):
    eta = x[:, 0] @ p["b"] + p["c"]
    return eta - jnp.log(jnp.cumsum(jnp.exp(eta)))


@pytest.mark.quick("Model-amplitude-empirical")
@pytest.mark.parametrize(
    ("wrap", "loglik", "function"),
    [
        (fj.Model, choice, fj.observed),
        (fj.Model, choice, fj.empirical),
        (fj.Model, amplitude, fj.observed),
        (fj.Model, amplitude, fj.empirical),
        (fj.joint, cox, fj.empirical),
        (fj.joint, lambda *a: cox(*a).sum(), fj.observed),
    ],
)
def test_it_gets_inf_and_leaves_the_others_right(wrap, loglik, function, rng):
    def information(params):
        return function(wrap(loglik), params, Y, X)

    jitted = jax.jit(information)
    for c in (0.7, -3.1, 1e-7, 30.0):
        b = rng.normal(size=3) / 3
        want = function(wrap(lambda b, *a: loglik({"b": b, "c": 1.0}, *a)), b, Y, X).stderr()
        for F in (information({"b": b, "c": c}), jitted({"b": b, "c": c})):
            with pytest.warns(fj.SingularWarning, match=r"direction \(c\)"):
                stderr = F.stderr()
            assert stderr["c"] == np.inf
            close(stderr["b"], want)


def test_a_covariate_that_is_the_same_for_every_choice():
    x = np.concatenate([X, np.repeat(5e4 * X[:, :1, :1] ** 2, 3, axis=1)], axis=2)
    F = fj.observed(lambda b, y, x: choice({"b": b, "c": 0}, y, x), [0.1, 0.2, 0.3, 0], Y, x)
    assert F.degeneracies() == [{"theta[3]": 1}]


@pytest.mark.quick("1-0-1000000000000.0")
@pytest.mark.parametrize(("mu", "sigma"), [(0, 1e12), (1e-17, 1), (1e9, 1e-3), (1e9, 1e6)])
@pytest.mark.parametrize("noise", [0, 1])
def test_little_information_is_not_mistaken_for_none(mu, sigma, noise):
    y = mu + noise * sigma * X[:, 0, 0]

    def information(mu):
        return fj.observed(lambda mu, y: -(((y - mu) / sigma) ** 2) / 2, mu, y).matrix

    for f in (information, jax.jit(information)):
        close(f(float(mu)), [[300 / sigma**2]])
