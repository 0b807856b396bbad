"""Naming buckets of remainders, whose values say nothing of the weights that they belong to.

Only the sizes can be checked. So every parameter must be there, in Megatron's order, and together
they must fill the buckets exactly.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Tensor
from ckptreg_plugins.trainers.megatron import remainders
from ckptreg_plugins.trainers.megatron.bucket_contents import ALIGNMENT, Bucket
from ckptreg_plugins.trainers.megatron.matching import UnnamedError

BUFFERS = (".router.expert_bias", ".router.local_tokens_per_expert")
"""The ends of the names of tensors that no optimizer has."""


def are_in(buckets: Sequence[Bucket], weights: Mapping[str, Tensor]) -> bool:
    """Whether the buckets hold remainders. Whole masters that are integers round to a weight."""
    if not buckets or not all(remainders.holds_int16s(bucket.master) for bucket in buckets):
        return False
    master = buckets[0].master
    return not any(kit.rounds_to(master[: w.numel], w.flatten()) for w in weights.values())


def units(
    buckets: Sequence[Bucket], weights: Mapping[str, Tensor], args: Mapping[str, Any]
) -> list[FlatUnit]:
    """Each bucket's contents. Both `buckets` and `weights` are in stored order."""
    buffers = Counter(bucket.rank for bucket in buckets if not bucket.number)
    chunks = args.get("virtual_pipeline_model_parallel_size")
    if chunks and len(buffers) > 1 and set(buffers.values()) != {chunks}:
        raise _unnamed("some virtual stages have no buffer, so the others' order is unknown")
    left = deque(item for item in weights.items() if not item[0].endswith(BUFFERS))
    found = [_unit(bucket, left) for bucket in buckets]
    if left:
        raise _unnamed(f"they have no room for {left[0][0]}, so some parameter was frozen")
    return found


def _unit(bucket: Bucket, left: deque[tuple[str, Tensor]]) -> FlatUnit:
    """Take from `left` the parameters that fill `bucket`."""
    params: list[Any] = []
    # `dp_reshardable` saves a chunk for each parameter. The other forms have one chunk for all.
    edges = {shard.box.offsets[0] for shard in bucket.master.shards}
    end = base = 0
    while (start := end + (base - end) % ALIGNMENT) < bucket.master.numel or (
        bucket.joined and end < bucket.master.numel
    ):
        if bucket.joined and not _is_padding(bucket, end, start):
            start = base = end  # another of the joined buckets begins here
        if start == bucket.master.numel:
            break
        if not left or start + left[0][1].numel > bucket.master.numel:
            raise _unnamed(f"the parameters do not fill {bucket}")
        name, weight = left.popleft()
        if len(edges) > 1 and start not in edges:
            raise _unnamed(f"no chunk of {bucket} starts where {name} should")
        params += [(None, (start - end,)), (name, weight.shape)]
        end = start + weight.numel
    return FlatUnit(tuple(params))


def _is_padding(bucket: Bucket, start: int, stop: int) -> bool:
    """Megatron gathers the buckets into zeros, which stay between the parameters."""
    gaps = (flat[start:stop].tobytes() for flat in bucket.slots.values())
    return stop <= bucket.master.numel and not any(map(any, gaps))


def _unnamed(reason: str) -> UnnamedError:
    return UnnamedError(
        f"its buckets hold the precision-aware optimizer's remainders, and {reason}; "
        "-r schema=FILE can name their contents"
    )
