"""`ckptreg diff`."""

from collections import Counter
from typing import Annotated

from cyclopts import Parameter

import ckptreg
from ckptreg.api.diffing import Diff
from ckptreg.api.reading import open_checkpoint
from ckptreg.api.rules import load_rules
from ckptreg.cli import flags, terminal
from ckptreg.engine.settings import DEFAULT_MEMORY
from ckptreg.sizes import format_size

_MISSING_SHOWN = 10  # for each part: an absent optimizer would bury the differences in values


def diff(
    a: Annotated[str, Parameter(help="One checkpoint.")],
    b: Annotated[str, Parameter(help="The other, in any format and layout.")],
    /,
    *,
    atol: Annotated[float | None, Parameter(help="Allow this absolute difference.")] = None,
    rtol: Annotated[float | None, Parameter(help="Allow this difference, relative to B.")] = None,
    ignore_dtype: Annotated[bool, Parameter(help="Judge two dtypes by their values.")] = False,
    only: flags.OnlyLabels = None,
    exclude: flags.ExcludeLabels = None,
    from_a: Annotated[str | None, Parameter(help="A's format. Detected if not given.")] = None,
    from_b: Annotated[str | None, Parameter(help="B's format.")] = None,
    read_a: Annotated[
        list[str] | None, Parameter(name=["-r", "--read-a"], help="KEY=VALUE for A's reader.")
    ] = None,
    read_b: Annotated[list[str] | None, Parameter(help="KEY=VALUE for B's reader.")] = None,
    rules: flags.Rules = None,
    max_memory: flags.MaxMemory = DEFAULT_MEMORY,
    jobs: flags.Jobs = None,
    as_json: flags.Json = False,
) -> int:
    """Compare two checkpoints, bit for bit by default. Exits with 1 if they differ."""
    splits = load_rules(rules or ())
    with terminal.progress_bar() as progress:
        result = ckptreg.diff(
            open_checkpoint(a, from_a, flags.pairs("--read-a", read_a), splits),
            open_checkpoint(b, from_b, flags.pairs("--read-b", read_b), splits),
            atol=atol,
            rtol=rtol,
            ignore_dtype=ignore_dtype,
            only=only or (),
            exclude=exclude or (),
            max_memory=max_memory,
            jobs=jobs,
            progress=progress,
        )
    for message in result.warnings:
        terminal.complain("warning", message)
    if as_json:
        terminal.say_json(result.to_dict())
    else:
        _say_diff(result, exact=atol is None and rtol is None and not ignore_dtype)
    return 0 if result.equal else 1


def _say_diff(result: Diff, exact: bool) -> None:
    missing: Counter[tuple[str, str]] = Counter()
    for each in result.differences:
        group = each.key.partition("/")[0], each.message
        missing[group] += each.kind.startswith("only-in")
        if missing[group] <= _MISSING_SHOWN:
            terminal.say(each)
    for (part, where), count in missing.items():
        if count > _MISSING_SHOWN:
            terminal.say(f"{part}: {count - _MISSING_SHOWN} more {where}; --json lists them")
    for fault in result.faults:
        terminal.say(fault.message)
    count = len(result.differences) + len(result.faults)
    verdict = f"{count} difference{'s' * (count > 1)}"
    if result.equal:
        verdict = "Equal, bit for bit" if exact else "Equal in value, within the tolerance"
    terminal.say(f"{verdict}: compared {result.tensors} tensors, {format_size(result.nbytes)}.")
