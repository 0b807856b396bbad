"""Reading what real ranks saved: every placement, any names, and what can go wrong."""

import shutil
import zlib

import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.toolkit import Global
from tests.support.compare import arange, assert_same_tree, labelled
from tests.support.corpus import Case

MESHES = {
    "eight": (8, 2),
    "seven": (7, 2),
    "twice": (7, 2),
    "both": (3, 5),
    "copies": (3, 5),
    "runs": (8, 2),
    "line": (5, 2),
}
BUFFERS = {"w": torch.ones(8), "a": torch.tensor(2.0), "b": torch.ones(1)}


@pytest.fixture
def copy(saved, tmp_path):
    return lambda case: shutil.copytree(saved / case, tmp_path / case)


def edit(folder, change):
    """Save each file again with `change` applied to its records, as another torch would have."""
    for file in list(folder.glob("*.pt")):
        tree = kit.load_torch_save(kit.Location.of(file).open())
        nodes = (node for _, node in kit.trees.walk(tree) if isinstance(node, kit.Foreign))
        for record in dict.fromkeys(nodes):
            change(record)
        write_segments(file, kit.plan_torch_save(tree))


def write_segments(file, segments):
    def data(part):
        if isinstance(part, kit.Checksum):
            return zlib.crc32(b"".join(map(data, part.parts))).to_bytes(4, "little")
        return part if isinstance(part, bytes) else part.tobytes()

    file.write_bytes(b"".join(map(data, segments)))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("sharded", {"w": arange(10, 3)}),
        ("buffers", BUFFERS),
        ("meshes", {name: arange(*shape) for name, shape in MESHES.items()}),
        ("odd", {"uneven": arange(10, 3), "swapped": arange(4, 4), "pair": arange(4, 4)}),
        ("stages", {"layers.0.w": arange(4, 2), "layers.1.w": arange(4, 2) + 1}),
    ],
)
def test_whole_tensors_from_one_process(saved, case, expected, tmp_path):
    assert_same_tree(ckptreg.read(saved / case).to_state_dict(), expected)
    ckptreg.convert(saved / case, tmp_path / "out")
    assert_same_tree(ckptreg.read(tmp_path / "out").to_state_dict(), expected)


def test_replicas_that_disagree_are_reported_and_rank_0s_is_kept(saved, tmp_path, cli):
    result = cli("convert", saved / "drift", tmp_path / "out.pt", "--to", "fsdp-full")
    assert "replicas of model/mean disagree" in result.err
    assert "by up to 0.001" in result.err
    assert torch.load(tmp_path / "out.pt")["mean"].tolist() == [1, 1]


def test_partial_is_refused_by_name(saved):
    with pytest.raises(kit.UnsupportedError, match="w has the placement Partial"):
        ckptreg.read(saved / "partial")


@pytest.mark.parametrize("case", ["adam", "accelerate", "nested"])
def test_the_parts_make_one_checkpoint_and_keep_their_names(saved, case, tmp_path):
    names = sorted(file.name for file in (saved / case).iterdir())
    for path in (saved / case, *(saved / case / name for name in names[1::4])):
        checkpoint = ckptreg.read(path)
        assert checkpoint.optimizer.state[0]["exp_avg"].shape == checkpoint.model["w"].shape
        assert len(checkpoint.rank_state) == 4
    ckptreg.convert(saved / case, tmp_path / "out", strict=True)
    assert sorted(f.name for f in (tmp_path / "out").iterdir() if f.suffix != ".json") == names
    for name in names:
        ours, theirs = (
            torch.load(f / name, weights_only=False) for f in (tmp_path / "out", saved / case)
        )
        assert repr(sorted(ours.items())) == repr(sorted(theirs.items()))


@pytest.mark.parametrize(
    ("pattern", "first", "options"),
    [
        ("MODEL_RANK_{}.PT", 0, {}),
        ("ckpt-{:05}-of-00004.bin", 1, {}),
        ("step100_shard{}_v2.pth", 0, {}),
        ("weights.pt.{}", 0, {}),
        ("{}.pt", 0, {}),
        ("n{}_v2.pt", 0, {"pattern": "*{rank}_v2.pt"}),
    ],
)
def test_any_numbered_names(copy, pattern, first, options):
    folder = copy("buffers")
    for rank in range(4):
        (folder / f"rank{rank}.pt").rename(folder / pattern.format(rank + first))
    (folder / f"._{pattern.format(0)}").write_bytes(b"litter")
    (folder / "log_1.txt").write_text("DTensor")
    assert_same_tree(ckptreg.read(folder, **options).to_state_dict(), BUFFERS)


def test_a_files_own_word_places_it(copy):
    folder = copy("meshes")
    for old, new in (("0", "x"), ("2", "0"), ("x", "2")):
        (folder / f"rank{old}.pt").rename(folder / f"rank{new}.pt")
    assert torch.equal(ckptreg.read(folder).model["seven"].read(), arange(7, 2))


@pytest.mark.parametrize("case", ["sharded", "meshes", "adam"])
@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("fault", ["missing", "empty", "short", "copied"])
def test_a_bad_file_is_named(copy, case, rank, fault):
    files = sorted(copy(case).iterdir())[-4:]
    file, data = files[rank], files[rank].read_bytes()
    file.unlink()
    if fault != "missing":
        file.write_bytes(
            {"empty": b"", "short": data[:-99], "copied": files[2].read_bytes()}[fault]
        )
    with pytest.raises(ckptreg.CkptregError, match=file.name):
        ckptreg.read(file.parent)


