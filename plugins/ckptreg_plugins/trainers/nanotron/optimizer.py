"""Joining the optimizer files of nanotron's ranks.

Each has torch's state dict for the rank's pieces, with `names` for its positions. Under ZeRO, the
data ranks share each flattened piece in their order. `gradient_accumulator` has the fp32 weights.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, Note, Optimizer, Tensor
from ckptreg_plugins.trainers.nanotron.weights import Place, Weight

_FILES = (
    r"optimizer_pp-(?P<pp>\d+)-of-\d+(_dp-(?P<dp>\d+)-of-\d+)?_tp-(?P<tp>\d+)-of-\d+"
    r"(_exp-(?P<exp>\d+)-of-\d+)?\.pt"
)
_KEYS = ("state", "param_groups", "names", "gradient_accumulator")
Slots = dict[str, Any]
Held = dict[tuple[int, Place], list[tuple[Location, Slots]]]
"""A parameter's slots, by pipeline stage and place, from each data rank's file."""


def load_optimizer(
    folder: Location, weights: Mapping[str, Weight]
) -> tuple[Optimizer | None, list[Note]]:
    grid = kit.only_one(kit.RankGrid.find(folder, _FILES), folder, "set of optimizer files")
    sizes = {axis: int(n) for axis, n in re.findall(r"_([a-z]+)-\d+-of-(\d+)", grid.first.name)}
    files = grid.complete(sizes, "-r optimizer=false reads the step without its optimizer.")
    folder.claimed.setdefault(folder.path, set()).add("optimizer_config.json")  # the sizes again
    trees = folder.map(lambda file: kit.load_torch_save(file.open()), files)
    held: dict[str, Held] = {}
    settings: dict[str, Slots] = {}
    steps = []
    for ((pp, _, tp, exp), file), tree in zip(grid.files.items(), trees, strict=True):
        with kit.parsing(file, "nanotron's optimizer state"):
            own, names = Optimizer.from_tree(tree), tree["names"]
            masters = tree.get("gradient_accumulator", {})
            steps.append({"step": kit.find_progress(kit.Checkpoint(optimizer=own)).step})
            for group in own.param_groups:
                for key in filter(own.state.__contains__, group["params"]):
                    name, slots = names[key], dict(own.state[key])
                    slots |= {"master": masters[name]} if name in masters else {}
                    held.setdefault(name, {}).setdefault((pp, (tp, exp)), []).append((file, slots))
                    settings.setdefault(name, {k: v for k, v in group.items() if k != "params"})
    if all(each["step"] is not None for each in steps):  # a rank may hold no parameter
        grid.require_same_run(steps)
    if strays := sorted(held.keys() - weights.keys()):
        raise kit.NotFoundError(
            f"{folder.parent / 'model'} lacks {kit.some(strays)}, which the optimizer has."
        )
    notes = kit.unread_entries([key for key in trees[0] if key not in _KEYS], str(files[0]))
    if not held:
        message = (
            "The optimizer has taken no step, so its files name no parameter and are left out."
        )
        return None, [*notes, Note("dropped", message, about="optimizer")]
    state: dict[Any, Slots] = {name: _joined(weights[name], each) for name, each in held.items()}
    return Optimizer(state, _groups(settings)), list(notes)


def _joined(weight: Weight, held: Held) -> Slots:
    _, first = next(iter(held.values()))[0]
    slots = dict(first)
    for slot in (slot for slot, value in first.items() if isinstance(value, Tensor) and value.ndim):
        pieces = [(place, _piece(weight, place, slot, each)) for (_, place), each in held.items()]
        slots[slot] = weight.joined(pieces, f"{slot} of {weight.name}")
    return slots


def _piece(
    weight: Weight, place: Place, slot: str, ranks: Sequence[tuple[Location, Slots]]
) -> Tensor:
    own, parts = weight.piece(place).data, [slots.get(slot) for _, slots in ranks]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    is_flat = all(tensor.ndim == 1 for tensor in tensors)
    if sum(t.numel for t in tensors) != own.numel or not (is_flat or tensors[0].shape == own.shape):
        raise kit.DamagedError(
            f"{ranks[0][0]} comes from another run than the weights: its {slot} of {weight.name} "
            f"does not fill that rank's piece, of shape {own.shape}."
        )
    return Tensor.concat(tensors).reshape(own.shape)


def _groups(settings: Mapping[str, Slots]) -> list[Slots]:
    """Parameters with equal settings form a group. Each rank has groups of its own."""
    groups: list[tuple[Slots, list[str]]] = []
    for name, own in settings.items():
        members = next((names for known, names in groups if kit.trees.same(known, own)), None)
        if members is None:
            groups.append((own, members := []))
        members.append(name)
    return [{**own, "params": names} for own, names in groups]
