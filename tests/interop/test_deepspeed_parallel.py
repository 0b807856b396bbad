"""Real DeepSpeed saves on 4 ranks, and resumes from what we write under another layout."""

import importlib
import os
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from attrs import evolve

import ckptreg
from tests.support import deepspeed_jobs
from tests.support.compare import assert_same_tree, labelled
from tests.support.deepspeed_parallel_jobs import TOKENS, Job, Plain
from tests.support.ranks import run_ranks

IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_clipping": 1e3}
SAVED = {
    "stages": Job(1, pp=2),
    "stages-bf16": Job(1, "bf16", pp=2, config=IN_FP32),
    "stages-0": Job(0, pp=2),
    "stages-0-fp16": Job(0, "fp16", pp=2, optimizer="FusedAdam"),
    "experts": Job(2, ep=2),
    "experts-cut": Job(1, ep=2, max_group_size=70),
    "experts-0": Job(0, ep=2),
    "experts-0-bf16": Job(0, "bf16", ep=4),
    "stages-experts": Job(1, pp=2, ep=2),
    "slices": Job(1, pp=2, tp=2),
    "autotp": Job(2, tp=2),
    "autotp-3": Job(3, tp=2),
    "muon-1": Job(1, optimizer="Muon"),
    "muon-2": Job(2, "bf16", optimizer="Muon"),
    "muon-in-fp32": Job(1, "bf16", optimizer="Muon", config=IN_FP32),
    "0": Job(0),
    "0-bf16": Job(0, "bf16"),
    "0-fp16": Job(0, "fp16", optimizer="FusedAdam"),
}
READ = {"experts-cut": {"max_group_size": 70}, "stages-0": {"tied_layers": "embed:0"}}
TO_UNIVERSAL = ["stages", "slices", "autotp", "autotp-3"]
UNEVEN = {"[01].*": {"pp": {"only_on": 0}}, "*": {"pp": {"only_on": 1}}}
ZERO, UNIVERSAL = "deepspeed", "deepspeed-universal"

# The save, the format, our options, and what differs in the job that resumes.
ON_4_RANKS = {
    "pp=4": ("stages", ZERO, {"layout": "pp=4", "parts": "0,2,4,6,8"}, {"pp": 4}),
    "ep=4": ("experts", ZERO, {"layout": "ep=4"}, {"ep": 4}),
    "ep=2,dp=2": (
        "experts-0-bf16",
        ZERO,
        {"layout": "dp=2,ep=2", "stage": 2},
        {"ep": 2, "stage": 2},
    ),
    "universal, pp=4": ("stages", UNIVERSAL, {}, {"pp": 4}),
    "pp=2,ep=1": ("stages-experts", ZERO, {"layout": "pp=2,dp=2"}, {"ep": 1}),
}
ON_2_RANKS = {
    "pp=1": ("stages", ZERO, {"layout": "dp=2"}, {"pp": 1}),
    "uneven": ("stages", ZERO, {"layout": "pp=2", "rules": UNEVEN}, {"parts": (0, 2, 8)}),
    "pp=2, bf16": ("stages-bf16", ZERO, {"layout": "pp=2"}, {}),
    "pp=1, stage 0": ("stages-0", ZERO, {"layout": "dp=2"}, {"pp": 1}),
    "stage 0 to 1": ("stages-0", ZERO, {"layout": "pp=2", "stage": 1}, {"stage": 1}),
    "pp=2, stage 0, fp16": ("stages-0-fp16", ZERO, {"layout": "pp=2"}, {}),
    "ep=2": ("experts", ZERO, {"layout": "ep=2"}, {}),
    "cut groups": ("experts-cut", ZERO, {"layout": "dp=2"}, {"ep": 1}),
    "ep=1, stage 0": ("experts-0", ZERO, {"layout": "dp=2"}, {"ep": 1}),
    "ep=2, stage 0, bf16": ("experts-0-bf16", ZERO, {"layout": "ep=2"}, {"ep": 2}),
    "pp=1,ep=2": ("stages-experts", ZERO, {"layout": "ep=2"}, {"pp": 1}),
    "universal, ep=1": ("experts", UNIVERSAL, {}, {"ep": 1}),
    "universal, ep=2": ("experts", UNIVERSAL, {"layout": "ep=2"}, {}),
    "universal, tp=2": ("slices", UNIVERSAL, {}, {"pp": 1}),
    "universal, tp=1": ("slices", UNIVERSAL, {}, {"tp": 1}),
    "universal, AutoTP": ("autotp", UNIVERSAL, {}, {}),
    "AutoTP to none": ("autotp", ZERO, {"layout": "dp=2"}, {"tp": 1}),
    "AutoTP to none, stage 3": ("autotp-3", ZERO, {"layout": "dp=2"}, {"tp": 1}),
    "Muon, 1 to 2": ("muon-1", ZERO, {"layout": "dp=2", "stage": 2}, {"stage": 2}),
    "Muon, bf16": ("muon-2", ZERO, {"layout": "dp=2"}, {}),
    "Muon, in fp32": ("muon-in-fp32", ZERO, {"layout": "dp=2"}, {}),
    "fp32": ("0", ZERO, {"layout": "dp=2"}, {}),
    "bf16": ("0-bf16", ZERO, {"layout": "dp=2"}, {}),
    "fp16": ("0-fp16", ZERO, {"layout": "dp=2"}, {}),
    "universal, fp32": ("0", UNIVERSAL, {}, {"stage": 1}),
    "universal, stage 0, pp=1": ("stages-0", UNIVERSAL, {}, {"pp": 1, "stage": 1}),
}
CONTROL = {"no moments": ("experts", ZERO, {"layout": "ep=2"}, {})}
RESUMED = ON_4_RANKS | ON_2_RANKS


