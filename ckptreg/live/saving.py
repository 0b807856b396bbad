"""The collective write: all ranks make one plan, and each step runs where its bytes are."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.checkpoint.packing import MODEL_KEYS
from ckptreg.checkpoint.torch_trees import lazy_tree
from ckptreg.engine.executors.collective import Collective
from ckptreg.engine.settings import take_settings
from ckptreg.engine.steps import Copy
from ckptreg.engine.worker import Step
from ckptreg.errors import OptionError
from ckptreg.live import job
from ckptreg.live.exchange import Exchange, RankMemory
from ckptreg.live.fsdp1 import is_wrapper
from ckptreg.live.joining import describe, joined
from ckptreg.live.model import LiveModel
from ckptreg.live.optimizer import LiveOptimizer
from ckptreg.pipeline.convert import convert
from ckptreg.pipeline.report import Report
from ckptreg.reading.opening import Readable
from ckptreg.reading.rules import read
from ckptreg.storage.location import PathLike
from ckptreg.tensor import Box, RankShards, Tensor, Window, innermost
from ckptreg.tensor.local_shards import (
    LocalShards,
    from_local_shards,
    is_dtensor,
    is_sharded_tensor,
)
from ckptreg.wording import as_function


def checkpoint_for_write(state: Mapping[Any, Any], group: Any) -> Checkpoint:
    """Call `checkpoint_of`. In a collective write, a failure is also sent to the other ranks."""
    try:
        return checkpoint_of(state)
    except Exception:
        if group is None and not any(_is_spread(node) for _, node in trees.walk(dict(state))):
            raise
        with job.ranks_of(group).session():
            raise


def _is_spread(node: Any) -> bool:
    """Whether a node is spread over ranks. This looks at types alone, so that it cannot fail."""
    if isinstance(node, nn.Module):
        return any(map(_is_spread, node.parameters())) or any(map(is_wrapper, node.modules()))
    if isinstance(node, Tensor):
        return isinstance(innermost(node), RankShards)
    return is_dtensor(node) or is_sharded_tensor(node)


def checkpoint_of(state: Mapping[Any, Any]) -> Checkpoint:
    """Describe a state dict that may also hold models, optimizers, a scheduler and the like."""
    tree = dict(state)
    models = {
        path: LiveModel(node) for path, node in trees.walk(tree) if isinstance(node, nn.Module)
    }
    optimizers: dict[trees.Path, trees.Path] = {}  # the first of each model

    def saved(path: trees.Path, node: Any) -> Any:
        if type(node) in (dict, OrderedDict):
            return trees.like(node, ((key, saved((*path, key), node[key])) for key in node))
        if type(node) in (list, tuple):
            return type(node)(saved((*path, index), item) for index, item in enumerate(node))
        if isinstance(node, nn.Module):
            entries = models[path].entries.items()
            return {
                k: from_local_shards(v) if isinstance(v, LocalShards) else v for k, v in entries
            }
        if isinstance(node, torch.optim.Optimizer):
            ids = {id(parameter) for group in node.param_groups for parameter in group["params"]}
            owner = next((at for at, model in models.items() if ids <= model.members.keys()), None)
            if owner is None:
                raise OptionError(
                    f"The model that {trees.dotted(path)!r} optimizes must be beside it, by itself."
                )
            optimizers.setdefault(owner, path)
            return LiveOptimizer(node, models[owner]).state_dict()
        return node.state_dict() if callable(getattr(node, "state_dict", None)) else node

    tree = saved((), tree)
    # Of several modules, an EMA or a loss must not be taken for the one that is trained.
    candidates = [path for path, model in models.items() if model.entries]
    main = min(
        candidates, key=lambda at: (at not in optimizers, at[-1] not in MODEL_KEYS), default=None
    )
    return Checkpoint.from_tree(lazy_tree(tree), main, optimizers.get(main or ()))


def write_together(
    source: Readable, place: PathLike, group: Any, options: Mapping[str, Any]
) -> Report:
    """Write the checkpoint that the ranks' sources make up. `options` are those of `convert`."""
    with job.ranks_of(group).session():
        if not job.is_distributed() or options.get("executor"):
            raise OptionError("A collective write needs torch.distributed, and takes no executor.")
        settings = take_settings(dict(options))
        own, dst = read(source), os.fspath(place)
    exchange = Exchange(group, settings.block_bytes * settings.workers // 2)
    ranks = _Owners(exchange.rank, exchange.size, exchange.all_gather)

    @as_function("write")  # it runs in a thread of its own
    def work() -> Report:
        with ranks.session():
            ranks.require_same("the destination", dst)
            description = describe(own, exchange, settings.block_bytes)
        with ranks.session():
            whole = joined(exchange.all_gather(description), exchange)
            return convert(whole, dst, **{**options, "executor": ranks})

    return exchange.run(work)


class _Owners(Collective):
    def own_steps(self, steps: Sequence[Step]) -> Sequence[int]:
        owners = [
            _owner(s.tensor, s.box, i) if isinstance(s, Copy) else None for i, s in enumerate(steps)
        ]
        free = [index for index, owner in enumerate(owners) if owner is None]
        mine = [free[index] for index in super().own_steps([steps[index] for index in free])]
        return sorted([*mine, *(index for index, owner in enumerate(owners) if owner == self.rank)])


def _owner(tensor: Tensor, box: Box, turn: int) -> int | None:
    """Find the rank that holds most of a box. Ranks that hold as much take turns."""
    while parts := list(tensor.input_boxes(box)):
        most = max(part.numel for _, part in parts)
        largest = [pair for pair in parts if pair[1].numel == most]
        tensor, box = largest[turn % len(largest)]
    source = tensor.source if isinstance(tensor, Window) else None
    return source.rank if isinstance(source, RankMemory) else None
