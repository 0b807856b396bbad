"""`ckptreg digest`."""

from typing import Annotated

from cyclopts import Parameter

import ckptreg
from ckptreg.api.reading import open_checkpoint
from ckptreg.api.rules import load_rules
from ckptreg.cli import flags, terminal
from ckptreg.engine.settings import DEFAULT_MEMORY


def digest(
    path: Annotated[str, Parameter(help="The checkpoint.")],
    /,
    *,
    src_fmt: flags.From = None,
    read_options: flags.ReadOptions = None,
    rules: flags.Rules = None,
    only: flags.OnlyLabels = None,
    exclude: flags.ExcludeLabels = None,
    tensors: Annotated[bool, Parameter(help="List each tensor's digest too.")] = False,
    max_memory: flags.MaxMemory = DEFAULT_MEMORY,
    jobs: flags.Jobs = None,
    as_json: flags.Json = False,
) -> None:
    """Hash a checkpoint's tensors, to the same result in any format and layout."""
    options = flags.pairs("-r", read_options)
    with terminal.progress_bar() as progress:
        result = ckptreg.digest(
            open_checkpoint(path, src_fmt, options, load_rules(rules or ())),
            only=only or (),
            exclude=exclude or (),
            max_memory=max_memory,
            jobs=jobs,
            progress=progress,
        )
    for message in (*result.warnings, *(fault.message for fault in result.faults)):
        terminal.complain("warning", message)
    if as_json:
        terminal.say_json(result.to_dict())
        return
    for label, hashed in (
        [*sorted(result.tensors.items()), *result.parts.items()] if tensors else ()
    ):
        terminal.say(f"{hashed}  {label}")
    terminal.say(result.whole)