@pytest.mark.parametrize(
    ("case", "other", "name", "message"),
    [
        ("buffers", "other-shape", "rank1.pt", "two runs"),
        ("adam", "adam-later", "optim_world_size_4_rank_2.pt", "rank 2 is at another step"),
    ],
)
def test_a_file_from_another_save_is_refused(saved, copy, case, other, name, message):
    shutil.copy(saved / other / name, folder := copy(case))
    with pytest.raises(kit.DamagedError, match=message):
        ckptreg.read(folder)


def test_several_checkpoints_in_a_folder_are_listed(copy):
    case, folder = Case("ranks-shardedtensor"), copy("adam")
    shutil.copytree(case.entry, folder, dirs_exist_ok=True)
    with pytest.raises(kit.OptionError, match=r"several checkpoints.*size_3_rank_0.*size_4_rank_0"):
        ckptreg.read(folder)
    for path in ("model_world_size_3", "extra_state_world_size_3_rank_1.pt"):
        checkpoint = ckptreg.read(folder / path)
        assert checkpoint.origin.format == "sharded-tensor"
        assert_same_tree(labelled(checkpoint), case.expected())


def as_torch_210(record):
    if str(record.maker).endswith("._MeshLayout"):
        axes = [axis.state for axis in record.state["axes"]]
        record.state = {key: tuple(axis[key][0] for axis in axes) for key in ("shape", "stride")}
    elif str(record.maker).endswith(".DeviceMesh"):
        del record.state["_rank"]


def as_torch_26(record):
    if str(record.maker).endswith(".DeviceMesh"):
        saved = record.state
        axes = [axis.state for axis in saved["_layout"].state["axes"]]
        shape, strides = ([axis[key][0] for axis in axes] for key in ("shape", "stride"))
        start = saved["_rank"] - sum(map(int.__mul__, saved["_coordinate_on_dim"], strides))
        ranks = torch.arange(4, dtype=torch.int32).as_strided(shape, strides, start)
        record.state = {
            "device_type": "cuda",
            "mesh": ckptreg.Checkpoint.from_state_dict({"mesh": ranks}).model["mesh"],
            "mesh_dim_names": saved["_mesh_dim_names"],
            "_coordinate_on_dim": list(saved["_coordinate_on_dim"]),
        }


@pytest.mark.parametrize(("change", "device"), [(as_torch_210, "cpu"), (as_torch_26, "cuda")])
def test_meshes_of_earlier_versions_are_read_and_written_portably(copy, change, device, tmp_path):
    edit(folder := copy("meshes"), change)
    checkpoint = ckptreg.read(folder)
    assert_same_tree(checkpoint.to_state_dict(), {k: arange(*s) for k, s in MESHES.items()})
    assert checkpoint.layout.axes == {"dp": 2, "tp": 2}
    report = ckptreg.write(checkpoint, tmp_path / "out", strict=True)
    assert any(device in n.message and "2.6 and later, with" in n.message for n in report.notes)


def test_two_cuts_of_one_dim_by_torch_24_need_their_order(copy):
    def as_torch_24(record):
        if record.maker == Global("torch.distributed.tensor.placement_types", "_StridedShard"):
            record.maker = Global("torch.distributed._tensor.placement_types", "Shard")
            del record.state["split_factor"]
        elif kit.subclass_of(record):
            kind = Global("torch.distributed._tensor.api", "DTensor")
            record.args = (record.args[0], kind, *record.args[2:])
            record.args[3][1]["_spec"].state.pop("shard_order")

    folder = copy("fsdp-tp")
    edit(folder, as_torch_24)
    with pytest.raises(kit.OptionError, match='shard_order="fsdp"'):
        ckptreg.read(folder)
    assert torch.equal(ckptreg.read(folder, shard_order="fsdp").model["w"].read(), arange(8, 2))
    rows = ckptreg.read(folder, shard_order="mesh").model["w"].read()[:, 0] // 2
    assert rows.tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


def test_a_folder_for_each_rank_is_read_and_written(saved, tmp_path):
    flat = ckptreg.read(saved / "accelerate")
    out = tmp_path / "out"
    ckptreg.convert(saved / "folders", out)
    ckptreg.convert(saved / "folders", out, layout="dp=2", overwrite=True)
    names = {str(file.relative_to(out)) for file in out.rglob("*.pt")}
    assert names == {f"rank_{r}/{part}.pt" for r in range(2) for part in ("model", "optimizer")}
    for folder in (saved / "folders", out):
        found = ckptreg.read(folder)
        assert torch.equal(found.model["w"].read(), flat.model["w"].read())
        moments = [each.optimizer.state[0]["exp_avg"].read() for each in (found, flat)]
        assert torch.equal(*moments)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_missing_ranks_folder_is_refused(copy, rank):
    folder = copy("folders")
    shutil.rmtree(folder / f"rank_{rank}")
    with pytest.raises(ckptreg.CkptregError, match=f"lacks rank_{rank}/model.pt"):
        ckptreg.read(folder)


def test_dcp_of_many_ranks_keeps_the_jobs_order(saved):
    """Flat parameters and positional optimizers are made from it."""
    order = ["bias", "z.weight", "y.weight", "x.weight", "b", "a"]
    assert list(ckptreg.read(saved / "dcp").model) == order
