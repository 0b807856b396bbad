"""The precision-aware optimizer, which saves remainders in the place of master weights.

Beside a bfloat16 weight, it keeps only the low 16 bits of the master, as an int16. Megatron saves
them under the masters' key, and most of its forms copy the numbers into float32. `args` cannot
tell: they may be absent, and with some other settings the masters are whole.
"""

import struct
from collections.abc import Mapping

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Tensor
from ckptreg_plugins.trainers.megatron.options import DP_RESHARDABLE, NAME, WriteOptions

_DETAIL = f"{NAME}.remainders"
"""The key of the envelope's details that says whether the job keeps remainders."""
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 8, 64


def found_in(optimizer: Optimizer, model: Mapping[str, Tensor]) -> list[str]:
    """The parameters whose `master` is a remainder. One optimizer treats all of them alike."""
    masters = {str(name): s["master"] for name, s in optimizer.state.items() if "master" in s}
    if integers := [name for name, master in masters.items() if master.dtype.name == "int16"]:
        return integers
    names = _with_narrow_weights(optimizer, model)
    sample = names[:: max(1, len(names) // _SAMPLED_TENSORS)]
    # Whole masters can be integers too, as a fresh norm's are, but those round to their weights.
    if all(holds_int16s(masters[name]) for name in sample) and not all(
        kit.rounds_to(masters[name], model[name]) for name in sample
    ):
        return names
    return []


def holds_int16s(tensor: Tensor) -> bool:
    """Whether the first values are int16s, in that dtype or in float32."""
    if tensor.dtype.name != "float32":
        return tensor.dtype.name == "int16"
    data = tensor.flatten()[:_SAMPLED_ELEMENTS].tobytes()
    return all(n.is_integer() and -(2**15) <= n < 2**15 for (n,) in struct.iter_unpack("<f", data))


def joined(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    """Rebuild the masters of `names`, whose slot `master` holds a remainder."""
    saved = _masters(checkpoint)
    masters = {n: kit.join_master(checkpoint.model[n], saved[n].cast("int16")) for n in names}
    message = (
        f"The precision-aware optimizer saved only the low 16 bits of the masters of "
        f"{kit.some(names, 3)}. They are joined to the weights, which gives the exact masters. "
        "Such state is placed by name or by Megatron's order, and its values cannot confirm that."
    )
    checkpoint = checkpoint.with_notes(Note("info", message, about="optimizer"))
    return _marked(_with_masters(checkpoint, masters), True)


def are_written(checkpoint: Checkpoint, options: WriteOptions) -> bool:
    """Whether the job keeps remainders: it has to be distributed, and to train bfloat16 weights."""
    details, trained = checkpoint.envelope.details, checkpoint.optimizer
    is_asked = details.get(_DETAIL) if options.remainders is None else options.remainders
    is_distributed = options.distributed_optimizer
    if is_distributed is None:
        is_distributed = getattr(details.get(NAME), "distributed", True)
    if not (is_asked and is_distributed and trained):
        return False
    return any(
        w.dtype.name == "bfloat16" for n, w in checkpoint.model.items() if n in trained.state
    )


def fit(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """If remainders are written, round the weights as that job does."""
    optimizer, model = checkpoint.optimizer, checkpoint.model
    is_wanted = are_written(checkpoint, options)
    names = _with_narrow_weights(optimizer, model) if optimizer and is_wanted else []
    if options.remainders and not names:
        raise kit.OptionError(
            "-w remainders=true needs bfloat16 weights with the state of a distributed optimizer. "
            "--dtype bf16 rounds the weights."
        )
    if not names:
        return _marked(checkpoint, False)
    masters = _masters(checkpoint)
    halves = {name: kit.split_master(masters[name]) for name in names}
    weights = {name: halves[name][0] for name in names}
    message = (
        "The masters are written as remainders, which only a job with "
        "--use-precision-aware-optimizer can use. -w remainders=false writes them whole."
    )
    if any(weights[name] != model[name] for name in names):
        message += " The weights are the masters, rounded as that optimizer rounds them."
    weights |= {tie: weights[name] for tie, name in checkpoint.aliases.items() if name in weights}
    checkpoint = evolve(checkpoint.with_notes(Note("info", message)), model={**model, **weights})
    if options.sharding not in (None, DP_RESHARDABLE):
        message = (
            f"Megatron 0.16 loads remainders only from {DP_RESHARDABLE}, and not from "
            f"{options.sharding}. Leave out -w sharding, or give -w remainders=false."
        )
        checkpoint = checkpoint.with_notes(Note("warning", message))
    rejoined = {name: kit.join_master(*halves[name]) for name in names}
    return _marked(_with_masters(checkpoint, rejoined), True)


def as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """After `fit`: put the remainders in the masters' place, as float32 like Megatron's own."""
    if not (checkpoint.optimizer and checkpoint.envelope.details.get(_DETAIL)):
        return checkpoint
    masters = _masters(checkpoint)
    names = _with_narrow_weights(checkpoint.optimizer, checkpoint.model)
    low = {name: kit.split_master(masters[name])[1].cast("float32") for name in names}
    return _with_masters(checkpoint, low)


def _with_narrow_weights(optimizer: Optimizer, model: Mapping[str, Tensor]) -> list[str]:
    """The parameters that have a float32 `master` beside a bfloat16 weight."""
    return [
        str(name)
        for name, master in optimizer.masters.items()
        if (master.dtype.name, model[str(name)].dtype.name) == ("float32", "bfloat16")
    ]


def _masters(checkpoint: Checkpoint) -> Mapping[str | int, Tensor]:
    return checkpoint.optimizer.masters if checkpoint.optimizer else {}


def _with_masters(checkpoint: Checkpoint, masters: Mapping[str, Tensor]) -> Checkpoint:
    assert checkpoint.optimizer
    state = dict(checkpoint.optimizer.state)
    state |= {name: {**state[name], "master": master} for name, master in masters.items()}
    return evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))


def _marked(checkpoint: Checkpoint, has_remainders: bool) -> Checkpoint:
    details = {**checkpoint.envelope.details, _DETAIL: has_remainders}
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))
