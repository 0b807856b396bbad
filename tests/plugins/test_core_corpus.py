"""The `dcp-*` and `full-*` cases: read, and converted under the eyes of the real loaders."""

import json
import zipfile

import pytest
import torch

import ckptreg
from tests.support import judges
from tests.support.compare import assert_same_tree, labelled
from tests.support.corpus import cases

CASES = cases("dcp-", "full-")
PLAIN = {
    "model_key": "model",
    "optimizer_key": "optimizer",
    "wrappers": "strip",
    "optimizer_by": "names",
    "flatten_optimizer": False,
}


def labelled_tree(tree):
    tensors = {f"model/{name}": tensor for name, tensor in tree["model"].items()}
    for name, slots in tree.get("optimizer", {"state": {}})["state"].items():
        tensors |= {f"optim/{name}/{slot}": value for slot, value in slots.items()}
    return tensors


def assert_groups(groups, case):
    expected = case.scalars.get("param_groups", [])
    assert len(groups) == len(expected)
    for group, wanted in zip(groups, expected, strict=True):
        assert json.loads(json.dumps({key: group[key] for key in wanted})) == wanted


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reads_bit_for_bit(case):
    checkpoint = case.read()
    assert checkpoint.origin.format == ("dcp" if case.name.startswith("dcp") else "fsdp-full")
    assert_same_tree(labelled(checkpoint), case.expected())
    assert_groups(checkpoint.optimizer.param_groups if checkpoint.optimizer else [], case)
    for key in case.scalars.keys() & {"epoch", "step"}:
        assert checkpoint.extra[key] == case.scalars[key]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("layout", [None, "dp=3", "replicate=2,dp=2"])
@pytest.mark.slow
def test_torch_loads_our_dcp(case, layout, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out", "dcp", layout=layout, **PLAIN)
    tree = judges.load_dcp(tmp_path / "out")
    assert_same_tree(labelled_tree(tree), case.expected())
    assert_groups(tree.get("optimizer", {}).get("param_groups", []), case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_torch_loads_our_full_file(case, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out.pt", "fsdp-full", **PLAIN)
    tree = judges.load_full(tmp_path / "out.pt")
    assert_same_tree(labelled_tree(tree), case.expected())
    assert_groups(tree.get("optimizer", {}).get("param_groups", []), case)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("max_shard_size", [None, 700])
@pytest.mark.slow
def test_safetensors_loads_our_files(case, max_shard_size, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out", "safetensors", max_shard_size=max_shard_size)
    expected = {key.removeprefix("model/"): tensor for key, tensor in case.expected().items()}
    assert_same_tree(judges.load_safetensors(tmp_path / "out"), expected)
    assert_same_tree(ckptreg.read(tmp_path / "out").to_state_dict(), case.read().to_state_dict())


@pytest.mark.parametrize("case", cases("full-"), ids=str)
def test_a_full_file_comes_back_as_it_was(case, tmp_path):
    ckptreg.convert(case.entry, tmp_path / "out.pt")
    ours, theirs = judges.load_full(tmp_path / "out.pt"), torch.load(case.entry)
    assert_same_tree(ours, theirs)
    assert list(ours) == list(theirs)
    assert list(ours["model_state_dict"]) == list(theirs["model_state_dict"])
    assert ours["model_state_dict"]._metadata == theirs["model_state_dict"]._metadata


@pytest.mark.parametrize(
    "case", [case for case in cases("dcp-") if (case.entry / ".metadata").exists()], ids=str
)
def test_gives_the_tree_of_dcp_to_torch_save(case, tmp_path):
    ckptreg.convert(case.entry, tmp_path / "out.pt", dst_fmt="fsdp-full")
    expected = judges.load_dcp(case.entry)
    if (case.entry / "meta.pt").exists():
        expected |= torch.load(case.entry / "meta.pt")
    assert_same_tree(judges.load_full(tmp_path / "out.pt"), expected)
