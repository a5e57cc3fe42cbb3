"""Loops of calls keep a bounded amount of code, and long results a bounded amount of memory."""

import gc
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend
from oracle import close, logit, logit_data, logit_information

import fisherjax as fj
from fisherjax.core.engine.cuts import jacobians
from fisherjax.core.runtime import compiling, devices, progress


def test_new_numbers_of_rows_compile_nothing(compilations):
    beta, y, X = logit_data(128)

    def analyse(n):
        result = fj.fit(logit, 0 * beta, y[:n], X[:n])
        want = logit_information(np.asarray(result.params), X[:n])
        close(result.fisher.matrix, want, 1e-7)
        S, V = np.asarray(fj.scores(logit, result.params, y[:n], X[:n])), np.linalg.inv(want)
        robust = result.with_cov(fj.cluster(np.arange(n))).covariance()
        close(robust, V @ S.T @ S @ V * n / (n - 1), 1e-6)

    analyse(100)
    compilations.clear()
    for n in 90, 101, 127, 128:
        analyse(n)
    assert not compilations


def test_a_float_that_changes_becomes_an_argument(compilations):
    def information(sigma):
        return fj.observed(lambda m, y: -0.5 * ((y - m) / sigma) ** 2, 0.0, [1.0, 2]).matrix

    information(2.0), information(3.0)
    compilations.clear()
    for sigma in 2.0, 0.1, 7.5:
        close(information(sigma), [[2 / sigma**2]])
    assert not compilations
    close(information(-0.5), [[8]])  # which is also the function's other number


@pytest.mark.thorough
def test_old_programs_are_freed():
    double = compiling.jit(brief=True)(lambda v: 2 * v)

    def alive_after(lengths):
        for n in lengths:
            double(np.ones(n))
        gc.collect()
        return len(get_backend().live_executables())

    full = alive_after(range(compiling.KEPT_PROGRAMS))
    assert alive_after(range(1000, 1040)) <= full + 5


@pytest.mark.thorough
@pytest.mark.parametrize("outputs", [3, 50])
def test_a_jacobian_in_batches_of_directions(outputs, monkeypatch, rng):
    t, p = rng.normal(size=(outputs, 6)), {"a": rng.normal(size=(2, 3)), "b": 0.5}

    def mean(p):
        return jnp.cumsum(jnp.sin(t * p["a"].ravel() + p["b"]), axis=1).prod(axis=1)

    monkeypatch.setattr(jacobians, "_IN_FLIGHT", 1)
    slopes = jax.jit(jax.jacfwd(mean))(p)
    J = np.column_stack([slopes["a"].reshape(outputs, -1), slopes["b"]])
    close(fj.expected(fj.gaussian(mean, 1.0), p).matrix, J.T @ J)


@pytest.mark.thorough
def test_the_working_memory_of_a_long_mean_is_linear_in_the_parameters():
    n, p = 100_000, 200
    t = np.linspace(0, 1, n)
    model = fj.gaussian(lambda a: jnp.cumsum(jnp.sin(t[:, None] + a), axis=1) @ a, 1.0)
    compiled = jax.jit(lambda a: fj.expected(model, a).matrix).lower(np.ones(p)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * 8 * n * p


def test_a_container_limits_what_fits(monkeypatch, tmp_path, compilations):
    (tmp_path / "own").write_text("0::/jobs/one\n")
    (tmp_path / "jobs/one").mkdir(parents=True)
    (tmp_path / "jobs/one/memory.max").write_text("max\n")
    (tmp_path / "jobs/memory.max").write_text("500000000\n")
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_GROUPS", tmp_path)
    model = fj.gaussian(lambda a: jnp.sin(jnp.arange(1e6)[:, None] + a).sum(1), 1.0)
    with pytest.raises(fj.SizeError, match=r"1,000,000 x 50.*0.5 GB of memory"):
        fj.expected(model, np.ones(50))
    assert not compilations


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_unasked_only_on_a_screen(is_terminal, monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr(log, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", log)
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    with progress.progress_line("fit", None) as show:
        show("")
    assert bool(log.getvalue()) == is_terminal
