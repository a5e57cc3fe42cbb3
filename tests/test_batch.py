"""`fj.batch` gives what `vmap` gives, and outlives a bad item."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracle import close

import fisherjax as fj
from fisherjax import batching

TIMES = np.linspace(0, 3, 40)
DECAY = fj.gaussian(lambda p, t: p["size"] * jnp.exp(-jnp.sqrt(p["rate"]) * t), sigma=0.1)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(batching, "_CACHED", 500)


def test_forecasts_from_a_data_frame_with_a_bad_item(rng, compilations, capsys):
    frame = pd.DataFrame({"rate": rng.uniform(1, 2, 1003), "size": rng.uniform(1, 2, 1003)})
    frame.loc[700, "rate"] = -1
    F = fj.batch(lambda p, t: fj.expected(DECAY, p, t), frame, TIMES, in_axes=(0, None))
    assert F.matrix.shape == (1003, 2, 2) and fj.failed(F).tolist() == [700]
    for i in 0, 699, 701, 1002:
        close(F.matrix[i], fj.expected(DECAY, dict(frame.loc[i]), TIMES).matrix)
    compilations.clear()
    again = fj.batch(lambda p: fj.expected(DECAY, p, 2 * TIMES), frame, progress=True)
    assert not compilations and not np.allclose(again.matrix[0], F.matrix[0])
    assert "/1003" in capsys.readouterr().err


@pytest.mark.thorough
def test_fits_from_keys_with_one_that_has_no_maximum():
    def fit(key, spread):
        y = spread * jax.random.normal(key, (30,))
        return fj.fit(lambda s, y: -s - (y / jnp.exp(s)) ** 2 / 2, 0.0, y), jnp.log(y @ y / 30) / 2

    keys = jax.random.split(jax.random.key(0), 50)
    fits, want = fj.batch(fit, keys, 1.0 * (np.arange(50) != 7))
    assert fj.failed(fits).tolist() == [7]
    close(np.delete(fits.params, 7), np.delete(want, 7), 1e-7)


def test_axes_and_transformations_agree_with_vmap(rng):
    def f(tree, b):
        return {"sum": (tree["u"] @ tree["v"] * b).sum(), "sign": b > 0}

    args = {"u": rng.normal(size=(300, 4, 9)), "v": rng.normal(size=4)}, rng.normal(size=9)
    axes = ({"u": -1, "v": None}, 0)
    want = jax.vmap(f, axes)(*args)
    for got in (
        fj.batch(f, *args, in_axes=axes),
        jax.jit(lambda *a: fj.batch(f, *a, in_axes=axes))(*args),
    ):
        close(got["sum"], want["sum"])
        assert (got["sign"] == want["sign"]).all()
    close(jax.grad(lambda b: fj.batch(jnp.sin, b).sum())(args[1]), np.cos(args[1]))
    assert fj.batch(jnp.sin, np.zeros((0, 3))).shape == (0, 3)


def test_an_error_from_inside_one_item_does_not_end_the_run():
    def root(v):
        if v < 0:
            raise ArithmeticError("no root")
        return np.sqrt(v)

    values = np.where(np.isin(np.arange(40), [0, 17]), -1, np.arange(40.0))
    found = fj.batch(lambda v: jax.pure_callback(root, v, v, vmap_method="sequential"), values)
    np.testing.assert_array_equal(found, np.sqrt(np.where(values < 0, np.nan, values)))
    with pytest.raises(fj.ModelError, match="Item 0 raised"):
        fj.batch(lambda v: jax.pure_callback(root, v, v, vmap_method="sequential") > 1, values)


def test_text_and_functions_among_the_items_are_passed_on():
    items = {"f": jnp.sin, "rows": pd.DataFrame({"v": [1.0, 2.0], "name": ["a", "b"]})}
    close(fj.batch(lambda item: item["f"](item["rows"]["v"]), items), np.sin([1, 2]))


@pytest.mark.parametrize(
    ("args", "axes", "message"),
    [
        ((np.ones(3), np.ones(4)), 0, "3, 4"),
        ((np.ones(3), 2.0), 0, "None in in_axes"),
        ((np.ones(3), np.ones(3)), (0,), "one for each"),
    ],
)
def test_arguments_that_do_not_line_up_are_refused(args, axes, message):
    with pytest.raises(fj.DataError, match=message):
        fj.batch(jnp.add, *args, in_axes=axes)
