"""One progress bar for a run of several stages."""

from ckptreg.engine.settings import Progress


class Meter:
    """Takes each stage's progress from nothing to its own total, and gives the whole run's."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        self._before = 0

    def __call__(self, done: int, total: int) -> None:
        self._total = max(self._total, self._before + total)
        self._progress(self._before + done, self._total)
        if done == total:
            self._before += total

    def finish(self) -> None:
        if self._before < self._total:
            self._progress(self._total, self._total)
