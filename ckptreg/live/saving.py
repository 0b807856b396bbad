"""The collective write: all ranks make one plan, and each step runs where its bytes are."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.checkpoint.packing import MODEL_KEYS
from ckptreg.checkpoint.torch_trees import lazy_tree
from ckptreg.engine.settings import take_settings
from ckptreg.errors import OptionError
from ckptreg.live import job
from ckptreg.live.arguments import has_rank_shards
from ckptreg.live.exchange import Exchange
from ckptreg.live.fsdp1 import is_wrapper
from ckptreg.live.joining import describe, joined
from ckptreg.live.model import LiveModel
from ckptreg.live.optimizer import LiveOptimizer
from ckptreg.live.owners import Owners
from ckptreg.pipeline.convert import convert
from ckptreg.pipeline.report import Report
from ckptreg.reading.opening import Readable
from ckptreg.reading.rules import read
from ckptreg.storage.location import PathLike
from ckptreg.tensor import RankShards, Tensor, innermost
from ckptreg.tensor.local_shards import (
    LocalShards,
    from_local_shards,
    is_dtensor,
    is_sharded_tensor,
)
from ckptreg.wording import as_function

OwnState = Callable[[], Readable]
"""Gives this rank's part of a write. It is called where every rank hears of its error."""


def own_state(state: Readable | Mapping[Any, Any], group: Any) -> tuple[OwnState, Any]:
    """Describe this rank's state, and find the group that writes it, or None if no other does."""
    own: OwnState
    try:
        checkpoint = checkpoint_of(state) if isinstance(state, Mapping) else state
        own, is_spread = (lambda: checkpoint), has_rank_shards(checkpoint)
    except Exception as error:
        nodes = trees.walk(dict(state)) if isinstance(state, Mapping) else ()
        own, is_spread = failing(error), any(_is_spread(node) for _, node in nodes)
    if group is None and not is_spread:
        return own, None
    if not job.is_distributed():
        return failing(OptionError("A collective write needs torch.distributed.")), None
    if dist.get_rank(group) < 0:
        return failing(OptionError(job.NOT_IN_GROUP)), None
    return own, dist.group.WORLD if group is None else group


def failing(error: BaseException) -> OwnState:
    """Keep an error until the other ranks can be told of it."""

    def fail() -> Readable:
        raise error

    return fail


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


@as_function("write")
def write_from_ranks(
    own: OwnState, dst: PathLike, group: Any, arguments: Mapping[str, Any]
) -> Report:
    """Write the checkpoint that the ranks' states make up. `arguments` are those of `convert`."""
    if group is None:
        return convert(own(), dst, **arguments)
    exchange = Exchange(group)
    ranks = Owners(exchange)

    @as_function("write")  # it runs in a thread of its own
    def work() -> Report:
        with ranks.session():
            checkpoint = read(own())
            if arguments.get("executor"):
                raise OptionError("A collective write takes no executor.")
            settings = take_settings(dict(arguments))
            exchange.reply_bytes = settings.block_bytes * settings.workers // 2
            ranks.require_same("the destination", os.fspath(dst))
            description = describe(checkpoint, exchange, settings.block_bytes)
        with ranks.session():
            whole = joined(exchange.all_gather(description), exchange)
            return convert(whole, dst, **{**arguments, "executor": ranks})

    return exchange.run(work)
