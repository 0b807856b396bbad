"""How each scheme stores a weight. A scheme's `find` yields each weight under its plain name."""

from contextlib import suppress
from importlib import import_module

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, DamagedError, UnsupportedError
from ckptreg.quantization.config import KEY, method_of, settings_of
from ckptreg.quantization.weight import QuantizedWeight

METHODS = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "compressed-tensors": "compressed_tensors",
    "mxfp4": "mxfp4",
    "bitsandbytes": "bitsandbytes",
}
"""The module for each `quant_method` of a config. A plain model imports none."""


def find_weights(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """The quantized weights that ckptreg can decode. Parts that do not fit are refused."""
    settings = settings_of(checkpoint)
    # Only bitsandbytes' tensors describe themselves.
    has_states = not settings and any(".bitsandbytes__" in name for name in checkpoint.model)
    if not (module := METHODS.get("bitsandbytes" if has_states else method_of(settings))):
        return {}
    find = import_module(f"{__name__}.{module}").find
    try:
        return dict(find(checkpoint.model, settings))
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
