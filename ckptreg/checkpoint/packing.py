"""Packing a checkpoint's parts into the nested dict that a training job saves."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from attrs import Factory, evolve, frozen

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.foreign import Foreign
from ckptreg.checkpoint.optimizer import Optimizer
from ckptreg.checkpoint.several import Member, unchained
from ckptreg.checkpoint.wrappers import moved_versions
from ckptreg.errors import OptionError

MODEL_KEYS = ("model", "model_state_dict", "state_dict", "module", "model_state")
"""The keys under which jobs save their model, in the order that a reader prefers them."""


@frozen(kw_only=True)
class Envelope:
    """How the saving job arranged its state, so that a writer can arrange it the same way."""

    model_path: trees.Path | None = None
    """Where the model sat in the saved tree: () is the top level, and None is unknown."""
    optimizer_path: trees.Path | None = None
    optimizers: Sequence[Member] = ()
    """The optimizers that were joined into one, if there were several. The first has that path."""
    key_order: tuple[Any, ...] = ()
    """The keys of the top level."""
    model_names: Mapping[str, str] = Factory(dict)
    """Each model key, in order, and its name with wrapper segments."""
    optimizer_names: Mapping[str, str] = Factory(dict)
    model_attributes: Mapping[str, Any] | None = None
    """The attributes (`_metadata`) of the model's `OrderedDict`. None if it was a plain dict."""
    module: Foreign | None = None
    """The pickled `nn.Module` whose state dict the model is."""
    saved_as: str | None = None
    """`tensor`, `list` or `tuple`, if that was saved in place of a dict."""
    integer_keys: bool = False
    """Whether the optimizer's named state is saved by position."""
    named_by_option: bool = False
    """Whether the optimizer was saved by position, and a reader's option gave the names."""
    lists_param_names: bool = False
    flat_optimizer: bool = False
    step_in_groups: bool = False
    decoupled_weight_decay: bool | None = None
    """What the job's config says of an Adam whose groups do not record it."""
    details: Mapping[str, Any] = Factory(dict)
    """What a format remembers for its own writer, under the format's name."""
    form_options: Mapping[str, Any] = Factory(dict)
    """The options that the writer needs to reproduce this form. `--like` passes them."""
    merged_options: Mapping[str, Any] = Factory(dict)
    """The read options that give the whole model, where an adapter was read from beside it.
    A conversion to a format that holds only weights reads that model instead."""


def pack(
    entries: Mapping[str, Any],
    optimizer: Optimizer | None,
    extra: Mapping[Any, Any],
    envelope: Envelope,
    has_rank_state: bool,
    keep_wrappers: bool,
    default_keys: tuple[str, str],
) -> dict[Any, Any]:
    """The tree that `envelope` describes. `entries` are those of the model's state dict."""
    saved_names = envelope.model_names if keep_wrappers else {}
    model = _model_dict(envelope, {saved_names.get(k, k): v for k, v in entries.items()})

    tree, path = dict(extra), envelope.model_path
    if path is None and (tree or optimizer or has_rank_state):
        path = default_keys[:1]
        for key in takewhile(lambda key: key != default_keys[0], MODEL_KEYS):
            if model and isinstance(tree.get(key), dict) and any(trees.tensors(tree[key])):
                raise OptionError(
                    f"The extra state has {key!r}, which a reader would take for the model. "
                    f"-w model_key=KEY keeps both, and --exclude extra/{key} loses that entry."
                )
    if path and (model or envelope.model_path):
        tree = trees.inserted(tree, path, model)
    elif model:
        for key in model.keys() & tree.keys():
            raise OptionError(
                f"{key!r} is in both the model and the extra state. Give a model_key."
            )
        tree = trees.like(model, {**model, **tree})

    for place, own, form in saved_optimizers(optimizer, envelope) if optimizer else ():
        saved = pack_optimizer(own, form, keep_wrappers)
        if place == () and not tree:
            return saved
        tree = trees.inserted(tree, place or default_keys[1:], saved)
    if tree.keys() == set(envelope.key_order) and len(tree) > len(model) * (not path):
        tree = trees.like(tree, ((key, tree[key]) for key in envelope.key_order))
    return tree


def saved_optimizers(
    optimizer: Optimizer, envelope: Envelope
) -> list[tuple[trees.Path | None, Optimizer, Envelope]]:
    """Each optimizer to save, with its place and form. Several that are moved become one."""
    members = envelope.optimizers
    is_in_place = members and members[0][0] == envelope.optimizer_path
    if not is_in_place or sum(count for _, count, _ in members) != len(optimizer.param_groups):
        return [(envelope.optimizer_path, optimizer, envelope)]
    return [
        (path, own, evolve(envelope, step_in_groups=envelope.step_in_groups and counts_steps))
        for (path, _, counts_steps), own in zip(members, unchained(optimizer, members), strict=True)
    ]


def _model_dict(envelope: Envelope, entries: dict[str, Any]) -> dict[str, Any]:
    if (attributes := envelope.model_attributes) is None:
        return entries
    if entries.keys().isdisjoint(envelope.model_names.values()):  # the wrappers are stripped
        attributes = moved_versions(attributes, {v: k for k, v in envelope.model_names.items()})
    ordered = OrderedDict(entries)
    vars(ordered).update(attributes)
    return ordered


def pack_optimizer(optimizer: Optimizer, envelope: Envelope, wrapped: bool) -> dict[str, Any]:
    if envelope.step_in_groups:
        optimizer = optimizer.with_step_in_groups()
    if wrapped:
        optimizer = optimizer.rekeyed(lambda key: envelope.optimizer_names.get(key, key))
    if envelope.lists_param_names and not optimizer.is_positional:
        groups = [{**group, "param_names": group["params"]} for group in optimizer.param_groups]
        optimizer = evolve(optimizer, param_groups=groups)
    if envelope.flat_optimizer:
        return optimizer.to_flat_tree()
    return (optimizer.numbered() if envelope.integer_keys else optimizer).to_tree()
