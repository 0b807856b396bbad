"""Reading the weights in any of NeMo's forms, under Megatron's names."""

import re
from collections.abc import Sequence

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location
from ckptreg_plugins.trainers.nemo import folder, ranks, settings

# Lightning's module, the precision wrapper and DDP stand before the names of a Megatron model.
_WRAPPED = re.compile(
    r"((?:model\.|module\.)*)(?:language_model\.(?:en|de)coder|decoder)\.layers\."
)
_MEGATRON = re.compile(r".*\.self_attention\.(linear_proj|dense|out_proj)\.weight")
_TOKENIZER = "context/nemo_tokenizer/"


def read_folder(place: Location, optimizer: bool, rules: Sequence[kit.Rule]) -> Checkpoint:
    if folder.is_unfinished(place):
        raise kit.DamagedError(
            f"{place} was not saved to its end: {place.name}-unfinished says so."
        )
    is_nemo_2 = not folder.is_unpacked(place) and (place / "weights").is_dir()
    config = place / ("context/model.yaml" if is_nemo_2 else folder.CONFIG)
    distributed = place / ("weights" if is_nemo_2 else folder.DISTRIBUTED)
    if not ((place / "context").is_dir() if is_nemo_2 else config.is_file()):
        raise kit.NotFoundError(f"{place} lacks {config.name}, which NeMo saves with its weights.")
    if distributed.is_dir():
        checkpoint = kit.read_as("megatron", distributed, optimizer=optimizer, rules=rules)
    elif place.children(folder.RANK_FOLDER):
        checkpoint = ranks.read(place, rules, config)
    else:
        checkpoint = kit.read_as("fsdp-full", place / folder.WEIGHTS)
    checkpoint = kit.with_side_files(checkpoint, place, subfolders=["context"])
    files = {name.removeprefix(_TOKENIZER): file for name, file in checkpoint.side_files.items()}
    checkpoint = evolve(checkpoint, side_files=files)
    if not any(map(_MEGATRON.fullmatch, checkpoint.model)):
        return checkpoint
    checkpoint = _with_megatron_names(checkpoint)
    if not config.is_file() or not (args := settings.megatron_args(config, is_nemo_2)):
        message = f"{place} has no {config.name} with the model's sizes, so no settings are read."
        return checkpoint.with_notes(kit.Note("warning", message))
    settings.require_sizes(checkpoint, args, config)
    return evolve(checkpoint, extra={**checkpoint.extra, "args": args})


def _with_megatron_names(checkpoint: Checkpoint) -> Checkpoint:
    prefix = next((match[1] for match in map(_WRAPPED.match, checkpoint.model) if match), "")
    model = {name: name.removeprefix(prefix) for name in checkpoint.model}
    for name in model:
        for fused, own in ranks.FUSED_NORMS.items():
            model[name] = model[name].replace(fused, own)
    # Transformer Engine's state is a tensor of bytes in a plain state dict.
    states = {name: checkpoint.model[name] for name in model if name.endswith(ranks.EXTRA_STATE)}
    states |= checkpoint.module_state
    renamed = kit.rename_parameters(checkpoint, {**model, **dict.fromkeys(states.keys() & model)})
    return evolve(
        renamed,
        module_state={name.removeprefix(prefix): state for name, state in states.items()},
        # Megatron's writer would put each tensor back under the key that NeMo gave it.
        envelope=evolve(renamed.envelope, details={}),
    )
