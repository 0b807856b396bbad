"""A weight together with its optimizer state, which follows when weights are split or fused.

`renaming.rename_parameters` serves where each weight keeps its values and has one new name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.block_moments import BNB_WRAPPER
from ckptreg.checkpoint.checkpoint import Checkpoint
from ckptreg.checkpoint.compact_slots import compact_slots
from ckptreg.checkpoint.optimizer import Optimizer
from ckptreg.checkpoint.roles import Role
from ckptreg.errors import UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.tensor import Tensor

_WAY_OUT = "--drop optimizer maps the weights alone, and loses the optimizer's state."


@frozen
class ParameterState:
    tensor: Tensor
    slots: Mapping[str, Any] | None
    group: int | None
    role: Role | None
    sources: tuple[str, ...]
    """The source's tensors that it is made from."""


def take_apart(checkpoint: Checkpoint) -> dict[str, ParameterState]:
    optimizer = checkpoint.optimizer or Optimizer()
    optimizer.require_names("A change of convention")
    if strays := [key for key in optimizer.keys if key not in checkpoint.model]:
        raise UnsupportedError(
            f"The optimizer has {some(strays)}, and the model has not. {_WAY_OUT}"
        )
    groups = {k: i for i, group in enumerate(optimizer.param_groups) for k in group["params"]}
    state, roles = optimizer.state, checkpoint.roles
    return {
        name: ParameterState(tensor, state.get(name), groups.get(name), roles.get(name), (name,))
        for name, tensor in checkpoint.model.items()
    }


def put_together(checkpoint: Checkpoint, weights: Mapping[str, ParameterState]) -> Checkpoint:
    """`checkpoint` with these weights, in this order, in place of its own."""
    optimizer = checkpoint.optimizer and evolve(
        checkpoint.optimizer,
        state={name: w.slots for name, w in weights.items() if w.slots is not None},
        param_groups=[
            {**group, "params": [name for name, w in weights.items() if w.group == index]}
            for index, group in enumerate(checkpoint.optimizer.param_groups)
        ],
    )
    products: dict[tuple[str, ...], list[str]] = {}
    for name, weight in weights.items():
        products.setdefault(weight.sources, []).append(name)
    aliases: dict[str, str] = {}
    for sources, names in products.items():
        first = tuple(checkpoint.aliases.get(source, "") for source in sources)
        if len(products.get(first, ())) == len(names):
            aliases.update(zip(names, products[first], strict=True))
    # Wrapper segments, module versions and placements belong to the old model's modules.
    envelope = evolve(
        checkpoint.envelope, model_names={}, optimizer_names={}, model_attributes=None
    )
    return evolve(
        checkpoint,
        model={name: weight.tensor for name, weight in weights.items()},
        optimizer=optimizer,
        aliases=aliases,
        roles={name: weight.role for name, weight in weights.items() if weight.role},
        envelope=envelope,
        layout=checkpoint.layout and evolve(checkpoint.layout, rules=()),
    ).with_notes(*_muon_notes(checkpoint, weights))


def changed(
    parts: Sequence[ParameterState], change: Callable[[Sequence[Tensor]], Sequence[Tensor]]
) -> list[ParameterState]:
    """Apply `change` to the weights and to each slot of their shape. Scalars are copied."""
    first, sources = parts[0], tuple(dict.fromkeys(s for part in parts for s in part.sources))
    if len({(p.group, p.slots is None) for p in parts}) > 1:
        raise UnsupportedError(
            f"{some(sources)} become one tensor, but differ in their optimizer group or in "
            f"having state. {_WAY_OUT}"
        )
    saved = [_unnested(part.slots or {}) for part in parts]
    if odd := {slot for own in saved for slot in own.keys() ^ saved[0].keys()}:
        raise UnsupportedError(
            f"{some(sources)} become one tensor, but differ in having state: not all have the "
            f"slot {some(sorted(odd))}. {_WAY_OUT}"
        )
    tensors = change([part.tensor for part in parts])
    slots: list[dict[str, Any]] = [{} for _ in tensors]
    compact = compact_slots([p.tensor for p in parts], saved, change, len(tensors), some(sources))
    for slot in saved[0]:
        values = [own[slot] for own in saved]
        if slot in compact:
            results = compact[slot]
        elif all(
            isinstance(value, Tensor) and value.shape == part.tensor.shape
            for value, part in zip(values, parts, strict=True)
        ):
            results = change(values)
        elif any(tensor.numel > 1 for _, tensor in trees.tensors(values)):
            raise UnsupportedError(
                f"The slot {slot} of {some(sources)} has not the weight's shape, so it cannot "
                f"follow a change of its rows. {_WAY_OUT}"
            )
        elif all(trees.same(values[0], value) for value in values):
            results = [trees.map_tensors(values[0], _own_copy) for _ in tensors]
        else:
            raise UnsupportedError(
                f"{some(sources)} become one tensor, but differ in their {slot}. {_WAY_OUT}"
            )
        for own, result in zip(slots, results, strict=True):
            own[slot] = result
    if isinstance(nested := (first.slots or {}).get(BNB_WRAPPER), dict):
        slots = [_nested(own, nested) for own in slots]
    role = first.role if all(part.role == first.role for part in parts) else None
    return [
        ParameterState(tensor, None if first.slots is None else own, first.group, role, sources)
        for tensor, own in zip(tensors, slots, strict=True)
    ]


def _unnested(slots: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(nested := slots.get(BNB_WRAPPER), dict):
        return slots
    return {**trees.without(dict(slots), (BNB_WRAPPER,)), **nested}


def _nested(slots: Mapping[str, Any], inner: Mapping[str, Any]) -> dict[str, Any]:
    outer = {slot: value for slot, value in slots.items() if slot not in inner}
    return {**outer, BNB_WRAPPER: {slot: slots[slot] for slot in inner}}


def _muon_notes(checkpoint: Checkpoint, weights: Mapping[str, ParameterState]) -> list[Note]:
    groups = checkpoint.optimizer.param_groups if checkpoint.optimizer else ()
    muons = {index for index, group in enumerate(groups) if "ns_steps" in group}
    reshaped = [
        name
        for name, weight in weights.items()
        if weight.group in muons
        and weight.sources[0] in checkpoint.model
        and weight.tensor.shape != checkpoint.model[weight.sources[0]].shape
    ]
    message = (
        f"The matrices {some(reshaped, 3)} are fused, split or transposed. Muon's momentum is "
        "exact, but it orthogonalizes each matrix as a whole, so its next steps will differ."
    )
    return [Note("warning", message, about="optimizer")] if reshaped else []


def _own_copy(scalar: Tensor) -> Tensor:
    """Copy a scalar. Equal views share a storage, so each parameter would advance one `step`."""
    return Tensor.from_bytes(scalar.tobytes(), scalar.dtype, scalar.shape)
