"""Names that the target's loader does not take are refused before anything is written."""

import pytest
import torch

import ckptreg
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.pipeline.other_models import asking
from tests.support.compare import assert_same_tree
from tests.support.llama import said
from tests.support.models import load_pretrained, logits, small_model
from tests.support.other_models import ask_in_this_process


@pytest.fixture
def in_this_process(monkeypatch):
    """The same loader, without the seconds that starting a process takes."""
    ask_in_this_process(monkeypatch)


def export(model, tmp_path, change=lambda weights: weights, fmt="hf", **options):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "assets")
    weights = change(dict(model.state_dict()))
    return ckptreg.write(weights, tmp_path / "out", fmt, assets=tmp_path / "assets", **options)


def renamed(old, new):
    return lambda weights: {name.replace(old, new): weight for name, weight in weights.items()}


def test_another_trainers_names_are_refused_and_kept_on_request(tmp_path):
    model, change = small_model("granite"), renamed("self_attn", "attn")
    model.config.attn_implementation = "someone/kernel"  # it must not be fetched
    with pytest.raises(OptionError, match=r"8 weights of .*GraniteForCausalLM at random"):
        export(model, tmp_path, change)
    assert not (tmp_path / "out").exists()
    export(model, tmp_path, change, names="keep")
    assert "model.layers.0.attn.q_proj.weight" in ckptreg.read(tmp_path / "out").model


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", renamed("mlp.gate_proj", "mlp.w1"), "at random"),
        ("llama", renamed("lm_head", "output"), "at random"),
        ("llama", lambda w: w | {"model.layers.0.gate.weight": torch.ones(2)}, "something else"),
        ("olmo", renamed("lm_head", "output"), "at random"),
        ("olmo", lambda w: w | {"lm_head.weight": torch.ones(25, 32)}, r"\(25, 32\) and not"),
        ("olmo", lambda w: {f"a.b.{k}": v for k, v in w.items()}, r'rename\(\{"a\.b": ""'),
        ("olmo2", lambda w: {f"a.b.{k}": v for k, v in w.items()}, r'rename\(\{"a\.b": ""'),
    ],
)
def test_weights_that_would_give_another_model_are_refused(kind, change, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        export(small_model(kind), tmp_path, change)


@pytest.mark.usefixtures("in_this_process")
def test_a_gap_among_the_experts_is_refused(tmp_path):
    model = small_model("olmoe", num_experts=4, num_experts_per_tok=2)
    model.save_pretrained(tmp_path / "in")
    assert not ckptreg.convert(tmp_path / "in", tmp_path / "whole").warnings
    gap = ckptreg.transforms.exclude("*.0.mlp.experts.2.up_proj.weight")
    with pytest.raises(OptionError, match="OlmoeForCausalLM"):
        ckptreg.convert(tmp_path / "in", tmp_path / "out", transforms=[gap])


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("kind", ["llama", "stablelm"])
def test_a_reward_models_head_is_only_a_warning(kind, tmp_path):
    def change(weights):
        weights["score.weight"] = weights.pop("lm_head.weight")[:1]
        return weights

    assert export(small_model(kind, num_labels=1), tmp_path, change).warnings


@pytest.mark.usefixtures("in_this_process")
def test_a_models_own_code_is_not_judged(tmp_path):
    settings = {"model_type": "mine", "auto_map": {"AutoModel": "mine.Mine"}}
    report = export(small_model("gpt2"), tmp_path, config=settings, strict=True)
    assert "cannot tell whether from_pretrained takes the names" in said(report)


def test_without_transformers_the_report_says_that_nothing_was_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "find_spec", lambda name: None)
    assert "needs the packages transformers" in said(export(small_model("olmo"), tmp_path))


def test_a_model_with_further_weights_is_never_published_as_a_llama(tmp_path):
    weights = small_model("llama").state_dict() | {"model.layers.0.gate.weight": torch.ones(2)}
    settings = {"num_attention_heads": 4, "rope_theta": 1e4, "rms_norm_eps": 1e-6}
    with pytest.raises(OptionError, match=r"have no .*0\.gate"):
        ckptreg.write(weights, tmp_path / "out", "hf", config=settings)
    with pytest.raises(OptionError, match="would describe another model"):
        ckptreg.write(weights, tmp_path / "out", "hf", config=settings, names="keep")
    with pytest.raises(UnsupportedError, match="wrong outputs") as refusal:
        ckptreg.write(weights, tmp_path / "out", "megatron", config=settings)
    assert "exclude" not in str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "fmt"),
    [("bloom", "megatron"), ("mamba", "megatron"), ("opt", "fairscale"), ("gpt2", "fairscale")],
)
def test_a_model_that_has_no_mapping_is_refused_by_name(kind, fmt, tmp_path):
    with pytest.raises(OptionError, match=f"No architecture maps {kind} to"):
        export(small_model(kind), tmp_path, fmt=fmt)


@pytest.mark.parametrize("fmt", ["megatron", "fairscale"])
def test_unknown_names_get_a_warning_if_they_are_a_transformers(fmt, tmp_path):
    own = {f"layers.0.attn.to_{name}.weight": torch.ones(2, 2) for name in "qkv"}
    assert "are not" in said(ckptreg.write(own, tmp_path / "a", fmt), "warning")
    other = ckptreg.write({"conv.weight": torch.ones(2)}, tmp_path / "b", fmt, strict=True)
    assert "cannot tell" in said(other)


def test_transformers_loads_the_dtype_that_was_asked_for(tmp_path):
    from transformers import AutoModelForCausalLM

    model = small_model("llama")
    model.save_pretrained(tmp_path / "in")
    ckptreg.convert(tmp_path / "in", tmp_path / "out", transforms=[ckptreg.transforms.cast("bf16")])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    assert_same_tree(logits(load_pretrained(tmp_path / "out")), logits(model))


def test_biases_are_held_against_the_config(tmp_path):
    llama, qwen = small_model("llama", head_dim=8), small_model("qwen2")
    with pytest.raises(OptionError, match=r"have no .*q_proj\.bias"):
        export(llama, tmp_path, lambda _: qwen.state_dict())
    (warning,) = export(qwen, tmp_path, lambda _: llama.state_dict()).warnings
    assert "lacks model.layers.0.self_attn.q_proj.bias" in warning


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8"}])
def test_a_quantization_config_does_not_excuse_the_names(quantization, tmp_path):
    settings = {"quantization_config": quantization}
    with pytest.raises(OptionError, match="at random"):
        export(small_model("granite"), tmp_path, renamed("self_attn", "attn"), config=settings)


@pytest.mark.usefixtures("in_this_process")
def test_a_new_head_of_any_size_and_a_spare_one_are_converted(tmp_path):
    import transformers as tf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    base = tf.BertForMaskedLM(tf.BertConfig(**sizes))
    tuned = tf.BertForSequenceClassification(tf.BertConfig(**sizes, num_labels=5))
    (warning,) = export(base, tmp_path, lambda _: tuned.state_dict()).warnings
    assert "another head" in warning
    spare = {"bert.pooler.dense.weight": torch.ones(8, 8)}
    assert not export(base, tmp_path, lambda weights: weights | spare, overwrite=True).warnings
