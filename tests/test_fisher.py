"""The matrix: inversion at any rank, sums, multiples and the printed table."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracle import close

import fisherjax as fj

M = np.array([[4.0, 1], [1, 2]])
SINGULAR = np.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 25]])


def fisher(matrix, params=None):
    return fj.Fisher(matrix, list("abcdefgh"[: np.shape(matrix)[-1]]), params)


def values(tree):
    return np.array(list(tree.values()))


@pytest.mark.parametrize("seed", range(10))
def test_results_do_not_depend_on_units(seed):
    rng = np.random.default_rng(seed)
    J, units = rng.normal(size=(9, 6)), 10.0 ** rng.uniform(-12, 12, 6)
    covariance = np.linalg.inv(J.T @ J)
    stderr = np.sqrt(np.diag(covariance))
    F = fisher((J * units).T @ (J * units))
    close(F.covariance() * np.outer(units, units), covariance)
    close(values(F.stderr()) * units, stderr)
    close(F.correlation(), covariance / np.outer(stderr, stderr))
    assert F.degeneracies() == []


@pytest.mark.parametrize("seed", range(10))
def test_a_singular_matrix_keeps_the_errors_that_exist(seed):
    rng = np.random.default_rng(seed)
    J, units = rng.normal(size=(20, 6)), 10.0 ** rng.uniform(-8, 8, 6)
    J[:, 2] = J[:, 0] + 10.0 ** rng.uniform(-5, 0) * J[:, 1]
    reduced = np.linalg.inv(np.delete(J, 2, 1).T @ np.delete(J, 2, 1))[2:, 2:]
    F = fisher((J * units).T @ (J * units))
    with pytest.warns(fj.SingularWarning, match=r"direction \(.*a.*b.*c\)"):
        stderr, covariance = values(F.stderr()), F.covariance()
    assert np.isinf(stderr[:3]).all()
    assert np.isinf(np.diag(covariance)[:3]).all()
    assert np.isnan(covariance[0, 1:]).all()
    close(stderr[3:] * units[3:], np.sqrt(np.diag(reduced)))
    close(covariance[3:, 3:] * np.outer(units[3:], units[3:]), reduced)
    (direction,) = F.degeneracies()
    assert np.abs(J[:, :3] * units[:3] @ values(direction)).max() < 1e-9 * units[0]


def test_unrelated_degeneracies_come_apart():
    J = np.array([[1.0, 0, 1, 0, 0], [0, 1, 0, 2, 0]])
    assert fisher(J.T @ J).degeneracies() == [
        pytest.approx({"a": 1, "c": -1}),
        pytest.approx({"b": 1, "d": -0.5}),
        {"e": 1},
    ]
    assert fisher(np.zeros((2, 2))).degeneracies() == [{"a": 1}, {"b": 1}]


@pytest.mark.thorough
def test_a_dummy_variable_trap_at_a_million_rows(rng):
    n = 10**6
    X = np.column_stack([np.ones(n), np.eye(3)[rng.integers(0, 3, n)], rng.normal(size=n)])
    F = fj.observed(lambda b, y, x: -jnp.exp(x @ b), np.full(5, 0.1), np.zeros(n), X)
    with pytest.warns(
        fj.SingularWarning, match=r"theta\[0\] - theta\[1\] - theta\[2\] - theta\[3\]"
    ):
        stderr = F.stderr()
    assert np.isinf(stderr[:4]).all()
    close(stderr[4], np.sqrt(np.linalg.inv(F.matrix[1:, 1:])[-1, -1]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "matrix", [[[1, 2], [2, 1]], [[1, 0], [0, -1e-30]], [[0, 1e-20], [1e-20, 1]]]
)
def test_an_indefinite_matrix_is_refused(matrix):
    F = fisher(matrix)
    for method in (F.stderr, F.covariance, F.correlation, F.degeneracies):
        with pytest.raises(fj.MatrixError, match=r"indefinite.* along about \(.*b"):
            method()
    assert np.isnan(jax.jit(fj.Fisher.covariance)(F)).all()
    assert np.isnan(jax.grad(lambda F: F.stderr()["a"])(F).matrix[0, 0])
    assert "indefinite" in repr(F)


@pytest.mark.thorough
def test_gradients_at_repeated_eigenvalues_and_beside_a_degeneracy():
    slope = jax.grad(lambda n: fisher(n * jnp.eye(3)).stderr()["a"])(4.0)
    assert slope == pytest.approx(-1 / 16)
    assert jax.grad(lambda n: (n * fisher(SINGULAR)).stderr()["c"])(1.0) == pytest.approx(-0.1)


@pytest.mark.thorough
def test_batches():
    F = fisher(np.stack([M, np.full((2, 2), np.nan), 4 * M]), {"a": 1, "b": 2})
    np.testing.assert_allclose(F.stderr()["a"], np.sqrt(2 / 7) * np.array([1, np.nan, 0.5]))
    assert F.degeneracies() == [[], None, []]
    assert F.params["b"].tolist() == [2, 2, 2]
    np.testing.assert_allclose(jax.vmap(fj.Fisher.covariance)(F), F.covariance())
    close((F + fisher(M)).matrix[2], 5 * M)
    close((np.array([1, 2]) * fisher(M)).matrix, [M, 2 * M])
    assert fisher(F.matrix, {"a": np.arange(3), "b": [4, 5, 6]}).params["b"].tolist() == [4, 5, 6]
    with pytest.raises(fj.MatrixError, match="do not broadcast"):
        np.ones(2) * F
    assert "batch of shape (3,)" in repr(F)
    with pytest.raises(fj.MatrixError, match=r"At \[1\] in the batch"):
        fisher([M, -M]).stderr()
    with pytest.raises(fj.MatrixError, match="repeat it directly"):
        jax.tree.map(lambda leaf: leaf[1], F).stderr()


def test_names_alone_fix_the_order():
    for params in ({"a": 1.0, "z": 2.0}, pd.Series({"a": 1.0, "z": 2.0})):
        F = fj.Fisher(np.diag([4.0, 100]), ["z", "a"], params)
        assert F.names == ["z", "a"]
        assert F.params == {"a": 1, "z": 2}
        assert F.stderr() == pytest.approx({"z": 0.5, "a": 0.1})
    F = fj.Fisher(np.diag([4.0, 100]), ["z", "a"], [2.0, 1.0])
    close(F.stderr(), [0.5, 0.1])
    assert (F + fj.Fisher([[1]], ["a"], {"a": 1})).params.tolist() == [2, 1]
    nested = fj.Fisher(np.diag([1, 4, 16]), ["s", "b[1]", "b[0]"], {"b": [1, 2], "s": 3})
    close(nested.stderr()["b"], [0.25, 0.5])
    assert fisher(M).params is None
    assert fisher(M, {"b": 2}).params == {"a": None, "b": 2}


def test_sums_align_by_name():
    F, G = fisher(M, {"a": 1, "b": 2}), fj.Fisher(M, ["c", "a"], {"c": 3})
    for total in (F + G, sum([F, G]), jax.jit(lambda F, G: F + G)(F, G)):
        assert total.names == ["a", "b", "c"]
        close(total.matrix, [[6, 1, 1], [1, 2, 0], [1, 0, 4]])
        assert total.params == {"a": 1, "b": 2, "c": 3}
    jax.tree.map(close, (G + F).stderr(), (F + G).stderr())


def test_a_sum_over_the_same_parameters_keeps_their_shape():
    F = fj.observed(lambda p, y: -p["b"] @ p["b"] / 2, {"b": np.ones(2)}, [0.0])
    prior = fj.Fisher([[3]], ["b[1]"])
    for total in (F + prior, prior + F):
        close(total.stderr()["b"], [1, 0.5])


def test_sums_at_different_values_are_refused():
    F, G = fisher(M, [1.0, 2.0]), fisher(M, [1.0, 2.5])
    with pytest.raises(fj.ParameterError, match=r"b \(2\.0 and 2\.5\)"):
        F + G
    assert np.isnan(jax.jit(lambda F, G: F + G)(F, G).matrix).all()


def test_multiples():
    F = fisher(M)
    for n in (3, 3.0, np.float64(3), np.int32(3), jnp.asarray(3.0)):
        close((n * F).matrix, 3 * M)
        close((F * n).matrix, 3 * M)
    with pytest.raises(fj.MatrixError, match="0 or more"):
        -1 * F
    assert np.isnan(jax.jit(lambda n: n * F)(-1.0).matrix).all()
    with pytest.raises(TypeError):
        F * F
    with pytest.raises(TypeError):
        F * np.array(1 + 1j, np.complex64)
    with pytest.raises(TypeError):
        F + 1
    with pytest.raises(fj.MatrixError, match="Wrap the array"):
        M + F


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((M, ["a"]), r"shape \(\.\.\., 1, 1\)"),
        ((M, "ab"), "list of strings"),
        ((M, {"a", "b"}), "list of strings"),
        ((pd.DataFrame(M, columns=["b", "a"]), ["a", "b"]), "labelled b, a"),
        ((M, ["a", "b"], pd.Series({"b": 2, "A": 1})), "no parameter named A"),
        ((M, ["a", "b"], {"a": np.nan}), "not finite"),
        ((M, ["a", "a"]), "named a"),
        (([[1, 2], [3]], ["a", "b"]), "not a rectangular"),
        (([[1, 2], [0, 9]], ["a", "b"]), "not symmetric.* a and b"),
        (([[1, 0], [0, np.nan]], ["a", "b"]), "not finite for b"),
        ((M, ["a", "b"], [1.0]), "1 values for 2 names"),
        ((M, ["omega_m", "h"], {"omegam": 1}), "Did you mean omega_m"),
    ],
)
def test_bad_construction(arguments, message):
    with pytest.raises(fj.FisherError, match=message):
        fj.Fisher(*arguments)


def test_it_is_immutable_and_can_be_copied():
    matrix, params = M.copy(), np.ones(2)
    F = fisher(matrix, params)
    matrix[0, 0] = params[0] = 99
    F.names.append("c")
    with pytest.raises(AttributeError, match="immutable"):
        F.matrix = matrix
    for G in (F, copy.deepcopy(F), pickle.loads(pickle.dumps(F))):
        assert (G.names, G.matrix[0, 0], G.params[0]) == (["a", "b"], 4, 1)


def test_the_printed_table():
    assert repr(fisher(SINGULAR, {"a": 1.5, "c": -2e-7})).split("\n")[:5] == [
        "Fisher matrix of 3 parameters",
        "parameter   value  stderr",
        "a             1.5     inf",
        "b                     inf",
        "c          -2e-07     0.2",
    ]
    assert "(a - 0.5*b)" in repr(fisher(SINGULAR))
    assert len(repr(fj.Fisher(np.eye(99), [f"p{i}" for i in range(99)])).split("\n")) == 43
    F, shown = fisher(M), []
    jax.jit(lambda G: shown.extend([repr(F), repr(G)]))(F)
    assert shown == [repr(F), "Fisher matrix of 2 parameters: a, b"]


@pytest.mark.parametrize("r", [0.3, 0.7])
def test_rank_is_judged_at_the_precision_of_the_entries(r):
    F = fisher(np.array([[1, r], [r, r * r]], np.float32))
    assert F.matrix.dtype == np.float64
    assert len((2 * F + fj.Fisher([[1]], ["c"])).degeneracies()) == 1
