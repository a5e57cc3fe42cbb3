"""Times `observed`, `empirical` and `scores` against hand-written JAX, in one process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fisherjax as fj
from benchmarks import cases
from benchmarks.measure import interleaved, peak_megabytes, seconds, working_memory
from benchmarks.report import header, ms, require_close, row


def compare(case, pause):
    """One row for `observed`, and one for `empirical` and `scores`."""
    loglik, params, *host = case.make(np.random.default_rng(0))
    y, x = jax.block_until_ready(jax.device_put(host))
    theta, unravel = ravel_pytree(params)

    def flat(theta, y, x):
        return loglik(unravel(theta), y, x)

    def total(theta, y, x):
        return jax.vmap(flat, (None, 0, 0))(theta, y, x).sum()

    def outer(theta, y, x):
        S = gradients(theta, y, x)
        return S.T @ S

    gradients = jax.vmap(jax.grad(flat), (None, 0, 0))
    jitted = jax.jit(lambda *args: fj.observed(loglik, *args).matrix)
    calls = {
        "observed": lambda: fj.observed(loglik, params, y, x).matrix,
        "hessian": partial(jax.jit(jax.hessian(total)), theta, y, x),
        "jit": partial(jitted, params, y, x),
        "empirical": lambda: fj.empirical(loglik, params, y, x).matrix,
        "outer": partial(jax.jit(outer), theta, y, x),
        "scores": partial(fj.scores, loglik, params, y, x),
        "gradients": partial(jax.jit(gradients), theta, y, x),
    }
    if case.name.startswith("logit"):
        calls["floor"] = lambda: host[1].T @ host[1]
    cold = {name: seconds(f) for name, f in calls.items()}
    for ours, sign, theirs in [
        ("observed", -1, "hessian"),
        ("jit", -1, "hessian"),
        ("empirical", 1, "outer"),
        ("scores", 1, "gradients"),
    ]:
        require_close(calls[ours](), sign * calls[theirs](), 1e-10)
    # NumPy's threads spin for a while after a product, and would slow whatever came next.
    floor = interleaved({"floor": calls.pop("floor")})["floor"] if "floor" in calls else None
    peaks = [peak_megabytes(calls[name]) for name in ("hessian", "observed")]
    # In groups, since the system takes a while to recover from the Hessian's gigabytes.
    warm = {}
    for group in [("scores", "gradients"), ("empirical", "outer"), ("observed", "jit", "hessian")]:
        warm |= interleaved({name: calls[name] for name in group}, pause=pause)

    def ratio(ours, theirs):
        return f"{warm[theirs] / warm[ours]:.1f}x"

    return (
        case.name,
        ms(warm["observed"]),
        ms(warm["hessian"]),
        ratio("observed", "hessian"),
        f"{case.required}x" if case.required else "",
        ratio("jit", "hessian"),
        ms(floor) if floor else "",
        f"{cold['observed'] - warm['observed']:.1f} / {cold['hessian'] - warm['hessian']:.1f}",
        f"{peaks[1]:,.0f} / {peaks[0]:,.0f}",
    ), (
        case.name,
        ms(warm["empirical"]),
        ms(warm["outer"]),
        ratio("empirical", "outer"),
        ms(warm["scores"]),
        ms(warm["gradients"]),
        ratio("scores", "gradients"),
    )


def run(only, pause):
    header(
        "observed, against jax.jit(jax.hessian(total))",
        *("model", "observed", "hessian", "speed-up", "required", "under jit", "X.T @ X"),
        *("compile s, ours / theirs", "peak MB, ours / theirs"),
    )
    first_order = []
    for case in cases.CASES:
        if only in case.name:
            second, first = compare(case, pause)
            row(*second)
            first_order.append(first)
    header(
        "empirical and scores, against a jitted S = vmap(grad)",
        *("model", "empirical", "S.T @ S", "speed-up", "scores", "S", "speed-up"),
    )
    for cells in first_order:
        row(*cells)
    if only:
        return

    header("A warm direct call of observed on 1,000 rows", "model", "ms")
    for name, make in cases.SMALL.items():
        call = partial(fj.observed, *make(np.random.default_rng(0), 1000))
        seconds(call)
        row(name, ms(interleaved({name: call}, rounds=50)[name]))

    header("Memory beyond the data, for a logit's first call in a new process", "rows x 10", "MB")
    for n in (100_000, 1_000_000, 10_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row(f"{n:,}", f"{pool.submit(working_memory, n).result():.0f}")
