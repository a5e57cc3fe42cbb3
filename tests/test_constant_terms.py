"""A 0 or an inf in the data makes a term constant. The right answer leaves it out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import close

import fisherjax as fj

P = np.array([1.3, 0.7, 2.0])
DOSE = np.array([0, 0.5, 1, 0, 4.0])
thorough = pytest.mark.thorough

# Each is a share between 0 and 1 that is 0 at dose 0, or a distance that is.
RESPONSES = {
    "ratio": lambda p, d: 1 - 1 / (1 + (d / p[0]) ** p[1]),
    "inverse ratio": lambda p, d: 1 / (1 + (p[0] / d) ** p[1]),
    "powers": lambda p, d: d ** p[1] / (d ** p[1] + p[0] ** p[1]),
    "logs": lambda p, d: jax.nn.sigmoid(p[1] * (jnp.log(d) - jnp.log(p[0]))),
    "log of a ratio": lambda p, d: 1 / (1 + jnp.exp(-p[1] * jnp.log(d / p[0]))),
    "base ten": lambda p, d: 1 / (1 + 10 ** ((p[0] - jnp.log10(d)) * p[1])),
    "probit": lambda p, d: stats.norm.cdf((jnp.log2(d) - p[0]) / p[1]),
    "exponentiated": lambda p, d: (1 - jnp.exp(-d / p[0])) ** p[1],
    "root": lambda p, d: jnp.sqrt(p[0] * d) + jnp.cbrt(p[1] * d),
    "norm": lambda p, d: jnp.linalg.norm(jnp.stack([d, 2 * d]) / p[:2]),
    "product": lambda p, d: (jnp.stack([d, d**2]) @ p[:2]) ** 0.3,
    "design matrix": lambda p, d: jax.nn.sigmoid(jnp.stack([d**0, jnp.log(d), d]) @ p),
    "gamma": lambda p, d: stats.gamma.pdf(d, 2.5, scale=p[0]) + stats.gamma.pdf(d, 1 + p[1]),
    "onset": lambda p, d: jnp.maximum(d - p[1] / 2, 0) ** 0.6 + jax.nn.relu(d - p[0] / 3) ** p[1],
    "branch": lambda p, d: jax.lax.cond(d < 2, lambda: (d / p[0]) ** p[1], lambda: p[0] * d),
    "loop": lambda p, d: jax.lax.scan(lambda c, t: (c + (t * p[0]) ** p[1], 0), 0.0, d * P)[0],
}


def test_a_held_term_in_independent_entries():
    def weibull(scale, y, _):
        z = jnp.where(y > 0, y / scale, 0)
        return jnp.log(1.5 / scale) + 0.5 * jnp.log(z) - z**1.5

    model = fj.Model(weibull, fj.support.independent(fj.support.positive))
    close(fj.expected(model, P, np.zeros(1)).matrix, np.diag((1.5 / P) ** 2), 1e-7)


@pytest.mark.quick("ratio", "onset", "loop")
@pytest.mark.parametrize("name", RESPONSES)
def test_a_dose_of_zero(name):
    share, y = RESPONSES[name], np.array([0.3, 1, 2, -0.2, 1.5])

    def loglik(p, y, d):
        return -((y - p[2] * (1 + share(p, d))) ** 2)

    def by_hand(p):
        treated = jax.vmap(loglik, (None, 0, 0))(p, y[DOSE > 0], DOSE[DOSE > 0])
        return treated.sum() - ((y[DOSE == 0] - p[2]) ** 2).sum()

    close(fj.observed(loglik, P, y, DOSE).matrix, -jax.jit(jax.hessian(by_hand))(P))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "survival",
    [
        lambda p, t: jnp.exp(-((t / p[0]) ** p[1])),
        lambda p, t: stats.norm.sf(jnp.log(t), p[0], p[1]),
        pytest.param(lambda p, t: 1 / (1 + (p[0] * t) ** p[1]), marks=thorough),
        pytest.param(lambda p, t: jnp.exp(-p[0] * t - p[1] * t**2), marks=thorough),
        pytest.param(lambda p, t: jnp.exp(stats.norm.logsf(jnp.log(t), *p[:2])), marks=thorough),
        pytest.param(lambda p, t: 1 - 2 / np.pi * jnp.arctan(p[1] * t / p[0]), marks=thorough),
    ],
)
def test_intervals_from_zero_and_to_infinity(survival):
    ends = np.array([[0, 1], [1, 2], [2, np.inf], [0, np.inf]])

    def information(ends):
        return fj.observed(lambda p, t: jnp.log(-jnp.diff(survival(p, t))), P, ends).matrix

    def by_hand(p):
        return jnp.log(-jnp.diff(jnp.array([1, survival(p, 1.0), survival(p, 2.0), 0]))).sum()

    want = -jax.jit(jax.hessian(by_hand))(P)
    close(information(ends), want)
    close(jax.jit(information)(ends), want)


@pytest.mark.thorough
def test_closed_over_bins_with_open_ends():
    edges, counts = np.array([-np.inf, -1, 0.5, np.inf]), np.array([3.0, 9, 5])

    def total(p, n, cdf):
        return n @ jnp.log(jnp.diff(cdf(p)))

    def by_hand(p):
        return jnp.array([0, *jax.nn.sigmoid((edges[1:3] - p[0]) / p[1]), 1])

    model = fj.joint(lambda p, n: total(p, n, lambda p: jax.nn.sigmoid((edges - p[0]) / p[1])))
    close(fj.observed(model, P, counts).matrix, -jax.hessian(total)(P, counts, by_hand))


def test_a_kernel_that_scales_its_sites_first():
    sites = np.array([[0, 0], [1, 0.5], [0.3, 2], [1, 0.5]])

    def norm(differences):
        return jnp.linalg.norm(differences, axis=-1)

    def expanded(u):
        squares = (u * u).sum(axis=1)
        return jnp.sqrt(jnp.clip(squares[:, None] + squares - 2 * u @ u.T, 0))

    def information(distances):
        def cov(p):
            r = distances(p)
            return (1 + r) * jnp.exp(-r) + jnp.eye(4)

        return fj.expected(fj.gaussian(lambda p: jnp.zeros(4), cov=cov), P[:2]).matrix

    want = information(lambda p: norm((sites[:, None] - sites + 1e-30) / p))
    close(information(lambda p: norm((sites / p)[:, None] - sites / p)), want)
    close(information(lambda p: expanded(sites / p)), want)


@pytest.mark.thorough
def test_an_empty_nest_in_logs():
    offered, cost = np.array([[1, 1], [0, 0], [1, 0]]) > 0, np.array([[1, 2], [3, 1], [0.5, 2]])

    def loglik(p, cost, offered):
        inclusive = special.logsumexp(jnp.where(offered, p[0] * cost / p[1], -jnp.inf))
        return -jnp.logaddexp(p[2], p[1] * inclusive)

    def by_hand(p):
        return loglik(p, cost[0], offered[0]) - p[2] - jnp.logaddexp(p[2], p[0] * cost[2, 0])

    close(fj.observed(loglik, P, cost, offered).matrix, -jax.jit(jax.hessian(by_hand))(P))


@pytest.mark.quick("<lambda>2")
@pytest.mark.parametrize(
    "loglik",
    [
        lambda w, y: jnp.exp(y * jnp.log(w)),  # which is w, since y is 1
        lambda w, y: 1 / (1 + y / w),
        lambda w, y: jnp.sqrt(w * y) ** 2,
    ],
)
def test_a_zero_from_the_parameters_is_never_taken_for_a_constant(loglik):
    with pytest.raises(fj.DerivativeError):
        fj.scores(loglik, 0.0, [1.0])
    assert np.isnan(jax.jit(lambda y: fj.scores(fj.joint(loglik), 0.0, y))(np.ones(2))).all()


@pytest.mark.thorough
def test_a_placebo_is_fitted_forecast_and_designed():
    def mean(p, d):
        return p[2] * RESPONSES["ratio"](p, d)

    model, doses = fj.gaussian(lambda p, d: p[3] + mean(p, d), 0.1), np.append(DOSE, [2, 9])
    truth = np.array([1.3, 1.5, 2.0, 0.4])
    near = np.maximum(doses, 1e-40)
    J = jax.jacfwd(lambda p: p[3] + mean(p, near))(truth) / 0.1
    result = fj.fit(model, truth + 0.2, 0.4 + mean(truth, near), doses)
    close(result.params, truth, 1e-7)
    close(fj.expected(model, truth, doses).matrix, J.T @ J)
    counts = fj.Model(lambda p, y, d: stats.poisson.logpmf(y, p[3] + mean(p, d)), fj.support.counts)
    close(fj.expected(counts, truth, doses).matrix, J.T / (0.4 + mean(truth, near)) @ J / 100, 1e-7)
    best = fj.design.optimize(model, truth, fj.design.box(0, 9))
    close(best.weights, np.full(4, 0.25), 1e-4)
    assert np.min(best.points) < 1e-4


@pytest.mark.thorough
def test_gradients_in_a_design_with_a_zero():
    model = fj.gaussian(lambda D, t: jnp.sqrt(D * t), 1.0)  # whose information is t / 4D
    slopes = jax.grad(lambda t: fj.expected(model, 2.0, t).matrix[0, 0])(np.array([0.0, 1]))
    assert np.isnan(slopes[0]) and np.isclose(slopes[1], 1 / 8)

    model = fj.gaussian(lambda p, t: p[0] * jnp.sqrt(4 + p[1] * t), 1.0)  # which is smooth at t = 0
    slopes = jax.grad(lambda t: fj.expected(model, [3.0, 1], t).matrix[0, 1])(np.array([0.0, 1]))
    close(slopes, [1.5, 1.5])

    def information(sites):
        def matern(p):
            r = jnp.sqrt((((sites[:, None] - sites) / p) ** 2).sum(-1))
            return (1 + r) * jnp.exp(-r)

        return fj.expected(fj.gaussian(lambda p: jnp.zeros(3), cov=matern), P[:2]).matrix.sum()

    information, sites = jax.jit(information), np.array([[0, 0], [1, 0.5], [0.3, 2]])
    step = np.array([[1, 0], [0.5, -1], [0, 2]]) * 1e-5
    difference = (information(sites + step) - information(sites - step)) / 2
    close((jax.grad(information)(sites) * step).sum(), difference, 1e-6)
