"""The stage for conventions that need no family, because they rename the modules of any model.

It comes before the model is identified, since a family may know the names that it gives.
"""

from typing import TYPE_CHECKING

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.models.architecture import HF
from ckptreg.models.options import KEEP
from ckptreg.pipeline.request import Request
from ckptreg.plugin_errors import plugin_errors
from ckptreg.recognition import model_of
from ckptreg.registry import registry

if TYPE_CHECKING:
    from ckptreg.models.family import Convention

TORCH = "torch"


def map_general_names(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, Request]:
    """Map to or from such a convention. The request that is returned asks for what is left."""
    options, can = request.model_options, request.writer.abilities
    wants_names = options.names or options.source_names or request.template or can.conventions
    for offer in registry().general_conventions if wants_names else ():
        if request.model_options.names != KEEP:
            with plugin_errors(offer, "map the model's names"):
                checkpoint, request = _mapped(checkpoint, request, offer.item)
    return checkpoint, _asking(request, KEEP) if request.model_options.names == TORCH else request


def _mapped(
    checkpoint: Checkpoint, request: Request, convention: "Convention"
) -> tuple[Checkpoint, Request]:
    options, template = request.model_options, request.template
    if is_stated := options.source_names == convention.name:
        request = evolve(request, model_options=evolve(options, source_names=None))
    is_in = is_stated or convention.recognises(checkpoint)
    if options.names == convention.name:
        mapped = checkpoint if is_in else convention.from_torch(checkpoint, None)
        return mapped, _asking(request, KEEP)
    if template and convention.recognises(template):
        if is_in or model_of(template).family:
            return checkpoint, request
        return convention.from_torch(checkpoint, template), request

    is_asked = is_stated or options.names == TORCH
    is_wanted = options.names or template or request.writer.abilities.conventions
    # A family's own tables know more than a general convention does.
    if not is_in or not (is_asked or (is_wanted and not model_of(checkpoint).family)):
        return checkpoint, request
    mapped = convention.to_torch(checkpoint, template)
    if model_of(mapped).family or template:
        return mapped, request
    if options.names == HF:
        return mapped, _asking(request, KEEP)
    return mapped if is_asked else checkpoint, request


def _asking(request: Request, names: str) -> Request:
    return evolve(request, model_options=evolve(request.model_options, names=names))
