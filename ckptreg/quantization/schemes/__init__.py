"""How each scheme stores a weight. A scheme's `find` yields each weight under its plain name."""

from contextlib import suppress

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, DamagedError, UnsupportedError
from ckptreg.quantization.config import KEY, method_of, settings_of
from ckptreg.quantization.schemes import bitsandbytes, compressed_tensors, fp8, mxfp4
from ckptreg.quantization.weight import QuantizedWeight

METHODS = {
    "fp8": fp8.find,
    "fbgemm_fp8": fp8.find,
    "compressed-tensors": compressed_tensors.find,
    "mxfp4": mxfp4.find,
    "bitsandbytes": bitsandbytes.find,
}
"""By the `quant_method` of the config."""


def find_weights(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """The quantized weights that ckptreg can decode. Parts that do not fit are refused."""
    settings = settings_of(checkpoint)
    # Only bitsandbytes' tensors describe themselves.
    find = METHODS.get(method_of(settings)) if settings else bitsandbytes.find
    try:
        return dict(find(checkpoint.model, settings)) if find else {}
    except CkptregError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(
            f"The model's {KEY} does not describe its weights ({type(error).__name__}: {error})."
        ) from error


def known_weights(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """Like `find_weights`, for a conversion that can also carry what it cannot decode."""
    with suppress(DamagedError, UnsupportedError):
        return find_weights(checkpoint)
    return {}
