"""The trainer of docs/how-to/adding-a-trainer.md, on folders that torch writes."""

import json
import re
from types import ModuleType

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import DamagedError, NotFoundError, OptionError
from ckptreg.registry import registry
from tests.docs.pages import Page
from tests.support.compare import assert_same_tree
from tests.support.judges import load_dcp
from tests.support.training import trained

PAGE = Page.named("adding-a-trainer.md").path
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def acme():
    plugin = ModuleType("acme")
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], vars(plugin))
    remove = registry().add(plugin, "acme", "acme")
    yield plugin
    remove()


def save(run, step):
    folder = run / f"step-{step}"
    model, optimizer = get_state_dict(*trained(step))
    dcp.save({"model": model}, checkpoint_id=folder / "weights")
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "adam")
    schedule = {"last_epoch": step, "_step_count": step + 1, "base_lrs": [0.1, 0.2]}
    torch.save(schedule, folder / "schedule.pt")
    torch.save(torch.get_rng_state(), folder / "rng_0.pt")
    (folder / "acme.json").write_text(json.dumps({"updates": step, "seed": 7}))
    return folder


def messages(report, *kinds):
    return " ".join(note.message for note in report.notes if note.kind in kinds)


def test_a_step_comes_back_whole_from_another_format(tmp_path):
    step = save(tmp_path, 2)
    ckptreg.convert(step, tmp_path / "dcp", dst_fmt="dcp", layout="dp=2", strict=True)
    between = load_dcp(tmp_path / "dcp")
    assert (between["step"], between["lr_scheduler"]["last_epoch"]) == (2, 2)
    back = tmp_path / "back"
    ckptreg.convert(tmp_path / "dcp", back, dst_fmt="acme", strict=True, verify=True)
    assert sorted(p.name for p in back.iterdir()) == sorted(p.name for p in step.iterdir())
    for part in "weights", "adam":
        assert_same_tree(load_dcp(back / part), load_dcp(step / part))
    for name in "rng_0.pt", "acme.json":
        assert (back / name).read_bytes() == (step / name).read_bytes()


def test_the_step_option_changes_only_the_count_in_the_settings(tmp_path):
    ckptreg.convert(save(tmp_path, 2), tmp_path / "out", dst_options={"step": 9})
    assert json.loads((tmp_path / "out/acme.json").read_text()) == {"updates": 9, "seed": 7}


def test_state_without_a_place_is_named_and_kept(tmp_path):
    model, optimizer = get_state_dict(*trained())
    extra = {"global_step": 2, "loader": {"offset": 8}}
    torch.save({"model": model, "optimizer": optimizer, **extra}, tmp_path / "state.pt")
    report = ckptreg.convert(tmp_path / "state.pt", tmp_path / "out", dst_fmt="acme", verify=True)
    assert "acme has no place for loader.offset," in messages(report, "warning")
    assert torch.load(tmp_path / "out/schedule.pt")["last_epoch"] == 2
    assert ckptreg.read(tmp_path / "out").extra.items() >= extra.items()


def test_a_tracker_names_the_step_of_a_run(acme, tmp_path, monkeypatch):
    monkeypatch.setattr(acme.Acme, "tracker", "latest.txt")
    for step in 1, 2:
        save(tmp_path / "run", step)
    with pytest.raises(OptionError, match=r"several steps and no latest\.txt.*step-1, step-2"):
        ckptreg.read(tmp_path / "run")
    (tmp_path / "run/latest.txt").write_text("01\r\n")
    report = ckptreg.convert(tmp_path / "run", tmp_path / "out", strict=True)
    assert "Reading step-1, the step that latest.txt names" in messages(report, "info")
    assert ckptreg.read(tmp_path / "out").extra["step"] == 1
    (tmp_path / "run/latest.txt").write_text("3")
    with pytest.raises(NotFoundError, match="names '3'"):
        ckptreg.read(tmp_path / "run")


@pytest.mark.parametrize("part", ["weights", "adam", "schedule.pt"])
def test_a_missing_part_is_refused_by_name(part, tmp_path):
    step = save(tmp_path, 2)
    (step / part).rename(tmp_path / "away")
    with pytest.raises(NotFoundError, match=f"it lacks {part}"):
        ckptreg.read(step)


@pytest.mark.parametrize("part", ["adam", "schedule.pt"])
@pytest.mark.parametrize("other", [1, 3])
def test_a_part_of_another_step_is_refused_by_name(part, other, tmp_path):
    step = save(tmp_path, 2)
    (step / part).rename(tmp_path / "away")
    (save(tmp_path, other) / part).rename(step / part)
    with pytest.raises(DamagedError, match=f"{part} is at step {other}"):
        ckptreg.read(step)
    assert ckptreg.read(step, check_steps=False).extra["step"] == 2


@pytest.mark.parametrize(
    ("sizes", "names"),
    [([2, 3, 3, 4], "abcd"), ([2, 4], "ad"), ([3, 3], "bc"), ([2, 3, 4], None), ([4, 2], "da")],
)
def test_positions_are_named_only_if_one_reading_fits(sizes, names):
    model = {name: torch.zeros(size) for name, size in zip("abcd", [2, 3, 3, 4], strict=True)}
    state = {at: {"exp_avg": torch.zeros(size)} for at, size in enumerate(sizes)}
    optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
    source = ckptreg.Checkpoint.from_state_dict({"model": model, "optimizer": optimizer})
    named = kit.name_positions(source, [[list(model)]], "acme")
    assert named.optimizer.keys == list(names or state)
    assert [note.kind for note in named.notes] == ["info" if names else "warning"]
