"""transformers' Trainer and accelerate write the folders, and resume from ours."""

import functools
import json
import shutil

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from attrs import evolve

import ckptreg
from ckptreg.errors import DamagedError, NotFoundError, OptionError
from tests.support import trainer_jobs as jobs
from tests.support.other_models import ask_in_this_process
from tests.support.ranks import run_ranks


@pytest.fixture(autouse=True)
def _no_child_process(monkeypatch):
    ask_in_this_process(monkeypatch)


def _model(kind, base, seed=0):
    if kind == "frozen":
        model = jobs.new_model("llama", seed)
        model.model.layers[0].self_attn.k_proj.requires_grad_(False)
        return model
    if kind != "lora":
        return jobs.new_model(kind, seed)
    model = jobs.new_model("llama")
    model.save_pretrained(base)
    torch.manual_seed(seed)
    targets = ["v_proj", "o_proj", "q_proj", "up_proj", "gate_proj"]
    lora = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["norm"], use_dora=True)
    return peft.get_peft_model(model.from_pretrained(base), lora)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A kind of model's step folder, and the weights of the run that never stopped."""

    @functools.cache
    def of(kind):
        folder = tmp_path_factory.mktemp(kind)
        weights = jobs.train(_model(kind, folder / "base"), folder / "run")
        return folder / f"run/checkpoint-{jobs.SAVED}", weights

    return of


def assert_same_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=2e-6)


def warnings_of(report):
    return " ".join(note.message for note in report.notes if note.kind != "info")


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gptj", "lora"])
def test_trainer_resumes_after_a_trip_through_dcp(kind, run, tmp_path):
    step, expected = run(kind)
    ckptreg.convert(step, tmp_path / "dcp", dst_fmt="dcp", layout="dp=3", strict=True)
    assert not ckptreg.read(tmp_path / "dcp").optimizer.is_positional
    ckptreg.convert(
        tmp_path / "dcp", tmp_path / "back", dst_fmt="hf-trainer", strict=True, verify=True
    )
    model = _model(kind, tmp_path / "base", seed=1)
    assert_same_weights(jobs.train(model, tmp_path / "run", tmp_path / "back"), expected)


@pytest.mark.parametrize("kind", ["gptj", "mixtral", "lora"])
def test_each_position_gets_the_name_that_trainer_has_for_it(kind, run, tmp_path):
    model = _model(kind, tmp_path)
    optimizer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True)
    ).create_optimizer()
    names = {id(p): name.replace(".default", "") for name, p in model.named_parameters()}
    expected = [
        [
            names[id(p)].replace(".modules_to_save", "").replace("vector.weight", "vector")
            for p in group["params"]
        ]
        for group in optimizer.param_groups
    ]
    assert [g["params"] for g in ckptreg.read(run(kind)[0]).optimizer.param_groups] == expected


def test_the_run_crosses_between_trainer_and_fsdp2(run, tmp_path):
    step, expected = run("llama")
    ckptreg.convert(step, tmp_path / "dcp", dst_fmt="dcp")
    variant = {"variant": "fsdp-sharded"}
    ckptreg.convert(
        step, tmp_path / "sharded", dst_fmt="hf-trainer", dst_options=variant, layout="dp=2"
    )
    results, _ = run_ranks(
        jobs.on_fsdp2, 2, tmp_path / "dcp", tmp_path / "sharded", tmp_path / "own"
    )
    assert_same_weights(results["dcp"], expected)
    assert_same_weights(results["fsdp-sharded"], expected)

    options = {"assets": str(step)}
    report = ckptreg.convert(
        tmp_path / "own", tmp_path / "back", dst_fmt="hf-trainer", dst_options=options
    )
    assert "hf-trainer has no place for train.loader" in warnings_of(report)
    resumed = jobs.train(jobs.new_model("llama", seed=1), tmp_path / "run", tmp_path / "back")
    assert_same_weights(resumed, results["own"])

    # With a template, the step and the scheduler go under that job's keys, in its one group.
    report = ckptreg.convert(
        step.with_name("checkpoint-4"), tmp_path / "like", like=tmp_path / "own"
    )
    progress = ckptreg.read(tmp_path / "like").extra["train"]
    assert (progress["global_step"], progress["scheduler"]["last_epoch"]) == (4, 4)
    assert progress["scheduler"]["base_lrs"] == [jobs.LR]


