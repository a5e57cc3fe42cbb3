"""The examples run, and the manual prints what it says."""

import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.stats
from oracle import cut

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.quick("README.md")
@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if "```python" in p.read_text("utf-8")), ids=lambda p: p.name
)
def test_a_page_prints_what_it_shows(page, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)  # for any pictures
    blocks = re.findall(r"```(python|text)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec("\n".join(code for kind, code in blocks if kind == "python"), {})
    assert capsys.readouterr().out == "".join(text for kind, text in blocks if kind == "text")


def test_the_quickstart_finds_the_estimate_on_the_fast_path(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    y, X, params = example["y"], example["X"], example["result"].params
    theta = np.append(params["beta"], params["sigma"])

    def loss(t):
        return -scipy.stats.t.logpdf(y, 4, X @ t[:4], t[4]).sum()

    assert scipy.optimize.minimize(loss, theta + 0.01).fun > loss(theta) - 1e-9
    assert cut(example["loglik"], params, y, X).predictors
    assert re.search(r"sigma +2\.024\d+ +0\.46", capsys.readouterr().out)


def test_every_example_and_every_kind_of_block_is_run():
    """`.ci/run` runs the README's shell commands."""
    for example in (ROOT / "examples").glob("*.py"):
        assert example.name in Path(__file__).read_text("utf-8")
    for page in PAGES:
        kinds = set(re.findall(r"(?s)```(\w*)\n.*?```", page.read_text("utf-8")))
        assert kinds - {"python", "text"} <= ({"sh"} if page.stem in ("README", "scale") else set())


@pytest.mark.thorough
def test_the_launch_of_two_processes():
    (block,) = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "scale.md").read_text("utf-8"))
    assert block.count("examples/hosts.py") == 2
    with socket.create_server(("127.0.0.1", 0)) as free:
        block = block.replace("1234", str(free.getsockname()[1]))
    command = ["bash", "-c", block.replace("python", shlex.quote(sys.executable))]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=ROOT, env=settings, text=True, timeout=300)
    assert output.count("fit of 2 parameters to 10,000 observations") == 1


@pytest.mark.thorough
def test_the_supernova_forecast(tmp_path, monkeypatch):
    example = run_example("supernovae.py", monkeypatch, tmp_path / "corner.png")
    distance = 2 * scipy.integrate.quad(lambda s: (0.3 * s**3 + 0.7) ** -0.5, 1, 2)[0]
    assert example["magnitude"](example["fiducial"], 1.0) == pytest.approx(
        24 + 5 * np.log10(distance)
    )
    assert example["with_prior"].stderr()["Om"] < 0.01 < example["survey"].stderr()["Om"]
    assert (tmp_path / "corner.png").stat().st_size > 10_000


def test_the_sample_size_plan_agrees_with_counting_events():
    events = 1 - np.exp(-2 * 0.25 * np.array([1, 0.7]))
    want = scipy.stats.norm.ppf([0.975, 0.9]).sum() ** 2 * (2 / events).sum() / np.log(0.7) ** 2
    assert runpy.run_path(str(ROOT / "examples" / "sample_size.py"))["n"] == np.ceil(want)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_dose_finding_uses_placebo_the_top_dose_and_one_between(monkeypatch, tmp_path):
    best = run_example("dose_finding.py", monkeypatch, tmp_path / "doses.png")["best"]
    assert best.points[[0, 2]].tolist() == [0, 150] and best.efficiency_bound > 0.999999
    assert (tmp_path / "doses.png").stat().st_size > 10_000


@pytest.mark.thorough
def test_the_sampling_times_are_optimal_for_the_closed_form_too(monkeypatch):
    example = run_example("sampling_times.py", monkeypatch)
    times, (ka, ke, volume) = example["design"].points[0], example["prior"].values()

    def loss(t):
        def mean(a, e, v):
            return 100 * a / (v * (a - e)) * (np.exp(-e * t[:, None]) - np.exp(-a * t[:, None]))

        steps = 1e-20j * np.eye(3)[..., None] + np.array([ka, ke, volume])
        J = np.array([mean(*moved).imag * 1e20 / 0.2 for moved in steps]).T
        return -np.linalg.slogdet(J.mT @ J)[1].mean()

    spacing = {"type": "ineq", "fun": lambda t: np.diff(t) - 0.5}
    best = scipy.optimize.minimize(loss, times, bounds=[(0, 24)] * 6, constraints=spacing)
    assert np.diff(times).min() >= 0.5
    assert example["design"].value == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.thorough
def test_the_instrument_setting_is_a_minimum(monkeypatch):
    example = run_example("instrument.py", monkeypatch)
    left, middle, right = (example["loss"](example["log_slit"] + h) for h in (-0.01, 0, 0.01))
    assert middle < min(left, right)


@pytest.mark.thorough
def test_the_chirp_catalogue(monkeypatch):
    example = run_example("chirps.py", monkeypatch)
    one, f = {name: v[7] for name, v in example["catalogue"].items()}, example["frequencies"]
    snr = np.linalg.norm(2**0.5 * example["strain"](one, f) / example["noise"](one, f))
    assert float(example["errors"]["amplitude"][7]) == pytest.approx(one["amplitude"] / snr)
    assert np.flatnonzero(np.isnan(example["relative"])).tolist() == [1234]


def test_the_logit_over_duckdb_finds_its_coefficients(monkeypatch):
    ends = run_example("logit_duckdb.py", monkeypatch)["result"].confint(0.99999)
    assert ((ends[:, 0] < np.array([-1, -2, 0.5])) & (ends[:, 1] > np.array([-1, -2, 0.5]))).all()


@pytest.mark.thorough
def test_the_natural_gradient_beats_adam_step_for_step(monkeypatch):
    losses = run_example("natural_gradient.py", monkeypatch)["losses"]
    assert losses["natural gradient"] < losses["Adam"]
