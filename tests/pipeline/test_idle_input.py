"""Rules and settings that change nothing are named, and sound ones stay quiet."""

import tomllib

import pytest
import torch

import ckptreg
from ckptreg.errors import OptionError
from tests.docs.pages import Page
from tests.support.llama import meta_weights, said, save_meta

MODEL = {
    "pos_embed": torch.ones(1, 4, 2),
    "block.gate_up.weight": torch.ones(8, 2),
    "block.wq.weight": torch.ones(4, 2),
    "block.wk.weight": torch.ones(4, 2),
}
REST = {"*": {"tp": "replicate"}}
LLAMA_RULES, DOMAIN_RULES, *_ = map(tomllib.loads, Page.named("layouts.md").blocks("toml"))


def warnings(model, tmp_path, **options):
    return ckptreg.write(model, tmp_path / "out", "dcp", dry_run=True, **options).warnings


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"*.gateup.weight": {"tp": 0}}, ["'*.gateup.weight'", "mean '*.gate_up.weight'"]),
        ({"*.wq.weight": {"tp": 0}, "*.wkk.weight": {"tp": 0}}, ["mean '*.wk.weight'"]),
        ({"*.wq.weight": {"tp": 0}, "wk.weight": {"tp": 0}}, ["mean '*wk.weight'"]),
        ({"*.mlp.gate_up.weight": {"tp": 1}, "*.weight": {"tp": 0}}, ["mean '*gate_up.weight'"]),
        ({"*.fused.weight": {"tp": 1}, "*.weight": {"tp": 0}}, ["'*.fused.weight' matches no"]),
        ({"*.wq.weight": {"pp": 0}}, ["axis 'pp'"]),
        ({"encoder.*": {"tp": 0}}, ["'encoder.*' matches no tensor"]),
        ({"*.wq.weight": {"tpp": 0}}, ["axis 'tpp'", "mean 'tp'"]),
        ({"*.wq.weight": {"tp": 0, "mesh": ["tp", "pd"]}}, ["axis 'pd'"]),
        ({"block.*": {"tp": 0}, "*.wq.weight": {"tp": 1}}, ["'block.*' comes first"]),
    ],
)
def test_a_mistake_in_the_rules_is_a_warning(rules, words, tmp_path):
    (warning,) = warnings(MODEL, tmp_path, layout="tp=2", rules=rules | REST)
    assert all(word in warning for word in words), warning


def test_the_manuals_rules_are_quiet(tmp_path):
    assert not warnings(MODEL, tmp_path, layout="replicate=2,domain=2", rules=DOMAIN_RULES)
    assert not warnings(MODEL, tmp_path, rules=DOMAIN_RULES)
    assert not warnings(meta_weights(), tmp_path, layout="tp=2", rules=LLAMA_RULES)


def test_a_rule_may_speak_of_the_sources_names_or_of_the_outputs(tmp_path):
    split = {"block.*": {"tp": 0}, **REST}
    ckptreg.write(MODEL, tmp_path / "in", "fairscale", layout="tp=2", rules=split)
    rules = {"block.*": {"tp": 0}, "layer.*": {"tp": 1}, **REST}
    assert "'layer.*' matches no" in said(ckptreg.read(tmp_path / "in", rules=rules), "warning")
    renamed = [ckptreg.transforms.rename({"block": "layer"})]
    assert not warnings(tmp_path / "in", tmp_path, layout="tp=2", rules=rules, transforms=renamed)


def test_an_fsdp_configs_unknown_setting_is_a_warning(tmp_path):
    real = {"recompute_ratio": 1.0, "reduce_dtype": "torch.bfloat16", "torch_compile": True}
    layout = ckptreg.Layout.from_fsdp_config({**real, "ep_sise": 2}, 4)
    (warning,) = warnings(MODEL, tmp_path, layout=layout)
    assert "'ep_sise' is no setting, and is not used. Did you mean 'ep_size'?" in warning


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trainer": {"fsdp_cfg": {"ep_size": 2}}}, r"under 'trainer\.fsdp_cfg'"),
        ({"tp_size": 1, "stages": [{"ep_size": 2}]}, r"under 'stages\.0'"),
        ({"ep_size": 2, "decouple_ep_fsdp": True}, "a mesh of their own"),
    ],
)
def test_an_fsdp_config_is_never_replaced_by_defaults(config, message):
    with pytest.raises(OptionError, match=message):
        ckptreg.Layout.from_fsdp_config(config, 4)


def test_a_misspelt_setting_of_the_model_is_a_warning(tmp_path):
    settings = {"rope_thetaa": 1e4, "use_cache": False}
    report = ckptreg.write(save_meta(tmp_path / "in"), tmp_path / "out", "hf", config=settings)
    assert report.warnings == ["The model has no setting 'rope_thetaa'. Did you mean 'rope_theta'?"]
