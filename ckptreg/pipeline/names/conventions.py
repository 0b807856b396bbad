"""Mapping to a convention, and checking the result against the loader of the target."""

from attrs import evolve

from ckptreg.errors import OptionError
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.models.conventions import with_any_convention, with_convention
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.pipeline.names.loaders.hf import is_like_assets, notes_for_hf, notes_for_loaded
from ckptreg.pipeline.names.loaders.stock_models import notes_for_stock_model
from ckptreg.pipeline.other_models.mapping import in_form
from ckptreg.pipeline.request import Request
from ckptreg.recognition import other_type
from ckptreg.transforms.lora.settings import ADAPTER_CONFIG


def in_convention(model: Model, request: Request) -> Model:
    names, can = request.model_options.names, request.writer.abilities
    # An optimizer that the target cannot hold is set aside, since it may be unable to follow.
    aside = None if can.optimizer else model.checkpoint.optimizer
    if aside:
        model = model.with_checkpoint(evolve(model.checkpoint, optimizer=None))
    if described := _by_transformers(model, request):
        model = described
    elif names is None:
        model = with_any_convention(model, can.conventions)
    else:
        model = with_convention(model, names)
    return model.with_checkpoint(evolve(model.checkpoint, optimizer=aside)) if aside else model


def _by_transformers(model: Model, request: Request) -> Model | None:
    """Map a model that has no family, if the conversion needs that and transformers can."""
    options, conventions = request.model_options, request.writer.abilities.conventions
    target = options.names or conventions[0]
    if target not in (HF, RUNNING) or not (kind := other_type(model)):
        return None
    origin = model.checkpoint.origin
    source = options.source_names or (HF if origin and origin.format == HF else None)
    is_on_disk = source == HF if source else is_like_assets(model.checkpoint, options.assets)
    if is_on_disk and not options.names:
        return None
    described = in_form(model, target, source, is_checked=target in conventions)
    if isinstance(described, Model):
        if target == RUNNING:  # the result is what from_pretrained would make of the source
            notes = notes_for_loaded(described, model.checkpoint)
            return described.with_checkpoint(described.checkpoint.with_notes(*notes))
        return described
    if options.names and model.convention != target:
        raise OptionError(
            f"No architecture maps {kind} to {target} names, and transformers cannot: {described}."
        )
    return None


def loader_notes(model: Model, request: Request) -> list[Note]:
    can = request.writer.abilities
    if not can.fixed_names and ADAPTER_CONFIG in model.checkpoint.side_files:
        return []  # a trainer loads an adapter's run, whose config.json is the base's
    try:
        if HF in can.conventions:
            return notes_for_hf(model, request.model_options.assets)
        if can.fixed_names and can.conventions:
            return notes_for_stock_model(model, request.writer)
    except OptionError as error:
        if can.fixed_names:
            raise
        return [Note("warning", str(error))]
    return []
