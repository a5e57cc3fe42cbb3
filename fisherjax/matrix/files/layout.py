"""Where a text file keeps its titles, its names, its row labels and its numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fisherjax.matrix.files.cells import (
    BLANKS,
    delimiter_of,
    is_number,
    is_row,
    split,
    with_decimal_points,
)
from fisherjax.matrix.files.headings import is_counting, names_in, numbered_list
from fisherjax.matrix.files.text import TextLine, refusal, require_names, square

_INDEX_HEADINGS = "index", "Unnamed: 0"  # what pandas calls its row numbers


class Table(NamedTuple):
    rows: list[TextLine]  # the numbers alone
    labels: list[str]  # of the rows. Empty if they have none, or are only counted
    headers: list[TextLine]  # the names in each line that could be the header
    listed: list[tuple[int, str]]  # the items of a numbered list in the comments, by line
    remarks: list[tuple[int, str]]  # all other words, by line
    finished: bool  # whether anything follows the last number


def parsed(path: Path, text: str, *, spreadsheet: bool) -> Table:
    """Returns the parts of `text`. A `spreadsheet`'s cell may hold spaces and #, or be empty."""
    if not text.strip():
        raise refusal(path, 1, "The file is empty, so there are no numbers.")
    lines, comments, delimiter = _lines(path, text, spreadsheet)
    start, end = _extent(path, lines, commented=bool(comments))
    above, rows = _without_last_words(lines[:start], lines[start:end])
    labels = [cells[0] for _, cells in rows] if _is_labelled(above, rows) else []
    if labels:
        rows = [TextLine(i, cells[1:]) for i, cells in rows]
    comments = sorted(comments + [(i, " ".join(cells)) for i, cells in lines[end:]])
    remarks = sorted(comments + [(i, " ".join(cells)) for i, cells in above])
    headers = _headers(text, above, comments, rows, labels, delimiter)
    taken = {line for line, _ in [*headers, *numbered_list(comments)]}
    corners = [(i, cells[0]) for i, cells in above if i in taken and len(cells) > _width(rows)]
    counted = is_counting(labels) and not any(set(labels) == set(h.cells) for h in headers)
    misfit = above and not headers  # then the labels must not stand in for the header
    return Table(
        with_decimal_points(path, rows, delimiter),
        [] if counted or misfit else labels,
        headers,
        numbered_list(comments),
        sorted([remark for remark in remarks if remark[0] not in taken] + corners),
        text[-1].isspace() or end < len(lines),
    )


def _lines(
    path: Path, text: str, spreadsheet: bool
) -> tuple[list[TextLine], list[tuple[int, str]], str]:
    """Returns the cells of each line, the comments and the delimiter."""
    if stated := re.match(r'"?sep=([^\w\n"])\W*?\n', text):  # a line for Excel
        text = text[stated.end() - 1 :]
    raw = text.split("\n")
    comments = {i: line.strip() for i, line in enumerate(raw, 1) if line.lstrip().startswith("#")}
    kept = raw if spreadsheet else [line.partition("#")[0] for line in raw]
    choices, usual = (";\t," + BLANKS, ",") if spreadsheet else (";," + BLANKS, BLANKS)
    delimiter = delimiter_of(kept, choices + (stated[1] if stated else "")) or usual
    lines = split(path, "\n".join(kept), delimiter)
    # A row may start with # if a column does.
    names = {cell for _, cells in lines for cell in cells[1:] if cell.startswith("#")}
    lines = [line for line in lines if line.cells[0][:1] != "#" or line.cells[0] in names]
    in_use = {line.number for line in lines}
    return lines, [(i, c.strip("# \t")) for i, c in comments.items() if i not in in_use], delimiter


def _width(rows: Sequence[TextLine]) -> int:
    """Returns the most common number of cells, and the larger in a tie."""
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _extent(path: Path, lines: list[TextLine], commented: bool) -> tuple[int, int]:
    """Returns the start and the end of the matrix among `lines`."""
    numeric = [i for i, line in enumerate(lines) if is_row(line.cells)]
    if not numeric:
        raise refusal(path, 1, "There are no numbers: the file is truncated, or holds no matrix.")
    end, width = numeric[-1] + 1, _width([lines[i] for i in numeric])

    def starts(i: int) -> bool:
        header_above = commented or any(len(cells) == width for _, cells in lines[:i])
        return not _is_heading(lines[i:end], width, header_above)

    return next(filter(starts, numeric)), end


def _is_heading(lines: list[TextLine], width: int, header_above: bool) -> bool:
    """Whether the first of `lines` comes before the matrix, although it is mostly numbers."""
    (line, cells), *below = lines
    firsts = [row.cells[0] for row in below]
    if not below:
        return False
    # Names may be numbers, as pandas' are by default. But a symmetric matrix's first row also
    # repeats its first column, so this needs the header's place to be vacant.
    vacant = line == 1 or (is_counting(cells[-len(below) :]) and not header_above)
    if is_number(cells[0]):
        named = set(cells) == set(firsts) or all(map(str.isdigit, cells))
        return vacant and named and len(set(cells)) == len(cells) == len(below)
    if not cells[0] or set(firsts) <= set(cells[1:]):
        return vacant or not all(map(is_number, firsts))
    # A title may hold a number. It is of another width, or above a whole matrix.
    differs = len(cells) != width or not is_row(below[0].cells)
    is_whole_below = len(below) >= width and all(map(is_number, firsts))
    return (len(below) >= width - 1 and differs) or is_whole_below


