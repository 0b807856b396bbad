"""Finding which parameter each position of an optimizer without ZeRO belongs to.

A master rounds to its weight, which proves it. An fp32 run has no masters, so its parameters are
taken in the model's order, and only where their shapes leave no choice.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from ckptreg import toolkit as kit
from ckptreg.toolkit import Tensor
from ckptreg_plugins.trainers.deepspeed import experts
from ckptreg_plugins.trainers.deepspeed.layers import TIED, Layers
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles
from ckptreg_plugins.trainers.deepspeed.options import ReadOptions
from ckptreg_plugins.trainers.deepspeed.stage0 import Saved

Weights = Mapping[str, Tensor]
Names = list[list[str]]


def with_param_shapes(
    stages: Sequence[ModelFiles],
    saved: Sequence[Sequence[Saved]],
    layers: Layers,
    options: ReadOptions,
) -> list[ModelFiles]:
    """Give each stage the `param_shapes` that ZeRO would save. `saved` has its expert ranks."""
    buffers = {name for stage in stages for name in stage.first.get("buffer_names") or ()}
    ahead: list[Weights] = [parameters(layers.entries(layer), buffers) for layer in layers.files]
    ahead, behind = [layer for layer in ahead if layer], list[Weights]()
    every = {name: weight for layer in ahead for name, weight in layer.items()}
    given, keys = options.param_names, {str(n): TIED + key for key, n in options.tied_layers}
    listed, named = iter(given or ()), []

    def in_job(name: str) -> str:
        layer, dot, rest = name.partition(".")
        return keys.get(layer, layer) + dot + rest

    for stage, ranks in zip(stages, saved, strict=True):
        if not ranks or stage.param_shapes:
            named.append(stage)
            continue
        first, weights = ranks[0], every
        if (module := stage.first["module"]) is not None:
            place = experts.Experts(experts.counts_of(module), len(ranks)).place
            weights = parameters({k: v for k, v in module.items() if not place(k)[0]}, buffers)
        names: Names | None
        if given is not None:
            names = _as_given(first, {**weights, **(module or {})}, listed)
        elif first.masters:
            names = _by_masters(first, weights)
        elif module is not None:
            names = by_shapes(first, weights)
        else:
            names = _of_next_layers(first, ahead, behind, stage is stages[-1])
        if names is None:
            raise kit.OptionError(
                f"Without ZeRO, the optimizer in {first.file} has no names, and its "
                f"{'masters' if first.masters else 'shapes'} do not show whose state it is. If no "
                "file is missing or from another run, give -r param_names=FILE."
            )
        weights = {**weights, **(module or {})}
        shapes = [{in_job(name): weights[name].shape for name in group} for group in names]
        named.append(stage.updated(param_shapes=shapes))
    if surplus := list(listed) if any(saved) and not stages[0].param_shapes else []:
        raise kit.OptionError(f"param_names has more than the optimizer: {kit.some(surplus)}.")
    return named


def parameters(entries: Mapping[str, object], buffers: set[str]) -> dict[str, Tensor]:
    """The tensors that an optimizer may have, each under its first name."""
    firsts: dict[Tensor, str] = {}
    for name, value in entries.items():
        if isinstance(value, Tensor) and value.dtype.kind == "float" and name not in buffers:
            firsts.setdefault(value, name)
    return {name: tensor for tensor, name in firsts.items()}


def _as_given(saved: Saved, weights: Weights, listed: Iterator[str]) -> Names:
    groups = []
    for index, group in enumerate(saved.groups):
        names: list[str] = []
        if saved.is_flat:
            rest = saved.masters[index][0].numel
            while rest > saved.padding and (name := next(listed, None)):
                names.append(name)
                rest -= weights[name].numel if name in weights else 0
            fits = 0 <= rest <= saved.padding
        else:
            names += islice(listed, len(group["params"]))
            fits = len(names) == len(group["params"])
        if unknown := [name for name in names if name not in weights]:
            raise kit.OptionError(
                f"param_names has names that the model lacks: {kit.some(unknown)}."
            )
        if not fits:
            raise kit.OptionError(f"param_names does not fit group {index} of {saved.file}.")
        groups.append(names)
    return groups


def _by_masters(saved: Saved, weights: Weights) -> Names | None:
    free, groups = [name for name in weights if weights[name].numel], []
    for masters in saved.masters:
        names, at = [], 0
        for master in masters:
            offset = 0
            while master.numel - offset > saved.padding:
                # Equal weights, such as norms early in a run, are told apart by their order.
                for index in (*range(at, len(free)), *range(at)):
                    weight, part = weights[free[index]], master
                    if saved.is_flat and offset + weight.numel <= master.numel:
                        part = master.narrow(0, offset, weight.numel).reshape(weight.shape)
                    if kit.rounds_to(part, weight):
                        break
                else:
                    return None
                names.append(free.pop(at := index))
                offset += weight.numel
        groups.append(names)
    return groups


def by_shapes(saved: Saved, weights: Weights) -> Names | None:
    """The names, if the groups are in the model's order and no shape occurs in two of them."""
    shapes = [[saved.shape_of(key) for key in group["params"]] for group in saved.groups]
    if len(shapes) == 1 and len(shapes[0]) == len(weights):
        groups = [list(weights)]  # it may have frozen parameters, which have no state
    else:
        # Experts that have groups of their own may share shapes with the rest.
        marks = [bool(group.get("moe")) for group in saved.groups]
        kinds = [{(mark, s) for s in group} for mark, group in zip(marks, shapes, strict=True)]
        if max(Counter(kind for each in kinds for kind in each).values(), default=0) > 1:
            return None
        own = {k: (any(marks) and bool(experts.expert_of(k)), v.shape) for k, v in weights.items()}
        groups = [[name for name in weights if own[name] in each] for each in kinds]
    fits = all(
        len(names) == len(wanted)
        and all(
            shape in (None, weights[name].shape) for name, shape in zip(names, wanted, strict=True)
        )
        for names, wanted in zip(groups, shapes, strict=True)
    )
    return groups if fits else None


def _of_next_layers(
    saved: Saved, ahead: list[Weights], behind: list[Weights], is_last: bool
) -> Names | None:
    """The names of a stage: the next layers, perhaps after a tied one. Those move to `behind`."""
    count, found = sum(len(group["params"]) for group in saved.groups), []
    for tied in ({}, *behind):
        weights, taken = dict(tied), 0
        while taken < len(ahead) and (is_last or len(weights) < count):
            weights |= ahead[taken]
            taken += 1
        if len(weights) == count and (names := by_shapes(saved, weights)):
            found.append((names, taken))
            if not tied:
                break
    if len(found) != 1:
        return None
    names, taken = found[0]
    behind += ahead[:taken]
    del ahead[:taken]
    return names
