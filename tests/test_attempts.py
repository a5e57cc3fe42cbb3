"""Checks and repairs are paid for only by the items and the models that need them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import close

import fisherjax as fj
from fisherjax import batching
from fisherjax.core.engine.cuts import stages
from fisherjax.core.tracing import trace
from fisherjax.information import given
from fisherjax.information.given import bind

DOSE = np.array([0.0, 0.5, 1, 4])
GRID = np.arange(1.0, 200)


@pytest.fixture
def attempts(monkeypatch):
    """Gains an entry for each trace of a batch's function."""
    seen, original = [], batching._trace
    monkeypatch.setattr(batching, "_trace", lambda *given: seen.append(1) or original(*given))
    return seen


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(trace, "_LONG", 0)
    monkeypatch.setattr(given, "_ROOM_AT_FIRST", 0)


def hill(p, dose):
    return fj.expected(fj.gaussian(lambda p, d: (d / p[0]) ** p[1], 1.0), p, dose).matrix


def hill_by_hand(p, dose):
    ratio = dose[dose > 0] / p[0]
    J = ratio ** p[1] * np.array([-p[1] / p[0] + 0 * ratio, np.log(ratio)])
    return J @ J.T


def test_constant_terms_are_held_in_a_second_attempt(all_are_long, attempts):
    p, doses = np.array([1.3, 0.7]), np.stack([DOSE + 1, DOSE, DOSE + 2])
    close(hill(p, DOSE), hill_by_hand(p, DOSE))
    close(fj.batch(hill, p, doses[::2], in_axes=(None, 0))[1], hill_by_hand(p, doses[2]))
    assert len(attempts) == 1
    # The NaN of the first attempt is hidden from the result.
    found = fj.batch(lambda dose: jnp.nan_to_num(hill(p, dose)), doses)
    close(found, [hill_by_hand(p, dose) for dose in doses])


@pytest.mark.thorough
def test_a_transformation_holds_them_if_there_is_room_and_else_gives_nan(all_are_long, monkeypatch):
    p = np.array([1.3, 0.7])
    close(jax.jit(lambda p: hill(p, DOSE))(p), hill_by_hand(p, DOSE))
    close(fj.batch(jax.jit(lambda p: hill(p, DOSE)), p[None])[0], hill_by_hand(p, DOSE))
    monkeypatch.setattr(given, "_ROOM_IF_TRACED", 1)
    assert np.isnan(jax.jit(lambda p: hill(p, DOSE))(p)).all()
    close(fj.batch(lambda p: hill(p, DOSE), p[None])[0], hill_by_hand(p, DOSE))


@pytest.mark.thorough
def test_only_an_item_on_a_boundary_is_checked(attempts):
    smooth = fj.gaussian(lambda k, t: t * jnp.where(k == 1, 1, k**2), 1.0)
    found = fj.batch(lambda k: fj.expected(smooth, k, DOSE).matrix, np.array([2.0, 3]))
    assert len(attempts) == 1
    close(found.ravel(), DOSE @ DOSE * np.array([16, 36]))
    found = fj.batch(lambda k: fj.expected(smooth, k, DOSE).matrix, np.array([2.0, 1, 3]))
    assert fj.failed(found).tolist() == [1]


@pytest.mark.thorough
def test_a_parameter_that_cancels_is_found_in_a_batch():
    model = fj.gaussian(lambda p, t: jnp.exp(p[0] + p[1] * t) / jnp.exp(p[0] + 0.3 * p[1]), 1.0)
    found = fj.batch(lambda p: fj.expected(model, p, DOSE).matrix, np.array([[0.7, 0.2], [3, 1]]))
    assert not found[:, 0].any() and found[:, 1, 1].all()


def chosen(p):
    return jax.lax.cond(p[0] > 5, lambda: p[1] ** 2, lambda: abs(p[1] - 1))


SWITCHES = {  # with a point on the boundary
    "cond": (chosen, [2, 1]),
    "sign bit": (lambda p: jnp.copysign(p[0], p[1]), [2, 0]),
    "largest": (lambda p: p.max(), [2, 2]),
    "nearest": (lambda p: p[jnp.argmin(p)] ** 2, [2, 2]),
    "cut-off": (lambda p: p[1] * jnp.sum(jnp.floor(30 * p[0]) > GRID), [2, 1]),
    "grid": (lambda p: jnp.sum(jnp.where(GRID / 1e4 - p[0] / 1e3 > 0, p[1], 0)), [2, 1]),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_is_doubted_only_on_its_boundary(name):
    f, boundary = SWITCHES[name]
    problem = bind(lambda p, y: y * f(p), np.ones(2), np.ones(1), None, None, None)
    doubtful = jax.jit(lambda p: problem.likelihood.doubtful(p, np.ones(()), *problem.consts)[0])
    assert doubtful(np.array(boundary, float)) and not doubtful(np.array([2.345, 1.7]))


def test_a_divisor_that_is_small_in_its_units_is_no_special_case():
    def bands(f):
        return bind(f, np.ones(2), np.ones(1), None, None, None).likelihood.bands

    assert not bands(lambda p, y: (y * (seconds := 5e-6 * p[0])) ** (5 / 3) / seconds)
    assert bands(lambda p, y: (1 + y * (k := 5e-6 * p[0])) ** (5 / 3) / k)
    assert bands(lambda p, y: (p[0] ** 1.5 - p[1] ** 1.5) / (p[0] - p[1]) * y)


@pytest.mark.thorough
def test_a_waveform_in_stages_and_its_gradient(monkeypatch):
    monkeypatch.setattr(stages, "_MANY", 5)
    f = np.linspace(1, 2, 300)

    def mean(p):
        terms = [jnp.cos(k * p[0]) * p[1] / (k + p[0]) for k in range(1, 4)]
        phase = sum(term * f ** (k / 9) for k, term in enumerate(terms))
        return (p[1] + jnp.sin(p[0] * f)) * jnp.exp(1j * phase)

    def plain(p):
        J = jax.jacfwd(mean)(p)
        return 2 * (J.conj().T @ J).real

    def ours(p):
        return fj.expected(fj.gaussian(mean, 1.0), p).matrix

    p = np.array([0.4, 1.2])
    close(ours(p), jax.jit(plain)(p))
    close(*(jax.jit(jax.grad(lambda p, g=g: g(p)[0, 1]))(p) for g in (ours, plain)))
