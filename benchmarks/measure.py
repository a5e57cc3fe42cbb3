"""Time and memory of one call."""

import threading
import time

import jax
import numpy as np
import psutil

import fisherjax as fj
from benchmarks import cases


def seconds(f, pause=0):
    time.sleep(pause)
    start = time.perf_counter()
    jax.block_until_ready(f())
    return time.perf_counter() - start


def interleaved(functions, rounds=7, pause=0):
    """The median time of each function. They take turns, so that all see the same machine."""
    times = [{name: seconds(f, pause) for name, f in functions.items()} for _ in range(rounds)]
    return {name: np.median([t[name] for t in times]) for name in functions}


def peak_megabytes(f):
    """How far the resident memory of the process rises during `f`, sampled each millisecond."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds(f)
    done.set()
    watcher.join()
    return (max(samples) - samples[0]) / 1e6


def working_memory(n):
    """Of a first call on NumPy data, compilation included."""
    arguments = cases.logit(np.random.default_rng(0), n, 10)
    return peak_megabytes(lambda: fj.observed(*arguments))
