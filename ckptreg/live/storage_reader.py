"""A storage reader for `torch.distributed.checkpoint`, over any format."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import evolve
from torch.distributed.checkpoint import metadata, storage
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ckptreg.checkpoint.torch_trees import real_tree
from ckptreg.engine.settings import take_settings
from ckptreg.errors import OptionError
from ckptreg.live import job
from ckptreg.live.dcp_keys import KEEP, DcpKeys
from ckptreg.live.load_plan import Fill, run_fills
from ckptreg.tensor import Box, Tensor
from ckptreg.tensor.torch_bridge import torch_dtype
from ckptreg.verify.entries import warnings_of


class StorageReader(storage.StorageReader):
    """Lets `dcp.load` read any format. Each rank reads only its own bytes.

    `options` are the reader's, with `fmt`, `max_memory` and `jobs`.
    """

    def __init__(self, path: job.Loadable | None = None, **options: Any) -> None:
        self._settings = take_settings(options)
        self._path, self._options = path, options

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._path = checkpoint_id

    def read_metadata(self) -> metadata.Metadata:
        # The checkpoint is opened here, because dcp.load passes this method's errors to every rank.
        if self._path is None:
            raise OptionError("Give StorageReader a path, or dcp.load a checkpoint_id.")
        ranks = job.ranks_of(None)
        checkpoint = job.open_on_ranks(self._path, self._options, ranks, self._settings)
        warnings = warnings_of(checkpoint)
        extra = job.extra_of_rank(checkpoint, ranks, warnings)
        self._keys = DcpKeys(evolve(checkpoint, extra=extra))
        job.warn(warnings)
        return metadata.Metadata(_Descriptions(self._keys), planner_data=self._keys.paths)

    def set_up_storage_reader(
        self, metadata: metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            saved = self._keys.find(item.storage_index.fqn)
            if item.type == LoadItemType.BYTE_IO and saved is not KEEP:
                # The planner unpickles this. Foreign objects go as our inert records.
                torch.save(real_tree(saved), stream := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(stream.getvalue()))
        for batch in self._batches([i for i in plan.items if i.type != LoadItemType.BYTE_IO]):
            fills = [Fill(self._part(item), planner.resolve_tensor(item)) for item in batch]
            run_fills(fills, self._settings)
            for item, fill in zip(batch, fills, strict=True):
                planner.commit_tensor(item, fill.target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def _part(self, item: ReadItem) -> Tensor:
        tensor: Tensor = self._keys.find(item.storage_index.fqn)
        return tensor.region(Box(tuple(item.storage_offsets), tuple(item.lengths)))

    def _batches(self, items: Sequence[ReadItem]) -> Iterator[list[ReadItem]]:
        """Group items within the budget: a planner may allocate each one until its commit."""
        batch, size = [], 0
        for item in items:
            batch.append(item)
            if (size := size + self._part(item).nbytes) >= self._settings.max_memory:
                yield batch
                batch, size = [], 0
        yield batch


class _Descriptions(dict[str, Any]):
    """Lists the checkpoint's own keys, and also answers to the others that `DcpKeys` knows."""

    def __init__(self, keys: DcpKeys) -> None:
        super().__init__({key: _described(keys.find(key)) for key in keys.paths})
        self._known = keys

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._known.has(key)

    def __missing__(self, key: str) -> Any:
        return _described(self._known.find(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _described(saved: Any) -> Any:
    if not isinstance(saved, Tensor):
        return metadata.BytesStorageMetadata()
    # It is described as one chunk, so that torch asks for each local shard only once.
    size = torch.Size(saved.shape)
    chunk = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = metadata.TensorProperties(dtype=torch_dtype(saved.dtype))
    return metadata.TensorStorageMetadata(properties, size, [chunk])
