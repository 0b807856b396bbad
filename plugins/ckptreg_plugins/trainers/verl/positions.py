"""What stands at each position of verl's FSDP optimizer, which is built on `module.parameters()`.

Under FSDP2 and `use_orig_params`, that is a parameter. Otherwise it is the flat parameter of a
unit: the root, then each layer, which LoRA follows with a unit for each module that it trains.
Frozen parameters have a position too.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Flat, FlatUnit, Note, Optimizer, Schema, Tensor
from ckptreg_plugins.trainers.verl.table import FSDP2, ORIG_PARAMS, UNITS

DETAILS_KEY = "verl-positions"
_LAYER = re.compile(r"(.*?\.(layers?|blocks?|h)\.\d+)\.")
_TRAINED_BY_LORA = re.compile(r".*\.(lora_\w+|modules_to_save)\..*")


@frozen
class Positions:
    """What the reader has proved of the job."""

    variant: str
    parameters: Sequence[str]
    with_base: Sequence[str] = ()
    """For an adapter saved alone, all the positions. Those of the base have no real name."""


def is_adapter(model: Iterable[str]) -> bool:
    return all("lora_" in name for name in model)


def units(parameters: Iterable[str]) -> dict[str, list[str]]:
    """The members of each unit, as verl's default wrap policy makes them."""
    members: dict[str, list[str]] = {"": []}
    for name in parameters:
        layer = match[1] if (match := _LAYER.match(name)) else ""
        members.setdefault(layer, [])
        unit = name.rpartition(".")[0] if _TRAINED_BY_LORA.fullmatch(name) else layer
        members.setdefault(unit, []).append(name)
    return {f"{unit}._flat_param".lstrip("."): names for unit, names in members.items() if names}


def schema_of(model: Mapping[str, Tensor], parameters: Iterable[str]) -> Schema:
    return {
        key: FlatUnit.of({name: model[name] for name in names})
        for key, names in units(parameters).items()
    }


def named(checkpoint: Checkpoint, order: Sequence[str] | None = None) -> Checkpoint:
    """Name the optimizer by the state dict's order, which its sizes must confirm."""
    optimizer = checkpoint.optimizer
    if not (optimizer and optimizer.is_positional):
        return checkpoint
    # FSDP1 saves a tied weight twice, so only the optimizer's sizes show the tie.
    for each in kit.with_tied_head(checkpoint), checkpoint:
        roles = each.find_roles()
        parameters = order or [name for name, role in roles.items() if role.kind != "buffer"]
        if each.model.keys() >= set(parameters) and (found := _named(each, optimizer, parameters)):
            details = {**each.envelope.details, DETAILS_KEY: found[1]}
            envelope = evolve(each.envelope, details=details, named_by_option=True)
            message = "The optimizer's parameters are named by verl's order and their sizes."
            note = Note("info", message, "verl", "optimizer")
            return evolve(each, optimizer=found[0], envelope=envelope).with_notes(note)
    if any(len(shape) > 1 for shape in _shapes(optimizer).values()):
        shapes = {tensor.shape for tensor in checkpoint.model.values()}
        if strays := set(_shapes(optimizer).values()) - shapes:
            raise kit.DamagedError(
                "The optim_world_size files come from another run than the weights: the model "
                f"has no parameter of shape {kit.some(sorted(strays), 3)}."
            )
    message = (
        "The optimizer keeps its positions, since it fits neither the model's parameters nor "
        "verl's default wrap policy. Its optim_world_size files may come from another run. "
        "-r param_names=FILE gives the order of parameters, and -r schema=FILE FSDP1's units."
    )
    return checkpoint.with_notes(Note("warning", message, about="optimizer"))


def _named(
    checkpoint: Checkpoint, optimizer: Optimizer, parameters: Sequence[str]
) -> tuple[Optimizer, Positions] | None:
    model, shapes, keys = checkpoint.model, _shapes(optimizer), optimizer.keys
    if is_adapter(model) and len(shapes) == len(parameters) < len(keys):
        keys = [key for key in keys if key in shapes]
    is_flat = all(len(shape) == 1 for shape in shapes.values())
    padding = checkpoint.layout.size("dp") if checkpoint.layout else 1

    def fits(sizes: Sequence[int], spare: int) -> bool:
        return len(sizes) == len(keys) and all(
            0 <= shapes[key][0] - size < spare
            for key, size in zip(keys, sizes, strict=True)
            if key in shapes
        )

    schema = schema_of(model, parameters)
    if is_flat and shapes and fits([unit.numel for unit in schema.values()], padding):
        variant = UNITS
    elif is_flat and shapes and fits([model[name].numel for name in parameters], 1):
        variant = ORIG_PARAMS
    elif len(keys) == len(parameters) and all(
        shapes.get(key) in (None, model[name].shape)
        for key, name in zip(keys, parameters, strict=True)
    ):
        variant = FSDP2
    else:
        return None
    if variant != UNITS:
        schema = {name: FlatUnit.of({name: model[name]}) for name in parameters}
    names = dict(zip(keys, schema, strict=True))
    with_base = [
        schema[names[key]].names[0] if key in names else f"frozen {key}" for key in optimizer.keys
    ]
    groups = [
        {**group, "params": [key for key in group["params"] if key in names]}
        for group in optimizer.param_groups
    ]
    optimizer = evolve(optimizer, param_groups=groups).rekeyed(names.__getitem__)
    if variant != FSDP2:
        plain = map_slots(optimizer, lambda slot: slot.base if isinstance(slot, Flat) else slot)
        optimizer = kit.cut_optimizer(plain, schema)
    return optimizer, Positions(
        variant, parameters, with_base if len(with_base) > len(keys) else ()
    )


def _shapes(optimizer: Optimizer) -> dict[Any, tuple[int, ...]]:
    """The shape of the state at each position that has some. Factored slots show none."""
    found = {
        key: {slot.shape for slot in slots.values() if isinstance(slot, Tensor) and slot.ndim}
        for key, slots in optimizer.state.items()
    }
    return {key: shapes.pop() for key, shapes in found.items() if len(shapes) == 1}


def map_slots(optimizer: Optimizer, change: Callable[[Tensor], Tensor]) -> Optimizer:
    state = {
        key: {k: change(v) if isinstance(v, Tensor) and v.ndim else v for k, v in slots.items()}
        for key, slots in optimizer.state.items()
    }
    return evolve(optimizer, state=state)
