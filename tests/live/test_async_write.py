"""`async_write` and `StorageWriter` with no process group. tests/interop has them on ranks."""

import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptreg
from ckptreg.errors import DestinationError, OptionError, UnsupportedError
from ckptreg.live.staging import StagingBuffer
from ckptreg.tensor.torch_bridge import TorchStorage
from tests.support.compare import arange, assert_same_tree
from tests.support.judges import load_full, load_safetensors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning"),
]


def held_until(event):
    """A transform that keeps a write from beginning."""

    def hold(checkpoint):
        assert event.wait(120)
        return checkpoint

    return hold


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_nothing_that_changes_after_the_call_changes_the_output(tmp_path):
    (model, optimizer), go = trained(), threading.Event()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    seen, raw, array, base = [1], bytearray(b"a"), np.zeros(2), arange(4, 4)
    loader = SimpleNamespace(seen=seen, order=base.T[1:], none=torch.empty(0))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"loader": loader, "raw": raw, "array": array}
    ckptreg.write(state, tmp_path / "now" / "out.pt", "fsdp-full")
    transforms = [held_until(go)]
    future = ckptreg.async_write(state, tmp_path / "out.pt", "fsdp-full", transforms=transforms)
    optimizer.step()
    scheduler.step()
    seen.append(2)
    raw[0] = array[0] = base[0, 1] = 7
    transforms.append(ckptreg.transforms.drop("optimizer"))
    state.clear()
    assert not future.cancel()
    go.set()
    assert future.result().aliases == {"1.weight": "0.weight"}
    assert (tmp_path / "out.pt").read_bytes() == (tmp_path / "now" / "out.pt").read_bytes()


def test_a_second_call_waits_for_the_first_write(tmp_path):
    weight, go = torch.zeros(4), threading.Event()
    checkpoint = ckptreg.Checkpoint.from_state_dict({"w": weight})
    first = ckptreg.async_write(checkpoint, tmp_path / "0.safetensors", transforms=[held_until(go)])
    weight += 1
    threading.Timer(0.1, go.set).start()
    with torch.inference_mode():
        second = ckptreg.async_write(checkpoint, tmp_path / "1.safetensors")
    assert first.done()
    second.result()
    for step in 0, 1:
        saved = load_safetensors(tmp_path / f"{step}.safetensors")
        assert_same_tree(saved, {"w": torch.zeros(4) + step})


def test_failures_are_the_futures_and_are_logged(tmp_path, caplog):
    state, out = {"w": arange(2)}, tmp_path / "out.pt"
    unsaveable = ckptreg.async_write({**state, "hook": lambda: 0}, out, "fsdp-full")
    assert isinstance(unsaveable.exception(), UnsupportedError)
    ckptreg.async_write(state, out, "fsdp-full")
    with pytest.raises(DestinationError, match="overwrite=True"):
        ckptreg.async_write(state, out, "fsdp-full").result()
    assert caplog.text.count("async_write failed") == 2


def test_an_interrupt_during_the_copy_reaches_the_caller(tmp_path):
    interrupt = mock.patch.object(StagingBuffer, "copies_of", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        ckptreg.async_write({"w": arange(2)}, tmp_path / "out.pt", "fsdp-full")


def test_the_buffer_is_reused_and_grows():
    buffer, places = StagingBuffer(), []
    for length in 100, 100, 50, 1000:
        values = arange(length) + len(places)
        [copy] = buffer.copies_of([TorchStorage(values.untyped_storage())])
        assert copy.numpy().tobytes() == values.numpy().tobytes()
        places.append(copy.data_ptr())
    assert len(set(places[:3])) == 1


def test_dcp_save_keeps_ties_and_positions(tmp_path):
    (model, optimizer), writer = trained(), ckptreg.StorageWriter(fmt="fsdp-full")
    state = {"model": model, "optimizer": optimizer, "epoch": 3}
    dcp.save(state, checkpoint_id=tmp_path / "out.pt", storage_writer=writer)
    assert writer.report.aliases == {"1.weight": "0.weight"}
    expected = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    assert_same_tree(load_full(tmp_path / "out.pt"), expected)


def test_the_planner_gives_the_keys_and_values(tmp_path):
    class Halving(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            renamed = {f"new_{key}": value for key, value in state_dict.items()}
            super().set_up_planner(renamed, storage_meta, is_coordinator)

        def transform_object(self, write_item, tensor):
            return tensor.half()

    writer = ckptreg.StorageWriter(out := tmp_path / "out.safetensors")
    dcp.async_save({"w": arange(3)}, storage_writer=writer, planner=Halving()).result()
    assert_same_tree(load_safetensors(out), {"new_w": arange(3).half()})


def test_a_writer_needs_a_destination_and_takes_no_group():
    with pytest.raises(dcp.CheckpointException, match="Give StorageWriter a destination"):
        dcp.save({"w": arange(3)}, storage_writer=ckptreg.StorageWriter())
    with pytest.raises(OptionError, match="process_group"):
        ckptreg.StorageWriter("out", group=object())


def test_another_writers_cached_plan_is_refused_where_all_ranks_hear_of_it(monkeypatch):
    """In `write_data` only the rank with that plan would fail, and the other would wait for it."""
    monkeypatch.setattr(ckptreg.StorageWriter, "_cached_name", "")
    cached, changed = dcp.SavePlan([], usable=False), dcp.SavePlan([])
    with pytest.raises(OptionError, match="another storage writer's plan"):
        ckptreg.StorageWriter("out").prepare_global_plan([cached, changed])
