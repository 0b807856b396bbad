"""What lies at the destination already: an old checkpoint, and files that describe its model."""

import posixpath
import re
from contextlib import suppress

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Confidence, Target, Writer
from ckptreg.errors import CkptregError, StorageError, every
from ckptreg.layout import Layout
from ckptreg.models.config import CHAT_TEMPLATES
from ckptreg.notes import Note
from ckptreg.options import make_options
from ckptreg.plugin_errors import plugin_errors
from ckptreg.reading import sidecar
from ckptreg.reading.detection import detect, for_weights
from ckptreg.reading.opening import open_checkpoint
from ckptreg.registry import registry
from ckptreg.storage.local import entry_path
from ckptreg.storage.location import Location
from ckptreg.storage.staging.destination import WriteRequest

# Loaders apply these to whatever weights lie beside them.
_DESCRIPTIONS = (
    r"((adapter|generation|(pre)?processor|tokenizer|quantize|quantization|hf_quant)_)?config\.json"
    r"|params\.json|.*[._]index\.json|ckptreg\.json|checklist\.chk|chat_template\.\w+|merges\.txt"
    r"|.*\.jinja|modules\.json|trainer_state\.json|optimizer\.(pt|bin)|adapter_model\.\w+"
    r"|(tokenizer|spiece|vocab|added_tokens|special_tokens_map)\.(json|model|txt)"
)
# The files that a loader finds in a folder without being given their names.
_FOUND_BY_LOADERS = re.compile(r".*\.(safetensors|bin)|consolidated\..*", re.I | re.S)


def with_old_checkpoint(request: WriteRequest, writer: Writer) -> WriteRequest:
    """Find the folder's checkpoint. One of another format must go, or the folder is ambiguous."""
    folder, plan = request.location.unrecorded(), request.plan
    # Where checkpoints share a folder, what else reads as one is a neighbour, and must stay.
    if plan.shares_folder or plan.single_file:
        return request
    with suppress(CkptregError):
        old = open_checkpoint(folder, suffices=for_weights) if folder.is_dir() else None
        if old is None or old.origin is None:
            return request
        kept = {file.name for file in old.side_files.values()}
        files = [path for path, file in old.origin.files.items() if file.name not in kept]
        state = [Location(p, folder.store) for p in files if posixpath.basename(p) != sidecar.NAME]
        if len(state) != 1 or _is_folders_own(state[0], old, old.origin.format):
            superseded = [] if old.origin.format == writer.name else files
            return evolve(request, superseded=superseded, holds_checkpoint=True)
    return request


def _is_folders_own(file: Location, old: Checkpoint, format: str) -> bool:
    """Whether a lone file of tensors, which may be a data set, makes its folder a checkpoint.

    It does if it shows a format of its own, or has the name that its writer gives in a folder.
    """
    if detect(file)[1].confidence > Confidence.CONTAINER:
        return True
    offer = registry().writer(format)
    target = Target(
        name=file.parent.name,
        is_folder=True,
        options=make_options(offer.item.Options, {}, format),
        layout=Layout(),
        same_format=True,
        keeps_layout=True,
    )
    with plugin_errors(offer, f"plan {file.parent}"):
        plan = offer.item.plan(old, target)
    own = WriteRequest(file.parent, plan)
    return not plan.single_file and (file.name in own.names or own.is_own(file.name))


def stale_descriptions(request: WriteRequest) -> list[Note]:
    """Warn of the old configs, indexes and tokenizers that would stay beside the output."""
    plan, location = request.plan, request.location.unrecorded()
    home = location.parent if plan.single_file else location
    names = {location.name} if plan.single_file else set(request.names)
    stale = {}
    with suppress(StorageError):  # one may be allowed to write in a folder, and not to list it
        if not _takes_over(request, home, names):
            return []
        for folder in sorted({"", CHAT_TEMPLATES, *map(posixpath.dirname, names)}):
            for file in (home / folder if folder else home).children(_DESCRIPTIONS):
                name = posixpath.join(folder, file.name)
                own = not plan.single_file and request.is_own(name)
                if not (name in names or own or file.path in request.superseded):
                    stale[_plain_path(file.path)] = name
    for path in request.sources if stale else ():  # the source's own config describes this model
        stale.pop(_plain_path(path), None)
    message = (
        f"Files in {home} that are not from this conversion stay beside the new weights, and a "
        f"loader would apply them: {every(stale.values())}. If they describe another model, "
        "write to a new folder."
    )
    return [Note("warning", message)] if stale else []


def _takes_over(request: WriteRequest, home: Location, names: set[str]) -> bool:
    """Whether the output becomes what the folder's descriptions are taken to describe."""
    if not (request.plan.single_file or request.plan.shares_folder):
        return True
    found = any(_FOUND_BY_LOADERS.fullmatch(name) for name in names if "/" not in name)
    return found or any((home / name).exists() for name in names)


def _plain_path(path: str) -> str:
    return path if "://" in path else entry_path(path)
