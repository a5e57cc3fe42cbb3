"""Every design of the reference set reaches its value, with default settings."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import poisson
from numpy.polynomial.legendre import leggauss
from oracle import warfarin

import fisherjax as fj
from fisherjax import design

pytestmark = pytest.mark.thorough

FILE = Path(__file__).parents[2] / "shared" / "reference" / "designs.json"
if not FILE.exists():
    pytest.skip("the reference designs are not part of the repository", allow_module_level=True)
CASES = {case["id"]: case for case in json.loads(FILE.read_text())["cases"]}
WARFARIN = CASES.pop("warfarin_poped")


@pytest.mark.parametrize("name", CASES)
def test_a_reference_design(name):
    case = CASES[name]
    f = eval(f"lambda t, x: {case['predictor']}", {"exp": jnp.exp})
    model = {
        "normal": fj.gaussian(f, sigma=1.0),
        "logit": fj.Model(
            lambda t, y, x: y * f(t, x) - jax.nn.softplus(f(t, x)), fj.support.binary
        ),
        "poisson": fj.Model(lambda t, y, x: poisson.logpmf(y, jnp.exp(f(t, x))), fj.support.counts),
    }[case["family"]]
    params, (nodes, weights) = np.array(case["theta"]), leggauss(24)
    if "prior" in case:
        draws = np.stack(np.meshgrid(0.3 * nodes, 7 + nodes), axis=-1).reshape(-1, 2)
        params = design.average(draws, np.outer(weights, weights).ravel())
    criteria = {
        "bayesD": design.D,
        "c": design.c(lambda t: t[2] * (1 / t[0] - 1 / t[1])),
        "I": design.I(f, nodes[:, None], weights),
    }
    for want in case["designs"]:
        criterion = criteria.get(want["criterion"]) or getattr(design, want["criterion"])
        space = design.box(*np.transpose(case["space"]))
        d = design.optimize(model, params, space, criterion, runs=want.get("N"))
        sign = -1 if want["definition"].startswith("max") else 1
        assert sign * d.value == pytest.approx(want["value"], rel=1e-7)
        assert len(d.points) == len(want["points"])
        assert "N" in want or 1 - 1e-6 < d.efficiency_bound <= 1


def test_the_warfarin_sampling_times():
    space = design.box(np.full(8, 0.01), 120)
    d = design.optimize(warfarin(reduced=True), WARFARIN["theta"], space, runs=1)
    assert -design.D(32 * d.fisher) == pytest.approx(WARFARIN["designs"][0]["value"], rel=1e-9)
