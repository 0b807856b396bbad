"""Taking another copy of the weights as the model: the fp32 masters, or a moving average."""

from collections.abc import Collection, Mapping

from attrs import evolve

from ckptreg.checkpoint import (
    MASTER,
    MASTER_PARAM,
    Checkpoint,
    Key,
    Optimizer,
    Transform,
    remainders,
    trees,
)
from ckptreg.errors import OptionError, some
from ckptreg.notes import Note
from ckptreg.tensor import Tensor
from ckptreg.tensor.remainders import join_master
from ckptreg.transforms.copies import find_copy


def use_weights(which: str) -> Transform:
    """Take `"master"` or `"ema"` weights, or those under a dotted key of the extra state.

    A tensor that has no such copy, as buffers and frozen parameters do not, keeps its value.
    """

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        if which == MASTER:
            return _masters_as_weights(checkpoint)
        key, weights = find_copy(checkpoint, which)
        checkpoint = _with_weights(checkpoint, weights, f"the weights under {key!r}", key)
        if checkpoint.optimizer and checkpoint.optimizer.masters:
            message = (
                f"The optimizer's master weights are not those under {key!r}, "
                "and a job that resumes will go back to them. --drop optimizer prevents that, and "
                "the job's optimizer then starts afresh."
            )
            return checkpoint.with_notes(Note("warning", message, about="optimizer"))
        return checkpoint

    return transform


def _masters_as_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Move each `master` slot into the model."""
    checkpoint = with_joined_masters(checkpoint)
    optimizer = checkpoint.optimizer and checkpoint.optimizer.with_master_slots()
    without = "Without --weights master, the model keeps its low-precision weights."
    if low := remainders(optimizer):
        raise OptionError(
            f"The optimizer has only the low 16 bits of the master weights of {some(low, 3)}, and "
            f"the model has no bfloat16 weights of those names to join them to. {without}"
        )
    if optimizer is None or not optimizer.masters:
        if any(t.dtype.kind == "float" and t.dtype.itemsize < 4 for t in checkpoint.model.values()):
            raise OptionError(f"This checkpoint has no master weights. {without}")
        message = "There are no master weights: the model is in full precision."
        return checkpoint.with_notes(Note("info", message))
    if optimizer.is_positional:
        raise OptionError("The master weights have only positions. Give -r param_names=FILE.")
    rest = {k: {n: v for n, v in s.items() if n != MASTER} for k, s in optimizer.state.items()}
    state = {key: slots for key, slots in rest.items() if slots or not optimizer.state[key]}
    masters = {str(key): master for key, master in optimizer.masters.items()}
    checkpoint = evolve(checkpoint, optimizer=evolve(optimizer, state=state))
    return _with_weights(checkpoint, masters, "the master weights")


def with_master_slots(checkpoint: Checkpoint, like: Optimizer | None = None) -> Checkpoint:
    optimizer = checkpoint.optimizer
    return evolve(checkpoint, optimizer=optimizer and optimizer.with_master_slots(like))


def with_joined_masters(checkpoint: Checkpoint) -> Checkpoint:
    """Turn each remainder that lies beside its bfloat16 weight into the whole fp32 master."""
    if not (checkpoint.optimizer and (keys := remainders(checkpoint.optimizer))):
        return checkpoint
    state = dict(checkpoint.optimizer.state)
    for key in keys:
        weight, low = checkpoint.model.get(str(key)), state[key][MASTER_PARAM]
        if weight is not None and (weight.dtype.name, weight.shape) == ("bfloat16", low.shape):
            state[key] = {**state[key], MASTER_PARAM: join_master(weight, low)}
    return evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))


def without_remainders(checkpoint: Checkpoint, keys: Collection[Key]) -> Checkpoint:
    """Leave out the low halves of these parameters' masters, for a job that cannot use them."""
    if not (checkpoint.optimizer and keys):
        return checkpoint
    state = dict(checkpoint.optimizer.state)
    state |= {key: trees.without(dict(state[key]), (MASTER_PARAM,)) for key in keys}
    message = (
        f"The low 16 bits of the master weights of {some(keys, 3)}, which only a precision-aware "
        "optimizer can join to its bfloat16 weights."
    )
    checkpoint = evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))
    return checkpoint.with_notes(Note("dropped", message, about="optimizer"))


def _with_weights(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], what: str, key: str = ""
) -> Checkpoint:
    """`key` is where the weights lie, which may be in the model itself."""
    aliases = checkpoint.aliases
    for name, tensor in weights.items():
        if (shape := checkpoint.model.get(name, tensor).shape) != tensor.shape:
            raise OptionError(f"{name} has shape {shape}, and among {what} it has {tensor.shape}.")
    tied = {aliases.get(name, name): tensor for name, tensor in weights.items()}
    names = dict.fromkeys([*checkpoint.model, *weights])
    taken = {k: weights.get(k, tied[aliases.get(k, k)]) for k in names if aliases.get(k, k) in tied}
    message = f"The model is {what}."
    if kept := [name for name in names if name not in taken and not name.startswith(f"{key}.")]:
        message += f" These are not among them, and keep their values: {some(kept)}."
    return evolve(checkpoint, model={**checkpoint.model, **taken}).with_notes(Note("info", message))
