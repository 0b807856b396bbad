"""Finding another copy of the weights, such as a moving average, and the names of its tensors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from ckptreg.checkpoint import Checkpoint, modules, trees
from ckptreg.checkpoint.key_order import order_is_evidence
from ckptreg.checkpoint.wrappers import unwrapped
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.tensor import Shape, Tensor

Weights = Mapping[str, Tensor]
Readings = dict[str, Callable[[], Weights]]
"""For each key, what names its tensors. Only the chosen one is called, and it may refuse."""

_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|EMA|shadow_params")
# ema-pytorch, torch_ema and diffusers keep the live weights beside their average.
_LIVE = re.compile(r"online_model|collected_params|temp_stored_params")
_TORCHTITAN = re.compile(r"(.+?)\.state\.(.+)\.ema_params(\.[^.]+)", re.S)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def find_copy(checkpoint: Checkpoint, which: str) -> tuple[str, Weights]:
    """The key that `which` stands for, and the tensors under it, by the model's names."""
    extra = _extra_tensors(checkpoint, which)
    named = _named(extra, checkpoint.model)
    readings: Readings = {key: partial(dict, copy) for key, copy in named.items()}
    readings |= _torchtitan(extra, checkpoint.model)
    if not _chosen(readings, which):
        everything = {**extra, **checkpoint.model}
        readings |= _listed(everything, checkpoint, which) | _scoped(everything, checkpoint, which)
    keys = _chosen(readings, which)
    if len(keys) > 1:
        raise OptionError(f"There are several such weights. Give --weights one of: {some(keys)}.")
    if keys:
        return keys[0], readings[keys[0]]()
    # ultralytics saves only the average, which is then read as the model.
    if checkpoint.model and _is_meant(
        own := trees.dotted(checkpoint.envelope.model_path or ()), which
    ):
        return own, checkpoint.model
    others = f"Copies of the model are under: {some(readings)}." if readings else ""
    raise OptionError(
        f"--weights {which} finds nothing. "
        + (others or "The extra state has no tensors under the model's names.")
    )


def _is_meant(key: str, which: str) -> bool:
    if which == "ema":
        return bool(_EMA.search(key)) and not _LIVE.search(key)
    return f"{key}.".startswith(f"{which}.")


def _chosen(keys: Iterable[str], which: str) -> list[str]:
    meant = [key for key in keys if _is_meant(key, which)]
    return [which] if which in meant else meant


def _extra_tensors(checkpoint: Checkpoint, which: str) -> dict[str, Tensor]:
    """The extra state's tensors by dotted key. A pickled module stands for its state dict."""
    saved: dict[str, Tensor] = {}
    module: trees.Path | None = None
    for path, node in trees.walk(dict(checkpoint.extra)):
        if module and path[: len(module)] == module:
            continue
        if modules.is_module(node):
            module = path
            try:
                state = trees.tensors(modules.state_dict(node))
                saved |= {trees.dotted((*path, *key)): tensor for key, tensor in state}
            except UnsupportedError:
                if _is_meant(trees.dotted(path), which):
                    raise
        elif isinstance(node, Tensor):
            saved[trees.dotted(path)] = node
    names = unwrapped(saved)
    return {names[key]: tensor for key, tensor in saved.items()}


def _named(saved: Weights, model: Weights) -> dict[str, dict[str, Tensor]]:
    """The keys under which there are tensors with the model's names."""
    copies: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        parts = key.split(".")
        # The longest ending counts: `ema.head.bias` is `head.bias`, even if there is a `bias`.
        for at in range(1, len(parts)):
            if (name := ".".join(parts[at:])) in model:
                copies.setdefault(".".join(parts[:at]), {})[name] = tensor
                break
    return copies


def _torchtitan(saved: Weights, model: Weights) -> Readings:
    """torchtitan saves `ema.state.<name>.ema_params.<copy>`, and its key here is `ema.<copy>`."""
    copies: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        if match := _TORCHTITAN.fullmatch(key):
            copies.setdefault(match[1] + match[3], {})[match[2]] = tensor

    def checked(key: str) -> Weights:
        _refuse_strays(key, [name for name in copies[key] if name not in model])
        return copies[key]

    return {key: partial(checked, key) for key in copies}


def _refuse_strays(key: str, strays: Sequence[str]) -> None:
    if strays:
        raise OptionError(f"These weights under {key!r} are none of the model's: {some(strays)}.")


