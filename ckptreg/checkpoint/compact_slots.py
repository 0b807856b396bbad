"""How the slots that are smaller than their weights follow a change: 8-bit and factored moments."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.block_moments import BlockMoment, Change, changed_moments, numbers, picked
from ckptreg.errors import UnsupportedError
from ckptreg.tensor import Tensor

Slots = Mapping[str, Any]
Followed = Iterator[tuple[str, Sequence[Any]]]
"""Slots, each with its value for every result of the change."""

# Adafactor's mean of each row and of each column, in torch and in transformers.
_FACTORS = (("row_var", "col_var"), ("exp_avg_sq_row", "exp_avg_sq_col"))
_WAY_OUT = (
    "Keep the source's names to keep the state, or give --drop optimizer to map the weights alone."
)


def compact_slots(
    weights: Sequence[Tensor], slots: Sequence[Slots], change: Change, count: int, owner: str
) -> dict[str, Sequence[Any]]:
    """The new values of such slots, for each of the `count` tensors that `change` makes."""
    return {
        **dict(_torchao(slots, change, owner)),
        **dict(_bitsandbytes(weights, slots, change, count, owner)),
        **dict(_factors(weights, slots, change, owner)),
    }


def _torchao(slots: Sequence[Slots], change: Change, owner: str) -> Followed:
    for slot in slots[0]:
        moments = [BlockMoment.of(own[slot], f"{slot} of {owner}") for own in slots]
        if any(moments):
            yield slot, [each.record for each in _changed(moments, change)]


def _bitsandbytes(
    weights: Sequence[Tensor], slots: Sequence[Slots], change: Change, count: int, owner: str
) -> Followed:
    found = [BlockMoment.in_slots(own, owner) for own in slots]
    for slot, (scales, first) in found[0].items():
        table = slot.replace("state", "qmap")
        if first.shape != weights[0].shape or table not in slots[0]:
            continue
        moments = [
            each[slot][1] if slot in each and trees.same(own[table], slots[0][table]) else None
            for each, own in zip(found, slots, strict=True)
        ]
        results = _changed(moments, change)
        yield slot, [each.codes for each in results]
        yield scales, [each.scales for each in results]
        yield table, [slots[0][table]] * count


def _changed(moments: Sequence[BlockMoment | None], change: Change) -> list[BlockMoment]:
    present = [each for each in moments if each]
    if len(present) < len(moments):
        raise UnsupportedError(
            f"The slot {present[0].label} is quantized in another way for each weight, "
            f"so they cannot become one tensor. {_WAY_OUT}"
        )
    if (results := changed_moments(present, change)) is None:
        raise UnsupportedError(
            f"The slot {present[0].label} has a scale for each {present[0].block} values, and the "
            f"new order of its rows would mix values of different scales. {_WAY_OUT}"
        )
    return results


def _factors(
    weights: Sequence[Tensor], slots: Sequence[Slots], change: Change, owner: str
) -> Followed:
    for row, column in _FACTORS:
        if not all(
            _is_factored(w, s.get(row), s.get(column)) for w, s in zip(weights, slots, strict=True)
        ):
            continue
        if (origins := _whole_matrices(weights, change)) is None:
            raise UnsupportedError(
                f"The slot {column} of {owner} is a mean over the rows of one matrix, so it cannot "
                f"follow when matrices are fused, split or transposed. {_WAY_OUT}"
            )
        width, keeps_dims = weights[0].shape[-1], slots[0][row].ndim == weights[0].ndim
        rows = Tensor.concat([own[row].flatten() for own in slots])
        columns = Tensor.concat([own[column].reshape((-1, width)) for own in slots])
        one = (1,) * keeps_dims
        yield row, [picked(rows, r.ravel()).reshape((*r.shape, *one)) for r, _ in origins]
        yield (
            column,
            [picked(columns, m.ravel()).reshape((*m.shape, *one, width)) for _, m in origins],
        )
    # transformers' Adafactor works this out from the weight again before each use.
    if len(slots) > 1 and "RMS" in slots[0]:
        yield "RMS", [slots[0]["RMS"] for _ in change(weights)]


def _is_factored(weight: Tensor, row: Any, column: Any) -> bool:
    if not (isinstance(row, Tensor) and isinstance(column, Tensor) and weight.ndim > 1):
        return False
    return row.numel * weight.shape[-1] == column.numel * weight.shape[-2] == weight.numel > 0


def _whole_matrices(weights: Sequence[Tensor], change: Change) -> list[tuple[Any, Any]] | None:
    """For each result, the source of each of its rows and of each of its matrices.

    None unless the change only reorders the rows within matrices, and stacks or unstacks them.
    """
    import numpy as np

    if len({weight.shape[-2:] for weight in weights}) > 1:
        return None
    height, width = weights[0].shape[-2:]
    starts = accumulate((weight.numel // width for weight in weights), initial=0)
    try:
        moved = change(
            [numbers(at, (*w.shape[:-1], 1)) for at, w in zip(starts, weights, strict=False)]
        )
    except (ValueError, IndexError):
        return None
    origins = []
    for rows, result in zip(moved, change(weights), strict=True):
        if result.shape[-2:] != (height, width) or rows.shape != (*result.shape[:-1], 1):
            return None
        found = np.frombuffer(rows.tobytes(), "<i4").reshape(rows.shape[:-1])
        matrices = found[..., :1] // height
        if (np.sort(found) != matrices * height + np.arange(height)).any():
            return None
        origins.append((found, matrices[..., 0]))
    return origins
