"""Reading `mp_rank_*` folders: one file for each tensor- and pipeline-parallel rank."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Comparison, Layout, Location, Rule, Tensor
from ckptreg_plugins.megatron import buckets, common, folder, groups, names
from ckptreg_plugins.megatron.groups import UnnamedError
from ckptreg_plugins.megatron.matching import only_match
from ckptreg_plugins.megatron.names import EMBEDDING, HEAD

_CHUNK = re.compile(r"model(\d*)")


@frozen
class _Rank:
    folder: Location
    tree: Mapping[str, Any]
    entries: dict[str, Any]
    """Its state dict, with the layers numbered through the whole model."""

    @property
    def weights(self) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in self.entries.items()
            if isinstance(value, Tensor) and not name.endswith(names.EXTRA_STATE)
        }


def read(
    save: Location, rules: Sequence[Rule], schema: kit.Schema | None, wants_optimizer: bool
) -> Checkpoint:
    stages = _load_stages(save)
    ranks = [rank for stage in stages for rank in stage]
    shared, size = ranks[0].tree, len(stages[0])
    args = kit.settings_of(shared.get("args"))
    local = {name: weight for stage in stages for name, weight in stage[0].weights.items()}
    tp = Layout({"tp": size}, [*rules, *names.split_rules(local, args)])
    tp.require_rules(local)

    model: dict[str, Tensor] = {}
    for stage in stages:
        for rank in stage:
            if rank.weights.keys() != stage[0].weights.keys():
                raise kit.DamagedError(
                    f"{rank.folder} has other tensors than {stage[0].folder.name}."
                )
        held = [rank.weights for rank in stage]
        if twice := model.keys() & held[0].keys():
            raise kit.DamagedError(f"Two pipeline stages of {save} have {kit.some(sorted(twice))}.")
        model |= {name: tp.join(name, [each[name] for each in held]) for name in held[0]}
    comparisons = []
    if (
        HEAD in model
        and EMBEDDING in model
        and not args.get("untie_embeddings_and_output_weights", True)
    ):
        problem = f"The last stage's copy of {EMBEDDING} differs, and the first stage's is kept"
        comparisons.append(Comparison(model[EMBEDDING], model.pop(HEAD), problem))
    in_buckets = any((rank.folder / folder.BUCKETS_FILE).exists() for rank in ranks)

    layout = Layout({"pp": len(stages), "tp": size}, tp.rules)
    checkpoint = Checkpoint(
        {name: model[name] for name in names.in_module_order(model)},
        extra=_extra(stages),
        module_state={
            name: value
            for stage in stages
            for name, value in stage[0].entries.items()
            if name not in local and value is not None
        },
        layout=layout,
        envelope=kit.Envelope(
            details={names.FORMAT: common.Saved(in_buckets or not shared.get("optimizer"), {})}
        ),
        comparisons=comparisons,
    )
    if not wants_optimizer or not (saved := shared.get("optimizer")):
        return checkpoint

    def named() -> common.Named:
        if isinstance(saved, list):
            raise UnnamedError("it is several chained optimizers")
        listed, homes, checks = groups.saved_groups(saved), None, list[Comparison]()
        if "state" in saved.get("optimizer", saved) and not in_buckets:
            state, homes = _plain_state(stages, tp)
        else:
            fused = args.get("transformer_impl") == "transformer_engine"
            ordered = {name: model[name] for name in names.in_module_order(model, fused)}
            state, checks = buckets.named_state(_buckets(ranks), ordered, layout, schema)
        return *groups.named_optimizer(
            state, checkpoint.model, listed, _less_state(saved), homes
        ), checks

    return common.with_optimizer(checkpoint, save, named)


def _less_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: saved[key] for key in saved.keys() & {"grad_scaler"}}


def _load(rank: Location) -> Any:
    return kit.load_torch_save((rank / folder.RANK_FILE).open())


def _load_stages(save: Location) -> list[list[_Rank]]:
    """For each pipeline stage, its tensor-parallel ranks."""
    found = {
        (int(match[1]), int(match[2] or 0), match[3]): rank
        for rank in save.children(folder.RANK_FOLDER)
        if (match := re.fullmatch(folder.RANK_FOLDER, rank.name, re.I))
    }
    first = _load(next(iter(found.values())))
    args = kit.settings_of(first.get("args"))
    _refuse_variants(save, first, args, any(expert for _, _, expert in found))
    tp = args.get("tensor_model_parallel_size") or 1 + max(t for t, _, _ in found)
    pp = args.get("pipeline_model_parallel_size") or 1 + max(p for _, p, _ in found)
    Layout({"tp": tp, "pp": pp})  # refuses sizes that no job has
    wanted = [(t, p, None) for p, t in product(range(pp), range(tp))]
    if lost := [
        f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) for t, p, _ in wanted if (t, p, None) not in found
    ]:
        raise kit.NotFoundError(
            f"{save} lacks {kit.some(lost)}. It was saved with tp={tp},pp={pp}."
        )
    if surplus := [rank.name for key, rank in found.items() if key not in set(wanted)]:
        raise kit.DamagedError(
            f"{save} was saved with tp={tp},pp={pp}, but has {kit.some(surplus)}."
        )

    folders = [found[key] for key in wanted]
    trees = [first, *save.map(_load, folders[1:])]
    _require_one_save(folders, trees)
    ranks = [_Rank(rank, tree, {}) for rank, tree in zip(folders, trees, strict=True)]
    stages = [ranks[start : start + tp] for start in range(0, len(ranks), tp)]
    _number_layers(stages)
    return stages


def _refuse_variants(
    save: Location, tree: Mapping[str, Any], args: Mapping[str, Any], expert_folders: bool
) -> None:
    common.check_version(tree, save)
    tp = args.get("tensor_model_parallel_size")
    if any("language_model" in tree[key] for key in tree if _CHUNK.fullmatch(key)):
        variant = "the model classes from before Megatron-Core (`language_model`)"
    elif expert_folders or args.get("expert_model_parallel_size", 1) > 1:
        variant = "expert parallelism"
    elif args.get("num_experts") and (args.get("expert_tensor_parallel_size") or tp) != tp:
        variant = "a tensor-parallel size of its own for the experts"
    else:
        return
    raise kit.UnsupportedError(
        f"{save} is a legacy Megatron checkpoint with {variant}, which is not supported. "
        "Save it as a Megatron-Core model with --ckpt-format torch_dist."
    )


def _require_one_save(folders: Sequence[Location], trees: Sequence[Mapping[str, Any]]) -> None:
    def run(tree: Mapping[str, Any]) -> list[Any]:
        args = kit.settings_of(tree.get("args"))
        keys = ("seed", "lr", "save", "world_size", "consumed_train_samples")
        return [tree.get("iteration"), *map(args.get, keys)]

    savers: dict[int, Location] = {}
    for rank, tree in zip(folders, trees, strict=True):
        if not kit.trees.same(run(tree), run(trees[0])):
            raise kit.DamagedError(
                f"{rank} is from another run or iteration than {folders[0].name}."
            )
        saver = kit.settings_of(tree.get("args")).get("rank")
        # Megatron's converters save all the files from one process, which has rank 0 alone.
        alone = (
            kit.settings_of(tree.get("args")).get("world_size", 1) < len(trees)
            or "rng_state" not in tree
        )
        if saver is not None and not alone and savers.setdefault(saver, rank) is not rank:
            raise kit.DamagedError(
                f"{rank} and {savers[saver].name} were both saved by rank {saver}: one is a copy."
            )


def _number_layers(stages: Sequence[Sequence[_Rank]]) -> None:
    """Each stage counts from 0. Virtual stages go round the pipeline once for each chunk."""
    chunks = sorted((int(m[1] or 0), m[0]) for m in map(_CHUNK.fullmatch, stages[0][0].tree) if m)
    if not chunks:
        raise kit.DamagedError(f"{stages[0][0].folder / folder.RANK_FILE} holds no model.")
    offsets: dict[str, int] = {}
    for (_, chunk), stage in product(chunks, stages):
        before = dict(offsets)
        for rank in stage:
            for name, value in rank.tree[chunk].items():
                if layer := names.LAYER.fullmatch(name):
                    number = before.get(layer[1], 0) + int(layer[2])
                    offsets[layer[1]] = max(offsets.get(layer[1], 0), number + 1)
                    name = names.with_local_norm(f"{layer[1]}.{number}.{layer[3]}")
                rank.entries[name] = value


def _extra(stages: Sequence[Sequence[_Rank]]) -> dict[str, Any]:
    """The ranks' random states take the form that torch_dist gives them."""
    shared = stages[0][0].tree
    extra = {
        k: v for k, v in shared.items() if k not in common.STRUCTURE and not _CHUNK.fullmatch(k)
    }
    if extra.get("rng_state") is not None:
        extra["rng_state"] = {
            f"shard_{p}.{t}_{len(stages)}.{len(stage)}": rank.tree["rng_state"]
            for p, stage in enumerate(stages)
            for t, rank in enumerate(stage)
        }
    return extra


