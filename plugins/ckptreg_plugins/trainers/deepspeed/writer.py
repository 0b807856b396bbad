"""Writing a save that `engine.load_checkpoint` resumes from."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Plan, PlannedFile, Segment, Target
from ckptreg_plugins.trainers.deepspeed import (
    expert_files,
    experts,
    folder,
    muon,
    saving,
    stage0,
    zero_writer,
)
from ckptreg_plugins.trainers.deepspeed.details import max_group_size
from ckptreg_plugins.trainers.deepspeed.job import Job
from ckptreg_plugins.trainers.deepspeed.partitions import FlatGroup, Shapes
from ckptreg_plugins.trainers.deepspeed.stages import Stages


def plan(checkpoint: Checkpoint, target: Target) -> Plan:
    job, tag = Job.of(checkpoint, target), saving.tag_of(checkpoint, target)
    stages = Stages.of(checkpoint, job.layout, job.options) if job.is_pipeline else None
    parts, files = [checkpoint], list[PlannedFile]()
    if stages:
        parts = [stages.part(stage) for stage in range(stages.size)]
        named = evolve(stages, checkpoint=saving.under_saved_names(checkpoint, job.options))
        files += [saving.state_file(tag, stem, tree) for stem, tree in named.layer_files().items()]
    for stage, part in enumerate(parts):
        files += _stage_files(saving.under_saved_names(part, job.options), job, tag, stage)
    return saving.plan_save(folder.ZERO, tag, files, _advice(checkpoint, job, stages))


def _stage_files(checkpoint: Checkpoint, job: Job, tag: str, stage: int) -> list[PlannedFile]:
    """The optimizer and model files of one pipeline stage, or of the whole model."""
    zero, size, files = job.zero, job.data_size, list[PlannedFile]()
    # Stages 0 to 2 have the weights in the model file, which then loads on any ranks.
    is_partitioned = checkpoint.optimizer or zero.stage == 3
    optimizer = saving.optimizer_or_masters(checkpoint) if is_partitioned else Optimizer()
    limit = max_group_size(checkpoint, job.options.max_group_size)
    # Each expert-parallel rank has the names of rank 0, which are global names too.
    ranks = [job.experts.local_optimizer(optimizer, r, limit) for r in range(job.experts.size)]
    if zero.stage < 3:  # under zero.Init the shapes are empty, and nothing is sorted
        ranks = [muon.in_job_order(rank, checkpoint.model) for rank in ranks]
    groups, model, entries = ranks[0].param_groups, checkpoint.model, dict[str, Any]()
    has_experts = bool(experts.counts_of(model))
    shapes: list[Shapes] = [{name: model[name].shape for name in g["params"]} for g in groups]
    if groups and zero.stage:
        flats = [
            zero_writer.flat_groups(
                model, g, size // job.experts.size if g.get("moe") else size, zero
            )
            for g in groups
        ]
        shapes = [flat.shapes for parts in flats for flat in parts]
        files += _zero_files(checkpoint, job, ranks, flats, tag, stage)
    elif groups:
        trees = [stage0.saved_tree(rank, stage0.is_flat(optimizer, job.options)) for rank in ranks]
        entries["optimizer"] = trees[0]
        files += [
            saving.state_file(tag, stage0.EXPERT_STEM.format(rank, stage), {"optimizer": tree})
            for rank, tree in enumerate(trees if has_experts else ())
        ]

    whole = saving.model_tree(checkpoint, shapes, size) | entries
    if zero.stage == 3:

        def tree_of(rank: int) -> dict[str, Any]:
            return kit.with_rank_state(saving.sliced_tree(whole, rank), checkpoint, rank)

        return files + _rank_files(tag, "zero_pp_rank_{}_mp_rank_00_model_states", tree_of, size)
    whole["buffer_names"] = saving.names_with_role(checkpoint, "buffer")
    if whole["frozen_param_fragments"] and (_has_guessed_roles(checkpoint) or not groups):
        # The loader fails on a frozen parameter that is not listed, and ignores the rest.
        whole["frozen_param_fragments"] = dict(model)
    if has_experts:
        whole, by_stem = expert_files.taken_apart(whole, stage)
        files += [saving.state_file(tag, stem, tree) for stem, tree in by_stem.items()]
    if job.is_pipeline:
        count = job.layout.size("pp")
        whole = kit.with_rank_state(whole, checkpoint, stage * size) | {
            "module": whole["module"] if has_experts else None,
            "frozen_param_shapes": None,
            "frozen_param_fragments": None,
            "mp_world_size": count,
            "checkpoint_parallel_dimensions": {"pp_degree": count, "tp_degree": 1},
        }
    return [*files, saving.state_file(tag, f"mp_rank_{stage:02}_model_states", whole)]


def _zero_files(
    checkpoint: Checkpoint,
    job: Job,
    ranks: Sequence[Optimizer],
    flats: Sequence[Sequence[FlatGroup]],
    tag: str,
    stage: int,
) -> list[PlannedFile]:
    """ZeRO's files. `ranks` has the optimizer of each expert-parallel rank."""
    with_state, whole_momentum = bool(checkpoint.optimizer), job.has_whole_momentum(checkpoint)
    trees: dict[int, Callable[[], dict[str, Any]]] = {}
    config = checkpoint.extra.get("ds_config")
    for number, optimizer in enumerate(ranks):
        tree_of = zero_writer.optimizer_trees(
            optimizer, flats, job.zero, with_state, whole_momentum
        )
        holders = experts.data_ranks(number, len(ranks), job.data_size, config)
        trees |= {rank: partial(tree_of, rank, place) for place, rank in enumerate(holders)}
    bf16 = any(checkpoint.model[str(key)].dtype.name == "bfloat16" for key in ranks[0].keys)
    stem = "bf16_" * bf16 + f"zero_pp_rank_{{}}_mp_rank_{stage:02}_optim_states"
    return _rank_files(tag, stem, lambda rank: trees[rank](), job.data_size)


