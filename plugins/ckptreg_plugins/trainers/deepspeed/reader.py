"""Reading what `engine.save_checkpoint` wrote, under any ZeRO stage.

Each model-parallel rank is read on its own, with all its data-parallel ranks and experts. The
tensor-parallel slices of each stage are then joined, and then the stages.
"""

import math
from collections.abc import Sequence
from itertools import chain

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Note, Optimizer, RankGrid
from ckptreg_plugins.trainers.deepspeed import (
    experts,
    folder,
    joining,
    muon,
    neox,
    slices,
    stage0,
    stage0_names,
)
from ckptreg_plugins.trainers.deepspeed.details import Pipeline, with_details
from ckptreg_plugins.trainers.deepspeed.expert_files import with_experts
from ckptreg_plugins.trainers.deepspeed.layers import TIED, Layers, by_layer, layer_of
from ckptreg_plugins.trainers.deepspeed.model_files import AXES, ModelFiles, load_stages
from ckptreg_plugins.trainers.deepspeed.options import ReadOptions
from ckptreg_plugins.trainers.deepspeed.weights import checkpoint_of, with_client_state
from ckptreg_plugins.trainers.deepspeed.zero_reader import Partitions, Samples, refuse_foreign_files


@frozen
class _Rank:
    """One model-parallel rank."""

    model: ModelFiles
    checkpoint: Checkpoint
    expert_size: int = 1
    samples: Samples | None = None


