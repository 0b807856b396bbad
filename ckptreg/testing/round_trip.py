"""Convert one checkpoint through several formats, and compare each result with the expected one."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import Factory, define, evolve, fields_dict, frozen

from ckptreg.catalog import formats
from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.contract import Abilities
from ckptreg.errors import OptionError
from ckptreg.layout import Layout
from ckptreg.models.conventions import with_convention
from ckptreg.models.model import Model
from ckptreg.pipeline.convert import convert
from ckptreg.pipeline.report import Report
from ckptreg.reading import sidecar
from ckptreg.reading.rules import read
from ckptreg.reading.rules_file import rule_table
from ckptreg.recognition import model_of
from ckptreg.registry import registry
from ckptreg.testing.comparing import assert_same
from ckptreg.testing.expected import additions, expect, in_any_order
from ckptreg.testing.snapshot import Snapshot
from ckptreg.toolkit.stages import axes_of

_ANY_MODEL = {"model_type": "generated"}


@frozen
class Subject:
    """A format under test, the options to use it with, and what it holds under them."""

    name: str
    can: Abilities = Factory(lambda self: registry().writer(self.name).item.abilities, True)
    write_options: Mapping[str, Any] = Factory(dict)
    read_options: Mapping[str, Any] = Factory(dict)

    @property
    def suffixes(self) -> tuple[str, ...]:
        return registry().writer(self.name).item.suffixes

    @property
    def dtype(self) -> str:
        """A dtype that the format holds: float32, if it can."""
        dtypes = self.can.dtypes
        return "float32" if dtypes is None or "float32" in dtypes else min(dtypes)

    @property
    def regroups(self) -> bool:
        """Whether the optimizer gets its job's groups, which only a real model has."""
        return self.can.slots == "regrouped"

    def __repr__(self) -> str:
        return f"{self.name} {self.write_options or ''}".strip()


def two_way_formats() -> list[str]:
    """List the installed formats that can both write and read a whole model."""
    both = {name: each.writer for name, each in formats().items() if each.reader}
    return [name for name, writer in both.items() if writer and not writer.abilities.adapter]


@frozen
class Output:
    """The format, layout and form in which a checkpoint is written next."""

    subject: Subject
    layout: Layout = Factory(Layout)
    as_file: bool = False
    """Whether the destination is named like one of the format's files."""
    sidecar: bool = True
    """Whether `ckptreg.json` is left in the output."""

    def __repr__(self) -> str:
        rules = {rule.match: rule_table(rule) for rule in self.layout.rules}
        form = " as a file" * self.as_file + " without ckptreg.json" * (not self.sidecar)
        return f"<{self.subject} at {self.layout}{form} {rules or ''}".rstrip() + ">"


