"""Times streams, batches of forecasts and operators, and how near `observed` is to the hardware."""

import itertools
import multiprocessing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fisherjax as fj
from benchmarks import cases
from benchmarks.measure import interleaved, peak_megabytes, seconds
from benchmarks.report import header, ms, require_close, row

POOL = 4_000_000


def logit_stream(rows):
    """Uneven slices of a pool of rows that is far larger than the caches, so reading is free."""
    loglik, params, y, X = cases.logit(np.random.default_rng(0), POOL, 10)

    def batches():
        rng, left = np.random.default_rng(1), rows
        while left:
            size = min(left, int(rng.integers(1_000, 200_000)))
            start, left = rng.integers(POOL - size), left - size
            yield {"y": y[start : start + size], "x": X[start : start + size]}

    stream = fj.stream(batches)
    return lambda: fj.observed(loglik, params, stream), lambda: fj.observed(loglik, params, y, X)


def stream_memory(rows):
    return peak_megabytes(logit_stream(rows)[0])


def streams(pause):
    header(
        "A streamed logit, 10 parameters", "rows", "time", "share of in-memory speed", "added MB"
    )
    for rows in 10_000_000, 100_000_000:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            memory = pool.apply(stream_memory, (rows,))
        streamed, whole = logit_stream(rows)
        streamed(), whole()
        calls = {"stream": streamed, "memory": lambda f=whole: [f() for _ in range(5)]}
        ours, five = interleaved(calls, 5, pause).values()
        row(f"{rows:,}", ms(ours), f"{five / (5 * POOL) * rows / ours:.0%}", f"{memory:.0f}")


def pulses(p, t):
    lines = (a * jnp.exp(-(((t - c) / w) ** 2) / 2) for a, c, w in p[:9].reshape(3, 3))
    return p[9] + sum(lines)


def chirp(p, t):
    envelope = p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2))
    return (
        envelope * jnp.sin(p[3] + t * (p[4] + t * (p[5] + t * (p[6] + t * p[7])))) + p[8] + p[9] * t
    )


def floor(mean, t, p):
    """The mean and a product of the size of JᵀJ, without any derivative."""
    J = p[:, None] * t
    return J @ J.T + mean(p, t).sum()


def forecasts(pause, n=100_000):
    header(
        f"{n:,} forecasts, 10 parameters, 2,000 points", "mean", "ours", "lax.map", "ratio", "floor"
    )
    t, items = np.linspace(0, 3, 2000), np.random.default_rng(0).uniform(0.5, 2, (n, 10))
    for mean in chirp, pulses:
        model = fj.gaussian(mean, sigma=1.0)

        def one(p, mean=mean):
            J = jax.jacfwd(mean)(p, t)
            return J.T @ J

        options = [
            jax.jit(lambda v, k=k: jax.lax.map(one, v, batch_size=k)) for k in (None, 4, 32, 256)
        ]
        by_hand = min(
            options, key=lambda f: min(seconds(lambda: f(items[:2048])) for _ in range(3))
        )
        calls = {
            "ours": lambda m=model: fj.batch(
                lambda p: fj.expected(m, p, t).matrix, items, progress=False
            ),
            "by hand": lambda f=by_hand: f(items),
        }
        require_close(calls["ours"](), calls["by hand"](), 1e-10)
        calls["floor"] = partial(fj.batch, partial(floor, mean, t), items, progress=False)
        calls["floor"]()
        ours, theirs, least = interleaved(calls, 3, pause).values()
        row(mean.__name__, ms(ours), ms(theirs), f"{theirs / ours:.1f}x", ms(least))


def layers(params, x):
    """The input of each layer, and the logits."""
    inputs = [x]
    for W, b in params[:-1]:
        inputs.append(jax.nn.relu(inputs[-1] @ W + b))
    return inputs, inputs[-1] @ params[-1][0] + params[-1][1]


@jax.jit
def product_by_hand(params, X, v):
    logits, tangent = jax.jvp(lambda p: layers(p, X)[1], (params,), (v,))
    p = jax.nn.softmax(logits)
    pull = jax.vjp(lambda p: layers(p, X)[1], params)[1]
    return pull(p * (tangent - (p * tangent).sum(axis=1, keepdims=True)))[0]


@jax.jit
def diagonal_by_hand(params, X):
    inputs, logits = layers(params, X)
    p, found = jax.nn.softmax(logits), []
    delta = jnp.sqrt(p)[:, :, None] * (jnp.eye(10, dtype=p.dtype) - p[:, None])
    for (W, _), a in zip(params[::-1], inputs[::-1], strict=True):
        squares = (delta**2).sum(axis=1)
        found.insert(0, ((a**2).T @ squares, squares.sum(axis=0)))
        delta = delta @ W.T * (a > 0)[:, None]
    return found


def network(pause):
    header("784-256-128-10 network, 2,048 rows, float32", "result", "ours", "by hand", "ratio")
    rng, sizes = np.random.default_rng(0), itertools.pairwise([784, 256, 128, 10])
    params = [(rng.normal(0, (2 / a) ** 0.5, (a, b)), rng.normal(0, 0.1, b)) for a, b in sizes]
    params, X = jax.tree.map(lambda v: jnp.asarray(v, "f4"), (params, rng.normal(size=(2048, 784))))
    model = fj.Model(
        lambda p, y, x: jax.nn.log_softmax(layers(p, x)[1])[y], fj.support.integers(0, 9)
    )
    first = seconds(lambda: fj.operator(model, params, X))
    op = fj.operator(model, params, X)
    pairs = {
        "product": (lambda: op @ params, lambda: product_by_hand(params, X, params)),
        "exact diagonal": (op.diagonal, lambda: diagonal_by_hand(params, X)),
    }
    with jax.default_matmul_precision("highest"):
        for name, (ours, theirs) in pairs.items():
            jax.tree.map(lambda a, b: require_close(a, b, 1e-4), ours(), theirs())
            a, b = interleaved({"ours": ours, "by hand": theirs}, 21, pause).values()
            row(name, ms(a), ms(b), f"{b / a:.2f}x")
    again = interleaved({"": lambda: fj.operator(model, params, X)}, 5, pause)[""]
    row("making the operator, first and again", f"{ms(first)} and {ms(again)}", "", "")


def hardware(pause):
    """Against this device's own speed at a sum over a large array, and at a large product."""
    header("`observed` on a logit", "size", "share of bandwidth", "share of float64 peak")
    large, square = jnp.ones(1 << 25), jnp.ones((2048, 2048))
    for n, p in (4_000_000, 10), (200_000, 200):
        loglik, params, *data = cases.logit(np.random.default_rng(0), n, p)
        y, X = jax.device_put(data)
        calls = {
            "ours": lambda a=(loglik, params, y, X): fj.observed(*a),
            "sum": large.sum,
            "product": lambda: square @ square,
        }
        interleaved(calls, 1)
        ours, read, product = interleaved(calls, 7, pause).values()
        shares = (
            (X.size + n) / large.size * read / ours,
            n * p * (p + 1) / (2 * 2048**3) * product / ours,
        )
        row(f"{n:,} x {p}", *(f"{share:.0%}" for share in shares))


def run(only, pause):
    for part in streams, forecasts, network, hardware:
        if only in part.__name__:
            part(pause)
