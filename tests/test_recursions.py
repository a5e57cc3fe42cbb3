"""A long scan is differentiated in segments, and gives what `jax.hessian` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import logsumexp
from oracle import close

import fisherjax as fj
from fisherjax.core.engine.cuts import steps
from fisherjax.core.engine.cuts.cut import cut_of
from fisherjax.core.engine.expansion import Slopes
from fisherjax.information.given import bind

Y = np.random.default_rng(0).normal(size=47)  # which no number of segments divides


@pytest.fixture(autouse=True)
def short_scans_too(monkeypatch):
    monkeypatch.setattr(steps, "_LONG", 20)


def garch(p, y):
    e = y - p[3]
    _, h = jax.lax.scan(lambda h, e: (p[0] + p[1] * e**2 + p[2] * h, h), p[0] / (1 - p[2]), e)
    return stats.norm.logpdf(e, 0, jnp.sqrt(h))


def kalman(p, y):
    A, H = jnp.array([[1, 1], [0, p[2]]]), jnp.array([[1.0, 0]])

    def step(state, y):
        mean, P = state
        S, r = H @ P @ H.T + p[0], y - H @ mean
        K = P @ H.T / S
        state = A @ (mean + K @ r), A @ (P - K @ S @ K.T) @ A.T + p[1] * jnp.eye(2)
        return state, stats.norm.logpdf(r[0], 0, jnp.sqrt(S[0, 0]))

    return jax.lax.scan(step, (p[3] * jnp.ones(2), jnp.eye(2)), y)[1][2:]


def markov(p, y):
    """The value is read from the last state alone."""
    moves = jax.nn.log_softmax(jnp.array([[0, p[0]], [p[1], 0]]))
    emissions = stats.norm.logpdf(y[:, None], p[2:4], jnp.exp(p[4:]))

    def step(belief, emission):
        return logsumexp(belief[:, None] + moves, axis=0) + emission, None

    return logsumexp(jax.lax.scan(step, jnp.log(jnp.array([0.3, 0.7])), emissions)[0])


def left_to_right(p, y):
    """A log-probability of -inf in the start and among the moves."""
    stay = jax.nn.log_sigmoid(jnp.array([p[0], -p[0]]))
    moves = jnp.array([[stay[0], stay[1]], [-jnp.inf, 0]])

    def step(belief, y):
        joint = logsumexp(belief[:, None] + moves, axis=0) + stats.norm.logpdf(y, p[1:3], p[3])
        return joint - logsumexp(joint), logsumexp(joint)

    return jax.lax.scan(step, jnp.array([0, -jnp.inf]), y)[1]


def backward(p, y):
    """With a counter and a lag in the state, and outputs that meet each other afterwards."""

    def step(state, y):
        i, lag, level = state
        level = p[0] * level + p[1] * jnp.sqrt(abs(lag)) + jnp.sin(p[2] * i)
        return (i + 1, y, level), (level, i % 2, jnp.stack([level, y]) ** 2)

    (_, _, last), (levels, odd, squares) = jax.lax.scan(step, (0, 0.0, p[3]), y, reverse=True)
    return -jnp.sum((y - jnp.cumsum(levels) / 9) ** 2 * (1 + odd)) - last**2 * squares.mean()


def counted(p, y):
    def step(i, state):
        mean = p[0] * state[0] + p[1] * jnp.asarray(y)[i - 1]
        return mean, state[1] + stats.t.logpdf(jnp.asarray(y)[i], 3 + p[2], mean, p[3])

    return jax.lax.fori_loop(1, len(y), step, (0.0, 0.0))[1]


def two_scans(p, y):
    _, e = jax.lax.scan(lambda e, y: (y - p[3] * e,) * 2, 0.0, y)
    return garch(p, e)


def with_gaps(p, y):
    """The terms that are left out have no finite derivative."""
    _, h = jax.lax.scan(lambda h, y: (p[0] + p[1] * y**2 + p[2] * h, h), 1.0, y)
    is_seen = y > -1
    return jnp.where(is_seen, stats.norm.logpdf(y, p[3], jnp.sqrt(h * is_seen)), 0)


def with_safe_gaps(p, y):
    _, h = jax.lax.scan(lambda h, y: (p[0] + p[1] * y**2 + p[2] * h, h), 1.0, y)
    return stats.norm.logpdf(y, p[3], jnp.sqrt(h)) * (y > -1)


def unselected(p, y):
    return jnp.where(p[0] > 1, garch(-p, y).sum(), -jnp.sum((p * y[:4]) ** 2))


@jax.custom_jvp
def sine(v):
    return jnp.sin(jax.lax.stop_gradient(v))


sine.defjvps(lambda change, _, v: jnp.cos(v) * change)


def with_a_rule(p, y):
    return sine(garch(p, y))


def special(p, y):
    z = garch(p, y) / 9
    return jax.nn.log_sigmoid(z) + stats.norm.logcdf(z) * jnp.sinc(z) + jax.nn.relu(z + 0.2) ** 3


PLAIN = {with_gaps: with_safe_gaps, unselected: lambda p, y: -jnp.sum((p * y[:4]) ** 2)}
MODELS = [
    garch,
    kalman,
    markov,
    left_to_right,
    backward,
    counted,
    two_scans,
    with_gaps,
    unselected,
    with_a_rule,
    special,
]
AT = np.array([0.3, 0.2, 0.6, 0.4, 0.1, -0.2])


@pytest.mark.quick("garch")
@pytest.mark.parametrize("loglik", MODELS)
def test_derivatives_in_segments(loglik):
    p, total = AT[: 6 if loglik is markov else 4], lambda p: PLAIN.get(loglik, loglik)(p, Y).sum()
    problem = bind(fj.joint(loglik), p, Y, None, None, None)
    assert steps.recursion_of(cut_of(problem.likelihood), True)
    close(fj.observed(fj.joint(loglik), p, Y).matrix, -jax.jit(jax.hessian(total))(p), 1e-11)
    close(problem.fold(Slopes(problem.likelihood, 1))[3:], -jax.jit(jax.grad(total))(p), 1e-11)


@pytest.mark.thorough
def test_weighted_terms_and_rows_of_series():
    w, p = np.arange(47.0) % 3, AT[:4]
    want = -jax.jit(jax.hessian(lambda p: w @ garch(p, Y)))(p)
    close(fj.observed(fj.joint(garch), p, Y, weights=w).matrix, want)
    panel = np.stack([Y, -2 * Y, Y[::-1]])
    want = -jax.jit(jax.hessian(lambda p: w[:3] @ jax.vmap(garch, (None, 0))(p, panel).sum(1)))(p)
    close(fj.observed(lambda p, y: garch(p, y).sum(), p, panel, weights=w[:3]).matrix, want)


@pytest.mark.thorough
def test_a_third_derivative_and_a_batch():
    def ours(p, y):
        return fj.observed(fj.joint(garch), p, y).matrix

    def plain(p, y):
        return -jax.hessian(lambda p: garch(p, y).sum())(p)

    for transform in (
        lambda f: jax.grad(lambda y: f(AT[:4] + y[0] / 9, y)[0, 1]),
        lambda f: lambda y: jax.vmap(f, (None, 0))(AT[:4], jnp.stack([y, 2 * y])),
    ):
        close(jax.jit(transform(ours))(Y), jax.jit(transform(plain))(Y))


@pytest.mark.thorough
def test_a_fit_that_approaches_by_gradients_ends_at_the_maximum(rng):
    X = rng.normal(size=(300, 7))

    def loglik(p, y, X):
        _, e = jax.lax.scan(lambda e, r: (r - p[0] * e,) * 2, 0.0, y - X @ p[1:])
        return -(e**2) / 2

    noise = rng.normal(size=301)
    y = X.sum(axis=1) + noise[1:] + noise[:-1] / 2
    result = fj.fit(fj.joint(loglik), np.zeros(8), y, X)
    H = jax.jit(jax.hessian(lambda p: -loglik(p, y, X).sum()))(result.params)
    slope = jax.jit(jax.grad(lambda p: loglik(p, y, X).sum()))(result.params)
    assert result._solution.objective.slopes and slope @ np.linalg.solve(H, slope) < 1e-18
    close(result.stderr(), np.diag(np.linalg.inv(H)) ** 0.5, 1e-7)


@pytest.mark.parametrize("f", [jnp.linalg.inv, jnp.linalg.cholesky, jnp.linalg.slogdet])
def test_a_step_that_calls_lapack_is_left_as_it_is(f):
    def loglik(p, y):
        def step(P, y):
            return P / 2 + p * jnp.eye(3), y * jax.tree.leaves(f(P))[-1].sum()

        return jax.lax.scan(step, jnp.eye(3), y)[1]

    problem = bind(fj.joint(loglik), 0.5, Y, None, None, None)
    assert not steps.recursion_of(cut_of(problem.likelihood), True)


@pytest.mark.thorough
@pytest.mark.parametrize("steps", [10, 47])
def test_a_state_that_cannot_be_reached_yet(steps):
    P, first = np.array([[0.9, 0.1, 0], [0.1, 0.8, 0.1], [0, 0.2, 0.8]]), np.array([1.0, 0, 0])

    def loglik(means, y, floor=0):
        moves, emissions = jnp.log(P + floor), stats.norm.logpdf(y[:, None], means)

        def step(belief, emission):
            return logsumexp(belief[:, None] + moves, axis=0) + emission, None

        return logsumexp(jax.lax.scan(step, jnp.log(first + floor), emissions)[0])

    want = -jax.jit(jax.hessian(loglik))(AT[:3], Y[:steps], 1e-100)
    close(fj.observed(fj.joint(loglik), AT[:3], Y[:steps]).matrix, want)


def test_a_scan_that_serves_all_rows_or_draws_is_left_as_it_is():
    def shared(p, y, t):
        return -((y - jax.lax.scan(lambda c, _: (c * p[0] + p[1], c), 1.0, length=2000)[1][t]) ** 2)

    def drawn(p, y):
        keys = jax.random.split(jax.random.key(0), 30)
        return y * jax.lax.scan(lambda c, k: (c * p[0] + jax.random.normal(k), c), p[1], keys)[0]

    for loglik, x, is_one_row in (shared, np.arange(47), False), (drawn, None, True):
        problem = bind(loglik, AT[:2], Y, x, None, None)
        assert not steps.recursion_of(cut_of(problem.likelihood), is_one_row)


def test_a_state_that_a_numpy_number_widens():
    def loglik(p, y):
        return jax.lax.scan(lambda c, y: (p * c + y * np.sqrt(2), c), y[0], y)[1]

    with pytest.raises(fj.ModelError, match="NumPy number"):
        fj.observed(fj.joint(loglik), 0.5, Y, dtype=np.float32)
