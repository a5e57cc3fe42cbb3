"""A Fisher matrix as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fisherjax.errors import listing, missing_extra

_MOST_ROWS = 40


def combination(terms: Mapping[str, float], most: int = 8) -> str:
    """Returns a linear combination as text, such as `a - 2*b`."""
    text = ""
    for name, value in list(terms.items())[:most]:
        size = f"{abs(value):.4g}"
        text += f" {'-' if value < 0 else '+'} {name if size == '1' else f'{size}*{name}'}"
    more = f" ... ({len(terms):,} terms)" if len(terms) > most else ""
    return (text[3:] if text.startswith(" +") else "-" + text[3:]) + more


def singular_note(degeneracies: Sequence[Mapping[str, float]]) -> str:
    directions = listing([f"({combination(terms)})" for terms in degeneracies], most=4)
    return (
        f"The information is singular: the data cannot determine the direction {directions}, so "
        "the standard errors of those parameters are infinite. Remove a redundant parameter, "
        "centre covariates that are nearly collinear, or add data or a prior."
    )


def cell(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.6g}"


def table(
    names: Sequence[str], columns: Mapping[str, Any], whole: bool = False, first: str = "parameter"
) -> str:
    """Returns a line for each name, with the middle of a long table left out. NaN is a blank."""
    shown = list(range(len(names)))
    if len(shown) > _MOST_ROWS and not whole:
        shown = [*shown[: _MOST_ROWS // 2], -1, *shown[-_MOST_ROWS // 2 :]]

    def cells(i: int) -> list[str]:
        if i < 0:
            return ["..."] + [""] * len(columns)
        return [names[i], *(cell(c[i]) for c in columns.values())]

    lines = [[first, *map(str.rstrip, columns)], *map(cells, shown)]
    widest, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(widest), *map(str.rjust, numbers, widths)]).rstrip()
        for name, *numbers in lines
    )


def data_frame(data: Any, index: Sequence[str], columns: list[str] | None = None) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise missing_extra("to_pandas", "pandas", "pandas") from error
    return pd.DataFrame(data, pd.Index(index, name="parameter"), columns)


def simulation_note(matrix: np.ndarray, mc_error: np.ndarray) -> str:
    sizes: np.ndarray = np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
    share = (mc_error.diagonal() / sizes).max()
    return f"Simulated, with a Monte Carlo error of up to {share:.2%} on the diagonal."
