"""CosmicFish and Euclid `.txt` with `.paramnames`, and CosmoMC and Cobaya `.covmat`."""

import re
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fisherjax.errors import MatrixError, listing
from fisherjax.matrix.files.text import (
    Line,
    digits,
    number,
    read_text,
    refusal,
    require_names,
    square,
)
from fisherjax.matrix.record import Record, from_covariance, recorded


class _Entry(NamedTuple):
    line: int
    name: str
    label: str
    value: float | None


def read_fisher(path: Path) -> Record:
    header, rows, finished = _read_table(path)
    sidecar = path.with_suffix(".paramnames")
    entries = _read_sidecar(sidecar) if sidecar.exists() else []
    p = len(rows[0].cells)
    if (
        header
        and entries
        and (len(header.cells) != p or {e.name for e in entries}.isdisjoint(header.cells))
    ):
        header = None  # a comment in words
    if not header and not entries:
        raise refusal(
            path, 1, f"The parameters have no names. Add a first line '# a b c', or {sidecar.name}."
        )
    matrix = square(path, rows, len(header.cells) if header else p, finished)
    if entries and len(entries) != p:
        message = (
            f"There are {len(entries)} names for the {p} parameters of {path.name}. List each once."
        )
        raise refusal(sidecar, entries[-1].line, message)
    names = header.cells if header else [entry.name for entry in entries]
    require_names(path, names, [header.number if header else 1] * p)

    # Euclid's two files spell some names differently. Then the header's stand, by position.
    own = {entry.name: entry for entry in entries}
    entries = [own[name] for name in names] if own.keys() == set(names) else entries
    for name, entry in zip(names, entries, strict=False):
        if entry.name != name and entry.name in names:
            message = (
                f"{entry.name} is in another place in the header of {path.name}. Use one order."
            )
            raise refusal(sidecar, entry.line, message)
    pairs = list(zip(names, entries, strict=False))
    values = {name: entry.value for name, entry in pairs if entry.value is not None}
    F = recorded(matrix, names, labels={n: e.label for n, e in pairs if e.label})
    return F._replace(at=F.at.moved(values, ()))


def read_covariance(path: Path) -> Record:
    header, rows, finished = _read_table(path)
    if not header:
        raise refusal(path, 1, "The parameters have no names. Add a first line such as '# a b c'.")
    names = header.cells
    require_names(path, names, [header.number] * len(names))
    covariance = square(path, rows, len(names), finished)
    # Beside a chain, the sidecar lists derived parameters too.
    sidecar = path.with_suffix(".paramnames")
    entries = _read_sidecar(sidecar) if sidecar.exists() else []
    labels = {entry.name: entry.label for entry in entries if entry.label and entry.name in names}
    try:
        return from_covariance(recorded(covariance, names, labels=labels))
    except MatrixError as error:
        raise refusal(path, None, str(error)) from None


def _read_table(path: Path) -> tuple[Line | None, list[Line], bool]:
    """The last line of words before the numbers that could name them, and the rows."""
    text, words, rows = read_text(path), list[Line](), list[Line]()
    for i, line in enumerate(text.split("\n"), 1):
        cells, is_comment = line.partition("#")[0].split(), line.lstrip().startswith("#")
        if not rows and (is_comment or (cells and all(number(cell) is None for cell in cells))):
            words.append(Line(i, line.strip().lstrip("#").split()))
        elif cells:
            rows.append(Line(i, cells))
    if not rows:
        raise refusal(path, 1, "There are no numbers: the file is truncated, or holds no matrix.")
    words = [line for line in words if line.cells]
    fitting = [line for line in words if len(line.cells) == len(rows[0].cells)]
    if len(fitting) > 1 and not path.with_suffix(".paramnames").exists():
        message = (
            f"Both this line and line {fitting[0].number} could name the parameters. Remove one."
        )
        raise refusal(path, fitting[-1].number, message)
    return (fitting or words)[-1] if words else None, rows, text[-1].isspace()


def _read_sidecar(path: Path) -> list[_Entry]:
    """Lines of a name, a LaTeX label and a value, of which the last two may be missing."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(path).split("\n"))
    numbered = [(i, line) for i, line in enumerate(lines, 1) if line]
    ends = [re.search(r"\S (\S+)$", line) for _, line in numbered]
    all_valued = all(end and number(end[1]) is not None for end in ends)
    entries = []
    for i, line in numbered:
        name, label = line.split()[0], line.removeprefix(line.split()[0])
        last = re.search(r"(\s+)(\S+)$", label)
        # A label may end in a number, but not after a tab or a wide gap.
        value = number(last[2]) if last and (all_valued or last[1] != " ") else None
        if last and value is not None:
            label = label[: last.start()]
            if not np.isfinite(value):
                raise refusal(path, i, f"The value {last[2]} is not finite. Leave it out.")
        entries.append(_Entry(i, name.removesuffix("*"), " ".join(label.split()), value))
    require_names(path, [entry.name for entry in entries], [entry.line for entry in entries])
    return entries


def fisher_texts(F: Record, path: Path) -> dict[Path, str]:
    at, labels, lines = F.at, F.at.latex, []
    for name, value in zip(F.at.names, np.asarray(at.values).tolist(), strict=False):
        label = " ".join(labels.get(name, "").split())
        if re.search(r"(^|\s)#", label):
            raise refusal(
                path, None, f"The label of {name} holds #, which starts a comment. Write \\#."
            )
        if name in at.missing and label and number(label.split()[-1]) is not None:
            label = f"{{{label}}}"  # or its end would be read as the value
        fields = name, label, None if name in at.missing else repr(value)
        lines.append("    ".join(filter(None, fields)) + "\n")  # CosmicFish splits at four spaces
    return {path: _table(F, path, F.matrix), path.with_suffix(".paramnames"): "".join(lines)}


def covariance_texts(F: Record, path: Path) -> dict[Path, str]:
    inverse = F.inverse()
    if unknown := list(compress(F.at.names, inverse.undetermined)):
        message = (
            f"The variance of {listing(unknown)} is infinite. Add a prior, or save as .json or"
            " .txt."
        )
        raise refusal(path, None, message)
    return {path: _table(F, path, inverse.covariance())}


def _table(F: Record, path: Path, matrix: object) -> str:
    if odd := [repr(name) for name in F.at.names if not re.fullmatch(r"[^\s#]*[^\s#*]", name)]:
        message = (
            f"This format has no names with spaces, # or a last *. Rename {listing(odd)}, or save "
            "as .json."
        )
        raise refusal(path, None, message)
    return "".join(
        " ".join(row) + "\n" for row in [["#", *F.at.names], *digits(np.asarray(matrix))]
    )
