"""A `stepN` folder of OLMo-core's Checkpointer.

model_and_optim/      DCP, with the keys `model` and `optim`
train/rankR.pt        the step, the token count, the data loader and the random states
config.json           the experiment's settings, if the job has the callback that saves them
.metadata.json        written last
"""

import json
from collections.abc import Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note, Part, Plan, Target
from ckptreg_plugins.trainers.olmo_core import convention, settings
from ckptreg_plugins.trainers.olmo_core.steps import is_too_early_to_differ, step_notes

_WEIGHTS, _RANK_0, _MARKER = "model_and_optim", "train/rank0.pt", ".metadata.json"
# Outside a step folder, config.json is transformers' file, so the two change names on the way.
_ON_DISK = {settings.FILE: "config.json", "config.json": "hf_config.json"}
# A loader only warns of another fingerprint version, and then begins its data at the start.
_LOADER = {"dataset_fingerprint_version": None, "dataset_type": "fsl", "seed": 0, "epoch": 1}
_LOADER |= {"batches_processed": 0, "tokens_processed": 0, "max_target_sequence_length": None}


class OlmoCore(kit.Trainer):
    name = convention.NAME
    markers = (_MARKER,)
    step_folder = "step{step}"
    counts_updates = False
    parts = (
        Part(
            _WEIGHTS,
            "model",
            "dcp",
            read_options={"model_key": "model"},
            write_options={"model_key": "model", "optimizer_key": "optim", "accelerate": False},
        ),
        Part("train/rank{rank}.pt", "rank", step=("global_step",)),
        Part(_MARKER, "settings", default={}),
    )


class OlmoCoreReader(OlmoCore, kit.TrainerReader):
    """A stepN folder of OLMo-core."""

    def detect(self, location: Location) -> Match | None:
        # With two of its three parts the step is still ours, to be refused for the third.
        found = [name for name in (_WEIGHTS, _RANK_0, _MARKER) if (location / name).exists()]
        # Another format's folder may carry the two small ones beside weights of its own.
        if len(found) > 1:
            sureness = Confidence.STEP_FOLDER if _WEIGHTS in found else Confidence.RUN_FOLDER
            return Match(sureness, f"it has {kit.some(found)}")
        return super().detect(location)

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        if missing := [name for name in (_RANK_0, _MARKER) if not (folder / name).is_file()]:
            raise kit.NotFoundError(
                f"{folder} is an incomplete step of {self.name}: it lacks {kit.some(missing)}. "
                f"To read the rest without the trainer's state, give {folder / _WEIGHTS}."
            )
        if options.check_steps:
            checkpoint = checkpoint.with_notes(*step_notes(checkpoint, folder))
        if isinstance(kit.side_json(checkpoint, "config.json").get("model"), dict):
            checkpoint = _with_files_renamed(checkpoint, {v: k for k, v in _ON_DISK.items()})
        return convention.with_stated_tie(checkpoint)


def _with_files_renamed(checkpoint: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    files = {names.get(name, name): file for name, file in checkpoint.side_files.items()}
    return evolve(checkpoint, side_files=files)


def _json_object(given: Any) -> dict[str, Any]:
    return dict(json.loads(given) if isinstance(given, str) else given)


@frozen(kw_only=True)
class WriteOptions(kit.TrainerWriteOptions):
    tokens: int | None = kit.option(None, "The tokens seen so far, for another trainer's run.")
    data_loader: Mapping[str, Any] | None = kit.option(
        None, "Entries of the data loader's state, as JSON, for such a run.", _json_object
    )


class OlmoCoreWriter(OlmoCore, kit.TrainerWriter):
    Options = WriteOptions
    abilities = evolve(
        kit.TrainerWriter.abilities,
        ties=False,
        axes=None,
        conventions=convention.VARIANTS,
        fixed_names=True,
        slots="regrouped",
        optimizer_extra=False,
    )

    def counts_differ(self, checkpoint: Checkpoint) -> bool:
        return is_too_early_to_differ(checkpoint)

    def parts_for(self, checkpoint: Checkpoint, target: Target) -> list[Part]:
        weights, ranks, marker = super().parts_for(checkpoint, target)
        if not target.same_format:  # the flattened form loads whatever groups the job has
            flat = {**weights.write_options, "flatten_optimizer": True}
            weights = evolve(weights, write_options=flat)
        state = {
            "global_step": 0,
            "global_train_tokens_seen": target.options.tokens or 0,
            "epoch": 1,
            "data_loader": {**_LOADER, **(target.options.data_loader or {})},
            "world_size": 0,  # no job has this size, so none looks for random states
        }
        return [weights, evolve(ranks, default=state), marker]

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if (optimizer := checkpoint.optimizer) and not target.same_format:
            # The loader asks for this key, and then puts the job's own value back.
            groups = [{"initial_lr": group.get("lr"), **group} for group in optimizer.param_groups]
            if optimizer.extra:
                message = (
                    f"{self.name} has no place for the optimizer's {kit.some(optimizer.extra)}."
                )
                checkpoint = checkpoint.with_notes(Note("dropped", message))
            # The flattened form makes one group of those with equal settings.
            flat = evolve(optimizer, param_groups=groups, extra={}).to_flat_tree()
            checkpoint = evolve(checkpoint, optimizer=kit.Optimizer.from_flat_tree(flat))
        checkpoint = super().fit(checkpoint, target)
        if _RANK_0 in checkpoint.side_files:
            unused = kit.unused_options(
                target.options, ["tokens", "data_loader"], "the source has OLMo-core's own state"
            )
            return checkpoint.with_notes(*unused)
        message = (
            "The data loader begins at the start of its data, with seed 0. "
            "-w data_loader=JSON sets entries of its state."
        )
        notes = [] if target.options.data_loader else [Note("info", message)]
        if kit.find_progress(checkpoint).step and target.options.tokens is None:
            message = (
                "The source has no count of tokens, so a schedule that is measured in tokens "
                "starts its warm-up again. -w tokens=N sets the count."
            )
            notes.append(Note("warning", message))
        return checkpoint.with_notes(*notes)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        plan, files = super().plan(checkpoint, target), checkpoint.side_files
        moved = {k: files[k] for k in _ON_DISK if k in files and settings.FILE in files}
        copies = [kit.PlannedFile(_ON_DISK[name], [file.read()]) for name, file in moved.items()]
        return evolve(plan, files=[*copies, *plan.files], placed=(*plan.placed, *moved))
