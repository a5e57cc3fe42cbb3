"""A stream gives what the same rows give in memory."""

import itertools
import sqlite3

import duckdb
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import close

import fisherjax as fj
from fisherjax.core.engine import fold
from fisherjax.core.engine.rows import StreamedRows

N, BETA = 6000, np.array([0.3, -0.5, 0.2])
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(N, 3)), RNG.integers(0, 3, N)
Y = 1.0 * (RNG.random(N) < 1 / (1 + np.exp(-X @ BETA)))
FIRM, YEAR = np.array([f"firm {i}" for i in RNG.integers(40, size=N)]), RNG.integers(9, size=N)


def loglik(beta, y, x):
    return y * (x @ beta) - jax.nn.softplus(x @ beta)


MODEL = fj.Model(loglik, fj.support.binary)


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr(fold, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(StreamedRows, "block_rows", 700)


def streamed(edges=(0, 0, 1, 8, 2500, 2500, 2600, N), **columns):
    def batches():
        for a, b in itertools.pairwise(edges):
            yield jax.tree.map(lambda column, a=a, b=b: column[a:b], {"y": Y, "x": X} | columns)

    return fj.stream(batches)


@pytest.mark.thorough
@pytest.mark.parametrize("weights", [None, np.where(np.arange(N) < 10, 0, W)])
def test_the_three_kinds_of_information(weights, compilations):
    x = X if weights is None else np.where(weights[:, None] > 0, X, np.nan)
    for kind in fj.observed, fj.empirical:
        got = kind(loglik, BETA, streamed(x=x, weights=weights))
        close(got.matrix, kind(loglik, BETA, Y, X, weights=weights).matrix)
    got = fj.expected(MODEL, BETA, streamed(x=x, weights=weights, y=None))
    close(got.matrix, fj.expected(MODEL, BETA, X, weights=weights).matrix)
    compilations.clear()
    fj.observed(loglik, BETA, streamed(range(0, 5000, 333), x=x.astype("f4"), weights=weights))
    assert not compilations


@pytest.mark.thorough
def test_gaussian_simulated_and_covariate_free_models():
    curve = fj.gaussian(lambda b, x: jnp.tanh(x @ b), sigma=0.5)
    close(fj.expected(curve, BETA, streamed()).matrix, fj.expected(curve, BETA, X).matrix)
    close(fj.fit(curve, BETA, streamed()).params, fj.fit(curve, BETA, Y, X).params, 1e-7)
    drawn = fj.Model(loglik, sample=lambda k, b, x: jax.random.bernoulli(k, jax.nn.sigmoid(x @ b)))
    a, b = (fj.expected(drawn, BETA, x, key=jax.random.key(0)) for x in (streamed(), X))
    close((a.matrix, a.mc_error), (b.matrix, b.mc_error))
    mean = fj.gaussian(lambda mu: mu, sigma=2.0)
    close(fj.expected(mean, 0.0, streamed(x=None)).matrix, [[N / 4]])


@pytest.mark.quick("weights1")
@pytest.mark.parametrize("weights", [None, W])
def test_a_fit_with_each_covariance(weights):
    want = fj.fit(MODEL, np.zeros(3), Y, X, weights=weights)
    got = fj.fit(MODEL, np.zeros(3), streamed(weights=weights, cluster=(FIRM, YEAR)))
    close(got.params, want.params, 1e-7)
    close([got.loglik, got.bic, got.nobs], [want.loglik, want.bic, want.nobs])
    kinds = ["observed", "expected", "empirical", "sandwich"]
    kinds += [fj.hac(0), fj.hac(5), fj.hac(1500)] * (weights is None)
    for ours, theirs in [*zip(kinds, kinds, strict=True), (fj.cluster(), fj.cluster(FIRM, YEAR))]:
        close(got.with_cov(ours).covariance(), want.with_cov(theirs).covariance(), 1e-6)
    assert "40 and 9 groups" in got.with_cov(fj.cluster()).summary()


@pytest.mark.thorough
def test_tests_and_profiles_read_the_stream_again():
    options = {"fixed": {"theta[2]": 0.1}}
    pairs = [
        (fj.fit(loglik, BETA, *data), fj.fit(loglik, BETA, *data, **options))
        for data in ([streamed()], [Y, X])
    ]
    got, want = (
        [
            fj.lr_test(full, pairs[1][1]).statistic,
            fj.score_test(restricted).statistic,
            fj.information_test(full).statistic,
            *full.confint(method="profile", names="theta[0]")[0],
        ]
        for full, restricted in pairs
    )
    close(got, want, 1e-6)


def by_column(beta, y, x):
    return loglik(beta, y, jnp.array([x["a"], x["b"], x["c"]]))


TABLE = pa.table({"y": Y.astype(bool), **dict(zip("abc", X.T, strict=True)), "firm": FIRM})


def test_parquet_files_and_a_duckdb_query(tmp_path):
    for i, part in enumerate([TABLE[:1000], TABLE[1000:]]):
        pq.write_table(part, tmp_path / f"{i}.parquet", row_group_size=777)

    def from_parquet():
        for path in sorted(tmp_path.iterdir()):
            yield from pq.ParquetFile(path).iter_batches(900)

    def from_duckdb():
        return duckdb.sql(f"from '{tmp_path}/*.parquet' order by a").to_arrow_reader(1100)

    want = fj.fit(loglik, BETA, Y, X, cov=fj.cluster(FIRM)).stderr()
    for source in from_parquet, from_duckdb:
        data = fj.stream(
            lambda f=source: ({"y": b["y"], "x": b, "cluster": b["firm"]} for b in f())
        )
        close(fj.fit(by_column, BETA, data, cov=fj.cluster()).stderr(), want, 1e-6)


def test_a_reader_may_keep_to_its_thread_and_reuse_its_memory():
    connection, buffer = sqlite3.connect(":memory:"), np.zeros((500, 4))
    connection.execute("create table rows (y, a, b, c)")
    connection.executemany("insert into rows values (?, ?, ?, ?)", np.c_[Y, X].tolist())

    def batches():
        cursor = connection.execute("select * from rows")
        while rows := cursor.fetchmany(500):
            buffer[:] = rows
            yield {"y": buffer[:, 0], "x": buffer[:, 1:]}

    got = fj.observed(loglik, BETA, fj.stream(batches))
    connection.close()
    close(got.matrix, fj.observed(loglik, BETA, Y, X).matrix)


def test_an_exhausted_or_changing_source_is_refused():
    once = streamed().make_batches()
    data = fj.stream(lambda: once)
    close(fj.observed(loglik, BETA, data).matrix, fj.observed(loglik, BETA, Y, X).matrix)
    with pytest.raises(fj.DataError, match="no batches"):
        fj.observed(loglik, BETA, data)
    once = streamed().make_batches()
    with pytest.raises(fj.DataError, match="0 rows in this pass, and 6,000 before"):
        fj.fit(loglik, BETA, fj.stream(lambda: once))
    starts = itertools.count(0, 100)
    moving = fj.stream(lambda: streamed((i := next(starts), i + 1000)).make_batches())
    with pytest.raises(fj.DataError, match="changed between passes"):
        fj.fit(loglik, BETA, moving)
    rng = np.random.default_rng(0)
    shuffled = fj.stream(lambda: [{"y": rng.permutation(Y), "x": X}])
    with pytest.raises(fj.DataError, match="changed between passes"):
        fj.fit(loglik, BETA, shuffled)
    sorted_anew = fj.stream(lambda: [{"y": Y[(order := rng.permutation(N))], "x": X[order]}])
    close(fj.fit(loglik, BETA, sorted_anew).params, fj.fit(loglik, BETA, Y, X).params)


@pytest.mark.thorough
def test_a_bad_row_is_named_by_its_place_in_the_stream():
    x = np.where(np.arange(N)[:, None] == 4321, np.nan, X)
    for call in fj.observed, fj.fit:
        with pytest.raises(
            fj.DataError, match=r"x has a missing value \(NaN\) in row 4321"
        ) as found:
            call(loglik, BETA, streamed(x=x))
        assert found.value.rows.tolist() == [4321]
    leaky = fj.Model(lambda b, y, x: loglik(b, y, x) - (x[0] == X[5000, 0]), fj.support.binary)
    with pytest.raises(fj.RegularityError, match="row 5000"):
        fj.expected(leaky, BETA, streamed())


@pytest.mark.parametrize("later", [["1", "2"], np.float32([1, 2]), ([1, 2], [1, 1])])
def test_cluster_ids_that_change_their_type_are_refused(later):
    batches = [{"y": Y, "x": X, "cluster": YEAR}, {"y": Y[:2], "x": X[:2], "cluster": later}]
    with pytest.raises(fj.DataError, match="one type in every batch"):
        fj.fit(loglik, BETA, fj.stream(lambda: batches), cov=fj.cluster())


def test_an_empty_first_frame_and_long_ids_beside_a_null():
    frame, ids = TABLE.to_pandas(), pa.array(YEAR + 10**17, mask=W == 0)
    empty = frame[:0].astype(object).assign(a=frame["firm"][:0])
    batches = [
        {"y": rows["y"], "x": rows, "weights": W[: len(rows)], "cluster": ids[: len(rows)]}
        for rows in (empty, frame)
    ]
    got = fj.fit(by_column, BETA, fj.stream(lambda: batches), cov=fj.cluster())
    close(got.stderr(), fj.fit(loglik, BETA, Y, X, weights=W, cov=fj.cluster(YEAR)).stderr(), 1e-6)


GOOD = {"y": [0, 1], "x": [[1, 2, 3], [0, 1, 1]]}


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ([{"y": Y[:0], "x": X[:0]}], "no rows"),
        ([(Y, X)], "A batch is a dict"),
        ([GOOD | {"weight": [1, 1]}], "the keys y, x, weight"),
        ([GOOD, GOOD | {"weights": [1, 1]}], "batch 1.*same form"),
        ([GOOD, GOOD | {"x": X[:2, :2]}], "same form"),
        ([GOOD, GOOD | {"y": [1]}], "differ in their number of rows"),
        ([GOOD, GOOD | {"x": X[:2]}], "one type in every batch"),
        ([GOOD, GOOD | {"y": pa.array([1, None])}], "starts at row 2.*missing value"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(fj.DataError, match=message):
        fj.observed(loglik, BETA, fj.stream(lambda: batches))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fj.stream(iter([GOOD])), "takes a function"),
        (lambda: fj.observed(loglik, BETA, streamed(), X), "go in its batches"),
        (lambda: fj.scores(loglik, BETA, streamed()), "would not fit"),
        (lambda: fj.observed(fj.joint(loglik), BETA, streamed()), "takes no stream"),
        (lambda: jax.jit(lambda b: fj.observed(loglik, b, streamed()))(BETA), "outside jit"),
        (lambda: fj.fit(loglik, BETA, streamed(), cov=fj.cluster()), "has no cluster"),
        (lambda: fj.fit(loglik, BETA, Y, X, cov=fj.cluster()), "group of each row"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(call, message):
    with pytest.raises(fj.FisherError, match=message):
        call()
