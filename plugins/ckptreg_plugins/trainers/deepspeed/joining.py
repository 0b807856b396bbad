"""Making one checkpoint of those of the model-parallel ranks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, OnlyOn, Optimizer, Rule, Tensor
from ckptreg_plugins.trainers.deepspeed import experts
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles
from ckptreg_plugins.trainers.deepspeed.slices import Slices


def join_slices(
    parts: Sequence[Checkpoint], files: Sequence[ModelFiles], given: Sequence[Rule]
) -> tuple[Checkpoint, Sequence[Rule]]:
    """One stage from its tensor-parallel ranks, and the rules that joined it."""
    first = parts[0]
    if len(parts) == 1:
        return first, ()
    outline = _outline(first)
    for part, own in zip(parts[1:], files[1:], strict=True):
        if differing := [k for k, v in _outline(part).items() if not kit.trees.same(v, outline[k])]:
            raise kit.DamagedError(
                f"The files of {own.grid.first} are from another run or step than those of "
                f"{files[0].grid.first.name}: they differ in their {differing[0]}."
            )
    slices, aliases = Slices.of(first, len(parts), files[0].info, given), first.aliases
    joined = {
        k: slices.join(k, [p.model[k] for p in parts]) for k in first.model if k not in aliases
    }

    def slot(name: str, key: str) -> Any:
        values = [part.optimizer.state[name][key] for part in parts if part.optimizer]
        shapes = [value.shape if isinstance(value, Tensor) else None for value in values]
        if key != "step" and shapes == [part.model[name].shape for part in parts]:
            return slices.join(name, values)
        if any(tensor.numel > 1 for _, tensor in kit.trees.tensors(values)):
            raise kit.UnsupportedError(
                f"The {key} of {name} has not its parameter's shape, so its tensor-parallel parts "
                "cannot be joined. -r optimizer=false reads the weights alone."
            )
        return _one_of(values, f"{key} of {name}")

    if optimizer := first.optimizer:
        state = {n: {k: slot(str(n), k) for k in slots} for n, slots in optimizer.state.items()}
        optimizer = evolve(optimizer, state=state)
    model = {name: joined[aliases.get(name, name)] for name in first.model}
    notes = [note for part in parts for note in part.notes]
    if not all(kit.trees.same(first.module_state, part.module_state) for part in parts):
        message = f"The ranks differ in {kit.some(first.module_state)}. Rank 0's is kept."
        notes.append(Note("warning", message))
    return evolve(first, model=model, optimizer=optimizer, notes=notes), slices.layout.rules


def _outline(part: Checkpoint) -> dict[str, Any]:
    optimizer = part.optimizer or Optimizer()
    return {
        "tensor names": list(part.model),
        "parameter groups": list(optimizer.param_groups),
        "optimizer's slots": {name: list(slots) for name, slots in optimizer.state.items()},
    }


def join_stages(stages: Sequence[Checkpoint]) -> Checkpoint:
    """The whole model. The stages' copies of a tied layer become replicas, which are compared."""
    if len(stages) == 1:
        return stages[0]
    held = kit.by_key(dict(enumerate(stage.model for stage in stages)))
    optimizers = [stage.optimizer for stage in stages if stage.optimizer]
    aliases = {alias: name for stage in stages for alias, name in stage.aliases.items()}
    names = {k: v for stage in stages for k, v in stage.envelope.model_names.items()}
    roles = {name: role for stage in reversed(stages) for name, role in stage.roles.items()}
    return evolve(
        stages[0],
        model={name: _one_of(copies, name) for name, copies in held.items()},
        optimizer=join_optimizers(optimizers) if optimizers else None,
        module_state={k: v for stage in stages for k, v in stage.module_state.items()},
        aliases=aliases,
        roles={name: roles[name] for name in held if name not in aliases},
        envelope=evolve(stages[0].envelope, model_names=names),
        notes=[note for stage in stages for note in stage.notes],
    )


def join_optimizers(parts: Sequence[Optimizer]) -> Optimizer:
    """One optimizer from those of ranks that have different parameters, or some in common.

    A rank lacks the groups that would be empty, so groups are paired by their settings.
    """
    groups: list[dict[str, Any]] = []
    for part in parts:
        at = 0
        for group in part.param_groups:
            alike = (i for i in range(at, len(groups)) if experts.same_settings(groups[i], group))
            if (found := next(alike, None)) is None:
                groups.insert(found := at, {**group, "params": []})
            groups[found]["params"] += group["params"]
            at = found + 1
    state = {
        name: {
            slot: _one_of(copies, f"{slot} of {name}") for slot, copies in kit.by_key(held).items()
        }
        for name, held in kit.by_key(dict(enumerate(part.state for part in parts))).items()
    }
    seen: set[str] = set()
    for group in groups:
        group["params"] = [name for name in dict.fromkeys(group["params"]) if name not in seen]
        seen.update(group["params"])
    return Optimizer(state, [group for group in groups if group["params"]], parts[0].extra)


def _one_of(copies: Mapping[int, Any] | Sequence[Any], what: str) -> Any:
    first, *others = copies.values() if isinstance(copies, Mapping) else copies
    if isinstance(first, Tensor) and first.ndim and any(other != first for other in others):
        return kit.replicated(copies, what)
    if all(other == first or kit.trees.same(first, other) for other in others):
        return first
    raise kit.DamagedError(f"The ranks differ in the {what}: they are not of one run and step.")


def placement_rules(whole: Checkpoint, stages: Sequence[Checkpoint]) -> Iterator[Rule]:
    """The rules for `pp` and `ep`. `stages` is empty if the files do not show them."""
    counts = experts.counts_of(whole.model)
    for name in whole.model:
        placements: dict[str, Any] = {}
        if len(stages) > 1:
            placements["pp"] = OnlyOn(
                tuple(i for i, stage in enumerate(stages) if name in stage.model)
            )
        if counts:
            expert = experts.expert_of(name)
            placements["ep"] = expert and OnlyOn((expert[1],), counts[expert[0]])
        if placements:
            yield Rule(name, placements, exact=True)
