"""Reading `mp_rank_*` folders: one file for each tensor-, pipeline- and expert-parallel rank."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Note, Rule
from ckptreg_plugins.trainers.megatron import common, legacy_optimizer, names, random_states
from ckptreg_plugins.trainers.megatron.legacy_joining import Joiner
from ckptreg_plugins.trainers.megatron.legacy_ranks import EXPERT, Rank, Stages, load_stages
from ckptreg_plugins.trainers.megatron.options import ReadOptions


def read(save: Location, options: ReadOptions) -> Checkpoint:
    stages = load_stages(save)
    ranks = [rank for stage in stages for rank in stage]
    args, has_optimizer = ranks[0].args, any(rank.tree.get("optimizer") for rank in ranks)
    local = {name: weight for rank in ranks for name, weight in rank.weights.items()}
    joiner = Joiner.of(ranks, [*options.rules, *names.split_rules(local, args)])
    joiner.dense.require_rules(local)

    joined, comparisons = joiner.join(
        (rank, {name: {"": weight} for name, weight in rank.weights.items()}) for rank in ranks
    )
    model = names.in_module_order({name: slots[""] for name, slots in joined.items()})
    module_state, notes = _module_state(ranks)
    in_buckets = legacy_optimizer.is_in_buckets(ranks)
    checkpoint = Checkpoint(
        model,
        extra=_extra(stages),
        module_state=module_state,
        layout=_layout(ranks, joiner),
        envelope=common.SourceDetails(in_buckets or not has_optimizer, {}).envelope(args),
        notes=(*notes, *common.unused_schema(options, in_buckets)),
        comparisons=comparisons,
    )
    if not options.optimizer or not has_optimizer:
        return checkpoint
    return common.with_optimizer(
        checkpoint, save, lambda: legacy_optimizer.read(save, ranks, joiner, model, options.schema)
    )


def _layout(ranks: Sequence[Rank], joiner: Joiner) -> Layout:
    """The job's layout. Each weight's rule also names the stages and expert rank that have it."""
    sizes = ranks[0].sizes
    stages: dict[str, set[int]] = defaultdict(set)
    placed: dict[str, dict[str, Any]] = defaultdict(dict)
    for rank in ranks:
        for name in map(joiner.own_name, rank.weights):
            stages[name].add(rank.place.pp)
            if sizes.ep > 1 and (expert := EXPERT.fullmatch(name)):
                count = sizes.ep * rank.expert_counts[expert[1]]
                placed[name]["ep"] = kit.OnlyOn([int(expert[2])], count)
            elif sizes.ep > 1:
                placed[name]["ep"] = None
    for name, indices in stages.items() if sizes.pp > 1 else ():
        placed[name]["pp"] = kit.OnlyOn(sorted(indices))
    rules = [
        evolve(rule, placements={**rule.placements, **placed.pop(rule.match, {})})
        for rule in joiner.dense.rules
    ]
    rules += (Rule(name, each, exact=True) for name, each in placed.items())
    return Layout(
        {"pp": sizes.pp, **({"ep": sizes.ep} if sizes.ep > 1 else {}), "tp": sizes.tp}, rules
    )


def _extra(stages: Stages) -> dict[str, Any]:
    """The first rank's extra state. Each process gets the random state that it would load."""
    first = stages[0][0]
    extra, sizes = first.extra, first.sizes
    if extra.get(random_states.KEY) is not None:
        trees = {rank.place: rank.tree for stage in stages for rank in stage}

        def state_of(stage: int, rank: int) -> Any:
            alike = trees[sizes.place(stage, rank % sizes.tp)]
            return trees.get(sizes.place(stage, rank), alike)[random_states.KEY]

        extra[random_states.KEY] = random_states.sharded(sizes.pp, sizes.tp, first.args, state_of)
    return extra


def _module_state(ranks: Sequence[Rank]) -> tuple[dict[str, Any], list[Note]]:
    """Each entry from the first rank that has it, and a warning of all state that differs."""
    state: dict[str, Any] = {}
    differing = set[str]()
    for rank in ranks:
        # The ranks' args differ in their own numbers, and their random states are all kept.
        for key in rank.extra.keys() - {"args", "rng_state"}:
            if not kit.trees.same(ranks[0].tree.get(key), rank.tree[key]):
                differing.add(key)
        for name, value in rank.module_state.items():
            if not kit.trees.same(state.setdefault(name, value), value):
                differing.add(name)
    message = f"The ranks differ in {kit.some(sorted(differing))}. The first rank's is kept."
    kept = {name: value for name, value in state.items() if value is not None}
    return kept, [Note("warning", message)] if differing else []
