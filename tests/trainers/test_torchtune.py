"""torchtune's output folders, against runs that its recipes wrote. See make_torchtune.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from tests.support.compare import assert_same_tree, labelled

FOLDER = Path(__file__).parent / "folders/torchtune"
RECIPE = "recipe_state/recipe_state.pt"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FOLDER / "full", tmp_path / "run")


def restate(run, **changes):
    torch.save(torch.load(run / RECIPE) | changes, run / RECIPE)


def halves(rows):
    """Rows of heads of size 4 in transformers' order."""
    return rows.view(-1, 2, 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)


@pytest.mark.parametrize("name", ["full", "in-backward"])
def test_moments_get_the_rows_of_their_weights(name, tmp_path):
    expected, found = (
        load_file(FOLDER / f"{name}.safetensors"),
        labelled(ckptreg.read(FOLDER / name)),
    )
    for label in "model/{}.weight", "optim/{}.weight/exp_avg":
        own = expected[label.format("layers.0.attn.q_proj")]
        assert torch.equal(found[label.format("model.layers.0.self_attn.q_proj")], halves(own))
    ckptreg.convert(
        FOLDER / name, tmp_path / "out", None, "dcp", dst_options={"names": "torchtune"}
    )
    found = labelled(ckptreg.read(tmp_path / "out"))
    assert_same_tree({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize("name", ["full", "in-backward", "lora"])
def test_a_run_is_written_as_the_recipe_wrote_it(cli, name, tmp_path):
    result = cli("convert", FOLDER / name, tmp_path / "out", "--verify", "--strict")
    assert result.code == 0, result.err
    for file in RECIPE, *(["epoch_1/adapter_model.pt"] if name == "lora" else []):
        assert_same_tree(torch.load(tmp_path / "out" / file), torch.load(FOLDER / name / file))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_another_trainers_run_gets_the_recipes_positions_and_rows(cli, name, tmp_path):
    assert (
        cli("convert", FOLDER / name, tmp_path / "dcp", "--to", "dcp", "--drop", "extra").code == 0
    )
    command = "convert", tmp_path / "dcp", tmp_path / "out", "--to", "torchtune", "--verify"
    assert "starts the warm-up again" in cli(*command, "--dry-run").err
    assert cli(*command, "-w", "epochs=2", "--strict").code == 0
    ours, theirs = torch.load(tmp_path / "out" / RECIPE), torch.load(FOLDER / name / RECIPE)
    assert_same_tree(ours["optimizer"], theirs["optimizer"])
    assert ours.keys() >= theirs.keys()
    assert (ours["epochs_run"], ours["steps_run"]) == (2, 4)


def test_a_lora_run_gives_its_adapter_or_its_merged_weights(tmp_path):
    epoch = FOLDER / "lora/epoch_1"
    for source, fmt, ours, theirs in [
        (epoch, "peft", "adapter_model.safetensors", "adapter_model.safetensors"),
        (epoch.parent, "hf", "model.safetensors", "model-00001-of-00001.safetensors"),
    ]:
        ckptreg.convert(source, tmp_path / fmt, dst_fmt=fmt)
        assert_same_tree(load_file(tmp_path / fmt / ours), load_file(epoch / theirs))
    own = load_file(FOLDER / "lora.safetensors")["optim/layers.0.attn.k_proj.lora_b.weight/exp_avg"]
    name = "optim/base_model.model.model.layers.0.self_attn.k_proj.lora_B.weight/exp_avg"
    assert torch.equal(labelled(ckptreg.read(epoch.parent))[name], halves(own))


def test_step_folders_hold_their_own_recipe_state(cli, run, tmp_path):
    assert cli("convert", run, tmp_path / "out", "-w", "variant=step", "--verify").code == 0
    assert torch.load(tmp_path / "out/step_4/recipe_state.pt")["steps_run"] == 4
    renamed = (tmp_path / "out/step_4").rename(tmp_path / "out/step_6")
    assert "is that of step_4" in cli("convert", renamed, tmp_path / "x", "--to", "dcp").err


def test_a_recipe_state_serves_only_its_own_epoch(run):
    assert ckptreg.read(run / "epoch_1").optimizer
    assert not ckptreg.read(run / "epoch_0").optimizer
    shutil.copytree(run / "epoch_0", run / "epoch_2")
    assert not ckptreg.read(run).optimizer  # the run has ended
    restate(run, total_epochs=5)
    assert "Reading epoch_1" in " ".join(note.message for note in ckptreg.read(run).notes)


def test_an_epoch_alone_still_converts_to_hf(run, tmp_path):
    ckptreg.convert(run / "epoch_1", tmp_path / "out", strict=True)
    assert ckptreg.read(tmp_path / "out").origin.format == "hf"


def test_missing_and_foreign_parts_are_named(cli, run, tmp_path):
    command = "convert", run, tmp_path / "out"
    restate(run, optimizer=torch.load(FOLDER / "lora" / RECIPE)["optimizer"])
    assert "recipe_state.pt comes from another run" in cli(*command).err
    shutil.rmtree(run / "epoch_1")
    assert "the weights of epoch_1" in cli(*command).err
    (run / RECIPE).unlink()
    assert f"lacks {RECIPE}" in cli(*command, "--from", "torchtune").err


def test_an_adapter_that_torchtune_cannot_train_is_refused(cli, tmp_path):
    ckptreg.convert(FOLDER / "lora", tmp_path / "peft", dst_fmt="peft")
    command = "convert", tmp_path / "peft", tmp_path / "out", "--to", "torchtune"
    assert "-w assets=DIR" in cli(*command).err
    file = tmp_path / "peft/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_rslora": True}))
    assert "use_rslora" in cli(*command).err
