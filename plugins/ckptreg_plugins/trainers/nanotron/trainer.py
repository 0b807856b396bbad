"""A step folder of nanotron, which is named by its number.

model/NAME/AS/FOLDERS/model_weight[_pp-rank-P-of-N_tp-rank-T-of-N].safetensors
optimizer/optimizer_pp-P-of-N[_dp-D-of-N]_tp-T-of-N_exp-E-of-N.pt       with dp under ZeRO
lr_scheduler/, random/, checkpoint_metadata.json, model_config.json, config.yaml
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Part
from ckptreg_plugins.trainers.nanotron import convention
from ckptreg_plugins.trainers.nanotron.optimizer import load_optimizer
from ckptreg_plugins.trainers.nanotron.weights import load_weights

_METADATA, _SCHEDULER = "checkpoint_metadata.json", "lr_scheduler"
# The scheduler's lists, and the key of a group that each repeats.
_PER_GROUP = {"base_lrs": "initial_lr", "_last_lr": "lr", "lr_lambdas": None}


class NanotronReader(kit.TrainerReader):
    """A step folder of nanotron."""

    name = convention.NAME
    markers = (_METADATA,)
    step_folder, tracker = "{step}", "latest.txt"
    parts = (
        Part("model", "model", name),
        Part("optimizer", "optimizer"),
        Part("lr_scheduler/lr_scheduler*.pt", "scheduler"),
        Part(_METADATA, "settings", step=("metas", "last_train_step")),
        Part(convention.FILE, "settings", optional=True),
        Part("random", "rank"),
    )

    def is_step(self, folder: Location) -> bool:
        if (folder / _METADATA).is_file() and (folder / "model").is_dir():
            return '"metas"' in (folder / _METADATA).read_text()
        return bool((folder / "optimizer").children(r"optimizer_pp-\d+-of-.*\.pt"))

    def read_part(self, part: Part, places: Sequence[Location], options: Any) -> Checkpoint:
        """Read the optimizer with the weights, whose files say where its slices belong."""
        weights, folder = load_weights(places[0]), places[0].parent / "optimizer"
        has_optimizer = folder.is_dir() and options.optimizer
        optimizer, notes = load_optimizer(folder, weights) if has_optimizer else (None, [])
        order = dict.fromkeys([*map(str, optimizer.keys if optimizer else ()), *sorted(weights)])
        model = {name: weights[name].whole() for name in order}
        layout = kit.Layout(
            {"tp": max(tp for each in weights.values() for tp, _ in each.pieces) + 1}
        )
        return Checkpoint(model, optimizer, layout=layout, notes=notes)

    def finish(self, checkpoint: Checkpoint, folder: Location, options: Any) -> Checkpoint:
        checkpoint = convention.with_stated_form(checkpoint)
        scheduler = kit.find_progress(checkpoint).scheduler
        if not (scheduler and checkpoint.optimizer):
            return checkpoint
        if scheduler["last_epoch"] == 0 and checkpoint.extra.get("step"):
            message = "The scheduler has never been stepped, so it is not taken for the run's."
            extra = {key: value for key, value in checkpoint.extra.items() if key != _SCHEDULER}
            return evolve(checkpoint, extra=extra).with_notes(kit.Note("info", message))
        # The saved lists follow the groups of one rank, and the joined optimizer has others.
        groups = checkpoint.optimizer.param_groups
        lists = {
            k: [g.get(own or "") for g in groups] for k, own in _PER_GROUP.items() if k in scheduler
        }
        return evolve(checkpoint, extra={**checkpoint.extra, _SCHEDULER: {**scheduler, **lists}})
