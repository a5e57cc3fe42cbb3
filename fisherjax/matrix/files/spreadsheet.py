"""A labelled matrix as CSV: names in the first row, and usually in the first column too."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from fisherjax.errors import listing
from fisherjax.matrix.files.text import (
    Line,
    digits,
    number,
    read_text,
    refusal,
    require_names,
    square,
)
from fisherjax.matrix.record import Record, recorded

_FORMULA = r"(?='*[=+\-@\t\r])"  # a spreadsheet would run a name that starts so, but for a '


def read(path: Path) -> Record:
    text = read_text(path)
    tables = {delimiter: _rows(path, text, delimiter) for delimiter in ",;\t"}
    if not tables[","]:
        raise refusal(path, 1, "The file is empty.")
    # A name may hold any delimiter, and a number a comma. Only the right one gives an even table.
    delimiter = max(
        tables,
        key=lambda d: (
            (_is_even(tables[d]), d != ",", len(tables[d][:1] and tables[d][0].cells))
            if _is_wide(tables[d])
            else (False,)
        ),
    )
    (top, names), *rows = tables[delimiter]
    if all(number(name) is not None for name in names) and len(names) != len(rows):
        raise refusal(path, top, "The parameters have no names. Put them in a first row.")
    if rows and (
        not names[0]
        or number(rows[0].cells[0].replace(",", ".")) is None
        or len(names) == len(rows) + 1
    ):
        names = names[len(names) == len(rows[0].cells) or not names[0] :]
        rows = _in_order(path, [_name(name) for name in names], top, rows)
    names = list(map(_name, names))
    require_names(path, names, [top] * len(names))
    if delimiter != ",":
        rows = _with_decimal_points(path, rows)
    return recorded(square(path, rows, len(names), text[-1].isspace()), names)


def _rows(path: Path, text: str, delimiter: str) -> list[Line]:
    """Without the empty rows and last cells that a spreadsheet adds."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                rows.append(Line(reader.line_num, cells))
    except csv.Error:  # a whole row is one cell, and too long: this is not the delimiter
        return [Line(1, [""])]
    return rows


def _is_wide(rows: list[Line]) -> bool:
    return any(len(cells) > 1 for _, cells in rows[:2])


def _is_even(rows: list[Line]) -> bool:
    return len({len(cells) for _, cells in rows[:2]}) == 1


def _name(cell: str) -> str:
    return re.sub(f"^'{_FORMULA}", "", cell.strip())


def _in_order(path: Path, names: list[str], top: int, rows: list[Line]) -> list[Line]:
    """The rows without their labels, in the order of the columns."""
    labels, place = [_name(cells[0]) for _, cells in rows], {n: i for i, n in enumerate(names)}
    require_names(path, names, [top] * len(names))
    require_names(path, labels, [line for line, _ in rows])
    for (line, _), label in zip(rows, labels, strict=True):
        if label not in place:
            message = f"No column on line {top} is named {label}. Start with a row of the names."
            raise refusal(path, line, message)
    order = np.argsort([place[label] for label in labels])
    return [Line(rows[i].number, rows[i].cells[1:]) for i in order]


def _with_decimal_points(path: Path, rows: list[Line]) -> list[Line]:
    cells = [(line, cell.strip()) for line, cells in rows for cell in cells]
    with_comma = [(line, cell) for line, cell in cells if "," in cell]
    if with_comma and (
        any("." in cell for _, cell in cells)
        or all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell) for _, cell in with_comma)
    ):
        line, cell = with_comma[0]
        message = f"The comma in {cell} may group digits or mark decimals. Write numbers as 1234.5."
        raise refusal(path, line, message)
    return [Line(line, [cell.replace(",", ".") for cell in cells]) for line, cells in rows]


def texts(F: Record, path: Path) -> dict[Path, str]:
    if odd := [repr(name) for name in F.at.names if not name or name != name.strip()]:
        raise refusal(
            path, None, f"A name in a CSV file cannot be empty or padded. Rename {listing(odd)}."
        )
    names, out = [re.sub(f"^{_FORMULA}", "'", name) for name in F.at.names], io.StringIO()
    rows = ([name, *row] for name, row in zip(names, digits(np.asarray(F.matrix)), strict=True))
    csv.writer(out, lineterminator="\n").writerows([["parameter", *names], *rows])
    return {path: out.getvalue()}
