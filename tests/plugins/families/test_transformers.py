"""Every family against transformers: the names on disk, and those of a running model."""

import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from attrs import evolve
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import CkptregError
from ckptreg.recognition import model_of
from ckptreg.registry import registry
from tests.support import families
from tests.support.compare import assert_same_tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
each_type = pytest.mark.parametrize("kind", families.SETTINGS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For a model type, a folder with `disk` from `save_pretrained` and `run` from `dcp.save`."""
    root = tmp_path_factory.mktemp("families")

    def save(kind):
        if not (folder := root / kind).exists():
            model, optimizer = families.trained(kind)
            model.save_pretrained(folder / "disk")
            state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=folder / "run")
        return folder

    return save


def test_every_bundled_model_type_is_tested():
    bundled = [offer.item for offer in registry().architectures if offer.is_bundled]
    assert {kind for family in bundled for kind in family.model_types} == set(families.SETTINGS)


@each_type
def test_a_running_model_gives_what_save_pretrained_writes(kind, saved, tmp_path):
    disk, drop = saved(kind) / "disk", [ckptreg.transforms.drop("optimizer")]
    options = {"assets": disk, "strict": True, "transforms": drop}
    ckptreg.write(saved(kind) / "run", tmp_path / "out", "hf", **options)
    assert_same_tree(*(load_file(each / "model.safetensors") for each in (tmp_path / "out", disk)))


@each_type
def test_a_run_resumes_after_its_state_has_had_the_names_on_disk(kind, saved, tmp_path):
    assets = {"assets": saved(kind) / "disk"}
    ckptreg.write(
        saved(kind) / "run", tmp_path / "disk", "dcp", names="hf", layout="tp=2", **assets
    )
    ckptreg.write(tmp_path / "disk", tmp_path / "run", "dcp", names="hf-stacked", layout="dp=3")
    logits = []
    for folder in tmp_path / "run", saved(kind) / "run":
        model = families.build(kind, seed=1)
        optimizer = torch.optim.AdamW(model.named_parameters())
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        families.step(model, optimizer)
        logits.append(model(families.TOKENS).logits)
    assert torch.equal(*logits)


@each_type
def test_the_tables_have_the_order_of_the_parameters(kind, saved):
    model = model_of(ckptreg.read(saved(kind) / "disk"))
    table = model.family.tables.get("hf-stacked", model.family.tables["hf"])
    names = [name for name, _ in families.trained(kind)[0].named_parameters()]
    assert sorted(set(names), key=table.position) == names


@each_type
def test_a_model_has_one_family_under_every_convention(kind, saved, tmp_path):
    source = ckptreg.read(saved(kind) / "disk")
    family = model_of(source).family
    assert kind in family.model_types
    for convention in family.tables:
        if kind == "qwen2" and convention.startswith("maxtext"):  # its Llama has no biases
            assert "k_proj.bias" in refusal(source, tmp_path, names=convention)
            continue
        if kind == "qwen2" and convention.startswith("olmo-core"):
            assert "biases" in refusal(source, tmp_path, names=convention)
            continue
        if convention.startswith("torchtune") and convention.endswith("2") != (kind == "qwen2"):
            assert "rows otherwise" in refusal(source, tmp_path, names=convention)
            continue
        ckptreg.write(source, tmp_path / convention, "safetensors", names=convention)
        there = ckptreg.read(tmp_path / convention)
        assert model_of(there).identity() == (family, convention)
        without_config = model_of(evolve(there, side_files={})).family
        assert without_config is family or family.is_lookalike
        options = {"names": "hf"}
        if convention == "nanotron":  # only its own config shows the order of the rows
            assert "source_names" in refusal(there, tmp_path, **options)
            options["source_names"] = convention
        ckptreg.write(there, tmp_path / "back", "hf", overwrite=True, **options)
        adds_one = convention.startswith(("gguf", "olmo-core"))
        if adds_one and family.has("zero-centered-norms"):  # which rounds
            assert ckptreg.diff(tmp_path / "back", source, atol=2**-22).equal
        elif convention.startswith("maxtext") and family.name == "llama":  # it scales the queries
            assert ckptreg.diff(tmp_path / "back", source, rtol=2**-22).equal
        else:
            assert ckptreg.digest(tmp_path / "back") == ckptreg.digest(source)


@each_type
def test_tensor_parallelism_cuts_what_transformers_plan_cuts(kind, saved):
    running = families.trained(kind)[0]
    source = ckptreg.read(saved(kind) / "run")
    source = evolve(source, side_files=ckptreg.read(saved(kind) / "disk").side_files)
    layout = kit.Layout({"tp": 2}, kit.architecture_rules(source))
    assert not layout.uncovered(source.model)
    dims = {"colwise": 0, "rowwise": 1}
    for name, tensor in source.model.items():
        module = re.sub(r"\d+(?=\.)", "*", name.partition(".")[2].removesuffix(".weight"))
        style = (running.config.base_model_tp_plan or {}).get(module)
        if style in dims and name.endswith(".weight"):
            assert layout.placements(name, tensor.ndim)["tp"].dim == dims[style], name


def refusal(source, tmp_path, **options):
    with pytest.raises(CkptregError) as caught:
        ckptreg.write(source, tmp_path / "out", "safetensors", **options)
    assert not (tmp_path / "out").exists()
    return str(caught.value)


@pytest.mark.parametrize("names", ["hf", "hf-stacked", "megatron"])
def test_bad_input_is_refused_by_the_name_of_its_tensor_or_setting(names, saved, tmp_path):
    source = ckptreg.read(saved("deepseek_v3") / "disk")
    expert = "model.layers.1.mlp.experts.4.up_proj.weight"
    lacking = kit.rename_parameters(source, {expert: None})
    assert expert in refusal(lacking, tmp_path, names=names)
    for setting, value in {"kv_lora_rank": 9, "n_routed_experts": 5, "v_head_dim": 8}.items():
        assert re.search(
            f"{setting}|local_experts",
            refusal(source, tmp_path, names=names, config={setting: value}),
        )
    dense = json.dumps({"first_k_dense_replace": 2})
    assert "model.layers.1.mlp" in refusal(source, tmp_path, names=names, config=dense)
    if names != "hf":
        stray = evolve(
            source, model={**source.model, "model.layers.0.x.weight": source.model[expert]}
        )
        assert "model.layers.0.x.weight" in refusal(stray, tmp_path, names=names)


def test_an_expert_is_named_also_where_transformers_stacks_them(saved, tmp_path):
    ckptreg.write(saved("gpt_oss") / "disk", tmp_path / "megatron", "megatron")
    expert = "decoder.layers.1.mlp.experts.local_experts.4.linear_fc2.weight"
    lacking = kit.rename_parameters(ckptreg.read(tmp_path / "megatron"), {expert: None})
    message = refusal(lacking, tmp_path, names="hf")
    assert "lacks expert 4 of model.layers.1.mlp.experts.down_proj" in message


@pytest.mark.parametrize("kind", ["llama", "olmo3", "qwen3_moe"])
def test_a_model_type_alone_is_no_config(kind, saved, tmp_path):
    run, out = saved(kind) / "run", tmp_path / "out"
    with pytest.raises(CkptregError, match="never guessed"):
        ckptreg.write(run, out, "hf", config={"model_type": kind})
    ckptreg.write(run, out, "hf", config=saved(kind) / "disk/config.json")
    assert json.loads((out / "config.json").read_text())["hidden_size"] == 24


def test_a_size_that_a_fused_tensor_hides_is_asked_for(saved, tmp_path):
    run, out = saved("qwen3_5_text") / "run", tmp_path / "out"
    config = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25}
    config |= {"hidden_act": "silu", "linear_num_key_heads": 2}
    with pytest.raises(CkptregError, match="linear_key_head_dim"):
        ckptreg.write(run, out, "hf", config=config)
    ckptreg.write(run, out, "hf", config=config | {"linear_key_head_dim": 5})
    assert json.loads((out / "config.json").read_text())["linear_conv_kernel_dim"] == 4


def test_a_list_of_layers_that_is_no_list_is_refused(saved, tmp_path):
    options = {"names": "megatron", "config": {"mlp_only_layers": 3}}
    assert "config is not valid" in refusal(saved("qwen3_moe") / "disk", tmp_path, **options)


@pytest.mark.parametrize(
    ("kind", "key", "own"),
    [
        ("gpt2", "rms_norm_eps", "layer_norm_epsilon"),
        ("gemma3_text", "rope_theta", "rope_parameters"),
    ],
)
def test_a_given_setting_that_transformers_would_pass_over_is_a_warning(
    kind, key, own, saved, tmp_path
):
    report = ckptreg.write(saved(kind) / "disk", tmp_path / "out", "hf", config={key: 0.5})
    assert f"has {key} under {own}" in report.warnings[0]


def test_a_head_count_that_does_not_divide_is_refused(saved, tmp_path):
    with pytest.raises(CkptregError, match=r"k_proj.weight: 4 does not divide its 2 heads"):
        ckptreg.write(saved("qwen3") / "disk", tmp_path / "out", "dcp", layout="tp=4")


def test_a_reward_model_keeps_its_head_when_its_experts_are_unstacked(saved, tmp_path):
    source = kit.rename_parameters(
        ckptreg.read(saved("qwen3_moe") / "run"), {"lm_head.weight": "score.weight"}
    )
    ckptreg.write(source, tmp_path / "out", "safetensors", names="hf")
    names = ckptreg.read(tmp_path / "out").model
    assert {"score.weight", "model.layers.0.mlp.experts.5.up_proj.weight"} <= names.keys()
