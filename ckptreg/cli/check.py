"""`ckptreg check`."""

from typing import Annotated

from cyclopts import Parameter

import ckptreg
from ckptreg.cli import flags, terminal
from ckptreg.engine.settings import DEFAULT_MEMORY
from ckptreg.sizes import format_size


def check(
    path: Annotated[str, Parameter(help="The checkpoint.")],
    /,
    *,
    src_fmt: flags.From = None,
    read_options: flags.ReadOptions = None,
    rules: flags.Rules = None,
    allow_inf: Annotated[
        list[str] | None, Parameter(help="A glob for tensors, such as masks, that may be infinite.")
    ] = None,
    max_memory: flags.MaxMemory = DEFAULT_MEMORY,
    jobs: flags.Jobs = None,
    as_json: flags.Json = False,
) -> int:
    """Read all of a checkpoint and list its faults. Exits with 1 if it has any."""
    with terminal.progress_bar() as progress:
        result = ckptreg.check(
            path,
            src_fmt,
            src_options=flags.pairs("-r", read_options),
            rules=rules or (),
            allow_inf=allow_inf or (),
            max_memory=max_memory,
            jobs=jobs,
            progress=progress,
        )
    terminal.say_notes(result.notes)
    if as_json:
        terminal.say_json(result.to_dict())
    elif result.ok:
        read = f"{result.tensors} tensors, {format_size(result.nbytes)}"
        terminal.say(f"No fault in {result.path} ({result.format}): {read}.")
    else:
        for fault in result.faults:
            terminal.say(f"{fault.kind}: {fault.message}")
        terminal.say(
            f"{len(result.faults)} fault{'s' * (len(result.faults) > 1)} in {result.path}."
        )
    return 0 if result.ok else 1
