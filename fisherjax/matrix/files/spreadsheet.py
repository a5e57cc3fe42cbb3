"""A labelled matrix as CSV: names in the first row, and usually in the first column too."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from fisherjax.errors import listing
from fisherjax.matrix.files.headings import FISHER, require_kind, sole_header
from fisherjax.matrix.files.layout import named_matrix, parsed
from fisherjax.matrix.files.text import digits, read_text, refusal
from fisherjax.matrix.record import Record, recorded

_FORMULA = r"(?='*[=+\-@\t\r])"  # a spreadsheet would run a name that starts so, but for a '


def read(path: Path) -> Record:
    table = parsed(path, read_text(path), spreadsheet=True)
    require_kind(path, table.remarks, FISHER)
    names, matrix = named_matrix(path, table, sole_header(path, table.headers))
    return recorded(matrix, [re.sub(f"^'{_FORMULA}", "", name) for name in names])


def texts(F: Record, path: Path) -> dict[Path, str]:
    if odd := [repr(n) for n in F.at.names if not n or n != n.strip() or "\r" in n]:
        message = (
            "A name in a CSV file cannot be empty or padded, or hold a carriage return. "
            f"Rename {listing(odd)}."
        )
        raise refusal(path, None, message)
    names, out = [re.sub(f"^{_FORMULA}", "'", name) for name in F.at.names], io.StringIO()
    rows = ([name, *row] for name, row in zip(names, digits(np.asarray(F.matrix)), strict=True))
    csv.writer(out, lineterminator="\n").writerows([["parameter", *names], *rows])
    return {path: out.getvalue()}
