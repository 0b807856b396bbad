"""Writing a torch_dist checkpoint, which Megatron loads under any parallel layout."""

import json
import re
from collections.abc import Iterable
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Plan, PlannedFile, Target
from ckptreg_plugins.trainers.megatron import (
    chain,
    common,
    dist_ckpt,
    folder,
    job_args,
    names,
    optimizer_writer,
    stacking,
)
from ckptreg_plugins.trainers.megatron.common import SourceDetails
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.names import EMBEDDING, HEAD, SHARD
from ckptreg_plugins.trainers.megatron.options import (
    FSDP,
    SCHEDULER,
    WriteOptions,
)

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CONTENT = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
_IS_INTERLEAVED = {"megatron": False, "megatron-interleaved": True}
_LAYER_PATTERNS = ("moe_layer_freq", "linear_attention_freq", "heterogeneous_layers_config_path")
_FSDP_OPTIONS = ("swiglu", "grouped_experts")
_TORCH_DIST_OPTIONS = ("sharding", "stack_layers", "stages", "torch_adam", "args")
_OWN_OBJECTS = ("args", "rerun_state_machine")
_SCHEDULE = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style")


def fit(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    options: WriteOptions = target.options
    if options.release and checkpoint.optimizer:
        note = Note("dropped", "A release holds no optimizer state.")
        checkpoint = evolve(checkpoint.with_notes(note), optimizer=None)
    checkpoint = checkpoint.with_notes(*_unused(Job(checkpoint, target)))
    checkpoint = _with_true_row_order(_without_tied_head(_with_extra_states_apart(checkpoint)))
    job = Job(checkpoint, target)
    if (job.has_new_layout or job.has_buckets or options.stages) and names.is_megatron(
        job.checkpoint.model
    ):
        job.require_fit()
        checkpoint = checkpoint.with_notes(job.layout_note(), *job.width_notes())
    if checkpoint.optimizer:
        checkpoint = optimizer_writer.fit(checkpoint, chain.kind_of(job))
    if not job.is_release:
        checkpoint = _with_progress(checkpoint, options)
    return checkpoint


def plan(checkpoint: Checkpoint, target: Target) -> Plan:
    job, size = Job(checkpoint, target), target.layout.world_size
    is_new_spec = job.transformer_impl != job.args.get("transformer_impl")
    places = stacking.places_for(
        checkpoint, _stacks_layers(job), job.transformer_impl == "local", is_new_spec
    )
    entries: dict[str, Any] = {
        **stacking.tensor_entries(checkpoint.model, places, size),
        **stacking.extra_state_entries(checkpoint, places),
    }
    shared, record, notes = _common(job, places, entries)
    attributes = {}
    if optimizer := checkpoint.optimizer:
        saved = optimizer_writer.saved(job, optimizer, places)
        entries |= saved.entries
        shared["optimizer"], attributes = saved.common, saved.attributes
        shared["content_metadata"]["distrib_optim_sharding_type"] = job.sharding
        record, notes = record | optimizer_writer.record(optimizer), notes + saved.notes
    record = {key: value for key, value in record.items() if value}
    if _has_objects(record):
        shared[common.RECORD] = {"version": common.RECORD_VERSION}
        entries[common.RECORD_ENTRY] = [record]
    elif record:
        shared[common.RECORD] = {"version": 1, **record}

    if job.options.dist_ckpt:
        saves = dist_ckpt.divided(entries, shared, job.options.dist_ckpt).items()
        files = [
            file for name, save in saves for file in _files(f"{name}/", *save, size, attributes)
        ]
        return Plan(files, replaces=dist_ckpt.FILES, notes=notes)
    iteration = folder.RELEASE if job.is_release else str(checkpoint.extra["iteration"])
    prefix = f"{folder.name_of(iteration)}/"
    files = _files(prefix, entries, shared, size, attributes)
    files.append(PlannedFile(folder.TRACKER, [iteration.encode()]))
    return Plan(files, replaces=f"{prefix}({folder.OWN_FILES})", shares_folder=True, notes=notes)


def _files(
    prefix: str, entries: dict[str, Any], shared: Any, size: int, attributes: dict[str, Any]
) -> list[PlannedFile]:
    return [
        PlannedFile(prefix + folder.COMMON, kit.plan_torch_save(shared)),
        *kit.plan_dcp(kit.DcpContents(entries, attributes=attributes, world_size=size), prefix),
        PlannedFile(prefix + folder.MARKER, [json.dumps(_BACKENDS).encode()]),
    ]


def _stacks_layers(job: Job) -> bool | None:
    """Whether to stack the layers, where the options or the job's `args` decide it."""
    source, given = SourceDetails.of(job.checkpoint), job.options.stack_layers
    if source and any(names.LAYER.fullmatch(place.key) for place in source.places.values()):
        return given
    # A job with a pattern of layers numbers its keys, even if the pattern makes them all alike.
    has_pattern = any(job.args.get(key) not in (None, 1) for key in _LAYER_PATTERNS)
    if given and has_pattern:
        raise kit.OptionError(
            f"The args have a pattern of layers in {' or '.join(_LAYER_PATTERNS[:2])}, and such a "
            "job cannot load stacked layers. Leave out -w stack_layers."
        )
    return False if has_pattern else given


def _unused(job: Job) -> list[Note]:
    checkpoint, options, notes = job.checkpoint, job.options, []
    others = _TORCH_DIST_OPTIONS if job.is_fsdp else _FSDP_OPTIONS
    form = FSDP if job.is_fsdp else "torch_dist"
    notes += kit.unused_options(options, others, f"the output is in the {form} format")
    if job.args:
        notes += kit.unused_options(options, ["args"], "the source has Megatron's own")
    if options.release:
        notes += kit.unused_options(options, ["iteration"], "a release has none")
    if not checkpoint.optimizer:
        idle = ["consumed_samples", "distributed_optimizer", "sharding", "max_lr", "min_lr"]
        notes += kit.unused_options(options, [*idle, "torch_adam"], "no optimizer is written")
    elif chain.kind_of(job) == "distributed":
        reason = "the distributed optimizer saves its step alike for every Adam"
        notes += kit.unused_options(options, ["torch_adam"], reason)
    if checkpoint.optimizer and _has_scheduler(checkpoint):
        reason = "the source has Megatron's own scheduler"
        notes += kit.unused_options(options, ["consumed_samples"], reason)
    if not names.is_megatron(checkpoint.model):
        reason = "the names are not those of a Megatron model"
        notes += kit.unused_options(options, ["transformer_impl", "stack_layers", "stages"], reason)
    return notes


def _with_extra_states_apart(checkpoint: Checkpoint) -> Checkpoint:
    """Move Transformer Engine's `_extra_state` tensors from the weights to the module state."""
    if not names.is_megatron(checkpoint.model):
        return checkpoint
    moved = {k: v for k, v in checkpoint.model.items() if k.endswith(names.EXTRA_STATE)}
    states = {**moved, **checkpoint.module_state}
    kept = {k: v for k, v in states.items() if v is not None or not k.endswith(names.EXTRA_STATE)}
    return evolve(_without(checkpoint, moved), module_state=kept)


def _without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop a head that is tied to the embedding. Megatron records the tie by not saving it."""
    head, embedding = (checkpoint.aliases.get(name, name) for name in (HEAD, EMBEDDING))
    if head == embedding:
        return _without(checkpoint, [HEAD])
    model, args = checkpoint.model, kit.settings_of(checkpoint.extra.get("args"))
    if args.get("untie_embeddings_and_output_weights", True) or not model.keys() >= {
        HEAD,
        EMBEDDING,
    }:
        return checkpoint
    # A source with a file for each stage has the last stage's copy, which the job would not load.
    problem = (
        f"The args tie {HEAD} to {EMBEDDING}, and the two differ. --exclude {HEAD} keeps the "
        "embedding and loses the head"
    )
    if (model[HEAD].dtype, model[HEAD].shape) != (model[EMBEDDING].dtype, model[EMBEDDING].shape):
        raise kit.UnsupportedError(f"{problem}.")
    check = kit.Comparison(model[EMBEDDING], model[HEAD], problem, fatal=True)
    return _without(evolve(checkpoint, comparisons=(*checkpoint.comparisons, check)), [HEAD])


def _with_true_row_order(checkpoint: Checkpoint) -> Checkpoint:
    """Correct `args` from before a change of convention. Readers take the row order from them."""
    args, wanted = checkpoint.extra.get("args"), _IS_INTERLEAVED.get(checkpoint.convention or "")
    if wanted is None or not isinstance(args, kit.Foreign) or _would_be_misread("args", args):
        return checkpoint
    if bool(args.attributes.get("rotary_interleaved")) == wanted:
        return checkpoint
    args = evolve(args, state={**args.attributes, "rotary_interleaved": wanted})
    note = Note(
        "info", f"The args now have rotary_interleaved {wanted}, and the job needs the same."
    )
    return evolve(checkpoint.with_notes(note), extra={**checkpoint.extra, "args": args})


def _without(checkpoint: Checkpoint, weights: Iterable[str]) -> Checkpoint:
    """Remove weights that the output holds in another form, so their equality checks still run."""
    smaller = kit.rename_parameters(checkpoint, dict.fromkeys(weights))
    return evolve(smaller, comparisons=checkpoint.comparisons)


def _with_progress(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """Add the iteration and the scheduler state that a job needs to resume."""
    extra = dict(checkpoint.extra)
    # Megatron's and DeepSpeed's own counts come before any `step` that a script saved with them.
    counts = [options.iteration, extra.get("iteration"), extra.get("global_steps")]
    counts += [kit.find_progress(checkpoint).step, 0]
    count = next(n for n in counts if type(n) is int and n >= 0)
    if options.iteration is None and extra.get("iteration", count) is not count:
        raise kit.OptionError(
            "The extra state's `iteration` is no count. -w iteration=N replaces it with one."
        )
    extra["iteration"] = count
    if checkpoint.optimizer and not _has_scheduler(checkpoint):
        earlier = extra.get(SCHEDULER, {}).get("num_steps")
        given = [options.consumed_samples, earlier, extra.get("global_samples"), 0]
        samples = next(n for n in given if type(n) is int)
        extra[SCHEDULER] = {**dict.fromkeys(_SCHEDULE), "num_steps": samples}
        message = (
            "The source has no Megatron scheduler or random state. Resume with --no-load-rng "
            "--override-opt-param-scheduler: the job then draws new random states. The schedule "
            f"stands at {samples} samples; -w consumed_samples= sets that."
        )
        checkpoint = checkpoint.with_notes(Note("info", message))
        if count and not samples and options.consumed_samples is None:
            checkpoint = checkpoint.with_notes(_restart_note(checkpoint, count))
    return evolve(checkpoint, extra=extra)


def _has_scheduler(checkpoint: Checkpoint) -> bool:
    """Whether the source has Megatron's own. One from an earlier conversion has only a count."""
    saved = checkpoint.extra.get(SCHEDULER)
    is_made = isinstance(saved, dict) and all(saved.get(key, 0) is None for key in _SCHEDULE)
    return SCHEDULER in checkpoint.extra and not is_made


def _restart_note(checkpoint: Checkpoint, step: int) -> Note:
    """Say that the schedule starts again. A run that shows no sign of one may lose nothing."""
    groups = checkpoint.optimizer.param_groups if checkpoint.optimizer else ()
    # Each of torch's schedulers adds `initial_lr` to the groups, whether it is saved or not.
    had_schedule = kit.find_progress(checkpoint).scheduler or any("initial_lr" in g for g in groups)
    message = (
        f"The run is at step {step}, but Megatron's schedule counts samples, and would start its "
        "warm-up again from 0. Give -w consumed_samples=N: the step times the global batch size."
    )
    return Note("warning" if had_schedule else "info", message)


def _common(
    job: Job, places: stacking.Places, entries: dict[str, Any]
) -> tuple[dict[Any, Any], dict[str, Any], list[Note]]:
    """Make the common dict and our record. Sharded objects are added to `entries` instead."""
    checkpoint = job.checkpoint
    shared: dict[Any, Any] = {"checkpoint_version": common.VERSION}
    hidden = {}
    for key, value in checkpoint.extra.items():
        if _is_sharded_object(key, value):
            entries |= {f"{key}/{shard}": [each] for shard, each in value.items()}
        elif _would_be_misread(key, value) or (key not in _OWN_OBJECTS and _has_objects(value)):
            hidden[key] = value
        else:
            shared[key] = value
    shared["content_metadata"] = dict(_CONTENT)
    args, notes = job_args.for_job(job)
    added = []
    if args is not None and args is not shared.get("args"):
        hidden |= {"args": shared["args"]} if "args" in shared else {}
        shared["args"], added = args, ["args"]
    if not names.is_megatron(checkpoint.model):
        message = "The names are not those of a Megatron model, and are kept as they are."
        notes.append(Note("info", message))
    elif any(names.LAYER.fullmatch(place.key) for place in places.values()):
        shared["content_metadata"]["non_homogeneous_layers"] = True
    record = {
        "extra": hidden,
        "added": added,
        "layout": _layout_record(job),
        "aliases": dict(checkpoint.aliases),
        "module_state": {k: v for k, v in checkpoint.module_state.items() if k not in places},
    }
    return shared, record, notes


def _layout_record(job: Job) -> dict[str, int] | None:
    """The layout, if the `args` would make the reader assume another size of `ep`."""
    ep = job.layout.size("ep")
    is_stale = job.layout.axes and ep != (job.args.get(names.EP_ARG) or 1)
    return {**job.layout.axes, "ep": ep} if is_stale else None


def _has_objects(tree: Any) -> bool:
    """Whether a tree has objects of a class that Megatron's unpickler may not allow."""
    return any(isinstance(node, kit.Foreign) for _, node in kit.trees.walk(tree))


def _is_sharded_object(key: Any, value: Any) -> bool:
    shards = value if isinstance(value, dict) and isinstance(key, str) else ()
    return bool(shards) and key.isidentifier() and all(re.fullmatch(SHARD, str(k)) for k in shards)


def _would_be_misread(key: Any, value: Any) -> bool:
    """Whether Megatron would take another trainer's entry for its own."""
    if key == "args":
        return not isinstance(value, kit.Foreign) or "num_layers" not in kit.settings_of(value)
    return key in common.STRUCTURE or key in ("lr_scheduler", "rng_state")
