"""Turning a checkpoint into one that DeepSpeed could have saved. Both writers start here."""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, model_files, muon, optimizers
from ckptreg_plugins.trainers.deepspeed.details import Details
from ckptreg_plugins.trainers.deepspeed.options import SaveOptions

_TRAINABLE = ("float32", "bfloat16", "float16")


def with_names(checkpoint: Checkpoint) -> Checkpoint:
    """Name the positional optimizer of an fp32 run without ZeRO, if its shapes allow it."""
    details, optimizer = Details.of(checkpoint), checkpoint.optimizer
    if not (details and details.param_names and optimizer and optimizer.is_positional):
        return checkpoint
    if not checkpoint.model.keys() >= set(details.param_names):
        return checkpoint
    message = "The optimizer is taken to be in the model's order. -r param_names= gives another."
    optimizer = optimizer.named(details.param_names, checkpoint.model)
    return evolve(checkpoint, optimizer=optimizer).with_notes(Note("info", message))


def prepare(
    checkpoint: Checkpoint, options: SaveOptions, dealt: experts.Experts, apart: bool = True
) -> Checkpoint:
    """Give each group one set of slots and one step, masters included, and the run its counters.

    With `apart`, experts get parameter groups of their own.
    """
    if taken := sorted(model_files.STRUCTURE & checkpoint.extra.keys()):
        raise kit.UnsupportedError(
            f"The extra state has {kit.some(taken)}, where DeepSpeed keeps its own. "
            f"--exclude extra/{taken[0]} loses that entry, and --drop extra all the extra state."
        )
    if not checkpoint.model:
        raise kit.UnsupportedError("There are no weights, and DeepSpeed saves nothing without.")
    checkpoint = muon.with_muon_groups(_with_roles(checkpoint, options))
    notes, steps = list(checkpoint.notes), [0]
    if optimizer := checkpoint.optimizer:
        if taken := sorted(optimizers.STRUCTURE & optimizer.extra.keys()):
            raise kit.UnsupportedError(f"The optimizer has {kit.some(taken)}, as ZeRO's own has.")
        state = dict(optimizer.state)
        for group in optimizer.param_groups:
            shared = _shared_scalars(optimizer, group, notes)
            steps += [kit.step_count(shared["step"])] if "step" in shared else []
            members = _in_one_dtype(optimizer, group, notes)
            state |= {name: slots | shared for name, slots in members.items()}
        groups = [
            {k: v for k, v in group.items() if k != "step" or not optimizers.is_fused(group)}
            for group in optimizer.param_groups
        ]
        optimizer = evolve(optimizer, state=state, param_groups=groups)
        optimizer = experts.with_expert_groups(optimizer, dealt, apart)
    extra = {"global_steps": max(steps), "skipped_steps": 0, **checkpoint.extra}
    return evolve(checkpoint, optimizer=optimizer, extra=extra, notes=notes)


def _with_roles(checkpoint: Checkpoint, options: SaveOptions) -> Checkpoint:
    """Record the role of every tensor, and give the trained parameters their masters."""
    roles = checkpoint.find_roles(options.buffers, options.frozen)
    if optimizer := checkpoint.optimizer:
        frozen = {name for name, role in roles.items() if role.kind == "frozen"}
        optimizer = optimizer.rekeyed(lambda key: None if key in frozen else key)
        optimizer = _with_unused(checkpoint, optimizer, options.unused)
        checkpoint = kit.with_masters(evolve(checkpoint, optimizer=optimizer))
    else:
        unused = kit.unused_options(options, ["unused"], "there is no optimizer")
        checkpoint = checkpoint.with_notes(*unused)

    def is_trained(name: str) -> bool:
        if checkpoint.optimizer:
            return name in checkpoint.optimizer.state
        return checkpoint.model[name].dtype.name in _TRAINABLE and checkpoint.model[name].numel > 0

    for name, role in roles.items():
        if role.guessed and checkpoint.model[name].dtype.kind == "complex":
            roles[name] = evolve(role, kind="buffer")  # a rotary table: DeepSpeed trains none
        elif role.kind == "trained" and not is_trained(name):
            roles[name] = evolve(role, kind="frozen", guessed=options.buffers is None)
    return evolve(checkpoint, roles=roles)


