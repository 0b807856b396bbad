"""An fp32 master as Transformer Engine keeps it: a bfloat16 weight and an int16 remainder.

The remainder is the master's low half. The weight is its high half, plus one where the remainder
is negative. That is the nearest bfloat16, except that a tie goes away from zero and not to even.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attrs import frozen

from ckptreg.errors import UnsupportedError
from ckptreg.tensor.box import Box
from ckptreg.tensor.dtypes import as_dtype
from ckptreg.tensor.lazy import Op, Tensor

if TYPE_CHECKING:
    from ckptreg.tensor.gather import Array, Gatherer


@frozen(repr=False)
class JoinedMaster(Op):
    weight: Tensor
    remainder: Tensor

    def compute_bits(
        self, gatherer: Gatherer, box: Box, inputs: Sequence[Array], out: Array
    ) -> None:
        out[...] = inputs[0]
        out <<= 16
        signed = out.view("<i4")
        signed += inputs[1].view("<i2")


@frozen(repr=False)
class _Half(Op):
    """The remainder of a master if the dtype is int16, and otherwise its weight."""

    master: Tensor

    def compute_bits(
        self, gatherer: Gatherer, box: Box, inputs: Sequence[Array], out: Array
    ) -> None:
        halves, flat = inputs[0].reshape(-1).view("<u2"), out.reshape(-1)
        flat[:] = halves[::2]
        if self.dtype.name == "bfloat16":
            flat >>= 15
            flat += halves[1::2]


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """The exact fp32 master of a bfloat16 `weight` and its int16 `remainder`."""
    dtypes = weight.dtype.name, remainder.dtype.name
    if dtypes != ("bfloat16", "int16") or weight.shape != remainder.shape:
        raise UnsupportedError(
            f"A {weight.dtype} weight {weight.shape} and a {remainder.dtype} remainder "
            f"{remainder.shape} make no master, which takes bfloat16 and int16 of one shape."
        )
    return JoinedMaster(as_dtype("float32"), weight.shape, weight, remainder)


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the remainder that `join_master` turns into this fp32 `master`."""
    if isinstance(master, JoinedMaster):
        return master.weight, master.remainder
    if master.dtype.name != "float32":
        raise UnsupportedError(
            f"Only a float32 master has a remainder, and this is {master.dtype}."
        )
    weight, remainder = (_Half(as_dtype(to), master.shape, master) for to in ("bfloat16", "int16"))
    return weight, remainder