def read(location: Location, options: ReadOptions) -> Checkpoint:
    save = folder.ZERO.find(location, options.tag)
    files = load_stages(save)
    with kit.parsing(save, "a DeepSpeed checkpoint"):
        grid, layers = _optimizer_files(files, options), Layers.load(save, len(files[0]))
        by_slice = [
            _read_stages([stage[rank] for stage in files], each, grid, options)
            for rank, each in enumerate(layers)
        ]
        ranks = list(zip(*by_slice, strict=True))
        refuse_foreign_files({k: v for r in chain(*ranks) for k, v in (r.samples or {}).items()})
        models = [[rank.model for rank in stage] for stage in ranks]
        joined = [
            joining.join_slices([rank.checkpoint for rank in stage], each, options.rules)
            for stage, each in zip(ranks, models, strict=True)
        ]
        stages = [stage for stage, _ in joined]
        whole = with_client_state(joining.join_stages(stages), models)

        axes = {"dp": models[0][0].world_size}
        shows_stages = all(stage[0].param_shapes for stage in models)
        if len(stages) > 1 or layers[0].files:
            axes = {"pp": len(stages), **axes}
            whole = with_details(whole, pipeline=_pipeline(models, files, layers[0]))
        if experts.counts_of(whole.model):
            size = max(rank.expert_size for rank in chain(*ranks))
            axes |= {"dp": axes["dp"] // size, "ep": size}
        if len(layers) > 1:
            axes["tp"] = len(layers)
            whole = with_details(whole, vocabulary=slices.vocabulary(whole, models[0][0].info))
        if len(axes) > 1:
            whole = muon.in_joined_order(whole, was_sliced="tp" in axes)
        rules = [
            *joining.placement_rules(whole, stages if shows_stages else ()),
            *dict.fromkeys(rule for _, own in joined for rule in own),
        ]
        whole = evolve(whole, layout=Layout(axes, rules), notes=tuple(dict.fromkeys(whole.notes)))
        return neox.checked(whole, save)


def _optimizer_files(
    files: Sequence[Sequence[ModelFiles]], options: ReadOptions
) -> RankGrid | None:
    """ZeRO's files, if there are any and they are needed."""
    first = files[0][0]
    if not (options.optimizer or first.sliced):
        return None
    grids = RankGrid.find(first.save, folder.OPTIMIZER_FILE, AXES)
    if first.sliced and first.param_shapes and not grids:
        raise kit.NotFoundError(
            f"{first.save} has no optim_states.pt files. Under ZeRO 3 they hold the weights too."
        )
    if not (grids and first.param_shapes):
        return None
    folder.refuse_two_runs(grids)
    grids[0].complete({"mp": len(files) * len(files[0]), "rank": first.world_size})
    return grids[0]


def _read_stages(
    stages: Sequence[ModelFiles], layers: Layers, grid: RankGrid | None, options: ReadOptions
) -> list[_Rank]:
    """Read one tensor-parallel rank of every stage."""
    stages = [with_experts(stage) for stage in stages]
    saved = [stage0.load(stage) if options.optimizer and not grid else [] for stage in stages]
    first = stages[0]
    is_alone = first.first.get("mp_world_size", 1) == 1 and not (first.homes or layers.files)
    if is_alone and saved[0] and not (saved[0][0].masters or first.param_shapes):
        return [_Rank(first, _positional(first, saved[0][0], options))]
    stages = stage0_names.with_param_shapes(stages, saved, layers, options)
    ranks, earlier = [], set[str]()
    for model, own in zip(layers.given_to(stages, options.tied_layers), saved, strict=True):
        if grid:
            partitions = Partitions.load(model, grid.select("mp", model.number))
            rank = _with_zero(partitions, earlier, options)
        else:
            rank = _without_zero(model, own, options)
        ranks.append(evolve(rank, checkpoint=_with_expert_groups(rank, options)))
        earlier.update(model.first["module"])
    return ranks


def _with_zero(partitions: Partitions, earlier: set[str], options: ReadOptions) -> _Rank:
    model, masters, zero = partitions.model, partitions.masters(), partitions.settings()
    # The stages keep one weight of a tied layer equal. The others, such as positions, may drift.
    copies = by_layer({name: None for name in model.first["module"] if name in earlier})
    drifting = {f"{layer}.{name}" for layer, names in copies.items() for name in list(names)[1:]}
    samples = partitions.samples(skipped=drifting)
    optimizer = partitions.optimizer(masters, zero) if options.optimizer else None
    checkpoint = checkpoint_of(model, masters, optimizer, zero)
    notes = kit.unused_options(options, ["param_names"], "a ZeRO save has its own names")
    notes += partitions.unread() if options.optimizer else []
    checkpoint = with_details(checkpoint, partitioned_momentum=partitions.has_partitioned_momentum)
    return _Rank(model, checkpoint.with_notes(*notes), partitions.expert_size, samples)


def _without_zero(model: ModelFiles, saved: Sequence[stage0.Saved], options: ReadOptions) -> _Rank:
    """Read a run of stage 0, or only the weights of another."""
    if saved:
        optimizer = stage0.named_optimizer(model, saved)
        zero = evolve(model.settings(), stage=0, round_robin_gradients=False)
        checkpoint = checkpoint_of(model, {}, optimizer, zero)
        # Our own writer gives the warning only if the stage changes.
        notes = [
            evolve(note, unless_format=folder.ZERO.name)
            for note in stage0.scaling_notes(checkpoint)
        ]
        return _Rank(model, checkpoint.with_notes(*notes), len(saved))
    checkpoint = checkpoint_of(model, {}, None, model.settings())
    if options.optimizer and model.param_shapes:
        message = f"{model.save} has no optim_states.pt files, so only the weights are read."
        checkpoint = checkpoint.with_notes(Note("warning", message, about="optimizer"))
    elif options.optimizer and model.save.children(folder.OPTIMIZER_FILE):
        message = (
            f"{model.save} has ZeRO's files and no param_shapes, so only the weights are read."
        )
        checkpoint = checkpoint.with_notes(Note("warning", message, about="optimizer"))
    return _Rank(model, kit.with_param_names(checkpoint, options.param_names))


def _positional(model: ModelFiles, saved: stage0.Saved, options: ReadOptions) -> Checkpoint:
    """Read a plain fp32 run, whose optimizer is torch's own and needs no names to be joined."""
    checkpoint = checkpoint_of(model, {}, Optimizer.from_tree(saved.inner), model.settings())
    if options.param_names is not None or not (checkpoint.optimizer or Optimizer()).is_positional:
        return kit.with_param_names(checkpoint, options.param_names)
    buffers = {name for name, role in checkpoint.roles.items() if role.kind == "buffer"}
    groups = stage0_names.by_shapes(saved, stage0_names.parameters(checkpoint.model, buffers))
    names = list(chain(*groups)) if groups else None
    return with_details(checkpoint, param_names=names, zero=evolve(model.settings(), stage=0))


def _with_expert_groups(rank: _Rank, options: ReadOptions) -> Checkpoint:
    """Make the groups of experts independent of the number of ranks that held them."""
    checkpoint, groups = rank.checkpoint, rank.model.param_shapes
    if not (checkpoint.optimizer and experts.counts_of(checkpoint.model)):
        return checkpoint
    limit = options.max_group_size or experts.MAX_GROUP_SIZE
    sizes = (sum(map(math.prod, g.values())) for g in groups if all(map(experts.expert_of, g)))
    limit = math.inf if max(sizes, default=0) > limit else limit
    optimizer = experts.with_groups_rejoined(checkpoint.optimizer, limit)
    return with_details(evolve(checkpoint, optimizer=optimizer), max_group_size=limit)


def _pipeline(
    models: Sequence[Sequence[ModelFiles]], files: Sequence[Sequence[ModelFiles]], layers: Layers
) -> Pipeline:
    """`files` are the `models` as they were saved."""
    listed = [dict.fromkeys(map(layer_of, chain(*stage[0].param_shapes))) for stage in models]
    ties = tuple(
        tuple(k for k in own if k and (k.startswith(TIED) or sum(k in each for each in listed) > 1))
        for own in listed
    )
    has_all_files = all(stage[0].first["module"] is None for stage in files)
    empty = tuple(int(layer) for layer, state in layers.states.items() if not state)
    return Pipeline(ties if all(listed) else (), empty if has_all_files else None)
