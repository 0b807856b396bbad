"""Writing one role of a step."""

import posixpath
from collections.abc import Sequence
from typing import Any, Literal

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Part, Plan, Target
from ckptreg_plugins.trainers.verl import checks, fsdp_job, lora
from ckptreg_plugins.trainers.verl.table import FSDP, FSDP2, ORIG_PARAMS, UNITS, Verl, step_in

_CRITIC, _MEGATRON_CONFIG = "critic", "transformer_config.json"
_STRATEGIES = {FSDP2: "fsdp2", UNITS: "fsdp", ORIG_PARAMS: "fsdp with use_orig_params=True"}


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    device_type: str | None = kit.option(None, "The job's, such as cuda. By default the source's.")
    mesh_dim_names: tuple[str, ...] | None = kit.option(
        None, "The job's, if they are not fsdp, or ddp,fsdp."
    )
    form: Literal["native", "portable"] | None = kit.option(
        None, "torch 2.13's own pickle of a DTensor, or one for 2.6 and later."
    )
    param_order: Sequence[str] | None = kit.option(
        None,
        "The job's named_parameters(), as a JSON list, if the model cannot show them.",
        kit.load_param_names,
    )
    schema: kit.Schema | None = kit.option(
        None, "A JSON file with FSDP1's units, if the wrap policy is not verl's.", kit.load_schema
    )
    param_dtype: kit.DType | None = kit.option(
        None, "The mixed precision dtype, on which use_orig_params' slices depend.", kit.as_dtype
    )


class VerlWriter(Verl, kit.TrainerWriter):
    Options = WriteOptions
    abilities = evolve(
        kit.TrainerWriter.abilities,
        rank_state=True,
        flat=True,
        axes=frozenset({"dp", "replicate"}),
        conventions=("hf-stacked", "hf", "hf-base"),
        slots="regrouped",
    )

    def for_source(self, checkpoint: Checkpoint, options: Any) -> kit.Writer:
        if (writer := super().for_source(checkpoint, options)) is not self:
            return writer
        slots = kit.trees.tensors(dict(checkpoint.optimizer.state if checkpoint.optimizer else {}))
        is_own = self.name in checkpoint.envelope.details
        is_flat = not is_own and any(kit.Flat.find(slot) for _, slot in slots)
        if is_flat and fsdp_job.is_from_ranks(checkpoint):
            raise kit.OptionError(
                "The optimizer is in FSDP1's slices. If the source is verl's, --from verl names "
                "them. If not, give -r schema=FILE."
            )
        # These have a running model's names already, which `from_pretrained` need not know.
        is_as_run = is_own and fsdp_job.is_from_ranks(checkpoint)
        return _AsRunWriter() if is_as_run or any(".lora_" in k for k in checkpoint.model) else self

    def counts_differ(self, checkpoint: Checkpoint) -> bool:
        return checks.mixed_steps(checkpoint, kit.find_progress(checkpoint).step) is not None

    def step_name(self, checkpoint: Checkpoint, target: Target) -> str | None:
        is_step = step_in(target.name) is not None
        return None if is_step else f"global_step_{kit.find_progress(checkpoint).step or 0}"

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        main, *rest = super().parts_for(checkpoint, target)
        if (variant := self.variant_for(checkpoint, target)) in FSDP:
            options = fsdp_job.write_options(checkpoint, target, variant)
        else:  # verl advances Megatron's scheduler by steps, not by samples
            is_new = checkpoint.optimizer and "opt_param_scheduler" not in checkpoint.extra
            options = {"consumed_samples": kit.find_progress(checkpoint).step} if is_new else {}
        if main.path == _CRITIC:
            rest = [part for part in rest if part.kind != "rank"]
        return [evolve(main, write_options={**main.write_options, **options}), *rest]

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        target = evolve(target, options=evolve(target.options, step=_step(checkpoint, target)))
        variant = self.variant_for(checkpoint, target)
        checkpoint = checkpoint.with_notes(*_job_notes(checkpoint, target, variant))
        if self._is_critic(checkpoint, target):
            files = {k: v for k, v in checkpoint.side_files.items() if k != "data.pt"}
            note = Note("info", "The step's data.pt and the run's tracker come with the actor.")
            checkpoint = evolve(checkpoint, side_files=files).with_notes(note)
        if variant in FSDP:
            checkpoint = fsdp_job.fit(checkpoint, target, variant)
        else:
            role = super().parts_for(checkpoint, target)[0].path
            homes = {_MEGATRON_CONFIG: posixpath.join(role, _MEGATRON_CONFIG)}
            files = {homes.get(name, name): file for name, file in checkpoint.side_files.items()}
            checkpoint = evolve(checkpoint, side_files=files)
        return super().fit(checkpoint, _for_parts(target))

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        plan = super().plan(checkpoint, _for_parts(target))
        if self._is_critic(checkpoint, target):
            files = [file for file in plan.files if file.name != self.tracker]
            plan = evolve(plan, files=files, replaces=rf"(?!(.*/)?data\.pt$)({plan.replaces})")
        # The staged folder has another name, from which `verify` could not take the step.
        read = {**plan.read_options, "count": kit.find_progress(checkpoint).step}
        read |= {"schema": target.options.schema} if target.options.schema else {}
        return evolve(plan, read_options=read, shares_folder=True)  # with the other roles

    def plan_part(self, part: Part, table: Any, checkpoint: Checkpoint, target: Target) -> Plan:
        extra = {key: value for key, value in checkpoint.extra.items() if key != "step"}
        checkpoint = evolve(checkpoint, extra=extra)  # the folder's name has the step
        if part.format != "dtensor":
            return super().plan_part(part, table, checkpoint, target)
        plan = super().plan_part(part, table, fsdp_job.as_saved(checkpoint), target)
        meta = lora.meta_files(checkpoint, f"{part.path}/" if part.path else "")
        return evolve(plan, files=[*meta, *plan.files])

    def _is_critic(self, checkpoint: Checkpoint, target: Target) -> bool:
        own = checkpoint.envelope.details.get(self.name)
        return bool((target.options.model or (own and own.model)) == _CRITIC)


