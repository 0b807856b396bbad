"""What the stages add for a model that is or becomes quantized. Any other passes unchanged."""

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.errors import UnsupportedError
from ckptreg.models.architecture import HF
from ckptreg.models.config import hf_config
from ckptreg.models.model import Model
from ckptreg.models.options import KEEP
from ckptreg.models.settings import main_dtype
from ckptreg.notes import Note
from ckptreg.pipeline.names import map_names
from ckptreg.pipeline.request import Request
from ckptreg.quantization import config
from ckptreg.quantization.config import KEY, OWN_FILE, settings_of, with_quantization
from ckptreg.quantization.dequantizing import coded_tensors, dequantized, joined
from ckptreg.quantization.schemes import known_weights
from ckptreg.quantization.views import is_joined, separated


def with_scheme_of(model: Model, transformed: Checkpoint) -> Model:
    """Keep the `quantization_config` that the transforms left. It outranks that of the assets."""
    if KEY not in transformed.config:
        return model
    return model.with_checkpoint(_restated(model.checkpoint, transformed.config[KEY]))


def map_weights(model: Model, request: Request) -> Model:
    """Map names with each quantized weight as one tensor, and then quantize if that is asked."""
    if scheme := request.scheme:
        from ckptreg.quantization.quantizing import quantized  # slow to import

        _require_loader(request)
        model = map_names(model, request)
        return model.with_checkpoint(_finished(quantized(model.checkpoint, scheme), request))
    if not (settings_of(model.checkpoint) or known_weights(model.checkpoint)):
        return map_names(model, request)
    if _is_wanted_plain(model.checkpoint, request):
        plain = dequantized(model.checkpoint, request.template and main_dtype(request.template))
        model = model.with_checkpoint(_restated(plain, settings_of(plain) or None))
    if settings := settings_of(model.checkpoint):  # a generated config.json needs them
        model = model.with_checkpoint(with_quantization(model.checkpoint, settings))
    if not request.same_format and coded_tensors(model.checkpoint):
        _require_loader(request)
    if not _changes_convention(model, request) or not known_weights(model.checkpoint):
        return map_names(model, request)
    whole = _restated(joined(model.checkpoint), None)
    mapped = map_names(model.with_checkpoint(whole), request)
    settings = _with_new_modules(settings, model.checkpoint, mapped)
    checkpoint = separated(_restated(mapped.checkpoint, settings))
    return mapped.with_checkpoint(_finished(checkpoint, request))


def with_given_scheme(request: Request) -> Checkpoint:
    """The source, with the `quantization_config` of `-w config`, which transforms may need."""
    source, given = request.source, request.model_options.settings.get(KEY)
    if not (given and isinstance(given, dict)):
        return source
    return evolve(source, config={**source.config, KEY: trees.merged(settings_of(source), given)})


def _restated(checkpoint: Checkpoint, settings: config.Settings | None) -> Checkpoint:
    checkpoint = with_quantization(checkpoint, settings)
    plain = config.without_settings(checkpoint.config)
    return checkpoint if settings else evolve(checkpoint, config=plain)


def _is_wanted_plain(checkpoint: Checkpoint, request: Request) -> bool:
    """Whether the output is a plain model without `--dtype`, whatever the config says."""
    template, options = request.template, request.model_options
    if coded_tensors(checkpoint):
        return bool(template and coded_tensors(request.source) and not coded_tensors(template))
    # A run's config or assets are often those of the quantized release that it started from.
    is_copy = request.same_format and not options.assets
    return not (is_copy or KEY in options.settings or coded_tensors(request.source))


def _finished(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    """Warn of a trainer's names, and give the settings a file if the output has no config."""
    names, settings = request.model_options.names, settings_of(checkpoint)
    if names and names != KEEP and not names.startswith(HF):
        message = (
            f"A stock model with {names} names reads no scales, and would take the codes for the "
            "weights. To train it, give --dtype bf16 and no --quantize."
        )
        checkpoint = checkpoint.with_notes(Note("warning", message))
    if not settings or hf_config(checkpoint) or HF in request.writer.abilities.conventions:
        return checkpoint
    file = config.json_file(OWN_FILE, settings)
    return evolve(checkpoint, side_files={**checkpoint.side_files, OWN_FILE: file})


def _changes_convention(model: Model, request: Request) -> bool:
    names = request.model_options.names
    accepted = [names] if names else request.writer.abilities.conventions
    if request.template or names == KEEP or not accepted:
        return False
    return model.has_tables and model.convention not in accepted


def _require_loader(request: Request) -> None:
    """Refuse a trainer's format, whose loader would take the codes for the weights."""
    conventions = request.writer.abilities.conventions
    if conventions and HF not in conventions and request.model_options.names != KEEP:
        raise UnsupportedError(
            f"The loader of {request.writer.name} reads no scales, so it cannot take a quantized "
            "model. Give --dtype bf16 and no --quantize, or write hf, safetensors or dcp."
        )


def _with_new_modules(
    settings: config.Settings, source: Checkpoint, mapped: Model
) -> config.Settings:
    """List the plain modules under transformers' names, if the settings list a trainer's."""
    model = mapped.checkpoint.model
    listed = config.skipped_modules(settings)
    stale = {k for k in listed if f"{k}.weight" in source.model and f"{k}.weight" not in model}
    if not (stale and mapped.convention.startswith(HF)):
        return settings
    coded = [name for name, tensor in model.items() if is_joined(tensor)]
    plain = [name for name, tensor in model.items() if tensor.ndim > 1 and not is_joined(tensor)]
    return config.skipping(settings, plain, coded, [k for k in listed if k not in stale])
