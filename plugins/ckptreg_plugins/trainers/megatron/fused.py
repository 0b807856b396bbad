"""Parameters that a rank holds as one tensor, and that torch_dist and this format hold in parts.

They are the old `GroupedMLP`'s two weights, and the projection and convolution of a gated DeltaNet.
"""

import re
from collections.abc import Mapping
from itertools import accumulate

from ckptreg import toolkit as kit
from ckptreg.toolkit import Tensor
from ckptreg_plugins.trainers.megatron.matching import State
from ckptreg_plugins.trainers.megatron.names import DELTA_PARTS

_EXPERTS = re.compile(r"(.*\.mlp)\.experts\.weight([12])")
_DELTA = re.compile(r"(.*\.self_attention)\.(in_proj|conv1d)\.weight")


def parts_of(name: str, tensor: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take apart a rank's weight or one of its slots. The rank's `weights` tell the sizes."""
    if (match := _EXPERTS.fullmatch(name)) and f"{match[1]}.router.weight" in weights:
        count, hidden = weights[f"{match[1]}.router.weight"].shape
        # The kernel views the memory as one matrix for each expert, with inputs as rows.
        width = tensor.numel // (count * hidden)
        stack = tensor.reshape(
            (count, hidden, width) if match[2] == "1" else (count, width, hidden)
        )
        return {
            f"{match[1]}.experts.local_experts.{n}.linear_fc{match[2]}.weight": stack[n].permute(
                (1, 0)
            )
            for n in range(count)
        }
    if (match := _DELTA.fullmatch(name)) and f"{match[1]}.A_log" in weights:
        heads = weights[f"{match[1]}.A_log"].numel
        values = weights[f"{match[1]}.out_proj.weight"].shape[1]
        keys = (weights[f"{match[1]}.conv1d.weight"].shape[0] - values) // 2
        sizes = [keys, keys, values, *([values, heads, heads] if match[2] == "in_proj" else ())]
        if sum(sizes) != tensor.shape[0]:
            raise kit.DamagedError(
                f"{name} has shape {tensor.shape}, and its parts have {sizes} rows."
            )
        spans = zip(DELTA_PARTS, accumulate(sizes, initial=0), sizes, strict=False)
        return {f"{name}.{part}": tensor.narrow(0, start, size) for part, start, size in spans}
    return {name: tensor}


def state_in_parts(state: State, weights: Mapping[str, Tensor]) -> State:
    """Take a rank's optimizer state apart as its weights are. Each part gets the scalars."""
    result: State = {}
    for name, slots in state.items():
        result |= {part: dict(slots) for part in parts_of(name, weights[name], weights)}
        for slot, value in slots.items():
            if isinstance(value, Tensor) and value.shape == weights[name].shape:
                for part, tensor in parts_of(name, value, weights).items():
                    result[part][slot] = tensor
    return result
