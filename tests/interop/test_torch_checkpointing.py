"""The backend of torchtitan's second checkpointer saves a folder, and loads its conversions."""

import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import arange, assert_same_tree
from tests.support.ranks import run_ranks

CONVERSIONS = {
    "same": ("saved", {}),
    "three": ("saved", {"layout": "dp=3"}),
    "dcp": ("saved", {"dst_fmt": "dcp"}),
    "back": (
        "dcp",
        {"dst_fmt": "dtensor", "layout": "dp=2", "dst_options": {"files": "torchtitan"}},
    ),
}


def state(mesh, scale):
    def sharded(offset):
        return distribute_tensor((arange(5, 2) + offset) * scale, mesh, [Shard(0)])

    return {
        "model": {"a.weight": sharded(0), "a.count": arange(2) * scale},
        "optimizer": {
            "state.a.weight.step": torch.tensor(2.0 * scale),
            "state.a.weight.exp_avg": sharded(10),
            "param_groups.a.weight.lr": 0.1,
        },
        "ema": {"state.a.weight.ema_params.decay_0p9": sharded(20)},
        "lr_scheduler": {"last_epoch": 2 * scale},
        "train_state": {"step": 2 * scale, "ntokens_seen": 128 * scale},
    }


def whole(items):
    return {
        item: {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in saved.items()}
        for item, saved in items.items()
    }


def save_convert_and_load(folder):
    from torch_checkpointing.checkpoint_manager import CheckpointManager
    from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
    from torch_checkpointing.config import SyncCheckpointSaverConfig
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.schema import ItemSpec
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    tensor = torch.tensor  # the backend gathers its metadata in CUDA tensors
    torch.tensor = lambda *args, **keywords: tensor(*args, **keywords | {"device": "cpu"})
    torch.Tensor.cuda = lambda self: self
    spec = ItemSpec(resharder=DefaultResharder(), required=False)
    config = CheckpointManager.Config(
        items=dict.fromkeys(["model", "optimizer", "ema"], spec),
        default=ItemSpec(requires_copy=False),
        save=SyncCheckpointSaverConfig(
            writer_config=CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
        ),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    )
    mesh, manager = init_device_mesh("cpu", (2,)), config.build()
    manager.save(str(folder / "saved"), state(mesh, 1))
    dist.barrier()
    for name, (source, options) in CONVERSIONS.items() if dist.get_rank() == 0 else ():
        ckptreg.convert(folder / source, folder / name, strict=True, **options)
    dist.barrier()
    for name in "same", "three", "back":
        manager.load(str(folder / name), into=(loaded := state(mesh, 0)), strict=True)
        assert_same_tree(whole(loaded), whole(state(mesh, 1)))
    manager.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(save_convert_and_load, 2, folder := tmp_path_factory.mktemp("items"))
    return folder


def test_the_metadata_is_the_backends(folder):
    ours, theirs = (
        pickle.loads((folder / n / "metadata.pkl").read_bytes()) for n in ("same", "saved")
    )
    assert ours == theirs


def test_dcp_gets_torchtitans_keys(folder):
    keys = pickle.loads((folder / "dcp" / ".metadata").read_bytes()).state_dict_metadata
    assert {"a.weight", "train_state.step", "optimizer.state.a.weight.exp_avg"} <= keys.keys()


def test_sharded_tensor_files_keep_every_item(folder, tmp_path):
    ckptreg.convert(folder / "saved", tmp_path / "out", dst_fmt="sharded-tensor", strict=True)
    assert ckptreg.read(tmp_path / "out").extra.keys() == {"ema", "lr_scheduler", "train_state"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at: (at / "train_state_1.pt").unlink(), "train_state_1.pt"),
        (lambda at: [file.unlink() for file in at.glob("optimizer_*")], "lacks optimizer_0.pt"),
        (lambda at: torch.save({"step": 4}, at / "train_state_1.pt"), "two saves"),
        (lambda at: shutil.copy(at / "model_1.pt", at / "model_2.pt"), "two runs"),
    ],
)
def test_a_mixed_or_partial_folder_is_refused(folder, tmp_path, change, message):
    change(copy := shutil.copytree(folder / "saved", tmp_path / "step"))
    with pytest.raises(kit.CkptregError, match=message):
        ckptreg.read(copy)
