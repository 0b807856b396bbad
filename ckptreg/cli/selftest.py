"""`ckptreg selftest`."""

import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from ckptreg.cli import terminal
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError, UnsupportedError

if TYPE_CHECKING:
    from ckptreg.testing.selftest import Check, Failure

EXAMPLES = """
# Test every installed format
ckptreg selftest
# Test one format more thoroughly, against all others
ckptreg selftest dcp --all-pairs
"""
_EXAMPLES_IF_NAMED, _EXAMPLES_FOR_ALL = 100, 25
_SECONDS_BETWEEN_LINES = 5

Results = Mapping[tuple[str, str], bool]


def add_arguments(parser: Parser) -> None:
    parser.value("names", "FMT", "The formats to test. By default, all.", nargs="*", default=())
    parser.switch("--all-pairs", "Convert to and from every other format, and not only a few.")
    about = (
        "How thorough to be: each test draws a share of N checkpoints. "
        f"By default {_EXAMPLES_IF_NAMED} for formats that are named, and else {_EXAMPLES_FOR_ALL}."
    )
    parser.value("--examples", "N", about, type=int)


def run(args: Namespace) -> int:
    default = _EXAMPLES_IF_NAMED if args.names else _EXAMPLES_FOR_ALL
    examples = default if args.examples is None else args.examples
    if examples < 1:
        raise OptionError(f"--examples takes a number from 1, and got {examples}.")
    started = time.perf_counter()
    # These import torch, which would slow --help.
    from ckptreg.registry import registry
    from ckptreg.testing.selftest import Suite, without_traces
    from ckptreg.testing.subjects import catalog_name

    names = list(dict.fromkeys(map(catalog_name, args.names)))
    with without_traces():
        suite = Suite.of(names, examples, args.all_pairs)
        limits = {name: limit.reason for name, limit in suite.limits.items()}
        if not suite.checks:
            reasons = " ".join(f"{name}: {reason}" for name, reason in limits.items())
            raise UnsupportedError(f"There is nothing to test. {reasons}")
        failures = suite.run((lambda check: None) if args.quiet else _Progress(len(suite.checks)))
    for broken in () if names else registry().broken:
        limits[broken.plugin] = f"Its plugin is broken: {broken.error}"
    results = {(check.source, check.target): True for check in suite.checks}
    results |= {(failure.source, failure.target): False for failure in failures}
    seconds = time.perf_counter() - started
    if args.json:
        terminal.say_json(
            {
                "ok": not failures,
                "pairs": [{"source": a, "target": b, "ok": ok} for (a, b), ok in results.items()],
                "limits": limits,
                "failures": [attrs.asdict(failure) for failure in failures],
                "seconds": seconds,
            }
        )
    else:
        _say_failures(failures)
        _say_pairs(results)
        if limits:
            terminal.say()
            terminal.say("Not tested in full:")
            terminal.say_table(limits.items(), 2)
        terminal.say()
        passed = f"{sum(results.values())} of {terminal.counted(len(results), 'pair')}"
        terminal.say(f"{passed} passed, in {seconds:.0f} s.")
    return 1 if failures else 0


class _Progress:
    """Prints a line every few seconds, which suits a terminal and a batch log alike."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._last = total, 0, time.monotonic()

    def __call__(self, check: "Check") -> None:
        self._done += 1
        if time.monotonic() - self._last > _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            where = f"{self._done} of {self._total}, {check.source} to {check.target}"
            terminal.say_stderr("testing", where)


def _say_failures(failures: Sequence["Failure"]) -> None:
    for failure in failures:
        terminal.say(f"FAILED {failure.source} to {failure.target}: {failure.check}")
        lines = failure.error.splitlines()
        if failure.example:
            lines += ["Smallest example:", *(f"  {each}" for each in failure.example.splitlines())]
        for line in [*lines, f"Repeat with: {failure.repeat}"]:
            terminal.say(f"  {line}")
        terminal.say()


def _say_pairs(results: Results) -> None:
    """Print a row for each source. Targets have their rows' numbers, so that many fit."""
    names = sorted({name for pair in results for name in pair})
    marks = {True: "ok", False: "X", None: "."}
    rows = [
        [f"{number:2} {source}", *(marks[results.get((source, target))] for target in names)]
        for number, source in enumerate(names, 1)
    ]
    width = max(len(row[0]) for row in rows)
    for label, *cells in [["   from \\ to", *map(str, range(1, len(names) + 1))], *rows]:
        terminal.say(f"{label:{max(width, 12)}}" + "".join(f"{cell:>3}" for cell in cells))
    terminal.say("ok: passed   X: failed   .: not run")
