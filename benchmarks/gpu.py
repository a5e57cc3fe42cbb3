"""The GPU tests, and the main calls against hand-written JAX, within a budget of time.

Each case has a process of its own, so a crash or a lack of memory loses only its row. With
`--device cpu`, the cases have a hundredth of their rows, which checks this command.
"""

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fisherjax as fj
from benchmarks import cases, fit, scale
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, ms, require_close, row, scaled
from fisherjax.core.runtime.devices import cores

BUDGET = 460  # seconds, which leaves 20 of 8 minutes for starting and stopping
FIRST_SHARE, TEST_SHARE, SHARE = 0.5, 0.45, 0.2  # of it, at most. The first two overlap
LEAST_SHARE = 0.03  # without which a case is not started
DENSE, GROUPS, LEVEL = 2, 20, 1  # the goals, as speed-ups
SAME, SAME_WAVEFORM = 1e-10, 1e-8
SAME_FIT = 1e-2  # BFGS stops far earlier than our fit does
MOST_WORKERS = 4  # one for each test
SPAWN = multiprocessing.get_context("spawn")


class Comparison(NamedTuple):
    calls: dict[str, Callable]  # "direct", "by hand" and perhaps "jit"
    check: Callable  # of our result and theirs


def both_ways(ours, arguments, by_hand, tolerance):
    calls = {
        "direct": partial(ours, *arguments),
        "jit": partial(jax.jit(lambda *a: ours(*a)), *arguments),
        "by hand": by_hand,
    }
    return Comparison(calls, partial(require_close, tolerance=tolerance))


def observed(make, n, **sizes):
    loglik, params, *data = make(np.random.default_rng(0), n, **sizes)
    theta, loss = fit.flat_loss(loglik, params)
    arguments = jax.device_put((params, *data))
    by_hand = partial(jax.jit(jax.hessian(loss)), theta, *arguments[1:])
    return both_ways(lambda *a: fj.observed(loglik, *a).matrix, arguments, by_hand, SAME)


def fitted(make, n, **sizes):
    loglik, start, *data = fit.problem(make, n=n, **sizes)
    data = jax.device_put(data)

    def ours(y, x):
        result = fj.fit(loglik, start, y, x)
        return jax.numpy.stack([ravel_pytree(v)[0] for v in (result.params, result.stderr())])

    return both_ways(ours, data, fit.by_hand(loglik, start, *data), SAME_FIT)


def forecasts(mean, n):
    t, items = np.linspace(0, 3, 2000), np.random.default_rng(0).uniform(0.5, 2, (n, 10))
    model, items = fj.gaussian(mean, sigma=1.0), jax.device_put(items)

    def by_hand(p):
        J = jax.jacfwd(mean)(p, t)
        return J.T @ J

    ours = partial(fj.batch, lambda p: fj.expected(model, p, t).matrix, progress=False)
    return both_ways(ours, (items,), partial(jax.jit(jax.vmap(by_hand)), items), SAME)


def catalogue(name, n):
    """Not under `jit`, for which the waveform would take as long again to compile."""
    from benchmarks.third_party import waveform

    forecast = waveform(name)
    items = jax.device_put(forecast.items[np.arange(n) % len(forecast.items)])
    calls = {
        "direct": partial(fj.batch, forecast.ours, items, progress=False),
        "by hand": partial(jax.jit(jax.vmap(forecast.by_hand)), items),
    }
    return Comparison(calls, lambda a, b: require_close(scaled(a, b), scaled(b, b), SAME_WAVEFORM))


class Case(NamedTuple):
    name: str  # with a place for the number of rows or items
    n: int
    build: Callable[[int], Comparison]
    goal: float | None = None
    needs: str = "jax"


# The most important first. The one that compiles for longest does so while the tests run.
CASES = [
    Case("{} waveforms, IMRPhenomD", 1000, partial(catalogue, "IMRPhenomD"), LEVEL, "ripplegw"),
    Case("logit {} x 100", 2_000_000, partial(observed, cases.logit, k=100), DENSE),
    Case(
        "Poisson {} x 10, 1,000 groups",
        500_000,
        partial(observed, cases.group_effects, k=10, groups=1000),
        GROUPS,
    ),
    Case("logit {} x 10", 10_000_000, partial(observed, cases.logit, k=10), DENSE),
    Case("logit {} x 1,000", 200_000, partial(observed, cases.logit, k=1000), DENSE),
    Case("tobit {} x 20", 3_000_000, partial(observed, cases.tobit, k=20), DENSE),
    Case("Student t {} x 30", 3_000_000, partial(observed, cases.student, k=30), DENSE),
    Case("{} forecasts, chirp", 20_000, partial(forecasts, scale.chirp)),
    Case("fit logit {} x 100", 2_000_000, partial(fitted, cases.logit, k=100)),
    Case(
        "multinomial {} x 30, 8 classes",
        500_000,
        partial(observed, cases.multinomial, k=30, classes=8),
    ),
    Case("curve {}, 10 parameters", 5_000_000, partial(observed, cases.curve)),
    Case("network {} x 20, 12 hidden", 200_000, partial(observed, cases.network, k=20, hidden=12)),
    Case("{} forecasts, pulses", 20_000, partial(forecasts, scale.pulses)),
    Case("fit tobit {} x 20", 3_000_000, partial(fitted, cases.tobit, k=20)),
    Case(
        "fit Poisson {} x 5, 200 groups",
        500_000,
        partial(fitted, cases.group_effects, k=5, groups=200),
    ),
]


