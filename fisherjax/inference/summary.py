"""A table of estimates, for a terminal and for a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from fisherjax.matrix.table import cell, table


class Summary(str):
    """Text that a notebook shows as a table."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summarise(
    heading: Sequence[str], names: Sequence[str], columns: Mapping[str, Any], notes: Sequence[str]
) -> Summary:
    def text(value: str) -> str:
        # A notebook would take what stands between two dollar signs for mathematics.
        return escape(value).replace("$", "<span>$</span>")

    def row(first: str, cells: Sequence[str], tag: str) -> str:
        rest = "".join(f'<{tag} style="text-align: right">{text(c)}</{tag}>' for c in cells)
        return f'<tr><th style="text-align: left">{text(first)}</th>{rest}</tr>'

    rows = (row(name, [cell(c[i]) for c in columns.values()], "td") for i, name in enumerate(names))
    summary = Summary("\n".join([*heading, table(names, columns, whole=True), *notes]))
    summary.html = (
        f"<div><p>{'<br>'.join(map(text, heading))}</p>"
        f"<table><thead>{row('parameter', list(columns), 'th')}</thead>"
        f"<tbody>{''.join(rows)}</tbody></table>"
        f"{''.join(f'<p>{text(note)}</p>' for note in notes)}</div>"
    )
    return summary
