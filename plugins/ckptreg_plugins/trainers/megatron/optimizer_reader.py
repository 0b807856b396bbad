"""Reading a torch_dist checkpoint's optimizer, in each of the forms that Megatron saves."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Comparison, Layout, Location, Tensor
from ckptreg_plugins.trainers.megatron import buckets, groups, model_space, names, stacking
from ckptreg_plugins.trainers.megatron.bucket_contents import Bucket
from ckptreg_plugins.trainers.megatron.common import OptimizerResult
from ckptreg_plugins.trainers.megatron.matching import State, StrayMasterError, UnnamedError
from ckptreg_plugins.trainers.megatron.names import CHAIN, EXPERT

KEY = re.compile(rf"{CHAIN}optimizer\.(state|distributed)\..*")
SLOT = re.compile(rf"{CHAIN}optimizer\.state\.(\w+)\.(.+)")
_RANK_ENTRY = re.compile(rf"({CHAIN}).*dp_group_idx_(\d+)\.(\w+)/shard_0_1")
_BUCKET_SIZES = ("per_bucket_numel", "per_bucket_numel_unpadded")
_LOSSY_ARGS = ("fp8_param_gather", "fp4_param_gather")
_SAMPLED_MASTERS = 128

RankEntries = dict[str, dict[int, dict[str, Any]]]
"""For each optimizer's prefix, what each of its ranks saved beside the buckets."""


@frozen
class Source:
    """A torch_dist folder whose weights have been read."""

    folder: Location
    contents: kit.DcpContents
    model: Mapping[str, Tensor]
    places: stacking.Places
    layout: Layout
    args: Mapping[str, Any]

    @property
    def entries(self) -> dict[str, Any]:
        return {key: value for key, value in self.contents.entries.items() if KEY.fullmatch(key)}


def read(
    source: Source, saved: Any, record: Mapping[str, Any], schema: kit.Schema | None
) -> OptimizerResult:
    """Read the optimizer whose entry of the common dict is `saved`."""
    entries, others = source.entries, list(groups.unread_keys(saved))
    bucketed = {key: entries.pop(key) for key in list(entries) if ".distributed." in key}
    try:
        state, checks = _named_state(source, entries)
        if bucketed:
            ranks = _rank_entries(source, bucketed)
            # Our record tells what was frozen, which buckets of remainders cannot show.
            listed = {name for group in record.get("param_groups", ()) for name in group["params"]}
            wanted = (listed or source.model.keys()) - state.keys()
            unnamed = {name: weight for name, weight in source.model.items() if name in wanted}
            found, more = _bucket_state(evolve(source, model=unnamed), bucketed, ranks, schema)
            state, checks = state | found, checks + more
            saved = _with_rank_entries(saved, ranks)
            others += groups.unread_keys(saved, _BUCKET_SIZES)
            others += (key for key in bucketed if not _is_bucket_entry(key))
    except StrayMasterError as error:
        raise kit.DamagedError(_two_saves(source, error)) from error
    state |= {name: {} for name in record.get("stateless", ())}
    optimizer, notes = groups.named_optimizer(state, source.model, saved)
    if "param_groups" in record:
        optimizer, notes = evolve(optimizer, param_groups=record["param_groups"]), []
    optimizer = evolve(optimizer, extra={**optimizer.extra, **record.get("optimizer", {})})
    where = f"the optimizer in {source.folder}"
    notes += kit.unread_entries(list(dict.fromkeys(others)), where, "optimizer")
    return optimizer, notes, checks


