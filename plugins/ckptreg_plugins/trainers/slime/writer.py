"""Writing a run's folder with one step."""

import json
import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Part, Plan, PlannedFile, Target, Tensor
from ckptreg_plugins.trainers.slime.table import DATA_KEY, FSDP, META, Slime, data_file

# slime's scheduler keeps its settings in its state, and DCP asks for each of them.
_SETTINGS = {
    "init_lr": 0.0,
    "max_lr": None,
    "min_lr": None,
    "lr_warmup_steps": 0,
    "lr_decay_steps": 1,
    "lr_decay_style": "constant",
    "wsd_decay_steps": None,
    "lr_wsd_decay_style": None,
}
_FLAGS = {
    "override_lr_scheduler": False,
    "use_checkpoint_lr_scheduler": True,
    "_get_lr_called_within_step": False,
    "_is_initial": False,
}


def _parse_schedule(given: Any) -> Mapping[str, Any]:
    schedule = json.loads(given) if isinstance(given, str) else given
    if not (isinstance(schedule, dict) and schedule.keys() <= _SETTINGS.keys()):
        raise kit.OptionError(
            f"schedule must be a JSON object with some of {', '.join(_SETTINGS)}."
        )
    return schedule


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    rollout: int | None = kit.option(
        None, "How many rollouts are done. By default the source's count, or its steps."
    )
    schedule: Mapping[str, Any] | None = kit.option(
        None, "The settings of the FSDP job's scheduler, as a JSON object.", _parse_schedule
    )
    consumed_samples: int | None = kit.option(
        None, "Where the Megatron job's schedule stands, if the source has not Megatron's own."
    )

    def __attrs_post_init__(self) -> None:
        if self.rollout is not None and self.rollout < 1:
            raise ValueError("rollout must be 1 or more")


class SlimeWriter(Slime, kit.TrainerWriter):
    Options = WriteOptions
    abilities = evolve(
        kit.TrainerWriter.abilities,
        ties=False,
        axes=frozenset({"dp", "replicate"}),
        conventions=("hf-stacked", "hf", "hf-base"),
        slots="regrouped",
        adds=(*kit.TrainerWriter.abilities.adds, "extra/*scheduler/*"),
    )

    def step_name(self, checkpoint: Checkpoint, target: Target) -> str | None:
        is_step = re.fullmatch(r"iter_\d{7}", target.name)
        if is_step or self.variant_for(checkpoint, target) != FSDP:
            return None  # Megatron's writer makes the run's folder itself
        return f"iter_{_rollouts(checkpoint, target):07}"

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        table, done = super().parts_for(checkpoint, target), _rollouts(checkpoint, target)
        if self.variant_for(checkpoint, target) == FSDP:
            meta = {"micro_step": 0, **_counts(done)}
            return [evolve(part, default=meta) if part.path == META else part for part in table]
        is_new = checkpoint.optimizer and "iteration" not in checkpoint.extra
        options = {"iteration": max(done - 1, 0)} if is_new or target.options.rollout else {}
        return [evolve(part, write_options=options) for part in table]

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if self.variant_for(checkpoint, target) != FSDP:
            notes = kit.unused_options(target.options, ["schedule"], "Megatron has its own")
            is_new = checkpoint.optimizer and "opt_param_scheduler" not in checkpoint.extra
            if is_new and target.options.consumed_samples is None:
                message = "The schedule starts from its warm-up. -w consumed_samples= moves it on."
                notes.append(Note("warning", message))
            return super().fit(checkpoint.with_notes(*notes), target)
        checkpoint, done = kit.with_tied_head(checkpoint), _rollouts(checkpoint, target)
        if meta := kit.side_json(checkpoint, META):
            checkpoint = kit.with_side_json(checkpoint, META, {**meta, **_counts(done)})
        else:
            message = (
                f"The job goes on with rollout {done}, which -w rollout= sets, and reads its data "
                "from the start. A slime that has only the Megatron back end needs "
                "-w variant=megatron."
            )
            checkpoint = checkpoint.with_notes(Note("info", message))
        is_own = self.name in checkpoint.envelope.details and target.options.variant is None
        if optimizer := checkpoint.optimizer:
            optimizer.require_names("slime's optimizer")
            if len(optimizer.param_groups) > 1:
                checkpoint = kit.regroup(checkpoint, [list(map(str, optimizer.keys))])
        checkpoint = super().fit(checkpoint, target)
        if checkpoint.optimizer and (target.options.schedule or not is_own):
            checkpoint = _with_schedule(checkpoint, target.options.schedule or {})
        return checkpoint

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        plan, data = super().plan(checkpoint, target), checkpoint.envelope.details.get(DATA_KEY)
        if data is None:
            return plan
        name = data_file(_rollouts(checkpoint, target) - 1)
        if not any(file.name == self.tracker for file in plan.files):
            message = f"A step's folder has no place for {name}. Write a run's folder to keep it."
            return evolve(plan, notes=[*plan.notes, Note("dropped", message)])
        copy = PlannedFile(name, [Tensor.from_source(data, "uint8", (data.size,))])
        return evolve(plan, files=[copy, *plan.files])


def _counts(rollouts: int) -> dict[str, int]:
    return {"iteration": rollouts, "rollout_id": rollouts - 1, "next_rollout_id": rollouts}


def _rollouts(checkpoint: Checkpoint, target: Target) -> int:
    """How many rollouts are done. slime takes Megatron's iteration for the last one's number."""
    last = kit.side_json(checkpoint, META).get("rollout_id", checkpoint.extra.get("iteration"))
    own = last + 1 if type(last) is int else kit.find_progress(checkpoint).step or 0
    return int(target.options.rollout or own)


def _with_schedule(checkpoint: Checkpoint, given: Mapping[str, Any]) -> Checkpoint:
    """Complete the scheduler's state. Without settings, it holds the present learning rate."""
    progress, optimizer = kit.find_progress(checkpoint), checkpoint.optimizer
    assert optimizer
    saved, group = progress.scheduler or {}, optimizer.param_groups[0]
    rate = group.get("lr")
    group = {"initial_lr": rate, **group}
    state = {**_SETTINGS, "max_lr": rate, "min_lr": rate, **_FLAGS}
    state |= {"base_lrs": [group["initial_lr"]], **saved, **given}
    if not given and "lr_decay_style" not in saved:
        message = (
            f"slime takes its schedule from the checkpoint, and the source has none of slime's, so "
            f"the learning rate stays at {rate}. -w schedule= gives the job's settings: "
            f"{', '.join(_SETTINGS)}."
        )
        checkpoint = checkpoint.with_notes(Note("warning", message))
    extra = kit.trees.replaced(
        checkpoint.extra, progress.scheduler_path or ("lr_scheduler",), state
    )
    return evolve(checkpoint, extra=extra, optimizer=evolve(optimizer, param_groups=[group]))
