"""What was pickled with a release still opens, whole."""

import copy
import copyreg
import io
import pickle
from pathlib import Path
from typing import NamedTuple

import jax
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


@pytest.mark.thorough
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
    opened = object.__new__(fj.Derived)
    opened.__setstate__(vars(new) | {"_covariance": V})
    np.testing.assert_array_equal(opened.covariance(), V)
    np.testing.assert_array_equal(opened.stderr(), [2, np.inf, np.nan])
    close(pickle.loads(pickle.dumps(new)).covariance(), new.covariance())


class Line(NamedTuple):
    level: float
    slopes: np.ndarray


class OnlyPublicNames(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] != "jaxlib" and not module.startswith("fisherjax."), module
        return super().find_class(module, name)


def reopened(result):
    return OnlyPublicNames(io.BytesIO(pickle.dumps(result))).load()


def test_a_new_pickle_names_no_internal_module(saved):
    for old in *saved["fits"].values(), saved["derived"], saved["fisher"]:
        new = reopened(old)
        assert type(new) is type(old) and repr(new) == repr(old)
        np.testing.assert_array_equal(new.covariance(), old.covariance())
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), saved["fits"]["full"])
    np.testing.assert_array_equal(reopened(batch).covariance(), batch.covariance())


def test_a_pickle_keeps_the_users_containers_and_static_leaves():
    params = {"line": Line(1.0, np.ones(2)), "mask": np.array([True, False]), "link": "log"}
    names = ["line.level", "line.slopes[0]", "line.slopes[1]"]
    F = fj.Fisher(np.diag([1.0, 4, 16]), names, params, labels={"line.level": "a"})
    new = reopened(F)
    assert jax.tree.structure(new) == jax.tree.structure(F) and new.labels == F.labels
    assert new.stderr()["line"].slopes.tolist() == [0.5, 0.25] and new.params["link"] == "log"
    assert copy.deepcopy(F) is F
    assert repr(reopened(F.marginal(names[1:]))) == repr(F.marginal(names[1:]))


def test_version_1_of_the_records_opens_and_a_later_one_is_refused(saved):
    first = pickle.loads(Path(__file__).with_name("records_v1.pickle").read_bytes())
    assert {name: str(each) for name, each in first["fits"].items()} == saved["tables"]
    for name in "fisher", "derived":
        close(first[name].covariance(), saved[name].covariance())
    restore, (record,) = copyreg.dispatch_table[fj.Fit](first["fits"]["full"])
    with pytest.raises(fj.FileError, match="Upgrade"):
        restore(record | {"version": 2})