def _with_unused(checkpoint: Checkpoint, optimizer: Optimizer, globs: Iterable[str]) -> Optimizer:
    """Start the state of parameters that have had no gradient yet, as the optimizer would."""
    stateless = {key for key in optimizer.keys if not optimizer.state.get(key)}
    unused: set[str] = set()
    for glob in globs:
        matches = kit.match_globs([glob], checkpoint.model, "-w unused")
        if not (found := {checkpoint.aliases.get(name, name) for name in matches} & stateless):
            raise kit.OptionError(
                f"-w unused {glob!r} matches only tensors that are in no group, or have state: "
                f"{kit.some(sorted(matches))}."
            )
        unused |= found
    if not unused:
        return optimizer
    optimizer = optimizer.with_master_slots()
    state, model = dict(optimizer.state), checkpoint.model
    for group in optimizer.param_groups:
        peer = next((name for name in group["params"] if name in model and state.get(name)), "")
        for name in unused.intersection(group["params"], model):
            slots = {
                slot: Tensor.zeros(value.dtype, model[name].shape)
                if slot != "step" and isinstance(value, Tensor) and value.shape == model[peer].shape
                else value
                for slot, value in state.get(peer, {}).items()
            }
            state[name] = {**slots, "master": kit.master_of(model[name], name)}
    return evolve(optimizer, state=state)


def _shared_scalars(
    optimizer: Optimizer, group: Mapping[str, Any], notes: list[Note]
) -> dict[str, Any]:
    """The slots that DeepSpeed keeps once for a whole group."""
    names = group["params"]
    step, lost = kit.shared_step(optimizer, names)
    notes += lost
    if step is None and optimizers.is_fused(group):
        step = group.get("step")
    shared = {}
    if step is not None:
        fused = optimizers.is_fused(group)
        shared["step"] = kit.step_tensor(kit.step_count(step)) if fused else step
    for slot in dict.fromkeys(slot for name in names for slot in optimizer.state[name]):
        if slot == "step" or optimizers.is_elementwise(optimizer, group, slot):
            continue
        if lacking := [name for name in names if slot not in optimizer.state[name]]:
            raise _refusal(slot, f"{kit.some(lacking)} have none, unlike the rest of their group")
        values = {name: optimizer.state[name][slot] for name in names}
        for name, value in values.items():
            if any(tensor.ndim for _, tensor in kit.trees.tensors(value)):
                raise _refusal(slot, f"in the group of {name} it has not each parameter's shape")
            if not kit.trees.same(value, values[names[0]]):
                raise _refusal(slot, f"{name} and {names[0]} are in one group and differ in it")
    return shared


def _refusal(slot: str, reason: str) -> kit.UnsupportedError:
    return kit.UnsupportedError(
        f"DeepSpeed keeps one flat state for each group, and so cannot hold {slot!r}: {reason}. "
        "--drop optimizer converts the weights alone, and loses the optimizer's state."
    )


def _in_one_dtype(
    optimizer: Optimizer, group: Mapping[str, Any], notes: list[Note]
) -> dict[str, dict[str, Any]]:
    """The members' slots, widened to fp32 where they differ in dtype and so cannot be joined."""
    state = {name: dict(optimizer.state[name]) for name in group["params"]}
    for slot in optimizer.state[group["params"][0]]:
        is_joined = optimizers.is_elementwise(optimizer, group, slot)
        if is_joined and len({slots[slot].dtype for slots in state.values()}) > 1:
            for name, slots in state.items():
                slots[slot] = kit.master_of(slots[slot], f"The {slot} of {name}")
            message = (
                f"The {slot} of {kit.some(state, 3)} differs in dtype, and is widened to fp32."
            )
            notes.append(Note("warning", message))
    return state
