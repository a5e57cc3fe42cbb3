"""Every row counts once, however the rows are divided."""

from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import agrees, close, cut, logit, logit_data, logit_information

import fisherjax as fj
from fisherjax.core.engine import fold
from fisherjax.core.engine.cuts import curvature
from fisherjax.core.engine.cuts.sizes import chunk_shape
from fisherjax.core.tracing.modes import Modes


@pytest.mark.thorough
@pytest.mark.parametrize("n", [1, 2040, 2041, 16_319, 16_320, 50_021, 700_001])
def test_any_number_of_rows(n):
    beta, y, X = logit_data(n)
    w = np.arange(n) % 3 + (n == 1)
    want = logit_information(beta, X, w)
    close(fj.observed(logit, beta, y, X, weights=w).matrix, want, 1e-12)
    close(jax.jit(lambda *a: fj.observed(logit, *a, weights=w).matrix)(beta, y, X), want, 1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("cores", [1, 3, 8])
def test_any_number_of_cores(cores, monkeypatch):
    monkeypatch.setattr(fold, "cores", lambda: cores)
    for n in (16_321, 1_100_003):
        beta, y, X = logit_data(n)
        first, second = (fj.observed(logit, beta, y, X).matrix for _ in range(2))
        close(first, logit_information(beta, X), 1e-12)
        np.testing.assert_array_equal(first, second)
        np.testing.assert_array_equal(first, first.T)


@pytest.mark.thorough
def test_wide_rows_go_in_short_chunks_and_many_parameters_in_batches(rng):
    def loglik(p, y, x):
        return -jnp.mean((y - jnp.tanh(jnp.sin(x * jnp.arange(300)[:, None] / 99) @ p**2)) ** 2)

    agrees(loglik, rng.normal(size=37) / 9, rng.normal(size=1100), rng.normal(size=(1100, 37)))


def test_faults_are_located_in_every_lane():
    beta, y, X = logit_data(100_003)
    rows = [0, 49_984, 50_001, 100_002]
    X[rows, 1] = np.nan
    with pytest.raises(fj.DataError) as caught:
        fj.observed(logit, beta, y, X)
    assert caught.value.rows.tolist() == rows


def test_working_memory_under_jit_does_not_grow_with_the_rows():
    def temporary(n):
        shapes = [jax.ShapeDtypeStruct(s, float) for s in [(10,), (n,), (n, 10)]]
        compiled = jax.jit(lambda *a: fj.observed(logit, *a)).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(10**8) < 1.1 * temporary(10**6) < 2e6


def test_concrete_arguments_inside_jit_and_a_function_that_reads_no_data():
    beta, y, X = logit_data(50_000)
    scaled = jax.jit(lambda n: n * fj.observed(logit, beta, y, X))(2.0)
    close(scaled.matrix, 2 * logit_information(beta, X))
    assert fj.observed(lambda p, y: -(p**2), 1.0, y).matrix == 100_000


def test_a_curve_on_many_rows_is_written_out_entry_by_entry(rng, monkeypatch):
    def loglik(b, y, t):
        mean = b[0] * jnp.exp(-b[1] * t) + jnp.sin(b[2] * t) + (b[3] + b[4] * t + b[5] * t**2)
        return jax.scipy.stats.norm.logpdf(y, mean, b[6])

    arguments = loglik, rng.uniform(1, 2, 7), rng.normal(size=20_001), rng.uniform(size=20_001)
    assert chunk_shape(cut(*arguments), Modes(), 2, alone=False, unroll=True).unrolled
    monkeypatch.setattr(curvature, "_hessian", entries := Mock(wraps=curvature._hessian))
    agrees(*arguments)
    assert entries.called


@pytest.mark.thorough
def test_rows_with_their_own_keys_and_a_callback_on_the_data():
    def loglik(p, y, key):
        return -((p * (y + jax.random.uniform(key, minval=1, maxval=1))) ** 2)

    keys = jax.random.split(jax.random.key(0), 20_000)
    assert fj.observed(loglik, 0.0, np.zeros(20_000), keys).matrix == 40_000
    shape = jax.ShapeDtypeStruct((), float)
    assert fj.scores(lambda p, y: p * jax.pure_callback(np.sqrt, shape, y), 1.0, [9.0]) == 3


@pytest.mark.thorough
def test_scores_of_more_rows_than_are_computed_at_once():
    beta, y, X = logit_data(3_000_001)
    close(fj.scores(logit, beta, y, X), (y - 1 / (1 + np.exp(-X @ beta)))[:, None] * X)


@pytest.mark.thorough
def test_a_matrix_in_each_of_many_rows_does_not_hang(rng):
    """Two large batches reach LAPACK at once, and must not wait for each other's threads."""
    x = rng.uniform(1, 2, (3000, 8))

    def loglik(t, y, x):
        return jax.scipy.stats.multivariate_normal.logpdf(y, t[0] * x, t[1] * jnp.diag(x))

    r = x**2 - x
    want = [[x.sum(), r.sum()], [r.sum(), (r**2 / x).sum() - x.size / 2]]
    close(fj.observed(loglik, np.ones(2), x**2, x).matrix, want)
    batch = fj.Fisher(x[:, None] * np.eye(8), list("abcdefgh"))
    found = jax.jit(lambda F: [(k * F).covariance() for k in (1, 2, 4)])(batch)
    close(found[2][:, 0, 0], 1 / (4 * x[:, 0]))