def read(folder, name):
    return ckptreg.read(folder / name, ZERO, **READ.get(name, {}))


def write(folder, name, case):
    source, fmt, options, _ = case
    checkpoint = read(folder, source)
    if name in CONTROL:
        state = {
            name: {**slots, "exp_avg": ckptreg.Tensor.zeros("float32", slots["exp_avg"].shape)}
            for name, slots in checkpoint.optimizer.state.items()
        }
        checkpoint = evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))
    ckptreg.write(checkpoint, folder / "ours" / name, fmt, **options)


def resume_all(folder, cases):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    results = {}
    for name, case in cases.items():
        source, fmt, _, changes = case
        if dist.get_rank() == 0:
            write(folder, name, case)
        dist.barrier()
        job = replace(SAVED[source], **changes)
        if fmt == UNIVERSAL:
            job = replace(job, config={**job.config, "checkpoint": {"load_universal": True}})
        engine = job.start(seed=5)
        assert engine.load_checkpoint(folder / "ours" / name)[0]
        results[name] = job.weights(engine), job.train(engine, 2)
    return results


def save_all(folder):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Muon would compile its kernels
    truth = {}
    for name, job in SAVED.items():
        saved = job.train(engine := job.start(seed=0), 2)
        engine.save_checkpoint(folder / name, client_state=job.client_state())
        del saved["losses"]
        truth[name] = saved, job.train(engine, 2)
        if name in TO_UNIVERSAL:
            deepspeed_jobs.to_universal(folder / name / "global_step2")
    return truth, resume_all(folder, ON_4_RANKS)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def first_launch(saves):
    return run_ranks(save_all, 4, saves, timeout=600)[0]


@pytest.fixture(scope="module")
def truth(first_launch):
    """For each save, its weights, and the losses and weights of two more steps."""
    return first_launch[0]


@pytest.fixture(scope="module")
def resumed(saves, first_launch):
    return first_launch[1] | run_ranks(resume_all, 2, saves, ON_2_RANKS | CONTROL)[0]


def assert_close(actual, expected, job):
    """A step is 1e-2. Adam magnifies the rounding in a router's gradients that should be zero."""
    tolerance = {"fp32": 2e-4 if job.ep else 2e-6, "fp16": 1e-3, "bf16": 8e-3}[job.precision]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", RESUMED)
