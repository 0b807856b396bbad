"""The transform that gives parameters other names."""

import re
from collections.abc import Collection, Mapping
from itertools import accumulate

from attrs import frozen

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.checkpoint.globs import suggestion
from ckptreg.checkpoint.quantized import part_moves
from ckptreg.checkpoint.renaming import parameter_names, rename_parameters
from ckptreg.errors import OptionError, some
from ckptreg.notes import Note


@frozen
class Rename:
    """A class, so that `convert` can see that the user names parameters."""

    apply: Transform

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        return self.apply(checkpoint)


def rename(renames: Mapping[str, str]) -> Transform:
    """Rename by `{OLD: NEW}`. The first OLD that matches a name applies, and no other.

    OLD is a name, or the module that leads some names. Or it is a whole name with `*`s, and each
    `*` of NEW stands for what the one at its place in OLD matched. Scales follow their weight.
    """
    for old, new in renames.items():
        if new.count("*") > old.count("*"):
            raise OptionError(f"--rename {old}={new} has more * on the right than on the left.")

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        names = parameter_names(checkpoint)
        members = _by_module(names, set(map(_prefix, renames)))
        moves: dict[str, str] = {}
        for old, new in renames.items():
            if "*" in old:
                found = _by_pattern(names, old, new)
            else:
                start = _prefix(old)
                found = {k: _prefix(new) + k.removeprefix(start) for k in members[start]}
                found |= {old: new} if old in names else {}
            if not found:
                raise OptionError(f"--rename {old!r} matches nothing. {suggestion(old, names)}")
            if not (fresh := {name: to for name, to in found.items() if name not in moves}):
                raise OptionError(f"--rename {old!r} matches only what an earlier one renames.")
            moves |= fresh
        moves |= part_moves(checkpoint.model, moves)
        listed = some((f"{name} to {moves[name]}" for name in names if name in moves), 3)
        message = f"Renamed {len(moves)} of the model's {len(names)} entries: {listed}."
        return rename_parameters(checkpoint, moves).with_notes(Note("info", message))

    return Rename(transform)


def _prefix(module: str) -> str:
    return f"{module.removesuffix('.')}." if module else ""


def _by_module(names: Collection[str], prefixes: Collection[str]) -> dict[str, list[str]]:
    """The names that begin with each prefix. One pass serves a table with a line for each name."""
    members: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for name in names:
        for prefix in accumulate((f"{part}." for part in name.split(".")[:-1]), initial=""):
            if prefix in members:
                members[prefix].append(name)
    return members


def _by_pattern(names: Collection[str], old: str, new: str) -> dict[str, str]:
    pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.S)
    template = new.replace("{", "{{").replace("}", "}}").replace("*", "{}")
    return {k: template.format(*match.groups()) for k in names if (match := pattern.fullmatch(k))}
