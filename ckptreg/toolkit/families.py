"""What a reader or a writer may ask of the model's family."""

from collections.abc import Mapping
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Target
from ckptreg.layout import Rule
from ckptreg.models.conventions import generate_config, with_convention
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.pipeline.identify import family_rules
from ckptreg.recognition import model_of


def architecture_rules(checkpoint: Checkpoint, target: Target | None = None) -> tuple[Rule, ...]:
    """The split rules of the family that knows the model's names, if there is one."""
    return family_rules(_model(checkpoint, target))


def config_file(
    checkpoint: Checkpoint, name: str, target: Target | None = None
) -> tuple[Mapping[str, Any], list[Note]] | None:
    """The content and notes for a file such as `config.json`, if the model's family can make it."""
    return generate_config(_model(checkpoint, target), name)


def in_convention(checkpoint: Checkpoint, convention: str) -> Checkpoint:
    """The checkpoint under another convention's names, as the model's family maps them."""
    return with_convention(model_of(checkpoint), convention).checkpoint


def _model(checkpoint: Checkpoint, target: Target | None) -> Model:
    """Reuse what the conversion identified, unless the writer has changed the names."""
    known = target._model if target else None
    if known and known.checkpoint.model.keys() == checkpoint.model.keys():
        return known.with_checkpoint(checkpoint)
    return model_of(checkpoint)
