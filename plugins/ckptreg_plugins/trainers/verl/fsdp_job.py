"""Giving a checkpoint the order, the extra state and the mesh of verl's FSDP engine."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Flat, Note, Target
from ckptreg_plugins.trainers.verl import lora, positions
from ckptreg_plugins.trainers.verl.positions import DETAILS_KEY, Positions
from ckptreg_plugins.trainers.verl.table import FSDP2, ORIG_PARAMS, SCHEDULER, UNITS

_MESH_NAMES = {"replicate": "ddp", "dp": "fsdp"}
_GENERATORS = {"cpu", "numpy", "random"}


def fit(checkpoint: Checkpoint, target: Target, variant: str) -> Checkpoint:
    checkpoint = _without_foreign_rng(kit.with_tied_head(lora.as_run(checkpoint)))
    if is_from_ranks(checkpoint):
        checkpoint = positions.named(checkpoint, target.options.param_order)
    elif target.options.device_type is None:
        message = "The files are for ranks on the CPU. For a job on GPUs, give -w device_type=cuda."
        checkpoint = checkpoint.with_notes(Note("warning", message))
    optimizer = checkpoint.optimizer
    if not optimizer:
        return _weights_alone(checkpoint)
    if optimizer.is_positional and target.same_format and target.options.variant is None:
        return checkpoint
    optimizer.require_names("verl's order of parameters")
    checkpoint, job = _job(checkpoint, target, variant)
    model, optimizer = checkpoint.model, checkpoint.optimizer or optimizer
    listed = {checkpoint.aliases.get(str(key), key) for key in optimizer.keys}
    # verl's one group lists the frozen parameters too.
    if frozen := [name for name in job.parameters if name not in listed]:
        first, *rest = optimizer.param_groups
        groups = [{**first, "params": [*first["params"], *frozen]}, *rest]
        checkpoint = evolve(checkpoint, optimizer=evolve(optimizer, param_groups=groups))
    by_unit = [name for names in positions.units(job.parameters).values() for name in names]
    checkpoint = kit.regroup(checkpoint, [by_unit if variant == UNITS else job.parameters])
    details = {**checkpoint.envelope.details, DETAILS_KEY: job}
    # The order of the state dict is what names the optimizer when it is read again.
    ordered = {name: model[name] for name in job.parameters} | dict(model)
    return evolve(checkpoint, model=ordered, envelope=evolve(checkpoint.envelope, details=details))


def _weights_alone(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out the extra state, beside which a reader would miss the optimizer's files."""
    message = "There is no optimizer, so the job needs checkpoint.load_contents=[model]."
    notes = [Note("info", message)]
    if lost := [
        key for key in kit.with_rank_state(dict(checkpoint.extra), checkpoint, 0) if key != "step"
    ]:
        notes.append(Note("dropped", f"Without an optimizer, verl gets no {kit.some(lost)}."))
    return evolve(checkpoint, extra={}, rank_state=()).with_notes(*notes)


def _job(checkpoint: Checkpoint, target: Target, variant: str) -> tuple[Checkpoint, Positions]:
    known: Positions | None = checkpoint.envelope.details.get(DETAILS_KEY)
    order: Sequence[str] | None = target.options.param_order
    is_adapter = positions.is_adapter(checkpoint.model)
    if known and known.with_base and (known.variant == UNITS) != (variant == UNITS):
        known = None  # the base has other positions in units than alone
    if order is None and known and checkpoint.model.keys() >= set(known.parameters):
        return checkpoint, evolve(known, variant=variant)
    if order is None and is_adapter:
        raise kit.OptionError(
            "verl's optimizer has positions for the frozen base too, which an adapter does not "
            "show. Give -w param_order=FILE, a JSON list of the PeftModel's named_parameters()."
        )
    if order is None:
        model = kit.running_model(checkpoint, target=target)
        if not model.parameters:
            raise kit.OptionError(
                f"verl pairs the optimizer's state with the parameters by position, and their "
                f"order is not known: {model.doubt}. Give -w assets=DIR with the model's config, "
                "or -w param_order=FILE, a JSON list of its named_parameters()."
            )
        return model.checkpoint, Positions(variant, model.parameters)
    held = [name for name in order if name in checkpoint.model]
    if not is_adapter:
        if lacking := [name for name in order if name not in checkpoint.model]:
            raise kit.OptionError(f"param_order has {kit.some(lacking)}, and the model does not.")
        return checkpoint, Positions(variant, held)
    first_members = [names[0] for names in positions.units(order).values()]
    return checkpoint, Positions(variant, held, first_members if variant == UNITS else order)


def is_from_ranks(checkpoint: Checkpoint) -> bool:
    return "per-rank" in checkpoint.envelope.details


def _without_foreign_rng(checkpoint: Checkpoint) -> Checkpoint:
    """verl restores whatever is called `rng`, and fails on another trainer's."""
    rng = kit.with_rank_state(dict(checkpoint.extra), checkpoint, 0).get("rng")
    if rng is None or (isinstance(rng, dict) and rng.keys() >= _GENERATORS):
        return checkpoint
    states = (checkpoint.extra, *checkpoint.rank_state)
    extra, *ranks = ({k: v for k, v in state.items() if k != "rng"} for state in states)
    note = Note("dropped", "The entry rng is not verl's, so the job draws its own random states.")
    return evolve(checkpoint, extra=extra, rank_state=ranks if any(ranks) else ()).with_notes(note)


def as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """The state as the rank files have it, which is not how they read back."""
    job, optimizer = checkpoint.envelope.details.get(DETAILS_KEY), checkpoint.optimizer
    if optimizer and job and job.with_base:
        if job.variant == ORIG_PARAMS:
            raise kit.UnsupportedError(
                "Under use_orig_params, an adapter's slices depend on the base, which is not here."
            )
        groups = [{**optimizer.param_groups[0], "params": list(job.with_base)}]
        optimizer = evolve(optimizer, param_groups=groups)
        if job.variant == UNITS:  # each factor is a unit of its own
            optimizer = positions.map_slots(optimizer, lambda slot: Flat.of(slot.flatten()))
    asked = {SCHEDULER: None} if optimizer else {}  # verl needs the entry, and takes None
    return evolve(checkpoint, extra={**asked, **checkpoint.extra}, optimizer=optimizer)


def write_options(checkpoint: Checkpoint, target: Target, variant: str) -> dict[str, Any]:
    """The options of the `dtensor` writer that describe the job."""
    options: dict[str, Any] = {}
    if not (target.keeps_layout and is_from_ranks(checkpoint)):
        options["mesh_dim_names"] = [_MESH_NAMES[axis] for axis in target.layout.axes or ["dp"]]
    if not is_from_ranks(checkpoint):
        options["form"] = "portable"
    job, optimizer = checkpoint.envelope.details.get(DETAILS_KEY), checkpoint.optimizer
    if variant != FSDP2 and target.layout.size("dp") == 1:
        options["buffers"] = ["*"]  # on one rank, FSDP1 does not shard
    if variant != FSDP2 and optimizer and job and not job.with_base:
        options["schema"] = positions.schema_of(checkpoint.model, job.parameters)
        options["use_orig_params"] = variant == ORIG_PARAMS
    return options