def _without_last_words(
    above: list[TextLine], rows: list[TextLine]
) -> tuple[list[TextLine], list[TextLine]]:
    """Returns both with a last column of words put first if it labels the rows, or else cut."""
    last, width = [cells[-1] for _, cells in rows], _width(rows)
    if not above or len(above[-1].cells) > width or any(map(is_number, last)):
        return above, rows
    line, header = above[-1]
    if set(last) == set(header[: width - 1]):
        return above, [TextLine(i, [cells[-1], *cells[:-1]]) for i, cells in rows]
    if len(header) == width and len(rows) < width:
        rows = [TextLine(i, cells[:-1]) for i, cells in rows]
        return [*above[:-1], TextLine(line, header[:-1])], rows
    return above, rows


def _is_labelled(above: list[TextLine], rows: list[TextLine]) -> bool:
    firsts, header = [cells[0] for _, cells in rows], above[-1].cells if above else []
    if _width(rows) == 1:
        return False
    if header[:1] == [""] or 2 * sum(map(is_number, firsts)) < len(firsts):
        return True
    if not header or len(rows) != _width(rows) - 1:
        return False
    # Under any other heading, 1 and 2 may be entries of a matrix that has lost a row.
    indexed = len(header) == len(rows) or header[0] in _INDEX_HEADINGS
    return set(firsts) == set(header[-len(rows) :]) or (indexed and is_counting(firsts))


def _headers(
    text: str,
    above: list[TextLine],
    comments: list[tuple[int, str]],
    rows: list[TextLine],
    labels: list[str],
    delimiter: str,
) -> list[TextLine]:
    """Returns the likeliest headers: those that repeat the labels, or use the rows' delimiter."""
    p, corner = _width(rows), bool(labels)
    if p == 1 and above:  # any title would fit, but a single word may be the name above a unit
        rivals = [line for line in above[:-1] if " " not in line.cells[0]]
        above = [*rivals, above[-1]] if len(above[-1].cells) == 1 else above[-1:]
    whole = [TextLine(i, cells) for i, cells in above if p <= len(cells) <= p + corner]
    cuts = [TextLine(i, cut) for i, cells in whole for cut in (cells[:p], cells[-p:])]
    if repeating := [line for line in cuts if set(line.cells) == set(labels)]:
        return repeating[-1:]
    if delimiter != BLANKS and whole:
        cornered = [line for line in whole if not line.cells[0]]
        return [TextLine(i, cells[-p:]) for i, cells in cornered or whole]
    comments = [(i, comment) for i, comment in comments if i < rows[0].number]
    listed = numbered_list(comments)
    found = []
    if len(listed) == p:
        found.append(TextLine(listed[0][0], [item.split()[0] for _, item in listed]))
    skipped = {i for i, _ in listed if found or len(listed) > 1}
    # The header need not have the rows' delimiter, and only tabs can part names with spaces.
    raw = text.split("\n", rows[0].number)
    bare = [(i, raw[i - 1] if " " in raw[i - 1] else " ".join(cells)) for i, cells in above]
    for i, words in sorted(comments + bare):
        names = names_in(words, p) or (names_in(words, p + 1) if corner else None)
        if names and i not in skipped:
            found.append(TextLine(i, names[-p:]))
    return [line for line in found if set(line.cells) == set(labels)] or found


def named_matrix(path: Path, table: Table, header: TextLine | None) -> tuple[list[str], np.ndarray]:
    """Returns the names, from `header` or else the labels, and the matrix in their order."""
    rows = table.rows
    if header is None and not table.labels:
        square(path, rows, p := _width(rows), table.finished)  # a fault here is the likelier cause
        example = "a,b,c" if path.suffix.lower() == ".csv" else "# a b c"
        message = (
            f"The parameters have no names, or not {p} of them. Put one for each column in a line "
            f"above the numbers, such as '{example}'."
        )
        raise refusal(path, 1, message)
    if header:
        require_names(path, header.cells, [header.number] * len(header.cells))
    require_names(path, table.labels, [line.number for line in rows])
    top, names = header or TextLine(1, table.labels)
    if table.labels:
        # An accent or a space may be encoded in two ways that look alike.
        normal = partial(unicodedata.normalize, "NFKC")
        place = {normal(name): i for i, name in enumerate(names)}
        place |= {name: i for i, name in enumerate(names)}
        order = [place.get(label, place.get(normal(label), -1)) for label in table.labels]
        if -1 in order:
            message = (
                f"No column on line {top} is named {table.labels[order.index(-1)]}. Spell each "
                "row's label as its column's, and remove any other rows."
            )
            raise refusal(path, rows[order.index(-1)].number, message)
        rows = [rows[i] for i in np.argsort(order)]
    return names, square(path, rows, len(names), table.finished)
