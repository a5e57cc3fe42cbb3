"""Operators, against dense matrices from JAX's own derivatives."""

import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from oracle import LINEAR, close, dense

import fisherjax as fj
from fisherjax.operators import building, diagonal

RNG = np.random.default_rng(0)
X, LABELS, W = RNG.normal(size=(23, 6)), RNG.integers(3, size=23), RNG.integers(0, 3, 23)


class Net(nn.Module):
    """With a convolution, a layer that is used twice, and plain dense ones."""

    @nn.compact
    def __call__(self, x):
        wide = {"param_dtype": float, "bias_init": nn.initializers.normal()}
        h, twice = nn.Conv(2, (3,), **wide)(x[:, None]).ravel(), nn.Dense(4, **wide)
        h = jnp.tanh(nn.Dense(4, **wide)(jnp.tanh(h)))
        return nn.Dense(3, **wide)(twice(nn.relu(twice(h))))


def classifier(logits):
    return fj.Model(lambda p, y, x: jax.nn.log_softmax(logits(p, x))[y], fj.support.integers(0, 2))


FLAX, PARAMS = classifier(Net().apply), jax.jit(Net().init)(jax.random.key(0), X[0])


def flat(tree):
    return ravel_pytree(eqx.filter(tree, eqx.is_array))[0]


def gauss_newton(logits, params, weights):
    theta, unravel = ravel_pytree(params)

    @jax.jit
    def one(x):
        J, p = jax.jacrev(lambda t: logits(unravel(t), x))(theta), jax.nn.softmax(logits(params, x))
        return J.T @ (jnp.diag(p) - jnp.outer(p, p)) @ J

    return sum(w * one(x) for w, x in zip(weights, X, strict=True))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", building.KINDS)
def test_a_flax_model_against_its_dense_matrix(kind):
    _, observed, empirical = dense(FLAX.loglik, PARAMS, LABELS, X, 1.0 * W)
    F = {"observed": observed, "empirical": empirical}.get(kind)
    F = np.asarray(gauss_newton(Net().apply, PARAMS, W) if F is None else F)
    x = np.where(W[:, None] > 0, X, np.nan)
    op = fj.operator(FLAX, PARAMS, x, y=LABELS, kind=kind, weights=W)
    v = ravel_pytree(PARAMS)[1](RNG.normal(size=len(F)))
    close(flat(op @ v), F @ flat(v))
    close(flat(op.diagonal()), F.diagonal())
    close(op.trace(), F.trace())
    damping = 0.1 - 2 * np.linalg.eigvalsh(F)[0]
    close(flat(op.solve(v, damping)), np.linalg.solve(F + damping * np.eye(len(F)), flat(v)), 1e-8)
    values, vectors = op.eigh(3)
    close(values, np.linalg.eigvalsh(F)[:-4:-1])
    V = jax.vmap(flat)(vectors)
    close(V @ F, values[:, None] * V, 1e-8)
    assert len(diagonal._perturbed(op._form)[0]) == 2


@pytest.mark.thorough
def test_an_equinox_module_in_chunks_and_under_jit(monkeypatch):
    monkeypatch.setattr(building, "_KEPT", 1000)
    monkeypatch.setattr(diagonal, "_NUMBERS", 200)
    net, model = eqx.nn.MLP(6, 3, 5, 1, key=jax.random.key(0)), classifier(lambda net, x: net(x))
    arrays, rest = eqx.partition(net, eqx.is_array)
    F = gauss_newton(lambda p, x: eqx.combine(p, rest)(x), arrays, np.ones(23))
    op = fj.operator(model, net, X)
    assert op._kept is None
    close((flat(op @ arrays), flat(op.diagonal())), (F @ flat(net), F.diagonal()))
    product = eqx.filter_jit(lambda net, x: fj.operator(model, net, x) @ net)
    close(flat(product(net, X)), F @ flat(net))
    assert np.isnan(flat(product(net, X * np.nan))).all()
    estimate = flat(op.diagonal(jax.random.key(0), draws=4000))
    assert (abs(estimate - F.diagonal()) <= 5 * np.linalg.norm(F, axis=1) / 4000**0.5).all()


@pytest.mark.quick("model1")
@pytest.mark.parametrize(
    "model",
    [
        fj.gaussian(lambda p, x: jnp.exp(1j * p["w"] @ x), sigma=lambda p, x: jnp.exp(p["s"])),
        fj.Model(
            lambda p, y, x: y * (e := p["w"] @ x + p["s"]) - jax.nn.softplus(e),
            fj.support.independent(fj.support.binary),
        ),
    ],
)
def test_other_responses(model):
    params = {"s": 0.3, "unused": np.ones(2), "w": RNG.normal(size=(2, 6))}
    F, op = fj.expected(model, params, X).matrix, fj.operator(model, params, X)
    close(ravel_pytree(op @ params)[0], F @ ravel_pytree(params)[0])
    close(ravel_pytree(op.diagonal())[0], F.diagonal())


@pytest.mark.thorough
def test_a_thousand_classes():
    def over(support):
        model = fj.Model(lambda W, y, x: jax.nn.log_softmax(x @ W)[y], support)
        return fj.operator(model, weights, X)

    weights, v = RNG.normal(size=(2, 6, 1000))
    p, change, op = jax.nn.softmax(X @ weights), X @ v, over(fj.support.integers(0, 999))
    close(op @ v, X.T @ (p * (change - (p * change).sum(axis=1, keepdims=True))))
    close(op.diagonal(), (X**2).T @ (p * (1 - p)))
    with pytest.raises(fj.RegularityError, match="every class"):
        over(fj.support.integers(0, 900))


