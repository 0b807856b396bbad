"""Finding the model and the optimizer in the nested dict that a training job saved."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.optimizer import Optimizer, is_flat, is_nested
from ckptreg.checkpoint.packing import MODEL_KEYS, Envelope
from ckptreg.checkpoint.several import Member, chained
from ckptreg.checkpoint.trees import Path
from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.errors import OptionError, UnsupportedError, nearest
from ckptreg.notes import Note
from ckptreg.tensor import Tensor

_BLANK = Envelope()
_form = attrgetter("integer_keys", "lists_param_names", "flat_optimizer")
_DEEPEST = 3  # `app.model`, and `optimizer_states.0` under one more key


def unpack(
    tree: Any, model_key: str | Path | None, optimizer_key: str | Path | None, notes: list[Note]
) -> tuple[dict[str, Any], Optimizer | None, dict[Any, Any], Envelope]:
    """The inverse of `pack`: the model's entries, the optimizer, the extra state and the envelope.

    The model and the optimizer are looked for unless their keys are given. `notes` is added to.
    The model's further optimizers join the first, unless a dotted key asks for one alone.
    """
    if not isinstance(tree, dict):
        raise UnsupportedError(f"Expected a state dict, but what was saved is {tree!r:.80}.")
    key_order, saved_optimizer, whole = tuple(tree), None, tree
    place = _find_optimizer(tree) if optimizer_key is None else _resolve(tree, optimizer_key)
    if place is not None:
        saved_optimizer = trees.get(tree, place)
        tree = trees.without(tree, place) if place else {}

    path = _find_model(tree, notes) if model_key is None else _resolve(tree, model_key)
    saved = {} if path is None else trees.get(tree, path)
    attributes = vars(saved) if isinstance(saved, OrderedDict) else None
    if path:
        tree = trees.without(tree, path)
    else:
        saved = {key: value for key, value in saved.items() if _belongs_to_model(key, value)}
        tree = {key: value for key, value in tree.items() if key not in saved}
    if not all(isinstance(key, str) for key in saved):
        raise OptionError(f"{trees.dotted(path or ())!r} is no model: its keys are not all names.")
    names = unwrapped(saved)
    envelope = Envelope(
        model_path=path,
        optimizer_path=place,
        key_order=key_order,
        model_names={name: key for key, name in names.items()},
        model_attributes=attributes,
    )
    optimizer = None
    if saved_optimizer is not None:
        optimizer, envelope = _unpack_optimizer(saved_optimizer, names, envelope, notes)
    if optimizer and place and not isinstance(optimizer_key, str):
        optimizer, envelope = _with_others(optimizer, envelope, whole, names)
        for removed, (other, _, _) in enumerate(envelope.optimizers[1:], 1):
            tree = trees.without(tree, _moved_up(other, envelope.optimizers[:removed]))
    return {names[key]: value for key, value in saved.items()}, optimizer, dict(tree), envelope


def _with_others(
    first: Optimizer, envelope: Envelope, tree: dict[Any, Any], model_names: Mapping[str, str]
) -> tuple[Optimizer, Envelope]:
    """Join the optimizers that have the first one's form, and other parameters of the model."""
    place, model = envelope.optimizer_path or (), set(model_names.values())
    found, forms, keys = [first], {place: envelope}, set(first.keys)
    places = [path for path, node in _dicts(tree) if _is_optimizer(node) and _is_removable(path)]
    for path in places[places.index(place) + 1 :] if place in places and _is_whole(first) else ():
        other, form = _unpack_optimizer(trees.get(tree, path), model_names, _BLANK, [])
        if first.is_positional:  # only the count can show that they are another model's
            count = sum(len(each.keys) for each in [*found, other])
            fits = path[:-1] == place[:-1] and count <= len(model)
        else:
            fits = keys.isdisjoint(other.keys) and (not model or model >= {*keys, *other.keys})
        is_alike = _form(form) == _form(envelope) and other.is_positional == first.is_positional
        if fits and is_alike and _is_whole(other) and not other.extra:
            found.append(other)
            forms[path] = form
            keys.update(other.keys)
    if len(found) == 1:
        return first, envelope
    pairs = zip(forms.items(), found, strict=True)
    return chained(found), evolve(
        envelope,
        optimizers=tuple((at, len(each.param_groups), f.step_in_groups) for (at, f), each in pairs),
        optimizer_names={k: v for form in forms.values() for k, v in form.optimizer_names.items()},
        step_in_groups=any(form.step_in_groups for form in forms.values()),
    )


def _is_whole(optimizer: Optimizer) -> bool:
    """Whether its groups list all of its parameters, and any positions count from 0."""
    listed = [key for group in optimizer.param_groups for key in group["params"]]
    return optimizer.keys == listed and (
        not optimizer.is_positional or listed == list(range(len(listed)))
    )


def _moved_up(path: Path, removed: Sequence[Member]) -> Path:
    """A path, after earlier entries of its list have been taken out."""
    if not isinstance(path[-1], int):
        return path
    return (*path[:-1], path[-1] - sum(other[:-1] == path[:-1] for other, _, _ in removed))


