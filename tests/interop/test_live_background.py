"""Two gloo ranks save beside their training, through `async_write` and through DCP's own calls."""

import os
import socket
import threading
import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import ckptreg
from ckptreg.errors import OptionError, StorageError, UnsupportedError
from ckptreg.live.staging import StagingBuffer
from ckptreg.storage.staging.output import LocalOutput
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus_jobs import WRAPPERS, build, mesh
from tests.support.judges import load_dcp, load_full
from tests.support.models import load_pretrained
from tests.support.ranks import run_ranks

WHOLE = arange(64, 64)


def cut(tensor, dim=0):
    return distribute_tensor(tensor.clone(), mesh("dp"), [Shard(dim)]) if tensor.ndim else tensor


def on_rank_1(patch):
    return patch if dist.get_rank() == 1 else nullcontext()


def train_until(future, weight):
    """Change the weight, and keep the world's group busy, until every rank's write is over."""
    done = torch.zeros(())
    while done < dist.get_world_size():
        weight.to_local().add_(1)
        dist.all_reduce(done := torch.tensor(float(future.done())))
        time.sleep(0.001)
    return future.result()


def training_goes_on_while_columns_cross(folder):
    for name in "first.pt", "second.pt":
        state = {"model": {"w": cut(WHOLE, 1)}}
        future = ckptreg.async_write(state, folder / name, "fsdp-full", max_memory="64K")
        assert train_until(future, state["model"]["w"]).tensors == 1
        assert_same_tree(load_full(folder / name), {"model": {"w": WHOLE}})


def one_ranks_failure_reaches_every_future(folder):
    state, out = {"w": cut(WHOLE)}, folder / "out.pt"
    odd = {"hook": lambda: 0} if dist.get_rank() == 1 else {}
    future = ckptreg.async_write({**state, **odd}, out, "fsdp-full")
    assert isinstance(future.exception(), UnsupportedError)
    future = ckptreg.async_write(state, out, "fsdp-full", max_memory=1 if odd else "1M")
    assert isinstance(future.exception(), OptionError)
    for owner, method, error in [
        (StagingBuffer, "copies_of", MemoryError),
        (LocalOutput, "write", StorageError),
    ]:
        with on_rank_1(mock.patch.object(owner, method, side_effect=error("It is full."))):
            assert isinstance(ckptreg.async_write(state, out, "fsdp-full").exception(), error)
    writer = ckptreg.StorageWriter(out, "fsdp-full", **({"typo": 1} if odd else {}))
    with pytest.raises(dcp.CheckpointException, match="no option 'typo'"):
        dcp.save(state, storage_writer=writer)
    with pytest.raises(OptionError, match="use_collectives"):
        dcp.save(state, storage_writer=ckptreg.StorageWriter(out), use_collectives=False)
    assert not out.exists()
    dist.barrier()
    ckptreg.async_write(state, out, "fsdp-full").result()


def every_wrappers_state_is_what_write_saves(folder):
    for name in "fsdp1", "fsdp2", "ddp":
        model = WRAPPERS[name](build({"a": arange(5, 3), "b": arange(1)}, ties={"c": "a"}))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(())).backward()
        optimizer.step()
        state, group = {"model": model, "optimizer": optimizer}, dist.group.WORLD
        ckptreg.write(state, now := folder / f"{name}.pt", "fsdp-full", group=group)
        dicts = dict(zip(state, get_state_dict(model, optimizer), strict=True))
        writer = ckptreg.StorageWriter(by_dcp := folder / f"{name}-dcp.pt", "fsdp-full")
        dcp.save(dicts, storage_writer=writer)
        future = ckptreg.async_write(state, folder / f"{name}-async.pt", "fsdp-full", group=group)
        optimizer.step()
        assert future.result().aliases == {"c": "a"}
        assert name == "fsdp1" or writer.report.aliases == {"c": "a"}  # FSDP1 clones each name
        for path in by_dcp, future.result().dst:
            assert_same_tree(load_full(path), load_full(now))


