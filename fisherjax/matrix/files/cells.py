"""Lines of text split into cells, and numbers as each locale spells them."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from fisherjax.matrix.files.text import TextLine, number, refusal

BLANKS = " "  # as a delimiter: any run of spaces and tabs

_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"

# How numbers look, by their decimal mark. The other mark, or a space, may group the digits.
_SPELLINGS = {
    mark: re.compile(
        rf"[-+−]?(\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|(?=[{mark}]\d))"
        rf"([{mark}]\d+)?([eEdD][-+−]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return number(cell) is not None or any(form.fullmatch(cell) for form in _SPELLINGS.values())


def is_row(cells: Sequence[str]) -> bool:
    """Whether at least half are numbers, which leaves room for a label or a mistake."""
    return 0 < len(cells) <= 2 * sum(map(is_number, cells))


def words(line: str) -> list[str]:
    """Returns the cells between blanks, without the quotes that R and pandas put around them."""
    if '"' not in line:
        return line.split()
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"(?!\S)|(\S+)', line)]


def delimiter_of(lines: Sequence[str], choices: str) -> str | None:
    """Returns the choice that ends the last row with the most numbers. One column has None.

    The end of the file decides, because titles, names and labels may hold any delimiter.
    """
    for line in reversed(lines):
        scores = {}
        for choice in choices:
            parts = line.split(None if choice == BLANKS else choice)
            cells = [cell for part in parts if (cell := part.strip().strip('"'))]
            last = len(list(takewhile(is_number, reversed(cells))))
            in_words = choice == BLANKS and line.lstrip().startswith("#")
            if len(parts) > 1 and not in_words and (is_row(cells) or (last and choice != BLANKS)):
                scores[choice] = last, sum(map(is_number, cells))
        if scores:
            return max(scores, key=scores.__getitem__)
    return None


def split(path: Path, text: str, delimiter: str) -> list[TextLine]:
    """Returns the lines that hold anything, without the empty margins that a spreadsheet adds."""
    if delimiter == BLANKS:
        lines = [TextLine(i, words(line)) for i, line in enumerate(text.split("\n"), 1)]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [TextLine(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            message = "A cell is too long. Close its quotes, and use one delimiter throughout."
            raise refusal(path, reader.line_num, message) from None
    lines = [line for line in lines if any(line.cells)]
    left = min((_empty_cells(line.cells) for line in lines[-2:]), default=0)
    return [
        TextLine(i, cells[min(left, _empty_cells(cells)) : len(cells) - _empty_cells(cells[::-1])])
        for i, cells in lines
    ]


def _empty_cells(cells: Sequence[str]) -> int:
    """Returns how many cells come before the first that holds anything."""
    return next(i for i, cell in enumerate(cells) if cell)


def with_decimal_points(path: Path, rows: list[TextLine], delimiter: str) -> list[TextLine]:
    """Returns the rows with 1,234.5 or 1.234,5 as 1234.5, if all agree on the decimal mark."""
    # Semicolons suggest a locale in which 1.500 is fifteen hundred.
    telling = re.compile(f"[{_SPACES},{'.' if delimiter == ';' else ''}]")
    marked = [(i, c) for i, cells in rows for c in filter(telling.search, cells) if is_number(c)]
    if not marked:
        return rows
    numbers = [cell for _, cells in rows for cell in cells if is_number(cell)]
    punctuated = [cell for cell in numbers if re.search(r"[.,]\d", cell)]
    marks = [mark for mark, form in _SPELLINGS.items() if all(map(form.fullmatch, punctuated))]
    if punctuated and len(marks) != 1:
        line, cell = next((pair for pair in marked if "," in pair[1]), marked[0])
        message = (
            f"The {'comma' if ',' in cell else 'point'} in {cell} may group digits or mark "
            "decimals. Write numbers as 1234.5, with commas between them."
        )
        raise refusal(path, line, message)
    plain = str.maketrans(dict.fromkeys(f".,{_SPACES}", "") | {marks[0]: "."})
    return [
        TextLine(i, [c.translate(plain) if is_number(c) else c for c in row]) for i, row in rows
    ]
