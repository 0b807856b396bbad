"""Attaching the other files in a checkpoint's folder, so that a conversion copies them."""

import re
from collections.abc import Collection, Iterator

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.progress import STATE_FILES
from ckptreg.reading import sidecar
from ckptreg.registry import registry
from ckptreg.storage.inventory import files_below, holds_tensors, is_log, relative, size_of
from ckptreg.storage.location import Location
from ckptreg.toolkit.trainer_table import Trainer, find

_SMALL_STATE = re.compile(r"(scheduler|scaler|sampler|training_args|rng_state|meta)(_\d+)?\.\w+")
# Subfolders with more than this in total hold samples or a data set, not tokenizers or configs.
_MOST_BYTES, _MOST_FILES = 100_000_000, 1000


def with_side_files(
    checkpoint: Checkpoint,
    folder: Location,
    known: Collection[str] = (),
    *,
    subfolders: Collection[str] = (),
) -> Checkpoint:
    """Attach the files in `folder` that the reader has not opened: config, tokenizer and so on.

    Logs and other tensors stay behind, as do subfolders that have tensors or are large. The core
    reports them. `known` are entries that the reader accounts for without opening them, and
    `subfolders` are carried whatever they hold.
    """
    if not folder.is_dir():
        return checkpoint
    folder.claimed.setdefault(folder.path, set()).update(known)
    inside = (path.removeprefix(f"{folder.path}/") for path in (*folder.opened, *folder.claimed))
    accounted = {sidecar.NAME, *known, *(path.partition("/")[0] for path in inside)}
    carried: list[Location] = []
    nbytes = count = 0
    for entry in (entries := folder.children()):
        if entry.name in accounted or is_log(entry.name):
            continue
        if not entry.is_dir():
            if not holds_tensors(entry.name) or _SMALL_STATE.fullmatch(entry.name):
                carried.append(entry)
        elif entry.name in subfolders:
            carried += _sized(files_below(entry) or [])
        elif count < _MOST_FILES:
            below = files_below(entry) or []
            sizes = {} if any(holds_tensors(file.name) for file in below) else _sized(below)
            if nbytes + sum(sizes.values()) <= _MOST_BYTES and count + len(sizes) <= _MOST_FILES:
                nbytes, count = nbytes + sum(sizes.values()), count + len(sizes)
                carried += sizes
    taken = {*accounted, *(relative(file, folder).partition("/")[0] for file in carried)}
    left = {entry.name for entry in entries if not is_log(entry.name)} - taken
    found = _trainer_files(folder) if left else ()
    if state := [file for file in found if relative(file, folder).partition("/")[0] in left]:
        names = [relative(file, folder) for file in state]
        details = {**checkpoint.envelope.details, STATE_FILES: names}
        checkpoint = evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))
    files = {relative(file, folder): file.open() for file in (*carried, *state)}
    return evolve(checkpoint, side_files={**checkpoint.side_files, **files})


def _trainer_files(folder: Location) -> Iterator[Location]:
    """The small parts of a trainer's step that an earlier conversion has carried into `folder`."""
    for trainer in (offer.item for offer in registry().readers):
        if isinstance(trainer, Trainer):
            parts = [part for part in trainer.parts if part.is_carried]
            markers = [path for path in trainer.markers if any(part.path == path for part in parts)]
            if markers and all(find(folder, marker) for marker in markers):
                places = (place for part in parts for place in part.found_in(folder))
                yield from (file for place in places for file in files_below(place) or [])


def _sized(files: list[Location]) -> dict[Location, int]:
    """Each file's size, or nothing if one cannot be opened: half a folder must not be copied."""
    sizes = files[0].map(size_of, files) if files else []
    known = [size for size in sizes if size is not None]
    return dict(zip(files, known, strict=True)) if len(known) == len(files) else {}
