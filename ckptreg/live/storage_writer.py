"""A storage writer for `torch.distributed.checkpoint`, over any format.

DCP hands a writer flat keys, and not its process group. So the coordinator's plan names a private
group, each rank nests its own state again, and the ranks then write as `ckptreg.write` does.
"""

import dataclasses
import io
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, ClassVar, NamedTuple
from uuid import uuid4

import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.futures import Future

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.errors import OptionError
from ckptreg.live import job
from ckptreg.live.arguments import convert_arguments
from ckptreg.live.background import private_group
from ckptreg.live.saving import write_from_ranks
from ckptreg.pipeline.report import Report
from ckptreg.storage.location import PathLike
from ckptreg.tensor import Box, Memory
from ckptreg.tensor.local_shards import LocalShards, from_local_shards

_OTHER_WRITERS_PLAN = (
    "The planner has cached another storage writer's plan. "
    "Use a planner without enable_plan_caching."
)


class _Member(NamedTuple):
    """A rank's place in the private group of a save."""

    name: str
    rank: int
    size: int


class StorageWriter(storage.StorageWriter):
    """`dcp.save(state, storage_writer=StorageWriter(dst, fmt))` writes any format.

    `options` are those of `write`, less `group`: the ranks are those of the save.
    """

    # A planner that caches its plans gives the ranks an earlier save's, with the name in them.
    _cached_name: ClassVar[str] = ""
    _uses: ClassVar[Counter[str]] = Counter()

    def __init__(self, dst: PathLike | None = None, fmt: str | None = None, **options: Any) -> None:
        if "group" in options:
            raise OptionError("StorageWriter takes no group. Give dcp.save a process_group.")
        self._dst, self._arguments = dst, convert_arguments(fmt, options)
        self.report: Report | None = None
        """The report of the last save that this process made."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._dst = checkpoint_id

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.report = None
        if self._dst is None:
            raise OptionError("Give StorageWriter a destination, or dcp.save a checkpoint_id.")
        is_alone = not job.is_distributed() or dist.get_world_size() == 1
        if not (kwargs.get("use_collectives", True) or is_alone):
            raise OptionError("The ranks write one checkpoint, which needs use_collectives=True.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # The final plan gives each replica to one rank, which hides ties and ranks that differ.
        self._local_plan = plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        are_new = all(getattr(plan, "usable", True) for plan in plans)
        name = uuid4().hex if are_new else self._cached_name
        if not name:  # DCP tells all ranks now. Later, those with new plans would wait for the rest
            raise OptionError(_OTHER_WRITERS_PLAN)
        return [
            dataclasses.replace(plan, storage_data=_Member(name, rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[storage.WriteResult]]:
        group = self._connect(plan.storage_data, planner)
        own = partial(_checkpoint_of, self._local_plan, planner)
        assert self._dst is not None
        self.report = write_from_ranks(own, self._dst, group, self._arguments)
        done: Future[list[storage.WriteResult]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        """Do nothing: `write_data` has published the checkpoint."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def _connect(self, member: Any, planner: Any) -> Any:
        """Return the private group of this save, or None if it has one rank."""
        if not isinstance(member, _Member):
            raise OptionError(_OTHER_WRITERS_PLAN)
        name, rank, size = member
        if getattr(planner, "_enable_plan_caching", False):
            StorageWriter._cached_name = name
            self._uses[name] += 1
        return private_group(f"{name}/{self._uses[name]}", rank, size) if size > 1 else None


def _checkpoint_of(plan: SavePlan, planner: Any) -> Checkpoint:
    """Nest this rank's flat entries again. The planner gives each value, and may change it."""
    if not getattr(plan, "usable", True):  # it is cached, and only says that nothing has changed
        uncached = copy(planner)
        uncached._enable_plan_caching = False
        plan = uncached.create_local_plan()
    paths = plan.planner_data
    items = defaultdict(list)
    for item in plan.items:
        items[item.index.fqn].append(item)
    paths = paths if isinstance(paths, dict) else {}  # a planner may keep data of its own there
    tree = unflatten_state_dict(
        {key: _value_of(each, planner) for key, each in items.items()},
        {key: paths.get(key, (key,)) for key in items},
    )
    for _, node in trees.walk(tree):
        _restore_positions(node)
    return Checkpoint.from_tree(tree)


def _value_of(items: Sequence[WriteItem], planner: Any) -> Any:
    """Return the plain value, or the lazy tensor, that one key's items make up."""
    first, values = items[0], list(map(planner.resolve_data, items))
    if isinstance(values[0], io.BytesIO):
        return load_torch_save(Memory(values[0].getvalue(), first.index.fqn))
    described = [item.tensor_data for item in items if item.tensor_data]
    boxes = [Box(tuple(each.chunk.offsets), tuple(each.chunk.sizes)) for each in described]
    parts = [(box, value.detach()) for box, value in zip(boxes, values, strict=True)]
    shape = tuple(described[0].size)
    is_spread = first.type == WriteItemType.SHARD or boxes != [Box.whole(shape)]
    return from_local_shards(LocalShards(values[0].dtype, shape, parts, is_spread))


def _restore_positions(node: Any) -> None:
    """Key an optimizer's state by the integers of its `params` lists. DCP has made them text."""
    if isinstance(node, dict) and isinstance(groups := node.get("param_groups"), list):
        listed = [group.get("params") for group in groups if isinstance(group, dict)]
        keys = {str(key): key for params in listed if isinstance(params, list) for key in params}
        if keys and isinstance(state := node.get("state"), dict):
            node["state"] = {keys.get(key, key): slots for key, slots in state.items()}