def test_deepspeed_resumes_under_another_layout(name, truth, resumed):
    source = RESUMED[name][0]
    (loaded, continued), (saved, unstopped) = resumed[name], truth[source]
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert_close(continued, unstopped, SAVED[source])


def test_control_a_job_without_the_moments_goes_astray(truth, resumed):
    with pytest.raises(AssertionError):
        assert_close(resumed["no moments"][1], truth["experts"][1], SAVED["experts"])


@pytest.mark.parametrize("name", TO_UNIVERSAL)
def test_we_join_the_ranks_as_ds_to_universal_does(name, saves, truth):
    theirs, ours = labelled(ckptreg.read(saves / name, UNIVERSAL)), labelled(read(saves, name))
    ours.pop("model/0.weight", None)  # the number of a tied layer is only in its file's name
    assert_same_tree({key: theirs[key] for key in ours}, ours)


@pytest.mark.parametrize(
    ("name", "lost", "reason"),
    [
        ("experts-0", "expp_rank_1_*", "lacks expp_rank_1_mp_rank_00"),
        ("stages-0-fp16", "layer_03-*", "masters do not show whose state it is"),
        ("slices", "layer_03-model_01-*", "lacks layer_03-model_01"),
    ],
)
def test_a_missing_file_is_refused(name, lost, reason, saves, truth, tmp_path):
    next(shutil.copytree(saves / name, tmp_path / name).glob(f"global_step2/{lost}")).unlink()
    with pytest.raises(ckptreg.CkptregError, match=reason):
        read(tmp_path, name)


def test_muon_on_more_ranks_than_it_has_elements_for(saves, truth, tmp_path):
    source = read(saves, "muon-2")
    ckptreg.write(source, tmp_path / "out", layout="dp=100", round_robin_gradients=True)
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out")), labelled(source))


def resume_torchs_muon(folder):
    """The weights before and after one more step in torch, and after it under each ZeRO stage."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    deepspeed_jobs.import_deepspeed()
    from deepspeed.runtime.zero.muon.original_muon import zeropower_via_gram_newtonschulz as theirs

    # torch's own iteration is in bf16, whose noise would hide a fault.
    importlib.import_module("torch.optim._muon")._zeropower_via_newtonschulz = lambda update, *_: (
        theirs(update, steps=5)
    )
    torch.manual_seed(0)
    model, halves = Plain(0), {True: [], False: []}
    for name, p in model.named_parameters():
        halves[p.ndim == 2 and not name.startswith(("embed", "lm_head"))].append((name, p))
    optimizers = [torch.optim.Muon(halves[True], lr=0.02), torch.optim.AdamW(halves[False])]
    for step in range(3):
        if step == 2:
            before = {name: p.detach().clone() for name, p in model.named_parameters()}
            saved = [each.state_dict() for each in optimizers]
            torch.save({"model": model.state_dict(), "optimizers": saved}, folder / "in.pt")
        tokens = torch.randint(TOKENS, (2, 5), generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(tokens, tokens.flip(1)).backward()
        for optimizer in optimizers:
            optimizer.step()
    resumed = []
    for stage in 1, 2:
        ckptreg.write(folder / "in.pt", folder / str(stage), ZERO, stage=stage, strict=True)
        engine = (job := Job(stage, optimizer="Muon")).start(seed=5)
        assert engine.load_checkpoint(folder / str(stage))[0]
        resumed.append(job.train(engine, 1))
    return before, {name: p.detach() for name, p in model.named_parameters()}, resumed


def test_deepspeeds_muon_resumes_from_torchs_beside_adam(tmp_path):
    before, after, resumed = run_ranks(resume_torchs_muon, 1, tmp_path)[0]
    for weights in resumed:
        for name, wanted in after.items():
            assert (weights[name] - wanted).norm() < 0.02 * (wanted - before[name]).norm(), name
