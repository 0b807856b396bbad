"""What ranks owe each other: errors, their own state, and leaving alone those not involved."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel as FSDP,
    MixedPrecision,
    ShardingStrategy,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ckptreg
from ckptreg.errors import (
    DamagedError,
    DestinationError,
    NotFoundError,
    OptionError,
    StorageError,
    UnsupportedError,
)
from ckptreg.live.exchange import Exchange
from ckptreg.storage.staging.output import LocalOutput
from ckptreg.tensor.torch_bridge import TorchStorage
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus_jobs import CPU, WRAPPERS, build, gathered, mesh
from tests.support.judges import load_full
from tests.support.ranks import run_ranks

CHECKS = []


def check(function):
    """Register a function that all four ranks call, with a folder. They share one launch."""
    CHECKS.append(function)
    return function


def rows(tensor):
    return distribute_tensor(tensor, mesh("dp"), [Shard(0)])


@contextmanager
def on_rank(rank, patch):
    with patch if dist.get_rank() == rank else mock.patch.dict({}):
        yield


@check
def one_ranks_wrong_shape_stops_all_before_any_change(folder):
    model = build({"w": torch.zeros(3 if dist.get_rank() == 2 else 2)})
    with pytest.raises(OptionError, match=r"w \(saved \(2,\), wanted \(3,\)\)"):
        ckptreg.load_into({"w": torch.ones(2)}, model)
    assert not model.w.any()


@check
def one_ranks_missing_file_raises_on_all_ranks_of_a_mesh(folder):
    source = folder / "nowhere" if dist.get_rank() == 3 else {"w": arange(4)}
    with pytest.raises(NotFoundError, match="nowhere"):
        ckptreg.distributed_state_dict(source, mesh("replicate", "shard"))


@check
def a_corrupt_shard_that_one_rank_reads_raises_on_all(folder):
    dcp.save({"w": rows(arange(400, 400))}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        data = bytearray((file := folder / "__1_0.distcp").read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    dist.barrier()
    with pytest.raises(DamagedError, match=r"__1_0\.distcp.*CRC32"):
        ckptreg.load_into(folder, WRAPPERS["fsdp2"](build({"w": torch.zeros(400, 400)})))


@check
def loading_after_an_evaluation_leaves_no_stale_weights(folder):
    def keeping(model):
        strategy = ShardingStrategy.SHARD_GRAD_OP
        wider = MixedPrecision(param_dtype=torch.float64)
        return FSDP(model, device_id=CPU, sharding_strategy=strategy, mixed_precision=wider)

    saved = {"w": arange(5, 3), "layers.0.w": arange(7)}
    for wrap in WRAPPERS["fsdp1"], WRAPPERS["fsdp1-flat"], keeping, WRAPPERS["fsdp2"]:
        model = wrap(build({name: torch.zeros_like(value) for name, value in saved.items()}))
        model(torch.ones(()))
        ckptreg.load_into(saved, model)
        assert model(torch.ones(())) == build(saved)(torch.ones(()))


@check
def fsdp1_with_channels_last_weights_loads_and_saves(folder):
    saved = {"weight": arange(5, 3, 2, 2), "bias": arange(5)}
    model = FSDP(nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last), device_id=CPU)
    ckptreg.load_into(saved, model)
    assert_same_tree(gathered(model), saved)
    ckptreg.write({"model": model}, folder / "out.pt", "fsdp-full")
    assert_same_tree(load_full(folder / "out.pt")["model"], saved)


@check
def a_flat_parameter_takes_a_positional_optimizer_in_the_models_order(folder):
    tensors = {"a.w": arange(6), "layers.0.w": arange(6) * 2, "z.w": arange(6) * 3}
    optimizer = torch.optim.SGD((plain := build(tensors)).parameters(), 0.5, momentum=0.5)
    model = WRAPPERS["fsdp1-flat"](build(tensors))
    live = torch.optim.SGD(model.parameters())
    plain(torch.ones(())).backward()
    optimizer.step()
    ckptreg.load_into({"model": plain.state_dict(), "o": optimizer.state_dict()}, model, live)
    optimizer.zero_grad()
    for module, each in (plain, optimizer), (model, live):
        module(torch.ones(())).backward()
        each.step()
    assert_same_tree(gathered(model), gathered(plain))


@check
def every_placement_is_written_in_global_order(folder):
    both, state, expected = mesh("dp", "tp"), {}, {}
    for placements in (
        [Shard(0), Shard(0)],
        [Shard(1), Shard(0)],
        [Replicate(), Shard(1)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [Replicate(), _StridedShard(0, split_factor=3)],
    ):
        for shape in (12, 4), (7, 3), (1, 1), (0, 2):
            expected[key := f"{placements}{shape}"] = arange(*shape)
            state[key] = distribute_tensor(arange(*shape), both, placements, src_data_rank=None)
    ckptreg.write(state, folder / "out.pt", "fsdp-full", model_key="")
    assert_same_tree(load_full(folder / "out.pt"), expected)


@check
def a_share_cannot_be_read_alone_and_a_partial_sum_is_refused(folder):
    checkpoint = ckptreg.Checkpoint.from_state_dict({"w": rows(arange(8))})
    assert checkpoint.model["w"].shape == (8,)
    with pytest.raises(OptionError, match="write on every rank"):
        checkpoint.model["w"].read()
    with pytest.raises(UnsupportedError, match="Partial"):
        ckptreg.Checkpoint.from_state_dict(
            {"w": DTensor.from_local(arange(2), mesh("dp"), [Partial()])}
        )


@check
def views_of_live_tensors_are_written(folder):
    live = ckptreg.Checkpoint.from_state_dict({"w": rows(arange(6, 4))}).model["w"]
    model = {"t": live.permute([1, 0]).cast("bf16"), "j": ckptreg.Tensor.concat([live[::-2], live])}
    ckptreg.write(ckptreg.Checkpoint(model), folder / "out.pt", "fsdp-full", model_key="")
    whole = arange(6, 4)
    expected = {"t": whole.T.bfloat16(), "j": torch.cat([whole[[5, 3, 1]], whole])}
    assert_same_tree(load_full(folder / "out.pt"), expected)


@check
def ordinary_tensors_and_no_dist_involve_no_other_rank(folder):
    if dist.get_rank() == 1:
        ckptreg.write({"w": arange(3)}, folder / "out.pt", "fsdp-full")
        ckptreg.load_into(folder / "out.pt", model := build({"w": torch.zeros(3)}), no_dist=True)
        assert_same_tree(model.w, arange(3))


@check
def a_subgroup_saves_and_loads_by_itself(folder):
    half = mesh("dp", "tp")["tp"]
    if dist.get_rank() >= 2:
        state = ckptreg.distributed_state_dict({"w": arange(5, 2)}, group=half.get_group())
        [shard] = state["w"].local_shards()
        assert_same_tree(shard.tensor, arange(5, 2).chunk(2)[dist.get_rank() - 2])
        ckptreg.write(state, folder / "out.pt", "fsdp-full", group=half.get_group(), model_key="")
        writer = ckptreg.StorageWriter(folder / "dcp.pt", "fsdp-full", model_key="")
        dcp.save(state, storage_writer=writer, process_group=half.get_group())
        later = folder / "async.pt"
        ckptreg.async_write(
            state, later, "fsdp-full", group=half.get_group(), model_key=""
        ).result()
        for name in "out.pt", "dcp.pt", "async.pt":
            assert_same_tree(load_full(folder / name), {"w": arange(5, 2)})


@check
def pipeline_stages_are_joined(folder):
    stage = dist.get_rank() // 2
    model = build({f"{stage}.w": arange(4) + stage})
    torch.distributed.fsdp.fully_shard(model, mesh=mesh("pp", "dp")["dp"])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    ckptreg.write(state, folder / "out.pt", "fsdp-full")
    saved = load_full(folder / "out.pt")
    assert_same_tree(saved["model"], {"0.w": arange(4), "1.w": arange(4) + 1})
    assert saved["optimizer"]["param_groups"][0]["params"] == ["0.w", "1.w"]


@check
def what_differs_by_rank_is_reported(folder):
    rank = dist.get_rank()
    state = {"model": {"w": rows(arange(8)), "mean": arange(2) + rank}, "seen": rank, "epoch": 1}
    report = ckptreg.write(state, folder / "out.pt", "fsdp-full")
    assert "copies of model/mean differ" in report.warnings[0]
    assert "(seen): only rank 0's is kept" in report.warnings[1]
    expected = {"model": {"w": arange(8), "mean": arange(2)}, "seen": 0, "epoch": 1}
    assert_same_tree(load_full(folder / "out.pt"), expected)


@check
def a_failed_write_raises_on_all_and_publishes_nothing(folder):
    state, out = {"w": rows(arange(64, 64))}, folder / "out.pt"
    failing = mock.patch.object(LocalOutput, "write", side_effect=StorageError("The disk is gone."))
    with on_rank(2, failing), pytest.raises(StorageError, match="disk is gone"):
        ckptreg.write(state, out, "fsdp-full")
    with pytest.raises(OptionError, match="no option 'typo'"):
        ckptreg.write(state, out, "fsdp-full", **({"typo": 1} if dist.get_rank() == 1 else {}))
    with pytest.raises(OptionError, match="max_memory"):
        ckptreg.write(state, out, "fsdp-full", max_memory=1 if dist.get_rank() == 1 else "1M")
    with pytest.raises(OptionError, match="differ in"):
        ckptreg.write(state, folder / f"{dist.get_rank()}", "dcp")
    dist.barrier()
    assert not list(folder.iterdir())
    dist.barrier()
    ckptreg.write(state, out, "fsdp-full")
    with pytest.raises(DestinationError, match="already exists"):
        ckptreg.write(state, out, "fsdp-full")


@check
def state_that_one_rank_cannot_save_raises_on_all(folder):
    odd, out = {"hook": lambda: 0} if dist.get_rank() == 2 else {}, folder / "out.pt"
    models = [WRAPPERS[name](build({"w": arange(8)})) for name in ("fsdp1", "fsdp2")]
    for model in *models, {"w": rows(arange(8))}:
        with pytest.raises(UnsupportedError, match="no importable name"):
            ckptreg.write({**odd, "model": model}, out, "fsdp-full")
    with pytest.raises(UnsupportedError, match="no importable name"):
        ckptreg.write({**odd, "w": arange(8)}, out, "fsdp-full", group=dist.group.WORLD)
    source = folder / "nowhere" if odd else {"w": arange(8)}
    with pytest.raises(NotFoundError, match="nowhere"):
        ckptreg.write(source, out, "fsdp-full", group=dist.group.WORLD)
    if odd:  # by itself, it waits for no other rank
        with pytest.raises(UnsupportedError, match="no importable name"):
            ckptreg.write({**odd, "w": arange(8)}, out, "fsdp-full")


@check
def each_ranks_own_tensors_are_kept_whether_large_or_lazy(folder):
    rank, long = dist.get_rank(), arange(100_000)
    own = {"order": long + rank, "seed": arange(2) + rank}
    torch.save(own, file := folder / f"{rank}.pt")
    lazy = dict(ckptreg.read(file).model)
    state = {"model": {"w": rows(arange(8))}, "live": own, "lazy": lazy, "same": long}
    report = ckptreg.write(state, folder / "out", "dtensor", layout="dp=4")
    assert not report.warnings
    extra = ckptreg.load_into(folder / "out", build({"w": torch.zeros(8)}))
    for key, expected in ("live", own), ("lazy", own), ("same", long):
        assert_same_tree(extra[key], expected)


@check
def memory_that_cannot_be_lent_raises_on_all(folder):
    state = {"w": distribute_tensor(arange(8, 8), mesh("dp"), [Shard(1)])}
    failing = mock.patch.object(TorchStorage, "read", side_effect=RuntimeError("device lost"))
    with on_rank(3, failing), pytest.raises(StorageError, match=r"Rank 3 cannot read.*device lost"):
        ckptreg.write(state, folder / "out.pt", "fsdp-full")


@check
def state_under_a_ranks_own_key_comes_back(folder):
    key = f"dp_rank_{dist.get_rank() // 2}"
    ckptreg.write({"model": {"w": rows(arange(4))}, "loader": {key: key}}, folder / "out", "dcp")
    dcp.load(state := {"loader": {key: ""}}, storage_reader=ckptreg.StorageReader(folder / "out"))
    assert state == {"loader": {key: key}}


@check
def a_reference_gives_its_placements_and_its_keys(folder):
    reference = WRAPPERS["domain"](build({"0.w": torch.zeros(3, 5)}))
    on, saved = mesh("replicate", "domain"), {"0.w": arange(3, 5), "rope": arange(2)}
    with pytest.warns(UserWarning, match="Unexpected in the checkpoint: rope"):
        state = ckptreg.distributed_state_dict(saved, on, reference=reference)
    assert (list(state), state["0.w"].placements) == (["0.w"], (Replicate(), Shard(1)))
    assert_same_tree(state["0.w"].full_tensor(), arange(3, 5))
    with pytest.raises(OptionError, match=r"Missing from the checkpoint: 0\.w"):
        ckptreg.distributed_state_dict({"rope": arange(2)}, on, reference=reference)


@check
def rows_never_cross_ranks_and_columns_cross_in_small_blocks(folder):
    crossed, read_into = [], Exchange.read_into

    def counting(exchange, rank, source, offset, buffer):
        crossed.extend([len(buffer)] if rank != exchange.rank else [])
        read_into(exchange, rank, source, offset, buffer)

    whole = arange(510, 256)
    for dim in 0, 1:
        state = {"w": distribute_tensor(whole, mesh("dp"), [Shard(dim)])}
        with mock.patch.object(Exchange, "read_into", counting):
            ckptreg.write(state, folder / f"{dim}.pt", "fsdp-full", model_key="", max_memory="512K")
        assert_same_tree(load_full(folder / f"{dim}.pt"), {"w": whole})
        assert bool(crossed) == bool(dim)
    assert max(crossed) <= 32 << 10
    assert sum(crossed) < 0.3 * whole.nbytes  # the ranks take turns


def run_checks(folder):
    warnings.simplefilter("ignore")
    passed = []
    for function in CHECKS:
        (own := folder / function.__name__).mkdir(exist_ok=True)
        function(own)
        dist.barrier()
        passed.append(function.__name__)
    return passed


def test_on_four_ranks(tmp_path):
    assert run_ranks(run_checks, 4, tmp_path) == [[check.__name__ for check in CHECKS]] * 4
