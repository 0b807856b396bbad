"""Models without a family: transformers gives their names and splits, and is the judge."""

import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckptreg
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.pipeline.other_models import asking
from tests.support import families
from tests.support.compare import assert_same_tree
from tests.support.judges import load_dcp, load_safetensors
from tests.support.llama import said
from tests.support.other_models import ask_in_this_process, tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def in_this_process(monkeypatch):
    ask_in_this_process(monkeypatch)


def olmoe():
    model = tiny("olmoe", _experts_implementation="eager")
    return model, torch.optim.AdamW(model.named_parameters(), lr=0.01)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An OLMoE after one step: `disk` is from `save_pretrained`, and `run` from `dcp.save`."""
    folder, (model, optimizer) = tmp_path_factory.mktemp("olmoe"), olmoe()
    families.step(model, optimizer)
    model.save_pretrained(folder / "disk")
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "run")
    return folder


def next_logits(folder):
    model, optimizer = olmoe()
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    families.step(model, optimizer)
    return model(families.TOKENS).logits


def cut_dims(checkpoint, name):
    tensor = checkpoint.model[name]
    return [dim for dim, size in enumerate(tensor.shards[0].box.sizes) if size < tensor.shape[dim]]


def test_one_child_process_answers_and_runs_no_code_of_the_model(saved, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    settings = {"auto_map": {"AutoConfig": "transformers.Mine"}, "attn_implementation": "a/kernel"}
    asking._ask.cache_clear()
    ckptreg.write(saved / "run", tmp_path / "out", "hf", assets=saved / "disk", config=settings)
    assert asking._ask.cache_info().misses == 1
    assert_same_tree(load_safetensors(tmp_path / "out"), load_safetensors(saved / "disk"))


def test_conversions_that_need_nothing_from_transformers_do_not_import_it(saved, tmp_path):
    families.build("qwen3_moe").save_pretrained(tmp_path / "family")
    script = f"""if True:
        import subprocess, sys, ckptreg
        subprocess.run = None
        ckptreg.write({str(saved / "disk")!r}, "a", "dcp", layout="dp=2")
        ckptreg.write("family", "b", "dcp", names="hf-stacked", layout="tp=2")
        ckptreg.write("b", "c", "hf")
        assert "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("is_like", [False, True])
def test_a_run_resumes_after_its_state_has_had_the_names_on_disk(is_like, saved, tmp_path):
    ckptreg.write(saved / "run", tmp_path / "disk", "dcp", names="hf", assets=saved / "disk")
    assert_same_tree(load_dcp(tmp_path / "disk")["model"], load_safetensors(saved / "disk"))
    way = {"like": saved / "run"} if is_like else {"dst_options": {"names": "hf-stacked"}}
    ckptreg.convert(tmp_path / "disk", tmp_path / "run", **way)
    assert torch.equal(next_logits(tmp_path / "run"), next_logits(saved / "run"))


@pytest.mark.usefixtures("in_this_process")
def test_a_template_on_disk_gives_its_config_and_names(saved, tmp_path):
    ckptreg.convert(saved / "run", tmp_path / "out", None, "safetensors", like=saved / "disk")
    assert ckptreg.read(tmp_path / "out").model.keys() == load_safetensors(saved / "disk").keys()


@pytest.mark.usefixtures("in_this_process")
def test_the_splits_are_those_of_transformers_plans(saved, tmp_path):
    ckptreg.write(saved / "disk", tmp_path / "out", "dcp", names="hf-stacked", layout="ep=2,tp=2")
    out = ckptreg.read(tmp_path / "out")
    assert cut_dims(out, f"{ATTENTION}.q_proj.weight") == [0]
    assert cut_dims(out, f"{ATTENTION}.o_proj.weight") == [1]
    assert cut_dims(out, "model.layers.0.mlp.experts.gate_up_proj") == [0]
    assert cut_dims(out, "model.norm.weight") == []
    assert_same_tree(load_dcp(tmp_path / "out"), load_dcp(saved / "run")["model"])


