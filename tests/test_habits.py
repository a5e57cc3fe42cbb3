"""Ways in which people hold their data and write their functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special, stats
from oracle import close

import fisherjax as fj


@pytest.mark.quick("<lambda>0-float32", "<lambda>4-float32")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "is_event",
    [
        lambda y: y < 0.7,
        lambda y: ~(y == 0.7),
        lambda y: 0.7 - y > 0,
        lambda y: jnp.floor(y / 0.7) < 1,
        lambda y: jax.lax.map(lambda v: abs(v) < 0.7, y[None])[0],
    ],
)
def test_a_narrow_float_meets_a_number_in_its_own_type(is_event, dtype):
    y = np.array([0.2, 0.7, 0.5, 0.7], dtype)

    def loglik(rate, y):
        return is_event(y) * jnp.log(rate) - rate * y

    assert fj.observed(loglik, 1.0, y).matrix == 2
    assert fj.observed(loglik, 1.0, fj.stream(lambda: [{"y": y}])).matrix == 2


def test_a_narrow_float_is_still_wide_beside_parameters_and_wide_columns():
    y = np.float32([0.7])
    assert fj.scores(lambda p, y, end: p * (y < end), 1.0, y, np.array([0.7])) == 1
    assert fj.scores(lambda p, y: p * (y / 3), 1.0, y) == float(y[0]) / 3


@pytest.mark.quick("1000-0.03")
@pytest.mark.parametrize(("period", "scale"), [(2, 0.2), (1000, 0.03)])
def test_a_kink_in_some_of_the_rows(period, scale, rng):
    kind = np.arange(16_384) % period == 1
    y = np.where(kind, rng.laplace(0, scale, len(kind)), rng.normal(size=len(kind)))

    def loglik(mu, y, kind):
        return jnp.where(kind, -abs(y - mu) / scale, -((y - mu) ** 2) / 2)

    for weights in None, np.ones(len(y)):
        with pytest.raises(fj.DerivativeError, match="jumps"):
            fj.observed(loglik, 0.0, y, kind, weights=weights)
    assert fj.observed(loglik, 0.0, y, kind, weights=~kind).matrix == (~kind).sum()


@pytest.mark.thorough
def test_a_kink_inside_a_loop(rng):
    def scanned(mu, y):
        return jax.lax.map(lambda v: -jnp.sqrt((v - mu) ** 2) - (v - mu) ** 2 / 100, y)

    def iterated(mu, y):
        def add(state):
            return state[0] + 1, state[1] - abs(y[state[0]] - mu)

        return jax.lax.while_loop(lambda state: state[0] < len(y), add, (0, -(mu**2)))[1]

    for loglik in scanned, iterated:
        with pytest.raises(fj.DerivativeError, match="jumps"):
            fj.observed(fj.joint(loglik), 0.0, rng.laplace(size=200))


def test_labels_that_start_at_one():
    def information(labels, classes, shift=0, **options):
        def loglik(a, y, g):
            return -((y - jax.nn.one_hot(g - shift, classes) @ a) ** 2) / 2

        return fj.observed(loglik, np.zeros(classes), np.zeros(4), labels, **options).matrix

    labels = np.array([0, 1, 2, 2])
    with pytest.raises(fj.DataError, match="3 classes gets the label 3"):
        information(labels + 1, 3)
    assert np.isnan(jax.jit(information, static_argnums=1)(labels + 1, 3)).all()
    close(information(labels + 1, 3, weights=[1, 1, 0, 0]), np.diag([0, 1, 1]))
    close(information(labels, 2), np.eye(2))  # the last class is the reference
    close(information(labels, 2, shift=1), np.diag([1, 2]))  # and the first


@pytest.mark.thorough
def test_closed_over_codes_and_indices_in_rules_and_loops():
    def information(mean):
        model = fj.joint(lambda a, y: -((y - mean(a)) ** 2) / 2)
        return np.diagonal(fj.observed(model, np.zeros(3), np.zeros(5)).matrix)

    codes = np.array([0, -1, 2, 1, 1])
    for each in codes, jnp.asarray(codes):
        with pytest.raises(fj.ModelError, match="index -1"):
            information(lambda a, each=each: a[each])
    close(information(lambda a: jnp.where(codes >= 0, a[codes], 0)), [1, 2, 1])
    close(information(lambda a: (jnp.asarray(codes) >= 0) * a[codes]), [1, 2, 1])
    close(information(lambda a: a[-1] + a[np.arange(3) - 1][0]), [0, 0, 20])
    close(information(lambda a: jax.lax.map(lambda t: a[t - 1], jnp.arange(3)).sum()), [5, 5, 5])
    with pytest.raises(fj.ModelError, match="out of range inside a loop"):
        information(lambda a: jax.lax.map(lambda t: a[t + 1], jnp.arange(3)).sum())

    ruled = jax.custom_jvp(lambda table, g: table[g])
    ruled.defjvp(lambda at, steps: (at[0][at[1]], steps[0][at[1]]))
    with pytest.raises(fj.DataError, match="out of range in row 2"):
        fj.observed(lambda a, y, g: -((y - ruled(a, g)) ** 2), np.zeros(2), np.ones(3), range(3))
    guarded = fj.scores(lambda a, g: jnp.where(g < 2, ruled(a, g), 0), np.zeros(2), range(3))
    close(guarded, np.eye(3, 2))


def test_masked_cluster_ids():
    ids = np.ma.array(np.arange(6) // 2, mask=np.arange(6) == 4)
    result = fj.fit(lambda m, y: -((y - m) ** 2), 0.0, np.sin(np.arange(6)))
    for each in ids, list(ids):
        with pytest.raises(fj.DataError, match="missing in row 4"):
            result.with_cov(fj.cluster(each))


X = np.column_stack([np.ones(7), np.arange(7.0)])
Y = np.array([0, 1, 0, 0, 1, 1, 1.0])


@pytest.mark.parametrize(
    "loglik",
    [
        lambda b, y: jnp.sum(stats.norm.logpdf(y, X @ b)),
        lambda b, y: jnp.mean(y * (X @ b) - jax.nn.softplus(X @ b)),
        lambda b, y: jnp.where(y == 1, -X @ b, -jnp.exp(b[0] + b[1] * X[:, 1])).sum(),
        lambda b, y: -3.5 * jnp.log(jnp.sum((y - X @ b) ** 2)),
        lambda b, y: -(y - X @ b) @ (y - X @ b),
        lambda b, y: -(jnp.linalg.norm(y - X @ b) ** 2),
        lambda b, y: jnp.log(stats.norm.pdf(y, X @ b).prod()),
        lambda b, _: stats.poisson.logpmf(Y, jnp.exp(X @ b)).sum(),
    ],
)
def test_a_sum_over_closed_over_rows_is_refused(loglik):
    with pytest.raises(fj.ModelError, match=r"sums over 7 rows.*fj.joint"):
        fj.observed(loglik, np.ones(2), Y)


@pytest.mark.quick("<lambda>1")
@pytest.mark.parametrize(
    "loglik",
    [
        lambda b, y: special.logsumexp(stats.norm.logpdf(y, X @ b)),  # nodes of a mixture
        lambda b, y: -jnp.exp(b[0] + b[1] * y * X[:, 1] / 7).sum(),  # and of a hazard's integral
        lambda b, y: -((y - b[0]) ** 2) - jnp.exp(X @ b).mean(),
    ],
)
def test_an_array_that_happens_to_be_as_long_as_the_data(loglik):
    want = jax.jit(jax.vmap(jax.grad(loglik), (None, 0)))(np.ones(2), Y)
    close(fj.scores(loglik, np.ones(2), Y), want)


def test_unusual_columns_and_raw_keys():
    columns = [np.full(3, 2, ">f8"), [2 + 1j] * 3, pd.array([2.0] * 3, dtype="Sparse[float]")]
    for x in map(pd.Series, columns):
        assert fj.observed(lambda b, y, x: -((y - b * x.real) ** 2), 0.0, [1] * 3, x).matrix == 24
    keys = jax.random.split(jax.random.PRNGKey(0), 4)
    scores = fj.scores(lambda p, key: p * jax.random.normal(key), 1.0, keys)
    close(scores[:, 0], jax.vmap(jax.random.normal)(keys))


@pytest.mark.thorough
def test_a_wrapper_is_not_taken_for_the_function_that_it_names():
    doubled = jax.custom_jvp(functools.wraps(special.ndtr)(lambda z: 2 * z))
    doubled.defjvp(lambda at, steps: (2 * at[0], 2 * steps[0]))
    assert fj.scores(lambda p, y: doubled(p * y), 0.5, [3.0]) == 6
    slope = jax.jit(jax.grad(jnp.sinc))
    close(fj.scores(lambda a, y: y * slope(a), 0.5, [1.0]), [[jax.grad(slope)(0.5)]])
    slope = jax.jit(jax.grad(special.betaln))
    want = special.polygamma(1, 1.3) - special.polygamma(1, 3.4)
    close(fj.scores(lambda a, b: slope(a, b), 1.3, [2.1])[0, 0], want, 1e-6)


SIGMA = 1.0


def step(mean, y):
    return mean, -(((y - mean) / SIGMA) ** 2) / 2


@pytest.mark.thorough
def test_a_global_in_a_named_loop_body(monkeypatch):
    model = fj.joint(lambda mean, y: jax.lax.scan(step, mean, y)[1])
    jax.jit(model.loglik)(np.float64(0), np.ones(20))
    for sigma in 2.0, 4.0, 1.0:
        monkeypatch.setitem(globals(), "SIGMA", sigma)
        assert fj.observed(model, 0.0, np.ones(20)).matrix == 20 / sigma**2
