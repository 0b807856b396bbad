"""A transformers Llama under FSDP2 over real tensor parallelism, saved in each format."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptreg
from tests.support.compare import assert_same_tree
from tests.support.corpus_jobs import build, gathered, mesh
from tests.support.judges import load_safetensors
from tests.support.models import load_pretrained, logits, small_model
from tests.support.ranks import run_ranks

LAYOUTS = {"dtensor": "dp=4", "sharded-tensor": "dp=3", "deepspeed": "dp=2"}


def parallel_job(weights):
    """Linear layers under the model's names: importing transformers on each rank is slow."""
    model, both = build(weights), mesh("dp", "tp")
    for path in [name.removesuffix(".weight") for name in weights if "_proj" in name]:
        linear = torch.nn.Linear(*weights[f"{path}.weight"].shape[::-1], bias=False)
        linear.weight = model.get_parameter(f"{path}.weight")
        style = RowwiseParallel if path.endswith(("o_proj", "down_proj")) else ColwiseParallel
        model.set_submodule(path, parallelize_module(linear, both["tp"], style()))
    return fully_shard(model, mesh=both["dp"])


def write_tensor_parallel(state, folder, assets):
    ckptreg.write(state, folder / "fairscale", "fairscale", layout="tp=2", assets=assets)
    ckptreg.write(state, folder / "metaseq", "metaseq", layout="dp=3")


def save_and_load(weights, folder):
    model, loaded = parallel_job(weights), {}
    ckptreg.write({"model": model}, folder / "hf", "hf", assets=folder / "assets")
    ckptreg.write({"model": model}, folder / "safetensors", "safetensors")
    write_tensor_parallel({"model": model}, folder, folder / "assets")
    for fmt in LAYOUTS:
        seen = {"seen": torch.distributed.get_rank()} if fmt == "dtensor" else {}
        ckptreg.write({"model": model, **seen}, folder / fmt, fmt, layout=LAYOUTS[fmt])
        fresh = parallel_job({name: torch.zeros_like(value) for name, value in weights.items()})
        loaded[fmt] = ckptreg.load_into(folder / fmt, fresh), gathered(fresh)
    return loaded


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saved"), small_model("llama")
    model.config.save_pretrained(folder / "assets")
    return model, folder, run_ranks(save_and_load, 4, dict(model.state_dict()), folder)


def test_transformers_loads_the_hf_folder(saved):
    model, folder, _ = saved
    assert_same_tree(logits(load_pretrained(folder / "hf")), logits(model))


def test_safetensors_loads_the_file(saved):
    model, folder, _ = saved
    assert_same_tree(load_safetensors(folder / "safetensors"), model.state_dict())


@pytest.mark.parametrize("fmt", LAYOUTS)
def test_the_job_loads_what_it_saved(saved, fmt):
    model, _, ranks = saved
    for loaded in ranks:
        assert_same_tree(loaded[fmt][1], model.state_dict())


def test_reordered_and_flattened_outputs_have_the_bytes_that_one_process_writes(saved, tmp_path):
    model, folder, _ = saved
    write_tensor_parallel({"model": model}, tmp_path, folder / "assets")
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.pt*")]
    assert len(files) == 5
    for file in files:
        assert (folder / file).read_bytes() == (tmp_path / file).read_bytes(), file


def test_each_rank_gets_its_own_state_back(saved):
    assert [loaded["dtensor"][0] for loaded in saved[2]] == [{"seen": rank} for rank in range(4)]
