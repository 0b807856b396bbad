"""Planning a grid of shards."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Flat, Layout, Note, Plan, PlannedFile, Target, Tensor
from ckptreg_plugins.metaseq import job, opt_order
from ckptreg_plugins.metaseq.memory import NAME, Details, Record
from ckptreg_plugins.metaseq.naming import Naming
from ckptreg_plugins.metaseq.options import WriteOptions
from ckptreg_plugins.metaseq.slicing import Slicer
from ckptreg_plugins.metaseq.wrapping import choose_wrapping, follows

_KEYS = ("model", "last_optimizer_state")


class MetaseqWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(
        optimizer=True,
        extra=True,
        rank_state=True,
        ties=True,
        flat=True,
        axes=frozenset({"dp", "tp"}),
        conventions=("metaseq", "metaseq-unfused"),
    )

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        options: WriteOptions = target.options
        details = Details.of(checkpoint)
        parts, shards = target.layout.size("tp"), target.layout.size("dp")
        layout = Layout({"tp": parts}, target.layout.rules)
        flatten = options.flatten
        if flatten is None:
            flatten = details is None or details.is_flat or (shards > 1 and not target.keeps_layout)
        checkpoint, notes = _prepared(checkpoint, layout)
        wrapping = choose_wrapping(checkpoint, layout, options, flatten)
        slicer = Slicer(checkpoint, wrapping.members, layout, shards, options.pad)
        notes += [*wrapping.notes, *_doubts(slicer)]

        only_part = details.only_part if details else None
        if only_part is not None and parts > 1:
            raise kit.OptionError("One model part cannot be split again. Leave out -r part.")
        job_parts = details.parts if details and only_part is not None else parts
        is_opt = opt_order.EMBEDDING in checkpoint.model
        stand_ins = {} if details and not is_opt else job.stand_ins(checkpoint, parts, is_opt)
        record = _record(slicer, stand_ins)
        naming = _naming(details, target, parts, shards)
        metadata_key = (details and details.metadata_key) or "shard_metadata"
        envelope = checkpoint.envelope if details else kit.Envelope(_KEYS[:1], _KEYS[1:])
        envelope = evolve(envelope, integer_keys=False, lists_param_names=False)
        plain = evolve(target, options=kit.TreeWriteOptions(wrappers="strip"))

        files = []
        for part in range(parts):
            number = part if only_part is None else only_part
            for shard, (saved, metadata) in enumerate(slicer.files(part)):
                extra = kit.with_rank_state(saved.extra, checkpoint, shard * parts + part)
                extra = _with_own_rng({**stand_ins, **extra}, checkpoint, part, parts)
                if "cfg" in extra:
                    place = number, job_parts, shard, shards
                    extra["cfg"] = job.cfg_of_rank(extra["cfg"], *place, flatten or shards > 1)
                extra |= record.entries() | ({metadata_key: metadata} if metadata else {})
                saved = evolve(saved, extra=extra, envelope=envelope)
                tree, _ = kit.tree_from_checkpoint(saved, plain, _KEYS)
                files.append(PlannedFile(naming.name(number, shard), kit.plan_torch_save(tree)))
        if stand_ins:
            notes.append(Note("info", f"Made up for metaseq's trainer: {kit.some(stand_ins)}."))
        if len(files) == 1 and target.name.lower().endswith(".pt") and not target.is_folder:
            return Plan([evolve(files[0], name=target.name)], single_file=True, notes=notes)
        # metaseq's loader looks for a part's first shard, so those are published last.
        return Plan(
            files[::-1], replaces=naming.pattern(only_part), shares_folder=True, notes=notes
        )


def _prepared(checkpoint: Checkpoint, layout: Layout) -> tuple[Checkpoint, list[Note]]:
    """Refuse what the format cannot hold, and add what metaseq's OPT cannot do without."""
    model, aliases, optimizer = checkpoint.model, checkpoint.aliases, checkpoint.optimizer
    if not model:
        raise kit.UnsupportedError("metaseq's files are shards of a model, and there is none.")
    if optimizer and optimizer.is_positional:
        raise kit.OptionError(
            "Flattening the optimizer needs its parameters by name. "
            "Give -r param_names=FILE, or --drop optimizer."
        )
    if optimizer:
        optimizer = optimizer.rekeyed(lambda key: aliases.get(key, key))
        if odd := [
            f"{slot} of {name}"
            for name, slots in optimizer.state.items()
            for slot, value in slots.items()
            for _, tensor in kit.trees.tensors(value)
            if name in model and tensor.numel != 1 and not follows(slot, value, model[str(name)])
        ]:
            raise kit.UnsupportedError(
                f"A flat optimizer holds only scalars and slots of the parameter's shape, and not "
                f"{kit.some(odd, 3)}. Try --drop optimizer."
            )
    notes = []
    if opt_order.VERSION not in model and opt_order.is_opt(model):
        dtype = model[opt_order.EMBEDDING].dtype
        version = Tensor.from_bytes(b"\3", "uint8", (1,)).cast(dtype)
        model = {**model, opt_order.VERSION: version}
        notes.append(Note("info", f"{opt_order.VERSION} is added, as metaseq's OPT needs it."))
    checkpoint = evolve(checkpoint, model=model, optimizer=optimizer)
    if not any(Flat.find(tensor) for tensor in model.values()):
        kit.require_rules(checkpoint, layout)
        if opt_order.is_opt(model.keys() - {opt_order.VERSION}):
            _require_even(checkpoint, layout)
    return checkpoint, notes


