"""DCP's variants and nestings: torch writes what we read, and loads what we write."""

import collections
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import traverse_state_dict_v_2_3
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import torch_save_to_dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ckptreg
from tests.support import judges
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus import Case
from tests.support.training import trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def named_state(flat=False):
    return get_state_dict(*trained(), options=StateDictOptions(flatten_optimizer_state_dict=flat))


NESTINGS = {
    "torchtitan": lambda m, o: {**m, "optimizer": o, "train_state": {"step": torch.tensor(2)}},
    "xtuner": lambda m, o: {"model": m, "optimizer": o},
    "lightning": lambda m, o: {"state_dict": m, "optimizer_0": o},
    "stateful": lambda m, o: {"app": {"model": m, "optim": o}, "step": 2},
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("trainer", NESTINGS)
def test_each_trainers_nesting_is_found_and_kept(trainer, flat, tmp_path):
    model, optimizer = named_state(flat)
    state = NESTINGS[trainer](model, optimizer)
    dcp.save(state, checkpoint_id=tmp_path / "in")
    checkpoint = ckptreg.read(tmp_path / "in")
    assert list(checkpoint.model) == list(model)
    assert set(checkpoint.optimizer.state["0.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
    ckptreg.convert(tmp_path / "in", tmp_path / "between", dst_fmt="safetensors")
    ckptreg.convert(tmp_path / "between", tmp_path / "out", dst_fmt="dcp", layout="dp=3")
    assert_same_tree(judges.load_dcp(tmp_path / "out"), state)


@pytest.mark.parametrize("flat", [False, True])
def test_the_optimizer_is_flattened_and_nested_as_torch_does(flat, tmp_path):
    dcp.save(NESTINGS["xtuner"](*named_state(not flat)), checkpoint_id=tmp_path / "in")
    ckptreg.write(tmp_path / "in", tmp_path / "out", flatten_optimizer=flat)
    assert_same_tree(judges.load_dcp(tmp_path / "out")["optimizer"], named_state(flat)[1])


@pytest.mark.parametrize(
    "options",
    [
        {"_extensions": [ZStandard()]},
        {"serialization_format": SerializationFormat.SAFETENSORS},
        {"single_file_per_rank": False},
    ],
    ids=["zstd", "safetensors", "a file an item"],
)
def test_variants_with_tensors_larger_than_the_budget(options, tmp_path):
    model = {"large": arange(900, 700), "columns": arange(30, 20).t().contiguous(), "s": arange()}
    state = {"model": model, "step": 3, "pair": (arange(2), 1)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "in", **options))
    ckptreg.convert(tmp_path / "in", tmp_path / "out.pt", dst_fmt="fsdp-full", max_memory="1M")
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), state)


def test_a_column_major_item(tmp_path):
    dcp.save({"w": arange(30, 20).t()}, checkpoint_id=tmp_path)
    assert_same_tree(ckptreg.read(tmp_path).model["w"][3:9].read(), arange(30, 20).t()[3:9])


def test_old_and_new_flattening_give_one_tree(tmp_path, monkeypatch):
    model, optimizer = named_state()
    state = {"model": model, "optim": optimizer, "sched": {"lrs": [1.0], "sub": [{"a": 1}]}}
    dcp.save(state, checkpoint_id=tmp_path / "new")
    monkeypatch.setitem(
        flatten_state_dict.__globals__, "traverse_state_dict", traverse_state_dict_v_2_3
    )
    dcp.save(state, checkpoint_id=tmp_path / "old")
    assert "sched" in dcp.FileSystemReader(tmp_path / "old").read_metadata().state_dict_metadata
    for version in "old", "new":
        assert_same_tree(ckptreg.read(tmp_path / version).to_state_dict(), state)


