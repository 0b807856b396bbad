"""Folders that PhysicsNeMo wrote. make_physicsnemo.py also has it resume ours."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from tests.support.compare import assert_same_tree, labelled

HOME = Path(__file__).parent / "folders/physicsnemo"
MODEL = "FullyConnected"


def expected(name, model=MODEL):
    saved = load_file(HOME / f"{name}.safetensors")
    return {k.removeprefix(f"{model}/"): v for k, v in saved.items() if k.startswith(model)}


def members(path):
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            found = {each.name: archive.extractfile(each).read() for each in archive}
    else:
        with zipfile.ZipFile(path) as archive:
            found = {name: archive.read(name) for name in archive.namelist()}
    return found | {"model.pt": torch.load(io.BytesIO(found["model.pt"]))}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(HOME / "run", tmp_path / "run")


def test_the_newest_complete_epoch_is_read_with_named_moments(run):
    shutil.copy(run / f"{MODEL}.0.1.mdlus", run / f"{MODEL}.0.3.mdlus")
    assert_same_tree(labelled(ckptreg.read(run)), expected("run"))
    assert ckptreg.read(run, step="1").extra["epoch"] == 1


@pytest.mark.parametrize("name", ["run/FullyConnected.0.2.mdlus", "pair/FullyConnected.0.1.mdlus"])
def test_an_archive_alone(name, tmp_path):
    ckptreg.convert(HOME / name, tmp_path / "x.mdlus", verify=True)
    assert_same_tree(members(tmp_path / "x.mdlus"), members(HOME / name))


@pytest.mark.parametrize("model", [MODEL, "Linear"])
def test_each_model_gets_its_share_of_the_optimizer(model):
    assert_same_tree(labelled(ckptreg.read(HOME / "pair", model=model)), expected("pair", model))
    with pytest.raises(ckptreg.OptionError, match="FullyConnected, Linear"):
        ckptreg.read(HOME / "pair")


def test_the_output_is_what_physicsnemo_wrote(cli, tmp_path):
    assert cli("convert", HOME / "run", tmp_path / "out", "--strict", "--verify").code == 0
    ours, theirs = (
        [members(folder / f"{MODEL}.0.2.mdlus"), torch.load(folder / "checkpoint.0.2.pt")]
        for folder in (tmp_path / "out", HOME / "run")
    )
    assert_same_tree(ours, theirs)


def test_progress_crosses_from_another_trainer(cli, tmp_path):
    middle, out = tmp_path / "middle", tmp_path / "out"
    ckptreg.convert(HOME / "run", middle, dst_fmt="hf-trainer", verify=True)
    assert torch.load(middle / "scheduler.pt")["last_epoch"] == 6
    ckptreg.convert(middle, out, dst_fmt="physicsnemo", verify=True)
    state = torch.load(out / "checkpoint.0.2.pt")
    assert state["scheduler_state_dict"]["last_epoch"] == 6
    assert state["optimizer_state_dict"]["param_groups"][0]["lr"] == 0.01 / 8


def test_a_foreign_source_needs_its_class_and_is_told_its_epoch(cli, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.named_parameters())
    ckptreg.write(
        {"model": model, "optimizer": optimizer, "step": 9}, tmp_path / "x.pt", "fsdp-full"
    )
    command = "convert", tmp_path / "x.pt", tmp_path / "out", "--to", "physicsnemo"
    assert "-w model=" in cli(*command).err
    assert "the epoch is its step, 9" in cli(*command, "-w", "model=Net", "--verify").err
    assert torch.load(tmp_path / "out/checkpoint.0.9.pt")["scheduler_state_dict"]["last_epoch"] == 9


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("run/checkpoint.0.2.pt", "checkpoint.0.3.pt", "lacks FullyConnected.0.3.mdlus"),
        ("run/checkpoint.0.1.pt", "checkpoint.0.2.pt", "it is at epoch 1"),
        ("run/checkpoint.0.2.pt", "checkpoint.1.2.pt", "model-parallel"),
        ("pair/checkpoint.0.1.pt", "checkpoint.0.1.pt", "another run"),
    ],
)
def test_a_part_that_does_not_belong_is_refused(run, source, name, message):
    shutil.copy(HOME / source, run / name)
    with pytest.raises(ckptreg.CkptregError, match=message):
        ckptreg.read(run, step=name.split(".")[2])
