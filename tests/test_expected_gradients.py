"""Derivatives of expected information in the design, the weights and the parameters."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import by_differences, cases, close, logit, logit_data

import fisherjax as fj
from fisherjax.support import binary, counts, finite, interval, positive, real, union


def log_det(F):
    return jnp.linalg.slogdet(F.matrix)[1]


def censored(t, y, c):
    z = jnp.minimum(y, c) / t[1]
    return jnp.where(y < c, jnp.log(t[0] / t[1]) + (t[0] - 1) * jnp.log(z), 0) - z ** t[0]


def asymmetric_laplace(t, y, x):
    r, q = (y - t[0] * x) / t[1], jax.nn.sigmoid(x)
    return jnp.log(q * (1 - q) / t[1]) - r * (q - (r < 0))


def kink_on_a_mode(t, y, x):
    terms = stats.laplace.logpdf(y, t[0], t[1]), stats.norm.logpdf(y, t[0] * x, 1)
    return special.logsumexp(jnp.stack(terms)) - np.log(2)


def decay(t, x):
    return t[0] * jnp.exp(-t[1] * x)


MODELS = {
    "censoring": fj.Model(censored, lambda c: union(interval(0, c), finite([c]))),
    "asymmetric Laplace": fj.Model(asymmetric_laplace, real),
    "a kink on a mode": fj.Model(kink_on_a_mode, real),
    "Poisson": fj.Model(lambda t, y, x: stats.poisson.logpmf(y, 50 * decay(t, x)), counts),
    "gamma": fj.Model(lambda t, y, x: stats.gamma.logpdf(y, t[0] * x, 0, t[1]), positive),
    "a mixture without logsumexp": fj.Model(
        lambda t, y, x: jnp.log((stats.norm.pdf(y, t[0] * x, t[1]) + stats.norm.pdf(y)) / 2), real
    ),
    "faint pixels": fj.Model(
        lambda t, y, x: stats.poisson.logpmf(
            y, t[0] * jnp.exp(-((jnp.arange(60) - t[1] * x) ** 2))
        ),
        fj.support.independent(counts),
    ),
    "Gaussian, with a mask": fj.gaussian(
        lambda t, x: t[0] * (x - np.array([0, 9, -1])) ** t[1],
        lambda t, x: t[0] * np.array([1, np.inf, 2]),
    ),
    "Gaussian": fj.gaussian(decay, lambda t, x: 0.1 + decay(t, x)),
    "Gaussian, with stopped noise": fj.gaussian(
        decay, lambda t, x: 0.1 + decay(jax.lax.stop_gradient(t), x)
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases(MODELS, quick=5))
def test_in_parameters_design_and_weights(name):
    def f(v):
        return log_det(fj.expected(MODELS[name], v[:2], v[2:5], weights=v[5:]))

    at = np.array([1.3, 0.8, 0.4, 1.0, 2.5, 1.0, 2.0, 0.5])
    close(jax.grad(f)(at), by_differences(f, at), 1e-7)


@pytest.mark.thorough
def test_a_censoring_time_against_its_closed_form():
    model = fj.Model(
        lambda rate, y, c: jnp.where(y < c, jnp.log(rate) - rate * y, -rate * c),
        lambda c: union(interval(0, c), finite([c])),
    )

    def information(c):
        return fj.expected(model, 2.0, c[None]).matrix[0, 0]

    close(jax.grad(information)(jnp.array(1.1)), np.exp(-2.2) / 2, 1e-8)
    close(jax.hessian(information)(jnp.array(1.1)), -np.exp(-2.2), 1e-7)
    assert np.isnan(jax.grad(information)(jnp.array(0.0)))
    close(jax.grad(lambda rate: fj.expected(model, rate, [np.inf]).matrix[0, 0])(2.0), -0.25, 1e-7)


def test_a_weight_of_zero_and_a_setting_that_all_rows_share():
    beta, _, X = logit_data(6)

    def f(v):
        model = fj.Model(lambda b, y, x: logit(b, y, v[0] * x), binary)
        return log_det(fj.expected(model, beta, X, weights=v[1:]))

    def twin(v):
        p = jax.nn.sigmoid(v[0] * X @ beta)
        return jnp.linalg.slogdet(v[0] ** 2 * (X.T * v[1:] * p * (1 - p)) @ X)[1]

    at = np.array([1.5, 0, 1, 2, 1, 0, 3])
    close(jax.jit(jax.grad(f))(at), jax.grad(twin)(at))


def concentrations(t, times, **options):
    term = diffrax.ODETerm(lambda _, c, t: -t[1] * c)
    steps = diffrax.PIDController(rtol=1e-11, atol=1e-11)
    arguments = term, diffrax.Tsit5(), 0, 4, 0.1, t[0], t
    saveat = diffrax.SaveAt(ts=times)
    return diffrax.diffeqsolve(*arguments, saveat=saveat, stepsize_controller=steps, **options).ys


@pytest.mark.thorough
@pytest.mark.parametrize("form", cases(["rows", "closure"], quick=1))
def test_sampling_times_of_an_ode(form):
    theta, times = np.array([2.0, 0.7]), np.array([0.3, 1.0, 2.5])

    def solved(t, times):
        return concentrations(t, times, adjoint=diffrax.ForwardMode())

    def f(times, mean):
        if form == "closure":
            return log_det(fj.expected(fj.gaussian(lambda t: mean(t, times), 0.1), theta))
        model = fj.Model(lambda t, y, x: stats.t.logpdf(y, 4, mean(t, x[None])[0]), real)
        return log_det(fj.expected(model, theta, times))

    close(jax.grad(f)(times, solved), by_differences(lambda v: f(v, decay), times), 1e-6)


@pytest.mark.thorough
def test_the_default_adjoint_gives_the_information_but_not_its_gradient():
    theta, times = np.array([2.0, 0.7]), np.array([[0.3, 1.0, 2.5]])

    def f(times, mean=concentrations):
        return log_det(fj.expected(fj.gaussian(mean, 0.1), theta, times))

    close(f(times), f(times, decay), 1e-8)
    with pytest.raises(fj.DerivativeError, match="ForwardMode"):
        jax.grad(f)(times)


HIDDEN_KINKS = {
    "in a loop": lambda r: jax.lax.map(abs, r[None])[0],
    "in a table": lambda r: jnp.interp(r, jnp.array([-1e3, 0, 1e3]), jnp.array([1e3, 0, 1e3])),
}


@pytest.mark.parametrize("name", cases(HIDDEN_KINKS, quick=1))
def test_a_kink_that_cannot_be_followed_gives_nan(name):
    def loglik(m, y, x):
        return -HIDDEN_KINKS[name](y - m * x) - np.log(2)

    def information(x):
        return fj.expected(fj.Model(loglik, interval(-50, 50)), 0.3, x).matrix[0, 0]

    value, slope = jax.value_and_grad(information)(np.array([2.0]))
    close(value, 4, 1e-7)
    assert np.isnan(slope).all()