def _require_even(checkpoint: Checkpoint, layout: Layout) -> None:
    for name, tensor in checkpoint.model.items():
        cut = layout.cut(checkpoint.aliases.get(name, name), tensor.shape)
        if cut.local_shape(0) != cut.local_shape(layout.world_size - 1):
            raise kit.OptionError(
                f"metaseq splits evenly, and {layout} does not divide {name} {tensor.shape}."
            )


def _doubts(slicer: Slicer) -> Iterator[Note]:
    checkpoint, parts = slicer.checkpoint, slicer.layout.size("tp")
    source, details = checkpoint.layout or Layout(), Details.of(checkpoint)
    if stray := job.emas(checkpoint.extra).keys() - slicer.emas().keys():
        message = f"The {kit.some(sorted(stray))} does not match the model, and is written whole."
        yield Note("warning", message)
    is_regrouped = source.world_size == parts * slicer.shards and source.size("tp") != parts
    if checkpoint.rank_state and is_regrouped:
        yield Note("warning", "Each rank keeps its own state, but is now of another model part.")
    if _keeps_rng(checkpoint, parts) and source.size("dp") != slicer.shards:
        yield Note("info", "Each model part keeps the rng_tracker_states of its own first shard.")
    if details and details.units:
        return
    for key, (name, *_) in slicer.members.items():
        if Flat.find(flat := checkpoint.model[name]) and source.size("dp") != slicer.shards:
            length = flat.numel // parts
            tail = flat[max(0, length - source.size("dp") + 1) : length].tobytes()
            zeros = (len(tail) - len(tail.rstrip(b"\0"))) // flat.dtype.itemsize
            if math.ceil((length - zeros) / slicer.shards) != math.ceil(length / slicer.shards):
                message = (
                    f"{key} ends in {zeros} zeros, which are kept. If they are padding, a job "
                    "will expect shorter shards: give -r schema=FILE."
                )
                yield Note("warning", message)
                return


def _keeps_rng(checkpoint: Checkpoint, parts: int) -> bool:
    details = Details.of(checkpoint)
    trackers = details.rng_trackers if details and checkpoint.rank_state else ()
    return len(trackers) == parts > 1 and all(trackers)


def _with_own_rng(
    extra: dict[Any, Any], checkpoint: Checkpoint, part: int, parts: int
) -> dict[Any, Any]:
    """With rank 0's generator, all model parts would drop out the same attention weights."""
    details = Details.of(checkpoint)
    is_resized = checkpoint.layout and checkpoint.layout.world_size != len(checkpoint.rank_state)
    if details and is_resized and _keeps_rng(checkpoint, parts) and job.rng_trackers(extra):
        return job.with_extra_state(extra, {"rng_tracker_states": details.rng_trackers[part]})
    return extra


def _record(slicer: Slicer, stand_ins: Mapping[str, Any]) -> Record:
    checkpoint, layout = slicer.checkpoint, slicer.layout
    splits = {}
    if layout.model_axes and not any(Flat.find(tensor) for tensor in checkpoint.model.values()):
        known = Layout(layout.axes, kit.architecture_rules(checkpoint))
        for name, tensor in checkpoint.model.items():
            if name not in checkpoint.aliases:
                used = layout.placements(name, tensor.ndim).get("tp")
                if known.uncovered([name]) or known.placements(name, tensor.ndim).get("tp") != used:
                    splits[name] = used
    optimizer = slicer.optimizer()
    positions = [str(key) for key in optimizer.keys] if optimizer else []
    is_plain = not optimizer or (
        positions == list(slicer.members) and len(optimizer.param_groups) <= 1
    )
    return Record(splits, list(stand_ins), None if is_plain else positions)


def _naming(details: Details | None, target: Target, parts: int, shards: int) -> Naming:
    options: WriteOptions = target.options
    naming = Naming(options.stem or "checkpoint_last")
    if details and details.naming.shard_mark:
        is_alone = not (details.naming.has_part or details.naming.has_shard)
        if options.stem is None and (target.keeps_layout or not is_alone):
            naming = evolve(details.naming, end=details.naming.end or ".pt")
    elif details and options.stem is None and parts == 1:
        return details.naming
    if "/" in naming.stem:
        raise kit.OptionError(f"The stem {naming.stem!r} must be part of a file name, not a path.")
    has_part = naming.has_part if options.part_suffix is None else options.part_suffix
    has_shard = options.shard_suffix
    if has_shard is None:
        has_shard = naming.has_shard and (naming.stem != "reshard" or target.keeps_layout)
    is_one_of_several = parts > 1 or bool(details and details.only_part is not None)
    return evolve(naming, has_part=has_part or is_one_of_several, has_shard=has_shard or shards > 1)