def test_gives_the_tree_of_torch_save_to_dcp(tmp_path):
    source = Case("full-fsdp1").entry
    torch_save_to_dcp(source, tmp_path / "theirs")
    ckptreg.convert(source, tmp_path / "ours", dst_fmt="dcp")
    assert_same_tree(judges.load_dcp(tmp_path / "ours"), judges.load_dcp(tmp_path / "theirs"))


@pytest.mark.parametrize("by_torch", [False, True])
def test_integer_optimizer_keys_come_back_and_attach(by_torch, tmp_path):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "in.pt")
    if by_torch:
        torch_save_to_dcp(tmp_path / "in.pt", tmp_path / "dcp")
    else:
        ckptreg.convert(tmp_path / "in.pt", tmp_path / "dcp", dst_fmt="dcp", layout="dp=2")
    ckptreg.convert(tmp_path / "dcp", tmp_path / "out.pt", dst_fmt="fsdp-full")
    fresh_model, fresh = trained(steps=0)
    fresh.load_state_dict(judges.load_full(tmp_path / "out.pt")["opt"])
    for old, new in zip(model.parameters(), fresh_model.parameters(), strict=True):
        assert_same_tree(fresh.state[new], optimizer.state[old])


def test_what_torchs_flattening_forgets_survives(tmp_path):
    extra = {"empty": {}, "by_id": {3: {}, 4: [arange(2), {}]}, "n": collections.Counter([7, 7])}
    state = {"model": {"w": arange(2)}, **extra}
    ckptreg.write(ckptreg.Checkpoint.from_state_dict(state), tmp_path / "out", "dcp")
    assert_same_tree(ckptreg.read(tmp_path / "out").to_state_dict(), state)
    target = {"n": {7: 0}, "by_id": {4: [torch.zeros(2)]}}
    dcp.load(target, checkpoint_id=tmp_path / "out")
    assert_same_tree(target["by_id"][4][0], arange(2))


def test_two_entries_with_one_flat_key_are_refused(tmp_path):
    checkpoint = ckptreg.Checkpoint(extra={"a.b": 1, "a": {"b": 2}})
    with pytest.raises(ckptreg.CkptregError, match=r"DCP key 'a\.b'"):
        ckptreg.write(checkpoint, tmp_path / "out", "dcp")


def test_accelerates_folders_are_one_checkpoint(tmp_path):
    model, optimizer = named_state()
    saved = {
        "pytorch_model_fsdp_0": {"model": model},
        "optimizer_0": {"optimizer": optimizer},
        "pytorch_model_fsdp_1": {"model": {"critic": arange(3)}},
    }
    for name, state in saved.items():
        dcp.save(state, checkpoint_id=tmp_path / "in" / name)
    torch.save({"last_epoch": 2}, tmp_path / "in/scheduler.bin")
    checkpoint = ckptreg.read(tmp_path / "in")
    assert (list(checkpoint.model), checkpoint.optimizer.keys[0]) == (list(model), "0.weight")
    ckptreg.convert(tmp_path / "in", tmp_path / "out", layout="dp=2", strict=True)
    for name, state in saved.items():
        assert_same_tree(judges.load_dcp(tmp_path / "out" / name), state)
    assert torch.load(tmp_path / "out/scheduler.bin") == {"last_epoch": 2}


def test_meta_and_success_are_kept_or_written_on_request(tmp_path):
    ckptreg.convert(Case("dcp-fsdp1-sharded-torch24").entry, tmp_path / "kept", layout="dp=2")
    ckptreg.write(Case("full-fsdp1").entry, tmp_path / "asked", "dcp", meta=True, success=True)
    for name, epoch in ("kept", 5), ("asked", 7):
        assert torch.load(tmp_path / name / "meta.pt") == {"epoch": epoch}
        assert (tmp_path / name / "SUCCESS").read_text() == "ok\n"
    ckptreg.write(Case("full-fsdp1").entry, tmp_path / "asked", "dcp", overwrite=True)
    assert {path.name for path in (tmp_path / "asked").iterdir()} == {".metadata", "__0_0.distcp"}


