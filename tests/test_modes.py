"""Functions that have their derivatives in one mode only."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax.experimental.ode import odeint
from oracle import agrees, cases, close, dense

import fisherjax as fj

PARAMS = {"beta": np.array([0.1, -0.2, 0.3]), "rate": np.array(0.7)}
RNG = np.random.default_rng(0)
Y, X = RNG.normal(size=6), {"t": RNG.uniform(0.5, 2, 6), "x": RNG.normal(size=(6, 3))}


def model(decay):
    """`decay(k, t)` is exp(-k t), computed some other way."""

    def loglik(p, y, x):
        rate = p["rate"] * jnp.exp(x["x"] @ p["beta"])
        return -((y - decay(rate, x["t"]) * decay(p["rate"], 1.0)) ** 2) / 2

    return loglik


EXACT = model(lambda k, t: jnp.exp(-k * t))


def series(k, t):
    def step(state):
        n, term, total = state
        return n + 1, term * -k * t / n, total + term

    return jax.lax.while_loop(lambda s: abs(s[1]) > 1e-18, step, (1.0, jnp.ones(()), 0 * k))[2]


def with_vjp(recursive):
    f = jax.custom_vjp(lambda v: jnp.exp(v))
    f.defvjp(lambda v: ((f if recursive else jnp.exp)(v),) * 2, lambda e, g: (g * e,))
    return lambda k, t: f(-k * t)


def by_odeint(k, t):
    times = jnp.array([0, t])
    return odeint(lambda u, _, k: -k * u, jnp.ones(()), times, k, rtol=1e-11, atol=1e-11)[1]


def by_diffrax(adjoint, tolerance=1e-10):
    def decay(k, t):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _, u, k: -k * u),
            diffrax.Tsit5(),
            0.0,
            t,
            0.1,
            1.0,
            k,
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
            adjoint=adjoint,
            max_steps=256,
        ).ys[0]

    return decay


def by_root(k, t):
    solver = optimistix.Newton(rtol=1e-12, atol=1e-12)
    return jnp.exp(optimistix.root_find(lambda u, a: u + a, solver, jnp.zeros(()), k * t).value)


def by_callback(k, t):
    @jax.custom_jvp
    def f(v):
        return jax.pure_callback(
            np.exp, jax.ShapeDtypeStruct((), float), v, vmap_method="expand_dims"
        )

    f.defjvp(lambda v, dv: (f(v[0]), f(v[0]) * dv[0]))
    return f(-k * t)


@pytest.mark.quick("callback")
@pytest.mark.parametrize(
    "decay",
    [series, with_vjp(False), with_vjp(True), by_odeint, by_root, by_callback],
    ids=["while_loop", "custom_vjp", "recursive custom_vjp", "odeint", "optimistix", "callback"],
)
def test_each_agrees_with_the_closed_form(decay):
    agrees(model(decay), PARAMS, Y, X, twin=EXACT, tolerance=1e-7)


def one_solve(decay):
    return lambda k, y, t: -((y - decay(k, t)) ** 2) / 2


ONE_EXACT = dense(one_solve(lambda k, t: jnp.exp(-k * t)), 0.7, Y, X["t"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("adjoint", "tolerance"),
    cases(
        [
            (diffrax.ForwardMode(), 1e-10),
            (diffrax.DirectAdjoint(), 1e-10),
            (diffrax.ForwardMode(), 1e-4),
        ],
        quick=2,
    ),
)
def test_diffrax(adjoint, tolerance, compilations):
    loglik = one_solve(by_diffrax(adjoint, tolerance))
    close(fj.observed(loglik, 0.7, Y, X["t"]).matrix, ONE_EXACT[1], 1e3 * tolerance)
    compilations.clear()
    fj.observed(loglik, 0.8, Y, X["t"])
    assert not compilations


@pytest.mark.thorough
def test_the_default_adjoint_of_diffrax_has_first_derivatives_only():
    loglik = one_solve(by_diffrax(diffrax.RecursiveCheckpointAdjoint()))
    close(fj.empirical(loglik, 0.7, Y, X["t"]).matrix, ONE_EXACT[2], 1e-7)
    with pytest.raises(fj.DerivativeError, match=r"diffrax\.ForwardMode") as caught:
        fj.observed(loglik, 0.7, Y, X["t"])
    assert caught.value.__cause__ is not None


@pytest.mark.quick("reverse")
@pytest.mark.parametrize("decay", [series, with_vjp(True)], ids=["forward", "reverse"])
def test_a_joint_model(decay):
    joint = fj.joint(jax.vmap(model(decay), (None, 0, 0)))
    S, H, B = dense(EXACT, PARAMS, Y, X)
    close(fj.scores(joint, PARAMS, Y, X), S)
    close(fj.observed(joint, PARAMS, Y, X).matrix, H)
    close(fj.empirical(joint, PARAMS, Y, X).matrix, B)
