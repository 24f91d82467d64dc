"""Shows on standard error what a command is doing, once that has taken two seconds."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ctaflow.reports.words import printable

QUIET_S = 2.0
_BAR_INTERVAL_S = 0.5
_LINE_INTERVAL_S = 10.0


@contextmanager
def showing_progress(what: str, *, bar: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Shows progress while its block runs, and yields a function of (what, done, total) to update it.

    A terminal gets a bar, if `bar` is set, and a log gets lines. A thread prints them, so that a long step
    which reports no progress is not silent.
    """
    display = _Display(what)
    show = display.draw_bar if bar and Console(stderr=True).is_interactive else display.print_lines
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield display.update
    finally:
        display.ended.set()
        thread.join()


class _Display:
    def __init__(self, what: str) -> None:
        self.ended = threading.Event()
        self._began_s = time.monotonic()
        self._state = (what, 0, 0)

    def update(self, what: str, done: int, total: int) -> None:
        self._state = (what, done, total)

    def print_lines(self) -> None:
        with suppress(OSError):  # The work goes on even if standard error is closed.
            for line, _, _ in self._samples(_LINE_INTERVAL_S):
                sys.stderr.write(f"{line}\n")  # One write keeps the line whole among a table's rows.

    def draw_bar(self) -> None:
        columns = (TextColumn("{task.description}", markup=False), BarColumn())
        bar = Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        task = bar.add_task("", total=None)
        for line, done, total in self._samples(_BAR_INTERVAL_S):
            bar.update(task, description=line, completed=done, total=total or None, refresh=True)
            bar.start()
        if bar.live.is_started:
            bar.stop()

    def _samples(self, interval_s: float) -> Iterator[tuple[str, int, int]]:
        wait_s = QUIET_S
        while not self.ended.wait(wait_s):
            what, done, total = self._state
            count = f": {done}%" if total == 100 else f": {done:,} of {total:,}" if total else ""
            yield f"{printable(what)}{count} ({time.monotonic() - self._began_s:.0f} s)", done, total
            wait_s = interval_s
