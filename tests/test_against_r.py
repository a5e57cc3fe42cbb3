"""One comparison with R of each kind, on seeded data, with R's numbers written in.

They come from R 4.5.3 with lmtest 0.9-40, MASS 7.3-66, nnet 7.3-21, sandwich 3.1-3 and survival
3.8-12. After `D.to_csv("d.csv", index=False)`, the calls in the comments follow these:

    d <- read.csv("d.csv")
    se <- function(V) sqrt(diag(V))
    tight <- list(epsilon = 1e-15, maxit = 100)
    m <- glm(y ~ a + b, binomial, d, control = tight)
    m0 <- glm(y ~ 1, binomial, d, control = tight)
    mw <- glm(y ~ a + b, binomial, d, weights = w, control = tight)
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from oracle import logit

import fisherjax as fj


def sample(n=120):
    """`RandomState` is frozen, so every version of NumPy gives the rows that R saw."""
    rng = np.random.RandomState(0)
    a, b = rng.normal(size=(2, n)).round(2)
    eta = 0.3 + 0.8 * a - 0.2 * b
    time, end = np.exp(eta) * rng.weibull(1.5, n), rng.uniform(0.5, 6, n)
    columns = {
        "a": a,
        "b": b,
        "y": (eta + rng.logistic(size=n) > 0).astype(int),
        "z": eta + rng.standard_t(5, n),
        "count": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
        "rank": np.digitize(eta + rng.logistic(size=n), [-0.5, 1]),
        "time": np.minimum(time, end),
        "seen": (time < end).astype(int),
        "firm": rng.randint(15, size=n),
        "year": rng.randint(12, size=n),
        "w": rng.randint(1, 5, n),
    }
    return pd.DataFrame(columns).sort_values("time", ignore_index=True)


D = sample()
X = np.column_stack([np.ones(len(D)), D["a"], D["b"]])
LOGIT = fj.Model(logit, fj.support.binary)
ESTIMATES = [0.2032328158, 0.6114881068, -0.427153743]  # coef(m)
NULL = {"theta[1]": 0, "theta[2]": 0}


def same(got, want, rtol=1e-7):
    np.testing.assert_allclose(got, want, rtol)


def fitted(**options):
    return fj.fit(LOGIT, np.zeros(3), D["y"], X, **options)


@pytest.fixture(scope="module")
def full():
    return fitted()


def test_the_data_are_those_that_r_saw():
    # colSums(d)
    same(D.sum(), [15.91, -4.41, 68, 19.88535215, 233, 132, 140.8894588, 99, 860, 682, 293])


def test_information_and_scores():
    want = [  # solve(vcov(m))
        [26.4451828, 1.365987384, -0.3643481713],
        [1.365987384, 26.20308932, 5.377018252],
        [-0.3643481713, 5.377018252, 22.69077416],
    ]
    same(fj.observed(LOGIT, ESTIMATES, D["y"], X).matrix, want)
    same(fj.expected(LOGIT, ESTIMATES, X).matrix, want)
    want = [  # estfun(m)[1:2, ]
        [-0.2872084869, 0.08903463095, -0.6203703318],
        [-0.3941090592, 0.1576436237, -0.3586392439],
    ]
    same(fj.scores(LOGIT, ESTIMATES, D["y"], X)[:2], want)


def test_estimates_and_criteria(full):
    same(full.params, ESTIMATES)
    # c(logLik(m), AIC(m), BIC(m))
    same([full.loglik, full.aic, full.bic], [-75.68236913, 157.3647383, 165.7272135])


COVARIANCES = {
    # se(vcov(m))
    "observed": ("observed", [0.1947918503, 0.2006062508, 0.2153072172]),
    # se(vcovOPG(m))
    "empirical": ("empirical", [0.1987887235, 0.2044482064, 0.2296543923]),
    # se(sandwich(m))
    "sandwich": ("sandwich", [0.1929778639, 0.1987654015, 0.20255462]),
    # se(vcovCL(m, ~firm, type = "HC0"))
    "one way": (fj.cluster(D["firm"]), [0.1382333559, 0.185531385, 0.2402149708]),
    # se(vcovCL(m, ~firm + year, type = "HC0", multi0 = FALSE))
    "two ways": (fj.cluster(D["firm"], D["year"]), [0.1305459445, 0.1608993517, 0.2384430574]),
    # se(NeweyWest(m, 4, prewhite = FALSE))
    "HAC": (fj.hac(4), [0.2101199773, 0.2189863826, 0.1839164936]),
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_errors(name, full):
    cov, want = COVARIANCES[name]
    same(full.with_cov(cov).stderr(), want)


@pytest.mark.parametrize(
    ("kind", "errors"),
    [
        ("weights", [0.125274658, 0.1298721712, 0.1369468789]),  # se(vcov(mw))
        ("sampling_weights", [0.2143934753, 0.2207731305, 0.2249941012]),  # se(sandwich(mw))
    ],
    ids=["frequency", "sampling"],
)
def test_weights(kind, errors):
    result = fitted(**{kind: D["w"]})
    same(result.params, [0.1483140198, 0.6305107619, -0.4185425519])  # coef(mw)
    same(result.stderr(), errors)


def test_intervals(full):
    same(full.confint(names="theta[1]"), [[0.2183070801, 1.004669134]])  # confint.default(m, "a")
    profile = full.confint(method="profile", names="theta[1]")
    same(profile, [[0.2324624261, 1.024059919]], 1e-4)  # confint(m, "a"), which interpolates
    # held <- function(t) glm(y ~ b + offset(t * a), binomial, d, control = tight)
    # gap <- function(t) deviance(held(t)) - deviance(m) - qchisq(0.95, 1)
    # uniroot(gap, c(-1, coef(m)[2]), tol = 1e-13), and likewise in c(coef(m)[2], 3)
    same(profile, [[0.2324551132, 1.024058758]])


def test_the_three_tests(full):
    def check(test, statistic, pvalue):
        same([test.statistic, test.df, test.pvalue], [statistic, 2, pvalue])

    restricted = fitted(fixed=NULL)
    # waldtest(m, m0, test = "Chisq"), and then with vcov = sandwich
    check(fj.wald_test(full, NULL), 11.09188638, 0.003903259954)
    check(fj.wald_test(full.with_cov("sandwich"), NULL), 11.72124168, 0.002849474064)
    check(fj.lr_test(full, restricted), 12.85088537, 0.001619816052)  # lrtest(m, m0)
    check(fj.score_test(restricted), 12.21826369, 0.002222479431)  # anova(m0, m, test = "Rao")


def test_the_information_test(full):
    # p <- fitted(m)
    # Z <- ((d$y - p)^2 - p * (1 - p)) * with(d, cbind(1, a, b, a^2, a * b, b^2))
    # sum(fitted(lm(rep(1, 120) ~ 0 + estfun(m) + Z)))
    test = fj.information_test(full)
    same([test.statistic, test.df], [11.73375826, 6])


def cloglog(t, y, x):
    rate = jnp.exp(x @ t)
    return y * jnp.log(-jnp.expm1(-rate)) - (1 - y) * rate


def tobit(t, y, x):
    mu, sigma = x @ t[:3], jnp.exp(t[3])
    return jnp.where(y > 0, stats.norm.logpdf(y, mu, sigma), stats.norm.logcdf(0, mu, sigma))


def weibull(t, y, x):
    z = (jnp.log(y["time"]) - x @ t[:3]) / jnp.exp(t[3])
    return y["seen"] * (z - t[3] - jnp.log(y["time"])) - jnp.exp(z)


def ordered_logit(t, y, x):
    below = jax.nn.sigmoid(jnp.hstack([-jnp.inf, t[2:], jnp.inf]) - x[1:] @ t[:2])
    return jnp.log(below[y + 1] - below[y])


class Family(NamedTuple):
    """With `coef(k)` and then any `log(k$scale)` or `k$zeta`, `se(vcov(k))`, and `logLik(k)`."""

    model: Any
    y: Any
    estimates: list[float]
    errors: list[float]
    loglik: float
    cov: str = "observed"
    start: Any = 0.0
    rtol: float = 1e-7


BY_BFGS = 1e-6  # R stops on the value there, up to 1e-8 short of the maximum
FAMILIES = {
    # k <- glm(y ~ a + b, binomial("cloglog"), d, control = tight)
    "cloglog": Family(
        fj.Model(cloglog, fj.support.binary),
        D["y"],
        [-0.2526617117, 0.363955963, -0.2629105468],
        [0.1343049762, 0.1259716841, 0.1419765479],
        -76.23965581,
        cov="expected",
    ),
    # k <- glm(count ~ a + b, poisson, d, control = tight)
    "Poisson": Family(
        lambda t, y, x: stats.poisson.logpmf(y, jnp.exp(x @ t)),
        D["count"],
        [0.2916051624, 0.7016205603, -0.2324533572],
        [0.08858837388, 0.06829229159, 0.07219031133],
        -242.7610322,
    ),
    # k <- survreg(Surv(z) ~ a + b, d, dist = "gaussian", rel.tolerance = 1e-13)
    "normal": Family(
        fj.gaussian(lambda t, x: x @ t[:3], lambda t, x: jnp.exp(t[3])),
        D["z"],
        [0.05818073372, 0.7439054933, -0.2422058282, 0.343943403],
        [0.1299820263, 0.1240999105, 0.1379497876, 0.06454972244],
        -211.5458323,
        cov="expected",
    ),
    # k <- survreg(Surv(z) ~ a + b, d, dist = "t", parms = 5, rel.tolerance = 1e-13)
    "Student": Family(
        lambda t, y, x: stats.t.logpdf(y, 5, x @ t[:3], jnp.exp(t[3])),
        D["z"],
        [0.1086285038, 0.7143515247, -0.09262581753, 0.04492231354],
        [0.1108338806, 0.1015365302, 0.11776622, 0.08360176471],
        -203.353828,
    ),
    # k <- survreg(Surv(pmax(z, 0), z > 0, type = "left") ~ a + b, d, dist = "gaussian",
    #              rel.tolerance = 1e-13)
    "tobit": Family(
        tobit,
        D["z"].clip(0),
        [-0.04685709424, 0.8264677506, -0.2537461142, 0.3420326597],
        [0.1686470473, 0.1519455731, 0.1556133619, 0.09519025371],
        -146.2857677,
    ),
    # k <- survreg(Surv(time, seen) ~ a + b, d, rel.tolerance = 1e-13)
    "censored Weibull": Family(
        weibull,
        D[["time", "seen"]],
        [0.1978073244, 0.6168831742, -0.2551355012, -0.4488171965],
        [0.06565950303, 0.06776233737, 0.07437503074, 0.07806617913],
        -94.88856568,
    ),
    # k <- polr(factor(rank) ~ a + b, d, Hess = TRUE,
    #           control = list(reltol = 1e-16, ndeps = rep(1e-5, 4)))
    "ordered logit": Family(
        ordered_logit,
        D["rank"],
        [0.5807047807, -0.02410187448, -0.9861058954, 0.6237517346],
        [0.1698555703, 0.1838629066, 0.2115583442, 0.1983566728],
        -124.5862393,
        start=[0, 0, -1, 1],
        rtol=BY_BFGS,
    ),
    # k <- multinom(rank ~ a + b, d, Hess = TRUE, reltol = 1e-16)
    "multinomial": Family(
        lambda t, y, x: jax.nn.log_softmax(jnp.append(0, t.reshape(2, 3) @ x))[y],
        D["rank"],
        [0.2860923129, 0.2934643891, 0.268252938, 0.2071624824, 0.8283875299, -0.01322966932],
        [0.2400824715, 0.2427770421, 0.2527860627, 0.2508522288, 0.252719828, 0.2649854804],
        -123.3536216,
        rtol=BY_BFGS,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name):
    case = FAMILIES[name]
    result = fj.fit(case.model, np.zeros(len(case.estimates)) + case.start, case.y, X, cov=case.cov)
    same(result.params, case.estimates, case.rtol)
    same(result.stderr(), case.errors, case.rtol)
    same(result.loglik, case.loglik, 1e-9)


def test_a_cox_model():
    @fj.joint
    def cox(beta, seen, x):  # the rows are in order of time, without ties
        risk = jnp.exp(x @ beta)
        total = jnp.cumsum(risk[::-1])[::-1]
        return seen * (jnp.log(risk / total) + 1) - risk * jnp.cumsum(seen / total)

    # k <- coxph(Surv(time, seen) ~ a + b, d, cluster = firm, ties = "breslow", eps = 1e-11)
    result = fj.fit(cox, np.zeros(2), D["seen"], X[:, 1:])
    same(result.params, [-0.9305189585, 0.4050717661])  # coef(k)
    same(result.stderr(), [0.1230895411, 0.1205724033])  # se(k$naive.var)
    clustered = result.with_cov(fj.cluster(D["firm"])).stderr()
    # se(vcov(k)), which has no factor G / (G - 1)
    same(clustered * np.sqrt(14 / 15), [0.08867136286, 0.08726048753])
