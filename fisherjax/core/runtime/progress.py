"""A progress line for work that turns out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

_PATIENCE = 3  # seconds
_REDRAWN, _LOGGED = 0.1, 60  # seconds between the lines on a screen, and in a log


@contextmanager
def progress_line(
    title: str, show: bool | None, total: int | None = None
) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each step. With None, it shows after a while, on a screen.

    With a `total` of items it is a bar, and each step says how many it did.
    """
    on_screen = _is_screen(sys.stderr)
    show = show if on_screen else bool(show)
    begin, steps, bar, unit = None, 0, None, " steps" if total is None else " items"

    def update(note: str, count: int = 1) -> None:
        nonlocal begin, steps, bar
        begin, steps = begin or time.monotonic(), steps + count  # the first step compiles
        if bar is None and (time.monotonic() - begin > _PATIENCE if show is None else show):
            from tqdm.auto import tqdm  # which takes longer to import than a small fit takes

            pause = _REDRAWN if on_screen else _LOGGED
            line = tqdm(desc=title, total=total, unit=unit, leave=False, mininterval=pause)
            bar = stack.enter_context(line)
        if bar is not None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(steps - bar.n)

    with ExitStack() as stack:
        yield update


def _is_screen(stream: TextIO | None) -> bool:
    """Whether `stream` is a terminal or a notebook, where a line can be drawn over."""
    is_notebook = type(stream).__module__.startswith(("ipykernel", "marimo"))
    return is_notebook or (stream is not None and stream.isatty())
