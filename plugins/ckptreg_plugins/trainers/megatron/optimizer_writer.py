"""Writing the optimizer as a job that resumes expects to find it."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Tensor
from ckptreg_plugins.trainers.megatron import (
    bucket_writer,
    chain,
    groups,
    model_space,
    names,
    stacking,
)
from ckptreg_plugins.trainers.megatron.common import SourceDetails
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.matching import State
from ckptreg_plugins.trainers.megatron.names import MASTERS
from ckptreg_plugins.trainers.megatron.options import BUCKET_FORMS, MODEL_SPACE, RESHARDABLE
from ckptreg_plugins.trainers.megatron.rank_parameters import Modules


def fit(checkpoint: Checkpoint, kind: chain.Kind) -> Checkpoint:
    """Give each parameter a master and the shared step. Refuse slots that Megatron cannot hold."""
    checkpoint = kit.with_masters(checkpoint, keep_empty_groups=True)
    if (optimizer := checkpoint.optimizer) is None:
        return checkpoint
    step, notes = kit.shared_step(optimizer, map(str, optimizer.state))
    shared = {} if step is None else {"step": kit.step_tensor(kit.step_count(step))}
    state: dict[str | int, Mapping[str, Any]] = {}
    others = groups.beside_adam(optimizer.state)
    for name, slots in optimizer.state.items():
        weight = checkpoint.model[str(name)]
        for slot, value in slots.items():
            shaped = isinstance(value, Tensor) and value.shape == weight.shape
            if slot != "step" and not (shaped and slot.isidentifier() and slot not in MASTERS):
                raise kit.UnsupportedError(
                    f"Megatron keeps a step, and slots of each parameter's shape. It cannot hold "
                    f"the {slot} of {name}. --drop optimizer converts the weights alone, and loses "
                    "the optimizer's state."
                )
        needless = kind == "fp32" and slots["master"] == weight
        kept = {k: v for k, v in slots.items() if k != "master" or not needless}
        state[name] = kept if name in others else kept | shared
    optimizer = evolve(optimizer, state=state)
    return evolve(checkpoint.with_notes(*notes), optimizer=optimizer)


def step_of(optimizer: Optimizer) -> Any:
    """The step that Adam's parameters share after `fit`, or None."""
    steps = (slots.get("step") for slots in optimizer.state.values())
    return next((step for step in steps if step is not None), None)


@frozen
class Saved:
    """The parts of a torch_dist checkpoint that hold the optimizer."""

    entries: dict[str, Any]
    common: Any
    """The optimizer's entry of the common dict."""
    attributes: dict[str, Any]
    """Attributes for the DCP's metadata."""
    notes: list[Note]


def saved(job: Job, optimizer: Optimizer, places: stacking.Places) -> Saved:
    links, notes = chain.links(job, optimizer, step_of(optimizer))
    if (sharding := job.sharding) != RESHARDABLE:
        _require_form(job, links, sharding)
    masters = optimizer.state
    entries: dict[str, Any] = {}
    shapes: dict[str, Any] = {}
    common: dict[int, Any] = {}
    for index, link in enumerate(links):
        is_distributed = link.kind == "distributed"
        master = "param" if is_distributed and sharding != MODEL_SPACE else "fp32_param"
        state = {
            name: {
                master if k == "master" else k: v for k, v in masters[name].items() if k != "step"
            }
            for name in link.members
        }
        common[index] = {"param_state_sharding_type": sharding} if is_distributed else {}
        if sharding in BUCKET_FORMS:
            prefix = f"chained_{index}." if len(links) > 1 else ""
            entries |= bucket_writer.entries(job, state, link.for_experts, prefix, link.state_dict)
        else:
            common[index] = {**link.state_dict, **common[index]}
            entries |= _stacked(job, state, places, shapes)
    notes += [bucket_writer.note(job)] if sharding in BUCKET_FORMS else _version_notes(job)
    attributes = {model_space.ATTRIBUTE: shapes} if shapes else {}
    return Saved(entries, common if len(links) > 1 else common[0], attributes, notes)


