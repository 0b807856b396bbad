"""Giving a base transformers' names and row order, which an adapter has, if it has a trainer's."""

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.models.architecture import HF
from ckptreg.pipeline.identify import identify
from ckptreg.pipeline.request import Request
from ckptreg.quantization import dequantized
from ckptreg.transforms.lora.targets import MissingTargets


def applied(
    change: Transform, checkpoint: Checkpoint, request: Request
) -> tuple[Checkpoint, Request]:
    """Apply a transform. Return the result, and the request as it holds for that."""
    try:
        return change(checkpoint), request
    except MissingTargets:
        model = identify(checkpoint, request)
        if not model.has_tables or model.convention.startswith(HF):
            raise
    from ckptreg.models.conventions import with_convention  # slow to import

    model = model.with_checkpoint(dequantized(model.checkpoint))  # tables have no place for scales
    options = evolve(request.model_options, source_names=None)
    return change(with_convention(model, HF).checkpoint), evolve(request, model_options=options)
