"""OLMo-core's step folders, against a step that its Trainer wrote. See make_olmo_core.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import assert_same_tree, labelled

RUN = Path(__file__).parent / "folders/olmo_core"
EXPORTS = json.loads((RUN / "exports.json").read_text())
pytestmark = pytest.mark.slow


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(RUN / "step2", tmp_path / "step2")


def assert_has_state(folder):
    expected, found = load_file(RUN / "expected.safetensors"), labelled(ckptreg.read(folder))
    assert_same_tree({key: found[key] for key in expected}, expected)


def trainer_state(folder):
    return torch.load(folder / "train/rank0.pt", weights_only=False)


def dcp_keys(folder):
    return kit.load_dcp(kit.Location.of(folder / "model_and_optim")).entries.keys()


def model_folder(folder, name, change=None):
    """A model with the names, shapes and settings that OLMo-core gave it."""
    folder.mkdir()
    model = json.loads(json.dumps(EXPORTS[name]["model"]))
    if change:
        change(model)
    weights = {key: torch.rand(shape) for key, shape in EXPORTS[name]["shapes"].items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "olmo_core_config.json").write_text(json.dumps({"model": model}))
    return folder


def test_a_run_stays_a_step_folder(cli, step, tmp_path):
    result = cli("convert", tmp_path, tmp_path / "out", "--verify", "--strict", "--layout", "dp=2")
    assert result.code == 0, result.err
    assert_has_state(tmp_path / "out")
    for name in "train/rank0.pt", "config.json", ".metadata.json":
        assert (tmp_path / "out" / name).read_bytes() == (step / name).read_bytes()


def test_another_trainers_run_gets_the_state_that_the_loader_asks_for(cli, step, tmp_path):
    full, out = tmp_path / "full.pt", tmp_path / "out"
    assert cli("convert", step, full, "--to", "fsdp-full", "-w", "names=hf").code == 0
    assert "model.norm.weight" in ckptreg.read(full).model
    result = cli("convert", full, out, "--to", "olmo-core", "--verify")
    assert "starts its warm-up again" in result.err
    options = "-w", "tokens=32", "-w", 'data_loader={"seed": 3}', "--overwrite"
    assert cli("convert", full, out, "--to", "olmo-core", "--strict", *options).code == 0
    assert_has_state(out)
    ours, theirs = trainer_state(out), trainer_state(step)
    for key in "global_step", "global_train_tokens_seen", "epoch":
        assert ours[key] == theirs[key]
    assert ours["data_loader"].keys() <= theirs["data_loader"].keys()
    assert ours["data_loader"]["seed"] == 3
    assert dcp_keys(out) >= dcp_keys(step)


def test_an_export_has_no_training_state(step, tmp_path):
    ckptreg.convert(step, tmp_path / "dcp", dst_fmt="dcp")
    drop = [ckptreg.transforms.drop("optimizer", "extra")]
    for source in step, tmp_path / "dcp":
        out = tmp_path / f"{source.name}-hf"
        ckptreg.convert(source, out, dst_fmt="hf", transforms=drop, strict=True)
        assert not (out / "train").exists()
    assert not (tmp_path / "step2-hf/.metadata.json").exists()


@pytest.mark.parametrize("name", EXPORTS)
def test_the_settings_are_those_that_gave_equal_logits(name, tmp_path):
    ckptreg.convert(model_folder(tmp_path / "in", name), tmp_path / "out", dst_fmt="hf")
    made = json.loads((tmp_path / "out/config.json").read_text())
    # Here the head has values of its own.
    assert made == {**EXPORTS[name]["export"], "tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model["block"].update(name="reordered_norm"), "the block reordered_norm"),
        (lambda model: model["block"]["sequence_mixer"].update(clip_qkv=8), "clip_qkv"),
        (lambda model: model["block"]["layer_norm"].update(name="default"), "RMSNorm"),
        (lambda model: model.update(embed_scale=2.0), "embed_scale"),
        (lambda model: model.update(n_layers="many"), "OLMo-core's settings"),
    ],
)
def test_a_model_that_transformers_lacks_is_refused(cli, tmp_path, change, cause):
    source = model_folder(tmp_path / "in", "llama3", change)
    result = cli("convert", source, tmp_path / "out", "--to", "hf")
    assert result.code == 2
    assert cause in result.err


def test_layers_keep_their_windows_when_they_move(cli, tmp_path):
    source = model_folder(tmp_path / "in", "olmo3")
    assert cli("convert", source, tmp_path / "cut", "--layers", "2,0").code == 0
    assert cli("convert", tmp_path / "cut", tmp_path / "out", "--to", "hf").code == 0
    made = json.loads((tmp_path / "out/config.json").read_text())
    assert made["layer_types"] == ["full_attention", "sliding_attention"]


@pytest.mark.parametrize("part", ["train", "model_and_optim", ".metadata.json"])
def test_a_missing_part_is_named(cli, step, tmp_path, part):
    (step / part).rename(tmp_path / "moved")
    result = cli("convert", step, tmp_path / "out")
    assert result.code == 2
    assert part in result.err


@pytest.mark.parametrize(
    ("change", "cause"), [({"global_step": 7}, "different steps"), ({"world_size": 2}, "rank1.pt")]
)
def test_a_trainer_state_of_another_save_is_refused(cli, step, tmp_path, change, cause):
    torch.save(trainer_state(step) | change, step / "train/rank0.pt")
    assert cause in cli("convert", step, tmp_path / "out").err
    assert cli("convert", step, tmp_path / "out", "-r", "check_steps=false").code == 0
