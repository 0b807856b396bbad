"""What formats with one file a rank share."""

import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import arange

PATTERN = r".*rank(?P<rank>\d+)\.pt"


def found(folder, *names):
    for name in names:
        (folder / name).touch()
    return kit.find_rank_files(kit.Location.of(folder), PATTERN)


def saved(folder, *trees):
    for rank, tree in enumerate(trees):
        torch.save(tree, folder / f"{rank}.pt")
    location = kit.Location.of(folder)
    return [kit.load_torch_save((location / f"{r}.pt").open()) for r in range(len(trees))]


def test_sets_are_told_apart_and_ordered_by_number(tmp_path):
    names = [f"model_rank{rank}.pt" for rank in range(12)]
    model, optim = found(tmp_path, *names, "optim_rank00.pt", "optim_RANK01.PT", "._rank0.pt")
    assert [file.name for file in model.complete(12)] == names
    assert len(optim.complete()) == 2


@pytest.mark.parametrize(
    ("ranks", "count", "message"),
    [
        ([0, 2], None, "lacks rank01.pt"),
        ([0, 1], 3, "lacks rank02.pt"),
        ([0, 10**12], None, "and 999999999994 more"),
        ([0, 1, 2], 2, "also has rank02.pt"),
    ],
)
def test_only_a_full_set_is_accepted(tmp_path, ranks, count, message):
    [files] = found(tmp_path, *(f"rank{rank:02}.pt" for rank in ranks))
    with pytest.raises(ckptreg.CkptregError, match=message):
        files.complete(count)


def test_two_files_for_one_rank_are_refused(tmp_path):
    with pytest.raises(kit.DamagedError, match="both rank 1"):
        found(tmp_path, "rank1.pt", "rank01.pt")


def test_what_differs_is_the_ranks_own_and_goes_back(tmp_path):
    trees = saved(
        tmp_path,
        *(
            {
                "step": 3,
                "empty": {},
                "ema": arange(100_000),
                "buffer": arange(100_000) + rank,
                "state": {"epoch": 1, "rng": arange(4) + rank, f"only_{rank}": True},
                "history": [{"loss": 1.0, "seen": rank}, 5],
            }
            for rank in range(2)
        ),
    )
    shared, own = kit.separate_rank_state(trees)
    assert list(shared) == ["step", "empty", "ema", "state"]
    assert shared["state"] == {"epoch": 1}
    assert [shard.rank for shard in shared["ema"].shards] == [0, 1]
    assert own[1]["history"] == [{"loss": 1.0, "seen": 1}, 5]
    for rank, tree in enumerate(trees):
        again = kit.with_rank_state(shared, kit.Checkpoint(rank_state=own), rank)
        assert kit.trees.same(again, tree)


@pytest.mark.parametrize("tree", [{}, {"a": [1, (2, {})], "b": None}])
def test_equal_trees_have_no_rank_state(tree):
    assert kit.separate_rank_state([tree, tree]) == (tree, ())


def test_join_makes_one_value_of_the_ranks_parts():
    def join(path, held):
        return sum(held.values()) if path == ("a", "n") else NotImplemented

    trees = [{"a": {"n": 1}}, {"a": {"n": 2}}]
    assert kit.separate_rank_state(trees, join) == ({"a": {"n": 3}}, ())


def test_replicas_that_disagree_are_reported_and_the_first_is_kept(tmp_path):
    copies = [tree["w"] for tree in saved(tmp_path, {"w": arange(3)}, {"w": arange(3) + 0.5})]
    checkpoint = kit.Checkpoint({"w": kit.replicated(copies, "w")})
    report = ckptreg.write(checkpoint, tmp_path / "out.pt", "fsdp-full")
    assert "replicas of model/w disagree" in report.notes[0].message
    assert torch.load(tmp_path / "out.pt")["w"].tolist() == [0, 1, 2]
