"""Derivatives that JAX lacks, or gets wrong at an ordinary point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import scipy.stats
from jax.scipy import special, stats

import fisherjax as fj
from fisherjax.core.tracing.rewrites import incomplete
from fisherjax.core.tracing.rewrites.rules import RULES


def close(got, want, rtol=1e-9, atol=0):
    np.testing.assert_allclose(np.asarray(getattr(got, "matrix", got)), want, rtol, atol)


def derivatives(f, at):
    """The value of an elementwise `f` and three derivatives, on a last axis."""

    def extended(f):
        def jet(z):
            values, slopes = jax.jvp(f, (z,), (jnp.ones_like(z),))
            return *values, slopes[-1]

        return jet

    return np.stack(jax.jit(extended(extended(extended(lambda z: (f(z),)))))(at), axis=-1)


def differences(f, at, step=1e-3):
    """The Jacobian of `f`, to fourth order, with the parameters on its last axis."""
    at = np.asarray(at, float)
    columns = [
        8 * (f(at + h) - f(at - h)) - f(at + 2 * h) + f(at - 2 * h) for h in step * np.eye(len(at))
    ]
    return np.stack(columns, axis=-1) / (12 * step)


def hessian(f, at):
    return differences(lambda t: differences(f, t), at)


# The shapes, x, and then the function with three derivatives in a, from mpmath at 90 digits.
LOWER_GAMMA = [
    (2**-7, 2**-20, 0.901365208802, -11.9868116084, 157.940767048, -2059.26506963),
    (2.5, 2**-100, 1.66312493757e-76, -1.17113723459e-74, 8.24635007756e-73, -5.80612887656e-71),
    (3, 40, 1, -9.97433030009e-15, -2.64364050669e-14, -6.64869620831e-14),
    (1e5, 99000, 0.000757419921175, -8.26100073597e-06, 8.30259011395e-08, -7.51828811541e-10),
]
UPPER_GAMMA = [
    (2**-7, 0.25, 0.00816195716643, 1.04513899896, 0.0945345766062, -3.83493262567),
    (0.5, 0.125, 0.617075077452, 0.83144003435, -1.47493399016, 1.50403269642),
    (2.5, 400, 1.15688079049e-170, 6.12083761688e-170, 3.18169167622e-169, 1.62607829211e-168),
    (1e5, 102000, 1.65060613594e-10, 3.34823268057e-12, 6.63038590993e-14, 1.27950934838e-15),
]
BETA = [
    (2**-7, 0.5, 2**-10, 0.937180391219, -7.77111503416, 67.4174497581, -621.305375772),
    (3, 1e5, 2**-14, 0.942503908627, -0.0614378605167, -0.0443046268756, -0.0108481294078),
    (
        1e5,
        0.5,
        1 - 2**-12,
        2.78573719904e-12,
        -6.93603887564e-16,
        1.72825589091e-19,
        -4.30977092525e-23,
    ),
    (60, 3, 0.125, 9.491667096e-52, -1.94294030757e-51, 3.97669111371e-51, -8.13820853656e-51),
    (
        1e5,
        1e5,
        63 / 128,
        1.39286859952e-12,
        -2.2367840673e-14,
        3.52368725967e-16,
        -5.43915395551e-18,
    ),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 3e-4)])
def test_shape_derivatives_in_the_tails(dtype, rtol):
    def check(f, table, shapes):
        rows = np.array(
            [row for row in table if abs(row[shapes + 2]) > np.finfo(dtype).tiny ** 0.6]
        )
        a, *others = rows[:, : shapes + 1].T.astype(dtype)
        got = derivatives(lambda a: f(a, *others), a)
        assert got.dtype == dtype
        close(got, rows[:, shapes + 1 :], rtol)

    check(incomplete.gammainc, LOWER_GAMMA, 1)
    check(incomplete.gammaincc, UPPER_GAMMA, 1)
    check(incomplete.betainc, BETA, 2)


def test_incomplete_functions_keep_their_special_values():
    shapes, inf, nan = [-1, 0, 0.5, 3, np.inf, np.nan], np.inf, np.nan
    a, x = (v.ravel() for v in np.meshgrid(shapes, [-1, 0, 0.7, 9, inf, nan]))
    close(incomplete.gammainc(a, x), scipy.special.gammainc(a, x), 1e-12)
    close(incomplete.gammaincc(a, x), scipy.special.gammaincc(a, x), 1e-12)
    a, b, x = (v.ravel() for v in np.meshgrid(shapes, shapes, [-1, 0, 0.7, 1, 2, nan]))
    close(incomplete.betainc(a, b, x), special.betainc(a, b, x), 1e-12)


def censored_gamma(t, y, seen):
    density, tail = stats.gamma.logpdf(y, t[0], scale=t[1]), stats.gamma.logsf(y, t[0], scale=t[1])
    return jnp.where(seen, density, tail)


@pytest.mark.thorough
def test_a_censored_gamma(rng):
    y = np.minimum(rng.gamma(2.5, 1.5, 80), ends := rng.uniform(2, 8, 80))
    seen = y < ends

    def rows(t):
        law = scipy.stats.gamma(t[0], scale=t[1])
        return np.where(seen, law.logpdf(y), law.logsf(y))

    result = fj.fit(censored_gamma, np.ones(2), y, seen)
    t = np.asarray(result.params)
    close(differences(rows, t).sum(axis=0), 0, atol=1e-6)
    close(result.fisher, -hessian(lambda t: rows(t).sum(), t), 1e-6)
    close(fj.scores(censored_gamma, t, y, seen), differences(rows, t), 1e-8)


@pytest.mark.thorough
def test_a_gradient_of_the_information_in_a_shape():
    def information(t):
        return fj.observed(lambda t, y: stats.chi2.logcdf(y / t[1], t[0]), t, [3.0]).matrix[0, 1]

    def exact(t):
        return -differences(lambda t: np.exp(law(t).logpdf(3) - law(t).logcdf(3)) * -3 / t[1], t)[0]

    def law(t):
        return scipy.stats.chi2(t[0], scale=t[1])

    t = np.array([2.5, 1.5])
    close(jax.jit(jax.grad(information))(t), differences(exact, t), 1e-6)


@pytest.mark.thorough
def test_a_binned_beta_from_0_to_1():
    edges, t = np.array([0, 0.1, 0.4, 0.8, 1]), np.array([0.6, 2.5])

    def loglik(t, k):
        return jnp.log(jnp.diff(stats.beta.cdf(edges, t[0], t[1]))[k])

    def logs(t):
        return np.log(np.diff(scipy.special.betainc(*t, edges)))

    close(fj.observed(loglik, t, np.arange(4)), -hessian(lambda t: logs(t).sum(), t), 1e-6)


@pytest.mark.thorough
def test_shape_derivatives_at_0_and_infinity():
    def loglik(t, y):
        return special.gammainc(t[0], y) - 2 * special.gammaincc(t[1], y) - t @ t / 2

    close(fj.observed(loglik, np.array([0.5, 3]), np.array([0, np.inf])), 2 * np.eye(2))


@pytest.mark.thorough
def test_a_slope_at_the_end_of_the_range_is_not_taken_for_0():
    with pytest.raises(fj.DerivativeError):
        fj.scores(lambda rate, y: special.gammaincc(y, rate), 0.0, [1.0])


@pytest.mark.thorough
def test_an_incomplete_function_of_independent_responses():
    def loglik(a, y):  # the larger of two gamma variables
        return jnp.log(2 * special.gammainc(a, y)) + stats.gamma.logpdf(y, a)

    def integrand(y):
        def log(t):
            return np.log(2 * scipy.stats.gamma.cdf(y, t[0])) + scipy.stats.gamma.logpdf(y, t[0])

        return np.exp(log([2.0])) * differences(log, [2.0])[0] ** 2

    model = fj.Model(loglik, fj.support.independent(fj.support.positive))
    close(
        fj.expected(model, np.full(3, 2.0)),
        np.eye(3) * scipy.integrate.quad(integrand, 0, 60)[0],
        1e-7,
        1e-12,
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("order", "name"), [(0, "i0_impl"), (1, "i1")])
def test_bessel_functions_through_0(order, name):
    z = np.array([0, 1e-12, -1e-7, 1e-4, 0.999, 1.001, -3, 20])
    want = np.stack([scipy.special.ivp(order, z, k) for k in range(4)], axis=-1)
    scaled = RULES[f"bessel_i{order}e"]
    close(derivatives(RULES[name], z), want, 1e-12, 1e-14)
    close(derivatives(lambda z: scaled(z) * jnp.exp(jnp.abs(z)), z), want, 1e-12, 1e-14)


@pytest.mark.quick("<lambda>0")
@pytest.mark.parametrize(
    "log_i0", [lambda k: jnp.log(jnp.i0(k)), lambda k: jnp.log(special.i0e(k)) + abs(k)]
)
def test_a_uniform_von_mises(log_i0):
    close(fj.observed(lambda k, y: k * jnp.cos(y) - log_i0(k), 0.0, [0.1, 2, -2]), [[1.5]])


def test_a_runtime_error_from_a_missing_rule():
    @jax.custom_jvp
    def stubborn(v):
        return v

    @stubborn.defjvp
    def _(primals, tangents):
        raise RuntimeError("no tangents")

    with pytest.raises(fj.DerivativeError, match=r"no first derivative.*no tangents"):
        fj.scores(lambda t, y: stubborn(t) * y, 1.0, [1.0])


def test_sinc_at_and_near_0():
    y = np.array([0, 1e-9, -1e-6])
    close(fj.observed(lambda c, y: jnp.sinc(y - c), 0.0, y), [[np.pi**2]])
    third = jax.grad(lambda c: fj.observed(lambda c, y: jnp.sinc(y - c), c, y[:1]).matrix[0, 0])
    close(third(1e-6), -(np.pi**4) / 5 * 1e-6, 1e-7)


def mixture(t, y):
    logs = stats.norm.logpdf(y[..., None], jnp.array([0, t[1]]))
    return special.logsumexp(logs, axis=-1, b=jnp.array([1 - t[0], t[0]]))


@pytest.mark.thorough
def test_a_mixture_weight_of_0():
    def plain(t, y):
        return jnp.log((1 - t[0]) * stats.norm.pdf(y) + t[0] * stats.norm.pdf(y, t[1])).sum()

    def mapped(t, y):
        return jax.vmap(mixture, (None, 0))(t, y).sum()

    t, y = np.array([0.0, 1.0]), np.array([-1, 0.3, 2])
    close(fj.observed(mapped, t, y[None]), -jax.jit(jax.hessian(plain))(t, y))
    third = jax.jit(jax.grad(lambda t: fj.observed(mixture, t, y).matrix.sum()))
    close(third(t), -jax.jit(jax.grad(lambda t: jax.hessian(plain)(t, y).sum()))(t))


@pytest.mark.thorough
def test_the_expected_information_at_a_mixture_weight_of_0():
    def terms(w, y):
        logs = stats.norm.logpdf(y[..., None], jnp.arange(2.0))
        return special.logsumexp(logs, axis=-1, b=jnp.stack([1 - w, w], axis=-1))

    model = fj.Model(terms, fj.support.independent(fj.support.real))
    close(fj.expected(model, np.zeros(2)), (np.e - 1) * np.eye(2), 1e-7, 1e-12)


def test_a_weight_of_0_still_masks_its_term():
    def loglik(t, y):
        return special.logsumexp(jnp.array([t * y, 0, 1e4 * t, np.nan]), b=np.array([1.0, 1, 0, 0]))

    close(fj.observed(loglik, 1.0, [2.0]), [[-1 / np.cosh(1) ** 2]])


@pytest.fixture
def B(rng):
    halves = rng.normal(size=(2, 4, 4))
    return halves + halves.mT


@pytest.mark.thorough
def test_a_log_determinant_at_tied_eigenvalues(B, rng):
    Q = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    y = np.array([[1, 1, 1, 1], [1, 1, 2, 2], [1, 3, 3, 3], [1, 1 + 1e-7, 1.001, 2], [1, 2, 3, 4]])

    def loglik(t, y):
        return jnp.log(jnp.linalg.eigvalsh(Q * y @ Q.T + jnp.tensordot(t[:2], B, 1)) + t[2]).sum()

    def exact(t):
        A = Q * (y[:, None] + t[2]) @ Q.T + np.tensordot(t[:2], B, 1)
        slopes = np.linalg.solve(A[:, None], np.stack([*B, np.eye(4)]))
        return np.einsum("naij,nbji->ab", slopes, slopes)

    t = np.array([0, 0, 0.5])
    total = jax.value_and_grad(lambda t: fj.observed(loglik, t, y).matrix.sum())
    value, third = jax.jit(total)(t)
    close(value, exact(t).sum())
    close(third, differences(lambda t: exact(t).sum(), t, 1e-4), 1e-7)


@pytest.mark.thorough
def test_other_symmetric_functions_of_tied_eigenvalues(B):
    def matrix(t):
        return jnp.eye(4) + jnp.tensordot(t, B, 1)

    def loglik(t, y):
        values = jnp.linalg.eigvalsh(matrix(t))
        return jnp.prod(y * values) + values @ (values - values.mean())

    def direct(t):
        A = np.eye(4) + np.tensordot(t, B, 1)
        return np.linalg.det(2 * A) + np.trace(A @ A) - np.trace(A) ** 2 / 4

    close(fj.observed(loglik, np.zeros(2), [2.0]), -hessian(direct, np.zeros(2)), 1e-7)


@pytest.mark.quick("max")
@pytest.mark.parametrize("f", [jnp.max, lambda v: abs(v).sum()])
def test_what_has_no_derivative_at_a_tie_is_refused(f):
    def loglik(t, y):
        return f(jnp.linalg.eigvalsh(jnp.array([[t[0], t[1]], [t[1], -t[0]]])))

    with pytest.raises(fj.DerivativeError):
        fj.scores(loglik, np.zeros(2), [0.0])


@pytest.mark.thorough
def test_eigenvalues_that_only_rounding_keeps_from_0(B, rng):
    B, v = B[0], rng.normal(size=4)

    def loglik(t, y):
        values = jnp.linalg.eigvalsh(y * np.outer(v, v) + t * B)
        return values.sum() - jnp.log1p(values).sum()

    for t, y in [(0.0, 1.0), (1e-14, 0.0)]:
        slope = np.linalg.solve(np.eye(4) + y * np.outer(v, v), B)
        close(fj.observed(loglik, t, [y]), [[-np.trace(slope @ slope)]])
