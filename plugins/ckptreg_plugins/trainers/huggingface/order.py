"""The order and the groups in which Trainer lists a model's parameters."""

import re
from collections.abc import Sequence

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, RunningModel

ADAPTER_CONFIG = "adapter_config.json"
# `Trainer.get_decay_parameter_names` leaves out these names, and all of an `nn.LayerNorm`.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.I)
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default\b")


def decay_groups(model: RunningModel) -> list[list[str]]:
    """The parameters with weight decay, and then those without."""
    exempt = {k for k in model.parameters if _NO_DECAY.search(k) or k in model.layer_norms}
    return [[k for k in model.parameters if (k in exempt) == each] for each in (False, True)]


def base_config(checkpoint: Checkpoint, given: str | None) -> Location | None:
    """The config of the model that an adapter was trained on, if it is on this machine."""
    if given is not None:
        return Location.of(given) / "config.json"
    stated = kit.side_json(checkpoint, ADAPTER_CONFIG).get("base_model_name_or_path")
    return kit.local_config(stated) if isinstance(stated, str) else None


def with_saved_adapter_names(checkpoint: Checkpoint) -> Checkpoint:
    """Under FSDP, the optimizer has the running model's names, and the weights have peft's."""
    optimizer, model = checkpoint.optimizer, checkpoint.model
    keys = [key for key in optimizer.keys if isinstance(key, str)] if optimizer else []
    saved = {k: _ADAPTER_NAME.sub(r"\1", k) for k in keys if k not in model}
    saved = {key: name for key, name in saved.items() if name in model}
    if not (optimizer and saved):
        return checkpoint
    wrapped = checkpoint.envelope.optimizer_names
    names = {**wrapped, **{name: wrapped.get(key, key) for key, name in saved.items()}}
    return evolve(
        checkpoint,
        optimizer=optimizer.rekeyed(lambda key: saved.get(key, key)),
        envelope=evolve(checkpoint.envelope, optimizer_names=names),
    )


def is_needed(target: kit.Target) -> bool:
    """Whether the optimizer may be in another order than the next job's."""
    is_unchanged = target.same_format and target.options.variant is None
    return not (is_unchanged or target.options.groups == "keep")


def job_order(
    checkpoint: Checkpoint, target: kit.Target, trainer: str
) -> tuple[Checkpoint, RunningModel | None]:
    """The model as the next job has it, with a warning if its order of parameters is not known."""
    given: Sequence[str] | None = target.options.param_order
    model = kit.running_model(checkpoint, base_config(checkpoint, None), target)
    if given is not None:
        return model.checkpoint, evolve(model, parameters=tuple(given))
    if model.parameters:
        return model.checkpoint, model
    message = (
        f"{trainer} pairs the optimizer's state with the parameters by position, and their order "
        f"is not known: {model.doubt}. The source's order and groups are kept. If the job has "
        "others, give -w param_order=FILE, a JSON list of its named_parameters()."
    )
    return checkpoint.with_notes(kit.Note("warning", message)), None
