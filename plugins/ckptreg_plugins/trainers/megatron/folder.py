"""Finding one iteration among those of a run."""

import re

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location
from ckptreg_plugins.trainers.megatron.options import FSDP

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
MARKER, COMMON = "metadata.json", "common.pt"
RANK_FOLDER = r"mp_rank_(?P<tp>\d{2,3})(?:_(?P<pp>\d{3}))?(?:_\d{3})?"
RANK_FILE, BUCKETS_FILE = "model_optim_rng.pt", "distrib_optim.pt"
OWN_FILES = rf"{kit.DCP_FILES}|metadata\.json|common\.pt|{RANK_FOLDER}(/.*)?"

_ITERATIONS = rf"iter_\d+|{RELEASE}"
_FSDP_WEIGHT = re.compile(rb"model\.module\.(\w+\.)*(embedding\.word_|decoder\.layers\.\d)")


def name_of(iteration: int | str) -> str:
    return f"iter_{int(iteration):07}" if str(iteration).isdecimal() else str(iteration).lower()


def enclosing(location: Location) -> Location:
    """The run's or iteration's folder that `location` lies in, or else `location` itself."""
    if location.name in (RANK_FILE, BUCKETS_FILE):
        location = location.parent
    inside = re.fullmatch(f"{OWN_FILES}|{re.escape(TRACKER)}", location.name, re.I)
    return location.parent if inside and location.exists() else location


def backend(folder: Location) -> str | None:
    """The kind of an iteration's folder: its DCP's format or `legacy`. None for any other."""
    if (folder / MARKER).is_file() and (folder / MARKER).open().size < 4096:
        try:
            return str((folder / MARKER).read_json()["sharded_backend"])
        except (kit.DamagedError, LookupError, TypeError):
            pass  # other tools write a metadata.json too
    if _is_fsdp(folder.unrecorded() / ".metadata"):
        return FSDP
    ranks = folder.children(RANK_FOLDER)
    return "legacy" if any((rank / RANK_FILE).exists() for rank in ranks) else None


def _is_fsdp(metadata: Location) -> bool:
    """Look for two of its keys in the pickle. Only the start of most other DCPs' is read."""
    if not metadata.is_file():
        return False
    file = metadata.open()
    if not _FSDP_WEIGHT.search(file.read(0, min(file.size, 1 << 16))):
        return False
    return b"checkpoint_version" in bytes(file.read(0, file.size))


def iterations(root: Location) -> list[Location]:
    return [child for child in root.children(_ITERATIONS) if backend(child)]


def find(location: Location, iteration: str | None) -> Location:
    folder = enclosing(location)
    if backend(folder):
        if iteration is None or name_of(iteration) == folder.name:
            return folder
        folder = folder.parent
    return kit.find_save(
        folder,
        iteration,
        option="iteration",
        tracker=TRACKER,
        named=lambda iteration: _finished(folder / name_of(iteration)),
        listed=lambda: iterations(folder),
    )


def _finished(wanted: Location) -> Location | None:
    if not wanted.is_dir():
        return None
    if backend(wanted):
        return wanted
    raise kit.UnsupportedError(
        f"{wanted} has no {MARKER} and no mp_rank folders. Its save did not finish, or it is "
        "in Megatron's torch_dcp format: give that folder, to read it as dcp."
    )


def with_side_files(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    checkpoint = kit.with_side_files(checkpoint, folder)
    if (folder.parent / TRACKER).is_file():
        return kit.with_side_files(checkpoint, folder.parent, [folder.name, TRACKER])
    return checkpoint
