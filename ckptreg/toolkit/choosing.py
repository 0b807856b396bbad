"""Choosing among the checkpoints in a folder. An ambiguous path is refused, never guessed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptreg.errors import NotFoundError, OptionError, some
from ckptreg.storage.location import Location

T = TypeVar("T")

_LISTED = 20


def only_one(
    found: Sequence[T], folder: Location, what: str, name: Callable[[T], object] = str
) -> T:
    """Return the single item of `found`. If there are several, the error lists each by `name`."""
    if not found:
        raise NotFoundError(f"There is no {what} at {folder}.")
    if len(found) > 1:
        names = some(map(name, found), _LISTED)
        raise OptionError(f"{folder} holds several checkpoints. Give one of: {names}.")
    return found[0]


def find_save(
    run: Location,
    asked: str | None,
    *,
    option: str,
    tracker: str,
    named: Callable[[str], Location | None],
    listed: Callable[[], Sequence[Location]],
) -> Location:
    """Choose a run's save: the one `asked` for, else the tracker file's, else the only one.

    `tracker` is the file in which the trainer names its newest save. `named` looks one save up,
    and `listed` gives them all, which takes longer.
    """
    source = f"-r {option}"
    if asked is None and (file := run / tracker).is_file():
        asked, source = file.read_text().strip(), str(file)
    if asked and (save := named(asked)):
        return save
    if not (saves := listed()):
        wanted = f", and {source} names {asked!r}" if asked else ""
        raise NotFoundError(f"There is no save of this format in {run}{wanted}.")
    choice = f"Choose with -r {option}=, from: {some((save.name for save in saves), _LISTED)}."
    if asked is not None:
        raise NotFoundError(f"{source} names {asked!r}, which {run} lacks. {choice}")
    if len(saves) > 1:
        raise OptionError(f"{run} has several {option}s and no {tracker!r}. {choice}")
    return saves[0]
