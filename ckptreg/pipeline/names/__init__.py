"""The stage that maps names: to a template's, to the target's convention, or as the user asks."""

from ckptreg.models.model import Model
from ckptreg.models.options import KEEP
from ckptreg.models.settings import with_dtype_in_config
from ckptreg.pipeline.request import Request
from ckptreg.recognition import model_of


def map_names(model: Model, request: Request) -> Model:
    """Give the model its final names, and check that the target's loader takes them."""
    names, can = request.model_options.names, request.writer.abilities
    if request.template or (names != KEEP and (names or can.conventions)):
        model = _mapped(model, request)
    return model.with_checkpoint(with_dtype_in_config(model.checkpoint))


def _mapped(model: Model, request: Request) -> Model:
    # These are slow to import. Many jobs keep the names, and few have a template.
    from ckptreg.pipeline.names.conventions import in_convention, loader_notes

    names, can = request.model_options.names, request.writer.abilities
    if request.template:
        from ckptreg.pipeline.names.like import like_template
        from ckptreg.pipeline.names.suggestions import suggesting_changes

        template = model_of(request.template)
        with suggesting_changes(model, template):
            model = like_template(model, template, can.ties, names == KEEP)
        is_for_loader = names is None and not request.same_format
    else:
        model = in_convention(model, request)
        is_for_loader = names in (None, *can.conventions)
    notes = loader_notes(model, request) if is_for_loader else []
    return model.with_checkpoint(model.checkpoint.with_notes(*notes))
