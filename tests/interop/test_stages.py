"""Real ranks save as pipeline stages, and resume under another `pp` and `ep`."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ckptreg
from ckptreg.errors import DamagedError, NotFoundError
from tests.support.ranks import run_ranks
from tests.support.stage_jobs import Job

UNEVEN = {"layers.*": {"pp": {"layers": ["0", "1-3"]}}, "*": {"mesh": ["dp"]}}
# The source, the format, the new sizes of pp, ep and dp, and the rules.
CASES = {
    "one-key": ("shared", "dcp", (4, 1, 1), {}),
    "flattened": ("flat", "dcp", (1, 4, 1), {}),
    "a-key-a-stage": ("numbered", "dcp", (4, 1, 1), {}),
    "dcp-to-ranks": ("flat", "dtensor", (2, 1, 2), UNEVEN),
    "ranks": ("ranks", "dtensor", (1, 2, 2), {}),
    "ranks-to-dcp": ("ranks", "dcp", (2, 1, 2), {}),
    "from-zero": ("local", "dtensor", (4, 1, 1), {}),
}


def save(job, folder):
    folder.mkdir(exist_ok=True)
    torch.save(job.state(), folder / f"rank{dist.get_rank()}.pt")


def resumed(folder, case):
    source, fmt, sizes, rules = CASES[case]
    out, is_flat = folder / f"out-{case}", source == "flat"
    if not dist.get_rank():
        layout = dict(zip(("pp", "ep", "dp"), sizes, strict=True))
        options = {"files": "rank{rank}.pt", "form": "portable"} if fmt == "dtensor" else {}
        ckptreg.convert(
            folder / source, out, None, fmt, layout=layout, rules=rules, dst_options=options,
            verify=True,
        )  # fmt: skip
    dist.barrier()
    job = Job(sizes, 1, uneven=rules and [[0], [1, 2, 3]], from_zero=source == "local")
    if fmt == "dcp":
        state = job.state(is_flat)
        dcp.load(
            {f"stage_{job.stage}": state} if source == "numbered" else state, checkpoint_id=out
        )
    else:
        state = torch.load(out / f"rank{dist.get_rank()}.pt", weights_only=False)
    job.load(state, is_flat)
    return [job.step(2), job.step(3)], {} if source == "local" else job.weights()


def train_and_resume(folder):
    warnings.simplefilter("ignore")
    job, local = Job((2, 2, 1), 0), Job((2, 2, 1), 0, from_zero=True)
    for each in job, local:
        each.step(0)
        each.step(1)
    dcp.save(job.state(), checkpoint_id=folder / "shared")
    dcp.save(job.state(flat=True), checkpoint_id=folder / "flat")
    dcp.save({f"stage_{job.stage}": job.state()}, checkpoint_id=folder / "numbered")
    save(job, folder / "ranks")
    save(local, folder / "local")
    results = {"unbroken": ([job.step(2), job.step(3)], job.weights())}
    save(job, folder / "later")
    dist.barrier()
    return results | {case: resumed(folder, case) for case in CASES}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    return folder, run_ranks(train_and_resume, 4, folder)


@pytest.mark.parametrize("case", CASES)
def test_the_next_losses_and_weights_are_those_of_the_unbroken_run(runs, case):
    _, ranks = runs
    assert ranks[-1][case][0] == pytest.approx(ranks[-1]["unbroken"][0], rel=1e-5)
    wanted = {name: value for rank in ranks for name, value in rank["unbroken"][1].items()}
    for rank in ranks:
        for name, value in rank[case][1].items():
            torch.testing.assert_close(value, wanted[name], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("source", ["shared", "numbered", "ranks", "local"])
@pytest.mark.parametrize("fmt", [None, "fsdp-full"])
def test_every_form_is_one_model_with_all_of_its_groups(runs, source, fmt, tmp_path):
    ckptreg.convert(runs[0] / source, tmp_path, dst_fmt=fmt, verify=True)
    found, wanted = ckptreg.read(tmp_path), ckptreg.read(runs[0] / "flat")
    assert {k: t.tobytes() for k, t in found.tensors()} == {
        k: t.tobytes() for k, t in wanted.tensors()
    }
    rates = [
        {key: group["lr"] for group in each.optimizer.param_groups for key in group["params"]}
        for each in (found, wanted)
    ]
    assert rates[0] == rates[1]


def test_a_missing_stage_and_one_from_another_save_are_refused(runs, tmp_path):
    folder = shutil.copytree(runs[0] / "ranks", tmp_path / "in")
    for rank in 2, 3:
        shutil.copy(runs[0] / f"later/rank{rank}.pt", folder)
    with pytest.raises(DamagedError, match="rank 2, 3 is at another step"):
        ckptreg.read(folder)
    for rank in 2, 3:
        (folder / f"rank{rank}.pt").unlink()
    with pytest.raises(NotFoundError, match=r"lacks rank2\.pt, rank3\.pt"):
        ckptreg.read(folder)


@pytest.mark.parametrize("source", ["shared", "flat", "numbered", "ranks", "local"])
def test_the_joined_parameters_are_in_the_order_of_the_modules(runs, source):
    experts = [f"layers.{n}.experts.{e}.weight" for n in range(4) for e in range(4)]
    (matrices,) = (
        g for g in ckptreg.read(runs[0] / source).optimizer.param_groups if g["lr"] == 0.02
    )
    assert matrices["params"] == ["embed.weight", *experts, "head.weight"]