@pytest.mark.usefixtures("in_this_process")
def test_a_split_follows_a_weight_to_its_name_on_disk(tmp_path):
    tiny("llava", "AutoModelForImageTextToText").save_pretrained(tmp_path / "in")
    ckptreg.write(tmp_path / "in", tmp_path / "out", "dcp", layout="tp=2")
    out = ckptreg.read(tmp_path / "out")
    assert cut_dims(out, f"language_model.{ATTENTION}.o_proj.weight") == [1]
    with pytest.raises(OptionError, match=r"4 does not divide its 2 heads"):
        ckptreg.write(tmp_path / "in", tmp_path / "more", "dcp", layout="tp=4")


@pytest.mark.usefixtures("in_this_process")
def test_a_model_without_a_plan_needs_rules(tmp_path):
    tiny("bloom").save_pretrained(tmp_path / "in")
    with pytest.raises(OptionError, match="No rule says how 'tp' splits"):
        ckptreg.write(tmp_path / "in", tmp_path / "out", "dcp", layout="tp=2")


@pytest.mark.usefixtures("in_this_process")
def test_bad_input_is_refused_by_name(saved, tmp_path):
    out, gap = tmp_path / "out", [ckptreg.transforms.exclude("*.0.mlp.experts.2.up_proj.weight")]
    with pytest.raises(UnsupportedError, match=r"lacks model.layers.0.mlp.experts.2.up_proj"):
        ckptreg.write(saved / "disk", out, "dcp", names="hf-stacked", transforms=gap)
    wrong = {"assets": saved / "disk", "config": {"num_experts": 3}}
    with pytest.raises(OptionError, match=r"experts\.\w+ has shape \[4, "):
        ckptreg.write(saved / "run", out, "hf", **wrong)
    with pytest.raises(OptionError, match=r"needs other shapes: lm_head.weight is \(48, 32\)"):
        ckptreg.write(saved / "disk", out, "dcp", names="hf-stacked", config={"vocab_size": 9})


@pytest.mark.usefixtures("in_this_process")
def test_an_operation_that_ckptreg_cannot_repeat_is_refused_by_name(tmp_path):
    model = tiny("inkling2_loop_text")
    model.config.save_pretrained(tmp_path / "assets")
    with pytest.raises(UnsupportedError, match=r"cross_pass_queries with torch's index"):
        ckptreg.write(model.state_dict(), tmp_path / "out", "hf", assets=tmp_path / "assets")


@pytest.mark.usefixtures("in_this_process")
def test_an_order_of_rows_that_the_names_do_not_show_is_asked_for(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Interleave, WeightConverter

    model, name = tiny("granite"), "q_proj.weight"
    conversion_mapping.get_checkpoint_conversion_mapping("granite")  # fills the table
    conversions = [WeightConverter(name, name, [Interleave(dim=0)])]
    monkeypatch.setitem(
        conversion_mapping._checkpoint_conversion_mapping_cache, "granite", conversions
    )
    model.save_pretrained(tmp_path / "disk")
    model.config.save_pretrained(tmp_path / "assets")
    arguments = model.state_dict(), tmp_path / "out", "hf"
    with pytest.raises(OptionError, match='source_names="hf" or source_names="hf-stacked"'):
        ckptreg.write(*arguments, assets=tmp_path / "assets")
    ckptreg.write(*arguments, assets=tmp_path / "assets", source_names="hf-stacked")
    assert_same_tree(load_safetensors(tmp_path / "out"), load_safetensors(tmp_path / "disk"))


def test_without_the_extra_each_message_says_how_to_get_it(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "find_spec", lambda name: None)
    out, advice = tmp_path / "out", r"pip install 'accelerate>=1\.1' 'transformers>=5'"
    tiny("bloom").save_pretrained(tmp_path / "bloom")
    with pytest.raises(OptionError, match=advice):
        ckptreg.write(saved / "disk", out, "dcp", names="hf-stacked")
    with pytest.raises(OptionError, match=advice):
        ckptreg.convert(saved / "disk", out, like=saved / "run")
    with pytest.raises(OptionError, match=advice):
        ckptreg.write(tmp_path / "bloom", out, "dcp", layout="tp=2")
    report = ckptreg.write(saved / "run", out, "hf", assets=saved / "disk")
    assert "pip install 'accelerate>=1.1' 'transformers>=5'" in said(report)
