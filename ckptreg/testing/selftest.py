"""Running the suite without pytest, for `ckptreg selftest`."""

import inspect
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import permutations
from pathlib import Path

import hypothesis.configuration
from attrs import frozen
from hypothesis import Phase, settings

from ckptreg.catalog import formats
from ckptreg.testing import conformance
from ckptreg.testing.conformance import FormatConformance
from ckptreg.testing.properties import check_chain, check_llama
from ckptreg.testing.round_trip import Subject
from ckptreg.testing.subjects import HUBS, Limit, limit_of, pairs

_PAIR_FRACTION = 0.12


@frozen
class Check:
    """One test of a pair. A format's own tests have it on both sides."""

    source: str
    target: str
    name: str
    run: Callable[[], None]


@frozen
class Failure:
    source: str
    target: str
    check: str
    error: str
    example: str | None
    """The smallest checkpoint and layouts that fail. Only a format's first failure has them."""
    repeat: str
    """The command that runs it again."""


@frozen
class Suite:
    checks: Sequence[Check]
    limits: Mapping[str, Limit]
    examples: int

    @staticmethod
    def of(names: Sequence[str], examples: int, all_pairs: bool) -> "Suite":
        """Plan the tests of these formats, or of all. Named formats also meet each other."""
        chosen = names or list(formats())
        limits = {name: limit for name in chosen if (limit := limit_of(name))}
        tested = [name for name in chosen if name not in limits or limits[name].takes_a_llama]
        partners = [name for name in (formats() if all_pairs else HUBS) if not limit_of(name)]
        routes = [*pairs(tested, partners), *permutations(tested if names or all_pairs else (), 2)]
        # Damaging each file in every way would take a third of a run of all formats.
        damages = conformance.DAMAGES if names else conformance.DAMAGES[-1:]
        # The tests of a format that regroups turn to the Llama by themselves.
        refusing = {name for name in tested if name in limits and not Subject(name).regroups}
        checks = [each for name in tested for each in _own_checks(name, name in refusing, damages)]
        for route in dict.fromkeys(routes):
            subjects = list(map(Subject, route))
            if limits.keys().isdisjoint(route):
                run = partial(check_chain, _PAIR_FRACTION, *subjects)
                checks.append(Check(*route, "generated_checkpoints", run))
            else:
                checks.append(Check(*route, "real_model", partial(check_llama, *subjects)))
        return Suite(checks, limits, examples)

    def run(self, progress: Callable[[Check], None]) -> list[Failure]:
        """Run every check, calling `progress` before each."""
        failures: list[Failure] = []
        for check in self.checks:
            progress(check)
            # Shrinking takes seconds, so each faulty format gets it once.
            shown = {f.source for f in failures if f.example and f.source == f.target}
            shrink = shown.isdisjoint({check.source, check.target})
            try:
                with _profile(self.examples, shrink):
                    check.run()
            except Exception as error:
                failures.append(self._failure(check, error, shrink))
        return failures

    def _failure(self, check: Check, error: Exception, is_shrunk: bool) -> Failure:
        names = dict.fromkeys([check.source, check.target])
        repeat = shlex.join(["ckptreg", "selftest", *names, "--examples", str(self.examples)])
        notes = [note for note in getattr(error, "__notes__", ()) if "model: " in note]
        message = str(error) if isinstance(error, AssertionError) else repr(error)
        case = notes[0].partition("case=")[2] if notes and is_shrunk else ""
        example = inspect.cleandoc(case.rstrip(",)\n")) or None
        return Failure(check.source, check.target, check.name, message, example, repeat)


def _own_checks(name: str, only_llama: bool, damages: Sequence[str]) -> Iterator[Check]:
    tests = type(name, (FormatConformance,), {"format": name})()
    for title in (title for title in vars(FormatConformance) if title.startswith("test_")):
        test, label = getattr(tests, title), title.removeprefix("test_")
        arguments = list(inspect.signature(test).parameters)
        if arguments == ["partner"] or (only_llama and label not in conformance.LLAMA_TESTS):
            continue
        if arguments == ["damage"]:
            yield from (Check(name, name, label, partial(test, d)) for d in damages)
        else:
            yield Check(name, name, label, partial(_in_a_folder, test) if arguments else test)


def _in_a_folder(test: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="ckptreg-") as folder:
        test(Path(folder))


@contextmanager
def _profile(examples: int, shrink: bool) -> Iterator[None]:
    """Have Hypothesis draw the same examples on every run."""
    before = settings.get_current_profile_name()
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    settings.register_profile(
        "ckptreg-selftest",
        max_examples=examples,
        phases=phases,
        derandomize=True,
        database=None,
        print_blob=False,
    )
    settings.load_profile("ckptreg-selftest")
    try:
        yield
    finally:
        settings.load_profile(before)


@contextmanager
def without_traces() -> Iterator[None]:
    """Keep Hypothesis's cache out of the working directory."""
    with tempfile.TemporaryDirectory(prefix="ckptreg-") as folder:
        hypothesis.configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            hypothesis.configuration.set_hypothesis_home_dir(None)
