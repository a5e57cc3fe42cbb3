"""Where JAX alone gives NaN, or a derivative that is finite and wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.scipy import special, stats
from oracle import agrees, close, dense

import fisherjax as fj


@pytest.mark.thorough
def test_betaln_at_equal_arguments():
    a = scipy.special.polygamma(1, 2) - scipy.special.polygamma(1, 4)
    b = -scipy.special.polygamma(1, 4)
    F = fj.observed(lambda p, y: stats.beta.logpdf(y, p[0], p[1]), [2.0, 2.0], [0.3])
    close(F.matrix, [[a, b], [b, a]])
    assert a == pytest.approx(0.3611, abs=1e-4)


@pytest.mark.thorough
def test_betaln_at_equal_arguments_in_one_row_inside_a_scan():
    def loglik(betaln):
        return lambda p, y: jax.lax.scan(lambda c, v: (c - betaln(p[0] * v, p[1]), None), 0.0, y)[0]

    def plain(a, b):
        return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)

    y = np.array([[0.5, 3.0], [1.0, 2.0]])
    close(
        fj.observed(loglik(special.betaln), [2.0, 2.0], y).matrix,
        dense(loglik(plain), np.full(2, 2.0), y)[1],
    )


@pytest.mark.thorough
@pytest.mark.parametrize("z", [-1e8, -1e4, -100, -20.1, -19.9, -5, 0, 3, 8, 30, 1e3])
def test_log_ndtr_in_both_tails(z):
    ratio = np.sqrt(2 / np.pi) / scipy.special.erfcx(-z / np.sqrt(2))
    curvature = 1 - z**-2 + 6 * z**-4 - 50 * z**-6 if z <= -100 else ratio * (z + ratio)

    def loglik(p, y):
        return stats.norm.logcdf(p + y)

    assert fj.scores(loglik, 0.0, [z])[0, 0] == pytest.approx(ratio, rel=1e-11, abs=0)
    assert fj.observed(loglik, 0.0, [z]).matrix[0, 0] == pytest.approx(curvature, rel=1e-9, abs=0)


@pytest.mark.parametrize("eta", [-50.0, 0.0, 50.0])
def test_logaddexp_has_its_curvature_in_both_tails(eta):
    F = fj.observed(lambda p, y: -jnp.logaddexp(y, p), eta, [0.0, -np.inf])
    assert F.matrix[0, 0] == pytest.approx(0.25 / np.cosh(eta / 2) ** 2, rel=1e-13, abs=0)


def test_a_softplus_in_pieces_at_its_joint():
    def loglik(b, y, x):
        z = x @ b
        return y * z - jnp.maximum(z, 0) - jnp.log1p(jnp.exp(-jnp.abs(z)))

    x = np.arange(12.0).reshape(4, 3)
    twin = lambda b, y, x: y * (x @ b) - jnp.log1p(jnp.exp(x @ b))  # noqa: E731
    agrees(loglik, np.zeros(3), np.array([0.0, 1, 1, 0]), x, twin=twin)


@pytest.mark.thorough
@pytest.mark.parametrize("function", [fj.scores, fj.observed, fj.empirical])
def test_a_wrong_slope_at_a_single_row_among_many(function):
    def loglik(p, y):
        z = p["kappa"] - y
        return jnp.log(special.i0e(-z)) + jnp.abs(z) - p["other"] ** 2

    y = np.linspace(1, 2, 30_000)
    y[29_000] = 0
    with pytest.raises(fj.DerivativeError, match=r"in kappa disagrees .* row 29000\b"):
        function(loglik, {"kappa": 0.0, "other": 1.0}, y)


@jax.custom_vjp
def stale_square(v):
    return v**2


stale_square.defvjp(lambda v: (v**2, jax.lax.stop_gradient(v)), lambda v, g: (2 * v * g,))


@pytest.mark.quick("1")
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_custom_vjp_that_stops_its_residual(unit, rng):
    def loglik(p, y):
        return -stale_square((y - p) / unit)

    y = unit * rng.normal(size=9)
    close(fj.scores(loglik, unit, y)[:, 0], 2 * (y - unit) / unit**2)
    with pytest.raises(fj.DerivativeError, match="custom_vjp"):
        fj.observed(loglik, unit, y)
    assert np.isnan(jax.jit(lambda p: fj.observed(loglik, p, y).matrix)(unit)).all()


def test_a_rule_that_is_one_per_cent_off_in_one_parameter(rng):
    off = jax.custom_jvp(jnp.sin)
    off.defjvp(lambda v, dv: (jnp.sin(v[0]), 1.01 * jnp.cos(v[0]) * dv[0]))
    params, y, x = {"b": np.ones(20), "w": 0.3}, rng.normal(size=99), rng.normal(size=(99, 20))
    with pytest.raises(fj.DerivativeError, match="in w disagrees"):
        fj.scores(lambda p, y, x: -((y - x @ p["b"] - off(p["w"])) ** 2), params, y, x)


def test_a_special_case_that_is_flat():
    def box_cox(power, y):
        return -(jnp.where(power == 0, jnp.log(y), (y**power - 1) / power) ** 2)

    close(fj.scores(box_cox, 0.0, [2.0, 3.0])[:, 0], -(np.log([2, 3]) ** 3), 1e-7)
    assert np.isnan(jax.jit(lambda power: fj.scores(box_cox, power, [2.0, 3.0]))(0.0)).all()


def test_a_solver_that_stops_before_its_derivative_has_converged():
    def loglik(p, y):
        root = jax.lax.while_loop(
            lambda r: abs(r * r - p) > 1e-12, lambda r: (r + p / r) / 2, jnp.ones(())
        )
        return -((y - root) ** 2)

    close(fj.scores(loglik, 4.0, [3.0]), [[0.5]])
    with pytest.raises(fj.DerivativeError, match="stops early"):
        fj.scores(loglik, 1.0, [3.0])


def laplace(p, y):
    return stats.laplace.logpdf(y, p["mu"], p["b"])


@pytest.mark.quick("5-1")
@pytest.mark.parametrize(("n", "unit"), [(5, 1), (200, 1e-6), (201, 1e6), (40_000, 1)])
def test_a_laplace_location_has_no_hessian_but_has_scores(n, unit, rng):
    y = unit * rng.laplace(size=n)
    params = {"mu": np.median(y), "b": unit}
    with pytest.raises(fj.DerivativeError, match=r"score of mu jumps.* fj\.empirical"):
        fj.observed(laplace, params, y)
    close(fj.empirical(laplace, params, y).matrix[1, 1], n / unit**2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "size",
    [
        lambda r: jnp.sqrt(3 * r**2),
        lambda r: jnp.linalg.norm(r[None]),
        lambda r: r * (2 * (r / 99 + 1).astype(int) - 1),
    ],
)
def test_an_absolute_value_in_disguise(size, rng):
    with pytest.raises(fj.DerivativeError, match="jumps"):
        fj.observed(lambda mu, y: -size(y - mu), 0.0, rng.laplace(size=50))


def test_a_laplace_scale_alone_is_regular(rng):
    agrees(lambda b, y: laplace({"mu": 0.0, "b": b}, y), 1.0, rng.laplace(size=50))


def test_kinks_in_a_regression_a_joint_model_and_under_jit(rng):
    x, y = rng.normal(size=(300, 4)), rng.normal(size=300)

    def quantile(b, y, x):
        r = y - x @ b
        return -r * (0.3 - (r < 0)) - b @ b

    for model in (quantile, fj.joint(quantile), fj.joint(lambda *a: quantile(*a).sum())):
        with pytest.raises(fj.DerivativeError, match="jumps"):
            fj.observed(model, np.zeros(4), y, x)
    assert np.isnan(jax.jit(lambda b: fj.observed(quantile, b, y, x).matrix)(np.zeros(4))).all()


PIECEWISE = {
    "Huber": lambda r, x, p: -jnp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5),
    "two-piece normal": lambda r, x, p: -((r / jnp.where(r > 0, 1, 3)) ** 2),
    "a floor that is far away": lambda r, x, p: jnp.log(jnp.maximum(stats.norm.pdf(r), 1e-300)),
    "a bend in the mean": lambda r, x, p: -((r - jax.nn.relu(x[0] - p[0])) ** 2),
    "a sharp mixture": lambda r, x, p: jnp.log(jnp.abs(jnp.exp(-(r**2)) + jnp.exp(-99 * r**2))),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", PIECEWISE)
@pytest.mark.parametrize(("n", "offset"), [(8, 0), (3000, 1e6)])
def test_piecewise_functions_with_a_hessian_are_accepted(name, n, offset, rng):
    def loglik(p, y, x):
        return PIECEWISE[name](y - p[3] - x @ p[:3], x, p)

    y, x = offset + 2 * rng.normal(size=n), rng.normal(size=(n, 3))
    agrees(loglik, np.array([0.1, 0.2, 0.3, offset]), y, x, tolerance=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "term",
    [
        lambda p, y, x: jnp.where(y > 0, jnp.sqrt(y * jnp.exp(x @ p)), 0),
        lambda p, y, x: jnp.where(y <= 0, 0, p[0] ** 2 * jnp.log(y)),
        lambda p, y, x: jnp.where(y > 0, jnp.sin(x @ p + p[0] * jnp.log(y)), p[1] ** 2),
        lambda p, y, x: jnp.where(x > 0, (x * p[0]) ** p, 0).sum(),
        lambda p, y, x: jnp.where(jnp.isnan(z := jnp.sqrt(y * p[0] - 0.1)), 0, z),
        lambda p, y, x: jnp.where(y > 0, (z := jnp.sqrt(y * p[0])), 0) + jnp.where(y > 0, z**3, 1),
        lambda p, y, x: y * jnp.where(p[0] > 0, p[1] ** 3, jnp.sqrt(-p[0])),
        lambda p, y, x: jax.lax.scan(
            lambda c, v: (c + jnp.where(v > 0, jnp.sqrt(v * p[0]), 0), None), 0.0, x
        )[0],
    ],
)
def test_an_invalid_branch_that_is_not_selected(term, rng):
    """Forward mode is right here, and is the oracle."""
    p, y, x = np.array([0.5, 0.7, 0.9]), np.array([-1.0, 0, 1, 2]), rng.normal(size=(4, 3))

    def values(p):
        return jax.vmap(term, (None, 0, 0))(p, y, x)

    def information(p):
        return fj.observed(term, p, y, x).matrix

    close(fj.scores(term, p, y, x), jax.jit(jax.jacfwd(values))(p))
    close(information(p), -jax.jit(jax.jacfwd(jax.jacfwd(values)))(p).sum(0))
    slope = (information(p + 1e-5) - information(p - 1e-5)).sum() / 2e-5
    close(jax.grad(lambda p: information(p).sum())(p).sum(), slope, 1e-6)


@pytest.mark.quick("<lambda>-y1-ModelError-logcdf")
@pytest.mark.parametrize(
    ("loglik", "y", "error", "message"),
    [
        (lambda p, y: -((y + p - 1) ** 1.5), [1.0, 0], fj.DerivativeError, "power at 0"),
        (lambda p, y: jnp.log(stats.norm.cdf(p * y)), [1.0, -40], fj.ModelError, "logcdf"),
        (lambda p, y: stats.poisson.logpmf(y, p), [1, 2.5], fj.ModelError, "whole number"),
        (lambda p, y: -(p**2) + jnp.log(y), [1, -1], fj.ModelError, "support"),
        (lambda p, y: -(p**2) + jnp.log1p(y), [1, -1], fj.ModelError, "support"),
        (lambda p, y: -(p**2) - special.gammaln(y), [-0.5, -1], fj.ModelError, "support"),
        (lambda p, y: -((y - p) ** 2), [1, np.inf], fj.ModelError, "support"),
    ],
)
def test_what_is_not_finite_names_its_row(loglik, y, error, message):
    with pytest.raises(error, match=rf"in row 1\b.*{message}"):
        fj.observed(loglik, 1.0, y)
    alone = fj.observed(loglik, 1.0, y[:1]).matrix
    close(fj.observed(loglik, 1.0, y, weights=[1, 0]).matrix, alone)


def test_a_certain_outcome_has_derivatives():
    close(fj.observed(lambda p, y: stats.poisson.logpmf(y, p * y), 1.0, [1, 0]).matrix, [[1]])
    close(fj.scores(lambda p, y: stats.bernoulli.logpmf(1, p * y), 1.0, [0.5, 1]), [[1], [1]])
    with pytest.raises(fj.DerivativeError, match="row 1"):  # JAX's binomial is a constant at p = 1
        fj.scores(lambda p, y: stats.binom.logpmf(3, 3, p * y), 1.0, [0.5, 1])


def test_scores_that_are_not_finite():
    with pytest.raises(fj.DerivativeError, match=r"first derivative in b is not finite in row 1\b"):
        fj.scores(lambda p, y: p["a"] + jnp.sqrt(p["b"] - y), {"a": 0.0, "b": 1.0}, [0.0, 1.0])


@pytest.mark.thorough
def test_repeated_eigenvalues():
    def loglik(p, y):
        return -jnp.log(jnp.linalg.eigvalsh(jnp.array([[p[0], y * p[1]], [y * p[1], p[0]]]))[0])

    with pytest.raises(fj.DerivativeError, match=r"row 1\b.*repeated eigenvalues"):
        fj.observed(loglik, [2.0, 0.5], [1.0, 0.0])


@pytest.mark.thorough
def test_functions_without_a_rule():
    with pytest.raises(fj.DerivativeError, match=r"no first derivative.*custom_jvp"):
        fj.scores(jax.lax.zeta, 2.0, [0.5])

    ruled = jax.custom_jvp(lambda a, y: special.gammainc(a, y))
    ruled.defjvps(lambda da, _, a, y: jax.lax.igamma_grad_a(a, y) * da, None)
    slope = np.diff(scipy.special.gammainc([2 - 1e-5, 2 + 1e-5], 0.5)) / 2e-5
    close(fj.scores(ruled, 2.0, [0.5])[0], slope, 1e-8)
    with pytest.raises(fj.DerivativeError, match=r"no second derivative.*fj\.empirical"):
        fj.observed(ruled, 2.0, [0.5])


@pytest.mark.thorough
def test_a_quadratic_in_calendar_years():
    years = np.arange(1990, 2021)

    def loglik(b, y, t):
        return -((y - b[0] - b[1] * t - b[2] * t**2) ** 2) / 2

    R = np.linalg.qr(np.vander(years * 1.0, 3, increasing=True), mode="r")
    stderr = fj.observed(loglik, np.zeros(3), np.zeros(31), years.astype(np.float32)).stderr()
    np.testing.assert_allclose(stderr, np.linalg.norm(np.linalg.inv(R), axis=1), rtol=1e-4)
    with pytest.warns(fj.SingularWarning):
        F = fj.observed(loglik, np.zeros(3), np.zeros(31), years, dtype=jnp.float32)
        assert np.isinf(F.stderr()).all()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "term",
    [
        lambda p, y: jax.vmap(lambda a: jnp.logaddexp(a, p * y))(p),
        lambda p, y: jax.vmap(jnp.logaddexp, (0, 1))(jnp.outer(p, p**2), jnp.outer(p * y, p)),
        lambda p, y: jax.vmap(lambda a: special.xlogy(a, p * y))(p),
    ],
)
def test_functions_with_our_own_rule_under_the_users_vmap(term):
    def loglik(p, y):
        return jnp.sum(jnp.array([[0, 1], [2, 3]]) * term(p, y))

    agrees(loglik, np.array([0.3, 0.8]), np.array([1.0, 2.0]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "solve",
    [
        jnp.linalg.solve,
        lambda A, y: jnp.linalg.inv(A) @ y,
        lambda A, y: jax.scipy.linalg.solve(A, y, assume_a="pos"),
    ],
)
def test_linear_solves(solve, rng):
    def loglik(p, y):
        return -y @ solve(jnp.array([[p[0], p[1]], [p[1], 1]]), y) / 2

    agrees(loglik, np.array([1.2, 0.3]), rng.normal(size=(9, 2)))


@pytest.mark.thorough
@pytest.mark.parametrize("counts", [1, 1e5, 1e9])
def test_an_exact_fit_passes_the_checks(counts):
    def mean(p, x):
        return jnp.maximum(counts * jnp.exp(p[0] + p[1] * x), 1e-9)

    def loglik(p, y, x):
        return y * jnp.log(mean(p, x)) - mean(p, x)

    p, x = np.array([0.1, -0.5]), np.linspace(0, 1, 30)
    y, X = mean(p, x), np.vander(x, 2, increasing=True)
    for model in (loglik, fj.joint(lambda *a: loglik(*a).sum())):
        close(fj.observed(model, p, y, x).matrix, X.T * y @ X)
    assert np.abs(fj.scores(loglik, p, y, x)).max() < 1e-14 * counts


def test_a_complex_residual_of_zero():
    t = np.arange(3.0)
    F = fj.observed(lambda w, y, t: -(abs(y - jnp.exp(1j * w * t)) ** 2), 0.0, t * 0j + 1, t)
    close(F.matrix, [[10]])


@pytest.mark.quick("float32-0")
@pytest.mark.parametrize(("dtype", "offset"), [(jnp.float32, 0), (jnp.float64, 1e6)])
def test_a_step_that_moves_nothing_does_not_confirm_a_zero_hessian(dtype, offset, rng):
    def loglik(p, y, x):
        return -stale_square(p + x - offset - y)

    y, x = rng.normal(size=9), offset + rng.normal(size=9)
    with pytest.raises(fj.DerivativeError, match="disagrees"):
        fj.observed(loglik, 0.3, y, x, dtype=dtype)


@pytest.mark.thorough
def test_an_ordered_probit_with_infinite_ends(rng):
    def model(end):
        def loglik(p, y, x):
            cuts = jnp.concatenate([jnp.array([-end]), p[:2], jnp.array([end])]) - x * p[2]
            return jnp.log(stats.norm.cdf(cuts[y + 1]) - stats.norm.cdf(cuts[y]))

        return loglik

    agrees(
        model(np.inf),
        np.array([-0.5, 0.5, 1]),
        np.arange(9) % 3,
        rng.normal(size=9),
        twin=model(30.0),
    )