class Filtering(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        return replace(plan, items=[item for item in plan.items if item.index.fqn != "model.left"])


def a_planner_may_cache_its_plans(folder):
    for step in range(3):
        own = {"own": 1} if step == 2 and dist.get_rank() == 1 else {}
        writer = ckptreg.StorageWriter(folder / str(step), "dcp", layout="dp=3")
        state = {"model": {"w": cut(WHOLE + step), "left": WHOLE}, **own}
        dcp.save(state, storage_writer=writer, planner=Filtering(enable_plan_caching=True))
        assert_same_tree(load_dcp(folder / str(step))["model"], {"w": WHOLE + step})


def a_rank_saves_alone(folder):
    if dist.get_rank() == 1:
        writer = ckptreg.StorageWriter(folder / "dcp.pt", "fsdp-full")
        dcp.save({"model": {"w": WHOLE}}, storage_writer=writer, no_dist=True)
        ckptreg.async_write({"model": {"w": WHOLE}}, folder / "async.pt", "fsdp-full").result()
        for name in "dcp.pt", "async.pt":
            assert_same_tree(load_full(folder / name), {"model": {"w": WHOLE}})


CHECKS = [
    training_goes_on_while_columns_cross,
    one_ranks_failure_reaches_every_future,
    every_wrappers_state_is_what_write_saves,
    a_planner_may_cache_its_plans,
    a_rank_saves_alone,
]


def save_through_dcp(state, folder, port):
    state, assets = tree_map_only(torch.Tensor, cut, state), folder / "assets"
    writer = ckptreg.StorageWriter(folder / "checkpoint-2", "hf-trainer", assets=assets)
    dcp.save(state, storage_writer=writer)
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_PORT=str(port))  # a store on loopback
    for kind in AsyncCheckpointerType:
        weights = {name: tensor.clone() for name, tensor in state["model"].items()}
        future = dcp.async_save(
            {"model": weights},
            storage_writer=ckptreg.StorageWriter(folder / kind.value, "hf", assets=assets),
            process_group=dist.new_group(),
            async_checkpointer_type=kind,
        )
        train_until(future, weights["lm_head.weight"])


def on_each_rank(state, folder, port):
    warnings.simplefilter("ignore")
    for check in CHECKS:
        (own := folder / check.__name__).mkdir(exist_ok=True)
        check(own)
        dist.barrier()
    save_through_dcp(state, folder, port)


@pytest.fixture(scope="module")
def jobs():
    from tests.support import trainer_jobs  # it imports transformers, which the ranks need not

    return trainer_jobs


@pytest.fixture(scope="module")
def saved(tmp_path_factory, jobs):
    folder, model = tmp_path_factory.mktemp("saved"), jobs.new_model("llama")
    model.config.save_pretrained(folder / "assets")
    optimizer, scheduler = jobs.new_optimizer(model)
    jobs.take_steps(model, optimizer, scheduler, 0, jobs.SAVED)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    state |= {"scheduler": scheduler.state_dict(), "step": jobs.SAVED}
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    run_ranks(on_each_rank, 2, state, folder, store.port, timeout=900)
    return folder, state["model"]


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_transformers_loads_what_async_save_wrote(saved, kind):
    folder, weights = saved
    assert_same_tree(dict(load_pretrained(folder / kind).state_dict()), dict(weights))


def test_trainer_resumes_what_dcp_save_wrote(saved, jobs, tmp_path):
    resumed = jobs.train(jobs.new_model("llama", 1), tmp_path / "a", str(saved[0] / "checkpoint-2"))
    torch.testing.assert_close(resumed, jobs.train(jobs.new_model("llama"), tmp_path / "b"))


def leave_with_writes_pending(folder):
    """End the job, and return once the writes can only go on as the interpreter exits."""
    exiting = threading.Event()

    def hold(checkpoint):
        assert exiting.wait(120)
        return checkpoint

    state = {"model": {"w": cut(WHOLE, 1)}}
    ckptreg.async_write(state, folder / "async.pt", "fsdp-full", transforms=[hold])
    if dist.get_rank() == 0:
        writer = ckptreg.StorageWriter(folder / "dcp.pt", "fsdp-full", transforms=[hold])
        dcp.async_save({"model": {"w": WHOLE}}, storage_writer=writer, no_dist=True)
    dist.barrier()
    dist.destroy_process_group()
    threading._register_atexit(exiting.set)
    threading._shutdown()  # what Python calls when the main module ends
    dist.barrier = lambda: None  # `run_ranks` ends with one, and the group is gone


def test_pending_writes_end_before_the_interpreter_does(tmp_path):
    run_ranks(leave_with_writes_pending, 2, tmp_path)
    for name in "async.pt", "dcp.pt":
        assert_same_tree(load_full(tmp_path / name), {"model": {"w": WHOLE}})