class _AsRunWriter(VerlWriter):
    abilities = evolve(VerlWriter.abilities, conventions=())


def _for_parts(target: Target) -> Target:
    """`dtensor` has a `param_order` too, and the order is settled by now."""
    return evolve(target, options=evolve(target.options, param_order=None))


def _step(checkpoint: Checkpoint, target: Target) -> int | None:
    """The step to record. verl takes it from the folder's name, so the two must agree."""
    progress, named, given = (
        kit.find_progress(checkpoint),
        step_in(target.name),
        target.options.step,
    )
    known = progress.step if given is None and progress.step_path else given
    if None not in (named, known) and named != known:
        raise kit.OptionError(
            f"verl would resume {target.name} at step {named}, and the run is at step {known}. "
            f"Name the folder global_step_{known}, or give -w step={named}."
        )
    if known is None and progress.scheduler and type(progress.scheduler["last_epoch"]) is int:
        known = progress.scheduler["last_epoch"]
    return next((step for step in (named, known, progress.step) if step is not None), None)


def _job_notes(checkpoint: Checkpoint, target: Target, variant: str) -> list[Note]:
    notes = []
    if variant in FSDP:
        message = f"The job's strategy must be {_STRATEGIES[variant]}. -w variant= gives another."
        notes.append(Note("info", message))
    elif checkpoint.optimizer and "opt_param_scheduler" not in checkpoint.extra:
        message = (
            "The source has no Megatron scheduler, so verl starts its schedule from the warm-up. "
            "Resume with use_checkpoint_opt_param_scheduler=False, and no warm-up steps."
        )
        notes.append(Note("warning", message))
    if variant not in FSDP and checkpoint.optimizer:
        message = (
            "The optimizer is fully reshardable. verl 0.9 loads that kind only beside the weights "
            "in huggingface/, so resume with use_dist_checkpointing=False."
        )
        notes.append(Note("info", message))
    if variant not in FSDP and ("rng_state" not in checkpoint.extra or not target.keeps_layout):
        message = (
            "Leave extra out of checkpoint.load_contents, unless the source is verl's and the job "
            "has its tensor and pipeline sizes: Megatron's random states fit only those."
        )
        notes.append(Note("info", message))
    loaders = [name for name in checkpoint.side_files if name.startswith("data_")]
    if loaders and not target.keeps_layout:
        message = (
            f"{kit.some(loaders)} hold the place in the data for the source's ranks. A further "
            "rank reads its data from the start."
        )
        notes.append(Note("warning", message))
    elif not loaders and "data.pt" not in checkpoint.side_files and checkpoint.optimizer:
        notes.append(Note("info", "There is no data.pt, so verl reads its data from the start."))
    return notes
