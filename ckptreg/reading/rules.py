"""`read`, and the split rules that it takes, which may come from another checkpoint."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.errors import OptionError
from ckptreg.layout import Rule
from ckptreg.reading import rules_file
from ckptreg.reading.detection import for_weights
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.storage.location import Location, PathLike

RulesLike = PathLike | Mapping[str, Any] | Iterable[Rule] | Checkpoint
"""A TOML file, what it parses to, the rules themselves, or a reference model with full shapes."""

_TEXT_PROBE = 256


def read(
    path: Readable, fmt: str | None = None, *, rules: RulesLike = (), **options: Any
) -> Checkpoint:
    """Open a checkpoint, reading only its metadata. With no `fmt`, the format is detected.

    `options` are the reader's; `ckptreg formats FMT` lists them.
    """
    return open_checkpoint(path, fmt, options, load_rules(rules))


def load_rules(rules: RulesLike) -> tuple[Rule, ...]:
    """Rules from a TOML file, what such a file parses to, or a reference model's shapes."""
    if isinstance(rules, str | os.PathLike) and _is_text(file := Location.of(rules)):
        import tomllib  # slow to import

        try:
            return rules_file.load_rules(tomllib.loads(file.read_text()), str(file))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise OptionError(f"{file} is not valid TOML: {error}.") from error
    if isinstance(rules, str | os.PathLike | Checkpoint):
        rules = open_checkpoint(rules, suffices=for_weights).model
    if not isinstance(rules, Mapping):
        return tuple(rules)
    if shapes := {key: tuple(v.shape) for key, v in rules.items() if hasattr(v, "shape")}:
        names = unwrapped(shapes)
        return tuple(Rule(names[key], shape=shapes[key], exact=True) for key in shapes)
    return rules_file.load_rules(rules)


def _is_text(file: Location) -> bool:
    """Tell a rules file from a checkpoint: every container has a zero byte in its header."""
    if file.name.lower().endswith(".toml"):
        return True
    return file.is_file() and 0 not in file.open().read(0, min(file.open().size, _TEXT_PROBE))
