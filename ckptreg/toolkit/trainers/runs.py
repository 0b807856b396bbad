"""Finding the step that a run's folder stands for."""

import re
from collections.abc import Callable

from ckptreg.errors import NotFoundError, OptionError, some
from ckptreg.storage.location import Location
from ckptreg.toolkit.trainer_table import Trainer, find

_LISTED = 20


def find_step(
    trainer: Trainer, run: Location, asked: str | None, is_step: Callable[[Location], bool]
) -> tuple[Location, str] | None:
    """The step folder and why it is chosen, or None if `run` has no step of this trainer."""
    if trainer.step_folder is None:
        return None
    steps = find(run, trainer.step_folder)
    newest = next(filter(is_step, reversed(steps)), None)
    if newest is None:
        return None
    source = "-r step"
    if asked is None and trainer.tracker and (file := run / trainer.tracker).is_file():
        asked, source = file.read_text().strip(), trainer.tracker
    choice = f"Choose with -r step=, from: {some((step.name for step in steps), _LISTED)}."
    if asked is not None:
        for step in steps:
            if asked == step.name or _number(asked) == _number(step.name, inside=True):
                return step, f"the step that {source} names"
        raise NotFoundError(f"{source} names {asked!r:.80}, which {run} lacks. {choice}")
    if trainer.tracker and len(steps) > 1:
        raise OptionError(f"{run} has several steps and no {trainer.tracker}. {choice}")
    return newest, "the newest complete step"


def has_steps(trainer: Trainer, run: Location, is_step: Callable[[Location], bool]) -> bool:
    return (
        any(map(is_step, reversed(find(run, trainer.step_folder))))
        if trainer.step_folder
        else False
    )


def _number(text: str, inside: bool = False) -> str | None:
    """The number that `text` is, or the first one `inside` it, without leading zeros."""
    found = (re.search if inside else re.fullmatch)(r"0*([0-9]+)", text)
    return found[1] if found else None
