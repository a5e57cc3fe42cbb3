"""Parameters, data and weights in every accepted form, and what is refused."""

import math
import os
import subprocess
import sys
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.special import gammaln
from oracle import close, dense, logit, logit_data, logit_information

import fisherjax as fj

BETA, Y, X = logit_data()
WANT = logit_information(BETA, X)
ALL = pytest.mark.parametrize("function", [fj.scores, fj.observed, fj.empirical])


def by_name(beta, y, x):
    return logit(beta, y, jnp.stack([x["a"], x["b"], x["c"]]))


def columns(**more):
    return {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], **more}


@pytest.mark.thorough
def test_names_follow_the_pytree():
    Layer = namedtuple("Layer", "w b")
    params = {
        "sigma": 2,
        "layer": Layer(np.ones((1, 2)), np.float32(1)),
        "beta": [1.0, 2],
        "more": (1.0, np.ones(1)),
        "link": "log",
        "flag": True,
        "f": jnp.exp,
        "nothing": None,
    }

    def loglik(p, y):
        assert (p["link"], p["flag"], p["nothing"]) == ("log", True, None)
        return -p["f"](p["sigma"] * y) - p["beta"] @ p["beta"]

    F = fj.observed(loglik, params, [0.0, 1.0])
    assert F.names == [
        *("beta[0]", "beta[1]", "layer.w[0,0]", "layer.w[0,1]", "layer.b"),
        *("more[0]", "more[1][0]", "sigma"),
    ]
    close(np.diag(F.matrix), [4, 4, 0, 0, 0, 0, 0, np.exp(2)])
    assert F.params["link"] == "log"
    assert F.params["layer"].w.shape == (1, 2)
    assert jax.jit(lambda F: F)(F).params["f"] is jnp.exp


@pytest.mark.quick("1-names0")
@pytest.mark.parametrize(
    ("params", "names"),
    [(1, ["theta"]), ([1, 2], ["theta[0]", "theta[1]"]), (pd.Series([1.0]), ["theta[0]"])],
)
def test_a_bare_array_is_theta(params, names):
    assert fj.observed(lambda p, y: -jnp.sum((y - p) ** 2), params, [1.0]).names == names


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "no real numbers"),
        ({"z": 1j}, "z is complex"),
        ({"a": 1.0, "b": [0, np.nan]}, r"b\[1\] is not finite"),
        ({"a.b": 1.0, "a": {"b": 1.0}}, "named a.b"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(fj.ParameterError, match=message):
        fj.observed(lambda p, y: y, params, Y)


@pytest.mark.parametrize(
    "convert",
    [
        jnp.asarray,
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.masked_invalid,
        lambda a: a.astype(object),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.longdouble),
    ],
)
def test_arrays(convert):
    close(fj.observed(logit, convert(BETA), convert(Y), convert(X)).matrix, WANT)


@pytest.mark.quick("array")
@pytest.mark.parametrize(
    "column", [pd.Series, pl.Series, pa.array, lambda a: pa.chunked_array([a])]
)
def test_columns(column):
    w = np.arange(len(Y))
    F = fj.empirical(logit, BETA, column(Y), X, weights=column(w))
    close(F.matrix, dense(logit, BETA, Y, X, w)[2])