def _stacked(
    job: Job, state: State, places: stacking.Places, shapes: dict[str, Any]
) -> dict[str, Tensor]:
    """Stack the slots as the weights are. The true shapes of flattened ones go into `shapes`."""
    stacks: dict[str, Tensor] = {}
    is_legacy = Modules.of(job.args).experts == "legacy"
    for slot in dict.fromkeys(slot for slots in state.values() for slot in slots):
        tensors = {name: slots[slot] for name, slots in state.items() if slot in slots}
        prefix, size = f"optimizer.state.{slot}.", job.layout.world_size
        if job.options.sharding == MODEL_SPACE:
            turned = set(filter(names.EXPERT.fullmatch, tensors)) if is_legacy else set()
            tensors |= {name: tensors[name].permute((1, 0)) for name in turned}
            whole = stacking.tensor_entries(tensors, places, size, prefix)
            shapes |= {key: {model_space.SHAPE: stack.shape} for key, stack in whole.items()}
            tensors = {n: _flattened(job, n, t, n in turned) for n, t in tensors.items()}
        stacks |= stacking.tensor_entries(tensors, places, size, prefix)
    return stacks


def _flattened(job: Job, name: str, tensor: Tensor, is_turned: bool) -> Tensor:
    """Use the job's own grid. Megatron fails on one that has gate and up rows in one shard."""
    tp = job.etp if names.EXPERT.fullmatch(name) else job.layout.size("tp")
    if not (split := job.splits.get(name)):
        return model_space.flattened(tensor, 0, 1)
    dim, sections = 1 - split.dim if is_turned else split.dim, len(split.sections)
    return model_space.flattened(
        tensor, dim, sections * (1 if tensor.shape[dim] % (sections * tp) else tp)
    )


def _require_form(job: Job, links: Sequence[chain.Link], sharding: str) -> None:
    """Refuse what only `fully_reshardable` can hold."""
    model, args, tp = job.checkpoint.model, job.args, job.layout.size("tp")
    rows = model[names.EMBEDDING].shape[0] if names.EMBEDDING in model else 0
    multiple = (args.get("make_vocab_size_divisible_by") or 1) * tp
    faults = {
        "is a form of the distributed Adam alone": any(k.kind != "distributed" for k in links),
        "needs a model under Megatron's names": not names.is_megatron(model),
        f"cannot pad the vocabulary, and {rows} rows are no multiple of {multiple}. "
        "--vocab-size changes their number": rows % multiple,
        "is not written for FP8 weights, or for a first virtual stage with its own optimizer": (
            sharding in BUCKET_FORMS
            and (args.get("fp8_param_gather") or sum(not k.for_experts for k in links) > 1)
        ),
    }
    if fault := next(filter(faults.get, faults), None):
        advice = (
            "Without -w sharding, there is no such limit"
            if job.options.sharding
            else "Remainders need that form, and -w remainders=false writes whole masters instead"
        )
        raise kit.OptionError(f"{sharding} {fault}. {advice}.")


def _version_notes(job: Job) -> list[Note]:
    source = SourceDetails.of(job.checkpoint)
    is_old = source and source.sharding in (MODEL_SPACE, "fully_sharded_bucket_space")
    message = (
        f"The optimizer is written as {RESHARDABLE}, which needs Megatron 0.15 or later. "
        f"For 0.14, give -w sharding={MODEL_SPACE}."
    )
    return [Note("info", message)] if is_old and not job.options.sharding else []


def record(optimizer: Optimizer) -> dict[str, Any]:
    """The parts of the optimizer that Megatron has no place for, for our record."""
    return {
        "param_groups": [dict(group) for group in optimizer.param_groups],
        "optimizer": {key: value for key, value in optimizer.extra.items() if key != "grad_scaler"},
        "stateless": [name for name, slots in optimizer.state.items() if slots.keys() <= {"step"}],
    }
