"""Dropping or refusing what a format cannot hold. A note names everything that is dropped."""

from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Flat, remainders, trees
from ckptreg.checkpoint.renaming import pruned
from ckptreg.checkpoint.unread import lone_scheduler
from ckptreg.contract import Writer
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.layout import Layout
from ckptreg.notes import Note
from ckptreg.pipeline.adam_groups import with_adam_groups
from ckptreg.pipeline.rank_policy import with_rank_state_fitted
from ckptreg.pipeline.request import Request

_ACCEPT = " --drop {} accepts that loss."


def within_abilities(
    checkpoint: Checkpoint, request: Request, layout: Layout, keeps_layout: bool
) -> Checkpoint:
    writer, can, name = request.writer, request.writer.abilities, request.writer.name
    _require_names(checkpoint, writer, layout)
    notes = []

    def drop(what: str, advice: str, **emptied: Any) -> Checkpoint:
        notes.append(Note("dropped", f"{name} cannot hold {what}.{advice}"))
        return pruned(checkpoint, **emptied)

    if can.adapter:
        from ckptreg.transforms.lora.extracting import for_adapter_format

        checkpoint = for_adapter_format(checkpoint)
    if checkpoint.optimizer and not can.optimizer:
        checkpoint = drop("the optimizer state", _ACCEPT.format("optimizer"), optimizer=None)
    if can.optimizer and (lone := lone_scheduler(checkpoint)):
        message = f"The source has {lone} but no optimizer.pt or the like, so no job can resume."
        notes.append(Note("info", message))
    checkpoint = _without_stranded_remainders(checkpoint)
    # A running job that saves in one of torch's formats will load into the optimizer that it has.
    if can.adam and (not request.same_format if request.form_format else can.adam == "fused"):
        checkpoint = with_adam_groups(checkpoint, can.adam)
    if _leaves_masters(checkpoint, writer):
        message = (
            "The fp32 master weights stay in the optimizer's state, as slots. "
            "For a job with fp32 parameters, use --weights master."
        )
        notes.append(Note("info", message))
    if not keeps_layout:
        _require_slot_shapes(checkpoint, writer)
    if (checkpoint.extra or checkpoint.module_state) and not can.extra:
        keys = some([*checkpoint.extra, *checkpoint.module_state], 10)
        advice = "" if checkpoint.module_state else _ACCEPT.format("extra")
        checkpoint = drop(f"the extra state: {keys}", advice, extra={}, module_state={})

    checkpoint, changes = with_rank_state_fitted(checkpoint, writer, layout, keeps_layout)
    notes += changes

    if can.dtypes is not None:
        unfit = [
            f"{k} ({t.dtype})" for k, t in checkpoint.tensors() if t.dtype.name not in can.dtypes
        ]
        if unfit:
            raise UnsupportedError(f"{name} has no dtype for {some(unfit)}.")
    if foreign := trees.foreign_names(checkpoint.parts()):
        message = (
            f"Objects kept as they were, which weights_only=True refuses: {some(foreign, 20)}. "
            "--plain makes plain data of them."
        )
        notes.append(Note("info", message))
    earlier = (note for note in checkpoint.notes if note.unless_format != name)
    return evolve(checkpoint, notes=(*earlier, *notes))


def _without_stranded_remainders(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the remainders of non-bf16 weights. Transformer Engine takes them for masters."""
    model = checkpoint.model
    narrow = {name for name, weight in model.items() if weight.dtype.name == "bfloat16"}
    stranded = [
        key
        for key in remainders(checkpoint.optimizer)
        if (key not in narrow if key in model else model and not narrow)
    ]
    if not stranded:
        return checkpoint
    from ckptreg.transforms.weights import without_remainders  # slow to import

    return without_remainders(checkpoint, stranded)


def _leaves_masters(checkpoint: Checkpoint, writer: Writer) -> bool:
    """Whether masters go to another format, whose trainers do not look for them."""
    if not (checkpoint.optimizer and checkpoint.optimizer.masters):
        return False
    origin = checkpoint.origin
    return writer.abilities.slots != "masters" and not (origin and origin.format == writer.name)


def _require_names(checkpoint: Checkpoint, writer: Writer, layout: Layout) -> None:
    flats = {key: flat for key, tensor in checkpoint.model.items() if (flat := Flat.find(tensor))}
    sizes = {flat.parts for flat in flats.values()}
    if not flats or (writer.abilities.flat and sizes == {layout.size("tp")}):
        return
    change = f"Going from tp={max(sizes)} to tp={layout.size('tp')}"
    raise OptionError(
        f"{change if writer.abilities.flat else writer.name} needs whole, named parameters, and "
        f"these are flat: {some(flats, 3)}. {next(iter(flats.values())).remedy}"
    )


def _require_slot_shapes(checkpoint: Checkpoint, writer: Writer) -> None:
    """Refuse flat optimizer state beside named parameters: it fits only the ranks that saved it."""
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}
    flats = [flat for _, tensor in trees.tensors(dict(state)) if (flat := Flat.find(tensor))]
    if flats and not any(map(Flat.find, checkpoint.model.values())):
        raise OptionError(
            f"The optimizer's state is flat, and this {writer.name} needs its shapes. "
            f"{flats[0].remedy} --drop optimizer loses that state."
        )
