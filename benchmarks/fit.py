"""Times a fit with its standard errors against iminuit, statsmodels and hand-written JAX."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
import statsmodels.api as sm
from jax.flatten_util import ravel_pytree
from statsmodels.base.model import GenericLikelihoodModel

import fisherjax as fj
from benchmarks import cases
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, ms, require_close, row


def problem(make, **sizes):
    """With every parameter starting at 0."""
    loglik, params, y, x = make(np.random.default_rng(0), **sizes)
    return loglik, jax.tree.map(np.zeros_like, params), y, x


def ours(loglik, start, y, x, **options):
    result = fj.fit(loglik, start, y, x, **options)
    return np.stack([np.hstack(jax.tree.leaves(v)) for v in (result.params, result.stderr())])


def tobit_terms(theta, y, X):
    mu, terms, seen = X @ theta[:-1], np.empty(len(y)), y > 0
    terms[seen] = -(((y - mu)[seen] / np.exp(theta[-1])) ** 2 + np.log(2 * np.pi)) / 2 - theta[-1]
    terms[~seen] = scipy.special.log_ndtr(-mu[~seen] / np.exp(theta[-1]))
    return terms


def with_iminuit(y, X):
    import iminuit  # which the other topics do without

    minuit = iminuit.Minuit(lambda theta: -tobit_terms(theta, y, X).sum(), np.zeros(X.shape[1] + 1))
    minuit.errordef = minuit.LIKELIHOOD
    minuit.migrad().hesse()
    return np.array([minuit.values, minuit.errors])


def with_generic_model(y, X):
    class Tobit(GenericLikelihoodModel):
        def loglikeobs(self, theta):
            return tobit_terms(theta, self.endog, self.exog)

    model = Tobit(y, X, extra_params_names=["log_sigma"])
    model.k_extra = 1
    result = model.fit(np.zeros(X.shape[1] + 1), method="bfgs", disp=False)
    return np.array([result.params, result.bse])


def with_logit(y, X):
    result = sm.Logit(y, X, check_rank=False).fit(disp=False)
    return np.array([result.params, result.bse])


def flat_loss(loglik, start):
    theta, unravel = ravel_pytree(start)
    return theta, lambda t, y, x: -jax.vmap(loglik, (None, 0, 0))(unravel(t), y, x).sum()


def by_hand(loglik, start, y, x):
    theta, loss = flat_loss(loglik, start)
    gradient, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))

    def mean(t):
        return tuple(np.asarray(v) / len(y) for v in gradient(t, y, x))

    def run():
        found = scipy.optimize.minimize(mean, theta, jac=True, method="BFGS").x
        return np.stack([found, np.diag(np.linalg.inv(hessian(found, y, x))) ** 0.5])

    return run


def first_call(make, sizes, fitting):
    """In a process of its own, with the backend started."""
    loglik, start, y, x = problem(make, **sizes)
    theta, loss = flat_loss(loglik, start)
    if fitting:
        return seconds(partial(ours, loglik, start, y, x))
    all_three = jax.jit(lambda *a: (jax.value_and_grad(loss)(*a), jax.hessian(loss)(*a)))
    return seconds(partial(all_three, theta, y, x))


def cold(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call, *arguments).result()


def side_by_side(work, own, peers, pause):
    found, times = own(), {}
    for name, peer in peers.items():
        require_close(found, peer(), 1e-2)  # as close as the peers get with their defaults
        slow = seconds(peer) > 0.5
        # NumPy's threads spin for a while after a product, and would slow whatever came next.
        times[name] = interleaved({"ours": own, "peer": peer}, 3 if slow else 9, max(pause, 0.2))
        row(work, name, *compared(**times[name]))
    return times


def compared(ours, peer):
    return ms(ours), ms(peer), f"{peer / ours:.2f}x"


def tobit(pause):
    sizes = {"n": 100_000, "k": 20}
    loglik, start, y, X = problem(cases.tobit, **sizes)
    arguments = loglik, start, *jax.device_put((y, X))
    peers = {
        "iminuit": partial(with_iminuit, y, X),
        "GenericLikelihoodModel": partial(with_generic_model, y, X),
        "jitted gradient, BFGS, hessian": by_hand(*arguments),
    }
    times = side_by_side("tobit 100k x 20", partial(ours, *arguments), peers, pause)
    first = cold(cases.tobit, sizes, True)
    row("the same, first call", "iminuit", *compared(first, times["iminuit"]["peer"]))


def logit(pause):
    loglik, start, y, X = problem(cases.logit, n=500_000, k=50)
    arguments = loglik, start, *jax.device_put((y, X))
    peers = {
        "Logit": partial(with_logit, y, X),
        "jitted gradient, BFGS, hessian": by_hand(*arguments),
    }
    side_by_side("logit 500k x 50", partial(ours, *arguments), peers, pause)


def many(pause):
    loglik, start, y, X = problem(cases.logit, n=2_000_000, k=4)
    y, X = y.reshape(10_000, 200), X.reshape(10_000, 200, 4)

    @jax.jit
    @jax.vmap
    def own(y, X):
        result = fj.fit(loglik, start, y, X)
        return jnp.stack([result.params, result.stderr()])

    peer = {"a loop over Logit": lambda: np.array(list(map(with_logit, y, X)))}
    side_by_side("10,000 logits 200 x 4", partial(own, *jax.device_put((y, X))), peer, pause)


def others(pause):
    for name, make, sizes in [
        ("location-scale 200k x 25", cases.location_scale, {"n": 200_000, "k": 25}),
        ("Poisson 50k x 5, 200 groups", cases.group_effects, {"n": 50_000, "k": 5, "groups": 200}),
        ("Huber 300k x 10", cases.huber, {"n": 300_000, "k": 10}),
        ("logit 1,000 x 10", cases.logit, {"n": 1000, "k": 10}),
    ]:
        loglik, start, *data = problem(make, **sizes)
        arguments = loglik, start, *jax.device_put(data)
        peer = {"jitted gradient, BFGS, hessian": by_hand(*arguments)}
        side_by_side(name, partial(ours, *arguments), peer, pause)


def first(pause):
    for name, make in [("logit", cases.logit), ("tobit", cases.tobit)]:
        times = [np.median([cold(make, {"n": 1000, "k": 10}, f) for _ in range(3)]) for f in (1, 0)]
        row(
            f"{name} 1,000 x 10, first call",
            "one jitted value, gradient, hessian",
            *compared(*times),
        )


def after_the_fit(n, groups):
    loglik, start, y, X = problem(cases.logit, n=n, k=10)
    model, data = fj.Model(loglik, fj.support.binary), jax.device_put((y, X))
    result = fj.fit(model, start, *data)
    firm, year = np.random.default_rng(1).permutation(n) % groups, np.arange(n) % 20
    covariances = {
        **{kind: kind for kind in ("expected", "empirical", "sandwich")},
        "cluster": fj.cluster(firm),
        "cluster, by text": fj.cluster(firm.astype(str).astype(object)),
        "cluster, two ways": fj.cluster(firm, year),
        "hac, 12 lags": fj.hac(12),
    }
    calls = {
        "fit": lambda: fj.fit(model, start, *data).stderr(),
        **{name: lambda c=c: result.with_cov(c).stderr() for name, c in covariances.items()},
        "10 profile intervals": partial(result.confint, method="profile", progress=False),
        "information test": lambda: fj.information_test(result).pvalue,
    }
    return {name: ms(min(seconds(f) for _ in range(3))) for name, f in calls.items()}


def run(only, pause):
    header("fit and standard errors", "work", "peer", "ours", "peer", "speed-up")
    for part in (tobit, logit, many, others, first):
        if only in part.__name__:
            part(pause)
    if only in "after":
        header("After a logit x 10", "", "1,000 rows, 50 clusters", "1M rows, 100,000 clusters")
        small, large = after_the_fit(1000, 50), after_the_fit(1_000_000, 100_000)
        for name in small:
            row(name, small[name], large[name])
