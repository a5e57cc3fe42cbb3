"""Priors, marginals, transforms, plans and biases, against dense algebra and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from oracle import alike, by_differences, close

import fisherjax as fj

NAMES = list("abcde")


def random(seed, rank=8):
    """In units that differ by up to 1e24."""
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-12, 12, 5)
    J = rng.normal(size=(rank, 5))
    return fj.Fisher((J * units).T @ (J * units), NAMES, rng.uniform(1, 2, 5) / units), J, units


def errors(F):
    return np.diag(F.covariance()) ** 0.5


def line(*x):
    model = fj.gaussian(lambda p, x: p["slope"] * x + p["intercept"], 0.1)
    return fj.expected(model, {"intercept": 2.0, "slope": 1.0}, np.array(x))


@pytest.mark.parametrize("seed", range(10))
def test_marginalising_keeps_the_errors_and_fixing_takes_a_block(seed):
    F, J, units = random(seed)
    C, kept = np.linalg.inv(J.T @ J) / np.outer(units, units), np.ix_([3, 0], [3, 0])
    alike(F.marginal(["d", "a"]).covariance(), C[kept], 1e-11)
    alike(F.transform(lambda t: t[np.array([3, 0])]).covariance(), C[kept], 1e-11)
    close(F.figure_of_merit(["d", "a"]), np.linalg.det(C[kept]) ** -0.5)
    assert (F.fix(["a", "e"]).matrix == F.matrix[1:4, 1:4]).all()
    assert F.fix(["a", "e"]).params == dict(zip("bcd", F.params[1:4], strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_sums_commute_and_a_transform_cancels_with_its_inverse(seed):
    F = random(seed)[0]
    G, H = F.marginal(["e", "b"]), F.fix("c").rename({"a": "z"})
    alike((G + H).marginal(H.names), (H + G).matrix, 1e-11)
    there = F.transform(lambda t: jnp.cumsum(jnp.log(t)))
    alike(there.transform(lambda u: jnp.exp(jnp.diff(u, prepend=0))), F.matrix, 1e-9)


@pytest.mark.quick("6")
@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
@pytest.mark.parametrize("seed", range(20))
def test_a_singular_matrix_gains_no_information_from_rounding(seed):
    F, J, units = random(seed, rank=3)
    assert (F.marginal(["a", "c"]).matrix == 0).all()
    three = F.marginal(["a", "b", "c"])
    assert len(three.degeneracies()) == 2
    prior = {"a": 1 / units[0], "b": 2 / units[1]}
    close(errors(three.with_prior(prior))[2], errors(F.with_prior(prior))[2], 1e-7)
    mixed = F.transform(lambda t: jnp.stack([(J[0] * units) @ t, t[0], (J[1] * units) @ t]))
    np.testing.assert_allclose(mixed.stderr(), [1, np.inf, 1], rtol=1e-7)
    assert F.figure_of_merit(["a", "b"]) == 0


def test_a_singular_nuisance_block():
    J = np.array([[1.0, 1, 2, 0], [1, -1, -2, 0], [2, 1, 2, 0]])
    F = fj.Fisher(J.T @ J, list("abcd"))
    close(F.marginal("a").stderr()["a"], np.linalg.inv(J[:, :2].T @ J[:, :2])[0, 0] ** 0.5)


def test_one_point_does_not_fix_a_line():
    with pytest.warns(fj.SingularWarning):
        assert line(1.0).marginal("slope").stderr()["slope"] == np.inf
    close(errors(line(1.0).with_prior({"intercept": 0.05})), [0.05, 0.11180339887498948])
    close(
        line(0.0, 1.0).with_prior({"intercept": 0.1}).covariance(),
        [[0.005, -0.005], [-0.005, 0.015]],
    )
    close(line(1.0).transform(lambda p: p["slope"] + p["intercept"]).stderr(), 0.1)


def test_priors_land_on_their_names():
    F = fj.Fisher(np.zeros((4, 4)), ["z", "beta[1]", "beta[0]", "a"])
    G = F.with_prior({"a": 0.5, "beta": [1, 0.25], "z": np.inf})
    close(G.matrix, np.diag([0, 16, 1, 4]))
    C = np.array([[2, 0.5], [0.5, 1]])
    close((F + fj.Fisher.from_covariance(C, ["a", "z"])).marginal(["a", "z"]).covariance(), C)


def test_a_transform_sees_the_original_pytree():
    params = {"beta": np.array([2.0, 3.0]), "scale": 5.0}
    F = fj.Fisher(np.diag([1, 4, 16]), ["beta[0]", "beta[1]", "scale"], params)

    def product(p):
        return {"product": p["beta"].prod() * p["scale"]}

    G = F.fix("beta[0]").with_prior({"scale": 1 / 3}).transform(product)
    close([G.params["product"], G.stderr()["product"]], [30, np.hypot(10 / 2, 6 / 5)])
    with pytest.raises(fj.ParameterError, match="scale, which was marginalised"):
        F.marginal("beta").transform(product)
    assert F.rename({"beta": "b"}).at({"b": 0}).params == {"b[0]": 0, "b[1]": 0, "scale": 5}


def test_nuisance_parameters_of_one_name_do_not_meet():
    F, G = (fj.Fisher([[2, 1], [1, 1]], ["w", "b"], {"w": -1, "b": b}) for b in (1.0, 2.0))
    close((F.marginal("w") + G.marginal("w")).matrix, [[2]])
    close((F + G.at({"b": 1})).marginal("w").matrix, [[2]])
    with pytest.raises(fj.ParameterError, match="different values"):
        F + G


def chain(F, width):
    G = F.with_prior({"a": width}).fix("e").marginal(["b", "a", "c"])
    H = G.transform(lambda t: {"r": t[0] * t[4] / t[1], "s": t[2]})
    plans = G.power({"a": 1}), G.sample_size(null={"a": 0, "b": 0}), G.sample_size({"b": 0.1})
    return jnp.stack([H.figure_of_merit(), H.stderr()["r"], *plans], axis=-1)


@pytest.mark.thorough
def test_everything_is_differentiable_and_maps_over_a_batch(rng):
    def make(v):
        J = v[6:].reshape(6, 5)
        return fj.Fisher(J.T @ J, NAMES, v[:5])

    at = np.append(rng.uniform(1, 2, (3, 6)), rng.normal(size=(3, 30)), axis=1)
    close(
        jax.jit(jax.jacrev(lambda v: chain(make(v), v[5])))(at[0]).T,
        by_differences(lambda v: chain(make(v), v[5]), at[0], 1e-4),
        1e-7,
    )
    want = [chain(make(v), 0.5) for v in at]
    close(chain(jax.vmap(make)(at), 0.5), want)
    close(jax.vmap(lambda v: chain(make(v), 0.5))(at), want)


@pytest.mark.thorough
def test_the_gradient_of_a_singular_marginal(rng):
    def f(v):
        J = v.reshape(2, 3)
        return (
            fj.Fisher(J.T @ J, list("abc")).marginal(["a", "b"]).with_prior({"a": 1}).stderr()["b"]
        )

    at = rng.normal(size=6)
    close(jax.grad(f)(at), by_differences(f, at, 1e-5), 1e-6)


@pytest.mark.parametrize("alpha", [0.05, 5e-8])
@pytest.mark.parametrize("df", [1, 2, 5])
def test_power_is_the_noncentral_chi_squared(df, alpha):
    F, null = fj.Fisher(np.eye(5), NAMES, np.full(5, 0.3)), dict.fromkeys(NAMES[:df], 0)
    n = F.sample_size(null=null, power=0.9, alpha=alpha)
    close(scipy.stats.ncx2.sf(scipy.stats.chi2.isf(alpha, df), df, 0.09 * df * n), 0.9, 1e-7)
    close((n * F).power(null, alpha), 0.9)
    close(F.power(lambda t: t[:df] - 0.3, alpha), alpha, 1e-6)
    close(F.sample_size(stderr={"a": 0.1, "b": 0.05}), 400)


@pytest.mark.thorough
def test_a_planned_trial_has_its_power(rng):
    model = fj.Model(
        lambda b, y, arm: stats.poisson.logpmf(y, jnp.exp(b[0] + b[1] * arm)), fj.support.counts
    )
    truth = np.array([0.5, 0.2])
    pairs = int(np.ceil(fj.expected(model, truth, [0, 1]).sample_size(null={"theta[1]": 0})))
    a, b = rng.poisson(pairs * np.exp([0.5, 0.7]), (100_000, 2)).T
    assert np.mean(abs(np.log(b / a)) / (1 / a + 1 / b) ** 0.5 > 1.96) == pytest.approx(
        0.8, abs=0.01
    )


@pytest.mark.thorough
def test_the_bias_of_a_line_through_a_parabola():
    x, params = np.linspace(0, 2, 9), np.array([1.0, 2.0, 0.5])
    model = fj.gaussian(lambda t, x: t[0] + t[1] * x, lambda t, x: t[2])
    X = np.column_stack([x**0, x])

    def shift(c, truth=fj.gaussian):
        return fj.bias(model, params, x, truth(lambda t, x: t[0] + t[1] * x + c * x**2, 0.6))

    def by_density(mean, sigma):
        return fj.Model(lambda t, y, x: stats.norm.logpdf(y, mean(t, x), sigma), fj.support.real)

    slope = np.linalg.lstsq(X, x**2)[0]
    want = [*(0.1 * slope), (0.36 + np.mean(0.01 * x**4) - 0.25) / (2 * 0.5)]
    for truth in (fj.gaussian, by_density):
        close(shift(0.1, truth), want, 1e-8)
        close(jax.jacrev(shift)(0.1, truth)[:2], slope, 1e-7)


@pytest.mark.thorough
def test_the_bias_of_a_background_with_a_prior():
    model = fj.Model(lambda p, y, t: stats.poisson.logpmf(y, p["rate"] * t), fj.support.counts)

    def truth(p, y, t):
        return stats.poisson.logpmf(y, p["rate"] * t + 0.3)

    t, prior = np.array([1.0, 4.0]), fj.Fisher([[2.5]], ["rate"])
    close(fj.bias(model, {"rate": 2.0}, t, truth)["rate"], 0.6 / 5, 1e-8)
    close(fj.bias(model, {"rate": 2.0}, t, truth, prior=prior)["rate"], 0.3 / 5, 1e-8)
    heavy = fj.Model(lambda m, y: stats.cauchy.logpdf(y, m), fj.support.real)
    with pytest.raises(fj.RegularityError, match="no mean under truth"):
        fj.bias(fj.gaussian(lambda m: m, 1), 0.0, None, heavy)


F = fj.Fisher([[2, 1], [1, 2]], ["w0", "wa"], [1.0, 2.0])
MISTAKES = {
    "Did you mean w0": lambda: F.with_prior({"w_0": 1}),
    "use .fix": lambda: F.with_prior({"w0": 0}),
    "list of names": lambda: F.fix({"w0": 3}),
    "leave no parameter": lambda: F.fix(["w0", "wa"]),
    "Several parameters are named": lambda: F.rename({"w0": "wa"}),
    "not independent": lambda: F.transform(lambda t: [t.sum(), 2 * t.sum()]),
    "Transform to fewer": lambda: F.transform(lambda t: [t[0], t[1], t.prod()]),
    "no values to transform": lambda: fj.Fisher([[1]], ["a"]).transform(jnp.exp),
    "no value to test": lambda: fj.Fisher([[1]], ["a"]).power({"a": 0}),
    "one goal": lambda: F.sample_size(),
    "between alpha and 1": lambda: F.sample_size(null={"w0": 0}, power=80),
    "No sample size": lambda: line(1.0).power({"slope": 0}),
    "not positive definite": lambda: fj.Fisher.from_covariance(np.ones((2, 2)), ["a", "b"]),
    "indefinite": lambda: fj.Fisher([[1, 1], [1, 0]], ["a", "b"]).marginal("a"),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_mistake_names_its_remedy(remedy):
    with pytest.raises(fj.FisherError, match=remedy):
        MISTAKES[remedy]()


def test_values_given_as_an_array_follow_a_new_order():
    assert F.marginal(["wa", "w0"]).params == {"wa": 2, "w0": 1}
    total = fj.Fisher([[1]], ["wa"]) + F
    close(total.at(total.params).marginal("wa").params["wa"], 2)


def test_a_missing_value_cannot_choose_a_branch():
    for G in (
        fj.Fisher(np.eye(2), ["w0", "wa"], {"w0": 1}),
        F.fix("wa") + F.at({"wa": 3}).fix("wa"),
    ):
        close(G.transform(lambda p: 2 * p["w0"]).params, 2)
        with pytest.raises(fj.ParameterError, match="wa, which has no value"):
            G.transform(lambda p: jnp.where(p["wa"] > 1, 2, 1) * p["w0"])


@pytest.mark.parametrize("seed", [7, 50])
def test_an_ill_conditioned_singular_marginal(seed):
    Q = np.linalg.qr(np.random.default_rng(seed).normal(size=(5, 5)))[0]
    X = Q[:, :4] * np.geomspace(1, 1e-5, 4)
    with pytest.warns(fj.SingularWarning):
        assert np.isinf(errors(fj.Fisher(X @ X.T, NAMES).marginal(["a", "b"]))).all()


def survey(rng, trend, own=0):
    """A matrix that knows c, a + 2 b and, if `own`, b. Also its exact marginal on the three."""
    z, y, x = rng.normal(size=(3, 21))
    Z = np.vander(np.linspace(-1, 1, 21), 3)
    size = trend[1] / 5**own  # at the full size, a third direction is below the rank tolerance
    A = np.column_stack([z, 2 * z + own * x, y]) + size * Z @ rng.normal(size=(3, 3))
    left = A - Z @ np.linalg.lstsq(Z, A)[0]
    X = np.column_stack([A, np.vander(trend[0] + np.linspace(-10, 10, 21), 3)])
    return fj.Fisher(X.T @ X, list("abcdef"), dict.fromkeys("abcdef", 1.0)), left.T @ left


REDUCTIONS = {
    "marginal": lambda F: F.marginal(["a", "b", "c"]),
    "transform": lambda F: F.transform(lambda t: {name: t[name] for name in "abc"}),
    "twice": lambda F: F.marginal(["a", "b", "c", "f"]).marginal(["a", "b", "c"]),
}
TRENDS = {"calendar years": (2010, 5), "large": (0, 1e4)}


@pytest.mark.quick("twice-calendar years")
@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
@pytest.mark.parametrize("trend", TRENDS)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_singular_marginals_add_up_to_what_they_know(name, trend, rng):
    for _ in range(10):
        (F, S), (G, T), (H, U) = (survey(rng, TRENDS[trend], own) for own in (0, 0, 1))
        F, G, H = map(REDUCTIONS[name], (F, G, H))
        for total in F + G, 100 * F + G.with_prior({"c": 1}), (F + G).fix("c"):
            assert np.isinf(errors(total)[:2]).all()
        close(errors(F + G)[2], np.linalg.inv((S + T)[1:, 1:])[1, 1] ** 0.5, 1e-4)
        known = np.linalg.inv(S[1:, 1:]).diagonal() ** 0.5
        close(F.transform(lambda t: t["a"] / 2 + t["b"]).stderr(), known[0], 1e-4)
        close(F.marginal("c").stderr()["c"], known[1], 1e-4)
        close(H.covariance(), np.linalg.inv(U), 1e-4)
        close((F + H).covariance(), np.linalg.inv(S + U), 1e-4)
        wide = np.linalg.inv(S + np.diag([1e-2, 0, 0]))
        close(F.with_prior({"a": 10}).covariance(), wide, 1e-4)


@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
@pytest.mark.parametrize("trend", [(2010, 100), (0, 1e6)])
def test_singular_marginals_stay_singular_at_the_rank_tolerance(trend, rng):
    for _ in range(40):
        F, G = (survey(rng, trend)[0].marginal(["a", "b"]) for _ in range(2))
        assert np.isinf(errors(F + G)).all()


@pytest.mark.thorough
def test_singular_marginals_add_up_under_jit(rng):
    @jax.jit
    def add(both):
        both = REDUCTIONS["marginal"](both)
        return sum(jax.tree.map(lambda leaf, i=i: leaf[i], both) for i in (0, 1)).stderr()

    for trend in 5 * list(TRENDS.values()):
        (F, S), (G, T) = survey(rng, trend), survey(rng, trend)
        found = add(jax.tree.map(lambda *leaves: np.stack(leaves), F, G))
        assert found["a"] == found["b"] == np.inf
        close(found["c"], np.linalg.inv((S + T)[1:, 1:])[1, 1] ** 0.5, 1e-4)


@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
def test_saved_singular_marginals_stay_singular_in_a_sum(rng, tmp_path):
    def reloaded(trend):
        survey(rng, trend)[0].marginal(["a", "b"]).save(tmp_path / "survey.json")
        return fj.load(tmp_path / "survey.json")

    for trend in 5 * list(TRENDS.values()):
        assert (reloaded(trend) + reloaded(trend)).stderr()["a"] == np.inf


@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
def test_a_nuisance_that_is_lost_in_rounding_is_not_taken_as_known(rng):
    t = np.linspace(-10, 10, 21)
    X = np.column_stack([t**3 + rng.normal(size=21), np.vander(2010 + t, 4)])
    F = fj.Fisher(X.T @ X, NAMES, np.ones(5))
    assert F.stderr()[0] == F.marginal("a").stderr()["a"] == np.inf
    assert F.transform(lambda t: t[0]).stderr() == np.inf


LINEAR, FIRST = fj.gaussian(lambda p, x: x @ p, 1.0), "theta[0]"
RISING = np.array([[1.0, 0, 0], [2, 0, 0], [1, 1, 0]])  # the last row first informs theta[1]
REDUNDANT = np.array([[1.0, 1, 1], [2, -1, -1], [1, 3, 3]])


def by_weight(X, t):
    return fj.expected(LINEAR, np.zeros(3), X, weights=jnp.append(np.ones(2), t))


def by_multiple(X, t):
    first, last = (fj.expected(LINEAR, np.zeros(3), rows) for rows in (X[:2], X[2:]))
    return first + t * last


def by_array(X, t):
    matrix = X[:2].T @ X[:2] + t * jnp.outer(X[2], X[2])
    return fj.Fisher(matrix, [f"theta[{i}]" for i in range(3)], np.zeros(3))


def singular_and_regular(F):
    singular = F.stderr()[0], F.marginal(FIRST).matrix[0, 0], fj.design.c(lambda p: p[0])(F)
    regular = F.matrix[0, 0], F.with_prior({"theta": 1}).stderr()[0]
    return jnp.stack([*singular, F.figure_of_merit(), *regular])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::fisherjax.SingularWarning")
@pytest.mark.parametrize(
    ("make", "mode", "kept"),
    [
        (by_weight, jax.jacrev, [0.5]),
        (by_multiple, jax.jacrev, [0.5]),
        (by_array, jax.jacrev, []),
        (by_array, jax.jacfwd, [0.0, 0.5]),
    ],
)
def test_a_derivative_is_nan_where_the_rank_rises(make, mode, kept):
    def want(X, t):
        low, high = (singular_and_regular(by_array(X, t + h)) for h in (0, 1e-7))
        return (high - low) / 1e-7

    slopes = jax.jit(mode(lambda t, X: singular_and_regular(make(X, t))))
    assert np.isnan(slopes(0.0, RISING)[:4]).all()
    close(slopes(0.0, RISING)[4:], want(RISING, 0)[4:], 1e-5)
    for t in kept:
        close(slopes(t, REDUNDANT), want(REDUNDANT, t), 1e-5)


def test_only_the_weight_of_zero_loses_its_derivative():
    def error(w):
        F = fj.observed(LINEAR, np.zeros(3), np.ones(3), RISING, weights=w)
        return F.transform(lambda p: 2 * p[0]).stderr()

    slopes = jax.jit(jax.grad(error))(np.array([1.0, 1, 0]))
    np.testing.assert_allclose(slopes, np.array([-1, -4, np.nan]) / 5**1.5)
