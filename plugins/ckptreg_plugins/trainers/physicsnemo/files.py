"""The names of PhysicsNeMo's files, and of the entries in them."""

import re

from attrs import frozen

from ckptreg.toolkit import Location

NAME = "physicsnemo"
STATE, SUFFIX = "checkpoint", ".mdlus"
WEIGHTS, ARGS, METADATA = "model.pt", "args.json", "metadata.json"
OPTIMIZER, SCHEDULER, EPOCH = "optimizer_state_dict", "scheduler_state_dict", "epoch"
SOURCE = "physicsnemo_file"
"""The key of the envelope's details under which the model's `Save` lies."""

_SAVE = r"(\w+)\.(\d{1,9})\.(\d{1,18})\.(mdlus|pt)"


@frozen
class Save:
    """What a file's name says."""

    stem: str
    rank: int
    epoch: int
    variant: str

    @staticmethod
    def of(name: str) -> "Save | None":
        match = re.fullmatch(_SAVE, name)
        return Save(match[1], int(match[2]), int(match[3]), match[4]) if match else None

    @property
    def is_state(self) -> bool:
        return self.stem == STATE and self.variant == "pt"


def saves_in(folder: Location) -> dict[Save, Location]:
    return {save: file for file in folder.children(_SAVE) if (save := Save.of(file.name))}
