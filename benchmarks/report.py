"""Markdown tables of results that were checked."""

import numpy as np


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def ms(time):
    return f"{1e3 * time:,.1f}" if time < 0.1 else f"{1e3 * time:,.0f}"


def require_close(got, want, tolerance):
    error = np.abs(np.asarray(got) - np.asarray(want)).max() / np.abs(want).max()
    if not error <= tolerance:
        raise SystemExit(f"The two sides differ by {error:.1e}.")


def scaled(matrices, like):
    """On a unit diagonal, since the units of the parameters differ by many powers of ten."""
    scale = np.sqrt(np.diagonal(like, axis1=-2, axis2=-1))
    return matrices / scale[..., None] / scale[..., None, :]
