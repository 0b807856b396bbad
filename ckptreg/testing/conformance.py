"""The tests that every format must pass."""

import tracemalloc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from ckptreg.contract import Abilities
from ckptreg.errors import CkptregError, PluginError, some
from ckptreg.layout import Layout, Rule, Split
from ckptreg.reading import sidecar
from ckptreg.reading.rules import read
from ckptreg.registry import registry
from ckptreg.storage.local import LocalFile
from ckptreg.storage.location import Location
from ckptreg.testing import models
from ckptreg.testing.comparing import assert_same
from ckptreg.testing.properties import (
    check_chain,
    check_no_silent_loss,
    check_training_state,
    for_all,
    quantized_cases,
    sharded_output,
    staged_cases,
    unrestricted_cases,
)
from ckptreg.testing.round_trip import Output, RoundTrip, Subject
from ckptreg.testing.snapshot import Bits, Snapshot
from ckptreg.testing.subjects import testable_formats

if TYPE_CHECKING:  # `ckptreg selftest` runs these tests where there is no pytest
    import pytest

DAMAGES = ("missing", "empty", "halved")
LLAMA_TESTS = (
    "holds_a_real_model",
    "detects_its_own_files",
    "claims_no_other_files",
    "writes_the_same_bytes_every_time",
    "overwriting_leaves_no_old_files",
    "refuses_a_damaged_file",
)
"""The tests that a format can pass though it takes only real models."""

# No loader asks for these, so nothing shows that one is missing.
_OUR_FILES = (sidecar.NAME, "ckptreg_extra.pt")