@pytest.mark.parametrize("extra", [{}, {"lr_scheduler": {"last_batch_iteration": 2}}])
def test_a_source_without_torchs_scheduler_does_not_restart_the_warm_up(extra, run, tmp_path):
    step, expected = run("llama")
    ckptreg.convert(
        evolve(ckptreg.read(step), extra=extra), tmp_path / "state.pt", None, "fsdp-full"
    )
    options = {"assets": str(step)}
    report = ckptreg.convert(
        tmp_path / "state.pt", tmp_path / "back", dst_fmt="hf-trainer", dst_options=options
    )
    assert "schedule goes on from step 2" in warnings_of(report)
    resumed = jobs.train(jobs.new_model("llama", seed=1), tmp_path / "run", tmp_path / "back")
    assert_same_weights(resumed, expected)


def test_the_optimizer_is_resumed_after_the_extra_state_is_dropped(run, tmp_path):
    step, expected = run("llama")
    drop = [ckptreg.transforms.drop("extra")]
    ckptreg.convert(step, tmp_path / "out", dst_fmt="hf-trainer", transforms=drop)
    resumed = jobs.train(jobs.new_model("llama", seed=1), tmp_path / "run", tmp_path / "out")
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize(
    ("trainer", "file"), [("hf-trainer", "scheduler.pt"), ("accelerate", "scheduler.bin")]
)
def test_deepspeeds_engine_gets_the_scheduler_too(trainer, file, run, tmp_path):
    step, out = run("llama")[0], tmp_path / "out"
    ckptreg.convert(step, out, None, trainer, dst_options={"variant": "deepspeed"}, verify=True)
    engine = torch.load(next(out.glob("*/*model_states.pt")), weights_only=False)
    assert engine["lr_scheduler"] == torch.load(out / file) == torch.load(step / "scheduler.pt")

    next(out.glob("*/*optim_states.pt")).write_bytes(b"damaged")
    assert ckptreg.read(out, optimizer=False).model


def test_a_variant_that_a_plain_job_cannot_resume_is_named(run, tmp_path):
    def advice(src, dst, **options):
        report = ckptreg.write(ckptreg.read(src), tmp_path / dst, "hf-trainer", **options)
        return [note.message for note in report.notes if "variant" in note.message]

    assert not advice(run("llama")[0], "asked", variant="deepspeed")
    [message] = advice(tmp_path / "asked", "kept")
    assert "must use DeepSpeed" in message
    assert 'variant="plain"' in message


def test_a_run_whose_optimizer_is_one_update_ahead_is_read(run, tmp_path):
    step = shutil.copytree(run("llama")[0], tmp_path / "step")
    saved = torch.load(step / "optimizer.pt")
    for slots in saved["state"].values():
        slots["step"] += 1
    torch.save(saved, step / "optimizer.pt")
    ckptreg.convert(step, tmp_path / "out", dst_fmt="hf-trainer", strict=True)
    assert not (tmp_path / "out/ckptreg_extra.pt").exists()

    saved["param_groups"][0]["lr"] /= 2
    torch.save(saved, step / "optimizer.pt")
    with pytest.raises(DamagedError, match=r"optimizer\.pt is at step 3"):
        ckptreg.read(step)


def test_a_frozen_parameter_that_shapes_do_not_show_is_asked_for(run, tmp_path):
    step, expected = run("frozen")
    report = ckptreg.convert(step, tmp_path / "dcp", dst_fmt="dcp")
    assert "some parameters are frozen" in warnings_of(report)
    assert ckptreg.read(tmp_path / "dcp").optimizer.is_positional
    ckptreg.convert(tmp_path / "dcp", tmp_path / "back", dst_fmt="hf-trainer", strict=True)
    resumed = jobs.train(_model("frozen", None, seed=1), tmp_path / "run", tmp_path / "back")
    assert_same_weights(resumed, expected)


def test_commands_that_need_no_optimizer_still_read_the_folder_as_hf(run, tmp_path):
    step, _ = run("mixtral")
    ckptreg.convert(step, tmp_path / "named", src_fmt="hf")
    ckptreg.convert(step, tmp_path / "detected")
    drop = [ckptreg.transforms.drop("optimizer")]
    ckptreg.convert(step, tmp_path / "strict", dst_fmt="hf", transforms=drop, strict=True)
    named, *others = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("named", "detected", "strict")
    )
    assert others == [named, named]


