"""`verl`, on the folders that `make_verl` and `make_verl_megatron` had its managers write."""

import json
import shutil

import pytest

import ckptreg
from ckptreg import toolkit as kit
from tests.trainers.rl_folders import FOLDERS, copied, expected, files_in, said, state_of

VERL, MEGATRON = FOLDERS / "verl", FOLDERS / "verl-megatron/run"
STEP = "global_step_2"
RUNS = ["fsdp2", "fsdp", "orig-params", "lora", "lora-only", "lora-only-fsdp"]
ACTOR = {"model": "actor"}


def positions(role):
    """The optimizer's groups and the shapes of its state, as the rank files have them."""
    optimizer = ckptreg.read(role).optimizer
    shapes = {key: slots["exp_avg"].shape for key, slots in optimizer.state.items()}
    return [group["params"] for group in optimizer.param_groups], shapes


@pytest.mark.parametrize(("run", "role"), [*((run, "actor") for run in RUNS), ("fsdp2", "critic")])
def test_each_weight_has_its_own_moments(run, role):
    want = expected(f"verl/{run}-{role}")
    want = {key: value for key, value in want.items() if "only" not in run or "lora_" in key}
    assert state_of(VERL / run, model=role) == want


@pytest.mark.parametrize("run", RUNS)
def test_another_world_size_and_back_gives_verls_files(run, tmp_path):
    three, two = tmp_path / "three", tmp_path / "two" / STEP
    ckptreg.convert(VERL / run, three, layout="dp=3", src_options=ACTOR, verify=True)
    ckptreg.convert(three, two, layout="dp=2", verify=True)
    saved = VERL / run / STEP / "actor"
    assert files_in(two / "actor") - {"huggingface/adapter_config.json"} == files_in(saved)
    assert positions(two / "actor") == positions(saved)
    assert state_of(two) == state_of(VERL / run, **ACTOR)


def test_roles_are_listed_and_share_the_output(tmp_path):
    with pytest.raises(kit.OptionError, match="actor, critic"):
        ckptreg.read(VERL / "fsdp2")
    for role in "actor", "critic":
        ckptreg.convert(VERL / "fsdp2", tmp_path / "out", src_options={"model": role}, strict=True)
    assert files_in(tmp_path / "out") == files_in(VERL / "fsdp2")


def test_a_roles_own_folder_is_still_dtensor():
    actor = VERL / "fsdp2" / STEP / "actor"
    assert ckptreg.read(actor).origin.format == "dtensor"
    assert ckptreg.read(actor, "verl").extra["step"] == 2


def test_an_sft_step_is_dtensor_until_the_optimizer_is_wanted(tmp_path):
    step = shutil.copytree(VERL / "fsdp" / STEP / "actor", tmp_path / STEP)
    ckptreg.convert(step, tmp_path / "same")
    assert files_in(tmp_path / "same") == files_in(step)
    ckptreg.convert(step, tmp_path / "named", dst_fmt="dcp")
    assert state_of(tmp_path / "named") == expected("verl/fsdp-actor")


def test_lora_gets_pefts_config(tmp_path):
    ckptreg.convert(VERL / "lora", tmp_path / "out", dst_fmt="peft")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (2, 6, 2)


def test_another_trainers_run_gets_verls_order_and_progress(tmp_path):
    order = list(ckptreg.read(VERL / "fsdp2", **ACTOR).optimizer.keys)
    options = {"param_order": order, "assets": FOLDERS / "slime/base"}
    out = tmp_path / "out"
    report = ckptreg.convert(
        FOLDERS / "slime/run", out, dst_fmt="verl", layout="dp=2", dst_options=options, verify=True
    )
    assert '{"device_type": "cuda"}' in said(report, "warning")
    assert positions(out / STEP / "actor") == positions(VERL / "fsdp2" / STEP / "actor")
    assert kit.find_progress(ckptreg.read(out)).scheduler["last_epoch"] == 2


def test_the_outputs_name_must_have_the_step(tmp_path):
    with pytest.raises(kit.OptionError, match="Name the folder global_step_2"):
        ckptreg.convert(VERL / "fsdp", tmp_path / "global_step_9")


def test_weights_alone_give_only_the_models_files(tmp_path):
    weights = ckptreg.transforms.drop("optimizer")
    ckptreg.convert(VERL / "fsdp", tmp_path / "out", transforms=[weights], verify=True)
    assert {file.name.partition("_")[0] for file in tmp_path.rglob("*_rank_*")} == {"model"}


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_missing_files_are_refused_by_name(kind, tmp_path):
    run = copied("verl/fsdp", tmp_path)
    for file in run.glob(f"*/actor/{kind}_world*"):
        file.unlink()
    with pytest.raises(kit.NotFoundError, match=f"lacks {kind}_world_size"):
        ckptreg.read(run)


def test_a_later_steps_state_is_refused(tmp_path):
    step = shutil.copytree(VERL / "fsdp" / STEP, tmp_path / "global_step_1")
    with pytest.raises(kit.DamagedError, match="extra_state_world_size files are at step 2"):
        ckptreg.read(step)


def test_another_runs_optimizer_is_refused(tmp_path):
    run = copied("verl/fsdp2", tmp_path)
    for file in run.glob("*/critic/optim_*"):
        shutil.copy(file, run / STEP / "actor")
    with pytest.raises(kit.DamagedError, match="optim_world_size files come from another run"):
        ckptreg.read(run, **ACTOR)


@pytest.mark.parametrize("variant", ["megatron", "megatron-v1"])
def test_megatron_is_written_again(variant, tmp_path):
    ckptreg.convert(MEGATRON, tmp_path / "out", dst_options={"variant": variant}, verify=True)
    state = state_of(tmp_path / "out")
    assert state == state_of(MEGATRON)
    assert ckptreg.read(tmp_path / "out").extra["opt_param_scheduler"]["num_steps"] == 2
    for name, weight in ckptreg.read(MEGATRON.parent / "expected.safetensors").model.items():
        assert state[name] == (weight.shape, weight.tobytes())


def test_megatrons_optimizer_is_named_by_the_exported_weights(tmp_path):
    run, hf = copied("verl-megatron/run", tmp_path), tmp_path / "hf"
    ckptreg.convert(run, hf, dst_fmt="dcp", dst_options={"names": "hf"})
    ckptreg.convert(run, tmp_path / "weights", dst_fmt="hf")
    shutil.copy(tmp_path / "weights/model.safetensors", run / STEP / "actor/model/huggingface")
    shutil.rmtree(run / STEP / "actor/model/dist_ckpt")
    with pytest.raises(kit.NotFoundError, match="lacks model/dist_ckpt"):
        ckptreg.read(run)
    (run / STEP / "actor/ckpt_contents.json").unlink()
    assert state_of(run) == state_of(hf)


def test_exporting_a_lora_run_advises_a_merge(tmp_path):
    with pytest.raises(ckptreg.OptionError, match=r"transforms\.merge_lora\(\)"):
        ckptreg.convert(VERL / "lora", tmp_path / "out", dst_fmt="hf")
    merge = [ckptreg.transforms.merge_lora()]
    ckptreg.convert(VERL / "lora", tmp_path / "out", dst_fmt="hf", transforms=merge)
    with pytest.raises(ckptreg.OptionError, match="only a LoRA adapter"):
        ckptreg.convert(VERL / "lora-only", tmp_path / "alone", dst_fmt="hf")
    ckptreg.convert(VERL / "lora-only", tmp_path / "alone", dst_fmt="peft")
