"""`average`: the weighted mean of several checkpoints' weights, as one lazy checkpoint."""

import math
import os
from collections.abc import Iterable, Sequence

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Flat
from ckptreg.checkpoint.renaming import pruned
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.models.conventions import with_convention
from ckptreg.notes import Note
from ckptreg.quantization.dequantizing import coded_tensors
from ckptreg.reading.accounting import refuse_minor_part
from ckptreg.reading.detection import for_weights
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.recognition import model_of
from ckptreg.tensor import Parameter, Tensor
from ckptreg.tensor.mean import Mean
from ckptreg.tensor.rounded import ROUNDED_DTYPES
from ckptreg.transforms.joining import with_inputs_of

_CANCELLED = 1e-12  # as 0.1, 0.2 and -0.3 are, but for their rounding


def average(sources: Iterable[Readable], coefficients: Iterable[float] | None = None) -> Checkpoint:
    """Average the models' floating point tensors. The coefficients are divided by their sum.

    All else comes from the last source, except the optimizer, which is left out.
    """
    given = [sources] if isinstance(sources, str | os.PathLike | Checkpoint) else list(sources)
    factors = _checked(coefficients, len(given))
    opened = [_without_optimizer(open_checkpoint(source, suffices=for_weights)) for source in given]
    labels = [c.origin.path if c.origin else f"source {n}" for n, c in enumerate(opened, 1)]
    for checkpoint, label in zip(opened, labels, strict=True):
        _require_plain_weights(checkpoint, label)
    checkpoints = _with_shared_ties(_in_one_convention(opened))
    *earlier, last = checkpoints
    for checkpoint, label in zip(earlier, labels, strict=False):
        _require_alike(checkpoint, label, last, labels[-1])

    model = {name: _mean(name, checkpoints, factors) for name in last.model}
    result = evolve(with_inputs_of(last, *earlier), model=model)
    return result.with_notes(*_notes(checkpoints, labels, factors))


def _checked(coefficients: Iterable[float] | None, count: int) -> list[float]:
    if not count:
        raise OptionError("There are no sources to average.")
    try:
        factors = [1.0] * count if coefficients is None else list(map(float, coefficients))
    except (TypeError, ValueError) as error:
        raise OptionError(f"The coefficients must be numbers, such as 1,2,1 ({error}).") from error
    if len(factors) != count:
        raise OptionError(f"There are {count} sources, and {len(factors)} coefficients.")
    if not math.isfinite(size := sum(map(abs, factors))):
        raise OptionError(f"The coefficients must be finite, and are {some(factors)}.")
    if abs(math.fsum(factors)) <= _CANCELLED * size:
        raise OptionError("The coefficients are divided by their sum, which is zero.")
    return factors


def _without_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    """A job that resumed with master weights would go back to them, and lose the mean."""
    if not checkpoint.optimizer:
        return checkpoint
    note = Note("dropped", "The optimizer state is not averaged.", about="optimizer")
    return pruned(checkpoint, optimizer=None).with_notes(note)


def _require_plain_weights(checkpoint: Checkpoint, label: str) -> None:
    refuse_minor_part(checkpoint)
    model = checkpoint.model
    codes = (k for k, t in model.items() if _is_averaged(t) and t.dtype.name not in ROUNDED_DTYPES)
    if quantized := [*coded_tensors(checkpoint)] or [*codes]:
        raise UnsupportedError(
            f"{label} has quantized weights ({some(quantized, 3)}), whose codes cannot be "
            "averaged. Convert it with --dtype bf16 first."
        )
    if flat := next(filter(None, map(Flat.find, model.values())), None):
        raise OptionError(f"{label} has flat parameters, which cannot be paired. {flat.remedy}")


def _in_one_convention(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Map to the last source's names and row order the models that are of its family."""
    last = model_of(checkpoints[-1])

    def mapped(own: Checkpoint) -> Checkpoint:
        model = model_of(evolve(own, side_files={**last.checkpoint.side_files, **own.side_files}))
        if model.convention == last.convention or not (model.has_tables and last.has_tables):
            return own
        if not (model.family and last.convention in model.family.tables):
            return own
        return with_convention(model, last.convention).checkpoint

    return [*map(mapped, checkpoints[:-1]), last.checkpoint]


def _with_shared_ties(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Give each source the ties of all, since one format stores once what another stores twice.

    The means under two tied names are compared before they are written as one.
    """
    aliases: dict[str, str] = {}
    for each in reversed(checkpoints):
        tied = {*aliases, *aliases.values()}
        aliases |= {k: first for k, first in each.aliases.items() if tied.isdisjoint((k, first))}
    pairs = [*aliases.items(), *((first, alias) for alias, first in aliases.items())]

    def completed(own: Checkpoint) -> Checkpoint:
        lacking = {a: own.model[b] for a, b in pairs if a not in own.model and b in own.model}
        return evolve(own, model={**own.model, **lacking}, aliases=aliases)

    return list(map(completed, checkpoints))


def _require_alike(one: Checkpoint, label: str, other: Checkpoint, other_label: str) -> None:
    ours, theirs = one.model, other.model
    faults = []
    for owner, held, rest in (label, ours, theirs), (other_label, theirs, ours):
        if alone := [name for name in held if name not in rest]:
            faults.append(f"Only {owner} has {some(alone)}.")
    for name in filter(theirs.__contains__, ours):
        a, b = ours[name], theirs[name]
        if a.shape != b.shape or (a.dtype.kind != b.dtype.kind and any(map(_is_averaged, (a, b)))):
            faults.append(f"{name} is {a.dtype} {a.shape} against {b.dtype} {b.shape}.")
    if faults:
        raise OptionError(f"{label} and {other_label} are not one model. {' '.join(faults[:5])}")


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.dtype.kind in ("float", "complex")


def _mean(name: str, checkpoints: Sequence[Checkpoint], factors: Sequence[float]) -> Tensor:
    last = checkpoints[-1].model[name]
    if not _is_averaged(last):
        return last
    # A source that counts for nothing is not read, so its NaNs do not spread.
    terms = tuple(c.model[name] for c, factor in zip(checkpoints, factors, strict=True) if factor)
    label = checkpoints[-1].aliases.get(name, name)
    mean = Mean(last.dtype, last.shape, label, terms, tuple(filter(None, factors)))
    return evolve(last, base=mean) if isinstance(last, Parameter) else mean


def _notes(
    checkpoints: Sequence[Checkpoint], labels: Sequence[str], factors: Sequence[float]
) -> list[Note]:
    last, total = checkpoints[-1], math.fsum(factors)
    shares = (f"{k} x {factor / total:.4g}" for k, factor in zip(labels, factors, strict=True))
    messages = [f"The weights are the mean of {some(shares, 20)}."]
    if integers := [name for name, tensor in last.model.items() if not _is_averaged(tensor)]:
        messages.append(
            f"Integer buffers are not averaged, and come from the last source: {some(integers)}."
        )
    if mixed := [k for k in last.model if len({c.model[k].dtype for c in checkpoints}) > 1]:
        messages.append(f"The sources' dtypes differ, and the last one's is taken: {some(mixed)}.")
    if any(c.side_files or c.extra or c.rank_state or c.module_state for c in checkpoints):
        messages.append("Side files and extra state come from the last source alone.")
    if any(".lora_" in name for name in last.model):
        messages.append(
            "LoRA factors are averaged one by one, which is not the mean of the merged models."
        )
    return [Note("info", message) for message in messages]