@pytest.mark.thorough
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_a_column_that_is_not_read_may_hold_anything(frame):
    n = len(Y)
    junk = {"name": ["x"] * n, "gaps": np.full(n, np.nan), "ids": [1, None] * (n // 2)}
    x = frame(columns(day=np.arange(n).astype("datetime64[ms]"), **junk))
    close(fj.observed(by_name, BETA, Y, x).matrix, WANT)
    close(fj.observed(jax.jit(by_name), BETA, Y, x).matrix, WANT)


def test_a_frame_keeps_the_order_of_its_columns():
    x = pd.DataFrame(X, columns=["z", "y", "x"])
    F = fj.observed(lambda b, y, x: logit(b, y, jnp.array(list(x.values()))), BETA, Y, x)
    close(F.matrix, WANT)


@pytest.mark.thorough
def test_nullable_structured_and_list_columns():
    x = pd.DataFrame(columns()).convert_dtypes()
    close(fj.observed(by_name, BETA, pd.Series(Y).astype("Int8"), x).matrix, WANT)
    close(fj.observed(by_name, BETA, Y, np.rec.fromarrays(X.T, names="a,b,c")).matrix, WANT)
    for vectors in (pl.Series(X), pl.Series(X.tolist()), pa.array(X.tolist())):
        close(fj.observed(logit, BETA, Y, vectors).matrix, WANT)


@pytest.mark.parametrize(
    "use", [lambda v: v == "a", lambda v: 2.0 * v, jnp.log, lambda v: jnp.ones(3)[v], np.asarray]
)
@pytest.mark.parametrize("dtype", [str, "category"])
def test_reading_text_is_refused(use, dtype):
    x = pd.DataFrame({"arm": pd.Series(["a", "b"], dtype=dtype)})
    with pytest.raises(fj.DataError, match=r"reads x\.arm, which"):
        fj.observed(lambda p, y, x: p * y * use(x["arm"]), 1.0, [1.0, 2.0], x)


@pytest.mark.quick("gappy0-scores")
@ALL
@pytest.mark.parametrize(
    "gappy",
    [
        np.array([1, np.nan, 2, np.nan]),
        [1.0, None, 2, None],
        np.ma.array([1, 5, 2, 5], mask=[0, 1, 0, 1]),
        pd.Series([1, None, 2, None], dtype="Int64"),
        pd.Series([1, None, 2, None], dtype="Float64"),
        pl.Series([True, None, False, None]),
        pa.array([1.0, None, 2.0, None]),
    ],
)
def test_missing_values_are_refused_even_if_the_function_hides_them(function, gappy):
    def loglik(p, y, x):
        return -((y - p * jnp.where(x["dose"] > 0, 1, 0)) ** 2)

    with pytest.raises(fj.DataError, match=r"x\.dose.* missing value.* rows 1, 3") as caught:
        function(loglik, 1.0, np.ones(4), {"dose": gappy})
    assert caught.value.rows.tolist() == [1, 3]


@pytest.mark.quick("logit-scores")
@ALL
@pytest.mark.parametrize("loglik", [logit, lambda b, y, x: jnp.where(y > 2, (x @ b) ** 2, b[0])])
def test_a_missing_value_in_a_matrix(function, loglik):
    x = X.copy()
    x[17, 1] = np.nan
    with pytest.raises(fj.DataError, match=r"x has a missing value .* row 17\b"):
        function(loglik, BETA, Y, x)


def test_pandas_indexes_must_agree():
    y, x = pd.Series(Y), pd.DataFrame(columns())
    close(fj.observed(by_name, BETA, y[::-1], x[::-1]).matrix, WANT)
    with pytest.raises(fj.DataError, match="x and y have different pandas indexes"):
        fj.observed(by_name, BETA, y[::-1], x)
    with pytest.raises(fj.DataError, match="weights and x have different"):
        fj.observed(by_name, BETA, Y, x, weights=y[::-1])


@ALL
@pytest.mark.parametrize(
    ("y", "x", "message"),
    [
        (Y[:-1], X, "y has 39, x has 40"),
        (Y, X.T, "y has 40, x has 3"),
        (Y[:0], X[:0], "no rows"),
        ([], None, "no rows"),
        (None, None, "no rows"),
        (1.0, X, "y is a single value"),
        ("y", X, "y is a str"),
        (Y, [[1, 2], [3]], "differ in their number of rows"),
        (Y, pl.LazyFrame({"a": Y}), "Collect it"),
        (Y, pd.DataFrame(X, columns=["a", "a", "b"]), "repeats a column name"),
    ],
)
def test_data_that_do_not_line_up(function, y, x, message):
    with pytest.raises(fj.DataError, match=message):
        function(logit, BETA, y, x)


@pytest.mark.thorough
@pytest.mark.parametrize("function", [fj.observed, fj.empirical])
def test_weights_repeat_rows_and_zero_weights_hide_them(function, rng):
    w = rng.integers(0, 4, len(Y))
    want = function(logit, BETA, Y.repeat(w), X.repeat(w, axis=0)).matrix
    spoiled = np.where(w[:, None] == 0, np.nan, X)
    close(function(logit, BETA, Y, spoiled, weights=w).matrix, want)
    close(jax.jit(lambda w: function(logit, BETA, Y, spoiled, weights=w).matrix)(w), want)
    assert not function(logit, BETA, Y, X, weights=0 * w).matrix.any()


@pytest.mark.quick("inf")
@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_bad_weights(bad):
    w = np.ones(len(Y))
    w[5] = bad
    with pytest.raises(fj.DataError, match=r"weights .* row 5\b"):
        fj.observed(logit, BETA, Y, X, weights=w)
    assert np.isnan(jax.jit(lambda w: fj.observed(logit, BETA, Y, X, weights=w).matrix)(w)).all()


@pytest.mark.parametrize("weights", [2.0, np.ones(3), np.ones((40, 1))])
def test_weights_of_the_wrong_shape(weights):
    with pytest.raises(fj.DataError, match="each of the 40 rows"):
        fj.observed(logit, BETA, Y, X, weights=weights)


@pytest.mark.parametrize(
    ("loglik", "message"),
    [
        (lambda b, y, x: x * b, r"shape \(3,\).* Sum its terms"),
        (lambda b, y, x: np.exp(x @ b), "Use jax.numpy"),
        (lambda b, y, x: math.exp(x @ b), "in place of `math`"),
        (lambda b, y, x: x @ b if y > 0 else 0.0, "jnp.where"),
        (lambda b, y, x: b[y], "as integers"),
        (lambda b, y: y, r"called as loglik\(params, y, x\)"),
        (lambda b, y, x: (y, y), "returned a tuple"),
        (lambda b, y, x: None, "returned a NoneType"),
        (lambda b, y, x: 1j * y, "complex"),
        (BETA, "order of arguments"),
    ],
)
def test_functions_that_are_no_log_likelihood(loglik, message):
    with pytest.raises(fj.ModelError, match=message):
        fj.observed(loglik, BETA, Y, X)


def test_the_users_own_bug_stays_as_the_cause():
    with pytest.raises(fj.ModelError, match="KeyError: 'sigma'") as caught:
        fj.observed(lambda p, y: p["sigma"], {"mu": 0.0}, Y)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_model_is_its_log_likelihood():
    close(fj.observed(fj.Model(logit, normalized=False), BETA, Y, X).matrix, WANT)


@pytest.mark.quick("bfloat16")
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.float32, jnp.bfloat16])
def test_narrow_data_are_widened(dtype):
    def loglik(p, y):
        return -((p * (jnp.log1p(y) + y / 3 + gammaln(y + 3) + jnp.exp(y)) - 0.1 * y) ** 4)

    y = np.array([0, 1, 1])
    close(fj.observed(loglik, 0.7, y.astype(dtype)).matrix, dense(loglik, 0.7, y * 1.0)[1], 1e-14)


