"""A progress line for work that turns out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 3  # seconds


@contextmanager
def progress_line(
    title: str, show: bool | None, total: int | None = None
) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each step. With None, it shows only after a while.

    With a `total` of items it is a bar, and each step says how many it did.
    """
    begin, steps, bar, unit = None, 0, None, " steps" if total is None else " items"

    def update(note: str, count: int = 1) -> None:
        nonlocal begin, steps, bar
        begin, steps = begin or time.monotonic(), steps + count  # the first step compiles
        if bar is None and (time.monotonic() - begin > _PATIENCE if show is None else show):
            from tqdm.auto import tqdm  # which takes longer to import than a small fit takes

            bar = stack.enter_context(tqdm(desc=title, total=total, unit=unit, leave=False))
        if bar is not None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(steps - bar.n)

    with ExitStack() as stack:
        yield update
