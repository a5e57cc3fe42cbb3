"""What was pickled with version 0.2.0 still opens, whole."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from jax.scipy import stats
from oracle import close

import fisherjax as fj


@pytest.fixture
def saved():
    return pickle.loads(Path(__file__).with_name("saved_0.2.0.pickle").read_bytes())


def test_fits_and_matrices(saved):
    fits = saved["fits"]
    assert {name: str(each) for name, each in fits.items()} == saved["tables"]
    assert (fits["bounded"].at_bound, fits["bounded"].diverged) == (["b"], [])
    close(saved["fisher"].covariance(), fits["full"].covariance())
    close(fits["full"].derived(lambda p: p["a"] / p["b"]).stderr(), saved["derived"].stderr())
    assert str(pickle.loads(pickle.dumps(fits["clustered"]))) == saved["tables"]["clustered"]


def test_their_likelihood_ratios(saved):
    fits, y = saved["fits"], np.array([1.0, 3, 2, 5, 4, 7])
    new = fj.fit(lambda p, y: stats.norm.logpdf(y, *p), [0.0, 1.0], y)
    for null in fits["null"], new:
        close(fj.lr_test(fits["full"], null).statistic, saved["statistic"])
    with pytest.raises(fj.InferenceError, match="different responses"):
        fj.lr_test(fits["full"], fits["other"])


def test_a_matrix_adds_up_and_a_derived_covariance_keeps_its_unknowns(saved):
    close((saved["fisher"] + saved["fits"]["full"].fisher).matrix, 2 * saved["fisher"].matrix)
    new = saved["fits"]["full"].derived(lambda p: [p["a"], p["b"], p["a"] * p["b"]])
    V = np.array([[4, np.nan, np.nan], [np.nan, np.inf, np.nan], [np.nan] * 3])
    old = copy.copy(new)
    vars(old)["_covariance"] = V
    opened = pickle.loads(pickle.dumps(old))
    np.testing.assert_array_equal(opened.covariance(), V)
    np.testing.assert_array_equal(opened.stderr(), [2, np.inf, np.nan])
    close(pickle.loads(pickle.dumps(new)).covariance(), new.covariance())
