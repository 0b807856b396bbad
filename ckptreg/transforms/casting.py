"""Changing the dtype of the weights."""

from collections.abc import Iterable, Mapping

from attrs import evolve

from ckptreg.errors import OptionError, some
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.dtypes import DType, as_dtype
from ckptreg.transforms.base import Transform, matching, noted


def cast(dtype: object, keep: str | Iterable[str] = ()) -> Transform:
    """Cast the model's floating point tensors, but for those whose names match a glob of `keep`.

    Rounding is that of `torch.Tensor.to`. Optimizer state and extra state stay as they are.
    """
    wanted, globs = as_dtype(dtype), [keep] if isinstance(keep, str) else list(keep)
    if wanted.kind != "float":
        raise OptionError(f"--dtype takes a floating point dtype, such as bf16, and not {wanted}.")

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        model, aliases = checkpoint.model, checkpoint.aliases
        spared = {aliases.get(name, name) for name in matching(globs, model, "--keep-dtype")}
        floats = (name for name, tensor in model.items() if tensor.dtype.kind == "float")
        names = (name for name in floats if aliases.get(name, name) not in spared)
        return with_dtypes(checkpoint, dict.fromkeys(names, wanted))

    return transform


def with_dtypes(checkpoint: Checkpoint, dtypes: Mapping[str, DType]) -> Checkpoint:
    """Cast the named model tensors, and note each change of dtype."""
    model = dict(checkpoint.model)
    changes: dict[tuple[DType, DType], list[str]] = {}
    for name, dtype in dtypes.items():
        if model[name].dtype != dtype:
            changes.setdefault((model[name].dtype, dtype), []).append(name)
            model[name] = model[name].cast(dtype, label=checkpoint.aliases.get(name, name))
    checkpoint = evolve(checkpoint, model=model)
    for (old, new), names in changes.items():
        verb = "Widened" if new.itemsize > old.itemsize else "Narrowed"
        count = f"{len(names)} tensor{'s' * (len(names) > 1)}"
        checkpoint = noted(checkpoint, f"{verb} {count} from {old} to {new}: {some(names, 10)}.")
    return checkpoint
