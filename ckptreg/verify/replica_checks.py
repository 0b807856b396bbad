"""Comparisons of copies that should be equal: tied weights, and replicas on several ranks."""

from collections.abc import Iterator

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Comparison
from ckptreg.engine.settings import Settings
from ckptreg.notes import Note
from ckptreg.tensor import replicas


def with_ties_settled(checkpoint: Checkpoint, settings: Settings, compare: bool) -> Checkpoint:
    """Make each tie one tensor, and untie the weights whose copies differ.

    Unless `compare` is set, no values are read, and only dtypes and shapes can differ.
    """
    untied = _unequal(tie_comparisons(checkpoint), settings, compare)
    aliases = {alias: name for alias, name in checkpoint.aliases.items() if alias not in untied}
    model = dict(checkpoint.model)
    for alias, name in aliases.items():
        model[alias] = model[name]
    notes = [Note("warning", f"{problem}. Both are kept.") for problem in untied.values()]
    return evolve(checkpoint, model=model, aliases=aliases).with_notes(*notes)


def _unequal(ties: dict[str, Comparison], settings: Settings, compare: bool) -> dict[str, str]:
    """The problem of each tie whose copies differ."""
    if not ties:
        return {}
    from ckptreg.verify.scans import Compare, differences, is_comparable  # imports NumPy

    scans = {k: Compare(t.left, t.right) for k, t in ties.items() if is_comparable(t.left, t.right)}
    unequal = differences(list(scans.items()) if compare else [], settings)
    return {k: tie.problem for k, tie in ties.items() if k in unequal or k not in scans}


def tie_comparisons(checkpoint: Checkpoint) -> dict[str, Comparison]:
    """Return a comparison for each alias that is stored apart from its first name."""
    model = checkpoint.model
    return {
        alias: Comparison(model[alias], model[name], f"{alias} is tied to {name}, but differs")
        for alias, name in checkpoint.aliases.items()
        if model[alias] != model[name]
    }


def replica_comparisons(checkpoint: Checkpoint) -> Iterator[Comparison]:
    return (comparison for _, comparison in labelled_replicas(checkpoint))


def labelled_replicas(checkpoint: Checkpoint) -> Iterator[tuple[str, Comparison]]:
    """Yield a comparison for each further copy of a shard, with the label of its tensor."""
    seen: set[int] = set()
    for label, tensor in checkpoint.tensors():
        for kept, copy in replicas(tensor, seen):
            problem = f"The replicas of {label} disagree, and rank {kept.rank}'s is kept"
            if kept.data != copy.data:
                yield label, Comparison(kept.data, copy.data, problem)
