"""A mixture of experts trains in Megatron-Core, and goes on under another layout or in FSDP2.

Its next losses and weights must be those of the run that never stopped.
"""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import assert_same_tree, labelled
from tests.support.llama import said
from tests.support.megatron_pipelines import Pipeline, layout_flags, tokens_of
from tests.support.ranks import run_ranks

FIRST = "--pipeline-model-parallel-size 2 --expert-model-parallel-size 2"
WITH_TP = "--tensor-model-parallel-size 2 --expert-model-parallel-size 2 --sequence-parallel"
INTERLEAVED = f"{FIRST} --pipeline-model-parallel-layout Et|t|t|tL"
UNEVEN = {"*.layers.0.*": {"pp": {"only_on": 0}}, "*": {"pp": {"only_on": 1}}}
# Each run's flags, and what else it has.
RUNS = {
    "plain": (FIRST, {}),
    "tied": (FIRST, {"tied": True}),
    "buckets": (WITH_TP, {"ddp": {"overlap_grad_reduce": True, "bucket_size": 700}}),
    # The first virtual stage has no experts, and so no buffer for them.
    "mixed layers": (INTERLEAVED, {"moe_layer_freq": [0, 1, 1, 1]}),
    "grouped": (f"{WITH_TP} --expert-tensor-parallel-size 1", {"moe_grouped_gemm": True}),
}
# The run that is resumed, and the options of the conversion.
RESUMED = {
    "ep": ("plain", {"layout": "ep=4"}),
    "tp": ("plain", {"layout": "tp=2,ep=2"}),
    "pp": ("tied", {"layout": "pp=4"}),
    "uneven": ("plain", {"layout": "pp=2,ep=2", "rules": UNEVEN}),
    "interleaved": ("tied", {"layout": "pp=2,dp=2", "stages": "1,1,1,1"}),
    "gathered": ("buckets", {"layout": "pp=2,ep=2", "sharding": "dp_zero_gather_scatter"}),
    "mixed buckets": ("mixed layers", {"layout": "pp=2,ep=2", "sharding": "dp_reshardable"}),
    "into buckets": ("tied", {"layout": "pp=2,tp=2", "sharding": "dp_reshardable"}),
    "grouped buckets": ("grouped", {"layout": "tp=2,ep=2", "sharding": "dp_reshardable"}),
}
CLOSE = {"rtol": 0, "atol": 2e-5}


def resume(source, folder, settings, steps, **options):
    """Convert, start a job from the report's flags, and train on."""
    flags = [None]
    if dist.get_rank() == 0:
        flags = [layout_flags(ckptreg.write(source, folder / "ours", "megatron", **options))]
    dist.broadcast_object_list(flags)
    assert flags[0][0] == dist.get_world_size()
    (job := Pipeline(flags[0][1], **settings)).load(folder / "ours")
    losses = job.train(steps)
    # In its default form, Megatron cannot save every bucket that comes before a tied embedding.
    job.save(folder / "end", steps.stop, "dp_zero_gather_scatter")
    return losses


def train_and_resume(folder):
    losses = {}
    for name, (flags, settings) in RUNS.items():
        (job := Pipeline(flags, **settings)).train(range(2))
        job.save(folder / name / "start", 2)
        if name in ("tied", "buckets", "mixed layers"):
            job.save(folder / name / "gathered", 2, "dp_zero_gather_scatter", args=False)
        if name in ("plain", "grouped"):  # where Megatron does not shift the state
            job.save(folder / name / "named", 2, "fully_reshardable")
        losses[name] = job.train(range(2, 4))
        job.save(folder / name / "end", 4)
        if name == "plain":
            job.save(folder / name / "named end", 4, "fully_reshardable")
    for name, (run, options) in RESUMED.items():
        source = folder / run / "start"
        losses[name] = resume(source, folder / name, RUNS[run][1], range(2, 4), **options)
    return losses


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def losses(folder):
    return run_ranks(train_and_resume, 4, folder, timeout=900)[0]


def state(path):
    checkpoint = ckptreg.read(path)
    assert not said(checkpoint, "dropped") + said(checkpoint, "warning")
    return labelled(checkpoint)


@pytest.mark.parametrize("name", RESUMED)
def test_megatron_resumes_under_another_layout(name, folder, losses):
    run = RESUMED[name][0]
    torch.testing.assert_close(losses[name], losses[run], **CLOSE)
    torch.testing.assert_close(state(folder / name / "end"), state(folder / run / "end"), **CLOSE)


@pytest.mark.parametrize("run", RUNS)
def test_each_form_of_a_save_has_the_same_state(run, folder, losses):
    expected = state(folder / run / "start")
    assert sum(key.endswith("/exp_avg") for key in expected) == sum("model/" in k for k in expected)
    for form in {path.name for path in (folder / run).iterdir()} & {"gathered", "named"}:
        assert_same_tree(state(folder / run / form), expected)


@pytest.mark.parametrize("name", ["gathered", "into buckets", "grouped buckets"])
def test_the_buckets_that_we_write_read_back(name, folder, losses):
    assert_same_tree(state(folder / name / "ours"), state(folder / RESUMED[name][0] / "start"))


@pytest.mark.parametrize("forms", [("start", "end"), ("named", "named end")])
@pytest.mark.parametrize("rank", range(4))
def test_a_file_of_another_save_is_refused(forms, rank, folder, losses, tmp_path):
    (own,), (other,) = ((folder / "plain" / form).glob("iter_*") for form in forms)
    for file in other.glob(f"__{rank}_*.distcp"):
        shutil.copytree(own, tmp_path / file.stem)
        shutil.copyfile(file, tmp_path / file.stem / file.name)
        with pytest.raises(kit.DamagedError, match="from two saves"):
            ckptreg.convert(tmp_path / file.stem, tmp_path / "out", layout="ep=4")
        (tmp_path / file.stem / file.name).unlink()
        with pytest.raises(ckptreg.CkptregError, match=file.name):
            ckptreg.convert(tmp_path / file.stem, tmp_path / "out", layout="ep=4")
    assert not (tmp_path / "out").exists()


def train_in_fsdp2(folder):
    """Take the third step with transformers' model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder / "hf")
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for module in [*model.model.layers, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "ours")
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
    )
    tokens = tokens_of(2).chunk(2)[dist.get_rank()]
    logits = model(tokens[:, :-1]).logits
    loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "theirs")
    return loss.item()


def resume_from_fsdp2(folder):
    options = {"layout": "ep=2,pp=2", "assets": folder / "hf", "transformer_impl": "local"}
    return resume(folder / "theirs", folder / "back", {}, range(3, 4), **options)


def test_to_fsdp2_and_back(folder, losses, tmp_path):
    source, masters = folder / "plain/start", [ckptreg.transforms.use_weights("master")]
    ckptreg.convert(source, tmp_path / "hf", dst_fmt="hf")
    options = {"layout": "dp=2", "names": "hf-stacked", "flatten_optimizer": True}
    ckptreg.write(source, tmp_path / "ours", "dcp", transforms=masters, **options)
    third = sum(run_ranks(train_in_fsdp2, 2, tmp_path)) / 2
    (fourth,) = run_ranks(resume_from_fsdp2, 4, tmp_path)[0]
    torch.testing.assert_close([third, fourth], losses["plain"], **CLOSE)
    torch.testing.assert_close(state(tmp_path / "back/end"), state(folder / "plain/end"), **CLOSE)