class FormatConformance:
    """Subclass it in a test module, and name an installed format that is read and written.

    class TestMine(FormatConformance):
        format = "mine"
    """

    format: ClassVar[str]
    write_options: ClassVar[Mapping[str, Any]] = {}
    read_options: ClassVar[Mapping[str, Any]] = {}
    abilities: ClassVar[Abilities | None] = None
    """What the format holds under `write_options`, if that is not what its writer declares."""
    partners: ClassVar[Sequence[str] | None] = None
    """The formats to convert to and from. By default, all others that are installed."""

    def pytest_generate_tests(self, metafunc: "pytest.Metafunc") -> None:
        if "partner" in metafunc.fixturenames:
            metafunc.parametrize("partner", self.partners or self._others())
        if "damage" in metafunc.fixturenames:
            metafunc.parametrize("damage", DAMAGES)

    @property
    def subject(self) -> Subject:
        can = self.abilities or Subject(self.format).can
        return Subject(self.format, can, self.write_options, self.read_options)

    def test_keeps_the_training_state(self) -> None:
        """The scheduler and each step count come back, or are reported as the abilities say."""
        check_training_state(self.subject)

    def test_round_trip(self) -> None:
        """The format gives back the same bits, and loses exactly what its abilities leave out."""
        check_chain(0.3, self.subject)

    def test_resharding(self) -> None:
        """The format's own output converts to another layout."""
        check_chain(0.12, self.subject, self.subject)

    def test_converts_to(self, partner: str) -> None:
        check_chain(0.06, self.subject, Subject(partner))

    def test_converts_from(self, partner: str) -> None:
        check_chain(0.06, Subject(partner), self.subject)

    def test_holds_a_real_model(self) -> None:
        """A Llama and its optimizer survive being split by the architecture's rules."""
        with _llama(self.subject) as trip:
            trip.convert(sharded_output(self.subject))
            trip.convert(Output(self.subject))

    def test_loses_nothing_silently(self) -> None:
        """Given more than it declares, the format refuses, warns, or is exact."""
        for_all(unrestricted_cases(self.subject), check_no_silent_loss, 0.2, self.subject)

    def test_keeps_stages_and_experts(self) -> None:
        """With weights that lie only on some ranks, the format refuses or is exact."""
        for_all(staged_cases(self.subject), check_no_silent_loss, 0.08, self.subject)

    def test_keeps_quantized_weights(self) -> None:
        """With codes and scales, the format refuses or is exact."""
        for_all(quantized_cases(self.subject), check_no_silent_loss, 0.08, self.subject)

    def test_detects_its_own_files(self) -> None:
        _assert_detected(self.subject)

    def test_claims_no_other_files(self, tmp_path: Path) -> None:
        for other in self._others():
            _assert_still_detected(other, *(offer.item for offer in registry().readers))
        reader = registry().reader(self.format).item
        (tmp_path / "empty").mkdir()
        (tmp_path / "notes.txt").write_text("This is no checkpoint.\n")
        for name in ("empty", "notes.txt", "absent", "."):
            match = reader.detect(Location.of(tmp_path / name))
            assert match is None, f"{self.format} claims {name!r}: {match}"

    def test_is_lazy(self) -> None:
        """Neither opening a checkpoint nor planning one reads its tensors."""
        subject = self.subject
        weights = {f"{n}.weight": Bits.noise(subject.dtype, (1024, 1024), n) for n in range(4)}
        limit = sum(len(bits.data) for bits in weights.values()) // 8
        axes = sharded_output(subject).layout.axes
        output = Output(subject, Layout(axes, [Rule("*", {"tp": Split(0)})]))
        with RoundTrip.of(Snapshot(model=weights)) as trip:
            trip.convert(output)
            with _reading_less_than(limit, "Opening"):
                trip.checkpoint = trip.open(output)
            with _reading_less_than(limit, "Planning"):
                trip.write(output, dry_run=True)

    def test_writes_the_same_bytes_every_time(self) -> None:
        with _llama(self.subject) as trip:
            trip.write(sharded_output(self.subject), jobs=1)
            trip.write(sharded_output(self.subject), jobs=3, max_memory="96K")
            first, second = (_contents(path.parent) for path in trip.paths)
        differing = [name for name in {*first, *second} if first.get(name) != second.get(name)]
        assert not differing, f"Two runs differ in {sorted(differing)}."

    def test_overwriting_leaves_no_old_files(self) -> None:
        """Writing fewer ranks over more leaves no file that a reader could take for a new one."""
        wide = sharded_output(self.subject)
        narrow = Output(self.subject, as_file=wide.as_file)
        with _llama(self.subject) as trip:
            trip.write(narrow)
            trip.write(wide)
            trip.rewrite(narrow, overwrite=True)
            fresh, reused = (_contents(path.parent) for path in trip.paths)
        left = sorted(map(str, reused.keys() - fresh.keys()))
        assert not left, f"Overwriting leaves {some(left)}. Plan.replaces must match them."

    def test_refuses_a_damaged_file(self, damage: str) -> None:
        """With any one file damaged, the reader refuses with a reason, or did not need it."""
        output = sharded_output(self.subject)
        with _llama(self.subject) as trip:
            trip.convert(output)
            folder, refusals = trip.paths[-1].parent, 0
            files = [item for item in _contents(folder).items() if item[0].name not in _OUR_FILES]
            for name, data in files[:: len(files) // 16 + 1]:
                file = folder / name
                file.write_bytes(data[: len(data) // 2 if damage == "halved" else 0])
                if damage == "missing":
                    file.unlink()
                try:
                    assert_same(trip.snapshot(trip.open(output)), trip.expected)
                except (PluginError, AssertionError) as error:
                    raise AssertionError(f"{name} is {damage}, and is not refused.") from error
                except CkptregError:
                    refusals += 1
                file.write_bytes(data)
        assert refusals, f"{self.format} reads the checkpoint whichever file is {damage}."

    def _others(self) -> list[str]:
        return [name for name in testable_formats() if name != self.format]


def _llama(subject: Subject) -> AbstractContextManager[RoundTrip]:
    model = models.llama(subject.dtype)
    return RoundTrip.of(model.snapshot, config=model.config)


def _assert_detected(subject: Subject) -> None:
    with _llama(subject) as trip:
        trip.write(sharded_output(subject))
        origin = read(trip.paths[-1], **subject.read_options).origin
    assert origin is not None
    own = registry().reader(subject.name).item.name
    assert origin.format == own, f"{own} is taken for {origin.format}, as {origin.reason}."


@cache
def _assert_still_detected(name: str, *readers: object) -> None:
    """Every reader takes part in detection, so one pass serves the tests of them all."""
    _assert_detected(Subject(name))


def _contents(folder: Path) -> dict[Path, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}


@contextmanager
def _reading_less_than(limit: int, action: str) -> Iterator[None]:
    """Fail if the block reads or holds `limit` bytes. A plugin may open files by itself."""
    sizes, read_into = [], LocalFile.read_into

    def counted(file: LocalFile, offset: int, buffer: memoryview) -> None:
        sizes.append(len(buffer))
        read_into(file, offset, buffer)

    tracemalloc.start()
    try:
        with mock.patch.object(LocalFile, "read_into", counted):
            yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(sum(sizes), peak) < limit, f"{action} read {sum(sizes)} bytes, and held {peak}."
