"""The mark of a flat parameter whose contents have no names."""

from attrs import frozen

from ckptreg.tensor import Elementwise, Marked, Tensor

_ASK_FOR_SCHEMA = "The files do not name their contents. Give the names with -r schema=FILE."


@frozen(repr=False)
class Flat(Marked):
    """Marks a 1-D tensor that holds unnamed parameters end to end, perhaps with padding."""

    parts: int = 1
    """How many tensor-parallel ranks' equally long flat parameters lie in it, one after another."""
    remedy: str = _ASK_FOR_SCHEMA
    """Why it stays flat and which option changes that, for a writer that needs names."""

    @staticmethod
    def of(tensor: Tensor, parts: int = 1, remedy: str | None = None) -> "Flat":
        return Flat(tensor.dtype, tensor.shape, tensor, parts, remedy or _ASK_FOR_SCHEMA)

    @staticmethod
    def find(tensor: Tensor) -> "Flat | None":
        """The mark on `tensor`, which outlasts a cast."""
        while isinstance(tensor, Marked | Elementwise) and not isinstance(tensor, Flat):
            tensor = tensor.inputs[0]
        return tensor if isinstance(tensor, Flat) else None
