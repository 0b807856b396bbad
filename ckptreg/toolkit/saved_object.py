"""Whatever a job gave to `torch.save`: a dict, a list, a bare tensor or a pickled module.

The rest of ckptreg sees a dict of state dicts. The envelope remembers the form, to save it again.
"""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Foreign, Role, modules, trees
from ckptreg.checkpoint.packing import MODEL_KEYS
from ckptreg.contract import Target
from ckptreg.errors import UnsupportedError, some
from ckptreg.notes import Note
from ckptreg.tensor import Parameter, Tensor
from ckptreg.toolkit.saved_tree import TreeReadOptions, checkpoint_from_tree, tree_from_checkpoint

_BARE_NAME = "tensor"
_DEEPEST = 3  # as deep as a state dict is looked for


def checkpoint_from_object(saved: Any, options: TreeReadOptions, name: str) -> Checkpoint:
    """Like `checkpoint_from_tree`, for any saved object. `name` is what errors call its file."""
    has_tensors = any([*trees.tensors(saved)])  # the walk also refuses what is too deep
    if isinstance(saved, dict):
        return _from_dict(saved, options)
    if modules.is_module(saved):
        return _from_module(modules.state_dict(saved), saved, options)
    if isinstance(saved, Tensor):
        tree, form = {_BARE_NAME: saved}, "tensor"
    elif type(saved) in (list, tuple) and has_tensors:
        tree, form = {str(at): item for at, item in enumerate(saved)}, type(saved).__name__
    else:
        raise UnsupportedError(
            f"{name} holds {trees.brief(saved)}, which is not a dict, a tensor, a list with "
            "tensors or an nn.Module. Save a state_dict()."
        )
    checkpoint = _from_dict(tree, options)
    return evolve(checkpoint, envelope=evolve(checkpoint.envelope, saved_as=form))


def _from_dict(tree: dict[Any, Any], options: TreeReadOptions) -> Checkpoint:
    found = dict(_modules(tree, ()))
    if options.model_key is None:
        path = _model_module(tree, found, options) if found else None
    else:
        path = next((path for path in found if trees.dotted(path) == options.model_key), None)
    if path is None:
        return checkpoint_from_tree(tree, options)
    tree = trees.replaced(tree, path, modules.state_dict(found[path]))
    checkpoint = _from_module(tree, found[path], evolve(options, model_key=trees.dotted(path)))
    others = [trees.dotted(other) for other in found if other != path]
    if others and options.model_key is None:
        message = f"Further modules are extra state; -r model_key= picks one of: {some(others)}."
        return checkpoint.with_notes(Note("info", message))
    return checkpoint


def _modules(tree: dict[Any, Any], path: trees.Path) -> Iterator[tuple[trees.Path, Foreign]]:
    for key, node in tree.items():
        if isinstance(key, str) and modules.is_module(node):
            yield (*path, key), node
        elif isinstance(key, str) and isinstance(node, dict) and len(path) < _DEEPEST - 1:
            yield from _modules(node, (*path, key))


def _model_module(
    tree: dict[Any, Any], found: dict[trees.Path, Foreign], options: TreeReadOptions
) -> trees.Path | None:
    """The path of the module that is the model. A state dict with as good a claim comes first."""
    rival = Checkpoint.from_tree(tree, None, options.optimizer_key)
    rival_path = rival.envelope.model_path
    if rival_path and rival_path[-1] in MODEL_KEYS:
        return None
    if named := [path for path in found if path[-1] in MODEL_KEYS]:
        return min(named, key=lambda path: (len(path), MODEL_KEYS.index(path[-1])))
    if any("." in name for name in rival.model):
        return None
    sizes: dict[trees.Path | None, int] = {None: sum(t.nbytes for t in rival.model.values())}
    sizes |= {path: sum(t.nbytes for _, t in trees.tensors(node)) for path, node in found.items()}
    return max(sizes, key=sizes.__getitem__)


def _from_module(tree: dict[Any, Any], module: Foreign, options: TreeReadOptions) -> Checkpoint:
    """Read `tree`, in which the state dict of `module` has taken its place."""
    checkpoint = checkpoint_from_tree(tree, options)
    saved, names = modules.saved_tensors(module), checkpoint.envelope.model_names
    roles = {k: _role(saved[names[k]]) for k in checkpoint.model if k not in checkpoint.aliases}
    message = (
        "The model is a pickled module, of which the parameters and persistent buffers are read. "
        "Only another torch.save file can keep its class and its other attributes."
    )
    notes = [Note("info", message)]
    if hooked := modules.hooked(module):
        message = f"The state dict hooks of {some(hooked)} are not run, so names may differ."
        notes.append(Note("warning", message))
    envelope = evolve(checkpoint.envelope, module=module)
    return evolve(checkpoint, envelope=envelope, roles=roles).with_notes(*notes)


def _role(tensor: Tensor) -> Role:
    if not isinstance(tensor, Parameter):
        return Role("buffer")
    return Role("trained" if tensor.requires_grad else "frozen")


def object_from_checkpoint(
    checkpoint: Checkpoint, target: Target, default_keys: tuple[str, str] = ("model", "optimizer")
) -> tuple[Any, list[Note]]:
    """Like `tree_from_checkpoint`, but in the source's form: a list, a tensor or a module."""
    tree: Any
    tree, notes = tree_from_checkpoint(checkpoint, target, default_keys)
    envelope, path = checkpoint.envelope, checkpoint.envelope.model_path
    if target.options.model_key is not None or path is None:
        return tree, notes
    if envelope.module and (checkpoint.model or path):
        if module := modules.with_state(envelope.module, trees.get(tree, path)):
            tree = trees.replaced(tree, path, module)
            message = "The output holds the module, so loading it runs its code. --plain avoids it."
        else:
            message = "The model no longer fits the source's module, and is saved as a state dict."
        notes.append(Note("info", message))
    if envelope.saved_as == "tensor" and list(tree) == [_BARE_NAME]:
        return tree[_BARE_NAME], notes
    if envelope.saved_as in ("list", "tuple") and tree.keys() <= set(envelope.key_order):
        items = [tree.get(key) for key in envelope.key_order]  # a dropped part keeps its place
        return items if envelope.saved_as == "list" else tuple(items), notes
    if envelope.saved_as:
        message = f"The state no longer fits the source's {envelope.saved_as}, and is a dict."
        notes.append(Note("info", message))
    return tree, notes
