"""Train on real ranks, save, convert to another format and world size, and resume.

These loaders take wrong files without a word, so values are compared, and each conversion has a
control, with one moment's rows out of order, that must fail both comparisons.
"""

from dataclasses import dataclass, field

import pytest
import torch
from attrs import evolve

import ckptreg
from tests.support.compare import assert_same_tree
from tests.support.jobs import NAMES, SCHEMA, Job, Setup
from tests.support.ranks import run_ranks

BEFORE, AFTER = range(3), range(3, 6)
FSDP_3, DP_2, DP_4 = (("fsdp", 3),), (("dp", 2),), (("dp", 4),)
DP_TP, HSDP = (("dp", 2), ("tp", 2)), (("ddp", 2), ("fsdp", 2))
DOMAIN = (("replicate", 2), ("domain", 2))
TP_RULES = {
    "*.up.*": {"tp": 0},
    "*.down.weight": {"tp": 1},
    "scale": {"mesh": []},
    "*": {"mesh": ["dp"]},
}
DOMAIN_RULES = {
    **{glob: {"domain": 1} for glob in ("*pos_embed", "*pos_embd", "*spatial_emb")},
    "*": {"domain": "replicate", "mesh": ["domain"]},
}
NAMED = {"param_names": NAMES}

# For each run: its world size, how it trains, what it saves and the options to read that.
RUNS = {
    "fsdp1": (3, Setup("fsdp1"), "ranks", {}),
    "fsdp1-raw": (3, Setup("fsdp1", FSDP_3, raw=True), "ranks", {"schema": SCHEMA}),
    "fsdp1-local": (3, Setup("fsdp1", raw=True, local=True), "ranks", {"schema": SCHEMA}),
    "fsdp2": (3, Setup("fsdp2", FSDP_3), "ranks", NAMED),
    "fsdp2-dcp": (3, Setup("fsdp2", FSDP_3), "dcp", {}),
    "fsdp2-tp": (4, Setup("fsdp2", DP_TP), "ranks", NAMED),
    "hsdp": (4, Setup("fsdp2", HSDP), "ranks", NAMED),
    "hsdp1-orig": (4, Setup("fsdp1", HSDP, raw=True, orig=True), "ranks", NAMED),
    "hsdp1-groups": (4, Setup("fsdp1", HSDP, hybrid=True), "ranks", {}),
    "domain": (4, Setup("domain", DOMAIN), "ranks", NAMED),
}


@dataclass(frozen=True)
class Move:
    run: str
    fmt: str
    layout: str
    setup: Setup
    options: dict = field(default_factory=dict)
    """Of the writer."""
    rules: dict = field(default_factory=dict)
    read: dict | None = None

    @property
    def world_size(self):
        return ckptreg.Layout.parse(self.layout).world_size

    def __str__(self):
        return f"{self.run}-to-{self.fmt}-{self.layout}-{MOVES.index(self)}"


PORTABLE = {"form": "portable"}
ORDERED = {"param_order": "model"}
MOVES = [
    # The native form names the process groups of a job's first mesh, so this move is the first.
    Move("fsdp1", "dtensor", "dp=2,tp=2", Setup("fsdp2", DP_TP), ORDERED, TP_RULES),
    Move("fsdp2-dcp", "dtensor", "dp=2,tp=2", Setup("fsdp2", DP_TP), PORTABLE, TP_RULES),
    Move("fsdp2-dcp", "dtensor", "dp=4", Setup("fsdp2", DP_4)),
    Move("fsdp2-tp", "dtensor", "dp=2", Setup("fsdp2", DP_2), read={}),
    Move("fsdp2", "dtensor", "replicate=2,dp=2", Setup("fsdp2", HSDP), PORTABLE, read={}),
    Move("fsdp1-local", "dtensor", "dp=2", Setup("fsdp2", DP_2), {"param_order": NAMES}),
    Move(
        "fsdp1",
        "dtensor",
        "replicate=2,domain=2",
        Setup("domain", DOMAIN),
        PORTABLE | ORDERED,
        DOMAIN_RULES,
    ),
    Move("domain", "dtensor", "domain=2", Setup("domain", DOMAIN[1:]), read={}),
    Move("hsdp1-groups", "dtensor", "dp=2", Setup("fsdp1", DP_2)),
    Move(
        "fsdp1-raw",
        "dtensor",
        "replicate=2,dp=2",
        Setup("fsdp1", HSDP, raw=True),
        {"schema": SCHEMA},
    ),
    Move(
        "hsdp1-orig",
        "dtensor",
        "dp=2",
        Setup("fsdp1", (("fsdp", 2),), raw=True, orig=True),
        {"schema": SCHEMA, "use_orig_params": True},
    ),
    Move("fsdp2", "sharded-tensor", "dp=4", Setup("fsdp1")),
    Move("fsdp2-tp", "sharded-tensor", "dp=2", Setup("fsdp1", orig=True)),
    Move("hsdp", "sharded-tensor", "dp=2", Setup("fsdp1")),
    Move("domain", "sharded-tensor", "dp=2", Setup("fsdp1"), {"buffers": "scale"}),
    Move("fsdp2-dcp", "sharded-tensor", "replicate=2,dp=2", Setup("fsdp1", HSDP, hybrid=True)),
    Move("fsdp1-local", "sharded-tensor", "dp=4", Setup("fsdp1", raw=True, local=True), read={}),
    Move(
        "fsdp2",
        "sharded-tensor",
        "dp=2",
        Setup("fsdp1", raw=True, local=True),
        {"schema": SCHEMA, "local_state_dict": True},
    ),
    # With a mesh: `dcp.load` takes a ShardedTensor with no local shard for a sign of torch 2.3.
    Move("hsdp1-orig", "dcp", "dp=2", Setup("fsdp1", DP_2)),
    Move("fsdp2-tp", "dcp", "dp=2", Setup("fsdp2", DP_2)),
    Move("fsdp1", "dcp", "dp=2,tp=2", Setup("fsdp2", DP_TP), {}, TP_RULES),
    Move("fsdp1-raw", "dcp", "replicate=2,dp=2", Setup("fsdp2", HSDP)),
    Move("fsdp2", "dcp", "replicate=2,domain=2", Setup("domain", DOMAIN), {}, DOMAIN_RULES),
]


