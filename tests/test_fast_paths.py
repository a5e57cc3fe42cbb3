"""Shortcuts that change no result, so that only a count of the work shows them."""

import os
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import close, least_squares, logit, logit_estimate, logit_sample
from work import Tally, work_per_row

import fisherjax as fj

CORES = getattr(os, "process_cpu_count", os.cpu_count)()
several_cores = pytest.mark.skipif(CORES < 2, reason="one core has no lanes")


def test_rows_that_differ_only_in_location_share_one_integral():
    def loglik(t, y, x):
        return special.logsumexp(stats.norm.logpdf(y - x @ t, 0, np.arange(1.0, 201))) - np.log(200)

    information = partial(fj.expected, fj.Model(loglik, fj.support.real), np.ones(3))
    assert work_per_row(information, np.ones(3))["numbers"] < 7000  # 13,000 with one for each chunk


def test_small_counts_are_summed_at_nodes_that_all_rows_share():
    tally, x = Tally(), np.linspace(0, 3, 128)

    def loglik(t, y, x):
        return y * t * x - jnp.exp(t * x) - special.gammaln(tally(y) + 1)

    close(
        fj.expected(fj.Model(loglik, fj.support.counts), 1.0, x).matrix, [[x**2 @ np.exp(x)]], 1e-8
    )
    assert tally.count <= 512


@several_cores
def test_a_fit_to_many_rows_takes_its_first_steps_on_a_sample():
    tally, (y, X) = Tally(), logit_sample(100_000)

    def rows_read(start):
        tally.sizes.clear()
        result = fj.fit(lambda b, y, x: logit(b, tally(y), x), start, y, X)
        close(result.params, estimate, 1e-8)
        return tally.count

    estimate = logit_estimate(y, X)
    assert rows_read(np.full(3, 50.0)) < 1.5 * rows_read(estimate + 0.05)


def test_a_gaussian_fit_takes_its_first_steps_by_least_squares():
    y, X = logit_sample(100)
    model = fj.gaussian(lambda t, x: x @ t[:3], lambda t, x: t[3])
    result = fj.fit(model, np.array([1e6, 1e6, 1e6, 1]), y, X, max_steps=15)
    close(result.params, np.hstack(least_squares(y, X)), 1e-8)


def test_differences_are_taken_only_if_a_row_is_on_a_switch():
    tally, y = Tally(), np.linspace(2, 3, 128)

    def rows_read(m):
        tally.sizes.clear()
        close(fj.scores(lambda m, y: jnp.maximum(m * tally(y), 1), m, y)[:, 0], y)
        return tally.count

    assert rows_read(1.0) < rows_read(0.5)


def test_betaln_has_a_short_derivative_rule():
    information = partial(fj.observed, lambda a, y: special.betaln(a * y, a), 1.0)
    assert work_per_row(information, 1.0)["numbers"] < 1000  # JAX's own makes 4,500


@several_cores
def test_lanes_serve_twice_the_rows_without_compiling_again(compilations):
    def information(n):
        return fj.observed(lambda m, y: -((m * y) ** 2) / 2, 1.0, np.ones(n)).matrix

    information(1_100_000)
    compilations.clear()
    found = information(2_500_000)
    assert not compilations
    assert found == 2_500_000
