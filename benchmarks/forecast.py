"""Times a sum, a prior, a marginal and its errors, against fitk and plain NumPy."""

import multiprocessing

import fitk
import numpy as np

import fisherjax as fj
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, require_close, row

PATIENCE = 20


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


def first_call(p, name):
    return seconds(chains(p)[name])


def in_new_process(p, name):
    """Or None after `PATIENCE` seconds."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(first_call, (p, name))
        result.wait(PATIENCE)
        return result.get() if result.ready() else None


def run(only, pause):
    header("Sum, prior, marginal, errors", "parameters", "ours", "fitk", "NumPy", "our first call")
    for p in (p for p in (20, 150, 1000) if only in str(p)):
        calls = chains(p)
        if in_new_process(p, "fitk") is None:
            del calls["fitk"]
        for call in calls.values():
            require_close(call(), calls["NumPy"](), 1e-10)
        times = interleaved(calls, 101 if p == 20 else 5, pause) | {
            "first": in_new_process(p, "ours")
        }
        cells = (
            f"{1e3 * times[k]:,.2f}" if k in times else "gave up"
            for k in ("ours", "fitk", "NumPy", "first")
        )
        row(f"{p:,}", *cells)
