"""Records the results, compile counts and times of ordinary calls, to compare two checkouts.

    PYTHONPATH=old python benchmarks/record.py old.json
    PYTHONPATH=new python benchmarks/record.py new.json old.json

It uses public names only, so the same file serves both.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import fisherjax as fj

REPEATS = 9
RNG, KEY, N = np.random.default_rng(0), jax.random.key(0), 1000
X, GROUP, TIME = RNG.normal(size=(N, 3)), RNG.integers(0, 20, N), np.linspace(0.1, 4, 30)
BETA, DECAY = np.array([0.3, -0.2, 0.1]), np.array([2.0, 0.7])
COUNTS, REAL = RNG.poisson(np.exp(X @ BETA)), X @ BETA + RNG.standard_t(4, N)
SIGNAL = 2 * np.exp(-0.7 * TIME) + 0.1 * RNG.normal(size=30)
LARGE = RNG.integers(0, 2, 300_000), RNG.normal(size=(300_000, 3))


def logit(b, y, x):
    return y * (x @ b) - jnp.logaddexp(0, x @ b)


def huber(b, y, x):
    r = abs(y - x @ b)
    return -jnp.where(r < 1.3, r**2 / 2, 1.3 * r - 1.3**2 / 2)


def autoregression(p, y):
    return stats.norm.logpdf(y[1:], p[0] * y[:-1], jnp.exp(p[1]))


POISSON = fj.Model(lambda b, y, x: stats.poisson.logpmf(y, jnp.exp(x @ b)), fj.support.counts)
STUDENT = fj.Model(lambda b, y, x: stats.t.logpdf(y, 4, x @ b), fj.support.real)
SAMPLED = fj.Model(STUDENT.loglik, sample=lambda key, b, x: x @ b + jax.random.t(key, 4))
CURVE = fj.gaussian(lambda p, t: p[0] * jnp.exp(-p[1] * t), 0.1)
SHIFTED = fj.gaussian(lambda p, t: p[0] * jnp.exp(-p[1] * t) + 0.01, 0.1)
STREAM = fj.stream(lambda: [{"y": COUNTS[i::4], "x": X[i::4]} for i in range(4)])


def errors(*arguments, **options):
    result = fj.fit(*arguments, **options)
    return result.params, result.stderr()


def counts_fit(**options):
    return fj.fit(POISSON, 0 * BETA, COUNTS, X, **options)


def expected(beta):
    return fj.expected(POISSON, beta, X).matrix


jitted_fit = jax.jit(lambda y: errors(POISSON, 0 * BETA, y, X, cov=fj.hac(3)))
jitted_gradient = jax.jit(jax.grad(lambda t: fj.design.D(fj.expected(CURVE, DECAY, t))))

CALLS = {
    "scores": lambda: fj.scores(POISSON, BETA, COUNTS, X),
    "observed": lambda: fj.observed(POISSON, BETA, COUNTS, X).matrix,
    "observed, large": lambda: fj.observed(logit, BETA, *LARGE).matrix,
    "observed, kinks": lambda: fj.observed(huber, BETA, REAL, X).matrix,
    "observed, stream": lambda: fj.observed(POISSON, BETA, STREAM).matrix,
    "empirical, weights": lambda: fj.empirical(STUDENT, BETA, REAL, X, weights=GROUP % 3).matrix,
    "expected, counts": lambda: expected(BETA),
    "expected, real": lambda: fj.expected(STUDENT, BETA, X).matrix,
    "expected, gaussian": lambda: fj.expected(CURVE, DECAY, TIME).matrix,
    "expected, simulated": lambda: fj.expected(SAMPLED, BETA, X, key=KEY).matrix,
    "expected, jit of grad": lambda: jitted_gradient(TIME),
    "fit": lambda: errors(POISSON, 0 * BETA, COUNTS, X),
    "fit, large": lambda: errors(logit, 0 * BETA, *LARGE),
    "fit, gaussian": lambda: errors(CURVE, np.ones(2), SIGNAL, TIME),
    "fit, kinks": lambda: errors(huber, 0 * BETA, REAL, X, cov="sandwich"),
    "fit, joint": lambda: errors(fj.joint(autoregression), np.zeros(2), REAL, cov=fj.hac(2)),
    "fit, clusters": lambda: counts_fit(cov=fj.cluster(GROUP)).stderr(),
    "fit, expected": lambda: counts_fit(cov="expected").stderr(),
    "fit, stream": lambda: errors(POISSON, 0 * BETA, STREAM, cov=fj.hac(3)),
    "fit, jit": lambda: jitted_fit(COUNTS),
    "profile": lambda: counts_fit().confint(method="profile"),
    "score test": lambda: fj.score_test(counts_fit(fixed={"theta[2]": 0})).statistic,
    "design": lambda: fj.design.optimize(CURVE, DECAY, fj.design.box(0, 4)).value,
    "design, exact": lambda: fj.design.optimize(POISSON, BETA, X[:50], runs=6).value,
    "operator": lambda: fj.operator(POISSON, BETA, X) @ BETA,
    "kl": lambda: fj.geometry.kl(STUDENT, BETA, 2 * BETA, X[:20]),
    "kl, simulated": lambda: fj.geometry.kl(SAMPLED, BETA, 2 * BETA, X[:20], key=KEY),
    "jensen_shannon": lambda: fj.geometry.jensen_shannon(CURVE, DECAY, 1.1 * DECAY, TIME),
    "distance": lambda: fj.geometry.distance(CURVE, DECAY, 1.1 * DECAY, TIME),
    "bias": lambda: fj.bias(CURVE, DECAY, TIME, SHIFTED),
    "check": lambda: fj.check(POISSON, BETA, X[:20]).curvature,
    "linearity": lambda: fj.linearity(CURVE, DECAY, TIME, key=KEY).quantile,
    "calibrate": lambda: fj.calibrate(CURVE, DECAY, TIME, key=KEY, draws=50).stderr,
}


def measure(call):
    """Returns the numbers that `call` gives, and the cost of its first and its fastest run."""
    events, times = [], []

    def listen(name, seconds, **_):
        events.append(name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    jax.monitoring.unregister_event_duration_listener(listen)
    numbers = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)]).tolist()
    return {"numbers": numbers, "compiled": sum(events), "cold": times[0], "warm": min(times[1:])}


def compare(new, old):
    print(f"{'call':24}{'change':>8}{'compiled':>10}{'cold, s':>14}{'warm, ms':>16}")
    for name, b in new.items():
        a = old[name]
        change = np.abs(np.subtract(b["numbers"], a["numbers"])).max() / np.abs(a["numbers"]).max()
        print(
            f"{name:24}{change:8.0e}{a['compiled']:6}{b['compiled']:4}"
            f"{a['cold']:7.2f}{b['cold']:7.2f}{1e3 * a['warm']:8.1f}{1e3 * b['warm']:8.1f}"
        )


if __name__ == "__main__":
    found = {name: measure(call) for name, call in CALLS.items()}
    Path(sys.argv[1]).write_text(json.dumps(found))
    for other in sys.argv[2:]:
        compare(found, json.loads(Path(other).read_text()))
