"""Many devices, two processes and a GPU give what one CPU gives."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import elsewhere
import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from oracle import close

import fisherjax as fj
from fisherjax.core.runtime import devices, placement
from fisherjax.core.runtime.compiling import jit

# A GPU's machine may have a jaxlib that is refused on its CPU, so the CPU's results are stored.
# To write them again: python tests/elsewhere.py tests/on_a_cpu.npz cpu
ON_A_CPU = Path(__file__).with_name("on_a_cpu.npz")


def start(output, *arguments, **settings):
    command = [sys.executable, elsewhere.__file__, str(output), *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"} | settings)


def results(output, *processes):
    try:
        assert not any([process.wait(600) for process in processes])  # noqa: C419
    finally:
        for process in processes:
            process.kill()
    return dict(np.load(output))


def agree(got, want, count):
    assert len(got) == count
    for name, value in got.items():
        key = name.split()[0]
        close(value, want[key], 1e-7 if key in ("estimate", "clustered", "hac") else 1e-10)


@pytest.fixture(scope="module")
def here():
    return elsewhere.plain()


@pytest.mark.thorough
def test_the_stored_results_are_current(here):
    agree(dict(np.load(ON_A_CPU)), here, 17)


@pytest.mark.thorough
def test_work_stays_on_the_default_device_or_that_of_the_data(here, tmp_path):
    output = tmp_path / "found.npz"
    agree(results(output, start(output, "chosen devices", JAX_NUM_CPU_DEVICES="4")), here, 8)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.usefixtures("beside_a_gpu")
def test_the_default_device_decides_the_platform_in_threads_and_traces(by_name):
    cpu = "cpu" if by_name else jax.devices("cpu")[0]
    traced = jit()(lambda v: v + devices.on_cpu())

    def answers():
        in_thread = devices.in_thread(devices.on_cpu).result()
        return {devices.on_cpu(), in_thread, bool(traced(0)), bool(jax.jit(traced)(0))}

    assert answers() == {False}
    with jax.default_device(cpu):
        assert answers() == {True}
    jax.config.update("jax_default_device", cpu)
    try:
        assert answers() == {True}
    finally:
        jax.config.update("jax_default_device", None)
    assert answers() == {False}


def test_a_trace_serves_one_platform(monkeypatch):
    traced = jit()(lambda v: v + devices.on_cpu())
    for name in "cpu", "gpu", "cpu":
        monkeypatch.setattr(jax, "default_backend", lambda name=name: name)
        assert traced(0) == (name == "cpu")


@pytest.mark.usefixtures("beside_a_gpu")
def test_an_excluded_jaxlib_is_refused_for_work_that_is_moved_to_the_cpu(monkeypatch):
    cpu, matrix = jax.devices("cpu")[0], np.eye(1)
    monkeypatch.setattr(jaxlib, "__version__", "0.11.2")
    fj.Fisher(jnp.asarray(matrix), ["a"])
    with jax.default_device(cpu), pytest.raises(fj.FisherError, match="not supported on a CPU"):
        fj.Fisher(matrix, ["a"])
    monkeypatch.setattr(jax, "local_devices", lambda backend: ["a GPU"])
    with pytest.raises(fj.FisherError, match="not supported on a CPU"):
        fj.Fisher(jax.device_put(matrix, cpu), ["a"])


def test_lanes_and_room_are_those_of_the_chosen_device(monkeypatch):
    small = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 10**8})
    request = 3000, 3000, np.dtype(float), 2, ""
    devices.require_room(*request)
    monkeypatch.setattr(placement, "chosen_device", lambda: small)
    assert devices.lane_devices(8) == [None]
    with pytest.raises(fj.SizeError, match=r"there are 0\.1 GB"):
        devices.require_room(*request)


@pytest.mark.thorough
def test_four_devices_with_automatic_and_explicit_axes(here, tmp_path):
    output = tmp_path / "found.npz"
    agree(results(output, start(output, "devices", JAX_NUM_CPU_DEVICES="4")), here, 22)


@pytest.mark.thorough
def test_two_processes_with_unequal_streams_and_with_global_arrays(here, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    outputs = [tmp_path / f"{rank}.npz" for rank in (0, 1)]
    processes = [start(output, "processes", port, rank) for rank, output in enumerate(outputs)]
    for output in outputs:
        agree(results(output, *processes), here, 10)


@pytest.mark.thorough
def test_the_choices_made_for_an_accelerator_change_no_result(here, tmp_path):
    output = tmp_path / "found.npz"
    agree(results(output, start(output, "as if accelerated")), here, 17)


@pytest.mark.gpu
@pytest.mark.parametrize(("part", "count"), [("in_arrays", 5), ("local", 4), ("in_streams", 6)])
def test_a_gpu_agrees_with_the_cpu(part, count):
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    on_cpu = {name.split()[0]: value for name, value in np.load(ON_A_CPU).items()}
    agree(getattr(elsewhere, part)(), on_cpu, count)


@pytest.mark.gpu
def test_float32_on_a_gpu_keeps_its_digits():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    X = 1 + 2.0**-12 * np.ones((4096, 64))  # which TF32 rounds to 1
    model = fj.gaussian(lambda beta, x: x @ beta, sigma=1.0)
    ones = np.ones(64, np.float32)
    close(fj.expected(model, ones, X, dtype=np.float32).matrix, X.T @ X, 1e-4)
    close(fj.operator(model, ones, X) @ ones, X.T @ X @ ones, 1e-4)
