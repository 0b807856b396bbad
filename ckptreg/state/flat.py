"""The mark of a flat parameter whose contents have no names."""

from attrs import frozen

from ckptreg.state.tensor import Elementwise, Marked, Tensor


@frozen(repr=False)
class Flat(Marked):
    """Unknown parameters end to end in a 1-D tensor, perhaps followed by padding."""

    parts: int = 1
    """How many tensor-parallel ranks' equally long flat parameters lie in it, one after another."""

    @staticmethod
    def of(tensor: Tensor, parts: int = 1) -> "Flat":
        return Flat(tensor.dtype, tensor.shape, tensor, parts)

    @staticmethod
    def find(tensor: Tensor) -> "Flat | None":
        """The mark on `tensor`, which outlasts a cast."""
        while isinstance(tensor, Marked | Elementwise) and not isinstance(tensor, Flat):
            tensor = tensor.base
        return tensor if isinstance(tensor, Flat) else None
