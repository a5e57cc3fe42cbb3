"""Times fits whose likelihood is a `lax.scan`, against statsmodels, arch and hand-written JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy import stats
from jax.scipy.special import logsumexp

import fisherjax as fj
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, ms, require_close, row

STEPS = 50_000


def local_level(p, y):
    """In the variances of the noise and of the level."""

    def step(state, y):
        total = state[1] + p[0]
        gain, term = state[1] / total, stats.norm.logpdf(y, state[0], jnp.sqrt(total))
        return (state[0] + gain * (y - state[0]), state[1] * (1 - gain) + p[1]), term

    return jax.lax.scan(step, (0.0, 1e6), y)[1][1:]


def local_trend(p, y):
    """Likewise with a slope, written with matrices."""
    A, H, Q = jnp.array([[1.0, 1], [0, 1]]), jnp.array([[1.0, 0]]), jnp.diag(p[1:])

    def step(state, y):
        mean, P = state
        S, residual = H @ P @ H.T + p[0], y - H @ mean
        K = P @ H.T / S
        term = stats.norm.logpdf(residual[0], 0, jnp.sqrt(S[0, 0]))
        return (A @ (mean + K @ residual), A @ (P - K @ S @ K.T) @ A.T + Q), term

    return jax.lax.scan(step, (jnp.zeros(2), 1e6 * jnp.eye(2)), y)[1][2:]


def garch(p, y):
    """The scan gives only the variances."""
    mu, omega, alpha, beta = p
    residuals = y - mu
    _, variances = jax.lax.scan(
        lambda h, e: (omega + alpha * e**2 + beta * h, h), jnp.var(y), residuals
    )
    return stats.norm.logpdf(residuals, 0, jnp.sqrt(variances))


def hidden_markov(p, y):
    """Three normal states, by the forward algorithm in logs."""
    moves = jax.nn.log_softmax(jnp.column_stack([jnp.zeros(3), p[:6].reshape(3, 2)]))
    emissions = stats.norm.logpdf(y[:, None], p[6:9], jnp.exp(p[9:]))

    def step(belief, emission):
        joint = logsumexp(belief[:, None] + moves, axis=0) + emission
        return joint - logsumexp(joint), logsumexp(joint)

    return jax.lax.scan(step, jnp.log(jnp.ones(3) / 3), emissions)[1]


def kalman(loglik, kind, sizes, rng):
    import statsmodels.api as sm

    noise, level, slope = np.pad(sizes, (0, 3 - len(sizes)))[:, None] * rng.normal(size=(3, STEPS))
    y = noise + np.cumsum(level + np.cumsum(slope))

    def peer():
        result = sm.tsa.UnobservedComponents(y, kind).fit(disp=False, cov_type="approx")
        return np.stack([result.params, result.bse])

    return loglik, np.full(len(sizes), 0.5), y, peer


def volatility(rng):
    from arch import arch_model

    y, h = rng.normal(size=STEPS), 1.0
    for t in range(STEPS):
        y[t] *= h**0.5
        h = 0.05 + 0.1 * y[t] ** 2 + 0.85 * h

    def peer():
        result = arch_model(y).fit(disp="off", cov_type="classic")
        return np.stack([result.params, result.std_err])

    return garch, np.array([0, 0.1, 0.05, 0.8]), y, peer


def regimes(rng, steps=10_000):
    states = np.cumsum((rng.uniform(size=steps) < 0.2) * rng.integers(1, 3, steps)) % 3
    y = np.array([-2, 0, 3])[states] + np.array([1, 0.6, 1.3])[states] * rng.normal(size=steps)
    start = np.r_[np.zeros(6), -1, 0.5, 2, np.zeros(3)]

    def loss(p):
        return -hidden_markov(p, y).sum()

    gradient, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))

    def peer():
        def mean(p):
            return tuple(np.asarray(v) / steps for v in gradient(p))

        found = scipy.optimize.minimize(mean, start, jac=True, method="BFGS").x
        return np.stack([found, np.diag(np.linalg.inv(hessian(found))) ** 0.5])

    return hidden_markov, start, y, peer


CASES = {
    ("Kalman local level, 50,000 steps", "statsmodels"): partial(
        kalman, local_level, "llevel", [1, 0.3]
    ),
    ("Kalman local trend, with matrices", "statsmodels"): partial(
        kalman, local_trend, "lltrend", [1, 0.5, 0.1]
    ),
    ("GARCH(1, 1), 50,000 steps", "arch"): volatility,
    ("hidden Markov, 12 parameters, 10,000 steps", "jitted gradient, BFGS, hessian"): regimes,
}


def ours(loglik, start, y):
    result = fj.fit(fj.joint(loglik), start, y, progress=False)
    return np.stack([result.params, result.stderr()])


def run(only, pause):
    header("A fit with its errors", "work", "peer", "ours", "peer", "speed-up", "our first call s")
    for (name, other), make in CASES.items():
        if only in name:
            *arguments, peer = make(np.random.default_rng(0))
            calls = {"ours": partial(ours, *arguments), "peer": peer}
            first = seconds(calls["ours"])
            for got, want in zip(calls["ours"](), peer(), strict=True):
                require_close(got, want, 1e-2)  # as close as the peers get with their defaults
            own, theirs = interleaved(calls, 3, pause).values()
            row(name, other, ms(own), ms(theirs), f"{theirs / own:.1f}x", f"{first:.1f}")