def _rank_files(
    tag: str, stem: str, tree_of: Callable[[int], dict[str, Any]], count: int
) -> list[PlannedFile]:
    """One file for each rank, planned on demand. `stem` has a field for the rank."""

    def segments(rank: int) -> Sequence[Segment]:
        return kit.plan_torch_save(tree_of(rank), name=stem.format(rank))

    return [kit.lazy_file(f"{tag}/{stem.format(r)}.pt", segments, r) for r in range(count)]


def _has_guessed_roles(checkpoint: Checkpoint) -> bool:
    return any(role.guessed for role in checkpoint.roles.values())


def _advice(checkpoint: Checkpoint, job: Job, stages: Stages | None) -> Iterator[Note]:
    zero, world_size = job.zero, job.layout.world_size
    buffers, frozen = (saving.names_with_role(checkpoint, kind) for kind in ("buffer", "frozen"))
    if zero.stage == 3 and _has_guessed_roles(checkpoint) and (buffers or frozen):
        yield Note(
            "info",
            f"Taken for buffers: {kit.some(buffers) or 'nothing'}. For frozen parameters: "
            f"{kit.some(frozen) or 'nothing'}. Correct that with -w buffers= and -w frozen=.",
        )
    if not checkpoint.optimizer:
        yield saving.MODULE_ONLY
    elif not any(group.keys() - {"params"} for group in checkpoint.optimizer.param_groups):
        yield Note(
            "warning",
            "The groups have no hyperparameters, as under elastic_checkpoint, and DeepSpeed will "
            "replace the job's with them. --to deepspeed-universal leaves the job's alone.",
        )
    if checkpoint.optimizer or zero.stage == 3:
        optimizer = saving.optimizer_or_masters(checkpoint)
        setting = f"round_robin_gradients {str(zero.round_robin_gradients).lower()}"
        if zero.stage == 3:
            setting = f"sub_group_size {zero.sub_group_size}"
        elif zero.stage == 0:
            is_flat = bool(optimizer.masters) and stage0.is_flat(optimizer, job.options)
            setting = "FusedAdam" if is_flat else "an optimizer other than FusedAdam"
            setting = setting if optimizer.masters else "fp32"
        yield Note(
            "info",
            f"DeepSpeed loads by position. The job needs stage {zero.stage}, {world_size} rank(s), "
            f"{setting}, and the same {len(optimizer.param_groups)} parameter group(s), "
            "in the same order.",
        )
    settings = [f"PipelineModule(num_stages={stages.size})"] if stages else []
    settings += [f"MoE(ep_size={job.experts.size})"] if job.experts.counts else []
    if settings:
        yield Note(
            "info",
            f"The world size is {world_size}. In DeepSpeed's terms: {', '.join(settings)}, and a "
            f"data-parallel size of {job.data_size}.",
        )
    if stages and stages.size > 1 and checkpoint.optimizer:
        yield Note("info", f"The job's partition_method must give these layers: {stages}.")
