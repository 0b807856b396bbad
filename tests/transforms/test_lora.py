"""Adapters that are made by hand: budgets, files and refusals. tests/interop has peft's own."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptreg
from ckptreg import transforms as t
from ckptreg.errors import CkptregError
from tests.support import quantized

Q, P = "layers.0.q", "base_model.model."
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ["q"]}


def make(folder, tensors=(), base=(), shape=(90, 130), **settings):
    """A base and an adapter. A tensor or a setting that is given as None is left out."""
    torch.manual_seed(0)
    weights = {
        f"{Q}.weight": torch.randn(shape),
        "layers.0.norm.weight": torch.ones(3),
        **dict(base),
    }
    factors = {A: torch.randn(4, 130), B: torch.randn(90, 4), **dict(tensors)}
    for name in "base", "adapter":
        (folder / name).mkdir()
    save_file(weights, folder / "base/model.safetensors")
    saved = {P + name: tensor for name, tensor in factors.items() if tensor is not None}
    save_file(saved, folder / "adapter/adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter/adapter_config.json").write_text(json.dumps(CONFIG | settings))
    return weights[f"{Q}.weight"], factors


def merge(folder, out="out", **arguments):
    changes = [t.with_adapter(folder / "adapter"), t.merge_lora()]
    return ckptreg.convert(folder / "base", folder / out, transforms=changes, **arguments)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_the_bits_do_not_depend_on_the_budget_or_the_layout(dora, transposed, tmp_path):
    magnitude = torch.linspace(1, 2, 90)
    tensors = {f"{Q}.lora_magnitude_vector": magnitude} if dora else {}
    shape = (130, 90) if transposed else (90, 130)
    weight, factors = make(tmp_path, tensors, shape=shape, use_dora=dora)
    merge(tmp_path)
    merge(tmp_path, "small", dst_fmt="dcp", layout="dp=7", max_memory="64K", verify=True)
    assert ckptreg.diff(tmp_path / "out", tmp_path / "small").equal
    expected = (weight.T if transposed else weight) + 1.5 * factors[B] @ factors[A]
    expected *= (magnitude / expected.norm(dim=1))[:, None] if dora else 1
    found = ckptreg.read(tmp_path / "out").model[f"{Q}.weight"].read()
    torch.testing.assert_close(found.T if transposed else found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_base_is_rounded_once(dtype, tmp_path):
    a, b = (torch.randint(-99, 99, shape) / 64 for shape in [(4, 130), (90, 4)])
    weight = torch.randn(90, 130).to(dtype)
    make(tmp_path, {A: a, B: b}, {f"{Q}.weight": weight})
    merge(tmp_path)
    found = ckptreg.read(tmp_path / "out").model[f"{Q}.weight"].read()
    assert torch.equal(found, (weight.float() + 1.5 * b @ a).to(dtype))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (90, 128)}, rf"another base: .* do not fit {Q}, which is \(90, 128\)"),
        ({"tensors": {"layers.1.q.lora_A.weight": torch.ones(4, 1)}}, "layers.1.q, which the base"),
        ({"base": {"layers.1.q.weight": torch.ones(1, 1)}}, "The adapter lacks layers.1.q"),
        ({"tensors": {"layers.0.norm.weight": torch.ones(4)}}, r"is \(4,\) and not \(3,\)"),
        ({"tensors": {B: None}}, "lora_B.weight is missing"),
        ({"tensors": {A: torch.ones(0)}}, f"lora_A of {Q} is"),
        ({"tensors": {f"{Q}.lora_E": torch.ones(4)}}, "lora_E are not tensors of peft's LoRA"),
        ({"lora_alpha": None}, "lacks lora_alpha, which is never guessed"),
        ({"lora_alpha": "8"}, "the alpha '8'"),
        ({"r": 8}, "has rank 4 and not 8"),
        ({"target_modules": ["v"]}, f"does not target {Q}"),
        ({"use_dora": True}, "use_dora and the magnitude"),
        ({"alpha_pattern": {"(": 1}}, "faulty pattern"),
        ({"rank_pattern": [1]}, "wrong kind of value for rank_pattern"),
        ({"peft_type": "IA3"}, "type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base's weights"),
        ({"layer_replication": [[0, 1]]}, "layer_replication cannot be merged"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    make(tmp_path, **arguments)
    with pytest.raises(CkptregError, match=message):
        merge(tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_quantized_base_under_a_trainers_names_merges_alike(tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": (4, 32), f"{module}.lora_B.weight": (32, 4)}
    factors = {name: torch.randn(shape) for name, shape in factors.items()}
    make(tmp_path, {A: None, B: None, **factors}, target_modules=["q_proj"])
    weights, config = quantized.plain_model()
    plain = quantized.save(tmp_path / "plain", weights, None, **config)
    changes = [t.with_adapter(tmp_path / "adapter"), t.merge_lora()]
    for names in "hf", "meta":
        base, options = tmp_path / names, {"dst_options": {"names": names}}
        ckptreg.convert(
            plain, base, None, "safetensors", transforms=[t.quantize("int8")], **options
        )
        ckptreg.convert(base, tmp_path / f"from-{names}", None, "hf", transforms=changes)
    assert ckptreg.diff(tmp_path / "from-hf", tmp_path / "from-meta").equal
    assert "quantization_config" not in quantized.config_of(tmp_path / "from-meta")


@pytest.mark.parametrize(
    ("scheme", "message"),
    [({"quant_method": "gptq"}, "cannot decode this form of gptq"), (None, "assets.+DIR")],
)
def test_a_base_that_cannot_be_dequantized_is_refused(scheme, message, tmp_path):
    codes = {f"{Q}.weight": torch.ones(90, 130).char(), f"{Q}.weight_scale": torch.ones(90, 1)}
    make(tmp_path, base=codes)
    config = {"model_type": "novel", "quantization_config": scheme}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(
        CkptregError, match=rf"merge_lora\(\) must dequantize {Q}.weight.*{message}"
    ):
        merge(tmp_path)


def test_the_optimizer_of_a_trainers_folder_is_not_lost_in_silence(tmp_path):
    make(tmp_path)
    torch.save({"state": {}, "param_groups": []}, tmp_path / "adapter/optimizer.pt")
    [warning] = ckptreg.convert(tmp_path / "adapter", tmp_path / "copy").warnings
    assert "optimizer.pt" in warning
    assert any("optimizer.pt" in note.message for note in merge(tmp_path).notes)


def test_each_half_alone_is_refused_with_what_to_give(tmp_path, cli):
    make(tmp_path)
    assert "--adapter DIR" in cli("convert", tmp_path / "base", tmp_path / "o", "--merge-lora").err
    assert (
        "without its base"
        in cli("convert", tmp_path / "adapter", tmp_path / "o", "--merge-lora").err
    )
    assert (
        "no LoRA adapter" in cli("convert", tmp_path / "base", tmp_path / "o", "--to", "peft").err
    )


def test_a_run_needs_a_config_and_one_adapter(tmp_path, cli):
    weight, factors = make(tmp_path)
    model = {f"{P}{Q}.base_layer.weight": weight}
    for adapter, factor in ("default", 1), ("ref", 0):
        model |= {
            P + k.replace(".weight", f".{adapter}.weight"): factor * v for k, v in factors.items()
        }
    torch.save(model, run := tmp_path / "run.pt")
    command = ["convert", run, tmp_path / "merged.pt", "--merge-lora"]
    assert "--exclude '*.ref.*'" in cli(*command).err
    assert "never guessed" in cli(*command, "--exclude", "*.ref.*").err
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    assert not cli(*command, "--exclude", "*.ref.*", "--adapter", tmp_path / "adapter").code
    expected = {f"{Q}.weight": weight + 1.5 * factors[B] @ factors[A]}
    torch.testing.assert_close(dict(torch.load(tmp_path / "merged.pt")), expected)


def test_what_else_a_run_has_trained_stays_with_its_adapter(tmp_path, cli):
    weight, factors = make(tmp_path)
    trained = {P + k.replace(".weight", ".default.weight"): v for k, v in factors.items()}
    trained[f"{P}layers.0.norm.weight"] = torch.ones(3)
    state = {name: {"exp_avg": torch.zeros_like(tensor)} for name, tensor in trained.items()}
    optimizer = {"state": state, "param_groups": [{"params": list(trained)}]}
    model = {f"{P}{Q}.base_layer.weight": weight, **trained}
    torch.save({"model": model, "optimizer": optimizer}, tmp_path / "run.pt")
    flags = ["--to", "peft", "-w", f"assets={tmp_path / 'adapter'}"]
    assert (
        "cannot hold the optimizer"
        in cli("convert", tmp_path / "run.pt", tmp_path / "o", *flags).err
    )
    names = load_file(tmp_path / "o/adapter_model.safetensors").keys()
    assert names == {P + A, P + B, f"{P}layers.0.norm.weight"}


def test_the_tokenizer_is_the_adapters_and_its_folder_is_guarded(tmp_path):
    make(tmp_path)
    for file in (
        "base/tokenizer.json",
        "base/added_tokens.json",
        "adapter/tokenizer.json",
        "adapter/optimizer.pt",
    ):
        (tmp_path / file).write_text(file)
    assert set(merge(tmp_path, strict=True).files) == {"tokenizer.json", "model.safetensors"}
    assert (tmp_path / "out/tokenizer.json").read_text() == "adapter/tokenizer.json"
    with pytest.raises(CkptregError, match="source"):
        merge(tmp_path, "adapter", overwrite=True)


def test_an_adapter_in_the_bases_folder_is_merged(tmp_path):
    make(tmp_path)
    merge(tmp_path)
    for file in (tmp_path / "adapter").iterdir():
        file.rename(tmp_path / "base" / file.name)
    ckptreg.convert(tmp_path / "base", tmp_path / "both", transforms=[t.merge_lora()], strict=True)
    assert ckptreg.diff(tmp_path / "out", tmp_path / "both").equal


def test_the_peft_format_reads_pickles_and_copies_other_types(tmp_path):
    tensors = {f"{P}{Q}.ia3_l": torch.ones(3, 1)}
    (source := tmp_path / "ia3").mkdir()
    torch.save(tensors, source / "adapter_model.bin")
    (source / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    report = ckptreg.convert(source, tmp_path / "out", verify=True, strict=True)
    assert (report.src_fmt, *report.files) == (
        "peft",
        "adapter_config.json",
        "adapter_model.safetensors",
    )
    torch.testing.assert_close(load_file(tmp_path / "out/adapter_model.safetensors"), tensors)
