"""bitsandbytes' NF4 and FP4.

The weight is flattened, and stored with two codes in a byte, the high one first, under any dtype.
`quant_map` has the codes' values, and `absmax` a scale for each block. With double quantization,
`absmax` is itself quantized to 8 bits. The shape and the block sizes are JSON in a tensor of bytes.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ckptreg.errors import CkptregError, DamagedError
from ckptreg.quantization.blocks import grid_shape
from ckptreg.quantization.config import Settings
from ckptreg.quantization.ops import Dequantized, Unpacked
from ckptreg.quantization.weight import FLOAT32, Part, QuantizedWeight
from ckptreg.tensor import Tensor, checked_shape

_STATE = ".quant_state.bitsandbytes__"
_STATE_BYTES = 4096  # real ones have about 170
_KEYS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def find(model: Mapping[str, Tensor], settings: Settings) -> Iterator[tuple[str, QuantizedWeight]]:
    for stored in [stored for stored in model if _STATE in stored]:
        name, _, kind = stored.rpartition(_STATE)
        parts = {key: model[name + key] for key in (*_KEYS, _STATE + kind) if name + key in model}
        try:
            state = json.loads(model[stored].flatten()[:_STATE_BYTES].tobytes())
            values = _values(name, parts, state)
        except CkptregError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DamagedError(f"{name} is no whole 4-bit weight: {cause}.") from error
        uncut = {key: Part(tensor, None) for key, tensor in parts.items()}
        yield name, QuantizedWeight(values, uncut, state.get("dtype"))


def _values(name: str, parts: Mapping[str, Tensor], state: Any) -> Tensor:
    whole = Tensor.zeros(FLOAT32, checked_shape(state["shape"], FLOAT32, name))
    scales = parts[".absmax"]
    if ".nested_absmax" in parts or scales.dtype.kind != "float":
        codes = _unpacked(scales, parts[".nested_quant_map"], 8, scales.numel)
        offset = float(state["nested_offset"])
        scales = _scaled(codes, parts[".nested_absmax"], state["nested_blocksize"], offset)
    codes = _unpacked(parts[""], parts[".quant_map"], 4, whole.numel)
    return _scaled(codes, scales, state["blocksize"]).reshape(whole.shape)


def _unpacked(words: Tensor, table: Tensor, bits: int, count: int) -> Tensor:
    if words.numel != -(-count * bits // (8 * words.dtype.itemsize)) or table.shape != (1 << bits,):
        raise ValueError(f"{words} and {table} are not {count} codes of {bits} bits and their map")
    return Unpacked(FLOAT32, (count,), words.flatten(), table, bits, high_first=True)


def _scaled(codes: Tensor, scales: Tensor, size: Any, offset: float = 0.0) -> Tensor:
    if type(size) is not int or size < 1 or scales.shape != grid_shape(codes.shape, (size,)):
        raise ValueError(f"{scales} are not the scales of {codes.numel} values in blocks of {size}")
    return Dequantized(FLOAT32, codes.shape, codes, scales, (size,), offset=offset)