@define
class RoundTrip:
    folder: Path
    expected: Snapshot
    checkpoint: Checkpoint
    """The source of the next conversion: the last output, once there is one."""
    config: Mapping[str, Any] = Factory(dict)
    """The config of a model of a known family, which is then compared under `hf` names."""
    paths: list[Path] = Factory(list)
    """Where each output was written."""

    @staticmethod
    @contextmanager
    def of(
        snapshot: Snapshot,
        checkpoint: Checkpoint | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Iterator["RoundTrip"]:
        with tempfile.TemporaryDirectory(prefix="ckptreg-") as folder:
            source = checkpoint or snapshot.checkpoint()
            yield RoundTrip(Path(folder), snapshot, source, config or {})

    def convert(self, output: Output, transforms: Sequence[Transform] = ()) -> None:
        """Convert and check. `expected` must already be what `transforms` will make."""
        __tracebackhide__ = True
        self.check(output, self.write(output, transforms=transforms))

    def write(self, output: Output, **run: Any) -> Report:
        parent = self.folder / str(len(self.paths))
        parent.mkdir()
        self.paths.append(parent / f"out{output.subject.suffixes[0] if output.as_file else ''}")
        return self.rewrite(output, **run)

    def rewrite(self, output: Output, **run: Any) -> Report:
        """Write to the last output's path."""
        subject, can = output.subject, output.subject.can
        config = self.config or (_ANY_MODEL if can.config else None)
        options = {**({"config": config} if config else {}), **can.options, **subject.write_options}
        # Such a writer refuses a model that its loader does not know, unless it keeps the names.
        if can.fixed_names and not can.config:
            family = self._model(self.checkpoint).family if self.config else None
            if not family or family.tables.keys().isdisjoint(can.conventions):
                options.setdefault("names", "keep")
        # Otherwise the writer asks transformers, which is slow to start and may be missing.
        known = fields_dict(registry().writer(subject.name).item.Options)
        if subject.regroups and self.config and "param_order" in known:
            options.setdefault("param_order", list(self.expected.weights))
        report = convert(
            self.checkpoint,
            self.paths[-1],
            dst_fmt=subject.name,
            layout=output.layout,
            dst_options=options,
            fsync=False,
            **run,
        )
        if not output.sidecar and sidecar.NAME in report.files:
            (self.paths[-1] / sidecar.NAME).unlink()
        return report

    def open(self, output: Output) -> Checkpoint:
        """Open the last output. Its reader gets the split rules only if it asks for them."""
        subject, path = output.subject, self.paths[-1]
        try:
            return read(path, subject.name, **subject.read_options)
        except OptionError:
            known = fields_dict(registry().reader(subject.name).item.Options)
            if "rules" not in known or (path / sidecar.NAME).exists():
                raise
            return read(path, subject.name, **subject.read_options, rules=output.layout.rules)

    def snapshot(self, checkpoint: Checkpoint) -> Snapshot:
        if self.config:
            checkpoint = with_convention(self._model(checkpoint), "hf").checkpoint
        return Snapshot.of(checkpoint)

    def _model(self, checkpoint: Checkpoint) -> Model:
        return model_of(evolve(checkpoint, config=self.config))

    def check(self, output: Output, report: Report) -> None:
        __tracebackhide__ = True
        can, source = output.subject.can, self.checkpoint
        expected, losses = expect(self.expected, can, output.layout.world_size)
        self.checkpoint = self.open(output)
        found = self.snapshot(self.checkpoint)
        named = found
        if source.optimizer and source.optimizer.is_positional and self.checkpoint.optimizer:
            # A trainer's reader may prove the names that the source lacked.
            numbered = self.checkpoint.optimizer.numbered()
            found = self.snapshot(evolve(self.checkpoint, optimizer=numbered))
        if not (can.ties or (self.paths[-1] / sidecar.NAME).exists()):
            ties = {k: first for k, first in expected.aliases.items() if k in found.aliases}
            expected = evolve(expected, aliases=ties)
        # Each stage's files have only the order of its own parameters.
        if can.slots == "any" and not axes_of(output.layout, source.model):
            assert_same(found, expected, added=additions(can))
        else:
            assert_same(in_any_order(found), in_any_order(expected), added=additions(can))
        _assert_same_buffers(self.checkpoint, source, output)
        # The next format must also carry whatever this one has added.
        self.expected = named

        if self.paths[-1].is_file() and source.side_files:
            losses.append("no place for the files")
        if silent := [loss for loss in losses if not any(loss in w for w in report.warnings)]:
            raise AssertionError(f"{output.subject} loses {silent}, and says {report.warnings}.")
        dropped = [note.message for note in report.notes if note.kind == "dropped"]
        allowed = [*losses, "another trainer's"] if source.side_files else losses
        if undeclared := [text for text in dropped if not any(loss in text for loss in allowed)]:
            raise AssertionError(f"{output.subject} drops more than it declares: {undeclared}")
        if faults := [note.message for note in self.checkpoint.notes if note.is_fault]:
            raise AssertionError(f"{output.subject} finds faults in its own output: {faults}")

    def check_reported(self, output: Output, report: Report) -> None:
        """Check as `check` does, but let a further warning excuse differences outside the model."""
        __tracebackhide__ = True
        kept, losses = expect(self.expected, output.subject.can, output.layout.world_size)
        if all(any(loss in text for loss in losses) for text in report.warnings):
            self.check(output, report)
        else:
            found = Snapshot(model=self.snapshot(self.open(output)).model)
            assert_same(found, Snapshot(model=kept.model), added=output.subject.can.adds)


def _assert_same_buffers(found: Checkpoint, source: Checkpoint, output: Output) -> None:
    """A format need not record roles. If it does, buffers and parameters stay what they were."""
    for name in found.roles.keys() & source.roles.keys():
        new, old = found.roles[name], source.roles[name]
        # Rank files show a role only by a split, which a rule or the source's shards may ask for.
        is_split = any(output.layout.rule_for(name).placements.values())
        is_split |= len(source.model[name].shards) > 1
        if new.guessed or old.guessed or is_split:
            continue
        if (new.kind == "buffer") != (old.kind == "buffer"):
            raise AssertionError(
                f"{output.subject} makes {name} {new.kind}, and it was {old.kind}."
            )
