"""The files of a mixture of experts: one for each expert of each layer, under its global number."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.deepspeed import experts
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles, load_rank_file

STEM = "layer_{}_expert_{}_mp_rank_{:02}_model_states"
_KEYS = ("num_experts", "ds_autoep_layers")


def with_experts(model: ModelFiles) -> ModelFiles:
    """Put the experts back into the module, each layer's after its gate."""
    save, module, counts = model.save, model.first["module"] or {}, model.first.get("num_experts")
    found = save.children(rf"layer_\d+_expert_\d+_mp_rank_0*{model.number}_model_states\.pt")
    has_gates = any(".deepspeed_moe." in name for name in module)
    if not (found or (has_gates and counts and not experts.counts_of(module))):
        return model
    present, wanted = {file.name.lower(): file for file in found}, {}
    for layer, count in enumerate(counts or ()):
        for number in range(count):
            if (name := f"{STEM.format(layer, number, model.number)}.pt") not in present:
                raise kit.NotFoundError(
                    f"{save} lacks {name}. The files of all {count} experts are needed."
                )
            wanted[present.pop(name)] = number
    if present:
        raise kit.DamagedError(
            f"{save} has {kit.some(present)}, which is of no expert of the MoE layers in "
            f"{model.grid.first.name}. Move away what is left from another run."
        )

    layers: dict[str, dict[str, Any]] = {}
    homes = {}
    for (file, number), saved in zip(wanted.items(), save.map(load_rank_file, wanted), strict=True):
        for name, value in saved.items():
            if not (expert := experts.expert_of(name)) or expert[1] != number or name in homes:
                raise kit.DamagedError(f"{file} holds {name}, which is not its expert's.")
            layers.setdefault(_layer(name), {})[name], homes[name] = value, file
    lasts = {_layer(name): name for name in module if ".deepspeed_moe." in name}
    whole: dict[str, Any] = {}
    for name, value in module.items():
        whole[name] = value
        whole |= layers.pop(_layer(name), {}) if lasts.get(_layer(name)) == name else {}
    whole |= {name: value for rest in layers.values() for name, value in rest.items()}
    module = kit.trees.like(module, whole.items())
    return model.updated(homes, without=_KEYS, module=module)


def _layer(name: str) -> str:
    return name.partition(".deepspeed_moe.")[0]


def taken_apart(
    tree: Mapping[str, Any], number: int
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The model file of one model-parallel rank without its experts, and their files by stem."""
    counts = experts.counts_of(tree["module"])
    layers = {layer: index for index, layer in enumerate(counts)}
    dense: dict[str, Any] = OrderedDict()
    files: dict[str, dict[str, Any]] = {}
    for name, value in tree["module"].items():
        if expert := experts.expert_of(name):
            files.setdefault(STEM.format(layers[expert[0]], expert[1], number), {})[name] = value
        else:
            dense[name] = value
    # The loader would give every rank the frozen experts of rank 0 from these two tables.
    unlisted = {"frozen_param_shapes": None, "frozen_param_fragments": None}
    return {**tree, **unlisted, "module": dense, "num_experts": list(counts.values())}, files