def measure(case, pause, quiet):
    """The cells of a row. The warm calls wait until the device is `quiet`."""
    calls, check = case.build(case.n)
    first = {key: seconds(f) for key, f in calls.items()}
    *ours, theirs = (np.asarray(f()) for f in calls.values())
    for found in ours:
        check(found, theirs)
    quiet.wait()
    times = interleaved(calls, pause=pause)
    gains = {key: times["by hand"] / times[key] for key in ("direct", "jit") if key in times}
    return (
        *(ms(times[key]) if key in times else "" for key in ("direct", "jit", "by hand")),
        *(f"{gains[key]:.1f}x" if key in gains else "" for key in ("direct", "jit")),
        against(case.goal, gains),
        f"{first['direct']:.1f} / {first['by hand']:.1f}",
    )


def against(goal, gains):
    if goal is None:
        return ""
    if gains["direct"] >= goal:
        return f"{goal}x, met"
    return f"{goal}x, met under jit" if gains.get("jit", 0) >= goal else f"{goal}x, missed"


def send(connection, *arguments):
    try:
        connection.send(measure(*arguments))
    except (Exception, SystemExit) as error:
        traceback.print_exc(limit=-5)
        connection.send(f"{type(error).__name__}: {error}".splitlines()[0][:200])


def isolated(limit, *arguments):
    """The cells of `measure` from a new process, or a text that says why there are none."""
    receiver, sender = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=send, args=(sender, *arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(limit) else f"stopped after {limit:.0f} s"
    except EOFError:
        process.join()
        return f"its process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()


def run_tests(limit):
    """Whether they pass, and pytest's report. Other test files import packages of the dev extra."""
    workers = min(cores() // 2, MOST_WORKERS)
    options = f"tests/test_devices.py -m gpu --thorough --optimised -n {workers} -q --tb=short"
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", *options.split()],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that its workers can be stopped with it
    )
    try:
        report = process.communicate(timeout=limit)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        report = f"{process.communicate()[0]}\nStopped after {limit:.0f} s."
    return process.returncode == 0, report


def table(chosen, pause, budget, quiet):
    """Prints each row as it comes. Returns notes on the skipped cases, and on the failed."""
    deadline, share, skipped, failed = time.monotonic() + budget, FIRST_SHARE, [], []
    header(
        f"On {jax.devices()[0].device_kind}, against jit(hessian), jit(vmap(jacfwd)), and for a "
        "fit BFGS with jit(hessian)",
        *("work", "direct", "under jit", "by hand", "speed-up", "under jit", "goal"),
        "first call s, ours / theirs",
    )
    for case in chosen:
        left = deadline - time.monotonic()
        if not importlib.util.find_spec(case.needs):
            skipped.append(f"Skipped {case.name}: {case.needs} is not installed.")
        elif left < LEAST_SHARE * budget:
            skipped.append(f"Skipped {case.name}: no time was left.")
        else:
            found, share = isolated(min(left, share * budget), case, pause, quiet), SHARE
            if isinstance(found, str):
                failed.append(f"Failed {case.name}: {found}")
            else:
                row(case.name, *found)
    return skipped, failed


def sized(case):
    n = case.n // 100 if jax.default_backend() == "cpu" else case.n
    return case._replace(name=case.name.format(f"{n:,}"), n=n)


def run(only, pause, budget=BUDGET):
    chosen, quiet = [case for case in map(sized, CASES) if only in case.name], SPAWN.Event()
    with ThreadPoolExecutor(1) as pool:
        tests = pool.submit(
            lambda: run_tests(TEST_SHARE * budget) if only in "tests" else (True, "Not run.")
        )
        tests.add_done_callback(lambda _: quiet.set())
        skipped, failed = table(chosen, pause, budget, quiet)
    passed, report = tests.result()
    print("", *skipped, *failed, "", "GPU tests", "", report, sep="\n")
    if failed or not passed:
        raise SystemExit(1)
