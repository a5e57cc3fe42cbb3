"""Robust covariances and weights on a joint model are right, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import cases, close

import fisherjax as fj

n, RNG = 240, np.random.default_rng(0)
Z = np.exp(RNG.normal(size=n))
TIMES, CENSORING = RNG.exponential(Z**-1.5), RNG.exponential(2, n)
ROWS = {"t": np.minimum(TIMES, CENSORING), "d": TIMES < CENSORING, "z": Z, "s": np.arange(n) % 40}
ROWS["arm"] = (Z > 1).astype(int)
SORTED = {name: v[np.argsort(ROWS["t"])] for name, v in ROWS.items()}
SITES, WEIGHTS = RNG.integers(0, 30, n), RNG.integers(0, 4, n) * 1.0


def after(v):
    return jnp.cumsum(v[::-1])[::-1]


def usual(b, d, x):
    return d * (b * x["z"] - jnp.log(after(jnp.exp(b * x["z"]))))


def whole(b, d, x, w=1):
    risk = w * jnp.exp(b * x["z"])
    return w * d * (b * x["z"] - jnp.log(after(risk)) + 1) - risk * jnp.cumsum(w * d / after(risk))


def sorting(terms):
    def model(b, d, x):
        order = jnp.argsort(x["t"])
        return terms(b, d[order], {"z": x["z"][order]})

    return model


def by_matrix(b, d, x, same=True):
    at_risk = (x["t"] >= x["t"][:, None]) & same
    return d * (b * x["z"] - special.logsumexp(jnp.where(at_risk, b * x["z"], -jnp.inf), axis=1))


def by_scan(b, d, x):
    def step(total, row):
        total += jnp.exp(b * row[1])
        return total, row[0] * (b * row[1] - jnp.log(total))

    return jax.lax.scan(step, 0.0, (d, x["arm"]), reverse=True)[1]


COX = {
    "cumsum": (usual, SORTED),
    "sorted inside": (sorting(usual), ROWS),
    "scan": (by_scan, SORTED),
    "strata": (lambda b, d, x: by_matrix(b, d, x, x["s"] == x["s"][:, None]), ROWS),
    "matrix": (by_matrix, ROWS),
    "closed over": (lambda b, d, _: usual(b, d, SORTED), SORTED),
    "events only": (lambda b, d, x: usual(b, d, x)[np.flatnonzero(SORTED["d"])], SORTED),
    "hazard ratio": (
        lambda b, d, x: d * jnp.log((r := jnp.where(x["arm"], b + 1, 1)) / after(r)),
        SORTED,
    ),
    "vmap": (
        lambda b, d, x: (
            d
            * (
                b * x["z"]
                - jax.vmap(lambda t: jnp.log((x["t"] >= t) @ jnp.exp(b * x["z"])))(x["t"])
            )
        ),
        ROWS,
    ),
    "cumlogsumexp": (
        lambda b, d, x: d * (b * x["z"] - jax.lax.cumlogsumexp(b * x["z"], reverse=True)),
        SORTED,
    ),
}


@pytest.mark.quick("cumsum", "scan")
@pytest.mark.parametrize("name", cases(COX, quick=4))
def test_the_usual_terms_of_a_cox_model(name):
    terms, rows = COX[name]
    result = fj.fit(fj.joint(terms), 0.0, rows["d"], rows)
    count = int(result.nobs)
    for cov in "sandwich", fj.hac(3), fj.cluster(SITES[:count]):
        with pytest.raises(fj.InferenceError, match="risk sets"):
            result.with_cov(cov)
    with pytest.raises(fj.ModelError, match="weights in x"):
        fj.fit(fj.joint(terms), 0.0, rows["d"], rows, weights=WEIGHTS[:count])


def lin_and_wei(b, rows, w):
    """The score residuals, and the information."""
    z, d, R = rows["z"], rows["d"], rows["t"] >= rows["t"][:, None]
    risk = np.exp(b * z)
    total = R @ (w * risk)
    centre, step = R @ (w * risk * z) / total, w * d / total
    residuals = d * (z - centre) - risk * (z * (step @ R) - (centre * step) @ R)
    return w * residuals, (w * d) @ (R @ (w * risk * z**2) / total - centre**2)


@pytest.mark.thorough
def test_the_whole_terms_of_a_cox_model():
    result = fj.fit(fj.joint(whole), 0.0, SORTED["d"], SORTED, cov="sandwich")
    scores, information = lin_and_wei(float(result.params), SORTED, np.ones(n))
    close(result.stderr(), np.linalg.norm(scores) / information, 1e-7)
    close(result.with_cov(fj.hac(0)).stderr(), result.stderr())
    for options in (
        {"weights": WEIGHTS},
        {"sampling_weights": WEIGHTS + 1},
        {"weights": WEIGHTS > 0},
    ):
        with pytest.raises(fj.ModelError, match="weights in x"):
            fj.fit(fj.joint(whole), 0.0, SORTED["d"], SORTED, **options)
    close(
        fj.fit(fj.joint(whole), 0.0, SORTED["d"], SORTED, weights=np.full(n, 3)).params,
        result.params,
    )


@pytest.mark.thorough
def test_weights_in_x_give_the_weighted_cox_model():
    model, w = fj.joint(lambda b, d, x: whole(b, d, x, x["w"])), WEIGHTS + 0.5
    result = fj.fit(model, 0.0, SORTED["d"], SORTED | {"w": w}, cov="sandwich")
    scores, information = lin_and_wei(float(result.params), SORTED, w)
    assert abs(scores.sum()) < 1e-7
    close(result.stderr(), np.linalg.norm(scores) / information, 1e-7)


def test_ids_do_not_follow_rows_that_the_function_sorts():
    result = fj.fit(fj.joint(sorting(whole)), 0.0, ROWS["d"], ROWS, cov="sandwich")
    scores, information = lin_and_wei(float(result.params), ROWS, np.ones(n))
    close(result.stderr(), np.linalg.norm(scores) / information, 1e-7)
    with pytest.raises(fj.InferenceError, match="another order"):
        result.with_cov(fj.cluster(SITES))
    in_order = fj.fit(fj.joint(sorting(whole)), 0.0, SORTED["d"], SORTED, cov=fj.cluster(SITES))
    assert np.isfinite(in_order.stderr())


def test_risk_sets_within_clusters_and_matched_sets_are_whole():
    terms, rows = COX["strata"]
    result = fj.fit(fj.joint(terms), 0.0, rows["d"], rows, cov=fj.cluster(rows["s"]))
    sums = np.bincount(rows["s"], jax.jacfwd(terms)(result.params, rows["d"], rows))
    close(
        result.covariance(), result.with_cov("observed").covariance() ** 2 * (sums @ sums) * 40 / 39
    )

    def matched(b, case, z):
        return case * jax.nn.log_softmax(b * z.reshape(-1, 4)).ravel()

    assert np.isfinite(
        fj.fit(fj.joint(matched), 0.0, np.arange(n) % 4 == 0, Z, cov="sandwich").stderr()
    )


@pytest.mark.thorough
def test_under_jit_a_refusal_is_nan():
    def errors(d):
        return [
            fj.fit(fj.joint(f), 0.0, d, SORTED, cov="sandwich").stderr() for f in (usual, whole)
        ]

    assert np.isnan(jax.jit(errors)(SORTED["d"])).tolist() == [True, False]


def garch(p, y):
    def step(v, e):
        return jnp.exp(p[1]) + 0.15 * e**2 + jax.nn.sigmoid(p[2]) * v, stats.norm.logpdf(
            e, 0, jnp.sqrt(v)
        )

    return jax.lax.scan(step, jnp.var(y - p[0]), y - p[0])[1]


def kalman(p, y):
    def step(state, y):
        level, total = state[0], state[1] + jnp.exp(p[1])
        gain = state[1] / total
        new = level + gain * (y - level) + p[0], state[1] * (1 - gain) + jnp.exp(p[2])
        return new, stats.norm.logpdf(y, level, jnp.sqrt(total))

    return jax.lax.scan(step, (y[0], 1.0), y[1:])[1]


def arma(p, y):
    errors = jax.lax.scan(lambda e, u: (u - p[2] * e,) * 2, 0.0, y[1:] - p[0] - p[1] * y[:-1])[1]
    return -(errors**2) / 2


def rare_events(p, y):
    def step(state, y):
        memory, t = state
        chance = jax.nn.sigmoid(p[0] + p[1] * memory + p[2] * jnp.sin(t))
        return (0.7 * memory + y, t + 1), stats.bernoulli.logpmf(y, chance)

    return jax.lax.scan(step, (0.0, 0.0), y)[1]


def volatile(rng):
    y, v = np.zeros(500), 1.0
    for t in range(500):
        y[t] = v**0.5 * rng.standard_t(6) * 0.82
        v = 0.1 + 0.15 * y[t] ** 2 + 0.75 * v
    return y


SERIES = {
    "GARCH": (garch, volatile),
    "Kalman": (kalman, lambda rng: 0.5 * rng.normal(size=n).cumsum() + rng.normal(size=n)),
    "ARMA": (arma, lambda rng: np.convolve(rng.normal(size=n), [1, 0.9, 0.4, 0.2], "valid")),
    "rare events": (
        rare_events,
        lambda rng: np.repeat(rng.random(600) < 0.02, rng.integers(1, 3, 600))[:600],
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SERIES)
def test_a_time_series_keeps_its_robust_covariances_and_its_weights(name):
    terms, draw = SERIES[name]
    jacobian = jax.jit(jax.jacfwd(terms))
    for rng in map(np.random.default_rng, range(8)):
        y = draw(rng)
        result = fj.fit(fj.joint(terms), np.zeros(3), y)
        S, V = jacobian(result.params, y * 1.0), result.covariance()
        close(result.with_cov("sandwich").covariance(), V @ S.T @ S @ V, 1e-7)
        for cov in fj.hac(4), fj.cluster(np.arange(len(S)) // 10):
            result.with_cov(cov)
        weights = (np.arange(len(S)) > 10) * rng.uniform(0.8, 1, len(S))
        weighted = fj.fit(fj.joint(terms), result.params, y, weights=weights)
        assert abs(weights @ jacobian(weighted.params, y * 1.0)).max() < 1e-6


@pytest.mark.thorough
def test_a_cox_model_for_one_row_that_closes_over_the_others():
    times, z = SORTED["t"], SORTED["z"]

    def by_times(b, d, x):
        return d * (b * x["z"] - jnp.log(jnp.sum((times >= x["t"]) * jnp.exp(b * z))))

    def by_index(b, d, i):
        return d * (b * z - jnp.log(after(jnp.exp(b * z))))[i]

    for model, x in (by_times, SORTED), (by_index, np.arange(n)):
        fit = fj.fit(model, 0.0, SORTED["d"], x)
        close(fit.stderr(), fj.fit(fj.joint(usual), 0.0, SORTED["d"], SORTED).stderr(), 1e-6)
        for cov in "sandwich", fj.cluster(SITES):
            with pytest.raises(fj.InferenceError, match="no robust covariance"):
                fit.with_cov(cov)
        with pytest.raises(fj.ModelError, match="Pass the weights in x"):
            fj.fit(model, 0.0, SORTED["d"], x, weights=WEIGHTS)


@pytest.mark.thorough
def test_rows_that_share_a_smeared_template_keep_their_sandwich_and_weights(rng):
    bins = np.arange(n)
    smear, templates = np.exp(-((bins - bins[:, None]) ** 2) / 900), rng.uniform(size=(n, 2))
    y = rng.poisson(smear @ templates @ [1, 2])
    options = {"weights": WEIGHTS, "cov": "sandwich"}

    def closed(b, y, i):
        return stats.poisson.logpmf(y, (smear @ (templates @ b))[i])

    def plain(b, y, x):
        return stats.poisson.logpmf(y, x @ b)

    want = fj.fit(plain, np.ones(2), y, smear @ templates, **options)
    close(fj.fit(closed, np.ones(2), y, bins, **options).stderr(), want.stderr(), 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("total", [lambda r: stats.norm.logpdf(r).sum(), lambda r: -(r @ r) / 2])
def test_a_likelihood_ratio_of_totals_over_different_rows(total, rng):
    y = rng.normal(size=n)

    def autoregression(lags, first):
        X = np.column_stack([y[first - lag : n - lag] for lag in range(1, lags + 1)])
        fit = fj.fit(fj.joint(lambda b, y: total(y[first:] - X @ b)), np.zeros(lags), y)
        return fit, np.linalg.lstsq(X, y[first:])[1][0]

    (full, least), (restricted, more) = autoregression(2, 2), autoregression(1, 2)
    close(fj.lr_test(full, restricted).statistic, more - least, 1e-6)
    with pytest.raises(fj.InferenceError, match="different numbers of observations"):
        fj.lr_test(full, autoregression(1, 1)[0])
