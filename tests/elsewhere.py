"""The same computations wherever they run: `python elsewhere.py output.npz [mode [port rank]]`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, t
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import fisherjax as fj

N, RNG = 6000, np.random.default_rng(0)
X, GROUP, W = RNG.normal(size=(N, 3)), RNG.integers(7, size=N), RNG.integers(0, 3, N)
Y = X @ [1, -1, 0.5] + GROUP / 5 + RNG.normal(size=N)
PARAMS = {"alpha": np.zeros(7), "beta": np.array([1, -1, 0.5]), "log_sigma": 0.1}


def mean(p, x):
    return x["x"] @ p["beta"] + p["alpha"][x["g"]]


def loglik(p, y, x):
    return norm.logpdf(y, mean(p, x), jnp.exp(p["log_sigma"]))


GAUSSIAN = fj.gaussian(mean, sigma=lambda p, x: jnp.exp(p["log_sigma"]))
ROWS, FIRM = {"y": Y, "x": {"x": X, "g": GROUP}, "weights": W}, np.arange(N) % 50


def inference(*data, cluster, **weights):
    fit = fj.fit(loglik, PARAMS, *data, cov=cluster, **weights)
    return {
        "observed": fj.observed(loglik, PARAMS, *data, **weights).matrix,
        "expected": fj.expected(GAUSSIAN, PARAMS, data[-1], **weights).matrix,
        "estimate": fit.params["beta"],
        "clustered": fit.covariance(),
    }


def in_arrays(place=dict, traced=True):
    y, x, weights = map(place(ROWS).get, ROWS)
    found = inference(y, x, cluster=fj.cluster(FIRM), weights=weights)
    if traced:
        empirical = jax.jit(lambda y, x, w: fj.empirical(loglik, PARAMS, y, x, weights=w).matrix)
        found["traced"] = empirical(y, x, weights)
    return found


def in_streams(first=0, last=N):
    def batches(rows):
        for start in range(first, last, 700):
            yield jax.tree.map(lambda v, a=start: v[a : min(a + 700, last)], rows)

    data = fj.stream(lambda: batches(ROWS | {"cluster": FIRM}))
    plain = fj.stream(lambda: batches(ROWS | {"weights": None}))
    found = inference(data, cluster=fj.cluster())
    found["hac"] = fj.fit(loglik, PARAMS, plain, cov=fj.hac(4)).covariance()
    broken = fj.stream(
        lambda: batches(ROWS | {"y": np.where(np.arange(N) == 5000, np.nan, Y), "weights": None})
    )
    try:
        fj.observed(loglik, PARAMS, broken)
    except fj.DataError as error:
        found["rows"] = error.rows
    return found


def sharded(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (kind,))
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    return lambda rows: jax.tree.map(
        lambda v: jax.make_array_from_callback(v.shape, sharding, v.__getitem__), rows
    )


def local():
    student = fj.Model(
        lambda p, y, x: t.logpdf(y, 4, mean(p, x), jnp.exp(p["log_sigma"])), fj.support.real
    )
    op = fj.operator(GAUSSIAN, PARAMS, ROWS["x"])
    return {
        "batch": fj.batch(lambda v: jnp.sin(v * X).sum(axis=0), Y[:300]),
        "integral": fj.expected(student, PARAMS, ROWS["x"]).matrix,
        "product": (op @ PARAMS)["beta"],
        "diagonal": op.diagonal()["alpha"],
    }


def in_shard_map():
    """The derivative in a value that all devices share must count each row once."""

    def total(scale, y, x):
        F = fj.observed(lambda *arguments: scale * loglik(*arguments), PARAMS, y, x)
        return jax.lax.psum(F.matrix[7, 7], "rows")

    mesh, rows = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    shared = jax.shard_map(total, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=jax.P())
    return jax.jit(jax.grad(shared))(1.0, Y, ROWS["x"])


def plain():
    hac = fj.fit(loglik, PARAMS, Y, ROWS["x"], cov=fj.hac(4)).covariance()
    return in_arrays() | local() | {"hac": hac, "rows": [5000]}


def on_chosen_devices():
    """No other device may be used, not even by a thread."""
    _, second, third, _ = jax.devices()
    used, put = set(), jax.device_put

    def noting(*arguments):
        leaves = jax.tree.leaves(placed := put(*arguments))
        used.update(*(v.devices() for v in leaves if not isinstance(v, jax.core.Tracer)))
        return placed

    def calls(rows):
        return inference(rows["y"], rows["x"], cluster=fj.cluster(FIRM), weights=rows["weights"])

    def batch(items):
        return {"batch": fj.batch(lambda v: jnp.sin(v * X).sum(axis=0), items)}

    jax.device_put = noting
    parts = [calls(put(ROWS, second)), batch(put(Y[:300], second))]
    for name in "observed", "expected":
        assert parts[0][name].devices() == {second}, name
    assert parts[1]["batch"].devices() == {second}
    used.clear()
    with jax.default_device(third):
        stream = fj.stream(lambda: [ROWS])
        parts += [batch(Y[:300]), {"observed": fj.observed(loglik, PARAMS, stream).matrix}]
    assert used == {third}, used
    with jax.default_device("cpu"):
        parts.append(batch(Y[:300]))
    assert used == set(jax.devices())
    return parts


if __name__ == "__main__":
    output, mode, *cluster = sys.argv[1:]
    if mode == "processes":
        port, rank = map(int, cluster)
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        parts = [
            in_streams(*[(0, 1234), (1234, N)][rank]),
            in_arrays(sharded(AxisType.Auto), False),
        ]
    elif mode == "devices":
        parts = [in_arrays(sharded(kind)) for kind in (AxisType.Auto, AxisType.Explicit)]
        parts += [in_streams(), local()]
        assert np.isclose(in_shard_map(), (X[:, 0] ** 2).sum() * np.exp(-0.2), 1e-10)
        with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
            parts.append(
                {"observed": fj.observed(loglik, PARAMS, fj.stream(lambda: [ROWS])).matrix}
            )
            parts.append({"batch": fj.batch(lambda v: jnp.sin(v * X).sum(axis=0), Y[:300])})
    elif mode == "chosen devices":
        parts = on_chosen_devices()
    else:
        if mode == "as if accelerated":  # only fisherjax asks this way
            jax.default_backend = lambda: "gpu"
        parts = [plain(), in_streams()]
    np.savez(output, **{f"{k} {i}": v for i, part in enumerate(parts) for k, v in part.items()})
