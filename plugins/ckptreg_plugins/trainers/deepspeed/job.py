"""The job that will resume: its settings, and the checkpoint as that job would have saved it."""

from typing import Any

import attrs
from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Note, Target
from ckptreg_plugins.trainers.deepspeed import muon, optimizers, stage0, stages
from ckptreg_plugins.trainers.deepspeed.details import Details, excluded_ties
from ckptreg_plugins.trainers.deepspeed.experts import Experts
from ckptreg_plugins.trainers.deepspeed.options import WriteOptions
from ckptreg_plugins.trainers.deepspeed.partitions import Zero
from ckptreg_plugins.trainers.deepspeed.preparation import prepare, with_names

_ONLY_UNDER = {"sub_group_size": 3, "fused_adam": 0}
"""The options that only one stage has."""


@frozen
class Job:
    zero: Zero
    experts: Experts
    is_pipeline: bool
    layout: Layout
    options: WriteOptions

    @staticmethod
    def of(checkpoint: Checkpoint, target: Target) -> "Job":
        """The settings asked for, or else the source's, which its config keeps in any format."""
        options, layout, details = target.options, target.layout, Details.of(checkpoint)
        experts = Experts.for_layout(checkpoint.model, layout.size("ep"))
        is_pipeline = stages.is_pipeline(checkpoint, layout)
        zero = details.zero if details else Zero(**Zero.stated(checkpoint.extra.get("ds_config")))
        allowed, what = range(4), ""
        if is_pipeline:
            # Without ZeRO, the engine saves the optimizer of a bf16 pipeline and cannot load it.
            is_bf16 = bool(checkpoint.optimizer) and kit.main_dtype(checkpoint) == "bfloat16"
            allowed, what = range(is_bf16, 2), "a bf16 pipeline" if is_bf16 else "a pipeline"
        elif experts.counts:
            allowed, what = range(3), "MoE layers"
        if options.stage is not None and options.stage not in allowed:
            raise kit.OptionError(
                f"DeepSpeed resumes {what} under stage {' or '.join(map(str, allowed))}, "
                f"and not under stage {options.stage}."
            )
        zero = zero if zero.stage in allowed else evolve(zero, stage=allowed[-1])
        asked = {key: getattr(options, key) for key in attrs.fields_dict(Zero)}
        zero = evolve(zero, **{key: value for key, value in asked.items() if value is not None})
        zero = evolve(zero, sub_group_size=int(zero.sub_group_size))
        return Job(zero, experts, is_pipeline, layout, options)

    @property
    def data_size(self) -> int:
        """DeepSpeed's data-parallel size, which counts the expert-parallel ranks too."""
        return self.layout.size("dp") * self.layout.size("ep")

    def has_whole_momentum(self, checkpoint: Checkpoint) -> bool:
        """Whether Muon keeps whole matrices, as it does unless offloaded or accumulated in fp32."""
        if self.options.partitioned_momentum is not None:
            return not self.options.partitioned_momentum
        config: Any = kit.settings_of(checkpoint.extra.get("ds_config"))

        def setting(*path: str) -> Any:
            node = config
            for key in path:
                node = kit.settings_of(node).get(key)
            return node

        if not config:
            return not ((details := Details.of(checkpoint)) and details.partitioned_momentum)
        device = setting("zero_optimization", "offload_optimizer", "device")
        is_offloaded = device in ("cpu", "nvme") or setting("zero_optimization", "cpu_offload")
        in_fp32 = setting("bf16", "enabled") and setting("data_types", "grad_accum_dtype") == "fp32"
        return not (is_offloaded or (in_fp32 and self.zero.stage == 1))


