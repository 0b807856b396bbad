"""Telling which format a path holds."""

from collections.abc import Callable

from ckptreg.contract import Confidence, Match, Reader
from ckptreg.errors import CkptregError, NotFoundError, OptionError, PluginError, some
from ckptreg.notes import Note
from ckptreg.plugin_errors import plugin_errors
from ckptreg.plugin_index import paths_at
from ckptreg.registry import Offer, best_claims, registry, unshadowed
from ckptreg.storage.client import OutageError
from ckptreg.storage.location import Location
from ckptreg.storage.placeholders import refuse_placeholder

Suffices = Callable[[Reader], bool]
"""Whether a job needs only what this reader takes from a step folder."""

_Answers = tuple[list[tuple[Offer[Reader], Match]], list[CkptregError]]
"""The claims to a location, and the errors of the readers that failed on it."""

_FOLDERS_SEARCHED = 200


def for_weights(reader: Reader) -> bool:
    """The `Suffices` of a job that needs only the weights."""
    return True


def detect(
    location: Location, suffices: Suffices | None = None
) -> tuple[Offer[Reader], Match, list[Note]]:
    """Find the reader that is surest of `location`. The notes name readers that crashed.

    A reader gives way to one that it supersedes, if that one `suffices`.
    """
    matches, failures = _ask_readers(location)
    if not matches:
        refusals = [error for error in failures if not isinstance(error, PluginError)]
        raise refusals[0] if refusals else _unrecognised(location, failures)
    best = best_claims([(offer, match.confidence, match) for offer, match in matches])
    notes = [Note("info", str(error)) for error in failures if isinstance(error, PluginError)]
    if suffices and len(best) == 1 and (whole := best[0][0]).item.supersedes:
        rest = best_claims([(o, m.confidence, m) for o, m in matches if o is not whole])
        part = rest[0][0].item if len(rest) == 1 else None
        is_older = part and part.name in whole.item.supersedes and not best[0][1].stands_alone
        if part and is_older and suffices(part):
            is_step = best[0][1].confidence != Confidence.DIALECT
            name, best = whole.item.name, rest
            message = (
                f"This step of {name} is read as {part.name}. With --to {name}, or another format "
                "that holds an optimizer, all of its parts are read."
            )
            if is_step:
                notes.append(Note("info", message, about="optimizer"))
    if len(best) > 1:
        candidates = "; or ".join(f"{offer}, as {match.reason}" for offer, match in best)
        names = (registry().name_of(offer.item.name, offer.distribution) for offer, _ in best)
        choices = " or ".join(f"--from {name}" for name in names)
        raise OptionError(f"{location} could be {candidates}. Choose with {choices}.")
    return *best[0], notes


def sole_subfolder(folder: Location, besides: Reader | None = None) -> Location | None:
    """The one checkpoint in a folder that is none itself, or is one only to `besides`."""
    children = folder.children()
    if len(children) > _FOLDERS_SEARCHED or not any(child.is_dir() for child in children):
        return None
    matches, failures = _ask_readers(folder)
    is_known = failures or any(offer.item is not besides for offer, _ in matches)
    inside = [] if is_known else [c for c in children if any(_ask_readers(c))]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else None


def superseded_subfolder(
    folder: Location, whole: Reader, suffices: Suffices, keeps: Suffices
) -> Location | None:
    """The subfolder that stood for `folder` before `whole` existed, if the job `keeps` to it."""
    if not (whole.supersedes and (inner := sole_subfolder(folder, whole))):
        return None
    matches = _ask_readers(inner)[0]
    older = [offer.item for offer, _ in matches if offer.item.name in whole.supersedes]
    if any(match.confidence == Confidence.STEP_FOLDER for _, match in matches):
        older = list(filter(suffices, older))
    return inner if any(map(keeps, older)) else None


def _ask_readers(location: Location) -> _Answers:
    """Ask the readers whose signs are there. If none claims it, any other may know what it is."""
    try:
        readers = unshadowed(registry().likely_readers(paths_at(location)))
    except OutageError:
        raise
    except CkptregError:  # a folder that cannot be listed may still have files that can be read
        readers = []
    known = {id(offer): _ask(offer, location) for offer in readers}
    if not any(isinstance(answer, Match) for answer in known.values()):
        readers = unshadowed(registry().readers)
        known |= {id(offer): _ask(offer, location) for offer in readers if id(offer) not in known}
    answers = [(offer, known[id(offer)]) for offer in readers]
    return (
        [(offer, answer) for offer, answer in answers if isinstance(answer, Match)],
        [answer for _, answer in answers if isinstance(answer, CkptregError)],
    )


def _ask(offer: Offer[Reader], location: Location) -> Match | CkptregError | None:
    try:
        with plugin_errors(offer, f"recognise {location}"):
            match = offer.item.detect(location.unrecorded())
            if match and not isinstance(match, Match):
                raise TypeError(f"it returned {match!r}, not a Match")
            return match
    except OutageError:  # to go on might choose a lesser reader, after a long wait for each
        raise
    except CkptregError as error:
        return error


def _unrecognised(location: Location, failures: list[CkptregError]) -> CkptregError:
    if not location.exists():
        return NotFoundError(f"{location} does not exist.")
    if location.is_file():
        refuse_placeholder(location.open())
    inside = [c.name for c in location.children()[:_FOLDERS_SEARCHED] if _ask_readers(c)[0]]
    if inside:
        return OptionError(
            f"{location} is not itself a checkpoint. Give one of: {some(inside, 20)}. "
            "The output will then hold that one alone."
        )
    suffixes = tuple(suffix for offer in registry().writers for suffix in offer.item.suffixes)
    for child in location.children()[:_FOLDERS_SEARCHED]:
        if child.name.lower().endswith(suffixes) and child.is_file():
            refuse_placeholder(child.open())
    known = ", ".join(sorted({offer.item.name for offer in registry().readers}))
    crashes = "".join(f" {error}" for error in failures)
    return OptionError(
        f"{location} is not a checkpoint in any known format ({known}).{registry().caveat}{crashes}"
    )
