"""A weight and its scales stay together, bit for bit, or the conversion is refused."""

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

import ckptreg
from ckptreg import transforms as t
from ckptreg.errors import OptionError, UnsupportedError
from tests.support.compare import assert_same_tree
from tests.support.judges import load_safetensors
from tests.support.quantized import block_fp8, compressed, config_of, plain_model, save, with_fp8

LAYER = "model.layers.0"


def model_in(folder, scheme, **sizes):
    weights, config = plain_model(**sizes)
    if scheme == "channel":
        stored, settings = with_fp8(weights, (1, 0), "_scale"), compressed(strategy="channel")
    elif scheme == "tensor":
        stored, settings = with_fp8(weights, (0, 0), "_scale"), {"quant_method": "fp8"}
        stored = {k: v.reshape(()) if "scale" in k else v for k, v in stored.items()}
    elif scheme == "int4":
        stored = {k: v for k, v in weights.items() if "_proj" not in k}
        settings = compressed("pack-quantized", type="int", num_bits=4, group_size=8)
        for name in weights.keys() - stored.keys():
            rows, columns = weights[name].shape
            stored[f"{name}_packed"] = torch.randint(2**31, (rows, columns // 8)).int()
            stored[f"{name}_scale"] = torch.rand(rows, columns // 8).bfloat16()
            stored[f"{name}_shape"] = torch.tensor([rows, columns])
    else:
        stored, settings = with_fp8(weights, scheme, "_scale_inv"), block_fp8(scheme)
    return save(folder, stored, settings, **config)


def mapped(source, out, names, *transforms):
    options = {"dst_fmt": "safetensors", "dst_options": {"names": names}}
    ckptreg.convert(source, out, transforms=transforms, **options)
    return out


@pytest.mark.parametrize("scheme", [(8, 8), (8, 20), "channel", "int4"], ids=str)
@pytest.mark.parametrize("names", ["megatron", "meta", "hf-stacked"])
def test_a_change_of_convention_keeps_every_bit(names, scheme, tmp_path):
    sizes = {"model_type": "qwen3_moe", "experts": 3} if names == "hf-stacked" else {}
    source = model_in(tmp_path / "in", scheme, **sizes)
    there = mapped(source, tmp_path / "there", names)
    assert load_safetensors(there).keys() != load_safetensors(source).keys()

    plain = mapped(source, tmp_path / "plain", names, t.cast("fp32"))
    mapped(there, tmp_path / "read", "keep", t.cast("fp32"))
    assert_same_tree(load_safetensors(tmp_path / "read"), load_safetensors(plain))

    ckptreg.convert(there, tmp_path / "back", dst_fmt="hf", strict=True)
    assert_same_tree(load_safetensors(tmp_path / "back"), load_safetensors(source))
    assert config_of(tmp_path / "back") == config_of(source)


@pytest.mark.parametrize(
    ("scheme", "names", "cause"),
    [
        ((16, 16), "megatron", "cross a block"),
        ((4, 4), "meta", "cross a block"),
        ("tensor", "megatron", "different scales"),
    ],
)
def test_a_change_that_would_break_a_block_is_refused(scheme, names, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        mapped(model_in(tmp_path / "in", scheme), tmp_path / "out", names)


def test_one_scale_for_a_tensor_survives_a_reordering(tmp_path):
    source = model_in(tmp_path / "in", "tensor")
    back = mapped(mapped(source, tmp_path / "there", "meta"), tmp_path / "back", "hf")
    assert_same_tree(load_safetensors(back), load_safetensors(source))


def test_the_list_of_plain_modules_gets_transformers_names(tmp_path):
    weights, config = plain_model("qwen3_moe", experts=2)
    source = save(tmp_path / "in", weights, None, **config)
    there = mapped(source, tmp_path / "there", "megatron", t.quantize("int8"))
    ignored = config_of(mapped(there, tmp_path / "back", "hf"))["quantization_config"]["ignore"]
    assert set(ignored) == {"lm_head", "model.embed_tokens", f"{LAYER}.mlp.gate"}


def test_a_trainer_is_given_only_plain_weights(tmp_path):
    source = model_in(tmp_path / "in", "channel")
    with pytest.raises(UnsupportedError, match="reads no scales"):
        ckptreg.convert(source, tmp_path / "out", dst_fmt="megatron")
    options = {"dst_fmt": "dcp", "dst_options": {"names": "torchtitan-fused"}, "strict": True}
    with pytest.raises(UnsupportedError, match=r"strict=True: .* reads no scales"):
        ckptreg.convert(source, tmp_path / "out", **options)
    ckptreg.convert(source, tmp_path / "out", dst_fmt="megatron", transforms=[t.cast("bf16")])
    assert {v.dtype.name for v in ckptreg.read(tmp_path / "out").model.values()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("scheme", "part", "up", "down"),
    [
        ((8, 8), "_scale_inv", [(0, 0), (3, 0)], [(0, 0), (0, 3)]),
        ("channel", "_scale", [(0, 0), (24, 0)], [(0, 0)]),
        ("int4", "_packed", [(0, 0), (24, 0)], [(0, 0), (0, 3)]),
    ],
)
def test_each_rank_gets_the_scales_of_its_part(scheme, part, up, down, tmp_path):
    source = model_in(tmp_path / "in", scheme)
    ckptreg.convert(source, tmp_path / "tp", dst_fmt="dcp", layout="tp=2")
    entries = FileSystemReader(tmp_path / "tp").read_metadata().state_dict_metadata
    for name, offsets in {"up": up, "down": down}.items():
        [entry] = (v for k, v in entries.items() if k.endswith(f"{name}_proj.weight{part}"))
        assert sorted(tuple(chunk.offsets) for chunk in entry.chunks) == offsets
    ckptreg.convert(tmp_path / "tp", tmp_path / "both", dst_fmt="dtensor", layout="dp=3,tp=2")
    mapped(tmp_path / "both", tmp_path / "back", "keep")
    assert_same_tree(load_safetensors(tmp_path / "back"), load_safetensors(source))


def test_ranks_cannot_share_a_block(tmp_path):
    source = model_in(tmp_path / "in", (16, 16))
    with pytest.raises(OptionError, match=r"tp=2 cannot split .* cross a block of 16 x 16"):
        ckptreg.convert(source, tmp_path / "out", dst_fmt="dcp", layout="tp=2")


@pytest.mark.parametrize(
    ("old", "new", "moves"),
    [
        (
            "a.weight",
            "b.weight",
            {"a.weight_scale": "b.weight_scale", "a.input_scale": "b.input_scale"},
        ),
        (
            "a.weight_packed",
            "b.weight_packed",
            {"a.weight_scale": "b.weight_scale", "a.weight_shape": "b.weight_shape"},
        ),
        (
            "e.up_blocks",
            "e.fc_blocks",
            {"e.up_scales": "e.fc_scales", "e.down_scales": "e.down_scales"},
        ),
        (
            "a.weight",
            "b.weight",
            {f"a.weight.{k}": f"b.weight.{k}" for k in ("absmax", "quant_state.bitsandbytes__nf4")},
        ),
    ],
)
def test_the_parts_follow_a_renamed_weight(old, new, moves):
    stored = {old: torch.ones(2, 2, dtype=torch.uint8)} | {name: torch.ones(2) for name in moves}
    renamed = t.rename({old: new})(ckptreg.Checkpoint.from_state_dict(stored))
    assert list(renamed.model) == [new, *moves.values()]


def test_a_weight_needs_its_own_scale_and_not_that_of_its_input():
    stored = {"a.weight": torch.ones(2, 2, dtype=torch.int8)}
    stored |= {"a.weight_scale": torch.ones(1), "a.input_scale": torch.ones(1)}
    checkpoint = ckptreg.Checkpoint.from_state_dict(stored)
    for glob, kinds in {"*weight_scale": ["warning", "info"], "*input_scale": ["info"]}.items():
        assert [note.kind for note in t.exclude(glob)(checkpoint).notes] == kinds
