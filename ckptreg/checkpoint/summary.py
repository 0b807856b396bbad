"""The rows that a printed `Checkpoint` shows. None of them reads a tensor."""

from collections.abc import Iterable, Iterator, Mapping

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.optimizer import Optimizer
from ckptreg.errors import some
from ckptreg.sizes import format_size
from ckptreg.tensor import Tensor

_FIRST_TENSORS = 5


def model_rows(
    model: Mapping[str, Tensor], aliases: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    weights = [tensor for name, tensor in model.items() if name not in aliases]
    yield "model", f"{sum(tensor.numel for tensor in weights):,} elements, {_size(weights)}"
    for name in list(model)[:_FIRST_TENSORS]:
        yield "", f"{name}: {model[name].dtype} {list(model[name].shape)}"
    if len(model) > _FIRST_TENSORS:
        yield "", f"and {len(model) - _FIRST_TENSORS} more"


def optimizer_row(optimizer: Optimizer) -> str:
    slots = dict.fromkeys(slot for state in optimizer.state.values() for slot in state)
    size = _size(tensor for _, tensor in trees.tensors(dict(optimizer.state)))
    return f"{some(slots) or 'no state'} for {len(optimizer.keys)} parameters, {size}"


def _size(tensors: Iterable[Tensor]) -> str:
    tensors = list(tensors)
    dtypes = some(dict.fromkeys(tensor.dtype.name for tensor in tensors))
    return format_size(sum(tensor.nbytes for tensor in tensors)) + f" of {dtypes}" * bool(dtypes)
