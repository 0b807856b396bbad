"""Flags that several commands share."""

from collections.abc import Iterable
from typing import Annotated

from cyclopts import Parameter

from ckptreg.errors import OptionError

From = Annotated[
    str | None, Parameter(name="--from", help="The source's format. Detected if not given.")
]
ReadOptions = Annotated[
    list[str] | None,
    Parameter(name=["-r", "--read-option"], help="KEY=VALUE for the reader. May be repeated."),
]
Rules = Annotated[
    str | None,
    Parameter(help="How tensors are split: a TOML file, or a checkpoint with full shapes."),
]
OnlyLabels = Annotated[
    list[str] | None, Parameter(help="Only what matches a glob, such as model or 'layers.0.*'.")
]
ExcludeLabels = Annotated[
    list[str] | None, Parameter(help="All but what matches a glob, such as extra/rng.")
]
MaxMemory = Annotated[str, Parameter(help="The budget for tensor bytes, such as 64M.")]
Jobs = Annotated[int | None, Parameter(help="Threads. By default one a core, from 2 to 8.")]
Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]


def pairs(flag: str, given: Iterable[str] | None) -> dict[str, str]:
    """The arguments of a repeated `flag KEY=VALUE`."""
    found: dict[str, str] = {}
    for text in given or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise OptionError(f"{flag} takes two sides joined by =, and got {text!r}.")
        if found.setdefault(key, value) != value:
            raise OptionError(f"{flag} is given twice for {key!r}.")
    return found
