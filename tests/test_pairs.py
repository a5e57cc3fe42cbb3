"""What claims to be transformable, under each pair of `jit`, `vmap`, `grad` and `jacfwd`.

The right answer comes from direct calls, with a loop for `vmap` and differences for a derivative.
JAX's strict settings are on throughout.
"""

from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from oracle import cases

import fisherjax as fj
from fisherjax import design, geometry

pytestmark = pytest.mark.thorough

X, Y = np.array([0.2, 0.9, 1.4, 2.0]), np.array([1.0, 0, 3, 5])
FACTORS, SHARES = np.array([1, 1.2]), np.array([1, 0.5])
STEP = 2.0**-9


def mean(p, x):
    return jnp.exp(p[0] + p[1] * x)


def total(results):
    leaves = jax.tree.leaves(results)
    return sum(jnp.sum(leaf) / (1.0 + i) for i, leaf in enumerate(leaves))


CURVE = fj.gaussian(mean, 0.5)
COIN = fj.Model(lambda p, y, x: stats.bernoulli.logpmf(y, 1 / (1 + mean(p, x))), fj.support.binary)
WAITING = fj.Model(lambda rate, y: jnp.log(rate) - rate * y, fj.support.positive)


def information(t):
    p, x = jnp.stack([t, 0.3]), t * X
    matrices = [f(CURVE, p, Y, x, weights=t + X).matrix for f in (fj.observed, fj.empirical)]
    return total([fj.scores(CURVE, p, Y, x), *matrices, fj.expected(CURVE, p, x).matrix])


def forecasts(t):
    F = fj.Fisher(jnp.array([[2 + t * t, t], [t, 3 + t]]), ["a", "b"], {"a": t, "b": 1.0})
    F = (t * F + F).with_prior({"a": t})
    return total(
        [
            *(F.covariance(), F.stderr(), F.correlation(), F.figure_of_merit()),
            *(F.marginal("a").matrix, F.fix("a").matrix, F.power({"a": 0.0})),
            F.sample_size({"b": 0.1}),
            F.transform(lambda p: p["a"] * p["b"]).matrix,
        ]
    )


def criteria(t):
    F = fj.Fisher(jnp.array([[2 + t * t, t], [t, 3 + t]]), ["a", "b"], {"a": t, "b": 1.0})
    made = [design.Ds("a"), design.c(lambda p: p["a"] / p["b"])]
    made.append(design.I(lambda p, x: p["a"] + p["b"] * x, X))
    return total([loss(F) for loss in (design.D, design.A, design.E, design.T, *made)])


def sums(t):
    p = jnp.stack([t, 0.3])
    divergences = [f(COIN, p, np.zeros(2), X) for f in (geometry.kl, geometry.jensen_shannon)]
    return total([geometry.jeffreys(COIN, p, t * X), *divergences])


def integral(t):
    return fj.expected(WAITING, t).matrix[0, 0]


def fit(t):
    result = fj.fit(lambda m, y: -jnp.cosh(y - m), 0.0, t * Y, cov="sandwich")
    derived, test = result.derived(jnp.exp), fj.wald_test(result, {"theta": 1.0})
    return total([result.params, result.loglik, result.confint(), derived.stderr(), test.pvalue])


def by_vmap(f):
    return lambda t: jax.vmap(f)(t * FACTORS) @ SHARES


def by_loop(f):
    return lambda t: sum(share * f(t * k) for k, share in zip(FACTORS, SHARES, strict=True))


def by_differences(f):
    def central(t, step):
        return (f(t + step) - f(t - step)) / (2 * step)

    return lambda t: (4 * central(t, STEP) - central(t, 2 * STEP)) / 3


WAYS = {
    "grad": (jax.grad, by_differences),
    "vmap": (by_vmap, by_loop),
    "jit": (jax.jit, lambda f: f),
    "jacfwd": (jax.jacfwd, by_differences),
}
FUNCTIONS = criteria, forecasts, information, sums, integral, fit
PAIRS = [("grad", "vmap"), *(pair for pair in product(WAYS, WAYS) if pair != ("grad", "vmap"))]


@pytest.fixture(autouse=True, scope="module")
def unoptimised():
    """These cases test how transformations compose, and most of their time is compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@cache
def direct(f, t):
    return float(f(jnp.float64(t)))


@pytest.mark.parametrize(
    ("outer", "inner", "f"), cases([(*pair, f) for pair in PAIRS for f in FUNCTIONS], quick=3)
)
def test_a_pair_of_transformations(outer, inner, f):
    (first, first_plain), (second, second_plain) = WAYS[inner], WAYS[outer]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        with jax.debug_nans(True):
            want = second_plain(first_plain(lambda t: direct(f, t)))(0.7)
        got = second(first(f))(jnp.float64(0.7))
    assert got == pytest.approx(want, rel=1e-6)
