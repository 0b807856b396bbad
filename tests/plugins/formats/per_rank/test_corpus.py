"""The `ranks-*` cases: read, and written in both formats."""

import json

import pytest
import torch

import ckptreg
from tests.support import judges
from tests.support.compare import assert_same_tree, labelled
from tests.support.corpus import Case, cases

pytestmark = pytest.mark.slow

CASES = cases("ranks-")
FORMATS = ["dtensor", "sharded-tensor"]
LAYOUTS = {
    "ranks-dtensor-fsdp2": ({"dp": 3}, ("fsdp",)),
    "ranks-dtensor-fsdp2-tp": ({"dp": 2, "tp": 2}, ("dp", "tp")),
    "ranks-dtensor-hsdp-torch24": ({"replicate": 2, "dp": 2}, ("ddp", "fsdp")),
    "ranks-fsdp1-local-flat": ({"dp": 3}, ("dp",)),
    "ranks-shardedtensor": ({"dp": 3}, ("dp",)),
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reads_bit_for_bit(case):
    checkpoint = case.read()
    assert checkpoint.origin.format == FORMATS["-dtensor" not in case.name]
    assert_same_tree(labelled(checkpoint), case.expected())
    assert (checkpoint.layout.axes, checkpoint.layout.mesh_dim_names) == LAYOUTS[case.name]
    scheduler = checkpoint.extra["lr_scheduler"]
    assert case.scalars["scheduler"].items() <= scheduler.items()
    assert len(checkpoint.rank_state) == case.facts["layout"]["world_size"]
    assert all(list(state) == ["rng"] for state in checkpoint.rank_state)
    pairs = zip(checkpoint.optimizer.param_groups, case.scalars["param_groups"], strict=True)
    for group, wanted in pairs:
        keys = wanted.keys() - {"params"} if "schema" in case.options else wanted
        assert json.loads(json.dumps([group[key] for key in keys])) == [wanted[key] for key in keys]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_torch_loads_the_dcp_made_of_it(case, tmp_path):
    report = ckptreg.write(case.read(), tmp_path / "out", "dcp", layout="dp=2")
    assert not any("disagree" in note.message for note in report.notes)
    tree = judges.load_dcp(tmp_path / "out")
    found = {f"model/{name}": tensor for name, tensor in tree["model"].items()}
    for name, slots in tree["optimizer"]["state"].items():
        found |= {f"optim/{name}/{slot}": value for slot, value in slots.items()}
    assert_same_tree(found, case.expected())


@pytest.mark.parametrize("case", cases("ranks-", "dcp-fsdp2-world3", "full-fsdp1"), ids=str)
@pytest.mark.parametrize(
    ("fmt", "layout", "options"),
    [
        ("dtensor", None, {}),
        ("dtensor", "dp=5", {"form": "portable", "files": "accelerate"}),
        ("dtensor", "replicate=2,dp=2", {"files": "part-{rank}.pth"}),
        ("sharded-tensor", None, {}),
        ("sharded-tensor", "replicate=2,dp=2", {}),
    ],
)
def test_what_we_write_converts_back_whole(case, fmt, layout, options, tmp_path):
    ckptreg.write(case.read(), tmp_path / "out", fmt, layout=layout, **options)
    (tmp_path / "out" / "ckptreg.json").unlink(missing_ok=True)
    again = ckptreg.read(tmp_path / "out")
    assert again.origin.format == fmt
    assert_same_tree(labelled(again), case.expected())
    assert again.aliases.items() >= case.read().aliases.items()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_with_no_options_the_files_come_back(case, tmp_path):
    """Also those whose optimizer has neither names nor shapes."""
    ckptreg.convert(case.entry, tmp_path / "out", strict=True)
    theirs = sorted(file.name for file in case.entry.glob("*.pt"))
    assert sorted(file.name for file in (tmp_path / "out").glob("*.pt")) == theirs
    again = ckptreg.read(tmp_path / "out", **case.options)
    assert_same_tree(labelled(again), case.expected())
    raw = case.name in ("ranks-dtensor-hsdp-torch24", "ranks-fsdp1-local-flat")
    for name in theirs:
        if name.startswith("extra") or (raw and name.startswith("optim")):
            ours, saved = (
                torch.load(f / name, weights_only=False) for f in (tmp_path / "out", case.entry)
            )
            for tree in (ours, saved):
                if "rng" in tree:
                    tree["rng"]["numpy"] = tree["rng"]["numpy"][1].tolist()
            assert_same_tree(ours, saved)


def test_native_dtensors_are_those_that_torch_saved(tmp_path):
    case = Case("ranks-dtensor-fsdp2-tp")
    ckptreg.convert(case.entry, tmp_path / "out", layout="dp=2,tp=2")
    import torch.distributed.tensor  # lets weights_only=True build DTensors

    for file in case.entry.glob("model*"):
        ours, theirs = (
            torch.load(f, weights_only=True) for f in (tmp_path / "out" / file.name, file)
        )
        assert list(ours) == list(theirs)
        for name, saved in theirs.items():
            assert type(ours[name]) is type(saved)
            if type(saved) is not torch.Tensor:
                assert ours[name]._spec == saved._spec
                assert ours[name].device_mesh._dim_group_names == saved.device_mesh._dim_group_names
                assert_same_tree(ours[name]._local_tensor, saved._local_tensor)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("ranks-fsdp1-local-flat", '{"schema": FILE}'),
        ("ranks-dtensor-hsdp-torch24", '{"param_names": FILE}'),
    ],
)
def test_flat_state_without_names_is_refused_with_the_option(name, remedy, tmp_path):
    with pytest.raises(ckptreg.CkptregError, match=remedy):
        ckptreg.convert(Case(name).entry, tmp_path / "out", dst_fmt="dcp")


def test_flat_parameters_go_to_other_ranks_without_names(tmp_path):
    case = Case("ranks-fsdp1-local-flat")
    ckptreg.convert(case.entry, tmp_path / "out", layout="dp=4")
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out", **case.options)), case.expected())


def test_a_positional_optimizer_keeps_its_positions_on_other_ranks(tmp_path):
    case = Case("ranks-dtensor-fsdp2")
    report = ckptreg.convert(case.entry, tmp_path / "out", layout="dp=2")
    assert any("goes from 3 to 2" in note.message for note in report.notes)
    assert ckptreg.read(tmp_path / "out").optimizer.is_positional
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out", **case.options)), case.expected())
    config = json.loads((tmp_path / "out" / "fsdp_config.json").read_text())
    assert config == {"FSDP_version": 2, "world_size": 2}