def test_a_run_stands_for_its_newest_complete_step(run, tmp_path):
    shutil.copytree(run("llama")[0].parent, tmp_path / "run")
    (tmp_path / "run/checkpoint-5/trainer_state.json").unlink()
    checkpoint = ckptreg.read(tmp_path / "run")
    assert checkpoint.extra["step"] == 4
    assert any("Reading checkpoint-4, the newest complete" in n.message for n in checkpoint.notes)
    assert ckptreg.read(tmp_path / "run", step="2").extra["step"] == 2


@pytest.mark.parametrize(
    ("part", "donor", "error", "message"),
    [
        ("scheduler.pt", None, NotFoundError, "lacks scheduler.pt"),
        ("optimizer.pt", "llama", DamagedError, "optimizer.pt is at step 4"),
        ("scheduler.pt", "llama", DamagedError, "scheduler.pt is at step 4"),
        ("optimizer.pt", "gptj", DamagedError, "optimizer.pt in .* comes from another run"),
    ],
)
def test_a_missing_or_foreign_part_is_refused_by_name(part, donor, error, message, run, tmp_path):
    step = shutil.copytree(run("llama")[0], tmp_path / "step")
    (step / part).unlink()
    if donor:
        shutil.copy(run(donor)[0].with_name("checkpoint-4") / part, step)
    with pytest.raises(error, match=message):
        ckptreg.convert(step, tmp_path / "out", dst_fmt="dcp")
    assert not (tmp_path / "out").exists()


def _prepared(*kinds, seed):
    accelerator, prepared = Accelerator(cpu=True), []
    for kind in kinds:
        model = jobs.new_model(kind, seed)
        prepared.append(accelerator.prepare(model, *jobs.new_optimizer(model, grouped=False)))
    return accelerator, prepared


def test_accelerate_resumes_each_of_its_models_after_a_trip_through_dcp(tmp_path):
    kinds = "llama", "qwen2"
    accelerator, prepared = _prepared(*kinds, seed=0)
    for job in prepared:
        jobs.take_steps(*job, 0, jobs.SAVED)
    accelerator.save_state(tmp_path / "state")
    with pytest.raises(OptionError, match=r"several models\. Choose with .*: 0, 1"):
        ckptreg.read(tmp_path / "state")

    for index, (kind, job) in enumerate(zip(kinds, prepared, strict=True)):
        names = tmp_path / "names.json"
        names.write_text(json.dumps([name for name, _ in job[0].named_parameters()]))
        job[0].config.save_pretrained(tmp_path / kind)
        options = {"model": str(index), "param_names": names}
        dcp, back = tmp_path / f"dcp{index}", tmp_path / f"back{index}"
        ckptreg.convert(tmp_path / "state", dcp, dst_fmt="dcp", src_options=options)
        assets = {"assets": str(tmp_path / kind)}
        ckptreg.convert(dcp, back, dst_fmt="accelerate", dst_options=assets, verify=True)
        fresh, (resumed,) = _prepared(kind, seed=1)
        fresh.load_state(back)
        for each in job, resumed:
            jobs.take_steps(*each, jobs.SAVED, jobs.STEPS)
        assert_same_weights(resumed[0].state_dict(), job[0].state_dict())


def test_accelerate_resumes_a_model_with_two_optimizers(tmp_path):
    def prepared(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5))
        muon = torch.optim.Muon([layer.weight for layer in model])
        adam = torch.optim.AdamW([layer.bias for layer in model])
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(model, muon, adam)

    def step(model, *optimizers):
        model(torch.ones(3)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    accelerator, job = prepared(0)
    step(*job)
    accelerator.save_state(tmp_path / "state")
    ckptreg.convert(tmp_path / "state", tmp_path / "dcp", dst_fmt="dcp", layout="dp=2", strict=True)
    ckptreg.convert(tmp_path / "dcp", tmp_path / "back", dst_fmt="accelerate", verify=True)
    accelerator, resumed = prepared(1)
    accelerator.load_state(tmp_path / "back")
    assert_same_weights(step(*resumed), step(*job))


def test_diff_reads_a_step_whole_unless_the_other_side_is_an_export(run, cli, tmp_path):
    step = run("llama")[0]
    ckptreg.convert(step, tmp_path / "export")
    assert cli("diff", step, tmp_path / "export").code == 0
    changed = shutil.copytree(step, tmp_path / "changed")
    saved = torch.load(changed / "optimizer.pt")
    saved["state"][0]["exp_avg"] += 1
    torch.save(saved, changed / "optimizer.pt")
    assert [each.key[:6] for each in ckptreg.diff(step, changed).differences] == ["optim/"]
