"""The names of a rank's files, and which part of the saved tree each holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg_plugins.formats.per_rank import items
from ckptreg_plugins.formats.per_rank.files import VERL, WORLD_SIZE

VERL_CONFIG, VERL_FOLDER = "fsdp_config.json", "huggingface"


@frozen
class Part:
    """One of the files that each rank saves."""

    prefix: str
    suffix: str
    key: str | None = None
    """The entry of the tree that the file holds. With None, it holds a dict of the `keys`."""
    keys: tuple[Any, ...] = ()
    digits: int = 1
    first: int = 0
    """The number in rank 0's name."""
    is_item: bool = False
    """Whether it is one of torch_checkpointing's, where each entry of the tree has its files."""

    @staticmethod
    def item(key: str) -> "Part":
        return Part(f"{key}_", ".pt", key, is_item=True)

    @staticmethod
    def of(grid: kit.RankGrid) -> "Part":
        digits = len(grid.name(0)) - len(grid.prefix + grid.suffix)
        return Part(grid.prefix, grid.suffix, digits=digits, first=grid.numbers("rank")[0])

    def name(self, rank: int, world_size: int) -> str:
        prefix, suffix = (
            WORLD_SIZE.sub(lambda m: f"{m[1]}{world_size:0{_padding(m[2])}}", text)
            for text in (self.prefix, self.suffix)
        )
        return f"{prefix}{rank + self.first:0{self.digits}}{suffix}"

    @property
    def pattern(self) -> str:
        """A regular expression for its names at any world size."""
        prefix, suffix = (
            re.escape(WORLD_SIZE.sub("\\1\0", text)).replace("\0", r"\d+")
            for text in (self.prefix, self.suffix)
        )
        return rf"{prefix}\d+{suffix}"

    @property
    def is_verl(self) -> bool:
        return re.fullmatch(VERL, self.prefix, re.I) is not None


def _padding(number: str) -> int:
    return len(number) if number.startswith("0") else 1


CONVENTIONS = {
    "verl": (
        Part("model_world_size_1_rank_", ".pt", "model"),
        Part("optim_world_size_1_rank_", ".pt", "optimizer"),
        Part("extra_state_world_size_1_rank_", ".pt"),
    ),
    "accelerate": (
        Part("pytorch_model_fsdp_rank", ".bin", "model"),
        Part("optimizer_0_rank", ".bin", "optimizer"),
        Part("extra_state_rank", ".bin"),
    ),
}


def parse_pattern(given: Any) -> str:
    if not isinstance(given, str) or given.count("{rank}") != 1 or "/" in given:
        raise kit.OptionError(
            f"A pattern is a file name with {{rank}} in it once, and {given!r} is not."
        )
    return given


def parse_names(given: Any) -> tuple[Part, ...]:
    if isinstance(given, str) and given in CONVENTIONS:
        return CONVENTIONS[given]
    if given == "torchtitan":
        return Part.item("model"), Part.item("optimizer")
    if "{rank}" not in str(given) or "*" in str(given):
        raise kit.OptionError(
            "files must be verl, accelerate, torchtitan or a name such as 'rank{rank}.pt', "
            f"not {given!r}."
        )
    prefix, suffix = parse_pattern(given).split("{rank}")
    return (Part(prefix, suffix),)


def assembled(parts: Sequence[Part], saved: Sequence[Any]) -> dict[Any, Any]:
    """One tree from what one rank saved in each of its files."""
    if len(parts) == 1 and parts[0].key is None:
        return kit.trees.like(saved[0], saved[0])
    tree: dict[Any, Any] = {}
    for part, held in zip(parts, saved, strict=True):
        tree |= held if part.key is None else {part.key: held}
    return tree


def divided(parts: Sequence[Part], tree: Mapping[Any, Any]) -> dict[Part, Any]:
    """The inverse of `assembled`. New entries go into the last file that holds several."""
    if parts[0].is_item:
        items.require_file_names(tree)
        return {Part.item(key): value for key, value in tree.items()}
    homes = {key: part for part in parts for key in (part.keys if part.key is None else [part.key])}
    spare = next((part for part in reversed(parts) if part.key is None), None)
    if spare is None:
        style = "verl" if parts[0].is_verl else "accelerate"
        prefix = re.sub("model|optim(izer)?", "extra_state", parts[0].prefix, flags=re.I)
        renamed = prefix != parts[0].prefix and not prefix.startswith("pytorch")
        spare = evolve(parts[0], prefix=prefix, key=None) if renamed else CONVENTIONS[style][-1]
        parts = [*parts, spare]
    held: dict[Part, dict[Any, Any]] = {part: {} for part in parts}
    for key, value in tree.items():
        held[homes.get(key, spare)][key] = value
    return {
        part: kit.trees.like(tree, entries) if part.key is None else entries[part.key]
        for part, entries in held.items()
        if entries or (part.key is None and not tree)
    }
