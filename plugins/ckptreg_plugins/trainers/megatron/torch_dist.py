"""Reading torch_dist: a DCP whose keys stack the layers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Tensor
from ckptreg_plugins.trainers.megatron import buckets, common, dist_ckpt, folder, groups, names
from ckptreg_plugins.trainers.megatron.matching import State, UnnamedError
from ckptreg_plugins.trainers.megatron.names import Place
from ckptreg_plugins.trainers.megatron.options import ReadOptions

_OBJECT = re.compile(rf"(.*)/({names.SHARD})")
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.(state|distributed)\..*")
_SLOT = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
_RANK_ENTRY = re.compile(r".*dp_group_idx_(\d+)\.(\w+)/shard_0_1")
_BUCKET_SIZES = ("per_bucket_numel", "per_bucket_numel_unpadded")
_COMMON_ENTRY = "common_state/shard_0_1"


def _load(save: Location, options: ReadOptions) -> tuple[dict[str, Any], Any, list[kit.Note]]:
    """The entries, the common dict and the notes of one save, which may lie in several folders."""
    entries, shared, notes = dict(options.weights or {}), dict[Any, Any](), list[kit.Note]()
    for each in dist_ckpt.find(save) if options.dist_ckpt else [save]:
        contents = kit.load_dcp(each)
        entries |= contents.entries
        notes += contents.notes
        if _COMMON_ENTRY in entries:
            shared |= entries.pop(_COMMON_ENTRY)[0]
        else:
            shared |= kit.load_torch_save((each / folder.COMMON).open())
    return entries, dist_ckpt.with_own_keys(shared) if options.dist_ckpt else shared, notes


def read(save: Location, options: ReadOptions) -> Checkpoint:
    entries, shared, loading_notes = _load(save, options)
    common.check_version(shared, save)
    if (shared.get("content_metadata") or {}).get("singleton_local_shards"):
        raise kit.UnsupportedError(
            f"{save} was saved with singleton_local_shards, which is not supported."
        )
    args, record = kit.settings_of(shared.get("args")), shared.get(common.RECORD, {})
    state_entries = {key: entries.pop(key) for key in list(entries) if _OPTIMIZER.fullmatch(key)}

    model, places, module_state = {}, {}, dict[str, Any]()
    objects: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        if isinstance(value, Tensor):
            for place, tensor in _unstacked(key, value):
                name = names.name_at(place)
                places[name], model[name] = place, tensor
        elif not (match := _OBJECT.fullmatch(key)):
            raise kit.DamagedError(f"{save} has {key!r}, which is no tensor and no sharded object.")
        elif match[1].endswith(names.EXTRA_STATE):
            index = tuple(map(int, match[3].split(".")))[: names.stacked_dims(match[1])]
            places[name := names.name_at(Place(match[1], index))] = Place(match[1], index)
            module_state |= {} if value[0] is None else {name: value[0]}
        else:
            objects[match[1]][match[2]] = value[0]
    if names.is_megatron(model):
        model = names.in_module_order(model)

    layout = Layout({axis: args[key] for axis, key in names.SIZE_ARGS.items() if key in args})
    layout = layout.with_rules([*options.rules, *names.split_rules(model, args)])
    in_buckets = any(".distributed." in key for key in state_entries)
    slots = {match[1] for match in map(_SLOT.fullmatch, state_entries) if match}
    distributed = "fp32_param" not in slots and (
        in_buckets or "param" in slots or not state_entries
    )
    extra = {key: value for key, value in shared.items() if key not in common.STRUCTURE}
    # Megatron leaves the unsharded entries of a module's state dict in the common dict.
    loose = {f"model.{key}" for key, _ in kit.trees.children(shared.get("model"))}
    unread = kit.unread_entries(
        sorted(loose | extra.keys() & objects), f"the common dict in {save}"
    )
    checkpoint = Checkpoint(
        model,
        extra={**extra, **objects, **record.get("extra", {})},
        aliases=record.get("aliases", {}),
        module_state={**module_state, **record.get("module_state", {})},
        layout=layout,
        envelope=common.SourceDetails(distributed, places).envelope(args),
        notes=(*loading_notes, *unread, *common.unused_schema(options, in_buckets)),
    )
    if not options.optimizer or not (state_entries or shared.get("optimizer")):
        return checkpoint

    def read_optimizer() -> common.OptimizerResult:
        saved = shared.get("optimizer")
        others = list(groups.unread_keys(saved))
        if in_buckets:
            state, checks, saved = _bucket_state(state_entries, model, layout, args, options.schema)
            others += groups.unread_keys(saved, _BUCKET_SIZES)
            others += (key for key in state_entries if not _is_bucket_entry(key))
        else:
            state, checks = _named_state(state_entries, model, args)
        state |= {name: {} for name in record.get("stateless", ())}
        optimizer, notes = groups.named_optimizer(state, model, saved)
        if "param_groups" in record:
            optimizer, notes = evolve(optimizer, param_groups=record["param_groups"]), []
        optimizer = evolve(optimizer, extra={**optimizer.extra, **record.get("optimizer", {})})
        notes += kit.unread_entries(others, f"the optimizer in {save}", "optimizer")
        return optimizer, notes, checks

    return common.with_optimizer(checkpoint, save, read_optimizer)


def _unstacked(key: str, tensor: Tensor) -> Iterator[tuple[Place, Tensor]]:
    dims = names.stacked_dims(key)
    if dims and (tensor.ndim < dims or not tensor.numel):
        raise kit.DamagedError(f"{key} should be a stack of layers, and has shape {tensor.shape}.")
    for index in product(*map(range, tensor.shape[:dims])):
        yield Place(key, index), tensor[index] if index else tensor


def _named_state(
    entries: Mapping[str, Any], model: Mapping[str, Tensor], args: Mapping[str, Any]
) -> tuple[State, list[kit.Comparison]]:
    """Read state that lies under the model's keys: a plain optimizer's, or `fully_reshardable`."""
    state: State = defaultdict(dict)
    for key, value in entries.items():
        if not (match := _SLOT.fullmatch(key)) or not isinstance(value, Tensor):
            raise UnnamedError(f"its entry {key!r} is of an unknown kind")
        slot = "master" if match[1] in names.MASTERS else match[1]
        if slot == "master" and value.dtype.kind != "float" and value.dtype.name != "int16":
            raise UnnamedError(f"its masters are {value.dtype}")
        for place, tensor in _unstacked(match[2], value):
            name = names.name_at(place)
            if name not in model or tensor.shape != model[name].shape:
                raise UnnamedError(
                    f"{key} has not the shape of a weight, as under fully_sharded_model_space"
                )
            state[name][slot] = tensor
    several_buckets = args.get("overlap_grad_reduce") or (
        args.get("pipeline_model_parallel_size", 1) > 1 and names.HEAD not in model
    )
    if several_buckets and any(".state.param." in key for key in entries):
        reason = "Megatron shifts the state that follows a padded bucket"
        return dict(state), buckets.master_checks(state, model, reason)
    if args.get("use_precision_aware_optimizer") and not _has_whole_masters(state, model):
        return dict(state), buckets.master_checks(state, model, "the optimizer is precision-aware")
    return dict(state), []


def _has_whole_masters(state: State, model: Mapping[str, Tensor]) -> bool:
    name = next((name for name in state if "master" in state[name]), None)
    return name is None or kit.rounds_to(state[name]["master"], model[name])


def _is_bucket_entry(key: str) -> bool:
    return bool(buckets.KEY.fullmatch(key.partition("/")[0]) or _RANK_ENTRY.fullmatch(key))


def _bucket_state(
    entries: Mapping[str, Any],
    model: Mapping[str, Tensor],
    layout: Layout,
    args: Mapping[str, Any],
    schema: kit.Schema | None,
) -> tuple[State, list[kit.Comparison], dict[str, Any]]:
    """Read `dp_reshardable` or `dp_zero_gather_scatter` state, and rank 0's other entries."""
    if any(key.startswith("chained_") for key in entries):
        raise UnnamedError(
            "it is in the buckets of chained optimizers, as under expert parallelism; "
            "save with --dist-ckpt-optim-fully-reshardable"
        )
    found, saved = buckets.from_entries(entries), {}
    for key, value in entries.items():
        if (own := _RANK_ENTRY.fullmatch(key)) and own[2] == "param_state":
            found += buckets.from_gathered(value[0], int(own[1]))
        elif own and own[1] == "0":
            saved[own[2]] = value[0]
    if not found:
        raise UnnamedError("it is sharded in an unknown way")
    if not layout.axes:  # without args, the embedding's chunks show the tensor-parallel size
        embedding = model.get(names.EMBEDDING)
        tp = len({shard.box for shard in embedding.shards}) if embedding else 1
        pp = max(1, len({bucket.rank for bucket in found}) // tp)
        layout = evolve(layout, axes={"pp": pp, "tp": tp})
    return *buckets.named_state(found, model, layout, args, schema), saved
