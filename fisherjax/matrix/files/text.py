"""What the text formats share: safe reading and writing, and a square block of numbers."""

import os
import re
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fisherjax.errors import FileError
from fisherjax.matrix.entries import is_uneven

MOST_BYTES = 256_000_000
_LIMIT = "Files hold up to 256 MB, which is about 3,000 parameters."


class TextLine(NamedTuple):
    number: int
    cells: list[str]


def refusal(path: Path, line: int | None, message: str) -> FileError:
    return FileError(f"{path}{'' if line is None else f', line {line}'}: {message}")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise refusal(path, None, f"The file is too large. {_LIMIT}")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise refusal(path, line, "The file is not UTF-8 text. Save it as UTF-8.") from None


def write_texts(texts: Mapping[Path, str]) -> None:
    """Writes the files. None is replaced until all are written in full."""
    data = {path.resolve(): text.encode() for path, text in texts.items()}
    if max(map(len, data.values())) > MOST_BYTES:
        message = f"{_LIMIT} Save a marginal matrix, or fewer at once."
        raise refusal(next(iter(texts)), None, message)
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.tmp") for path in data}
    try:
        for path, draft in drafts.items():
            with draft.open("xb") as file:
                file.write(data[path])
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                draft.chmod(path.stat().st_mode)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def digits(matrix: np.ndarray) -> list[list[str]]:
    """Returns the entries with enough digits to read each back exactly."""
    return [[f"{value:.16e}" for value in row] for row in matrix.tolist()]


def number(cell: str) -> float | None:
    try:
        return float(cell.replace("D", "e").replace("d", "e").replace("−", "-"))
    except ValueError:
        return None


def require_names(path: Path, names: Sequence[str], lines: Sequence[int]) -> None:
    for i, (name, count) in enumerate(Counter(names).items()):
        if count > 1 or not name:
            line = lines[names.index(name, i + 1) if count > 1 else i]
            fault = f"The name {name} occurs twice" if name else "A name is empty"
            raise refusal(path, line, f"{fault}. Give each parameter a name of its own.")


def square(path: Path, rows: Sequence[TextLine], p: int, finished: bool) -> np.ndarray:
    """Returns the symmetric matrix in `rows`. It is `finished` if a line break follows them."""
    matrix = np.empty((min(p, len(rows)), p))
    for i, (line, cells) in enumerate(rows):
        if i == p:
            raise refusal(path, line, f"There are more than {p} rows, so the matrix is not square.")
        if len(cells) != p:
            message = (
                f"There are {len(cells)} entries for {p} parameters, so the file is truncated or "
                "the matrix is not square. It needs every entry, and nothing else."
            )
            raise refusal(path, line, message)
        matrix[i] = np.array(list(map(number, cells)), float)
        if not np.isfinite(matrix[i]).all():
            cell = cells[np.argmin(np.isfinite(matrix[i]))]
            message = f"{cell!r} is not a finite number. Write it as in -1234.5e-6."
            raise refusal(path, line, message)
    if len(rows) < p:
        message = f"The matrix ends after {len(rows)} of {p} rows: it is truncated or not square."
        raise refusal(path, rows[-1].number if rows else 1, message)
    if not finished and p > 1 and _is_cut_short([*rows[0].cells, *rows[-1].cells]):
        message = "The last number looks truncated. If it is whole, end the file with a line break."
        raise refusal(path, rows[-1].number, message)
    if (uneven := np.argwhere(np.tril(is_uneven(matrix)))).size:
        i, j = uneven[0].tolist()
        message = (
            f"The matrix is not symmetric: entry {j + 1} is {rows[i].cells[j]}, but entry {i + 1} "
            f"of line {rows[j].number} is {rows[j].cells[i]}. If it holds one triangle, fill in "
            "the other."
        )
        raise refusal(path, rows[i].number, message)
    return matrix


def _is_cut_short(cells: Sequence[str]) -> bool:
    """Whether the last number has only the beginning of the form that all the others have."""
    *others, last = (re.sub(r"[\d+-]", "0", cell.partition(".")[2]) for cell in cells)
    return all(form != last and form.startswith(last) for form in others)