def _named_state(source: Source, entries: Mapping[str, Any]) -> tuple[State, list[Comparison]]:
    """Read the state that lies under the model's keys."""
    state: State = defaultdict(dict)
    shaped = model_space.unflattened(entries, source.contents.attributes)
    flattened = set()
    for key, value in shaped.items():
        if not (match := SLOT.fullmatch(key)) or not isinstance(value, Tensor):
            raise UnnamedError(f"its entry {key!r} is of an unknown kind")
        slot = "master" if match[1] in names.MASTERS else match[1]
        if slot == "master" and value.dtype.kind != "float" and value.dtype.name != "int16":
            raise UnnamedError(f"its masters are {value.dtype}")
        for place, tensor in stacking.unstacked(match[2], value):
            state[name := names.name_at(place)][slot] = tensor
            flattened |= {name} if value is not entries[key] else set()
    for name, slots in state.items():
        weight = source.model.get(name)
        if weight is not None and name in flattened and _is_transposed(name, slots, weight):
            slots |= {slot: tensor.permute((1, 0)) for slot, tensor in slots.items()}
        if weight is None or any(tensor.shape != weight.shape for tensor in slots.values()):
            raise UnnamedError(f"the state of {name} has not the shape of a weight")
    is_gathered = any(".state.param." in key for key in entries)
    return dict(state), _master_checks(source, dict(state), is_gathered)


def _is_transposed(name: str, slots: Mapping[str, Tensor], weight: Tensor) -> bool:
    """The old `GroupedMLP` saves its weights as other experts do, and their flat state as is."""
    like = slots.get("master", next(iter(slots.values())))
    if not EXPERT.fullmatch(name) or like.ndim != 2 or like.shape != weight.shape[::-1]:
        return False
    return like.shape != weight.shape or (
        not kit.rounds_to(like, weight) and kit.rounds_to(like.permute((1, 0)), weight)
    )


