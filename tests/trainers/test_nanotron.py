"""nanotron's step folders, against one that it wrote on 8 ranks. See make_nanotron.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from tests.support.compare import labelled

FOLDER = Path(__file__).parent / "folders/nanotron"
EXPECTED = load_file(FOLDER / "expected.safetensors")
OPTIMIZER = "optimizer/optimizer_pp-0-of-2_dp-1-of-2_tp-1-of-2_exp-0-of-1.pt"
pytestmark = pytest.mark.slow


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(FOLDER / "run/2", tmp_path / "2")


def restate(step, **settings):
    file = step / "model_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_shards_are_joined_with_their_zero_partitions(cli, tmp_path):
    result = cli("convert", FOLDER / "run", tmp_path / "out", "--to", "dcp", "--verify", "--strict")
    assert result.code == 0, result.err
    checkpoint = ckptreg.read(tmp_path / "out")
    found = labelled(checkpoint)
    torch.testing.assert_close({key: found[key] for key in EXPECTED}, EXPECTED, atol=1e-6, rtol=0)
    assert checkpoint.extra["step"] == checkpoint.extra["lr_scheduler"]["last_epoch"] == 2


@pytest.mark.parametrize("interleaved", [None, True, False])
def test_the_settings_decide_the_row_order(step, tmp_path, interleaved):
    restate(step, **({} if interleaved is None else {"rope_interleaved": interleaved}))
    ckptreg.convert(step, tmp_path / "out", dst_fmt="hf")
    queries = EXPECTED["model/model.decoder.0.pp_block.attn.qkv_proj.weight"][:16]
    if interleaved is not False:
        queries = queries.view(4, 2, 2, 16).transpose(1, 2).reshape(16, 16)
    weights = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(weights["model.layers.0.self_attn.q_proj.weight"], queries)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


def test_a_model_that_is_unknown_or_no_llama_is_not_exported(cli, step, tmp_path):
    restate(step, no_rope_layer=4)
    assert "no_rope_layer" in cli("convert", step, tmp_path / "out", "--to", "hf").err
    (step / "model_config.json").unlink()
    assert "source_names" in cli("convert", step, tmp_path / "out", "--to", "hf").err


@pytest.mark.parametrize(
    ("path", "named"),
    [
        (OPTIMIZER, "dp-1-of-2_tp-1-of-2"),
        ("model/model/decoder/0/pp_block/attn/o_proj/*tp-rank-1*", "tp-rank-1-of-2"),
        ("model/model/final_layer_norm", "final_layer_norm"),
        ("optimizer", "lacks optimizer"),
        ("checkpoint_metadata.json", "checkpoint_metadata.json"),
    ],
)
def test_a_missing_part_is_named(cli, step, tmp_path, path, named):
    next(step.glob(path)).rename(tmp_path / "moved")
    result = cli("convert", step, tmp_path / "out", "--to", "dcp")
    assert result.code == 2
    assert named in result.err


def test_a_rank_of_another_step_is_named_and_the_weights_can_still_be_read(cli, step, tmp_path):
    saved = torch.load(step / OPTIMIZER)
    for slots in saved["state"].values():
        slots["step"] += 1
    torch.save(saved, step / OPTIMIZER)
    command = "convert", step, tmp_path / "out", "--to", "hf"
    assert Path(OPTIMIZER).name in cli(*command).err
    assert cli(*command, "-r", "optimizer=false").code == 0


def test_the_target_must_be_named(cli, tmp_path):
    assert "--to" in cli("convert", FOLDER / "run", tmp_path / "out").err
