"""`minimise` on plain NumPy functions, so nothing is traced or compiled."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.special import expit

from fisherjax.core.optimise.box import Box
from fisherjax.core.optimise.minimise import minimise
from fisherjax.core.optimise.objective import Effort, Expansion, Objective, Value
from fisherjax.core.optimise.outcome import Outcome, Status

EPS = np.finfo(float).eps


def expanded(f):
    """`f` gives the terms of a sum, with the gradient and a matrix of that sum."""

    def expand(theta):
        terms, gradient, matrix = f(theta)
        parts = np.sum(terms), np.asarray(gradient, float), np.asarray(matrix, float)
        failed = ~np.all([np.isfinite(part).all() for part in parts])
        return Expansion(*parts, np.abs(terms).sum(), failed=failed)

    return expand


def objective(f):
    def value(theta):
        terms = f(theta)[0]
        return Value(np.sum(terms), EPS * np.abs(terms).sum(), np.float64(0))

    return Objective(expanded(f), value=value)


def search(f, start, lo=-np.inf, hi=np.inf, **effort) -> Outcome:
    start = np.asarray(start, float)
    box = Box(*(np.zeros_like(start) + end for end in (lo, hi)))
    effort = Effort(**{"steps": 500, "count": 1.0, "weight": 1.0} | effort)
    return minimise(f if isinstance(f, Objective) else objective(f), start, box, effort)


def squares(A, b):
    A = np.asarray(A, float)
    return lambda t: ((A @ t - b) ** 2 / 2, A.T @ (A @ t - b), A.T @ A)


def rosenbrock(t):
    return scipy.optimize.rosen(t), scipy.optimize.rosen_der(t), scipy.optimize.rosen_hess(t)


def logistic(y, X, ridge=0.0):
    def f(t):
        eta, sign = X @ t, 1 - 2 * np.asarray(y)
        terms = np.append(np.logaddexp(0, sign * eta), ridge * t**2 / 2)
        H = X.T * (expit(eta) * expit(-eta)) @ X + ridge * np.eye(len(t))
        return terms, X.T @ (sign * expit(sign * eta)) + ridge * t, H

    return f


A, B = np.array([[2.0, 1], [1, 3], [0, 1]]), np.array([1.0, -2, 4])


@pytest.mark.parametrize("units", [(1, 1), (1e-8, 1e8)])
def test_a_quadratic_in_any_units(units):
    found = search(squares(A * units, B), [0, 0])
    assert found.status == Status.CONVERGED
    assert found.steps <= 3
    assert_allclose(found.theta * units, np.linalg.lstsq(A, B)[0], 1e-12)
    assert_allclose(found.at.matrix, (A * units).T @ (A * units))


@pytest.mark.parametrize("start", [[-1.2, 1], [30, -30], [0, 0, 0, 0, 0, 0]])
def test_rosenbrock(start):
    found = search(rosenbrock, start)
    assert found.status == Status.CONVERGED
    assert_allclose(found.theta, 1, 1e-8)


def test_too_few_steps_end_where_the_search_can_go_on():
    found = search(rosenbrock, [-1.2, 1], steps=3)
    assert found.status == Status.GOING
    assert found.at.value < scipy.optimize.rosen([-1.2, 1])
    assert_allclose(search(rosenbrock, found.theta).theta, 1, 1e-8)


def test_a_bound_is_met_exactly_and_never_crossed():
    def inside(t):
        assert t[0] <= 0.5
        return rosenbrock(t)

    found = search(inside, [-1.2, 1], hi=[0.5, np.inf])
    assert found.status == Status.CONVERGED
    assert found.theta[0] == 0.5
    assert_allclose(found.theta[1], 0.25, 1e-10)


def test_a_start_on_a_bound_can_leave_it():
    assert_allclose(search(rosenbrock, [0, 0], lo=0).theta, 1, 1e-8)


def test_a_held_parameter():
    found = search(rosenbrock, [-2, 0], lo=[-2, -np.inf], hi=[-2, np.inf])
    assert found.status == Status.CONVERGED
    assert found.theta[0] == -2
    assert_allclose(found.theta[1], 4, 1e-10)


def test_a_start_on_a_saddle_leaves_it():
    def wells(t):
        u, v = t
        return [u**2, (v**2 - 1) ** 2], [2 * u, 4 * v * (v**2 - 1)], np.diag([2, 12 * v**2 - 4])

    found = search(wells, [0, 0])
    assert found.status == Status.CONVERGED
    assert_allclose(abs(found.theta), [0, 1], atol=1e-8)


def test_a_redundancy_converges_without_running_along_it():
    found = search(squares([[1, 2], [1, 2]], [2, 4]), [0, 0], count=2.0)
    assert found.status == Status.CONVERGED
    assert_allclose(found.theta @ [1, 2], 3, 1e-10)
    assert abs(found.theta).max() <= 3
    assert not found.levels_off


@pytest.mark.parametrize("sign", [1, -1])
def test_separation_diverges_and_leaves_the_rest_right(sign):
    X = np.array([[1.0, 0], [1, 0], [1, 0], [0, sign], [0, sign]])
    found = search(logistic([0, 1, 1, 1, 1], X), [0, 0], count=5.0)
    assert found.status == Status.DIVERGING
    assert found.limits.tolist() == [0, sign]
    assert_allclose(found.theta[0], np.log(2), 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda t: (-t, [-1], [[0]]),
        lambda t: (-(t**2), -2 * t, [[-2]]),
        lambda t: (np.log(t), 1 / t, [-1 / t**2]),
    ],
    ids=["a slope", "a dome", "a pole"],
)
def test_an_unbounded_function(f):
    assert search(f, [1]).status == Status.UNBOUNDED


def test_a_kink():
    y = np.array([-3, 0.2, 0.7, 1.5, 9])

    def deviations(curvature):
        return lambda t: (abs(t - y), [np.where(t < y, -1, 1).sum()], [[curvature]])

    kinked = replace(objective(deviations(0)), first=expanded(deviations(len(y))))
    found = search(kinked, [5], count=5.0, smooth=False)
    assert found.status == Status.KINK
    assert_allclose(found.theta, 0.7, 1e-7)


def with_a_domain(t):
    return [t, -np.log(t)], 1 - 1 / t, [1 / t**2]


def test_a_step_out_of_the_domain_is_taken_back():
    found = search(with_a_domain, [50])
    assert found.status == Status.CONVERGED
    assert_allclose(found.theta, 1, 1e-8)


def test_a_bad_start():
    found = search(with_a_domain, [-1])
    assert found.status == Status.BAD_START
    assert found.theta == -1


def test_a_rough_stage_saves_exact_steps_and_leaves_no_trace():
    def run(rough):
        points = []
        counted = expanded(lambda t: points.append(t) or rosenbrock(t))
        both = replace(objective(rosenbrock), second=counted, rough=rough)
        assert_allclose(search(both, [-1.2, 1], closeness=1e-4).theta, 1, 1e-8)
        return len(points)

    assert 3 * run(expanded(lambda t: rosenbrock(t - 1e-3))) < run(None)


@pytest.mark.parametrize("seed", range(25))
def test_a_bounded_convex_function_against_scipy(seed):
    rng = np.random.default_rng(seed)
    n, p = 40, rng.integers(1, 9)
    X, y = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)), rng.integers(0, 2, n)
    lo = np.where(rng.random(p) < 0.5, -rng.exponential(0.1, p), -np.inf)
    hi = np.where(rng.random(p) < 0.5, rng.exponential(0.1, p), np.inf)
    start, units = np.clip(5 * rng.normal(size=p), lo, hi), 10 ** rng.uniform(-4, 4, p)
    f = logistic(y, X, ridge=0.1)

    def rescaled(t):
        terms, gradient, H = f(t / units)
        return terms, gradient / units, H / np.outer(units, units)

    want = scipy.optimize.minimize(
        lambda t: (f(t)[0].sum(), f(t)[1]),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(lo, hi),
        options={"ftol": 0, "gtol": 1e-10},
    )
    found = search(rescaled, start * units, lo * units, hi * units, count=float(n))
    assert found.status == Status.CONVERGED
    assert found.at.value <= want.fun + 1e-12
    assert_allclose(found.theta / units, want.x, atol=1e-6)
