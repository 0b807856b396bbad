"""The transforms that leave things out. What is left out is never read."""

from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, get_args

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint, Transform, trees
from ckptreg.checkpoint.globs import match_globs
from ckptreg.checkpoint.quantized import without_scales
from ckptreg.checkpoint.renaming import parameter_names, pruned, rename_parameters
from ckptreg.checkpoint.unread import UnreadFiles, Waiver
from ckptreg.errors import OptionError, every, nearest, some
from ckptreg.notes import PART_OF_LABEL, Note, Part


def only(*globs: str) -> Transform:
    """Keep the model tensors whose names match, with their optimizer state."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        names = parameter_names(checkpoint)
        return _leave_out(checkpoint, names, names - match_globs(globs, names, "--only"), "--only")

    return transform


def exclude(*globs: str) -> Transform:
    """Leave out the model tensors whose names match, and extra state named as `extra/KEY/...`."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        paths = {
            "/".join(map(str, ("extra", *path))): path
            for state in (checkpoint.extra, *checkpoint.rank_state)
            for path in _paths(state)
        }
        names = parameter_names(checkpoint)
        of_extra = [glob for glob in globs if glob.startswith("extra/") and glob not in names]
        of_model = [glob for glob in globs if glob not in of_extra]
        excluded = match_globs(of_model, names, "--exclude")
        checkpoint = _leave_out(checkpoint, names, excluded, "--exclude")
        if not (labels := match_globs(of_extra, paths, "--exclude")):
            return checkpoint
        gone = {paths[label] for label in labels}
        checkpoint = pruned(
            checkpoint,
            extra=_without_paths(checkpoint.extra, gone),
            rank_state=[_without_paths(state, gone) for state in checkpoint.rank_state],
        )
        return checkpoint.with_notes(Note("info", f"Left out, as asked: {some(sorted(labels))}."))

    return transform


def drop(*parts: str) -> Transform:
    """Leave out `"optimizer"`, `"rank-state"`, or `"extra"`, of which rank state is a part."""
    parts = tuple(PART_OF_LABEL.get(part, part) for part in parts)
    for part in parts:
        if part not in get_args(Part):
            raise OptionError(f"--drop cannot be {part!r}. {nearest(part, get_args(Part))}")
    return Drop(parts)


@frozen
class Drop:
    parts: tuple[str, ...]

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        for part in dict.fromkeys(self.parts):
            checkpoint = _without_part(checkpoint, part)
        return checkpoint


def _without_part(checkpoint: Checkpoint, part: str) -> Checkpoint:
    """Leave out a part, and accept the loss of the unread files whose names suggest it."""
    ranks = [f"the state of each rank ({some(state)})" for state in checkpoint.rank_state[:1]]
    if part == "optimizer":
        was_dropped = any(n.kind == "dropped" and n.about == part for n in checkpoint.notes)
        lost = ["the optimizer state"] if checkpoint.optimizer or was_dropped else []
        checkpoint = pruned(checkpoint, optimizer=None)
    elif part == "extra":
        lost = [f"the extra state ({some(checkpoint.extra, 10)})"] if checkpoint.extra else []
        lost, checkpoint = lost + ranks, pruned(checkpoint, extra={}, rank_state=())
    else:
        lost, checkpoint = ranks, pruned(checkpoint, rank_state=())
    notes = []
    for note in checkpoint.notes:
        if isinstance(note, UnreadFiles) and note.part == part:
            lost.append(every(note.files))
        else:
            notes.append(note)
    message = f"Left out, as asked: {'; '.join(lost)}." if lost else f"No {part} was read to drop."
    return evolve(checkpoint, notes=(*notes, Waiver("info", message, part=part)))


def _leave_out(checkpoint: Checkpoint, names: Set[str], gone: Set[str], flag: str) -> Checkpoint:
    if not gone:
        return checkpoint
    if checkpoint.optimizer:
        checkpoint.optimizer.require_names(flag)
    if len(gone) == len(names):
        raise OptionError(f"{flag} would leave no tensor of the model.")
    listed = some(name for name in names if name in gone)
    message = f"Left out, as asked, {len(gone)} of the model's {len(names)} entries: {listed}."
    if bare := without_scales(checkpoint.model, gone):
        doubt = f"{flag} leaves {some(bare)} without scales. The stored codes are not the weights."
        checkpoint = checkpoint.with_notes(Note("warning", doubt))
    return rename_parameters(checkpoint, dict.fromkeys(gone)).with_notes(Note("info", message))


def _paths(state: Mapping[Any, Any], above: trees.Path = ()) -> Iterator[trees.Path]:
    for key, value in state.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from _paths(value, (*above, key))


def _without_paths(state: Any, gone: Collection[trees.Path], above: trees.Path = ()) -> Any:
    if not isinstance(state, dict):
        return state
    kept = (key for key in state if (*above, key) not in gone)
    return trees.like(state, ((k, _without_paths(state[k], gone, (*above, k))) for k in kept))
