"""Taking one model's share of an optimizer that may train several."""

from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Optimizer
from ckptreg.errors import DamagedError, some
from ckptreg.notes import Note
from ckptreg.tensor import Tensor
from ckptreg.toolkit.positions import name_positions, regroup
from ckptreg.toolkit.saved_tree import with_param_names
from ckptreg.toolkit.trainers.same_run import slot_shape

Models = Mapping[str, Mapping[str, Tensor]]


def name_shared_positions(
    checkpoint: Checkpoint,
    own: str,
    models: Models,
    orders: Iterable[Sequence[str]],
    trainer: str,
    doubt: str | None = None,
    names: Sequence[str] | None = None,
) -> Checkpoint:
    """Name a positional optimizer, and keep the state of the model `own`.

    `models` has each model's parameters in order. Each of the `orders` is one in which the job may
    have listed the models, in one group or in a group for each. `names` are the user's.
    """
    if not (optimizer := checkpoint.optimizer) or not optimizer.is_positional:
        return checkpoint
    if names is not None and (len(models) == 1 or checkpoint.model.keys() >= set(names)):
        return with_param_names(checkpoint, names)
    listed = {model: [f"{model}.{name}" for name in models[model]] for model in models}
    tensors = {f"{model}.{name}": t for model in models for name, t in models[model].items()}
    if strays := _strays(optimizer, tensors):
        raise DamagedError(
            f"The optimizer comes from another run, or trains more than {some(models)}: no "
            f"parameter is like its number {some(strays, 3)}. --from fsdp-full reads its file, and "
            "the model's own path gives the weights."
        )
    apart = [[listed[model] for model in order] for order in orders]
    joined = [[[name for group in groups for name in group]] for groups in apart]
    whole = evolve(checkpoint, model=tensors, aliases={})
    if names is None:
        whole = name_positions(whole, [*joined, *apart], trainer, doubt)
    whole = with_param_names(whole, names)
    named = evolve(whole, model=checkpoint.model, aliases=checkpoint.aliases)
    if named.optimizer and not named.optimizer.is_positional:
        plain = dict(zip(listed[own], models[own], strict=True))
        return _share(named, named.optimizer, plain, own)
    if len(models) == 1:
        return named
    message = (
        f"The optimizer is left out, because it may also train others of {some(models)}. "
        f"In param_names, each name starts with its model's, as in {own}."
    )
    return evolve(named, optimizer=None).with_notes(Note("dropped", message, about="optimizer"))


def _strays(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> list[str]:
    known = {None, *(tensor.shape for tensor in tensors.values())}
    shapes = {key: slot_shape(slots) for key, slots in optimizer.state.items()}
    return [f"{key}, of shape {shape}" for key, shape in shapes.items() if shape not in known]


def _share(
    checkpoint: Checkpoint, optimizer: Optimizer, plain: Mapping[str, str], own: str
) -> Checkpoint:
    share = optimizer.rekeyed(plain.get)
    if not share.keys:
        message = f"The optimizer does not train {own}, and is not read."
        return evolve(checkpoint, optimizer=None).with_notes(Note("info", message))
    checkpoint = evolve(checkpoint, optimizer=share)
    if not (others := [str(key) for key in optimizer.keys if key not in plain]):
        return checkpoint
    message = (
        f"The optimizer also trains {some(others, 3)}. Only its state for {own} is read, so a job "
        "that trains the models together cannot resume from the output."
    )
    groups = [group["params"] for group in share.param_groups if group["params"]]
    return regroup(checkpoint, groups).with_notes(Note("warning", message, about="optimizer"))