def _scoped(saved: Weights, checkpoint: Checkpoint, which: str) -> Readings:
    """Copies of one submodule, named from there on. Latent diffusion leaves out the dots too."""
    copies: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        parts = key.split(".")
        starts = (".".join(parts[:at]) for at in range(1, len(parts)))
        start = next((start for start in starts if _is_meant(start, which)), None)
        if start and not _LIVE.search(key):
            copies.setdefault(start, {})[key[len(start) + 1 :]] = tensor

    # For each spelling, the submodules in which it occurs, and the weights that it means there.
    meanings: dict[str, dict[str, dict[str, str]]] = {}
    for name in checkpoint.model:
        if not any(name.startswith(f"{key}.") for key in copies):
            parts = name.split(".")
            for at in range(len(parts)):
                for spelling in ".".join(parts[at:]), "".join(parts[at:]):
                    meant = meanings.setdefault(spelling, {}).setdefault(".".join(parts[:at]), {})
                    meant.setdefault(checkpoint.aliases.get(name, name), name)
    return {
        key: partial(_in_one_scope, key, copy, meanings)
        for key, copy in copies.items()
        if not meanings.keys().isdisjoint(copy)
    }


def _in_one_scope(
    key: str, copy: Weights, meanings: Mapping[str, Mapping[str, Mapping[str, str]]]
) -> Weights:
    # A scalar that is no weight is the average's own: its decay, or its count of updates.
    copy = {name: tensor for name, tensor in copy.items() if tensor.ndim or name in meanings}
    _refuse_strays(key, [name for name in copy if name not in meanings])
    scopes = sorted(set.intersection(*(set(meanings[name]) for name in copy)))
    if (own := re.sub(r"_ema$|(?<![^.])ema_", "", key)) in scopes:  # `model_ema` follows `model`
        scopes = [own]
    if len(scopes) != 1:
        fit = f"each of {some(map(repr, scopes))}" if scopes else "no single submodule"
        raise OptionError(f"The names under {key!r} are ambiguous: they fit {fit}.")
    weights = {}
    for spelling, tensor in copy.items():
        name, *others = meanings[spelling][scopes[0]].values()
        if others:
            raise OptionError(
                f"{key}.{spelling} is ambiguous: without dots, that is the name of each of "
                f"{some([name, *others])}."
            )
        weights[name] = tensor
    return weights


def _listed(saved: Weights, checkpoint: Checkpoint, which: str) -> Readings:
    """Lists without names, which follow `model.parameters()`, as `shadow_params` does."""
    lists: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        start, _, position = key.rpartition(".")
        if position.isdecimal() and _is_meant(start, which):
            lists.setdefault(start, {})[position] = tensor
    return {key: partial(_by_order, key, items, checkpoint) for key, items in lists.items()}


def _by_order(key: str, items: Weights, checkpoint: Checkpoint) -> Weights:
    """Name a list's tensors, if there is just one way. It may skip buffers and frozen weights."""
    tensors = [items[position] for position in sorted(items, key=lambda text: (len(text), text))]
    wanted = [tensor.shape for tensor in tensors]
    shapes = {
        name: tensor.shape
        for name, tensor in checkpoint.model.items()
        if name not in checkpoint.aliases and not name.startswith(f"{key}.")
    }
    if wanted != list(shapes.values()):  # or else it is a copy of the whole state dict
        shapes = {name: shape for name, shape in shapes.items() if not _is_buffer(name, checkpoint)}
    by_shape = {shape: name for name, shape in shapes.items()}
    distinct = len(by_shape) == len(shapes) and len(set(wanted)) == len(wanted)
    if distinct and by_shape.keys() >= set(wanted):
        return {by_shape[tensor.shape]: tensor for tensor in tensors}

    nameless = f"The {len(wanted)} tensors under {key!r} have no names"
    if not order_is_evidence(checkpoint):
        raise OptionError(f"{nameless}, and the model's keys are sorted, so their order is lost.")
    earliest = _first_fit(wanted, shapes.items())
    if len(earliest) < len(wanted):
        raise OptionError(
            f"{nameless}, and do not follow the model's parameters: number {len(earliest)}, "
            f"of shape {wanted[len(earliest)]}, has no place among them."
        )
    # Every way to fit the list lies between these two.
    latest = _first_fit(wanted[::-1], reversed(shapes.items()))[::-1]
    for at, (first, last) in enumerate(zip(earliest, latest, strict=True)):
        if first != last:
            raise OptionError(
                f"{nameless}, and their order is ambiguous: "
                f"number {at} fits both {first} and {last}."
            )
    return dict(zip(earliest, tensors, strict=True))


def _is_buffer(name: str, checkpoint: Checkpoint) -> bool:
    """Whether it is certainly a buffer: the file says so, or it is a norm's statistic."""
    role = checkpoint.roles.get(name)
    return role.kind == "buffer" if role else name.rpartition(".")[2] in _STATISTICS


def _first_fit(wanted: Sequence[Shape], shapes: Iterable[tuple[str, Shape]]) -> list[str]:
    names: list[str] = []
    for name, shape in shapes:
        if len(names) < len(wanted) and shape == wanted[len(names)]:
            names.append(name)
    return names
