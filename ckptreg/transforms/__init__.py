"""Lazy changes to a checkpoint, for `convert(transforms=[...])`. See docs/how-to/transforms.md.

A transform is any function from a `Checkpoint` to a `Checkpoint`. These read no tensor, and each
leaves a note of what it did.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptreg.transforms.casting import cast
from ckptreg.transforms.lora import merge_lora, with_adapter
from ckptreg.transforms.plain import plain
from ckptreg.transforms.quantizing import quantize
from ckptreg.transforms.release import for_release
from ckptreg.transforms.renaming import rename
from ckptreg.transforms.selection import drop, exclude, only
from ckptreg.transforms.tying import tie
from ckptreg.transforms.weights import use_weights

if TYPE_CHECKING:
    from ckptreg.transforms.model_changes.layers import layers
    from ckptreg.transforms.model_changes.resetting import reset_optimizer
    from ckptreg.transforms.model_changes.upcycling import upcycle
    from ckptreg.transforms.model_changes.vocabulary import vocab_size

# These are large, and are imported on first use.
_MODEL_CHANGES = {
    "layers": "layers",
    "reset_optimizer": "resetting",
    "upcycle": "upcycling",
    "vocab_size": "vocabulary",
}

__all__ = [
    "cast",
    "drop",
    "exclude",
    "for_release",
    "layers",
    "merge_lora",
    "only",
    "plain",
    "quantize",
    "rename",
    "reset_optimizer",
    "tie",
    "upcycle",
    "use_weights",
    "vocab_size",
    "with_adapter",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODEL_CHANGES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.model_changes.{_MODEL_CHANGES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
