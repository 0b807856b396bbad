"""The distributed optimizer's buckets: nameless flat state of one model-parallel rank.

They hold the rank's trainable parameters in reverse order, each on a multiple of 64 elements.
Under expert parallelism the experts have an optimizer of their own, with other ranks.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Comparison, Layout, Tensor
from ckptreg_plugins.trainers.megatron import bucket_contents, remainder_buckets
from ckptreg_plugins.trainers.megatron.bucket_contents import NAME, Bucket as Bucket
from ckptreg_plugins.trainers.megatron.matching import State, StrayMasterError, UnnamedError
from ckptreg_plugins.trainers.megatron.names import CHAIN, EMBEDDING, ETP_ARG, EXPERT, HEAD
from ckptreg_plugins.trainers.megatron.rank_parameters import Column, Modules, Parameter, columns

KEY = re.compile(
    rf"(?P<chain>{CHAIN}).*?dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)\."
    r"(?:dtype_(?P<dtype>.*)\.)?bucket_idx_(?P<number>\d+)(?:\.(?P<slot>\w+))?"
)


def from_entries(entries: Mapping[str, Any]) -> list[Bucket]:
    """Collect the buckets of `dp_reshardable` or `fully_sharded_bucket_space`."""
    found: dict[tuple[str, str, tuple[int, int, int]], dict[str, Tensor]] = defaultdict(dict)
    for key, value in entries.items():
        if (match := KEY.fullmatch(key)) and match["slot"] and isinstance(value, Tensor):
            numbers = int(match["rank"]), int(match["buffer"]), int(match["number"])
            found[match["chain"], match["dtype"] or "", numbers][match["slot"]] = value.flatten()
    return [
        Bucket(*numbers, slots, dtype=dtype, chain=chain)
        for (chain, dtype, numbers), slots in found.items()
    ]


def from_gathered(saved: Mapping[Any, Any], rank: int) -> Iterator[Bucket]:
    """Yield one rank's buckets from `distrib_optim.pt` or `dp_zero_gather_scatter`."""
    if not saved.get("buckets_coalesced"):
        raise UnnamedError("its buckets have the form of Megatron-Core before 0.7")
    for buffer in (key for key in saved if type(key) is int):
        for dtype, flats in saved[buffer].items():
            slots = {slot: flat for slot, flat in flats.items() if isinstance(flat, Tensor)}
            yield Bucket(rank, buffer, 0, slots, joined=True, dtype=str(dtype))


def named_state(
    buckets: Sequence[Bucket],
    model: Mapping[str, Tensor],
    layout: Layout,
    args: Mapping[str, Any],
    schema: kit.Schema | None,
) -> tuple[State, list[Comparison]]:
    """Name and join the state in all ranks' buckets.

    `layout` has the axes `pp` and `tp`, and `ep` if some buckets are `for_experts`.
    """
    _require_masters(buckets)
    schema = schema and by_bucket(schema, buckets)
    if unknown := Layout({"tp": layout.size("tp")}, layout.rules).uncovered(model).get("tp"):
        raise UnnamedError(f"no rule says how tp splits {kit.some(unknown)}; give --rules")
    etp = args.get(ETP_ARG) or layout.size("tp")
    apart = any(bucket.for_experts for bucket in buckets)
    parts: dict[str, dict[int, Mapping[str, Tensor]]] = defaultdict(dict)
    layouts, rounded, checks = {}, set[str](), list[Comparison]()
    for for_experts in sorted({bucket.for_experts for bucket in buckets}):
        names = [name for name in model if not apart or bool(EXPERT.fullmatch(name)) == for_experts]
        for column in columns(names, layout, etp, for_experts):
            weights = {name: column.local(name, model[name]) for name in column.names}
            own = _in_stored_order(buckets, column, for_experts)
            held, in_fp8 = _column_state(own, weights, layout.size("pp") > 1, args, schema)
            if HEAD in held and HEAD not in model:
                checks += _tie_checks(held.get(EMBEDDING, {}), held.pop(HEAD))
            rounded |= in_fp8
            for name, slots in held.items():
                parts[name][column.tp_rank(name)], layouts[name] = slots, column.layout_of(name)
    state = {name: _joined(name, parts[name], layouts[name]) for name in model if name in parts}
    exact = {name: slots for name, slots in state.items() if name not in rounded}
    return state, [*master_checks(exact, model, "its name was not saved", not schema), *checks]


