"""Reading torch_dist: a DCP whose keys stack the layers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Tensor
from ckptreg_plugins.trainers.megatron import (
    common,
    dist_ckpt,
    folder,
    groups,
    names,
    optimizer_reader,
    stacking,
)
from ckptreg_plugins.trainers.megatron.names import Place
from ckptreg_plugins.trainers.megatron.options import ReadOptions

_OBJECT = re.compile(rf"(.*)/({names.SHARD})")
_COMMON_ENTRY = "common_state/shard_0_1"


def _load(save: Location, options: ReadOptions) -> tuple[kit.DcpContents, dict[Any, Any]]:
    """The contents and the common dict of one save, which may lie in several folders."""
    entries, shared, notes = dict(options.weights or {}), dict[Any, Any](), list[kit.Note]()
    attributes: dict[str, Any] = {}
    for each in dist_ckpt.find(save) if options.dist_ckpt else [save]:
        contents = kit.load_dcp(each)
        entries, attributes = (
            entries | dict(contents.entries),
            {**attributes, **contents.attributes},
        )
        notes += contents.notes
        if _COMMON_ENTRY in entries:
            shared |= entries.pop(_COMMON_ENTRY)[0]
        else:
            shared |= kit.load_torch_save((each / folder.COMMON).open())
    whole = evolve(contents, entries=entries, attributes=attributes, notes=notes)
    return whole, dist_ckpt.with_own_keys(shared) if options.dist_ckpt else shared


def read(save: Location, options: ReadOptions) -> Checkpoint:
    contents, shared = _load(save, options)
    entries = dict(contents.entries)
    common.check_version(shared, save)
    if (shared.get("content_metadata") or {}).get("singleton_local_shards"):
        raise kit.UnsupportedError(
            f"{save} was saved with singleton_local_shards, which is not supported."
        )
    args, record = kit.settings_of(shared.get("args")), shared.get(common.RECORD, {})
    if common.RECORD_ENTRY in entries:
        record = entries.pop(common.RECORD_ENTRY)[0]
    state_keys = [key for key in entries if optimizer_reader.KEY.fullmatch(key)]
    entries = {key: entries[key] for key in entries if not optimizer_reader.KEY.fullmatch(key)}

    model, places, module_state = {}, {}, dict[str, Any]()
    objects: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        if isinstance(value, Tensor):
            for place, tensor in stacking.unstacked(key, value):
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

    layout = Layout(record.get("layout") or _axes(args))
    layout = layout.with_rules([*options.rules, *names.split_rules(model, args)])
    in_buckets = any(".distributed." in key for key in state_keys)
    added = {*common.STRUCTURE, *record.get("added", ())}
    extra = {key: value for key, value in shared.items() if key not in added}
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
        envelope=_details(shared, state_keys, places).envelope(args),
        notes=(*contents.notes, *unread, *common.unused_schema(options, in_buckets)),
    )
    if not options.optimizer or not (state_keys or shared.get("optimizer")):
        return checkpoint
    source = optimizer_reader.Source(save, contents, model, places, layout, args)
    read_optimizer = partial(
        optimizer_reader.read, source, shared.get("optimizer"), record, options.schema
    )
    return common.with_optimizer(checkpoint, save, read_optimizer)


def _axes(args: Mapping[str, Any]) -> dict[str, int]:
    axes = {axis: args[key] for axis, key in names.SIZE_ARGS.items() if key in args}
    ep = args.get(names.EP_ARG) or 1
    return axes if ep == 1 else {"pp": axes.get("pp", 1), "ep": ep, "tp": axes.get("tp", 1)}


def _details(
    shared: Mapping[str, Any], state_keys: Sequence[str], places: stacking.Places
) -> common.SourceDetails:
    saved = shared.get("optimizer")
    sharding = groups.first_entry(saved, "param_state_sharding_type")
    slots = {match[1] for match in map(optimizer_reader.SLOT.fullmatch, state_keys) if match}
    in_buckets = any(".distributed." in key for key in state_keys)
    if sharding or in_buckets or "param" in slots or not state_keys:
        return common.SourceDetails(True, places, sharding)
    return common.SourceDetails(False, places, common_step=groups.common_step(saved) is not None)
