"""Making a checkpoint of the model files: weights, ties, roles and client state."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Role, Tensor
from ckptreg_plugins.trainers.deepspeed import experts, folder, optimizers
from ckptreg_plugins.trainers.deepspeed.details import Details
from ckptreg_plugins.trainers.deepspeed.model_files import NONE_IF_UNUSED, STRUCTURE, ModelFiles
from ckptreg_plugins.trainers.deepspeed.partitions import SlicedGroup, Zero


def checkpoint_of(
    model: ModelFiles, masters: Mapping[str, Tensor], optimizer: Optimizer | None, zero: Zero
) -> Checkpoint:
    """What one model-parallel rank holds."""
    module, notes = _module(model, masters)
    tree = {"module": module} | ({"optimizer": optimizer.to_tree()} if optimizer else {})
    checkpoint = kit.checkpoint_from_tree(tree, kit.TreeReadOptions(model_key="module"))

    names = {saved: name for name, saved in checkpoint.envelope.model_names.items()}
    aliases = dict(checkpoint.aliases)
    for alias, name in (model.first.get("shared_params") or {}).items():
        # DeepSpeed finds ties by address, which all empty tensors share.
        if alias in module and name in module and module[name].numel:
            aliases[names[alias]] = names[name]
    excluded = _excluded_ties(model)
    excluded |= {names[alias]: name for alias, name in excluded.items() if alias in names}
    envelope = evolve(
        checkpoint.envelope,
        model_path=None,
        optimizer_path=None,
        key_order=(),
        decoupled_weight_decay=optimizers.decouples_decay(model.first.get("ds_config")),
        details={folder.ZERO.name: Details(model.save.name, zero, excluded)},
    )
    roles = {names[saved]: role for saved, role in _roles(model, module).items()}
    checkpoint = evolve(
        checkpoint,
        aliases=aliases,
        roles={name: role for name, role in roles.items() if name not in aliases},
        extra=_client_state(model.first),
        envelope=envelope,
    )
    return checkpoint.with_notes(*notes)


def with_client_state(checkpoint: Checkpoint, stages: Sequence[Sequence[ModelFiles]]) -> Checkpoint:
    """Add what the job saved beside its model, and the folder's other files."""
    states = [[list(map(_client_state, rank.trees)) for rank in stage] for stage in stages]
    extra, own = kit.separate_rank_state([each for s in states for rank in s for each in rank])
    size, files, first = len(stages[0]), len(states[0][0]), stages[0][0]
    # Ranks count stages, then data, then slices. Below ZeRO 3, the data ranks share one file.
    mesh = kit.Layout({"pp": len(stages), "dp": first.world_size, "tp": size})
    ranks = map(mesh.coordinate, range(mesh.world_size if own else 0))
    rank_state = tuple(own[(r["pp"] * size + r["tp"]) * files + r["dp"] % files] for r in ranks)
    return folder.with_side_files(
        evolve(checkpoint, extra=extra, rank_state=rank_state), first.save
    )


def _roles(model: ModelFiles, module: Mapping[str, Any]) -> dict[str, Role]:
    """The role of each tensor, under its saved name."""
    groups = model.param_shapes
    # Stage 1 lists no frozen parameters. They are those that its groups lack.
    unlisted = Role("frozen" if groups else "trained")
    roles = dict.fromkeys((name for group in groups for name in group), Role("trained"))
    roles |= dict.fromkeys(model.first.get("frozen_param_shapes") or (), Role("frozen"))
    roles |= dict.fromkeys(model.first.get("buffer_names") or (), Role("buffer"))
    return {
        # The lists have only rank 0's experts.
        name: roles.get(name) or roles.get(experts.renumbered(name, 0), unlisted)
        for name, value in module.items()
        if isinstance(value, Tensor)
    }


def _client_state(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in tree.items()
        if key not in STRUCTURE and (value is not None or key not in NONE_IF_UNUSED)
    }


def _excluded_ties(model: ModelFiles) -> dict[str, str]:
    module, ties = model.first["module"], model.first.get("shared_params") or {}
    stored = {*module, *(model.first.get("frozen_param_shapes") or ())}
    stored.update(*model.param_shapes)
    return {a: name for a, name in ties.items() if a in module and name not in stored}


def _module(model: ModelFiles, masters: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[Note]]:
    """The model's state dict. Stage 3's placeholders are replaced by the whole tensors."""
    saved = model.first["module"]
    module = kit.trees.like(saved, saved.items())
    for name, master in masters.items():
        if name not in saved:
            module[name] = master
        elif model.sliced:
            module[name] = master.cast(saved[name].dtype)
        elif saved[name].shape != master.shape:
            file = model.homes.get(name, model.grid.first)
            raise kit.DamagedError(f"{file} has {name} in another shape than its master.")
    if not model.sliced:
        # A module's own `state_dict` may leave out frozen parameters that DeepSpeed saves.
        fragments = model.first.get("frozen_param_fragments") or {}
        return module | {k: v for k, v in fragments.items() if k not in module}, []

    notes = _join_buffers(model, module)
    frozen = model.first.get("frozen_param_shapes") or {}
    for name, shape in frozen.items():
        group = SlicedGroup({name: tuple(shape)}, model.world_size)
        parts = [tree["frozen_param_fragments"][name].flatten() for tree in model.trees]
        if parts[0].dtype != saved.get(name, parts[0]).dtype:
            raise folder.unsupported(model.save, "quantized frozen weights", f"{name} is one")
        for rank in group.wrong_sizes(parts):
            raise kit.DamagedError(f"{[*model.grid][rank]} has a slice of {name} of a wrong size.")
        module |= group.join(parts, name)
    ties = model.first.get("shared_params") or {}
    module |= {a: module[name] for a, name in ties.items() if a in saved and name in module}
    known = {*masters, *frozen, *(model.first.get("buffer_names") or ())}
    empty = (name for name, v in module.items() if isinstance(v, Tensor) and v.shape == (0,))
    lost = dict.fromkeys(name for name in empty if ties.get(name, name) not in known)
    if excluded := _excluded_ties(model):
        message = f"The save excludes frozen parameters, and so {kit.some(excluded)} too."
        notes.append(Note("info", message))
    if unexplained := [name for name in lost if name not in excluded]:
        message = (
            f"DeepSpeed saved no values for {kit.some(unexplained)}, which were neither "
            "optimized nor recorded as frozen. They are left out."
        )
        notes.append(Note("warning", message))
    kept = ((name, value) for name, value in module.items() if name not in lost)
    return kit.trees.like(module, kept), notes


def _join_buffers(model: ModelFiles, module: dict[str, Any]) -> list[Note]:
    """Each rank of stage 3 saves its own buffers, so make them replicas that are compared."""
    modules = [tree["module"] for tree in model.trees]
    model.grid.require_same_run([{"tensor names": list(each)} for each in modules])
    buffers, differing = set(model.first.get("buffer_names") or ()), []
    joined: dict[Tensor, Tensor] = {}  # tied buffers stay one tensor
    for name, first in modules[0].items():
        copies = [each[name] for each in modules]
        if name in buffers and len({(copy.dtype, copy.shape) for copy in copies}) == 1:
            module[name] = joined.setdefault(first, kit.replicated(copies, name))
        elif name in buffers or not isinstance(first, Tensor):
            differing += [] if all(kit.trees.same(first, c) for c in copies) else [name]
    message = f"The ranks differ in {kit.some(differing)}. Rank 0's is kept."
    return [Note("warning", message)] if differing else []
