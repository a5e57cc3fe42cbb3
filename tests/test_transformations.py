"""`jit`, `vmap` and `grad`, and when code is compiled again."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import cases, close, dense, logit, logit_data, logit_information

import fisherjax as fj

BETA, Y, X = logit_data()


def mixed(p, y, x):
    eta = x["x"] @ jnp.sinh(p["beta"]) + p["alpha"][x["g"]]
    r = jnp.abs(y - eta) / jnp.exp(p["s"])
    return -p["s"] - jnp.where(r < 1, r**2 / 2, r - 0.5) - jnp.cos(eta)


def mixed_data(n):
    rng = np.random.default_rng(n)
    params = {"alpha": rng.normal(size=4), "beta": rng.normal(size=3) / 3, "s": np.array(0.2)}
    weights = rng.integers(0, 3, n) * 1.0
    return params, rng.normal(size=n), rng.normal(size=(n, 3)), weights, rng.integers(0, 4, n)


@pytest.mark.quick("scores-5001")
@pytest.mark.parametrize("n", cases([5001, 30], quick=1))
@pytest.mark.parametrize("kind", [0, 1, 2], ids=["scores", "observed", "empirical"])
def test_grad_in_parameters_data_and_weights(kind, n):
    """Some weights are 0, and their derivative is the information that the row would bring."""
    *arguments, g = mixed_data(n)

    def ours(p, y, x, w):
        x = {"x": x, "g": g}
        if kind == 0:
            return jnp.sin(fj.scores(mixed, p, y, x)).sum()
        return jnp.sin(
            (fj.observed, fj.empirical)[kind - 1](mixed, p, y, x, weights=w).matrix / n
        ).sum()

    def theirs(p, y, x, w):
        return jnp.sin(dense(mixed, p, y, {"x": x, "g": g}, w)[kind] / (n if kind else 1)).sum()

    got, want = (jax.jit(jax.grad(f, (0, 1, 2, 3)))(*arguments) for f in (ours, theirs))
    jax.tree.map(close, got, want)


@pytest.mark.thorough
def test_grad_of_a_standard_error_in_a_value_that_the_function_closes_over():
    def stderr(gain):
        return fj.observed(lambda b, y, x: logit(b, y, gain * x), BETA, Y, X).stderr()[0]

    slope = (stderr(1 + 1e-5) - stderr(1 - 1e-5)) / 2e-5
    for derivative in (jax.grad(stderr), jax.jit(jax.grad(stderr)), jax.jacfwd(stderr)):
        close(derivative(1.0), slope, 1e-7)


@pytest.mark.thorough
def test_a_zero_weight_row_leaks_no_nan_into_gradients():
    x, w = np.vstack([X, np.full(3, np.nan)]), np.append(np.ones(len(Y)), 0)

    def total(beta, y, x, w):
        return fj.observed(logit, beta, y, x, weights=w).matrix.sum()

    want = jax.grad(total, (0, 3))(BETA, Y, X, w[:-1])
    close(jax.grad(total)(BETA, np.append(Y, 0), x, w), want[0])
    got = jax.grad(total, (0, 3))(BETA, np.append(Y, 0), x, w)
    close(got[0], want[0])
    close(got[1], np.append(want[1], 0))


@pytest.mark.thorough
def test_vmap_over_each_argument(rng):
    betas, xs, ws = rng.normal(size=(4, 3)), rng.normal(size=(4, 40, 3)), rng.uniform(size=(4, 40))
    for axes in [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)]:
        arguments = [
            a if axis == 0 else a[2] for a, axis in zip((betas, xs, ws), axes, strict=True)
        ]
        F = jax.vmap(lambda b, x, w: fj.observed(logit, b, Y, x, weights=w), axes)(*arguments)
        want = logit_information(betas[2], xs[2], ws[2])
        close(F.matrix[2], want)
        close(F.stderr()[2], np.sqrt(np.diag(np.linalg.inv(want))))
        close(F.params[2], betas[2])


def test_a_failed_item_and_its_derivatives_are_nan_and_its_neighbours_are_unharmed():
    def stderr(rate, y):
        return fj.observed(lambda r, y: jax.scipy.stats.poisson.logpmf(y, r), rate, y).stderr()

    ys = np.array([[1.0, 3], [1, 2.5], [4, 5]])
    value, slope = jax.vmap(jax.value_and_grad(stderr))(np.full(3, 2.0), ys)
    np.testing.assert_allclose(value, [1, np.nan, 2 / 3])
    np.testing.assert_allclose(slope, [1 / 2, np.nan, 1 / 3])


@pytest.mark.thorough
@pytest.mark.parametrize("n", [40, 40_000])
def test_an_unchanged_call_does_not_compile_again(n, compilations):
    params, y, x, w, g = mixed_data(n)

    def calls(shift):
        arguments = lambda *a: mixed(*a), {**params, "s": shift}, y + shift, {"x": x, "g": g}
        fj.scores(*arguments)
        return [repr(f(*arguments, weights=w)) for f in (fj.observed, fj.empirical)]

    calls(0.0)
    assert compilations
    compilations.clear()
    calls(0.1)
    assert not compilations


def test_a_large_data_set_of_another_length_does_not_compile_again(compilations):
    fj.observed(logit, *logit_data(100_000))
    compilations.clear()
    fj.observed(logit, *logit_data(100_001))
    assert not compilations


def with_rule(state):
    f = jax.custom_vjp(lambda v: (state["k"] * v**2).sum())
    f.defvjp(lambda v: ((state["k"] * v**2).sum(), v), lambda v, g: (2 * state["k"].sum() * v * g,))
    return lambda p, y: -f(p)


@pytest.mark.quick("in a loop")
@pytest.mark.parametrize(
    "make",
    [
        lambda s: lambda p, y: -float(s["k"][-1]) * p**2,
        lambda s: lambda p, y: -(s["k"] * p**2).sum(),
        lambda s: lambda p, y: -jax.jit(lambda p: (s["k"] * p**2).sum())(p),
        lambda s: lambda p, y: jax.lax.fori_loop(0, 1, lambda _, c: -(s["k"] * c**2).sum(), p),
        with_rule,
    ],
    ids=["literal", "array", "in a jit", "in a loop", "in a rule"],
)
def test_a_direct_call_sees_a_changed_global(make):
    """The change is in the last bits of the last entry, which a printed jaxpr would not show."""
    state = {"k": np.append(np.zeros(2000), 1.0)}
    loglik = make(state)
    assert fj.observed(loglik, 1.0, [0.0]).matrix == 2
    state["k"] = state["k"] * (1 + 2**-40)
    assert fj.observed(loglik, 1.0, [0.0]).matrix == 2 + 2**-39
    state["k"][-1] = 3
    assert fj.observed(loglik, 1.0, [0.0]).matrix == 6


def test_a_jitted_function_with_a_rule_that_is_called_twice():
    f = jax.jit(with_rule({"k": np.ones(1)}))
    close(fj.scores(lambda p, y: f(p, y) + f(3 * p, y), 1.0, [0.0]), [[-20]])


def test_a_changed_static_leaf_is_seen():
    def loglik(p, y):
        return -p["f"](p["a"])

    assert fj.observed(loglik, {"a": 0.0, "f": jnp.cosh}, [0.0]).matrix == 1
    assert fj.observed(loglik, {"a": 0.0, "f": jnp.cos}, [0.0]).matrix == -1


@pytest.mark.thorough
def test_an_array_that_the_function_closes_over_is_not_kept():
    table = jnp.arange(7.0)
    alive = weakref.ref(table)
    fj.observed(lambda p, y, table=table: -((p * table) ** 6).sum(), 1.0, [0.0])
    del table
    jax.clear_caches()
    gc.collect()
    assert alive() is None
