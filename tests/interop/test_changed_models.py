"""transformers loads each changed model, and computes what the change promises."""

import copy
import json

import pytest
import torch

import ckptreg
from ckptreg import transforms as t
from ckptreg.errors import UnsupportedError
from tests.support import families, models
from tests.support.llama import said

FAMILIES = ["llama", "gemma2", "gpt2", "gpt_neox", "opt", "deepseek_v3", "llama4_text", "gpt_oss"]
OTHERS = {"phi": {}, "gptj": {"rotary_dim": 4}}


def build(kind, **settings):
    if kind in OTHERS:
        return models.small_model(kind, **OTHERS[kind])
    return families.build(kind, **settings)


def saved(model, folder, *left_out):
    """Save the model, with a config that leaves some settings to transformers' defaults."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in left_out}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def logits(folder):
    return models.logits(models.load_pretrained(folder))


def restacked(model, order):
    """The logits of the model's own modules, called in another order."""
    model = copy.deepcopy(model)
    stack = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    modules = [stack[layer] for layer in order]
    del stack[:]
    stack.extend(modules)
    config = model.config
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[layer] for layer in order]
    config.num_hidden_layers = len(order)
    with torch.no_grad():
        return model(models.TOKENS, use_cache=False).logits


@pytest.mark.parametrize("kind", [*FAMILIES, *OTHERS])
def test_a_grown_and_restacked_model_gives_the_old_logits(kind, tmp_path):
    model = build(kind, **({"sliding_window": 3} if kind == "gemma2" else {}))
    source = saved(model, tmp_path / "old", "layer_types", "moe_layers")
    size, order = model.config.vocab_size, [0, 0, 1, 1] if kind == "deepseek_v3" else [1, 1, 0]
    changes = [t.vocab_size(size + 7), t.layers(order)]
    ckptreg.convert(source, tmp_path / "new", transforms=changes, strict=True)
    new, old = logits(tmp_path / "new"), restacked(model, order)
    torch.testing.assert_close(new[..., :size], old, rtol=1e-4, atol=1e-4)
    if kind != "gemma2":  # it caps its logits
        mean = old.mean(-1, keepdim=True).expand(-1, -1, 7)
        torch.testing.assert_close(new[..., size:], mean, rtol=1e-4, atol=1e-4)


UNSAID = ("rope_parameters", "rms_norm_eps", "max_position_embeddings")
DENSE = {"llama": "mixtral", "mistral": "mixtral", "qwen3": "qwen3_moe"}


@pytest.mark.parametrize("kind", DENSE)
def test_an_upcycled_model_gives_the_dense_logits(kind, tmp_path):
    model = build(kind, tie_word_embeddings=kind == "qwen3")
    source = saved(model, tmp_path / "old", *UNSAID)
    ckptreg.convert(source, tmp_path / "new", transforms=[t.upcycle(5)], strict=True)
    new = models.load_pretrained(tmp_path / "new")
    assert (new.config.model_type, new.config.num_experts) == (DENSE[kind], 5)
    assert new.config.architectures == [type(new).__name__]
    torch.testing.assert_close(models.logits(new), models.logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "names"),
    [("llama", each) for each in ("hf", "meta", "meta-fused", "torchtitan", "megatron")]
    + [("qwen3", "hf"), ("qwen3", "megatron")],
)
def test_all_changes_at_once_from_a_job_whose_config_lies_elsewhere(kind, names, tmp_path):
    model, optimizer = families.trained(kind)
    model.config.save_pretrained(tmp_path / "assets")
    job, config = {"model": model, "optimizer": optimizer}, model.config.to_dict()
    ckptreg.write(job, tmp_path / "run", "dcp", names=names, config=config)
    changes = [t.vocab_size(50), t.layers("0-1,1"), t.upcycle(3)]
    options = {"dst_fmt": "hf", "dst_options": {"assets": tmp_path / "assets"}}
    report = ckptreg.convert(tmp_path / "run", tmp_path / "new", transforms=changes, **options)
    assert not said(report, "warning")
    new, old = logits(tmp_path / "new")[..., :40], restacked(model, [0, 1, 1])
    torch.testing.assert_close(new, old, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_an_upcycled_job_takes_the_dense_jobs_next_step(kind, tmp_path):
    """Its optimizer is keyed by position, so the order of the new parameters counts."""
    model, optimizer = copy.deepcopy(families.trained(kind))
    model.config.save_pretrained(tmp_path / "assets")
    ckptreg.write({"model": model, "optimizer": optimizer}, tmp_path / "run", "dcp")
    for fmt, options in ("hf", {}), ("fsdp-full", {"optimizer_by": "positions"}):
        options["assets"] = tmp_path / "assets"
        changes = {"transforms": [t.upcycle(2)], "dst_options": options}
        ckptreg.convert(tmp_path / "run", tmp_path / fmt, dst_fmt=fmt, **changes)
    new, state = models.load_pretrained(tmp_path / "hf"), torch.load(tmp_path / "fsdp-full")
    new.load_state_dict(state["model"])
    resumed = torch.optim.AdamW(new.parameters())
    resumed.load_state_dict(state["optimizer"])
    families.step(model, optimizer)
    families.step(new, resumed)
    name = "model.layers.0.self_attn.q_proj.weight"
    torch.testing.assert_close(*(m.get_parameter(name) for m in (new, model)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["gemma2", "qwen2", "qwen3_5_text", "mixtral", "phi"])
def test_a_family_without_a_counterpart_is_refused_by_name(kind, tmp_path):
    with pytest.raises(UnsupportedError, match=rf"transforms.upcycle .*\b{kind}\b"):
        ckptreg.convert(
            saved(build(kind), tmp_path / "old"), tmp_path / "new", transforms=[t.upcycle(2)]
        )


def test_a_mistral_that_lists_its_windows_is_upcycled_only_if_they_agree(tmp_path):
    for name, last in ("alike", "full_attention"), ("mixed", "sliding_attention"):
        saved(build("mistral", layer_types=["full_attention", last]), tmp_path / name)
    ckptreg.convert(tmp_path / "alike", tmp_path / "new", transforms=[t.upcycle(2)])
    new, old = logits(tmp_path / "new"), logits(tmp_path / "alike")
    torch.testing.assert_close(new, old, rtol=1e-4, atol=1e-4)
    with pytest.raises(UnsupportedError, match="layer_types"):
        ckptreg.convert(tmp_path / "mixed", tmp_path / "other", transforms=[t.upcycle(2)])


def test_a_partly_quantized_model_is_restacked_and_needs_a_cast_for_experts(tmp_path):
    source, partly = tmp_path / "coded", [t.quantize("fp8-channel", keep="*.0.mlp.*")]
    ckptreg.convert(saved(build("llama"), tmp_path / "old"), source, transforms=partly)
    ckptreg.convert(source, tmp_path / "new", transforms=[t.layers("1,0,0")])
    config = json.loads((tmp_path / "new/config.json").read_text())
    plain = {name for name in config["quantization_config"]["ignore"] if "up_proj" in name}
    assert plain == {f"model.layers.{layer}.mlp.up_proj" for layer in (1, 2)}
    assert logits(tmp_path / "new").isfinite().all()
    with pytest.raises(UnsupportedError, match=r'upcycle needs plain weights.*cast\("bf16"'):
        ckptreg.convert(source, tmp_path / "sparse", transforms=[t.layers("0,1"), t.upcycle(2)])