def train_and_save(names, folder):
    results = {}
    for name in names:
        _, setup, fmt, _ = RUNS[name]
        job = Job(setup, seed=0)
        job.train(BEFORE)
        job.save(folder / name, fmt)
        results[name] = job.gathered(), job.train(AFTER)
    return results


def resume(moves, folder):
    results = {}
    for move in moves:
        for kind in ("right", "wrong"):
            job = Job(move.setup, seed=1)
            job.load(folder / f"{move}-{kind}")
            results[str(move), kind] = job.gathered(), job.train(AFTER)
    return results


def with_rows_reversed(checkpoint):
    key, slots = max(checkpoint.optimizer.state.items(), key=lambda item: item[1]["exp_avg"].numel)
    state = {**checkpoint.optimizer.state, key: {**slots, "exp_avg": slots["exp_avg"][::-1]}}
    return evolve(checkpoint, optimizer=evolve(checkpoint.optimizer, state=state))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def went_on(folder):
    """For each run, its state when it saved and its losses afterwards."""
    results = {}
    for size in (3, 4):
        names = [name for name, run in RUNS.items() if run[0] == size]
        results |= run_ranks(train_and_save, size, names, folder)[0]
    return results


@pytest.fixture(scope="module")
def resumed(folder, went_on):
    for move in MOVES:
        for kind, transforms in (("right", []), ("wrong", [with_rows_reversed])):
            report = ckptreg.convert(
                folder / move.run,
                folder / f"{move}-{kind}",
                dst_fmt=move.fmt,
                layout=move.layout,
                rules=move.rules,
                src_options=RUNS[move.run][3] if move.read is None else move.read,
                dst_options=move.options,
                transforms=transforms,
                strict=True,
                fsync=False,
            )
            assert report.files
    results = {}
    for size in (2, 4):
        ranks = run_ranks(resume, size, [m for m in MOVES if m.world_size == size], folder)
        results |= {key: [rank[key] for rank in ranks] for key in ranks[0]}
    return results


def same_losses(ours, theirs):
    # Sums over ranks and over tensor-parallel parts round differently under another layout.
    return torch.allclose(torch.tensor(ours), torch.tensor(theirs), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_reads_what_torch_gathers(name, folder, went_on):
    checkpoint = ckptreg.read(folder / name, **RUNS[name][3])
    assert_same_tree({key: tensor.read() for key, tensor in checkpoint.tensors()}, went_on[name][0])


@pytest.mark.parametrize("move", MOVES, ids=str)
def test_resumes(move, went_on, resumed):
    saved, losses = went_on[move.run]
    for loaded, next_losses in resumed[str(move), "right"]:
        assert_same_tree(loaded, saved)
        assert same_losses(next_losses, losses), (next_losses, losses)

    loaded, next_losses = resumed[str(move), "wrong"][0]
    with pytest.raises(AssertionError, match="exp_avg"):
        assert_same_tree(loaded, saved)
    assert not same_losses(next_losses, losses)