def _buckets(ranks: Sequence[_Rank]) -> list[buckets.Bucket]:
    files = [rank.folder / folder.BUCKETS_FILE for rank in ranks]
    if not any(file.exists() for file in files):
        raise UnnamedError(f"there is no {folder.BUCKETS_FILE}")
    saved = ranks[0].folder.map(lambda file: kit.load_torch_save(file.open()), files)
    return [
        bucket for rank, tree in enumerate(saved) for bucket in buckets.from_gathered(tree, rank)
    ]


def _plain_state(
    stages: Sequence[Sequence[_Rank]], tp: Layout
) -> tuple[buckets.State, dict[str, int]]:
    """Whole, named state, and each parameter's group."""
    state: buckets.State = {}
    homes: dict[str, int] = {}
    for stage in stages:
        ranks = [_rank_state(rank) for rank in stage]
        if any(own != ranks[0][1] for _, own in ranks):
            raise UnnamedError("the tensor-parallel ranks have the state of different parameters")
        homes |= ranks[0][1]
        weights = stage[0].weights
        for name, slots in ranks[0][0].items():
            state[name] = dict(slots)
            for slot, value in slots.items():
                if isinstance(value, Tensor) and value.ndim:
                    if value.shape != weights[name].shape:
                        raise UnnamedError(f"the {slot} of {name} has not its shape")
                    state[name][slot] = tp.join(name, [held[name][slot] for held, _ in ranks])
    return state, homes