@pytest.mark.thorough
def test_repeated_and_zero_eigenvalues_and_any_units():
    sizes = np.r_[[3.0] * 4, 2, 1, np.zeros(94)]
    close(fj.operator(LINEAR, np.ones(100), np.diag(sizes)).eigh(8)[0], sizes[:8] ** 2)
    scale = np.logspace(-6, 6, 6)
    op = fj.operator(LINEAR, np.ones(6), X * scale)
    close(op.solve(scale) * scale, np.linalg.solve(X.T @ X, np.ones(6)), 1e-8)
    years, want = np.vander(np.linspace(2000, 2020, 200), 3), np.array([1e-6, 1e-3, 3])
    with pytest.raises(fj.MatrixError, match="did not converge"):  # although its residual is tiny
        fj.operator(LINEAR, want, years).solve(years.T @ years @ want)
    with pytest.raises(fj.MatrixError, match="did not converge"):
        fj.operator(LINEAR, np.ones(6), X[:2]).solve(np.ones(6))


def test_the_natural_gradient_in_a_chain():
    def loss(params):
        return -jax.vmap(FLAX.loglik, (None, 0, 0))(params, LABELS, X).mean()

    chain = optax.chain(fj.natural_gradient(FLAX, 0.01), optax.clip(100), optax.sgd(0.5))
    grads = jax.jit(jax.grad(loss))(PARAMS)
    updates, state = jax.jit(chain.update)(grads, chain.init(PARAMS), PARAMS, x=X)
    F = gauss_newton(Net().apply, PARAMS, np.ones(23)) / 23
    close(flat(updates), -0.5 * np.linalg.solve(F + 0.01 * np.eye(len(F)), flat(grads)), 1e-6)
    assert state[0].residual < 1e-7


SINGLE = """
import jax, numpy as np, fisherjax as fj
model = fj.Model(lambda W, y, x: jax.nn.log_softmax(x @ W)[y], fj.support.integers(0, 1))
op = fj.operator(model, np.array([[1.0, -1], [0, 0]]), np.array([[500.0, 3], [0, 2]]))
assert op.diagonal().dtype == np.float32
np.testing.assert_allclose(op.diagonal(), [[0, 0], [1, 1]], atol=1e-6)
np.testing.assert_allclose(op @ np.eye(2), [[0, 0], [-1, 1]], atol=1e-6)
"""


@pytest.mark.thorough
def test_a_confident_softmax_with_64_bits_off():
    subprocess.run(
        [sys.executable, "-c", SINGLE], env=os.environ | {"JAX_ENABLE_X64": "0"}, check=True
    )


@pytest.mark.quick("<lambda>-mass")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fj.operator(LINEAR, np.ones(6), X, kind="true"), "kind must be"),
        (lambda: fj.operator(LINEAR, np.ones(6), X, kind="observed"), "Pass y"),
        (lambda: fj.operator(LINEAR.loglik, np.ones(6), X), "a support"),
        (lambda: fj.operator(LINEAR, np.ones(6), X) @ np.ones(5), "shaped like params"),
        (lambda: fj.operator(LINEAR, np.ones(6), X).solve(np.ones(6), -1), "damping"),
        (lambda: fj.operator(LINEAR, np.ones(6), X * np.nan), "missing value"),
        (lambda: fj.operator(fj.Model(lambda t, y: t * y, fj.support.binary), 1.0, None), "mass"),
        (lambda: fj.operator(lambda t, y: -abs(y - t), 0.0, None, y=X[0], kind="observed"), "kink"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fj.FisherError, match=message):
        call()


def test_a_schedule_may_end_without_damping():
    model, b = fj.gaussian(lambda b, x: x @ b, sigma=1.0), jnp.zeros(2)
    schedule = optax.linear_schedule(0.5, 0, 1)
    inject = optax.inject_hyperparams(fj.natural_gradient, static_args=("model", "max_steps"))
    optimizer = inject(model, schedule, tolerance=1e-9)
    state, update = optimizer.init(b), jax.jit(optimizer.update)
    for want in 1, 2:
        step, state = update(jnp.ones(2), state, b, x=np.eye(2))
        close(step, [want, want])


def test_running_statistics_are_not_weights(rng):
    net = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    net.eval()
    graph, weights, rest = nnx.split(net, nnx.Param, ...)
    x = rng.normal(size=(5, 1, 2)).astype(np.float32)
    whole = fj.operator(fj.gaussian(lambda net, x: net(x), 1.0), net, x)
    J = jax.jit(jax.jacfwd(lambda w: nnx.merge(graph, w, rest)(x)))(weights)
    assert whole.shape == (15, 15)
    close(whole.trace(), sum((v**2).sum() for v in jax.tree.leaves(J)), 1e-5)
    variables = {"params": {"w": 1.0}, "batch_stats": {"mean": 2.0}}
    F = fj.observed(
        lambda v, y: -((v["params"]["w"] - v["batch_stats"]["mean"]) ** 2), variables, [0]
    )
    assert F.names == ["params.w"]