def _require_masters(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        if "param" not in bucket.slots or bucket.master.dtype.name not in ("float32", "int16"):
            raise UnnamedError("it is the precision-aware optimizer, which has no fp32 masters")
        if any(flat.shape != (bucket.master.numel,) for flat in bucket.slots.values()):
            raise kit.DamagedError(f"The slots of the optimizer's {bucket} differ in length.")


def _in_stored_order(buckets: Sequence[Bucket], column: Column, for_experts: bool) -> list[Bucket]:
    """A column's buckets from the model's end to its start. Later virtual stages come first."""
    own = [
        b for b in buckets if (b.for_experts, b.rank % column.count) == (for_experts, column.index)
    ]
    own.sort(key=lambda b: (b.chain, b.buffer, b.rank, -b.number), reverse=True)
    return own


def _column_state(
    buckets: Sequence[Bucket],
    weights: Mapping[str, Tensor],
    has_stages: bool,
    args: Mapping[str, Any],
    schema: kit.Schema | None,
) -> tuple[State, set[str]]:
    """The state of a column's `weights`, and the names of those that live in FP8."""
    if has_stages and EMBEDDING in weights:
        if not schema and any(name.startswith("mtp.") for name in weights):
            buckets = _without_predictors_embedding(buckets, weights[EMBEDDING])
        # The last stage has a copy of a tied embedding, with a copy of its state.
        weights = {HEAD: weights[EMBEDDING], **weights}
    failures: list[tuple[Exception, dict[str, Parameter], dict[str, Tensor]]] = []
    for modules in Modules.possible(args, any(map(EXPERT.fullmatch, weights))):
        parameters = modules.parameters(weights)
        joined = {name: parameters[name].join(weights) for name in reversed(parameters)}
        try:
            if schema:
                units = [bucket_contents.stated_unit(b, schema[str(b)], joined) for b in buckets]
            elif args and not failures and remainder_buckets.are_in(buckets, joined):
                units = remainder_buckets.units(buckets, joined, args)  # only as args order them
            else:
                units = bucket_contents.inferred_units(buckets, joined)
        except (UnnamedError, kit.OptionError) as error:
            failures.append((error, parameters, joined))
            continue
        state: State = defaultdict(dict)
        in_fp8: set[str] = set()
        for bucket, unit in zip(buckets, units, strict=True):
            for name, slots in bucket.cut(unit).items():
                in_fp8.update(parameters[name].parts if bucket.is_fp8 else ())
                for slot, tensor in slots.items():
                    for part, piece in parameters[name].split(tensor, weights):
                        state[part][slot] = piece
        return dict(state), in_fp8
    failure, parameters, joined = failures[0]
    if not schema and args and (stray := bucket_contents.stray_master(buckets, joined)):
        raise StrayMasterError(parameters[stray[0]].parts[0], str(stray[1]), stray[2])
    raise failure


def _without_predictors_embedding(buckets: Sequence[Bucket], embedding: Tensor) -> list[Bucket]:
    """Cut off the copy of the embedding that ends the buffer of a stage with prediction layers."""
    first, result = min((bucket.rank for bucket in buckets), default=0), []
    for bucket in buckets:
        start = bucket.master.numel - embedding.numel
        is_copy = bucket.rank != first and bucket.holds(embedding, start)
        slots = {slot: flat[:start] if is_copy else flat for slot, flat in bucket.slots.items()}
        result.append(evolve(bucket, slots=slots))
    return result


def _tie_checks(first: Mapping[str, Tensor], last: Mapping[str, Tensor]) -> list[Comparison]:
    problem = "The last stage's {} of the tied {} differs, and the first stage's is kept"
    slots = [slot for slot in first if slot in last]
    return [Comparison(first[s], last[s], problem.format(s, EMBEDDING)) for s in slots]


def _joined(name: str, ranks: Mapping[int, Mapping[str, Tensor]], tp: Layout) -> dict[str, Tensor]:
    if len(ranks) != tp.world_size:
        raise UnnamedError("the tensor-parallel ranks have the state of different parameters")
    return {slot: tp.join(name, [ranks[r][slot] for r in sorted(ranks)]) for slot in ranks[0]}


def by_bucket(schema: kit.Schema, buckets: Collection[Bucket]) -> kit.Schema:
    """Key a schema by the names of `buckets`. Refuse a unit or a bucket that has no partner."""
    names, units = [str(bucket) for bucket in buckets], {}
    for key, unit in schema.items():
        match = KEY.fullmatch(key)
        name = (
            match["chain"] + NAME.format(*match.group("rank", "buffer", "number")) if match else key
        )
        kit.match_globs([name], names, "The schema's unit")
        units[name] = unit
    if lacking := [name for name in names if name not in units]:
        raise kit.OptionError(f"The schema has no unit called {kit.some(lacking)}.")
    return units


def master_checks(
    state: State, model: Mapping[str, Tensor], reason: str, fatal: bool = False
) -> list[Comparison]:
    """Have the engine check that each master rounds to its weight. `reason` says why it may not."""
    return [
        Comparison(
            slots["master"].cast(model[name].dtype),
            model[name],
            f"The optimizer state of {name} may be another's: {reason}, and its master does not "
            "round to the weight",
            fatal,
        )
        for name, slots in state.items()
        if "master" in slots
    ]
