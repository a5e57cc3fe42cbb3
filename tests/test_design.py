"""Approximate designs, against closed forms and the equivalence theorem in plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.polynomial import legendre
from oracle import LINEAR, LOGISTIC, POLYNOMIAL, QUADRATIC, close

import fisherjax as fj
from fisherjax import design
from fisherjax.design import box, optimize

LINE, SQUARE, ones = box(-1, 1), box([-1, -1], 1), np.ones


def certified(d, value=None, tolerance=1e-7):
    assert 1 - 1e-6 < d.efficiency_bound <= 1
    assert (d.weights > 0).all() and d.weights.sum() == pytest.approx(1)
    if value is not None:
        assert d.value == pytest.approx(value, rel=tolerance, abs=tolerance)
    return d


@pytest.mark.thorough
@pytest.mark.parametrize("degree", [5, 20])
def test_a_polynomial_is_supported_on_the_lobatto_points(degree):
    d = certified(optimize(POLYNOMIAL, ones(degree + 1), LINE))
    points = np.r_[-1, legendre.Legendre.basis(degree).deriv().roots(), 1]
    np.testing.assert_allclose(d.points, points, atol=1e-6)
    np.testing.assert_allclose(d.weights, 1 / (degree + 1), atol=1e-7)
    gaps = (points - points[:, None])[np.triu_indices(degree + 1, 1)]
    close(d.value, (degree + 1) * np.log(degree + 1) - 2 * np.log(gaps).sum(), 1e-8)
    assert "points of the box" in str(d) and len(d.checked) == len(d.sensitivity) > 2000


@pytest.mark.parametrize("scale", [ones(6), np.logspace(-6, 6, 6)])
@pytest.mark.parametrize("seed", range(3))
def test_the_equivalence_theorem_holds_on_random_candidates(seed, scale):
    rng = np.random.default_rng(seed)
    X = [rng.normal(size=(500, 6)), rng.integers(-1, 2, (500, 6)) * 1.0][seed % 2]
    for criterion in design.D, design.A:
        d = certified(optimize(LINEAR, ones(6), X * scale, criterion))
        P = np.linalg.inv((d.points / scale).T * d.weights @ (d.points / scale))
        N = P if criterion is design.D else P / scale**2 @ P
        level = 6 if criterion is design.D else P.diagonal() @ scale**-2
        assert (X @ N * X).sum(axis=1).max() < level * (1 + 1e-6)
        assert len(d.weights) <= 22 and d.value == pytest.approx(
            float(criterion(d.fisher)), rel=1e-8
        )


@pytest.mark.parametrize("seed", range(4))
def test_c_optimal_designs_match_elfvings_linear_programme(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 6))
    c = X[:2].sum(axis=0) if seed % 2 else 4 * rng.normal(size=6)
    X[:2] *= 3  # which makes the first kind singular
    least = scipy.optimize.linprog(ones(400), A_eq=np.hstack([X.T, -X.T]), b_eq=c)
    d = certified(optimize(LINEAR, ones(6), X, design.c(lambda t: t @ c)), least.fun**2)
    assert len(d.weights) == (least.x > 1e-9).sum()


def test_a_singular_c_optimum_on_a_box_can_estimate_its_target():
    loss = design.c(lambda t: jnp.polyval(t[::-1], 0.3137))
    d = certified(optimize(POLYNOMIAL, ones(4), LINE, loss), 1)
    close(d.points, [0.3137], 1e-7)
    assert float(loss(d.fisher)) == pytest.approx(1, rel=1e-6)


def test_subsets_traces_and_predictions():
    d = certified(optimize(POLYNOMIAL, ones(4), LINE, design.Ds("theta[3]")), np.log(16))
    close(d.weights, np.array([1, 2, 2, 1]) / 6, 1e-6)
    nodes, weights = legendre.leggauss(3)
    loss = design.I(lambda t, x: jnp.polyval(t[::-1], x), nodes, weights)
    certified(optimize(POLYNOMIAL, ones(3), LINE, loss), 32 / 15)
    assert len(certified(optimize(POLYNOMIAL, ones(3), LINE, design.T), -3).points) == 1


def test_E_with_a_triple_eigenvalue():
    d = certified(optimize(QUADRATIC, ones(6), SQUARE, design.E), -0.2)
    close(np.linalg.eigvalsh(d.fisher.matrix)[:3], [0.2] * 3, 1e-6)
    assert sorted(set(d.points.ravel())) == [-1, 0, 1] and len(d.points) == 9


@pytest.mark.thorough
def test_the_logistic_design_is_found_in_a_box_far_too_wide():
    d = certified(optimize(LOGISTIC, [0.0, 1.0], box(-1e4, 3e4)), 2.993365190557128)
    close(d.points, [-1.5434046384182085, 1.5434046384182085], 1e-6)


@pytest.mark.thorough
def test_the_bound_holds_on_every_edge_of_a_box_with_seven_factors(rng):
    model = fj.Model(lambda t, y, x: y * (x @ t) - jax.nn.softplus(x @ t), fj.support.binary)
    theta = 2 * rng.normal(size=8)
    d = certified(optimize(model, theta, box([1] + [-2] * 7, [1] + [2] * 7)))
    X = np.c_[ones(400_000), rng.choice([-2.0, 2], (400_000, 7))]
    X[range(len(X)), rng.integers(1, 8, len(X))] = rng.uniform(-2, 2, len(X))
    variance = (X @ np.linalg.inv(d.fisher.matrix) * X).sum(axis=1)
    assert (variance / (2 * np.cosh(X @ theta / 2)) ** 2).max() < 8 * (1 + 1e-6)


@pytest.mark.thorough
def test_points_of_higher_rank_and_a_pytree_box():
    def mean(p, x):
        return p["a"] + p["b"] * x["t"]

    model = fj.gaussian(mean, sigma=lambda p, x: x["unit"] * jnp.exp(p["c"] + p["d"] * x["t"]))
    params, space = dict.fromkeys("abcd", 0.0), box({"t": -1, "unit": 1}, {"t": 1, "unit": 1})
    d = certified(optimize(model, params, space), -np.log(4))
    assert d.points["t"].tolist() == [-1, 1] and d.points["unit"].tolist() == [1, 1]
    close(d.fisher.matrix, fj.expected(model, params, d.points, weights=d.weights).matrix)


def test_a_data_frame_of_candidates_keeps_its_labels():
    frame = pd.DataFrame({"arm": [0, 0, 0, 1, 1, 1], "dose": [0, 0.5, 1] * 2, "id": list("uvwxyz")})
    model = fj.gaussian(lambda p, x: p["base"][x["arm"]] + p["slope"] * x["dose"], sigma=1.0)
    d = certified(optimize(model, {"base": ones(2), "slope": 1.0}, frame), np.log(16))
    assert d.points["id"].tolist() == list("uwxz") and "all 6 candidates" in str(d)


def logistic_information(draws, x):
    p = 1 / (1 + np.exp(-draws[:, 1:] * (x - draws[:, :1])))
    J = np.stack(np.broadcast_arrays(-draws[:, 1:], x - draws[:, :1]), axis=-1)
    return (p * (1 - p))[..., None, None] * J[..., :, None] * J[..., None, :]


@pytest.mark.thorough
def test_an_average_over_draws_meets_its_equivalence_theorem(rng):
    draws, w = rng.uniform([-0.4, 6], [0.4, 8], (9, 2)), np.append(0, rng.uniform(size=8))
    for loss in design.D, design.A:
        d = certified(optimize(LOGISTIC, design.average(draws, w), LINE, loss))
        P = np.linalg.inv(
            np.einsum("n,knab->kab", d.weights, logistic_information(draws, d.points))
        )
        N, level = (P, 2 * w.sum()) if loss is design.D else (P @ P, np.einsum("k,kaa", w, P))
        grid = logistic_information(draws, np.linspace(-1, 1, 4001))
        assert np.einsum("k,kab,knab->n", w, N, grid).max() < level * (1 + 1e-6)
        assert d.value == pytest.approx(np.average(loss(d.fisher), weights=w[1:]))


def test_the_worst_case_is_relative_to_each_draws_optimum():
    draws, grid = np.array([[-0.5, 4], [0.1, 9], [0.4, 6]]), np.linspace(-1, 1, 21)
    each = logistic_information(draws, grid)
    optima = np.array([-optimize(LOGISTIC, theta, grid).value for theta in draws])

    def efficiencies(w):
        return np.sqrt(np.linalg.det(np.einsum("n,knab->kab", w, each)) / np.exp(optima))

    want = scipy.optimize.minimize(
        lambda v: -v[0],
        np.full(22, 1 / 21),
        bounds=[(0, 1)] * 22,
        constraints={
            "type": "ineq",
            "fun": lambda v: np.r_[efficiencies(v[1:]) - v[0], 1 - v[1:].sum()],
        },
        tol=1e-12,
    )
    certified(optimize(LOGISTIC, design.worst_case(draws), grid), want.fun, 1e-6)


@pytest.mark.thorough
def test_existing_information_is_completed_and_may_have_other_parameters():
    old = fj.expected(POLYNOMIAL, ones(3), [-1.0, 1.0]) + fj.Fisher(np.eye(1) * 5, ["other"])
    d = certified(optimize(POLYNOMIAL, ones(3), LINE, existing=old), -np.log(20))
    assert d.points.tolist() == [0] and d.fisher.names == old.names
    with pytest.raises(fj.ParameterError, match="different values"):
        optimize(POLYNOMIAL, 2 * ones(3), LINE, existing=old)
    draws = design.average(np.array([ones(3), 2 * ones(3)]))
    certified(optimize(POLYNOMIAL, draws, LINE, existing=old), -np.log(20))


@pytest.mark.thorough
def test_ones_own_criterion_may_have_corners_or_no_scale():
    d = certified(optimize(POLYNOMIAL, ones(4), LINE, lambda F: F.stderr().max()), 4, 1e-6)
    close(d.points, [-1, -0.5, 0.5, 1], 1e-4)

    d = certified(optimize(POLYNOMIAL, ones(3), LINE, lambda F: F.stderr()[0]), 1, 1e-6)
    assert d.points.tolist() == [0]

    def both(F):
        return design.D(F) + design.A(F)

    def symmetric(w):
        return -np.log(w * w * (1 - w)) + 1 / w + (1 + w) / (w * (1 - w))

    want = scipy.optimize.minimize_scalar(symmetric, bounds=(0.1, 0.9)).fun
    d = certified(optimize(POLYNOMIAL, ones(3), LINE, both), want)
    share = design.efficiency([-1, 0, 1], d)
    close(both(share * d.fisher), symmetric(2 / 3), 1e-7)


def test_a_criterion_that_is_not_convex_gets_no_bound():
    d = optimize(LINEAR, ones(2), np.diag([1.0, 2.0]), lambda F: -(F.matrix**2).sum())
    assert d.efficiency_bound is None and "no bound" in str(d)


@pytest.mark.thorough
def test_a_simulated_model_is_judged_on_new_draws():
    def sample(key, theta, x):
        return jax.random.bernoulli(key, jax.nn.sigmoid(theta[1] * (x - theta[0])))

    model, grid = fj.Model(LOGISTIC.loglik, sample=sample), np.linspace(-4, 4, 81)
    d = optimize(model, [0.0, 1.0], grid, key=jax.random.key(0))
    true = design.efficiency(d, optimize(LOGISTIC, [0.0, 1.0], grid))
    assert d.fisher.mc_error.max() > 0 and d.value == pytest.approx(float(design.D(d.fisher)))
    assert 0.9 < d.efficiency_bound <= true and "simulated" in str(d)


def test_efficiency_and_rounding():
    d = optimize(POLYNOMIAL, ones(3), LINE, design.A)
    close(design.efficiency([-1, 0, 1], d), 8 / 9)
    close(design.efficiency([-1, 0, 1], [-1, 0, 1], reference_weights=[1, 2, 1], like=d), 8 / 9)
    assert design.efficiency([-1, 1], d) == 0
    runs = d.round(3)
    assert runs.points.tolist() == [-1, 0, 1] and runs.weights.tolist() == [1, 1, 1]
    close([runs.value, design.A(runs.fisher), runs.efficiency_bound], [3, 3, 8 / 9], 1e-8)
    with pytest.raises(fj.DesignError, match="too few"):
        d.round(2)


PRODUCT = fj.gaussian(lambda p, x: p["a"] * p["b"] * x, sigma=1.0)


@pytest.mark.thorough
def test_what_cannot_be_identified_is_refused_by_name():
    params = {"a": 1.0, "b": 2.0}
    with pytest.raises(fj.DesignError, match=r"cannot be identified.*\(a - 2\*b\)"):
        optimize(PRODUCT, params, LINE)
    certified(optimize(PRODUCT, params, LINE, design.c(lambda p: p["a"] * p["b"])), 1)
    cancels = fj.gaussian(lambda p, x: jnp.log(jnp.exp(p["a"] + p["b"] * x)) - p["a"], sigma=1.0)
    with pytest.raises(fj.DesignError, match=r"direction \(a\)"):
        optimize(cancels, {"a": 0.7, "b": 2.0}, LINE)


@pytest.mark.thorough
def test_a_point_where_the_model_fails_is_named():
    model = fj.gaussian(lambda t, x: t[0] + t[1] * jnp.log(x), sigma=1.0)
    with pytest.raises(fj.ModelError, match="At the point x = 0 of the box"):
        optimize(model, ones(2), box(0, 1))
    with pytest.raises(fj.ModelError, match="row 2"):
        optimize(model, ones(2), [1, 2, 0, 3])
    halved = fj.Model(lambda *given: LOGISTIC.loglik(*given) - 0.7, fj.support.binary)
    with pytest.raises(fj.RegularityError):
        optimize(halved, ones(2), LINE)


@pytest.mark.quick("<lambda>-one real number")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: box(1, 0), "runs from 1 to 0"),
        (lambda: box(0, np.inf), "finite ends"),
        (lambda: box([0, 0], [1, 1, 1]), "shaped like one row"),
        (lambda: optimize(POLYNOMIAL, ones(2), (0, 1)), "box"),
        (lambda: optimize(POLYNOMIAL, ones(2), LINE, "D"), "function of a Fisher"),
        (lambda: optimize(POLYNOMIAL, ones(2), LINE, lambda F: F.stderr()), "one real number"),
        (lambda: optimize(POLYNOMIAL, ones(2), LINE, runs=2.5), "whole number"),
        (lambda: optimize(POLYNOMIAL, ones(2), LINE, constraint=jnp.diff), "needs runs"),
        (lambda: optimize(POLYNOMIAL, ones(2), LINE, existing=np.eye(2)), "must be a Fisher"),
        (lambda: jax.jit(lambda t: optimize(POLYNOMIAL, t, LINE))(ones(2)), "outside jit"),
        (lambda: design.average({"a": ones(3), "b": 1.0}), "same number of draws"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(fj.FisherError, match=message):
        call()


def test_a_repeated_search_compiles_nothing_and_sees_a_changed_global(compilations):
    setting = {"gain": np.array([1.0])}
    model = fj.gaussian(lambda t, x: (setting["gain"] * t * x).sum(), sigma=1.0)
    certified(optimize(model, 1.0, LINE), 0)
    compilations.clear()
    setting["gain"] = np.array([2.0])
    certified(optimize(model, 1.0, LINE), -np.log(4))
    assert not compilations
