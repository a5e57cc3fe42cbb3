"""The losses of `fj.design`, against their formulas and by differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import close

import fisherjax as fj
from fisherjax import design

NAMES, AT = ["a", "b", "c"], {"a": 1.0, "b": 2.0, "c": -1.0}
XS = np.array([0.0, 1.0, 3.0])
inv = jnp.linalg.inv
LOSSES = {
    "D": (design.D, lambda M: -jnp.log(jnp.linalg.det(M))),
    "A": (design.A, lambda M: jnp.trace(inv(M))),
    "E": (design.E, lambda M: -jnp.linalg.eigvalsh(M)[0]),
    "T": (design.T, lambda M: -jnp.trace(M)),
    "Ds": (design.Ds(["c", "a"]), lambda M: jnp.log(jnp.linalg.det(inv(M)[::2, ::2]))),
    "c": (
        design.c(lambda p: p["a"] * p["b"]),
        lambda M: jnp.r_[2, 1, 0] @ inv(M) @ jnp.r_[2, 1, 0],
    ),
    "I": (
        design.I(lambda p, x: p["a"] + p["b"] * x + p["c"] * x**2, XS, weights=[1, 1, 2]),
        lambda M: (
            jnp.diag((V := np.vander(XS, increasing=True)) @ inv(M) @ V.T) @ np.r_[1, 1, 2] / 4
        ),
    ),
}


def fisher(M):
    return fj.Fisher(M, NAMES, AT)


@pytest.mark.quick("E")
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_two_derivatives_match_its_formula(name, rng):
    (loss, formula), (X, step) = LOSSES[name], rng.normal(size=(2, 5, 3))

    def jet(f):
        def along(t):
            return f((X + t * step).T @ (X + t * step))

        return jax.jit(lambda: jax.jvp(jax.value_and_grad(along), (0.0,), (1.0,)))()

    close(loss(fisher(X.T @ X)), formula(X.T @ X))
    close(np.array(jet(lambda M: loss(fisher(M)))), np.array(jet(formula)))
    batch = np.stack([X.T @ X, step.T @ step])
    close(loss(fj.Fisher(batch, NAMES, AT)), [formula(M) for M in batch])


def test_a_singular_matrix_has_an_infinite_loss_for_what_it_leaves_open():
    F = fisher(np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 4]]))
    assert [design.D(F), design.A(F), design.E(F)] == [np.inf, np.inf, 0]
    assert design.Ds("a")(F) == design.c(lambda p: p["a"])(F) == np.inf
    close(design.c(lambda p: p["a"] + p["b"] + p["c"])(F), 1.25)
    close(design.Ds("c")(F), -np.log(4))


@pytest.mark.quick("A")
@pytest.mark.parametrize("loss", [design.D, design.A, design.E])
def test_a_singular_design_does_not_look_like_an_optimum(loss):
    def f(x):
        return loss(fisher(jnp.vander(x, 3).T @ jnp.vander(x, 3)))

    slopes = jax.jit(jax.vmap(jax.grad(f)))(jnp.array([[3.0, 1, 1], [3, 1, 2]]))
    assert np.isnan(slopes[0]).all() and np.isfinite(slopes[1]).all()


def test_E_keeps_its_digits_in_any_units_and_has_a_subgradient_at_a_tie():
    scale = np.array([1e-6, 1, 1e6])
    M = (np.eye(3) + 1) * scale * scale[:, None]
    close(design.E(fisher(M)), -4 / 3 * 1e-12)
    slope = jax.grad(lambda d: design.E(fisher(jnp.diag(d))))(jnp.array([2.0, 2, 5]))
    assert (slope <= 0).all() and slope[2] == 0 and slope.sum() == pytest.approx(-1)


@pytest.mark.thorough
def test_a_failed_matrix_stays_nan_and_an_indefinite_one_is_refused():
    for loss, _ in LOSSES.values():
        assert np.isnan(jax.jit(lambda v, loss=loss: loss(fisher(v * jnp.eye(3))))(np.nan))
    with pytest.raises(fj.MatrixError, match="indefinite"):
        design.D(fisher(np.diag([-1.0, -1, 1])))
    with pytest.raises(fj.DesignError, match="takes a Fisher"):
        design.A(np.eye(2))


def test_rounding_maximises_the_least_share(rng):
    for _ in range(30):
        w, runs = rng.dirichlet(np.ones(3)), int(rng.integers(3, 25))
        counts = design.apportion(np.append(w, 0), runs)
        options = [(i, j, runs - i - j) for i in range(runs) for j in range(runs - i)]
        assert counts.sum() == runs and counts[3] == 0
        assert (counts[:3] / w).min() == pytest.approx((options / w).min(axis=1).max())
    assert design.apportion([0.2, 0.5, 0.3], 2).tolist() == [0, 1, 1]


@pytest.mark.quick("c")
@pytest.mark.parametrize("name", ["D", "E", "c"])
def test_the_gradient_of_a_mean_over_draws(name):
    def slope(loss):
        def one(t, z):
            return loss(jnp.diag(jnp.array([2 + t * t, 3 + t, 4 + z])) + z * t)

        return jax.jit(jax.grad(lambda t: jax.vmap(one, (None, 0))(t, XS).mean()))(0.7)

    loss, formula = LOSSES[name]
    close(slope(lambda M: loss(fisher(M))), slope(formula))