def _master_checks(source: Source, state: State, is_gathered: bool) -> list[Comparison]:
    """Check that the masters are those of the weights, where the files give cause for doubt."""
    model, args = source.model, source.args
    if any(map(args.get, _LOSSY_ARGS)):  # the linear modules' weights are rounded further
        state = {name: slots for name, slots in state.items() if ".linear_" not in name}
    masters = {name: slots["master"] for name, slots in state.items() if "master" in slots}
    is_tied = args.get("pipeline_model_parallel_size", 1) > 1 and names.HEAD not in model
    if is_gathered and (args.get("overlap_grad_reduce") or is_tied):
        reason = "Megatron shifts the state that follows a padded bucket"
        return buckets.master_checks(state, model, reason)
    if args.get("use_precision_aware_optimizer"):
        whole = all(kit.rounds_to(masters[name], model[name]) for name in list(masters)[:1])
        return (
            [] if whole else buckets.master_checks(state, model, "the optimizer is precision-aware")
        )
    # Only Megatron's saver adds these attributes. Another tool may have changed weights on purpose.
    if args and source.contents.attributes.keys() & {"all_local_plans", model_space.ATTRIBUTE}:
        sample = list(masters)[:: 1 + len(masters) // _SAMPLED_MASTERS]
        strays = [name for name in sample if not kit.rounds_to(masters[name], model[name])]
        if strays and any(model[name].ndim > 1 for name in sample if name not in strays):
            raise StrayMasterError(strays[0])
    return []


def _two_saves(source: Source, error: StrayMasterError) -> str:
    """Name the files that hold a weight and the master that does not round to it."""
    place = source.places.get(error.name, source.places.get(names.EMBEDDING))
    ranks: set[int] = set()
    for key, value in source.contents.entries.items():
        slot, bucket = SLOT.fullmatch(key), buckets.KEY.fullmatch(key)
        if place and (
            key == place.key or (slot and slot[1] in names.MASTERS and slot[2] == place.key)
        ):
            ranks.update(_ranks_at(value, place.index))
        elif bucket and [str(each) for each in buckets.from_entries({key: value})] == [
            error.bucket
        ]:
            ranks.update(_ranks_at(value, (error.offset,) if value.ndim == 1 else ()))
    files = kit.some([f"__{rank}_*.distcp" for rank in sorted(ranks)], 8)
    return (
        f"The files of {source.folder} seem to be from two saves: most masters round to their "
        f"weights, and that of {error.name} does not. The two are in {files}. Restore the files "
        "of one save. -r optimizer=false takes the weights unchecked, and loses the optimizer."
    )


def _ranks_at(tensor: Tensor, index: tuple[int, ...]) -> Iterator[int]:
    for shard in tensor.shards:
        spans = zip(shard.box.offsets, index, shard.box.stops, strict=False)
        if all(start <= at < stop for start, at, stop in spans):
            yield shard.rank


def _is_bucket_entry(key: str) -> bool:
    return bool(buckets.KEY.fullmatch(key.partition("/")[0]) or _RANK_ENTRY.fullmatch(key))


def _rank_entries(source: Source, entries: Mapping[str, Any]) -> RankEntries:
    """Collect the ranks' own entries, and refuse ranks that stand at different steps."""
    ranks: RankEntries = defaultdict(lambda: defaultdict(dict))
    steps: dict[int, str] = {}
    for key, value in entries.items():
        if own := _RANK_ENTRY.fullmatch(key):
            ranks[own[1]][int(own[2])][own[3]] = value[0]
            counts = (group.get("step") for group in groups.listed_in({own[3]: value[0]}))
            steps |= {kit.step_count(n): key.partition("/")[0] for n in counts if n is not None}
    if len(steps) > 1:
        listed = kit.some(f"{key} is at step {step}" for step, key in steps.items())
        raise kit.DamagedError(f"The files of {source.folder} are from two saves: {listed}.")
    return ranks


def _with_rank_entries(saved: Any, ranks: RankEntries) -> Any:
    """Put each optimizer's first rank's entries in its place in the common dict's chain."""
    for chain, held in ranks.items():
        tree: Any = {k: v for k, v in held[min(held)].items() if k != "param_state"}
        for number in reversed(re.findall(r"\d+", chain)):
            tree = {int(number): tree}
        saved = kit.trees.merged(saved or {}, tree)
    return saved


def _bucket_state(
    source: Source, entries: Mapping[str, Any], ranks: RankEntries, schema: kit.Schema | None
) -> tuple[State, list[Comparison]]:
    found = [_unpadded(b, ranks[b.chain][b.rank]) for b in buckets.from_entries(entries)]
    for chain, held in ranks.items():
        for rank in (rank for rank in held if "param_state" in held[rank]):
            gathered = buckets.from_gathered(held[rank]["param_state"], rank)
            found += (evolve(bucket, chain=chain) for bucket in gathered)
    if not found:
        raise UnnamedError("it is sharded in an unknown way")
    for_experts = {
        chain: any(g.get("is_expert_parallel") for g in groups.listed_in(held[min(held)]))
        for chain, held in ranks.items()
    }
    found = [evolve(bucket, for_experts=for_experts[bucket.chain]) for bucket in found]
    counts = {for_experts[chain]: max(held) + 1 for chain, held in ranks.items()}
    layout, etp = _grid(source, counts.get(False, 1), counts.get(True))
    args = {**source.args, names.ETP_ARG: etp} if etp else source.args
    return buckets.named_state(found, source.model, layout, args, schema)


def _unpadded(bucket: Bucket, own: Mapping[str, Any]) -> Bucket:
    """Cut off the padding that `fully_sharded_bucket_space` saves at a bucket's end."""
    if not (sizes := own.get("per_bucket_numel_unpadded")):
        return bucket
    (numels,) = sizes[bucket.buffer].values()
    slots = {slot: flat[: numels[bucket.number]] for slot, flat in bucket.slots.items()}
    return evolve(bucket, slots=slots)


def _grid(source: Source, dense_ranks: int, expert_ranks: int | None) -> tuple[Layout, int | None]:
    """The job's layout and its experts' tensor parallelism, from `args` or else from the chunks."""
    down = next((n for n in source.model if EXPERT.fullmatch(n) and n.endswith("fc2.weight")), None)
    tp = source.args.get(names.SIZE_ARGS["tp"]) or _parts(source, names.EMBEDDING, 0)
    etp = source.args.get(names.ETP_ARG) or (_parts(source, down, -1) if down else None)
    pp = max(1, dense_ranks // tp)
    ep = source.args.get(names.EP_ARG) or max(1, (expert_ranks or 1) // (pp * (etp or 1)))
    return evolve(source.layout, axes={"pp": pp, "ep": ep, "tp": tp}), etp


def _parts(source: Source, name: str, dim: int) -> int:
    """The number of parts in which a weight was saved along `dim`."""
    shards = (
        source.contents.entries[source.places[name].key].shards if name in source.places else ()
    )
    return len({shard.box.offsets[dim] for shard in shards}) or 1
