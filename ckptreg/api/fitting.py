"""Fitting a checkpoint to what a format can hold. Whatever goes is named in a note."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from ckptreg.contract import Writer
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.state import trees
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.flat import Flat
from ckptreg.state.layout import Layout
from ckptreg.state.notes import Note
from ckptreg.state.pruning import pruned


def fitted(checkpoint: Checkpoint, writer: Writer, layout: Layout) -> Checkpoint:
    can, name, world_size = writer.abilities, writer.name, layout.world_size
    _require_names(checkpoint, writer, layout)
    notes = []

    def drop(what: str, **emptied: Any) -> Checkpoint:
        notes.append(Note("dropped", f"{name} cannot hold {what}."))
        return pruned(checkpoint, **emptied)

    if checkpoint.optimizer and not can.optimizer:
        checkpoint = drop("the optimizer state", optimizer=None)
    if (checkpoint.extra or checkpoint.module_state) and not can.extra:
        keys = some([*checkpoint.extra, *checkpoint.module_state], 10)
        checkpoint = drop(f"the extra state: {keys}", extra={}, module_state={})

    if ranks := checkpoint.rank_state:
        state = f"the state of each rank ({some(_leaves(ranks[0]))})"
        if not (can.rank_state or can.extra):
            checkpoint = drop(state, rank_state=())
        elif not can.rank_state:
            extra = trees.merged(checkpoint.extra, ranks[0])
            checkpoint = drop(f"{state}: only rank 0's is kept", extra=extra, rank_state=())
        elif len(ranks) != world_size:
            message = (
                f"The world size goes from {len(ranks)} to {world_size}, so {state} is rank 0's."
            )
            notes.append(Note("warning", message))
            checkpoint = evolve(checkpoint, rank_state=[ranks[0]] * world_size)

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


def _leaves(state: Mapping[Any, Any], path: trees.Path = ()) -> Iterator[str]:
    for key, value in state.items():
        if isinstance(value, dict) and value and not path:
            yield from _leaves(value, (key,))
        else:
            yield trees.dotted((*path, key))
