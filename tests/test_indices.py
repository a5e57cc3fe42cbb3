"""An index from the data is never silently wrapped or clamped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.extend.core import Primitive
from oracle import agrees, close

import fisherjax as fj

ALPHA, Y = np.array([0.1, 0.2, 0.3]), np.array([1.0, 2, 3, 4])
USES = {
    "a[g]": lambda a, g: a[g],
    "take": lambda a, g: jnp.take(a, g),
    "several": lambda a, g: a[jnp.stack([g, 0])].sum(),
    "two axes": lambda a, g: jnp.outer(a, a)[g, -1],
    "two index arrays": lambda a, g: jnp.outer(a, a)[g[None], jnp.array([-1])][0],
    "along an axis": lambda a, g: jnp.take_along_axis(a, g[None], 0)[0],
    "into a constant": lambda a, g: a[0] * jnp.array([1.0, 2, 3])[g],
    "through a table of ids": lambda a, g: a[jnp.array([2, 0, 1])[g]],
    "into a value of the row": lambda a, g: jax.nn.log_softmax(a * g)[g],
    "from a float": lambda a, g: a[(g * 1.0).astype(int)],
    "scatter": lambda a, g: jnp.zeros(3).at[g].add(1) @ a,
    "segment_sum": lambda a, g: jax.ops.segment_sum(jnp.ones(1), g[None], 3) @ a,
    "switch": lambda a, g: jax.lax.switch(g, [jnp.sum, jnp.mean, lambda a: a[0]], a),
    "in a scan": lambda a, g: jax.lax.scan(lambda c, i: (c + a[i], None), 0.0, g[None])[0],
    "under vmap": lambda a, g: jax.vmap(lambda i: a[i])(jnp.stack([g, 0])).sum(),
    "through a carry": lambda a, g: jax.lax.scan(lambda c, i: (i, a[c]), 0, jnp.stack([g, 0]))[
        1
    ].sum(),
    "masked on another axis": lambda a, g: jnp.where(
        jnp.arange(3) > 0, jnp.outer(a, a)[jnp.stack([g, 0, 0])], 0
    ).sum(),
    "in a cond": lambda a, g: jax.lax.cond(g != 7, lambda: a[g], lambda: 0.0),
    "in a while_loop": lambda a, g: jax.lax.while_loop(lambda c: c < 1, lambda c: c + a[g], 0.0),
}


@pytest.mark.quick("a[g]", "take", "segment_sum", "switch", "through a carry")
@pytest.mark.parametrize("use", USES)
def test_out_of_range(use):
    def loglik(a, y, g):
        return -((y - USES[use](a, g)) ** 2)

    assert np.isfinite(fj.empirical(loglik, ALPHA, Y, np.array([0, 2, 1, 2])).matrix).all()
    with pytest.raises(fj.FisherError, match=r"(?s)(?=.*index from.*out of range).*rows? \d") as e:
        fj.empirical(loglik, ALPHA, Y, np.array([0, 3, 1, 2]))
    assert e.value.rows.tolist() == [1]
    with pytest.raises(fj.FisherError, match="out of range") as e:
        fj.empirical(loglik, ALPHA, Y, np.array([0, 2, 1, -1]))
    assert e.value.rows.tolist() == [3]


def group(a, y, x):
    return -((y - a[x["group"]]) ** 2)


@pytest.mark.quick("empirical")
@pytest.mark.parametrize("function", [fj.scores, fj.observed, fj.empirical])
def test_ids_that_start_at_1(function):
    message = r"x\.group is out of range in rows 2, 3: the first is 3.* 0 to 2.* subtract 1"
    x = {"group": np.array([1, 2, 3, 3], np.int32)}
    with pytest.raises(fj.DataError, match=message):
        function(group, ALPHA, Y, x)
    assert np.isnan(jax.tree.leaves(jax.jit(lambda x: function(group, ALPHA, Y, x))(x))[0]).all()


@pytest.mark.thorough
def test_an_id_beyond_32_bits():
    with pytest.raises(fj.DataError, match=r"row 0\b"):
        fj.observed(group, ALPHA, Y, {"group": np.array([2**32, 0, 1, 2])})


def test_a_row_of_weight_zero_may_have_any_id():
    F = fj.observed(group, ALPHA, Y, {"group": np.array([0, -9, 1, 1])}, weights=[1, 0, 1, 1])
    close(F.matrix, np.diag([2, 4, 0]))


@pytest.mark.quick("<lambda>0", "<lambda>3")
@pytest.mark.parametrize(
    "use",
    [
        lambda a, g: jnp.where(g > 0, a[g - 1], 0),
        lambda a, g: jnp.where(g == 3, 1, jax.nn.sigmoid(a[g])),
        lambda a, g: jnp.where((v := g - jnp.arange(1, 3)) >= 0, a[v], 0).sum(),
        lambda a, g: jnp.take(a, g, mode="clip") + jnp.take(a, g, mode="wrap"),
        lambda a, g: a[jnp.nonzero(jnp.arange(3) < g, size=2)[0]].sum(),
        lambda a, g: jnp.where(
            ((v := g - jnp.arange(2, 4)) >= 0)[:, None], jnp.outer(a, a)[v], 0
        ).sum(),
        lambda a, g: jnp.where(
            (v := g - jnp.arange(2, 4)) >= 0, (jnp.outer(a, a)[v] ** 2).sum(1), 0
        ).sum(),
        lambda a, g: jnp.where((v := g - jnp.arange(2, 4)) >= 0, jnp.outer(a, a)[v] @ a, 0).sum(),
        lambda a, g: jax.vmap(lambda i: jnp.where(i >= 0, jnp.outer(a, a)[i] @ a, 0))(
            g - jnp.arange(2, 4)
        ).sum(),
        lambda a, g: jnp.histogram(g * jnp.arange(3.0), jnp.arange(3.0), weights=a)[0].sum(),
        lambda a, g: jnp.interp(g * 0.9, jnp.arange(3.0), a),
    ],
)
def test_indices_that_are_unused_or_handled_on_purpose(use):
    agrees(lambda a, y, g: -((y - use(a, g)) ** 4), ALPHA, Y, np.arange(4))


@pytest.mark.quick("<lambda>0")
@pytest.mark.parametrize("use", [lambda a: a[3], lambda a: a[np.array([1, 3])].sum()])
def test_a_constant_index_past_the_end(use):
    with pytest.raises(fj.ModelError, match="uses the index 3, but valid ones run from 0 to 2"):
        fj.observed(lambda a, y: -((y - use(a)) ** 2), ALPHA, Y)


ruled = jax.custom_jvp(lambda a, g: a[g])
ruled.defjvp(lambda primals, tangents: (ruled(*primals), tangents[0][primals[1]]))
NEW_FORMS = {
    "jax_remat3": jax.checkpoint(lambda a, g: a[g]),
    "jax_scan3": USES["in a scan"],
    "jax_custom_jvp3": ruled,
}


@pytest.mark.parametrize("setting", NEW_FORMS)
def test_under_the_settings_that_jax_has_announced(setting):
    def observed(g):
        return fj.observed(lambda a, y, g: -((y - NEW_FORMS[setting](a, g)) ** 2), ALPHA, Y, g)

    jax.config.update(setting, True)
    try:
        close(observed(np.array([0, 2, 1, 2])).matrix, np.diag([2, 2, 4]))
        with pytest.raises(fj.FisherError, match="out of range"):
            observed(np.array([0, 3, 1, 2]))
    finally:
        jax.config.update(setting, False)


def test_an_unknown_call_is_checked_and_an_unknown_look_up_is_refused():
    call = jax.custom_batching.custom_vmap(lambda table, g: table[g])
    call.def_vmap(lambda size, axes, table, g: (table[g], True))
    look_up = Primitive("look_up")
    look_up.def_abstract_eval(lambda table, g: table.update(shape=()))

    def observed(f, g):
        return fj.observed(lambda a, y, g: -((y - a * f(jnp.arange(3.0), g)) ** 2), 1.0, Y, g)

    close(observed(call, np.array([0, 2, 1, 2])).matrix, [[18]])
    with pytest.raises(fj.DataError, match="out of range in row 1"):
        observed(call, np.array([0, 3, 1, 2]))
    with pytest.raises(fj.ModelError, match=r"look_up.*index"):
        observed(look_up.bind, np.array([0, 2, 1, 2]))


def test_a_sparse_row_may_be_padded_with_an_index_past_the_end():
    def loglik(a, y, x):
        return -((y - sparse.BCOO((x["value"], x["column"][:, None]), shape=(3,)) @ a) ** 2)

    x = {"value": np.ones((4, 2)), "column": np.array([[0, 3], [1, 3], [2, 3], [2, 3]])}
    close(fj.observed(loglik, ALPHA, Y, x).matrix, np.diag([2, 2, 4]))
