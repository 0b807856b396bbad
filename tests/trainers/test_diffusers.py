"""Folders that diffusers wrote, and its `from_pretrained` on ours."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.diffusers import child, classes
from tests.support.compare import assert_same_tree

HOME = Path(__file__).parent / "folders/diffusers"
STEP, FILE = HOME / "dreambooth/checkpoint-3", "diffusion_pytorch_model.safetensors"
ASK_LIBRARY = kit.ask_library

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Each child would import the libraries again."""
    monkeypatch.setattr(kit, "ask_library", lambda library, module, asked: child.describe(asked))


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(STEP, tmp_path / "step")


@pytest.fixture
def pipeline(tmp_path):
    for name in "unet", "text_encoder":
        shutil.copytree(STEP / name, tmp_path / "pipeline" / name)
    (tmp_path / "pipeline/model_index.json").write_text('{"_class_name": "DiffusionPipeline"}')
    return tmp_path / "pipeline"


def moments(checkpoint):
    return {name: slots["exp_avg"].read() for name, slots in checkpoint.optimizer.state.items()}


def saved_moments(model):
    saved = load_file(HOME / "dreambooth.safetensors")
    return {k.removeprefix(f"{model}."): v for k, v in saved.items() if k.startswith(model)}


def test_each_model_gets_its_own_moments():
    assert_same_tree(moments(ckptreg.read(STEP.parent, model="unet")), saved_moments("unet"))
    found = moments(ckptreg.read(STEP, model="text_encoder"))
    found = {name.removeprefix("text_model."): moment for name, moment in found.items()}
    assert_same_tree(found, saved_moments("text_encoder"))
    with pytest.raises(ckptreg.OptionError, match="text_encoder, unet"):
        ckptreg.read(STEP)


def test_an_adapters_moments_are_named_by_its_base(pipeline):
    assert ckptreg.read(HOME / "lora").optimizer.is_positional
    found = moments(ckptreg.read(HOME / "lora", base=pipeline))
    spellings = {"lora_linear_layer.down": "lora_A", "lora_linear_layer.up": "lora_B"}
    for old, new in {**spellings, ".text_model": "", ".weight": ".default.weight"}.items():
        found = {name.replace(old, new): moment for name, moment in found.items()}
    assert_same_tree(found, load_file(HOME / "lora.safetensors"))


@pytest.mark.parametrize(("flags", "saved"), [((), "unet"), (("--weights", "ema"), "unet_ema")])
def test_from_pretrained_loads_the_output(cli, tmp_path, flags, saved):
    from diffusers import UNet2DConditionModel

    options = "-r", "model=unet", "-w", "max_shard_size=1000", "--verify"
    assert cli("convert", STEP, tmp_path / "out", "--to", "diffusers", *options, *flags).code == 0
    model = UNet2DConditionModel.from_pretrained(tmp_path / "out")
    assert_same_tree(model.state_dict(), load_file(STEP / saved / FILE))


def test_progress_crosses_to_another_trainer(tmp_path):
    options = {"src_options": {"model": "unet"}, "verify": True}
    ckptreg.convert(STEP, tmp_path / "out", dst_fmt="hf-trainer", **options)
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == 3
    assert torch.load(tmp_path / "out/scheduler.pt")["last_epoch"] == 3


def test_names_that_the_class_lacks_are_refused(cli, tmp_path):
    command = "convert", STEP / "unet", tmp_path / "out", "--to", "diffusers"
    assert "lacks conv_in.weight" in cli(*command, "--rename", "conv_in=first").err
    assert cli(*command, "--strict", "-w", 'config={"sample_size": 8}').code == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["sample_size"] == 8


def test_a_pipelines_components_and_their_variants(cli, pipeline, tmp_path):
    shutil.copy(
        STEP / "unet_ema" / FILE, pipeline / "unet/diffusion_pytorch_model.fp16.safetensors"
    )
    assert "text_encoder, unet" in cli("inspect", pipeline).err
    for variant, saved in ((), "unet"), (("-r", "variant=fp16"), "unet_ema"):
        out = tmp_path / saved
        assert cli("convert", pipeline, out, "-r", "model=unet", *variant, "--strict").code == 0
        assert {path.name for path in out.iterdir()} == {FILE, "config.json"}
        assert_same_tree(load_file(out / FILE), load_file(STEP / saved / FILE))
    assert "--to hf" in cli("convert", pipeline, tmp_path / "x", "-r", "model=text_encoder").err


def test_folders_that_were_read_as_safetensors_still_are(cli, pipeline, tmp_path):
    shutil.rmtree(pipeline / "text_encoder")
    for index, source in enumerate(
        [pipeline, STEP / "unet", HOME / "lora/checkpoint-3", HOME / "lora"]
    ):
        assert cli("convert", source, tmp_path / str(index)).code == 0
        assert (tmp_path / f"{index}/model.safetensors").exists()


def test_parts_of_another_step_or_run_are_refused(step):
    config = json.loads((step / "unet_ema/config.json").read_text())
    (step / "unet_ema/config.json").write_text(json.dumps(config | {"optimization_step": 2}))
    with pytest.raises(ckptreg.DamagedError, match="unet_ema is at step 2"):
        ckptreg.read(step, model="unet")
    shutil.rmtree(step / "text_encoder")
    with pytest.raises(ckptreg.DamagedError, match="trains more than unet"):
        ckptreg.read(step, check_steps=False)
    shutil.rmtree(step / "unet")
    with pytest.raises(ckptreg.NotFoundError, match="lacks unet"):
        ckptreg.read(step)


def test_without_the_extra_the_names_are_asked_for(monkeypatch):
    monkeypatch.setattr(classes, "find_spec", lambda name: None)
    checkpoint = ckptreg.read(STEP, model="unet")
    assert checkpoint.optimizer is None
    assert any("needs the diffusers extra" in note.message for note in checkpoint.notes)
    order = child.describe({"unet": json.loads((STEP / "unet/config.json").read_text())})
    names = [f"unet.{name}" for name in order["unet"]["parameters"]]
    config = json.loads((STEP / "text_encoder/config.json").read_text())
    saved = load_file(STEP / "text_encoder/model.safetensors")
    names += [
        f"text_encoder.{next(key for key in saved if key.endswith(name))}"
        for name in child.describe({"": config})[""]["parameters"]
    ]
    checkpoint = ckptreg.read(STEP, model="unet", param_names=names)
    assert_same_tree(moments(checkpoint), saved_moments("unet"))


def test_the_child_runs_no_code_of_the_checkpoints(monkeypatch, tmp_path):
    monkeypatch.setattr(kit, "ask_library", ASK_LIBRARY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diffusers.py").write_text("open('ran', 'w')")
    assert "has no model 'Own'" in classes.build({"unet": {"_class_name": "Own"}})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "options", "fmt"),
    [(STEP, {"model": "unet"}, "diffusers"), (HOME / "lora", {}, "safetensors")],
)
def test_an_export_to_hf_names_a_format_that_works(source, options, fmt, tmp_path):
    checkpoint = ckptreg.read(source, optimizer=False, **options)
    with pytest.raises(ckptreg.CkptregError, match=f'Give fmt="{fmt}"'):
        ckptreg.write(checkpoint, tmp_path / "out", "hf")
    ckptreg.write(checkpoint, tmp_path / "out", fmt)
