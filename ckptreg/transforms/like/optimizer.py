"""Giving the optimizer a template's parameters, groups, order and slots."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import MASTER, Checkpoint, Key, Optimizer, trees
from ckptreg.tensor import Tensor
from ckptreg.transforms.like.mismatches import Mismatches
from ckptreg.transforms.like.model import incompatibility

# An optimizer that has taken no step behaves as if these were zero.
_STARTS_AT_ZERO = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
# Besides the members, these keys choose the new job's implementation. No value depends on them.
_FROM_TEMPLATE = ("params", "foreach", "fused", "capturable", "differentiable")
# Every Adam that lacks one of these settings behaves as if it had this value.
_IMPLIED = {"bias_correction": True, "amsgrad": False, "maximize": False}


def with_optimizer_like(source: Checkpoint, template: Checkpoint, diffs: Mismatches) -> Checkpoint:
    ours, form = source.optimizer or Optimizer(), template.optimizer
    if form is None:
        return evolve(source, optimizer=None)
    state: dict[Key, Mapping[str, Any]] = {}
    for key in form.keys:
        if key in template.model and key not in source.model:
            continue  # it is reported as a mismatch of the model
        slots, forms = ours.state.get(key, {}), form.state.get(key, {})
        if (made := _slots(key, slots, forms, diffs)) or key in form.state:
            state[key] = made
    for key, slots in ours.state.items():
        if slots and key not in state:
            diffs.add("dropped", "The template does not train {}: their state is left out.", key)

    group_of = {key: group for group in ours.param_groups for key in group["params"]}
    groups = [
        _group(index, group, [group_of[k] for k in group["params"] if k in group_of], diffs)
        for index, group in enumerate(form.param_groups)
    ]
    return evolve(source, optimizer=Optimizer(state, groups, ours.extra))


def _slots(
    key: Key, slots: Mapping[str, Any], forms: Mapping[str, Any], diffs: Mismatches
) -> dict[str, Any]:
    if forms.keys() <= {MASTER}:  # it was saved before its first step, and shows no slots
        forms = {**slots, **forms}
    is_fresh, made = slots.keys() <= {MASTER}, {}
    for slot, form in forms.items():
        if slot in slots:
            made[slot] = _in_form(slots[slot], form, f"{key}/{slot}", diffs)
        elif is_fresh and slot in _STARTS_AT_ZERO:
            made[slot] = Tensor.zeros(form.dtype, form.shape) if isinstance(form, Tensor) else 0
            sentence = "The source has no optimizer state for {}: it starts at 0."
            diffs.make_up("optimizer", "info", sentence, key)
        else:
            diffs.add("mismatch", "The source's optimizer has no {}.", slot)
    for slot in slots:
        if slot not in forms:
            diffs.add("dropped", "The template's optimizer has no slot {}.", slot)
    return made


def _in_form(value: Any, form: Any, label: str, diffs: Mismatches) -> Any:
    """`value` in the type of `form`. One trainer keeps a number where another keeps a tensor."""
    if _is_number(value) and _is_number(form):
        return _number_like(value, form)
    if isinstance(value, Tensor) and isinstance(form, Tensor):
        if problem := incompatibility(value, form):
            diffs.add("mismatch", "Shapes or dtypes differ: {}.", f"{label} {problem}")
            return value
        if form.dtype != value.dtype and form.dtype.itemsize <= value.dtype.itemsize:
            diffs.add_cast("info", f"Narrowed from {value.dtype} to {form.dtype}: {{}}.", label)
        return value.cast(form.dtype, label)
    if isinstance(value, list | tuple) and type(form) in (list, tuple):
        return type(form)(value)
    return value


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape in ((), (1,)) and value.dtype.kind in ("float", "int")
    return type(value) in (int, float)


def _number_like(value: Any, form: Any) -> Any:
    import numpy as np

    if not isinstance(form, Tensor):
        number = value.item() if isinstance(value, Tensor) else value
        return int(number) if type(form) is int and number % 1 == 0 else number
    if isinstance(value, Tensor):
        if (value.dtype, value.shape) == (form.dtype, form.shape):
            return value
        value = value.item()
    dtype = form.dtype.name if hasattr(np, form.dtype.name) else "float32"
    return Tensor.from_bytes(np.array(value, dtype).tobytes(), dtype, form.shape).cast(form.dtype)


def _group(
    index: int, form: Mapping[str, Any], old_groups: Sequence[Mapping[str, Any]], diffs: Mismatches
) -> dict[str, Any]:
    """The template's group, with the settings that its members had in their `old_groups`."""
    old_groups, group = list({id(old): old for old in old_groups}.values()), dict(form)
    for key in (key for key in form if key not in _FROM_TEMPLATE):
        values = [old[key] for old in old_groups if key in old]
        if not values:
            diffs.add("info", "Hyperparameters from the template: {}.", key)
        elif not all(trees.same(values[0], value) for value in values):
            sentence = "The template's value is used where its group joins the source's: {}."
            diffs.add("warning", sentence, f"{key} of group {index}")
        else:
            group[key] = _in_form(values[0], form[key], key, diffs)
            if not trees.same(group[key], form[key]):
                sentence = "Hyperparameters from the source, which replace the template's: {}."
                diffs.add("info", sentence, f"{key}={trees.brief(group[key])} in group {index}")
    for key, value in (setting for old in old_groups for setting in old.items()):
        is_implied = key in _IMPLIED and trees.same(value, _IMPLIED[key])
        if not (key in form or key in _FROM_TEMPLATE or is_implied):
            diffs.add("dropped", "The template's optimizer has no setting {}.", key)
    return group
