"""Mending what torch makes of pipeline stages that save under the same keys.

It keeps one rank's value of each flat key, and so only one stage's `param_groups.0.params`. It also
lists the last rank's entries first.
"""

import re

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note


def mended(checkpoint: Checkpoint) -> Checkpoint:
    optimizer = checkpoint.optimizer
    if optimizer is None or optimizer.is_positional:
        return checkpoint
    completed = _with_groups_completed(checkpoint, optimizer)
    if completed is not checkpoint:
        return _in_model_order(completed, sorts_groups=True)
    if not any(_begins_late(checkpoint, axis) for axis in ("pp", "ep")):
        return checkpoint
    # Whole `params` lists are the job's own. Flattened groups follow the order of the keys.
    return _in_model_order(checkpoint, sorts_groups=checkpoint.envelope.flat_optimizer)


def _numbers(checkpoint: Checkpoint, axis: str) -> dict[str, int]:
    found = ((name, kit.stages.number_in(name, axis)) for name in checkpoint.model)
    return {name: int(match[0]) for name, match in found if match}


def _begins_late(checkpoint: Checkpoint, axis: str) -> bool:
    """Whether the first layer or expert comes from a later rank than the lowest-numbered one."""
    if not (numbers := _numbers(checkpoint, axis)):
        return False
    first, lowest = next(iter(numbers)), min(numbers, key=numbers.__getitem__)
    return _rank(checkpoint.model[first]) > _rank(checkpoint.model[lowest])


def _in_model_order(checkpoint: Checkpoint, sorts_groups: bool) -> Checkpoint:
    """Put the first stage first, for a job that pairs state with parameters by position."""
    model, optimizer, ends = checkpoint.model, checkpoint.optimizer, []
    assert optimizer
    if _begins_late(checkpoint, "pp"):
        layers = _numbers(checkpoint, "pp")
        lowest = min(layers.values())
        # The embedding is told from the head by the rank that wrote it.
        last = max(_rank(model[name]) for name in layers if layers[name] == lowest)
        ends = [name for name in model if name not in layers and _rank(model[name]) <= last]
    order = kit.stages.joined_names([name] for name in [*ends, *model])
    places = {name: place for place, name in enumerate(order)}
    groups = [
        {**group, "params": sorted(group["params"], key=lambda key: places.get(key, len(places)))}
        for group in optimizer.param_groups
    ]
    return evolve(
        checkpoint,
        model={name: model[name] for name in places},
        optimizer=evolve(optimizer, param_groups=groups) if sorts_groups else optimizer,
    )


def _rank(tensor: kit.Tensor) -> int:
    return tensor.shards[0].rank if tensor.shards else 0


def _with_groups_completed(checkpoint: Checkpoint, optimizer: kit.Optimizer) -> Checkpoint:
    """Put back into the groups the parameters whose stage's `params` list was not kept."""
    groups = [{**group, "params": list(group["params"])} for group in optimizer.param_groups]
    listed = {key: index for index, group in enumerate(groups) for key in group["params"]}
    strays = [str(key) for key in optimizer.state if key not in listed]
    if not (strays and listed and any(kit.stages.number_in(name, "pp") for name in strays)):
        return checkpoint

    def kinds(name: str) -> list[object]:
        """From the likest parameters to the least alike: in another layer, as many dims, any."""
        ndim = checkpoint.model[name].ndim > 1 if name in checkpoint.model else name
        return [re.sub(r"[0-9]+", "0", name), (ndim,), None]

    homes: dict[object, set[int]] = {}
    for name, index in listed.items():
        for kind in kinds(name):
            homes.setdefault(kind, set()).add(index)
    unplaced = []
    for name in strays:
        if home := next((homes[k] for k in kinds(name) if len(homes.get(k, ())) == 1), None):
            groups[min(home)]["params"].append(name)
        else:
            unplaced.append(name)
    message = (
        "The optimizer's groups list the parameters of only one pipeline stage, as torch keeps one "
        f"rank's list. {kit.some(strays, 3)} "
    )
    if len(groups) == 1:
        notes = [Note("info", message + "are put back.", about="optimizer")]
    else:
        left = f" No group is known for {kit.some(unplaced, 3)}." if unplaced else ""
        message += (
            f"join the groups of similar parameters.{left} --like gives the job's own groups."
        )
        notes = [Note("warning", message, about="optimizer")]
    return evolve(checkpoint, optimizer=evolve(optimizer, param_groups=groups)).with_notes(*notes)
