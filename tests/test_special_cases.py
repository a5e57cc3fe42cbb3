"""A narrow switch to a limit, evaluated inside it. The right answers come from series."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy import stats
from oracle import cases, close

import fisherjax as fj

T = np.linspace(0.2, 3, 8)


def general(k, t):
    return jnp.expm1(k * t) / k


def series(k, t):
    return t * (1 + k * t / 2 + (k * t) ** 2 / 6 + (k * t) ** 3 / 24)


def with_safe_divisor(k, t):
    small = k**2 < 1e-12
    return jnp.where(small, t, general(jnp.where(small, 1.0, k), t))


def in_a_loop(k, t):
    return jax.lax.map(lambda t: jnp.where(abs(k) < 1e-8, t, general(k, t)), t[None])[0]


def growth(k, t):
    return jnp.where(abs(k) < 1e-8, t, (jnp.exp(k * t) - 1) / k)


SPELLINGS = [
    growth,
    with_safe_divisor,
    in_a_loop,
    lambda k, t: jnp.where(jnp.isclose(k + 1, 1), t, general(k, t)),
    lambda k, t: jnp.where(abs(k * t) < 1e-6, t, general(k, t)),
    lambda k, t: jnp.where(k == 0, t, general(k, t)),
    lambda k, t: jnp.where(k > 1e-4, general(k, t), jnp.where(k < -1e-4, general(k, t), t)),
    lambda k, t: jax.lax.cond(abs(k) < 1e-3, lambda: t, lambda: general(k, t)),
    lambda k, t: jnp.where(abs(k) < 8e-3, t, general(k, t)),
    lambda k, t: jnp.where(k > 0, general(k, t), jnp.where(k < 0, general(k, t), t)),
    lambda k, t: jnp.where(jnp.sign(k).astype(int) == 0, t, general(k, t)),
    lambda k, t: general(jnp.where(abs(k) < 1e-9, 1e-9, k), t),
    lambda k, t: jnp.where(abs(k) < 1e-3, series(k, t), general(k, t)),
]


def regression(curve):
    return lambda p, y, t: -((y - p[1] * curve(p[0], t)) ** 2)


@pytest.mark.quick("in_a_loop")
@pytest.mark.parametrize("curve", cases(SPELLINGS, quick=3))
def test_the_limit_from_both_sides(curve):
    arguments = np.array([0, 2.0]), np.sin(T), T
    want = fj.observed(regression(series), *arguments).matrix
    close(fj.observed(regression(curve), *arguments).matrix, want, 1e-6)


UNGUARDED = [  # and the value of k
    (lambda k, t: (jnp.exp((k + 1e-8) * t) - 1) / (k + 1e-8), 0.0),
    (lambda k, t: (jnp.exp(t) ** k - 1) / k, -2e-16),
    (lambda k, t: (jnp.exp((1 + k) * t) - jnp.exp(t)) / k / jnp.exp(t), 1e-7),
    (lambda k, t: jnp.where(jnp.isnan(general(k, t)), t, general(k, t)), 0.0),
]


@pytest.mark.parametrize(("curve", "k"), cases(UNGUARDED, quick=2))
def test_a_divisor_that_is_almost_zero(curve, k):
    got, want = (fj.observed(regression(f), [k, 2.0], np.sin(T), T) for f in (curve, series))
    close(got.matrix, want.matrix, 1e-6)


def test_a_small_divisor_that_loses_no_digits():
    def information(k):
        return fj.observed(lambda k, t: -jnp.expm1(-k * t) / k, k, 1e6 * T).matrix

    curvature = jax.hessian(lambda k: jnp.sum(jnp.expm1(-k * 1e6 * T) / k))(1e-6)
    close(jax.jit(information)(1e-6), [[curvature]])


def test_a_tiny_scale_is_no_special_case():
    model = fj.gaussian(lambda p, t: p[0] * t, lambda p, t: p[1])
    F = fj.observed(model, [1.0, 2.0**-44], T + 2.0**-44, T)
    close(F.matrix[0, 0], T @ T * 2.0**88)


def by_diffrax(field):
    term, saved = diffrax.ODETerm(field), diffrax.SaveAt(ts=T)
    control = diffrax.PIDController(1e-10, 1e-10)
    options = {"saveat": saved, "stepsize_controller": control}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, T[-1], 0.1, 0.0, **options).ys


def by_a_rule(k, t):
    ruled = jax.custom_jvp(growth)
    ruled.defjvp(lambda at, steps: jax.jvp(growth, at, steps))
    return ruled(k, t)


def between(k, t):
    return jnp.where((k > -1e-6) & (k < 1e-6), t, general(k, t))


def exact(k, t):
    return jnp.where(k == 0, t, general(jnp.where(k == 0, 1, k), t))


SEALED = [  # and the slope of each in k
    (lambda k: by_a_rule(k, T), T**2 / 2),
    (lambda k: by_diffrax(lambda t, *_: exact(k, t)), T**3 / 6),
    (lambda k: odeint(lambda _, t: between(k, t), 0.0, np.r_[0, T])[1:], T**3 / 6),
]


@pytest.mark.parametrize(("curve", "slope"), cases(SEALED, quick=1))
def test_a_special_case_inside_a_rule_or_a_solver(curve, slope):
    model = fj.gaussian(lambda k, _: curve(k), 1.0)
    close(fj.expected(model, 0.0, np.zeros(1)).matrix, [[slope @ slope]], 1e-5)


@pytest.mark.thorough
def test_a_transformation_and_a_jump_are_refused():
    def scores(k, curve=growth):
        return fj.scores(lambda k, t: curve(k, t), k, T)[:, 0]

    close(scores(0.0), T**2 / 2, 1e-8)
    found = jax.jit(jax.vmap(scores))(np.array([0, 0.5]))
    assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()
    with pytest.raises(fj.DerivativeError):
        scores(0.0, lambda k, t: jnp.where(abs(k) < 1e-8, 0, general(k, t)))


def test_an_exact_switch_that_rounding_has_missed():
    loglik = regression(lambda k, t: jnp.where(k == 0, t, (jnp.exp(k * t) - 1) / k))
    got, want = (fj.observed(f, [1e-6, 2], np.sin(T), T) for f in (loglik, regression(series)))
    close(got.matrix, want.matrix, 1e-6)
    with pytest.raises(fj.DerivativeError):  # where even the value is rounding error
        fj.observed(loglik, [2e-16, 2], np.sin(T), T)


@pytest.mark.thorough
def test_a_flat_universe():
    def model(is_series):
        def modulus(p, z):
            scale, k = 1 + z * (jnp.arange(16) + 0.5) / 16, p["Ok"]
            chi = z * jnp.mean((p["Om"] * scale**3 + k * scale**2 + 1 - p["Om"] - k) ** -0.5)
            root = jnp.sqrt(abs(k))
            curved = jnp.where(k > 0, jnp.sinh(root * chi), jnp.sin(root * chi)) / root
            distance = jnp.where(abs(k) < 1e-8, chi, curved)
            return 5 * jnp.log10(chi * (1 + k * chi**2 / 6) if is_series else distance) + p["M"]

        return fj.gaussian(modulus, 0.15)

    got, want = (fj.expected(model(s), {"Ok": 0, "Om": 0.3, "M": 0}, T) for s in (False, True))
    close(got.covariance(), want.covariance(), 1e-6)


@pytest.mark.thorough
def test_the_score_test_of_a_logarithm_and_the_information_of_a_gumbel(rng):
    def box_cox(curve):
        def loglik(p, y):
            return stats.norm.logpdf(curve(p["power"], y), p["mu"], p["s"]) + p["power"] * y

        start = {"power": 0, "mu": 0, "s": 1}
        return fj.score_test(fj.fit(loglik, start, y, fixed={"power": 0}, cov="empirical"))

    y = rng.normal(1, 0.5, 100)
    close(box_cox(growth).statistic, box_cox(series).statistic, 1e-6)

    def extreme(shape, y):
        z = jnp.where(abs(shape) < 1e-8, y, jnp.log1p(shape * y) / shape)
        return -(1 + shape) * z - jnp.exp(-z)

    # Prescott and Walden's formula tends to this at a shape of 0.
    close(fj.expected(fj.Model(extreme, fj.support.real), 0.0).matrix, [[2.4236060551]], 1e-6)
