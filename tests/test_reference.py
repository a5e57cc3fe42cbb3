"""Standard errors from R 4.2 on public data, at R's estimates, and other outside answers."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special, stats
from oracle import alike, warfarin

import fisherjax as fj
from fisherjax import support

FOLDER = Path(__file__).parents[2] / "shared" / "reference" / "inference"
pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not FOLDER.exists(), reason="../shared/reference is not here"),
]


def betareg(t, y, x):
    mu, phi = jax.nn.sigmoid(x @ t[:-1]), jnp.exp(t[-1])
    return stats.beta.logpdf(y, mu * phi, (1 - mu) * phi)


def cloglog(t, y, x):
    rate = jnp.exp(x @ t)
    return y["y"] * jnp.log(-jnp.expm1(-rate)) - (y["trials"] - y["y"]) * rate


def mixture(t, y, x):
    weights = jax.nn.log_sigmoid(jnp.array([t[0], -t[0]]))
    return special.logsumexp(weights + stats.norm.logpdf(y, t[1:3], jnp.exp(t[3:])))


def ologit(t, y, x):
    cuts = jnp.concatenate([jnp.array([-jnp.inf]), t[-2:], jnp.array([jnp.inf])])
    eta = x[1:] @ t[:-2]
    return jnp.log(jax.nn.sigmoid(cuts[y + 1] - eta) - jax.nn.sigmoid(cuts[y] - eta))


def tobit(t, y, x):
    mu, sigma = x @ t[:-1], jnp.exp(t[-1])
    return jnp.where(y > 0, stats.norm.logpdf(y, mu, sigma), stats.norm.logcdf(0, mu, sigma))


# The function, the response, and the range of columns that follow the constant.
CASES = {
    "betareg_petrol": (betareg, "y", slice(1, None)),
    "cloglog_menarche": (cloglog, ["y", "trials"], slice(2, 3)),
    "logit_birthwt": (
        lambda t, y, x: stats.bernoulli.logpmf(y, jax.nn.sigmoid(x @ t)),
        "low",
        slice(1, None),
    ),
    "mixture_faithful": (mixture, "waiting", slice(0)),
    "mnlogit_bankwages": (
        lambda t, y, x: jax.nn.log_softmax(jnp.append(0, t.reshape(2, 3) @ x))[y],
        "job",
        slice(1, 3),
    ),
    "ologit_housing": (ologit, "sat", slice(2, 8)),
    "ols_petersen": (
        lambda t, y, x: stats.norm.logpdf(y, x @ t[:2], jnp.exp(t[2])),
        "y",
        slice(1, 2),
    ),
    "poisson_seatbelts_hac": (
        lambda t, y, x: stats.poisson.logpmf(y, jnp.exp(x @ t)),
        "killed",
        slice(1, None),
    ),
    "studentt_sp500": (
        lambda t, y, x: stats.t.logpdf(y, jnp.exp(t[2]), t[0], jnp.exp(t[1])),
        "ret",
        slice(0),
    ),
    "tobit_affairs": (tobit, "affairs", slice(1, 6)),
}


def load(name):
    case = json.loads((FOLDER / f"{name}.json").read_text())
    frame = pd.read_csv(FOLDER / case["data"]["file"])
    return case, frame, frame[case["frequency_weights"]] if case["frequency_weights"] else None


@pytest.mark.parametrize("name", CASES)
def test_as_a_user_would_write_it(name):
    case, frame, weights = load(name)
    loglik, response, covariates = CASES[name]
    X = np.column_stack([np.ones(len(frame)), frame.iloc[:, covariates]])
    for information, key in [(fj.observed, "se_observed"), (fj.empirical, "se_opg")]:
        F = information(loglik, case["estimates"], frame[response], X, weights=weights)
        np.testing.assert_allclose(F.stderr(), case[key], rtol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_formula_given_to_r_on_a_data_frame(name):
    case, frame, weights = load(name)
    functions = {"lgamma": special.gammaln, "pnorm": stats.norm.cdf, "pi": np.pi}
    functions |= {f: getattr(jnp, f) for f in ("exp", "expm1", "log", "log1p")}
    formula = re.sub(r"\^", "**", case["loglik_row"])
    params = dict(zip(case["param_names"], case["estimates"], strict=True))

    def loglik(params, row):
        return eval(formula, functions, params | row)

    for information, key in [(fj.observed, "se_observed"), (fj.empirical, "se_opg")]:
        stderr = information(loglik, params, frame, weights=weights).stderr()
        np.testing.assert_allclose([stderr[name] for name in params], case[key], rtol=1e-7)


SUPPORTS = {
    "betareg_petrol": support.interval(0, 1),
    "cloglog_menarche": lambda x: support.integers(0, x[-1]),
    "logit_birthwt": support.binary,
    "mnlogit_bankwages": support.integers(0, 2),
    "ols_petersen": support.real,
    "poisson_seatbelts_hac": support.counts,
    "studentt_sp500": support.real,
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_expected_errors(name):
    case, frame, weights = load(name)
    loglik, _, covariates = CASES[name]
    X = np.column_stack([np.ones(len(frame)), frame.iloc[:, covariates]])
    if name == "cloglog_menarche":
        X = np.column_stack([X, frame["trials"]])

        def loglik(t, y, x):
            ways = -jnp.log1p(x[-1]) - special.betaln(y + 1, x[-1] - y + 1)
            return ways + cloglog(t, {"y": y, "trials": x[-1]}, x[:-1])

    F = fj.expected(fj.Model(loglik, SUPPORTS[name]), case["estimates"], X, weights=weights)
    np.testing.assert_allclose(F.stderr(), case["se_expected"], rtol=1e-7)


@pytest.mark.parametrize("name", ["prop_reduced", "prop_full", "addprop_reduced", "addprop_full"])
def test_the_warfarin_population_design(name):
    cases = json.loads((FOLDER.parent / "designs.json").read_text())["cases"]
    case = next(case for case in cases if case["id"] == "warfarin_poped")
    want = np.array(case["evaluations"][name]["autodiff_fim"])

    theta = case["theta"][: len(want)]
    F = fj.expected(warfarin("reduced" in name), theta, [case["times"]], weights=[case["subjects"]])
    alike(F, want, 1e-11)
