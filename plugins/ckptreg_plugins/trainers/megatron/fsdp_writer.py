"""Writing `fsdp_dtensor`, whose keys are the job's own module names. See `fsdp_reader`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Note, Optimizer, Plan, PlannedFile, Target, Tensor
from ckptreg_plugins.trainers.megatron import (
    common,
    folder,
    groups,
    job_args,
    names,
    optimizer_writer,
    random_states,
)
from ckptreg_plugins.trainers.megatron.fsdp_reader import GROUPS
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.legacy_ranks import EXPERT
from ckptreg_plugins.trainers.megatron.options import FSDP_DETAIL, SCHEDULER

_MODEL_PREFIX, _OPTIMIZER_PREFIX = "module.", "module.module.module."
"""The wrappers of a 16-bit job, as its state dict and as its optimizer see them."""
_COUNTS = ("iteration", "num_floating_point_operations_so_far")
_SCHEDULE = ("start_wd", "end_wd", "wd_incr_style", "wd_incr_steps")
"""The scheduler's keys that one made for another trainer's state lacks."""
_DELTA_PART = re.compile(r"(.*\.self_attention\.(?:in_proj|conv1d)\.weight)\.\w+")

Entries = Iterator[tuple[kit.trees.Path, Any]]


@frozen
class _Keys:
    """The job's names for its parameters, and what decides them."""

    model: Mapping[str, Tensor]
    has_engine: bool
    grouped_experts: bool
    swiglu: bool
    layouts: tuple[Layout, Layout]
    """The tensor parallelism of the dense parameters, and the experts'."""

    @staticmethod
    def of(job: Job) -> "_Keys":
        model, args = job.checkpoint.model, job.args
        rules, tp = names.split_rules(model, {}), job.layout.size("tp")
        splits = (rule.placements["tp"] for rule in rules)
        is_gated = any(isinstance(s, kit.Split) and len(s.sections) == 2 for s in splits)
        spec = {
            "transformer_impl": args.get("transformer_impl"),
            "grouped_experts": args.get("moe_grouped_gemm"),
            "swiglu": args.get("swiglu", is_gated),
            **job.checkpoint.envelope.details.get(FSDP_DETAIL, {}),
        }
        spec |= {key: given for key in spec if (given := getattr(job.options, key)) is not None}
        has_engine = spec["transformer_impl"] != "local"
        layouts = Layout({"tp": tp}, rules), Layout({"tp": job.etp}, rules)
        is_grouped = has_engine and bool(spec["grouped_experts"])
        return _Keys(model, has_engine, is_grouped, bool(spec["swiglu"]), layouts)

    def parameter(self, name: str) -> str:
        """The job's name for the parameter that holds `name`."""
        if part := _DELTA_PART.fullmatch(name):
            return part[1]
        if self.grouped_experts and (expert := EXPERT.fullmatch(name)):
            return f"{expert[1]}.experts.{expert[3]}{expert[2]}"
        return names.with_fused_norm(name, self.model) if self.has_engine else name

    def keyed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Weights, or one slot of each, under their keys."""
        parts: dict[str, list[Tensor]] = {}
        for name, tensor in names.in_module_order(tensors).items():
            key, tp = self.parameter(name), self.layouts[".experts." in name]
            if self.is_halved(name):
                half = tensor.shape[0] // 2
                parts |= {f"{key}_w": [tensor[:half]], f"{key}_v": [tensor[half:]]}
            elif ".linear_fc1." in name and tp.world_size > 1:
                cut = tp.cut(name, tensor.shape)
                parts[key] = [cut.local(tensor, rank) for rank in range(tp.world_size)]
            else:
                parts.setdefault(key, []).append(tensor)
        return {k: Tensor.concat(each) if each[1:] else each[0] for k, each in parts.items()}

    def is_halved(self, name: str) -> bool:
        return self.swiglu and ".mlp." in name and ".linear_fc1." in name


def fit(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Take the masters as the weights, which is how the job keeps them."""
    layout = target.layout
    if layout.size("pp") > 1 and not target.keeps_layout:
        raise kit.OptionError("fsdp_dtensor cannot hold pipeline stages. Leave pp out of --layout.")
    if layout.size("tp") > 1 and any(map(_DELTA_PART.fullmatch, checkpoint.model)):
        raise kit.OptionError("fsdp_dtensor cannot hold a DeltaNet that tp splits.")
    if target.options.remainders:
        raise kit.OptionError("fsdp_dtensor is written with whole masters. Omit -w remainders.")
    embedding = checkpoint.model.get(names.EMBEDDING)
    if embedding is not None and embedding.shape[0] % layout.size("tp"):
        raise kit.OptionError(
            f"tp={layout.size('tp')} does not divide the {embedding.shape[0]} rows of the "
            "embedding, and Megatron does not pad it as it loads fsdp_dtensor."
        )
    checkpoint = checkpoint.with_notes(*_notes(Job(checkpoint, target)))
    if not (optimizer := checkpoint.optimizer):
        return checkpoint
    masters = {str(name): master for name, master in optimizer.masters.items()}
    masters |= {tie: masters[name] for tie, name in checkpoint.aliases.items() if name in masters}
    state = {
        name: {slot: value for slot, value in slots.items() if slot != "master"}
        for name, slots in optimizer.state.items()
    }
    model = {**checkpoint.model, **masters}
    return evolve(checkpoint, model=model, optimizer=evolve(optimizer, state=state))


