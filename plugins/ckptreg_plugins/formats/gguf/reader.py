"""Recognising a GGUF file, which needs no extra."""

from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match
from ckptreg_plugins.formats.gguf.architectures import NAME
from ckptreg_plugins.formats.gguf.file_facts import MAGIC

_FIRST_FILES = r"(?!.*-(?!00001)\d{5}-of-\d{5}\.gguf).*\.gguf"  # a split model counts once
_OTHER_WEIGHTS = r".*\.(safetensors|bin|pth?|ckpt)"


class GgufReader(kit.Reader):
    """One file that llama.cpp runs."""

    name = NAME

    def detect(self, location: Location) -> Match | None:
        files = [location] if location.is_file() else _only_checkpoints_in(location)
        if len(files) != 1:
            return None
        source = files[0].open()
        if source.read(0, min(source.size, len(MAGIC))) == MAGIC:
            return Match(
                Confidence.FORMAT if location.is_file() else Confidence.CONTAINER, "it is GGUF"
            )
        return None

    def read(self, location: Location, options: Any) -> Checkpoint:
        if not location.is_file():
            location = kit.only_one(location.children(_FIRST_FILES), location, "GGUF file")
        with kit.needs_extra(f"{location} is a GGUF file. Reading it", "gguf"):
            from ckptreg_plugins.formats.gguf.loading import load_checkpoint

        return load_checkpoint(location)


def _only_checkpoints_in(folder: Location) -> list[Location]:
    """A folder's GGUF files, unless they lie beside the checkpoint that they were made from."""
    files = folder.children(_FIRST_FILES)
    if files and (folder.children(_OTHER_WEIGHTS) or any(c.is_dir() for c in folder.children())):
        return []
    return files
