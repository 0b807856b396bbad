"""Pickled `nn.Module`s, whose state is read from their records without running their code."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg import limits
from ckptreg.checkpoint import trees
from ckptreg.checkpoint.foreign import Foreign, Global
from ckptreg.errors import UnsupportedError
from ckptreg.tensor import Parameter, Tensor

_TABLES = ("_parameters", "_buffers", "_modules")
_COMPILED = Global("torch._dynamo.eval_frame", "OptimizedModule")
_TRACED = Global("torch.fx.graph_module", "reduce_graph_module")
_PARAMETER = Global("torch._utils", "_rebuild_parameter")
# These hooks only record a version, or take a wrapper's segment out of the names.
_HARMLESS_HOOKS = ("torch.nn.utils.spectral_norm.", "torch.distributed.algorithms._checkpoint.")


def _attributes(node: Any) -> Mapping[str, Any]:
    if not isinstance(node, Foreign):
        return {}
    if node.maker == _COMPILED and node.args:
        return {"_parameters": {}, "_buffers": {}, "_modules": {"_orig_mod": node.args[0]}}
    if node.maker == _TRACED and node.args and isinstance(node.args[0], dict):
        return node.args[0]
    return node.attributes


def is_module(node: Any) -> bool:
    attributes = _attributes(node)
    return all(isinstance(attributes.get(table), dict) for table in _TABLES)


def _submodules(module: Foreign) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The prefix and attributes of each module, parents first. A shared one comes repeatedly."""
    pending, spare = [("", module, 0)], limits.MODULE_ENTRIES
    while pending:
        prefix, node, depth = pending.pop()
        if not is_module(node):
            raise UnsupportedError(
                f"The submodule {prefix[:-1]!r} is {trees.brief(node)}, whose state only its own "
                "code can unpack. Save the model's state_dict()."
            )
        attributes = _attributes(node)
        spare -= sum(len(attributes[table]) for table in _TABLES)
        if depth > limits.NESTING or spare < 0:
            raise UnsupportedError(
                f"{module!r} holds itself, or has over {limits.MODULE_ENTRIES} entries."
            )
        yield prefix, attributes
        children = reversed(attributes["_modules"].items())
        pending += [(f"{prefix}{k}.", v, depth + 1) for k, v in children if v is not None]


def saved_tensors(module: Foreign) -> dict[str, Any]:
    """The parameters and persistent buffers, under the names and in the order of `state_dict()`.

    One of a tensor subclass is a record, as it is in a saved state dict.
    """
    found: dict[str, Any] = {}
    for prefix, attributes in _submodules(module):
        passing = attributes.get("_non_persistent_buffers_set")  # since torch 1.6
        passing = passing if isinstance(passing, set) else ()
        buffers = [(k, v) for k, v in attributes["_buffers"].items() if k not in passing]
        entries = (*attributes["_parameters"].items(), *buffers)
        found |= {f"{prefix}{name}": value for name, value in entries if value is not None}
    return found


def state_dict(module: Foreign) -> dict[str, Any]:
    state = OrderedDict((name, _detached(t)) for name, t in saved_tensors(module).items())
    vars(state)["_metadata"] = OrderedDict()  # empty, since only the classes know their versions
    return state


def hooked(module: Foreign) -> list[str]:
    """The submodules with hooks that may change what `state_dict()` gives."""
    return [
        prefix[:-1] or "the model"
        for prefix, attributes in _submodules(module)
        for table in ("_state_dict_hooks", "_state_dict_pre_hooks")
        for _, hook in trees.children(attributes.get(table))
        if not _is_harmless(hook)
    ]


def _is_harmless(hook: Any) -> bool:
    return any(name.startswith(_HARMLESS_HOOKS) for name in trees.foreign_names(hook))


def with_state(module: Foreign, state: Mapping[str, Any]) -> Foreign | None:
    """A copy of `module` that holds `state`. None if the names, shapes or ties are not its own."""
    saved = saved_tensors(module)
    if state.keys() != saved.keys():
        return None
    values: dict[int, Tensor] = {}
    placed: dict[int, Any] = {}
    for name, old in saved.items():
        new = state[name]
        if new is old and not isinstance(old, Tensor):
            continue
        fits = isinstance(old, Tensor) and isinstance(new, Tensor) and new.shape == old.shape
        if not fits or values.setdefault(id(old), new) != new:
            return None
        if not isinstance(old, Parameter):
            placed[id(old)] = new
        elif id(old) in placed:
            # Pickle keeps a record's identity, and so the modules go on sharing one Parameter.
            placed[id(old)] = _PARAMETER(_detached(new), old.requires_grad, OrderedDict())
        else:
            placed[id(old)] = Parameter(new.dtype, new.shape, _detached(new), old.requires_grad)
    copy: Foreign = trees.map_tensors(module, lambda tensor: placed.get(id(tensor), tensor))
    return copy


def _detached(tensor: Tensor) -> Tensor:
    return tensor.base if isinstance(tensor, Parameter) else tensor