def _rank_state(rank: _Rank) -> tuple[buckets.State, dict[str, int]]:
    """Positions follow the model's order within each group, and skip what is frozen."""
    saved, weights = rank.tree["optimizer"], rank.weights
    inner = saved.get("optimizer", saved)
    state: buckets.State = {}
    homes: dict[str, int] = {}
    for index, group in enumerate(inner["param_groups"]):
        slots = [dict(inner["state"].get(number, {})) for number in group["params"]]
        if masters := saved.get("fp32_from_fp16_params"):
            if len(masters[index]) != len(slots):
                raise UnnamedError("a group mixes fp32 and 16-bit parameters")
            slots = [{"master": m, **each} for m, each in zip(masters[index], slots, strict=True)]
        free = [name for name in weights if name not in state]
        usual = [
            n for n in free if index in groups.candidates(n, weights[n], inner["param_groups"])
        ]
        try:
            members = _members(slots, usual, weights, rank.folder)
        except UnnamedError:
            members = _members(slots, free, weights, rank.folder)  # the job had rules of its own
        state |= dict(zip(members, slots, strict=True))
        homes |= dict.fromkeys(members, index)
    return state, homes


def _members(
    slots: Sequence[Mapping[str, Any]],
    candidates: Sequence[str],
    weights: Mapping[str, Tensor],
    where: Location,
) -> list[str]:
    def take(at: int, name: str) -> int | None:
        if "master" in slots[at]:
            return at + 1 if kit.rounds_to(slots[at]["master"], weights[name]) else None
        shapes = {tensor.shape for _, tensor in kit.trees.tensors(slots[at]) if tensor.ndim}
        return at + 1 if shapes <= {weights[name].shape} else None

    def describe(at: int) -> str | None:
        return f"entry {at} of a group in {where.name}" if at < len(slots) else None

    return list(only_match(candidates, 0, take, describe))
