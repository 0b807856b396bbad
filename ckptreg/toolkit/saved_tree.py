"""The options of the formats that store a job's nested dict, and how they are applied."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint, Envelope, Flat, Optimizer, trees
from ckptreg.checkpoint.key_order import order_is_evidence
from ckptreg.checkpoint.one_optimizer import with_one_optimizer
from ckptreg.checkpoint.packing import saved_optimizers
from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.contract import Target
from ckptreg.errors import OptionError
from ckptreg.notes import Note
from ckptreg.options import option
from ckptreg.reading.rules import read
from ckptreg.storage.location import Location
from ckptreg.storage.urls import public
from ckptreg.tensor import Shape, Tensor


def load_param_names(given: Any) -> tuple[str, ...]:
    """The names for an optimizer's positions, from a list, a JSON file of one, or a checkpoint."""
    names = given
    if isinstance(given, str | os.PathLike) and public(os.fspath(given)).lower().endswith(".json"):
        names = Location.of(given).read_json()
    elif isinstance(given, str | os.PathLike | Checkpoint):
        return _names_in(read(given))
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise OptionError(
            f"param_names must be a list of names, and {public(str(given)):.100} is not."
        )
    if isinstance(names, _CheckpointNames):
        return names
    return tuple(map(unwrapped(names).__getitem__, names))


class _CheckpointNames(tuple[str, ...]):
    """Names in another checkpoint's order, with its shapes and groups to check that order by."""

    shapes: Mapping[str, Shape]
    group_sizes: list[int] | None
    """None if the order is that of a model's keys, which says nothing of groups."""


def _names_in(other: Checkpoint) -> _CheckpointNames:
    if other.optimizer and not other.optimizer.is_positional:
        names = _CheckpointNames(map(str, other.optimizer.keys))
        names.group_sizes = _group_sizes(other.optimizer)
    elif order_is_evidence(other):
        names = _CheckpointNames(name for name in other.model if name not in other.aliases)
        names.group_sizes = None
    else:
        raise OptionError(
            f"The names in {other.origin.path if other.origin else 'that checkpoint'} are sorted, "
            "as safetensors files are, so they do not tell the order of the model's parameters. "
            "Give a JSON list of the names, in the order of the optimizer's groups."
        )
    names.shapes = {name: tensor.shape for name, tensor in other.model.items()}
    return names


def _group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups if group["params"]]


@frozen(kw_only=True)
class TreeReadOptions:
    """The read options of a format that stores a job's nested state dict."""

    model_key: str | None = option(
        None, "Where the model is in the saved tree, such as app.model. Found if not given."
    )
    optimizer_key: str | None = option(None, "Where the optimizer is. Found if not given.")
    param_names: Sequence[str] | None = option(
        None,
        "Names for an optimizer keyed by position: a JSON list, or a checkpoint that has them.",
        load_param_names,
    )


@frozen(kw_only=True)
class TreeWriteOptions:
    """The write options of a format that stores a job's nested state dict."""

    model_key: str | None = option(
        None, "Where to put the model; empty is the top level. By default, where the source had it."
    )
    optimizer_key: str | None = option(None, "Where to put the optimizer.")
    wrappers: Literal["keep", "strip"] | None = option(
        None, "Name segments such as _orig_mod. By default they are kept only within one format."
    )
    optimizer_by: Literal["names", "positions"] | None = option(
        None, "How the optimizer refers to parameters. By default, as in the source."
    )
    flatten_optimizer: bool | None = option(
        None, "Use torch's flattened optimizer form. By default, as in the source."
    )


def checkpoint_from_tree(tree: Any, options: TreeReadOptions) -> Checkpoint:
    """Find the model, the optimizer and the rest in a saved tree."""
    for _ in trees.walk(tree):
        pass  # refuses a tree that is too deep or too large before anything recurses into it
    checkpoint = Checkpoint.from_tree(tree, options.model_key, options.optimizer_key)
    return with_param_names(checkpoint, options.param_names)


def with_param_names(checkpoint: Checkpoint, names: Sequence[str] | None) -> Checkpoint:
    """Name a positional optimizer's parameters. The optimizer is then written with names."""
    optimizer = checkpoint.optimizer
    if names is None or (optimizer and list(names) == optimizer.keys):
        return checkpoint
    if not (optimizer and optimizer.is_positional):
        why = "the optimizer has names of its own" if optimizer else "no optimizer was read"
        return checkpoint.with_notes(Note("warning", f"param_names is not used: {why}."))
    first = saved_optimizers(optimizer, checkpoint.envelope)[0][1]
    if len(names) == len(first.keys) < len(optimizer.keys):  # they name only the first of several
        checkpoint, optimizer = with_one_optimizer(checkpoint, 0), first
    if isinstance(names, _CheckpointNames):
        _require_same_order(optimizer, names)
    elif _looks_sorted(names, checkpoint):
        doubt = "param_names is in alphabetical order, which is rarely the order of an optimizer."
        checkpoint = checkpoint.with_notes(Note("warning", doubt))
    return evolve(
        checkpoint,
        optimizer=optimizer.named(names, checkpoint.model),
        envelope=evolve(checkpoint.envelope, named_by_option=True),
    )


