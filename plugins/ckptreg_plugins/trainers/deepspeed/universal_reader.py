"""Reading a universal checkpoint: a folder of whole tensors for each parameter.

`ds_to_universal.py` has two dialects. From stages 1 and 2, a file is `{"param": tensor}` and the
step has a file of its own. From stage 3, it is a bare flat tensor and the step is in
`optimizer_state.pt`.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from attrs import Factory, define, evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, folder, slices
from ckptreg_plugins.trainers.deepspeed.details import Pipeline, with_details
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles, load_stages
from ckptreg_plugins.trainers.deepspeed.optimizers import STRUCTURE, named_optimizer, unread
from ckptreg_plugins.trainers.deepspeed.options import UniversalReadOptions
from ckptreg_plugins.trainers.deepspeed.partitions import Shapes, Zero
from ckptreg_plugins.trainers.deepspeed.slices import Slices
from ckptreg_plugins.trainers.deepspeed.weights import checkpoint_of, with_client_state

_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}


def read(location: Location, options: UniversalReadOptions) -> Checkpoint:
    save = folder.UNIVERSAL.find(location, options.tag)
    stages = load_stages(save, either=True)
    with kit.parsing(save, "a universal checkpoint"):
        wrapper = kit.load_torch_save((save / folder.GLOBAL_STATE).open())
        inner = wrapper.get("optimizer_state_dict", {}).get("state", {})
        first, files = stages[0][0], _Files(save, is_cut=len(stages[0]) > 1)
        zero = first.settings()
        local = _members(stages, zero)
        counts = experts.counts_of(chain(*(stage[0].first["module"] or () for stage in stages)))
        state: dict[str, dict[str, Any]] = {}
        members = []
        for index, shapes in enumerate(local):
            group = files.group_state(shapes, inner.get(index, {}).get("step"), counts)
            state |= group
            members.append(list(group))
        masters = {name: slots["master"] for name, slots in state.items()}
        model = _whole_model(stages, masters, options.rules)
        if zero.round_robin_gradients and not model.sliced and model.world_size > 1:
            _refuse_scrambled(model, masters, is_provable=model is first)
        groups = wrapper.get("param_groups")
        optimizer = named_optimizer(state, groups, members, wrapper) if groups else None
        if optimizer and counts:
            optimizer = experts.with_groups_rejoined(optimizer, experts.MAX_GROUP_SIZE)
        checkpoint = with_client_state(checkpoint_of(model, masters, optimizer, zero), stages)
        names = {saved: name for name, saved in checkpoint.envelope.model_names.items()}
        rules = [kit.Rule(names[k], {"tp": split}, exact=True) for k, split in files.splits.items()]
        axes = {"ep": files.expert_size} if counts else {}
        checkpoint = with_details(
            evolve(checkpoint, layout=kit.Layout(axes, rules) if axes or rules else None),
            pipeline=Pipeline() if len(stages) > 1 or first.first["module"] is None else None,
            vocabulary=tuple(names[name] for name in files.vocabulary),
        )
        notes = [*_unread(save, wrapper, state), *_unread_folders(model, state)]
        listed = (name for stage in stages for name in stage[0].first.get("buffer_names") or ())
        if first.first["module"] is None:
            message = (
                "ds_to_universal.py leaves out a pipeline's buffers and frozen parameters: "
                "if the model has any, convert the save that it was made from."
            )
            notes.append(Note("warning" if any(listed) else "info", message))
        return checkpoint.with_notes(*notes)


def _members(stages: Sequence[Sequence[ModelFiles]], zero: Zero) -> list[Shapes]:
    """The parameters of each flat group, over all stages. A tied layer is on several."""
    groups: dict[int, dict[str, tuple[int, ...]]] = {}
    for model, *_ in stages:
        has_own_experts = model.first.get("num_experts") and model.first["module"] is not None
        if has_own_experts and not experts.counts_of(model.first["module"]):
            local = experts.counts_of(chain(*model.param_shapes))
            if local and list(local.values()) != model.first["num_experts"]:
                raise kit.UnsupportedError(
                    f"In {model.save} ds_to_universal.py has mixed up several ranks' experts. "
                    "Convert the ZeRO checkpoint that it was made from."
                )
        for index, shapes in enumerate(model.param_shapes):
            names = zero.members(shapes, model.world_size)
            groups.setdefault(index, {}).update({name: shapes[name] for name in names})
    return list(groups.values())


def _whole_model(
    stages: Sequence[Sequence[ModelFiles]], masters: Mapping[str, Tensor], rules: Sequence[kit.Rule]
) -> ModelFiles:
    """One model file for all ranks. Where it lacks a whole weight, that is its master rounded."""
    first = stages[0][0]
    is_whole = len(stages) * len(stages[0]) == 1 and first.first["module"] is not None
    if is_whole and not any(
        experts.expert_of(k) and k not in first.first["module"] for k in masters
    ):
        return first
    config = kit.settings_of(first.first.get("ds_config"))
    enabled = (
        dtype for key, dtype in _DTYPES.items() if kit.settings_of(config.get(key)).get("enabled")
    )
    dtype, module, buffers = next(enabled, "float32"), dict[str, Any](), list[str]()
    ties = first.first.get("shared_params") or {}
    for stage in stages:
        own = stage[0].first["module"] or {}
        buffers += stage[0].first.get("buffer_names") or ()
        rest = {
            k: v for k, v in own.items() if ties.get(k, k) not in masters and isinstance(v, Tensor)
        }
        module |= own
        if len(stage) > 1 and not first.sliced:
            roles = {name: kit.Role("buffer") for name in buffers}
            joiner = Slices.of(Checkpoint(rest, roles=roles), len(stage), stage[0].info, rules)
            module |= {k: joiner.join(k, [rank.first["module"][k] for rank in stage]) for k in rest}
    for name, master in masters.items():
        module[name] = master.cast(module[name].dtype if name in module else dtype)
    module |= {alias: module[name] for alias, name in ties.items() if name in masters}
    shapes = [{name: master.shape for name, master in masters.items()}]
    entries = {"param_shapes": shapes, "frozen_param_shapes": None, "frozen_param_fragments": None}
    return evolve(first, trees=first.trees[:1]).updated(
        None, (), module=module, buffer_names=buffers, **entries
    )


def _unread(save: Location, wrapper: Mapping[str, Any], state: Mapping[str, Any]) -> list[Note]:
    file, inner = save / folder.GLOBAL_STATE, wrapper.get("optimizer_state_dict", {})
    slots = {slot: None for each in state.values() for slot in each}
    if not wrapper.get("param_groups"):
        notes = unread(slots, ["master"], f"{save}, which has no parameter groups,")
        return notes + unread(wrapper, STRUCTURE, file)
    # From stage 3, this is rank 0's own state, of which only Adam's slots were made whole.
    own = (slot for each in inner.get("state", {}).values() for slot in each)
    notes = unread(own, slots, f"the state in {file}")
    return notes + unread(inner, ("state", "param_groups"), f"the optimizer in {file}")


def _unread_folders(model: ModelFiles, state: Mapping[str, Any]) -> list[Note]:
    """From stages 1 and 2, each other entry of the module has a folder too, with a copy of it."""
    known = {name.lower() for name in (*state, *model.first["module"], "optimizer_state.pt")}
    entries = (model.save / "zero").children(r"[^.].*")
    others = (entry.name for entry in entries if entry.name.lower() not in known)
    return unread(others, (), model.save / "zero")


@define
class _Files:
    """Reads the parameters' folders, and gathers what the files say of tensor and expert ranks."""

    save: Location
    is_cut: bool
    """Whether the model files have only one tensor-parallel rank's shapes."""
    splits: dict[str, kit.Split] = Factory(dict)
    vocabulary: list[str] = Factory(list)
    expert_size: int = 1

    def group_state(
        self, shapes: Shapes, step: Any, counts: Mapping[str, int]
    ) -> dict[str, dict[str, Any]]:
        """The slots of one flat group's parameters. A folder may hold an expert of each rank."""

        def load(name: str) -> dict[str, tuple[Location, Any]]:
            files = (self.save / f"zero/{name}").children(r".*\.pt")
            return {_slot_name(file): (file, kit.load_torch_save(file.open())) for file in files}

        folders = dict(zip(shapes, self.save.map(load, shapes), strict=True))
        wanted, state = {folder.MASTER}.union(*folders.values()), {}
        for name, files in folders.items():
            if lost := [f"zero/{name}/{slot}.pt" for slot in sorted(wanted - files.keys())]:
                raise kit.NotFoundError(f"{self.save} lacks {kit.some(lost)}.")
            marks = saved if isinstance(saved := files[folder.MASTER][1], dict) else {}
            size = marks.get("ep_num_experts", 1) if experts.expert_of(name) else 1
            shape = marks["param"].shape if self.is_cut else shapes[name]
            stacked = (size, *shape) if size > 1 else shape
            slots = {k: v if k == "step" else _tensor(f, v, stacked) for k, (f, v) in files.items()}
            slots["master"] = slots.pop(folder.MASTER)
            slots |= {} if step is None or "step" in slots else {"step": step}
            split = slices.split_of_hints(marks)
            if size == 1:
                state[name] = slots
                # Without tensor parallelism, ds_to_universal.py says dim 0 of everything.
                self.splits |= {name: split} if split != kit.Split(0) else {}
                self.vocabulary += [name] if marks.get("vocab_tensor") else []
            for rank in range(size if size > 1 else 0):
                own = {k: v if k == "step" else v[rank] for k, v in slots.items()}
                state[experts.Experts(counts, size).global_name(name, rank)] = own
            self.expert_size = max(self.expert_size, size)
        return state


def _tensor(file: Location, saved: Any, shape: tuple[int, ...]) -> Tensor:
    tensor = saved.get("param") if isinstance(saved, dict) else saved
    if not isinstance(tensor, Tensor) or tensor.shape not in (shape, (math.prod(shape),)):
        raise kit.DamagedError(f"{file} holds {tensor!r:.80}, and its parameter has shape {shape}.")
    return tensor.reshape(shape)


def _slot_name(file: Location) -> str:
    return (file.name.lower() if file.name.isupper() else file.name)[: -len(".pt")]


def _refuse_scrambled(model: ModelFiles, masters: Mapping[str, Tensor], is_provable: bool) -> None:
    module = model.first["module"]
    if wrong := [k for k in masters if not (is_provable and kit.rounds_to(masters[k], module[k]))]:
        raise kit.DamagedError(
            f"In {model.save} the masters of {kit.some(wrong)} are not those of the weights. "
            "ds_to_universal.py scrambles a run with round_robin_gradients. "
            "Convert the ZeRO checkpoint that it was made from."
        )
