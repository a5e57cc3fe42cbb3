"""The examples run, the manual prints what it says, and imports point one way."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from oracle import cut

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if "```python" in p.read_text("utf-8")), ids=lambda p: p.name
)
def test_a_page_prints_what_it_shows(page, capsys):
    blocks = re.findall(r"```(python|text)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec("\n".join(code for kind, code in blocks if kind == "python"), {})
    assert capsys.readouterr().out == "".join(text for kind, text in blocks if kind == "text")


def test_the_quickstart_finds_the_estimate_on_the_fast_path(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    y, X, params = example["y"], example["X"], example["result"].params
    theta = np.append(params["beta"], params["sigma"])

    def loss(t):
        return -scipy.stats.t.logpdf(y, 4, X @ t[:4], t[4]).sum()

    assert scipy.optimize.minimize(loss, theta + 0.01).fun > loss(theta) - 1e-9
    assert cut(example["loglik"], params, y, X).predictors
    assert re.search(r"sigma +2\.024\d+ +0\.46", capsys.readouterr().out)


def test_imports_point_down():
    layers = (
        "errors progress precision arrays parameters names data engine integration support models "
        "matrix information inference validity"
    )
    rank = {name: i for i, name in enumerate(layers.split())}
    package = ROOT / "fisherjax"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = rank[path.relative_to(package).parts[0].removesuffix(".py")]
        for name in re.findall(r"from fisherjax\.(\w+)", path.read_text("utf-8")):
            assert rank[name] <= own, f"{path.name} imports {name}"
