"""`ckptreg diff`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from functools import partial

import ckptreg
from ckptreg.cli import flags, terminal
from ckptreg.cli.parser import Parser
from ckptreg.reading.opening import open_checkpoint
from ckptreg.reading.rules import load_rules
from ckptreg.sizes import format_size
from ckptreg.verify.diff import Diff, open_pair

_MISSING_SHOWN = 10  # for each part: an absent optimizer would bury the differences in values

EXAMPLES = """
# Compare the weights, across formats and layouts
ckptreg diff run/step_900 model.safetensors --only model
# Compare by value, after a cast
ckptreg diff run/step_900 out --ignore-dtype --rtol 0.01
"""


def add_arguments(parser: Parser) -> None:
    parser.value("a", "A", "One checkpoint.")
    parser.value("b", "B", "The other, in any format and layout.")
    parser.heading("what counts as equal")
    parser.value("--atol", "X", "Allow this absolute difference.", type=float)
    parser.value("--rtol", "X", "Allow this difference, relative to B.", type=float)
    parser.switch("--ignore-dtype", "Compare tensors of different dtypes by value.")
    parser.switch("--by-error", "Dequantize, and rank the tensors by relative error.")
    flags.add_filters(parser)
    parser.heading("how to read")
    parser.value("--from-a", "FMT", "A's format. Detected if not given.")
    parser.value("--from-b", "FMT", "B's format.")
    parser.repeated("-r --read-option", "KEY=VALUE", "An option of both readers.")
    parser.repeated("--read-a", "KEY=VALUE", "An option of A's reader alone.")
    parser.repeated("--read-b", "KEY=VALUE", "An option of B's reader alone.")
    flags.add_rules(parser)
    flags.add_resources(parser)


def run(args: Namespace) -> int:
    rules, shared = load_rules(args.rules), flags.pairs("-r", args.read_option)
    for_a, for_b = flags.pairs("--read-a", args.read_a), flags.pairs("--read-b", args.read_b)
    with flags.resources(args, "Comparing") as resources:
        a, b = open_pair(
            partial(open_checkpoint, args.a, args.from_a, shared | for_a, rules),
            partial(open_checkpoint, args.b, args.from_b, shared | for_b, rules),
        )
        result = ckptreg.diff(
            a,
            b,
            atol=args.atol,
            rtol=args.rtol,
            ignore_dtype=args.ignore_dtype,
            by_error=args.by_error,
            only=args.only,
            exclude=args.exclude,
            **resources,
        )
    for message in result.warnings:
        terminal.say_stderr("warning", message)
    if args.json:
        terminal.say_json(result.to_dict())
    elif not (args.quiet and result.equal):
        exact = args.atol is None and args.rtol is None and not (args.ignore_dtype or args.by_error)
        _say_diff(result, exact, args.verbose)
        for hint in _hints(result):
            terminal.say_stderr("note", hint)
    return 0 if result.equal else 1


def _hints(result: Diff) -> Iterator[str]:
    """Name the flags that set aside what an export is expected to differ in."""
    found = {(each.key.partition("/")[0], each.kind) for each in result.differences}
    if ("model", "dtype") in found:
        yield "--ignore-dtype compares the tensors of different dtypes by value."
    if any(part == "optim" and kind.startswith("only-in") for part, kind in found):
        yield "--only model compares the weights alone."


def _say_diff(result: Diff, exact: bool, verbose: bool) -> None:
    missing: Counter[tuple[str, str]] = Counter()
    for each in result.differences:
        group = each.key.partition("/")[0], each.message
        missing[group] += each.kind.startswith("only-in") and not verbose
        if missing[group] <= _MISSING_SHOWN:
            terminal.say(each)
    for (part, where), count in missing.items():
        if count > _MISSING_SHOWN:
            terminal.say(f"{part}: {count - _MISSING_SHOWN} more {where}; -v lists them")
    for fault in result.faults:
        terminal.say(fault.message)
    outcome = terminal.counted(len(result.differences) + len(result.faults), "difference")
    if result.equal:
        outcome = "Equal, bit for bit" if exact else "Equal in value, within the tolerance"
    terminal.say(f"{outcome}: compared {result.tensors} tensors, {format_size(result.nbytes)}.")
