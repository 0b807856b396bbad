"""Which families torchtitan's and Meta's conventions serve, and what they ask for or refuse."""

import pytest
import torch
from attrs import evolve
from torch.distributed.checkpoint import FileSystemReader

import ckptreg
from ckptreg import CkptregError, toolkit as kit
from ckptreg.registry import registry
from tests.support import families
from tests.support.compare import assert_same_tree
from tests.support.llama import said

pytestmark = pytest.mark.slow

FUSED = "torchtitan-fused"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPS = {"num_key_value_heads": 2}
USUAL = {"rope_theta": 1e4, "rms_norm_eps": 1e-6}
UNSCALED = {"rope_scaling": {"rope_type": "default"}}
ROUTED = {"num_experts_per_tok": 2, "norm_topk_prob": True}
# All that a checkpoint does not tell.
ASKED = {
    "llama": {"num_attention_heads": 4, **GROUPS, **USUAL, **UNSCALED},
    "qwen3": {**GROUPS, **USUAL},
    "qwen3_moe": {**GROUPS, **USUAL, **ROUTED},
    "deepseek_v3": {**USUAL, **UNSCALED, **ROUTED, "num_attention_heads": 4}
    | {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1},
    "gpt_oss": {**GROUPS, "rope_theta": 1.5e5, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}
    | {"sliding_window": 4, "swiglu_limit": 7.0}
    | {
        "rope_scaling": {
            **YARN,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        }
    },
    "qwen3_5_text": {**USUAL, "partial_rotary_factor": 0.25, "linear_num_key_heads": 2},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")

    def save(kind):
        if not (root / kind).exists():
            families.build(kind).save_pretrained(root / kind)
        return root / kind

    return save


def bare(source, folder):
    """The model as a job of torchtitan saves it: with no config, and no file of ours."""
    ckptreg.write(source, folder, "dcp", names=FUSED)
    for file in folder.glob("*.json"):
        file.unlink()
    return folder


def served_by(convention):
    bundled = (offer.item for offer in registry().architectures if offer.is_bundled)
    return {family.name for family in bundled if convention in family.tables}


def test_a_trainer_is_offered_only_to_the_families_that_it_runs():
    assert served_by("meta") == {"llama", "mixtral", "phi3"}
    assert served_by("torchtitan") == {"llama", "phi3"}
    assert served_by(FUSED) == {
        *("llama", "phi3", "deepseek-v3", "gpt-oss"),
        *("qwen3", "qwen3-moe", "qwen3.5", "qwen3.5-moe"),
    }


@pytest.mark.parametrize(("kind", "names"), [("qwen3", "meta"), ("mixtral", "torchtitan")])
def test_another_family_is_refused(kind, names, released, tmp_path):
    with pytest.raises(CkptregError, match=f"{kind} has no convention '{names}'"):
        ckptreg.write(released(kind), tmp_path / "out", "dcp", names=names)


def test_llamas_earlier_names_point_to_the_current_ones(released, tmp_path):
    report = ckptreg.write(released("llama"), tmp_path / "out", "dcp", names="torchtitan")
    assert f'names="{FUSED}"' in said(report, "info")
    assert "layers.0.attention.qkv_linear.wq.weight" in ckptreg.read(tmp_path / "out").model


@pytest.mark.parametrize("kind", ASKED)
def test_a_generated_config_needs_each_setting_and_no_other(kind, released, tmp_path):
    from transformers import AutoModelForCausalLM

    step = bare(released(kind), tmp_path / "step-0")
    for key in ASKED[kind]:
        config = {k: v for k, v in ASKED[kind].items() if k != key}
        with pytest.raises(CkptregError, match=key):
            ckptreg.write(step, tmp_path / "out", "hf", config=config)
    ckptreg.write(step, tmp_path / "out", "hf", config=ASKED[kind])
    assert "ckptreg_" not in (tmp_path / "out/config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", experts_implementation="eager")
    torch.testing.assert_close(*(m(families.TOKENS).logits for m in (loaded, families.build(kind))))


def test_an_integer_is_written_as_the_float_that_transformers_asks_for(released, tmp_path):
    from transformers import AutoConfig

    step, config = bare(released("gpt_oss"), tmp_path / "step-0"), {"swiglu_limit": 3}
    ckptreg.write(step, tmp_path / "made", "hf", config=ASKED["gpt_oss"] | config)
    ckptreg.write(step, tmp_path / "patched", "hf", config=config, assets=released("gpt_oss"))
    for name in "made", "patched":
        assert AutoConfig.from_pretrained(tmp_path / name).swiglu_limit == 3


@pytest.mark.parametrize("kind", ASKED)
def test_a_model_goes_to_megatron_and_back_directly(kind, released, tmp_path):
    step, assets = bare(released(kind), tmp_path / "step-0"), {"assets": released(kind)}
    ckptreg.write(step, tmp_path / "direct", "megatron", **assets)
    ckptreg.write(released(kind), tmp_path / "megatron", "megatron")
    assert ckptreg.digest(tmp_path / "direct") == ckptreg.digest(tmp_path / "megatron")
    ckptreg.write(tmp_path / "direct", tmp_path / "back", "dcp", names=FUSED, **assets)
    assert ckptreg.digest(tmp_path / "back") == ckptreg.digest(step)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "gpt_oss"])
