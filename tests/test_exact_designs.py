"""Designs with a number of runs, against enumeration and known optima."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import LINEAR, LOGISTIC, POLYNOMIAL, QUADRATIC, close

import fisherjax as fj
from fisherjax import design
from fisherjax.design import box, optimize

LINE, SQUARE, ones = box(-1, 1), box([-1, -1], 1), np.ones
CRITERIA = {
    "D": (design.D, lambda C: np.linalg.slogdet(C)[1]),
    "A": (design.A, lambda C: np.einsum("naa->n", C)),
    "E": (design.E, lambda C: -1 / np.linalg.eigvalsh(C)[:, -1]),
    "Ds": (design.Ds(["theta[0]", "theta[1]"]), lambda C: np.linalg.slogdet(C[:, :2, :2])[1]),
    "c": (design.c(jnp.sum), lambda C: C.sum(axis=(1, 2))),
}


def all_designs(X, runs):
    index = np.array(list(itertools.combinations_with_replacement(range(len(X)), runs)))
    return X[index], X[index].mT @ X[index]


@pytest.mark.quick("D")
@pytest.mark.parametrize("name", CRITERIA)
def test_the_search_finds_what_enumeration_does(name, rng):
    (criterion, loss), X = CRITERIA[name], rng.normal(size=(12, 3))
    prior = fj.Fisher(np.eye(3) / 100, [f"theta[{i}]" for i in range(3)])
    d = optimize(LINEAR, ones(3), X, criterion, runs=5, existing=prior)
    close(d.value, loss(np.linalg.inv(all_designs(X, 5)[1] + prior.matrix)).min())
    close(d.value, criterion(fj.expected(LINEAR, ones(3), d.points) + prior))
    assert d.weights.tolist() == [1] * 5
    relaxed = optimize(LINEAR, ones(3), X, criterion, existing=0.2 * prior)
    assert 0.99 < d.efficiency_bound / design.efficiency(d, relaxed) <= 1 + 1e-9


def test_a_budget_on_candidates(rng):
    X = rng.uniform(0, 1, (12, 3))
    rows, M = all_designs(X, 5)
    d = optimize(LINEAR, ones(3), X, runs=5, constraint=lambda x: 6 - x.sum())
    close(np.exp(-d.value), np.linalg.det(M[rows.sum(axis=(1, 2)) <= 6]).max())


@pytest.mark.thorough
def test_a_budget_that_blocks_single_exchanges():
    model = fj.gaussian(lambda t, x: t[0] * x / (t[1] + x), sigma=1.0)
    d = optimize(model, [10, 20], np.arange(101.0), runs=30, constraint=lambda x: 600 - x.sum())
    two_doses = np.repeat([85.0, 10], [4, 26])
    assert d.points.sum() <= 600 and d.value <= design.D(fj.expected(model, [10, 20], two_doses))
    d = optimize(POLYNOMIAL, ones(3), np.arange(13.0), runs=5, constraint=lambda x: x.sum() == 17)
    rows, M = all_designs(np.vander(np.arange(13.0), 3), 5)
    close(np.exp(-d.value), np.linalg.det(M[rows[..., 1].sum(axis=1) == 17]).max())


@pytest.mark.thorough
def test_a_constraint_does_not_hide_a_narrow_peak():
    model = fj.gaussian(lambda t, x: t[0] * jnp.exp(-(((x - t[1]) / t[2]) ** 2) / 2), sigma=1.0)
    spaced = {"runs": 3, "constraint": lambda x: jnp.all(jnp.diff(x) >= 0.1)}
    d = optimize(model, [1, 656.3, 1], box(400, 800), **spaced)
    close(d.points, 656.3 + np.array([-1, 0, 1]) * 1.5**0.5, 1e-8)


@pytest.mark.thorough
def test_efficiency_counts_only_the_new_runs():
    model, done = fj.gaussian(lambda t, x: t * x, sigma=1.0), fj.Fisher(np.eye(1) * 100, ["theta"])
    best = optimize(model, 1.0, [0, 0.5, 1], runs=4, existing=done)
    close([design.efficiency(x, best) for x in ([0], [0.5])], [0, 0.25], 1e-8)
    held = optimize(model, 1.0, [0, 0.5, 1], runs=4, existing=done, constraint=lambda x: 0.5 - x)
    close(held.efficiency_bound, 0.25, 1e-3)
    with pytest.raises(fj.DesignError, match="shaped like x"):
        design.efficiency(np.ones((2, 3)), best)


def test_twelve_runs_make_a_hadamard_matrix():
    space = box([1] + [-1] * 11, 1)
    d = optimize(LINEAR, ones(12), space, runs=12, key=jax.random.key(3))
    assert (d.points.T @ d.points == 12 * np.eye(12)).all() and d.efficiency_bound > 1 - 1e-9


def test_the_optimum_may_lie_off_every_grid():
    close(optimize(QUADRATIC, ones(6), SQUARE, runs=6).value, -5.590005973941271, 1e-9)


def test_many_runs_follow_the_approximate_design():
    d = optimize(POLYNOMIAL, ones(3), LINE, runs=30_001)
    assert sorted(np.unique(d.points, return_counts=True)[1]) == [10_000, 10_000, 10_001]
    close(d.value, -np.log(4e8 * 10_001))


def test_spacing_holds_exactly_and_the_model_sees_only_what_meets_it():
    model = fj.gaussian(
        lambda t, x: jnp.where((jnp.diff(x) >= 0.1).all(), t[0] + t[1] * x, jnp.nan), 1.0
    )
    d = optimize(model, ones(2), box(-ones(4), 1), runs=1, constraint=lambda x: jnp.diff(x) - 0.25)
    close(d.points, [[-1, -0.75, 0.75, 1]], 1e-9)
    assert (np.diff(d.points) >= 0.25).all() and d.efficiency_bound is None


@pytest.mark.thorough
def test_a_curved_constraint_gives_a_pentagon_with_a_centre():
    d = optimize(QUADRATIC, ones(6), SQUARE, runs=6, constraint=lambda x: 1 - (x**2).sum(axis=1))
    angles = 2 * np.pi * np.arange(5) / 5
    want = np.vstack([[0, 0], np.column_stack([np.cos(angles), np.sin(angles)])])
    close(d.value, design.D(fj.expected(QUADRATIC, ones(6), want)), 1e-8)
    assert ((d.points**2).sum(axis=1) <= 1).all()


@pytest.mark.thorough
def test_a_constraint_with_no_room_to_spare_and_a_boolean_one():
    d = optimize(POLYNOMIAL, ones(3), LINE, runs=5, constraint=lambda x: jnp.diff(x) - 0.5)
    assert d.points.tolist() == [-1, -0.5, 0, 0.5, 1]
    grid = np.linspace(-1, 1, 5)
    d = optimize(POLYNOMIAL, ones(2), grid, runs=4, constraint=lambda x: jnp.diff(x) > 0)
    assert d.points.tolist() == [-1, -0.5, 0.5, 1]


def test_the_worst_case_of_an_exact_design():
    draws, grid = np.array([[-0.4, 5.0], [0.4, 5.0]]), np.linspace(-1, 1, 9)
    d = optimize(LOGISTIC, design.worst_case(draws), grid, runs=3)
    roots = [
        (np.column_stack([-b + 0 * grid, grid - a]).T / (2 * np.cosh(b * (grid - a) / 2))).T
        for a, b in draws
    ]
    dets = np.maximum([np.linalg.det(all_designs(X, 3)[1]) for X in roots], 0)
    close(-d.value, np.sqrt(dets / dets.max(axis=1, keepdims=True)).min(axis=0).max(), 1e-8)


@pytest.mark.thorough
def test_too_few_runs_and_an_infeasible_constraint_are_refused():
    with pytest.raises(fj.DesignError, match=r"runs=2 is too few.*at least 3"):
        optimize(POLYNOMIAL, ones(3), LINE, runs=2)
    with pytest.raises(fj.DesignError, match="constraint is infeasible"):
        optimize(POLYNOMIAL, ones(3), LINE, runs=5, constraint=lambda x: jnp.diff(x) - 0.6)
    with pytest.raises(fj.DesignError, match="too few"):
        optimize(POLYNOMIAL, ones(3), LINE, lambda F: -jnp.linalg.slogdet(F.matrix)[1], runs=2)
    old = fj.expected(POLYNOMIAL, ones(3), [-1.0, 1.0])
    assert optimize(POLYNOMIAL, ones(3), LINE, runs=1, existing=old).points.tolist() == [0]
    slope = optimize(POLYNOMIAL, ones(3), LINE, design.Ds("theta[1]"), runs=2)
    assert slope.points.tolist() == [-1, 1]


def test_a_key_repeats_its_design_and_progress_shows(rng, capsys):
    X = rng.normal(size=(40, 3))
    first, again = (
        optimize(LINEAR, ones(3), X, runs=4, key=jax.random.key(1), progress=show).points
        for show in (True, False)
    )
    assert (first == again).all() and "Searching" in capsys.readouterr().err


@pytest.mark.quick("2")
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_points_of_higher_rank_against_every_design(rank, rng):
    rows = rng.normal(size=(9, rank, 6))
    each = rows.mT @ rows
    every = itertools.combinations_with_replacement(range(9), 4)
    best = max(np.linalg.slogdet(each[list(runs)].sum(axis=0))[1] for runs in every)
    assert fj.design.optimize(LINEAR, np.zeros(6), rows, runs=4).value == pytest.approx(-best)