@pytest.mark.parametrize("fmt", [None, "dcp"])
@pytest.mark.parametrize("name", ["full-fsdp1", "full-int-optim-keys"])
def test_a_folder_with_only_a_full_file_opens_as_that_file(name, fmt):
    file = Case(name).entry
    assert_same_tree(ckptreg.read(file.parent, fmt).to_state_dict(), torch.load(file))


def test_a_view_of_a_larger_storage_is_split_into_quarters(tmp_path):
    view = arange(2000, 600)[100:500, 50:450].t()
    torch.save({"w": view}, tmp_path / "in.pt")
    report = ckptreg.convert(tmp_path / "in.pt", tmp_path / "out", dst_fmt="dcp", layout="dp=4")
    assert_same_tree(judges.load_dcp(tmp_path / "out"), {"w": view})
    for rank in range(4):
        assert 0 < report.files[f"__{rank}_0.distcp"] - view.nbytes // 4 < 2000


def test_with_no_layout_the_chunks_stay(tmp_path):
    def chunks(folder):
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        return {
            key: {(c.offsets, c.sizes) for c in getattr(entry, "chunks", []) if c.sizes.numel()}
            for key, entry in entries
        }

    source = Case("dcp-fsdp2-tp-2x2").entry
    assert ckptreg.convert(source, tmp_path / "out").layout == {"dp": 4}
    assert chunks(tmp_path / "out") == chunks(source)


def test_a_tie_is_recorded_beside_it_and_believed_only_if_true(tmp_path):
    ckptreg.convert(Case("full-int-optim-keys").entry, tmp_path / "dcp", dst_fmt="dcp")
    tie = {"output.weight": "tok_embeddings.weight"}
    assert ckptreg.convert(tmp_path / "dcp", tmp_path / "a.pt", dst_fmt="fsdp-full").aliases == tie
    sidecar = json.loads((tmp_path / "dcp/ckptreg.json").read_text())
    sidecar["aliases"] = {"layers.1.w1.weight": "layers.0.w1.weight"}
    (tmp_path / "dcp/ckptreg.json").write_text(json.dumps(sidecar))
    report = ckptreg.convert(tmp_path / "dcp", tmp_path / "b.pt", dst_fmt="fsdp-full")
    assert "Both are kept" in report.warnings[0]
    assert_same_tree(judges.load_full(tmp_path / "b.pt"), judges.load_full(tmp_path / "a.pt"))


@pytest.mark.parametrize(
    ("case", "lost", "named"),
    [
        ("dcp-fsdp2-world3", ".metadata", "has no .metadata"),
        ("dcp-fsdp2-world3", "__2_0.distcp", "__2_0.distcp"),
        ("dcp-hsdp-2x2-rank-metadata", "__3.metadata", "__3.metadata"),
        ("dcp-hf-safetensors-sharded", "shard-00002*", "shard-00002"),
    ],
)
def test_a_lost_file_is_named(case, lost, named, tmp_path):
    shutil.copytree(Case(case).entry, tmp_path / "in", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(ckptreg.CkptregError, match=named):
        ckptreg.read(tmp_path / "in")


@pytest.mark.parametrize("flat", [False, True])
def test_layers_that_one_rank_lists_backwards_keep_their_order(flat, tmp_path):
    names = ["layers.1.weight", "layers.0.weight"]
    optimizer = {
        "state": {name: {"exp_avg": torch.ones(2)} for name in names},
        "param_groups": [{"lr": 0.1, "params": names}],
    }
    state = {"model": {name: torch.ones(2) for name in names}, "optimizer": optimizer}
    ckptreg.write(state, tmp_path / "out", "dcp", flatten_optimizer=flat)
    found = ckptreg.read(tmp_path / "out")
    assert list(found.model) == list(found.optimizer.param_groups[0]["params"]) == names
