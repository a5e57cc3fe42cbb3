"""What a fit returns is a maximum in the domain, from flat starts, saddles and bounds too."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import special, stats
from oracle import cases, close, distrax, least_squares

import fisherjax as fj

N = stats.norm.logpdf
X, NOISE = np.linspace(0, 10, 200), np.random.default_rng(0).normal(size=200)
CLUSTERS = NOISE + 4 * (np.arange(200) >= 120)
STEP = np.where(X > 7, 3, 1) + 0.3 * NOISE


def best(total, start):
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 9999}
    return scipy.optimize.minimize(
        lambda p: -total(p), start, method="Nelder-Mead", options=options
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mean", "culprit"),
    cases(
        [
            (lambda p, x: jnp.where(x > p[2], p[1], p[0]), 2),
            (lambda p, x: p[0] + p[1] * (x > p[2]) * (x - p[2] + 9), 2),
            (lambda p, x: p[0] + p[1] * (x > jnp.round(p[2])), 2),
            (lambda p, x: p[0] + p[1] * jnp.tanh(x - jax.lax.stop_gradient(p[2])), 2),
            (lambda p, x: p[:2][jnp.searchsorted(p[2:], x)], 2),
            (lambda p, x: p[0] + p[1] * jnp.heaviside(x - p[2], 0), 2),
        ],
        quick=4,
    ),
)
def test_a_parameter_that_changes_the_value_without_a_derivative(mean, culprit):
    for place in 5.0, 7.01, -3.0:
        with pytest.raises(fj.FitError, match=rf"changes with theta\[{culprit}\],.*no derivative"):
            fj.fit(fj.gaussian(mean, 0.3), [0, 1, place], STEP, X)


@pytest.mark.thorough
def test_a_change_point_that_is_fixed_or_traced():
    model = fj.gaussian(lambda p, x: jnp.where(x > p[2], p[1], p[0]), 0.3)
    result = fj.fit(model, [0, 1, 5.0], STEP, X, fixed={"theta[2]": 7})
    close(result.stderr()[:2], 0.3 / np.sqrt([140, 60]))
    assert not jax.jit(lambda y: fj.fit(model, [0, 1, 5.0], y, X).converged)(STEP)


@pytest.mark.parametrize(
    "floor", cases([jnp.maximum, lambda s, least: jax.nn.relu(s) + least, jnp.clip], quick=1)
)
def test_a_start_under_a_floor(floor):
    beta, sigma = least_squares(2 * X + NOISE, np.c_[X**0, X])
    for start in 0.0, -50.0:
        result = fj.fit(
            lambda p, y, x: N(y, p[0] + p[1] * x, floor(p[2], 1e-6)),
            [0, 0, start],
            2 * X + NOISE,
            X,
        )
        np.testing.assert_allclose(result.params, [*beta, sigma], rtol=1e-5)
        close(result.stderr()[2], sigma / 20, 1e-6)


@pytest.mark.thorough
def test_a_start_in_a_narrow_special_case():
    def gev(p, y):
        t = 1 + p[2] * (z := (y - p[0]) / p[1])
        general = -(1 + 1 / p[2]) * jnp.log(t) - t ** (-1 / p[2])
        return jnp.where(abs(p[2]) < 1e-8, -z - jnp.exp(-z), general) - jnp.log(p[1])

    y = scipy.stats.genextreme.rvs(-0.2, size=500, random_state=1)
    want = best(lambda p: scipy.stats.genextreme.logpdf(y, -p[2], p[0], p[1]).sum(), [0, 1, 0.2])
    close(fj.fit(gev, [0, 1, 0.0], y).params, want.x, 1e-6)


def mixture(p, y):
    parts = N(y, p[1:3], jnp.exp(p[3])) + jax.nn.log_sigmoid(jnp.array([p[0], -p[0]]))
    return jnp.logaddexp(*parts)


@pytest.mark.thorough
def test_a_mixture_from_its_saddle_and_from_zeros():
    def total(p):
        parts = scipy.stats.norm.pdf(CLUSTERS[:, None], p[1:3], np.exp(p[3]))
        return np.log(parts @ scipy.special.expit([p[0], -p[0]])).sum()

    starts = np.array([[0, CLUSTERS.mean(), CLUSTERS.mean(), 0], [0, 0, 0, 0], [1, 1, 1, 1]])
    want = np.full(3, -best(total, [0.4, 0, 4, 0]).fun)
    close([fj.fit(mixture, start, CLUSTERS).loglik for start in starts], want)
    close(jax.vmap(lambda start: fj.fit(mixture, start, CLUSTERS).loglik)(starts), want)


def test_a_deviation_that_starts_on_its_bound():
    y, v = np.array([[0.9, -0.3, 0.5, 1.4, 0.1, -0.6], [0.05, 0.1, 0.08, 0.2, 0.04, 0.1]])
    want = best(lambda p: scipy.stats.norm.logpdf(y, p[0], np.sqrt(v + p[1] ** 2)).sum(), [0, 1])
    for bounds in None, {"theta[1]": (0, None)}, {"theta[1]": (None, 0)}:
        result = fj.fit(
            lambda p, y, v: N(y, p[0], jnp.sqrt(v + p[1] ** 2)), [0, 0], y, v, bounds=bounds
        )
        close(abs(result.params), abs(want.x), 1e-7)
    result = fj.fit(lambda p, y: N(y, *p), [0, 0], y, bounds={"theta[1]": (0, None)})
    close(result.params, [y.mean(), y.std()], 1e-9)


@pytest.mark.quick("10000.0")
@pytest.mark.parametrize("height", [1e2, 1e4, 1e8])
def test_a_penalty_wall(height):
    result = fj.fit(
        lambda m, y: -((y - m) ** 2) / 2,
        *(1.0, np.array([-0.5, -0.1])),
        prior=lambda m: -height * jnp.minimum(m, 0) ** 2,
    )
    close(result.params, -0.6 / (2 + 2 * height), 1e-6)
    close(result.stderr(), (2 + 2 * height) ** -0.5, 1e-6)


@pytest.mark.quick("<lambda>0")
@pytest.mark.parametrize(
    "shares",
    cases([lambda w: w / w.sum(), lambda w: w**2 / (w @ w), lambda w: abs(w) / abs(w).sum()], 2),
)
def test_errors_along_a_ridge_without_a_scale(shares):
    y, q = np.repeat([0, 1, 2], [2, 7, 1]), np.array([0.2, 0.7, 0.1])
    for start in np.ones(3), np.array([3, 0.2, 9]):
        with pytest.warns(fj.SingularWarning, match="cannot determine"):
            result = fj.fit(lambda w, y: jnp.log(shares(w)[y]), start, y)
        close(result.derived(shares).stderr(), np.sqrt(q * (1 - q) / 10), 1e-8)


def test_a_redundant_parameter_that_starts_on_its_bound_is_not_taken_as_known():
    with pytest.warns(fj.SingularWarning):
        result = fj.fit(lambda p, y: N(y, p.sum()), [0, 9], NOISE, bounds={"theta[0]": (0, None)})
    assert np.isinf(result.to_pandas()["stderr"]).all()


def test_a_level_without_rows_is_flat_and_stays_at_its_start():
    with pytest.warns(fj.SingularWarning, match=r"theta\[1\]\), \(theta\[3\]"):
        result = fj.fit(lambda a, y, g: N(y, a[g]), np.full(4, 0.3), NOISE, np.arange(200) % 2 * 2)
    assert result.params[1::2].tolist() == [0.3, 0.3] and result.diverged == []
    close(result.to_pandas()["stderr"][::2], [0.1, 0.1])


def test_a_maximum_without_curvature_is_not_called_flat():
    with pytest.raises(fj.FitError, match=r"no curvature along a direction of theta\[1\]"):
        fj.fit(lambda p, y: N(y, p[0]) - p[1] ** 4, [0.0, 1.0], NOISE)


SIGNAL, COUNTS = np.array([[0.2, 1, 3, 4], [20, 10, 3, 0.5]]).T, np.array([19, 8, 2, 0])
POISSONS = [
    stats.poisson.logpmf,
    lambda n, mean: special.xlogy(n, mean) - mean,
    lambda n, mean: dist.Poisson(mean).log_prob(n),
    lambda n, mean: jnp.where(n > 0, n * jnp.log(mean), 0) - mean,
    lambda n, mean: jax.lax.scan(lambda c, _: (stats.poisson.logpmf(n, mean), c), 0.0, length=1)[0],
]


@pytest.mark.quick("<lambda>2")
@pytest.mark.parametrize("density", POISSONS)
def test_an_empty_bin_rewards_no_negative_mean(density):
    with pytest.raises(fj.FitError, match="edge") as error:
        fj.fit(lambda mu, n, x: density(n, mu * x[0] + x[1]), 1.0, COUNTS, SIGNAL)
    close(error.value.params, -0.125, 1e-6)


def test_no_information_at_a_negative_mean():
    with pytest.raises(fj.ModelError, match=r"row 3.*Poisson mean"):
        fj.observed(
            lambda mu, n, x: stats.poisson.logpmf(n, mu * x[0] + x[1]), -0.7, COUNTS, SIGNAL
        )


BERNOULLIS = [
    stats.bernoulli.logpmf,
    lambda y, p: dist.Bernoulli(p, validate_args=False).log_prob(y),
    lambda y, p: distrax.Bernoulli(probs=p).log_prob(y),
    lambda y, p: stats.binom.logpmf(y, 1, p),
    lambda y, p: dist.Categorical(jnp.stack([1 - p, p])).log_prob(y),
    lambda y, p: distrax.Categorical(probs=jnp.stack([1 - p, p])).log_prob(y),
    lambda y, p: jnp.where(y == 1, jnp.log(p), jnp.log1p(-p)),
    lambda y, p: jnp.log(jnp.stack([1 - p, p]))[y],
]


@pytest.mark.thorough
@pytest.mark.distrax
@pytest.mark.parametrize("density", cases(BERNOULLIS, quick=3))
def test_a_log_binomial_stays_below_one(density):
    y = (np.random.default_rng(0).random(200) < np.exp(-2 + 0.3 * X)).astype(int)
    with pytest.raises(fj.FitError, match="edge") as error:
        fj.fit(lambda b, y, x: density(y, jnp.exp(b[0] + b[1] * x)), [-1.0, 0.0], y, X)
    # On the edge, the probability at x = 10 is 1.
    want = best(lambda b: scipy.stats.bernoulli.logpmf(y, np.exp(b * (X - 10))).sum(), [0.1]).x[0]
    close(error.value.params, [-10 * want, want], 1e-3)


@pytest.mark.thorough
def test_numpyro_keeps_its_own_constraints():
    y = np.random.default_rng(0).binomial(4, 0.4, 100)
    model = fj.from_distribution(lambda p: dist.ZeroInflatedPoisson(p[0], p[1]))
    with pytest.raises(fj.FitError, match="edge"):
        fj.fit(model, [0.3, 1.0], y)
    result = fj.fit(model, [0.3, 1.0], y, bounds={"theta[0]": (0, 1)})
    close(result.params, [0, y.mean()], 1e-8)


@pytest.mark.thorough
def test_a_search_that_meets_an_edge_goes_on_along_it():
    def fit(start, y, x):
        return fj.fit(lambda b, y, x: stats.poisson.logpmf(y, x @ b), start, y, x).params

    rng = np.random.default_rng(3)
    x = np.c_[np.ones(300), rng.integers(0, 2, (300, 3))]
    y = rng.poisson(x @ [0.15, 4, 0.3, 2])
    want = best(
        lambda b: np.nan_to_num(scipy.stats.poisson.logpmf(y, x @ b).sum(), nan=-1e9), np.ones(4)
    )
    starts = 10 ** rng.uniform(-2, 2, (40, 4))
    close([fit(start, y, x) for start in starts], [want.x] * 40, 1e-6)
    close(jax.vmap(fit, (0, None, None))(starts, y, x), [want.x] * 40, 1e-6)
