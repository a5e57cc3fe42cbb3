"""Many devices, two processes and a GPU give what one CPU gives."""

import os
import socket
import subprocess
import sys

import elsewhere
import jax
import numpy as np
import pytest
from oracle import close

import fisherjax as fj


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
def test_a_gpu_agrees_with_the_cpu(request, tmp_path):
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    output, on_gpu = tmp_path / "found.npz", request.getfixturevalue("here")
    on_cpu = results(output, start(output, "cpu"))
    agree(on_cpu, on_gpu, 17)
    agree(on_cpu, on_gpu | elsewhere.in_streams(), 17)


@pytest.mark.gpu
def test_float32_on_a_gpu_keeps_its_digits():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    X = 1 + 2.0**-12 * np.ones((4096, 64))  # which TF32 rounds to 1
    model = fj.gaussian(lambda beta, x: x @ beta, sigma=1.0)
    ones = np.ones(64, np.float32)
    close(fj.expected(model, ones, X, dtype=np.float32).matrix, X.T @ X, 1e-4)
    close(fj.operator(model, ones, X) @ ones, X.T @ X @ ones, 1e-4)


def rough_products(jaxpr):
    """Where a GPU would round the operands of a float32 product to 10 bits."""
    for eqn in jaxpr.eqns:
        is_single = eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.dtype == np.float32
        if is_single and eqn.params["precision"] is None:
            yield jax.extend.source_info_util.summarize(eqn.source_info)
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from rough_products(inner)


@pytest.mark.thorough
def test_no_float32_product_is_left_at_the_default_precision():
    X, start = elsewhere.X[:60].astype(np.float32), np.zeros(3, np.float32)
    model = fj.gaussian(lambda beta, x: x @ beta, sigma=1.0)

    def results(y):
        fit = fj.fit(model, start, y, X, dtype=np.float32)
        fisher = fj.expected(model, fit.params, X, dtype=np.float32)
        errors = [fit.with_cov(c).stderr() for c in (fj.cluster(np.arange(60) % 9), fj.hac(2))]
        return fit.params, errors, fisher.transform(lambda beta: beta**3 + beta).stderr()

    y = X[:, 0]
    assert list(rough_products(jax.make_jaxpr(lambda y: y @ X)(y).jaxpr))
    assert not set(rough_products(jax.make_jaxpr(lambda y: jax.jvp(results, (y,), (y,)))(y).jaxpr))
