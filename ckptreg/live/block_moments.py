"""Loading torchao's 8-bit moments into a running optimizer."""

from typing import Any

import torch

from ckptreg.checkpoint.block_moments import BlockMoment
from ckptreg.errors import UnsupportedError
from ckptreg.live.load_plan import LoadPlan
from ckptreg.tensor.local_shards import LocalShards, is_dtensor
from ckptreg.tensor.torch_bridge import torch_dtype


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def block_moment(
    moment: BlockMoment, optimizer: Any, parameter: torch.Tensor, signed: bool, plan: LoadPlan
) -> Any:
    """Have torchao's optimizer make the slot, and plan to fill in this rank's codes and scales."""
    made = optimizer._new_buffer(parameter, signed) if hasattr(optimizer, "_new_buffer") else None
    parts, local = LocalShards.of(parameter).parts, local_part(made)
    if made is not None and not parts:
        return made
    is_alike = hasattr(local, "codes") and local.codes.dtype == torch_dtype(moment.codes.dtype)
    if not (is_alike and local.block_size == moment.block and len(parts) == 1):
        plan.faults.append(
            f"The slot {moment.label} is torchao's, in {moment.codes.dtype} with a scale for each "
            f"{moment.block} values, and this optimizer keeps this rank's part in another form. "
            "Use the class that saved it, with shards of whole blocks and at least 4096 values."
        )
        return made
    try:
        own = moment.region(parts[0][0])
    except UnsupportedError as error:
        plan.faults.append(str(error))
        return made
    assert isinstance(own, BlockMoment)
    plan.fill(moment.label, own.codes, LocalShards.of(local.codes))
    plan.fill(moment.label, own.scales, LocalShards.of(local.scale))
    return made
