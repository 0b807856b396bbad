"""Progress on stderr: a bar on a terminal, and plain lines in a log."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from threading import Event, Thread

from ckptreg.cli import terminal
from ckptreg.engine.settings import Progress
from ckptreg.engine.stages import listening
from ckptreg.errors import StorageError
from ckptreg.sizes import format_size

TICK = 0.25
FIRST_LINE, LONGEST_PAUSE = 1.0, 30.0
"""Seconds. The pause between lines doubles, so a run of hours does not flood its log."""
_RATE_TICKS = 120  # the rate is a recent one, so the jump at the start of a resumed run fades


@contextmanager
def shown(stage: str, verbose: bool) -> Iterator[Progress]:
    """Show the stages and bytes of the work inside. Yields the callback for the bytes."""
    with (_bar if is_interactive() else _lines)(stage, verbose) as progress:
        yield progress


def is_interactive() -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"


@contextmanager
def _bar(stage: str, verbose: bool) -> Iterator[Progress]:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(stage, total=None)

        def begin(name: str, total: int | None) -> None:
            bar.update(task, description=name, total=total)
            if verbose:
                terminal.say_stderr("progress", name)

        with listening(begin):
            yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _lines(stage: str, verbose: bool) -> Iterator[Progress]:
    log = _Log(stage, verbose)
    # A thread of its own, because opening and planning can take minutes and report nothing.
    clock = Thread(target=log.run, name="ckptreg-progress", daemon=True)
    clock.start()
    try:
        with listening(log.begin):
            yield log.advance
    finally:
        log.ended.set()
        clock.join()


class _Log:
    def __init__(self, stage: str, verbose: bool) -> None:
        self.ended = Event()
        self._stage, self._verbose = stage, verbose
        self._bytes = 0, 0
        self._started = time.monotonic()
        self._sample = self._started, 0
        """The earliest time, and the bytes done by then, that count toward the rate."""
        self._said: str | None = None
        """The stage that the last line named."""

    def begin(self, stage: str, total: int | None) -> None:
        self._stage = stage
        if total is not None:
            self.advance(0, total)
        if self._verbose:
            self._say()

    def advance(self, done: int, total: int) -> None:
        self._bytes = done, total

    def run(self) -> None:
        samples = deque([self._sample], _RATE_TICKS)
        due, pause = self._started + FIRST_LINE, FIRST_LINE
        while not self.ended.wait(TICK):
            now, (done, _) = time.monotonic(), self._bytes
            if not done:
                samples.clear()
            samples.append((now, done))
            self._sample = samples[0]
            if now >= due or self._said not in (None, self._stage):
                self._say()
                pause = min(2 * pause, LONGEST_PAUSE)
                due = now + pause

    def _say(self) -> None:
        now, (done, total), (since, before) = time.monotonic(), self._bytes, self._sample
        self._said = self._stage
        parts = [f"[{_clock(now - self._started)}] {self._said}"]
        if total:
            parts.append(f"{format_size(done)} of {format_size(total)} ({100 * done // total}%)")
        if before < done < total and now > since:
            rate = (done - before) / (now - since)
            parts += f"{format_size(rate)}/s", f"{_clock((total - done) / rate)} left"
        with suppress(StorageError, BrokenPipeError):  # a full log must not cost the conversion
            terminal.say_stderr("progress", ", ".join(parts))


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