def fit(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    job, options = Job.of(checkpoint, target), target.options
    zero = job.zero
    _require_blocks(checkpoint, job)
    checkpoint = _with_shared_rank_state(checkpoint, job) if zero.stage < 3 else checkpoint
    checkpoint = checkpoint.with_notes(*_unused_options(checkpoint, job))
    checkpoint = _without_excluded_ties(checkpoint) if zero.stage == 3 else checkpoint
    if job.is_pipeline:
        checkpoint = stages.with_tied_layers(checkpoint, options.tied_layers)
    named = with_names(checkpoint)
    checkpoint = prepare(named, options, job.experts, apart=zero.stage > 0)
    checkpoint = muon.in_joined_order(checkpoint) if zero.stage < 3 else checkpoint
    if zero.stage == 0 and not stage0.is_wrapped(checkpoint):
        return _as_fp32_stores(checkpoint, named)
    checkpoint = _with_loss_scaler(checkpoint, zero, options)
    details = Details.of(checkpoint)
    if (zero.stage == 0) != bool(details and details.zero.stage == 0):
        checkpoint = checkpoint.with_notes(*stage0.scaling_notes(checkpoint))
    if zero.stage == 0:
        return _with_clipping(checkpoint, options)
    return _as_stage_3_stores(checkpoint) if zero.stage == 3 else checkpoint


def _require_blocks(checkpoint: Checkpoint, job: Job) -> None:
    """Refuse rules that put an expert elsewhere than DeepSpeed does."""
    layout = Layout({"ep": job.experts.size}, job.layout.rules)
    for name in checkpoint.model if job.experts.size > 1 else ():
        rank, _ = job.experts.place(name)
        if rank is not None and not layout.holds(name, rank):
            raise kit.OptionError(
                f"The rules keep {name} off expert-parallel rank {rank}. DeepSpeed always gives "
                "the ranks equal, consecutive blocks of experts, and needs no rule for ep."
            )


def _with_shared_rank_state(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Below ZeRO 3, the ranks of a stage have one model file between them."""
    if not (states := checkpoint.rank_state):
        return checkpoint
    kept = [states[rank - rank % job.data_size] for rank in range(len(states))]
    if job.layout.size("pp") == 1:
        message = (
            f"ZeRO {job.zero.stage} cannot hold the state of each rank: only rank 0's is kept."
        )
        extra = kit.with_rank_state(checkpoint.extra, checkpoint, 0)
        return evolve(checkpoint, extra=extra, rank_state=()).with_notes(Note("dropped", message))
    if not all(map(kit.trees.same, kept, states)):
        message = "A stage cannot hold the state of each rank: only its first rank's is kept."
        checkpoint = checkpoint.with_notes(Note("dropped", message))
    if all(kit.trees.same(kept[0], state) for state in kept):
        extra = kit.with_rank_state(checkpoint.extra, checkpoint, 0)
        return evolve(checkpoint, extra=extra, rank_state=())
    return evolve(checkpoint, rank_state=tuple(kept))


def _as_fp32_stores(checkpoint: Checkpoint, source: Checkpoint) -> Checkpoint:
    """An fp32 job without ZeRO has no masters, and its groups keep their frozen parameters."""
    if not ((optimizer := checkpoint.optimizer) and source.optimizer):
        return checkpoint
    problem = "Some weights are not their masters, which a job of stage 0 in fp32 does not have"
    pairs = [(checkpoint.model[str(k)], slots["master"]) for k, slots in optimizer.state.items()]
    checks = [kit.Comparison(a, b, problem) for a, b in pairs if a != b]
    state = {
        name: rest
        for name, slots in optimizer.state.items()
        if (rest := {slot: value for slot, value in slots.items() if slot != "master"})
    }
    groups = list(optimizer.param_groups)
    if len(groups) == len(source.optimizer.param_groups):
        for index, saved in enumerate(source.optimizer.param_groups):
            names = (checkpoint.aliases.get(name, name) for name in saved["params"])
            groups[index] = {**groups[index], "params": list(dict.fromkeys(names))}
    optimizer = evolve(optimizer, state=state, param_groups=groups)
    return evolve(checkpoint, optimizer=optimizer, comparisons=(*checkpoint.comparisons, *checks))


def _with_clipping(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """The wrapper of FusedAdam replaces the job's `gradient_clipping` with the checkpoint's."""
    optimizer = checkpoint.optimizer
    if not optimizer or "clip_grad" in optimizer.extra or not stage0.is_flat(optimizer, options):
        return checkpoint
    limit = kit.settings_of(checkpoint.extra.get("ds_config")).get("gradient_clipping", 1.0)
    optimizer = evolve(optimizer, extra={**optimizer.extra, "clip_grad": limit})
    note = Note("info", f"The source has no clip_grad, and the job will clip gradients at {limit}.")
    return evolve(checkpoint, optimizer=optimizer).with_notes(note)


def _unused_options(checkpoint: Checkpoint, job: Job) -> list[Note]:
    zero, options = job.zero, job.options
    settings = ["round_robin_gradients", "parameter_alignment"]
    names = [name for name in settings if getattr(options, name)]
    notes = kit.unused_options(
        options,
        [
            *(names if zero.stage in (0, 3) else ()),
            *(key for key, stage in _ONLY_UNDER.items() if stage != zero.stage),
        ],
        f"stage {zero.stage} has no such setting. -w stage= chooses the stage",
    )
    if not checkpoint.optimizer:
        names = ["loss_scale", *(names if zero.stage in (1, 2) else ())]
        notes += kit.unused_options(options, names, "there is no optimizer")
    if not job.is_pipeline:
        stated = [name for name in ("parts", "tied_layers") if getattr(options, name)]
        notes += kit.unused_options(options, stated, "the model is not a PipelineModule")
    return notes


def _without_excluded_ties(checkpoint: Checkpoint) -> Checkpoint:
    """Stage 3 restores all of a job's frozen parameters or none, and the others were not saved."""
    if not (gone := excluded_ties(checkpoint)):
        return checkpoint
    message = (
        f"The values of {kit.some(gone)}, which is tied to a frozen parameter that the source "
        "excludes. The job gets both from its base model."
    )
    checkpoint = kit.rename_parameters(checkpoint, dict.fromkeys(gone))
    return checkpoint.with_notes(Note("dropped", message))


def _with_loss_scaler(checkpoint: Checkpoint, zero: Zero, options: WriteOptions) -> Checkpoint:
    """Stages 0 and 3 replace the job's scaler with the checkpoint's, so there must be one."""
    optimizer, scale = checkpoint.optimizer, options.loss_scale
    if not optimizer or (
        scale is None and (zero.stage in (1, 2) or "loss_scaler" in optimizer.extra)
    ):
        return checkpoint
    if scale is None:
        fp16 = any(checkpoint.model[str(name)].dtype.name == "float16" for name in optimizer.state)
        scale = 0.0 if fp16 else 1.0
        kind = "a dynamic one" if fp16 else "none; an fp16 job needs -w loss_scale=0"
        message = f"The source has no loss scaling, and the job gets {kind}."
        checkpoint = checkpoint.with_notes(Note("info", message))
    extra = {**optimizer.extra, **optimizers.loss_scaling(scale)}
    return evolve(checkpoint, optimizer=evolve(optimizer, extra=extra))


def _as_stage_3_stores(checkpoint: Checkpoint) -> Checkpoint:
    """Make each trained weight its master rounded, and sort each group by dtype."""
    if (optimizer := checkpoint.optimizer) is None:
        return checkpoint
    model, aliases = checkpoint.model, checkpoint.aliases
    rounded = {
        str(name): slots["master"].cast(model[str(name)].dtype)
        for name, slots in optimizer.state.items()
        if slots["master"] != model[str(name)].cast("float32")
    }
    problem = "Some weights are not their masters rounded, and DeepSpeed will load the masters"
    checks = [kit.Comparison(model[k], v, problem) for k, v in rounded.items() if v != model[k]]
    groups = [
        {**group, "params": sorted(group["params"], key=lambda name: model[name].dtype.name)}
        for group in optimizer.param_groups
    ]
    return evolve(
        checkpoint,
        model={name: rounded.get(aliases.get(name, name), model[name]) for name in model},
        optimizer=evolve(optimizer, param_groups=groups),
        comparisons=(*checkpoint.comparisons, *checks),
    )
