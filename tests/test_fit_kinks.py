"""Errors at kinks: the Hessian beside one whose jump has mean zero, and a refusal at any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from oracle import cases, close

import fisherjax as fj

X = np.linspace(0, 10, 60)
Y = 1 + 0.5 * X + 1.5 * np.maximum(X - 6, 0) + np.random.default_rng(9).normal(0, 0.7, 60)
START = np.array([0, 1, 1, 5.0])
HINGES = [
    lambda x, c: jnp.maximum(x - c, 0),
    lambda x, c: jax.nn.relu(x - c),
    lambda x, c: (x - c) * (x > c),
    lambda x, c: (x - c + abs(x - c)) / 2,
    lambda x, c: jnp.interp(x - c, np.array([-99.0, 0, 99]), np.array([0.0, 0, 99])),
    lambda x, c: jax.lax.cond(x > c, lambda: x - c, lambda: 0 * x),
    lambda x, c: jnp.clip(x, c, None) - c,
    lambda x, c: jnp.max(jnp.stack([x - c, 0 * x]), axis=0),
]


def line(p, x, hinge=HINGES[0]):
    return p[0] + p[1] * x + p[2] * hinge(x, p[3])


def wider_side(p, y, sigma):
    """The observed and the sandwich errors in closed form, on the side where they are larger."""
    sides = []
    for side in (-1e-6, 1e-6):
        on = p[3] + side < X
        J = np.c_[X**0, X, (X - p[3]) * on, -p[2] * on]
        r = y - J[:, :3] @ p[:3]
        H = J.T @ J
        H[2, 3] = H[3, 2] = H[2, 3] + r @ on
        B = np.linalg.inv(H)
        sides.append(np.sqrt([np.diag(sigma**2 * B), np.diag(B @ (J.T * r**2) @ J @ B)]))
    assert not np.allclose(*sides, rtol=1e-3), "The estimate is on no kink."
    return max(sides, key=lambda errors: errors[0].prod())


@pytest.mark.thorough
@pytest.mark.parametrize("hinge", cases(HINGES, quick=3))
def test_a_breakpoint_on_a_data_point(hinge):
    result = fj.fit(fj.gaussian(lambda p, x: line(p, x, hinge), 0.7), START, Y, X)
    found = [result.stderr(), result.with_cov("sandwich").stderr()]
    close(found, wider_side(np.asarray(result.params), Y, 0.7), 1e-5)


@pytest.mark.thorough
def test_the_sandwich_of_least_squares_in_large_units():
    result = fj.fit(fj.gaussian(line, 1.0), START * [1, 10, 10, 1], 10 * Y, X, cov="sandwich")
    close(result.stderr(), wider_side(np.asarray(result.params), 10 * Y, 1)[1], 1e-5)


@pytest.mark.quick("<lambda>0")
@pytest.mark.parametrize(
    "fit",
    cases(
        [
            lambda: fj.fit(
                fj.joint(lambda p, y, x: -((y - line(p, x)) ** 2).sum() / 2), START, Y, X
            ),
            lambda: fj.fit(lambda p, v: -((v[0] - line(p, v[1])) ** 2) / 2, START, np.c_[Y, X]),
            lambda: fj.fit(fj.gaussian(lambda p: line(p, X), 1.0), START, Y[None]),
            lambda: fj.fit(fj.gaussian(line, 1.0), START, Y, X, prior=lambda p: -1e-9 * abs(p[0])),
            lambda: jax.jit(lambda y: fj.fit(fj.gaussian(line, 1.0), START, y, X))(Y),
        ],
        quick=2,
    ),
)
def test_a_breakpoint_however_the_data_are_passed(fit):
    result = fit()
    close(result.stderr(), wider_side(np.asarray(result.params), Y, 1)[0], 1e-5)


@pytest.mark.quick("on the kink")
@pytest.mark.parametrize("counts", [[20, 30], [19, 35]], ids=["Asimov", "on the kink"])
def test_a_morphing_reports_the_side_with_the_larger_variances(counts):
    nominal, up, down = np.array([[20.0, 30], [4, -1], [1, 0.5]])

    def loglik(alpha, n, x):
        return stats.poisson.logpmf(n, x[0] + alpha * jnp.where(alpha > 0, x[1], x[2]))

    result = fj.fit(loglik, 0.7, counts, np.c_[nominal, up, down], prior=stats.norm.logpdf)
    assert abs(result.params) < 1e-7
    close(result.stderr(), (1 + counts @ (down / nominal) ** 2) ** -0.5, 1e-5)


def egarch(p, y, density=lambda z: -(z**2) / 2):
    def step(level, e):
        z = e * jnp.exp(-level / 2)
        return p[1] + p[2] * (abs(z) - 0.7979) + p[3] * z + p[4] * level, density(z) - level / 2

    return jax.lax.scan(step, 0.0, y - p[0])[1]


def returns():
    rng, y, level = np.random.default_rng(1), np.zeros(1000), 0
    for i in range(1000):
        z = rng.normal()
        y[i], level = 0.05 + np.exp(level / 2) * z, 0.2 * (abs(z) - 0.7979) - 0.1 * z + 0.95 * level
    return y


@pytest.mark.thorough
@pytest.mark.parametrize("model", cases([egarch, lambda p, y: egarch(p, y).sum()], quick=1))
def test_an_egarch_whose_mean_is_one_of_the_returns(model):
    y = returns()
    result = fj.fit(fj.joint(model), np.array([0, 0, 0.1, 0, 0.9]), y)
    assert abs(y - result.params[0]).min() < 1e-9
    hessian = jax.jit(jax.hessian(lambda p: -egarch(p, y).sum()))
    wider = min(
        (hessian(result.params + h) for h in (-1e-8, 1e-8)),
        key=lambda H: -np.diag(np.linalg.inv(H)).prod(),
    )
    close(result.stderr(), np.diag(np.linalg.inv(wider)) ** 0.5, 1e-4)


def lasso(b, y, x, n=60):
    return -((y - b[0] - b[1] * jnp.sin(9 * x)) ** 2) / 2 - 40 * abs(b[1]) / n


MISSED = {
    "L1 in each row": lambda: fj.fit(lasso, np.ones(2), Y, X),
    "L1 in a total": lambda: fj.fit(fj.joint(lambda *a: lasso(*a).sum()), np.ones(2), Y, X),
    "L1 beside a hinge": lambda: fj.fit(
        fj.gaussian(lambda p, x: line(p, x) + p[4] * jnp.sin(9 * x), 0.7),
        *(np.append(START, 1), Y, X),
        prior=lambda p: -40 * abs(p[4]),
    ),
    "Laplace around a hinge": lambda: fj.fit(lambda p, y, x: -abs(y - line(p, x)), START, Y, X),
    "the response in x": lambda: fj.fit(lambda m, _, y: -abs(y - m) - m**2 / 99, 0.0, X[1:], Y[1:]),
    "a Laplace EGARCH": lambda: fj.fit(
        fj.joint(lambda p, y: egarch(p, y, lambda z: -abs(z))), [0, 0, 0.1, 0, 0.9], returns()
    ),
    "a quantile of a curve": lambda: fj.fit(
        lambda p, y, x: -(r := 1e4 * y - p[0] * jnp.exp(p[1] * x)) * (0.3 - (r < 0)),
        [1e4, 0.2],
        Y,
        X,
    ),
}


@pytest.mark.quick("L1 in a total")
@pytest.mark.parametrize("name", cases(MISSED, quick=4))
def test_jumps_of_one_sign_have_no_observed_errors(name):
    with pytest.raises(fj.DerivativeError, match="jumps"):
        MISSED[name]().stderr()


def gev(t, y):
    """The value that must be positive, and the log-density as a function of it."""
    z = 1 + t[2] * (y - t[0]) / t[1]
    return z, lambda z: -jnp.log(t[1]) - (1 + 1 / t[2]) * jnp.log(z) - z ** (-1 / t[2])


GUARDS = [
    lambda z, f: jnp.where(z > 0, f(z), -jnp.inf),
    lambda z, f: jnp.where(z <= 0, -1e10, f(jnp.where(z <= 0, 1, z))),
    lambda z, f: f(jnp.maximum(z, 1e-12)),
    lambda z, f: jax.lax.cond(z > 0, f, lambda z: -jnp.inf, z),
    lambda z, f: f(abs(z)) + jnp.log(z > 0),
]


@pytest.mark.quick("<lambda>1")
@pytest.mark.parametrize("guard", cases(GUARDS, quick=3))
def test_a_guard_of_the_support_is_no_kink(guard):
    for seed in range(4):
        y = scipy.stats.genextreme.rvs(0.2, size=500, random_state=seed)
        result = fj.fit(lambda t, y: guard(*gev(t, y)), np.array([0, 2, 0.1]), y)
        H = jax.hessian(lambda t, y=y: -(lambda z, f: f(z))(*gev(t, y)).sum())(result.params)
        close(result.covariance(), np.linalg.inv(H), 1e-6)
        close(fj.observed(lambda t, y: guard(*gev(t, y)), result.params, y).matrix, H)


SMOOTHED = [
    lambda r, width: jnp.sqrt(r**2 + width**2),
    lambda r, width: jnp.where(abs(r) < width, r**2 / (2 * width), abs(r) - width / 2),
    lambda r, width: width * jnp.logaddexp(r / width, -r / width),
]


@pytest.mark.thorough
@pytest.mark.parametrize("loss", cases(SMOOTHED, quick=1))
def test_a_median_whose_kink_is_rounded_off(loss, rng):
    y = 100 * rng.laplace(size=401)

    def median(y, width):
        return fj.fit(lambda m, y: -loss(y - m, width), 0.0, y, cov="sandwich")

    sharp, wide = median(y, 1e-3), median(y, 100.0)
    close(sharp.params, np.median(y), 1e-3)
    with pytest.raises(fj.DerivativeError, match="slightly smoothed"):
        sharp.stderr()
    slopes = jax.vmap(jax.grad(loss), (0, None))(y - wide.params, 100.0)
    bends = jax.vmap(jax.hessian(loss), (0, None))(y - wide.params, 100.0)
    close(wide.stderr(), np.linalg.norm(slopes) / bends.sum(), 1e-6)
    traced = jax.jit(lambda width: median(y, width).stderr())
    assert np.isnan(traced(1e-3))
    close(traced(100.0), wide.stderr(), 1e-6)


def test_a_group_penalty_is_a_cusp_and_not_unbounded(rng):
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 3))])
    y = X @ [1, 1, 0, 0] + rng.normal(size=200)
    with pytest.raises(fj.FitError, match="cusp") as error:
        fj.fit(
            lambda b, y, x: stats.norm.logpdf(y, x @ b),
            *(np.ones(4), y, X),
            prior=lambda b: -50 * jnp.linalg.norm(b[2:]),
        )
    close(error.value.params, [*np.linalg.lstsq(X[:, :2], y)[0], 0, 0], 1e-6)


@pytest.mark.thorough
def test_a_flat_group_effect_under_hubers_loss_leaves_the_slope_its_error(rng):
    X = np.column_stack([np.repeat(np.eye(20), 2, axis=0), rng.normal(size=40)])
    y = X[:, -1] + rng.normal(size=40) / 2 + 20 * (np.arange(40) == 0)

    def loglik(b, y, x):
        r = abs(y - x @ b)
        return -jnp.where(r < 1, r**2 / 2, r - 0.5)

    with pytest.warns(fj.SingularWarning):
        result = fj.fit(loglik, np.linalg.lstsq(X, y)[0], y, X, cov="sandwich")
        errors = result.stderr()
    r = y - X @ result.params
    influence = (X * r.clip(-1, 1)[:, None]) @ np.linalg.pinv(X.T * (abs(r) < 1) @ X)
    assert np.isinf(errors[0])
    close(errors[-1], np.linalg.norm(influence[:, -1]), 1e-6)