def _notes(job: Job) -> Iterator[Note]:
    checkpoint, keys, tp = job.checkpoint, _Keys.of(job), job.layout.size("tp")
    flags = [
        "--use-megatron-fsdp --ckpt-format fsdp_dtensor",
        f"--transformer-impl {'transformer_engine' if keys.has_engine else 'local'}",
    ]
    if names.EMBEDDING in keys.model:
        flags.append(f"--padded-vocab-size {keys.model[names.EMBEDDING].shape[0]}")
    is_moe = any(map(EXPERT.fullmatch, keys.model))
    wanted = {
        "--swiglu": keys.swiglu,
        "--moe-grouped-gemm": is_moe and keys.grouped_experts,
        "--finetune": not checkpoint.optimizer,
        "--no-load-rng": not random_states.by_tensor_rank(checkpoint.extra.get("rng_state"), tp),
    }
    flags += (flag for flag, is_wanted in wanted.items() if is_wanted)
    message = f"The keys are those of a 16-bit job with {' '.join(flags)}"
    message += ", and no --moe-grouped-gemm." if is_moe and not keys.grouped_experts else "."
    if checkpoint.optimizer:
        message += " The weights are the fp32 masters, which that job rounds as it loads them."
    yield Note("info", message)
    if checkpoint.optimizer and job.args.get("use_precision_aware_optimizer"):
        message = (
            "The job must resume without --use-precision-aware-optimizer, which the source had."
        )
        yield Note("warning", message)


def plan(checkpoint: Checkpoint, target: Target) -> Plan:
    job = Job(checkpoint, target)
    keys, size, extra = _Keys.of(job), job.layout.world_size, checkpoint.extra
    weights = keys.keyed(checkpoint.model)
    found = {("model", _MODEL_PREFIX + key): weight for key, weight in weights.items()}
    shared = _shared(job)
    record = {
        "version": common.RECORD_VERSION,
        "sizes": [layout.world_size for layout in keys.layouts],
        "ep": job.layout.size("ep"),
        "added": [key for key in shared if key not in extra],
        "extra": {k: v for k, v in extra.items() if k not in shared or shared[k] is not v},
        "aliases": dict(checkpoint.aliases),
        "module_state": dict(checkpoint.module_state),
    }
    notes: list[Note] = []
    entries: dict[kit.trees.Path, Any] = {**found, **dict(_flattened((), shared))}
    if optimizer := checkpoint.optimizer:
        listed, notes = groups.for_megatron(optimizer, checkpoint.model)
        entries |= _slot_entries(keys, optimizer)
        entries |= _group_entries(job, keys, optimizer, listed)
        record |= optimizer_writer.record(optimizer) | {"optimizer": dict(optimizer.extra)}
    entries[common.RECORD,] = record

    paths = {kit.trees.dotted(path): path for path in entries}
    flat = {key: _on_rank(entries[paths[key]], at % size) for at, key in enumerate(paths)}
    contents = kit.DcpContents(flat, paths, {}, size)
    iteration = folder.RELEASE if job.is_release else str(extra["iteration"])
    prefix = f"{folder.name_of(iteration)}/"
    files = [*kit.plan_dcp(contents, prefix), PlannedFile(folder.TRACKER, [iteration.encode()])]
    return Plan(files, replaces=f"{prefix}({folder.OWN_FILES})", shares_folder=True, notes=notes)