def test_small_integers_do_not_overflow_and_booleans_can_be_negated():
    y, event = np.array([100, 120], np.int8), np.array([True, False])
    F = fj.observed(lambda p, y, e: -(p**2) * y * y * ~e, 1.0, y, event)
    assert F.matrix[0, 0] == 2 * 120**2


@pytest.mark.thorough
def test_float32_is_an_opt_in():
    def f(beta):
        return fj.observed(lambda b, y, x: logit(b * np.ones(3), y, x), beta, Y, X, dtype="float32")

    F = f(BETA)
    assert F.matrix.dtype == F.stderr().dtype == (2.0 * F + F).matrix.dtype == np.float32
    close(F.matrix, WANT, 1e-5)
    products = [line for line in jax.jit(f).lower(BETA).as_text().split("\n") if ".dot_g" in line]
    assert products
    assert all("HIGHEST" in line and "f64" not in line for line in products)
    with pytest.raises(fj.PrecisionError, match="not supported"):
        fj.observed(logit, BETA, Y, X, dtype=jnp.float16)


@pytest.mark.thorough
def test_with_64_bits_off():
    script = """
import jax, numpy as np, pytest, fisherjax as fj
assert not jax.config.jax_enable_x64
huber = lambda p, y: -jax.numpy.where(abs(y - p) < 1, (y - p) ** 2 / 2, abs(y - p) - 0.5)
y = np.linspace(-2, 2, 50_000)
with pytest.raises(fj.PrecisionError, match="dtype=jnp.float32"):
    fj.observed(huber, 0.0, y)
assert fj.observed(huber, 0.0, y, weights=y < 9, dtype=np.float32).matrix == 25_000
with jax.enable_x64(True):
    assert fj.observed(huber, 0.0, y).matrix.dtype == np.float64
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"JAX_ENABLE_X64": "0"}, check=True
    )


def test_a_matrix_too_large_for_memory_is_refused_at_once(compilations):
    with pytest.raises(fj.SizeError, match=r"1,000,000 x 1,000,000 matrix takes 8,000\.0 GB"):
        fj.observed(lambda p, y: p[y], np.zeros(10**6), [0, 1])
    with pytest.raises(fj.SizeError, match=r"fj\.empirical"):
        fj.scores(lambda p, y: p[y], np.zeros(10**6), np.arange(10**6))
    assert not compilations


@pytest.mark.thorough
def test_masks_keys_and_text_among_the_parameters_are_static():
    def loglik(p, y):
        assert p["labels"] == ["a", "b"]
        noise = jax.random.uniform(p["key"], (2,), minval=1, maxval=1)
        return -jnp.sum(p["mask"] * noise * p["b"] ** 2)

    def information(mask):
        params = {"b": np.ones(2), "mask": mask, "key": jax.random.key(0), "labels": ["a", "b"]}
        return fj.observed(loglik, params, [0.0])

    mask = np.array([True, False])
    for F in (information(mask), jax.jit(information)(mask), information(mask.copy())):
        close(jax.jit(lambda F: 2 * F)(F).matrix, np.diag([4, 0]))
    assert information(mask).params["mask"].tolist() == [True, False]


def test_a_function_that_writes_to_a_ref_is_refused():
    def loglik(p, y):
        total = jax.new_ref(0.0)
        total[...] += p**2
        return total[...]

    with pytest.raises(fj.ModelError, match=r"jax\.Ref"):
        fj.observed(loglik, 1.0, Y)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("use", "want"),
    [
        (lambda a, b, c: a + b - c, [2, 0, -1]),
        (lambda a, b, c: -a * (b ^ c), [-1, -1, 0]),
        (lambda a, b, c: (a + b) * ~c, [2, 0, 0]),
        (lambda a, b, c: ~(a & (b > 0)) + jnp.log1p(a), [np.log(2), 1 + np.log(2), 1]),
        (lambda a, b, c: jnp.array([3.0, 5.0])[a], [5, 5, 3]),
        (lambda a, b, c: jnp.sum(jnp.ones(1), where=a[None]), [1, 1, 0]),
    ],
)
def test_booleans_count_and_mask(use, want):
    y = [np.array(v, bool) for v in ([1, 1, 0], [1, 0, 0], [0, 1, 1])]
    close(fj.scores(lambda p, y: p * use(*y), 1.0, y)[:, 0], want, 1e-15)


def test_large_integers_do_not_wrap():
    start = 1_700_000_000_000_000_000
    y = np.array([start + 1, start + 100_000])
    close(fj.scores(lambda p, y: p * (1 + (y - start) ** 4), 1.0, y) / np.c_[[2, 1e20]], [[1], [1]])
    close(fj.scores(lambda p, y: p * y, 1.0, np.array([2**63 + 1], np.uint64)), [[2.0**63]])


def test_unusual_columns():
    close(fj.observed(by_name, BETA, Y, pa.record_batch(columns())).matrix, WANT)
    wide = pl.DataFrame(columns(id=pl.Series(range(40), dtype=pl.Int128)))
    close(fj.observed(by_name, BETA, Y, wide).matrix, WANT)
    ragged = pd.DataFrame(columns(cells=[[[1], [1, 2]]] * 40))
    close(fj.observed(by_name, BETA, Y, ragged).matrix, WANT)
    with pytest.raises(fj.DataError, match="timedelta"):
        fj.observed(logit, BETA, Y, X.astype("m8[D]"))
    for gappy in (pd.Series([1, pd.NA]), pa.array([1, None])):
        with pytest.raises(fj.DataError, match=r"missing value.* row 1\b"):
            fj.observed(lambda p, y: p * y, 1.0, gappy)
    with pytest.raises(fj.ModelError, match=r"frame\.to_numpy"):
        fj.observed(logit, BETA, Y, pd.DataFrame(X))
    with pytest.raises(fj.ModelError, match="An integer in params"):
        fj.observed(lambda p, y: sum(y**k for k in range(p["degree"])), {"degree": 2}, Y)
