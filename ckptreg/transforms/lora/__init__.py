"""LoRA adapters, as peft names and computes them. docs/how-to/lora.md describes what is covered.

An adapter has two forms. A running `PeftModel` has it inside, around the base's modules. The file
of `save_pretrained` has it alone. `attaching` goes from the second to the first, `extracting` goes
back, and `merging` goes from the first to a plain model.
"""

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.reading.opening import Readable


def with_adapter(path: Readable) -> Transform:
    """Put the adapter of a peft folder, or of a run in any format, inside the model."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        from ckptreg.transforms.lora.attaching import attached  # most commands do not run it

        return attached(checkpoint, path)

    return transform


def merge_lora() -> Transform:
    """Add the adapter's updates to the weights, as peft's `merge_and_unload` does."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        from ckptreg.transforms.lora.merging import merged  # imports NumPy

        return merged(checkpoint)

    return transform
