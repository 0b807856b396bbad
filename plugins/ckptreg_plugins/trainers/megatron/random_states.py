"""The ranks' random states in torch_dist's form, which the other forms are read into."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

from ckptreg import toolkit as kit

KEY = "rng_state"

_MOST_RANKS = 1 << 20


def sharded(
    pp: int, tp: int, args: Mapping[str, Any], state_of: Callable[[int, int], Any]
) -> dict[str, Any]:
    """Key the states by stage and tensor rank, and with expert parallelism by data rank too.

    `state_of` takes a stage and a process's rank among those of that stage.
    """
    ep = args.get("expert_model_parallel_size") or 1
    world_size = args.get("world_size") or pp * tp * ep
    if max(world_size, pp * tp) > _MOST_RANKS:
        raise ValueError(f"its args claim a job of {world_size} ranks")
    grid = (pp, tp, max(1, world_size // (pp * tp))) if ep > 1 else (pp, tp)
    return {
        f"shard_{kit.trees.dotted(at)}_{kit.trees.dotted(grid)}": state_of(
            at[0], at[1] + tp * sum(at[2:])
        )
        for at in product(*map(range, grid))
    }


def by_tensor_rank(states: Any, tp: int) -> list[Any]:
    """The first stage's state for each of `tp` ranks. Empty if they were saved for another size."""
    for end in {str(key).rpartition("_")[2] for key, _ in kit.trees.children(states)}:
        if (grid := end.split("."))[1:2] == [str(tp)]:
            keys = [f"shard_0.{rank}{'.0' * (len(grid) - 2)}_{end}" for rank in range(tp)]
            return [states[key] for key in keys] if all(key in states for key in keys) else []
    return []
