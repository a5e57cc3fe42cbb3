"""Models that have no expected information are refused, and `fj.check` says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import alike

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


def tank(end, y):
    return stats.uniform.logpdf(y, 0, end)


def normal(t, y):
    return stats.norm.logpdf(y, t[0], t[1])


def no_factorial(rate, y):
    return y * jnp.log(rate) - rate


IRREGULAR = {
    "German tanks": (fj.Model(tank, positive), 2.0, "end or a jump that moves with theta"),
    "German tanks, with the end in the support": (
        fj.Model(lambda end, y: -jnp.log(end), interval(0, 2)),
        2.0,
        "end of the support that is a parameter",
    ),
    "a uniform that slides": (
        fj.Model(lambda m, y: stats.uniform.logpdf(y, m, 1), real),
        0.3,
        "end or a jump that moves",
    ),
    "numbered tanks": (
        fj.Model(lambda n, y: jnp.where(y <= n, -jnp.log(n), -jnp.inf), integers(1, np.inf)),
        20.0,
        "mean zero|finite differences",
    ),
    "triangular": (
        fj.Model(lambda m, y: jnp.log(jnp.maximum(1 - jnp.abs(y - m), 0)), real),
        0.2,
        "does not converge.*triangular",
    ),
    "a narrow support": (fj.Model(normal, positive), [1.0, 1.0], "mass 0.8413"),
    "a truncated sum": (
        fj.Model(lambda rate, y: stats.poisson.logpmf(y, rate), integers(0, 20)),
        5.0,
        "mass 0.9999999.*cuts off a tail",
    ),
    "a density on counts": (fj.Model(normal, counts), [1.0, 0.2], "mass 1.99"),
    "no log y!": (fj.Model(no_factorial, counts), 0.5, "mass 1.21.*log y!"),
    "no log y!, and no end": (fj.Model(no_factorial, counts), 3.0, "log y!"),
    "no log y!, said to be a constant": (
        fj.Model(no_factorial, counts, normalized=False),
        0.5,
        "mean zero.*log y!",
    ),
    "no binomial coefficient": (
        fj.Model(
            lambda p, y: y * jnp.log(p) + (10 - y) * jnp.log1p(-p),
            integers(0, 10),
            normalized=False,
        ),
        0.5,
        "mean zero at parameters 0.1 standard errors away",
    ),
    "an improper tail": (
        fj.Model(lambda m, y: -jnp.log1p((y - m) ** 2) / 2, real, normalized=False),
        0.0,
        "does not converge|mass",
    ),
    "a cusp": (
        fj.Model(lambda m, y: -(jnp.abs(y - m) ** 0.4) - jnp.log(2 * special.gamma(3.5)), real),
        0.0,
        "does not converge",
    ),
    "a sum that settles too slowly": (
        fj.Model(lambda s, y: jnp.log(y**-s - (y + 1) ** -s), integers(1, np.inf)),
        0.1,
        "does not converge|mass",
    ),
}


@pytest.mark.quick("a truncated sum", "no binomial coefficient")
@pytest.mark.parametrize("name", IRREGULAR)
def test_an_irregular_model_is_refused_with_its_cause(name):
    model, params, cause = IRREGULAR[name]
    with pytest.raises((fj.RegularityError, fj.DerivativeError), match=cause):
        fj.expected(model, params)


@pytest.mark.quick("no binomial coefficient")
@pytest.mark.parametrize("name", ["German tanks", "no log y!", "no binomial coefficient"])
def test_under_a_transformation_it_is_nan(name):
    model, params, _ = IRREGULAR[name]
    value, slope = jax.value_and_grad(lambda t: fj.expected(model, t).matrix[0, 0])(params)
    assert np.isnan(value)
    assert np.isnan(slope)


@pytest.mark.thorough
def test_the_rows_at_fault_are_named():
    model = fj.Model(lambda p, y, n: stats.binom.logpmf(y, n, p), integers(0, 5))
    with pytest.raises(fj.RegularityError, match="rows 1, 3") as error:
        fj.expected(model, 0.5, np.array([5, 9, 2, 7]))
    assert error.value.rows.tolist() == [1, 3]


@pytest.mark.thorough
def test_a_density_that_falls_gently_to_a_moving_end_is_regular():
    model = fj.Model(lambda m, y: stats.gamma.logpdf(y, 5, m), real)
    alike(fj.expected(model, 1.0), 1 / 3)


@pytest.mark.thorough
def test_a_wrong_derivative_rule_is_refused():
    @jax.custom_jvp
    def square(r):
        return r**2

    square.defjvp(lambda r, dr: (square(*r), 3 * r[0] * dr[0]))
    for loglik in (
        lambda m, y: -square(y - m) / 2 - np.log(2 * np.pi) / 2,
        lambda m, y: stats.norm.logpdf(y, square(m)),
    ):
        with pytest.raises(fj.DerivativeError, match="finite differences"):
            fj.expected(fj.Model(loglik, real), 0.7)


MISTAKES = {
    "where y lives": lambda: fj.expected(normal, [0.0, 1.0]),
    "Expected a support": lambda: fj.expected(fj.Model(normal, "real"), [0.0, 1.0]),
    "lower end first": lambda: interval(1, 0),
    "whole ends": lambda: integers(0, 2.5),
    "one or more values": lambda: finite([]),
    "some values twice": lambda: union(counts, binary),
    "fj.support.independent": lambda: fj.expected(
        fj.Model(lambda t, y: stats.norm.logpdf(y, t), real), np.zeros(3)
    ),
    "Do not sum": lambda: fj.expected(
        fj.Model(lambda t, y: stats.norm.logpdf(y, t).sum(), independent(real)), np.zeros(3)
    ),
    "its own entry": lambda: fj.expected(
        fj.Model(lambda t, y: stats.norm.logpdf(jnp.cumsum(y + 0 * t), t), independent(real)),
        np.zeros(3),
    ),
    "function x -> support": lambda: fj.expected(
        fj.Model(lambda t, y, x: normal(t, y), interval(0, np.ones(4))), [0.0, 1.0], np.ones(4)
    ),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_mistake_in_the_model_names_its_remedy(remedy):
    with pytest.raises(fj.ModelError, match=remedy):
        MISTAKES[remedy]()


@pytest.mark.thorough
def test_the_report_on_a_regular_model_counts_a_kink():
    report = fj.check(fj.Model(lambda t, y: stats.laplace.logpdf(y, *t), real), [0.5, 2.0])
    assert report.ok
    np.testing.assert_allclose([report.variance, report.curvature], 0.25, rtol=1e-5)
    np.testing.assert_allclose([report.mass - 1, *report.mean_score], 0, atol=1e-9)
    assert str(report).startswith("The model is regular.\nIntegrated over the support.")


def test_the_report_on_german_tanks():
    report = fj.check(fj.Model(tank, positive), 2.0)
    assert not report.ok
    assert "moves with theta" in report.reason
    np.testing.assert_allclose([report.mass, *report.mean_score], [1, -0.5], rtol=1e-7)


def test_the_report_on_other_kinds_of_model():
    assert fj.check(fj.gaussian(lambda m: m, 2.0), 1.0).variance == pytest.approx([0.25])
    wide = fj.Model(normal, sample=lambda key, t: t[0] + 2 * t[1] * jax.random.normal(key))
    assert (
        "theta[1] does not have mean zero"
        in fj.check(wide, [0.0, 1.0], key=jax.random.key(0)).reason
    )


def fringe(frequency, y, t):
    return stats.binom.logpmf(y, 10, (1 + jnp.cos(frequency * t)) / 2)


@pytest.mark.thorough
@pytest.mark.parametrize("support", [integers(0, 10), lambda t: integers(0, 10 + 0 * t)])
def test_a_probability_of_zero_counts_only_if_it_stays_zero(support):
    model = fj.Model(fringe, support)
    alike(fj.expected(model, 1.0, np.array([0.0, 2.0])), 40)
    with pytest.raises(fj.RegularityError, match="exactly 0 in row 1"):
        fj.expected(model, 1.0, np.array([0, np.pi, 2]))
    assert np.isnan(jax.jit(lambda t: fj.expected(model, 1.0, t).matrix)(np.array([np.pi])))


@pytest.mark.thorough
def test_a_mean_of_zero():
    model = fj.Model(lambda b, y, x: stats.poisson.logpmf(y, x @ b), counts)
    X = np.array([[0.0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]])
    alike(fj.expected(model, np.ones(3), X), np.diag([1, 2, 3]))
    with pytest.raises(fj.RegularityError, match="exactly 0 in row 2"):
        fj.expected(model, np.array([1.0, 0, 1]), X)
