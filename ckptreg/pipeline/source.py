"""Opening the source of a conversion, with as much of a step folder as the conversion needs.

A part of many step folders is a checkpoint of a simpler format. A conversion that needs only that
part gets it, so that it is fast and gives the result that it gave before the trainer was known.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.checkpoint.progress import STATE_FILES
from ckptreg.contract import Reader, Writer
from ckptreg.errors import some
from ckptreg.layout import Rule
from ckptreg.models.options import KEEP
from ckptreg.notes import Note
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.transforms.renaming import Rename
from ckptreg.transforms.selection import Drop


@frozen
class Needs:
    """What a conversion was asked for, as far as that decides how its source is read."""

    writers: Sequence[Writer]
    """The one that was named, or else those that the destination's suffix suggests."""
    write_options: Mapping[str, Any]
    transforms: Sequence[Transform]
    has_template: bool

    def state_suffices(self, reader: Reader) -> bool:
        """Whether the conversion needs no more of a step folder than `reader` takes from it."""
        is_target = any(writer.name == reader.name for writer in self.writers)
        if any(writer.abilities.adapter for writer in self.writers):
            return is_target  # the adapter may lie beside merged weights
        if any(isinstance(each, Drop) and "optimizer" in each.parts for each in self.transforms):
            return True
        if not self.writers:
            return not self.has_template
        return is_target or any(not writer.abilities.optimizer for writer in self.writers)

    def names_suffice(self, reader: Reader) -> bool:
        """Whether the conversion can do with the names and the settings that `reader` gives."""
        if any(isinstance(each, Rename) for each in self.transforms):
            return True
        if "names" in self.write_options:
            return bool(self.write_options["names"] == KEEP)
        others = [writer.abilities for writer in self.writers if writer.name != reader.name]
        return not any(can.conventions or can.config for can in others)

    @property
    def is_whole_model(self) -> bool:
        """Whether the target holds weights, and neither an adapter nor training state."""
        abilities = [writer.abilities for writer in self.writers]
        return bool(abilities) and not any(can.optimizer or can.adapter for can in abilities)


def open_source(
    src: Readable,
    fmt: str | None,
    options: Mapping[str, Any],
    rules: tuple[Rule, ...],
    needs: Needs,
) -> Checkpoint:
    source = open_checkpoint(src, fmt, options, rules, needs.state_suffices, needs.names_suffice)
    if not needs.is_whole_model:
        return source
    if (merged := source.envelope.merged_options) and source is not src:
        source = open_checkpoint(src, fmt, {**options, **merged}, rules, needs.state_suffices)
    return _without_state_files(source)


def _without_state_files(source: Checkpoint) -> Checkpoint:
    state = source.envelope.details.get(STATE_FILES, ())
    if not (gone := [name for name in source.side_files if name in state]):
        return source
    files = {name: file for name, file in source.side_files.items() if name not in state}
    message = f"The output has no use for the training state in {some(gone)}."
    return evolve(source, side_files=files).with_notes(Note("dropped", message, about="extra"))