def _looks_sorted(names: Sequence[str], checkpoint: Checkpoint) -> bool:
    """Whether the list is sorted against the model's order or, with no model, beyond chance."""
    listed = set(names)
    own = [name for name in checkpoint.model if name in listed]
    return list(names) == sorted(names) and (own != list(names) if own else len(names) > 3)


def _require_same_order(optimizer: Optimizer, names: _CheckpointNames) -> None:
    sizes = _group_sizes(optimizer)
    if names.group_sizes is None and len(sizes) > 1:
        raise OptionError(
            "The optimizer has several groups, so a model's keys do not tell its order. "
            "Give param_names as a JSON list, or as a checkpoint with a named optimizer."
        )
    if names.group_sizes not in (None, sizes) and sum(sizes) == len(names):
        raise OptionError(
            f"The optimizer's groups have {sizes} parameters, and those of param_names have "
            f"{names.group_sizes}, so the order is another. Give param_names as a JSON list."
        )
    # The optimizer may have been saved without its model, so the other checkpoint's shapes serve.
    shaped = {name: Tensor.zeros("uint8", shape) for name, shape in names.shapes.items()}
    slots = (value for state in optimizer.state.values() for value in state.values())
    is_flat = any(isinstance(value, Tensor) and Flat.find(value) for value in slots)
    optimizer.named(names, shaped if shaped.keys() >= set(names) and not is_flat else {})


def tree_from_checkpoint(
    checkpoint: Checkpoint, target: Target, default_keys: tuple[str, str] = ("model", "optimizer")
) -> tuple[dict[Any, Any], list[Note]]:
    """The tree to save, given `TreeWriteOptions`, and notes on what that form loses.

    `default_keys` place the model and the optimizer where the source had no tree of its own.
    """
    options: TreeWriteOptions = target.options
    wanted, optimizer, notes = _wanted(checkpoint.envelope, options), checkpoint.optimizer, []
    if optimizer and optimizer.is_positional and options.optimizer_by == "names":
        raise OptionError("The optimizer has only positions. Name them with -r param_names=FILE.")
    if optimizer and wanted.flat_optimizer and not checkpoint.envelope.flat_optimizer:
        message = "A flattened optimizer keeps each parameter's settings, not groups."
        notes.append(Note("info", message))
        if not all(group["params"] for group in optimizer.param_groups):
            notes.append(Note("dropped", "A flattened optimizer cannot hold an empty group."))
    keep_wrappers = options.wrappers == "keep" if options.wrappers else target.same_format
    return evolve(checkpoint, envelope=wanted).to_tree(keep_wrappers, default_keys), notes


def _wanted(saved: Envelope, options: TreeWriteOptions) -> Envelope:
    changes: dict[str, Any] = {}
    if options.model_key is not None:
        changes["model_path"] = _path(options.model_key)
    if options.optimizer_key is not None:
        path, first = _path(options.optimizer_key), saved.optimizers and saved.optimizers[0][0]
        if not (path and first and first[: len(path)] == path):  # several stay in their container
            changes["optimizer_path"] = path
    if saved.optimizers and options.flatten_optimizer and not saved.flat_optimizer:
        changes["optimizers"] = ()
        changes["optimizer_path"] = _path(options.optimizer_key or "optimizer")
    if options.optimizer_by is not None:
        changes["integer_keys"] = options.optimizer_by == "positions"
        changes["flat_optimizer"] = saved.flat_optimizer and not changes["integer_keys"]
    if options.flatten_optimizer is not None:
        changes["flat_optimizer"] = options.flatten_optimizer
    if options.flatten_optimizer and options.optimizer_by == "positions":
        raise OptionError("A flattened optimizer is keyed by names, not positions.")
    return evolve(saved, **changes)


def _path(key: str) -> trees.Path:
    """The path of a dotted key. A later number is a list index, as in `optimizer_states.0`."""
    parts = key.split(".") if key else []
    return (*parts[:1], *(int(part) if part.isdecimal() else part for part in parts[1:]))
