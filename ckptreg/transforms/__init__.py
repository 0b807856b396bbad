"""Lazy changes to a checkpoint, for `convert(transforms=[...])`. See docs/how-to/transforms.md.

A transform is any function from a `Checkpoint` to a `Checkpoint`. These read no tensor, and each
leaves a note of what it did.
"""

from typing import TYPE_CHECKING

from ckptreg.exports import lazy_exports

# This is not put off, or else importing its module would put that in its place.
from ckptreg.transforms.plain import plain as plain

if TYPE_CHECKING:
    from ckptreg.transforms.casting import cast as cast
    from ckptreg.transforms.lora import merge_lora as merge_lora, with_adapter as with_adapter
    from ckptreg.transforms.model_changes.layers import layers as layers
    from ckptreg.transforms.model_changes.resetting import reset_optimizer as reset_optimizer
    from ckptreg.transforms.model_changes.upcycling import upcycle as upcycle
    from ckptreg.transforms.model_changes.vocabulary import vocab_size as vocab_size
    from ckptreg.transforms.quantizing import quantize as quantize
    from ckptreg.transforms.release import for_release as for_release
    from ckptreg.transforms.renaming import rename as rename
    from ckptreg.transforms.selection import drop as drop, exclude as exclude, only as only
    from ckptreg.transforms.tying import tie as tie
    from ckptreg.transforms.weights import use_weights as use_weights

_HOMES = {
    "transforms.casting": "cast",
    "transforms.lora": "merge_lora with_adapter",
    "transforms.model_changes.layers": "layers",
    "transforms.model_changes.resetting": "reset_optimizer",
    "transforms.model_changes.upcycling": "upcycle",
    "transforms.model_changes.vocabulary": "vocab_size",
    "transforms.plain": "plain",
    "transforms.quantizing": "quantize",
    "transforms.release": "for_release",
    "transforms.renaming": "rename",
    "transforms.selection": "drop exclude only",
    "transforms.tying": "tie",
    "transforms.weights": "use_weights",
}

if not TYPE_CHECKING:  # a type checker would take these to mean that any name exists
    __all__, __getattr__, __dir__ = lazy_exports(__name__, _HOMES)
