"""Expected information from a log-density and its support, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from jax.scipy import special, stats
from oracle import alike, by_quadrature, by_summation, close, logit, logit_data, logit_information

import fisherjax as fj
from fisherjax.support import (
    binary,
    counts,
    finite,
    independent,
    integers,
    interval,
    positive,
    real,
    union,
)


def psi1(v):
    return scipy.special.polygamma(1, v)


def student(_, s, v):
    own = (psi1(v / 2) - psi1((v + 1) / 2)) / 4 - (v + 5) / (2 * v * (v + 1) * (v + 3))
    cross = -2 / (s * (v + 1) * (v + 3))
    return [[(v + 1) / (v + 3) / s**2, 0, 0], [0, 2 * v / (v + 3) / s**2, cross], [0, cross, own]]


def weibull(k, s):
    g = 1 - np.euler_gamma
    return [[(g**2 + np.pi**2 / 6) / k**2, -g / s], [-g / s, (k / s) ** 2]]


def von_mises(_, k):
    A = scipy.special.i1e(k) / scipy.special.i0e(k)
    return np.diag([k * A, 1 - A / k - A**2])


PLACES = [(0.5, 2.0), (5e5, 2.0), (0.5, 2e6), (0.5, 2e-6), (-5e5, 2e-6), (5e-7, 2e-6)]
# The log-density, its support, its information, and where to compare.
FAMILIES = {
    "normal": (
        lambda t, y: stats.norm.logpdf(y, *t),
        real,
        lambda m, s: np.diag([1, 2]) / s**2,
        PLACES,
    ),
    "cauchy": (
        lambda t, y: stats.cauchy.logpdf(y, *t),
        real,
        lambda m, s: np.eye(2) / (2 * s**2),
        PLACES,
    ),
    "laplace": (
        lambda t, y: stats.laplace.logpdf(y, *t),
        real,
        lambda m, s: np.eye(2) / s**2,
        PLACES,
    ),
    "student": (
        lambda t, y: stats.t.logpdf(y, t[2], t[0], t[1]),
        real,
        student,
        [(0.5, 2, 3), (5e5, 2e-6, 3), (0, 2e6, 0.5), (0, 1, 50)],
    ),
    "gamma": (
        lambda t, y: stats.gamma.logpdf(y, t[0], scale=1 / t[1]),
        positive,
        lambda a, b: [[psi1(a), -1 / b], [-1 / b, a / b**2]],
        [(0.3, 2), (0.3, 2e6), (0.3, 2e-6), (0.05, 1), (1e4, 1)],
    ),
    "beta": (
        lambda t, y: stats.beta.logpdf(y, *t),
        interval(0, 1),
        lambda a, b: np.diag(psi1([a, b])) - psi1(a + b),
        [(0.5, 0.5), (2, 2), (0.2, 30), (900, 400)],
    ),
    "weibull": (
        lambda t, y: jnp.log(t[0] / t[1]) + (t[0] - 1) * jnp.log(y / t[1]) - (y / t[1]) ** t[0],
        positive,
        weibull,
        [(1.5, 2), (1.5, 2e6), (0.5, 2e-6), (40, 1)],
    ),
    "lognormal": (
        lambda t, y: stats.norm.logpdf(jnp.log(y), *t) - jnp.log(y),
        positive,
        lambda m, s: np.diag([1, 2]) / s**2,
        [(0, 1), (14, 0.01), (-14, 5)],
    ),
    "von mises": (
        lambda t, y: t[1] * jnp.cos(y - t[0]) - jnp.log(2 * np.pi * special.i0(t[1])),
        interval(-np.pi, np.pi),
        von_mises,
        [(0.7, 2.5), (3.1, 200)],
    ),
    "poisson": (
        lambda t, y: stats.poisson.logpmf(y, t[0]),
        counts,
        lambda rate: 1 / rate,
        [(1e-9,), (1e-3,), (4,), (600,), (1e6,)],
    ),
    "geometric": (
        lambda t, y: y * jnp.log1p(-t[0]) + jnp.log(t[0]),
        counts,
        lambda p: 1 / (p**2 * (1 - p)),
        [(0.5,), (1e-6,)],
    ),
    "binomial": (
        lambda t, y: stats.binom.logpmf(y, 5000, t[0]),
        integers(0, 5000),
        lambda p: 5000 / (p * (1 - p)),
        [(0.5,), (0.9999,)],
    ),
    "bernoulli": (
        lambda t, y: stats.bernoulli.logpmf(y, t[0]),
        binary,
        lambda p: 1 / (p * (1 - p)),
        [(0.3,), (1e-12,)],
    ),
    "categorical": (
        lambda t, y: jnp.log(jnp.append(t, 1 - t.sum())[y]),
        integers(0, 2),
        lambda a, b: np.diag([1 / a, 1 / b]) + 1 / (1 - a - b),
        [(0.2, 0.3)],
    ),
    "spin": (
        lambda t, y: y * t[0] - jnp.log(2 * jnp.cosh(t[0])),
        finite([-1, 1]),
        lambda h: np.cosh(h) ** -2,
        [(0.4,)],
    ),
}


@pytest.mark.quick("spin")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_at_any_location_and_scale(name):
    loglik, support, information, places = FAMILIES[name]
    for theta in places:
        alike(fj.expected(fj.Model(loglik, support), np.array(theta, float)), information(*theta))


@pytest.mark.thorough
@pytest.mark.parametrize("component", [stats.norm, stats.laplace, stats.logistic])
def test_a_mixture_with_distant_modes(component):
    def loglik(t, y):
        return special.logsumexp(
            jnp.log(jnp.array([t[0], 1 - t[0]])) + component.logpdf(y, t[1:3], t[3])
        )

    model = fj.Model(loglik, real)
    for gap in (2, 50, 1000):
        theta = np.array([0.3, 1, 1 + gap, 1.0])
        edges = [-np.inf, -40, 1, 1 + gap / 2, 1 + gap, 42 + gap, np.inf]
        alike(fj.expected(model, theta), by_quadrature(loglik, theta, *edges))


@pytest.mark.thorough
def test_counts_with_two_distant_modes():
    def loglik(t, y):
        return special.logsumexp(stats.poisson.logpmf(y, t)) - np.log(2)

    alike(fj.expected(fj.Model(loglik, counts), [2.0, 9000.0]), np.diag([1 / 4, 1 / 18000]))


@pytest.mark.thorough
def test_a_negative_binomial_written_with_betaln():
    def loglik(t, y):
        r, p = t
        return r * jnp.log(p) + y * jnp.log1p(-p) - special.betaln(r, y + 1) - jnp.log(r + y)

    def twin(t, y):
        return stats.nbinom.logpmf(y, *t)

    theta = [9.0, 0.2]
    alike(fj.expected(fj.Model(loglik, counts), theta), by_summation(twin, theta, np.arange(900.0)))


@pytest.mark.thorough
def test_censoring_at_a_time_that_differs_by_row():
    def loglik(rate, y, c):
        return jnp.where(y < c, jnp.log(rate) - rate * y, -rate * c)

    model, c = fj.Model(loglik, lambda c: union(interval(0, c), finite([c]))), np.array([0.1, 1, 9])
    alike(fj.expected(model, 2.0, c), np.sum(1 - np.exp(-2 * c)) / 4)


@pytest.mark.thorough
def test_a_tobit():
    def loglik(t, y):
        return jnp.where(y > 0, stats.norm.logpdf(y, *t), stats.norm.logcdf(0, *t))

    theta = [0.4, 1.5]
    want = by_quadrature(loglik, theta, 0, 40) + by_summation(loglik, theta, np.zeros(1))
    alike(fj.expected(fj.Model(loglik, union(finite([0]), positive)), theta), want)


@pytest.mark.thorough
def test_binomial_trials_from_a_data_frame():
    frame = pd.DataFrame({"n": [1, 7, 300], "dose": [0.0, 1.0, 2.0], "note": ["a", None, "c"]})

    def loglik(p, y, x):
        return stats.binom.logpmf(y, x["n"], jax.nn.sigmoid(p["a"] + p["b"] * x["dose"]))

    F = fj.expected(fj.Model(loglik, lambda x: integers(0, x["n"])), {"a": -1, "b": 0.7}, frame)
    X = np.column_stack([np.ones(3), frame["dose"]])
    alike(F, logit_information(np.array([-1, 0.7]), X, frame["n"].to_numpy()))
    assert F.names == ["a", "b"]
    assert F.mc_error is None


@pytest.mark.thorough
@pytest.mark.parametrize("n", [1, 40, 30_000])
def test_regressions_with_weights(n, rng):
    beta, _, X = logit_data(n)
    weights = rng.uniform(0.5, 2, n)
    F = fj.expected(fj.Model(logit, binary), beta, X, weights=weights)
    alike(F, logit_information(beta, X, weights), 1e-12)
    poisson = fj.Model(lambda b, y, x: stats.poisson.logpmf(y, jnp.exp(x @ b + 3)), counts)
    alike(fj.expected(poisson, beta, X), (X.T * np.exp(X @ beta + 3)) @ X)


@pytest.mark.thorough
def test_a_regression_whose_shape_differs_by_row(rng):
    X, beta = rng.normal(size=(50, 3)), np.array([1, 0.5, -0.3])
    model = fj.Model(lambda b, y, x: stats.gamma.logpdf(y, jnp.exp(x @ b)), positive)
    a = np.exp(X @ beta)
    alike(fj.expected(model, beta, X), (X.T * a**2 * psi1(a)) @ X)


@pytest.mark.thorough
def test_group_effects_and_a_row_of_no_weight(rng):
    group, dose = rng.integers(0, 6, 60), rng.normal(size=60)
    X = np.column_stack([np.eye(6)[group], dose])
    theta, weights = rng.normal(size=7) / 3, np.append(0, np.ones(59))
    group[0], dose[0] = 99, np.nan
    model = fj.Model(
        lambda t, y, x: stats.poisson.logpmf(y, jnp.exp(t[:6][x[0]] + t[6] * x[1])), counts
    )
    F = fj.expected(model, theta, (group, dose), weights=weights)
    alike(F, (X.T * weights * np.exp(X @ theta)) @ X)
    with pytest.raises(fj.DataError, match="row 0"):
        fj.expected(model, theta, (group, dose))


def test_a_softmax_has_a_null_direction(rng):
    X, B = rng.normal(size=(30, 2)), rng.normal(size=(2, 3))
    F = fj.expected(fj.Model(lambda B, y, x: jax.nn.log_softmax(x @ B)[y], integers(0, 2)), B, X)
    P = scipy.special.softmax(X @ B, axis=1)
    W = P[:, :, None] * (np.eye(3) - P[:, None])
    alike(F, np.einsum("na,nb,nij->aibj", X, X, W).reshape(6, 6))
    assert len(F.degeneracies()) == 2


def test_a_parameter_that_cancels_out_has_no_information():
    def loglik(t, y, x):
        return jax.nn.log_softmax(t["b"] * x * jnp.arange(3.0) + t["c"])[y]

    F = fj.expected(fj.Model(loglik, integers(0, 2)), {"b": 0.3, "c": 0.7}, np.linspace(-1, 2, 9))
    assert F.degeneracies() == [{"c": 1.0}]


@pytest.mark.thorough
def test_an_image_of_counts():
    u, v = np.meshgrid(np.arange(12.0), np.arange(9.0))

    def mean(t, exposure):
        return exposure * (t[0] + t[1] * jnp.exp(-((u - t[2]) ** 2 + (v - 4) ** 2) / 4))

    model = fj.Model(lambda t, y, x: stats.poisson.logpmf(y, mean(t, x)), independent(counts))
    theta, exposures = jnp.array([0.5, 80, 5.3]), np.array([1.0, 30.0])
    J, rate = jax.jacfwd(mean)(theta, 1.0).reshape(-1, 3), mean(theta, 1.0).ravel()
    alike(fj.expected(model, theta, exposures), 31 * (J.T / rate) @ J)
    images = np.round([mean(theta, x) for x in exposures])
    alike(fj.observed(model, theta, images, exposures), 31 * (J.T / rate) @ J, 0.2)


@pytest.mark.thorough
def test_independent_entries_that_are_mixtures():
    def one(t, y, centre):
        means = jnp.stack([centre * t[0], centre + t[1]], axis=-1)
        return special.logsumexp(stats.norm.logpdf(y[..., None], means), axis=-1) - np.log(2)

    centres, theta = np.array([1.0, 2.0, 4.0]), [0.5, 1.5]
    F = fj.expected(fj.Model(lambda t, y: one(t, y, centres), independent(real)), theta)
    alike(F, sum(by_quadrature(lambda t, y, c=c: one(t, y, c), theta, -40, 40) for c in centres))


def test_a_dropped_constant_is_allowed_on_request():
    def loglik(t, y):
        return 700 - jnp.log(t[1]) - ((y - t[0]) / t[1]) ** 2 / 2

    alike(fj.expected(fj.Model(loglik, real, normalized=False), [3.0, 2.0]), np.diag([0.25, 0.5]))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["student", "geometric"])
def test_single_precision(name):
    loglik, support, information, (theta, *_) = FAMILIES[name]
    F = fj.expected(fj.Model(loglik, support), np.array(theta), dtype=jnp.float32)
    assert F.matrix.dtype == np.float32
    alike(F, information(*theta), 1e-3)


@pytest.mark.thorough
def test_a_bad_item_of_a_batch_spoils_only_itself():
    loglik, support, information, _ = FAMILIES["gamma"]
    thetas = np.array([[0.3, 2], [-1, 2], [5, 0.1]])
    F = jax.jit(jax.vmap(lambda t: fj.expected(fj.Model(loglik, support), t)))(thetas)
    assert np.isnan(F.matrix[1]).all()
    for i in (0, 2):
        alike(F.matrix[i], information(*thetas[i]))


@pytest.mark.thorough
def test_a_repeated_call_does_not_compile(compilations):
    def call(c):
        model = fj.Model(
            lambda rate, y, c: jnp.where(y < c, jnp.log(rate) - rate * y, -rate * c),
            lambda c: union(interval(0, c), finite([c])),
        )
        return fj.expected(model, c[0], c)

    call(np.array([1.0, 2.0]))
    compilations.clear()
    call(np.array([3.0, 4.0]))
    assert not compilations


@pytest.mark.thorough
def test_what_does_not_depend_on_y_runs_as_often_as_for_a_gaussian():
    calls = []

    @jax.custom_jvp
    def solve(t):
        return jnp.sum(t**2)

    @solve.defjvp
    def solve_jvp(primals, tangents):
        (t,), (dt,) = primals, tangents
        jax.debug.callback(lambda _: calls.append(1), t)
        return solve(t), 2 * t @ dt

    def count(model):
        calls.clear()
        fj.expected(model, np.arange(1.0, 11), np.array([0.5, 1, 2]))
        jax.effects_barrier()
        return len(calls)

    closed = count(fj.gaussian(lambda t, x: solve(t * x), 1.0))
    assert 0 < count(fj.Model(lambda t, y, x: stats.t.logpdf(y, 4, solve(t * x)), real)) <= closed


@pytest.mark.thorough
def test_a_normal_that_is_truncated_to_a_fixed_interval():
    model = fj.Model(
        lambda m, y: stats.truncnorm.logpdf(y, -m, 3 - m, m), fj.support.interval(0, 3)
    )
    close(fj.expected(model, 0.5).matrix, [[scipy.stats.truncnorm.var(-0.5, 2.5)]], 1e-7)


@pytest.mark.thorough
def test_independent_entries_with_a_look_up_and_in_base_two():
    def loglik(means, y):
        return stats.norm.logpdf(jnp.log2(y), means[np.array([1, 0, 1])]) - jnp.log(y * np.log(2))

    model = fj.Model(loglik, fj.support.independent(fj.support.positive))
    close(fj.expected(model, [0.5, 2.0]).matrix, np.diag([1, 2]), 1e-7)
    counts = fj.support.independent(fj.support.counts)
    model = fj.Model(lambda means, y, g: stats.poisson.logpmf(y, means[g]), counts)
    close(fj.expected(model, [3.0, 4.0], [[1, 0, 1]]).matrix, np.diag([1 / 3, 2 / 4]), 1e-7)


@pytest.mark.quick("<lambda>3")
@pytest.mark.parametrize(
    "terms",
    [
        lambda logits, y: -optax.softmax_cross_entropy_with_integer_labels(logits, y),
        lambda logits, y: jax.nn.log_softmax(logits)[jnp.arange(2), y],
        lambda logits, y: jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1)[:, 0],
        jax.vmap(lambda logits, y: jax.nn.log_softmax(logits)[y]),
        lambda logits, y: (jax.nn.one_hot(y.astype(int), 3) * jax.nn.log_softmax(logits)).sum(-1),
    ],
)
def test_independent_labels(terms, rng):
    logits = rng.normal(size=(2, 3))
    want = scipy.linalg.block_diag(*(np.diag(q) - np.outer(q, q) for q in jax.nn.softmax(logits)))
    model = fj.Model(terms, fj.support.independent(fj.support.integers(0, 2)))
    close(fj.expected(model, logits).matrix, want, 1e-9)
