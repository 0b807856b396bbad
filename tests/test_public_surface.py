"""The names, arguments and flags that users may rely on. Lines may be added, and never changed.

After adding something, `python -m tests.test_public_surface` appends its lines to the pinned file.
"""

import inspect
from collections import Counter
from pathlib import Path

import attrs

import ckptreg
import ckptreg.testing
from ckptreg.catalog import Format
from ckptreg.checkpoint.checkpoint import Origin
from ckptreg.cli.main import COMMANDS, parser_of
from ckptreg.notes import Fault, Note
from ckptreg.pipeline.convert import RunOptions
from ckptreg.plan import Estimate
from ckptreg.verify.check import Check
from ckptreg.verify.diff import Diff, Mismatch
from ckptreg.verify.digest import Digest

RESULTS = (
    *(ckptreg.Report, ckptreg.Checkpoint, ckptreg.Optimizer, ckptreg.Layout),
    *(Estimate, Note, Check, Fault, Diff, Mismatch, Digest, Format, Origin),
    ckptreg.Tensor,
)
PINNED = Path(__file__).parent / "public_surface.txt"
METHODS = {
    ckptreg.Checkpoint: ("from_state_dict", "to_state_dict", "tensors"),
    ckptreg.Layout: ("parse", "from_fsdp_config"),
    **dict.fromkeys([ckptreg.Report, Check, Diff, Digest, Format], ("to_dict",)),
    ckptreg.Tensor: (
        *("read", "tobytes", "item", "narrow", "reshape"),
        *("flatten", "permute", "take", "cast", "concat"),
    ),
}
# Keywords that a released function gained. Each has a line of its own, so that no line changes.
ADDED_KEYWORDS = {ckptreg.diff: ("by_error",)}
# Likewise, these get lines of their own, so that the released lines stay as they are.
ADDED_SPELLINGS = ("-f", "--force", "-j", "-n", "-o")
ADDED_VALUES = {("deepspeed", "stage"): "0|"}


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    later = [each for each in bare if each.name in ADDED_KEYWORDS.get(function, ())]
    first = found.replace(
        parameters=[each for each in bare if each not in later], return_annotation=found.empty
    )
    return "\n".join([str(first), *(f"    {each.kind.description} {each}" for each in later)])


def library():
    for module in ckptreg, ckptreg.transforms, ckptreg.testing:
        for name in sorted(module.__all__):
            item = getattr(module, name)
            has_arguments = inspect.isfunction(item) or item in (
                ckptreg.StorageReader,
                ckptreg.StorageWriter,
            )
            yield f"{module.__name__}.{name}{signature(item) if has_arguments else ''}"
    for kind, names in METHODS.items():
        yield from (f"{kind.__name__}.{name}{signature(getattr(kind, name))}" for name in names)
    for kind in RESULTS:
        yield from (f"{kind.__name__}.{field.name}" for field in attrs.fields(kind))
        members = {name: member for base in kind.__mro__ for name, member in vars(base).items()}
        derived = (name for name, member in members.items() if isinstance(member, property))
        yield from (f"{kind.__name__}.{name}" for name in derived)
    yield from (f"convert(**run): {name}" for name in RunOptions.__annotations__)


def command_line():
    yield from sorted(
        f"ckptreg --json kind {kind.__name__}"
        for kind in ckptreg.CkptregError.__subclasses__()
        if kind.__module__ == "ckptreg.errors"
    )
    for command in sorted(COMMANDS):
        for action in parser_of(command)._actions:
            first = [flag for flag in action.option_strings if flag not in ADDED_SPELLINGS]
            yield f"ckptreg {command} {' '.join(first) or action.metavar}"
            yield from (
                f"ckptreg {command} {flag}" for flag in action.option_strings if flag not in first
            )
    for name, found in ckptreg.formats().items():
        for verb in "read", "write":
            for option in found.to_dict()[f"{verb}_options"] or ():
                later = ADDED_VALUES.get((name, option["name"]), "")
                yield f"{name} -{verb[0]} {option['name']}={option['values'].removeprefix(later)}"
                if later and option["values"].startswith(later):
                    yield f"{name} -{verb[0]} {option['name']}={later.rstrip('|')}"


def surface():
    return "\n".join([*library(), *command_line()]).splitlines()


def test_the_surface_is_the_pinned_one():
    assert sorted(surface()) == sorted(PINNED.read_text().splitlines())


if __name__ == "__main__":
    added = Counter(surface()) - Counter(PINNED.read_text().splitlines())
    with PINNED.open("a") as file:
        file.writelines(f"{line}\n" for line in added.elements())
