"""What the words around a matrix say: the names of its parameters, and what it is."""

import re
from collections.abc import Sequence
from pathlib import Path

from fisherjax.matrix.files.cells import words
from fisherjax.matrix.files.text import TextLine, refusal

FISHER, COVARIANCE, CORRELATION = "Fisher matrix", "covariance", "correlation matrix"

_LEAD_IN = re.compile(r"^(param(eter)?s?|(parameter )?(names|order)|columns)\s*[:=]\s*", re.I)
_SENTENCE = re.compile(
    r"(^|\s)(fisher|matrix|covariance|inverse|parameters|forecast|the|this)[,.]?(\s|$)|:(\s|$)",
    re.I,
)
_KIND = re.compile(
    r"\b(?P<before>inv(erse|erted)? ?(of )?(the |a )?)?"
    r"(?:(?P<covariance>cov(ariance|mat)?)|(?P<correlation>correlation(?= matrix|$))"
    r"|fisher(?! forecast| analysis)|(information|precision)(?= matrix))"
    r"\b(?P<after>( information)?( matrix)? (inverse|inverted|inv|1)$)?"
)


def names_in(text: str, count: int) -> list[str] | None:
    """Returns the names in a line, if some delimiter gives `count` of them. A sentence has none."""
    text = _LEAD_IN.sub("", text.strip())
    if listed := re.fullmatch(r"[\[(](['\"].*['\"]),?[\])]", text):  # as Python prints a list
        text = listed[1].replace("'", '"')
    if _SENTENCE.search(text):
        return None
    # MontePython puts a comma after each name, but that in b[0,1] belongs to the name.
    spaced = [name.rstrip(",;") for name in words(text.replace('",', '" '))]
    delimited = (re.split(rf"{mark}(?![^\[({{]*[\])}}])", text.rstrip(",;")) for mark in ",;\t")
    splits = [spaced, *([cell.strip().strip('"') for cell in cells] for cells in delimited)]
    if count == 1 and any(len(cells) > 1 for cells in splits):
        return None
    return next((cells for cells in splits if len(cells) == count and all(cells)), None)


def numbered_list(remarks: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    """Returns the lines of a list such as CosmicFish's `1 h H_0 0.67`, without their counters."""
    found = [(i, m) for i, text in remarks if (m := re.fullmatch(r"(\d+)[.:)]?\s+(.+)", text))]
    return [(i, m[2]) for i, m in found] if is_counting([m[1] for _, m in found]) else []


def is_counting(cells: Sequence[str]) -> bool:
    """Whether they run 0, 1, 2 as in pandas, or 1, 2, 3 as in R."""
    return any(all(cell == str(i) for i, cell in enumerate(cells, first)) for first in (0, 1))


def kind_in(text: str) -> str | None:
    """Returns the first kind of matrix that `text` mentions."""
    found = _KIND.search(" ".join(re.findall(r"[a-z]+|\d+", text.lower())))
    if not found:
        return None
    if found["correlation"]:
        return CORRELATION
    inverted = bool(found["before"] or found["after"])
    return COVARIANCE if bool(found["covariance"]) != inverted else FISHER


def require_kind(path: Path, remarks: Sequence[tuple[int | None, str]], kind: str) -> None:
    """Refuses a file whose first remark on the matter calls it something other than `kind`.

    A remark may be about something else, such as the data's covariance, so it cannot overrule the
    suffix.
    """
    line, said = next(((i, k) for i, text in remarks if (k := kind_in(text))), (None, kind))
    if said != kind:
        remedy = {
            FISHER: "give the file the suffix .txt",
            COVARIANCE: "give the file the suffix .covmat",
            CORRELATION: "save the covariance instead",
        }[said]
        message = (
            f"{'This line' if line else 'The name'} speaks of a {said}, but a {path.suffix} file "
            f"holds a {kind}. If the matrix is a {said}, {remedy}. If not, start the file with "
            f"the line '# {kind}'."
        )
        raise refusal(path, line, message)


def sole_header(path: Path, headers: Sequence[TextLine]) -> TextLine | None:
    """Returns the one line that names the parameters, or None if there is none."""
    if other := next((line for line in headers if line.cells != headers[-1].cells), None):
        message = f"Both this line and line {other.number} could name the parameters. Remove one."
        raise refusal(path, headers[-1].number, message)
    return headers[-1] if headers else None
