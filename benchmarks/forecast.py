"""Times a sum, a prior, a marginal and its errors, against fitk and plain NumPy."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import fitk
import numpy as np

import fisherjax as fj
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, require_close, row


def chains(p):
    """Two experiments share half of the p parameters. Five get a prior, and a quarter are kept."""
    rng, names, size = np.random.default_rng(0), [f"p{i}" for i in range(p)], 3 * p // 4
    A, B = (J.T @ J for J in rng.normal(size=(2, 2 * size, size)))
    kept, prior = names[p // 4 : p // 2], dict.fromkeys(names[:5], 0.1)
    F, G = (fj.Fisher(M, own, np.ones(size)) for M, own in [(A, names[:size]), (B, names[-size:])])
    f, g = (fitk.FisherMatrix(H.matrix, names=H.names) for H in (F, G))

    def with_fitk():
        total = f + g + fitk.FisherMatrix(100 * np.eye(5), names=list(prior))
        marginal = total.marginalize_over(*kept, invert=True)
        errors = dict(zip(marginal.names, marginal.constraints(), strict=True))
        return [errors[name] for name in kept]

    def with_numpy():
        total = np.diag(100.0 * (np.arange(p) < 5))
        total[:size, :size] += A
        total[-size:, -size:] += B
        marginal = np.linalg.inv(np.linalg.inv(total)[p // 4 : p // 2, p // 4 : p // 2])
        return np.diag(np.linalg.inv(marginal)) ** 0.5

    return {
        "ours": lambda: list((F + G).with_prior(prior).marginal(kept).stderr().values()),
        "fitk": with_fitk,
        "NumPy": with_numpy,
    }


def first_call(p):
    return seconds(chains(p)["ours"])


def run(only, pause):
    header(
        "Sum, prior, marginal, errors",
        "parameters",
        "ours",
        "fitk",
        "speed-up",
        "NumPy",
        "first call",
    )
    for p in (20, 150, 1000):
        if only in str(p):
            calls = chains(p)
            require_close(calls["ours"](), calls["NumPy"](), 1e-10)
            if p < 1000:
                require_close(calls["fitk"](), calls["NumPy"](), 1e-10)
            warm = interleaved(calls, {20: 101, 150: 5}.get(p, 1), pause)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                first = pool.submit(first_call, p).result()
            ours, peer, plain, first = (f"{1e3 * t:,.2f}" for t in (*warm.values(), first))
            row(f"{p:,}", ours, peer, f"{warm['fitk'] / warm['ours']:.0f}x", plain, first)
