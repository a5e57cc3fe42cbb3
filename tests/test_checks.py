"""Cases that each turn on one clause of a check, where no other clause gives the same answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from oracle import close, dense

import fisherjax as fj


def test_a_weak_penalty_that_holds_the_estimate_on_its_kink():
    y = np.linspace(-1, 1, 100)
    result = fj.fit(lambda m, y: -((y - m) ** 2) / 2 - abs(m) / 100, 1.0, y + 0.002)
    assert abs(result.params) < 1e-7
    with pytest.raises(fj.DerivativeError, match="jumps"):
        result.stderr()


def test_jumps_of_both_signs_are_accepted():
    def loglik(m, y):
        return -((y[0] - m) ** 2) / 2 + 3 * y[1] * abs(y[0] - m)

    y = np.column_stack([np.linspace(-1, 1, 60), np.tile([1, 1, -1], 20)])
    close(fj.observed(loglik, 0.0, y).matrix, [[60]])


def test_the_kinks_of_a_total_are_looked_for_several_errors_away():
    model = fj.joint(lambda m, y: -abs(y - m).sum() - m**2 / 2)
    with pytest.raises(fj.DerivativeError, match="jumps"):
        fj.observed(model, 0.0, np.array([-1.3, -1.1, 1.1, 1.3]))


def test_a_parameter_that_cancels_out_in_all_rows_but_one(rng):
    def choice(b, y, x):
        return (x @ b)[y] - special.logsumexp(x @ b)

    x, y = rng.normal(size=(300, 3, 2)), rng.integers(0, 3, 300)
    x[:, :, 1] = x[:, :1, 1]
    x[7, 0, 1] += 1
    b = np.array([0.3, 0])
    close(fj.observed(choice, b, y, x).matrix, dense(choice, b, y, x)[1])


def test_a_wrong_derivative_in_a_row_of_weight_zero():
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda step, _, v: 2 * abs(v) * step)

    def information(weights):
        return fj.empirical(lambda m, y: square(y - m), 0.0, [1.0, -1, 2], weights=weights).matrix

    close(information([1, 0, 1]), [[20]])
    with pytest.raises(fj.DerivativeError, match=r"row 1\b"):
        information([1, 1, 1])


def test_a_limit_that_does_not_settle_is_refused():
    def loglik(k, t):
        return jnp.where(abs(k) < 1e-8, t, jnp.expm1(k * t) / k + k * abs(k) ** 0.25 / 100)

    with pytest.raises(fj.DerivativeError, match="narrow special case"):
        fj.scores(loglik, 0.0, [1.0, 2])


def test_a_special_case_whose_branches_share_a_root():
    def loglik(k, t):
        z = jnp.sqrt(abs(k)) * t
        return jnp.where(k > 1e-8, jnp.cosh(z), jnp.where(abs(k) <= 1e-8, 1 + 0 * z, jnp.cos(z)))

    close(fj.scores(loglik, 0.0, [1.0, 2]), [[0.5], [2]], 1e-6)


def test_a_row_of_weight_zero_is_not_blamed_for_another():
    with pytest.raises(fj.ModelError, match="not finite") as error:
        fj.observed(lambda m, y: m * jnp.log(y), 1.0, [1, np.nan, -1], weights=[1, 0, 1])
    assert error.value.rows.tolist() == [2]


def test_a_loss_that_levels_off_is_no_rounded_kink():
    def biweight(m, y):
        return jnp.where(abs(r := y - m) < 1, (1 - r**2) ** 3, 0) / 6 - 2

    r = np.array([-0.1, -0.05, 0.05, 0.1])
    close(fj.fit(biweight, 1.02, 1 + r).stderr(), ((1 - r**2) @ (1 - 5 * r**2)) ** -0.5, 1e-7)


def test_weights_do_not_follow_rows_that_the_function_sorts(rng):
    model = fj.joint(lambda m, y: -((jnp.sort(y) - m) ** 2))
    with pytest.raises(fj.InferenceError, match=r"another order.*weights"):
        fj.fit(model, 0.0, rng.normal(size=30), weights=np.arange(30))


def test_a_mask_on_a_later_axis_does_not_excuse_an_index():
    def loglik(table, g):
        return jnp.where(jnp.arange(3) > 0, table[g].sum(axis=0), 0).sum()

    with pytest.raises(fj.DataError, match="out of range in row 1"):
        fj.scores(loglik, np.ones((3, 3)), np.array([[0, 1, 2], [3, 1, 2]]))


def test_an_id_that_is_in_range_only_once_it_is_narrowed():
    with pytest.raises(fj.DataError, match="out of range in row 1"):
        fj.scores(lambda a, g: a[g.astype(jnp.int32)], np.ones(3), np.array([0, 2**32]))


def test_an_index_out_of_range_in_an_expectation():
    with pytest.raises(fj.DataError, match="out of range in row 2"):
        fj.expected(fj.gaussian(lambda a, g: a[g], 1.0), np.zeros(3), np.array([1, 2, 3]))


def test_a_bessel_function_of_order_one_next_to_zero():
    close(fj.observed(lambda z, y: -special.i1(z + y), 0.0, [1e-6]).matrix, [[3e-6 / 8]])


def test_an_empty_nest_whose_terms_are_minus_infinity_in_the_data():
    def loglik(b, cost, offset):
        return -jnp.logaddexp(0, special.logsumexp(b * cost + offset))

    offsets = np.array([[0, -np.inf], [-np.inf, -np.inf]])
    close(fj.observed(loglik, 0.0, np.full((2, 2), 2.0), offsets).matrix, [[1]])


def test_an_infinite_covariate_in_a_product_with_a_matrix():
    def loglik(B, x):
        return jnp.exp(x @ B).sum()

    X = np.array([[1, 0.5], [1, -np.inf]])
    close(
        fj.scores(loglik, np.ones((2, 2)), X), np.exp(1.5) * np.array([[1, 1, 0.5, 0.5], [0] * 4])
    )


def test_a_pole_that_the_parameters_reach_is_not_held_constant():
    with pytest.raises(fj.DerivativeError):  # the slope is 1, and holding the term would give 0
        fj.scores(fj.joint(lambda w, y: -jnp.arctan(1 / (w * y))), 0.0, np.ones(2))


def test_a_density_without_mass_is_refused_even_if_it_need_not_be_one():
    model = fj.Model(lambda t, y, x: t * y + jnp.log(x), fj.support.binary, normalized=False)
    with pytest.raises(fj.RegularityError, match="mass 0"):
        fj.expected(model, 0.0, np.zeros(1))


def test_a_row_of_weight_zero_need_not_have_a_density():
    model = fj.Model(lambda p, y, x: stats.bernoulli.logpmf(y, p) + x, fj.support.binary)
    information = jax.jit(lambda w: fj.expected(model, 0.5, np.arange(2.0), weights=w).matrix)
    close(information(np.array([1.0, 0])), [[4]])
    assert np.isnan(information(np.ones(2)))


def test_the_look_for_a_bias_nearby_stays_in_the_domain():
    model = fj.Model(
        lambda p, y: stats.bernoulli.logpmf(y, p) + 3, fj.support.binary, normalized=False
    )
    for p in 1e-4, 1 - 1e-4:
        close(fj.expected(model, p).matrix, [[1 / (p * (1 - p))]], 1e-8)


def test_a_moving_jump_that_no_comparison_shows():
    def loglik(m, y):  # a raised stretch that slides, so every score is 0
        return jnp.log((1 + jnp.floor(y + m) - jnp.floor(y + m - 0.5)) / 1.5)

    with pytest.raises(fj.RegularityError, match="jump that moves"):
        fj.expected(fj.Model(loglik, fj.support.interval(0, 1)), 0.7)


def test_one_step_in_the_largest_scores_is_no_heavy_tail():
    model = fj.Model(lambda p, y: stats.bernoulli.logpmf(y, p), sample=jax.random.bernoulli)
    F = fj.expected(model, 0.006, key=jax.random.key(0))
    assert abs(F.matrix - 1 / (0.006 * 0.994)) < 4 * F.mc_error


def test_a_simulation_with_a_bias_or_a_heavy_tail_is_nan_under_jit():
    @jax.jit
    def information(width, spread):
        def loglik(w, y):
            return jnp.log((1 - w) * stats.norm.pdf(y) + w * stats.norm.pdf(y, 0, width))

        model = fj.Model(loglik, sample=lambda key, w: spread * jax.random.normal(key))
        return fj.expected(model, 0.0, key=jax.random.key(0)).matrix

    close(information(1.1, 1.0), [[(1.21 * 0.79) ** -0.5 - 1]], 0.1)
    assert np.isnan(information(1.1, 0.5))
    assert np.isnan(information(2.0, 1.0))


def test_a_simulation_whose_support_moves_is_nan_under_jit():
    model = fj.Model(
        lambda m, y: stats.uniform.logpdf(y, m), sample=lambda key, m: m + jax.random.uniform(key)
    )
    assert np.isnan(jax.jit(lambda m: fj.expected(model, m, key=jax.random.key(0)).matrix)(1.0))
