"""What the figures show, read back from their artists."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy import stats
from matplotlib.patches import Ellipse
from oracle import POLYNOMIAL, close

import fisherjax as fj
from fisherjax.inference import grids
from fisherjax.inference.fitting.objective import Term

plt.switch_backend("agg")
Y = np.random.default_rng(0).normal(size=12)


def normal(t, y):
    return stats.norm.logpdf(y, t[0], t[1])


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


@pytest.mark.quick("units2")
@pytest.mark.parametrize("units", [(1, 1, 1), (1e9, 1e-9, 1), (1e-9, 1e9, 1)])
def test_ellipses_hold_68_and_95_percent_of_the_marginal(units, rng):
    J = rng.normal(size=(4, 3)) * units
    F = fj.Fisher(J.T @ J, list("abc"), 3 / np.array(units))
    fig = fj.plot.corner(F, ["a", "b"])
    marginal, angles = np.asarray(F.marginal(["a", "b"]).matrix), np.linspace(0, 6, 9)
    ellipses = fig.axes[1].findobj(Ellipse)
    for shape, level in zip(ellipses, (0.95, 0.68), strict=True):
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        edge = shape.get_patch_transform().transform(circle) - F.params[:2]
        close(1 - np.exp(-((edge @ marginal) * edge).sum(axis=1) / 2), np.full(9, level), 1e-6)


def test_labels_are_latex_and_names_are_text():
    F = fj.Fisher(
        np.eye(3),
        ["om", "$x_$", "odd"],
        np.ones(3),
        labels={"om": r"\Omega_{\rm m}", "odd": r"\nosuch"},
    )
    fig = fj.plot.corner({"_a $5$ survey": F, "more": 2 * F}, fig=plt.figure())
    fig.canvas.draw()
    assert [ax.get_xlabel() for ax in fig.axes[-3:]] == [r"$\Omega_{\rm m}$", r"\$x_\$", "odd"]
    assert [text.get_text() for text in fig.legends[0].get_texts()] == [r"_a \$5\$ survey", "more"]


def test_a_singular_forecast_is_a_band():
    with pytest.warns(fj.SingularWarning):
        ax = fj.plot.corner(fj.Fisher(np.ones((2, 2)), ["a", "b"], [0, 0])).axes[1]
    inner = ax.findobj(Ellipse)[1]
    inside = inner.contains_points(ax.transData.transform([(9, -9), (0.7, 0.7), (0.8, 0.8)]), 0)
    assert inside.tolist() == [True, True, False]


@pytest.mark.thorough
def test_a_profile_and_a_surface():
    result = fj.fit(normal, [0.0, 1.0], Y)
    x, found = fj.plot.profile(result, "theta[0]").lines[0].get_data()
    shown = np.isfinite(found)
    close(found[shown], 12 * np.log1p((x[shown] - Y.mean()) ** 2 / Y.var()), 1e-7)
    ax = plt.subplots()[1]
    assert fj.plot.surface(result, "theta", ax=ax) is ax
    edge = ax.collections[0].get_paths()[0].vertices
    drop = result.loglik - normal(edge.T, Y[:, None]).sum(axis=0)
    close(np.median(drop), -np.log(0.32), 0.02)


@pytest.mark.quick("False")
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_surface_fits_the_others_again_in_few_passes(is_bounded, monkeypatch):
    """A bound on the third parameter, which part of the region reaches, needs the full search."""
    t = np.linspace(0, 1, 12)
    y = Y - np.polyval(np.polyfit(t, Y, 1), t)
    least, most = 0.01, 1.1 * y.std() if is_bounded else np.inf

    def line(p, y, t):
        return stats.norm.logpdf(y, p[0] + p[1] * t, p[2])

    result = fj.fit(line, [0.0, 0.0, y.std()], y, t, bounds={"theta[2]": (least, most)})
    passes, searches = calls(monkeypatch, Term, "__call__"), calls(monkeypatch, grids, "held_fit")
    ax = fj.plot.surface(result, ["theta[0]", "theta[1]"])
    assert is_bounded or (len(passes) < 3000 and len(searches) < 250)
    # The outer band has both contours for its edges.
    a, b = ax.collections[0].get_paths()[1].vertices.T
    residuals = y[:, None] - a - b * t[:, None]
    sigma = np.minimum(np.sqrt((residuals**2).mean(axis=0)), most)
    drop = float(result.loglik) - np.asarray(stats.norm.logpdf(residuals, 0, sigma)).sum(axis=0)
    assert abs(drop[:, None] + np.log([0.32, 0.05])).min(axis=1).max() < 0.003


def calls(monkeypatch, owner, name):
    seen, f = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: seen.append(1) or f(*arguments))
    return seen


def test_score_histograms():
    fig = fj.plot.scores(normal, [0.0, 1.0], Y)
    assert [sum(bar.get_height() for bar in ax.patches) for ax in fig.axes] == [12, 12]
    close(fig.axes[1].patches[0].get_x(), (Y**2 - 1).min())


def test_matplotlib_is_imported_only_on_use():
    code = "import sys, fisherjax; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_design_is_drawn_on_its_sensitivity():
    d = fj.design.optimize(POLYNOMIAL, np.ones(3), fj.design.box(-1, 1))
    ax = fj.plot.design(d)
    x, height = ax.lines[0].get_data()
    np.testing.assert_allclose(height, 1 - 1.5 * x**2 * (1 - x**2), atol=1e-5)
    np.testing.assert_allclose(
        ax.collections[0].get_offsets(), [[-1, 1], [0, 1], [1, 1]], atol=1e-5
    )

    model = fj.gaussian(lambda t, x: t[0] * x["$a$"] + t[1] * x["b"], sigma=1.0)
    d = fj.design.optimize(model, np.ones(2), fj.design.box({"$a$": 0, "b": 0}, {"$a$": 1, "b": 1}))
    ax = fj.plot.design(d)
    assert (ax.get_xlabel(), len(ax.collections[-1].get_offsets())) == (r"\$a\$", 3)
    assert fj.plot.design(d, "b").lines[0].get_ydata().max() == pytest.approx(1)
