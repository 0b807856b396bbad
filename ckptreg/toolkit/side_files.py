"""The other files in a checkpoint's folder."""

import re
from collections.abc import Collection

from attrs import evolve

from ckptreg.api import sidecar
from ckptreg.errors import some
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.notes import Note
from ckptreg.storage.location import Location

# Copied along, these would be stale weights beside the new ones, or no part of the checkpoint.
_NOT_CARRIED = re.compile(
    r".*\.(safetensors|distcp|metadata|pth?|bin|ckpt|h5|msgpack|onnx|gguf|npz|ot|tflite|index\.json"
    r"|log|out|err|lock)|\..*|events\.out\..*",
    re.I | re.S,
)
_SMALL_STATE = re.compile(r"(scheduler|scaler|sampler|training_args|rng_state|meta)(_\d+)?\.\w+")


def with_side_files(
    checkpoint: Checkpoint, folder: Location, known: Collection[str] = ()
) -> Checkpoint:
    """Attach the files in `folder` that the reader has not opened: config, tokenizer and so on.

    Subfolders, logs and other weights stay behind, and a note names them. `known` are entries
    that the reader accounts for without opening them.
    """
    inside = (path.removeprefix(f"{folder.path}/") for path in folder.opened)
    accounted = {sidecar.NAME, *known, *(path.partition("/")[0] for path in inside)}
    side_files, left = dict(checkpoint.side_files), []
    for entry in folder.children():
        if entry.name in accounted:
            continue
        if entry.is_dir() or (
            _NOT_CARRIED.fullmatch(entry.name) and not _SMALL_STATE.fullmatch(entry.name)
        ):
            left.append(entry.name)
        else:
            side_files[entry.name] = entry.open()
    notes = [Note("info", f"Not part of the checkpoint: {some(left, 10)}.")] if left else []
    return evolve(checkpoint, side_files=side_files, notes=(*checkpoint.notes, *notes))