def _unpack_optimizer(
    saved: Any, model_names: Mapping[str, str], envelope: Envelope, notes: list[Note]
) -> tuple[Optimizer, Envelope]:
    if is_flat(saved):
        optimizer = Optimizer.from_flat_tree(saved)
        envelope = evolve(envelope, flat_optimizer=True)
        message = "The flattened optimizer records no groups: equal settings are taken for a group."
        notes.append(Note("info", message))
    else:
        optimizer = Optimizer.from_tree(saved)

    if optimizer.is_positional and (listed := _listed_names(optimizer)):
        groups = [trees.without(group, ("param_names",)) for group in optimizer.param_groups]
        optimizer = evolve(optimizer, param_groups=groups).rekeyed(listed.__getitem__)
        envelope = evolve(envelope, integer_keys=True, lists_param_names=True)

    keys = [key for key in optimizer.keys if isinstance(key, str)]
    # Alone, a few parameters that all lie in a submodule called `module` would look wrapped.
    known = {**{name: name for name in model_names.values()}, **model_names}
    names = {key: known[key] for key in keys} if known.keys() >= set(keys) else unwrapped(keys)
    if len(set(names.values())) == len(names):
        optimizer = optimizer.rekeyed(lambda key: names.get(key, key))
        envelope = evolve(envelope, optimizer_names={v: k for k, v in names.items() if k != v})

    stepped = optimizer.with_step_in_slots()
    pairs = zip(optimizer.param_groups, stepped.param_groups, strict=True)
    return stepped, evolve(envelope, step_in_groups=any(a.keys() != b.keys() for a, b in pairs))


def _listed_names(optimizer: Optimizer) -> dict[Any, str] | None:
    """The names that an optimizer built from `named_parameters()` saves beside its positions."""
    names: dict[Any, str] = {}
    for group in optimizer.param_groups:
        listed = group.get("param_names", [])
        if not isinstance(listed, list) or len(listed) != len(group["params"]):
            return None
        names.update((k, v) for k, v in zip(group["params"], listed, strict=True) if type(v) is str)
    return names if len(set(names.values())) == len(optimizer.keys) else None


def _dicts(tree: dict[Any, Any]) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """The dicts near the top, shallowest first. It does not look inside an optimizer."""
    level: list[tuple[Path, Any]] = [((), tree)]
    for _ in range(_DEEPEST + 1):
        yield from ((path, node) for path, node in level if isinstance(node, dict))
        level = [
            ((*path, key), child)
            for path, node in level
            if not _is_optimizer(node)
            for key, child in trees.children(node)
            # An integer in a path stands for a place in a list.
            if isinstance(child, dict | list) and isinstance(key, str) == isinstance(node, dict)
        ]


def _is_optimizer(node: Any) -> bool:
    return is_nested(node) or is_flat(node)


def _find_optimizer(tree: dict[Any, Any]) -> Path | None:
    found = (path for path, node in _dicts(tree) if _is_optimizer(node))
    return next((path for path in found if _is_removable(path)), None)


def _is_removable(path: Path) -> bool:
    """Whether the node can be taken out and put back. In a list, only a whole entry can."""
    return all(isinstance(key, str) for key in path[:-1])


def _belongs_to_model(key: Any, value: Any) -> bool:
    return isinstance(key, str) and (isinstance(value, Tensor) or key.endswith("_extra_state"))


def _find_model(tree: dict[Any, Any], notes: list[Note]) -> Path | None:
    sizes = {
        path: sum(tensor.nbytes for tensor in tensors)
        for path, node in _dicts(tree)
        if (tensors := [v for k, v in node.items() if type(k) is str and isinstance(v, Tensor)])
        and (not path or all(isinstance(key, str) for key in node))
        and _is_removable(path)
        and not _is_optimizer(node)
    }
    named = [path for path in sizes if path and path[-1] in MODEL_KEYS]
    dotted_top = any("." in str(key) and isinstance(tree[key], Tensor) for key in tree)
    if dotted_top and not any(len(path) == 1 for path in named):
        return ()
    if named:
        return min(named, key=lambda path: (len(path), MODEL_KEYS.index(path[-1])))
    path = max(sizes, key=sizes.__getitem__, default=None)
    if path and len(sizes) > 1:
        message = (
            f"{trees.dotted(path)!r} is taken for the model, as the largest state dict. "
            "The others are extra state; -r model_key= picks one of them."
        )
        notes.append(Note("info", message))
    return path


def _resolve(tree: dict[Any, Any], key: str | Path) -> Path:
    """The path of the dict that a dotted key names. Keys may have dots of their own."""
    paths = {trees.dotted(path): path for path, _ in _dicts(tree) if _is_removable(path)}
    wanted = key if isinstance(key, str) else trees.dotted(key)
    if wanted not in paths:
        raise OptionError(f"Nothing is saved under {wanted!r}. {nearest(wanted, paths)}")
    return paths[wanted]
