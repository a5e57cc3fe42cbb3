"""Monte Carlo, for models that have only a sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.scipy import stats
from oracle import close, logit, logit_data, logit_information

import fisherjax as fj

KEY = jax.random.key(0)
DIRICHLET = fj.Model(lambda a, y: stats.dirichlet.logpdf(y, a), sample=jax.random.dirichlet)
LOGIT = fj.Model(logit, sample=lambda key, b, x: jax.random.bernoulli(key, jax.nn.sigmoid(x @ b)))


def within_its_error(F, want):
    assert (np.abs(F.matrix - want) <= 4 * F.mc_error).all()
    assert (np.diag(F.mc_error) < 0.05 * np.diag(want)).all()


@pytest.mark.thorough
def test_a_dirichlet():
    a = np.array([0.5, 2, 3])
    F = fj.expected(DIRICHLET, a, key=KEY)
    within_its_error(F, np.diag(scipy.special.polygamma(1, a)) - scipy.special.polygamma(1, 5.5))
    assert "Monte Carlo error" in str(F)
    close((3 * F + F).mc_error, 4 * F.mc_error)


@pytest.mark.thorough
def test_the_stated_error_is_the_spread_over_keys(rng):
    (beta, _, X), weights = logit_data(10), rng.uniform(0, 3, 10)
    F = jax.vmap(lambda key: fj.expected(LOGIT, beta, X, weights=weights, key=key, draws=50))(
        jax.random.split(KEY, 400)
    )
    z = (F.matrix - logit_information(beta, X, weights)) / F.mc_error.mean(axis=0)
    np.testing.assert_allclose(z.std(axis=0), 1, atol=0.15)
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.2)


@pytest.mark.thorough
def test_many_rows_give_the_same_draws_directly_and_under_jit():
    beta, _, X = logit_data(30_000)
    F = fj.expected(LOGIT, beta, X, key=jax.random.PRNGKey(1))
    within_its_error(F, logit_information(beta, X))
    jitted = jax.jit(lambda key: fj.expected(LOGIT, beta, X, key=key))
    close(jitted(jax.random.PRNGKey(1)).matrix, F.matrix)


@pytest.mark.thorough
def test_a_time_series():
    def sample(key, phi):
        def step(y, noise):
            return (phi * y + noise,) * 2

        return jax.lax.scan(step, 0.0, jax.random.normal(key, (30,)))[1]

    model = fj.joint(lambda phi, y: stats.norm.logpdf(y[1:], phi * y[:-1]), sample)
    want = np.sum((1 - 0.36 ** np.arange(1, 30)) / (1 - 0.36))
    within_its_error(fj.expected(model, 0.6, key=KEY, draws=4000), np.array([[want]]))
    with pytest.raises(fj.ModelError, match="no weights"):
        fj.expected(model, 0.6, key=KEY, weights=np.ones(29))


@pytest.mark.thorough
def test_a_response_that_is_a_dict():
    c = np.array([0.3, 1.0])
    F = fj.expected(fj.Model(event, sample=censor), 2.0, c, key=KEY)
    within_its_error(F, np.array([[np.sum(1 - np.exp(-2 * c)) / 4]]))


@pytest.mark.thorough
def test_a_gradient_counts_the_change_in_the_draws():
    x = np.array([[2.0]])
    slope = jax.grad(lambda b: fj.expected(LOGIT, b, x, key=KEY).matrix[0, 0])(np.array([0.7]))
    p = scipy.special.expit(1.4)
    np.testing.assert_allclose(slope, 8 * p * (1 - p) * (1 - 2 * p), rtol=0.05)


REFUSED = {
    "mean zero": (
        fj.Model(lambda m, y: stats.norm.logpdf(y, m), sample=lambda k, m: jax.random.normal(k)),
        {},
    ),
    "support moves": (
        fj.Model(
            lambda m, y: stats.uniform.logpdf(y, m), sample=lambda k, m: m + jax.random.uniform(k)
        ),
        {},
    ),
    "not finite at some draws": (
        fj.Model(
            lambda s, y: stats.expon.logpdf(y, 0, s), sample=lambda k, s: jax.random.normal(k)
        ),
        {},
    ),
    "key must be": (fj.Model(lambda m, y: -m * y, sample=lambda k, m: m), {"key": 0}),
    "draws must be": (fj.Model(lambda m, y: -m * y, sample=lambda k, m: m), {"draws": 1e4}),
}


@pytest.mark.quick("mean zero", "support moves", "not finite at some draws")
@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause):
    model, options = REFUSED[cause]
    with pytest.raises(fj.ModelError, match=cause):
        fj.expected(model, 1.0, **{"key": KEY, **options})


def event(rate, y, end):
    return y["seen"] * jnp.log(rate) - rate * y["time"]


def censor(key, rate, end):
    time = jax.random.exponential(key) / rate
    return {"time": jnp.minimum(time, end), "seen": time < end}


UNFOLLOWED = {
    "censoring": fj.Model(event, sample=censor),
    "truncation": fj.Model(
        lambda m, y, lo: stats.norm.logpdf(y, m) - stats.norm.logsf(lo, m),
        sample=lambda key, m, lo: m + jax.random.truncated_normal(key, lo - m, np.inf),
    ),
    "a dropped term": fj.Model(
        lambda m, y, s: -(((y - m) / s) ** 2) / 2,
        sample=lambda key, m, s: m + s * jax.random.normal(key),
    ),
}


@pytest.mark.quick("censoring", "a dropped term")
@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_design_gradient_that_fixed_draws_cannot_give_is_nan(name):
    def information(x):
        return fj.expected(UNFOLLOWED[name], 2.0, x, key=KEY, draws=4000).matrix[0, 0]

    value, slope = jax.value_and_grad(information)(np.array([1.0]))
    assert value > 0
    assert np.isnan(slope).all()


@pytest.mark.thorough
def test_a_design_gradient():
    x = np.array([[2.0], [0.5]])
    slope = jax.grad(lambda x: fj.expected(LOGIT, [0.7], x, key=KEY).matrix[0, 0])(x)
    p = scipy.special.expit(0.7 * x)
    np.testing.assert_allclose(slope, p * (1 - p) * x * (2 + 0.7 * x * (1 - 2 * p)), rtol=0.05)


@pytest.mark.thorough
def test_infinite_information_is_refused_and_a_rare_outcome_is_not():
    def contaminated(width, **options):
        def loglik(w, y):
            return jnp.log((1 - w) * stats.norm.pdf(y) + w * stats.norm.pdf(y, 0, width))

        model = fj.Model(loglik, sample=lambda key, w: jax.random.normal(key))
        return fj.expected(model, 0.0, **options)

    for seed in range(4):
        with pytest.raises(fj.RegularityError, match="so heavy a tail"):
            contaminated(np.array(2.0), key=jax.random.key(seed))
    F = contaminated(np.array(1.1), key=jax.random.key(0))
    assert abs(F.matrix - ((1.21 * 0.79) ** -0.5 - 1)) < 4 * F.mc_error
    rare = fj.Model(lambda p, y: stats.bernoulli.logpmf(y, p), sample=jax.random.bernoulli)
    F = fj.expected(rare, 1e-3, key=jax.random.key(0))
    assert abs(F.matrix - 1001) < 4 * F.mc_error
