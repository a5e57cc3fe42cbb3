"""Saved matrices, as we write them and as other programs and people do."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from getdist.covmat import CovMat
from numpy.testing import assert_allclose
from oracle import alike, close

import fisherjax as fj

J = np.random.default_rng(0).normal(size=(5, 4)) * [1, 1e-90, 1e70, 1]
PARAMS = {"beta": np.array([[0.1, 1 / 3]]), "more": (np.pi, {"Ω": -1e-300, "link": "log"})}
NAMES = ["more[1].Ω", "beta[0,0]", "beta[0,1]", "more[0]"]
F = fj.Fisher(J.T @ J, NAMES, PARAMS, labels={"more[0]": r"\pi / 2"})


def same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a, b)


@pytest.mark.thorough
def test_json_holds_everything(tmp_path):
    model = fj.Model(lambda m, y: -((y - m) ** 2) / 2, sample=lambda k, m: m + jax.random.normal(k))
    for original in [
        F,
        F.fix("beta[0,0]").marginal(["more[0]", "beta[0,1]"]),
        F + fj.Fisher([[1]], ["no value\n"]),
        fj.Fisher([[0.1]], ["a"], dtype=np.float32),
        jax.vmap(lambda n: n * F)(np.array([1.0, -1.0])),
        fj.expected(model, 0.0, key=jax.random.key(0), draws=9),
    ]:
        original.save(tmp_path / "F.json")
        same(fj.load(tmp_path / "F.json"), original)


def test_a_file_of_format_version_1():
    G = fj.load(Path(__file__).with_name("fisher_v1.json"))
    assert (G.names, G.labels, G.params) == (
        ["b[0]", "b[1]"],
        {"b[0]": "b_0"},
        {"b[0]": 1, "b[1]": 2},
    )
    close(G.matrix, [[4, 1], [1, 2]])
    close(G.transform(lambda p: p["b"] * p["h"]).matrix, [[16, 4], [4, 8]])


def test_a_value_removed_from_json_is_missing(tmp_path):
    fj.Fisher(np.eye(2), ["a", "b"], [1.0, 2.0]).save(path := tmp_path / "F.json")
    path.write_text(path.read_text().replace('"a": 1.0', '"a": null'))
    assert fj.load(path).params == {"a": None, "b": 2}


def test_other_programs_open_what_we_write(tmp_path):
    for suffix in ("txt", "csv", "covmat"):
        F.save(path := tmp_path / f"{suffix}.{suffix}")
        assert fj.load(path).names == NAMES
        alike(fj.load(path), F.matrix, 1e-12 * (suffix == "covmat"))
    loaded = fj.load(tmp_path / "txt.txt")
    assert (loaded.labels, loaded.params["beta[0,1]"]) == (F.labels, 1 / 3)
    covmat = CovMat(str(tmp_path / "covmat.covmat"))
    assert covmat.paramNames == NAMES
    alike(covmat.matrix, F.covariance(), 1e-15)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "csv.csv", index_col=0), F.to_pandas())


def test_a_name_is_never_a_formula_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "'@a", "-b; c", 'say "x", y', "1.5"]
    fj.Fisher(np.eye(5), names).save(tmp_path / "F.csv")
    assert not any(name[0] in "=+-@" for name in pd.read_csv(tmp_path / "F.csv").columns)
    assert fj.load(tmp_path / "F.csv").names == names


UNTIDY = [
    ("txt", "\ufeff#\tΩ  b\r\n\r\n4.5\t1\r\n 1   2 # note\r\n\r\n"),
    ("txt", "# A Fisher matrix\n#\n# Ω b\n0.45D+01 1\n1.0000000001 2"),
    ("csv", "\ufeff,Ω,b\r\nΩ,4.5,1\r\n\r\nb,1,2\r\n,,\r\n"),
    ("csv", ";Ω;b\nb;1;2\nΩ;4,5;1\n"),
    ("csv", "Ω\tb\n4.5\t1\n1\t2\n"),
    ("csv", '"Ω","b"\n"Ω",4.5,1\n"b",1,2\n'),
    ("CSV", "name, Ω, b,\nΩ, 4.5, 1,\nb, 1, 2,"),
    # NumPy's savetxt
    ("csv", "# Ω,b\n4.5,1\n1,2\n"),
    ("csv", "# Ω b\n4.5 1\n1 2\n"),
    ("csv", "# Made on Monday\n# Ω, b\n4.5,1\n1,2\n"),
    ("txt", "# Ω,b\n4.5,1\n1,2\n"),
    ("txt", "# Ω,b\n4.5 1\n1 2\n"),
    ("txt", "# ['Ω', 'b']\n4.5 1\n1 2\n"),
    ("dat", "# Fisher matrix\n# parameters: Ω b\n4.5 1\n1 2\n# The end\n"),
    # MontePython
    (
        "txt",
        "#        Ω,        b\n 4.500000e+00\t 1.000000e+00\t\n 1.000000e+00\t 2.000000e+00\t\n",
    ),
    # pandas and R
    ("csv", "Survey, second year\n,Ω,b\n0,4.5,1\n1,1,2\n"),
    ("csv", '"";"Ω";"b"\n"1";4,5;1\n"2";1;2\n'),
    ("txt", '"Ω" "b"\n"1" 4.5 1\n"2" 1 2\n'),
    ("txt", "\tΩ\tb\nb\t1\t2\nΩ\t4.5\t1\n"),
    ("dat", "Ω 4.5 1\nb 1 2\n"),
    # Spreadsheets
    ("csv", "sep=;\r\n;Ω;b\r\nΩ;4,5;1\r\nb;1;2\r\n"),
    ("csv", "sep=|\nΩ|b\n4.5|1\n1|2\n"),
    ("csv", "Survey, second year,\nRun,7\n,,\n,Ω,b\nΩ,4.5,1\nb,1,2\n\nSource: DR 2,,\n"),
    ("csv", "Survey,,\n,,\n,Ω,b\n,4.5,1\n,1,2\n"),
    ("csv", 'Ω,b\n"4,5",1\n1,2\n'),
    ("csv", "Ω,b,name\n1,2,b\n4.5,1,Ω\n"),
    ("csv", ",Ω,b,note\nΩ,4.5,1,new\nb,1,2,old\n"),
]


@pytest.mark.parametrize(("suffix", "text"), UNTIDY)
def test_an_untidy_file_reads_like_a_clean_one(suffix, text, tmp_path):
    (path := tmp_path / f"F.{suffix}").write_bytes(text.encode())
    assert fj.load(path).names == ["Ω", "b"]
    close(fj.load(path).matrix, [[4.5, 1], [1, 2]])


@pytest.mark.parametrize(
    "rows",
    ["12.000,5;1.500\n1.500;2.000", "12,000.5;1,500\n1,500;2,000", "12\xa0000,5;1500\n1500;2000"],
)
def test_grouped_digits_are_read_if_one_number_settles_the_mark(rows, tmp_path):
    (path := tmp_path / "F.csv").write_text(f"a;b\n{rows}\n", "utf-8")
    close(fj.load(path).matrix, [[12000.5, 1500], [1500, 2000]])


@pytest.mark.parametrize("p", [1, 4, 5])
@pytest.mark.parametrize("with_sidecar", [False, True])
def test_cosmicfish_lists_the_parameters_in_comments(p, with_sidecar, tmp_path):
    items = [f"a{i}    \\alpha_{i}    {i / 4}" for i in range(p)]
    header = ["", "A Fisher matrix", "", *(f"{i + 1:5}    {s}" for i, s in enumerate(items)), ""]
    np.savetxt(path := tmp_path / "F.dat", np.eye(p) + 1, header="\n".join(header))
    if with_sidecar:
        path.with_suffix(".paramnames").write_text("\n".join(items))
    G = fj.load(path)
    assert G.params == {f"a{i}": i / 4 for i in range(p)}
    assert G.labels == {f"a{i}": f"\\alpha_{i}" for i in range(p)}
    close(G.matrix, np.eye(p) + 1)


def test_a_parameter_with_no_variance_was_fixed(tmp_path):
    (path := tmp_path / "F.covmat").write_text("#  a,  k,  b[0,1]\n2 0 1\n0 0 0\n1 0 3\n")
    G = fj.load(path)
    assert G.names == ["a", "b[0,1]"]
    close(G.covariance(), [[2, 1], [1, 3]])


def test_a_covariance_and_a_fisher_matrix_are_not_confused(tmp_path):
    def load(file, title):
        (tmp_path / file).write_text(f"# {title}\n# a\n4\n")
        return float(fj.load(tmp_path / file).matrix[0, 0])

    assert load("cov.dat", "Fisher matrix, from a Gaussian covariance") == 4
    assert load("F.dat", "Inverse covariance") == 4
    assert load("F.covmat", "Inverse of the Fisher matrix") == 0.25
    for file, title, cause in [
        ("F.dat", "Covariance matrix", "line 1: .*suffix .covmat"),
        ("F.txt", "Fisher forecast: parameter covariance", "suffix .covmat"),
        ("F.csv", "Fisher matrix inverse", "suffix .covmat"),
        ("inv_fisher.dat", "", "The name speaks of a covariance"),
        ("F.covmat", "Fisher matrix", "suffix .txt"),
        ("F.covmat", "Correlation matrix", "save the covariance"),
    ]:
        with pytest.raises(fj.FileError, match=cause):
            load(file, title)
    with pytest.raises(fj.FileError, match="The name speaks of a covariance"):
        F.save(tmp_path / "covariance.dat")


@pytest.mark.parametrize("suffix", ["txt", "dat", "covmat", "csv"])
def test_odd_names_come_back(suffix, tmp_path):
    odd = [["a;b", "z"], ["a,", "b"], ["1", "2"], ["0.5", "x"], ['"a"', "sep=;"], ["covariance"]]
    if suffix == "csv":
        odd += [
            ["# a", "#b"],
            ["a", "parameter"],
            ["a 1 2 3"],
            ["a\tb", "1;2;3;4"],
            ["a\n1,2", "Fisher matrix"],
        ]
    for names in odd:
        G = fj.Fisher(np.eye(len(names)) + 1, names)
        G.save(path := tmp_path / f"F.{suffix}")
        assert fj.load(path).names == names
        close(fj.load(path).matrix, G.matrix)


def test_sidecars(tmp_path):
    path, sidecar = tmp_path / "F.txt", tmp_path / "F.paramnames"
    path.write_text("# h eta s\n1 0 0\n0 2 0\n0 0 3\n")
    sidecar.write_text("# names\nh\tH_0 / 100\t0.7\neIA    \\eta    -0.41\ns*  S / 2\n")
    G = fj.load(path)
    assert G.params == {"h": 0.7, "eta": -0.41, "s": None}
    assert G.labels == {"h": "H_0 / 100", "eta": "\\eta", "s": "S / 2"}
    sidecar.write_text("s 3\nh 1\neta 2\n")
    assert fj.load(path).params == {"h": 1, "eta": 2, "s": 3}
    for text, cause in [
        ("eta 2\nh 1\nt 3\n", "line 1: eta is in another"),
        ("h\neta\n", "2 names"),
    ]:
        sidecar.write_text(text)
        with pytest.raises(fj.FileError, match=cause):
            fj.load(path)


REFUSED = [
    ("txt", "# a b\n4 1\n", "line 2: .*truncated"),
    ("txt", "# a b\n4 1\n1\n", "line 3: .*truncated"),
    ("txt", "# a b\n4.00e+03 1.00e+03\n1.00e+03 2.0", "line 3: The last number looks truncated"),
    ("txt", "# a b\n4 1\n1 2\n3 3\n", "line 4: .*not square"),
    ("txt", "# a b\n4 1\n\n0 2\n", "line 4: .*not symmetric"),
    ("txt", "# a a\n4 1\n1 2\n", "line 1: The name a occurs twice"),
    ("txt", "4 1\n1 2\n", "no names"),
    ("txt", "", "no numbers"),
    ("txt", "# a b\n4 nan\n1 2\n", "line 2: 'nan'"),
    ("covmat", "# a b\n1 2\n2 1\n", "not positive definite"),
    ("csv", ",a,a\na,1,0\na,0,1\n", "line 1: The name a occurs twice"),
    ("csv", ",a,b\na,1,0\nc,0,1\n", "line 3: No column"),
    ("csv", ",a,b\na,1,0\n", "line 2: .*truncated"),
    ("csv", ";a;b\na;1,234;0\nb;0;1\n", "line 2: The comma"),
    ("csv", ";a;b\na;12.000;0\nb;0;1.500\n", "line 2: The point"),
    ("csv", "a,b,c\nn/a,1,2\n1,5,0\n2,0,5\n", "line 2: 'n/a'"),
    ("csv", "a,b,c\n,1,2\n1,5,0\n2,0,5\n", "line 2: ''"),
    ("csv", "a,b,c\n1,5,0\n2,0,5\n", "line 3: .*truncated"),
    ("csv", ",a,b,c\na,4,1\nb,1,2\n", "line 2: No column"),
    ("txt", "# a b c\nn/a 1 2\n1 5 0\n2 0 5\n", "line 2: 'n/a'"),
    ("csv", "a,b\nkm,s\n4,1\n1,2\n", "line 2: Both this line and line 1"),
    ("txt", "# Fisher matrix\n4 1\n1 2\n", "no names"),
    ("covmat", "# a b\n0 1\n1 2\n", "not positive definite"),
    ("covmat", "# a\n0\n", "all zeros"),
    ("csv", "4,1\n1,2\n", "no names"),
    ("csv", "\n", "empty"),
    ("json", '{"format": "fisherjax.Fisher",\n"vers', "line 2: .*truncated"),
    ("json", '{"format": "fisherjax.Fisher", "version": 2}', "Upgrade"),
    ("json", '{"format": "fisherjax.Fisher", "version": 1}', "damaged"),
    ("json", "[[1]]", "not from Fisher.save"),
    ("pkl", "", "suffix"),
]


@pytest.mark.parametrize(("suffix", "text", "cause"), REFUSED)
def test_a_bad_file_is_refused_with_its_line(suffix, text, cause, tmp_path):
    (path := tmp_path / f"F.{suffix}").write_text(text)
    with pytest.raises(fj.FileError, match=cause):
        fj.load(path)


def test_another_encoding_and_a_file_past_the_limit(tmp_path):
    (path := tmp_path / "F.csv").write_text("é\n1\n", "cp1252")
    with pytest.raises(fj.FileError, match="Save it as UTF-8"):
        fj.load(path)
    with path.open("wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(fj.FileError, match="256 MB"):
        fj.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    F.save(path := tmp_path / "F.txt")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(fj.FileError, match="Rename 'a b'"):
        F.rename({"more[0]": "a b"}).save(path)

    def full(_):
        raise OSError("No space left")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        (2 * F).save(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


FOLDER = Path(__file__).parents[2] / "shared" / "reference" / "forecast"


@pytest.mark.skipif(not FOLDER.exists(), reason="../shared/reference is not here")
def test_euclid_and_planck():
    for name, want in json.loads((FOLDER / "expected.json").read_text()).items():
        G = fj.load(FOLDER / name)
        assert G.names == want["names"]
        assert_allclose(list(G.stderr().values()), want["marginal_sigma"], rtol=1e-9)
        if "fom_w0_wa" in want:
            assert_allclose(G.figure_of_merit(["w0", "wa"]), want["fom_w0_wa"], rtol=1e-9)
            assert_allclose(G.fix(G.names[1:]).stderr()["Omegam"], want["conditional_sigma"][0])
    sp, ph, both = (
        fj.load(FOLDER / f"EuclidISTF_{probe}_w0wa_flat_optimistic.txt")
        for probe in ("GCsp", "GCph_WL_XC", "GCsp_GCph_WL_XC")
    )
    alike(sp + ph, both.matrix)
    assert (sp + ph).figure_of_merit(["w0", "wa"]) == pytest.approx(1257.86, abs=0.005)
    assert (ph.params["etaIA"], ph.labels["etaIA"]) == (-0.41, r"\eta_{IA}")


def test_a_label_that_ends_in_a_number_is_not_a_value(tmp_path):
    fj.Fisher([[1]], ["a"], labels={"a": "\\log\n10"}).save(tmp_path / "F.txt")
    G = fj.load(tmp_path / "F.txt")
    assert (G.params, G.labels) == (None, {"a": "{\\log 10}"})
