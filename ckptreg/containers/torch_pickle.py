"""Decoding and encoding the calls by which torch pickles tensors and storages."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from operator import index
from typing import Any

from attrs import frozen

from ckptreg.checkpoint import Foreign, Global
from ckptreg.containers.pickler import Filled, PersistentId
from ckptreg.containers.unpickler import Calls
from ckptreg.errors import UnsupportedError
from ckptreg.tensor import (
    DTYPES,
    DType,
    Marked,
    Parameter,
    Source,
    Tensor,
    as_dtype,
    row_major_strides,
)
from ckptreg.tensor.ops import ByteSwap, Negate

_STORAGE_CLASSES = {
    DTYPES[dtype]: Global("torch", f"{prefix}Storage")
    for prefix, dtype in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}
_UNTYPED = Global("torch.storage", "UntypedStorage")
_STORAGE_DTYPES = {kind.name: dtype for dtype, kind in _STORAGE_CLASSES.items()}
_STORAGE_DTYPES[_UNTYPED.name] = DTYPES["uint8"]
_PLAIN_CLASSES = (Global("torch", "Tensor"), Global("torch.nn.parameter", "Parameter"))
_NO_HOOKS: OrderedDict[int, Any] = OrderedDict()
_FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")


@frozen(repr=False)
class Storage(Marked):
    """A whole storage. It stays in the tree only where it was saved without a tensor around it."""

    source: Source
    big_endian: bool


def storage_dtype(kind: Global, name: str) -> DType:
    if kind.name.startswith("Q"):
        raise UnsupportedError(f"{name} holds a quantized tensor. Only dense tensors convert.")
    return _STORAGE_DTYPES[kind.name]


def storage(source: Source, dtype: DType, count: int, big_endian: bool) -> Storage:
    whole = Tensor.from_source(source, dtype, (count,))
    base = ByteSwap(dtype, whole.shape, whole) if big_endian else whole
    return Storage(dtype, whole.shape, base, source, big_endian)


@cache
def _utility(name: str) -> Global:
    return Global("torch._utils", name)


def _tensor(
    stored: Storage, dtype: DType, offset: int, shape: Any, strides: Any, flags: Any
) -> Tensor:
    tensor = Tensor.from_source(
        stored.source, dtype, shape, index(offset) * dtype.itemsize, strides
    )
    if stored.big_endian:
        tensor = ByteSwap(dtype, tensor.shape, tensor)
    negated, conjugated = (bool((flags or {}).get(flag)) for flag in ("neg", "conj"))
    if negated or conjugated:
        tensor = Negate(dtype, tensor.shape, tensor, negated, negated != conjugated)
    return tensor


def _v2(stored: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _tensor(stored, stored.dtype, offset, shape, strides, rest[2] if rest[2:] else None)


def _v3(stored: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    dtype = as_dtype(rest[2].name)
    return _tensor(stored, dtype, offset, shape, strides, rest[3] if rest[3:] else None)


def _parameter(tensor: Any, requires_grad: Any, *_: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    return Parameter(tensor.dtype, tensor.shape, tensor, bool(requires_grad))


def _from_cpu(data: Tensor, dtype: Global, *_: Any) -> Tensor:
    return data.cast(dtype.name)


def _from_numpy(array: Foreign, dtype: Global, *_: Any) -> Tensor:
    _, shape, element, fortran_order, data = array.state
    if fortran_order or element.state[1] == ">" or type(data) is not bytes:
        raise ValueError("a device tensor's array is not plain little-endian data")
    return Tensor.from_bytes(data, dtype.name, shape)


def decoders(name: str) -> Calls:
    """A decoder for each of torch's rebuild functions. Errors call the file `name`."""

    def refuse(kind: str) -> Callable[..., Any]:
        def decode(*_: Any) -> Any:
            raise UnsupportedError(f"{name} holds a {kind}. Only dense tensors convert.")

        return decode

    def from_type(rebuild: Any, kind: Any, args: Any, _attributes: Any) -> Any:
        plain = kind in _PLAIN_CLASSES and isinstance(rebuild, Global) and rebuild in calls
        return calls[rebuild](*args) if plain else NotImplemented

    calls: Calls = {
        _utility("_rebuild_tensor"): _v2,
        _utility("_rebuild_tensor_v2"): _v2,
        _utility("_rebuild_tensor_v3"): _v3,
        _utility("_rebuild_parameter"): _parameter,
        _utility("_rebuild_parameter_with_state"): _parameter,
        _utility("_rebuild_device_tensor_from_cpu_tensor"): _from_cpu,
        _utility("_rebuild_device_tensor_from_numpy"): _from_numpy,
        _utility("_rebuild_sparse_tensor"): refuse("sparse tensor"),
        _utility("_rebuild_qtensor"): refuse("quantized tensor"),
        _utility("_rebuild_nested_tensor"): refuse("nested tensor"),
        _utility("_rebuild_meta_tensor_no_storage"): refuse("meta tensor, which has no data"),
        _FROM_TYPE: from_type,
    }
    return calls


def subclass_of(node: Any) -> Global | None:
    """Return the class if `node` is the record of a tensor subclass, such as DTensor."""
    if isinstance(node, Foreign) and node.maker == _FROM_TYPE and len(node.args) == 4:
        return node.args[1] if isinstance(node.args[1], Global) else None
    return None


def encode(tensor: Tensor, key: str, device: str) -> Filled:
    """Return what torch pickles for a contiguous tensor that is stored in the record `key`."""
    is_trained = tensor.requires_grad if isinstance(tensor, Parameter) else None
    form = isinstance(tensor, Storage), is_trained, tensor.dtype.name, tensor.shape, device
    return Filled(form, partial(_record, tensor, device), key)


def _record(tensor: Tensor, device: str, key: Any) -> Any:
    kind = _STORAGE_CLASSES.get(tensor.dtype)
    count = tensor.numel if kind else tensor.nbytes
    reference = PersistentId(("storage", kind or _UNTYPED, key, device, count))
    if isinstance(tensor, Storage):
        return reference
    args = (reference, 0, tensor.shape, row_major_strides(tensor.shape), False, _NO_HOOKS)
    if kind:
        record = _utility("_rebuild_tensor_v2")(*args)
    else:
        record = _utility("_rebuild_tensor_v3")(*args, Global("torch", tensor.dtype.name))
    if isinstance(tensor, Parameter):
        return _utility("_rebuild_parameter")(record, tensor.requires_grad, _NO_HOOKS)
    return record
