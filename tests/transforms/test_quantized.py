"""A cast never parts a quantized weight from its scales."""

import json

import pytest
import torch
from safetensors.torch import load_file

import ckptreg
from ckptreg import transforms as t
from ckptreg.errors import UnsupportedError
from tests.support.compare import assert_same_tree

FP8 = torch.ones(4, 4).to(torch.float8_e4m3fn)
BYTES = torch.ones(4, 2, 16, dtype=torch.uint8)
SCALE = torch.full((4, 1), 0.123456789)
SCHEMES = {
    "block": {"fc.weight": FP8, "fc.weight_scale_inv": SCALE},
    "channel": {"fc.weight": FP8, "fc.weight_scale": SCALE, "fc.input_scale": SCALE[0].clone()},
    "deepseek": {"fc.weight": FP8, "fc.scale": SCALE},
    "mistral": {"fc.weight": FP8, "fc.qscale_weight": SCALE},
    "quanto": {"fc.weight._data": FP8, "fc.weight._scale": SCALE},
    "experts": {"fc.up_proj": FP8, "fc.up_proj_scale_inv": SCALE},
    "mxfp4": {"fc.up_proj_blocks": BYTES, "fc.up_proj_scales": BYTES[..., 0].clone()},
    "gptq": {"fc.qweight": torch.ones(1, 4, dtype=torch.int32), "fc.scales": SCALE},
    "bitsandbytes": {"fc.weight": BYTES.reshape(-1, 1), "fc.weight.absmax": SCALE},
}


def convert(model, tmp_path, *transforms):
    return ckptreg.write(model, tmp_path / "out.safetensors", "safetensors", transforms=transforms)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_cast_is_refused_and_its_advice_keeps_the_scales(scheme, tmp_path):
    quantized = SCHEMES[scheme]
    model = {**quantized, "norm.weight": torch.ones(4)}
    with pytest.raises(UnsupportedError, match="would ignore their scales"):
        convert(model, tmp_path, t.cast("bf16"))
    convert(model, tmp_path, t.cast("bf16", keep=next(iter(quantized))))
    expected = {**quantized, "norm.weight": torch.ones(4).bfloat16()}
    assert_same_tree(load_file(tmp_path / "out.safetensors"), expected)


def test_a_template_does_not_widen_the_codes(tmp_path):
    ckptreg.write({k: v.bfloat16() for k, v in SCHEMES["block"].items()}, tmp_path / "like", "dcp")
    with pytest.raises(UnsupportedError, match="would ignore their scales"):
        ckptreg.write(SCHEMES["block"], tmp_path / "out", like=tmp_path / "like")


def test_leaving_the_scales_out_is_a_warning(tmp_path):
    (warning,) = convert(SCHEMES["block"], tmp_path, t.exclude("*_inv"), t.cast("bf16")).warnings
    assert "leaves fc.weight without scales" in warning


def test_a_bare_cast_to_fp8_is_a_warning(tmp_path):
    (warning,) = convert({"fc.weight": SCALE}, tmp_path, t.cast("float8_e5m2")).warnings
    assert "uses no scales" in warning


def test_a_scale_beside_weights_that_are_not_quantized_is_cast(tmp_path):
    model = {"fc.weight": torch.ones(4, 4), "fc.scale": SCALE, "fc.mask": BYTES}
    assert not convert(model, tmp_path, t.cast("bf16")).warnings
    assert load_file(tmp_path / "out.safetensors")["fc.scale"].dtype == torch.bfloat16


@pytest.mark.parametrize("fmt", ["hf", "safetensors"])
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_the_config_follows_the_cast(fmt, saved, tmp_path):
    def config(dtype):
        return {"model_type": "novel", "torch_dtype": dtype, "text_config": {"dtype": dtype}}

    (assets := tmp_path / "assets").mkdir()
    (assets / "config.json").write_text(json.dumps(config("float32")))
    model = {"fc.weight": torch.ones(4, dtype=saved)}
    ckptreg.write(model, tmp_path / "out", fmt, assets=assets, transforms=[t.cast("bf16")])
    assert json.loads((tmp_path / "out/config.json").read_text()) == config("bfloat16")


def test_widening_fp8_is_a_warning_only_if_there_are_scales_somewhere(tmp_path):
    assert not convert({"fc.weight": FP8}, tmp_path / "a", t.cast("bf16")).warnings
    assert convert({"fc.weight": FP8, "scales.fc": SCALE}, tmp_path / "b", t.cast("bf16")).warnings
