"""A Fisher matrix in `.txt` or `.dat` with `.paramnames`, and a covariance in `.covmat`."""

import re
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fisherjax.core.runtime.arrays import Array
from fisherjax.errors import MatrixError, listing
from fisherjax.matrix.files.headings import COVARIANCE, FISHER, kind_in, require_kind, sole_header
from fisherjax.matrix.files.layout import Table, named_matrix, parsed
from fisherjax.matrix.files.text import TextLine, digits, number, read_text, refusal, require_names
from fisherjax.matrix.record import Record, from_covariance, recorded

_AS_SAVED = re.compile(r"# (\S+(?: \S+)*)\n((?:-?\d\.\d{16}e[-+]\d+ ?)+)\n")


class _Entry(NamedTuple):
    line: int
    name: str
    label: str
    value: float | None


def read_fisher(path: Path) -> Record:
    table, sidecar = _read_table(path), _sidecar(path)
    # Programs write both kinds of matrix as .dat, so there the file's name is evidence too.
    name_says = [(None, path.stem)] if path.suffix.lower() == ".dat" else []
    require_kind(path, [*table.remarks, *name_says], FISHER)
    entries = _read_sidecar(sidecar)
    # Beside a sidecar, a line with none of its names is a comment in words.
    header = sole_header(path, _agreeing(table.headers, entries) if entries else table.headers)
    if entries and not header and not table.labels:
        _require_one_each(path, entries, len(table.rows[0].cells))
        header = TextLine(1, [entry.name for entry in entries])
    names, matrix = named_matrix(path, table, header)
    if not entries and [item.split()[0] for _, item in table.listed] == names:
        entries = _entries(path, table.listed)  # CosmicFish's header repeats its sidecar
    _require_one_each(path, entries, len(names))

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
    table = _read_table(path)
    require_kind(path, table.remarks, COVARIANCE)
    entries = _read_sidecar(_sidecar(path))  # beside a chain, it lists derived parameters too
    header = sole_header(path, _agreeing(table.headers, entries) or table.headers)
    names, covariance = named_matrix(path, table, header)
    labels = {entry.name: entry.label for entry in entries if entry.label and entry.name in names}
    whole = recorded(covariance, names, labels=labels)
    free = np.flatnonzero(whole.matrix.any(axis=0))  # CosmoMC gives a fixed parameter zeros
    if not free.size:
        raise refusal(path, None, "The covariance is all zeros. It needs a parameter that varies.")
    at = whole.at.keeping(free, marginalising=False)
    try:
        return from_covariance(whole._replace(matrix=whole.matrix[np.ix_(free, free)], at=at))
    except MatrixError as error:
        raise refusal(path, None, str(error)) from None


def _read_table(path: Path) -> Table:
    table = parsed(path, text := read_text(path), spreadsheet=False)
    # In exactly the form that we write, the header is names, even "a," or "matrix".
    if (saved := _AS_SAVED.match(text)) and len(saved[1].split()) == len(saved[2].split()):
        return table._replace(headers=[TextLine(1, saved[1].split())], remarks=[], labels=[])
    return table


def _agreeing(headers: list[TextLine], entries: list[_Entry]) -> list[TextLine]:
    """Returns the headers that share the most names with the sidecar, and at least one."""
    shared = [len({entry.name for entry in entries} & set(header.cells)) for header in headers]
    return [header for header, n in zip(headers, shared, strict=True) if 0 < n == max(shared)]


def _require_one_each(path: Path, entries: list[_Entry], p: int) -> None:
    if entries and len(entries) != p:
        message = (
            f"There are {len(entries)} names for the {p} parameters of {path.name}. List each once."
        )
        raise refusal(_sidecar(path), entries[-1].line, message)


def _sidecar(path: Path) -> Path:
    upper = path.with_suffix(".PARAMNAMES")
    lower = path.with_suffix(".paramnames")
    return upper if upper.exists() and not lower.exists() else lower


def _read_sidecar(path: Path) -> list[_Entry]:
    text = read_text(path) if path.exists() else ""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.split("\n"))
    return _entries(path, [(i, line) for i, line in enumerate(lines, 1) if line])


def _entries(path: Path, numbered: list[tuple[int, str]]) -> list[_Entry]:
    """Returns the name, the LaTeX label and the value in each line. The last two may be missing."""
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
    if path.suffix.lower() == ".dat" and (kind := kind_in(path.stem)) not in (None, FISHER):
        message = f"The name speaks of a {kind}, but the file would hold a {FISHER}. Use another."
        raise refusal(path, None, message)
    at, labels, lines = F.at, F.at.latex, []
    for name, value in zip(F.at.names, np.asarray(at.values).tolist(), strict=False):
        label = " ".join(labels.get(name, "").split())
        if re.search(r"(^|\s)#", label):
            message = f"The label of {name} holds #, which starts a comment. Write \\#."
            raise refusal(path, None, message)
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


def _table(F: Record, path: Path, matrix: Array) -> str:
    if odd := [repr(name) for name in F.at.names if not re.fullmatch(r"[^\s#]*[^\s#*]", name)]:
        message = (
            f"This format has no names with spaces, # or a last *. Rename {listing(odd)}, or save "
            "as .json."
        )
        raise refusal(path, None, message)
    rows = [["#", *F.at.names], *digits(np.asarray(matrix))]
    return "".join(" ".join(row) + "\n" for row in rows)
