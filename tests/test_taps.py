"""The fast path is taken, and gives what `jax.hessian` gives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from oracle import agrees, cases, cut
from work import work_per_row

import fisherjax as fj

K, J, G = 5, 3, 7


def problem(seed, n=61):
    rng = np.random.default_rng(seed)
    params = {
        name: 0.3 * rng.normal(size=shape)
        for name, shape in {
            "alpha": G,
            "B": (K, J),
            "beta": K,
            "c": (),
            "gamma": K,
            "s": (),
            "T": (G, K),
        }.items()
    }
    x = {
        "x": rng.normal(size=(n, K)),
        "z": rng.normal(size=(n, K)),
        "M": rng.normal(size=(n, 2, K)),
        "t": rng.uniform(0.5, 2, n),
        "g": rng.integers(0, G, n),
        "h": rng.integers(0, G, n),
        "k": rng.integers(0, J, n),
    }
    return rng, params, rng.normal(size=n), x


# Each is linear in the tapped values, with the number of entries that its predictor has.
TERMS = {
    "x @ beta": (lambda p, x: x["x"] @ p["beta"], 1),
    "beta @ z": (lambda p, x: p["beta"] @ x["z"], 1),
    "einsum": (lambda p, x: jnp.einsum("k,k", x["z"], p["gamma"]), 1),
    "sum(x * beta)": (lambda p, x: jnp.sum(x["x"] * p["beta"]), 1),
    "mean(beta * x * z)": (lambda p, x: jnp.mean(p["beta"] * x["x"] * x["z"]), 1),
    "by columns": (lambda p, x: p["c"] + sum(p["beta"][i] * x["x"][i] for i in range(K)), 1),
    "transformed": (lambda p, x: x["x"] @ (jnp.exp(p["beta"]) * p["s"]), 1),
    "features": (lambda p, x: x["t"] ** jnp.arange(K) @ p["gamma"] / 8, 1),
    "x @ B": (lambda p, x: x["x"] @ p["B"], J),
    "B.T @ x": (lambda p, x: p["B"].T @ x["z"], J),
    "T @ x": (lambda p, x: p["T"] @ x["x"], G),
    "x @ tanh(B)": (lambda p, x: x["x"] @ jnp.tanh(p["B"]), J),
    "M @ beta": (lambda p, x: x["M"] @ p["beta"], 2),
    "alpha[g]": (lambda p, x: p["alpha"][x["g"]], 1),
    "take": (lambda p, x: jnp.take(p["alpha"], x["h"]), 1),
    "alpha[g] - alpha[h]": (lambda p, x: p["alpha"][x["g"]] - p["alpha"][x["h"]], 1),
    "alpha[[g, h]]": (lambda p, x: p["alpha"][jnp.stack([x["g"], x["h"]])], 2),
    "slope[g] * t": (lambda p, x: p["alpha"][x["g"]] * x["t"], 1),
    "T[g] @ x": (lambda p, x: p["T"][x["g"]] @ x["x"], 1),
    "T[g, k]": (lambda p, x: p["T"][x["g"], x["k"]], 1),
    "B[:, k]": (lambda p, x: p["B"][:, x["k"]], K),
    "reference level": (lambda p, x: jnp.append(0.0, p["alpha"][1:])[x["g"]], 1),
    "non-centred": (lambda p, x: (jnp.exp(p["s"]) * p["alpha"])[x["h"]], 1),
    "filled": (lambda p, x: p["alpha"].at[x["g"] + 2].get(mode="fill", fill_value=0.5), 1),
    "mixed": (lambda p, x: x["x"] @ p["beta"] + p["alpha"][x["g"]] + p["c"] - x["t"], 1),
    "nested jit": (lambda p, x: jax.jit(lambda b, v: jax.jit(jnp.dot)(v, b))(p["beta"], x["z"]), 1),
}

HEADS = [
    lambda eta, y, p, x: norm.logpdf(y, jnp.sum(jnp.sin(eta)), jnp.exp(p["s"])),
    lambda eta, y, p, x: y * eta[0] - logsumexp(eta * x["t"]),
    lambda eta, y, p, x: jnp.where(y > 0, -jnp.exp(eta[0] * eta[-1]), norm.logcdf(eta.sum())),
    lambda eta, y, p, x: -jax.nn.softplus(y * eta.sum() + p["c"]) - jnp.sum(p["beta"] ** 4),
    lambda eta, y, p, x: jax.nn.log_softmax(jnp.append(eta, p["c"]))[(y > 0).astype(int)],
]


@pytest.mark.quick("mixed")
@pytest.mark.parametrize("name", TERMS)
def test_each_tap_is_found_and_right(name):
    term, entries = TERMS[name]
    _, params, y, x = problem(0)

    def loglik(p, y, x):
        eta = term(p, x)
        return y * jnp.sum(eta) - jnp.sum(jnp.exp(eta)) ** 2

    found = cut(loglik, params, y, x)
    assert [eta.size for eta in found.etas] == [entries]
    assert found.direct == ()
    agrees(loglik, params, y, x)


@pytest.mark.quick("1")
@pytest.mark.parametrize("seed", cases(range(30), quick=10))
def test_generated_likelihoods(seed):
    rng, params, y, x = problem(seed)
    terms = [list(TERMS.values())[i][0] for i in rng.choice(len(TERMS), rng.integers(2, 5))]
    joins = rng.integers(0, 4, len(terms))

    def loglik(p, y, x):
        etas = [terms[0](p, x)]
        for term, join in zip(terms[1:], joins, strict=False):
            new = term(p, x)
            if join == 0 or new.ndim:
                etas.append(new)
            elif join == 1:
                etas[-1] = etas[-1] - new
            elif join == 2:
                etas[-1] = etas[-1] * new
            else:
                etas[-1] = jnp.where(x["t"] > 1, etas[-1], new)
        head = HEADS[seed % len(HEADS)]
        return (jax.jit(head) if seed % 2 else head)(jnp.tanh(jnp.hstack(etas)), y, p, x)

    assert cut(loglik, params, y, x).predictors
    weights = rng.integers(0, 3, len(y)) * 0.7 if seed % 3 else None
    agrees(loglik, params, y, x, weights)


def test_the_work_is_that_of_the_fast_path():
    """On the general path, a row's work grows with the square of the number of groups."""

    def loglik(p, y, x):
        eta = x["x"] @ p["beta"] + p["alpha"][x["g"]]
        return y * eta - jnp.exp(eta)

    params = {"alpha": np.zeros(500), "beta": np.zeros(3)}
    work = work_per_row(partial(fj.observed, loglik, params), 0.0, {"x": np.zeros(3), "g": 0})
    assert work["products"] < 30
    assert work["numbers"] < 400


