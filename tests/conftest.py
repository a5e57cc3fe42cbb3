import gc
import os

# Two workers, each with BLAS threads that spin, slow each other down many times over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pytest

from fisherjax.core.runtime.internals import QUICK


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the slow cases too")
    parser.addoption("--optimised", action="store_true", help="compile with XLA's default effort")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        quick = item.get_closest_marker("quick")
        if quick and item.callspec.id not in quick.args:
            item.add_marker("thorough")
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_sessionfinish():
    gc.freeze()  # or pytest's last collections walk JAX's caches five times


def pytest_configure(config):
    """Most of a test's time is the compilation of code that runs once."""
    gc.set_threshold(200_000, 20, 100)  # and tracing makes many objects, with few cycles
    if not config.getoption("--optimised"):
        options = QUICK | {"xla_cpu_parallel_codegen_split_count": 1}  # each worker has one core
        flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def beside_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # only fisherjax asks this way


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