def test_megatrons_flags_name_each_setting_that_is_unknown(kind, released, tmp_path):
    heads = {key: value for key, value in ASKED[kind].items() if key.endswith("_heads")}
    step = bare(released(kind), tmp_path / "step-0")
    report = ckptreg.write(step, tmp_path / "out", "megatron", config=heads)
    flags, unknown = said(report).split("It also needs")
    assert "--rope-type" not in flags
    assert all(key in unknown for key in ASKED[kind].keys() - heads.keys() - {"scoring_func"})


@pytest.mark.parametrize(
    ("kind", "config", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation gelu"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("qwen3", {"rope_scaling": YARN}, "rope_scaling"),
        ("qwen3", {"rope_scaling": LLAMA3}, "rope_scaling"),
        ("phi3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_scaling": {**YARN, "mscale": 1, "mscale_all_dim": 2}}, "mscale"),
        ("gpt_oss", {"rope_scaling": {**YARN, "attention_factor": 1.0}}, "attention_factor"),
    ],
    ids=str,
)
def test_what_torchtitan_cannot_express_is_refused(kind, config, named, released, tmp_path):
    with pytest.raises(CkptregError, match=f"torchtitan cannot express .*{named}"):
        ckptreg.write(released(kind), tmp_path / "out", "dcp", names=FUSED, config=config)


@pytest.mark.parametrize(("kind", "named"), [("qwen2", "biases"), ("mistral", "sliding window")])
def test_what_the_stock_models_would_ignore_is_a_warning(kind, named, released, tmp_path):
    report = ckptreg.write(released(kind), tmp_path / "out", "dcp", names=FUSED)
    assert named in said(report, "warning")


@pytest.mark.parametrize("config", [{"scoring_func": "softmax"}, {"rope_interleave": False}])
def test_a_deepseek_that_transformers_would_run_otherwise_is_refused(config, released, tmp_path):
    step = bare(assets := released("deepseek_v3"), tmp_path / "step-0")
    with pytest.raises(CkptregError, match=next(iter(config))):
        ckptreg.write(step, tmp_path / "out", "hf", assets=assets, config=config)


@pytest.mark.parametrize(
    "name", ["layers.0.feed_forward.expert_bias_E", "vision_encoder.layers.0.norm1.weight"]
)
def test_a_tensor_that_the_family_lacks_is_refused_by_name(name, released, tmp_path):
    source = ckptreg.read(bare(assets := released("qwen3_moe"), tmp_path / "step-0"))
    source = evolve(source, model={**source.model, name: kit.Tensor.zeros("float32", (6,))})
    with pytest.raises(CkptregError, match=name):
        ckptreg.write(source, tmp_path / "out", "hf", assets=assets)


def test_tensor_ranks_get_whole_groups_and_a_share_of_both_halves(released, tmp_path):
    ckptreg.write(released("qwen3_moe"), tmp_path / "out", "dcp", names=FUSED, layout="ep=3,tp=2")
    saved = FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    for name, sizes in {
        "attention.qkv_linear.wqkv": (32, 24),
        "feed_forward.routed_experts.w13": (2, 2, 6, 24),
        "feed_forward.routed_experts.w2": (2, 24, 6),
    }.items():
        assert {chunk.sizes for chunk in saved[f"layers.1.{name}.weight"].chunks} == {sizes}
    with pytest.raises(CkptregError, match="4 does not divide its 2 heads"):
        ckptreg.write(released("qwen3"), tmp_path / "tp4", "dcp", names=FUSED, layout="tp=4")


@pytest.mark.parametrize(
    ("names", "query", "experts"),
    [
        ("torchtitan-0.3", "qkv_linear.wq", "routed_experts.inner_experts.w3_EFD"),
        ("torchtitan-0.2", "wq", "experts.w3"),
    ],
)
def test_earlier_releases_keep_transformers_rows(names, query, experts, released, tmp_path):
    def both(kind):
        ckptreg.write(released(kind), tmp_path / kind, "dcp", names=names)
        return ckptreg.read(tmp_path / kind).model, families.build(kind).model.layers[1]

    model, layer = both("qwen3")
    wanted = layer.self_attn.q_proj.weight.data
    assert_same_tree(model[f"layers.1.attention.{query}.weight"].read(), wanted)
    model, layer = both("deepseek_v3")
    wanted = layer.mlp.experts.gate_up_proj.data.chunk(2, 1)[1]
    assert_same_tree(model[f"layers.1.moe.{experts}"].read(), wanted)
