"""Real DeepSpeed writes what we read on 3 ranks, and resumes from what we write on 2 and on 3."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from attrs import evolve

import ckptreg
from tests.support import deepspeed_jobs as jobs
from tests.support.compare import assert_same_tree, labelled
from tests.support.deepspeed_jobs import Job
from tests.support.ranks import run_ranks

UNIVERSAL = {"checkpoint": {"load_universal": True}}
SMALL_SUB_GROUPS = {"sub_group_size": 30}
SAVED = {
    "1-fp16": Job(1, "fp16"),
    "1-bf16-optimizer": Job(
        1,
        "bf16",
        config={"data_types": {"grad_accum_dtype": "fp32"}, "gradient_clipping": 1.0},
    ),
    "2": Job(2),
    "2-bf16": Job(2, "bf16"),
    "2-aligned": Job(2, "bf16", {"parameter_alignment": True}),
    "2-round-robin": Job(2, zero={"round_robin_gradients": True}),
    "2-elastic": Job(2, "bf16", {"elastic_checkpoint": True}),
    "2-sgd": Job(2, optimizer="sgd"),
    "3": Job(3, zero=SMALL_SUB_GROUPS),
    "3-bf16": Job(3, "bf16", SMALL_SUB_GROUPS),
    "3-fp16": Job(3, "fp16"),
    "3-one-group": Job(3, optimizer="one group"),
    "2-fused": Job(2, optimizer="FusedAdam"),
}
# Stage 1 records no frozen parameters, and `exclude_frozen_parameters` leaves a tied head behind.
LORAS = {
    f"lora-{stage}{'-alone' * alone}": Job(
        stage, optimizer="one group", lora=True, excludes_frozen=alone
    )
    for stage in (1, 2, 3)
    for alone in (False, True)
}
LORA_STAGES = [
    (name, stage)
    for name, job in LORAS.items()
    for stage in (job.stage, 2 if job.stage == 3 else 3)
]
# DeepSpeed's gather scrambles a round-robin run. It takes the same steps as the plain one.
READ_AS = {name: name for name in SAVED} | {"2-round-robin": "2"}
TO_UNIVERSAL = ["2-bf16", "3-bf16", "2-round-robin"]

# The save, the format and options that we write it in, and the job that resumes on 2 ranks.
RESUMED = {
    **{
        name: (name, "deepspeed", {}, job)
        for name, job in SAVED.items()
        if name != "2-elastic"  # it records no hyperparameters
    },
    "2 to 3": ("2", "deepspeed", {"stage": 3, **SMALL_SUB_GROUPS}, SAVED["3"]),
    "3 to 2": ("3", "deepspeed", {"stage": 2}, SAVED["2"]),
    "3 to 1": ("3-fp16", "deepspeed", {"stage": 1}, SAVED["1-fp16"]),
    "elastic": ("2-elastic", "deepspeed-universal", {}, Job(2, "bf16", config=UNIVERSAL)),
    "AdamW to FusedAdam": ("2", "deepspeed", {"stage": 3}, Job(3, optimizer="FusedAdam")),
    "AdamW to CPUAdam": ("2", "deepspeed", {}, Job(2, optimizer="DeepSpeedCPUAdam")),
    "AdamW to universal to FusedAdam": (
        "2",
        "deepspeed-universal",
        {},
        Job(2, config=UNIVERSAL, optimizer="FusedAdam"),
    ),
    "FusedAdam to universal to AdamW": (
        "2-fused",
        "deepspeed-universal",
        {},
        Job(2, config=UNIVERSAL),
    ),
    "3 to universal to 2": ("3", "deepspeed-universal", {}, Job(2, config=UNIVERSAL)),
    "3 to universal to 3": (
        "3-one-group",
        "deepspeed-universal",
        {},
        replace(SAVED["3-one-group"], config=UNIVERSAL),
    ),
}
WRONG_ORDER = ("2", "deepspeed", {"round_robin_gradients": True}, SAVED["2"])
WEIGHTS_ONLY = {
    "2": ("deepspeed", {"stage": 2}, Job(2)),
    "3": ("deepspeed", {"stage": 3}, Job(3, optimizer="one group")),
    "universal to 2": ("deepspeed-universal", {}, Job(2, config=UNIVERSAL)),
    "universal to 3": ("deepspeed-universal", {}, Job(3, config=UNIVERSAL)),
}


def slots_of(job):
    return ("momentum_buffer",) if job.optimizer == "sgd" else ("exp_avg", "exp_avg_sq")


def save_all(folder):
    results = {}
    for name, job in SAVED.items():
        jobs.train(engine := job.start(seed=0), 2)
        engine.save_checkpoint(folder / name, client_state={"epoch": 1, "rng": dist.get_rank()})
        results[name] = {"saved": jobs.gathered(engine, slots_of(job))}
        for steps in (4, 6):
            jobs.train(engine, 2)
            results[name][steps] = jobs.weights(engine)
        if name in TO_UNIVERSAL:
            jobs.to_universal(folder / name / "global_step2")

    for name, job in LORAS.items():
        jobs.train(engine := job.start(seed=0), 2)
        engine.save_checkpoint(folder / name, exclude_frozen_parameters=job.excludes_frozen)
        jobs.train(engine, 2)
        results[name] = jobs.weights(engine)

    jobs.train(engine := Job(0).start(seed=0), 2)
    engine.save_checkpoint(folder / "0")
    results["0"] = {"model": jobs.weights(engine), "optimizer": engine.optimizer.state_dict()}
    jobs.train(engine := Job(0, "fp16").start(seed=0), 2)
    engine.save_checkpoint(folder / "0-fp16")
    results["0-fp16"] = jobs.weights(engine)
    return results


def resume(job, path, **how):
    # A universal load leaves frozen parameters as they are, so that job starts with the right ones.
    engine = job.start(seed=0 if "checkpoint" in job.config else 5)
    _, client_state = engine.load_checkpoint(path, **how)
    if how:
        return jobs.weights(engine)
    loaded = jobs.gathered(engine, slots_of(job))
    jobs.train(engine, 2)
    return {"loaded": loaded, "epoch": client_state.get("epoch"), "next": jobs.weights(engine)}


def resume_all(folder):
    results = {name: resume(job, folder / name) for name, (*_, job) in RESUMED.items()}
    results["wrong order"] = resume(WRONG_ORDER[-1], folder / "wrong order")
    for name, (*_, job) in WEIGHTS_ONLY.items():
        results["weights", name] = resume(job, folder / f"weights {name}", load_module_only=True)
    for name, stage in LORA_STAGES:
        job = replace(LORAS[name], stage=stage)
        engine = job.start(seed=0 if job.excludes_frozen else 5)  # the same base model, or none
        for factor in (p for p in engine.module.parameters() if p.requires_grad):
            factor.data.zero_()
        engine.load_checkpoint(
            folder / f"{name} {stage}", load_module_strict=not job.excludes_frozen
        )
        jobs.train(engine, 2)
        results[name, stage] = jobs.weights(engine)
    results["dtensor-fused"] = jobs.resume_from_rank_files(folder / "dtensor-fused", 2)
    for name in ("dcp", "dcp-fused", "dcp without moments"):
        results[name] = jobs.resume_under_fsdp(folder / name, folder / f"after {name}", 2)
    for name in ("dcp-bf16", "dcp-masters"):
        results[name] = jobs.resume_under_fsdp(folder / name, folder / f"after {name}", 0)

    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name in ("2-aligned", "3-bf16"):
        results["zero_to_fp32", name] = get_fp32_state_dict_from_zero_checkpoint(folder / name)
    jobs.to_universal(folder / "2-bf16/global_step2")
    return results


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return tmp_path_factory.mktemp("ours")


@pytest.fixture(scope="module")
def truth(saves):
    return run_ranks(save_all, 3, saves)[0]


@pytest.fixture(scope="module")
def resumed(truth, saves, ours):
    def read(name):
        return ckptreg.read(saves / name, "deepspeed")

    for name, (source, fmt, options, _) in {**RESUMED, "wrong order": WRONG_ORDER}.items():
        layout = "dp=2" if fmt == "deepspeed" else None
        checkpoint = read(source)
        if name.startswith("AdamW"):  # as from another trainer
            ckptreg.write(checkpoint, ours / f"{name}.pt", "fsdp-full")
            checkpoint = ours / f"{name}.pt"
        ckptreg.write(checkpoint, ours / name, fmt, layout=layout, **options)
    for name, stage in LORA_STAGES:
        # Twice, since our own files must keep what tells that the base model is missing.
        ckptreg.write(read(name), first := ours / f"{name} {stage} first", layout="dp=5")
        ckptreg.write(first, ours / f"{name} {stage}", layout="dp=2", stage=stage, verify=True)
    for name, (fmt, options, _) in WEIGHTS_ONLY.items():
        layout = "dp=2" if fmt == "deepspeed" else None
        weights = evolve(read("2"), optimizer=None)
        ckptreg.write(weights, ours / f"weights {name}", fmt, layout=layout, **options)

    ckptreg.convert(saves / "3", ours / "dcp", dst_fmt="dcp")
    ckptreg.write(read("2-fused"), ours / "dcp-fused", "dcp")
    options = {"layout": "dp=2", "files": "rank{rank}.pt"}
    ckptreg.write(read("2-fused"), ours / "dtensor-fused", "dtensor", **options)
    ckptreg.write(read("3-bf16"), ours / "dcp-bf16", "dcp")
    masters = [ckptreg.transforms.use_weights("master")]
    ckptreg.convert(read("3-bf16"), ours / "dcp-masters", dst_fmt="dcp", transforms=masters)
    checkpoint = read("3")
    state = {
        name: {**slots, "exp_avg": ckptreg.Tensor.zeros("float32", slots["exp_avg"].shape)}
        for name, slots in checkpoint.optimizer.state.items()
    }
    broken = evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))
    ckptreg.write(broken, ours / "dcp without moments", "dcp")
    return run_ranks(resume_all, 2, ours)[0]


def without_steps(checkpoint):
    return {key: value for key, value in labelled(checkpoint).items() if not key.endswith("/step")}


def assert_close(actual, expected, precision="fp32"):
    """A step is 1e-2. Averaging over another number of ranks rounds the gradients otherwise."""
    tolerance = {"fp32": 2e-6, "fp16": 4e-3, "bf16": 3.2e-2}[precision]
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", SAVED)
def test_reads_what_deepspeed_saved(name, saves, truth):
    checkpoint = ckptreg.read(saves / name, "deepspeed")
    assert_same_tree(without_steps(checkpoint), truth[READ_AS[name]]["saved"])
    assert checkpoint.aliases == {"head.weight": "embed.weight"}
    if SAVED[name].optimizer != "one group":
        assert [group["params"] for group in checkpoint.optimizer.param_groups] == [
            ["embed.weight", "up.weight", "down.weight"],
            ["gain", "up.bias", "down.bias", "head.bias"],
        ]


def test_client_state_of_stage_3_is_each_ranks_own(saves, truth):
    checkpoint = ckptreg.read(saves / "3")
    assert checkpoint.extra["epoch"] == 1
    assert list(checkpoint.rank_state) == [{"rng": 0}, {"rng": 1}, {"rng": 2}]


@pytest.mark.parametrize("name", ["2-bf16", "3-bf16"])
def test_reads_both_dialects_of_ds_to_universal(name, saves, truth):
    checkpoint = ckptreg.read(saves / name, "deepspeed-universal")
    assert_same_tree(without_steps(checkpoint), truth[name]["saved"])
    zero = ckptreg.read(saves / name, "deepspeed")
    assert_same_tree(
        checkpoint.to_state_dict()["optimizer"]["state"], zero.to_state_dict()["optimizer"]["state"]
    )
    assert checkpoint.optimizer.param_groups == zero.optimizer.param_groups


def test_refuses_what_ds_to_universal_scrambled(saves, truth):
    with pytest.raises(ckptreg.CkptregError, match="round_robin_gradients"):
        ckptreg.read(saves / "2-round-robin", "deepspeed-universal")


def test_reads_a_run_without_zero(saves, truth):
    state = ckptreg.read(saves / "0").to_state_dict()
    assert_same_tree({key: state[key] for key in truth["0"]}, truth["0"])
    masters = ckptreg.read(saves / "0-fp16").optimizer.masters
    assert "embed.weight" in masters
    assert "position.weight" not in masters
    weights = ckptreg.read(saves / "0-fp16", optimizer=False).to_state_dict()["model"]
    assert_same_tree(weights, truth["0-fp16"])


@pytest.mark.parametrize("name", RESUMED)
def test_deepspeed_resumes_on_other_ranks(name, truth, resumed):
    source, _, _, job = RESUMED[name]
    if name != "2-round-robin":
        assert_same_tree(resumed[name]["loaded"], truth[source]["saved"])
    assert resumed[name]["epoch"] == 1
    assert_close(resumed[name]["next"], truth[source][4], job.precision)


@pytest.mark.parametrize(("name", "stage"), LORA_STAGES)
def test_a_lora_run_resumes_on_other_ranks(name, stage, truth, resumed):
    assert_close(resumed[name, stage], truth[name])


@pytest.mark.parametrize("name", ["dcp-fused", "dtensor-fused"])
def test_fused_adams_state_resumes_under_adamw(name, truth, resumed):
    assert_close(resumed[name], truth["2-fused"][4])


def test_control_a_wrong_order_loads_and_is_caught(truth, resumed):
    with pytest.raises(AssertionError):
        assert_same_tree(resumed["wrong order"]["loaded"], truth["2"]["saved"])
    with pytest.raises(AssertionError):
        assert_close(resumed["wrong order"]["next"], truth["2"][4])


@pytest.mark.parametrize("name", WEIGHTS_ONLY)
def test_deepspeed_starts_from_weights_alone(name, truth, resumed):
    loaded = {f"model/{key}": value for key, value in resumed["weights", name].items()}
    assert_same_tree(
        loaded, {k: v for k, v in truth["2"]["saved"].items() if k.startswith("model/")}
    )


@pytest.mark.parametrize("name", ["2-aligned", "3-bf16"])
def test_zero_to_fp32_reads_our_output(name, truth, resumed):
    for key, expected in truth[name]["saved"].items():
        if key.endswith("/master"):
            assert_same_tree(resumed["zero_to_fp32", name][key.split("/")[1]], expected)


def test_ds_to_universal_reads_our_output(ours, truth, resumed):
    checkpoint = ckptreg.read(ours / "2-bf16", "deepspeed-universal")
    assert_same_tree(without_steps(checkpoint), truth["2-bf16"]["saved"])


def test_zero_3_on_3_ranks_to_fsdp2_on_2_and_back(ours, truth, resumed):
    assert_close(resumed["dcp"], truth["3"][4])
    options = {"stage": 3, **SMALL_SUB_GROUPS}
    ckptreg.convert(
        ours / "after dcp", ours / "back", dst_fmt="deepspeed", layout="dp=3", dst_options=options
    )
    assert_close(run_ranks(resume, 3, SAVED["3"], ours / "back")[0]["next"], truth["3"][6])


def test_control_fsdp2_without_the_moments_goes_astray(truth, resumed):
    with pytest.raises(AssertionError):
        assert_close(resumed["dcp without moments"], truth["3"][4])


def test_fsdp2_loads_a_plain_conversion_of_a_bf16_run(truth, resumed):
    for name, value in resumed["dcp-bf16"].items():
        assert_same_tree(value, truth["3-bf16"]["saved"][f"model/{name}"].to(value.dtype))


def test_masters_go_to_fsdp2_and_come_back(ours, truth, resumed, tmp_path):
    saved = truth["3-bf16"]["saved"]
    assert_same_tree(resumed["dcp-masters"]["up.weight"], saved["optim/up.weight/master"])
    ckptreg.convert(ours / "after dcp-masters", tmp_path / "out", dst_fmt="deepspeed")
    back = without_steps(ckptreg.read(tmp_path / "out"))
    for key in (key for key in saved if key.startswith("optim/")):
        assert_same_tree(back[key], saved[key], key)