@pytest.mark.parametrize(
    ("k", "j", "products"),
    [(40, 1, 40**2), (130, 1, 64 * 130 + 66**2), (4, 6, 10 * 21), (30, 2, 3 * 30**2)],
    ids=["whole", "in bands", "pairs of covariates", "pairs of classes"],
)
def test_every_packing_of_a_triangle(k, j, products):
    def loglik(B, y, x):
        return y * (x @ B)[0] - logsumexp(2 * (x @ B)) ** 2

    rng = np.random.default_rng(k)
    X, B = rng.normal(size=(50, k)), rng.normal(size=(k, j)) / k
    work = work_per_row(partial(fj.observed, loglik, B), 0.0, X[0])
    assert products < work["products"] < products + 4 * k * j  # the rest is for x @ B and its like
    agrees(loglik, B, rng.normal(size=50), X)


GENERAL = {
    "curve": lambda p, y, x: norm.logpdf(y, p["c"] * jnp.exp(-p["s"] * x["t"])),
    "network": lambda p, y, x: (
        -((y - jnp.tanh(jnp.tanh(p["T"] @ x["x"]) @ p["T"]) @ p["beta"]) ** 2)
    ),
    "product of mixed values": lambda p, y, x: jnp.sin((x["x"] - p["gamma"]) @ p["beta"]),
    "table longer than theta": lambda p, y, x: y * jnp.sin(p["c"] * jnp.arange(2000) / 99)[x["g"]],
    "covariance from few parameters": lambda p, y, x: jax.scipy.stats.multivariate_normal.logpdf(
        x["x"], p["beta"], jnp.exp(p["s"]) * jnp.eye(K) + p["c"] ** 2
    ),
    "complex": lambda p, y, x: (
        -jnp.real(
            (r := y - jnp.exp(1j * p["c"]) * jnp.exp(1j * (x["x"] @ p["beta"]))) * jnp.conj(r)
        )
    ),
    "costly shared scalar": lambda p, y, x: (
        y * p["c"] - y * logsumexp(p["c"] * jnp.linspace(0, 1, 5000) + p["s"] ** 2)
    ),
    "stop_gradient": lambda p, y, x: (
        -((y - x["x"] @ p["beta"] * (x["z"] @ jax.lax.stop_gradient(p["beta"]))) ** 2)
    ),
    "no data": lambda p, y, x: -jnp.sum(p["beta"] ** 4),
    "scan": lambda p, y, x: jax.lax.scan(
        lambda c, v: (jnp.tanh(c * p["c"] + v), None), x["z"] @ p["gamma"], x["x"]
    )[0],
}


@pytest.mark.quick("no data")
@pytest.mark.parametrize("name", GENERAL)
def test_functions_without_a_plain_linear_predictor(name):
    _, params, y, x = problem(1)
    agrees(GENERAL[name], params, y, x)


def test_a_function_that_ignores_its_parameters_has_no_information():
    F = fj.observed(lambda p, y: -(y**2), np.ones(2), np.arange(3.0))
    np.testing.assert_array_equal(F.matrix, np.zeros((2, 2)))
