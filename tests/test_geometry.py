"""Volumes, distances and divergences, against closed forms and identities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import scipy.integrate
import scipy.stats
from jax.scipy import stats
from numpyro.infer import MCMC, NUTS
from oracle import close

import fisherjax as fj
from fisherjax import geometry, support

INF, PI = np.inf, np.pi
NORMAL = fj.gaussian(lambda t: t[0], sigma=lambda t: t[1])
COIN = fj.Model(lambda p, y: stats.bernoulli.logpmf(y, p), support.binary)
THREE = fj.Model(lambda p, y: jnp.log(jnp.append(p, 1 - p.sum())[y]), support.integers(0, 2))
LOGIT = fj.Model(lambda b, y, x: y * (x @ b) - jax.nn.softplus(x @ b), support.binary)
SCALE = fj.gaussian(lambda s: 0.0, sigma=lambda s: s)


@pytest.mark.thorough
def test_firths_estimate_adds_a_half_to_each_cell_of_a_separated_table():
    X, y = np.c_[np.ones(9), np.arange(9) > 3], 1 * (np.arange(9) > 3)
    result = fj.fit(LOGIT, np.zeros(2), y, X, prior=lambda b: geometry.jeffreys(LOGIT, b, X))
    close(np.cumsum(result.params), np.log([0.5 / 4.5, 5.5 / 0.5]), 1e-8)


@pytest.mark.thorough
def test_jeffreys_prior_in_a_numpyro_sampler():
    def seven_of_ten():
        p = numpyro.sample("p", numpyro.distributions.Uniform())
        numpyro.factor("jeffreys", geometry.jeffreys(COIN, p))
        numpyro.sample("y", numpyro.distributions.Binomial(10, p), obs=7)

    sampler = MCMC(NUTS(seven_of_ten), num_warmup=300, num_samples=8000, progress_bar=False)
    sampler.run(jax.random.key(0))
    assert np.mean(sampler.get_samples()["p"]) == pytest.approx(7.5 / 11, abs=0.007)  # not 8 / 12


@pytest.mark.thorough
def test_volumes_with_singular_and_infinite_ends():
    close(geometry.volume(COIN, 0, 1), PI, 1e-8)
    close(geometry.volume(LOGIT, [-INF], [INF], np.ones((1, 1))), PI, 1e-8)  # the same model
    close(geometry.volume(NORMAL, [0, 1], [2, INF]), 8**0.5, 1e-8)
    close(geometry.volume(SCALE, 1e-9, 1e9), 2**0.5 * np.log(1e18), 1e-8)
    close(geometry.volume(fj.gaussian(lambda t: (1 - t) ** 0.1, 1.0), 0, 1), 1, 1e-7)
    steep = fj.gaussian(lambda t: t + jnp.tanh((t - 0.42) / 1e-3), 1.0)
    close(geometry.volume(steep, 0, 1, key=jax.random.key(0)), 3, 1e-8)
    close(geometry.volume(steep, 1e9, 1e9 + 1), 1, 1e-8)
    regression = fj.gaussian(lambda t, x: x @ t[:5], sigma=lambda t, x: t[5])
    close(geometry.volume(regression, [0] * 5 + [1], [1] * 5 + [2], np.eye(5)), 10**0.5 * 31 / 160)


@pytest.mark.quick("model4-0-0.5-diverges")
@pytest.mark.parametrize(
    ("model", "lo", "hi", "message"),
    [
        (SCALE, 0, 1, "diverges.*goes to 0"),
        (SCALE, 1, INF, "diverges.*goes to inf"),
        (NORMAL, [0, 0], [1, 1], r"diverges.*theta\[1\]"),
        (NORMAL, [-INF, 1], [0, 2], r"diverges.*theta\[0\]"),
        (fj.gaussian(lambda t: jnp.log(-jnp.log(t)), 1.0), 0, 0.5, "diverges"),
        (COIN, 0, 1.5, "In the box, at theta = 1.0"),
        (fj.gaussian(jnp.prod, 1.0), [1, 1], [2, 2], "no volume"),
        (COIN, 1, 0, "below hi"),
        (
            fj.gaussian(lambda t: jnp.log(abs(t - 0.3)), 1.0),
            0,
            1,
            r"settle near theta = 0\.(3|2999)",
        ),
    ],
)
def test_a_volume_that_does_not_exist_is_refused(model, lo, hi, message):
    with pytest.raises(fj.FisherError, match=message):
        geometry.volume(model, lo, hi)


def test_the_description_length_of_a_multinomial_model():
    def loglik(p, y):
        return jnp.log(jnp.array([(1 - p["t"]) ** 2, 2 * p["t"] * (1 - p["t"]), p["t"] ** 2])[y])

    model, start = fj.Model(loglik, support.integers(0, 2)), {"t": 0.5, "held": 3.0}
    result = fj.fit(model, start, [0, 1, 2], weights=[12, 1, 17], fixed={"held": 3})
    close(geometry.description_length(result, {"t": 0}, {"t": 1}), 42.33141241268738, 1e-9)
    with pytest.raises(fj.ParameterError, match="must hold the estimate"):
        geometry.description_length(result, {"t": 0}, {"t": 0.5})


def test_mutual_information_under_three_priors():
    location = fj.gaussian(lambda mu: mu, sigma=1.0)
    found = geometry.mutual_information(location, lambda mu: -(mu**2) / 2, -INF, INF, weights=[10])
    close(found, np.log(10) / 2, 1e-8)
    found = geometry.mutual_information(
        COIN, lambda p: -jnp.log(p - p * p) / 2, 0, 1, weights=[100]
    )
    close(found, 2.028376445638773, 1e-8)
    close(geometry.mutual_information(COIN, lambda p: 0, 0, 1), 1 - np.log(2 * PI * np.e) / 2, 1e-8)


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(3))
def test_normal_distances_are_hyperbolic_in_any_parameters(seed):
    rng = np.random.default_rng(seed)
    (m, n), (s, t) = rng.normal(0, 4, 2), rng.lognormal(0, 1 + seed, 2)
    want = 2**0.5 * np.arccosh(1 + ((m - n) ** 2 / 2 + (s - t) ** 2) / (2 * s * t))
    close(geometry.distance(NORMAL, [m, s], [n, t]), want, 1e-7)
    bent = fj.gaussian(lambda u: u[0] + u[1] ** 2, sigma=lambda u: jnp.exp(u[1]))
    ends = ([mu - np.log(sigma) ** 2, np.log(sigma)] for mu, sigma in [(m, s), (n, t)])
    close(geometry.distance(bent, *ends), want, 1e-7)


def test_a_normal_geodesic_is_half_an_ellipse_at_even_speed():
    mu, sigma = np.transpose(geometry.geodesic(NORMAL, [-1, 1], [1, 1], points=9))
    close(mu**2 / 2 + sigma**2, np.full(9, 1.5), 1e-7)
    close(np.arctanh(mu / 3**0.5), np.linspace(-1, 1, 9) * np.arctanh(3**-0.5), 1e-6)


@pytest.mark.thorough
def test_discrete_distances_are_arcs():
    close([geometry.distance(COIN, *ends) for ends in [(1, 0), (0.3, 0.3)]], [PI, 0], 1e-8)
    close(geometry.distance(THREE, [0.2, 0.3], [0.6, 0.3]), 1.0311192173629504, 1e-8)
    with pytest.raises(fj.ModelError, match="On the line between"):
        geometry.distance(THREE, [0.2, 0.3], [0.9, 0.3])


@pytest.mark.thorough
def test_divergences_match_their_integrals():
    p, q = scipy.stats.norm(0, 1), scipy.stats.norm(1, 2)

    def shannon(y):
        mixed = (p.pdf(y) + q.pdf(y)) / 2
        return scipy.special.rel_entr([p.pdf(y), q.pdf(y)], mixed).mean()

    want = np.log(2) - 0.25, scipy.integrate.quad(shannon, -25, 25)[0]
    both = geometry.kl, geometry.jensen_shannon
    close([f(NORMAL, [0, 1], [1, 2]) for f in both], want, 1e-8)
    drawn = fj.Model(NORMAL.loglik, sample=NORMAL.sample)
    close(
        [f(drawn, [0, 1], [1, 2], key=jax.random.key(0), draws=200_000) for f in both], want, 0.01
    )
    q = scipy.stats.norm(5, 1)  # as far as a shift of (3, 4)
    shifted = geometry.jensen_shannon(fj.gaussian(lambda mu: mu, 1.0), [0, 0], [3, 4])
    close(shifted, scipy.integrate.quad(shannon, -25, 25)[0], 1e-8)
    with pytest.raises(fj.RegularityError, match="mass"):
        geometry.kl(fj.Model(lambda p, y: jnp.log(p[y]), support.binary), [0.5, 0.5], [0.5, 0.7])
    assert geometry.kl(COIN, 0.5, 0.0) == INF
    close([geometry.kl(COIN, 0.0, 0.5), geometry.jensen_shannon(COIN, 0.0, 1.0)], [np.log(2)] * 2)


@pytest.mark.thorough
def test_rows_have_their_own_draws_and_may_be_masked():
    rows = fj.gaussian(lambda t, x: t[0], sigma=lambda t, x: t[1] * x)
    drawn, key = fj.Model(rows.loglik, sample=rows.sample), jax.random.key(2)
    close(geometry.kl(drawn, [0, 1], [0.05, 1], np.ones(400), key=key, draws=2000), 0.5, 0.15)
    masked = geometry.jensen_shannon(rows, [0, 1], [1, 2], [1, INF])
    close(masked, geometry.jensen_shannon(rows, [0, 1], [1, 2], [1.0, 1.0]) / 2)


@pytest.mark.quick("model3-None-jensen_shannon-0.25")
@pytest.mark.parametrize(
    ("model", "x", "divergence", "share"),
    [
        (LOGIT, np.array([[1, 0.5], [1, -2]]), geometry.kl, 1),
        (THREE, None, geometry.jensen_shannon, 1 / 4),
        (fj.gaussian(jnp.sin, cov=lambda t: jnp.diag(t) + 1), None, geometry.kl, 1),
        (fj.gaussian(jnp.sin, sigma=0.5), None, geometry.jensen_shannon, 1 / 4),
        (fj.Model(lambda t, y: stats.laplace.logpdf(y, *t), support.real), None, geometry.kl, 1),
    ],
)
def test_the_hessian_of_a_divergence_is_the_information(model, x, divergence, share):
    a = np.array([0.2, 0.3])
    hessian = jax.jit(jax.hessian(lambda b: divergence(model, a, b, x)))(a)
    close(hessian, share * fj.expected(model, a, x).matrix, 1e-7)


def test_the_normal_has_the_least_location_information_for_its_variance():
    def loglik(mu, y, power):
        """The generalised normal, with a variance of 1."""
        first, third = jax.scipy.special.gammaln(jnp.array([1, 3]) / power)
        width = jnp.exp((first - third) / 2)
        return jnp.log(power / 2 / width) - first - abs((y - mu) / width) ** power

    model = fj.Model(loglik, support.real)
    found = [fj.expected(model, 0.0, [power]).matrix[0, 0] for power in (1.5, 1.9, 2.0, 2.1, 4.0)]
    assert np.argmin(found) == 2 and float(found[2]) == pytest.approx(1, rel=1e-8)


@pytest.mark.thorough
def test_a_path_goes_on_where_small_counts_end():
    """The first terms of the sum reach a mean of 9, and not one of 900."""

    def loglik(p, y):
        return stats.poisson.logpmf(jnp.abs(y), p)  # whose score is not seen to be affine

    close(geometry.distance(fj.Model(loglik, support.counts), 9.0, 900.0), 2 * (30 - 3), 1e-7)