def _shared(job: Job) -> dict[str, Any]:
    """The entries beside the tensors. A load fails on any that the job asks for and lacks."""
    checkpoint, extra = job.checkpoint, job.checkpoint.extra
    states = random_states.by_tensor_rank(extra.get("rng_state"), job.layout.size("tp"))
    shared = {
        "args": extra["args"] if job.args else _new_args(job),
        "checkpoint_version": common.VERSION,
        "iteration": 0,
        **{key: extra[key] for key in _COUNTS if key in extra},
        "rng_state": {f"(0, {rank})": state for rank, state in enumerate(states)},
    }
    if checkpoint.optimizer:
        shared[SCHEDULER] = {**dict.fromkeys(_SCHEDULE), **extra[SCHEDULER]}
    return shared


def _new_args(job: Job) -> kit.Foreign | None:
    """The few args that a job compares with its own as it resumes. `--finetune` compares none."""
    if not job.checkpoint.optimizer:
        return None
    if not (identity := job_args.identity_of(job)):
        raise kit.OptionError(job_args.NO_IDENTITY)
    return job_args.NAMESPACE.instance(identity)


def _on_rank(value: Any, rank: int) -> Any:
    """Make a tensor one chunk in one rank's file. The job loads any part of a chunk."""
    if not isinstance(value, Tensor):
        return value
    shard = kit.Shard(kit.Box.whole(value.shape), value, rank)
    return Tensor.from_shards(value.dtype, value.shape, [shard], "a tensor")


def _flattened(path: kit.trees.Path, node: Any) -> Entries:
    """Take a value apart as torch does, because the job looks each part up by its path."""
    if isinstance(node, dict) or (isinstance(node, list) and kit.trees.has_structure(node)):
        for key, child in kit.trees.children(node):
            yield from _flattened((*path, key), child)
    else:
        yield path, node


def _slot_entries(keys: _Keys, optimizer: Optimizer) -> Entries:
    step, state = optimizer_writer.step_of(optimizer), optimizer.state
    for slot in dict.fromkeys(s for slots in state.values() for s in slots if s != "step"):
        tensors = {str(name): slots[slot] for name, slots in state.items() if slot in slots}
        for key, tensor in keys.keyed(tensors).items():
            yield ("optimizer", "state", _OPTIMIZER_PREFIX + key, slot), tensor
            if step is not None:  # torch's Adam looks for it here, and the fused ones in the group
                yield ("optimizer", "state", _OPTIMIZER_PREFIX + key, "step"), step


def _group_entries(
    job: Job, keys: _Keys, optimizer: Optimizer, listed: Sequence[groups.Group]
) -> Entries:
    """Each parameter's copy of its group, with the keys that either kind of Adam asks for."""
    step = optimizer_writer.step_of(optimizer)
    # In 0.16 the experts share the others' groups, and a job refuses copies of a group that differ.
    is_same_job = job.target.keeps_layout and FSDP_DETAIL in job.checkpoint.envelope.details
    shared = {} if is_same_job else {"is_expert_parallel": False}
    listed = groups.with_rates(listed, job.options.rates)
    if groups.lack_rates(listed):
        raise kit.OptionError(
            "The job takes the bounds of its learning rate from fsdp_dtensor, and the source has "
            "none. Give its --lr and --min-lr with -w max_lr= and -w min_lr=."
        )
    defaults = {**kit.ADAMW_DEFAULTS, "bias_correction": True, "default_config": True}
    if job.args.get("decoupled_weight_decay") is False:
        defaults["decoupled_weight_decay"] = False
    group_of = {name: index for index, g in enumerate(listed) for name in g.get("params", ())}
    for name in map(str, optimizer.state):
        index = group_of.get(name, groups.candidates(name, keys.model[name], listed)[0])
        group = defaults | {key: value for key, value in listed[index].items() if key != "params"}
        group |= shared
        if step is not None:
            group["step"] = kit.step_count(step)
        yield from _flattened(
            ("optimizer", GROUPS, _OPTIMIZER_PREFIX + keys.parameter(name)), group
        )
