"""The stage that identifies the model: its family, its naming convention and its settings."""

from contextlib import suppress

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, OptionError, nearest, some
from ckptreg.layout import Rule
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.models.config import hf_config, normalised
from ckptreg.models.model import Model
from ckptreg.models.settings import misspelt_settings, with_settings
from ckptreg.notes import Note
from ckptreg.pipeline.request import Request
from ckptreg.plugin_errors import plugin_errors
from ckptreg.quantization.dequantizing import joined
from ckptreg.recognition import model_of, other_type


def identify(transformed: Checkpoint, request: Request) -> Model:
    """Identify the transformed checkpoint, from its files and from what the user states."""
    options, source = request.model_options, request.source
    checkpoint = evolve(transformed, convention=options.source_names or transformed.convention)
    # Extra state that a transform dropped still tells the row order, as Megatron's `args` do.
    extra, config = {**source.extra, **checkpoint.extra}, {**checkpoint.config, **options.settings}
    model = model_of(evolve(checkpoint, extra=extra, config=config)).with_checkpoint(checkpoint)
    if options.source_names and not (options.source_names in (HF, RUNNING) and other_type(model)):
        _require_convention(model, options.source_names)
    if transformed is not source:
        model = _with_source_settings(model, source, transformed)
    if not options.settings:
        return model
    notes = misspelt_settings(model, options.settings)
    if not (request.writer.abilities.conventions or hf_config(checkpoint)):
        message = "The given settings serve this conversion only: there is no config.json for them."
        notes.append(Note("info", message))
    checkpoint = with_settings(model.checkpoint, options.settings)
    return model.with_checkpoint(checkpoint.with_notes(*notes))


def family_rules(model: Model) -> tuple[Rule, ...]:
    """The split rules of the model's family, if it has one."""
    if not (family := model.family):
        return ()
    with plugin_errors(f"Architecture {family.name!r}", "give its split rules"):
        return tuple(family.split_rules(joined(model.checkpoint), model.convention))


def _require_convention(model: Model, stated: str) -> None:
    if model.family is None:
        raise OptionError(f"No architecture knows the names {some(model.checkpoint.model, 3)}.")
    if model.convention != stated:
        tables = model.family.tables
        others = "" if stated in tables else f" {nearest(stated, tables)}"
        raise OptionError(f"The names are {model.convention}'s, and not {stated}'s.{others}")


def _with_source_settings(model: Model, source: Checkpoint, transformed: Checkpoint) -> Model:
    """Keep the settings whose evidence a transform removed, such as `cfg` or `rope.freqs`."""
    checkpoint = model.checkpoint
    with suppress(CkptregError):  # if the settings are needed, the fault shows again there
        if family := model.family:
            own, known = normalised(family.settings(source)), family.config(transformed)
            config = {k: value for k, value in own.items() if k not in known} | {
                **checkpoint.config
            }
            convention = checkpoint.convention or model.convention
            checkpoint = evolve(checkpoint, config=config, convention=convention)
    return model.with_checkpoint(checkpoint)
