"""Foreign objects, flattened to the plain data that `torch.load(weights_only=True)` accepts."""

import posixpath
from contextlib import suppress
from typing import Any

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Foreign, Global, Transform, trees
from ckptreg.errors import CkptregError, some
from ckptreg.notes import Note
from ckptreg.tensor import Tensor
from ckptreg.tensor.ops import ByteSwap

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_CYCLE = "<an object that holds this one>"


def plain() -> Transform:
    """Replace each foreign object by its data: a namespace by a dict, an array by a tensor."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.envelope.module:  # the model is then saved as a state dict
            checkpoint = evolve(checkpoint, envelope=evolve(checkpoint.envelope, module=None))
        if not (classes := trees.foreign_names(checkpoint.parts())):
            return checkpoint
        flat, optimizer = _Flattener(), checkpoint.optimizer
        checkpoint = evolve(
            checkpoint,
            optimizer=optimizer and optimizer.from_tree(flat(optimizer.to_tree())),
            extra=flat(dict(checkpoint.extra)),
            module_state=flat(dict(checkpoint.module_state)),
            rank_state=[flat(dict(state)) for state in checkpoint.rank_state],
        )
        message = f"Made plain data, as asked: {some(classes, 20)}."
        return checkpoint.with_notes(Note("info", message))

    return transform


class _Flattener:
    def __init__(self) -> None:
        self._records: dict[Foreign, Any] = {}

    def __call__(self, node: Any) -> Any:
        if isinstance(node, dict):
            return trees.like(node, ((self._key(k), self(value)) for k, value in node.items()))
        if type(node) in (list, tuple):
            return type(node)(map(self, node))
        if isinstance(node, set | frozenset):
            return set(map(self._key, node))
        if isinstance(node, Global):
            return node if node in trees.HARMLESS else str(node)
        if not isinstance(node, Foreign):
            return node
        if node not in self._records:
            self._records[node] = _CYCLE
            self._records[node] = self._record(node)
        return self._records[node]

    def _key(self, key: Any) -> Any:
        flat = self(key)
        try:
            hash(flat)
        except TypeError:
            return repr(flat)
        return flat

    def _record(self, record: Foreign) -> Any:
        maker, attributes = record.maker, record.attributes
        module = maker.module.partition(".")[0] if isinstance(maker, Global) else ""
        if maker in trees.HARMLESS:
            return record
        if module == "pathlib" and all(isinstance(part, str) for part in record.args):
            return posixpath.join("", *record.args)
        if module == "omegaconf" and (content := attributes.keys() & {"_content", "_val"}):
            return self(attributes[min(content)])
        # An array that torch has no dtype for is flattened like any other object.
        with suppress(CkptregError, ValueError, TypeError, LookupError, AttributeError):
            if module == "numpy":
                return _from_numpy(record)

        # Classes among the arguments say how to build the object, and are no part of its data.
        args = [arg for arg in record.args if not isinstance(arg, Global | None)]
        parts = {
            "args": args[0] if len(args) == 1 else tuple(args),
            "state": attributes or record.state,
            "items": record.items,
            "entries": {self._key(key): value for key, value in record.entries},
        }
        data = {k: self(v) for k, v in parts.items() if v not in (None, (), [], {})}
        if record.items or record.entries:
            data.pop("args", None)  # a deque's greatest length
        if data.get("entries") == data.get("state"):
            data.pop("state", None)  # a dict whose keys are also its attributes
        return next(iter(data.values())) if len(data) == 1 else data


def _from_numpy(record: Foreign) -> Any:
    """Turn a pickled NumPy array into a tensor, and a scalar into a number."""
    kind = str(record.maker).rpartition(".")[2]
    if kind == "scalar":
        return _array(record.args[0], (), False, record.args[1]).item()
    if kind == "_frombuffer":
        data, element, shape, order = record.args
        return _array(element, shape, order == "F", data)
    _, shape, element, fortran_order, data = record.state
    return _array(element, shape, fortran_order, data)


def _array(element: Foreign, shape: Any, fortran_order: bool, data: Any) -> Tensor:
    code = element.args[0]
    if not isinstance(data, bytes | bytearray):
        raise TypeError("the array holds objects")
    dtype = "bool" if code == "b1" else f"{_NUMPY_KINDS[code[0]]}{8 * int(code[1:])}"
    tensor = Tensor.from_bytes(bytes(data), dtype, shape[::-1] if fortran_order else shape)
    if element.state[1] == ">":
        tensor = ByteSwap(tensor.dtype, tensor.shape, tensor)
    return tensor.permute(range(tensor.ndim)[::-1]) if fortran_order else tensor
