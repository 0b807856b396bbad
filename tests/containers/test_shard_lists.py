"""The lists of all ranks' shards in a ShardedTensor are pickled once, and passed over when read."""

import io

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec

import ckptreg
from ckptreg.checkpoint import trees
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.storage.location import Location
from ckptreg.tensor import Memory
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus import Case

RANKS = 20


def count_records(tree):
    return sum(repr(node).endswith("ShardMetadata object>") for _, node in trees.walk(tree))


def test_only_a_ranks_own_shards_are_read_from_torchs_file():
    source = Location.of(min(Case("ranks-shardedtensor").entry.rglob("model*"))).open()
    whole, short = (load_torch_save(source, shard_lists=wanted) for wanted in (True, False))
    assert list(trees.tensors(short)) == list(trees.tensors(whole))
    assert 0 < count_records(short) < count_records(whole)


@pytest.mark.parametrize(
    "tree",
    [
        {"spec": EnumerableShardingSpec([ShardMetadata([n], [1], "rank:0/cpu") for n in range(4)])},
        {"shards": ["a"], "more": {"shards": ["a", "a"], "size": 2}},
    ],
    ids=["a spec", "texts"],
)
def test_such_a_list_outside_a_sharded_tensor_is_kept(tree):
    torch.save(tree, saved := io.BytesIO())
    source = Memory(saved.getvalue())
    assert trees.same(load_torch_save(source, shard_lists=False), load_torch_save(source))


def test_torch_unpickles_every_ranks_list(tmp_path, monkeypatch):
    """The last ranks hold nothing of `few`, so in their files the later lists lie elsewhere."""
    state = {"few": arange(RANKS - 2, 2), "all": arange(2 * RANKS, 3)}
    checkpoint = ckptreg.Checkpoint.from_state_dict(state)
    ckptreg.write(checkpoint, tmp_path, "sharded-tensor", layout=f"dp={RANKS}", fsync=False)
    assert_same_tree({k: t.read() for k, t in ckptreg.read(tmp_path).model.items()}, state)

    states = []  # torch's own method wants a process group of that size
    monkeypatch.setattr(sharded_tensor.ShardedTensor, "__setstate__", lambda _, s: states.append(s))
    for rank in range(RANKS):
        torch.load(next(tmp_path.glob(f"model*_rank_{rank}.pt")), weights_only=False)
        [local], metadata, group, spec, _ = states[-1]
        assert group.local_rank == rank
        assert torch.equal(local.tensor, state["all"][2 * rank :][:2])
        assert metadata.shards_metadata[rank] == local.metadata
        assert spec.build_metadata(metadata.size, metadata.tensor_properties) == metadata
