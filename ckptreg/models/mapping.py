"""Applying an architecture's tables: from one convention, through the plain weights, to another."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Comparison, trees
from ckptreg.checkpoint.parameter_state import ParameterState, changed, put_together, take_apart
from ckptreg.checkpoint.renaming import rename_parameters
from ckptreg.errors import CkptregError, OptionError, UnsupportedError, some
from ckptreg.models.architecture import HF, Architecture
from ckptreg.models.config import Config
from ckptreg.models.offsets import rounding_check, shifted
from ckptreg.models.shapes import measured
from ckptreg.models.tables import Numbers, Row, Table
from ckptreg.notes import Note
from ckptreg.tensor import Tensor


def mapped(checkpoint: Checkpoint, family: Architecture, source: str, target: str) -> Checkpoint:
    """The checkpoint in the `target` convention. A tensor that both store alike is only renamed."""
    config = measured(family, family.config(checkpoint), checkpoint.model, source)
    table, buffers = family.tables[target], list(filter(family.find_buffer, checkpoint.model))
    kept = _without_copies(
        rename_parameters(checkpoint, dict.fromkeys(buffers)), family, source, target
    )
    weights = take_apart(kept)
    found = {name: family.tables[source].find(name) for name in weights}
    strays = [name for name, row in found.items() if not row]
    # Between transformers' own forms, a head of another kind keeps its name.
    is_hf = source.startswith(HF) and target.startswith(HF)
    _require_rows(
        [name for name in strays if not is_hf or re.search(r"\.\d+\.", name)], family, source
    )

    result, parts, unplaced = {name: weights[name] for name in strays}, {}, []
    wanted: dict[str, tuple[Row, Numbers]] = {}
    for name, (row, numbers) in ((name, each) for name, each in found.items() if each):
        if row.after_layers:
            numbers = {**numbers, "layer": numbers["layer"] + config.count(family.counts["layer"])}
        homes = [_home(table, weight, numbers, family, config) for weight in row.weights]
        if not all(homes):
            unplaced.append(name)
        elif homes[0] and homes[0][0].stores_as(row):
            result[homes[0][0].name.format_map(homes[0][1])] = weights[name]
        else:
            for at, products in _taken_apart(
                shifted(weights[name], row.offset), row, numbers, config
            ):
                parts.update(products)
                for home, own in filter(None, homes):
                    wanted[home.name.format_map({**own, **at})] = home, {**numbers, **at}
    _require_rows(unplaced, family, target)
    result |= {
        name: shifted(_put_together(name, row, numbers, parts, family, config), -row.offset)
        for name, (row, numbers) in wanted.items()
    }

    ordered = {name: result[name] for name in sorted(result, key=table.position)}
    checks = [each for name in wanted for each in rounding_check(name, result[name].tensor)]
    converted = evolve(
        put_together(kept, ordered),
        config=config,
        convention=target,
        comparisons=(*kept.comparisons, *checks),
    )
    converted = _with_copies(converted, family, source, target)
    return converted.with_notes(*_notes(checkpoint, buffers, ordered))


def _home(
    table: Table, weight: str, numbers: Numbers, family: Architecture, config: Config
) -> tuple[Row, Numbers] | None:
    """The row in which a table stores a weight, and the numbers in that tensor's name."""
    count = config.known(family.counts.get("layer"))
    if table.after_layers and count and numbers.get("layer", 0) >= count:
        row, numbers = (
            table.after_layers.get(weight),
            {**numbers, "layer": numbers["layer"] - count},
        )
    else:
        row = table.by_weight.get(weight)
    return (row, numbers) if row else None


def _copies(family: Architecture, convention: str, other: str) -> dict[str, str]:
    """Each copy that `convention` has and `other` lacks, with its original, as patterns."""
    ours, theirs = family.tables[convention].by_weight, family.tables[other].by_weight
    copies = (w for w in family.weights if w.name in ours and w.name not in theirs)
    return {ours[w.name].name: ours[w.copy_of].name for w in copies if w.copy_of}


def _without_copies(
    checkpoint: Checkpoint, family: Architecture, source: str, target: str
) -> Checkpoint:
    """Leave out the repeated weights that the target has once. The engine compares them."""
    model, patterns = checkpoint.model, _copies(family, source, target)
    found = ((name, family.tables[source].find(name)) for name in (model if patterns else ()))
    copies = {k: patterns[m[0].name] for k, m in found if m and patterns.get(m[0].name) in model}
    checks = [
        Comparison(
            model[k], model[first], f"{k} differs from {first}, and {target} has them as one", True
        )
        for k, first in copies.items()
    ]
    smaller = rename_parameters(checkpoint, dict.fromkeys(copies))
    return evolve(smaller, comparisons=(*checkpoint.comparisons, *checks)) if copies else checkpoint


def _with_copies(
    checkpoint: Checkpoint, family: Architecture, source: str, target: str
) -> Checkpoint:
    """Give each prediction layer the repeated weights that the source has once, as ties."""
    model, aliases, table = dict(checkpoint.model), dict(checkpoint.aliases), family.tables[target]
    for pattern, first in _copies(family, target, source).items():
        layers = {found[1].get("layer", 0) for found in map(table.find, checkpoint.model) if found}
        first = first if first in model else next(iter(model))  # a tied head is the embedding
        for layer in sorted(n for n in layers if n >= checkpoint.config["num_hidden_layers"]):
            name = pattern.format(layer=layer)
            model[name], aliases[name] = model[first], aliases.get(first, first)
    return evolve(checkpoint, model=model, aliases=aliases)


