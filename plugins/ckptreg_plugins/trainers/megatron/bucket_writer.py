"""Packing the optimizer's state into buckets, as the job's own ranks would save them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Layout, Note, Tensor
from ckptreg_plugins.trainers.megatron import names
from ckptreg_plugins.trainers.megatron.bucket_contents import ALIGNMENT
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.matching import State
from ckptreg_plugins.trainers.megatron.names import EMBEDDING, HEAD
from ckptreg_plugins.trainers.megatron.options import GATHERED
from ckptreg_plugins.trainers.megatron.rank_parameters import Column, Modules, columns

Buffer = tuple[tuple[str, str], list[dict[str, Tensor]]]
"""The dtypes of a buffer's weights and gradients, and each bucket's flat slots."""


def entries(
    job: Job, state: State, for_experts: bool, prefix: str, own: Mapping[str, Any]
) -> dict[str, Any]:
    """The DCP entries of one optimizer. Each of its ranks saves `own`, which has the groups."""
    pp = job.layout.size("pp")
    layout = Layout(job.layout.axes, [*job.rules, *job.layout.rules])
    result: dict[str, Any] = {}
    for column in columns(state, layout, job.etp, for_experts):
        for stage in range(pp):
            key = (
                f"{prefix}optimizer.distributed.dp_group_idx_{stage * column.count + column.index}"
            )
            virtual = range(stage, len(job.stages), pp)
            buffers = [b for index in virtual for b in _buffers(job, state, column, index)]
            objects = dict(own)
            if job.sharding == GATHERED:
                objects["param_state"] = _gathered(buffers)
            else:
                objects |= _sizes(buffers)
                result |= _tensors(key, buffers, len(result), layout.world_size)
            result |= {f"{key}.{name}/shard_0_1": [value] for name, value in objects.items()}
    return result


def note(job: Job) -> Note:
    """Name the flags, besides the layout's, on which the buckets depend."""
    args, modules = _args(job), Modules.of(_args(job))
    size = _bucket_size(job)
    settings = [
        f"--transformer-impl {args['transformer_impl']}",
        *([f"{modules.experts} experts"] if job.experts else []),
        f"--ddp-bucket-size {size}" if size else "no --overlap-grad-reduce",
    ]
    message = (
        f"The optimizer's buckets fit only a job with this layout, {', '.join(settings)}, and the "
        "same frozen parameters. Megatron cannot tell if other modules order them otherwise."
    )
    return Note("info", message)


def _args(job: Job) -> dict[str, Any]:
    return {**job.args, "transformer_impl": job.transformer_impl or "transformer_engine"}


def _bucket_size(job: Job) -> int | None:
    default = max(40_000_000, 1_000_000 * job.data_parallel_size * job.layout.size("cp"))
    return (
        (job.args.get("ddp_bucket_size") or default)
        if job.args.get("overlap_grad_reduce")
        else None
    )


def _stage_names(job: Job, column: Column, index: int) -> dict[str, str]:
    """The names of the weights on a virtual stage, each with the name that its values have."""
    first, last = sum(job.stages[:index]), len(job.stages) - 1

    def is_held(name: str) -> bool:
        if layer := names.LAYER.fullmatch(name):
            return first <= int(layer[2]) < first + job.stages[index]
        return index == (0 if name.startswith("embedding.") else last)

    held = {name: name for name in column.names if is_held(name)}
    if last and index == last and EMBEDDING in column.names:
        held |= {} if HEAD in job.checkpoint.model else {HEAD: EMBEDDING}
        held |= {EMBEDDING: EMBEDDING} if _predicts(job) else {}
    return held


def _predicts(job: Job) -> bool:
    return any(name.startswith("mtp.") for name in job.checkpoint.model)


def _buffers(job: Job, state: State, column: Column, index: int) -> Iterator[Buffer]:
    """A virtual stage has a buffer for each dtype."""
    model, sources = job.checkpoint.model, _stage_names(job, column, index)
    weights = {name: column.local(source, model[source]) for name, source in sources.items()}
    parameters = Modules.of(_args(job)).parameters(weights)
    by_dtype: dict[str, State] = defaultdict(dict)
    for name, parameter in parameters.items():
        held = {part: sources[part] for part in parameter.parts}
        by_dtype[weights[parameter.parts[0]].dtype.name][name] = {
            slot: parameter.join({p: column.local(s, state[s][slot]) for p, s in held.items()})
            for slot in state[sources[parameter.parts[0]]]
        }
    is_tied = HEAD not in model
    shared = (
        {EMBEDDING, *([HEAD] * is_tied)}
        if len(job.stages) > 1 and (is_tied or _predicts(job))
        else set()
    )
    # Only the first stage's reductions can overlap with computation, so only it has a bucket size.
    size = None if index else _bucket_size(job)
    for dtype, held_state in by_dtype.items():
        in_fp32 = job.args.get("accumulate_allreduce_grads_in_fp32", dtype == "bfloat16")
        yield (dtype, "float32" if in_fp32 else dtype), list(_buckets(held_state, size, shared))


def _buckets(state: State, size: int | None, shared: set[str]) -> Iterator[dict[str, Tensor]]:
    """Fill buckets from the model's end. An embedding that stages share has one of its own."""
    members: dict[str, Tensor] = {}
    end = 0

    def flats(is_padded: bool) -> dict[str, Tensor]:
        unit = FlatUnit.of(members).aligned(ALIGNMENT)
        unit = unit.padded(ALIGNMENT) if is_padded else unit
        slots = state[next(iter(members))]
        return {slot: unit.flatten({n: state[n][slot] for n in members}, slot) for slot in slots}

    for name in reversed(state):
        if name in shared and members:
            yield flats(is_padded=True)
            members, end = {}, 0
        members[name] = state[name]["param"]
        end += -end % ALIGNMENT + members[name].numel
        if name in shared or (size and end >= size):
            yield flats(is_padded=False)
            members, end = {}, 0
    if members:
        yield flats(is_padded=False)


def _dtypes(pair: tuple[str, str]) -> tuple[kit.Global, ...]:
    return tuple(kit.Global("torch", name) for name in pair)


def _sizes(buffers: Sequence[Buffer]) -> dict[str, Any]:
    """Megatron compares the sizes without padding, and only loads those with it."""
    sizes = [{_dtypes(pair): [b["param"].numel for b in buckets]} for pair, buckets in buffers]
    return {"per_bucket_numel": sizes, "per_bucket_numel_unpadded": sizes}


def _tensors(key: str, buffers: Sequence[Buffer], turn: int, world_size: int) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, ((weights, gradients), buckets) in enumerate(buffers):
        stem = f"{key}.gbuf_idx_{index}.dtype_(torch.{weights}, torch.{gradients})"
        for number, slots in enumerate(buckets):
            for slot, flat in slots.items():
                shard = kit.Shard(
                    kit.Box.whole(flat.shape), flat, (turn + len(tensors)) % world_size
                )
                name = f"{stem}.bucket_idx_{number}.{slot}"
                tensors[name] = Tensor.from_shards(flat.dtype, flat.shape, [shard], name)
    return tensors


def _gathered(buffers: Sequence[Buffer]) -> dict[Any, Any]:
    saved: dict[Any, Any] = {"buckets_coalesced": True}
    for index, (pair, buckets) in enumerate(buffers):
        slots = {slot: Tensor.concat([bucket[slot] for bucket in buckets]) for slot in buckets[0]}
        saved[index] = {_dtypes(pair): {**slots, "numel_unpadded": slots["param"].numel}}
    return saved
