"""Helpers for trainers that keep fp32 master weights. See docs/reference/master-weights.md."""

from collections.abc import Iterable
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Key, Optimizer, remainders, step_count
from ckptreg.errors import UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.tensor import Cast, Tensor
from ckptreg.transforms.weights import with_joined_masters, without_remainders

_SAMPLE = 64  # elements; by chance, unrelated values agree in far fewer


def with_masters(checkpoint: Checkpoint, keep_empty_groups: bool = False) -> Checkpoint:
    """Reduce the optimizer to the trained parameters, and give each a `master` slot.

    A tie is keyed by its first name. A parameter that has no state, where others have some, is
    taken for frozen. An emptied group is removed unless `keep_empty_groups` is set.
    """
    checkpoint = with_joined_masters(checkpoint)
    checkpoint = without_remainders(checkpoint, remainders(checkpoint.optimizer))
    if (optimizer := checkpoint.optimizer) is None:
        return checkpoint
    optimizer = _by_first_name(optimizer.with_master_slots().with_steps_settled(), checkpoint)
    stateful = {key for key, slots in optimizer.state.items() if slots}
    state: dict[Key, dict[str, Any]] = {}
    groups, widened, notes = [], [], []
    for group in optimizer.param_groups:
        members = [
            name
            for name in dict.fromkeys(group["params"])
            if name not in state and (name in stateful or not stateful)
            if checkpoint.model[name].numel
        ]
        for name in members:
            slots = state[name] = dict(optimizer.state.get(name, {}))
            master = master_of(slots.get("master", checkpoint.model[name]), name)
            if "master" not in slots and isinstance(master, Cast):
                widened.append(name)
            slots["master"] = master
        if any("step" in state[name] for name in members):  # the group's step is then redundant
            group = {key: value for key, value in group.items() if key != "step"}
        if members or keep_empty_groups:
            groups.append({**group, "params": members})
    if frozen := [key for key in optimizer.keys if key not in stateful and key not in state]:
        notes.append(Note("info", f"Taken for frozen, having no optimizer state: {some(frozen)}."))
    if lost := sorted(stateful - state.keys(), key=str):
        message = f"The optimizer state of {some(lost)}, which is empty or in no group."
        notes.append(Note("dropped", message))
    if empty := len(optimizer.param_groups) - len(groups) * bool(state):
        notes.append(Note("dropped", f"{empty} parameter group(s) with nothing to train."))
    if widened:
        message = f"The source has no master weights, so {some(widened, 3)} are widened to fp32."
        notes.append(Note("info", message))
    optimizer = evolve(optimizer, state=state, param_groups=groups) if state else None
    return evolve(checkpoint, optimizer=optimizer).with_notes(*notes)


def _by_first_name(optimizer: Optimizer, checkpoint: Checkpoint) -> Optimizer:
    optimizer.require_names("The target")
    if unknown := [key for key in optimizer.keys if key not in checkpoint.model]:
        raise UnsupportedError(
            f"The optimizer has {some(unknown)}, which the model lacks, and the target keeps "
            "state only beside its weight. --drop optimizer converts the weights alone, and the "
            "job's optimizer then starts afresh."
        )
    return optimizer.rekeyed(lambda name: checkpoint.aliases.get(name, name))


def master_of(weight: Tensor, name: str) -> Tensor:
    """`weight` in fp32. If this conversion narrows it from fp32, the original values are used."""
    if isinstance(weight, Cast) and weight.base.dtype.name == "float32":
        return weight.base
    if weight.dtype.kind != "float" or weight.dtype.itemsize > 4:
        raise UnsupportedError(
            f"{name} is {weight.dtype}, which an fp32 master weight cannot hold. "
            "--dtype fp32 rounds a wider float. --drop optimizer converts the weights alone, and "
            "the job's optimizer then starts afresh."
        )
    return weight.cast("float32")


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Whether the first and last few values of an fp32 `master` round to those of `weight`.

    It shows whether the two belong together, at the price of four small reads and no torch.
    """
    if master.shape != weight.shape or master.dtype.name != "float32":
        return False
    from ckptreg.tensor.numbers import same_when_rounded  # imports NumPy

    size, ends = min(_SAMPLE, master.numel), (master.flatten(), weight.flatten())
    samples = ([each.narrow(0, at, size) for each in ends] for at in {0, master.numel - size})
    if (dtype := weight.dtype.name) in ("bfloat16", "float16"):
        return all(same_when_rounded(a.tobytes(), b.tobytes(), dtype) for a, b in samples)
    return all(a.cast(dtype).tobytes() == b.tobytes() for a, b in samples)


def shared_step(optimizer: Optimizer, names: Iterable[str]) -> tuple[Any, list[Note]]:
    """The one `step` to keep for `names`, or None, and a note if some have taken fewer."""
    steps = {n: optimizer.state[n]["step"] for n in names if "step" in optimizer.state[n]}
    counted = {id(step): step for step in steps.values()}
    counts = {identity: step_count(step) for identity, step in counted.items()}
    most = max(steps.values(), key=lambda step: counts[id(step)], default=None)
    if behind := [name for name, step in steps.items() if counts[id(step)] != counts[id(most)]]:
        message = f"The step counts of {some(behind)}: they get their group's, {counts[id(most)]}."
        return most, [Note("dropped", message)]
    return most, []