def differ_in_names_alone(
    checkpoint: Checkpoint, family: Architecture, source: str, target: str
) -> bool:
    """Whether no tensor changes, so that no setting need be known."""
    twins, rows = (
        family.tables[target].by_weight,
        set(family.tables[source].rows_of(checkpoint.model)),
    )
    return all((twin := twins.get(row.weights[0])) and twin.stores_as(row) for row in rows)


def _require_rows(names: Sequence[str], family: Architecture, convention: str) -> None:
    if names:
        raise UnsupportedError(
            f"The {convention} convention of {family.name} has no place for {some(names, 10)}. "
            "If the model uses them, it is another architecture, and without them it would give "
            "wrong outputs. To keep every tensor under its present name, write --to dcp or "
            "safetensors."
        )


def _taken_apart(
    weight: ParameterState, row: Row, numbers: Numbers, config: Config
) -> Iterator[tuple[Numbers, dict[str, ParameterState]]]:
    """Yield each index on the tensor's stacked dims, with the plain weights that lie there."""

    def change(tensors: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = []
        before = [slice(None)] * row.stacked_dims.start
        for index in indices:
            parts: Sequence[Tensor] = [tensors[0][*before, *index] if index else tensors[0]]
            for operation in row.operations:
                parts = operation.to_hf(parts, config)
            results += parts
        return results

    with _shape_errors(weight.sources):
        indices = list(product(*map(range, weight.tensor.shape[row.stacked_dims])))
        results = iter([weight] if row.only_renames else changed([weight], change))
    for index in indices:
        at = dict(zip(row.stacked, index, strict=True))
        yield at, {name.format_map({**numbers, **at}): next(results) for name in row.weights}


def _put_together(
    name: str,
    row: Row,
    numbers: Numbers,
    weights: Mapping[str, ParameterState],
    family: Architecture,
    config: Config,
) -> ParameterState:
    counts = [config.count(family.counts[key]) for key in row.stacked]
    indices = product(*(range(min(count, len(weights) + 1)) for count in counts))
    ats = [{**numbers, **dict(zip(row.stacked, index, strict=True))} for index in indices]
    needed = {weight.format_map(at): (weight, at) for at in ats for weight in row.weights}
    if missing := [each for part, each in needed.items() if part not in weights]:
        lacking = some(dict.fromkeys(_shown(family, weight, at) for weight, at in missing))
        raise UnsupportedError(f"{name} cannot be filled: the model lacks {lacking}.")
    parts = [weights[part] for part in needed]
    if row.only_renames:
        return parts[0]
    with _shape_errors([source for part in parts for source in part.sources]):
        return changed(parts, partial(_joined, row, counts, config))[0]


def _shown(family: Architecture, weight: str, numbers: Numbers) -> str:
    """A weight's name in transformers, with its index where that tensor is a stack."""
    row = family.tables[HF].by_weight[weight]
    where = "".join(f"{key} {numbers[key]} of " for key in row.stacked)
    return where + row.name.format_map(numbers)


def _joined(row: Row, counts: list[int], config: Config, tensors: Sequence[Tensor]) -> list[Tensor]:
    if len(dtypes := {tensor.dtype.name for tensor in tensors}) > 1:
        raise ValueError(f"they become one tensor, and are of {some(sorted(dtypes))}")
    slices: list[Tensor] = []
    for start in range(0, len(tensors), len(row.weights)):
        parts = tensors[start : start + len(row.weights)]
        for operation in reversed(row.operations):
            parts = operation.from_hf(parts, config)
        slices += parts
    if not counts:
        return slices
    stack = Tensor.concat([part.reshape((1, *part.shape)) for part in slices])
    stack = stack.reshape((*counts, *slices[0].shape))
    if start := row.stacked_dims.start:
        own = range(len(counts), stack.ndim)
        stack = stack.permute([*own[:start], *range(len(counts)), *own[start:]])
    return [stack]


@contextmanager
def _shape_errors(names: Sequence[str]) -> Iterator[None]:
    """Report an operation's failure as a conflict between the settings and these weights."""
    try:
        yield
    except CkptregError:
        raise
    except (ValueError, IndexError) as error:
        raise OptionError(
            f"The model's settings do not fit {some(dict.fromkeys(names))}: {error}."
        ) from error


def _notes(
    checkpoint: Checkpoint, buffers: list[str], result: Mapping[str, ParameterState]
) -> Iterator[Note]:
    if buffers:
        yield Note("info", f"Dropped, as the model computes them: {some(buffers)}.")
    kept: dict[tuple[str, ...], int] = {}
    for weight in result.values():
        kept[weight.sources] = kept.get(weight.sources, 0) + weight.tensor.numel
    if cut := [k[0] for k, n in kept.items() if n < sum(checkpoint.model[s].numel for s in k)]:
        yield Note("dropped", f"The rows that pad {some(cut)} are cut off.")
    renamed = checkpoint.model.keys() - result.keys()
    if stale := [
        trees.dotted(path)
        for path, node in trees.walk(dict(checkpoint.extra))
        if isinstance(node, dict) and not renamed.isdisjoint(node)
    ]:
        yield Note("info", f"The extra state {some(stale)} stays in the old convention.")
